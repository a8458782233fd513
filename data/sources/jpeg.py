"""A fast decoder for plain JPEGs, which decodes no more than a crop needs.

It saves work in two ways. A baseline JPEG is one stream from top to bottom, so with a smaller height in its header the
decoder stops below the crop. And any JPEG can be decoded at 1/2, 1/4 or 1/8 of its size, from the low frequencies of
each block. The top and the sides cannot be skipped: where a block lies in the stream depends on all blocks before it.
"""

import math
import struct
import warnings
from typing import NamedTuple

import numpy as np
import PIL.Image
import simplejpeg

from vitkiln.data.shapes import Box, Image, Region, Wanted

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
ORIENTATION = 0x112  # Its tag in EXIF data.
MIN_PIXELS_TO_REDUCE = 256 * 256  # A smaller image decodes in no time, so it is not worth the change in its pixels.

_BASELINE, _PROGRESSIVE, _APP1, _SCAN = 0xC0, 0xC2, 0xE1, 0xDA
_EXTRA_ROWS = 3  # The colours of the last rows are interpolated with those below them.
_MAX_SEGMENTS = 256
_UNWRITTEN = np.array([1, 254, 3], np.uint8)  # A colour that marks a pixel until the decoder has written it.


class _Header(NamedTuple):
    frame: int  # The offset of the frame header, which holds the height.
    is_one_scan: bool
    orientation: int  # As in EXIF, from 1 to 8.


def decode_plain_jpeg(
    encoded: bytes, wanted: Wanted | None, exif: bool, max_pixels: int
) -> tuple[Image, tuple[int, int]] | None:
    """Return the wanted region, and the whole image's height and width. None leaves the file to the general decoder.

    Training and evaluation both come through here, so they agree on which damaged files they accept.
    """
    header = _read_header(encoded, exif) if encoded.startswith(JPEG_START) else None
    if header is None:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(encoded)
    except (ValueError, KeyError):
        return None
    if colours not in ("YCbCr", "Gray") or not 0 < height * width <= max_pixels:
        return None
    size = (width, height) if header.orientation > 4 else (height, width)  # As it is seen.
    region = wanted(size[1] / size[0]) if wanted else Region(Box(), *size)
    scale = _largest_reduction(region, size)

    # Find the crop in the upright image, and then the last stored row that it touches.
    stored = np.empty((math.ceil(height / scale), math.ceil(width / scale), 3), np.uint8)
    upright = turned(stored, header.orientation)
    rows, columns = region.box.pixels(upright.shape[0], upright.shape[1], least=1)
    span = columns if header.orientation > 4 else rows
    last = len(stored) - span.start if header.orientation in (3, 4, 6, 7) else span.stop
    needed = min(height, (last + _EXTRA_ROWS) * scale) if header.is_one_scan else height
    if not _decode_rows(encoded, header, needed, scale, stored):
        return None
    crop = upright[rows, columns]
    return (crop if header.orientation == 1 else np.ascontiguousarray(crop)), size


def jpeg_complaint(encoded: bytes) -> str | None:
    """Return the warning about a JPEG that decodes all the same, such as "premature end of data"."""
    try:
        simplejpeg.decode_jpeg(encoded, min_height=1, min_width=1)  # The smallest scale still reads all the data.
    except ValueError as error:
        return str(error)
    except KeyError:  # simplejpeg has no name for a few rare kinds of chroma subsampling. They are not damage.
        pass
    return None


def _largest_reduction(region: Region, size: tuple[int, int]) -> int:
    """Return 1, 2, 4 or 8. The crop stays at least as large as it will be rendered, so the resize only shrinks it."""
    if size[0] * size[1] < MIN_PIXELS_TO_REDUCE or min(size) < 64:
        return 1
    shrunk_by = min(region.box.height * size[0] / region.height, region.box.width * size[1] / region.width)
    return next((scale for scale in (8, 4, 2) if scale <= shrunk_by), 1)


def _decode_rows(encoded: bytes, header: _Header, rows: int, scale: int, out: Image) -> bool:
    """Decode the first `rows` rows, reduced by `scale`, into the top of `out`. Return whether that worked."""
    shape, view = (math.ceil(rows / scale), out.shape[1], 3), memoryview(encoded)
    out[shape[0] - 1, -1] = _UNWRITTEN
    # Write the smaller height into the frame header. Strict mode would then object to the data that is left over.
    shortened = b"".join((view[: header.frame + 5], struct.pack(">H", rows), view[header.frame + 7 :]))
    smallest = {"min_height": shape[0], "min_width": shape[1]} if scale > 1 else {}
    try:
        decoded = simplejpeg.decode_jpeg(shortened, buffer=out, strict=False, **smallest)
    except (ValueError, KeyError):
        return False
    # After a warning, the decoder hides a fatal error and returns without having written the image. It writes from
    # the top down, so the last pixel tells.
    return bool(decoded.shape == shape and out[shape[0] - 1, -1].tobytes() != _UNWRITTEN.tobytes())


def turned(stored: Image, orientation: int) -> Image:
    """Return an upright view of the stored pixels, given their EXIF orientation."""
    if orientation in (3, 4, 6, 7):
        stored = stored[::-1]
    if orientation in (2, 3, 7, 8):
        stored = stored[:, ::-1]
    return stored.swapaxes(0, 1) if orientation > 4 else stored


def _read_header(encoded: bytes, exif: bool) -> _Header | None:
    """Parse the segments before the scan. Return None for a rare kind of JPEG, no end marker or unreadable EXIF."""
    offset, frame, orientation = 2, None, None
    for _ in range(_MAX_SEGMENTS):
        if offset + 10 > len(encoded) or encoded[offset] != 0xFF:
            return None
        marker, end = encoded[offset + 1], offset + 2 + (encoded[offset + 2] << 8 | encoded[offset + 3])
        if marker == _SCAN:
            if frame is None or encoded.rfind(JPEG_END, offset) < 0:  # Phones append data after the end marker.
                return None
            is_one_scan = encoded[frame + 1] == _BASELINE and encoded[offset + 4] == encoded[frame + 9]
            return _Header(frame, is_one_scan, orientation or 1)
        if marker in (_BASELINE, _PROGRESSIVE):
            frame = offset
        elif exif and marker == _APP1 and orientation is None and encoded.startswith(b"Exif\0\0", offset + 4):
            orientation = _orientation(encoded[offset + 4 : end])
            if orientation is None:
                return None
        offset = end
    return None


def _orientation(segment: bytes) -> int | None:
    try:
        with warnings.catch_warnings(action="error"):
            tags = PIL.Image.Exif()
            tags.load(segment)
            orientation = tags.get(ORIENTATION, 1)
    except Exception:  # Damaged EXIF data can make Pillow raise nearly anything.
        return None
    return int(orientation) if orientation in range(1, 9) else 1
