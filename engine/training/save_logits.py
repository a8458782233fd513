"""Saving a logit store: the teacher runs once on every view that it lacks. Training may do so first."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.data import Batch, Loader
from vitkiln.data.augment.recipe import build_recipe
from vitkiln.data.build import build_sweep_loader
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.migrations.stores import list_images
from vitkiln.data.resolve import open_for_training
from vitkiln.data.sampling.samplers import SweepSampler
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import Earlier, leave_out_trained
from vitkiln.data.store.manifest import Manifest, existing_manifest, other_targets, store_differences, store_folder
from vitkiln.data.store.outputs import LOGITS, PATCHES, taught_outputs
from vitkiln.data.store.patches import patch_record_type
from vitkiln.data.store.segments import list_segments, segment_path
from vitkiln.data.store.store import LogitStore, epochs_to_store
from vitkiln.data.store.validation import gather_validation
from vitkiln.data.store.writer import (
    PARTIAL,
    EpochWriter,
    check_folder_is_new,
    claim_epoch,
    create_store,
    note_accuracy,
    plan_segment,
    take_in,
    write_segment,
)
from vitkiln.engine.device import kernel_settings
from vitkiln.engine.inference.evaluate import checked_finite
from vitkiln.engine.resolve import ResolvedRun, resolve_for_teacher
from vitkiln.engine.teacher.compression import fit_projection, log_compression, patch_settings
from vitkiln.engine.teacher.feed import is_accuracy_on, store_validation_outputs
from vitkiln.engine.teacher.members import teacher_changes
from vitkiln.engine.teacher.model import Teacher
from vitkiln.engine.training.step_timer import StepTimer, log_estimate
from vitkiln.models.outputs import Outputs
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks, from_first_rank, gather_on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, RunError, disk_size, duration
from vitkiln.utils.files import free_bytes, stamp_of
from vitkiln.utils.log import log, muted
from vitkiln.utils.meters import TimeLeft
from vitkiln.utils.storage.places import list_again, publish, writing


def save_store(
    config: CfgNode,
    device: torch.device,
    reader: WeightsReader,
    dry_run: bool = False,
    waits: bool = False,
    start: Path | None = None,
) -> None:
    """If it `waits`, it returns only when the store is complete, even if another job is saving a part of it.

    With the checkpoint `start`, it saves for that run's split, which may differ from a new run's.
    """
    with writing(
        "" if dry_run else config.DISTILL.TEACHER_LOGITS_PATH, "DISTILL.TEACHER_LOGITS_PATH", on_all_ranks=False
    ):
        _save_store(resolve_for_teacher(config, device, reader, start), dry_run, waits)


def _save_store(resolved: ResolvedRun, dry_run: bool, waits: bool) -> None:
    config, teacher, train, val = resolved.config, resolved.teacher, resolved.train_set, resolved.val_set
    assert teacher is not None and train is not None
    epochs = epochs_to_store(config)
    store: LogitStore | None
    if from_first_rank(existing_manifest(config) is not None):
        store = _open(config, teacher, train, writes=not dry_run)
        epochs = from_first_rank(epochs_to_store(config, store.epochs))
        views = _check_room(
            config, epochs, sum(each.dtype.itemsize for each in store.formats.values()), *_views_of(store, epochs)
        )
    else:
        check_folder_is_new(store_folder(config))
        views = _check_room(
            config, epochs, _bytes_a_view(config, teacher), len(epochs) * build_recipe(config).epoch_order(train).length
        )
        store = None if dry_run else _create(config, teacher, train, resolved.history)
    if dry_run or store is None:
        _dry_run(
            config, teacher, train, views + (0 if config.DISTILL.SKIP_EVAL and val.present_classes() else len(val))
        )
        return

    if store.manifest.patches:
        log_compression(store.manifest.patches)
    _score_teacher(teacher, store, val)
    store_validation_outputs(teacher, store, val)
    loader = build_sweep_loader(train, store.recipe, teacher.config, [*teacher.other_inputs, ImageChecks()])
    counter = _Progress(views)
    with kernel_settings(teacher.config):
        left = [epoch for epoch in epochs if not _save_epoch(store, epoch, teacher, loader, counter, waits=False)]
        for epoch in left:
            if waits or not from_first_rank(rank() == 0 and _is_begun(store, epoch)):
                log.info(f"epoch {epoch}: waiting for the other job, to save what it leaves out")
                _save_epoch(store, epoch, teacher, loader, counter, waits=True)


def _is_begun(store: LogitStore, epoch: int) -> bool:
    """Whether the epoch is complete, or will be with the segment that has been begun."""
    planned = plan_segment(store, epoch)
    return planned is None or planned.is_begun(store.folder)


def _create(config: CfgNode, teacher: Teacher, train: Images, history: Sequence[SplitRecord]) -> LogitStore:
    with kernel_settings(teacher.config):
        patches, projection = fit_projection(config, teacher, train) if PATCHES in teacher.widths else ({}, b"")
    if rank() == 0:
        create_store(train, config, teacher.identity(), teacher.widths, patches, projection, history)
        publish(store_folder(config))
    wait_for_slow_start()
    list_again(config.DISTILL.TEACHER_LOGITS_PATH)
    return _open(config, teacher, train, writes=True, is_new=True)


def _open(config: CfgNode, teacher: Teacher, train: Images, writes: bool, is_new: bool = False) -> LogitStore:
    """With the match of today's data, whose new images are then listed."""
    stored = existing_manifest(config)
    assert stored is not None
    if changes := _changes_since_begun(stored, config, teacher):
        raise DataError(
            f"{config.DISTILL.TEACHER_LOGITS_PATH} was begun differently ({'; '.join(changes)}). Save into another "
            "folder."
        )
    store = LogitStore(train, config)
    if writes and rank() == 0:
        list_images(store)
    growth = take_in(store, writes) if rank() == 0 else None
    wait_for_slow_start()
    growth = from_first_rank(growth)
    store.use_match(growth.match if growth else None)
    if growth and not is_new:
        log.info(f"Images: {growth.kept:,} kept, {growth.added:,} added and {growth.dropped:,} dropped")
    return store


