"""Rendering one frame: augmented as its view says, or cropped for evaluation as timm and torchvision do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F

from vitkiln.data.augment.views import Mix, View
from vitkiln.data.render.canvas import Canvas
from vitkiln.data.render.ops import apply_op, translate
from vitkiln.data.shapes import FILL, Box, Image, Region, Shape, Square, frame_size


def resize(image: Image, height: int, width: int, interpolation: str) -> Image:
    """Resize with antialiasing. torch's uint8 kernel is the fastest that has it, which `cv2.resize` does not."""
    if image.shape[:2] == (height, width):
        return image
    if interpolation in ("lanczos", "hamming"):
        return np.array(PIL.Image.fromarray(image).resize((width, height), PIL.Image.Resampling[interpolation.upper()]))
    channels_last = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(channels_last, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def cut(image: Image, box: Box) -> Image:
    return image[box.pixels(image.shape[0], image.shape[1], least=1)]


def render_view(crop: Image, view: View, height: int, width: int, interpolation: str) -> Image:
    """Return the frame for the pixels of a view's `crop`, before mixing and erasing."""
    if interpolation == "random":
        interpolation = "bilinear" if view.prefers_bilinear else "bicubic"
    frame = resize(crop, height, width, interpolation)
    if any(view.shift):
        frame = translate(frame, *view.shift, fill=(0, 0, 0))
    if view.hflip or view.vflip:
        frame = cv2.flip(frame, -1 if view.hflip and view.vflip else int(view.hflip))
    for name, value in view.ops:
        frame = apply_op(frame, name, value, cubic=interpolation != "bilinear")
    return frame


def mix_frames(frame: Image, partner: Image, mix: Mix, out: Image | None = None) -> tuple[Image, float]:
    """Return the mixed frame, and the share of it that comes from `frame`. CutMix counts that in whole pixels."""
    if mix.box is None:
        return cv2.addWeighted(frame, mix.weight, partner, 1 - mix.weight, 0, out), mix.weight
    region = mix.box.pixels(frame.shape[0], frame.shape[1])
    mixed = np.empty_like(frame, order="C") if out is None else out
    mixed[:] = frame
    mixed[region] = partner[region]
    return mixed, 1 - partner[region].size / frame.size


@dataclass(frozen=True)
class EvalCrop:
    """The image is trimmed by `border` pixels, resized to `size / pct` as `mode` says, and cropped to `size`."""

    pct: float = 0.875
    mode: str = "center"
    border: int = 0
    rounds_down: bool = False  # Where the margin is odd, transformers places the crop otherwise than torchvision.


def eval_region(shape: Shape, crop: EvalCrop, aspect: float) -> Region:
    """Return the whole image's box, and the size that it will be resized to."""
    if crop.border:  # That counts original pixels, so they must all be there.
        return Region(Box(), math.inf, math.inf)
    height, width = (side / min(crop.pct, 1) for side in frame_size(shape, aspect))
    if isinstance(shape, Square) and crop.mode == "center":
        height, width = height * max(1, 1 / aspect), width * max(1, aspect)
    return Region(Box(), height, width)


def paint_for_evaluation(canvas: Canvas, slot: int, image: Image, size: tuple[int, int], crop: EvalCrop) -> None:
    """Crop and resize an image into its slot. `size` is the original's, since a smaller decode rounds the aspect."""
    interpolation = canvas.interpolation.replace("random", "bilinear")
    if border := min(round(crop.border * len(image) / size[0]), (min(image.shape[:2]) - 1) // 2):
        image = image[border:-border, border:-border]
        size = image.shape[0], image.shape[1]
    if isinstance(canvas.shape, Square):
        mean = canvas.normalisation.mean
        mean_colour = [round(255 * value) for value in mean] * (3 // len(mean))
        canvas.put(slot, render_square(image, canvas.shape.size, interpolation, crop, mean_colour, size))
        return
    # Other shapes follow the image's aspect, so every mode is the same: keep the central share of each side.
    kept = min(crop.pct, 1)
    centre = cut(image, Box((1 - kept) / 2, (1 - kept) / 2, kept, kept))
    canvas.put(slot, resize(centre, *frame_size(canvas.shape, size[1] / size[0]), interpolation))


def render_square(
    image: Image,
    size: int,
    interpolation: str,
    crop: EvalCrop,
    fill: Sequence[int] = FILL,
    original: Sequence[int] | None = None,
) -> Image:
    """Return the evaluation crop. `fill` pads the `border` mode. The others get black, if `pct` is above 1."""
    scaled, original = math.floor(size / crop.pct), original or image.shape[:2]
    if crop.mode == "squash":
        height, width = scaled, scaled
    elif crop.mode == "border":
        height, width = (max(1, round(side / (max(original) / scaled))) for side in original)
    else:
        # First trim a very long image to eight times its short side, so that resizing it cannot take gigabytes.
        short = min(image.shape[:2])
        top, left = (max(0, (side - 8 * short) // 2) for side in image.shape[:2])
        if top or left:
            image = image[top : image.shape[0] - top, left : image.shape[1] - left]
            original = image.shape[:2]
        height, width = (int(scaled * side / min(original)) for side in original)
    frame = resize(image, height, width, interpolation)

    if height < size or width < size:
        rows, columns = max(0, size - height), max(0, size - width)
        margins = (rows // 2, rows - rows // 2, columns // 2, columns - columns // 2)
        colour = fill if crop.mode == "border" else (0, 0, 0)
        frame = cv2.copyMakeBorder(frame, *margins, cv2.BORDER_CONSTANT, value=colour)
    rounded = math.floor if crop.rounds_down else round
    top, left = (int(rounded((side - size) / 2)) for side in frame.shape[:2])
    return frame[top : top + size, left : left + size]
