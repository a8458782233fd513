"""A split's index: flat arrays that say where each image's bytes lie and what its label is.

It is cached as one memory-mapped file, which all processes on a machine share. That file has the arrays (each padded
to 8 bytes), a JSON header, the header's length and a CRC-32 of all that.
"""

import fcntl
import hashlib
import json
import mmap
import os
import socket
import struct
import time
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.sources.entries import NO_CLASS, UNSURE, WNID, Doubt, Entry, Scan, canonical, is_number, name_bytes
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, stamp_of
from vitkiln.utils.log import log

VERSION = 10  # Part of the file's name. Raise it when the format, or what a layout lists, changes.
KEPT_DAYS = 30

RECORD = np.dtype([("container", "<u4"), ("kind", "u1"), ("offset", "<u8"), ("size", "<u4")])
CAPTION = np.dtype([("offset", "<u8"), ("size", "<u4")])
# What an image is known by. `id` is a hash of its bytes and `checksum` their CRC-32; either is 0 if it is not known.
# The high half of `name` is a hash of its file's stem, and the low half one of its path, without the extension.
IDENTITY = np.dtype([("id", "<u8"), ("checksum", "<u4"), ("size", "<u4"), ("name", "<u8")])
STEM = np.uint64(2**64 - 2**32)

_ARRAYS: dict[str, Any] = {
    "name_ends": "<i8",
    "split_groups": "<i8",
    "identities": IDENTITY,
    "group_rows": "<i4",
    "flat_values": "<f4",
    "records": RECORD,
    "names": "u1",
    "captions": CAPTION,
}
_WORD = struct.Struct("<Q")
_pack_caption = struct.Struct("<QI").pack
_pack_record = struct.Struct("<IBQI").pack

# Images are sorted by their group: a class's name, or a set of tags. Those that have numbers are grouped by their
# folder, so that correcting a number moves no image.
Group = str | tuple[str, ...]


def stored_name(group: Group) -> str:
    """Return the text by which a group is sorted, fingerprinted and packed. U+001F comes before each tag."""
    return group if isinstance(group, str) else "\x1f" + "\x1f".join(group)


def from_stored_name(name: str) -> Group:
    if not name.startswith("\x1f"):
        return name
    return tuple(name[1:].split("\x1f")) if name[1:] else ()


