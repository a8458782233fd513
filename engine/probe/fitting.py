"""Fitting a linear head to features with torch's L-BFGS, under any task's loss, and choosing its penalty."""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.loading.batch import Batch, to_batch
from vitkiln.data.sampling.plan import Step
from vitkiln.data.shapes import Square
from vitkiln.data.sources.entries import name_bytes
from vitkiln.engine.probe.features import Features
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.supervised import Loss, LossOptions
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

_MOST_IMAGES = 100_000
_LEAST_OF_A_CLASS = 5  # In a sample of the images.
_MOST_ITERATIONS = 100
_PENALTIES = [10 ** (power / 2) for power in range(4, -15, -1)]
_PENALTY_WITHOUT_FOLDS = 0.1
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without images finite.
_FOLDS = 5
_MOST_IMAGES_FOR_ALL_FOLDS = 20_000  # With more, one fold is large enough to choose by.
_MOST_DUPLICATES_IN_A_FOLD = 10

Pairs = Sequence[tuple[int, int]]
FoldHeads = list[tuple[NDArray[np.int64], nn.Linear]]  # Each fold's images, with a head that has not seen them.


class Fit(NamedTuple):
    head: nn.Linear
    penalty: float
    fit_fold_heads: Callable[[], FoldHeads]


def ids_to_fit(train_set: Images, limit: int = _MOST_IMAGES) -> NDArray[np.int64]:
    """Return all labelled images, or a sample with some of each class, chosen by name so that it stays stable."""
    count = len(train_set) - train_set.added_unlabelled
    if count <= limit:
        return np.arange(count)
    log.info(f"Fitting the head on a sample of {limit:,} of the {count:,} training images")
    if not isinstance(train_set, ImageDataset):
        return np.array(train_set.some_ids(limit))
    index = train_set.source.index
    draws = np.fromiter((zlib.crc32(name_bytes(index.name(image))) for image in range(count)), np.uint32, count)
    by_class = np.lexsort((draws, index.group_rows[:count]))
    classes = index.group_rows[by_class]
    is_among_first = np.arange(count) - np.searchsorted(classes, classes) < _LEAST_OF_A_CLASS
    if 2 * is_among_first.sum() <= limit:
        draws[by_class[is_among_first]] = 0
    return np.sort(np.argsort(draws, kind="stable")[:limit])


def fit_head(features: Features, blank: nn.Linear, config: CfgNode, duplicates: Pairs = ()) -> Fit:
    """Fit a head like `blank` under the config's loss, with the L2 penalty that cross-validation chooses.

    `duplicates` are the ids of near-duplicates, which must share a fold.
    """
    task, options = build_supervised_task(config), LossOptions.from_config(config)
    task.criterion = task.build_criterion(options, features.dataset, blank.weight.device)
    task.attach_to(blank, training=False)
    solver = _Solver(features, blank, task.loss, options.smoothing)
    folds = assign_folds(features, config.DATA.SEED, duplicates)
    penalty, fold_solutions = _choose_penalty(solver, features, folds)

    def fit_fold_heads() -> FoldHeads:
        # From the search's solutions, because from zeros a weak penalty lets L-BFGS stop at a head that fits noise.
        starts, heads = itertools.chain(fold_solutions, itertools.repeat(solver.zeros())), []
        for fold, start in zip(np.unique(folds[folds >= 0]), starts, strict=False):
            solution = solver.solve(solver.batches(features.select(folds != fold)), penalty, start)
            heads.append((features.ids[folds == fold], solver.head(solution)))
        return heads

    solution = solver.solve(solver.batches(features), penalty, fold_solutions[0] if fold_solutions else solver.zeros())
    return Fit(solver.head(solution), penalty, fit_fold_heads)


@dataclass
class FeatureBatches:
    """A loader whose samples are features."""

    features: Features
    device: torch.device
    smoothing: float = 0.0

    @property
    def dataset(self) -> Images:
        return self.features.dataset

    def __iter__(self) -> Iterator[Batch]:
        for part in self.features.in_chunks():
            ids = torch.from_numpy(part.ids).to(self.device)
            fields = {"samples": part.values.to(self.device), "labels": part.labels.to(self.device)}
            fields |= {"ids": ids, "positions": ids}
            step = Step(0, len(ids), Square(1))
            yield to_batch({**fields, "step": step, "ends_step": True}, self.dataset, self.smoothing)


