"""`--dry-run`: a run is put together as for real, and a few of its steps are timed. Nothing is kept.

It also counts the requests and bytes that an epoch takes from a bucket, since users pay for them.
"""

import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import EvalLoader, TrainLoader
from vitkiln.data.pack.cache import CachedImages
from vitkiln.data.render.choice import why_not_on
from vitkiln.engine.training.resume import find_checkpoint
from vitkiln.engine.training.save_logits import save_missing_logits
from vitkiln.engine.training.step_timer import SECONDS_TO_MEASURE, StepTimer, log_estimate
from vitkiln.engine.training.trainer import Run, prepared_run
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks, from_first_rank, world_size
from vitkiln.utils.errors import RunError, disk_size, indented
from vitkiln.utils.files import free_bytes, nearest_existing
from vitkiln.utils.log import log, muted
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.storage.files import merged_runs
from vitkiln.utils.storage.places import cache_limit, local_path

_SAMPLED_IMAGES, _SAMPLED_BATCHES = 20_000, 20


def _log_traffic(loader: TrainLoader, val_loader: EvalLoader) -> None:
    of_images = _traffic_of_images(loader.dataset) + _traffic_of_images(val_loader.dataset)
    (requests, size), held = of_images + _traffic_of_store(loader), of_images[1]
    if not requests:
        return
    if loader.store and loader.store.storage.makes_requests:
        held += sum(loader.store.storage.size(path) for path in loader.store.paths())
    share = min(1, cache_limit() / held)
    later = f"{share:.0%} of the data, which each machine downloads once. An epoch then takes "
    later += "no request" if share == 1 else f"about {(1 - share) * requests:,.0f} requests"
    log.info(
        f"Without local copies, an epoch with its validation takes about {requests:,.0f} requests and "
        f"{disk_size(size)}. The cache has room for {later}."
    )


def _traffic_of_images(dataset: object) -> np.ndarray:
    if not isinstance(dataset, ImageDataset) or isinstance(dataset, CachedImages):
        return np.zeros(2)
    ids = dataset.some_ids(_SAMPLED_IMAGES)
    parts = dataset.source.remote_parts(ids)
    sizes = [storage.size(path) if size is None else size for storage, (path, _, size) in parts]
    return np.asarray(np.array([len(sizes), sum(sizes)]) * len(dataset) / len(ids))


def _traffic_of_store(loader: TrainLoader) -> np.ndarray:
    if not (loader.store and loader.store.storage.makes_requests):
        return np.zeros(2)
    loader.sampler.set_epoch(loader.sampler.epoch, 0)
    requests = list(itertools.islice(loader.sampler, _SAMPLED_BATCHES))
    sizes = [
        (run[-1] - run[0] + 1) * format.dtype.itemsize
        for request in requests
        for format in loader.store.formats.values()
        for run in merged_runs(request.positions, format.dtype.itemsize)
    ]
    return np.asarray(np.array([len(sizes), sum(sizes)]) * len(loader) * world_size() / len(requests))


class _Enough(Exception):
    pass


