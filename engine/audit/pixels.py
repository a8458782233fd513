"""Comparing two images by their thumbnails: laying one over the other, and judging what then differs."""

import itertools
from contextlib import suppress
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.shapes import Box, Image, Region

SIDE = 96
_SEARCHED, _MARGIN = SIDE // 2, 8  # The search runs at half the size, and shifts by up to the margin.
_FACTORS = (0.77, 0.84, 0.92, 1.09, 1.19, 1.3)
_ZOOMS = [(1.0, 1.0), *(zoom for factor in _FACTORS for zoom in ((factor, factor), (factor, 1), (1, factor)))]
_WORTH_REFINING = 0.35
_REFINING = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 15, 1e-3)
_SKETCH_SIDE = 12


class Alignment(NamedTuple):
    similarity: float  # The correlation of the two images' details.
    warp: NDArray[Any]  # A 3 x 3 matrix, from the first thumbnail's coordinates to the second's.

    @property
    def is_in_place(self) -> bool:
        corners = np.array([[0, SIDE], [0, SIDE], [1, 1]])
        return bool(np.abs(self.warp @ corners - corners).max() < 1)


def thumbnail(dataset: Images, index: int) -> Image:
    image = dataset.sample(index, lambda _: Region(Box(), SIDE, SIDE)).image
    return cv2.resize(image, (SIDE, SIDE), interpolation=cv2.INTER_AREA)


def sketch(image: Image) -> NDArray[np.float32]:
    """A thumbnail in few enough pixels to search among all images."""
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
    return Alignment(score, _scaling(2, 2, _SEARCHED, SIDE) @ place @ cut @ _scaling(0.5, 0.5, SIDE, _SEARCHED))


def laid_over(first: Image, second: Image, warp: NDArray[Any]) -> Image:
    """`first` in the frame of `second`, which shows where `first` does not reach."""
    return cv2.warpAffine(first, warp[:2], (SIDE, SIDE), second.copy(), borderMode=cv2.BORDER_TRANSPARENT)


def largest_difference(first: Image, second: Image) -> float:
    """At any spot, in levels of brightness or colour. A change of exposure does not count."""
    ours, theirs = (_blurred(each[2:-2, 2:-2]) for each in (first, second))  # Warping leaves a seam at the edge.
    return float(np.abs(ours * theirs.std() / (ours.std() + 1e-6) - theirs).max())


def _blurred(image: Image) -> NDArray[np.float32]:
    """Brightness and colour, each less its mean. Colour is blurred more, since a JPEG keeps less of it."""
    planes = cv2.split(cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb).astype(np.float32))
    blurs = zip(planes, (1.5, 3, 3), strict=True)
    return np.array([cv2.GaussianBlur(plane - plane.mean(), (0, 0), sigma) for plane, sigma in blurs], np.float32)


def _details(image: Image) -> NDArray[np.float32]:
    """Without the slow changes, which unrelated photos often share, and the finest, which a JPEG loses."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    details = cv2.GaussianBlur(grey, (0, 0), 1.2) - cv2.GaussianBlur(grey, (0, 0), 3)
    return np.asarray(cv2.resize(details, (_SEARCHED, _SEARCHED)), np.float32)


def _scaling(x: float, y: float, side: int, new_side: int) -> NDArray[np.float64]:
    """The warp that takes the centre of one square image to that of another."""
    centre, new_centre = (side - 1) / 2, (new_side - 1) / 2
    return np.array([[x, 0, new_centre - x * centre], [0, y, new_centre - y * centre], [0, 0, 1]])
