"""The smaller or decoded copies of images that `pack` makes. See docs/reference/file_formats.md.

A copy records its original's size and checksum. Views are drawn from that size, and a logit store compares that
checksum, so a store that was saved from the originals also serves their copies.
"""

import struct
from typing import NamedTuple

import cv2
import numpy as np

from vitkiln.data.shapes import Box, Image, Wanted
from vitkiln.utils.errors import DataError

_PIXELS_START = b"VKP1"
_PIXELS_HEADER = struct.Struct("<4s6I")  # The start, a kind, the height and width, and the three fields of `Original`.
_GREY, _NV12, _UNREADABLE = range(3)
# A JPEG's application segment 9, directly after its start marker.
_JPEG_TAG = b"\xff\xd8\xff\xe9\x00\x16vitkiln\0"
_ORIGINAL = struct.Struct("<3I")
# BT.601 with its limited range, which is what OpenCV converts back. The last column is an offset.
_TO_Y = np.array([[65.481 / 255, 128.553 / 255, 24.966 / 255, 16]])
_TO_UV = np.array([[-37.797 / 255, -74.203 / 255, 112 / 255, 128], [112 / 255, -93.786 / 255, -18.214 / 255, 128]])

Encoded = bytes | memoryview  # A copy of pixels is a view of its memory-mapped shard.


class Original(NamedTuple):
    height: int
    width: int
    checksum: int  # The CRC-32 of its file.


def is_pixels(encoded: Encoded) -> bool:
    return bytes(encoded[:4]) == _PIXELS_START and len(encoded) >= _PIXELS_HEADER.size


def original_of(encoded: Encoded) -> Original | None:
    """Return what a copy records of its original, or None for any other image."""
    if is_pixels(encoded):
        return Original(*_PIXELS_HEADER.unpack_from(encoded)[4:])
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
        return _PIXELS_HEADER.pack(_PIXELS_START, _GREY, height, width, *original) + red.tobytes()
    even = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    brightness = cv2.transform(even, _TO_Y)
    colour = cv2.transform(cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), _TO_UV)
    return _PIXELS_HEADER.pack(_PIXELS_START, _NV12, height, width, *original) + brightness.tobytes() + colour.tobytes()


def unreadable_copy(cause: str) -> bytes:
    """Return a stand-in for an image that could not be decoded. Decoding it fails for the same cause."""
    return _PIXELS_HEADER.pack(_PIXELS_START, _UNREADABLE, 0, 0, 1, 1, 0) + cause.encode(errors="replace")


def read_pixels(encoded: Encoded, wanted: Wanted | None) -> tuple[Image, tuple[int, int]]:
    """Return the wanted region, and the original's height and width. Only the region's bytes are touched."""
    _, kind, height, width, full_height, full_width, _ = _PIXELS_HEADER.unpack_from(encoded)
    data = np.frombuffer(encoded, np.uint8, offset=_PIXELS_HEADER.size)
    if kind == _UNREADABLE:
        raise DataError(data.tobytes().decode(errors="replace"))
    even_height, even_width = height + height % 2, width + width % 2
    sizes = {_GREY: height * width, _NV12: even_height * even_width * 3 // 2}
    if sizes.get(kind) != len(data) or not all((height, width, full_height, full_width)):
        raise DataError("its shard is damaged")
    box = wanted(full_width / full_height).box if wanted else Box()
    rows, columns = box.pixels(height, width, least=1)
    if kind == _GREY:
        return cv2.cvtColor(data.reshape(height, width)[rows, columns], cv2.COLOR_GRAY2RGB), (full_height, full_width)

    # Colour belongs to blocks of 2 by 2 pixels, so convert the blocks that the region touches.
    top, bottom, left, right = rows.start // 2, (rows.stop + 1) // 2, columns.start // 2, (columns.stop + 1) // 2
    planes = data.reshape(-1, even_width)
    brightness = planes[2 * top : 2 * bottom, 2 * left : 2 * right]
    colour = planes[even_height:].reshape(-1, even_width // 2, 2)[top:bottom, left:right]
    blocks = cv2.cvtColorTwoPlane(brightness, colour, cv2.COLOR_YUV2RGB_NV12)
    region = blocks[rows.start % 2 :, columns.start % 2 :][: rows.stop - rows.start, : columns.stop - columns.start]
    return region, (full_height, full_width)
