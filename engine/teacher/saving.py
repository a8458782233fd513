"""Saving a logit store: the teacher runs once on every view of each epoch."""

import itertools
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data import Batch, Loader
from vitkiln.data.augment.recipe import build_recipe
from vitkiln.data.build import build_sweep_loader, epochs_to_store
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.logits.manifest import MANIFEST
from vitkiln.data.logits.store import LogitStore, epoch_path
from vitkiln.data.logits.writer import EpochWriter, create_store, note_accuracy, write_epoch
from vitkiln.data.sampling.samplers import SweepSampler
from vitkiln.data.sources.entries import stamp_of
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks, from_first_rank, gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.files import free_bytes
from vitkiln.utils.log import log
from vitkiln.utils.messages import disk_size, duration
from vitkiln.utils.meters import TimeLeft

from ..forward import checked_finite
from ..kernels import kernel_settings
from ..resolve import resolve
from ..step_timer import StepTimer, log_estimate
from .model import Teacher
from .unlabelled import store_validation_outputs

_SECONDS_BETWEEN_LOOKS = 30


def lacks_epochs(config: CfgNode) -> bool:
    """Whether training must first save some, under `DISTILL.SAVE_MISSING`."""
    if not config.DISTILL.SAVE_MISSING:
        return False
    folder = Path(config.DISTILL.TEACHER_LOGITS_PATH)
    return from_first_rank(not all(epoch_path(folder, epoch).exists() for epoch in epochs_to_store(config)))


def save_missing(config: CfgNode, device: torch.device, dry_run: bool = False) -> None:
    """Returns when the store is complete, even if another job is saving a part of it."""
    if not config.DISTILL.TEACHER:
        raise RunError(
            f"DISTILL.SAVE_MISSING needs a teacher to fill {config.DISTILL.TEACHER_LOGITS_PATH}. Add --opts "
            "DISTILL.TEACHER with its checkpoint, such as the one that `probe` writes."
        )
    save_store(config, device, WeightsReader(), dry_run, waits=True)


def save_store(
    config: CfgNode, device: torch.device, reader: WeightsReader, dry_run: bool = False, waits: bool = False
) -> None:
    resolved = resolve(config, device, reader, only_teacher=True)
    config, teacher, train, val = resolved.config, resolved.teacher, resolved.train_set, resolved.val_set
    assert teacher is not None and train is not None
    views = _check_room(config, teacher, train)
    if dry_run:
        _dry_run(
            config, teacher, train, views + (0 if config.DISTILL.SKIP_EVAL and val.present_classes() else len(val))
        )
        return

    create_store(train, config, teacher.identity(), teacher.embedding_width)
    store = LogitStore(train, config)
    if (accuracy := teacher.accuracy(val)) and rank() == 0:
        note_accuracy(store.folder, accuracy, val)
    store_validation_outputs(teacher, store, val)
    loader = build_sweep_loader(store, teacher.config, [*teacher.other_inputs, ImageChecks()])
    counter = _Progress(views)
    with kernel_settings(teacher.config):
        for epoch in epochs_to_store(config):
            _save_epoch(store, epoch, teacher, loader, counter)
        while waits and lacks_epochs(config):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            for epoch in from_first_rank([each for each in epochs_to_store(config) if not store.path(each).exists()]):
                _save_epoch(store, epoch, teacher, loader, counter)  # The other job may have died.


