"""An image's id, which is a hash of its bytes, and comparing lists of images by their ids.

The hash is the start of MD5, because buckets list that for each object, so that those need not be read.
"""

import base64
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.sources.copies import Encoded, original_of
from vitkiln.data.sources.entries import FILE, NO_CLASS, name_bytes
from vitkiln.data.sources.index import IDENTITY, STEM, Index
from vitkiln.data.sources.packed import read_shard_index
from vitkiln.data.sources.reading import is_transient, with_retries
from vitkiln.data.sources.source import Source
from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, progress
from vitkiln.utils.storage.files import ArchiveChanged

Identities = NDArray[Any]  # An `IDENTITY` for each image.
NO_MATCH = -1
MOST_READ = 200_000  # Up to this many images are read for their ids, and looked at again at each start.
MOST_SIZED = 300_000  # Above this, even asking the disk for each file's size would slow the start too much.
PACKED_ID = np.dtype([("offset", "<u8"), ("id", "<u8"), ("checksum", "<u4")])  # In the index of a pack's shard.

_CACHED = np.dtype([("stamp", "<u8"), ("id", "<u8"), ("checksum", "<u4"), ("size", "<u4")])
_MD5 = re.compile('"?([0-9a-f]{16})[0-9a-f]{16}"?')
_MOST_CACHED, _IMAGES_PER_CHUNK = 50_000_000, 256


def id_and_checksum(encoded: Encoded) -> tuple[int, int]:
    """A copy from `pack` holds only the checksum of its original. The pack's index has the id."""
    if original := original_of(encoded):
        return 0, original.checksum
    return int.from_bytes(hashlib.md5(encoded, usedforsecurity=False).digest()[:8]), zlib.crc32(encoded)


def with_ids(source: Source, reads: bool, renews: bool = False) -> Source:
    """Returns the source with its `identities`. Unless it `reads`, it has only the ids that a pack or bucket lists.

    With `renews`, even a large source is searched for files that were overwritten.
    """
    is_watched = len(source) <= MOST_READ
    if len(source.identities) and (source.identities["checksum"].all() or not reads) and (is_watched or not renews):
        return source
    stamps = cache(lambda: _stamps(source))
    version = hashlib.sha256(stamps()[0].data).hexdigest() if renews or is_watched else ""
    return source.derive(
        f"ids {reads} {version}", lambda index: replace(index, identities=identities_of(source, reads, stamps))
    )


def identities_of(source: Source, reads: bool, stamps: Callable[[], Any] | None = None) -> Identities:
    """`stamps` gives the result of `_stamps`, if the caller has that already."""
    rows = np.zeros(len(source), IDENTITY)
    rows["name"], rows["size"] = _name_hashes(source.index), source.index.records["size"]
    if source.packed:
        _take_packed_ids(source.index, rows)
    if reads or source.makes_requests or len(source) <= MOST_SIZED:
        stamp, rows["size"], listed = stamps() if stamps else _stamps(source)
        if reads:
            _read_unknown(source, rows, stamp)
        elif (first := np.flatnonzero(listed)[:1]).size and _read(source, first)["id"] == listed[first]:
            rows["id"] = listed  # Under some kinds of encryption, an ETag only looks like an MD5.
    return rows


def _name_hashes(index: Index) -> NDArray[np.uint64]:
    """The path is the same in a folder, in an archive of it and in a list of its files, wherever they lie."""
    top = os.path.commonpath(index.containers)
    folders = [path[len(top) + 1 :] for path in index.containers]
    folders += ["" if group == NO_CLASS or not isinstance(group, str) else group for group in index.groups]
    starts = np.array([zlib.crc32(name_bytes(f"{folder}/" if folder else "")) for folder in folders])
    is_file, containers = index.records["kind"] == FILE, index.records["container"]
    of_image = np.where(is_file, containers, index.group_rows + len(index.containers))
    names, ends, crc32 = index.names.tobytes(), index.name_ends.tolist(), zlib.crc32
    paths = (names[start:end].rpartition(b".")[0] for start, end in zip([0, *ends], ends, strict=False))
    hashes = (
        crc32(path.rpartition(b"/")[2]) << 32 | crc32(path, start)
        for path, start in zip(paths, starts[of_image].tolist(), strict=True)
    )
    return np.fromiter(hashes, np.uint64, len(ends))


def _take_packed_ids(index: Index, rows: Identities) -> None:
    order = np.argsort(index.records["container"], kind="stable")
    ends = np.cumsum(np.bincount(index.records["container"], minlength=len(index.containers)))
    for shard, images in zip(index.containers, np.split(order, ends[:-1]), strict=True):
        if text := (read_shard_index(Path(shard)) or {}).get("ids"):
            packed = np.frombuffer(base64.b64decode(text), PACKED_ID)
            packed = packed[np.searchsorted(packed["offset"], index.records["offset"][images])]
            rows["id"][images], rows["checksum"][images] = packed["id"], packed["checksum"]


