"""Images to predict on: files, folders of them, and images in memory."""

import io
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from vitkiln.utils.errors import DataError

from ..shapes import Wanted
from ..sources.decode import Decoding
from ..sources.entries import Scan, report_skipped
from ..sources.walking import walk
from ..targets.base import UNLABELLED
from ..targets.no_labels import Unlabelled
from .custom import CustomImages
from .images import Sample


class GivenImages(CustomImages):
    """In the order given. A folder stands for the images below it."""

    def __init__(self, images: Any, decoding: Decoding) -> None:
        is_one_array = isinstance(images, np.ndarray | torch.Tensor) and images.ndim in (2, 3)
        is_one = is_one_array or isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable)
        found = [each for image in ([images] if is_one else images) for each in _expanded(image, decoding)]
        super().__init__(found, [], decoding, Unlabelled())

    def name(self, index: int) -> str:
        return image if isinstance(image := self.dataset[index], str) else f"image {index}"

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        image = self.dataset[index]
        if isinstance(image, str):
            return self.decoded(index, UNLABELLED, Path(image).read_bytes, needed)
        return self.to_sample(index, (image, None), needed)


def _expanded(image: Any, decoding: Decoding) -> list[Any]:
    if isinstance(image, PIL.Image.Image):
        # This also reads a lazily opened file, whose position forked workers would otherwise share.
        return [PIL.ImageOps.exif_transpose(image) if decoding.exif else image.copy()]
    if isinstance(image, io.IOBase):
        return [image.read()]
    if not isinstance(image, str | os.PathLike):
        return [image]
    path, scan = os.path.expanduser(os.fsdecode(image)), Scan()
    if not os.path.exists(path):
        raise DataError(f"There is no {path}.")
    found = [os.path.join(path, name) for name in walk(path, scan)] if os.path.isdir(path) else [path]
    report_skipped(path, scan.skipped)
    if not found:
        raise DataError(f"{path} holds no images.")
    return found
