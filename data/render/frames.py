"""A frame says how one image becomes one sample's pixels. Here workers render it, as timm and torchvision would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F

from vitkiln.data.augment.views import Mix, View
from vitkiln.data.render.ops import apply_op, shift_in_pixels, window
from vitkiln.data.shapes import Box, Image, Region, Shape, Square, frame_size

PILLOW_FILTERS = ("lanczos", "hamming")  # torch has neither, so only workers can resize with them.
_UNCHANGED, _BLACK = View(Box()), (0, 0, 0)


class Axis(NamedTuple):
    """One direction of a frame. The image's `crop` is resized to `resized` pixels, and `size` of them are shown."""

    crop: range
    resized: int
    size: int
    start: int = 0  # The first that is shown. What lies outside the resized crop gets the frame's `fill`.


class Frame(NamedTuple):
    """Everything that decides a sample's pixels. Both renderers work from it."""

    image: Image
    rows: Axis
    columns: Axis
    interpolation: str
    view: View = _UNCHANGED  # Its crop and shift are in the axes. Its flips, operations and mixing come after them.
    fill: Sequence[int] = _BLACK

    @property
    def size(self) -> tuple[int, int]:
        return self.rows.size, self.columns.size


def crop_of(box: Box, height: int, width: int) -> tuple[range, range]:
    rows, columns = box.pixels(height, width, least=1)
    return range(height)[rows], range(width)[columns]


def training_frame(image: Image, box: Box, view: View, height: int, width: int, interpolation: str) -> Frame:
    """Return the frame of a view, whose crop lies at `box` in `image`."""
    if interpolation == "random":
        interpolation = "bilinear" if view.prefers_bilinear else "bicubic"
    (rows, columns), (down, across) = crop_of(box, *image.shape[:2]), shift_in_pixels(*view.shift, height, width)
    return Frame(image, Axis(rows, height, height, down), Axis(columns, width, width, across), interpolation, view)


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


def eval_frame(
    image: Image, size: Sequence[int], shape: Shape, crop: EvalCrop, interpolation: str, mean: Sequence[float] = (0,)
) -> Frame:
    """Return the frame for evaluation. `size` is the original's, since a smaller decode rounds the aspect.

    The `mean` colour pads the `border` mode. The others get black, if `pct` is above 1.
    """
    interpolation = interpolation.replace("random", "bilinear")
    border = min(round(crop.border * image.shape[0] / size[0]), (min(image.shape[:2]) - 1) // 2)
    spans = [range(border, side - border) for side in image.shape[:2]]
    size = list(map(len, spans)) if border else size
    if not isinstance(shape, Square):
        # Other shapes follow the image's aspect, so every mode is the same: keep the central share of each side.
        kept, (height, width) = min(crop.pct, 1), frame_size(shape, size[1] / size[0])
        rows, columns = Box((1 - kept) / 2, (1 - kept) / 2, kept, kept).pixels(len(spans[0]), len(spans[1]), least=1)
        return Frame(image, Axis(spans[0][rows], height, height), Axis(spans[1][columns], width, width), interpolation)

    scaled = math.floor(shape.size / crop.pct)
    if crop.mode == "squash":
        resized = [scaled, scaled]
    elif crop.mode == "border":
        resized = [max(1, round(side / (max(size) / scaled))) for side in size]
    else:
        # First trim a very long image to eight times its short side, so that resizing it cannot take gigabytes.
        trims = [max(0, (len(span) - 8 * min(map(len, spans))) // 2) for span in spans]
        if any(trims):
            spans = [span[trim : len(span) - trim] for span, trim in zip(spans, trims, strict=True)]
            size = list(map(len, spans))
        resized = [int(scaled * side / min(size)) for side in size]

    def centred(span: range, side: int) -> Axis:
        rounded = math.ceil if side < shape.size else math.floor if crop.rounds_down else round
        return Axis(span, side, shape.size, rounded((side - shape.size) / 2))

    fill = [round(255 * value) for value in mean] * (3 // len(mean)) if crop.mode == "border" else _BLACK
    return Frame(image, centred(spans[0], resized[0]), centred(spans[1], resized[1]), interpolation, fill=fill)


def resize(image: Image, height: int, width: int, interpolation: str) -> Image:
    """Resize with antialiasing. torch's uint8 kernel is the fastest that has it, which `cv2.resize` does not."""
    if image.shape[:2] == (height, width):
        return image
    if interpolation in PILLOW_FILTERS:
        return np.array(PIL.Image.fromarray(image).resize((width, height), PIL.Image.Resampling[interpolation.upper()]))
    channels_last = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(channels_last, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def shrunk(image: Image, longest_side: int) -> Image:
    """Return the image at that longest side, unless it is smaller."""
    scale = min(1, longest_side / max(image.shape[:2]))
    return resize(image, max(1, round(image.shape[0] * scale)), max(1, round(image.shape[1] * scale)), "bilinear")


def cut(image: Image, box: Box) -> Image:
    return image[box.pixels(image.shape[0], image.shape[1], least=1)]


def render_axes(frame: Frame) -> Image:
    """Return the frame's pixels before its flips and operations."""
    rows, columns = frame.rows, frame.columns
    crop = np.asarray(frame.image[rows.crop.start : rows.crop.stop, columns.crop.start : columns.crop.stop])
    resized = resize(crop, rows.resized, columns.resized, frame.interpolation)
    return window(resized, rows.start, columns.start, *frame.size, frame.fill)


def render_frame(frame: Frame) -> Image:
    """Return the frame's pixels before mixing and erasing."""
    pixels, view = render_axes(frame), frame.view
    if view.hflip or view.vflip:
        pixels = cv2.flip(pixels, -1 if view.hflip and view.vflip else int(view.hflip))
    for name, value in view.ops:
        pixels = apply_op(pixels, name, value, cubic=frame.interpolation != "bilinear")
    return pixels


def partners_part(mix: Mix, height: int, width: int) -> tuple[float, slice, slice]:
    """Return the partner's weight in a mixed frame, and the rows and columns in which it has that weight."""
    return (1.0, *mix.box.pixels(height, width)) if mix.box else (1 - mix.weight, slice(0, height), slice(0, width))


def own_share(frame: Frame) -> float:
    """Return the share of the frame that is not its partner's. CutMix counts that in whole pixels."""
    if not frame.view.mix:
        return 1.0
    weight, rows, columns = partners_part(frame.view.mix, *frame.size)
    return float(1 - weight * (rows.stop - rows.start) * (columns.stop - columns.start) / math.prod(frame.size))


def mix_frames(own: Image, partner: Image, mix: Mix, out: Image | None = None) -> Image:
    weight, *region = partners_part(mix, own.shape[0], own.shape[1])
    if mix.box is None:
        return cv2.addWeighted(own, mix.weight, partner, weight, 0, out)
    mixed = np.empty_like(own, order="C") if out is None else out
    mixed[:] = own
    mixed[*region] = partner[*region]
    return mixed
