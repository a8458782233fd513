"""Writing a split's shards in parallel, each with its index: WebDataset tars of encoded images, or files of pixels."""

import base64
import io
import itertools
import json
import math
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from torch.utils.data import Dataset

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.loading.workers import LoaderOptions, run_in_workers
from vitkiln.data.pack.splits import Item, Packable, PackableSplit
from vitkiln.data.render.frames import resize
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.copies import Original, is_pixels, jpeg_copy, original_of, pixels_copy
from vitkiln.data.sources.decode import Decoding, decode_region, read_header, unzipped
from vitkiln.data.sources.identity import PACKED_ID, id_and_checksum
from vitkiln.data.sources.packed import BEGUN, DESCRIPTION, read_description, read_shard_index, shard_path
from vitkiln.utils.errors import DataError, RunError, VitkilnError, differences, duration, too_many_bad_images
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log, progress
from vitkiln.utils.meters import TimeLeft
from vitkiln.utils.storage.places import put

T = TypeVar("T")

SHARD_IMAGES = 2048
PIXEL_SHARD_IMAGES = 512  # Pixels are larger and slower to write, so smaller shards keep more workers busy.
DEFAULT_DECODED_SIDE = 320
_TAR_OVERHEAD = 1792  # For each image: two headers, the label's block and half a block of padding.
ESTIMATED_FROM = 64  # Images.

Append = Callable[[str, bytes], list[int]]  # Adds a named file to a shard, and returns its offset and size.


@dataclass(frozen=True)
class Conversion:
    """What becomes of each image: a JPEG or, if `decoded`, pixels, shrunk to `short_side`."""

    short_side: int | None
    decoding: Decoding
    decoded: bool = False
    quality: int = 90

    def describe(self) -> dict[str, Any]:
        """Return its entries of pack.json."""
        shared = {"short_side": self.short_side, **self.decoding.describe()}
        if self.decoded:
            return {"format_version": 2, "decoded": True, **shared}
        return {"format_version": 1, "quality": self.quality, **shared}

    def split_of(self, dataset: ImageDataset) -> PackableSplit:
        """Divide a data set into shards. Tars are shuffled, because WebDataset tools read each from start to end."""
        return PackableSplit(dataset, PIXEL_SHARD_IMAGES if self.decoded else SHARD_IMAGES, shuffle=not self.decoded)

    def __call__(self, encoded: bytes) -> bytes:
        """Return the bytes to store. In a tar, an image that is small enough keeps its bytes."""
        side = self.short_side or math.inf
        if not self.decoded and not is_pixels(encoded) and min(read_header(encoded).size) <= side:
            return unzipped(encoded)
        # Ask for twice the size that is needed, so that the last step is still an antialiased resize.
        image, size = decode_region(encoded, self.decoding, lambda _: Region(Box(), 2 * side, 2 * side))
        original = original_of(encoded) or Original(*size, zlib.crc32(encoded))
        if min(image.shape[:2]) > side:
            height, width = (round(length * side / min(size)) for length in size)
            image = resize(image, height, width, "bicubic")
        return pixels_copy(image, original) if self.decoded else jpeg_copy(image, original, self.quality)


def write_in_workers(
    write_shard: Callable[[Any], T], jobs: Sequence[Any], options: LoaderOptions, folder: Path
) -> Iterator[T]:
    """Yield `write_shard(job)` for each job, in order, and show the progress."""
    clock = TimeLeft()
    for done, result in enumerate(progress(run_in_workers(_Calls(write_shard), jobs, options), folder.name), 1):
        if isinstance(result, Exception):
            raise result
        yield result
        if clock.line_is_due():
            left = duration(clock.seconds(done, len(jobs) - done))
            log.info(f"{folder}: {done} of {len(jobs)} shards, about {left} left")


@dataclass(frozen=True)
class _Calls(Dataset[Any]):
    """Returns a call's error instead of raising it, since a `DataLoader` would wrap its message in a traceback."""

    function: Callable[[Any], Any]

    def __getitem__(self, job: Any) -> Any:
        try:
            return self.function(job)
        except (VitkilnError, OSError) as error:
            return error


