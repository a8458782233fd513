"""Creating a logit store, adding changed data to it, and writing segments. Several jobs may write to one store.

One job at a time plans and writes an epoch's next segment, under that epoch's lock. All else is under the store's.
"""

import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.augment.views import Recipe
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sampling.plan import EpochOrder
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.store.manifest import (
    COMPONENTS,
    IMAGE_COUNT,
    MANIFEST,
    TEACHER_SPLITS,
    TOKENS,
    TOPK,
    Manifest,
    refuse_tinyvit,
    validation_identity,
)
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.data.store.patches import PROJECTION
from vitkiln.data.store.probes import sample_rendering
from vitkiln.data.store.records import Records, record_checks
from vitkiln.data.store.segments import IMAGE_NUMBER, POSITION_BITS, Segment, SegmentOrder, list_segments
from vitkiln.data.store.store import LogitStore, StoreSettings, can_be_listed
from vitkiln.data.store.stored_images import DataChanges, list_path, padded, read_ids
from vitkiln.utils.arrays import write_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, file_lock, naming, remove_drafts, temporary_lock

_SYNC_SECONDS = 30
_RECORDS_A_READ = 1 << 16
_PARTIAL = "logits.partial"


def new_manifest(
    settings: StoreSettings, dataset: Images, teacher: dict[str, Any], widths: dict[str, int], token_count: int
) -> Manifest:
    """Return the manifest for a new store. Its `patches` still lack their projection."""
    folder, recipe = settings.folder, settings.recipe
    refuse_tinyvit(folder)
    if any(folder.glob("epoch_*.logits*")) and not (folder / MANIFEST).exists():
        raise DataError(f"{folder} holds epochs but no {MANIFEST}. Restore it, or save into another folder.")
    sizes, patches = settings.record_sizes(widths, token_count), {}
    if PATCHES in widths:
        patches = {"tokens": sizes[TOKENS], "components": sizes[COMPONENTS], "width": widths[PATCHES]}
    return Manifest(
        folder=folder,
        teacher=teacher,
        topk=sizes.get(TOPK, 0),
        content={IMAGE_COUNT: len(dataset), **settings.describe_views(recipe, dataset)},
        fingerprint=dataset.fingerprint,
        framing=recipe.framing._asdict(),
        classes=dataset.classes if LOGITS in widths else [],
        probes=sample_rendering(dataset, recipe, len(dataset), None),
        target=settings.targets.stored_as[0],
        further_outputs=settings.targets.stored_as[1:],
        width=widths.get(EMBEDDING, 0),
        patches=patches,
        unlabelled=not dataset.labelled,
    )


def create_store(
    manifest: Manifest, dataset: Images, recipe: Recipe, projection: bytes, history: Sequence[SplitRecord]
) -> None:
    """Write an empty store, unless another job has just done so. `history` is what the teacher was trained on."""
    folder = manifest.folder
    folder.mkdir(parents=True, exist_ok=True)
    with file_lock(folder / ".lock"):
        if (folder / MANIFEST).exists():
            return
        # An earlier store in this folder may have been deleted only in part.
        for path in (*folder.glob("images_*"), *folder.glob("*.match"), *folder.glob("validation_*.logits")):
            path.unlink()
        if can_be_listed(dataset, recipe):
            write_array(list_path(folder, 0), read_ids(dataset))
        if projection:
            _write(folder / PROJECTION, projection)
        _write(folder / TEACHER_SPLITS, json.dumps([record.describe() for record in history]).encode())
        _write(folder / MANIFEST, manifest.to_json())  # It comes last, since it shows that the store exists.


def save_accuracy(folder: Path, accuracy: dict[str, float], val_set: Images) -> None:
    """Put the teacher's `val` line into the manifest, which otherwise stays in its own format."""
    scored = {"teacher_accuracy": {**accuracy, "of": validation_identity(val_set)}}
    with file_lock(folder / ".lock"):
        _write(folder / MANIFEST, json.dumps(json.loads((folder / MANIFEST).read_bytes()) | scored, indent=1).encode())


def _write(path: Path, contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)


def add_new_images(store: LogitStore, writes: bool) -> DataChanges | None:
    """List the data's new images in the store. Return None for a store that cannot follow its data."""
    images = read_ids(store.dataset) if type(store.dataset) is ImageDataset else None
    store.checksums = None if images is None else images["checksum"]
    with file_lock(store.folder / ".lock") if writes else nullcontext():
        if writes:
            remove_drafts(store.folder)
        if images is None or not store.lists_images:
            return None
        return store.stored_images().add(cast(ImageDataset, store.dataset), images, writes)


class NewSegment(NamedTuple):
    """A segment that is still to be saved."""

    segment: Segment
    images: NDArray[np.uint32]  # By their numbers in the store.

    def views(self, store: LogitStore) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the position of each of its views, and its image's index in the data set."""
        segment, order = self.segment, store.recipe.epoch_order(store.dataset)
        if segment.number:
            order = EpochOrder(segment.size, order.seed, order.pair, order.repeats)
        numbers = self.images[order.views(segment.epoch).ids]
        ids = numbers if store.match is None else store.match[numbers]
        return (segment.number << POSITION_BITS) + np.arange(order.length), ids.astype(np.int64)

    def is_begun(self, folder: Path) -> bool:
        """Return whether the store has a part of this very segment, and not of one for other images."""
        if not self.segment.path(folder, _PARTIAL).exists():
            return False
        with suppress(FileNotFoundError, DataError):
            return not self.segment.number or np.array_equal(self.segment.images(folder), self.images)
        return False


