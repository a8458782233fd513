"""Pixel operations on `[H, W, 3]` uint8 RGB, each matching the Pillow operation that timm uses.

Geometry is defined on the unit square, so that a view shows the same content on a square and on a NaFlex grid.
"""

import math
from collections.abc import Callable

import cv2
import numpy as np

from vitkiln.data.shapes import FILL, Image

_LEVELS = np.arange(256)
_SMOOTH = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13


def to_grey(image: Image) -> Image:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _look_up(image: Image, table: Image) -> Image:
    """Map levels through a table of `[256]`, or of `[256, 3]` for one table per channel."""
    return cv2.LUT(image, np.ascontiguousarray(table.clip(0, 255), np.uint8).reshape(256, 1, -1))


def _by_histogram(image: Image, make_table: Callable[[Image, Image], Image]) -> Image:
    tables = []
    for channel in range(3):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        used = np.flatnonzero(counts)
        tables.append(make_table(counts, used) if len(used) > 1 else _LEVELS)
    return _look_up(image, np.stack(tables, axis=1))


def _autocontrast_table(counts: Image, used: Image) -> Image:
    return np.asarray((_LEVELS - used[0]) * 255 // (used[-1] - used[0]))


def _equalize_table(counts: Image, used: Image) -> Image:
    per_level = (counts.sum() - counts[used[-1]]) // 255
    return (per_level // 2 + np.cumsum(counts) - counts) // per_level if per_level else _LEVELS


def _contrast(image: Image, factor: float) -> Image:
    mean = int(cv2.mean(to_grey(image))[0] + 0.5)
    return _look_up(image, mean + factor * (_LEVELS - mean))


def _color(image: Image, factor: float) -> Image:
    grey = cv2.cvtColor(to_grey(image), cv2.COLOR_GRAY2RGB)
    return cv2.addWeighted(image, factor, grey, 1 - factor, 0)


def _sharpness(image: Image, factor: float) -> Image:
    kernel = _SMOOTH * np.float32(1 - factor)
    kernel[1, 1] += factor
    result = cv2.filter2D(image, -1, kernel)
    result[[0, -1]], result[:, [0, -1]] = image[[0, -1]], image[:, [0, -1]]  # Pillow does not filter the border.
    return result


def _blur(image: Image, sigma: float) -> Image:
    return cv2.GaussianBlur(image, (0, 0), sigmaX=sigma * image.shape[1], sigmaY=sigma * image.shape[0])


def translate(image: Image, across: float, down: float, fill: tuple[int, int, int] = FILL) -> Image:
    """Shift the content left and up by fractions of the frame. It moves by whole pixels, so nothing is resampled."""
    height, width = image.shape[:2]
    x = min(max(round(across * width), -width), width)
    y = min(max(round(down * height), -height), height)
    kept = image[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)]
    if not kept.size:
        return np.full_like(image, fill)
    return cv2.copyMakeBorder(kept, max(-y, 0), max(y, 0), max(-x, 0), max(x, 0), cv2.BORDER_CONSTANT, value=fill)


def _inverse_affine(op: str, value: float) -> tuple[float, ...]:
    """Return the affine map of the unit square that says where each output point comes from."""
    if op == "rotate":
        cos, sin = math.cos(math.radians(value)), math.sin(math.radians(value))
        return cos, -sin, (1 - cos + sin) / 2, sin, cos, (1 - cos - sin) / 2
    return (1, value, 0, 0, 1, 0) if op == "shear_x" else (1, 0, 0, value, 1, 0)


def _warp(image: Image, op: str, value: float, cubic: bool) -> Image:
    height, width = image.shape[:2]
    a, b, c, d, e, f = _inverse_affine(op, value)
    b, d = b * width / height, d * height / width
    # OpenCV counts from pixel centres, the unit square from the frame's corner.
    matrix = np.array([[a, b, c * width + (a + b - 1) / 2], [d, e, f * height + (d + e - 1) / 2]])
    flags = cv2.WARP_INVERSE_MAP | (cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR)
    if not cubic:
        return cv2.warpAffine(image, matrix, (width, height), flags=flags, borderValue=FILL)
    # OpenCV's cubic kernel is a third faster on floats, even with both conversions.
    warped = cv2.warpAffine(image.astype(np.float32), matrix, (width, height), flags=flags, borderValue=FILL)
    return cv2.convertScaleAbs(cv2.threshold(warped, 0, 0, cv2.THRESH_TOZERO, warped)[1])


WARPS = ("rotate", "shear_x", "shear_y")
OPS: dict[str, Callable[[Image, float], Image]] = {
    "autocontrast": lambda image, _: _by_histogram(image, _autocontrast_table),
    "equalize": lambda image, _: _by_histogram(image, _equalize_table),
    "invert": lambda image, _: ~image,
    "posterize": lambda image, bits: image & np.uint8(0xFF00 >> min(max(int(bits), 0), 8) & 0xFF),
    "solarize": lambda image, threshold: _look_up(image, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS)),
    "solarize_add": lambda image, added: _look_up(image, np.where(_LEVELS < 128, _LEVELS + added, _LEVELS)),
    "brightness": lambda image, factor: _look_up(image, _LEVELS * factor),
    "contrast": _contrast,
    "color": _color,
    "sharpness": _sharpness,
    "blur": _blur,
    "translate_x": lambda image, share: translate(image, share, 0),
    "translate_y": lambda image, share: translate(image, 0, share),
}


def apply_op(image: Image, name: str, value: float, cubic: bool = True) -> Image:
    """Return a new image. No operation writes to its input."""
    return _warp(image, name, value, cubic) if name in WARPS else OPS[name](image, value)
