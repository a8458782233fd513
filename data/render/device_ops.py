"""The operations of ops.py, and mixing, for many frames at once on a device.

A batch's frames each have their own operations. So the first operations of all frames are grouped into a few kinds,
then the second ones, and so on. Each kind has a function that plans it in a worker, and one that runs on the device.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from vitkiln.data.augment.policy import Op
from vitkiln.data.render import ops
from vitkiln.data.render.frames import Frame, partners_part
from vitkiln.data.shapes import FILL

Tensor = torch.Tensor
Mask = tuple[Any, Any]  # `[n, H, 1, 1]` and `[n, 1, W, 1]`. Their product marks a rectangle in each frame.


class PlannedOp(NamedTuple):
    """A function that changes some frames, or without `slots` all of them."""

    function: Callable[..., Tensor]
    slots: Any
    arguments: tuple[Any, ...]

    def run(self, frames: Tensor) -> Tensor:
        if self.slots is None:
            return self.function(frames, *self.arguments)
        return frames.index_copy_(0, self.slots, self.function(frames.index_select(0, self.slots), *self.arguments))


class _Group(NamedTuple):
    """The frames that get an operation of one kind at the same time."""

    ops: Sequence[Op]
    sizes: list[tuple[int, int]]
    height: int  # Of the tensor that holds them.
    width: int

    def values(self) -> NDArray[np.float32]:
        return np.array([op.value for op in self.ops], np.float32).reshape(-1, 1, 1, 1)

    def inside(self) -> Mask | None:
        """Return the mask of the frames, if any is smaller than the tensor."""
        if set(self.sizes) == {(self.height, self.width)}:
            return None
        return _mask([(0, height, 0, width) for height, width in self.sizes], self.height, self.width)


def plan_steps(frames: Sequence[Frame], height: int, width: int) -> list[PlannedOp]:
    """Return all that follows the resize."""
    steps = _plan_fill(frames, height, width)
    for layer in zip_longest(*(frame.view.ops for frame in frames)):
        kinds: dict[Callable[[_Group], Any], list[int]] = {}
        for slot in sorted((slot for slot, op in enumerate(layer) if op), key=lambda slot: _rank(layer[slot].name)):
            is_linear = layer[slot].name in ops.WARPS and frames[slot].interpolation == "bilinear"
            kinds.setdefault(_plan_linear_warp if is_linear else _KINDS[layer[slot].name], []).append(slot)
        for plan, slots in kinds.items():
            group = _Group([layer[slot] for slot in slots], [frames[slot].size for slot in slots], height, width)
            function, *arguments = plan(group)
            steps.append(PlannedOp(function, np.array(slots), tuple(arguments)))
    return steps + _plan_mixing(frames, height, width)


def _mask(boxes: Sequence[tuple[int, int, int, int]], height: int, width: int) -> Mask:
    """Each box is a first row, the row after its last, and the same for columns."""
    (top, bottom, left, right), y, x = np.array(boxes).T[..., None], np.arange(height), np.arange(width)
    return ((top <= y) & (y < bottom))[:, :, None, None], ((left <= x) & (x < right))[:, None, :, None]


@lru_cache(maxsize=1024)
def cached_arange(count: int, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.arange(count, dtype=dtype, device=device)


@lru_cache(maxsize=64)
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).to(device)


def _to_levels(values: Tensor) -> Tensor:
    return values.round_().clamp_(0, 255).byte()


def grey_of(frames: Tensor) -> Tensor:
    return (frames * _constant(ops.LUMA, frames.device)).sum(3, keepdim=True).round_()


def resample(table: Tensor, sources: Tensor, weights: Tensor, height: int, width: int) -> Tensor:
    """Filter the rows in `table` down and then across, into uint8 frames.

    `table` is float16 `[rows, W, 3]`, with 0.5 added to each level, so that cutting the fraction off rounds it.
    `sources` and `weights` are `[2, B, side, taps]`: rows of `table`, and then columns counted through all frames.
    """

    def filtered(rows: Tensor, axis: int, size: int) -> Tensor:
        """Return weighted sums of rows, which is what an embedding bag is, with the two axes swapped."""
        taps, of_taps = (values[axis, :, :size].flatten(0, 1) for values in (sources, weights))
        sums = F.embedding_bag(taps, rows.reshape(-1, rows.shape[-2] * 3), mode="sum", per_sample_weights=of_taps)
        swapped = sums.view(sources.shape[1], size, -1, 3).transpose(1, 2)
        return torch.clamp(swapped, 0.5, 255.5, out=sums.new_empty(swapped.shape))

    return filtered(filtered(table, 0, height), 1, width).byte()


def _plan_fill(frames: Sequence[Frame], height: int, width: int) -> list[PlannedOp]:
    """Plan to colour what lies outside the resized crop."""

    def covered(start: int, resized: int, size: int, flips: bool) -> tuple[int, int]:
        first, last = max(0, -start), min(size, resized - start)
        return (size - last, size - first) if flips else (first, last)

    boxes = [
        covered(rows.start, rows.resized, rows.size, view.vflip)
        + covered(columns.start, columns.resized, columns.size, view.hflip)
        for _, rows, columns, _, view, _ in frames
    ]
    if all(box == (0, frame.rows.size, 0, frame.columns.size) for box, frame in zip(boxes, frames, strict=True)):
        return []
    colours = np.array([frame.fill for frame in frames], np.uint8)[:, None, None]
    return [PlannedOp(_fill, None, (_mask(boxes, height, width), colours))]


def _fill(frames: Tensor, covered: Mask, colours: Tensor) -> Tensor:
    return torch.where(covered[0] & covered[1], frames, colours)


_MEASURED = (*ops.HISTOGRAM_TABLES, "contrast")  # The tables that the device must make, in their order in a group.


def _rank(name: str) -> int:
    return _MEASURED.index(name) if name in _MEASURED else len(_MEASURED)


def _plan_tables(group: _Group) -> tuple[Any, ...]:
    counts = [sum(op.name == name for op in group.ops) for name in _MEASURED]
    measured = sum(counts)
    tables = np.zeros((len(group.ops), 3, 256), np.uint8)
    for table, (name, value) in zip(tables[measured:], group.ops[measured:], strict=True):
        table[:] = ops.TABLES[name](value)
    factors = group.values()[measured - counts[-1] : measured, 0]
    starts = np.arange(0, tables.size, 256, dtype=np.int32).reshape(-1, 1, 1, 3)
    inside = group._replace(sizes=group.sizes[:measured]).inside() if measured else None
    return _look_up, tables, starts, counts, factors, inside


def _look_up(
    frames: Tensor, tables: Tensor, starts: Tensor, counts: list[int], factors: Tensor, inside: Mask | None
) -> Tensor:
    """Map levels through a table for each frame and channel. Those of the first frames come from their histograms."""
    places, levels = frames + starts, cached_arange(256, frames.device, torch.int64)
    if measured := sum(counts):
        counted, bins = places[:measured], starts.new_zeros(measured * 768 + 1)  # The last bin takes the padding.
        counted = torch.where(inside[0] & inside[1], counted, measured * 768) if inside else counted
        bins.index_add_(0, counted.flatten(), cached_arange(2, frames.device, torch.int32)[1].expand(counted.numel()))
        *histograms, of_contrast = bins[:-1].view(-1, 3, 256).split(counts)
        made = [
            make(each, levels)
            for make, each in zip(ops.HISTOGRAM_TABLES.values(), histograms, strict=True)
            if len(each)
        ]
        if len(of_contrast):
            means = (of_contrast * levels).sum(2) / of_contrast.sum(2)
            mean_grey = (means * _constant(ops.LUMA, frames.device)).sum(1)[:, None, None]
            made.append(ops.contrast_table(mean_grey, factors, levels).expand(-1, 3, -1))
        tables[:measured] = torch.cat(made).clamp_(0, 255)
    return tables.flatten().index_select(0, places.flatten()).view_as(frames)


def _color(frames: Tensor, factors: Tensor) -> Tensor:
    return _to_levels(torch.addcmul(grey_of(frames) * (1 - factors), frames, factors))


def _plan_sharpness(group: _Group) -> tuple[Any, ...]:
    rows, columns = _mask([(1, height - 1, 1, width - 1) for height, width in group.sizes], group.height, group.width)
    weights = np.array([ops.neighbour_weight(op.value) for op in group.ops], np.float32)
    return _sharpen, rows * weights[:, None, None, None], columns


def _sharpen(frames: Tensor, of_rows: Tensor, of_columns: Tensor) -> Tensor:
    sums = F.avg_pool2d(frames.float().permute(0, 3, 1, 2), 3, 1, 1, divisor_override=1).permute(0, 2, 3, 1)
    return _to_levels(torch.addcmul(frames, sums.sub_(frames, alpha=9), of_rows * of_columns))


def _plan_blur(group: _Group) -> tuple[Any, ...]:
    sides = np.array(group.sizes).T
    kernels = [
        [ops.blur_weights(op.value, side) for op, side in zip(group.ops, of_axis, strict=True)] for of_axis in sides
    ]
    taps = max(len(kernel) for of_axis in kernels for kernel in of_axis)
    weights = np.array([[np.pad(kernel, (taps - len(kernel)) // 2) for kernel in of_axis] for of_axis in kernels])
    periods = np.maximum(2 * sides - 2, 1)  # Of an image between two mirrors.
    bases = np.outer([group.height, group.width], np.arange(len(group.ops)))
    return _blur, weights[:, :, None].astype(np.float16), np.array([periods, bases], np.int32)[..., None, None]


def _blur(frames: Tensor, weights: Tensor, numbers: Tensor) -> Tensor:
    (periods, bases), (_, height, width, _), taps = numbers, frames.shape, weights.shape[3]
    pixels, offsets = (cached_arange(count, frames.device, torch.int32) for count in (max(height, width), taps))
    places = (pixels[:, None] + offsets - taps // 2) % periods
    sources = torch.minimum(places, periods - places) + bases
    table = frames.half().add_(0.5).flatten(0, 1)
    return resample(table, sources, weights.expand_as(sources).contiguous(), height, width)


def _plan_warp(group: _Group, mode: str = "bicubic") -> tuple[Any, ...]:
    maps = np.array([ops.source_map(*op, *size) for op, size in zip(group.ops, group.sizes, strict=True)])
    # `grid_sample` counts from -1 to 1, between the tensor's edges.
    maps[..., 2] += 0.5
    maps *= 2 / np.array([[group.width], [group.height]])
    maps[..., 2] -= 1
    return _warp, np.moveaxis(maps, 2, 0)[:, :, None, None].astype(np.float32), mode, group.inside()


def _plan_linear_warp(group: _Group) -> tuple[Any, ...]:
    return _plan_warp(group, "bilinear")


def _warp(frames: Tensor, maps: Tensor, mode: str, inside: Mask | None) -> Tensor:
    (of_x, of_y, offsets), fill = maps, _constant(FILL, frames.device)
    y, x = (cached_arange(side, frames.device) for side in frames.shape[1:3])
    grid = torch.addcmul(torch.addcmul(offsets, of_x, x[:, None]), of_y, y[:, None, None])
    if inside:
        frames = torch.where(inside[0] & inside[1], frames, fill.byte())
    # It samples zeros outside the tensor, so the fill colour is made zero.
    warped = F.grid_sample((frames - fill).permute(0, 3, 1, 2), grid, mode, align_corners=False).permute(0, 2, 3, 1)
    return warped.add_(fill + 0.5).clamp_(0, 255).byte()


_KINDS: dict[str, Callable[[_Group], tuple[Any, ...]]] = {
    **dict.fromkeys([*ops.TABLES, *_MEASURED], _plan_tables),
    **dict.fromkeys([*ops.WARPS, *ops.SHIFTS], _plan_warp),
    "color": lambda group: (_color, group.values()),
    "sharpness": _plan_sharpness,
    "blur": _plan_blur,
}


def _plan_mixing(frames: Sequence[Frame], height: int, width: int) -> list[PlannedOp]:
    if not any(frame.view.mix for frame in frames):
        return []
    nothing = 0.0, slice(0, 0), slice(0, 0)
    parts = [partners_part(frame.view.mix, *frame.size) if frame.view.mix else nothing for frame in frames]
    rows, columns = _mask([(y.start, y.stop, x.start, x.stop) for _, y, x in parts], height, width)
    weights = np.array([weight for weight, _, _ in parts], np.float16)
    return [PlannedOp(_mix, None, (rows * weights[:, None, None, None], columns))]


def _mix(frames: Tensor, of_rows: Tensor, of_columns: Tensor) -> Tensor:
    pairs, weights = frames.unflatten(0, (-1, 2)), (of_rows * of_columns).unflatten(0, (-1, 2))
    values = torch.add(pairs, 0.5, out=weights.new_empty(pairs.shape))
    mixed = torch.empty_like(values)
    for own in (0, 1):
        torch.lerp(values[:, own], values[:, 1 - own], weights[:, own], out=mixed[:, own])
    return mixed.byte().flatten(0, 1)