def _check_room(config: CfgNode, teacher: Teacher, train: Images) -> int:
    """Returns the number of views that are left to save."""
    folder, epochs = Path(config.DISTILL.TEACHER_LOGITS_PATH), epochs_to_store(config)
    record_size = teacher.record_format().dtype.itemsize
    size = len(epochs) * build_recipe(config).epoch_order(train).length * record_size
    files = (folder / f"epoch_{epoch}.logits{ending}" for epoch in epochs for ending in ("", ".partial"))
    saved = sum(stamp[0] for stamp in map(stamp_of, files) if stamp)
    needed, free = from_first_rank((max(0, size - saved), free_bytes(folder)))
    log.info(
        f"Saving epochs {epochs[0]} to {epochs[-1]} in {folder}: {disk_size(size)} in all, {disk_size(needed)} still "
        f"to write, {disk_size(free)} free"
    )
    if needed > free:
        raise RunError(
            f"The store needs {disk_size(needed)}, and the disk of {folder} has {disk_size(free)} free. Free some, "
            "or lower DISTILL.STORED_EPOCHS or DISTILL.LOGITS_TOPK."
        )
    return int(needed // record_size)


def _dry_run(config: CfgNode, teacher: Teacher, train: Images, views: int) -> None:
    """Works on a store in a temporary folder, which starts from the real one's manifest if there is one."""
    manifest = Path(config.DISTILL.TEACHER_LOGITS_PATH, MANIFEST)
    with tempfile.TemporaryDirectory() as scratch, kernel_settings(teacher.config):
        if manifest.exists():
            shutil.copy(manifest, scratch)
        config = with_values(config, {"DISTILL.TEACHER_LOGITS_PATH": scratch})
        create_store(train, config, teacher.identity(), teacher.embedding_width)
        store = LogitStore(train, config)
        loader = build_sweep_loader(store, teacher.config, [*teacher.other_inputs, ImageChecks()])
        loader.sampler.set_epoch(config.TRAIN.START_EPOCH, np.arange(store.epoch_length))
        timer = StepTimer(loader)
        passes = (teacher.run_over(loader, "dry run") for _ in itertools.count())  # A small set takes several.
        for batch, outputs in itertools.chain.from_iterable(passes) if len(loader) else ():
            checked_finite(outputs, batch, train, "teacher")
            if timer.step():
                break
    steps = views / store.epoch_length * loader.sampler.step_count
    log_estimate("teacher", {"saving": steps * max(from_all_ranks(timer.seconds_a_step))}, timer.data_wait)


class _Progress:
    def __init__(self, views: int) -> None:
        self._total, self._done, self._clock = views, 0, TimeLeft()

    def add(self, views: int, epoch: int) -> None:
        self._done += views
        if self._clock.line_is_due():
            log.info(f"epoch {epoch}: {self}")

    def __str__(self) -> str:
        left = self._clock.seconds(max(1, self._done), max(0, self._total - self._done))
        return f"{self._done:,} of this job's {self._total:,} views done, {duration(left)} left"


def _save_epoch(
    store: LogitStore, epoch: int, teacher: Teacher, loader: Loader[SweepSampler], counter: _Progress
) -> None:
    with write_epoch(store, epoch) if rank() == 0 else nullcontext() as writer, ThreadPoolExecutor(1) as thread:
        start = from_first_rank(writer.position if writer else None)
        if start is None:
            log.info(f"epoch {epoch}: {'already saved' if store.path(epoch).exists() else 'another job is saving it'}")
            return
        if start:
            log.info(f"epoch {epoch}: resuming at view {start}")
        loader.sampler.set_epoch(epoch, np.arange(start, store.epoch_length))
        began, saving = time.perf_counter(), None
        # A rank may get no batch in the last step. It must still take part in gathering that step's records.
        steps = itertools.chain(teacher.run_over(loader, f"epoch {epoch}"), itertools.repeat((None, None)))
        for batch, logits in itertools.islice(steps, loader.sampler.step_count):
            counter.add(0 if batch is None else batch.step.size, epoch)
            if saving:
                saving.result()
            # The thread encodes, gathers and writes this step while the teacher runs on the next.
            saving = thread.submit(_save_step, store, epoch, writer, batch, logits)
        if saving:
            saving.result()
    count = store.epoch_length - start
    log.info(f"epoch {epoch}: saved {count} views, {count / (time.perf_counter() - began):.0f} per second; {counter}")


def _save_step(
    store: LogitStore, epoch: int, writer: EpochWriter | None, batch: Batch | None, logits: torch.Tensor | None
) -> None:
    records = np.empty(0, store.record)
    if batch is not None:
        assert logits is not None and batch.image_checks is not None
        positions, checks = batch.positions.cpu().numpy(), batch.image_checks.cpu().numpy()
        records = store.format.encode(checked_finite(logits, batch, store.dataset, "teacher"), epoch, positions, checks)
    by_rank = gather_on_first_rank(records)
    if writer:
        writer.append(np.concatenate(by_rank))
