"""Data sets as the loader sees them: `Images`, and `ImageDataset` for a split on disk."""

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vitkiln.data.labels.base import Label, Target, count_classes
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.shapes import FILL, Image, Wanted
from vitkiln.data.sources.copies import Encoded
from vitkiln.data.sources.decode import Decoding, decode_region, image_size
from vitkiln.data.sources.reading import RETRY_SECONDS, is_images_fault, is_transient, with_retries
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.storage.files import ArchiveChanged

# How many labels `some_labels` gives: of items, whose images must be read for them, and from an index.
SOME_ITEMS, SOME_LISTED_LABELS = 2000, 1_000_000
CORRECTED = "corrected labels"  # In a source's schema: a hash of the labels that its index does not tell.


class Sample(NamedTuple):
    """One decoded image. If it has an `error`, the image is a blank that stands in for an unreadable one."""

    image: Image  # All of it, or only the region that was wanted.
    label: Label
    size: tuple[int, int]  # The height and width of the whole original image.
    raw: Any = b""  # The bytes that it was decoded from, for a logit store's checksum.
    caption: str | None = None
    error: str | None = None

    @property
    def aspect(self) -> float:
        return self.size[1] / self.size[0]


class Images(Dataset[tuple[Image, int]]):
    """Item `i` is an `[H, W, 3]` uint8 image and its label."""

    classes: list[str]
    decoding: Decoding = Decoding()
    target: Target = OneClass()
    added_unlabelled = 0  # This many images at the end are from `DATA.UNLABELLED_PATH`.

    @property
    def labelled(self) -> bool:
        """Whether the images have labels. If not, every label is -1, and `classes` are those of a teacher."""
        return self.target.has_labels

    def __len__(self) -> int:
        raise NotImplementedError

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        """Decode an image. With `needed`, decode only that region, and perhaps at a reduced scale."""
        raise NotImplementedError

    def name(self, index: int) -> str:
        """Return where the image lies, for people to read."""
        return f"item {index}"

    @property
    def fingerprint(self) -> str:
        """A hash that changes when the list of images does, as far as that can be told without reading them."""
        return "unknown"

    @property
    def identity(self) -> str:
        """The number of images, the fingerprint and a checksum of some labels. A user's images may be random."""
        labels = [str(self.sample(index).label) for index in self.some_ids(32)]
        return f"{len(self)} {self.fingerprint} {zlib.crc32(str(labels).encode()):08x}"

    def present_classes(self) -> list[str]:
        """Return the classes that have images, or all of them if that cannot be told without reading the images."""
        return self.classes if self.labelled else []

    def label_sets(self) -> tuple[list[tuple[int, ...]], NDArray[np.int64]]:
        """Return the distinct sets of labels, and which of them each image has."""
        raise DataError("Balanced sampling and class weights from the counts need the labels of all images in advance.")

    def class_counts(self) -> NDArray[np.int64]:
        return count_classes(*self.label_sets(), len(self.classes))

    def some_labels(self) -> NDArray[Any]:
        """Return the labels of all images, or of enough for statistics, as a batch has them."""
        return self.target.collate([self.sample(index).label for index in self.some_ids(SOME_ITEMS)], len(self.classes))

    def some_ids(self, count: int) -> list[int]:
        """Return up to `count` indices, in order. They are a random choice, but the same in every run."""
        return sorted(KeyedRng("some labels").permutation(len(self))[:count].tolist())

    def aspect(self, index: int) -> float:
        return self.sample(index).aspect

    def raw(self, index: int) -> Any:
        """Return the sample's `raw` bytes. A subclass that can read them without decoding does so."""
        return self.sample(index).raw

    def undecoded(self, index: int) -> tuple[Any, Label]:
        """Return the bytes of an image's file, or a user's PIL image or array, and its label."""
        raise NotImplementedError

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        """Say which images are read inside this block. Those in a bucket are then asked for all at once."""
        return nullcontext()

    def in_chunks(self, ids: Sequence[int], size: int = 256) -> Iterator[Sequence[int]]:
        """Yield the ids in chunks. A chunk's remote images stay in memory until the next chunk is taken."""
        for first in range(0, len(ids), size):
            with self.fetching(chunk := ids[first : first + size]):
                yield chunk

    def fetched(self, ids: Sequence[int], at_once: int = 256) -> Iterator[int]:
        """Yield the same ids. Read each image before you take the next, and a bucket is asked for many at once."""
        for chunk in self.in_chunks(ids, at_once):
            yield from chunk

    def __getitem__(self, index: int) -> tuple[Image, int]:
        sample = self.sample(range(len(self))[index])
        if sample.error:
            raise DataError(sample.error)
        return sample.image, sample.label

    def decoded(self, index: int, label: Label, read: Callable[[], Encoded], needed: Wanted | None = None) -> Sample:
        """Return the sample for the bytes that `read` returns or, if that fails, a blank one with the error."""
        encoded: Encoded = b""
        try:
            encoded = with_retries(read)
            image, size = decode_region(encoded, self.decoding, needed)
            return Sample(image, label, size, encoded)
        except ArchiveChanged:
            raise
        except (DataError, OSError) as error:
            blank = np.full((8, 8, 3), FILL, np.uint8)
            return Sample(blank, label, (8, 8), encoded, error=self._cannot_read(index, error))

    def _cannot_read(self, index: int, error: Exception) -> str:
        cause = getattr(error, "strerror", None) or error
        if is_transient(error):
            cause = f"{cause}, on {len(RETRY_SECONDS) + 1} attempts. Check the disk or the network"
        return f"Cannot read {self.name(index)}: {cause}."