@dataclass(frozen=True)
class Index:
    groups: list[Group]
    numbers: list[int] | None  # Each class's number, if the layout labels by number.
    containers: list[str]  # The folders and archives that hold the images.
    group_rows: NDArray[np.int32]  # Each image's index in `groups`.
    records: NDArray[Any]  # Each image's RECORD.
    name_ends: NDArray[np.int64]  # Where each image's name ends in `names`.
    names: NDArray[np.uint8]  # The bytes of all names, one after the other.
    captions: NDArray[Any]  # Empty unless the layout lists captions.
    flat_values: NDArray[np.float32]  # Each image's numbers, one image after the other. Empty for other labels.
    split_groups: NDArray[np.int64]  # Each image's `Entry.split_group`. Empty if none has one.
    identities: NDArray[Any]  # Each image's IDENTITY. Empty until `with_ids`.

    @cached_property
    def classes(self) -> list[str]:
        """The classes' names. Empty if the labels are tags or numbers."""
        return [] if self.flat_values.size else [group for group in self.groups if isinstance(group, str)]

    @property
    def values(self) -> NDArray[np.float32]:
        return self.flat_values.reshape(len(self.records), self.flat_values.size // max(1, len(self.records)))

    def folder_in_archive(self, index: int) -> str:
        """Return the image's class or folder, or nothing if its label is a set of tags."""
        group = self.groups[self.group_rows[index]]
        return group if isinstance(group, str) else ""

    def present_labels(self) -> set[str]:
        """Return the classes or tags that have images."""
        names: set[str] = set()
        for row in () if self.flat_values.size else np.unique(self.group_rows):
            group = self.groups[row]
            names.update([group] if isinstance(group, str) else group)
        return {name for name in names if not name.startswith(UNSURE)}

    def name(self, index: int) -> str:
        start = self.name_ends[index - 1] if index else 0
        return os.fsdecode(self.names[start : self.name_ends[index]].tobytes())

    def fingerprint(self) -> str:
        """Hash every image's label and name. It stays the same when the data is moved or repacked."""
        digest = hashlib.sha256(name_bytes("\0".join(map(stored_name, self.groups))))
        for column in (self.group_rows, self.name_ends, self.names, self.flat_values):
            digest.update(column.data)
        return digest.hexdigest()[:16]

    def with_unlabelled(self, other: "Index") -> "Index":
        """Return an index in which the `other` images follow these, as one last group."""
        records, count = other.records.copy(), len(other.records)
        records["container"] += len(self.containers)
        return Index(
            groups=[*self.groups, NO_CLASS],
            numbers=None,
            containers=self.containers + other.containers,
            group_rows=np.append(self.group_rows, np.full(count, len(self.groups), np.int32)),
            records=np.append(self.records, records),
            name_ends=np.append(self.name_ends, other.name_ends + len(self.names)),
            names=np.append(self.names, other.names),
            captions=self.captions[:0],
            flat_values=np.append(self.flat_values, np.full(count * self.values.shape[1], np.nan, np.float32)),
            split_groups=np.pad(self.split_groups, (0, count if len(self.split_groups) else 0)),
            identities=np.append(self.identities, other.identities),
        )

    def select(self, keep: NDArray[np.bool_]) -> "Index":
        """Return an index of the images marked in `keep`. It keeps all groups, even those left empty."""
        lengths = np.diff(self.name_ends, prepend=0)
        return replace(
            self,
            captions=self.captions[keep] if len(self.captions) else self.captions,
            identities=self.identities[keep] if len(self.identities) else self.identities,
            split_groups=self.split_groups[keep] if len(self.split_groups) else self.split_groups,
            group_rows=self.group_rows[keep],
            flat_values=self.values[keep].ravel(),
            records=self.records[keep],
            name_ends=np.cumsum(lengths[keep]),
            names=self.names[np.repeat(keep, lengths)],
        )


@dataclass
class _GroupEntries:
    """One group's entries, packed as they come, because millions of Python tuples would take gigabytes."""

    names: bytearray = field(default_factory=bytearray)  # Each ends in a zero byte.
    records: bytearray = field(default_factory=bytearray)
    captions: bytearray = field(default_factory=bytearray)
    flat_values: "array[float]" = field(default_factory=lambda: array("f"))
    split_groups: "array[int]" = field(default_factory=lambda: array("q"))  # Up to the last image that has one.
    hints: set[str | None] = field(default_factory=set)  # At most two: it only matters whether they all agree.

    def sort(self, containers: list[str]) -> tuple[list[bytes], NDArray[np.int64]]:
        """Return the names in sorted order, and each one's place among the entries."""
        names = bytes(self.names).split(b"\0")[:-1]
        order = list(range(len(names)))
        if self.flat_values:  # Equal names would otherwise keep the table's order, which may be that of its numbers.
            folders = [containers[row] for row in np.frombuffer(self.records, RECORD)["container"].tolist()]
            order.sort(key=folders.__getitem__)
        order.sort(key=names.__getitem__)
        return [names[place] for place in order], np.array(order)


def build_index(entries: Iterable[Entry]) -> Index:
    """Sort the entries by group and then name, so that their order depends on neither layout nor file system."""
    by_label, containers = _group_entries(entries)
    # Labels are numbers only if a label file gave them. A folder that is called 7 is just a name.
    numbered = all(is_number(label) and None not in group.hints for label, group in by_label.items())
    label_of = _name_numbered_classes(by_label) if numbered else {label: label for label in by_label}
    group_names = sorted(label_of, key=int) if all(map(is_number, label_of)) else sorted(label_of)
    has_split_groups = any(group.split_groups for group in by_label.values())

    packed = {column: bytearray() for column in _ARRAYS}
    for row, group_name in enumerate(group_names):
        group = by_label.pop(label_of[group_name])
        names, order = group.sort(containers)
        packed["name_ends"] += (len(packed["names"]) + np.fromiter(map(len, names), np.int64).cumsum()).tobytes()
        packed["names"] += b"".join(names)
        packed["group_rows"] += np.int32(row).tobytes() * len(names)
        if has_split_groups:
            group.split_groups.extend([0] * (len(names) - len(group.split_groups)))
        for column in ("records", "captions", "flat_values", "split_groups"):
            if unsorted := getattr(group, column):
                packed[column] += np.frombuffer(unsorted, np.uint8).reshape(len(names), -1).take(order, 0).tobytes()
    arrays = {column: np.frombuffer(packed[column], dtype) for column, dtype in _ARRAYS.items()}
    numbers = [int(label_of[name]) for name in group_names] if numbered else None
    return Index(list(map(from_stored_name, group_names)), numbers, containers, **arrays)


def _group_entries(entries: Iterable[Entry]) -> tuple[dict[str, _GroupEntries], list[str]]:
    """Return the entries under each group's `stored_name`, and the containers that they name."""
    containers: dict[str, int] = {}
    by_spelling: dict[tuple[Group, bool], _GroupEntries] = {}
    by_label: dict[str, _GroupEntries] = defaultdict(_GroupEntries)
    for label, name, container, kind, offset, size, hint, caption, split_group in entries:
        values = None
        if isinstance(label, list):
            values, label, hint = label, hint or "", None
        if (group := by_spelling.get((label, hint is None))) is None:
            text = stored_name(label)
            # In a label file, 007 is 7.
            spelling = str(int(text)) if hint is not None and is_number(text) else canonical(text)
            group = by_spelling[label, hint is None] = by_label[spelling]
        group.names += name_bytes(name) + b"\0"
        group.records += _pack_record(containers.setdefault(container, len(containers)), kind, offset, size)
        if caption is not None:
            group.captions += _pack_caption(*caption)
        if split_group:
            without = len(group.records) // RECORD.itemsize - len(group.split_groups) - 1
            group.split_groups.extend([0] * without + [split_group])
        if values:
            group.flat_values.extend(values)
        if len(group.hints) < 2:
            group.hints.add(hint)
    return by_label, list(containers)


def _name_numbered_classes(by_label: dict[str, _GroupEntries]) -> dict[str, str]:
    """Map each class's name to its number. The paths give the names if each number has a folder or wnid to itself."""
    hints = {label: canonical(str(min(group.hints, key=str))) for label, group in by_label.items()}
    one_to_one = all(len(group.hints) == 1 for group in by_label.values()) and len(set(hints.values())) == len(hints)
    # With a single class, its folder may be any folder, such as `images`. Only a wnid is then sure to be a name.
    are_names = all(
        hint and not is_number(hint) and (len(hints) > 1 or WNID.fullmatch(hint)) for hint in hints.values()
    )
    return {hints[label] if one_to_one and are_names else label: label for label in by_label}


class IndexFile:
    """A mapped index. It is pickled as its path, so that spawned workers map the same pages instead of copying them."""

    def __init__(self, path: Path, checksum: int | None = None) -> None:
        self.path = path
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)  # It lasts as long as the map, and keeps the index from being pruned.
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        length, self.checksum = struct.unpack("<2Q", mapped[-16:])
        if checksum not in (None, self.checksum):
            raise DataError("The data changed while this run was starting. Start it again.")
        header = json.loads(mapped[-16 - length : -16])
        arrays = {name: np.frombuffer(mapped, dtype, *header["arrays"][name]) for name, dtype in _ARRAYS.items()}
        groups = [group if isinstance(group, str) else tuple(group) for group in header["groups"]]
        self.index = Index(groups, header["numbers"], header["containers"], **arrays)
        self.scan = Scan(**header["scan"] | {"doubts": [Doubt(*doubt) for doubt in header["scan"]["doubts"]]})
        self.fingerprint: str = header["fingerprint"]
        self.host: str = header["host"]

    def is_current(self) -> bool:
        return all(stamp_of(watched) == stamp for watched, stamp in self.scan.stamps.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFile, (self.path, self.checksum)


def _write(path: Path, index: Index, scan: Scan) -> None:
    header: dict[str, Any] = {"groups": index.groups, "numbers": index.numbers, "containers": index.containers}
    header |= {"scan": vars(scan), "fingerprint": index.fingerprint(), "host": socket.gethostname(), "arrays": {}}
    pieces: list[Any] = []
    for name in _ARRAYS:
        column = getattr(index, name)
        header["arrays"][name] = [len(column), sum(map(len, pieces))]
        pieces += [column.view(np.uint8).data, bytes(-column.nbytes % 8)]
    text, checksum = json.dumps(header).encode(), 0
    with atomic_write(path) as file:
        for piece in (*pieces, text, _WORD.pack(len(text))):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_WORD.pack(checksum))


