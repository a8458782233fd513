"""What each pixel operation means, and how a worker applies it to `[H, W, 3]` uint8 RGB.

Each matches the Pillow operation that timm uses. The tables, weights and maps in the first half are its definition,
which the device uses too. Geometry is defined on the unit square, so that a view shows the same content on a square
and on a NaFlex grid.
"""

import math
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.shapes import FILL, Image

LEVELS = np.arange(256)
LUMA = (0.299, 0.587, 0.114)

# The operations that map each level to another, by a table that depends on nothing but their value.
TABLES: dict[str, Callable[[float], NDArray[np.generic]]] = {
    "invert": lambda _: 255 - LEVELS,
    "posterize": lambda bits: LEVELS & 0xFF00 >> min(max(int(bits), 0), 8),
    "solarize": lambda threshold: np.where(threshold > LEVELS, LEVELS, 255 - LEVELS),
    "solarize_add": lambda added: np.minimum(np.where(LEVELS < 128, LEVELS + added, LEVELS), 255),
    "brightness": lambda factor: np.minimum(LEVELS * factor, 255),
}


def autocontrast_table(counts: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Stretch the levels that occur over the whole range. The last axis of `counts` is one channel's histogram."""
    so_far = counts.cumsum(-1)
    lowest, highest = (so_far == 0).sum(-1, True), (so_far < so_far[..., -1:]).sum(-1, True)
    span = highest - lowest
    return torch.where(span > 0, (levels - lowest) * 255 // span.clamp(min=1), levels)


def equalize_table(counts: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """Give each level about as many pixels. Those of the highest level that occurs do not count."""
    so_far = counts.cumsum(-1)
    per_level = (so_far * (so_far < so_far[..., -1:])).amax(-1, True) // 255
    return torch.where(per_level > 0, (per_level // 2 + so_far - counts) // per_level.clamp(min=1), levels)


def contrast_table(mean_grey: torch.Tensor, factor: torch.Tensor | float, levels: torch.Tensor) -> torch.Tensor:
    mean = (mean_grey + 0.5).floor()
    return mean + factor * (levels - mean)


# The operations whose table depends on the image's histogram. Like `contrast_table`'s, it may leave 0 to 255.
HISTOGRAM_TABLES = {"autocontrast": autocontrast_table, "equalize": equalize_table}
WARPS, SHIFTS = ("rotate", "shear_x", "shear_y"), ("translate_x", "translate_y")


def neighbour_weight(sharpness: float) -> float:
    """Return the weight of each of a pixel's eight neighbours. Pillow does not filter the frame's border."""
    return (1 - sharpness) / 13


def blur_weights(sigma: float, side: int) -> NDArray[np.generic]:
    """Return the Gaussian along a side of the frame. Beyond the frame's edge, it sees the mirror image."""
    return cv2.getGaussianKernel(round(6 * sigma * side + 1) | 1, sigma * side).ravel()


def shift_in_pixels(across: float, down: float, height: int, width: int) -> tuple[int, int]:
    """Return how far the content moves up and left. It moves by whole pixels, so nothing is resampled."""
    return round(down * height), round(across * width)


def source_map(op: str, value: float, height: int, width: int) -> NDArray[np.float64]:
    """Return the matrix that takes a pixel's x, y and 1 to the x and y that it comes from."""
    if op in SHIFTS:
        down, across = shift_in_pixels(value * (op == SHIFTS[0]), value * (op == SHIFTS[1]), height, width)
        return np.array([[1.0, 0, across], [0, 1, down]])
    if op == "rotate":
        cos, sin = math.cos(math.radians(value)), math.sin(math.radians(value))
        a, b, c, d, e, f = cos, -sin, (1 - cos + sin) / 2, sin, cos, (1 - cos - sin) / 2
    else:
        a, b, c, d, e, f = (1, value, 0, 0, 1, 0) if op == "shear_x" else (1, 0, 0, value, 1, 0)
    b, d = b * width / height, d * height / width
    # That map is of the unit square, which counts from the frame's corner. Pixels count from their centres.
    return np.array([[a, b, c * width + (a + b - 1) / 2], [d, e, f * height + (d + e - 1) / 2]])


def apply_op(image: Image, name: str, value: float, cubic: bool = True) -> Image:
    """Return the changed image. No operation writes to its input."""
    height, width = image.shape[:2]
    if name in TABLES:
        return _look_up(image, TABLES[name](value))
    if name in HISTOGRAM_TABLES:
        histograms = [cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel() for channel in range(3)]
        counts, levels = torch.from_numpy(np.array(histograms, np.int64)), torch.from_numpy(LEVELS)
        return _look_up(image, HISTOGRAM_TABLES[name](counts, levels).numpy().T)
    if name in WARPS:
        return _warp(image, source_map(name, value, height, width), cubic)
    if name in SHIFTS:
        left, top = map(int, source_map(name, value, height, width)[:, 2])
        return window(image, top, left, height, width, FILL)
    return {"contrast": _contrast, "color": _color, "sharpness": _sharpness, "blur": _blur}[name](image, value)


def to_grey(image: Image) -> Image:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def window(image: Image, top: int, left: int, height: int, width: int, fill: Sequence[int]) -> Image:
    """Return that rectangle of the image, with `fill` where it lies outside."""
    inside = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    if inside.shape[:2] == (height, width):
        return inside
    if not inside.size:
        return np.full((height, width, 3), fill, np.uint8)
    above, before = max(-top, 0), max(-left, 0)
    margins = above, height - above - inside.shape[0], before, width - before - inside.shape[1]
    return cv2.copyMakeBorder(inside, *margins, cv2.BORDER_CONSTANT, value=fill)


def _look_up(image: Image, table: Image) -> Image:
    """Map levels through a table of `[256]`, or of `[256, 3]` for one table per channel."""
    return cv2.LUT(image, np.ascontiguousarray(table.clip(0, 255), np.uint8).reshape(256, 1, -1))


def _contrast(image: Image, factor: float) -> Image:
    mean = torch.tensor(cv2.mean(to_grey(image))[0], dtype=torch.float64)
    return _look_up(image, contrast_table(mean, factor, torch.from_numpy(LEVELS)).numpy())


def _color(image: Image, factor: float) -> Image:
    grey = cv2.cvtColor(to_grey(image), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, grey, 1 - factor, 0)


def _sharpness(image: Image, factor: float) -> Image:
    kernel = np.full((3, 3), neighbour_weight(factor), np.float32)
    kernel[1, 1] = 1 - 8 * neighbour_weight(factor)
    result = cv2.filter2D(image, -1, kernel)
    result[[0, -1]], result[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]
    return result


def _blur(image: Image, sigma: float) -> Image:
    height, width = image.shape[:2]
    taps = len(blur_weights(sigma, width)), len(blur_weights(sigma, height))
    return cv2.GaussianBlur(image, taps, sigmaX=sigma * width, sigmaY=sigma * height)


def _warp(image: Image, matrix: NDArray[np.float64], cubic: bool) -> Image:
    size, flags = image.shape[1::-1], cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)
    if not cubic:
        return cv2.warpAffine(image, matrix, size, flags=flags, borderValue=FILL)
    # OpenCV's cubic kernel is a third faster on floats, even with both conversions.
    warped = cv2.warpAffine(image.astype(np.float32), matrix, size, flags=flags, borderValue=FILL)
    return cv2.convertScaleAbs(cv2.threshold(warped, 0, 0, cv2.THRESH_TOZERO, warped)[1])
