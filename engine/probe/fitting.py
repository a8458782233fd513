"""Fitting a head to the training split, with the penalty chosen by cross-validation."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sources.entries import name_bytes
from vitkiln.utils.log import log
from vitkiln.utils.random import Draws

from ..objectives.build import objective_for
from ..tasks.classification import Classification
from .features import Features
from .solver import Solver

MAX_IMAGES = 100_000
FOLDS = 5
_MOST_IMAGES_FOR_ALL_FOLDS = 20_000  # With more, one fold is large enough to choose by.
_LEAST_OF_A_CLASS = 5
_PENALTIES = [10 ** (power / 2) for power in range(4, -15, -1)]
_PENALTY_WITHOUT_FOLDS = 0.1

Pairs = Sequence[tuple[int, int]]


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
        objective, device = objective_for(config), new_head.weight.device
        task = objective.task(config)
        assert isinstance(task, Classification)
        task.criterion = objective.loss(config, features.dataset, device)
        objective.prepare(task, new_head, config)
        self._features = features
        self._solver = Solver(features, new_head, task.loss, config.MODEL.LABEL_SMOOTHING)
        self._folds = _assign_folds(features, objective.strata(features.labels), config.DATA.SEED, twins)

    def fit(self) -> Fit:
        penalty, start = self._choose_penalty()
        solution = self._solver.solve(self._solver.batches(self._features), penalty, start)
        return Fit(self._solver.head(solution), penalty)

    @torch.no_grad()
    def heads_without_each_fold(self, penalty: float) -> list[tuple[NDArray[np.int64], nn.Linear]]:
        """Each fold's images, with a head that has not seen them."""
        solver, features, heads = self._solver, self._features, []
        for fold in np.unique(self._folds[self._folds >= 0]):
            solution = solver.solve(solver.batches(features.select(self._folds != fold)), penalty, solver.zeros())
            heads.append((features.ids[self._folds == fold], solver.head(solution)))
        return heads

    @torch.no_grad()
    def _choose_penalty(self) -> tuple[float, torch.Tensor]:
        """It goes from strong to weak, each time from the last solution, until the held-out loss has risen twice."""
        solver, features, folds = self._solver, self._features, np.unique(self._folds[self._folds >= 0])
        if not len(folds):
            log.warning("There are too few images or groups for cross-validation, so the penalty is a guess.")
            return _PENALTY_WITHOUT_FOLDS, solver.zeros()
        folds = folds[: FOLDS if len(features.ids) <= _MOST_IMAGES_FOR_ALL_FOLDS else 1]
        splits = [
            [solver.batches(features.select(side)) for side in (self._folds != fold, self._folds == fold)]
            for fold in folds
        ]
        solutions, held_out = [solver.zeros()] * len(folds), np.isin(self._folds, folds).sum()
        best = (np.inf, _PENALTY_WITHOUT_FOLDS, solver.zeros())
        for penalty in _PENALTIES:
            solutions = [solver.solve(rest, penalty, last) for (rest, _), last in zip(splits, solutions, strict=True)]
            pairs = zip(splits, solutions, strict=True)
            loss = sum(float(solver.loss(each, batch)) for (_, fold), each in pairs for batch in fold) / held_out
            if loss < best[0]:
                best = (loss, penalty, solutions[0])
            elif penalty < best[1] / 5:
                break
        log.info(
            f"Head: fitted to {len(features.ids)} images with an L2 penalty of {best[1]:.2g}, which gave the lowest "
            f"held-out loss ({best[0]:.4f}) on {len(folds)} of {FOLDS} folds"
        )
        return best[1], best[2]


def _assign_folds(features: Features, strata: torch.Tensor, seed: int, twins: Pairs) -> NDArray[np.int64]:
    """Each row's fold, or -1 for a class that has only one group. Each class is spread evenly.

    Groups stay whole. So do copies of an image, which would otherwise vouch for each other's labels.
    """
    dataset, count = features.dataset, len(features.ids)
    groups = -1 - np.arange(count)
    if isinstance(dataset, ImageDataset) and len(given := dataset.source.index.split_groups):
        groups = np.where(given[features.ids] == 0, groups, given[features.ids])
    row_of = {image: row for row, image in enumerate(features.ids.tolist())} if twins else {}
    pairs = _copies(features.values) + [(row_of[a], row_of[b]) for a, b in twins if a in row_of and b in row_of]
    _, first_rows, group_of_row = np.unique(_joined(groups, pairs), return_index=True, return_inverse=True)
    dealt = np.lexsort((Draws("probe folds", seed).permutation(len(first_rows)), strata.numpy()[first_rows]))
    folds = (dealt.argsort() % FOLDS)[group_of_row]
    folds_of_stratum = np.bincount(np.unique(strata.numpy() * FOLDS + folds) // FOLDS)
    return np.where(folds_of_stratum[strata.numpy()] > 1, folds, -1)


def _copies(values: torch.Tensor) -> list[tuple[int, int]]:
    """Rows that are equal up to rounding. Sorted along any direction, they are neighbours."""
    direction = torch.from_numpy(Draws("probe copies").words(values.shape[1]) / 2**64 - 0.5).to(values.dtype)
    order = (values @ direction).argsort()
    gaps = torch.cat([(values[rows[1:]] - values[rows[:-1]]).norm(dim=1) for rows in _overlapping(order)])
    rows = (gaps <= 1e-3 * values.var(0, correction=0).sum().sqrt()).nonzero()[:, 0]
    return list(zip(order[rows].tolist(), order[rows + 1].tolist(), strict=True))


def _overlapping(order: torch.Tensor, size: int = 4096) -> list[torch.Tensor]:
    return [order[first : first + size + 1] for first in range(0, len(order), size)]


def _joined(groups: NDArray[np.int64], pairs: Pairs) -> NDArray[np.int64]:
    """The two rows of each pair come into one group."""
    merged_into: dict[int, int] = {}

    def final(group: int) -> int:
        while group in merged_into:
            group = merged_into[group]
        return group

    for pair in pairs:
        first, second = (final(int(groups[row])) for row in pair)
        if first != second:
            merged_into[second] = first
    return np.array(list(map(final, groups.tolist())))
