"""Encoded bytes to RGB pixels."""

import io
import warnings
import zlib

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image

from .errors import DataError
from .ops import Image

MAX_PIXELS = 178_956_970  # Where Pillow, which reads the header for us, also refuses.
MAX_BYTES = 1 << 30

_JPEG_START, _JPEG_END, _GZIP_START = b"\xff\xd8", b"\xff\xd9", b"\x1f\x8b"


def decode(encoded: bytes, exif: bool = True) -> Image:
    """`[H, W, 3]` uint8 RGB, whatever the file's own colours and depth. Alpha is dropped."""
    encoded = _unzipped(encoded)
    image_size(encoded, exif=False)
    flags = cv2.IMREAD_COLOR_RGB | (0 if exif else cv2.IMREAD_IGNORE_ORIENTATION)
    image = _decode(encoded, flags)
    if image is None and encoded.startswith(_JPEG_START):
        image = _decode_without_end(encoded, flags)
    if image is None:
        raise DataError("it is damaged or cut short")
    return image


def inflate(packed: bytes, window: int) -> bytes:
    inflater = zlib.decompressobj(window)
    try:
        data = inflater.decompress(packed, MAX_BYTES)
    except zlib.error as error:
        raise DataError(f"its compressed data is damaged ({error})") from None
    if not inflater.eof:
        raise DataError(f"its compressed data is cut short, or holds more than {MAX_BYTES:,} bytes")
    return data


def _unzipped(encoded: bytes) -> bytes:
    """A few members of ImageNet's fall11 release are gzipped."""
    return inflate(encoded, zlib.MAX_WBITS | 16) if encoded.startswith(_GZIP_START) else encoded


def image_size(encoded: bytes, exif: bool) -> tuple[int, int]:
    """Width and height from the header alone, within the limit: a small file can unpack to many gigabytes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            header = PIL.Image.open(io.BytesIO(_unzipped(encoded)))
            on_its_side = exif and header.getexif().get(PIL.ExifTags.Base.Orientation, 1) in (5, 6, 7, 8)
            width, height = header.size[:: -1 if on_its_side else 1]
    except PIL.Image.DecompressionBombError:
        width = height = MAX_PIXELS
    except (OSError, ValueError, SyntaxError):
        raise DataError("it is not an image" if encoded else "it is empty") from None
    if width * height > MAX_PIXELS:
        raise DataError(f"it has more than the limit of {MAX_PIXELS:,} pixels, and must be shrunk")
    return width, height


def _decode(encoded: bytes, flags: int) -> Image | None:
    try:
        return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error:
        return None


def _decode_without_end(encoded: bytes, flags: int) -> Image | None:
    """Given an end marker, libjpeg also fills a truncated image with grey. Only a whole one ignores added bytes."""
    encoded = encoded.removesuffix(_JPEG_END[:1])
    plain, padded = (_decode(encoded + junk + _JPEG_END, flags) for junk in (b"", bytes(range(1, 255)) * 16))
    return plain if plain is not None and padded is not None and np.array_equal(plain, padded) else None
