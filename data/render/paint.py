"""Puts the stages of rendering a training view together: frames, mixing and erasing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..augment.recipe import Recipe
from ..augment.views import View, draw_kept_tokens
from ..shapes import Image, Patches, frame_size
from .canvas import Canvas
from .erasing import erased_pixels
from .frames import mix_frames, render_view


class Crop(NamedTuple):
    """A view with the pixels inside its crop."""

    pixels: Image
    image_aspect: float  # Of the whole image.
    view: View


def paint(canvas: Canvas, slot: int, crops: Sequence[Crop], recipe: Recipe) -> list[float]:
    """Renders one image, or a pair, into the canvas from `slot` on.

    Returns for each frame the share that is its own image and not its partner's, which the targets need.
    """
    views = [crop.view for crop in crops]
    aspects = [crop.image_aspect * crop.view.crop.width / crop.view.crop.height for crop in crops]
    if any(view.mix for view in views):
        aspects = [math.sqrt(aspects[0] * aspects[1])] * 2  # Frames that are mixed need the same NaFlex grid.
    frames = [
        render_view(crop.pixels, crop.view, *frame_size(canvas.shape, aspect), canvas.interpolation)
        for crop, aspect in zip(crops, aspects, strict=True)
    ]
    mix_weights = []
    for index, view in enumerate(views):
        frame, weight = frames[index], 1.0
        if view.mix:
            frame, weight = mix_frames(frame, frames[1 - index], view.mix, canvas.frame_buffer(slot + index))
        height, width = frame.shape[:2]
        kept = None
        if isinstance(canvas.shape, Patches) and canvas.shape.kept:
            kept = draw_kept_tokens(*view.place, height * width // canvas.shape.patch_size**2, canvas.shape.kept)
        canvas.put(slot + index, frame, kept)
        if view.erase and recipe.erasing:
            canvas.erase(slot + index, *erased_pixels(view.erase, recipe.erasing.mode, height, width, canvas.shape))
        mix_weights.append(weight)
    return mix_weights
