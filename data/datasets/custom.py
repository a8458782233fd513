"""Users' own data sets, and the images that they give to predict on, as `Images`."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images, Sample
from vitkiln.data.labels.base import UNLABELLED, Label, Target, Unlabelled
from vitkiln.data.shapes import Image, Wanted
from vitkiln.data.sources.decode import (
    Decoding,
    as_rgba,
    cut_region,
    decode,
    is_deep,
    is_min_white,
    open_with_pillow,
    read_header,
)
from vitkiln.data.sources.entries import Scan, is_image, is_unreadable_image, report_skipped, walk
from vitkiln.data.sources.jpeg import ORIENTATION, turned
from vitkiln.data.sources.levels import on_background, to_eight_bits
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import DataError
from vitkiln.utils.user_code import user_code

_FORMATS = ("JPEG", "MPO", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")  # Pillow's names of those that we read.


def as_pixels(image: Any, decoding: Decoding | None = None) -> Image:
    """Convert a PIL image, a channels-last array or a channels-first tensor to a `[H, W, 1 or 3]` uint8 array."""
    if isinstance(image, PIL.Image.Image):
        image = _from_pillow(image, decoding or Decoding(background=AUTO, white_level=AUTO))
    elif isinstance(image, torch.Tensor) and image.dtype == torch.uint8:
        image = image.numpy().transpose(1, 2, 0) if image.ndim == 3 else image.numpy()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size:
        if image.ndim == 2:
            return image[..., None]
        if image.ndim == 3 and image.shape[2] in (1, 3):
            return image
    shown = f"{type(image).__name__} {getattr(image, 'dtype', '')} {tuple(getattr(image, 'shape', ()))}"
    raise DataError(
        f"Expected a PIL image, a uint8 [H, W, C] array or a uint8 [C, H, W] tensor of 1 or 3 channels; got {shown}."
    )


def _from_pillow(image: PIL.Image.Image, decoding: Decoding) -> Image:
    """Return the pixels that decoding the image's file would give, but for its EXIF orientation."""
    white_level = decoding.white_level
    if (encoded := _deep_file_of(image)) and (white_level or image.format == "PPM"):
        pixels = decode(encoded, replace(decoding, exif=False))
        return pixels[..., 0] if image.mode.startswith(("I", "F")) and not image.has_transparency_data else pixels
    needs_background = bool(decoding.background) and image.has_transparency_data
    if not image.mode.startswith(("I", "F")):
        if needs_background:
            return on_background(as_rgba(image), decoding.background)
        return np.array(image if image.mode in ("L", "RGB") else image.convert("L" if image.mode == "1" else "RGB"))

    values = np.array(image)  # Pillow's own conversion clips deep images at 255 instead of scaling them.
    is_converted = image.mode in ("I", "F") and white_level in (None, AUTO) and values.max() <= 255
    if is_converted and not (image.mode == "F" and values.max() <= 1):  # From 8 bits, as by `convert("F")`.
        return np.array(image.convert("L"))
    grey = to_eight_bits(values.astype(np.uint16) if image.mode.startswith("I;16") else values, white_level)
    if not needs_background:
        return grey
    return on_background(np.dstack([grey, grey, grey, as_rgba(image)[..., 3]]), decoding.background)


def _unread_file_of(image: Any) -> bytes | None:
    """Return the file of an image that is still as `Image.open` returned it."""
    is_untouched = getattr(image, "tile", None) and image.fp and not (image.tell() or image.decoderconfig)
    if not is_untouched or image.format not in _FORMATS:
        return None
    place = image.fp.tell()
    image.fp.seek(0)
    encoded = bytes(image.fp.read())
    image.fp.seek(place)
    return encoded


