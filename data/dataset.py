"""A split's images with their labels in the class list that both splits share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from .decode import decode
from .errors import DataError
from .ops import Image
from .sources import Source


class ImageDataset(Dataset[tuple[Image, int]]):
    """Item `i` is a decoded `[H, W, 3]` uint8 image and its label. Images are sorted by class, then by name."""

    def __init__(self, source: Source, classes: Sequence[str]) -> None:
        self.source, self.classes = source, list(classes)
        label_of = {name: label for label, name in enumerate(classes)}
        if unknown := [name for name in source.classes if name not in label_of]:
            raise DataError(
                f"{source.origin} has {len(unknown)} classes that training lacks: {', '.join(unknown[:5])}. "
                "Remove them, or give them training images."
            )
        self._labels = np.array([label_of[name] for name in source.classes], np.int64)

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[Image, int]:
        return self.image(index), int(self._labels[self.source.class_numbers[index]])

    def labels_of(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._labels[self.source.class_numbers[ids]]

    def name(self, index: int) -> str:
        """Where the image lies, for people to read."""
        return self.source.location(index)

    def read(self, index: int) -> bytes:
        try:
            return self.source.read(index)
        except (DataError, OSError) as error:
            raise self._unreadable(index, error) from None

    def image(self, index: int, encoded: bytes | None = None) -> Image:
        encoded = self.read(index) if encoded is None else encoded
        try:
            return decode(encoded)
        except DataError as error:
            raise self._unreadable(index, error) from None

    def _unreadable(self, index: int, error: Exception) -> DataError:
        return DataError(f"Cannot read {self.name(index)}: {error}. Replace or remove it.")
