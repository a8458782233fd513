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
from vitkiln.data.migrations.files import upgraded_list
from vitkiln.data.migrations.matches import whole_match
from vitkiln.data.sources.identity import MOST_READ, NO_MATCH, Identities, differ, match_images, pair_up, with_ids
from vitkiln.data.sources.index import IDENTITY
from vitkiln.utils.arrays import array_length, read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, stamp_of

# For each image of the store, its index in a data set, or `NO_MATCH` if it is not live there.
Match = NDArray[np.int32]
_CHANGE = np.dtype([("is_live", "?"), ("step", "<i4")])  # See `save_match`.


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
            match = _cached(identity, lambda: match_images(self._all()[:count], source.identities))
        return _padded(match[:count], len(self))

    def _known_match(self, dataset: ImageDataset) -> Match | None:
        with suppress(DataError):
            if (path := self._match_path(dataset)).exists():
                identity = (dataset.source.cache_key, path, stamp_of(path))
                return _cached(identity, lambda: self._read_match(dataset))[: len(self)]
            if (match := whole_match(self._folder, dataset.fingerprint)) is not None:
                return match[: len(self)]
        return np.arange(len(dataset), dtype=np.int32) if dataset.fingerprint == self._first_fingerprint else None

    def save_match(self, dataset: ImageDataset, match: Match) -> None:
        """Keep only how it differs from a match by the images' paths. That is mostly zeros, which compress away."""
        changes = np.empty(len(match), _CHANGE)
        changes["is_live"] = match != NO_MATCH
        changes["step"] = np.diff(match - self._match_by_path(dataset, changes["is_live"]), prepend=0)
        with atomic_write(self._match_path(dataset)) as file:
            file.write(zlib.compress(zlib.crc32(match.tobytes()).to_bytes(4, "little") + changes.tobytes()))

    def _read_match(self, dataset: ImageDataset) -> Match:
        checksum, changes = _read_changes(self._match_path(dataset))
        if len(changes) <= len(self):
            match = self._match_by_path(dataset, changes["is_live"])
            match += changes["step"].cumsum(dtype=np.int32)
            if zlib.crc32(match.tobytes()) == checksum:
                return match
        raise DataError(f"{self._match_path(dataset)} was written for other paths.")

    def _match_by_path(self, dataset: ImageDataset, is_live: NDArray[np.bool_]) -> Match:
        match, live = np.full(len(is_live), NO_MATCH, np.int32), np.flatnonzero(is_live)
        match[live] = pair_up(self._all()["name"][live], with_ids(dataset.source, reads=False).identities["name"])
        return match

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
            self._paths.append(list_path(self._folder, len(self._paths)))
            write_array(self._paths[-1], images[is_new])
        is_as_begun = dataset.fingerprint == self._first_fingerprint and np.array_equal(match, np.arange(len(dataset)))
        if writes and (not is_as_begun or any(self._folder.glob("*.match"))):
            self.save_match(dataset, match)
        return Growth(match, len(dataset) - int(is_new.sum()), int(is_new.sum()), dropped)

    def _were_live(self) -> NDArray[np.bool_]:
        """When `save-logits` last ran."""
        were_live = np.ones(len(self), bool)
        with suppress(DataError):
            if paths := sorted(self._folder.glob("changes_*.match"), key=lambda path: path.stat().st_mtime_ns):
                were_live = _read_changes(paths[-1])[1]["is_live"]
            elif (match := whole_match(self._folder)) is not None:
                were_live = match != NO_MATCH
        return np.pad(were_live[: len(self)], (0, max(0, len(self) - len(were_live))))

    def _match_path(self, dataset: ImageDataset) -> Path:
        return self._folder / f"changes_{dataset.fingerprint}.match"


def _read_changes(path: Path) -> tuple[int, NDArray[Any]]:
    """The checksum of the match, and a `_CHANGE` for each stored image."""
    try:
        contents = zlib.decompress(path.read_bytes())
        return int.from_bytes(contents[:4], "little"), np.frombuffer(contents, _CHANGE, offset=4)
    except (zlib.error, ValueError):
        raise DataError(f"{path} is damaged.") from None


def _cached(identity: object, work_out: Callable[[], Match]) -> Match:
    path = cache_folder() / f"match-2-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:24]}"
    with writing_to_cache(path):
        with suppress(FileNotFoundError, DataError):
            return read_array(path, "<i4")
        write_array(path, match := work_out())
        return match


def _padded(match: Match, length: int) -> Match:
    return match if len(match) == length else np.pad(match, (0, length - len(match)), constant_values=NO_MATCH)
