"""The index cache: one memory-mapped file per split, which all processes on a machine share.

A file is the arrays (each padded to 8 bytes), a JSON header, the header's length and a CRC-32 of all that.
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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.data.sources.entries import DetectedSchema, Doubt, Scan, name_bytes
from vitkiln.data.sources.index import CAPTION, IDENTITY, RECORD, Index
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, stamp_of
from vitkiln.utils.log import log

VERSION = 8  # Part of the file's name. Raise it when the format, or what a layout lists, changes.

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
_KEPT_DAYS = 30
_WORD = struct.Struct("<Q")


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
        self.fingerprint: str = header["fingerprint"]
        self.stamps: dict[str, list[int] | None] = header["stamps"]
        self.skipped: dict[str, int] = header["skipped"]
        self.notes: list[tuple[int, str]] = header["notes"]
        self.doubts = [Doubt(*doubt) for doubt in header["doubts"]]
        self.found: DetectedSchema = header["found"]
        self.subject: str = header["subject"]

    def is_current(self) -> bool:
        return all(stamp_of(watched) == stamp for watched, stamp in self.stamps.items())

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFile, (self.path, self.checksum)


def cached_index(key: str, build: Callable[[Scan], Index], origin: Path, rebuild: bool = False) -> IndexFile:
    """The index for `key`. The first process to find it missing, damaged or stale builds it; the others wait."""
    path = _path_of(key)
    if not rebuild and (cached := _open_if_good(path)):
        return cached
    with writing_to_cache(path):
        if not rebuild and (cached := _open_if_good(path)):
            return cached
        if path.exists() and not rebuild:
            log.info("The cached index is out of date or damaged: building it again")
        scan = Scan()
        subject = f"{socket.gethostname()} {origin}"
        _write(path, build(scan), scan, subject)
        built = IndexFile(path)
    _prune(subject)
    return built


def _prune(subject: str) -> None:
    """Deletes the indexes that no job has open, if they are long unused, or out of date for this machine's data."""
    for path in cache_folder().glob("index-*[0-9a-f]"):
        with suppress(OSError, ValueError, KeyError, struct.error):
            is_old = time.time() - max(path.stat().st_mtime, _last_use(path)) > _KEPT_DAYS * 86400
            if is_old or (path.name.startswith(f"index-{VERSION}-") and _is_outdated(IndexFile(path), subject)):
                with open(path, "r+b") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    for each in (path, _lock_of(path), *path.parent.glob(f"aspects-{path.name}-*")):
                        each.unlink(missing_ok=True)


def _is_outdated(file: IndexFile, subject: str) -> bool:
    return file.subject == subject and not file.is_current()


def _lock_of(path: Path) -> Path:
    """Its time is that of the index's last use. Touching the index itself would outdate those derived from it."""
    return path.with_name(f"{path.name}.lock")


def _last_use(path: Path) -> float:
    return _lock_of(path).stat().st_mtime if _lock_of(path).exists() else 0


def index_if_cached(key: str) -> IndexFile | None:
    return _open_if_good(_path_of(key))


def _path_of(key: str) -> Path:
    return cache_folder() / f"index-{VERSION}-{hashlib.sha256(name_bytes(key)).hexdigest()[:24]}"


def _open_if_good(path: Path) -> IndexFile | None:
    try:
        return _open_checked(path)
    except FileNotFoundError:  # It may have been pruned this moment.
        return None


def _open_checked(path: Path) -> IndexFile | None:
    with open(path, "rb") as file:
        checksum, left = 0, os.fstat(file.fileno()).st_size - _WORD.size
        while left > 0 and (block := file.read(min(left, 1 << 20))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        if not checksum or file.read() != _WORD.pack(checksum):
            return None
    if not (cached := IndexFile(path)).is_current():
        return None
    with suppress(OSError):  # The cache may be read-only.
        _lock_of(path).touch()
    return cached


def _write(path: Path, index: Index, scan: Scan, subject: str) -> None:
    pieces: list[Any] = []
    places, offset = {}, 0
    for name in _ARRAYS:
        array = getattr(index, name)
        places[name] = [len(array), offset]
        pieces += [array.view(np.uint8).data, bytes(-array.nbytes % 8)]
        offset += array.nbytes + len(pieces[-1])
    facts = {"groups": index.groups, "numbers": index.numbers, "containers": index.containers}
    scanned = {name: getattr(scan, name) for name in ("stamps", "skipped", "notes", "doubts", "found")}
    header = json.dumps(
        {**facts, **scanned, "subject": subject, "fingerprint": index.fingerprint(), "arrays": places}
    ).encode()
    checksum = 0
    with atomic_write(path) as file:
        for piece in (*pieces, header, _WORD.pack(len(header))):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_WORD.pack(checksum))