def plan_segment(store: LogitStore, epoch: int) -> NewSegment | None:
    """Return the segment that the epoch needs next, or None if it shows every image of the data."""
    present = list_segments(store.folder, store.manifest.first_size, epoch)
    if store.has_first_images and not (present and present[0].number):
        first = Segment(epoch, 0, store.manifest.first_size)
        return None if present else NewSegment(first, first.images(store.folder))
    if store.match is None:
        raise DataError(f"Epoch {epoch} of {store.folder} was saved for changed data. Save into another folder.")
    match = padded(store.match, len(store.stored_images()))  # Another job may have added images since.
    ids = SegmentOrder(store.recipe.epoch_order(store.dataset), store.folder, present, match).images_to_save(epoch)
    if not len(ids):
        return None
    number = present[-1].number + 1 if present else 1
    images = np.flatnonzero(np.isin(match, ids, kind="table")).astype(IMAGE_NUMBER)
    return NewSegment(Segment(epoch, number, len(ids)), images)


def count_views(store: LogitStore, epochs: list[int]) -> tuple[int, int]:
    """Return how many views these epochs still lack, and how many they have."""
    missing, saved, plans = 0, 0, {}
    record_size = store.formats[store.manifest.outputs[0]].dtype.itemsize
    for epoch in epochs:
        segments = [segment for segment in store.segments if segment.epoch == epoch]
        saved += sum(map(store.length_of, segments))
        # Planning an epoch of millions takes seconds, so one stands for all that have the same segments.
        if (numbers := tuple(segment.number for segment in segments)) not in plans:
            plans[numbers] = plan_segment(store, epoch)
        if new := plans[numbers]:
            length, begun = store.length_of(new.segment), 0
            with suppress(FileNotFoundError):
                partial = new.segment._replace(epoch=epoch).path(store.folder, _PARTIAL)
                begun = min(partial.stat().st_size // record_size, length)
            missing, saved = missing + length - begun, saved + begun
    return missing, saved


class EpochWriter:
    """Appends a segment's records in order, to a file for each output. To resume, it finds their last good record."""

    def __init__(self, store: LogitStore, new: NewSegment, files: Sequence[BinaryIO]) -> None:
        self._store, self._files, self._synced = store, files, time.monotonic()
        _, self._ids = new.views(store)
        types = [format.dtype for format in store.formats.values()]
        self.position = min(_count_good_records(new.segment, *each) for each in zip(files, types, strict=True))
        self.position -= self.position % 2  # Both views of a pair are rendered together.
        for file, record in zip(files, types, strict=True):
            file.truncate(self.position * record.itemsize)
            file.seek(0, os.SEEK_END)

    def append(self, records: Sequence[Records]) -> None:
        """Write the next views' records, given for each output."""
        self._refuse_changed_images(records[0])
        for file, of_output in zip(self._files, records, strict=True):
            file.write(of_output.tobytes())
            file.flush()
        self.position += len(records[0])
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def _refuse_changed_images(self, records: Records) -> None:
        """Stop at a record of other bytes than the listed ones. A segment never changes, so it could not be mended."""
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


def _count_good_records(segment: Segment, file: BinaryIO, record: np.dtype[Any]) -> int:
    """Count those before the first bad one. A kill can leave half a record, and a power cut can leave zeros."""
    count = 0
    while data := file.read(_RECORDS_A_READ * record.itemsize):
        records = np.frombuffer(data, record, len(data) // record.itemsize)
        positions = (segment.number << POSITION_BITS) + count + np.arange(len(records))
        good = record_checks(records, segment.epoch, positions) == records["check"]
        count += int(np.append(good, False).argmin())
        if not good.all():
            break
    return count


@contextmanager
def claim_epoch(store: LogitStore, epoch: int, waits: bool) -> Iterator[tuple[NewSegment | None, EpochWriter | None]]:
    """Yield the segment that the epoch needs, if any, and its writer. While another job has the epoch, there is none.

    A plan holds only for the segments that were there, so no other job may finish one meanwhile.
    """
    with temporary_lock(store.folder / f"epoch_{epoch}", waits) as is_ours:
        new = plan_segment(store, epoch)
        is_begun = new is not None and new.is_begun(store.folder)
        if is_ours and not is_begun:
            _remove_unfinished(store.folder, epoch)
        with _writing(store, new, is_begun) if new and is_ours else nullcontext() as writer:
            yield new, writer


def _remove_unfinished(folder: Path, epoch: int) -> None:
    """Delete what a job with other images left when it was killed."""
    for partial in folder.glob(f"epoch_{epoch}.*partial"):
        if not (final := partial.with_suffix("")).exists():
            for suffix in ("members", EMBEDDING, PATCHES):
                final.with_suffix(f".{suffix}").unlink(missing_ok=True)
        partial.unlink()


@contextmanager
def _writing(store: LogitStore, new: NewSegment, is_begun: bool) -> Iterator[EpochWriter]:
    """Open the segment's files. The first one gets its final name when all are whole."""
    paths = [new.segment.path(store.folder, suffix) for suffix in (_PARTIAL, *store.manifest.further_outputs)]
    with naming(paths[0]), ExitStack() as stack:
        files: list[BinaryIO] = [stack.enter_context(open(path, "r+b", opener=_open_or_create)) for path in paths]
        if new.segment.number and not is_begun:
            with file_lock(store.folder / ".lock"):
                write_array(new.segment.path(store.folder, "members"), new.images)
        writer = EpochWriter(store, new, files)
        yield writer
        if writer.position == store.length_of(new.segment):
            writer.sync()
            paths[0].rename(new.segment.path(store.folder))


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)
