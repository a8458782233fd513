"""Finding the same picture twice, among the images of all splits.

Features and small sketches only nominate a pair, and pixels decide: features are also alike for two similar roses.
A copy may have been retouched or recoloured. But the frames of a fixed camera are as alike as that, so where many
images share a scene, two of them are copies only if they agree at every spot.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.shapes import Box, Image, Region
from vitkiln.engine.probe.features import Features
from vitkiln.utils.log import log, progress
from vitkiln.utils.machine import usable_cores

# Nominating pairs
_NEIGHBOURS, _LEAST_COSINE, _LEAST_SKETCH_COSINE = 3, 0.4, 0.8
_SIMILARITIES_AT_ONCE = 1 << 26  # 256 MB on the device.
_SIDE, _SKETCH_SIDE, _THUMBNAILS_KEPT = 96, 12, 20_000
# Aligning two thumbnails
_SEARCHED, _MARGIN = _SIDE // 2, 8  # The search runs at half the size, and shifts by up to the margin.
_FACTORS = (0.77, 0.84, 0.92, 1.09, 1.19, 1.3)
_ZOOMS = [(1.0, 1.0), *(zoom for factor in _FACTORS for zoom in ((factor, factor), (factor, 1), (1, factor)))]
_WORTH_REFINING = 0.35
_REFINING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
# Deciding
LEAST_SIMILARITY = 0.8
_SCENE_SIMILARITY, _VIEWS_OF_A_SCENE = 0.65, 4  # An image shows a shared scene if it is so similar to so many others.
_MOST_DIFFERENCE = 18

Pair = tuple[int, int]  # Two rows among the images of all splits, the lower first.


class Alignment(NamedTuple):
    similarity: float  # The correlation of the two images' details.
    warp: NDArray[Any]  # A 3 x 3 matrix, from the first thumbnail's coordinates to the second's.

    @property
    def is_in_place(self) -> bool:
        corners = np.array([[0, _SIDE], [0, _SIDE], [1, 1]])
        return bool(np.abs(self.warp @ corners - corners).max() < 1)


def find_duplicates(splits: Sequence[Features], device: torch.device) -> dict[Pair, float]:
    """Return the pairs of near-duplicates, with their similarity."""
    search = _Search(splits, device)
    sides = np.repeat(np.arange(len(splits)), [len(split.ids) for split in splits])
    features = torch.cat([split.values for split in splits]).to(device)
    sketches = search.sketches(search.thumbnail, range(len(features)))
    search.compare(
        nearest_pairs(features, features, sides, _NEIGHBOURS, _LEAST_COSINE)
        | nearest_pairs(sketches, sketches, sides, 1, _LEAST_SKETCH_COSINE)
        | nearest_pairs(sketches.flip(2), sketches, sides, 1, _LEAST_SKETCH_COSINE)
    )
    others = search.look_alikes()
    if frames := {row for row in others if len(others[row]) >= _VIEWS_OF_A_SCENE}:
        log.info(f"{len(frames)} images share a scene with several others, so they are twins only if no spot differs")
        # A crop of one frame is about as near to every frame as to its own, until it is laid over the scene.
        queries, rows = sketches.clone(), list(others)
        queries[rows] = search.sketches(lambda row: search.overlay(row, others[row][0]), rows)
        search.compare(nearest_pairs(queries, sketches, sides, _NEIGHBOURS, _LEAST_SKETCH_COSINE))

    def differ(first: int, second: int) -> bool:
        return _largest_difference(search.overlay(first, second), search.thumbnail(second)) > _MOST_DIFFERENCE

    return {
        pair: alignment.similarity
        for pair, alignment in sorted(search.alike.items())
        if alignment.similarity >= LEAST_SIMILARITY and (frames.isdisjoint(pair) or not differ(*pair))
    }


def nearest_pairs(
    queries: torch.Tensor, rows: torch.Tensor, sides: NDArray[np.int64], count: int, least: float
) -> set[Pair]:
    """Pair each row with the `count` nearest to its query on each side, such as a split, from a cosine of `least`.

    Copies within one split therefore cannot crowd out a copy in another.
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