class ImageDataset(Images):
    """A split on disk, in the order of its index."""

    def __init__(
        self, source: Source, classes: Sequence[str], labels: Sequence[Label], decoding: Decoding, target: Target
    ) -> None:
        """`labels` are from the target's `labels_in`."""
        self.source, self.classes, self.decoding = source, list(classes), decoding
        self.group_labels, self.target = list(labels), target

    def __len__(self) -> int:
        return len(self.source)

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        sample = self.decoded(index, self.label(index), lambda: self._read_for_decoding(index, needed), needed)
        if sample.error or not len(self.source.index.captions):
            return sample
        return sample._replace(caption=with_retries(lambda: self.source.caption(index)))

    def with_source(self, source: Source) -> "ImageDataset":
        """Return a copy with a source that is derived from this one's."""
        changed = copy.copy(self)
        changed.source = source
        if self.added_unlabelled:
            changed.added_unlabelled = int((source.index.group_rows == len(source.index.groups) - 1).sum())
        return changed

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        return self.source.fetching(ids)

    def label(self, index: int) -> Label:
        return self.target.label_at(self.group_labels, self.source.index, index)

    def _read_for_decoding(self, index: int, needed: Wanted | None) -> Encoded:
        return self.source.read(index)

    def name(self, index: int) -> str:
        return self.source.location(index)

    @property
    def fingerprint(self) -> str:
        corrected = self.source.schema.get(CORRECTED)
        return f"{self.source.fingerprint}-{corrected}" if corrected else self.source.fingerprint

    @property
    def identity(self) -> str:
        return f"{len(self)} {self.fingerprint}"

    def present_classes(self) -> list[str]:
        return [self.classes[label] for label in np.flatnonzero(self.class_counts())]

    def class_counts(self) -> NDArray[np.int64]:
        return self.target.counts(self.group_labels, self.source.index, len(self.classes))

    def aspect(self, index: int) -> float:
        try:
            width, height = image_size(self.raw(index), self.decoding)
        except DataError as error:
            if not is_images_fault(error):  # A made-up aspect would stay in the cache.
                raise
            return 1.0  # The error is reported when the image is loaded.
        return width / height

    def raw(self, index: int) -> bytes:
        """Return the bytes of the image's file, or raise a `DataError` with the real cause."""
        try:
            return with_retries(lambda: bytes(self.source.read(index)))
        except ArchiveChanged:
            raise
        except (DataError, OSError) as error:
            raise DataError(self._cannot_read(index, error)) from error

    def undecoded(self, index: int) -> tuple[Any, Label]:
        return self.raw(index), self.label(index)

    def some_labels(self) -> NDArray[Any]:
        return self.labels_of(np.array(self.some_ids(SOME_LISTED_LABELS)))

    def labels_of(self, ids: NDArray[np.int64]) -> NDArray[Any]:
        """Return the labels of these images, as a batch has them."""
        return self.target.collate(list(map(self.label, ids)), len(self.classes))

    def label_sets(self) -> tuple[list[tuple[int, ...]], NDArray[np.int64]]:
        return list(map(self.target.classes_in, self.group_labels)), self.source.index.group_rows.astype(np.int64)


class Selection(Images):
    """Some images of a data set: item `i` is item `ids[i]` of the whole. The `ids` are in ascending order."""

    def __init__(self, whole: Images, ids: NDArray[np.int64]) -> None:
        self.whole, self.ids = whole, ids
        self.classes, self.decoding, self.target = whole.classes, whole.decoding, whole.target
        self.added_unlabelled = int((ids >= len(whole) - whole.added_unlabelled).sum())

    def __len__(self) -> int:
        return len(self.ids)

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        return self.whole.sample(int(self.ids[index]), needed)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.ids[index]))

    def aspect(self, index: int) -> float:
        return self.whole.aspect(int(self.ids[index]))

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        return self.whole.fetching(self.ids[list(ids)].tolist())

    def raw(self, index: int) -> Any:
        return self.whole.raw(int(self.ids[index]))