def _stamps(source: Source) -> tuple[NDArray[np.uint64], NDArray[np.uint32], NDArray[np.uint64]]:
    """For each image: a hash of its place, size and dates; its size; and the id that its ETag suggests, or 0."""
    index, records = source.index, source.index.records
    stamps, sizes, listed = np.zeros(len(source), np.uint64), records["size"].copy(), np.zeros(len(source), np.uint64)
    archived = np.flatnonzero(records["kind"] != FILE)
    _, firsts, of_image = np.unique(records["container"][archived], return_index=True, return_inverse=True)
    of_archives = [_hash(index.containers[records[row][0]], source.stamp(row)) for row in archived[firsts].tolist()]
    stamps[archived] = np.array(of_archives, np.uint64)[of_image] + records["offset"][archived]

    files = np.flatnonzero(records["kind"] == FILE)
    if source.makes_requests:
        for image in files.tolist():
            size, etag, *_ = stamp = source.stamp(image) or (0, "")
            stamps[image], sizes[image] = _hash(source.location(image), stamp), size % 2**32
            listed[image] = int(md5[1], 16) if (md5 := _MD5.fullmatch(str(etag))) else 0
    elif len(files):
        folders, names = [name_bytes(f"{path}/") for path in index.containers], index.names.tobytes()
        ends = np.append(0, index.name_ends)
        places = zip(records["container"][files].tolist(), ends[files].tolist(), ends[files + 1].tolist(), strict=True)
        facts = (_stamp_and_size(folders[row] + names[start:end]) for row, start, end in places)
        stamps[files], sizes[files] = np.fromiter(itertools.chain.from_iterable(facts), np.int64).reshape(-1, 2).T
    return stamps, sizes, listed


def _stamp_and_size(path: bytes) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:  # A missing file is reported when it is loaded.
        return 0, 0
    return hash((zlib.crc32(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)), status.st_size


def _hash(*things: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(things).encode(), digest_size=8).digest())


def _read_unknown(source: Source, rows: Identities, stamps: NDArray[np.uint64]) -> None:
    """Fills in the rows that lack a checksum. It reads only the files whose stamps are not in this machine's cache."""
    if not len(unknown := np.flatnonzero(rows["checksum"] == 0)):
        return
    with writing_to_cache(path := cache_folder() / f"ids-1-{_hash(source.origin):016x}"):
        cached = np.empty(0, _CACHED)
        with suppress(FileNotFoundError, DataError):
            cached = read_array(path, _CACHED)
        places = pair_up(stamps[unknown], cached["stamp"])
        known, is_new = np.zeros(len(unknown), _CACHED), places == NO_MATCH
        known[~is_new] = cached[places[~is_new]]
        if is_new.any():
            log.info(f"Reading {is_new.sum():,} images of {source.origin} for their ids, once for this machine")
            known[is_new], known["stamp"] = _read(source, unknown[is_new]), stamps[unknown]
            write_array(path, np.concatenate([cached, known[is_new & (known["size"] > 0)]])[-_MOST_CACHED:])
    for field in ("id", "checksum", "size"):
        rows[field][unknown] = known[field]


def _read(source: Source, images: NDArray[np.int64]) -> NDArray[Any]:
    def read(image: int) -> tuple[int, ...]:
        return 0, *id_and_checksum(encoded := source.read(image)), len(encoded) % 2**32

    return np.array(for_each_image(source, images, read, (0, 0, 0, 0)), _CACHED)