def _changes_since_begun(stored: Manifest, config: CfgNode, teacher: Teacher) -> list[str]:
    if not stored.serves(config):
        return [other_targets(stored, config)]
    then, now = {}, {}
    if LOGITS in taught_outputs(config) and stored.topk:
        then["DISTILL.LOGITS_TOPK"] = stored.topk
        now["DISTILL.LOGITS_TOPK"] = min(config.DISTILL.LOGITS_TOPK, len(stored.classes))
    for name in ("tokens", "components") if PATCHES in taught_outputs(config) else ():
        key = f"DISTILL.PATCH_{name.upper()}"
        then[key], now[key] = stored.patches[name], patch_settings(config, teacher)[name]
    return teacher_changes(stored, teacher.identity()) + store_differences(then, now)


def _score_teacher(teacher: Teacher, store: LogitStore, val: Images) -> None:
    known = store.manifest.teacher_accuracy
    if from_first_rank(bool(known) and is_accuracy_on(known, val)):
        log.info("The store already has the teacher's score on these validation images")
    elif (accuracy := teacher.accuracy(val)) and rank() == 0:
        note_accuracy(store.folder, accuracy, val)


def _bytes_a_view(config: CfgNode, teacher: Teacher) -> int:
    sizes = [teacher.pooled_format(output).dtype.itemsize for output in teacher.widths if output != PATCHES]
    if PATCHES in teacher.widths:
        settings = patch_settings(config, teacher)
        sizes.append(patch_record_type(settings["tokens"], settings["components"]).itemsize)
    return sum(sizes)


def _views_of(store: LogitStore, epochs: list[int]) -> tuple[int, int]:
    """Those that the epochs still lack, and those that they have.

    Planning an epoch of millions takes seconds, so one stands for all that have as many segments.
    """
    lacking, held, planned = 0, 0, {}
    for epoch in epochs if rank() == 0 else ():
        segments = [segment for segment in store.segments if segment.epoch == epoch]
        if (numbers := tuple(segment.number for segment in segments)) not in planned:
            planned[numbers] = plan_segment(store, epoch)
        held += sum(map(store.length_of, segments))
        if plan := planned[numbers]:
            partial = stamp_of(segment_path(store.folder, epoch, plan.segment.number, PARTIAL)) or [0]
            begun = min(
                partial[0] // store.formats[store.manifest.outputs[0]].dtype.itemsize, store.length_of(plan.segment)
            )
            lacking, held = lacking + store.length_of(plan.segment) - begun, held + begun
    return from_first_rank((lacking, held))


def _check_room(config: CfgNode, epochs: list[int], bytes_a_view: int, lacking: int, held: int = 0) -> int:
    """Returns the number of views that are left to save."""
    folder = store_folder(config)
    needed, free = lacking * bytes_a_view, from_first_rank(free_bytes(folder))
    log.info(
        f"Saving epochs {epochs[0]} to {epochs[-1]} in {folder}: {disk_size((lacking + held) * bytes_a_view)} in all, "
        f"{disk_size(needed)} still to write, {disk_size(free)} free. A view takes {bytes_a_view:,} bytes"
    )
    if needed > free:
        raise RunError(
            f"The store needs {disk_size(needed)}, and the disk of {folder} has {disk_size(free)} free. Free some, "
            "or lower DISTILL.STORED_EPOCHS, LOGITS_TOPK or PATCH_TOKENS."
        )
    return lacking


def _dry_run(config: CfgNode, teacher: Teacher, train: Images, views: int) -> None:
    recipe, epoch = build_recipe(config), config.TRAIN.START_EPOCH
    order = recipe.epoch_order(train)
    loader = build_sweep_loader(train, recipe, teacher.config, [*teacher.other_inputs, ImageChecks()])
    loader.sampler.set_views(epoch, *order.views(epoch).at(np.arange(order.length)))
    timer = StepTimer(loader)
    passes = (teacher.run_over(loader, "dry run") for _ in itertools.count())  # A small set takes several.
    with kernel_settings(teacher.config):
        for batch, outputs in itertools.chain.from_iterable(passes) if len(loader) else ():
            checked_finite(outputs, batch, train, "teacher")
            if timer.step():
                break
    steps = views / order.length * loader.sampler.step_count
    log_estimate("teacher", {"saving": steps * max(from_all_ranks(timer.seconds_a_step))}, timer.data_wait)


