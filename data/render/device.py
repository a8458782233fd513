"""Rendering a whole batch on a device, in plain torch. A worker makes the plan, and the prefetcher carries it out.

Every shape and index comes from the plan, so nothing waits for the device. Nor is there a matrix product or a sum of
floats whose order could vary. Frames lie in the top left corner of one uint8 `[B, H, W, 3]` tensor.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.render.canvas import Pixels
from vitkiln.data.render.device_ops import PlannedOp, cached_arange, grey_of, plan_steps, resample
from vitkiln.data.render.filters import filter_weights
from vitkiln.data.render.frames import Frame
from vitkiln.data.sources.copies import TO_UV, TO_Y
from vitkiln.utils.torch_internals import tree_map

Array = Any  # A NumPy array in the worker, and a tensor on the device.


class Source(NamedTuple):
    """A frame, with the place of its crop among the batch's bytes."""

    frame: Frame
    offset: int
    colour_offset: int  # Of NV12's second plane. It is 0 for RGB.
    stride: int
    spans: tuple[range, range]  # The rows and columns that may be read, counted from `offset`.
    origins: tuple[int, int]  # The crop's first row and column, counted likewise. Its unused edges are not sent.


class Chunk(NamedTuple):
    """The plan for some frames. Their crops' rows are padded to `widest`, and stacked in one table."""

    height: int
    width: int
    widest: int
    rgb_rows: Array  # The offset of each row.
    brightness_rows: Array
    colour_rows: Array
    taps: int  # The most source pixels that any pixel is made from, along one axis.
    axes: Array  # `[8, 2, B, 1, 1]`: the numbers from `_axis`, for the rows and the columns of each frame.
    filters: list[str]
    steps: list[PlannedOp]


class Plan(NamedTuple):
    parts: list[Chunk]
    shape: tuple[int, ...]  # Of the result.
    finished: Array | None  # The slots that the worker has rendered itself, and their offsets.


class Crops(NamedTuple):
    """What a worker sends. All arrays of the plans lie in `numbers`, so that they take one copy to the device."""

    values: torch.Tensor
    numbers: NDArray[np.uint8]
    renderings: Any


class _Packed:
    def __init__(self, offset: int, array: NDArray[Any]) -> None:
        self.offset, self.size, self.shape, self.dtype = offset, array.nbytes, array.shape, array.dtype.name


def pack(renderings: dict[str, Pixels]) -> tuple[NDArray[np.uint8], Any]:
    """Return the bytes of all arrays, and the renderings with a note of where each array lies in its place."""
    chunks, offset = list[Any](), 0

    def packed(leaf: Any) -> Any:
        nonlocal offset
        if not isinstance(leaf, np.ndarray):
            return leaf
        note, padding = _Packed(offset, leaf), np.zeros(-leaf.nbytes % 8, np.uint8)
        chunks.extend([leaf.ravel().view(np.uint8), padding])
        offset += leaf.nbytes + len(padding)
        return note

    notes = tree_map(packed, renderings)
    return np.concatenate(chunks), notes


