"""A worker's part when the device renders: it copies crops into one flat buffer, and plans what is done with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from vitkiln.data.render.canvas import Canvas, InputFormat, Pixels, empty_uint8
from vitkiln.data.render.device import Crops, Plan, Source, pack, plan_frames
from vitkiln.data.render.frames import Axis, Frame, render_axes
from vitkiln.data.shapes import Image, Patches, Shape, frame_size
from vitkiln.data.sources.copies import Planes

# The device pads each crop and frame to the largest of its batch, so these limits bound its memory.
LONGEST_CROP = 3  # A worker resizes a crop whose side is over this many times its frame's.
LONGEST_FRAME = 2  # A worker renders a NaFlex frame whose side is over this many times a square frame's.
_SPARE = 1.5  # The buffer's room for each image beyond its frames, in largest frames. When it is full, workers resize.
_PIXELS_AT_ONCE = 1 << 24  # The device renders a larger batch in parts.


def _most_bytes(shape: Shape) -> int:
    """Return the most that one frame takes. With dropped tokens, a grid may have a column of patches too many."""
    if isinstance(shape, Patches):
        return 3 * (shape.seq_len + _longest_side(shape) // shape.patch_size) * shape.patch_size**2
    return 3 * math.prod(frame_size(shape, 1))


def _longest_side(shape: Patches) -> int:
    return LONGEST_FRAME * math.ceil(math.sqrt(shape.seq_len)) * shape.patch_size


def _longest_crop(shapes: Sequence[Shape]) -> list[int]:
    return [LONGEST_CROP * max(sides) for sides in zip(*(frame_size(shape, 1) for shape in shapes), strict=True)]


def _margin(shapes: Sequence[Shape]) -> int:
    """Return the bytes after the last crop. The device reads each row as if it were the widest."""
    return 3 * (max(_longest_crop(shapes)) + 4)


def buffer_bytes(count: int, shapes: Sequence[Shape]) -> int:
    sizes = list(map(_most_bytes, shapes))
    return count * (sum(sizes) + int(_SPARE * max(sizes))) + _margin(shapes)


class _Copy(NamedTuple):
    """Where a region of an image lies in the buffer."""

    offset: int
    colour_offset: int  # Of NV12's second plane. It is 0 for RGB.
    width: int  # In pixels.
    top: int  # The image's pixel that comes first.
    left: int


class CropBuffer:
    """The pixels that a batch sends to the device. All its renderings share them."""

    def __init__(
        self, count: int, shapes: Sequence[Shape], shares_images: bool, allocate: Callable[[int], torch.Tensor]
    ) -> None:
        """`shares_images` says that several views show one image, which is then sent whole."""
        self._tensor = empty_uint8(buffer_bytes(count, shapes), allocate=allocate)
        self._bytes, self._used = self._tensor.numpy(), 0
        self._limits, self._margin = _longest_crop(shapes), _margin(shapes)
        self._spare = len(self._bytes) - count * sum(map(_most_bytes, shapes)) - self._margin
        self._shares_images = shares_images
        self._recent: list[tuple[Image, tuple[range, range], _Copy]] = []

    def send(self, frame: Frame, room: int) -> Source:
        """Copy what the frame needs of its image, unless it is there already. `room` is what was set aside for it."""
        self._spare += room
        image, needed = frame.image, (_needed(frame.rows), _needed(frame.columns))
        whole = range(image.shape[0]), range(image.shape[1])
        if self._is_allowed(needed):
            for other, region, copy in self._recent:
                if other is image and region in (needed, whole):
                    return _source(frame, copy, *needed)
            for region in (whole, needed) if self._shares_images and self._is_allowed(whole) else (needed,):
                if fresh := self._copy(image, *region):
                    # The views of an image are neighbours, with at most its partner's in between.
                    self._recent = [*self._recent[-1:], (image, region, fresh)]
                    return _source(frame, fresh, *needed)
        rows, columns = (Axis(range(side), side, side) for side in frame.size)
        copy = _Copy(self._append(render_axes(frame)), 0, columns.size, 0, 0)
        return _source(frame._replace(rows=rows, columns=columns), copy, rows.crop, columns.crop)

    def send_finished(self, sample: Image, room: int) -> int:
        """Copy a sample that the worker has rendered, and return its offset."""
        self._spare += room
        return self._append(sample)

    def _is_allowed(self, region: tuple[range, range]) -> bool:
        return len(region[0]) <= self._limits[0] and len(region[1]) <= self._limits[1]

    def _copy(self, image: Any, rows: range, columns: range) -> _Copy | None:
        """Return None if there is no room."""
        region = image[rows.start : rows.stop, columns.start : columns.stop]
        if not isinstance(region, Planes):
            fits = region.size <= self._spare
            return _Copy(self._append(region), 0, len(columns), rows.start, columns.start) if fits else None
        brightness, colour = region.blocks()
        if brightness.size + colour.size > self._spare:
            return None
        top, left = rows.start - region.rows.start % 2, columns.start - region.columns.start % 2
        return _Copy(self._append(brightness), self._append(colour), brightness.shape[1], top, left)

    def _append(self, pixels: Image) -> int:
        offset, self._used, self._spare = self._used, self._used + pixels.size, self._spare - pixels.size
        self._bytes[offset : self._used].reshape(pixels.shape)[:] = pixels
        return offset

    def finish(self, renderings: dict[str, Pixels]) -> Crops:
        return Crops(self._tensor[: self._used + self._margin], *pack(renderings))


def _needed(axis: Axis) -> range:
    """Return the part of the crop that the frame's pixels are made from. Evaluation does not show the edges."""
    if axis.size >= axis.resized:
        return axis.crop
    scale = len(axis.crop) / axis.resized
    reach = 2 * max(scale, 1)
    return axis.crop[max(0, int(axis.start * scale - reach)) : math.ceil((axis.start + axis.size) * scale + reach)]


