"""Whether two images are the same picture. Features only nominate a pair: they are also alike for two similar roses."""

import cv2
import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.shapes import Box, Image, Region

LEAST_SIMILARITY = 0.8
_SIDE, _MARGIN = 48, 6
_RATIO = 1.05  # Between the magnifications that are tried, up to a crop that keeps three quarters of a side.
_MOST_STEPS = 6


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