def plan_frames(sources: Sequence[Source], patch_size: int) -> Chunk:
    frames = [source.frame for source in sources]
    height, width = (max(patch_size, *sides) for sides in zip(*(frame.size for frame in frames), strict=True))
    offsets, colours, strides, rows, columns = np.array(
        [(each.offset, each.colour_offset, each.stride, each.spans[0].stop, each.spans[1].stop) for each in sources]
    ).T
    is_nv12, widest = colours > 0, int(columns.max() + 1) & ~1
    rows += rows % 2 * is_nv12
    order = np.argsort(is_nv12, kind="stable")  # In the table, RGB comes first.
    first_rows = (np.cumsum(rows[order]) - rows[order])[np.argsort(order)]
    starts = [_row_starts(*kind, strides) for kind in ((offsets, rows * ~is_nv12), (offsets, rows * is_nv12))]
    starts.append(_row_starts(colours, rows * is_nv12 // 2, strides))
    bases = first_rows.tolist(), range(0, widest * len(sources), widest)
    numbers = [[_axis(*each, axis) for each in zip(sources, bases[axis], strict=True)] for axis in (0, 1)]
    axes = np.moveaxis(np.array(numbers, np.float32), 2, 0)[..., None, None]
    filters, taps = sorted({frame.interpolation for frame in frames}), math.ceil(2 * axes[2].max())
    steps = plan_steps(frames, height, width)
    return Chunk(height, width, widest, starts[0], starts[1], starts[2], taps, axes, filters, steps)


def _row_starts(offsets: Array, counts: Array, strides: Array) -> Array:
    firsts = np.cumsum(counts) - counts
    return np.repeat(offsets - firsts * strides, counts) + np.arange(counts.sum()) * np.repeat(strides, counts)


def _axis(source: Source, base: int, number: int) -> tuple[float, ...]:
    """Return what `_taps` needs for the frame's rows (0) or columns (1). A flip is a resize that runs backwards."""
    frame, span = source.frame, source.spans[number]
    axis, flips = (frame.columns, frame.view.hflip) if number else (frame.rows, frame.view.vflip)
    scale, is_cubic = len(axis.crop) / axis.resized, frame.interpolation == "bicubic"
    first_centre = source.origins[number] + (axis.start + flips * (axis.size - 1) + 0.5) * scale - 0.5
    stretch = max(scale, 1)  # Antialiasing widens the filter.
    step, reach = -scale if flips else scale, stretch * (1 + is_cubic)
    return first_centre, step, reach, 1 / stretch, span.start, span.stop - 1, base, is_cubic


def render(crops: Crops, move: Callable[[Any], torch.Tensor]) -> dict[str, Pixels]:
    """Return each rendering as a worker would have sent it, but on the device to which `move` copies."""
    values, numbers = move(crops.values), move(crops.numbers)

    def unpacked(leaf: Any) -> Any:
        if not isinstance(leaf, _Packed):
            return leaf
        return numbers[leaf.offset : leaf.offset + leaf.size].view(getattr(torch, leaf.dtype)).view(leaf.shape)

    renderings: dict[str, Any] = tree_map(unpacked, crops.renderings)
    return {
        name: pixels._replace(values=_rendered(values, pixels.values, pixels.patch_coord))
        for name, pixels in renderings.items()
    }


def _rendered(values: torch.Tensor, plan: Plan, coordinates: Array | None) -> torch.Tensor:
    parts, first = [], 0
    for part in plan.parts:
        frames = resample(_table(values, part), *_taps(part), part.height, part.width)
        for step in part.steps:
            frames = step.run(frames)
        if plan.shape[-1] == 1:
            frames = grey_of(frames).byte()
        if coordinates is not None:
            frames = _patches(
                frames, coordinates[first : first + len(frames)], plan.shape[2], plan.finished is not None
            )
        parts.append(frames)
        first += len(frames)
    batch = torch.cat(parts) if len(parts) > 1 else parts[0]
    if plan.finished is not None:
        slots, offsets = plan.finished
        batch.index_copy_(0, slots, values.unfold(0, batch[0].numel(), 1)[offsets].view(-1, *batch.shape[1:]))
    return batch


def _table(values: torch.Tensor, part: Chunk) -> torch.Tensor:
    """Return the rows of all crops as RGB, `[rows, widest, 3]`, in the form that `resample` takes.

    What lies past a row's end belongs to other rows, and gets no weight.
    """
    rgb, nv12, widest = len(part.rgb_rows), len(part.brightness_rows), part.widest
    table = values.new_empty(rgb + nv12, widest, 3, dtype=torch.float16)
    if rgb:
        torch.add(values.unfold(0, 3 * widest, 1)[part.rgb_rows], 0.5, out=table[:rgb].flatten(1))
    if nv12:
        rows, (of_y, of_u, of_v, offset) = values.unfold(0, widest, 1), _from_yuv(values.device)
        u, v = rows[part.colour_rows].view(nv12 // 2, 1, -1, 1, 2).split(1, -1)
        colours = torch.addcmul(offset, u, of_u).addcmul_(v, of_v)
        brightness = rows[part.brightness_rows].view(nv12 // 2, 2, -1, 2, 1)
        torch.addcmul(colours, brightness, of_y, out=table[rgb:].view(nv12 // 2, 2, -1, 2, 3)).clamp_(0.5, 255.5)
    return table


@cache
def _from_yuv(device: torch.device) -> tuple[torch.Tensor, ...]:
    to_yuv = np.concatenate([TO_Y, TO_UV])
    matrix = np.linalg.inv(to_yuv[:, :3])
    return torch.tensor(np.array([*matrix.T, 0.5 - matrix @ to_yuv[:, 3]]), dtype=torch.float32).to(device).unbind()


def _taps(part: Chunk) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the sources of an antialiased resize and their weights, for both axes: `[2, B, longer side, taps]`."""
    first_centre, step, reach, narrowing, lowest, highest, base, is_cubic = part.axes
    pixels, taps = (cached_arange(count, base.device) for count in (max(part.height, part.width), part.taps))
    # Pixels outside a frame are never shown. The clamp gives them a source, so that their weights are finite.
    centres = torch.addcmul(first_centre, step, pixels[:, None]).clamp_(lowest - 0.5, highest + 0.5)
    places = (centres - reach).ceil_() + taps
    distances = (places - centres).mul_(narrowing).abs_().clamp_(max=2)
    weights, *others = (filter_weights(distances, name) for name in part.filters)
    if others:
        weights = torch.where(is_cubic > 0, weights, others[0])
    inside = places.clamp(lowest, highest)
    weights *= inside == places
    return inside.add_(base).int(), (weights / weights.sum(-1, keepdim=True)).half()


def _patches(frames: torch.Tensor, coordinates: torch.Tensor, side: int, has_stand_ins: bool) -> torch.Tensor:
    grid = frames.unflatten(1, (-1, side)).unflatten(3, (-1, side))
    rows, columns = coordinates.unbind(2)
    if has_stand_ins:  # Their coordinates lie outside the grid.
        rows, columns = rows % grid.shape[1], columns % grid.shape[3]
    patches: torch.Tensor = grid[cached_arange(len(frames), frames.device, torch.int64)[:, None], rows, :, columns]
    return patches
