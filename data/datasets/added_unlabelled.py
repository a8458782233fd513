"""`DATA.UNLABELLED_PATH`: further training images, which only a teacher labels."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, progress

from ..sources.copies import original_of
from ..sources.layouts import Finder
from ..sources.reading import is_images_fault
from ..sources.source import open_source
from ..sources.unlabelled import unlabelled_listing
from ..targets.no_labels import Unlabelled
from .checksums import identity_of_split
from .images import ImageDataset
from .splits import labelled

_IMAGES_PER_CHUNK, _UNREADABLE = 256, -1


def add_unlabelled(train: ImageDataset, scored: Sequence[ImageDataset], path: str) -> ImageDataset:
    """The path may well hold the labelled images too. Those and their copies are left out, by their bytes."""
    if not Path(path).exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {path}.")
    found = open_source(unlabelled_listing([Path(path).absolute()], Finder(Unlabelled())))
    everything, splits = labelled(found, [], Unlabelled(), train.decoding), [train, *scored]

    def is_new(_: object) -> NDArray[np.bool_]:
        log.info("Looking for copies of the labelled images among the unlabelled ones, once for this machine")
        known = np.concatenate(list(map(_checksums, splits)))
        return ~np.isin(_checksums(everything), known[known != _UNREADABLE])

    # The samples of contents are in the key, because an index does not notice a file that is overwritten in place.
    purpose = f"without {[(each.source.cache_key, identity_of_split(each)) for each in (everything, *splits)]}"
    new = found.select(purpose, is_new)
    if not len(new):
        raise DataError(f"DATA.UNLABELLED_PATH: all {len(found)} images in {path} are among the labelled ones.")
    log.info(
        f"Adding {len(new)} unlabelled images from {found.origin}. {len(found) - len(new)} others there are training, "
        "validation or test images, or copies of them."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(
        train.source.with_unlabelled(new), train.classes, labels, decoding=train.decoding, target=train.target
    )
    joined.added_unlabelled = len(new)
    return joined


def _checksums(dataset: ImageDataset) -> NDArray[np.int64]:
    """Each image's CRC-32 or, for a copy that `pack` has shrunk, its original's."""

    def checksum(index: int) -> int:
        try:
            encoded = dataset.raw(index)
        except DataError as error:
            if not is_images_fault(error):
                raise
            return _UNREADABLE  # Training decides what to do about a bad image.
        return original.checksum if (original := original_of(encoded)) else zlib.crc32(encoded)

    def of_chunk(first: int) -> list[int]:
        return list(map(checksum, range(len(dataset))[first : first + _IMAGES_PER_CHUNK]))

    with ThreadPoolExecutor(8) as pool:
        chunks = pool.map(of_chunk, range(0, len(dataset), _IMAGES_PER_CHUNK))
        return np.concatenate(list(progress(chunks, "comparing")))