class _Search:
    """The images of all splits, by their rows, and those pairs of them that have been found to be alike."""

    def __init__(self, splits: Sequence[Features], device: torch.device) -> None:
        images = [(split.dataset, index) for split in splits for index in split.ids.tolist()]
        self.thumbnail = lru_cache(_THUMBNAILS_KEPT)(lambda row: thumbnail(*images[row]))
        self.alike: dict[Pair, Alignment] = {}
        self._compared: set[Pair] = set()
        self._device = device
        self._threads = usable_cores() if isinstance(splits[0].dataset, ImageDataset) else 1

    def sketches(self, picture_of: Callable[[int], Image], rows: Sequence[int]) -> torch.Tensor:
        sketches = self._map(lambda row: _sketch(picture_of(row)), rows, "reading")
        return torch.from_numpy(np.stack(sketches)).to(self._device)

    def compare(self, nominated: set[Pair]) -> None:
        """Align the pairs that are new, and note those that are alike."""
        pairs = sorted(nominated - self._compared)
        self._compared.update(pairs)
        log.info(f"Comparing the pixels of {len(pairs)} pairs of similar images")
        alignments = self._map(lambda pair: align(*map(self.thumbnail, pair)), pairs, "comparing")
        for pair, alignment in zip(pairs, alignments, strict=True):
            if alignment.similarity >= _SCENE_SIMILARITY:
                self.alike[pair] = alignment

    def look_alikes(self) -> dict[int, list[int]]:
        """Return the rows that each row looks like. The first is neither cropped nor mirrored, if that can be told."""
        others, in_place = defaultdict(list), Counter[int]()
        for (first, second), alignment in self.alike.items():
            others[first].append(second)
            others[second].append(first)
            if alignment.is_in_place:
                in_place.update((first, second))
        return {row: sorted(each, key=in_place.__getitem__, reverse=True) for row, each in others.items()}

    def overlay(self, row: int, other: int) -> Image:
        """Warp a thumbnail onto one that it looks like, which shows where the first does not reach."""
        warp = self.alike[row, other].warp if row < other else np.linalg.pinv(self.alike[other, row].warp)
        below = self.thumbnail(other).copy()
        return cv2.warpAffine(self.thumbnail(row), warp[:2], (_SIDE, _SIDE), below, borderMode=cv2.BORDER_TRANSPARENT)

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any], title: str) -> list[Any]:
        chunks = [items[first : first + 256] for first in range(0, len(items), 256)]
        with ThreadPoolExecutor(self._threads) as pool:
            results = progress(pool.map(lambda chunk: list(map(function, chunk)), chunks), title)
            return list(itertools.chain.from_iterable(results))


def thumbnail(dataset: Images, index: int) -> Image:
    image = dataset.sample(index, lambda _: Region(Box(), _SIDE, _SIDE)).image
    return cv2.resize(image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)


def _sketch(image: Image) -> NDArray[np.float32]:
    """Return a thumbnail in few enough pixels to search among all images."""
    values = cv2.resize(image.astype(np.float32), (_SKETCH_SIDE, _SKETCH_SIDE), interpolation=cv2.INTER_AREA)
    return np.asarray((values - values.mean()) / (values.std() + 1), np.float32)


def align(first: Image, second: Image) -> Alignment:
    """Find the mirroring, magnification and shift under which two thumbnails are most alike."""
    if np.array_equal(first, second):
        return Alignment(1.0, np.eye(3))
    ours, theirs, side = _details(first), _details(second), _SEARCHED - 2 * _MARGIN
    tried = []
    for (x, y), mirror in itertools.product(_ZOOMS, (1, -1)):
        cut = _scaling(mirror * x, y, _SEARCHED, side)
        centre = cv2.warpAffine(ours, cut[:2], (side, side))
        _, score, _, corner = cv2.minMaxLoc(cv2.matchTemplate(theirs, centre, cv2.TM_CCOEFF_NORMED))
        tried.append((score, corner, cut, centre))
    score, (left, top), cut, centre = max(tried, key=lambda each: each[0])
    if centre.std() < 0.05:  # OpenCV calls a blank image a perfect match.
        return Alignment(0.0, np.eye(3))
    place = np.array([[1, 0, left], [0, 1, top], [0, 0, 1]], np.float32)
    if score > _WORTH_REFINING:
        with suppress(cv2.error):  # It raises where it does not converge.
            score, place[:2] = cv2.findTransformECC(
                centre, theirs, place[:2].copy(), cv2.MOTION_AFFINE, _REFINING, np.ones(theirs.shape, np.uint8), 1
            )
    return Alignment(score, _scaling(2, 2, _SEARCHED, _SIDE) @ place @ cut @ _scaling(0.5, 0.5, _SIDE, _SEARCHED))


def _largest_difference(first: Image, second: Image) -> float:
    """Return the largest difference at any spot, in levels of brightness or colour. Exposure does not count."""
    ours, theirs = (_blurred(each[2:-2, 2:-2]) for each in (first, second))  # Warping leaves a seam at the edge.
    return float(np.abs(ours * theirs.std() / (ours.std() + 1e-6) - theirs).max())


def _blurred(image: Image) -> NDArray[np.float32]:
    """Return brightness and colour, each less its mean. Colour is blurred more, since a JPEG keeps less of it."""
    planes = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb).astype(np.float32))
    blurs = zip(planes, (1.5, 3, 3), strict=True)
    return np.array([cv2.GaussianBlur(plane - plane.mean(), (0, 0), sigma) for plane, sigma in blurs], np.float32)


def _details(image: Image) -> NDArray[np.float32]:
    """Filter out the slow changes, which unrelated photos often share, and the finest, which a JPEG loses."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    details = cv2.GaussianBlur(grey, (0, 0), 1.2) - cv2.GaussianBlur(grey, (0, 0), 3)
    return np.asarray(cv2.resize(details, (_SEARCHED, _SEARCHED)), np.float32)


def _scaling(x: float, y: float, side: int, new_side: int) -> NDArray[np.float64]:
    """Return the warp that takes the centre of one square image to that of another."""
    centre, new_centre = (side - 1) / 2, (new_side - 1) / 2
    return np.array([[x, 0, new_centre - x * centre], [0, y, new_centre - y * centre], [0, 0, 1]])
