"""The images of a store, and which image of today's data each of them is.

A store numbers its images in the order in which they were added, and knows them by their contents, without labels.
"""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import Draws

from ..datasets.contents import CONTENT, NO_MATCH, Contents, contents_of, match_contents, read_contents, stamps_of
from ..datasets.images import ImageDataset

IMAGES_CHECKED_AT_START = 2048

# For each image of the store, its index in a data set, or `NO_MATCH` if it is not live there.
Match = NDArray[np.int32]


class Growth(NamedTuple):
    match: Match
    kept: int
    added: int
    dropped: int


def list_path(folder: Path, number: int) -> Path:
    return folder / f"images_{number}.list"


class StoredImages:
    def __init__(self, folder: Path, first_fingerprint: str) -> None:
        """`first_fingerprint` is that of the data that the store began with."""
        self._folder, self._first_fingerprint = folder, first_fingerprint
        self._paths = list(itertools.takewhile(Path.exists, (list_path(folder, n) for n in itertools.count())))
        self._lists = [read_array(path, CONTENT, checked=False) for path in self._paths]

    def __len__(self) -> int:
        return sum(map(len, self._lists))

    def match(self, dataset: ImageDataset, count: int) -> Match:
        """Only the first `count` images can be live.

        If this list of names and labels was matched before, only a sample of its files is looked at. Each other image
        is compared with its record when it is used.
        """
        if count > len(self):
            raise DataError(f"{list_path(self._folder, len(self._lists))} is missing. Restore it, or save a new store.")
        identity = (dataset.source.cache_key, count, [rows[-8:].tobytes() for rows in self._lists], self._folder)
        cached = cache_folder() / f"match-1-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"
        match = self._earlier_match(dataset, count, cached)
        if match is None:
            with writing_to_cache(cached):
                match = self._earlier_match(dataset, count, cached)  # Another rank may have just made it.
                if match is None:
                    stored = self._all()
                    write_array(cached, match := match_contents(stored[:count], contents_of(dataset, [stored])))
        return _padded(match, len(self))

    def _earlier_match(self, dataset: ImageDataset, count: int, cached: Path) -> Match | None:
        candidates = (match[:count] for match in self._candidates(dataset, cached))
        return next((match for match in candidates if self._holds(match, dataset)), None)

    def _candidates(self, dataset: ImageDataset, cached: Path) -> Iterator[Match]:
        with suppress(FileNotFoundError, DataError):
            yield read_array(self._match_path(dataset), "<i4")
        if dataset.fingerprint == self._first_fingerprint:
            yield np.arange(len(dataset), dtype=np.int32)
        with suppress(FileNotFoundError, DataError):
            yield read_array(cached, "<i4")

    def _holds(self, match: Match, dataset: ImageDataset) -> bool:
        numbers = np.arange(min(len(match), IMAGES_CHECKED_AT_START))
        if len(numbers) < len(match):
            numbers = np.unique(Draws("stored images").words(len(numbers)) % np.uint64(len(match))).astype(np.int64)
        numbers = numbers[match[numbers] != NO_MATCH]
        ids, stored = match[numbers].astype(np.int64), self._rows(numbers)
        stamps = stamps_of(dataset.source, ids)
        is_touched = stamps != stored["stamp"]
        checksums = read_contents(dataset, ids[is_touched], stamps[is_touched])["checksum"]
        # Training reports a file that cannot be read, or tolerates it under DATA.MAX_BAD_IMAGES.
        return bool(((checksums == stored["checksum"][is_touched]) | (checksums == 0)).all())

    def _rows(self, numbers: NDArray[np.int64]) -> Contents:
        """For rising `numbers`. Reading each by itself keeps the pages around it out of this process's memory."""
        rows, first = bytearray(), 0
        for path, listed in zip(self._paths, self._lists, strict=True):
            with open(path, "rb", 0) as file:
                for number in numbers[(first <= numbers) & (numbers < first + len(listed))].tolist():
                    file.seek((number - first) * CONTENT.itemsize)
                    rows += file.read(CONTENT.itemsize)
            first += len(listed)
        return np.frombuffer(rows, CONTENT)

    def _all(self) -> Contents:
        return np.concatenate([read_array(path, CONTENT) for path in self._paths])

    def take_in(self, dataset: ImageDataset, writes: bool) -> Growth:
        """Looks at every file, and lists the new images. To write, the caller must hold the store's lock."""
        stored = self._all()
        contents = contents_of(dataset, [stored])
        match = match_contents(stored, contents)
        is_new = np.ones(len(dataset), bool)
        is_new[match[match != NO_MATCH]] = False
        dropped = int((self._were_live() & (match == NO_MATCH)).sum())
        match = np.append(match, np.flatnonzero(is_new).astype(np.int32))

        if writes and is_new.any():
            write_array(list_path(self._folder, len(self._lists)), contents[is_new])
        is_as_begun = dataset.fingerprint == self._first_fingerprint and np.array_equal(match, np.arange(len(dataset)))
        if writes and (not is_as_begun or any(self._folder.glob("data_*.match"))):
            write_array(self._match_path(dataset), match)
        return Growth(match, len(dataset) - int(is_new.sum()), int(is_new.sum()), dropped)

    def _were_live(self) -> NDArray[np.bool_]:
        """When `save-logits` last ran."""
        with suppress(ValueError, DataError):
            newest = max(self._folder.glob("data_*.match"), key=lambda path: path.stat().st_mtime_ns)
            return np.asarray(_padded(read_array(newest, "<i4")[: len(self)], len(self)) != NO_MATCH)
        return np.ones(len(self), bool)

    def _match_path(self, dataset: ImageDataset) -> Path:
        return self._folder / f"data_{dataset.fingerprint}.match"


def _padded(match: Match, length: int) -> Match:
    return match if len(match) == length else np.pad(match, (0, length - len(match)), constant_values=NO_MATCH)
