"""Puts the stages of rendering together: frames, mixing and erasing.

For random erasing, workers list the pixels and their fill, and the prefetcher writes them after normalising.
The fill is looked up in a fixed table of normal noise, so it replays exactly and needs no generator on the device.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from vitkiln.data.augment.views import Erase, Recipe, View
from vitkiln.data.render.canvas import Canvas
from vitkiln.data.render.frames import EvalCrop, eval_frame, own_share, training_frame
from vitkiln.data.shapes import Box, Image, Patches, Shape, frame_size
from vitkiln.utils.random import KeyedRng

NOISE_ROWS = 1 << 15  # A power of two, so that a mask can stand in for the much slower remainder.


@cache
def fill_table(channels: int, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """Return `NOISE_ROWS` standard normal colours, then a row of zeros (index -1), which is the mean colour."""
    uniform = ((KeyedRng("noise").words(NOISE_ROWS * 3) >> np.uint64(12)) + 0.5) * 2.0**-52
    noise = torch.special.ndtri(torch.from_numpy(uniform)).view(NOISE_ROWS, 3)
    return torch.cat([noise, torch.zeros(1, 3)])[:, :channels].to(device, dtype).contiguous()


def erased_pixels(erase: Erase, mode: str, height: int, width: int, shape: Shape) -> tuple[Image, Image]:
    """Return the offset of each erased pixel within its sample, and the row of `fill_table` to write there."""
    draws = KeyedRng("fill", erase.key)
    # A NaFlex sample is stored patch by patch. A plain image is the same with patches of one pixel.
    side = shape.patch_size if isinstance(shape, Patches) else 1
    parts = []
    if erase.patch_share:
        count = height * width // side**2
        chosen = draws.permutation(count)[: max(1, round(count * erase.patch_share))]
        parts.append((chosen[:, None] * side**2 + np.arange(side**2)).ravel())
    for box in erase.boxes:
        rows, columns = box.pixels(height, width)
        y, x = np.arange(rows.start, rows.stop), np.arange(columns.start, columns.stop)
        row_offsets = y // side * width * side + y % side * side
        column_offsets = x // side * side**2 + x % side
        parts.append(np.add.outer(row_offsets, column_offsets).ravel())

    fills = []
    for part in parts:
        first = -1 if mode == "const" else draws.below(NOISE_ROWS)
        if mode == "pixel":
            fills.append(np.arange(first, first + len(part)) & (NOISE_ROWS - 1))
        else:
            fills.append(np.full(len(part), first))
    if len(parts) == 1:
        return parts[0], fills[0]
    # Boxes may overlap. List each pixel once, because a scatter with repeated targets is not deterministic on a GPU.
    nothing = [np.empty(0, np.int64)]
    offsets, firsts = np.unique(np.concatenate(parts or nothing), return_index=True)
    return offsets, np.concatenate(fills or nothing)[firsts]


class Crop(NamedTuple):
    """A view with the pixels of its crop."""

    pixels: Image
    image_aspect: float  # Of the whole image.
    view: View
    box: Box = Box()  # Where the crop lies in `pixels`. Repeated views share the whole image.


def paint(canvas: Canvas, slot: int, crops: Sequence[Crop], recipe: Recipe) -> list[float]:
    """Render one image, or a pair, into the canvas from `slot` on.

    Return for each frame the share that is its own image and not its partner's, which the targets need.
    """
    views = [crop.view for crop in crops]
    aspects = [crop.image_aspect * crop.view.crop.width / crop.view.crop.height for crop in crops]
    if any(view.mix for view in views):
        aspects = [math.sqrt(aspects[0] * aspects[1])] * 2  # Frames that are mixed need the same NaFlex grid.
    frames = [
        training_frame(crop.pixels, crop.box, crop.view, *frame_size(canvas.shape, aspect), canvas.interpolation)
        for crop, aspect in zip(crops, aspects, strict=True)
    ]
    canvas.draw(slot, frames)
    for index, frame in enumerate(frames, slot):
        if frame.view.erase and recipe.erasing:
            mode = recipe.erasing.mode
            canvas.erase(index, partial(erased_pixels, frame.view.erase, mode, *frame.size, canvas.shape))
    return list(map(own_share, frames))


def paint_for_evaluation(canvas: Canvas, slot: int, image: Image, size: tuple[int, int], crop: EvalCrop) -> None:
    """Crop and resize an image into its slot. `size` is the original's."""
    canvas.draw(slot, [eval_frame(image, size, canvas.shape, crop, canvas.interpolation, canvas.normalisation.mean)])
