"""The smaller or decoded copies of images that `pack` makes. See docs/reference/file_formats.md.

A copy records its original's size and checksum. Views are drawn from that size, and a logit store compares that
checksum, so a store that was saved from the originals also serves their copies.
"""

import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from vitkiln.data.shapes import Box, Image, Region, Wanted
from vitkiln.utils.errors import DataError

_PIXELS_START = b"VKP1"
PIXELS_HEADER = struct.Struct("<4s6I")  # The start, a kind, the height and width, and the three fields of `Original`.
_GREY, _NV12, _UNREADABLE = range(3)
# A JPEG's application segment 9, directly after its start marker.
_JPEG_TAG = b"\xff\xd8\xff\xe9\x00\x16vitkiln\0"
_ORIGINAL = struct.Struct("<3I")
# BT.601 with its limited range, which is what OpenCV converts back. The last column is an offset.
TO_Y = np.array([[65.481 / 255, 128.553 / 255, 24.966 / 255, 16]])
TO_UV = np.array([[-37.797 / 255, -74.203 / 255, 112 / 255, 128], [112 / 255, -93.786 / 255, -18.214 / 255, 128]])

Encoded = bytes | memoryview  # A copy of pixels is a view of its memory-mapped shard.


@dataclass(frozen=True)
class Planes:
    """A region of an NV12 image whose colours are not converted yet. It can be sliced, and NumPy takes it as RGB."""

    brightness: Image  # Of the whole image, whose sides are even.
    colour: Image  # Half as many rows of the same length, in which U and V take turns.
    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.rows), len(self.columns), 3

    def __getitem__(self, region: tuple[slice, slice]) -> "Planes":
        return Planes(self.brightness, self.colour, self.rows[region[0]], self.columns[region[1]])

    def blocks(self) -> tuple[Image, Image]:
        """Return both planes of the blocks that the region touches. One colour belongs to 2 by 2 pixels."""
        top, bottom = self.rows.start // 2, (self.rows.stop + 1) // 2
        columns = slice(self.columns.start & ~1, (self.columns.stop + 1) & ~1)
        return self.brightness[2 * top : 2 * bottom, columns], self.colour[top:bottom, columns]

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Image:
        brightness, colour = self.blocks()
        blocks = cv2.cvtColorTwoPlane(brightness, colour.reshape(len(colour), -1, 2), cv2.COLOR_YUV2RGB_NV12)
        return blocks[self.rows.start % 2 :, self.columns.start % 2 :][: len(self.rows), : len(self.columns)]


class Original(NamedTuple):
    height: int
    width: int
    checksum: int  # The CRC-32 of its file.


def is_pixels(encoded: Encoded) -> bool:
    return bytes(encoded[:4]) == _PIXELS_START and len(encoded) >= PIXELS_HEADER.size


def original_of(encoded: Encoded) -> Original | None:
    """Return what a copy records of its original, or None for any other image."""
    if is_pixels(encoded):
        return Original(*PIXELS_HEADER.unpack_from(encoded)[4:])
    if bytes(encoded[: len(_JPEG_TAG)]) == _JPEG_TAG and len(encoded) >= len(_JPEG_TAG) + _ORIGINAL.size:
        return Original(*_ORIGINAL.unpack_from(encoded, len(_JPEG_TAG)))
    return None


def jpeg_copy(image: Image, original: Original, quality: int) -> bytes:
    """Encode an image as a JPEG that records its original."""
    jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return _JPEG_TAG + _ORIGINAL.pack(*original) + jpeg[2:].tobytes()


def pixels_copy(image: Image, original: Original) -> bytes:
    """Store an image uncompressed: as its grey values, or as NV12, which has one colour for each 2 by 2 pixels."""
    height, width = image.shape[:2]
    red, green, blue = cv2.split(image)
    if np.array_equal(red, green) and np.array_equal(red, blue):
        return PIXELS_HEADER.pack(_PIXELS_START, _GREY, height, width, *original) + red.tobytes()
    even = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    brightness = cv2.transform(even, TO_Y)
    colour = cv2.transform(cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), TO_UV)
    return PIXELS_HEADER.pack(_PIXELS_START, _NV12, height, width, *original) + brightness.tobytes() + colour.tobytes()


def unreadable_copy(cause: str) -> bytes:
    """Return a stand-in for an image that could not be decoded. Decoding it fails for the same cause."""
    return PIXELS_HEADER.pack(_PIXELS_START, _UNREADABLE, 0, 0, 1, 1, 0) + cause.encode(errors="replace")


def spans_to_read(header: bytes, size: int, wanted: Wanted | None) -> list[tuple[int, int]]:
    """Return where the bytes begin and end that `read_pixels` touches after the header, in a copy of that size."""
    _, kind, height, width, full_height, full_width, _ = PIXELS_HEADER.unpack(header)
    if kind == _UNREADABLE or not wanted:
        return [(0, size)]
    rows, start = wanted(full_width / full_height).box.pixels(height, width, least=1)[0], PIXELS_HEADER.size
    if kind == _GREY:
        return [(start + rows.start * width, start + rows.stop * width)]
    top, bottom, width = rows.start // 2, (rows.stop + 1) // 2, width + width % 2
    colour = start + (height + height % 2) * width
    return [(start + 2 * top * width, start + 2 * bottom * width), (colour + top * width, colour + bottom * width)]


def read_pixels(encoded: Encoded, wanted: Wanted | None) -> tuple[Image, tuple[int, int]]:
    """Return the wanted region, and the original's height and width. Only the region's bytes are touched."""
    _, kind, height, width, full_height, full_width, _ = PIXELS_HEADER.unpack_from(encoded)
    data = np.frombuffer(encoded, np.uint8, offset=PIXELS_HEADER.size)
    if kind == _UNREADABLE:
        raise DataError(data.tobytes().decode(errors="replace"))
    even_height, even_width = height + height % 2, width + width % 2
    sizes = {_GREY: height * width, _NV12: even_height * even_width * 3 // 2}
    if sizes.get(kind) != len(data) or not all((height, width, full_height, full_width)):
        raise DataError("its shard is damaged")
    region = wanted(full_width / full_height) if wanted else Region(Box(), height, width)
    rows, columns = region.box.pixels(height, width, least=1)
    if kind == _GREY:
        return cv2.cvtColor(data.reshape(height, width)[rows, columns], cv2.COLOR_GRAY2RGB), (full_height, full_width)
    both = data.reshape(-1, even_width)
    planes: Any = Planes(both[:even_height], both[even_height:], range(height)[rows], range(width)[columns])
    return planes if region.takes_planes else np.asarray(planes), (full_height, full_width)
