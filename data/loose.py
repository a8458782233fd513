"""Image files without labels, to predict on."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .dataset import ImageDataset
from .errors import DataError
from .sources.folder import walk


class LooseImages(ImageDataset):
    """The files given, and the images under the folders given, in that order. It has no source and no index."""

    def __init__(self, paths: Sequence[str], exif: bool) -> None:
        self.classes, self.exif = [], exif
        self.files: list[str] = []
        for path in paths:
            if not os.path.exists(path):
                raise DataError(f"There is no {path}.")
            found = [os.path.join(path, name) for name in walk(path, lambda _: None)] if os.path.isdir(path) else [path]
            if not found:
                raise DataError(f"{path} holds no images.")
            self.files += found

    def __len__(self) -> int:
        return len(self.files)

    def labels_of(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.full(len(ids), -1)

    def name(self, index: int) -> str:
        return self.files[index]

    def read(self, index: int) -> bytes:
        try:
            return Path(self.files[index]).read_bytes()
        except OSError as error:
            raise self._unreadable(index, error) from None
