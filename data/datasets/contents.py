"""What each image of a split holds, whatever its name and label, and which images of two such lists are the same."""

import hashlib
import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, progress

from ..sources.copies import original_of
from ..sources.decode import read_header
from ..sources.entries import FILE, name_bytes
from ..sources.reading import is_images_fault
from ..sources.source import Source
from .images import ImageDataset

# `stamp` is a hash of where the file lies and when it was written, and `name` one of its name without any folder.
# `checksum` is its CRC-32, and `sides` has 16 bits of each side, shorter first. A copy from `pack` has its original's.
CONTENT = np.dtype([("stamp", "<u8"), ("name", "<u4"), ("checksum", "<u4"), ("sides", "<u4")])
Contents = NDArray[Any]

NO_MATCH = -1
_IMAGES_PER_CHUNK = 256
_MOST_CACHED = 50_000_000


def contents_of(dataset: ImageDataset, known: Sequence[Contents] = ()) -> Contents:
    """A row for each image. It reads only the files whose stamps are neither `known` nor in this machine's cache."""
    contents = np.zeros(len(dataset), CONTENT)
    contents["stamp"] = stamps_of(dataset.source, np.arange(len(dataset)))
    unread = np.arange(len(dataset))
    for rows in known:
        unread = _fill_in(contents, unread, rows)
    if not len(unread):
        return contents
    path = cache_folder() / f"contents-1-{_hash(dataset.source.origin):016x}"
    with writing_to_cache(path):
        cached = contents[:0]
        with suppress(FileNotFoundError, DataError):
            cached = read_array(path, CONTENT)
        if len(unread := _fill_in(contents, unread, cached)):
            added = " and DATA.UNLABELLED_PATH" if dataset.added_unlabelled else ""
            log.info(f"Taking the checksums of {len(unread):,} images in {dataset.source.origin}{added}")
            contents[unread] = read_contents(dataset, unread, contents["stamp"][unread])
            write_array(path, np.concatenate([cached, contents[unread]])[-_MOST_CACHED:])
    return contents


def _fill_in(contents: Contents, unread: NDArray[np.int64], known: Contents) -> NDArray[np.int64]:
    """Returns the images that are still unread."""
    rows = _pair_up(known["stamp"], contents["stamp"][unread])
    contents[unread[rows != NO_MATCH]] = known[rows[rows != NO_MATCH]]
    return np.asarray(unread[rows == NO_MATCH])


def stamps_of(source: Source, ids: NDArray[np.int64]) -> NDArray[np.uint64]:
    """An image in an archive has the archive's stamp plus its offset, so only loose files are looked at one by one."""
    records = source.index.records
    containers, is_file = records["container"][ids], records["kind"][ids] == FILE
    an_image_of = np.full(len(source.index.containers), -1)
    an_image_of[containers[~is_file]] = ids[~is_file]
    of_archives = [
        _hash(path, source.stamp(image)) if image >= 0 else 0
        for path, image in zip(source.index.containers, an_image_of.tolist(), strict=True)
    ]
    stamps: NDArray[np.uint64] = np.array(of_archives, np.uint64)[containers] + records["offset"][ids]
    stamps[is_file] = _for_each(
        lambda image: _hash(source.location(image), source.stamp(image)), ids[is_file], np.uint64, "looking at files"
    )
    return stamps


def read_contents(dataset: ImageDataset, ids: NDArray[np.int64], stamps: NDArray[np.uint64]) -> Contents:
    """An image that cannot be read has the checksum 0. Training decides what to do about it."""

    def read(image: int) -> tuple[int, int, int, int]:
        checksum, sides = 0, (0, 0)
        try:
            if original := original_of(encoded := dataset.raw(image)):
                checksum, sides = original.checksum, (original.height, original.width)
            else:
                checksum = zlib.crc32(encoded)
                sides = read_header(encoded).size
        except DataError as error:
            if not is_images_fault(error):
                raise
        name = zlib.crc32(name_bytes(os.path.basename(dataset.source.index.name(image))))
        return 0, name, checksum, min(sides) % 65536 << 16 | max(sides) % 65536

    with warnings.catch_warnings():  # `read_header` changes the filters, and threads would not restore them in order.
        contents = _for_each(read, ids, CONTENT, "checksums", dataset.fetching)
    contents["stamp"] = stamps
    return contents


def _for_each(
    function: Callable[[int], Any],
    ids: NDArray[np.int64],
    dtype: Any,
    label: str,
    fetching: Callable[[list[int]], AbstractContextManager[Any]] = nullcontext,
) -> NDArray[Any]:
    """In threads, because on a network file system each call mostly waits."""

    def of_chunk(first: int) -> NDArray[Any]:
        with fetching(chunk := ids[first : first + _IMAGES_PER_CHUNK].tolist()):
            return np.array(list(map(function, chunk)), dtype)

    with ThreadPoolExecutor(8) as pool:
        chunks = pool.map(of_chunk, range(0, len(ids), _IMAGES_PER_CHUNK))
        return np.concatenate([np.empty(0, dtype), *progress(chunks, label)])


def _hash(*things: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(things).encode(), digest_size=8).digest(), "little")


def content_keys(contents: Contents, besides: str = "sides") -> NDArray[np.uint64]:
    """The checksum with another field. Alone, it would collide about 23,000 times among 14 million images."""
    keys: NDArray[np.uint64] = contents["checksum"].astype(np.uint64) << np.uint64(32) | contents[besides]
    return keys


def match_contents(earlier: Contents, current: Contents) -> NDArray[np.int32]:
    """For each earlier image, its index among the current ones. Copies are counted, so no index comes twice.

    Among copies, an untouched file is preferred, and then one of the same name.
    """
    matches, is_taken = np.full(len(earlier), NO_MATCH, np.int32), np.zeros(len(current), bool)
    for keys_of in (lambda rows: rows["stamp"], lambda rows: content_keys(rows, "name"), content_keys):
        seeking, free = np.flatnonzero(matches == NO_MATCH), np.flatnonzero(~is_taken)
        found = _pair_up(keys_of(current)[free], keys_of(earlier)[seeking])
        taken = free[found[found != NO_MATCH]]
        matches[seeking[found != NO_MATCH]], is_taken[taken] = taken, True
    return matches


def _pair_up(offered: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For the n-th occurrence of each wanted key, the index of its n-th occurrence among the offered ones."""
    found = np.full(len(wanted), NO_MATCH)
    if len(offered) and len(wanted):
        offered_order, wanted_order = np.argsort(offered, kind="stable"), np.argsort(wanted, kind="stable")
        offered, wanted = offered[offered_order], wanted[wanted_order]
        places = np.searchsorted(offered, wanted) + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        is_there = (places < len(offered)) & (offered.take(places, mode="clip") == wanted)
        found[wanted_order[is_there]] = offered_order[places[is_there]]
    return found
