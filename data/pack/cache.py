"""`DATA.DECODED_CACHE`: decoded images in the cache, kept up to date while other jobs go on reading them.

A shard is written once, and its index says what each of its images was decoded from. New and changed images go into new
shards. An image that is damaged or gone in the cache is decoded from its source again, which gives the same bytes.
"""

import hashlib
import math
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.loading.workers import LoaderOptions
from vitkiln.data.pack import shards
from vitkiln.data.pack.shards import ESTIMATED_FROM, Conversion, write_in_workers
from vitkiln.data.shapes import Wanted
from vitkiln.data.sources.copies import PIXELS_HEADER, Encoded, spans_to_read, unreadable_copy
from vitkiln.data.sources.identity import Identities, content_keys, id_and_checksum, with_ids
from vitkiln.data.sources.reading import is_images_fault
from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError, disk_size
from vitkiln.utils.files import atomic_write, free_bytes
from vitkiln.utils.log import log
from vitkiln.utils.machine import cores_worth_using

# A row of a shard's index. `key` is the original's, from `content_keys`.
ENTRY = np.dtype([("key", "<u8"), ("offset", "<u8"), ("size", "<u4"), ("sum", "<u8")])
_PLACE = np.dtype([("shard", "<i4"), ("offset", "<u8"), ("size", "<u4"), ("sum", "<u8")])


_BLOCK = 2048  # A copy is checked in blocks of this many bytes, so that a crop needs to read only its own rows.


