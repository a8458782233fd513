"""An image's id, which is a hash of its bytes, and comparing lists of images by their ids.

The hash is the start of MD5, because buckets list that for each object, so that those need not be read.
"""

import base64
import hashlib
import itertools
import os
import re
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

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


class _FileFacts(NamedTuple):
    """What is known of each image without reading it."""

    stamps: NDArray[np.uint64]  # A hash of its place, size and dates.
    sizes: NDArray[np.uint32]
    etag_ids: NDArray[np.uint64]  # The id that its ETag suggests, or 0.


def id_and_checksum(encoded: Encoded) -> tuple[int, int]:
    """Hash an image's bytes. A copy from `pack` gives only its original's checksum: the pack's index has the id."""
    if original := original_of(encoded):
        return 0, original.checksum
    return int.from_bytes(hashlib.md5(encoded, usedforsecurity=False).digest()[:8]), zlib.crc32(encoded)


def with_ids(source: Source, reads: bool, renews: bool = False) -> Source:
    """Return the source with its `identities`. Unless it `reads`, it has only the ids that a pack or bucket lists.

    With `renews`, even a large source is searched for files that were overwritten.
    """
    is_watched = len(source) <= MOST_READ
    has_ids = len(source.identities) and (source.identities["checksum"].all() or not reads)
    if has_ids and (is_watched or not renews):
        return source
    facts = _file_facts(source) if renews or is_watched else None
    version = hashlib.sha256(facts.stamps.data).hexdigest() if facts else ""
    return source.derive(
        f"ids {reads} {version}", lambda index: replace(index, identities=identities_of(source, reads, facts))
    )


def identities_of(source: Source, reads: bool, facts: _FileFacts | None = None) -> Identities:
    """Work out what `with_ids` caches."""
    rows = np.zeros(len(source), IDENTITY)
    rows["name"], rows["size"] = _name_hashes(source.index), source.index.records["size"]
    if source.packed:
        _take_packed_ids(source.index, rows)
    if reads or source.makes_requests or len(source) <= MOST_SIZED:
        stamps, rows["size"], etag_ids = facts or _file_facts(source)
        if reads:
            _read_unknown(source, rows, stamps)
        elif etag_ids.any():
            first = np.flatnonzero(etag_ids)[:1]  # Under some kinds of encryption, an ETag only looks like an MD5.
            if _read(source, first)["id"] == etag_ids[first]:
                rows["id"] = etag_ids
    return rows


def _name_hashes(index: Index) -> NDArray[np.uint64]:
    """Hash each image's stem and path. The path is the same in a folder, an archive of it and a list of its files."""
    top = os.path.commonpath(index.containers)
    folders = [path[len(top) + 1 :] for path in index.containers]
    folders += ["" if group == NO_CLASS or not isinstance(group, str) else group for group in index.groups]
    # A CRC can be continued, so each folder is hashed only once.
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


def _file_facts(source: Source) -> _FileFacts:
    index, records = source.index, source.index.records
    stamps, etag_ids = np.zeros((2, len(source)), np.uint64)
    sizes = records["size"].copy()

    # A member of an archive changes only when the archive does.
    archived = np.flatnonzero(records["kind"] != FILE)
    _, firsts, of_image = np.unique(records["container"][archived], return_index=True, return_inverse=True)
    of_archives = [_hash(index.containers[records[row][0]], source.stamp(row)) for row in archived[firsts].tolist()]
    stamps[archived] = np.array(of_archives, np.uint64)[of_image] + records["offset"][archived]

    files = np.flatnonzero(records["kind"] == FILE)
    if source.makes_requests:
        for image in files.tolist():
            size, etag, *_ = stamp = source.stamp(image) or (0, "")
            stamps[image], sizes[image] = _hash(source.location(image), stamp), size % 2**32
            etag_ids[image] = int(md5[1], 16) if (md5 := _MD5.fullmatch(str(etag))) else 0
    elif len(files):  # This runs at every start, so it decodes no names and builds no lists of tuples.
        folders, names = [name_bytes(f"{path}/") for path in index.containers], index.names.tobytes()
        ends = np.append(0, index.name_ends)
        places = zip(records["container"][files].tolist(), ends[files].tolist(), ends[files + 1].tolist(), strict=True)
        facts = (_stamp_and_size(folders[row] + names[start:end]) for row, start, end in places)
        stamps[files], sizes[files] = np.fromiter(itertools.chain.from_iterable(facts), np.int64).reshape(-1, 2).T
    return _FileFacts(stamps, sizes, etag_ids)


