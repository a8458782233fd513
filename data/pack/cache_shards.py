"""The files of the decoded cache. A shard is written once. Its index says what each of its images was decoded from."""

import uuid
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vitkiln.utils.errors import DataError, VitkilnError
from vitkiln.utils.files import atomic_write

from ..datasets.images import ImageDataset
from ..sources.copies import unreadable_copy
from ..sources.identity import Identities, content_keys, id_and_checksum
from ..sources.reading import is_images_fault
from .shards import Conversion

# `key` is the original's, from `content_keys`.
ENTRY = np.dtype([("key", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("sum", "<u8")])
Entries = NDArray[Any]


def checksum(stored: bytes) -> int:
    """A sum of 64-bit words. It runs for every image that is loaded, and is many times faster than a CRC."""
    words = np.frombuffer(stored, "<u8", len(stored) // 8)
    return (int(words.sum()) + int.from_bytes(stored[words.nbytes :], "little") + len(stored)) % 2**64


@dataclass(frozen=True)
class Decoder:
    dataset: ImageDataset
    convert: Conversion

    def __call__(self, image: int) -> tuple[bytes, int]:
        """The copy, and the source's checksum. An unreadable image leaves a placeholder that fails to load."""
        encoded = b""
        try:
            encoded = self.dataset.raw(image)
            return self.convert(encoded), id_and_checksum(encoded)[1]
        except DataError as error:
            if not is_images_fault(error):
                raise
            cause = str(error).removeprefix(f"Cannot read {self.dataset.name(image)}: ").removesuffix(".")
            return unreadable_copy(cause), id_and_checksum(encoded)[1]


@dataclass(frozen=True)
class ShardMaker(Dataset[Any]):
    """A job for the workers: writes a new shard of the given images, and returns the error that stopped it, if any."""

    decode: Decoder
    folder: Path

    def __getitem__(self, job: tuple[Sequence[int], Identities]) -> Exception | None:
        (images, originals), entries = job, np.zeros(len(job[0]), ENTRY)
        entries["key"] = content_keys(originals)
        path = self.folder / f"{uuid.uuid4().hex}.pixels"
        try:
            with atomic_write(path) as file:
                for image, entry, original in zip(self.decode.dataset.fetched(images), entries, originals, strict=True):
                    stored, source = self.decode(image)
                    if source != original["checksum"]:
                        raise DataError(f"{self.decode.dataset.name(image)} changed while this run was starting.")
                    entry["offset"], entry["size"], entry["sum"] = file.tell(), file.write(stored), checksum(stored)
            write_index(path, entries)
        except (VitkilnError, OSError) as error:
            return error
        return None


def write_index(shard: Path, entries: Entries) -> None:
    """It ends with the shard's time of change, and a CRC-32 of all that."""
    contents = entries.tobytes() + shard.stat().st_ctime_ns.to_bytes(8, "little")
    with atomic_write(shard.with_suffix(".index")) as file:
        file.write(contents + zlib.crc32(contents).to_bytes(4, "little"))


def read_index(shard: Path) -> tuple[Entries, bool] | None:
    """The entries, and whether the shard has been written to since. None if either is missing or cut short."""
    try:
        contents, status = shard.with_suffix(".index").read_bytes(), shard.stat()
    except FileNotFoundError:
        return None
    if len(contents) <= 12 or zlib.crc32(contents[:-4]) != int.from_bytes(contents[-4:], "little"):
        return None
    entries = np.frombuffer(contents[:-12], ENTRY).copy()
    is_touched = int.from_bytes(contents[-12:-4], "little") != status.st_ctime_ns
    return (entries, is_touched) if entries["size"].sum() == status.st_size else None
