"""Checksums of a sample of the training images, to notice images that changed under the same names."""

import zlib
from concurrent.futures import ThreadPoolExecutor

from vitkiln.utils.errors import DataError
from vitkiln.utils.random import Draws

from ..sources.copies import original_of
from ..sources.reading import is_images_fault
from .images import ImageDataset, Images
from .streams import StreamImages

# Start-up reads at most this much. That is all of a small data set, and about 2,400 images of ImageNet.
MAX_IMAGES, MAX_BYTES = 20_000, 1 << 28
_IMAGES_PER_CHUNK, _LABELS_OF_ITEMS = 256, 32


def sampled_ids(dataset: Images) -> list[int]:
    ids: list[int] = Draws("checksums").permutation(len(dataset))[:MAX_IMAGES].tolist()
    return ids


def sample_checksums(dataset: Images, of_originals: bool = False, limit: int = MAX_IMAGES) -> list[int]:
    """CRC-32s, for the first of `sampled_ids`. Empty for a user's data set, whose items may be random."""
    if not isinstance(dataset, ImageDataset):
        return []

    def read(index: int) -> tuple[int, int]:
        try:
            encoded = dataset.raw(index)
        except DataError as error:
            if not is_images_fault(error):
                raise
            return 0, 0  # Training decides what to do about a bad image.
        original = original_of(encoded) if of_originals else None  # `pack`'s copies record it.
        return original.checksum if original else zlib.crc32(encoded), len(encoded)

    checksums: list[int] = []
    ids, size = sampled_ids(dataset)[:limit], 0
    with ThreadPoolExecutor(8) as pool:
        while size < MAX_BYTES and (chunk := ids[len(checksums) :][:_IMAGES_PER_CHUNK]):
            with dataset.fetching(chunk):
                for checksum, length in pool.map(read, chunk):
                    checksums.append(checksum)
                    size += length
    return checksums


def identity_of_split(dataset: Images) -> str:
    """What a score belongs to: the names and labels, and some of the contents. It survives moving and packing."""
    if isinstance(dataset, ImageDataset):
        some: object = sample_checksums(dataset, of_originals=True, limit=_IMAGES_PER_CHUNK)
    elif isinstance(dataset, StreamImages):
        return "a stream"
    else:  # A user's items may be random, but their labels are not.
        some = [str(dataset.sample(index).label) for index in dataset.some_ids(_LABELS_OF_ITEMS)]
    return f"{len(dataset)} {dataset.fingerprint} {zlib.crc32(str(some).encode()):08x}"
