"""Opening a split as a `Source`, which reads its encoded images through an index."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from vitkiln.data.sources.archives import read_from_zip
from vitkiln.data.sources.copies import Encoded
from vitkiln.data.sources.entries import (
    FILE,
    MAPPED,
    NO_CLASS,
    PARTIAL,
    SPAN,
    SPLIT_NAMES,
    SPLIT_WORDS,
    DetectedSchema,
    Doubt,
    Listing,
    NoLabels,
    Scan,
    WrongLevel,
    canonical,
    describe_skipped,
    report_skipped,
    words_of,
)
from vitkiln.data.sources.index import Index, IndexFile, build_index, cached_index, index_path, open_index
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.log import log
from vitkiln.utils.storage.files import Part, Storage, open_archive
from vitkiln.utils.storage.places import storage_of

_BY_FOLDER = ("folder", "tar", "zip")  # The layouts in which folders may be the classes.
_FEW_CLASSES = 8  # More folders than this are classes, whatever they are called.


class Source:
    """One split: a length, `read(i)`, classes and names. It keeps no file open, so any process may read."""

    def __init__(
        self,
        origin: Path,
        file: IndexFile,
        packed: dict[str, Any] | None,
        schema: DetectedSchema,
        parent: "Source | None" = None,
    ) -> None:
        """`packed` is what `pack` recorded, if it wrote this split. `parent` is the source that it was derived from."""
        self.origin, self._file, self.packed, self.schema, self.parent = origin, file, packed, schema, parent
        self.holdout: Any = parent.holdout if parent else None  # The `Holdout` that chose these images, if any.
        self.fingerprint = file.fingerprint
        self.cache_key = f"{file.path.name}-{file.checksum:x}"  # For caches. It changes whenever the index does.
        self.doubts: list[Doubt] = parent.doubts if parent else file.scan.doubts
        self.declared_classes: list[str] | None = packed["classes"] if packed else None
        self._storages: list[Storage] = list(map(storage_of, file.index.containers))
        self._remote = [storage for storage in dict.fromkeys(self._storages) if storage.makes_requests]
        self.makes_requests = bool(self._remote)

    @property
    def index(self) -> Index:
        return self._file.index

    @property
    def identities(self) -> NDArray[Any]:
        return self.index.identities

    @property
    def whole(self) -> "Source":
        """The split that these images were selected from, with its ids."""
        return self.parent.whole if self.parent and len(self.parent.identities) else self

    @property
    def classes(self) -> list[str]:
        return self.index.classes

    def __len__(self) -> int:
        return len(self.index.records)

    def location(self, index: int) -> str:
        """Return where an image lies, for people to read."""
        container, kind, _, _ = self.index.records[index].item()
        path, name = self._storages[container].name(self.index.containers[container]), self.index.name(index)
        if kind == FILE:
            return os.path.join(path, name)
        class_name = self.index.folder_in_archive(index) if self.classes else NO_CLASS
        return f"{name} in {path}" if class_name == NO_CLASS else f"{name} (class {class_name}) in {path}"

    def path(self, index: int) -> str:
        """Return an image's location as a path, in which an archive is a folder."""
        container, kind, _, _ = self.index.records[index].item()
        folder = self.index.folder_in_archive(index) if kind != FILE else NO_CLASS
        home = self._storages[container].name(self.index.containers[container])
        return os.path.join(home, "" if folder == NO_CLASS else folder, self.index.name(index))

    def read(self, index: int) -> Encoded:
        container, kind, offset, size = self.index.records[index].item()
        storage, path = self._storages[int(container)], self.index.containers[container]
        if kind == FILE:
            return storage.read(os.path.join(path, self.index.name(index)))
        if kind in (SPAN, MAPPED):
            return storage.read_span(path, offset, size, self._file.scan.stamps[path], kind == MAPPED)
        with open_archive(path, self._file.scan.stamps[path]) as descriptor:
            return read_from_zip(descriptor, kind, offset, size)

    def caption(self, index: int) -> str | None:
        if not len(self.index.captions):
            return None
        container, (offset, size) = self.index.records[index]["container"], self.index.captions[index].item()
        path = self.index.containers[container]
        text = self._storages[container].read_span(path, offset, size, self._file.scan.stamps[path])
        return bytes(text).decode("utf-8-sig", "replace").strip() or None

    def head(self, index: int, length: int = 4096) -> bytes:
        """Return the start of an image's file. Of a file on a disk, no more is read."""
        storage, (path, _, size) = self._part(index)
        if size is not None or storage.makes_requests:
            return bytes(self.read(index)[:length])
        with open(path, "rb", 0) as file:
            return file.read(length)

    def stamp(self, index: int) -> Any:
        """Return a value that changes whenever the image's file or archive does."""
        storage, (path, _, size) = self._part(index)
        return storage.stamp(path, None if size is None else self._file.scan.stamps[path])

    def _part(self, index: int) -> tuple[Storage, Part]:
        container, kind, offset, size = self.index.records[index].item()
        path = self.index.containers[container]
        part = (os.path.join(path, self.index.name(index)), 0, None) if kind == FILE else (path, offset, size)
        return self._storages[container], part

    def _parts_in(self, storage: Storage, ids: Sequence[int]) -> Iterator[Part]:
        for index in ids:
            own, part = self._part(index)
            if own is storage:
                yield part
                if len(self.index.captions):
                    offset, size = self.index.captions[index].item()
                    yield part[0], offset, size

    @contextmanager
    def fetching(self, ids: Sequence[int]) -> Iterator[None]:
        """Ask buckets, all at once, for the images that are read inside this block."""
        with ExitStack() as stack:
            for storage in self._remote:
                stack.enter_context(storage.fetching(self._parts_in(storage, ids)))
            yield

    def remote_parts(self, ids: Sequence[int]) -> Iterator[tuple[Storage, Part]]:
        """Yield what must be requested to read these images."""
        return ((storage, part) for storage in self._remote for part in self._parts_in(storage, ids))

    def keep_copies(self) -> None:
        """Start to copy the remote shards or images to this machine."""
        for storage in self._remote:
            records = self.index.records
            first_of_each = np.unique(records["container"], return_index=True)[1]
            ids = np.union1d(np.flatnonzero(records["kind"] == FILE), first_of_each)
            storage.keep_copies(path for path, _, _ in self._parts_in(storage, ids))  # type: ignore[arg-type]

    def select(self, purpose: str, choose: Callable[[Index], NDArray[np.bool_]]) -> "Source":
        """Return the images that `choose` marks. It is only called if no index is cached under `purpose`."""
        return self.derive(purpose, lambda index: index.select(choose(index)))

    def keeping(self, keep: NDArray[np.bool_]) -> "Source":
        """Return the images that are marked in `keep`."""
        return self if keep.all() else self.select(hashlib.sha256(keep.data).hexdigest(), lambda _: keep)

    def with_unlabelled(self, other: "Source") -> "Source":
        return self.derive(f"with {other.cache_key}", lambda index: index.with_unlabelled(other.index), other)

    def derive(self, purpose: str, change: Callable[[Index], Index], *others: "Source") -> "Source":
        """Return a source with a changed index, which is cached under `purpose`. It may list images of `others`."""

        def build(scan: Scan) -> Index:
            for source in (self, *others):
                scan.watch(source._file.path)
                archives = set(source.index.containers)
                scan.stamps |= {path: stamp for path, stamp in source._file.scan.stamps.items() if path in archives}
            return change(self.index)

        file = cached_index(index_path(self.origin, f"{self._file.path.name} {purpose}"), build)
        return Source(self.origin, file, self.packed, dict(self.schema), self)


