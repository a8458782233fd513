"""The loader that `build_loader` returns, and its batches."""

import logging
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from .buckets import BucketStepSampler
from .collate import Batches, start_worker
from .dataset import Images
from .draws import Draws
from .errors import DataError, over_budget
from .logits.records import TopK, spread
from .plan import Step
from .prefetch import Prefetcher
from .sampler import StepSampler, Work
from .streams import StreamImages
from .text import DistinctTexts

log = logging.getLogger("vitkiln")

IGNORED = -100  # The default `ignore_index` of torch's losses.

Samples = torch.Tensor | dict[str, torch.Tensor]


@dataclass
class Batch:
    """Unpacks as `samples, targets`. All tensors are on the device."""

    samples: Samples
    targets: torch.Tensor  # With mixing on, `[B, classes]` with label smoothing; else the labels.
    labels: torch.Tensor
    ids: torch.Tensor  # Indices into the data set. For a stream they mean nothing.
    positions: torch.Tensor  # In the epoch's content.
    step: Step  # The global step that this batch is a part of.
    ends_step: bool  # False while gradients are still to be accumulated.
    weights: torch.Tensor | None = None  # Only with an unreadable image: 0 for it, 1 for the others.
    teacher_logits: torch.Tensor | None = None  # From a store: `[B, classes]` log-probabilities.
    teacher_top: TopK | None = None  # The same before the rest of the mass is spread.
    teacher_samples: Samples | None = None  # For an online teacher: the same views as it wants them.
    image_checks: torch.Tensor | None = None  # While saving logits.
    input_ids_text: torch.Tensor | None = None  # With `TEXT.ENABLED`: `[B, TEXT.MAX_LENGTH]`.
    attention_mask_text: torch.Tensor | None = None
    texts: DistinctTexts | None = None

    @property
    def input_images(self) -> Samples:
        return self.samples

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


def _start_deaf_worker(number: int) -> None:
    start_worker(number)
    for each in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(each, signal.SIG_IGN)


def in_workers(jobs: Dataset[Any], which: Sequence[int], transport: Transport) -> DataLoader[Any]:
    """`jobs[i]` for each `i`, in order, computed in parallel."""
    method = transport.start_method if transport.workers else None
    return DataLoader(
        jobs,
        None,
        sampler=which,
        collate_fn=as_is,
        num_workers=transport.workers,
        worker_init_fn=start_worker,
        multiprocessing_context=method,
    )


class Loader(Prefetcher):
    """Yields a `Batch` for each `Work` of its sampler, or for each item of a stream that stands in its place."""

    def __init__(
        self,
        batches: Batches,
        order: Sampler[Work] | IterableDataset[Any],
        transport: Transport,
        smoothing: float = 0.0,
    ) -> None:
        streams = isinstance(order, IterableDataset)
        loader = DataLoader(
            order if isinstance(order, IterableDataset) else batches,
            batch_size=None,
            sampler=None if streams else order,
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
        self._consumed = self._given = 0

    @property
    def dataset(self) -> Images:
        return self.batches.dataset

    def __iter__(self) -> Iterator[Batch]:
        if isinstance(sampler := self.sampler, StepSampler):
            self._consumed = sampler.position
            # For data sets of users that draw from the workers' global generators.
            place = (sampler.seed, sampler.rank, sampler.epoch, sampler.position)
            self.loader.generator.manual_seed(Draws("workers", *place).below(1 << 62))
            if isinstance(self.dataset, StreamImages):
                self.dataset.start = (sampler.epoch, sampler.position)
                # Each epoch begins with the first worker, whose shard would so be read the most.
                sampler.idle_turns = self._given % max(1, self.loader.num_workers)
        for fields in filter(None, super().__iter__()):
            self._given += 1
            for index, message in fields.pop("bad_images", {}).items():
                if index not in self.bad_images:
                    log.warning("%s It gets no weight.", message)
                self.bad_images[index] = message
            if len(self.bad_images) > self.batches.bad_budget:
                raise over_budget(list(self.bad_images.values()), self.batches.bad_budget)
            batch = to_batch(fields, len(self.dataset.classes), self._smoothing)
            if batch.ends_step:
                self._consumed = batch.step.start + batch.step.size
            yield batch

    @contextmanager
    def outliving_signals(self) -> Iterator[None]:
        """For a caller that handles signals itself. Schedulers send them to the workers too, which must stay alive."""
        self.loader.worker_init_fn = _start_deaf_worker
        try:
            yield
        finally:  # They would also ignore the signal that Python ends them with at exit.
            if self.loader._iterator is not None:
                self.loader._iterator._shutdown_workers()
            self.loader._iterator, self.loader.worker_init_fn = None, start_worker

    def describe_plan(self) -> dict[str, Any]:
        """What a position inside a training epoch depends on."""
        sampler = self.sampler
        return {
            "training images": f"{len(self.dataset)} with fingerprint {self.dataset.fingerprint}",
            "DATA.SEED": sampler.seed,
            "mixing": sampler.pair,
            "AUG.REPEATS": sampler.content.repeats,
            "reusable epochs": sampler.reusable,
            "global batch (size, weight)": [[option.size, option.weight] for option in sampler.options],
            "DATA.ASPECT_BUCKETS": sampler.buckets.buckets if isinstance(sampler, BucketStepSampler) else [],
        }

    def state_dict(self) -> dict[str, Any]:
        """The place after the last whole step that the caller was given, the same on all ranks.

        An evaluation loader always starts from the beginning, so its state is empty.
        """
        if not isinstance(sampler := self.sampler, StepSampler):
            return {}
        position = self._consumed if sampler.begun else sampler.position
        return {"format_version": 1, "epoch": sampler.epoch, "position": position, "plan": self.describe_plan()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next pass gives what was left of that epoch, which is now `sampler.epoch`."""
        if not state:
            return
        plan = self.describe_plan()
        if changes := [
            f"{name}: {was} there, {plan[name]} here" for name, was in state["plan"].items() if was != plan[name]
        ]:
            raise DataError(f"That loader state is of an epoch laid out differently ({'; '.join(changes)}).")
        self.sampler.set_epoch(state["epoch"], state["position"])
