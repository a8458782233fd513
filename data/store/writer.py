"""Creating a logit store, taking in changed data, and writing segments. Several jobs may write to one store.

One job at a time plans and writes an epoch's next segment, under that epoch's lock. All else is under the store's.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.augment.recipe import build_recipe, config_framing
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sampling.plan import EpochOrder
from vitkiln.data.sources.identity import NO_MATCH
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.store.manifest import (
    MANIFEST,
    TEACHER_SPLITS,
    Manifest,
    describe_content,
    refuse_tinyvit,
    store_folder,
    targets_of,
)
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.data.store.patches import PROJECTION
from vitkiln.data.store.probes import take_probes
from vitkiln.data.store.records import Records, record_checks
from vitkiln.data.store.segments import MEMBER, POSITION_BITS, LiveOrder, Segment, list_segments, segment_path
from vitkiln.data.store.store import LogitStore, can_be_listed
from vitkiln.data.store.stored_images import Growth, list_path, read_ids
from vitkiln.data.store.validation import validation_identity
from vitkiln.utils.arrays import write_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, file_lock, naming, remove_drafts, temporary_lock

_SYNC_SECONDS = 30
_RECORDS_A_READ = 1 << 16
PARTIAL = "logits.partial"


def check_folder_is_new(folder: Path) -> None:
    refuse_tinyvit(folder)
    if any(folder.glob("epoch_*.logits*")) and not (folder / MANIFEST).exists():
        raise DataError(f"{folder} holds epochs but no {MANIFEST}. Restore it, or save into another folder.")


def create_store(
    dataset: Images,
    config: CfgNode,
    teacher: dict[str, Any],
    widths: dict[str, int],
    patches: dict[str, Any],
    projection: bytes,
    history: Sequence[SplitRecord],
) -> None:
    """Does nothing if another job has just made it. `history` is what the teacher was trained on."""
    folder, (target, *further) = store_folder(config), targets_of(config)
    folder.mkdir(parents=True, exist_ok=True)
    with file_lock(folder / ".lock"):
        if (folder / MANIFEST).exists():
            return
        recipe = build_recipe(config)
        manifest = Manifest(
            teacher=teacher,
            topk=min(config.DISTILL.LOGITS_TOPK, len(dataset.classes)) if target == LOGITS else 0,
            content=describe_content(config, recipe, dataset),
            fingerprint=dataset.fingerprint,
            framing=asdict(config_framing(config)),
            classes=dataset.classes if LOGITS in widths else [],
            target=target,
            further_outputs=further,
            width=widths.get(EMBEDDING, 0),
            patches=patches,
            unlabelled=not dataset.labelled,
            probes=take_probes(dataset, recipe, len(dataset), None),
        )
        # An earlier store in this folder may have been deleted only in part.
        for path in (*folder.glob("images_*"), *folder.glob("*.match"), *folder.glob("validation_*.logits")):
            path.unlink()
        if can_be_listed(dataset, recipe):
            write_array(list_path(folder, 0), read_ids(dataset))
        files = {PROJECTION: projection, TEACHER_SPLITS: json.dumps([record.describe() for record in history]).encode()}
        for name, contents in (
            files | {MANIFEST: json.dumps(asdict(manifest), indent=1).encode()}
        ).items():  # It is last.
            if contents:
                with atomic_write(folder / name) as file:
                    file.write(contents)


def take_in(store: LogitStore, writes: bool) -> Growth | None:
    """None for a store that cannot follow its data."""
    images = read_ids(store.dataset) if type(store.dataset) is ImageDataset else None
    store.checksums = None if images is None else images["checksum"]
    with file_lock(store.folder / ".lock") if writes else ExitStack():
        if writes:
            remove_drafts(store.folder)
        if images is None or not store.lists_images:
            return None
        return store.stored_images().take_in(cast(ImageDataset, store.dataset), images, writes)


def note_accuracy(folder: Path, accuracy: dict[str, float], val_set: Images) -> None:
    scored = {"teacher_accuracy": {**accuracy, "of": validation_identity(val_set)}}
    with file_lock(folder / ".lock"), atomic_write(folder / MANIFEST) as file:
        file.write(json.dumps(json.loads((folder / MANIFEST).read_bytes()) | scored, indent=1).encode())


class Planned(NamedTuple):
    """A segment that is still to be saved."""

    segment: Segment
    members: NDArray[np.uint32]

    def views(self, store: LogitStore) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Their positions and images."""
        segment, order = self.segment, store.recipe.epoch_order(store.dataset)
        if segment.number:
            order = EpochOrder(segment.size, order.seed, order.pair, order.repeats)
        numbers = self.members[order.views(segment.epoch).ids]
        ids = numbers if store.match is None else store.match[numbers]
        return (segment.number << POSITION_BITS) + np.arange(order.length), ids.astype(np.int64)

    def path(self, folder: Path, suffix: str) -> Path:
        return segment_path(folder, self.segment.epoch, self.segment.number, suffix)

    def is_begun(self, folder: Path) -> bool:
        """Whether the store has a part of this very segment, and not of one for other images."""
        if not self.path(folder, PARTIAL).exists():
            return False
        with suppress(FileNotFoundError, DataError):
            return not self.segment.number or np.array_equal(self.segment.members(folder), self.members)
        return False