def index_path(origin: Path, key: str) -> Path:
    """Return where the cache keeps an index of `origin`. Only the last part of its name depends on `key`."""
    of_origin, of_key = (hashlib.sha256(name_bytes(text)).hexdigest() for text in (str(origin), key))
    return cache_folder() / f"index-{VERSION}-{of_origin[:12]}-{of_key[:24]}"


def open_index(path: Path) -> IndexFile | None:
    """Open a cached index, unless it is missing, damaged or out of date."""
    with suppress(FileNotFoundError):  # Another job may prune it at any moment.
        if _is_intact(path) and (cached := IndexFile(path)).is_current():
            with suppress(OSError):  # The cache may be read-only.
                _use_marker(path).touch()
            return cached
    return None


def _is_intact(path: Path) -> bool:
    with open(path, "rb") as file:
        checksum, left = 0, os.fstat(file.fileno()).st_size - _WORD.size
        while left > 0 and (block := file.read(min(left, 1 << 20))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        return checksum != 0 and file.read() == _WORD.pack(checksum)


def cached_index(path: Path, build: Callable[[Scan], Index], rebuild: bool = False) -> IndexFile:
    """Open the index at `path`. The first process to find it missing, damaged or stale builds it; the others wait."""
    if not rebuild and (cached := open_index(path)):
        return cached
    with writing_to_cache(path):
        if not rebuild and (cached := open_index(path)):
            return cached
        if path.exists() and not rebuild:
            log.info("The cached index is out of date or damaged: building it again")
        scan = Scan()
        _write(path, build(scan), scan)
        built = IndexFile(path)
    _prune(built)
    return built


def _prune(new: IndexFile) -> None:
    """Delete the indexes that are long unused, and this machine's outdated ones of the same data as the `new` one."""
    same_origin, oldest_kept = new.path.name.rpartition("-")[0], time.time() - KEPT_DAYS * 86400
    for entry in list(os.scandir(new.path.parent)):
        if not entry.name.startswith("index-") or entry.name.endswith(".lock"):
            continue
        with suppress(OSError, ValueError, KeyError, struct.error):  # It may be in use, damaged or just deleted.
            is_unused = entry.stat().st_mtime < oldest_kept and _last_use(Path(entry)) < oldest_kept
            if is_unused or (entry.name.startswith(same_origin) and _is_outdated_here(IndexFile(Path(entry)))):
                _delete_unless_open(Path(entry))


def _is_outdated_here(file: IndexFile) -> bool:
    # Another machine's index may be of its own copy of the data, at the same path.
    return file.host == socket.gethostname() and not file.is_current()


def _delete_unless_open(path: Path) -> None:
    with open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for each in (path, _use_marker(path), *path.parent.glob(f"aspects-{path.name}-*")):
            each.unlink(missing_ok=True)


def _use_marker(path: Path) -> Path:
    """Return the file whose time is that of the index's last use. Touching the index would outdate derived ones."""
    return path.with_name(f"{path.name}.lock")


def _last_use(path: Path) -> float:
    return _use_marker(path).stat().st_mtime if _use_marker(path).exists() else 0
