"""Reading encoded images through an index."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from vitkiln.utils.storage.places import keep_copies, storage_of


class Source:
    """One split: a length, `read(i)`, classes and names. It keeps no file open, so any process may read."""

    def __init__(
        self,
        origin: Path,
        file: IndexFile,
        packed: dict[str, Any] | None,
        found: DetectedSchema,
        parent: "Source | None" = None,
    ) -> None:
        """`packed` is what `pack` recorded, if it wrote this split. `parent` is the source that it was derived from."""
        self.origin, self._file, self.packed, self.found, self.parent = origin, file, packed, found, parent
        self.holdout: Any = parent.holdout if parent else None  # The `Holdout` that chose these images, if any.
        self.doubts: list[Doubt] = parent.doubts if parent else file.scan.doubts
        self.declared_classes: list[str] | None = packed["classes"] if packed else None
        self._storages: list[Storage] = list(map(storage_of, file.index.containers))
        self._remote = [storage for storage in dict.fromkeys(self._storages) if storage.makes_requests]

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
    def fingerprint(self) -> str:
        return self._file.fingerprint

    @property
    def classes(self) -> list[str]:
        return self.index.classes

    @property
    def cache_key(self) -> str:
        """A key for caching things about these images. It changes whenever the index does."""
        return f"{self._file.path.name}-{self._file.checksum:x}"

    def __len__(self) -> int:
        return len(self.index.records)

    def location(self, index: int) -> str:
        container, kind, _, _ = self.index.records[index].item()
        path, name = self._storages[container].name(self.index.containers[container]), self.index.name(index)
        if kind == FILE:
            return os.path.join(path, name)
        class_name = self.index.folder_in_archive(index) if self.classes else NO_CLASS
        return f"{name} in {path}" if class_name == NO_CLASS else f"{name} (class {class_name}) in {path}"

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
        """The start of the image's file. Of a file on a disk, it reads no more."""
        storage, (path, _, size) = self._part(index)
        if size is not None or storage.makes_requests:
            return bytes(self.read(index)[:length])
        with open(path, "rb", 0) as file:
            return file.read(length)

    def stamp(self, index: int) -> Any:
        """Changes whenever the image's file or archive does."""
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

    @property
    def makes_requests(self) -> bool:
        return bool(self._remote)

    @contextmanager
    def fetching(self, ids: Sequence[int]) -> Iterator[None]:
        """For the images that are read inside this block."""
        with ExitStack() as stack:
            for storage in self._remote:
                stack.enter_context(storage.fetching(self._parts_in(storage, ids)))
            yield

    def remote_parts(self, ids: Sequence[int]) -> Iterator[tuple[Storage, Part]]:
        return ((storage, part) for storage in self._remote for part in self._parts_in(storage, ids))

    def keep_copies(self) -> None:
        """Starts to copy the remote shards or images to this machine."""
        for storage in self._remote:
            records = self.index.records
            first_of_each = np.unique(records["container"], return_index=True)[1]
            ids = np.union1d(np.flatnonzero(records["kind"] == FILE), first_of_each)
            keep_copies(storage, (path for path, _, _ in self._parts_in(storage, ids)))  # type: ignore[arg-type]

    def select(self, purpose: str, choose: Callable[[Index], NDArray[np.bool_]]) -> "Source":
        """The images that `choose` marks, with a cached index of their own. `purpose` is its key in the cache."""
        return self.derive(purpose, lambda index: index.select(choose(index)))

    def keeping(self, keep: NDArray[np.bool_]) -> "Source":
        return self if keep.all() else self.select(hashlib.sha256(keep.data).hexdigest(), lambda _: keep)

    def with_unlabelled(self, other: "Source") -> "Source":
        return self.derive(f"with {other.cache_key}", lambda index: index.with_unlabelled(other.index), other)

    def derive(self, purpose: str, change: Callable[[Index], Index], *others: "Source") -> "Source":
        """`others` are further sources whose images the new index lists."""

        def build(scan: Scan) -> Index:
            for source in (self, *others):
                scan.watch(source._file.path)
                archives = set(source.index.containers)
                scan.stamps |= {path: stamp for path, stamp in source._file.scan.stamps.items() if path in archives}
            return change(self.index)

        file = cached_index(index_path(self.origin, f"{self._file.path.name} {purpose}"), build)
        return Source(self.origin, file, self.packed, dict(self.found), self)


