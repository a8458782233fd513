"""Writing a split's shards in parallel, each with its index: WebDataset tars of encoded images, or files of pixels."""

import base64
import functools
import io
import itertools
import json
import math
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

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
from vitkiln.data.sources.packed import DESCRIPTION, read_shard_index, shard_path
from vitkiln.utils.errors import DataError, VitkilnError, duration, too_many_bad_images
from vitkiln.utils.files import atomic_write, free_bytes
from vitkiln.utils.log import log, progress
from vitkiln.utils.meters import TimeLeft
from vitkiln.utils.storage.places import put

SHARD_IMAGES = 2048
PIXEL_SHARD_IMAGES = 512  # Pixels are larger and slower to write, so smaller shards keep more workers busy.
DEFAULT_DECODED_SIDE = 320
_TAR_OVERHEAD = 1792  # For each image: two headers, the label's block and half a block of padding.

Append = Callable[[str, bytes], list[int]]  # Adds a named file to a shard, and returns its offset and size.
_ESTIMATED_FROM = 64  # Images.


@dataclass(frozen=True)
class Conversion:
    """What becomes of each image."""

    short_side: int | None
    decoding: Decoding
    decoded: bool = False
    quality: int = 90

    def describe(self) -> dict[str, Any]:
        """For pack.json."""
        format = (
            {"format_version": 2, "decoded": True} if self.decoded else {"format_version": 1, "quality": self.quality}
        )
        return {**format, "short_side": self.short_side, **self.decoding.describe()}

    def split_of(self, dataset: ImageDataset) -> PackableSplit:
        """Tars are shuffled, because WebDataset tools read each from start to end."""
        return PackableSplit(dataset, PIXEL_SHARD_IMAGES if self.decoded else SHARD_IMAGES, shuffle=not self.decoded)

    def stored_size(self, encoded: bytes) -> int:
        return len(self(encoded)) + (0 if self.decoded else _TAR_OVERHEAD)

    def __call__(self, encoded: bytes) -> bytes:
        """In a tar, an image that is small enough keeps its bytes."""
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


@dataclass(frozen=True)
class ShardWriter(Dataset[Any]):
    """A job for the workers: indexing it with a shard's number brings that shard up to date.

    The result lists the images that were left out, or is the error that stopped it. An unreadable image is an
    `error`, or is left out (`skip`).
    """

    split: Packable
    folder: Path
    convert: Conversion
    unreadable: Literal["error", "skip"]

    def __getitem__(self, part: int) -> list[str] | Exception:
        try:
            stamp = self.split.stamp(part)
            return [] if self._is_current(part, stamp) else self._write(part, stamp)
        except (VitkilnError, OSError) as error:
            return error

    def path(self, part: int) -> Path:
        return shard_path(self.folder, part, self.convert.decoded)

    def _is_current(self, part: int, stamp: int) -> bool:
        """A shard that left images out is not: they may be mended by now, and if not must be counted again."""
        index = read_shard_index(self.path(part))
        if index is None or index["left_out"] or "ids" not in index:
            return False
        if index.get("source_stamp") == stamp:
            return True
        # The files were touched or moved. Only their contents tell whether they changed.
        if index["source_checksum"] != functools.reduce(_add_to_checksum, self.split.items(part), 0):
            return False
        self._write_index(part, index | {"source_stamp": stamp})
        return True

    def _write(self, part: int, stamp: int) -> list[str]:
        shard, rows, values, groups, left_out, checksum = self.path(part), [], [], [], [], 0
        ids = []
        with atomic_write(shard) as file, (_concatenating if self.convert.decoded else _tarring)(file) as append:
            for number, item in enumerate(self.split.items(part)):
                checksum = _add_to_checksum(checksum, item)
                try:
                    # Number the members. An image's own name may hold a dot, at which WebDataset would end its key.
                    rows.append(self._add_item(append, f"{part:06}_{number:06}", item))
                    values.append([None if math.isnan(value) else value for value in item.values])
                    groups.append(item.split_group)
                    ids.append((rows[-1][2], *(item.original or id_and_checksum(item.encoded))))
                except DataError as error:
                    if self.unreadable == "error":
                        raise DataError(f"{error} Replace or remove it, then pack again.") from None
                    left_out.append(str(error))
            shard.with_suffix(".json").unlink(missing_ok=True)  # An old index must never describe the new shard.
        source: dict[str, Any] = {"source_checksum": checksum, "source_stamp": stamp}
        source["ids"] = base64.b64encode(np.array(ids, PACKED_ID).tobytes()).decode()
        index = {"bytes": shard.stat().st_size, "images": rows, "left_out": left_out, **source}
        columns: dict[str, list[Any]] = {"values": values, "groups": groups}
        self._write_index(part, index | {name: column for name, column in columns.items() if any(column)})
        return left_out

    def _write_index(self, part: int, index: dict[str, Any]) -> None:
        with atomic_write(self.path(part).with_suffix(".json")) as file:  # Written last: it marks the shard complete.
            file.write(json.dumps(index).encode())

    def _add_item(self, append: Append, key: str, item: Item) -> list[Any]:
        """Returns the item's row of the shard's index."""
        prefix = f"Cannot read {item.where}: "
        try:
            if item.error:
                raise DataError(item.error.removeprefix(prefix).removesuffix("."))
            stored = self.convert(item.encoded)
        except DataError as cause:
            raise DataError(f"{prefix}{cause}.") from None
        suffix = "pixels" if self.convert.decoded else read_header(stored).format.lower()
        row = [item.label, item.name, *append(f"{key}.{'jpg' if suffix in ('jpeg', 'mpo') else suffix}", stored)]
        for kind, text in () if self.convert.decoded else item.sidecars:
            append(f"{key}.{kind}", text.encode())
        if self.split.captions:
            row += append(f"{key}.txt", item.caption.encode()) if item.caption else [0, 0]
        return row


