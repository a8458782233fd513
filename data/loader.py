"""The loader that `build_loader` returns, and its batches."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler

from .collate import Batches, start_worker
from .dataset import ImageDataset
from .plan import Step
from .prefetch import Prefetcher
from .sampler import Work

Samples = torch.Tensor | dict[str, torch.Tensor]


@dataclass
class Batch:
    """Unpacks as `samples, targets`. All tensors are on the device."""

    samples: Samples
    targets: torch.Tensor  # With mixing on, `[B, classes]` with label smoothing; else the labels.
    labels: torch.Tensor
    ids: torch.Tensor  # Indices into the data set.
    positions: torch.Tensor  # In the epoch's content.
    step: Step  # The global step that this batch is a part of.
    ends_step: bool  # False while gradients are still to be accumulated.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.samples, self.targets))


@dataclass(frozen=True)
class Transport:
    """How batches get from the disk to the device."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    workers: int = 0
    start_method: str | None = None
    pin_memory: bool = True


def _as_is(fields: Any) -> Any:
    return fields


class Loader(Prefetcher):
    """Yields a `Batch` for each `Work` of its sampler."""

    def __init__(self, batches: Batches, sampler: Sampler[Work], transport: Transport, smoothing: float = 0.0) -> None:
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=_as_is,
            num_workers=transport.workers,
            worker_init_fn=start_worker,
            multiprocessing_context=transport.start_method if transport.workers else None,
            persistent_workers=transport.workers > 0,
            pin_memory=transport.pin_memory and transport.device.type not in ("cpu", "mps"),
            generator=torch.Generator(),  # Or starting an epoch would advance the model's generator.
        )
        super().__init__(loader, transport.device, transport.dtype)
        self.batches, self._smoothing = batches, smoothing

    @property
    def dataset(self) -> ImageDataset:
        return self.batches.dataset

    def __iter__(self) -> Iterator[Batch]:
        for fields in super().__iter__():
            labels, weights = fields["labels"], fields.pop("mix_weights", None)
            yield Batch(targets=labels if weights is None else self._soft_targets(labels, weights), **fields)

    def _soft_targets(self, labels: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        classes = len(self.dataset.classes)
        targets = torch.full((len(labels), classes), self._smoothing / classes, device=labels.device)
        partners = labels.view(-1, 2).flip(1).flatten()
        for which, weight in ((labels, weights), (partners, 1 - weights)):
            targets.scatter_add_(1, which[:, None], weight[:, None] * (1 - self._smoothing))
        return targets