def _stamp_and_size(path: bytes) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:  # A missing file is reported when it is loaded.
        return 0, 0
    return hash((zlib.crc32(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)), status.st_size


def _hash(*things: object) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(things).encode(), digest_size=8).digest())


def _read_unknown(source: Source, rows: Identities, stamps: NDArray[np.uint64]) -> None:
    """Fill in the rows that lack a checksum, reading only the files whose stamps are not in this machine's cache."""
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
    """Call `function` for each image, in threads. An unreadable one gives `if_bad`: training will deal with it."""

    def attempt(image: int) -> Any:
        try:
            return with_retries(lambda: function(image))
        except ArchiveChanged:
            raise
        except (DataError, OSError) as error:
            if is_transient(error):
                name = source.location(image)
                raise DataError(f"Cannot read {name}: {error}. Check the disk or the network.") from error
            return if_bad

    def of_chunk(chunk: NDArray[np.int64]) -> list[Any]:
        with source.fetching(chunk.tolist()):
            return list(map(attempt, chunk.tolist()))

    chunks = np.array_split(images, max(8, len(images) // _IMAGES_PER_CHUNK))
    with ThreadPoolExecutor(threads) as pool:
        return list(itertools.chain.from_iterable(progress(pool.map(of_chunk, chunks), "reading", len(chunks))))


def content_keys(rows: Identities) -> NDArray[np.uint64]:
    """Return keys for caching what is computed from each image. The size tells a shrunk copy from its original."""
    keys = rows["id"] + (rows["checksum"].astype(np.uint64) << np.uint64(32)) + rows["size"]
    return np.where(is_known(rows), keys, rows["name"])


def is_known(rows: Identities) -> NDArray[np.bool_]:
    """Return whether anything is known of each image's bytes."""
    return np.asarray((rows["id"] != 0) | (rows["checksum"] != 0))


def differ(first: Identities, second: Identities) -> NDArray[np.bool_]:
    """Return for each pair of rows whether their bytes are known to differ."""
    differs = np.zeros(len(first), bool)
    for field in ("id", "checksum"):
        differs |= (first[field] != second[field]) & (first[field] != 0) & (second[field] != 0)
    return differs


def is_among(rows: Identities, others: Identities) -> NDArray[np.bool_]:
    """Return whether each image has the bytes of one of the `others`. Checksums decide where an id is not known."""
    found = np.isin(rows["id"], others["id"][others["id"] != 0])
    lacks_id, sums = rows["id"] == 0, others["checksum"]
    found |= np.isin(rows["checksum"], sums[(sums != 0) & (others["id"] == 0)])
    found[lacks_id] |= np.isin(rows["checksum"][lacks_id], sums[sums != 0])
    return found


def match_images(rows: Identities, others: Identities) -> NDArray[np.int32]:
    """Return for each image the index of one with its bytes among the `others`, or `NO_MATCH`.

    No index comes twice. Among copies, one with the same path is preferred, and then one with the same file name.
    """
    matches, is_taken = np.full(len(rows), NO_MATCH, np.int32), np.zeros(len(others), bool)
    for (keys, has_key), (other_keys, other_has_key) in zip(_match_keys(rows), _match_keys(others), strict=True):
        seeking, free = np.flatnonzero(has_key & (matches == NO_MATCH)), np.flatnonzero(other_has_key & ~is_taken)
        found = pair_up(keys[seeking], other_keys[free])
        seeking, taken = seeking[found != NO_MATCH], free[found[found != NO_MATCH]]
        is_same = ~differ(rows[seeking], others[taken])
        matches[seeking[is_same]] = taken[is_same]
        is_taken[taken[is_same]] = True
    return matches


def _match_keys(rows: Identities) -> Iterator[tuple[NDArray[np.uint64], NDArray[np.bool_]]]:
    """Yield the keys to match images by, from the best to the worst, each with the images that have it."""
    for content in (rows["id"], rows["checksum"].astype(np.uint64)):
        has_content = content != 0
        yield content + rows["name"], has_content
        yield content + (rows["name"] & STEM), has_content
        yield content, has_content
    # Among files that were read, those that could not be have only their paths.
    yield rows["name"], ~is_known(rows) & (rows["size"] == 0) & is_known(rows).any()


def pair_up(wanted: NDArray[np.uint64], offered: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return for the n-th occurrence of each wanted key the index of its n-th among the offered, or `NO_MATCH`."""
    found = np.full(len(wanted), NO_MATCH)
    if len(offered) and len(wanted):
        offered_order, wanted_order = np.argsort(offered, kind="stable"), np.argsort(wanted, kind="stable")
        offered, wanted = offered[offered_order], wanted[wanted_order]
        occurrences = np.arange(len(wanted)) - np.searchsorted(wanted, wanted)
        places = np.searchsorted(offered, wanted) + occurrences
        is_there = (places < len(offered)) & (offered.take(places, mode="clip") == wanted)
        found[wanted_order[is_there]] = offered_order[places[is_there]]
    return found


def find_copies(source: Source, other: Source) -> NDArray[np.bool_]:
    """Return which images of `source` have the bytes of one in `other`, without reading either split whole.

    Without ids, only files of equal size can be copies. Those are compared by their first bytes, and then read. That
    is done for all with the same path, and for up to an eighth of the images besides.
    """
    rows, others = (each.identities if len(each.identities) else identities_of(each, False) for each in (source, other))
    if all(is_known(each[each["size"] > 0]).all() and each["size"].any() for each in (rows, others)):
        return is_among(rows, others)

    has_sizes = rows["size"].any() and others["size"].any()
    keys, other_keys = (each["size"] if has_sizes else each["name"] & STEM for each in (rows, others))
    paths, other_paths = (each["name"] + each["size"] * has_sizes for each in (rows, others))
    rare, sharing = _rarest_shared(keys, other_keys, most=max(64, len(source) // 8))
    ours = np.flatnonzero(np.isin(keys, rare) | np.isin(paths, other_paths))
    theirs = np.flatnonzero(np.isin(other_keys, rare) | np.isin(other_paths, paths))
    log.info(
        f"Compared {len(ours) + len(theirs):,} of the {sharing:,} files that have the same "
        f"{'size' if has_sizes else 'name'} in both splits. DATA.ALLOW_OVERLAP false compares all files."
    )
    heads, other_heads = _hash_heads(source, ours) ^ keys[ours], _hash_heads(other, theirs) ^ other_keys[theirs]
    ours, theirs = ours[np.isin(heads, other_heads)], theirs[np.isin(other_heads, heads)]
    is_copy = np.zeros(len(source), bool)
    is_copy[ours] = is_among(_read(source, ours), _read(other, theirs))
    return is_copy


def _rarest_shared(keys: NDArray[Any], others: NDArray[Any], most: int) -> tuple[NDArray[Any], int]:
    """Return the rarest keys that both sides have, up to `most` files, and the number of files with any shared key."""
    values, counts = np.unique(np.concatenate([keys, others]), return_counts=True)
    is_shared = np.isin(values, keys) & np.isin(values, others)
    values, counts = values[is_shared], counts[is_shared]
    rarest = np.argsort(counts, kind="stable")
    return values[rarest[np.cumsum(counts[rarest]) <= most]], int(counts.sum())


def _hash_heads(source: Source, images: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Return a checksum of each image's first bytes, in the high half of a word."""
    threads = 8 if source.makes_requests else 1  # On a disk, switching between them would take longer than reading.
    checksums = for_each_image(source, images, lambda image: zlib.crc32(source.head(image)), 0, threads)
    return np.array(checksums, np.uint64) << np.uint64(32)