def dry_run(config: CfgNode, device: torch.device, reader: WeightsReader) -> None:
    began, folder = time.perf_counter(), local_path(config.OUTPUT)
    if not ((existing := nearest_existing(folder)).is_dir() and os.access(existing, os.W_OK)):
        raise RunError(f"The run could not write to {folder}: {existing} is no writable folder.")
    if save_missing_logits(config, find_checkpoint(config, reader), device, reader, dry_run=True):
        log.info("That is for the teacher's store, which comes first. Training can be timed once that is saved.")
        return
    config = with_values(config, {"DISTILL.SKIP_EVAL": True})
    with prepared_run(config, device, reader) as run, tempfile.TemporaryDirectory() as scratch:
        config = run.config
        start_up, state, sampler = time.perf_counter() - began, run.loop.state, run.loop.state.loader.sampler
        run.loop.guard.listing = Path(scratch, "non_finite_images.txt")
        first_epoch, total = state.epoch + state.epoch_done, config.TRAIN.EPOCHS
        done = first_epoch if state.epoch_done else state.epoch + sampler.position / sampler.epoch_length
        steps_an_epoch = len(sampler.plan(state.epoch)[0])

        training, waits = 0.0, [0.0]
        with state.loader.outliving_signals():
            for start, end in _stages(done, total, len(config.TRAIN.SIZE_SCHEDULE) or 1, config.TRAIN.FREEZE_EPOCHS):
                seconds_a_step, wait = _time_steps(run, start, Path(scratch))
                training += seconds_a_step * steps_an_epoch * (end - start)
                waits.append(wait)
        evaluations = sum(run.loop.settings.evaluates(epoch) for epoch in range(first_epoch, total))
        evaluation = evaluations * max(from_all_ranks(_time_evaluation(run)))
        if len(waits) > 1:
            _log_both_renderers(run, start, Path(scratch), (seconds_a_step, wait))
        _log_traffic(state.loader, run.validation.loader)
        with tempfile.TemporaryFile() as file:  # It has no name, so even a kill leaves nothing of it.
            torch.save(state.state_dict() | run.description, file)
            checkpoint_size = file.tell()

    epoch_files = math.ceil((total - first_epoch) / config.SAVE_FREQ)
    files = 1 + min(epoch_files, config.TRAIN.KEEP_CHECKPOINTS or epoch_files)
    files += 2 * bool(config.TRAIN.SAVE_STEPS or config.TRAIN.SAVE_MINUTES)
    disk = f"{disk_size(files * checkpoint_size)} for {files} checkpoints, of {disk_size(free_bytes(folder))} free"
    log_estimate("weights", {"training": training, "evaluation": evaluation, "start-up": start_up}, max(waits), disk)
    log.info(f"The loaders of this machine take about {disk_size(run.shared_memory)} of shared memory")
    if files * checkpoint_size > free_bytes(folder):
        raise RunError(f"The checkpoints would not fit in {folder}. Free some room, or lower TRAIN.KEEP_CHECKPOINTS.")


def _stages(done: float, total: int, sizes: int, frozen_epochs: int) -> Iterator[tuple[float, float]]:
    """Return what is left of the run, in epochs, cut wherever the cost of a step changes."""
    cuts = {done, frozen_epochs, *(total * (stage + 1) / sizes for stage in range(sizes))}
    return itertools.pairwise(sorted(cut for cut in cuts if done <= cut <= total))


def _time_steps(run: Run, start: float, scratch: Path) -> tuple[float, float]:
    """Return the seconds of a step from `start` epochs on, and the share of them spent waiting for data."""
    loop, loader = run.loop, run.loop.state.loader
    timer = StepTimer(loader)

    def after_step(_: Batch) -> None:
        if from_first_rank(timer.step()):
            raise _Enough

    epoch, last_step = int(start), loader.sampler.plan(int(start))[0][-1]
    position = min(math.ceil(start % 1 * loader.sampler.epoch_length), last_step.start)
    with suppress(_Enough), Metrics(scratch) as metrics:
        while True:  # A small data set takes several passes.
            loader.sampler.set_epoch(epoch, position)
            loop.train_epoch(metrics, after_step)
    return timer.seconds_a_step, timer.data_wait


def _log_both_renderers(run: Run, start: float, scratch: Path, chosen: tuple[float, float]) -> None:
    """Time the same steps with the renderer that the run does not use. `chosen` has the times of the one it does."""
    loader = run.loop.state.loader
    batches, times = loader.batches, {loader.rendered_by: chosen}
    reasons = from_all_ranks("" if batches.on_device else why_not_on(loader.device, batches.interpolations))
    if any(reasons):
        log.info(f"DATA.RENDER device was not timed, because {max(reasons)}.")
        return
    batches.on_device = not batches.on_device
    with loader.outliving_signals(), muted():  # New workers get the changed builder. Advice would not be for the run.
        times[loader.rendered_by] = _time_steps(run, start, scratch)
    batches.on_device = not batches.on_device
    lines = [f"{way}: {1000 * seconds:.0f} ms, data wait {wait:.0%}" for way, (seconds, wait) in times.items()]
    log.info(f"A step with each DATA.RENDER, of which this run takes the first:{indented(lines)}")


def _time_evaluation(run: Run) -> float:
    """Return the seconds for this rank's part of validation. Of a stream, only what was timed counts."""
    state, loader = run.loop.state, run.validation.loader
    timer, began = StepTimer(loader, SECONDS_TO_MEASURE / 3), time.perf_counter()
    with loader.outliving_signals():
        result = run.validation.score(state, name="A part of val", is_enough=timer.step).metrics
        seconds = time.perf_counter() - began
    state.best.update(result)  # It refuses a metric that the task does not give.
    left = 0 if isinstance(loader.dataset, StreamImages) else len(loader) - timer.steps
    return seconds + left * timer.seconds_a_step