def checksum(stored: bytes) -> int:
    """Return the sum of the 64-bit words. It runs for every image that is loaded, and is far faster than a CRC."""
    words = np.frombuffer(stored, "<u8", len(stored) // 8)
    return (int(words.sum()) + int.from_bytes(stored[words.nbytes :], "little") + len(stored)) % 2**64


def _sums_size(size: Any) -> Any:
    return 8 * (size // _BLOCK + 2)


def _with_sums(copy: bytes) -> tuple[bytes, int]:
    """Return the bytes to store, which are running sums of blocks and then the copy, and their index's checksum."""
    blocks = np.frombuffer(copy.ljust((len(copy) // _BLOCK + 1) * _BLOCK, b"\0"), "<u8").reshape(-1, _BLOCK // 8)
    sums = bytes(8) + blocks.sum(1).cumsum().tobytes()
    return sums + copy, checksum(sums + copy[: PIXELS_HEADER.size])


def _read_checked(file: int, offset: int, size: int, expected: int, needed: Wanted | None) -> memoryview | None:
    """Return a copy in which only the header and the needed rows are filled in, or None if any of that is damaged."""
    start = _sums_size(size)
    if checksum(head := os.pread(file, start + PIXELS_HEADER.size, offset)) != expected:
        return None
    words, sums = np.zeros((size // _BLOCK + 1, _BLOCK // 8), "<u8"), memoryview(head)[:start].cast("Q")
    copy = words.data.cast("B")[:size]
    copy[: PIXELS_HEADER.size] = head[start:]
    for begin, end in spans_to_read(head[start:], size, needed):
        first, last = begin // _BLOCK, (end - 1) // _BLOCK + 1
        os.preadv(file, [copy[first * _BLOCK : last * _BLOCK]], offset + start + first * _BLOCK)
        if int(words[first:last].sum()) != (sums[last] - sums[first]) % 2**64:
            return None
    return copy


@dataclass(frozen=True)
class Decoder:
    dataset: ImageDataset
    convert: Conversion

    def __call__(self, image: int) -> tuple[bytes, int]:
        """Return the copy, and the source's checksum. An unreadable image gives a copy that fails to load."""
        encoded = b""
        try:
            encoded = self.dataset.raw(image)
            return self.convert(encoded), id_and_checksum(encoded)[1]
        except DataError as error:
            if not is_images_fault(error):
                raise
            cause = str(error).removeprefix(f"Cannot read {self.dataset.name(image)}: ").removesuffix(".")
            return unreadable_copy(cause), id_and_checksum(encoded)[1]


def write_shard(folder: Path, decode: Decoder, job: tuple[Sequence[int], Identities]) -> None:
    """Write a new shard of the job's images, which must still be those of its identities."""
    images, originals = job
    path, entries = folder / f"{uuid.uuid4().hex}.pixels", np.zeros(len(images), ENTRY)
    entries["key"] = content_keys(originals)
    with atomic_write(path) as file:
        for image, entry, original in zip(decode.dataset.fetched(images), entries, originals, strict=True):
            stored, source = decode(image)
            if source != original["checksum"]:
                raise DataError(f"{decode.dataset.name(image)} changed while this run was starting.")
            entry["offset"], entry["size"], (summed, entry["sum"]) = file.tell(), len(stored), _with_sums(stored)
            file.write(summed)
    _write_index(path, entries)


def _write_index(shard: Path, entries: NDArray[Any]) -> None:
    """Write the entries, followed by the shard's time of change."""
    contents = entries.tobytes() + shard.stat().st_ctime_ns.to_bytes(8, "little")
    write_array(shard.with_suffix(".index"), np.frombuffer(contents, np.uint8))


def _read_index(shard: Path) -> tuple[NDArray[Any], bool] | None:
    """Return the entries, and whether the shard has been written to since. None if either is missing or cut short."""
    try:
        contents, status = read_array(shard.with_suffix(".index"), np.uint8).tobytes(), shard.stat()
    except (FileNotFoundError, DataError):
        return None
    entries, is_touched = np.frombuffer(contents[:-8], ENTRY), contents[-8:] != status.st_ctime_ns.to_bytes(8, "little")
    size = (entries["size"] + _sums_size(entries["size"])).sum()
    return (entries, is_touched) if len(entries) and size == status.st_size else None


class CachedImages(ImageDataset):
    """Takes its pixels from the cache. Names, labels and the fingerprint are still those of the original."""

    def __init__(self, decode: Decoder, paths: list[Path], places: NDArray[np.void]) -> None:
        vars(self).update(vars(decode.dataset))
        self._decode, self._paths, self._places = decode, list(map(str, paths)), places

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        return nullcontext()

    def _read_for_decoding(self, index: int, needed: Wanted | None) -> Encoded:
        shard, offset, size, expected = self._places[index].item()
        with suppress(FileNotFoundError), open(self._paths[shard], "rb", 0) as file:
            if copy := _read_checked(file.fileno(), offset, size, expected, needed):
                return copy
        stored, _ = self._decode(index)
        summed, found = _with_sums(stored)
        # If these differ, the source has changed too, and the next run's start renews the copy.
        if (len(stored), found) == (size, expected):
            with suppress(OSError), open(self._paths[shard], "r+b", 0) as file:
                os.pwrite(file.fileno(), summed, offset)
                log.warning(f"The decoded cache was damaged in {self._paths[shard]}, and has been repaired there.")
        return stored


def with_decoded_cache(dataset: Images, config: CfgNode, options: LoaderOptions) -> Images:
    """Bring the data set's decoded cache up to date, and return a data set that reads from it."""
    if type(dataset) is not ImageDataset:  # A subclass may change its samples.
        raise DataError(
            "DATA.DECODED_CACHE needs a data path. It cannot tell when the images of your own data set change."
        )
    data, asked = config.DATA, time.time()
    naflex = data.NAFLEX
    input_side = math.isqrt(max(naflex.TRAIN_SEQ_LENS)) * naflex.PATCH_SIZE if naflex.ENABLED else data.IMG_SIZE
    if input_side > data.DECODED_CACHE:
        log.warning(
            f"DATA.DECODED_CACHE is a short side in pixels. At {data.DECODED_CACHE}, every crop is enlarged for the "
            f"model's {input_side}."
        )
    convert = Conversion(data.DECODED_CACHE, dataset.decoding, decoded=True)
    # The data's contents are not in the name, so that a change updates this copy instead of leaving it behind.
    selection = (
        data.VAL_HOLDOUT,
        data.HOLDOUT_SEED,
        (data.FOLDS, data.FOLD, data.GROUP_PATTERN),
        data.DEBUG,
        data.DATASET,
        dataset.target.lists_labels,
        data.UNLABELLED,
        dict(data.TABLE),
        data.TRAIN_FOLDERS,
        *([data.UNLABELLED_PATH] if data.UNLABELLED_PATH else []),
    )
    name = hashlib.sha256(ascii((str(dataset.source.origin), convert, selection)).encode()).hexdigest()[:24]
    folder, decode = cache_folder() / f"decoded-{name}", Decoder(dataset, convert)
    with writing_to_cache(folder):
        # Ranks start together, and wait here for the first. They need not check again what it has just checked.
        checked = folder / f"checked-{dataset.fingerprint}.npz"
        if not (checked.exists() and checked.stat().st_mtime > asked):
            log.info(f"Checking the decoded cache in {folder}")
            # The machine's other ranks are waiting, so their share of the cores is free.
            options = replace(options, workers=cores_worth_using() if options.workers else 0)
            paths, places = _bring_up_to_date(folder, decode, options)
            with atomic_write(checked) as file:
                np.savez(file, shards=[path.name for path in paths], places=places)
        with np.load(checked) as saved:
            return CachedImages(decode, [folder / name for name in saved["shards"]], saved["places"])


def _bring_up_to_date(folder: Path, decode: Decoder, options: LoaderOptions) -> tuple[list[Path], NDArray[np.void]]:
    folder.mkdir(exist_ok=True)
    wanted = with_ids(decode.dataset.source, reads=True, renews=True).identities
    paths, places = _find(folder, wanted, decode)
    kept = set(paths)
    for path in folder.iterdir():  # Drafts of killed jobs go too.
        if path.with_suffix(".pixels") not in kept:
            path.unlink()
    if len(missing := np.flatnonzero(places["shard"] < 0)):
        _write_shards(folder, missing, wanted, decode, options)
        paths, places = _find(folder, wanted, decode)
    return paths, places


def _find(folder: Path, wanted: Identities, decode: Decoder) -> tuple[list[Path], NDArray[np.void]]:
    """Return the shards that are worth keeping, and each image's place in them. Its shard is -1 if it has none."""
    paths, places = list[Path](), np.zeros(len(wanted), _PLACE)
    places["shard"] = -1
    keys, firsts, of_image = np.unique(content_keys(wanted), return_index=True, return_inverse=True)
    for path in sorted(folder.glob("*.pixels")):
        if (index := _read_index(path)) is None:
            continue
        entries, is_touched = index
        rows = np.searchsorted(keys, entries["key"]).clip(max=len(keys) - 1)
        images, is_live = firsts[rows], keys[rows] == entries["key"]
        if 2 * is_live.sum() < len(entries):
            continue
        places["shard"][images[is_live]] = len(paths)
        paths.append(path)
        for column in ("offset", "size", "sum"):
            places[column][images[is_live]] = entries[column][is_live]
        if is_touched:
            cached = CachedImages(decode, paths, places)
            for image in images[is_live].tolist():
                cached._read_for_decoding(image, None)  # That repairs it.
            _write_index(path, entries)
    return paths, places[firsts[of_image]]  # Copies share their pixels.


def _write_shards(
    folder: Path, missing: NDArray[np.intp], wanted: Identities, decode: Decoder, options: LoaderOptions
) -> None:
    sample = missing[:: len(missing) // ESTIMATED_FROM + 1].tolist()
    needed, free = len(missing) * fmean(len(decode(image)[0]) for image in sample), free_bytes(folder)
    log.info(f"Decoding {len(missing)} images, about {disk_size(needed)}; {disk_size(free)} free")
    if needed > free:
        raise DataError(
            f"{folder.parent} has too little room for about {disk_size(needed)}. Point VITKILN_CACHE at a "
            "larger disk, or lower DATA.DECODED_CACHE."
        )
    parts = np.array_split(missing, math.ceil(len(missing) / shards.PIXEL_SHARD_IMAGES))
    jobs = [(part.tolist(), wanted[part]) for part in parts]
    options = options if len(jobs) > 1 else replace(options, workers=0)
    list(write_in_workers(partial(write_shard, folder, decode), jobs, options, folder))