def open_source(listing: Listing, rebuild: bool = False) -> Source:
    """Open a split through its cached index, which is built first if need be."""
    # Machines that share a cache may each have their own copy of the data, at the same path. The copies differ in their
    # stamps, so each gets its own index instead of replacing the others'.
    key = f"{listing.layout} {listing.detail} {stamp_of(listing.origin)}"
    path = index_path(listing.origin, key)
    file = None if rebuild else open_index(path)
    if listing.saved_schema and not (file and file.scan.schema.items() <= listing.saved_schema.items()):
        # A new run would read the data in another way than the earlier one did, so the two cannot share an index.
        file, path = None, index_path(listing.origin, f"{key} {listing.saved_schema}")
    file = file or cached_index(path, partial(_index_and_check, listing), rebuild)
    storage_of(listing.origin).forget_blocks()
    report_skipped(listing.origin, file.scan.skipped)
    for level, note in file.scan.notes:
        log.log(level, note)
    schema = {"layout": listing.layout} | ({"table": listing.origin.name} if listing.table else {})
    return Source(listing.origin, file, listing.packed, schema | file.scan.schema)


def _index_and_check(listing: Listing, scan: Scan) -> Index:
    origin = listing.origin
    log.info(f"Indexing {origin}, once for this machine")
    scan.watch(origin)  # Its stamp is in the key, so with another this index is never opened again.
    try:
        index = build_index(tqdm(listing.entries(scan), "indexing", unit=" images", leave=False, disable=None))
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or origin}: {error.strerror or error}.") from None
    if not len(index.records):
        skipped = f" {describe_skipped(scan.skipped)}" if scan.skipped else ""
        raise DataError(f"{origin} holds no images. Expected <class>/<image> in it, such as cat/1.jpg.{skipped}")
    _refuse_wrong_level(index, origin)
    if scan.unreadable and not listing.table:
        _doubt_unconverted_images(index, origin, scan)
    scan.unreadable.clear()
    if listing.layout in _BY_FOLDER and 0 < len(index.classes) <= 30:
        _note_deeper_classes(index, origin, scan)
    return index


