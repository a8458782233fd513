"""Fitting a linear head to features with torch's L-BFGS, under any task's loss, and choosing its penalty."""

import copy
import itertools
import zlib
from collections.abc import Iterator, Sequence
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

_ROWS_AT_ONCE = 8192  # Keeps the logits small when there are many classes.
_MOST_ITERATIONS = 100
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without images finite.
MAX_IMAGES = 100_000
FOLDS = 5
_MOST_IMAGES_FOR_ALL_FOLDS = 20_000  # With more, one fold is large enough to choose by.
_LEAST_OF_A_CLASS = 5
_MOST_TWINS = 10
_PENALTIES = [10 ** (power / 2) for power in range(4, -15, -1)]
_PENALTY_WITHOUT_FOLDS = 0.1

Pairs = Sequence[tuple[int, int]]


def batches_of(features: Features, device: torch.device, smoothing: float = 0.0) -> Iterator[Batch]:
    """Batches whose samples are features."""
    for first in range(0, len(features.ids), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        ids = torch.from_numpy(features.ids[rows]).to(device)
        fields = {"samples": features.values[rows].to(device), "labels": features.labels[rows].to(device)}
        yield to_batch(
            fields | {"ids": ids, "positions": ids, "step": Step(first, len(ids), Square(1)), "ends_step": True},
            features.dataset,
            smoothing,
        )


class Solver:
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
        turned = features._replace(values=(features.values.to(self._axes.device) - self._centre) @ self._axes)
        return list(batches_of(turned, self._axes.device, self._smoothing))

    def zeros(self) -> torch.Tensor:
        """A solution has a row of weights for each output, followed by its bias."""
        return torch.zeros(self._blank.out_features, len(self._variances) + 1, device=self._axes.device)

    def outputs(self, solution: torch.Tensor, batch: Batch) -> torch.Tensor:
        weights = {"weight": solution[:, :-1]} | ({} if self._blank.bias is None else {"bias": solution[:, -1]})
        outputs: torch.Tensor = torch.func.functional_call(self._blank, weights, (batch.samples,))
        return outputs

    def loss(self, solution: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self._loss(self.outputs(solution, batch), batch)

    @torch.enable_grad()
    def solve(self, batches: list[Batch], penalty: float, start: torch.Tensor) -> torch.Tensor:
        count, ones = sum(len(batch.ids) for batch in batches), self._variances.new_ones(1)
        penalties = torch.cat([ones.expand(len(self._variances)) * penalty, ones * _BIAS_PENALTY])
        stretch = (torch.cat([self._variances, ones]) / (4 * len(start)) + penalties).rsqrt()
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
        """For features as the model gives them."""
        head = copy.deepcopy(self._blank)
        head.weight.copy_(solution[:, :-1] @ self._axes.T)
        if head.bias is not None:
            head.bias.copy_(solution[:, -1] - head.weight @ self._centre)
        return head


class Fit(NamedTuple):
    head: nn.Linear
    penalty: float


def ids_to_fit(train_set: Images, limit: int | None = None) -> NDArray[np.int64]:
    """All images, or a sample that has some of each class. It goes by their names, so added images change little."""
    limit = limit or MAX_IMAGES
    count = len(train_set) - train_set.added_unlabelled
    if count <= limit:
        return np.arange(count)
    if isinstance(train_set, ImageDataset):
        index = train_set.source.index
        draws = np.fromiter((zlib.crc32(name_bytes(index.name(image))) for image in range(count)), np.uint32, count)
        by_class = np.lexsort((draws, index.group_rows[:count]))
        classes = index.group_rows[by_class]
        is_among_first = np.arange(count) - np.searchsorted(classes, classes) < _LEAST_OF_A_CLASS
        if 2 * is_among_first.sum() <= limit:
            draws[by_class[is_among_first]] = 0
        ids = np.sort(np.argsort(draws, kind="stable")[:limit])
    else:
        ids = np.array(train_set.some_ids(limit))
    log.info(f"Fitting the head on a sample of {limit:,} of the {count:,} training images")
    return ids


class Fitter:
    def __init__(self, features: Features, new_head: nn.Linear, config: CfgNode, twins: Pairs = ()) -> None:
        """It fits under the config's loss, class weights and label smoothing. `twins` are pairs of near-duplicates."""
        task = build_supervised_task(config)
        task.criterion = task.build_criterion(LossOptions.from_config(config), features.dataset, new_head.weight.device)
        task.attach_to(new_head, training=False)
        strata = features.labels if features.labels.ndim == 1 else torch.zeros(len(features.ids), dtype=torch.int64)
        self._features = features
        self._solver = Solver(features, new_head, task.loss, config.MODEL.LABEL_SMOOTHING)
        self._folds = _assign_folds(features, strata, config.DATA.SEED, twins)
        self._fold_solutions: list[torch.Tensor] = []  # From `fit`, for each fold that chose the penalty.

    def fit(self) -> Fit:
        penalty, self._fold_solutions = self._choose_penalty()
        start = self._fold_solutions[0] if self._fold_solutions else self._solver.zeros()
        solution = self._solver.solve(self._solver.batches(self._features), penalty, start)
        return Fit(self._solver.head(solution), penalty)

    @torch.no_grad()
    def heads_without_each_fold(self, penalty: float) -> list[tuple[NDArray[np.int64], nn.Linear]]:
        """Each fold's images, with a head that has not seen them.

        It goes on from the search's solutions: from zeros, a weak penalty lets L-BFGS stop at a head that fits noise.
        """
        solver, features, heads = self._solver, self._features, []
        starts = itertools.chain(self._fold_solutions, itertools.repeat(solver.zeros()))
        for fold, start in zip(np.unique(self._folds[self._folds >= 0]), starts, strict=False):
            solution = solver.solve(solver.batches(features.select(self._folds != fold)), penalty, start)
            heads.append((features.ids[self._folds == fold], solver.head(solution)))
        return heads

    @torch.no_grad()
    def _choose_penalty(self) -> tuple[float, list[torch.Tensor]]:
        """It goes from strong to weak, each time from the last solution, until the held-out loss has risen twice."""
        solver, features, folds = self._solver, self._features, np.unique(self._folds[self._folds >= 0])
        if not len(folds):
            log.warning("There are too few images or groups for cross-validation, so the penalty is a guess.")
            return _PENALTY_WITHOUT_FOLDS, []
        folds = folds[: FOLDS if len(features.ids) <= _MOST_IMAGES_FOR_ALL_FOLDS else 1]
        splits = [
            [solver.batches(features.select(side)) for side in (self._folds != fold, self._folds == fold)]
            for fold in folds
        ]
        solutions, held_out = [solver.zeros()] * len(folds), np.isin(self._folds, folds).sum()
        best = (np.inf, _PENALTY_WITHOUT_FOLDS, solutions)
        for penalty in _PENALTIES:
            solutions = [solver.solve(rest, penalty, last) for (rest, _), last in zip(splits, solutions, strict=True)]
            pairs = zip(splits, solutions, strict=True)
            loss = sum(float(solver.loss(each, batch)) for (_, fold), each in pairs for batch in fold) / held_out
            if loss < best[0]:
                best = (loss, penalty, solutions)
            elif penalty < best[1] / 5:
                break
        log.info(
            f"Head: fitted to {len(features.ids)} images with an L2 penalty of {best[1]:.2g}, which gave the lowest "
            f"held-out loss ({best[0]:.4f}) on {len(folds)} of {FOLDS} folds"
        )
        return best[1], best[2]


def _assign_folds(features: Features, strata: torch.Tensor, seed: int, twins: Pairs) -> NDArray[np.int64]:
    """Each row's fold, or -1 for a class that has only one group. Each class is spread evenly.

    Groups stay whole. So do copies of an image, and a few twins, which would otherwise vouch for each other's labels.
    """
    dataset, count = features.dataset, len(features.ids)
    groups = -1 - np.arange(count)
    if isinstance(dataset, ImageDataset) and len(given := dataset.source.index.split_groups):
        groups = np.where(given[features.ids] == 0, groups, given[features.ids])
    row_of = {image: row for row, image in enumerate(features.ids.tolist())} if twins else {}
    twin_rows = [(row_of[a], row_of[b]) for a, b in twins if a in row_of and b in row_of]
    pairs = _copies(features.values) + _few_twins(twin_rows, strata.numpy())
    _, first_rows, group_of_row = np.unique(_joined(groups, pairs), return_index=True, return_inverse=True)
    dealt = np.lexsort((KeyedRng("probe folds", seed).permutation(len(first_rows)), strata.numpy()[first_rows]))
    folds = (dealt.argsort() % FOLDS)[group_of_row]
    folds_of_stratum = np.bincount(np.unique(strata.numpy() * FOLDS + folds) // FOLDS)
    return np.where(folds_of_stratum[strata.numpy()] > 1, folds, -1)


def _few_twins(twins: Pairs, strata: NDArray[np.int64]) -> list[tuple[int, int]]:
    """Leave out large sets of twins. They are what their class looks like, and a head without them cannot learn it."""
    sets = _joined(np.arange(len(strata)), twins)
    is_few = np.bincount(sets)[sets] <= np.minimum(_MOST_TWINS, np.bincount(strata)[strata] / 2)
    return [(first, second) for first, second in twins if is_few[first] and is_few[second]]


def _copies(values: torch.Tensor) -> list[tuple[int, int]]:
    """Rows that are equal up to rounding. Sorted along any direction, they are neighbours."""
    direction = torch.from_numpy(KeyedRng("probe copies").words(values.shape[1]) / 2**64 - 0.5).to(values.dtype)
    order = (values @ direction).argsort()
    gaps = torch.cat([(values[rows[1:]] - values[rows[:-1]]).norm(dim=1) for rows in _overlapping(order)])
    rows = (gaps <= 1e-3 * values.var(0, correction=0).sum().sqrt()).nonzero()[:, 0]
    return list(zip(order[rows].tolist(), order[rows + 1].tolist(), strict=True))


def _overlapping(order: torch.Tensor, size: int = 4096) -> list[torch.Tensor]:
    return [order[first : first + size + 1] for first in range(0, len(order), size)]


def _joined(groups: NDArray[np.int64], pairs: Pairs) -> NDArray[np.int64]:
    """The two rows of each pair come into one group."""
    from scipy.sparse import coo_array, csgraph  # Here, so that other runs need not load it.

    _, groups = np.unique(groups, return_inverse=True)
    first, second = groups[np.array(pairs, np.int64).reshape(-1, 2).T]
    links = coo_array((np.ones(len(pairs)), (first, second)), shape=(len(groups), len(groups)))
    return np.asarray(csgraph.connected_components(links, directed=False)[1][groups], np.int64)
