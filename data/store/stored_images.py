"""The images of a store, and which image of today's data each of them is.

A store numbers its images in the order in which they were added, and knows them by their contents, without labels.
"""

import hashlib
import itertools
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.migrations.files import upgraded_list, whole_match
from vitkiln.data.sources.identity import MOST_READ, NO_MATCH, Identities, differ, match_images, pair_up, with_ids
from vitkiln.data.sources.index import IDENTITY
from vitkiln.utils.arrays import array_length, read_array, write_array
from vitkiln.utils.cache import cached_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, stamp_of

# For each image of the store, its index in a data set, or `NO_MATCH` if the data set lacks it.
Match = NDArray[np.int32]
_CHANGE = np.dtype([("is_present", "?"), ("step", "<i4")])  # See `save_match`.


class DataChanges(NamedTuple):
    """How the data differs from what the store last saw."""

    match: Match
    kept: int
    added: int
    dropped: int


def list_path(folder: Path, number: int) -> Path:
    """Return the file that lists the store's first images, or those that a later job added."""
    return upgraded_list(folder / f"images_{number}.ids")


def read_ids(dataset: ImageDataset) -> Identities:
    """Return the identity of every image as it is now, however large the data set is."""
    return with_ids(dataset.source, reads=True, renews=True).identities


class StoredImages:
    """The lists of a store's images, and the matches that `save-logits` has left beside them."""

    def __init__(self, folder: Path, first_fingerprint: str) -> None:
        """`first_fingerprint` is that of the data that the store began with."""
        self._folder, self._first_fingerprint = folder, first_fingerprint
        self._paths = list(itertools.takewhile(Path.exists, (list_path(folder, n) for n in itertools.count())))

    def __len__(self) -> int:
        return sum(array_length(path, IDENTITY) for path in self._paths)

    def _identities(self) -> Identities:
        return np.concatenate([read_array(path, IDENTITY) for path in self._paths])

    def match(self, dataset: ImageDataset, count: int) -> Match:
        """Find the store's first `count` images in the data set.

        A large or remote data set is not read if `save-logits` has seen its names and labels. Each of its images is
        still compared with its record when it is used.
        """
        if count > len(self):
            raise DataError(f"{list_path(self._folder, len(self._paths))} is missing. Restore it, or save a new store.")
        match = self._saved_match(dataset)
        if match is None or (len(dataset) <= MOST_READ and self._has_edited_images(dataset, match)):
            source = with_ids(dataset.source, reads=True)
            key = (source.cache_key, count, [(path, stamp_of(path)) for path in self._paths])
            match = _cached(key, lambda: match_images(self._identities()[:count], source.identities))
        return padded(match[:count], len(self))

    def _has_edited_images(self, dataset: ImageDataset, match: Match) -> bool:
        present = np.flatnonzero(match != NO_MATCH)
        today = with_ids(dataset.source, reads=not dataset.source.makes_requests).identities
        return bool(differ(self._identities()[present], today[match[present]]).any())

    def add(self, dataset: ImageDataset, images: Identities, writes: bool) -> DataChanges:
        """List those of the data set's `images` that are new. To write, the caller must hold the store's lock."""
        match = match_images(self._identities(), images)
        new = np.delete(np.arange(len(dataset), dtype=np.int32), match[match != NO_MATCH])
        dropped = np.count_nonzero(self._were_present() & (match == NO_MATCH))
        match = np.append(match, new)
        if writes and len(new):
            self._paths.append(list_path(self._folder, len(self._paths)))
            write_array(self._paths[-1], images[new])
        is_as_begun = dataset.fingerprint == self._first_fingerprint and np.array_equal(match, np.arange(len(dataset)))
        if writes and (not is_as_begun or any(self._folder.glob("*.match"))):
            self.save_match(dataset, match)
        return DataChanges(match, len(dataset) - len(new), len(new), int(dropped))

    def _were_present(self) -> NDArray[np.bool_]:
        """Return which images the data had when `save-logits` last ran."""
        were_present = np.ones(len(self), bool)
        with suppress(DataError):
            if paths := sorted(self._folder.glob("changes_*.match"), key=lambda path: path.stat().st_mtime_ns):
                were_present = _read_changes(paths[-1])[1]["is_present"]
            elif (match := whole_match(self._folder)) is not None:
                were_present = match != NO_MATCH
        return padded(were_present[: len(self)], len(self), False)

    def save_match(self, dataset: ImageDataset, match: Match) -> None:
        """Save how `match` differs from a match by the images' paths. That is mostly zeros, which compress away."""
        changes = np.empty(len(match), _CHANGE)
        changes["is_present"] = match != NO_MATCH
        changes["step"] = np.diff(match - self._match_by_path(dataset, changes["is_present"]), prepend=0)
        with atomic_write(self._match_path(dataset)) as file:
            file.write(zlib.compress(zlib.crc32(match.tobytes()).to_bytes(4, "little") + changes.tobytes()))

    def _saved_match(self, dataset: ImageDataset) -> Match | None:
        """Return the match for data with these names and labels, if the store knows it."""
        with suppress(DataError):
            if (path := self._match_path(dataset)).exists():
                key = (dataset.source.cache_key, path, stamp_of(path))
                return _cached(key, lambda: self._read_match(dataset))[: len(self)]
            if (match := whole_match(self._folder, dataset.fingerprint)) is not None:
                return match[: len(self)]
        return np.arange(len(dataset), dtype=np.int32) if dataset.fingerprint == self._first_fingerprint else None

    def _read_match(self, dataset: ImageDataset) -> Match:
        checksum, changes = _read_changes(self._match_path(dataset))
        if len(changes) <= len(self):
            match = self._match_by_path(dataset, changes["is_present"])
            match += changes["step"].cumsum(dtype=np.int32)
            if zlib.crc32(match.tobytes()) == checksum:
                return match
        raise DataError(f"{self._match_path(dataset)} was written for other paths.")

    def _match_by_path(self, dataset: ImageDataset, is_present: NDArray[np.bool_]) -> Match:
        match, present = np.full(len(is_present), NO_MATCH, np.int32), np.flatnonzero(is_present)
        names = with_ids(dataset.source, reads=False).identities["name"]
        match[present] = pair_up(self._identities()["name"][present], names)
        return match

    def _match_path(self, dataset: ImageDataset) -> Path:
        return self._folder / f"changes_{dataset.fingerprint}.match"


def padded(values: NDArray[Any], length: int, fill: int = NO_MATCH) -> NDArray[Any]:
    """Return an array with an entry for each stored image, extended to those that were added since."""
    return values if len(values) >= length else np.pad(values, (0, length - len(values)), constant_values=fill)


def _read_changes(path: Path) -> tuple[int, NDArray[Any]]:
    """Return the checksum of the match, and a `_CHANGE` for each stored image."""
    try:
        contents = zlib.decompress(path.read_bytes())
        return int.from_bytes(contents[:4], "little"), np.frombuffer(contents, _CHANGE, offset=4)
    except (zlib.error, ValueError):
        raise DataError(f"{path} is damaged.") from None


def _cached(key: object, compute: Callable[[], Match]) -> Match:
    return cached_array(f"match-2-{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}", "<i4", compute)
