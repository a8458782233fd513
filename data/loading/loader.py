"""The loaders that `build_loader` returns."""

import itertools
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import Sampler

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch, to_batch
from vitkiln.data.loading.builder import BatchBuilder, TrainRenderer, WholeStream
from vitkiln.data.loading.parts import StoredLogits
from vitkiln.data.loading.prefetch import Prefetcher
from vitkiln.data.loading.workers import LoaderOptions, run_in_workers, start_worker, start_worker_ignoring_signals
from vitkiln.data.render.choice import renders_on_device
from vitkiln.data.render.crops import buffer_bytes
from vitkiln.data.sampling.buckets import BucketStepSampler
from vitkiln.data.sampling.plan import replayed_epoch
from vitkiln.data.sampling.samplers import BatchRequest, EvalSampler, StepSampler
from vitkiln.data.shapes import Patches, Shape, frame_size
from vitkiln.data.store.records import StoreReader
from vitkiln.data.store.segments import Segment
from vitkiln.utils.errors import DataError, RunError, differences, disk_size, too_many_bad_images
from vitkiln.utils.log import log
from vitkiln.utils.machine import ranks_on_machine
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.torch_internals import kill_workers

STATE_VERSION = 1
SEGMENTS = "store_segments"
_PASS_STATE = "To go on with the store as it was, pass the state to build_loader."

SamplerT = TypeVar("SamplerT", bound=Sampler[BatchRequest] | WholeStream, covariant=True)
SHARED_MEMORY = Path("/dev/shm")
_BATCHES_A_WORKER = 3  # Two are fetched ahead, and the caller still has one.


