"""Saving a logit store: the teacher runs once on every view that it lacks. Training may do so first."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.data.augment.views import Recipe
from vitkiln.data.build import build_sweep_loader
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import Loader
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.migrations.stores import list_images
from vitkiln.data.resolve import open_for_training
from vitkiln.data.sampling.samplers import SweepSampler
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.spec import PreviousRun
from vitkiln.data.store.manifest import MANIFEST, Manifest, find_manifest, read_manifest
from vitkiln.data.store.outputs import PATCHES
from vitkiln.data.store.patches import Projection, patch_record_type, projection_hash, sample_tokens
from vitkiln.data.store.segments import list_segments
from vitkiln.data.store.store import LogitStore, StoreSettings
from vitkiln.data.store.validation import StoredValidation
from vitkiln.data.store.writer import (
    EpochWriter,
    add_new_images,
    claim_epoch,
    count_views,
    create_store,
    new_manifest,
    plan_segment,
    save_accuracy,
)
from vitkiln.engine.checkpoint.preprocessing import use_pretrained_preprocessing
from vitkiln.engine.checkpoint.stored_config import restore_config
from vitkiln.engine.device import kernel_settings
from vitkiln.engine.inference.evaluate import checked_finite
from vitkiln.engine.resolve import previous_run_for_resume, read_resumed, resolve_for_teacher
from vitkiln.engine.teacher.members import teacher_changes
from vitkiln.engine.teacher.model import Teacher
from vitkiln.engine.training.step_timer import StepTimer, log_estimate
from vitkiln.models.outputs import Outputs
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks, from_first_rank, gather_on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, RunError, differences, disk_size, duration
from vitkiln.utils.files import free_bytes
from vitkiln.utils.log import log, muted
from vitkiln.utils.meters import TimeLeft
from vitkiln.utils.storage.places import list_again, put_folder, writing

# The projection of patches is fitted to this many views, of which the last eighth only measures how much it keeps.
_FITTED_VIEWS, _FITTED_TOKENS_A_VIEW = 512, 64


def save_store(
    config: CfgNode,
    device: torch.device,
    reader: WeightsReader,
    dry_run: bool = False,
    waits: bool = False,
    start: Path | None = None,
) -> None:
    """Create the config's store, or add what it lacks.

    If it `waits`, it returns only when the store is complete, even if another job is saving a part of it. With the
    checkpoint `start`, it saves for that run's split, which may differ from a new run's.
    """
    location = "" if dry_run else config.DISTILL.TEACHER_LOGITS_PATH
    with writing(location, "DISTILL.TEACHER_LOGITS_PATH", on_all_ranks=False):
        run = resolve_for_teacher(config, device, reader, start)
        settings, teacher, train, val = StoreSettings.from_config(run.config), run.teacher, run.train_set, run.val_set
        assert teacher is not None and train is not None

        # 1. What is left to save, and whether the disk has room for it.
        store, epochs = None, settings.epochs_to_save()
        if from_first_rank(find_manifest(settings.location) is not None):
            store = _open_store(settings, teacher, train, writes=not dry_run)
            manifest, epochs = store.manifest, from_first_rank(settings.epochs_to_save(store.epochs))
            missing, saved = from_first_rank(count_views(store, epochs) if rank() == 0 else (0, 0))
        else:
            manifest = new_manifest(settings, train, teacher.identity(), teacher.widths, teacher.token_count)
            missing, saved = len(epochs) * settings.recipe.epoch_order(train).length, 0
        _check_disk_space(settings.folder, epochs, manifest.bytes_per_view, missing, saved)

        with kernel_settings(teacher.config):
            if dry_run:
                skips_validation = config.DISTILL.SKIP_EVAL and val.present_classes()
                _estimate_time(settings, teacher, train, missing + (0 if skips_validation else len(val)))
                return

            # 2. The store, with the teacher's score or outputs on the validation images.
            store = store or _create_store(manifest, settings, teacher, train, run.history)
            if store.manifest.patches:
                _log_compression(store.manifest.patches)
            _save_validation(store.manifest, teacher, val)
            put_folder(store.folder, last="*.logits")

            # 3. The epochs. Those that another job is saving come last.
            saver = _EpochSaver(store, teacher, missing)
            for epoch in [epoch for epoch in epochs if not saver.save(epoch, waits=False)]:
                if waits or not from_first_rank(rank() == 0 and _will_be_complete(store, epoch)):
                    log.info(f"epoch {epoch}: waiting for the other job, to save what it leaves out")
                    saver.save(epoch, waits=True)


def _open_store(
    settings: StoreSettings, teacher: Teacher, train: Images, writes: bool, is_new: bool = False
) -> LogitStore:
    """Open a store that was begun with this teacher and these settings, and list the data's new images in it."""
    stored = read_manifest(settings.folder)
    if not (changes := stored.missing_targets(settings.targets)):
        sizes = settings.record_sizes(stored.widths, teacher.token_count)
        changes = teacher_changes(stored, teacher.identity())
        changes += differences(stored.record_sizes, sizes, "in the store", "in this run").values()
    if changes:
        raise DataError(f"{settings.location} was begun differently ({'; '.join(changes)}). Save into another folder.")
    store = LogitStore(train, settings)
    if writes and rank() == 0:
        list_images(store)
    found = add_new_images(store, writes) if rank() == 0 else None
    wait_for_slow_start()
    found = from_first_rank(found)
    store.use_match(found.match if found else None)
    if found and not is_new:
        log.info(f"Images: {found.kept:,} kept, {found.added:,} added and {found.dropped:,} dropped")
    return store