def _source(frame: Frame, copy: _Copy, rows: range, columns: range) -> Source:
    """Say where those rows and columns of the frame's image lie. NV12 is read in whole blocks."""
    top, left = rows.start - copy.top, columns.start - copy.left
    above, before = (top % 2, left % 2) if copy.colour_offset else (0, 0)
    top, left = top - above, left - before
    stride = copy.width if copy.colour_offset else 3 * copy.width
    return Source(
        frame._replace(image=None),  # type: ignore[arg-type]
        copy.offset + top * stride + (left if copy.colour_offset else 3 * left),
        copy.colour_offset and copy.colour_offset + top // 2 * stride + left,
        stride,
        (range(above, above + len(rows)), range(before, before + len(columns))),
        (frame.rows.crop.start - rows.start + above, frame.columns.crop.start - columns.start + before),
    )


class DeviceCanvas(Canvas):
    """Renders nothing. Its `Pixels` hold a `Plan` in place of their values."""

    def __init__(self, count: int, shape: Shape, input_format: InputFormat, buffer: CropBuffer) -> None:
        super().__init__(count, shape, input_format)
        self._buffer, self._room = buffer, _most_bytes(shape)
        self._longest = _longest_side(shape) if isinstance(shape, Patches) else math.inf
        self._sources: list[Source] = []
        self._finished: dict[int, int] = {}  # The offsets of the samples that the worker has rendered, by slot.

    def _draw(self, first_slot: int, frames: Sequence[Frame]) -> None:
        if all(max(frame.size) <= self._longest for frame in frames):
            self._sources += [self._buffer.send(frame, self._room) for frame in frames]
            return
        samples = np.empty((len(frames), *self._batch_shape[1:]), np.uint8)
        self._render(first_slot, frames, samples)
        pixel = Axis(range(1), 1, 1)  # The plan renders a single pixel in their place.
        for slot, (frame, sample) in enumerate(zip(frames, samples, strict=True), first_slot):
            self._finished[slot] = offset = self._buffer.send_finished(sample, self._room)
            stand_in = Frame(sample, pixel, pixel, frame.interpolation)
            self._sources.append(_source(stand_in, _Copy(offset, 0, 1, 0, 0), pixel.crop, pixel.crop))

    def finish(self) -> Pixels:
        at_once = max(2, _PIXELS_AT_ONCE // (self._room // 3) & ~1)  # It is even, so that no pair is parted.
        firsts = range(0, len(self._sources), at_once)
        parts = [plan_frames(self._sources[first : first + at_once], self._patch_size) for first in firsts]
        finished = np.array([list(self._finished), list(self._finished.values())]) if self._finished else None
        return self._described(Plan(parts, self._batch_shape, finished))
