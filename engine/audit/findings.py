"""The two searches of an audit, over the images of all splits: for doubtful labels, and for the same picture twice.

Features only nominate a pair, and pixels decide: features are also alike for two similar roses.
"""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.shapes import Box, Image, Region
from vitkiln.utils.log import log, progress
from vitkiln.utils.machine import usable_cores

from ..objectives.base import Verdict
from ..objectives.build import objective_for
from ..probe.features import Features
from ..probe.fitting import Fit, Fitter

_SIMILARITIES_AT_ONCE = 1 << 26  # 256 MB on the device.
LEAST_SIMILARITY = 0.8
_SIDE, _MARGIN = 48, 6
_RATIO = 1.05  # Between the magnifications that are tried, up to a crop that keeps three quarters of a side.
_MOST_STEPS = 6
NEIGHBOURS, LEAST_COSINE = 3, 0.4
_ROWS_AT_ONCE, _THUMBNAILS_KEPT = 4096, 50_000


def nearest_pairs(
    features: torch.Tensor, sides: NDArray[np.int64], count: int, least: float, device: torch.device
) -> NDArray[np.int64]:
    """Each row with its `count` nearest on each side, such as a split, if their cosine is at least `least`.

    Copies within one split therefore cannot crowd out a copy in another. A pair is listed once, lower row first.
    """
    # Without centring, all features after a ReLU point much the same way.
    features = features.to(device)
    features, pairs = F.normalize(features - features.mean(0)), [np.empty((0, 2), np.int64)]
    for side in np.unique(sides):
        columns = torch.from_numpy(np.flatnonzero(sides == side)).to(device)
        others = features[columns].T
        for rows in torch.arange(len(features), device=device).split(max(1, _SIMILARITIES_AT_ONCE // len(columns))):
            cosines, nearest = (features[rows] @ others).topk(min(count + 1, len(columns)))
            found = torch.stack([rows[:, None].expand_as(nearest), columns[nearest]], -1)[cosines >= least]
            pairs.append(found[found[:, 0] != found[:, 1]].sort(1).values.cpu().numpy())
    return np.unique(np.concatenate(pairs), axis=0)


def thumbnail(dataset: Images, index: int) -> Image:
    image = dataset.sample(index, lambda _: Region(Box(), 2 * _SIDE, 2 * _SIDE)).image
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (2 * _SIDE, 2 * _SIDE), interpolation=cv2.INTER_AREA)


def similarity(first: Image, second: Image) -> float:
    """The correlation of two thumbnails' details, at the shift and magnification at which it is highest."""
    if np.array_equal(first, second):
        return 1.0
    details = [_details(first), _details(second)]
    tried: dict[tuple[int, int], float] = {}

    def correlation(steps: tuple[int, int]) -> float:
        """A crop is magnified, so its thumbnail is shrunk. A negative step does that to the other image."""
        if steps not in tried:
            one, other = (
                _shrunk(each, [_RATIO ** max(0, sign * step) for step in steps])
                for each, sign in zip(details, (1, -1), strict=True)
            )
            inner, outer = (one, other) if one.size <= other.size else (other, one)
            height, width = (min(sides) - 2 * _MARGIN for sides in zip(inner.shape, outer.shape, strict=True))
            top, left = (len(inner) - height) // 2, (inner.shape[1] - width) // 2
            centre = inner[top : top + height, left : left + width]
            is_blank = centre.std() < 0.05  # OpenCV would call that a perfect match.
            tried[steps] = 0 if is_blank else float(cv2.matchTemplate(outer, centre, cv2.TM_CCOEFF_NORMED).max())
        return tried[steps]

    coarse = range(-_MOST_STEPS + 1, _MOST_STEPS, 3)
    starts = [(0, 0), *(steps for step in coarse for steps in ((step, step), (step, 0), (0, step)))]
    best, last = max(starts, key=correlation), None
    while best != last and correlation(best) > LEAST_SIMILARITY / 2:
        last, around = best, [(best[0] + x, best[1] + y) for x in (0, -1, 1) for y in (0, -1, 1)]
        best = max((steps for steps in around if max(map(abs, steps)) <= _MOST_STEPS), key=correlation)
    return correlation(best)


def _details(image: Image) -> NDArray[np.float32]:
    """Without the slow changes, which unrelated photos often share, and the finest, which a JPEG loses."""
    values = image.astype(np.float32)
    return np.asarray(cv2.GaussianBlur(values, (0, 0), 1.2) - cv2.GaussianBlur(values, (0, 0), 3), np.float32)


def _shrunk(details: NDArray[np.float32], factors: list[float]) -> NDArray[np.float32]:
    return np.asarray(cv2.resize(details, [round(_SIDE / factor) for factor in factors]), np.float32)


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