def plan_segment(store: LogitStore, epoch: int) -> Planned | None:
    """None if the epoch shows every image of the data."""
    present, match = list_segments(store.folder, store.manifest.first_size, epoch), store.match
    if store.has_first_images and not (present and present[0].number):
        first = Segment(epoch, 0, store.manifest.first_size)
        return None if present else Planned(first, first.members(store.folder))
    if match is None:
        raise DataError(f"Epoch {epoch} of {store.folder} was saved for changed data. Save into another folder.")
    # Another job may have added images since, and none of those is live here.
    match = np.pad(match, (0, max(0, len(store.stored_images()) - len(match))), constant_values=NO_MATCH)
    ids = LiveOrder(store.recipe.epoch_order(store.dataset), store.folder, present, match).unpaired(epoch)
    if not len(ids):
        return None
    is_wanted = np.zeros(len(store.dataset) + 1, bool)
    is_wanted[ids] = True
    number = present[-1].number + 1 if present else 1
    return Planned(Segment(epoch, number, len(ids)), np.flatnonzero(is_wanted[match]).astype(MEMBER))


@contextmanager
def claim_epoch(store: LogitStore, epoch: int, waits: bool) -> Iterator[tuple[Planned | None, bool]]:
    """Yields the segment that the epoch needs, and whether this job may write it.

    A plan holds only for the segments that were there, so no other job may finish one meanwhile.
    """
    with temporary_lock(store.folder / f"epoch_{epoch}", waits) as is_ours:
        planned = plan_segment(store, epoch)
        if is_ours and not (planned and planned.is_begun(store.folder)):
            _remove_unfinished(store.folder, epoch)
        yield planned, is_ours


def _remove_unfinished(folder: Path, epoch: int) -> None:
    """What a job with other images left when it was killed."""
    for partial in folder.glob(f"epoch_{epoch}.*partial"):
        if not (final := partial.with_suffix("")).exists():
            for suffix in ("members", EMBEDDING, PATCHES):
                final.with_suffix(f".{suffix}").unlink(missing_ok=True)
        partial.unlink()


class EpochWriter:
    """Appends a segment's records in order, to a file for each output. To resume, it finds their last good record."""

    def __init__(self, store: LogitStore, planned: Planned, files: Sequence[BinaryIO]) -> None:
        self._store, self._files, self._synced = store, files, time.monotonic()
        self._ids, types = planned.views(store)[1], [format.dtype for format in store.formats.values()]
        self.position = min(_good_records(planned.segment, *each) for each in zip(files, types, strict=True))
        self.position -= self.position % 2  # Both views of a pair are rendered together.
        for file, record in zip(files, types, strict=True):
            file.truncate(self.position * record.itemsize)
            file.seek(0, os.SEEK_END)

    def append(self, records: Sequence[Records]) -> None:
        self._refuse_changed_images(records[0])
        for file, of_output in zip(self._files, records, strict=True):
            file.write(of_output.tobytes())
            file.flush()
        self.position += len(records[0])
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def _refuse_changed_images(self, records: Records) -> None:
        """A segment never changes, so a record of other bytes than the listed ones could never be mended."""
        if self._store.checksums is None:
            return
        ids = self._ids[self.position : self.position + len(records)]
        for image in ids[records["image_check"] != self._store.checksums[ids] & 0xFFFF].tolist():
            raise DataError(
                f"{self._store.dataset.name(image)} has changed or become unreadable since this job began. Run it "
                "again: it goes on with the images as they are then."
            )

    def sync(self) -> None:
        for file in self._files:
            os.fsync(file.fileno())
        self._synced = time.monotonic()


def _good_records(segment: Segment, file: BinaryIO, record: np.dtype[Any]) -> int:
    """Those before the first bad one: a kill can leave half a record, and a power cut can leave zeros."""
    count = 0
    while data := file.read(_RECORDS_A_READ * record.itemsize):
        records = np.frombuffer(data, record, len(data) // record.itemsize)
        positions = (segment.number << POSITION_BITS) + count + np.arange(len(records))
        good = record_checks(records, segment.epoch, positions) == records["check"]
        count += int(np.append(good, False).argmin())
        if not good.all():
            break
    return count


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


@contextmanager
def write_segment(store: LogitStore, planned: Planned) -> Iterator[EpochWriter]:
    """For a job that has claimed the epoch. The first file gets its final name when all are whole."""
    folder, is_begun = store.folder, planned.is_begun(store.folder)
    partial = planned.path(folder, PARTIAL)
    paths = [partial, *(planned.path(folder, output) for output in store.manifest.further_outputs)]
    with naming(partial), ExitStack() as stack:
        files: list[BinaryIO] = [stack.enter_context(open(path, "r+b", opener=_open_or_create)) for path in paths]
        if planned.segment.number and not is_begun:
            with file_lock(folder / ".lock"):
                write_array(planned.path(folder, "members"), planned.members)
        writer = EpochWriter(store, planned, files)
        yield writer
        if writer.position == store.length_of(planned.segment):
            writer.sync()
            partial.rename(partial.with_suffix(""))