def _doubt_unconverted_images(index: Index, origin: Path, scan: Scan) -> None:
    """Note a doubt for images that we cannot read. One with a readable namesake, as a raw file has, is left alone."""

    def folder_and_stem(path: str) -> tuple[str, ...]:
        return tuple(os.path.splitext(canonical(path))[0].split("/")[-2:])

    paths = (f"{index.folder_in_archive(number)}/{index.name(number)}" for number in range(len(index.records)))
    read = set(map(folder_and_stem, paths))
    read |= {(stem,) for _, stem in read}  # In a shard or a flat archive, a file has no folder.
    if missed := [path for path in scan.unreadable if folder_and_stem(path) not in read]:
        suffix = os.path.splitext(missed[0])[1].lower()
        scan.doubt(
            PARTIAL,
            f"{origin} has {len(missed)} images in a format that vitkiln cannot read, such as {missed[0]}. "
            f"They would be left out. Convert the {suffix} files to JPEG or PNG, or move them away.",
        )


def _refuse_wrong_level(index: Index, origin: Path) -> None:
    """Refuse classes with folders inside them, if those classes look like splits or like one wrapper folder."""
    if "/" not in index.name(0) or not 0 < len(index.classes) <= _FEW_CLASSES or index.classes == [NO_CLASS]:
        return
    words = set(re.split(r"[\W_]", " ".join(index.classes).lower()))
    are_splits = words & {*SPLIT_NAMES["train"]} and words & {*SPLIT_NAMES["val"], "test"}
    first, last = (os.path.dirname(index.name(number)) for number in (0, len(index.records) - 1))
    if are_splits or (len(index.classes) == 1 and first != last):
        raise (WrongLevel if are_splits else NoLabels)(
            f"{origin} has only the classes {', '.join(index.classes)}, with folders inside them. If those are the "
            "classes, the path is one level too high: pass --data-path a deeper folder, unpacking an archive first."
        )


def _note_deeper_classes(index: Index, origin: Path, scan: Scan) -> None:
    """Warn of classes that each branch into further folders, which may be the real classes."""
    sample = set(np.linspace(0, len(index.records) - 1, 1000).astype(int).tolist())
    folders = {(index.folder_in_archive(number), os.path.dirname(index.name(number))) for number in sample}
    deeper = sorted(f"{name}/{folder}" for name, folder in folders if folder)
    if len(deeper) > len(index.classes):
        scan.note(
            f"The classes of {origin} are {', '.join(index.classes)}, but its images lie deeper, in folders such as "
            f"{', '.join(deeper[:4])}. If those are the classes, label the images with a table."
        )


def refuse_folders_that_are_no_classes(source: Source, listing: Listing) -> None:
    """Refuse a download's top level, which would train on classes such as `annotations` and `images`."""
    if listing.layout not in _BY_FOLDER or len(source.classes) > _FEW_CLASSES:
        return
    words = words_of(" ".join(source.classes))
    splits = words & SPLIT_WORDS
    are_splits = len(splits) > 1 or (splits and "/" in source.index.name(0))  # The other may be misspelt.
    if are_splits or words & {"images", "imgs", "jpegimages", "annotations"}:
        raise NoLabels(
            f"The folders of {source.origin} are {', '.join(source.classes)}, which do not look like classes. Name its "
            "label table in DATA.TABLE.TRAIN and the images' folders in DATA.TABLE.IMAGES, or pass --data-path the "
            f"folder that holds the classes. If they are classes, set DATA.LAYOUT to {listing.layout}."
        )
