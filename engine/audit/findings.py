"""The two searches of an audit, over the images of all splits: for doubtful labels, and for the same picture twice.

Features and small sketches only nominate a pair, and pixels decide: features are also alike for two similar roses.
A copy may have been retouched or recoloured. But the frames of a fixed camera are as alike as that, so where many
images share a scene, two of them are copies only if they agree at every spot.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.shapes import Image
from vitkiln.engine.audit.pixels import Alignment, align, laid_over, largest_difference, sketch, thumbnail
from vitkiln.engine.probe.features import Features
from vitkiln.engine.probe.fitting import Fit, Fitter
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.supervised import LabelCheck
from vitkiln.utils.log import log, progress
from vitkiln.utils.machine import usable_cores

_SIMILARITIES_AT_ONCE = 1 << 26  # 256 MB on the device.
NEIGHBOURS, LEAST_COSINE, LEAST_SKETCH_COSINE = 3, 0.4, 0.8
LEAST_SIMILARITY = 0.8
_SCENE_SIMILARITY, _VIEWS_OF_A_SCENE = 0.65, 4  # An image shows a shared scene if it is so similar to so many others.
MOST_DIFFERENCE = 18
_ROWS_AT_ONCE, _THUMBNAILS_KEPT = 4096, 20_000

Pair = tuple[int, int]


def nearest_pairs(
    queries: torch.Tensor, rows: torch.Tensor, sides: NDArray[np.int64], count: int, least: float
) -> set[Pair]:
    """Each row with the `count` nearest to its query on each side, such as a split, from a cosine of `least`.

    Copies within one split therefore cannot crowd out a copy in another. A pair has its lower row first.
    """
    # Without centring, all features after a ReLU point much the same way, and so do all frames of a fixed camera.
    centre = rows.mean(0)
    queries, rows = (F.normalize((each - centre).flatten(1)) for each in (queries, rows))
    pairs: set[Pair] = set()
    for side in np.unique(sides):
        columns = torch.from_numpy(np.flatnonzero(sides == side)).to(rows.device)
        others = rows[columns].T
        for block in torch.arange(len(rows), device=rows.device).split(max(1, _SIMILARITIES_AT_ONCE // len(columns))):
            cosines, nearest = (queries[block] @ others).topk(min(count + 1, len(columns)))
            found = torch.stack([block[:, None].expand_as(nearest), columns[nearest]], -1)[cosines >= least]
            pairs.update((min(pair), max(pair)) for pair in found.tolist() if pair[0] != pair[1])
    return pairs


@dataclass(frozen=True)
class Item:
    split: str
    dataset: Images
    index: int

    @property
    def name(self) -> str:
        return self.dataset.name(self.index)


class JudgedImage(NamedTuple):
    item: Item
    verdict: LabelCheck


class Twins(NamedTuple):
    first: JudgedImage  # Of the later split, if they lie in two.
    second: JudgedImage
    similarity: float

    @property
    def spans_splits(self) -> bool:
        return self.first.item.split != self.second.item.split

    @property
    def spans_labels(self) -> bool:
        return self.first.verdict.label != self.second.verdict.label


@torch.no_grad()
def judge_labels(splits: dict[str, Features], fitter: Fitter, fit: Fit, config: CfgNode) -> list[JudgedImage]:
    """For every image, in the order of the splits, by a head that has not been fitted to it."""
    task, classes = build_supervised_task(config), splits["train"].dataset.classes
    suspects: list[JudgedImage] = []

    def outputs_of(head: nn.Linear, values: torch.Tensor) -> torch.Tensor:
        return task.activate(head(values.to(head.weight.device))).cpu()

    for split, features in splits.items():
        unseen = fitter.heads_without_each_fold(fit.penalty) if split == "train" else []
        for first in range(0, len(features.ids), _ROWS_AT_ONCE):
            part = features.select(np.arange(len(features.ids))[first : first + _ROWS_AT_ONCE])
            outputs = outputs_of(fit.head, part.values)
            for ids, head in unseen:
                rows = torch.from_numpy(np.isin(part.ids, ids))
                outputs[rows] = outputs_of(head, part.values[rows])
            verdicts = task.check_labels(outputs, part.labels, classes, fit.head)
            items = (Item(split, features.dataset, index) for index in part.ids.tolist())
            suspects += map(JudgedImage, items, verdicts)
    return suspects


class Alike(NamedTuple):
    """Two near-duplicates, by their rows among the images of all splits."""

    earlier: int
    later: int
    similarity: float


class _Search:
    """The images of all splits, by their rows, and those pairs of them that have been found to be alike."""

    def __init__(self, splits: dict[str, Features], device: torch.device) -> None:
        images = [(features.dataset, index) for features in splits.values() for index in features.ids.tolist()]
        self.sides = np.repeat(np.arange(len(splits)), [len(features.ids) for features in splits.values()])
        self.thumbnail = lru_cache(_THUMBNAILS_KEPT)(lambda row: thumbnail(*images[row]))
        self.alike: dict[Pair, Alignment] = {}
        self._compared: set[Pair] = set()
        self._device = device
        self._threads = usable_cores() if isinstance(splits["train"].dataset, ImageDataset) else 1

    def sketches(self, picture_of: Callable[[int], Image], rows: Sequence[int]) -> torch.Tensor:
        sketches = self._map(lambda row: sketch(picture_of(row)), rows, "reading")
        return torch.from_numpy(np.stack(sketches)).to(self._device)

    def compare(self, nominated: set[Pair]) -> None:
        pairs = sorted(nominated - self._compared)
        self._compared.update(pairs)
        log.info(f"Comparing the pixels of {len(pairs)} pairs of similar images")
        alignments = self._map(lambda pair: align(*map(self.thumbnail, pair)), pairs, "comparing")
        for pair, alignment in zip(pairs, alignments, strict=True):
            if alignment.similarity >= _SCENE_SIMILARITY:
                self.alike[pair] = alignment

    def look_alikes(self) -> dict[int, list[int]]:
        """Those of each image that has any. The first is neither cropped nor mirrored, as far as that can be told."""
        others, in_place = defaultdict(list), Counter[int]()
        for (first, second), alignment in self.alike.items():
            others[first].append(second)
            others[second].append(first)
            if alignment.is_in_place:
                in_place.update((first, second))
        return {row: sorted(each, key=in_place.__getitem__, reverse=True) for row, each in others.items()}

    def laid_over(self, row: int, other: int) -> Image:
        warp = self.alike[row, other].warp if row < other else np.linalg.pinv(self.alike[other, row].warp)
        return laid_over(self.thumbnail(row), self.thumbnail(other), warp)

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> list[Any]:
        chunks = [items[first : first + 256] for first in range(0, len(items), 256)]
        with ThreadPoolExecutor(self._threads) as pool:
            results = progress(pool.map(lambda chunk: list(map(function, chunk)), chunks), title)
            return list(itertools.chain.from_iterable(results))


def find_twins(splits: dict[str, Features], device: torch.device) -> list[Alike]:
    search = _Search(splits, device)
    features = torch.cat([each.values for each in splits.values()]).to(device)
    sketches = search.sketches(search.thumbnail, range(len(features)))
    search.compare(
        nearest_pairs(features, features, search.sides, NEIGHBOURS, LEAST_COSINE)
        | nearest_pairs(sketches, sketches, search.sides, 1, LEAST_SKETCH_COSINE)
        | nearest_pairs(sketches.flip(2), sketches, search.sides, 1, LEAST_SKETCH_COSINE)
    )
    others = search.look_alikes()
    if frames := {row for row in others if len(others[row]) >= _VIEWS_OF_A_SCENE}:
        log.info(f"{len(frames)} images share a scene with several others, so they are twins only if no spot differs")
        # A crop of one frame is about as near to every frame as to its own, until it is laid over the scene.
        queries, rows = sketches.clone(), list(others)
        queries[rows] = search.sketches(lambda row: search.laid_over(row, others[row][0]), rows)
        search.compare(nearest_pairs(queries, sketches, search.sides, NEIGHBOURS, LEAST_SKETCH_COSINE))

    def are_twins(first: int, second: int) -> bool:
        if frames.isdisjoint((first, second)):
            return True
        return largest_difference(search.laid_over(first, second), search.thumbnail(second)) <= MOST_DIFFERENCE

    similar = [Alike(*pair, each.similarity) for pair, each in sorted(search.alike.items())]
    return [pair for pair in similar if pair.similarity >= LEAST_SIMILARITY and are_twins(pair.earlier, pair.later)]


def ranked_twins(pairs: list[Alike], judged: list[JudgedImage]) -> list[Twins]:
    """Those across splits come first, then those with different labels."""
    found = [Twins(judged[pair.later], judged[pair.earlier], pair.similarity) for pair in pairs]
    return sorted(found, key=lambda twins: (not twins.spans_splits, not twins.spans_labels, -twins.similarity))
