"""Turning transparent images, and those of more than 8 bits, into 8-bit colours that show what is in them."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from vitkiln.data.shapes import Image
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import DataError

Colour = tuple[int, ...]

BACKGROUNDS: tuple[Colour, ...] = ((255, 255, 255), (0, 0, 0), (128, 128, 128))  # In order of preference.
_LEAST_CONTRAST = 0.25  # As a share of an image's contrast on the background that suits it best.
_FAINT = 64  # An alpha channel that stays below this is a mask of numbers, and no opacity.
_GAP_SHARE = 0.01  # Fewer samples than this at 65535 mark gaps, and say nothing of the depth.


def is_transparent(rgba: Image) -> bool:
    return bool(rgba[..., 3].min() < 255)


def on_background(rgba: Image, colour: Colour | str | None) -> Image:
    """Lay an image on a colour, or with `AUTO` on the one that suits it. Without a colour, drop its alpha channel."""
    if is_transparent(rgba):
        colour = choose_background([contrasts(rgba)]) if colour == AUTO else colour
        if colour:
            image = PIL.Image.fromarray(rgba)
            rgba = np.array(PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, colour), image))
    return np.ascontiguousarray(rgba[..., :3])


def contrasts(rgba: Image) -> list[float]:
    """Return the spread of its levels on each of `BACKGROUNDS`, and last without its alpha channel."""
    step = max(1, min(rgba.shape[:2]) // 256)
    small = np.ascontiguousarray(rgba[::step, ::step])
    spreads = [float(on_background(small, colour).std(axis=(0, 1)).max()) for colour in (*BACKGROUNDS, None)]
    is_mask = rgba[..., 3].max() < _FAINT and spreads[-1] > 0
    return [0.0] * len(BACKGROUNDS) + spreads[-1:] if is_mask else spreads


def choose_background(images: Sequence[Sequence[float]]) -> Colour | None:
    """Return the first colour on which all images show, given their contrasts, or None if alpha hides them."""
    on_colours, without_alpha = np.array(images)[:, :-1], np.array(images)[:, -1]
    best = on_colours.max(axis=1)
    if np.mean((best == 0) & (without_alpha > 0)) > 0.5:
        return None
    least = (on_colours[best > 0] / best[best > 0, None]).min(axis=0, initial=1)
    return BACKGROUNDS[int(np.minimum(least, _LEAST_CONTRAST).argmax())]


def bits_used(values: NDArray[Any]) -> int:
    """Return the depth of the sensor that gave these integers, from 8 to 16. Single hot pixels do not count."""
    values = values.clip(0, 65535).astype(np.uint16) if values.dtype != np.uint16 else values
    if (is_gap := values == 65535).mean() < _GAP_SHARE:
        values = np.where(is_gap, np.uint16(0), values)
    peak, bulk = (int(each.max()).bit_length() for each in (values, cv2.medianBlur(values, 3)))
    return max(peak if peak <= bulk + 1 else bulk, 8)


def to_eight_bits(values: NDArray[Any], white_level: float | str | None) -> Image:
    """Scale 0 to `white_level` to 0 to 255. What lies outside is clipped only if the level is given as a number."""
    if not np.isfinite(values).all():
        raise DataError("it has floating-point samples that are not finite")
    is_float, may_clip = values.dtype.kind == "f", isinstance(white_level, int | float)
    if isinstance(white_level, str):
        white_level = None if is_float else 2 ** bits_used(values) - 1
    if white_level is None and values.dtype == np.uint16:
        return np.asarray(values >> 8, np.uint8)  # As OpenCV reduces them.
    full_scale = 1 if is_float else 65535
    white_level, fault = white_level or full_scale, None
    if may_clip and np.mean(values > white_level) > 0.5:
        fault = f"most of its samples are above the white level of {white_level:g}, and they reach {values.max():g}"
    elif not may_clip and (values.min() < -0.01 * white_level or values.max() > 1.01 * full_scale):
        fault = f"its {8 * values.itemsize}-bit samples run from {values.min():g} to {values.max():g}"
    if fault:
        raise DataError(f"{fault}. Set DATA.WHITE_LEVEL to the value that means white")
    return np.asarray((values * np.float32(255 / white_level)).round().clip(0, 255), np.uint8)
