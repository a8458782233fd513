"""The two searches of an audit, over the images of all splits."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.shapes import Image
from vitkiln.utils.log import log, progress
from vitkiln.utils.machine import usable_cores

from ..objectives.base import Verdict
from ..objectives.build import objective_for
from ..probe.features import Features
from ..probe.fitting import Fit, Fitter
from .neighbours import nearest_pairs
from .twins import LEAST_SIMILARITY, similarity, thumbnail

NEIGHBOURS, LEAST_COSINE = 3, 0.4
_ROWS_AT_ONCE, _THUMBNAILS_KEPT = 4096, 50_000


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
    verdict: Verdict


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
    objective, classes = objective_for(config), splits["train"].dataset.classes
    suspects: list[JudgedImage] = []

    def outputs_of(head: nn.Linear, values: torch.Tensor) -> torch.Tensor:
        return objective.activate(head(values.to(head.weight.device))).cpu()

    for split, features in splits.items():
        unseen = fitter.heads_without_each_fold(fit.penalty) if split == "train" else []
        for first in range(0, len(features.ids), _ROWS_AT_ONCE):
            part = features.select(np.arange(len(features.ids))[first : first + _ROWS_AT_ONCE])
            outputs = outputs_of(fit.head, part.values)
            for ids, head in unseen:
                rows = torch.from_numpy(np.isin(part.ids, ids))
                outputs[rows] = outputs_of(head, part.values[rows])
            verdicts = objective.judge(outputs, part.labels, classes, fit.head, config)
            items = (Item(split, features.dataset, index) for index in part.ids.tolist())
            suspects += map(JudgedImage, items, verdicts)
    return suspects


class Alike(NamedTuple):
    """Two near-duplicates, by their rows among the images of all splits."""

    earlier: int
    later: int
    similarity: float


def find_twins(splits: dict[str, Features], device: torch.device) -> list[Alike]:
    images = [(features.dataset, index) for features in splits.values() for index in features.ids.tolist()]

    @lru_cache(_THUMBNAILS_KEPT)
    def thumbnail_of(row: int) -> Image:
        return thumbnail(*images[row])

    def compare(pairs: list[list[int]]) -> list[Alike]:
        compared = (Alike(a, b, similarity(thumbnail_of(a), thumbnail_of(b))) for a, b in pairs)
        return [pair for pair in compared if pair.similarity >= LEAST_SIMILARITY]

    sides = np.repeat(np.arange(len(splits)), [len(features.ids) for features in splits.values()])
    values = torch.cat([features.values for features in splits.values()])
    pairs = nearest_pairs(values, sides, NEIGHBOURS, LEAST_COSINE, device)
    log.info(f"Comparing the pixels of {len(pairs)} pairs of images with similar features")
    chunks = [pairs[first : first + 256].tolist() for first in range(0, len(pairs), 256)]
    is_thread_safe = isinstance(splits["train"].dataset, ImageDataset)
    with ThreadPoolExecutor(usable_cores() if is_thread_safe else 1) as pool:
        return list(itertools.chain.from_iterable(progress(pool.map(compare, chunks), "comparing")))


def ranked_twins(pairs: list[Alike], judged: list[JudgedImage]) -> list[Twins]:
    """Those across splits come first, then those with different labels."""
    found = [Twins(judged[pair.later], judged[pair.earlier], pair.similarity) for pair in pairs]
    return sorted(found, key=lambda twins: (not twins.spans_splits, not twins.spans_labels, -twins.similarity))
