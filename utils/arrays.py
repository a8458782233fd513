"""Files that hold one flat array, followed by the CRC-32 of its bytes."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write

_CHECKSUM_BYTES = 4


def write_array(path: Path, values: NDArray[Any]) -> None:
    """Write a flat array, followed by the CRC-32 of its bytes."""
    contents = np.ascontiguousarray(values).view(np.uint8).data
    with atomic_write(path) as file:
        file.write(contents)
        file.write(zlib.crc32(contents).to_bytes(_CHECKSUM_BYTES, "little"))


def array_length(path: Path, dtype: DTypeLike) -> int:
    """Return the length of the array that `write_array` wrote, without reading it."""
    return max(0, path.stat().st_size - _CHECKSUM_BYTES) // np.dtype(dtype).itemsize


def read_array(path: Path, dtype: DTypeLike, checked: bool = True) -> NDArray[Any]:
    """Map the array that `write_array` wrote. Unless it is `checked`, only the parts that are used are read."""
    if path.stat().st_size == array_length(path, dtype) * np.dtype(dtype).itemsize + _CHECKSUM_BYTES:
        contents, checksum = np.split(np.asarray(np.memmap(path, np.uint8, "r")), [-_CHECKSUM_BYTES])
        if not checked or zlib.crc32(contents.data) == int.from_bytes(checksum.tobytes(), "little"):
            return contents.view(dtype)
    raise DataError(f"{path} is damaged. Restore it, or save another store.")