class _Solver:
    """Minimises the mean loss plus `penalty / 2` times the squared norm of the weights.

    The penalty is for features that are centred and scaled to a mean square of 1, so it means the same for any
    backbone. They are all scaled alike, because those that vary little are mostly noise.
    """

    def __init__(self, features: Features, blank: nn.Linear, loss: Loss, smoothing: float) -> None:
        """`blank` has the head's shape, device and units."""
        self._blank, self._loss, self._smoothing, device = blank, loss, smoothing, blank.weight.device
        values = features.values.to(device)
        self._centre = values.mean(0) * (blank.bias is not None)
        values = values - self._centre
        scale = values.square().mean().sqrt().clamp(min=1e-12)
        # Along the principal axes each weight's curvature is known roughly, which saves most of the iterations.
        variances, axes = torch.linalg.eigh(((values / scale).T @ (values / scale) / len(values)).cpu().double())
        used = variances > 1e-7 * variances[-1]
        self._variances, self._axes = variances[used].float().to(device), axes[:, used].float().to(device) / scale

    def batches(self, features: Features) -> list[Batch]:
        """Return the features along the principal axes, in which a solution is."""
        turned = features._replace(values=(features.values.to(self._axes.device) - self._centre) @ self._axes)
        return list(FeatureBatches(turned, self._axes.device, self._smoothing))

    def zeros(self) -> torch.Tensor:
        """Return a solution, which has a row of weights for each output, followed by its bias."""
        return torch.zeros(self._blank.out_features, len(self._variances) + 1, device=self._axes.device)

    def loss(self, solution: torch.Tensor, batch: Batch) -> torch.Tensor:
        weights = {"weight": solution[:, :-1]} | ({} if self._blank.bias is None else {"bias": solution[:, -1]})
        return self._loss(torch.func.functional_call(self._blank, weights, (batch.samples,)), batch)

    @torch.enable_grad()
    def solve(self, batches: list[Batch], penalty: float, start: torch.Tensor) -> torch.Tensor:
        count, one = sum(len(batch.ids) for batch in batches), self._variances.new_ones(1)
        penalties = torch.cat([one.expand(len(self._variances)) * penalty, one * _BIAS_PENALTY])
        # L-BFGS works on weights that are stretched to about the same curvature.
        stretch = (torch.cat([self._variances, one]) / (4 * len(start)) + penalties).rsqrt()
        point = (start / stretch).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [point], max_iter=_MOST_ITERATIONS, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
        )

        def terms() -> Iterator[torch.Tensor]:
            yield (penalties * (point * stretch).square()).sum() / 2
            yield from (self.loss(point * stretch, batch) / count for batch in batches)

        def objective() -> torch.Tensor:
            optimizer.zero_grad()
            total = torch.zeros((), device=point.device)
            for term in terms():
                term.backward()
                total += term.detach()
            return total

        optimizer.step(objective)
        return point.detach() * stretch

    @torch.no_grad()
    def head(self, solution: torch.Tensor) -> nn.Linear:
        """Turn a solution into a head for features as the model gives them."""
        head = copy.deepcopy(self._blank)
        head.weight.copy_(solution[:, :-1] @ self._axes.T)
        if head.bias is not None:
            head.bias.copy_(solution[:, -1] - head.weight @ self._centre)
        return head


