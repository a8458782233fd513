"""The canvas on which a worker renders a batch, and the uint8 pixels that it then sends to the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from vitkiln.data.augment.views import draw_kept_tokens
from vitkiln.data.render.frames import Frame, mix_frames, render_frame
from vitkiln.data.render.ops import to_grey
from vitkiln.data.shapes import Image, Patches, Shape, frame_size, patch_positions, write_patches
from vitkiln.utils.errors import DataError
from vitkiln.utils.torch_internals import shared_bytes

NAMED_STATISTICS = {
    "default": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "inception": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}


@dataclass(frozen=True)
class Normalisation:
    """The mean and standard deviation of each channel, for pixels on a scale of 0 to 1."""

    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def named(cls, name: str = "default", channels: int = 3) -> "Normalisation":
        return cls.for_channels(*NAMED_STATISTICS[name], channels)

    @classmethod
    def for_channels(cls, mean: Sequence[float], std: Sequence[float], channels: int) -> "Normalisation":
        """Fit the values to the channels: a single one serves them all, and three are averaged for a grey image."""

        def fit(values: Sequence[float]) -> tuple[float, ...]:
            return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels

        return cls(fit(mean), fit(std))

    @property
    def name(self) -> str | None:
        """Its name among those of `DATA.MEAN_AND_STD_TYPE`, if it has one."""
        for name in NAMED_STATISTICS:
            named = self.named(name, len(self.mean))
            if np.allclose([self.mean, self.std], [named.mean, named.std], rtol=0, atol=1e-7):
                return name
        return None

    def __str__(self) -> str:
        return f"mean {[round(value, 6) for value in self.mean]} and std {[round(value, 6) for value in self.std]}"


@dataclass(frozen=True)
class InputFormat:
    """How a model wants its pixels, apart from their shape."""

    normalisation: Normalisation
    interpolation: str = "bicubic"


class Pixels(NamedTuple):
    """What the prefetcher turns into a model's input.

    `values` is `[B, H, W, C]`, or `[B, N, P, P, C]` with `patch_coord` and `patch_valid`. The small fields are
    NumPy arrays, because each tensor that a worker sends costs a shared-memory segment.
    """

    values: torch.Tensor
    normalisation: Normalisation
    patch_coord: Image | None = None
    patch_valid: Image | None = None
    flat: bool = False
    erased: Image | None = None  # The erased pixels, as offsets among all pixels of the batch.
    fills: Image | None = None  # For each of them, the row of `fill_table` to write there.
    patch_grid: Image | None = None  # Only with token dropping: each image's rows and columns before it.


def empty_uint8(*shape: int, allocate: Callable[[int], torch.Tensor] = shared_bytes) -> torch.Tensor:
    """Return an uninitialised batch. In a worker it lies in shared memory, so that sending it copies nothing."""
    if get_worker_info() is None:
        return torch.from_numpy(np.empty(shape, np.uint8))  # NumPy asks for huge pages, which saves page faults.
    try:
        return allocate(math.prod(shape)).view(shape)
    except RuntimeError as error:
        raise DataError(
            f"Too little shared memory for a batch of {math.prod(shape) / 1e6:.1f} MB. Enlarge /dev/shm (Docker: "
            f"--shm-size), or lower DATA.NUM_WORKERS or --batch-size. {error}"
        ) from None


class Canvas:
    """Renders frames into `Pixels`. A frame's `slot` is its index in the batch."""

    def __init__(
        self,
        count: int,
        shape: Shape,
        input_format: InputFormat,
        allocate: Callable[[int], torch.Tensor] = shared_bytes,
    ) -> None:
        self.shape, self.interpolation = shape, input_format.interpolation
        self.normalisation = input_format.normalisation
        self._patch_size = shape.patch_size if isinstance(shape, Patches) else 1
        sides = (shape.kept or shape.seq_len, *[shape.patch_size] * 2) if isinstance(shape, Patches) else None
        self._batch_shape = (count, *(sides or frame_size(shape, 1)), len(self.normalisation.mean))
        self._allocate = allocate
        self._sizes = np.empty((count, 2), np.int64)
        self._places: dict[int, tuple[int, int, int]] = {}
        self._kept: dict[int, NDArray[np.int64]] = {}
        self._erasures: dict[int, Callable[[], tuple[Image, Image]]] = {}

    @cached_property
    def _values(self) -> Any:
        return empty_uint8(*self._batch_shape, allocate=self._allocate)

    def draw(self, first_slot: int, frames: Sequence[Frame]) -> None:
        """Add one frame, or a pair that may be mixed."""
        for slot, frame in enumerate(frames, first_slot):
            self._sizes[slot], self._places[slot] = frame.size, frame.view.place
        self._draw(first_slot, frames)

    def _kept_in(self, slot: int) -> NDArray[np.int64] | None:
        """Return the patches that the slot keeps, counted row by row, if it drops any."""
        if slot not in self._kept and isinstance(self.shape, Patches) and self.shape.kept:
            count = int(self._sizes[slot].prod()) // self._patch_size**2
            self._kept[slot] = draw_kept_tokens(*self._places[slot], count, self.shape.kept)
        return self._kept.get(slot)

    def _draw(self, first_slot: int, frames: Sequence[Frame]) -> None:
        self._render(first_slot, frames, self._values.numpy()[first_slot:])

    def _render(self, first_slot: int, frames: Sequence[Frame], samples: Image) -> None:
        unmixed = list(map(render_frame, frames))
        for index, (frame, pixels, out) in enumerate(zip(frames, unmixed, samples, strict=False)):
            if frame.view.mix:  # If the slot has a frame's layout, mix straight into it.
                pixels = mix_frames(pixels, unmixed[1 - index], frame.view.mix, out if out.shape[2:] == (3,) else None)
            if out.shape[-1] == 1:
                pixels = to_grey(pixels)[..., None]
            if not isinstance(self.shape, Patches):
                out[:] = pixels
            elif (kept := self._kept_in(first_slot + index)) is None:
                write_patches(pixels, out)
            else:
                side = self._patch_size
                patches = pixels.reshape(len(pixels) // side, side, -1, side, pixels.shape[2])
                rows, columns = np.divmod(kept, patches.shape[2])
                out[:] = patches[rows, :, columns]

    def erase(self, slot: int, pixels: Callable[[], tuple[Image, Image]]) -> None:
        """Note what the prefetcher must erase. `pixels` gives their offsets in the whole frame, and their fills.

        It is called at the end, since such small work is several times slower between decodes, with cold CPU caches.
        """
        self._erasures[slot] = pixels

    def _erased_in(self, slot: int) -> tuple[Image, Image]:
        offsets, fills = self._erasures[slot]()
        if (kept := self._kept_in(slot)) is not None:
            per_patch = self._patch_size**2
            moves = np.full(kept.max() + 1, -(1 << 40))  # How far each patch has moved. A dropped one is gone.
            moves[kept] = (np.arange(len(kept)) - kept) * per_patch
            offsets = offsets + moves[offsets // per_patch]
            offsets, fills = offsets[offsets >= 0], fills[offsets >= 0]
        return offsets + slot * math.prod(self._batch_shape[1:-1]), fills

    def finish(self) -> Pixels:
        return self._described(self._values)

    def _described(self, values: Any) -> Pixels:
        pixels = Pixels(values, self.normalisation)
        if isinstance(self.shape, Patches):
            grids = self._sizes // self._patch_size
            if self.shape.kept:
                kept = np.array([self._kept_in(slot) for slot in range(len(grids))])
                coord, valid = np.stack(np.divmod(kept, grids[:, 1:]), axis=-1), np.ones(kept.shape, bool)
                pixels = pixels._replace(patch_grid=grids)
            else:
                coord, valid = patch_positions(grids, self.shape.seq_len)
            pixels = pixels._replace(patch_coord=coord, patch_valid=valid, flat=self.shape.flat)
        if self._erasures:
            offsets, fills = zip(*map(self._erased_in, self._erasures), strict=True)
            erased = np.concatenate(offsets, dtype=np.int32 if math.prod(self._batch_shape) < 2**31 else np.int64)
            pixels = pixels._replace(erased=erased, fills=np.concatenate(fills, dtype=np.int16))
        return pixels
