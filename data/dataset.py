"""A split's images with their labels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from .decode import decode
from .errors import DataError
from .ops import Image
from .sources.source import Source


class ImageDataset(Dataset[tuple[Image, int]]):
    """Item `i` is a decoded `[H, W, 3]` uint8 image and its label. Images are sorted by class, then by name."""

    def __init__(self, source: Source, classes: Sequence[str], labels: Sequence[int], exif: bool = True) -> None:
        """`labels` has the place in `classes` of each of the source's classes."""
        self.source, self.classes, self.exif = source, list(classes), exif
        self._labels = np.array(labels, np.int64)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        index = range(len(self))[index]
        return self.image(index), int(self.labels_of(np.array([index]))[0])

    def labels_of(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._labels[self.source.index.class_rows[ids]]

    def class_counts(self) -> NDArray[np.int64]:
        return np.bincount(self._labels[self.source.index.class_rows], minlength=len(self.classes))

    def present_classes(self) -> list[str]:
        return [self.classes[label] for label in self._labels]

    def name(self, index: int) -> str:
        """Where the image lies, for people to read."""
        return self.source.location(index)

    def read(self, index: int) -> bytes:
        try:
            return self.source.read(index)
        except (DataError, OSError) as error:
            raise self._unreadable(index, error) from None

    def read_or_empty(self, index: int) -> bytes:
        """For a caller that goes on to `image`, which then says what is wrong."""
        try:
            return self.read(index)
        except DataError:
            return b""

    def image(self, index: int, encoded: bytes = b"") -> Image:
        encoded = encoded or self.read(index)
        try:
            return decode(encoded, self.exif)
        except DataError as error:
            raise self._unreadable(index, error) from None

    def _unreadable(self, index: int, error: Exception) -> DataError:
        return DataError(f"Cannot read {self.name(index)}: {getattr(error, 'strerror', None) or error}.")