@torch.no_grad()
def _choose_penalty(solver: _Solver, features: Features, folds: NDArray[np.int64]) -> tuple[float, list[torch.Tensor]]:
    """Return the penalty with the lowest held-out loss, and its solution without each fold that was used.

    The search goes from strong to weak, each time from the last solution, until that loss has risen twice.
    """
    used = np.unique(folds[folds >= 0])[: _FOLDS if len(folds) <= _MOST_IMAGES_FOR_ALL_FOLDS else 1]
    if not len(used):
        log.warning("There are too few images or groups for cross-validation, so the penalty is a guess.")
        return _PENALTY_WITHOUT_FOLDS, []
    training = [solver.batches(features.select(folds != fold)) for fold in used]
    held_out = [solver.batches(features.select(folds == fold)) for fold in used]
    solutions = [solver.zeros()] * len(used)
    best_loss, best_penalty, best_solutions = np.inf, _PENALTY_WITHOUT_FOLDS, solutions
    for penalty in _PENALTIES:
        solutions = [solver.solve(batches, penalty, last) for batches, last in zip(training, solutions, strict=True)]
        loss = 0.0
        for solution, batches in zip(solutions, held_out, strict=True):
            loss += sum(float(solver.loss(solution, batch)) for batch in batches)
        if loss < best_loss:
            best_loss, best_penalty, best_solutions = loss, penalty, solutions
        elif penalty < best_penalty / 5:
            break
    log.info(
        f"Head: fitted to {len(folds)} images with an L2 penalty of {best_penalty:.2g}, which gave the lowest "
        f"held-out loss ({best_loss / np.isin(folds, used).sum():.4f}) on {len(used)} of {_FOLDS} folds"
    )
    return best_penalty, best_solutions


def assign_folds(features: Features, seed: int, duplicates: Pairs) -> NDArray[np.int64]:
    """Return each row's fold, or -1 for a class that has only one group. Each class is spread evenly.

    Groups stay whole. So do copies and near-duplicates, which would otherwise vouch for each other's labels.
    """
    dataset, count = features.dataset, len(features.ids)
    has_classes = features.labels.ndim == 1 and not features.labels.is_floating_point()
    classes = features.labels.numpy() if has_classes else np.zeros(count, np.int64)
    groups = -1 - np.arange(count)
    if isinstance(dataset, ImageDataset) and len(given := dataset.source.index.split_groups):
        groups = np.where(given[features.ids] == 0, groups, given[features.ids])

    row_of = {image: row for row, image in enumerate(features.ids.tolist())}
    similar = [(row_of[a], row_of[b]) for a, b in duplicates if a in row_of and b in row_of]
    # A large set of near-duplicates is what its class looks like, and a head without it could not learn that.
    sets = _join_groups(np.arange(count), similar)
    is_small = np.bincount(sets)[sets] <= np.minimum(_MOST_DUPLICATES_IN_A_FOLD, np.bincount(classes)[classes] / 2)
    pairs = _copies(features.values) + [(a, b) for a, b in similar if is_small[a] and is_small[b]]

    _, first_rows, group_of_row = np.unique(_join_groups(groups, pairs), return_index=True, return_inverse=True)
    # The groups are shuffled, sorted by class, and dealt out like cards.
    dealt = np.lexsort((KeyedRng("probe folds", seed).permutation(len(first_rows)), classes[first_rows]))
    folds = (dealt.argsort() % _FOLDS)[group_of_row]
    folds_of_class = np.bincount(np.unique(classes * _FOLDS + folds) // _FOLDS)
    return np.where(folds_of_class[classes] > 1, folds, -1)


def _copies(values: torch.Tensor) -> list[tuple[int, int]]:
    """Return pairs of rows that are equal up to rounding. Sorted along any direction, they are neighbours."""
    direction = torch.from_numpy(KeyedRng("probe copies").words(values.shape[1]) / 2**64 - 0.5).to(values.dtype)
    order = (values @ direction).argsort()
    neighbours = torch.stack([order[:-1], order[1:]], 1)
    gaps = torch.cat([(values[part[:, 1]] - values[part[:, 0]]).norm(dim=1) for part in neighbours.split(4096)])
    return [(a, b) for a, b in neighbours[gaps <= 1e-3 * values.var(0, correction=0).sum().sqrt()].tolist()]


def _join_groups(groups: NDArray[np.int64], pairs: Pairs) -> NDArray[np.int64]:
    """Return each row's group, once the groups of the two rows of each pair have been joined."""
    from scipy.sparse import coo_array, csgraph  # Here, so that other runs need not load it.

    _, groups = np.unique(groups, return_inverse=True)
    first, second = groups[np.array(pairs, np.int64).reshape(-1, 2).T]
    links = coo_array((np.ones(len(pairs)), (first, second)), shape=(len(groups), len(groups)))
    return np.asarray(csgraph.connected_components(links, directed=False)[1][groups], np.int64)