@dataclass(frozen=True)
class SplitWriter:
    """Packs one split into `folder`. It leaves out up to `max_bad_images` unreadable images."""

    split: Packable
    folder: Path
    convert: Conversion
    max_bad_images: int

    def _describe(self) -> dict[str, Any]:
        split = self.split
        contents = {"source": split.fingerprint, "shards": split.parts, "captions": split.captions}
        return self.convert.describe() | contents | {"classes": split.classes} | split.description

    def check_folder(self) -> None:
        """Refuse a folder that is neither empty nor an earlier attempt at the same."""
        folder = self.folder
        if name := next((name for name in (DESCRIPTION, BEGUN) if (folder / name).exists()), None):
            begun = dict.fromkeys(self.convert.decoding.describe()) | read_description(folder, name)
            if changed := differences(begun, self._describe(), "in the folder", "now").values():
                raise RunError(f"{folder} was begun differently ({'; '.join(changed)}). Pack into another folder.")
        elif any(folder.glob("[!.]*")):
            raise RunError(f"{folder} holds other files. Pack into another folder.")

    def missing_shards(self) -> int:
        return sum(not self._path(part).with_suffix(".json").exists() for part in range(self.split.parts))

    def bytes_a_shard(self) -> float:
        """Estimate it from the first images of shards all over the split, since unshuffled ones hold a class or two."""
        parts, sizes = range(0, self.split.parts, max(1, self.split.parts // 16)), []
        for part in parts:
            for item in itertools.islice(self.split.items(part), max(1, ESTIMATED_FROM // len(parts))):
                with suppress(DataError):
                    sizes.append(len(self.convert(item.encoded)) + (0 if self.convert.decoded else _TAR_OVERHEAD))
        return sum(sizes) / max(1, len(sizes)) * self.split.count / self.split.parts

    def begin(self) -> None:
        """Write pack.json, and its copy that marks the split as unfinished. A bucket gets only that copy for now."""
        self.folder.mkdir(parents=True, exist_ok=True)
        encoded = json.dumps(self._describe(), indent=1).encode()
        for path in (self.folder / BEGUN, self.folder / DESCRIPTION):
            if not path.exists() or path.read_bytes() != encoded:  # Indexes that watch an unchanged file stay valid.
                with atomic_write(path) as file:
                    file.write(encoded)
        put(self.folder / BEGUN)

    def write_shards(self, options: LoaderOptions) -> None:
        """Bring every shard up to date. Each goes to a bucket as soon as it is finished."""
        left_out = []
        for part, messages in enumerate(write_in_workers(self._update, range(self.split.parts), options, self.folder)):
            put(self._path(part), self._path(part).with_suffix(".json"))
            for message in messages:
                log.warning(f"{message} It is left out.")
            left_out += messages
            if len(left_out) > self.max_bad_images:
                raise too_many_bad_images(left_out, self.max_bad_images)

    def _path(self, part: int) -> Path:
        return shard_path(self.folder, part, self.convert.decoded)

    def _update(self, part: int) -> list[str]:
        """Write the shard unless it is current, and return a message for each image that it leaves out."""
        stamp, index = self.split.stamp(part), read_shard_index(self._path(part))
        if index is None or index["left_out"] or "ids" not in index:
            index = self._write_shard(part)  # Images that were left out may be mended, or must be counted again.
        elif index.get("source_stamp") == stamp:
            return []
        elif index["source_checksum"] != reduce(_add_to_checksum, self.split.items(part), 0):
            index = self._write_shard(part)  # Otherwise the files were only touched or moved.
        with atomic_write(self._path(part).with_suffix(".json")) as file:  # Written last: it marks the shard complete.
            file.write(json.dumps(index | {"source_stamp": stamp}).encode())
        return list(index["left_out"])

    def _write_shard(self, part: int) -> dict[str, Any]:
        """Write the shard, and return its index."""
        shard, rows, ids, left_out, checksum = self._path(part), [], [], [], 0
        columns: dict[str, list[Any]] = {"values": [], "groups": []}
        with atomic_write(shard) as file, _appending(file, as_tar=not self.convert.decoded) as append:
            for number, item in enumerate(self.split.items(part)):
                checksum = _add_to_checksum(checksum, item)
                try:
                    # Number the members. An image's own name may hold a dot, at which WebDataset would end its key.
                    rows.append(self._add_item(append, f"{part:06}_{number:06}", item))
                except DataError as error:
                    if not self.max_bad_images:
                        raise DataError(f"{error} Replace or remove it, then pack again.") from None
                    left_out.append(str(error))
                    continue
                ids.append((rows[-1][2], *(item.original or id_and_checksum(item.encoded))))
                columns["values"].append([None if math.isnan(value) else value for value in item.values])
                columns["groups"].append(item.split_group)
            shard.with_suffix(".json").unlink(missing_ok=True)  # An old index must never describe the new shard.
        index = {"bytes": shard.stat().st_size, "images": rows, "left_out": left_out, "source_checksum": checksum}
        index["ids"] = base64.b64encode(np.array(ids, PACKED_ID).tobytes()).decode()
        return index | {name: column for name, column in columns.items() if any(column)}

    def _add_item(self, append: Append, key: str, item: Item) -> list[Any]:
        """Add the image with its label and caption, and return its row of the shard's index."""
        if item.error:
            raise DataError(item.error)
        try:
            stored = self.convert(item.encoded)
        except DataError as cause:
            raise DataError(f"Cannot read {item.where}: {cause}.") from None
        suffix = "pixels" if self.convert.decoded else read_header(stored).format.lower()
        row = [item.label, item.name, *append(f"{key}.{'jpg' if suffix in ('jpeg', 'mpo') else suffix}", stored)]
        if not self.convert.decoded:
            for kind, text in item.sidecars:
                append(f"{key}.{kind}", text.encode())
        if self.split.captions:
            row += append(f"{key}.txt", item.caption.encode()) if item.caption else [0, 0]
        return row


@contextmanager
def _appending(file: BinaryIO, as_tar: bool) -> Iterator[Append]:
    if not as_tar:
        yield lambda _, data: [file.tell(), file.write(data)]
        return
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:

        def append(name: str, data: bytes) -> list[int]:
            member, offset = tarfile.TarInfo(name), archive.offset + tarfile.BLOCKSIZE
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            return [offset, len(data)]

        yield append


def _add_to_checksum(checksum: int, item: Item) -> int:
    described = (item.label, item.name, item.caption, *item.values, *([item.split_group] if item.split_group else []))
    return zlib.crc32(item.encoded, zlib.crc32(ascii(described).encode(), checksum))
