"""The index cache: one memory-mapped file per split, which all processes on a machine share.

A file is the arrays (each padded to 8 bytes), a JSON header, the header's length and a CRC-32 of all that.
"""

import hashlib
import json
import mmap
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log

from .entries import Found, Scan, name_bytes, stamp_of
from .index import CAPTION, RECORD, Index

VERSION = 6  # Part of the file's name. Raise it when the format, or what a layout lists, changes.

_ARRAYS: dict[str, Any] = {
    "name_ends": "<i8",
    "split_groups": "<i8",
    "group_rows": "<i4",
    "flat_values": "<f4",
    "records": RECORD,
    "names": "u1",
    "captions": CAPTION,
}
_WORD = struct.Struct("<Q")


class IndexFile:
    """A mapped index. It is pickled as its path, so that spawned workers map the same pages instead of copying them."""

    def __init__(self, path: Path, checksum: int | None = None) -> None:
        self.path = path
        with open(path, "rb") as file:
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
        self.found: Found = header["found"]

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexFile, (self.path, self.checksum)


def cached_index(key: str, build: Callable[[Scan], Index], rebuild: bool = False) -> IndexFile:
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
        _write(path, build(scan), scan)
        return IndexFile(path)


def index_if_cached(key: str) -> IndexFile | None:
    return _open_if_good(_path_of(key))


def _path_of(key: str) -> Path:
    return cache_folder() / f"index-{VERSION}-{hashlib.sha256(name_bytes(key)).hexdigest()[:24]}"


def _open_if_good(path: Path) -> IndexFile | None:
    if not path.exists():
        return None
    with open(path, "rb") as file:
        checksum, left = 0, os.fstat(file.fileno()).st_size - _WORD.size
        while left > 0 and (block := file.read(min(left, 1 << 20))):
            checksum, left = zlib.crc32(block, checksum), left - len(block)
        if not checksum or file.read() != _WORD.pack(checksum):
            return None
    cached = IndexFile(path)
    return cached if all(stamp_of(watched) == stamp for watched, stamp in cached.stamps.items()) else None


def _write(path: Path, index: Index, scan: Scan) -> None:
    pieces: list[Any] = []
    places, offset = {}, 0
    for name in _ARRAYS:
        array = getattr(index, name)
        places[name] = [len(array), offset]
        pieces += [array.view(np.uint8).data, bytes(-array.nbytes % 8)]
        offset += array.nbytes + len(pieces[-1])
    facts = {"groups": index.groups, "numbers": index.numbers, "containers": index.containers}
    scanned = {"stamps": scan.stamps, "skipped": scan.skipped, "notes": scan.notes, "found": scan.found}
    header = json.dumps({**facts, **scanned, "fingerprint": index.fingerprint(), "arrays": places}).encode()
    checksum = 0
    with atomic_write(path) as file:
        for piece in (*pieces, header, _WORD.pack(len(header))):
            file.write(piece)
            checksum = zlib.crc32(piece, checksum)
        file.write(_WORD.pack(checksum))
