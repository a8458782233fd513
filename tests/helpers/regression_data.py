"""Synthetic regression data: plain images whose red level gives a `year`, and whose green level a `tilt`."""

import io
from functools import cache

import numpy as np
from PIL import Image, PngImagePlugin

from helpers import layouts

REGRESSION = {"DATA.REGRESSION": True}
TITLES = ["year", "tilt"]
LEVELS = [(30 + 6 * number, 31 + number * 11 % 32 * 6, 128) for number in range(32)]


def values_of(level):
    return [1900.25 + level[0] / 2, level[1] / 8 - 16]


def swatch(level):
    return np.full((40, 56, 3), level, np.uint8)


def png(level, comment=""):
    """Files with different comments are different images, although their pixels are the same."""
    file, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_text("Comment", str(comment))
    Image.fromarray(swatch(level)).save(file, "PNG", pnginfo=info)
    return file.getvalue()


@cache
def _images_of(split):
    return {f"{split}/{number}.png": png(level, split) for number, level in enumerate(LEVELS)}


def write_table(root, title="file,year,tilt", row="{},{},{}".format, splits=("train", "val")):
    files = {}
    for split in splits:
        files |= _images_of(split)
        rows = (row(f"{number}.png", *values_of(level)) for number, level in enumerate(LEVELS))
        files[f"{split}.csv"] = "\n".join([title, *rows])
    return layouts.write(root, files)
