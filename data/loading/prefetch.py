"""The prefetcher: moves batches to the device as uint8, and finishes them there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, TypeGuard

import numpy as np
import torch

from vitkiln.data.render.canvas import Normalisation, Pixels
from vitkiln.data.render.device import Crops, render
from vitkiln.data.render.paint import fill_table
from vitkiln.utils.errors import DataError, VitkilnError
from vitkiln.utils.torch_internals import tree_leaves, tree_map

# A CPU normalises this many values at a time, so that they stay in its L2 cache between converting and scaling.
_VALUES_IN_CPU_CACHE = 200_000


def default_device() -> torch.device:
    """Return this process's accelerator, or the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


class Prefetcher:
    """Wraps a loader whose batches are nests of `Pixels`, tensors, arrays and anything else.

    `Pixels` become a normalised `[B, C, H, W]` tensor in channels-last memory, or NaFlex's dict. Tensors and arrays
    move to the device and keep their type. Where the device has streams, the next batch is prepared on a side
    stream while the caller works on this one. Every batch has memory of its own, so the caller may keep it.

    For other loaders, `image_fields` names the keys or positions that hold uint8 `[..., C, H, W]` tensors, perhaps
    each with its `Normalisation` (default: ImageNet's). Fields that are lists then stay as they are.
    """

    def __init__(
        self,
        loader: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
        image_fields: Mapping[Any, Normalisation | None] | Sequence[Any] = (),
    ) -> None:
        self.loader = loader
        self.device = default_device() if device is None else torch.device(device)
        self.dtype = dtype
        self._image_fields = image_fields if isinstance(image_fields, Mapping) else dict.fromkeys(image_fields)
        self._backend: Any = torch.get_device_module(self.device)
        has_streams = self.device.type != "cpu" and hasattr(self._backend, "Stream")
        # Use one stream for all epochs, because torch's allocator keeps a separate pool of memory for each stream.
        self._stream = self._backend.Stream(self.device) if has_streams else None

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def sampler(self) -> Any:
        return self.loader.sampler

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    def __iter__(self) -> Iterator[Any]:
        if self._stream is None:
            yield from map(self._stage, self._raw_batches())
            return
        ready = []
        for raw in self._raw_batches():
            ready.append(self._stage(raw))
            if len(ready) > 1:
                yield ready.pop(0)
            # Wait for the side stream only after the yield. Otherwise the work on the batch that was just handed over
            # would also wait for the copy of the next one.
            current = self._backend.current_stream(self.device)
            current.wait_stream(self._stream)
            for leaf in tree_leaves(ready):
                if isinstance(leaf, torch.Tensor) and leaf.device.type == self.device.type:
                    leaf.record_stream(current)
        yield from ready

    def _raw_batches(self) -> Iterator[Any]:
        yield from self.loader

    def _stage(self, raw: Any) -> Any:
        if isinstance(raw, VitkilnError):
            raise raw
        with nullcontext() if self._stream is None else self._backend.stream(self._stream):
            if self._image_fields:
                return self._prepare_fields(raw)
            if isinstance(raw, dict) and isinstance(raw.get("samples"), Crops):
                raw = raw | render(raw["samples"], self._move)
            return tree_map(self._prepare, raw, is_leaf=lambda node: isinstance(node, Pixels))

    def _prepare_fields(self, raw: Any) -> Any:
        fields = dict(raw) if isinstance(raw, Mapping) else dict(enumerate(raw))
        ready = {name: self._prepare(value) for name, value in fields.items() if name not in self._image_fields}
        for name, normalisation in self._image_fields.items():
            images = fields.get(name)
            if not _is_image_batch(images):
                raise DataError(
                    f"The batch's field {name!r} is not a uint8 [B, 1 or 3, H, W] tensor. It has {list(fields)}."
                )
            normalisation = normalisation or Normalisation.named(channels=images.shape[-3])
            if len(normalisation.mean) != images.shape[-3]:
                raise DataError(
                    f"The batch's field {name!r} has {images.shape[-3]} channels, unlike its normalisation."
                )
            pixels = Pixels(images.flatten(0, -4).permute(0, 2, 3, 1), normalisation)
            ready[name] = self._prepare(pixels).unflatten(0, images.shape[:-3])
        ordered = {name: ready[name] for name in fields}
        return ordered if isinstance(raw, Mapping) else tuple(ordered.values())

    def _prepare(self, leaf: Any) -> Any:
        if isinstance(leaf, Pixels):
            return self._normalise(leaf)
        movable = isinstance(leaf, torch.Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf")
        return self._move(leaf) if movable else leaf

    def _move(self, values: Any) -> torch.Tensor:
        tensor = torch.as_tensor(values)
        if isinstance(values, np.ndarray) and self._stream is not None:
            tensor = tensor.pin_memory()
        return tensor.to(self.device, non_blocking=self._stream is not None)

    def _normalise(self, pixels: Pixels) -> torch.Tensor | dict[str, torch.Tensor]:
        on_cpu = self.device.type == "cpu"
        out = self._scaled(pixels).to(self.dtype)
        if pixels.erased is not None:
            table = fill_table(out.shape[-1], self.device, self.dtype)
            rows = self._move(pixels.fills).int() % len(table)  # -1 is the last row.
            # On a CPU these two calls take half the time of indexing with brackets.
            out.view(-1, out.shape[-1]).index_copy_(0, self._move(pixels.erased).long(), table.index_select(0, rows))
        if pixels.patch_valid is None:
            return out.permute(0, 3, 1, 2)
        valid = self._move(pixels.patch_valid)
        layout = {"patch_coord": self._move(pixels.patch_coord), "patch_valid": valid}
        if pixels.patch_grid is not None:  # Tokens were dropped, and there is no padding.
            layout["patch_grid"] = self._move(pixels.patch_grid)
        elif on_cpu:  # Indexing writes only the padding. On an accelerator it would wait for the device.
            out[torch.nonzero(~valid, as_tuple=True)] = 0
        else:
            out.masked_fill_(~valid[:, :, None, None, None], 0)
        patches = out.flatten(2) if pixels.flat else out
        return {"patches": patches, **layout}

    def _scaled(self, pixels: Pixels) -> torch.Tensor:
        shape = pixels.values.shape
        # Repeat the scale and offset along a whole row, because broadcasting over a last dimension of 3 is slow.
        row = math.prod(shape[2:])
        scale, offset = _affine(pixels.normalisation, row // shape[-1], self.device)
        values = self._move(pixels.values)
        if self.device.type != "cpu":  # One kernel converts and scales.
            return torch.addcmul(offset, values.contiguous().view(-1, row), scale).view(shape)
        # NumPy asks for huge pages, which saves most of a new batch's page faults.
        out = torch.from_numpy(np.empty(shape, np.float32))
        at_once = max(1, len(values))
        # Several threads would wait for each other after every part, which is slow while workers keep the cores busy.
        if torch.get_num_threads() == 1:
            at_once = max(1, _VALUES_IN_CPU_CACHE // max(1, math.prod(shape[1:])))
        for part, source in zip(out.split(at_once), values.split(at_once), strict=True):
            rows = part.copy_(source).view(-1, row)
            torch.addcmul(offset, rows, scale, out=rows)
        return out


def _is_image_batch(values: Any) -> TypeGuard[torch.Tensor]:
    is_uint8 = isinstance(values, torch.Tensor) and values.dtype == torch.uint8
    return is_uint8 and values.ndim > 3 and values.shape[-3] in (1, 3)


@lru_cache(maxsize=256)
def _affine(normalisation: Normalisation, repeats: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    mean, std = torch.tensor(normalisation.mean), torch.tensor(normalisation.std)
    return (1 / (255 * std)).repeat(repeats).to(device), (-mean / std).repeat(repeats).to(device)