def _deep_file_of(image: Any) -> bytes | None:
    """Return the file of an unedited image of more than 8 bits, if Pillow would decode it wrongly.

    Pillow drops the low bits of colours, rescales a PGM, and ignores that a TIFF's 0 may be white.
    """
    is_coloured = image.format in ("PNG", "TIFF") and image.mode.startswith("RGB")
    if not (is_coloured or image.format == "PPM" or (image.format == "TIFF" and is_min_white(image))):
        return None
    encoded = unread = _unread_file_of(image)
    if not unread and os.path.isfile(getattr(image, "filename", "")):
        encoded = Path(image.filename).read_bytes()
    if not (encoded and is_deep(encoded, read_header(encoded))):
        return None
    return encoded if unread or open_with_pillow(encoded).tobytes() == image.tobytes() else None


def declared_classes(dataset: Any) -> list[str] | None:
    """Return the data set's `classes` attribute, looking through wrappers such as `Subset` and `map_dataset`."""
    while dataset is not None and not hasattr(dataset, "classes"):
        dataset = getattr(dataset, "dataset", None)
    return None if dataset is None else [str(name) for name in dataset.classes]


def _targets_of(dataset: Any) -> Any:
    """Return the data set's `targets`, or those that a wrapper such as `Subset` selects, or else None."""
    if hasattr(dataset, "indices") and (inner := _targets_of(getattr(dataset, "dataset", None))) is not None:
        return [inner[int(index)] for index in dataset.indices]
    return getattr(dataset, "targets", None)


def unpack_item(item: Any, name: str, may_be_bare: bool = False) -> tuple[Any, Any, str | None]:
    """Return an item's image, label and caption. With `may_be_bare`, it may be an image alone."""
    if isinstance(item, Mapping) and "image" in item:
        return item["image"], item.get("label"), item.get("caption")
    if may_be_bare and isinstance(item, PIL.Image.Image | np.ndarray | torch.Tensor | str | bytes | os.PathLike):
        return item, None, None
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise DataError(f"The data set's {name} is not (image, label), or a dict with those keys.")
    if len(item) > 2 and isinstance(item[2], float | np.floating):
        raise DataError(f"The data set's {name} has a number as its caption. Put several numbers in one list.")
    return item[0], item[1], item[2] if len(item) > 2 else None


class CustomImages(Images):
    """A user's map-style data set. Items are `(image, label)`, `(image, label, caption)`, or dicts with those keys.

    An image may also be a path or encoded bytes, and a label may be a class name.
    """

    def __init__(
        self, dataset: Any, classes: Sequence[str], decoding: Decoding, target: Target, origin: str = ""
    ) -> None:
        """`origin` says where the data set comes from, so that a later run can tell that it has the same items."""
        self.dataset, self.classes, self.decoding, self.target = dataset, list(classes), decoding, target
        self.origin = origin
        self._label_of = {name: label for label, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.dataset)

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        with user_code(f"the data set, at item {index}"):
            # Inside, because a lazily opened PIL image is only read when it is converted.
            return self.to_sample(index, self.dataset[index], needed)

    def to_sample(self, index: int, item: Any, needed: Wanted | None = None) -> Sample:
        """Decode an item that has been read from the data set."""
        image, label, caption = self._unpack(index, item)
        if isinstance(image, bytes):
            return self.decoded(index, label, lambda: image, needed)._replace(caption=caption)
        if isinstance(image, str | os.PathLike):
            sample = self.decoded(index, label, Path(image).read_bytes, needed)
            return sample._replace(caption=caption, error=sample.error and f"{image}: {sample.error}")
        try:
            pixels = np.require(as_pixels(image, self.decoding), requirements=["C_CONTIGUOUS", "WRITEABLE"])
        except DataError as error:
            raise DataError(f"The data set's {self.name(index)}: {error}") from None
        if pixels.shape[2] == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
        upright = pixels
        if isinstance(image, PIL.Image.Image) and self.decoding.exif:
            upright = np.ascontiguousarray(turned(pixels, image.getexif().get(ORIENTATION, 1)))
        region, size = cut_region(upright, needed)
        return Sample(region, label, size, pixels.data, caption)

    def undecoded(self, index: int) -> tuple[Any, Label]:
        with user_code(f"the data set, at item {index}"):
            image, label, _ = self._unpack(index, self.dataset[index])
            if isinstance(image, PIL.Image.Image):
                return _deep_file_of(image) or image, label
        return Path(image).read_bytes() if isinstance(image, str | os.PathLike) else image, label

    def label_sets(self) -> tuple[list[tuple[int, ...]], NDArray[np.int64]]:
        targets = _targets_of(self.dataset)
        if targets is None or len(targets) != len(self):
            raise DataError(
                "Balanced sampling and class weights from the counts need all labels in advance. Give the data set an "
                "attribute `targets` that lists them, as torchvision's have."
            )
        rows: dict[Label, int] = {}
        row_of_image = [rows.setdefault(self._label(index, label), len(rows)) for index, label in enumerate(targets)]
        return list(map(self.target.classes_in, rows)), np.array(row_of_image)

    def some_labels(self) -> NDArray[Any]:
        targets = _targets_of(self.dataset)
        if targets is None or len(targets) != len(self):
            return super().some_labels()
        some = self.some_ids(8)  # `targets` may be something else, or be changed as each item is read.
        with suppress(DataError):
            listed = self.target.collate([self._label(*item) for item in enumerate(targets)], len(self.classes))
            read = self.target.collate([self.sample(index).label for index in some], len(self.classes))
            if np.allclose(listed[some], read, equal_nan=True):
                return listed
        return super().some_labels()

    def _unpack(self, index: int, item: Any) -> tuple[Any, Label, str | None]:
        image, label, caption = unpack_item(item, self.name(index), may_be_bare=not self.labelled)
        has_only_a_caption = label is None and caption and self.target.lacks_label(UNLABELLED)
        return image, UNLABELLED if has_only_a_caption else self._label(index, label), caption

    def _label(self, index: int, label: Any) -> Label:
        try:
            return self.target.from_item(label, self._label_of)
        except ValueError as problem:
            raise DataError(f"The data set's {self.name(index)} has the label {label!r:.80}, {problem}") from None