def open_source(listing: Listing, rebuild: bool = False) -> Source:
    def build(scan: Scan) -> Index:
        log.info("Indexing %s, once for this machine", listing.origin)
        try:
            scan.watch(listing.origin)  # Its stamp is in the key, so with another this index is never opened again.
            index = build_index(tqdm(listing.entries(scan), "indexing", unit=" images", leave=False, disable=None))
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or listing.origin}: {error.strerror or error}.") from None
        if not len(index.records):
            skipped = f" {describe_skipped(scan.skipped)}" if scan.skipped else ""
            raise DataError(
                f"{listing.origin} holds no images. Expected <class>/<image> in it, such as cat/1.jpg.{skipped}"
            )
        _refuse_wrong_level(index, listing.origin)
        if scan.unreadable and not listing.table:
            _doubt_unconverted_images(index, listing.origin, scan)
        scan.unreadable.clear()
        if listing.layout in ("folder", "tar", "zip") and index.classes:
            _note_deeper_classes(index, listing.origin, scan)
        return index

    # Machines that share a cache may each have their own copy of the data, at the same path. The copies differ in their
    # stamps, so each gets its own index instead of replacing the others'.
    key = f"{listing.layout} {listing.origin} {listing.detail} {stamp_of(listing.origin)}"
    if not listing.earlier:
        file = cached_index(index_path(listing.origin, key), build, rebuild)
    elif (
        (usual := open_index(index_path(listing.origin, key)))
        and not rebuild
        and usual.scan.found.items() <= listing.earlier.items()
    ):
        file = usual  # Its guesses are the earlier run's.
    else:
        file = cached_index(index_path(listing.origin, f"{key} {listing.earlier}"), build, rebuild)
    storage_of(listing.origin).forget_blocks()
    report_skipped(listing.origin, file.scan.skipped)
    for level, note in file.scan.notes:
        log.log(level, note)
    found = {"layout": listing.layout} | ({"table": listing.origin.name} if listing.table else {})
    return Source(listing.origin, file, listing.packed, found | file.scan.found)


def _doubt_unconverted_images(index: Index, origin: Path, scan: Scan) -> None:
    """One that lies beside a readable image of the same name, as a camera's raw file does, is not missed."""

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
    """Folders inside a class are fine, unless the classes look like a wrapper folder or like splits."""
    if "/" not in index.name(0) or not 0 < len(index.classes) <= 8 or index.classes == [NO_CLASS]:
        return
    words = set(re.split(r"[\W_]", " ".join(index.classes).lower()))
    splits = words & {*SPLIT_NAMES["train"]} and words & {*SPLIT_NAMES["val"], "test"}
    folders = {index.name(number).rpartition("/")[0] for number in (0, len(index.records) - 1)}
    if splits or (len(index.classes) == 1 and len(folders) > 1):
        raise (WrongLevel if splits else NoLabels)(
            f"{origin} has only the classes {', '.join(index.classes)}, with folders inside them. If those are the "
            "classes, the path is one level too high: pass --data-path a deeper folder, unpacking an archive first."
        )


def _note_deeper_classes(index: Index, origin: Path, scan: Scan) -> None:
    """A few classes that each branch into further folders may be groups of the real classes."""
    sample = set(np.linspace(0, len(index.records) - 1, 1000).astype(int).tolist())
    folders = {(index.folder_in_archive(number), os.path.dirname(index.name(number))) for number in sample}
    deeper = sorted(f"{name}/{folder}" for name, folder in folders if folder)
    if len(index.classes) <= 30 and len(deeper) > len(index.classes):
        scan.note(
            f"The classes of {origin} are {', '.join(index.classes)}, but its images lie deeper, in folders such as "
            f"{', '.join(deeper[:4])}. If those are the classes, label the images with a table."
        )


def refuse_folders_that_are_no_classes(source: Source, listing: Listing) -> None:
    """A download's top level would otherwise train on classes such as `annotations` and `images`."""
    words = [words_of(name) for name in source.classes]
    splits = {word for of_class in words for word in of_class & SPLIT_WORDS}
    has_container = any(of_class & {"images", "imgs", "jpegimages", "annotations"} for of_class in words)
    are_splits = len(splits) > 1 or (splits and "/" in source.index.name(0))  # The other may be misspelt.
    if listing.layout in ("folder", "tar", "zip") and len(words) <= 8 and (are_splits or has_container):
        raise NoLabels(
            f"The folders of {source.origin} are {', '.join(source.classes)}, which do not look like classes. Name its "
            "label table in DATA.TABLE.TRAIN and the images' folders in DATA.TABLE.IMAGES, or pass --data-path the "
            f"folder that holds the classes. If they are classes, set DATA.LAYOUT to {listing.layout}."
        )
