"""`DATA.DECODED_CACHE`: decoded images in the cache, kept up to date while other jobs go on reading them.

New and changed images go into new shards. An image that is damaged or gone in the cache is decoded from its source
again, which gives the same bytes.
"""

import hashlib
import math
import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, free_bytes, remove_drafts
from vitkiln.utils.log import log, progress
from vitkiln.utils.machine import cores_worth_using
from vitkiln.utils.messages import disk_size, duration
from vitkiln.utils.meters import TimeLeft

from ..datasets.images import ImageDataset, Images
from ..loading.workers import LoaderOptions, run_in_workers
from ..sources.copies import Encoded
from ..sources.identity import Identities, content_keys, with_ids
from . import shards
from .cache_shards import Decoder, ShardMaker, checksum, read_index, write_index
from .shards import Conversion

_PLACE = np.dtype([("shard", "<i4"), ("offset", "<u8"), ("size", "<u4"), ("sum", "<u8")])


class CachedImages(ImageDataset):
    """Takes its pixels from the cache. Names, labels and the fingerprint are still those of the original."""

    def __init__(self, decode: Decoder, paths: list[Path], places: NDArray[np.void]) -> None:
        vars(self).update(vars(decode.dataset))
        self._decode, self._paths, self._places = decode, list(map(str, paths)), places

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        return nullcontext()

    def _read_for_decoding(self, index: int) -> Encoded:
        shard, offset, size, expected = self._places[index].item()
        with suppress(FileNotFoundError), open(self._paths[shard], "rb", 0) as file:
            if checksum(stored := os.pread(file.fileno(), size, offset)) == expected:
                return stored
        stored, _ = self._decode(index)
        if checksum(stored) == expected:  # Otherwise the source has changed too, and the next run's start sees to it.
            with suppress(OSError), open(self._paths[shard], "r+b", 0) as file:
                os.pwrite(file.fileno(), stored, offset)
                log.warning(f"The decoded cache was damaged in {self._paths[shard]}, and has been repaired there.")
        return stored


def with_decoded_cache(dataset: Images, config: CfgNode, options: LoaderOptions) -> Images:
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
            paths, places = _bring_up_to_date(folder, decode, _with_all_cores(options))
            with atomic_write(checked) as file:
                np.savez(file, shards=[path.name for path in paths], places=places)
        with np.load(checked) as saved:
            return CachedImages(decode, [folder / name for name in saved["shards"]], saved["places"])


def _with_all_cores(options: LoaderOptions) -> LoaderOptions:
    """The machine's other ranks are waiting, so their share of the cores is free."""
    return replace(options, workers=cores_worth_using() if options.workers else 0)


def _bring_up_to_date(folder: Path, decode: Decoder, options: LoaderOptions) -> tuple[list[Path], NDArray[np.void]]:
    folder.mkdir(exist_ok=True)
    remove_drafts(folder)
    wanted = with_ids(decode.dataset.source, reads=True, renews=True).identities
    paths, places = _find(folder, wanted, decode)
    for path in folder.iterdir():
        if path.with_suffix(".pixels") not in paths:
            path.unlink()
    if len(missing := np.flatnonzero(places["shard"] < 0)):
        _write_shards(folder, missing, wanted, decode, options)
        paths, places = _find(folder, wanted, decode)
    return list(paths), places


def _find(folder: Path, wanted: Identities, decode: Decoder) -> tuple[dict[Path, int], NDArray[np.void]]:
    """The shards that are worth keeping, and each image's place in them. Its shard is -1 if it has none."""
    paths, places = dict[Path, int](), np.zeros(len(wanted), _PLACE)
    places["shard"] = -1
    keys, firsts, of_image = np.unique(content_keys(wanted), return_index=True, return_inverse=True)
    for path in sorted(folder.glob("*.pixels")):
        if (index := read_index(path)) is None:
            continue
        entries, is_touched = index
        rows = np.searchsorted(keys, entries["key"]).clip(max=len(keys) - 1)
        images, is_live = firsts[rows], keys[rows] == entries["key"]
        if 2 * is_live.sum() < len(entries):
            continue
        paths[path] = len(paths)
        places["shard"][images[is_live]] = paths[path]
        for column in ("offset", "size", "sum"):
            places[column][images[is_live]] = entries[column][is_live]
        if is_touched:
            cached = CachedImages(decode, list(paths), places)
            for image in images[is_live].tolist():
                cached._read_for_decoding(image)  # That repairs it.
            write_index(path, entries)
    return paths, places[firsts[of_image]]  # Copies share their pixels.


def _write_shards(
    folder: Path, missing: NDArray[np.intp], wanted: Identities, decode: Decoder, options: LoaderOptions
) -> None:
    sample = missing[:: len(missing) // 64 + 1].tolist()
    needed, free = len(missing) * np.mean([len(decode(image)[0]) for image in sample]), free_bytes(folder)
    log.info(f"Decoding {len(missing)} images, about {disk_size(float(needed))}; {disk_size(free)} free")
    if needed > free:
        raise DataError(
            f"{folder.parent} has too little room for about {disk_size(float(needed))}. Point VITKILN_CACHE at a "
            "larger disk, or lower DATA.DECODED_CACHE."
        )
    parts = np.array_split(missing, math.ceil(len(missing) / shards.PIXEL_SHARD_IMAGES))
    jobs, clock = [(part.tolist(), wanted[part]) for part in parts], TimeLeft()
    results = run_in_workers(
        ShardMaker(decode, folder), jobs, options if len(jobs) > 1 else replace(options, workers=0)
    )
    for done, error in enumerate(progress(results, "decoding"), 1):
        if error:
            raise error
        if clock.line_is_due():
            log.info(
                f"{folder}: {done} of {len(jobs)} shards, about {duration(clock.seconds(done, len(jobs) - done))} left"
            )