class GivenImages(CustomImages):
    """The images that a user gives to predict on, in their order. A folder stands for the images below it."""

    def __init__(self, images: Any, decoding: Decoding) -> None:
        is_one_array = isinstance(images, np.ndarray | torch.Tensor) and images.ndim in (2, 3)
        is_one = is_one_array or isinstance(images, str | bytes | io.IOBase) or not isinstance(images, Iterable)
        items = [each for image in ([images] if is_one else images) for each in _expand(image)]
        super().__init__(items, [], decoding, Unlabelled())

    def name(self, index: int) -> str:
        return image if isinstance(image := self.dataset[index], str) else f"image {index}"

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        image = self.dataset[index]
        if isinstance(image, str):
            return self.decoded(index, UNLABELLED, Path(image).read_bytes, needed)
        return self.to_sample(index, (image, None), needed)


def _images_below(folder: str, scan: Scan) -> list[str]:
    """List the images. Those in a format that we cannot read stay, to be reported, unless they have a readable copy."""
    names = list(walk(folder, scan, lambda name: is_image(name) or is_unreadable_image(name)))
    readable = {os.path.splitext(name)[0] for name in names if is_image(name)}
    return [name for name in names if is_image(name) or os.path.splitext(name)[0] not in readable]


def _expand(image: Any) -> list[Any]:
    """Return the items for one thing that the user gave: a path, a folder, an open file or an image."""
    if isinstance(image, PIL.Image.Image):
        # Either way it is read now, because forked workers would share the position in its file.
        return [_unread_file_of(image) or _deep_file_of(image) or image.copy()]
    if isinstance(image, io.IOBase):
        return [image.read()]
    if not isinstance(image, str | os.PathLike):
        return [image]
    path, scan = os.path.expanduser(os.fsdecode(image)), Scan()
    if not os.path.lexists(path):  # A broken link is one of the unreadable files.
        raise DataError(f"There is no {path}.")
    files = [os.path.join(path, name) for name in _images_below(path, scan)] if os.path.isdir(path) else [path]
    report_skipped(path, scan.skipped)
    if not files:
        raise DataError(f"{path} holds no images.")
    return files
