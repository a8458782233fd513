"""Reading encoded images through an index."""

import hashlib
import os
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import DataError
from .index import FILE, Index


class Source:
    """One split: a length, `read(i)`, classes and names. It holds no file position, so any process may read."""

    def __init__(self, origin: Path, index: Index) -> None:
        self.origin, self.index = origin, index

    def __len__(self) -> int:
        return len(self.index.records)

    @property
    def classes(self) -> list[str]:
        return self.index.classes

    @property
    def class_numbers(self) -> NDArray[np.int32]:
        """Each image's place in `classes`."""
        return self.index.class_numbers

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every image's class, name and size. It stays the same when the data is moved or repacked."""
        digest = hashlib.sha256(os.fsencode("\0".join(self.classes)))
        for array in (self.class_numbers, self.index.name_ends, self.index.names, self.index.records["size"]):
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:16]

    def location(self, index: int) -> str:
        container, _, _, kind = self.index.records[index].item()
        path, name = self.index.containers[container], self.index.name(index)
        if kind == FILE:
            return os.path.join(path, name)
        return f"{self.classes[self.class_numbers[index]]}/{name} in {path}"

    def read(self, index: int) -> bytes:
        container, offset, size, kind = self.index.records[index].item()
        if kind == FILE:
            with open(self.location(index), "rb", buffering=0) as file:
                return file.readall()
        with open(self.index.containers[container], "rb", buffering=0) as file:
            encoded = os.pread(file.fileno(), size, offset)
        if len(encoded) < size:
            raise DataError("the archive ends inside it")
        return encoded