class _Progress:
    def __init__(self, views: int) -> None:
        self._total, self._done, self._clock = views, 0, TimeLeft()

    def add(self, views: int, epoch: int) -> None:
        self._done += views
        if self._clock.line_is_due():
            log.info(f"epoch {epoch}: {self}")

    def __str__(self) -> str:
        total = max(self._total, self._done)  # Epochs differ a little in how many partners they have lost.
        left = self._clock.seconds(max(1, self._done), total - self._done)
        return f"{self._done:,} of this job's {total:,} views done, {duration(left)} left"


def _save_epoch(
    store: LogitStore, epoch: int, teacher: Teacher, loader: Loader[SweepSampler], counter: _Progress, waits: bool
) -> bool:
    """Returns whether the epoch is now complete. Unless it `waits`, it passes over one that another job has."""
    with ExitStack() as stack:
        claim = stack.enter_context(claim_epoch(store, epoch, waits)) if rank() == 0 else (None, False)
        wait_for_slow_start()
        planned, is_ours = from_first_rank(claim)
        if planned is None or not is_ours:
            log.info(f"epoch {epoch}: {'another job is saving it' if planned else 'already saved'}")
            return planned is None
        writer = stack.enter_context(write_segment(store, planned)) if rank() == 0 else None
        if start := from_first_rank(writer.position if writer else 0):
            log.info(f"epoch {epoch}: resuming at view {start}")
        positions, ids = planned.views(store)
        loader.sampler.set_views(epoch, positions[start:], ids[start:])
        thread, began, saving = stack.enter_context(ThreadPoolExecutor(1)), time.perf_counter(), None
        # A rank may get no batch in the last step. It must still take part in gathering that step's records.
        steps = itertools.chain(teacher.run_over(loader, f"epoch {epoch}"), itertools.repeat((None, None)))
        for batch, outputs in itertools.islice(steps, loader.sampler.step_count):
            counter.add(0 if batch is None else batch.step.size, epoch)
            if saving:
                saving.result()
            # The thread encodes, gathers and writes this step while the teacher runs on the next.
            saving = thread.submit(_save_step, store, epoch, writer, batch, outputs)
        if saving:
            saving.result()
    publish(store.folder)
    wait_for_slow_start()
    count = store.length_of(planned.segment) - start
    log.info(f"epoch {epoch}: saved {count} views, {count / (time.perf_counter() - began):.0f} per second; {counter}")
    return True


def _save_step(
    store: LogitStore, epoch: int, writer: EpochWriter | None, batch: Batch | None, outputs: Outputs | None
) -> None:
    records = [np.empty(0, format.dtype) for format in store.formats.values()]
    if batch is not None:
        assert outputs is not None and batch.image_checks is not None
        positions, checks = batch.positions.cpu().numpy(), batch.image_checks.cpu().numpy()
        checked_finite(outputs, batch, store.dataset, "teacher")
        records = [format.encode(outputs[name], epoch, positions, checks) for name, format in store.formats.items()]
    by_rank = gather_on_first_rank(records)
    if writer:
        writer.append([np.concatenate(of_output) for of_output in zip(*by_rank, strict=True)])


def lacks_views(config: CfgNode, is_pinned: bool, earlier: Earlier) -> bool:
    """A run that `is_pinned` goes on with the images that it began with, so only an epoch can be missing."""
    return bool(config.DISTILL.SAVE_MISSING) and any(from_all_ranks(_lacks_views(config, is_pinned, earlier)))


def _lacks_views(config: CfgNode, is_pinned: bool, earlier: Earlier) -> bool:
    if (manifest := existing_manifest(config)) is None:
        return True
    segments = list_segments(store_folder(config), manifest.first_size)
    if not set(epochs_to_store(config)) <= {segment.epoch for segment in segments}:
        return True
    with muted():  # The run opens them again.
        config, train, val, earlier = open_for_training(config, earlier=earlier)
        assert train is not None
        store = LogitStore(train, config)
        val = leave_out_trained(val, earlier.history, config, earlier)
        if not val.labelled and len(gather_validation(store.folder, val)[1]):
            return True
        return not is_pinned and bool(
            store.find_images() or any(plan_segment(store, epoch) for epoch in epochs_to_store(config, store.epochs))
        )


def save_missing(config: CfgNode, device: torch.device, dry_run: bool, start: Path | None) -> None:
    if not config.DISTILL.TEACHER:
        raise RunError(
            f"DISTILL.SAVE_MISSING needs a teacher to fill {config.DISTILL.TEACHER_LOGITS_PATH}. Add --opts "
            "DISTILL.TEACHER with its checkpoint, such as the one that `probe` writes."
        )
    save_store(config, device, WeightsReader(), dry_run, waits=True, start=start)
