"""The loader that `build_loader` returns, and its batches."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Sampler

from .collate import Batches, start_worker
from .dataset import ImageDataset
from .errors import over_budget
from .logits.records import TopK, spread
from .plan import Step
from .prefetch import Prefetcher
from .sampler import Work

log = logging.getLogger("vitkiln")

IGNORED = -100  # The default `ignore_index` of torch's losses.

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
    weights: torch.Tensor | None = None  # Only with an unreadable image: 0 for it, 1 for the others.
    teacher_logits: torch.Tensor | None = None  # From a store: `[B, classes]` log-probabilities.
    teacher_top: TopK | None = None  # The same before the rest of the mass is spread.
    teacher_samples: Samples | None = None  # For an online teacher: the same views as it wants them.
    image_checks: torch.Tensor | None = None  # While saving logits.

    def __iter__(self) -> Iterator[Any]:
        return iter((self.samples, self.targets))


def to_batch(fields: dict[str, Any], classes: int, smoothing: float) -> Batch:
    """Builds the wide tensors, which are cheaper to make on the device than to send there."""
    targets = labels = fields["labels"]
    if (weights := fields.pop("mix_weights", None)) is not None:
        targets = torch.full((len(labels), classes), smoothing / classes, device=labels.device)
        partners = labels.view(-1, 2).flip(1).flatten()
        for which, weight in ((labels, weights), (partners, 1 - weights)):
            targets.scatter_add_(1, which[:, None], weight[:, None] * (1 - smoothing))
    if (kept := fields.get("weights")) is not None:  # So that a plain cross-entropy ignores it too.
        targets = targets * kept[:, None] if targets.ndim == 2 else labels.masked_fill(kept == 0, IGNORED)
    if "teacher_top" in fields:
        fields["teacher_logits"] = spread(fields["teacher_top"], classes)
    return Batch(targets=targets, **fields)


@dataclass(frozen=True)
class Transport:
    """How batches get from the disk to the device."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    workers: int = 0
    start_method: str | None = None
    pin_memory: bool = True


def as_is(fields: Any) -> Any:
    return fields


class Loader(Prefetcher):
    """Yields a `Batch` for each `Work` of its sampler."""

    def __init__(self, batches: Batches, sampler: Sampler[Work], transport: Transport, smoothing: float = 0.0) -> None:
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=sampler,
            collate_fn=as_is,
            num_workers=transport.workers,
            worker_init_fn=start_worker,
            multiprocessing_context=transport.start_method if transport.workers else None,
            persistent_workers=transport.workers > 0,
            pin_memory=transport.pin_memory and transport.device.type not in ("cpu", "mps"),
            generator=torch.Generator(),  # Or starting an epoch would advance the model's generator.
        )
        super().__init__(loader, transport.device, transport.dtype)
        self.batches, self._smoothing = batches, smoothing
        self.bad_images: dict[int, str] = {}  # What was wrong with each unreadable image that this rank has met.

    @property
    def dataset(self) -> ImageDataset:
        return self.batches.dataset

    def __iter__(self) -> Iterator[Batch]:
        for fields in super().__iter__():
            for index, message in fields.pop("bad_images", {}).items():
                if index not in self.bad_images:
                    log.warning("%s It gets no weight.", message)
                self.bad_images[index] = message
            if len(self.bad_images) > self.batches.bad_budget:
                raise over_budget(list(self.bad_images.values()), self.batches.bad_budget)
            yield to_batch(fields, len(self.dataset.classes), self._smoothing)