def _create_store(
    manifest: Manifest, settings: StoreSettings, teacher: Teacher, train: Images, history: Sequence[SplitRecord]
) -> LogitStore:
    projection = b""
    if manifest.patches:
        tokens = _sample_patches(settings, teacher, train)
        if rank() == 0:
            held_out = max(1, len(tokens) // 8)
            fitted = Projection.fit(
                tokens[: max(1, len(tokens) - held_out)].flatten(0, 1), manifest.patches["components"]
            )
            projection, quality = fitted.to_bytes(), fitted.measure(tokens[-held_out:].flatten(0, 1))
            manifest = replace(
                manifest, patches=manifest.patches | {"projection": projection_hash(projection)} | quality
            )
    if rank() == 0:
        create_store(manifest, train, settings.recipe, projection, history)
        put_folder(manifest.folder, last=MANIFEST)
    wait_for_slow_start()
    list_again(settings.location)
    return _open_store(settings, teacher, train, writes=True, is_new=True)


def _sample_patches(settings: StoreSettings, teacher: Teacher, train: Images) -> torch.Tensor:
    """Return `[views, tokens, width]` of the teacher's patches for the first views. Only rank 0 gets all of them."""
    epoch = settings.run_epochs.start
    by_position: dict[int, Any] = {}
    loader = _loader_of_first_views(settings, teacher, train, _FITTED_VIEWS)
    for batch, outputs in teacher.run_over(loader, "fitting the compression"):
        features, positions = checked_finite(outputs[PATCHES], batch, train, "teacher"), batch.positions.cpu().numpy()
        sample = sample_tokens(features, min(_FITTED_TOKENS_A_VIEW, teacher.token_count), epoch, positions)
        by_position |= dict(zip(positions.tolist(), sample.tokens.float().cpu().numpy(), strict=True))
    for of_rank in gather_on_first_rank(by_position):
        by_position |= of_rank
    return torch.from_numpy(np.array([by_position[position] for position in sorted(by_position)]))


def _log_compression(patches: dict[str, Any]) -> None:
    size = patch_record_type(patches["tokens"], patches["components"]).itemsize
    log.info(
        f"Patches: {size:,} bytes a view, for {patches['tokens']} tokens of {patches['components']} components. They "
        f"keep {patches['variance kept']:.1%} of the variance of the {patches['width']} features, at a cosine of "
        f"{patches['cosine']:.3f}"
    )


def _save_validation(manifest: Manifest, teacher: Teacher, val: Images) -> None:
    """Save the teacher's score or, for images without labels, its outputs. What the store has is not computed again."""
    if from_first_rank(bool(manifest.accuracy_on(val))):
        log.info("The store already has the teacher's score on these validation images")
    elif (accuracy := teacher.accuracy(val)) and rank() == 0:
        save_accuracy(manifest.folder, accuracy, val)
    if not val.labelled:
        stored = StoredValidation(manifest, val) if rank() == 0 else None
        wait_for_slow_start()
        missing = from_first_rank(stored.missing if stored else np.arange(0))
        formats = {output: manifest.pooled_format(output) for output in manifest.outputs}
        records = teacher.validation_records(val, missing, formats) if len(missing) else {}
        if stored:
            stored.add(records)


def _check_disk_space(folder: Path, epochs: list[int], bytes_per_view: int, missing: int, saved: int) -> None:
    needed, free = missing * bytes_per_view, from_first_rank(free_bytes(folder))
    log.info(
        f"Saving epochs {epochs[0]} to {epochs[-1]} in {folder}: {disk_size(needed + saved * bytes_per_view)} in all, "
        f"{disk_size(needed)} still to write, {disk_size(free)} free. A view takes {bytes_per_view:,} bytes"
    )
    if needed > free:
        raise RunError(
            f"The store needs {disk_size(needed)}, and the disk of {folder} has {disk_size(free)} free. Free some, "
            "or lower DISTILL.STORED_EPOCHS, LOGITS_TOPK or PATCH_TOKENS."
        )


def _estimate_time(settings: StoreSettings, teacher: Teacher, train: Images, views: int) -> None:
    """Time a few of the teacher's steps, and log how long this many views would take."""
    loader = _loader_of_first_views(settings, teacher, train)
    timer = StepTimer(loader)
    passes = (teacher.run_over(loader, "dry run") for _ in itertools.count())  # A small set takes several.
    for batch, outputs in itertools.chain.from_iterable(passes) if len(loader) else ():
        checked_finite(outputs, batch, train, "teacher")
        if timer.step():
            break
    steps = views / len(train) * loader.sampler.step_count
    log_estimate("teacher", {"saving": steps * max(from_all_ranks(timer.seconds_a_step))}, timer.data_wait)


def _teacher_loader(teacher: Teacher, train: Images, recipe: Recipe) -> Loader[SweepSampler]:
    return build_sweep_loader(train, recipe, teacher.config, [*teacher.other_inputs, ImageChecks()])


def _loader_of_first_views(
    settings: StoreSettings, teacher: Teacher, train: Images, most: int | None = None
) -> Loader[SweepSampler]:
    loader = _teacher_loader(teacher, train, settings.recipe)
    order, epoch = settings.recipe.epoch_order(train), settings.run_epochs.start
    loader.sampler.set_views(epoch, *order.views(epoch).at(np.arange(order.length)[:most]))
    return loader


def _will_be_complete(store: LogitStore, epoch: int) -> bool:
    """Return whether the epoch is complete, or will be with the segment that another job has begun."""
    new = plan_segment(store, epoch)
    return new is None or new.is_begun(store.folder)


class _EpochSaver:
    """Runs the teacher on every rank. Rank 0 plans each segment, and writes it."""

    def __init__(self, store: LogitStore, teacher: Teacher, views: int) -> None:
        self._store, self._teacher = store, teacher
        self._loader = _teacher_loader(teacher, store.dataset, store.recipe)
        self._total, self._done, self._clock = views, 0, TimeLeft()

    def save(self, epoch: int, waits: bool) -> bool:
        """Return whether the epoch is now complete. Unless it `waits`, it passes over one that another job has."""
        with ExitStack() as stack:
            new, writer = stack.enter_context(claim_epoch(self._store, epoch, waits)) if rank() == 0 else (None, None)
            wait_for_slow_start()
            new, start = from_first_rank((new, writer.position if writer else None))
            if new is None or start is None:
                log.info(f"epoch {epoch}: {'another job is saving it' if new else 'already saved'}")
                return new is None
            if start:
                log.info(f"epoch {epoch}: resuming at view {start}")
            positions, ids = new.views(self._store)
            self._loader.sampler.set_views(epoch, positions[start:], ids[start:])
            began = time.perf_counter()
            self._run_teacher(epoch, writer)
        put_folder(self._store.folder, last="*.logits")
        wait_for_slow_start()
        count = len(ids) - start
        rate = count / (time.perf_counter() - began)
        log.info(f"epoch {epoch}: saved {count} views, {rate:.0f} per second; {self._progress()}")
        return True

    def _run_teacher(self, epoch: int, writer: EpochWriter | None) -> None:
        # A rank may get no batch in the last step. It must still take part in gathering that step's records.
        steps = itertools.chain(self._teacher.run_over(self._loader, f"epoch {epoch}"), itertools.repeat((None, None)))
        with ThreadPoolExecutor(1) as thread:
            saving = None
            for batch, outputs in itertools.islice(steps, self._loader.sampler.step_count):
                self._done += 0 if batch is None else batch.step.size
                if self._clock.line_is_due():
                    log.info(f"epoch {epoch}: {self._progress()}")
                if saving:
                    saving.result()
                # The thread encodes, gathers and writes this step while the teacher runs on the next.
                saving = thread.submit(self._save_step, epoch, writer, batch, outputs)
            if saving:
                saving.result()

    def _save_step(self, epoch: int, writer: EpochWriter | None, batch: Batch | None, outputs: Outputs | None) -> None:
        formats = self._store.formats
        records = [np.empty(0, format.dtype) for format in formats.values()]
        if batch is not None:
            assert outputs is not None and batch.image_checks is not None
            positions, checks = batch.positions.cpu().numpy(), batch.image_checks.cpu().numpy()
            checked_finite(outputs, batch, self._store.dataset, "teacher")
            records = [format.encode(outputs[name], epoch, positions, checks) for name, format in formats.items()]
        by_rank = gather_on_first_rank(records)
        if writer:
            writer.append([np.concatenate(of_output) for of_output in zip(*by_rank, strict=True)])

    def _progress(self) -> str:
        total = max(self._total, self._done)  # Epochs differ a little in how many partners they have lost.
        left = self._clock.seconds(max(1, self._done), total - self._done)
        return f"{self._done:,} of this job's {total:,} views done, {duration(left)} left"


def save_missing_logits(
    config: CfgNode, start: Path | None, device: torch.device, reader: WeightsReader, dry_run: bool = False
) -> bool:
    """Save what the store lacks, if `DISTILL.SAVE_MISSING` is set. Return whether it lacked anything."""
    if not config.DISTILL.SAVE_MISSING:
        return False
    if resumed := read_resumed(start, reader):
        with muted():  # `resolve_for_training` says the same.
            config = use_pretrained_preprocessing(restore_config(config, resumed, str(start)), start, reader)
    keeps_images = bool(resumed) and not config.TRAIN.ALLOW_CHANGES
    if not any(from_all_ranks(_is_incomplete(config, previous_run_for_resume(resumed, config), keeps_images))):
        return False
    if not config.DISTILL.TEACHER:
        raise RunError(
            f"DISTILL.SAVE_MISSING needs a teacher to fill {config.DISTILL.TEACHER_LOGITS_PATH}. Add --opts "
            "DISTILL.TEACHER with its checkpoint, such as the one that `probe` writes."
        )
    save_store(config, device, WeightsReader(), dry_run, waits=True, start=start if resumed else None)
    return True


def _is_incomplete(config: CfgNode, previous: PreviousRun, keeps_images: bool) -> bool:
    """Return whether this machine finds an epoch, a training image or a validation image missing from the store.

    A resumed run that `keeps_images` needs no training images beyond those that it began with. No teacher is loaded.
    """
    settings = StoreSettings.from_config(config)
    if (manifest := find_manifest(settings.location)) is None:
        return True
    segments = list_segments(manifest.folder, manifest.first_size)
    if not set(settings.epochs_to_save()) <= {segment.epoch for segment in segments}:
        return True
    with muted():  # The run opens them again.
        opened = open_for_training(config, previous=previous)
        assert opened.train is not None
        store, val = LogitStore(opened.train, StoreSettings.from_config(opened.config)), opened.without_trained()
        if not val.labelled and len(StoredValidation(manifest, val).missing):
            return True
        if keeps_images:
            return False
        epochs = settings.epochs_to_save(store.epochs)
        return store.find_images() > 0 or any(plan_segment(store, epoch) for epoch in epochs)