@contextmanager
def _tarring(file: BinaryIO) -> Iterator[Append]:
    with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:

        def append(name: str, data: bytes) -> list[int]:
            member, offset = tarfile.TarInfo(name), archive.offset + tarfile.BLOCKSIZE
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
            return [offset, len(data)]

        yield append


@contextmanager
def _concatenating(file: BinaryIO) -> Iterator[Append]:
    yield lambda _, data: [file.tell(), file.write(data)]


def _add_to_checksum(checksum: int, item: Item) -> int:
    described = (item.label, item.name, item.caption, *item.values, *([item.split_group] if item.split_group else []))
    return zlib.crc32(item.encoded, zlib.crc32(ascii(described).encode(), checksum))


def describe(writer: ShardWriter) -> dict[str, Any]:
    """The contents of the split's pack.json."""
    split = writer.split
    contents = {
        "source": split.fingerprint,
        "shards": split.parts,
        "captions": split.captions,
        "classes": split.classes,
    }
    return writer.convert.describe() | contents | split.description


def write_description(writer: ShardWriter, name: str = DESCRIPTION) -> None:
    """An unchanged file is left alone, so that the indexes which watch it stay valid."""
    path, encoded = writer.folder / name, json.dumps(describe(writer), indent=1).encode()
    writer.folder.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != encoded:
        with atomic_write(path) as file:
            file.write(encoded)


def check_room(writers: Sequence[ShardWriter], advice: str) -> None:
    """Estimates the size of the shards that are not there yet, and refuses if it is not free."""
    count, needed = 0, 0.0
    for writer in writers:
        missing = sum(not writer.path(part).with_suffix(".json").exists() for part in range(writer.split.parts))
        count += missing
        needed += missing and _estimate_bytes(writer) * missing / writer.split.parts
    free = free_bytes(writers[0].folder.parent)
    if count:
        log.info(f"{count} shards left, about {needed / 1e6:,.1f} MB; {free / 1e6:,.0f} MB free")
    if needed > free:
        raise DataError(f"{writers[0].folder.parent} has too little room for about {needed / 1e6:,.0f} MB. {advice}")


def write_shards(writer: ShardWriter, options: LoaderOptions, max_bad_images: int) -> None:
    parts, left_out = range(writer.split.parts), []
    clock = TimeLeft()
    for done, result in enumerate(progress(run_in_workers(writer, parts, options), writer.folder.name), 1):
        if isinstance(result, Exception):
            raise result
        put(shard := writer.path(done - 1), shard.with_suffix(".json"))
        for message in result:
            log.warning(f"{message} It is left out.")
            left_out.append(message)
        if len(left_out) > max_bad_images:
            raise too_many_bad_images(left_out, max_bad_images)
        if clock.line_is_due():
            left = duration(clock.seconds(done, len(parts) - done))
            log.info(f"{writer.folder}: {done} of {len(parts)} shards, about {left} left")


def _estimate_bytes(writer: ShardWriter) -> float:
    """From the first images of shards all over the split, since unshuffled shards hold one class or two."""
    parts, sizes = range(0, writer.split.parts, max(1, writer.split.parts // 16)), []
    for part in parts:
        for item in itertools.islice(writer.split.items(part), max(1, _ESTIMATED_FROM // len(parts))):
            with suppress(DataError):
                sizes.append(writer.convert.stored_size(item.encoded))
    return writer.split.count * sum(sizes) / max(1, len(sizes))
