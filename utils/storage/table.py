"""The size and ETag of every object under a prefix, in a file that all processes map."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.utils.files import atomic_write, sha256_of
from vitkiln.utils.storage.client import Object


def _hash(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(os.fsencode(key), digest_size=8).digest(), "little")


class ObjectTable:
    """Its file is named for its contents. So a job keeps the versions that it began with, whatever is listed later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            count, width = np.fromfile(file, "<i8", 2).tolist()
        mapped = np.asarray(np.memmap(path, np.uint8, "r"))
        self._hashes, self._sizes = (mapped[16 + 8 * count * n :][: 8 * count].view("<u8") for n in (0, 1))
        self._etags = mapped[16 + 16 * count :].view(f"S{width}")

    @staticmethod
    def is_intact(path: Path) -> bool:
        return path.is_file() and sha256_of(path)[:24] == path.stem

    @classmethod
    def write(cls, folder: Path, objects: Sequence[Object]) -> "ObjectTable":
        hashes = np.array([_hash(each.key) for each in objects], "<u8")
        order = hashes.argsort()
        sizes, etags = np.array([each.size for each in objects], "<u8"), np.array([each.etag for each in objects], "S")
        header = np.array([len(objects), etags.itemsize], "<i8")
        contents = b"".join(part.tobytes() for part in (header, hashes[order], sizes[order], etags[order]))
        if not cls.is_intact(path := folder / f"{hashlib.sha256(contents).hexdigest()[:24]}.table"):
            with atomic_write(path) as file:
                file.write(contents)
        return cls(path)

    def find(self, key: str) -> Object | None:
        row = int(self._hashes.searchsorted(wanted := np.uint64(_hash(key))))
        if row == len(self._hashes) or self._hashes[row] != wanted:
            return None
        return Object(key, int(self._sizes[row]), self._etags[row].decode())

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectTable, (self.path,)
