"""`DATA.DECODED_CACHE`: the shards of `pack --decoded`, made and kept up to date in the cache."""

import hashlib
import math
import time
from dataclasses import replace

import numpy as np
from yacs.config import CfgNode

from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import remove_drafts
from vitkiln.utils.log import log
from vitkiln.utils.machine import usable_cores

from ..datasets.images import ImageDataset, Images
from ..loading.workers import LoaderOptions
from ..sources.copies import Encoded
from ..sources.entries import stamp_of
from ..sources.packed import read_shard_index
from ..sources.reading import map_span, open_archive
from .shards import Conversion, ShardWriter
from .writing import check_room, write_description, write_shards


class CachedImages(ImageDataset):
    """Takes its pixels from the cache. Names, labels and the fingerprint are still those of the original."""

    def __init__(self, original: ImageDataset, writer: ShardWriter) -> None:
        vars(self).update(vars(original))
        self._shards, spans = [], []
        for part in range(writer.split.parts):
            path, index = writer.path(part), read_shard_index(writer.path(part))
            assert index is not None
            self._shards.append((str(path), stamp_of(path)))
            spans.append(np.array([[part, *row[2:4]] for row in index["images"]], np.int64))
        self._spans = np.concatenate(spans)  # For each image: its shard, offset and size.

    def _read_for_decoding(self, index: int) -> Encoded:
        shard, offset, size = self._spans[index].tolist()
        with open_archive(*self._shards[shard]) as descriptor:
            return map_span(descriptor, offset, size)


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
    # Later versions of the reading rules decode as version 2 does, so they share its cache.
    decoding = replace(dataset.decoding, version=min(dataset.decoding.version, 2))
    convert = Conversion(data.DECODED_CACHE, decoding, decoded=True)
    # The data's contents are not in the name, so that a change updates this copy instead of leaving it behind.
    selection = (
        data.VAL_HOLDOUT,
        data.HOLDOUT_SEED,
        data.DEBUG,
        data.DATASET,
        dataset.target.lists_labels,
        data.UNLABELLED,
        dict(data.TABLE),
        data.TRAIN_FOLDERS,
    )
    name = hashlib.sha256(ascii((str(dataset.source.origin), convert, selection)).encode()).hexdigest()[:24]
    writer = ShardWriter(convert.split_of(dataset), cache_folder() / f"decoded-{name}", convert, "placeholder")
    checked = writer.folder / ".checked"

    with writing_to_cache(writer.folder):
        # Ranks start together, and wait here for the first. They need not check again what it has just checked.
        if not (checked.exists() and checked.stat().st_mtime > asked and checked.read_text() == dataset.fingerprint):
            log.info(f"Checking the decoded cache in {writer.folder}")
            write_description(writer)
            remove_drafts(writer.folder)
            for path in writer.folder.glob("[0-9]*.*"):
                if int(path.stem) >= writer.split.parts:
                    path.unlink()
            check_room([writer], "Point VITKILN_CACHE at a larger disk, or lower DATA.DECODED_CACHE.")
            write_shards(writer, _with_all_cores(options), max_bad_images=0)
            checked.write_text(dataset.fingerprint)
        return CachedImages(dataset, writer)


def _with_all_cores(options: LoaderOptions) -> LoaderOptions:
    """The machine's other ranks are waiting, so their share of the cores is free."""
    return replace(options, workers=usable_cores() if options.workers else 0)
