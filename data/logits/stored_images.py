"""The images of a store, and which image of today's data each of them is.

A store numbers its images in the order in which they were added, and knows them by their contents, without labels.
"""

import hashlib
import itertools
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.arrays import array_length, read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of

from ..datasets.images import ImageDataset
from ..migrations.files import upgraded_list
from ..sources.identity import MOST_READ, NO_MATCH, Identities, differ, match_images, with_ids
from ..sources.index import IDENTITY

# For each image of the store, its index in a data set, or `NO_MATCH` if it is not live there.
Match = NDArray[np.int32]


class Growth(NamedTuple):
    match: Match
    kept: int
    added: int
    dropped: int


def list_path(folder: Path, number: int) -> Path:
    return upgraded_list(folder / f"images_{number}.ids")


def read_ids(dataset: ImageDataset) -> Identities:
    """Of every image as it is now, however large the data set is."""
    return with_ids(dataset.source, reads=True, renews=True).identities


class StoredImages:
    def __init__(self, folder: Path, first_fingerprint: str) -> None:
        """`first_fingerprint` is that of the data that the store began with."""
        self._folder, self._first_fingerprint = folder, first_fingerprint
        self._paths = list(itertools.takewhile(Path.exists, (list_path(folder, n) for n in itertools.count())))

    def __len__(self) -> int:
        return sum(array_length(path, IDENTITY) for path in self._paths)

    def match(self, dataset: ImageDataset, count: int) -> Match:
        """Only the first `count` images can be live.

        A large or remote data set is not read if `save-logits` has seen its names and labels. Each of its images is
        still compared with its record when it is used.
        """
        if count > len(self):
            raise DataError(f"{list_path(self._folder, len(self._paths))} is missing. Restore it, or save a new store.")
        match = self._known_match(dataset)
        if match is not None and len(dataset) <= MOST_READ:
            live, images = (
                np.flatnonzero(match != NO_MATCH),
                with_ids(dataset.source, not dataset.source.makes_requests),
            )
            match = None if differ(self._all()[live], images.identities[match[live]]).any() else match
        if match is None:
            source = with_ids(dataset.source, reads=True)
            identity = (source.cache_key, count, [(path, stamp_of(path)) for path in self._paths])
            cached = cache_folder() / f"match-2-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"
            with writing_to_cache(cached):
                with suppress(FileNotFoundError, DataError):
                    match = read_array(cached, "<i4")
                if match is None:
                    write_array(cached, match := match_images(self._all()[:count], source.identities))
        return _padded(match[:count], len(self))

    def _known_match(self, dataset: ImageDataset) -> Match | None:
        with suppress(FileNotFoundError, DataError):
            return read_array(self._match_path(dataset), "<i4")[: len(self)]
        return np.arange(len(dataset), dtype=np.int32) if dataset.fingerprint == self._first_fingerprint else None

    def _all(self) -> Identities:
        return np.concatenate([read_array(path, IDENTITY) for path in self._paths])

    def take_in(self, dataset: ImageDataset, images: Identities, writes: bool) -> Growth:
        """List those of the data set's `images` that are new. To write, the caller must hold the store's lock."""
        match = match_images(self._all(), images)
        is_new = np.ones(len(dataset), bool)
        is_new[match[match != NO_MATCH]] = False
        dropped = int((self._were_live() & (match == NO_MATCH)).sum())
        match = np.append(match, np.flatnonzero(is_new).astype(np.int32))

        if writes and is_new.any():
            write_array(list_path(self._folder, len(self._paths)), images[is_new])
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