class Loader(Prefetcher, Generic[SamplerT]):
    """Yields a `Batch` for each request of its sampler."""

    def __init__(
        self, batches: BatchBuilder, sampler: SamplerT, options: LoaderOptions, smoothing: float = 0.0
    ) -> None:
        batches.on_device = renders_on_device(options.render, options.device, batches.interpolations)
        jobs, requests = (sampler, None) if isinstance(sampler, WholeStream) else (batches, sampler)
        self._new_loader = partial(
            run_in_workers,
            jobs,
            requests,
            options,
            pin_memory=options.pin_memory and options.device.type not in ("cpu", "mps"),
            generator=torch.Generator(),  # Without its own, starting an epoch would advance the model's generator.
        )
        super().__init__(self._new_loader(persistent_workers=options.workers > 0), options.device, options.dtype)
        self._workers_are_taken = False
        self.batches, self._sampler, self._smoothing = batches, sampler, smoothing
        self.seconds_waited = 0.0  # By the caller, for all batches so far.
        self.bad_images: dict[int, str] = {}  # What is wrong with each unreadable image that this rank has met.

    @property
    def sampler(self) -> SamplerT:
        return self._sampler

    @property
    def dataset(self) -> Images:
        return self.batches.dataset

    @property
    def rendered_by(self) -> str:
        """What `DATA.RENDER` has come to: `workers` or `device`."""
        return "device" if self.batches.on_device else "workers"

    @property
    def store(self) -> StoreReader | None:
        stores = (part.store for part in self.batches.parts if isinstance(part, StoredLogits))
        return next((store for store in stores if isinstance(store, StoreReader)), None)

    @property
    def makes_requests(self) -> bool:
        of_images = isinstance(self.dataset, ImageDataset) and self.dataset.source.makes_requests
        return of_images or bool(self.store and self.store.storage.makes_requests)

    def __iter__(self) -> Iterator[Batch]:
        asked = time.perf_counter()
        for fields in filter(None, super().__iter__()):  # An empty request gives no fields.
            self._note_bad_images(fields.pop("bad_images", {}))
            for part in self.batches.parts:
                part.decode_on_device(fields)
            batch = to_batch(fields, self.dataset, self._smoothing)
            self.seconds_waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def _raw_batches(self) -> Iterator[Any]:
        """Yield one pass. One that begins during another gets its own workers: torch would restart the first's."""
        if self._workers_are_taken:
            yield from self._new_loader()
            return
        self._workers_are_taken = True
        try:
            yield from self._from_persistent_workers()
        finally:
            self._workers_are_taken = False

    def _from_persistent_workers(self) -> Iterator[Any]:
        yield from self.loader

    def _note_bad_images(self, errors: dict[int, str]) -> None:
        for index, error in errors.items():
            if index not in self.bad_images:
                log.warning("%s It is left out.", error)
            self.bad_images[index] = error
        if len(self.bad_images) > self.batches.max_bad_images:
            raise too_many_bad_images(list(self.bad_images.values()), self.batches.max_bad_images)

    @contextmanager
    def outliving_signals(self) -> Iterator[None]:
        """Make the workers ignore stop signals, for a caller that handles those itself.

        A cluster's scheduler signals every process, and the workers must live until the current step is done.
        """
        self.loader.worker_init_fn = start_worker_ignoring_signals
        try:
            yield
        finally:
            kill_workers(self.loader)  # They would also ignore the SIGTERM with which Python ends them at exit.
            self.loader.worker_init_fn = start_worker

    def state_dict(self) -> dict[str, Any]:
        """Return an empty state. Only a training loader can resume, and the others start from the beginning."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            raise DataError("That state is a training loader's. An evaluation loader always starts from the beginning.")


EvalLoader = Loader[EvalSampler | WholeStream]


class TrainLoader(Loader[StepSampler]):
    """A loader that can resume in the middle of an epoch."""

    # May give the loader the images of a state. It must not hold the loader: a cycle would keep the workers alive.
    on_other_images: Callable[["TrainLoader", dict[str, Any]], None] | None = None
    _consumed = 0  # The position after the last whole step that the caller was given. The workers are further ahead.
    _batches_given = 0  # Over all epochs.
    # The workers' iterator, if it has run on into the next epoch, with that epoch and the sampler's count of passes.
    _read_ahead: tuple[Iterator[Any], int, int] | None = None

    @property
    def segments(self) -> list[Segment]:
        """Those that it reads of a logit store."""
        return self.store.segments if self.store else []

    def _from_persistent_workers(self) -> Iterator[Any]:
        """Yield one epoch. The workers read on into the next, so that its first batches are ready when it begins."""
        sampler, ahead = self.sampler, self._read_ahead
        # A user's data set may change between epochs, so it is not read early.
        if not self.loader.num_workers or not isinstance(self.dataset, ImageDataset):
            yield from self.loader
            return
        self._read_ahead, epoch, count = None, sampler.epoch, len(sampler)
        if ahead and ahead[1:] == (epoch, sampler.passes) and not sampler.position:
            batches, sampler.started = ahead[0], True
        else:
            sampler.reads_ahead = True
            batches = iter(self.loader)
            sampler.reads_ahead = False
        passes = sampler.passes
        yield from itertools.islice(batches, count)
        self._read_ahead = (batches, epoch + 1, passes) if count else None

    @contextmanager
    def outliving_signals(self) -> Iterator[None]:
        try:
            with super().outliving_signals():
                yield
        finally:
            self._read_ahead = None  # Its workers are gone.

    def __iter__(self) -> Iterator[Batch]:
        sampler = self.sampler
        self._consumed = sampler.position
        # Seed the workers' global generators, in case a user's data set draws from them.
        draws = KeyedRng("workers", sampler.seed, sampler.rank, sampler.epoch, sampler.position)
        self.loader.generator.manual_seed(draws.below(1 << 62))
        if isinstance(self.dataset, StreamImages):
            self.dataset.start = (sampler.epoch, sampler.position)
            # torch starts each epoch at the first worker, whose shard would then be read the most. Take turns instead.
            sampler.skipped_workers = self._batches_given % max(1, self.loader.num_workers)
        for batch in super().__iter__():
            self._batches_given += 1
            if batch.ends_step:
                self._consumed = batch.step.start + batch.step.size
            yield batch

    def describe_plan(self) -> dict[str, Any]:
        """Return everything that a position inside an epoch depends on. Checkpoints store these names."""
        sampler, renderer = self.sampler, self.batches.renderer
        assert isinstance(renderer, TrainRenderer)
        return {
            "training images": describe_images(self.dataset),
            "DATA.SEED": sampler.seed,
            "mixing": sampler.pair,
            "AUG.REPEATS": sampler.order.repeats,
            "DATA.SAMPLING": renderer.recipe.sampling,
            "reusable epochs": sampler.reusable,
            "global batch (size, weight)": [[kind.size, kind.weight] for kind in sampler.kinds],
            "DATA.ASPECT_BUCKETS": sampler.buckets.aspects if isinstance(sampler, BucketStepSampler) else [],
        }

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last whole step that the caller was given. It is the same on all ranks."""
        sampler = self.sampler
        position = self._consumed if sampler.started else sampler.position
        return {
            "format_version": STATE_VERSION,
            "epoch": sampler.epoch,
            "position": position,
            "plan": self.describe_plan(),
            **({SEGMENTS: list(map(list, self.segments))} if self.segments else {}),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass give what was left of the state's epoch, which becomes `sampler.epoch`."""
        if not state:
            return
        if self.on_other_images and state["plan"]["training images"] != describe_images(self.dataset):
            self.on_other_images(self, state)
        if changes := differences(state["plan"], self.describe_plan(), "in the state"):
            advice = f" {_PASS_STATE}" if self.store else ""
            raise DataError(
                f"That loader state is of an epoch laid out differently ({'; '.join(changes.values())}).{advice}"
            )
        played = replayed_epoch(state["epoch"], self.sampler.reusable)
        changed = {Segment(*row) for row in state.get(SEGMENTS, ())} ^ set(self.segments)
        if any(segment.epoch == played and segment.number for segment in changed):
            raise DataError(f"The logit store has grown since that state was saved. {_PASS_STATE}")
        self.sampler.set_epoch(state["epoch"], state["position"])


def describe_images(dataset: Images) -> str:
    return f"{len(dataset)} with fingerprint {dataset.fingerprint}"


def bytes_in_flight(loader: Loader[Any], batch_size: int, shape: Shape) -> int:
    """Return the shared memory that one rank needs, if no batch has more pixels than `batch_size` of that shape."""
    shapes = [shape, *(other for part in loader.batches.parts for other, _ in part.renderings().values())]
    sampler, workers = loader.sampler, loader.loader.num_workers
    batches = _BATCHES_A_WORKER * workers
    if hasattr(sampler, "__len__") and not isinstance(sampler, StepSampler):  # Training reads on into the next epoch.
        batches = min(batches, len(sampler))
    if loader.batches.on_device:
        return int(batches * buffer_bytes(batch_size, shapes))
    channels = len(loader.batches.input_format.normalisation.mean)
    return int(batches * batch_size * channels * sum(map(_pixels, shapes)))


def _pixels(shape: Shape) -> int:
    return shape.seq_len * shape.patch_size**2 if isinstance(shape, Patches) else math.prod(frame_size(shape, 1))


def check_shared_memory(of_each_loader: Sequence[int]) -> int:
    """Return the bytes that all ranks of this machine need together, and stop if that much is not free."""
    needed = sum(of_each_loader) * ranks_on_machine()
    if SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise RunError(
            f"The loaders of this machine need about {disk_size(needed)} of shared memory, and {SHARED_MEMORY} has "
            f"{disk_size(free)} free. Start the container with --shm-size {math.ceil(1.25 * needed / 2**30)}g, or "
            "lower DATA.NUM_WORKERS or --batch-size."
        )
    return needed