def for_each_image(
    source: Source, images: NDArray[np.int64], function: Callable[[int], Any], if_bad: Any, threads: int = 8
) -> list[Any]:
    """Calls `function` in threads. An unreadable image gives `if_bad`: training decides what to do about it."""

    def attempt(image: int) -> Any:
        try:
            return with_retries(lambda: function(image))
        except (DataError, OSError) as error:
            if is_transient(error):
                raise DataError(
                    f"Cannot read {source.location(image)}: {error}. Check the disk or the network."
                ) from error
            if isinstance(error, ArchiveChanged):
                raise
            return if_bad

    def of_chunk(chunk: NDArray[np.int64]) -> list[Any]:
        with source.fetching(chunk.tolist()):
            return list(map(attempt, chunk.tolist()))

    chunks = np.array_split(images, max(8, len(images) // _IMAGES_PER_CHUNK))
    with ThreadPoolExecutor(threads) as pool:
        return [
            result for results in progress(pool.map(of_chunk, chunks), "reading", len(chunks)) for result in results
        ]


def content_keys(rows: Identities) -> NDArray[np.uint64]:
    """For caching what is computed from each image's bytes. The size tells a shrunk copy from its original."""
    keys = rows["id"] + (rows["checksum"].astype(np.uint64) << np.uint64(32)) + rows["size"]
    return np.where(is_known(rows), keys, rows["name"])


def is_known(rows: Identities) -> NDArray[np.bool_]:
    """Whether anything is known of each image's bytes."""
    return np.asarray((rows["id"] != 0) | (rows["checksum"] != 0))


def differ(first: Identities, second: Identities) -> NDArray[np.bool_]:
    """For each pair of rows, whether their bytes are known to differ."""
    ids, sums = ((first[key] != second[key]) & (first[key] != 0) & (second[key] != 0) for key in ("id", "checksum"))
    return np.asarray(ids | sums)


def is_among(rows: Identities, others: Identities) -> NDArray[np.bool_]:
    """Whether each image has the bytes of one of the `others`. Checksums decide only where an id is not known."""
    found = np.isin(rows["id"], others["id"][others["id"] != 0])
    lacks_id, sums = rows["id"] == 0, others["checksum"]
    found |= np.isin(rows["checksum"], sums[(sums != 0) & (others["id"] == 0)])
    found[lacks_id] |= np.isin(rows["checksum"][lacks_id], sums[sums != 0])
    return found


def match_images(rows: Identities, others: Identities) -> NDArray[np.int32]:
    """For each image, the index of one with its bytes among the `others`, or `NO_MATCH`. No index comes twice.

    Among copies, one with the same path is preferred, and then one with the same file name.
    """
    matches, is_taken = np.full(len(rows), NO_MATCH, np.int32), np.zeros(len(others), bool)

    def pair(keys_of: Callable[[Identities], Any], is_usable: Callable[[Identities], Any]) -> None:
        seeking = np.flatnonzero((matches == NO_MATCH) & is_usable(rows))
        free = np.flatnonzero(~is_taken & is_usable(others))
        found = pair_up(keys_of(rows[seeking]), keys_of(others[free]))
        seeking, taken = seeking[found != NO_MATCH], free[found[found != NO_MATCH]]
        is_same = ~differ(rows[seeking], others[taken])
        matches[seeking[is_same]], is_taken[taken[is_same]] = taken[is_same], True

    for field, part in itertools.product(("id", "checksum"), (~np.uint64(0), STEM, np.uint64(0))):
        pair(lambda each: each[field] + (each["name"] & part), lambda each: each[field] != 0)  # noqa: B023
    # Among files that were read, those that could not be have only their paths.
    pair(lambda each: each["name"], lambda each: ~is_known(each) & (each["size"] == 0) & is_known(each).any())
    return matches


def pair_up(wanted: NDArray[np.uint64], offered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For the n-th occurrence of each wanted key, the index of its n-th occurrence among the offered ones."""
    found = np.full(len(wanted), NO_MATCH)
    if len(offered) and len(wanted):
        offered_order, wanted_order = np.argsort(offered, kind="stable"), np.argsort(wanted, kind="stable")
        offered, wanted = offered[offered_order], wanted[wanted_order]
        places = np.searchsorted(offered, wanted) + np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        is_there = (places < len(offered)) & (offered.take(places, mode="clip") == wanted)
        found[wanted_order[is_there]] = offered_order[places[is_there]]
    return found


def find_copies(source: Source, other: Source) -> NDArray[np.bool_]:
    """Which images of `source` have the bytes of one in `other`, without reading either whole.

    Only files of equal size can be copies. Those are compared by their first bytes, and then read. That is
    done for all with the same path, and for up to an eighth of the images besides, beginning with the rarest sizes.
    """
    sources = (source, other)
    rows = [each.identities if len(each.identities) else identities_of(each, reads=False) for each in sources]
    if all(is_known(each[each["size"] > 0]).all() and each["size"].any() for each in rows):
        return is_among(*rows)
    has_sizes = all(each["size"].any() for each in rows)
    keys = [each["size"] if has_sizes else each["name"] & STEM for each in rows]
    values, counts = np.unique(np.concatenate(keys), return_counts=True)
    is_shared = np.isin(values, keys[0]) & np.isin(values, keys[1])
    values, counts = values[is_shared], counts[is_shared]
    rarest = np.argsort(counts, kind="stable")
    chosen = values[rarest[np.cumsum(counts[rarest]) <= max(64, len(source) // 8)]]
    places = [each["name"] + each["size"] * has_sizes for each in rows]
    suspects = [np.flatnonzero(np.isin(keys[n], chosen) | np.isin(places[n], places[1 - n])) for n in (0, 1)]
    log.info(
        f"Compared {sum(map(len, suspects)):,} of the {counts.sum():,} files that have the same "
        f"{'size' if has_sizes else 'name'} in both splits. DATA.ALLOW_OVERLAP false compares all files."
    )
    heads = [_heads(sources[n], suspects[n]) << np.uint64(32) ^ keys[n][suspects[n]] for n in (0, 1)]
    suspects = [suspects[n][np.isin(heads[n], heads[1 - n])] for n in (0, 1)]
    is_copy = np.zeros(len(source), bool)
    is_copy[suspects[0]] = is_among(*map(_read, sources, suspects))
    return is_copy


def _heads(source: Source, images: NDArray[np.int64]) -> NDArray[np.uint64]:
    threads = 8 if source.makes_requests else 1  # On a disk, switching between them would take longer than reading.
    return np.array(for_each_image(source, images, lambda row: zlib.crc32(source.head(row)), 0, threads), np.uint64)
