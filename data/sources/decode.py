"""Decoding: encoded bytes to RGB pixels."""

import io
import re
import warnings
import zlib
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import PIL.ImageOps
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.shapes import Image, Wanted
from vitkiln.data.sources.copies import Encoded, is_pixels, original_of, read_pixels
from vitkiln.data.sources.jpeg import JPEG_END, JPEG_START, ORIENTATION, decode_plain_jpeg
from vitkiln.data.sources.levels import Colour, on_background, to_eight_bits
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import DataError

MAX_PIXELS = 178_956_970  # The same limit as that of Pillow, which reads the header for us.
MAX_BYTES = 1 << 30

_BITS_PER_SAMPLE, _PHOTOMETRIC, _MIN_IS_WHITE = 0x102, 0x106, 0  # Two TIFF tags, and a value of the second.
_PNG_METADATA = (b"iCCP", b"iTXt", b"tEXt", b"zTXt")
_PNG_START, _GZIP_START, _TIFF_STARTS = b"\x89PNG", b"\x1f\x8b", (b"II*\0", b"MM\0*")
# The last of the three numbers is the maximum.
_PNM_HEADER = re.compile(rb"P([2356])(?:(?:\s|#[^\r\n]*[\r\n])+(\d+)){3}")


@dataclass(frozen=True)
class Decoding:
    """The settings that decide which pixels a file gives. One that is `AUTO` is chosen for each image by itself."""

    exif: bool = True
    background: Colour | str | None = None  # Shows through transparent pixels. Without it, alpha is dropped.
    white_level: float | str | None = None  # In images of more than 8 bits. By default 65535, or 1 for floats.

    @classmethod
    def from_config(cls, config: CfgNode) -> "Decoding":
        data = config.DATA
        background = tuple(data.BACKGROUND) if isinstance(data.BACKGROUND, list) else data.BACKGROUND
        return cls(bool(data.APPLY_EXIF), background, data.WHITE_LEVEL)

    def describe(self) -> dict[str, Any]:
        """Return the settings as pack.json has them."""
        background = list(self.background) if isinstance(self.background, tuple) else self.background
        return {"apply_exif": self.exif, "background": background, "white_level": self.white_level}


_DEFAULTS = Decoding()


def decode(encoded: Encoded, decoding: Decoding = _DEFAULTS) -> Image:
    """Return `[H, W, 3]` uint8 RGB, whatever the file's own colours and depth."""
    return decode_region(encoded, decoding, None)[0]


def decode_region(encoded: Encoded, decoding: Decoding, wanted: Wanted | None) -> tuple[Image, tuple[int, int]]:
    """Return the wanted region, perhaps at a reduced scale, and the height and width of the whole image.

    For one of `pack`'s copies, those are the height and width of its original.
    """
    if is_pixels(encoded):
        return read_pixels(encoded, wanted)
    encoded = unzipped(bytes(encoded))
    original = original_of(encoded)
    if original and not (original.height and original.width):
        raise DataError("it is damaged or cut short")
    if original and wanted:
        region = wanted(original.width / original.height)
        wanted = lambda _: region  # noqa: E731 - the copy's own aspect is rounded, and could draw another crop
    decoded = decode_plain_jpeg(encoded, wanted, decoding.exif, MAX_PIXELS)
    image, size = decoded or cut_region(_decode_any(encoded, decoding), wanted)
    return image, (original.height, original.width) if original else size


def cut_region(image: Image, wanted: Wanted | None) -> tuple[Image, tuple[int, int]]:
    """Return the wanted region of a decoded image, and that image's height and width."""
    height, width = image.shape[:2]
    if wanted:
        image = image[wanted(width / height).box.pixels(height, width, least=1)]
    return image, (height, width)


def _decode_any(encoded: bytes, decoding: Decoding) -> Image:
    header = read_header(encoded)
    needs_background = bool(decoding.background) and has_alpha(encoded, header)
    if header.format != "AVIF" and not needs_background:
        return _decode_colours(encoded, header, decoding)
    image = open_with_pillow(encoded)  # OpenCV gets transparency wrong, and the orientation of an AVIF.
    image = PIL.ImageOps.exif_transpose(image) if decoding.exif else image
    if not needs_background:
        return np.array(image.convert("RGB"))
    rgba = as_rgba(image)
    if is_deep(encoded, header):  # Pillow cuts or clips deep samples to 8 bits.
        rgba[..., :3] = _decode_colours(encoded, header, decoding)
    return on_background(rgba, decoding.background)


def _decode_colours(encoded: bytes, header: Any, decoding: Decoding) -> Image:
    """Decode to 8-bit RGB with OpenCV, which drops the alpha channel."""
    white_level, pnm_maximum = decoding.white_level, _pnm_maximum(encoded)
    image = read_samples(encoded, header, decoding.exif, keeps_depth=bool(white_level or pnm_maximum))
    if image.dtype != np.uint8:
        image = to_eight_bits(image, pnm_maximum if pnm_maximum and white_level in (None, AUTO) else white_level)
        if header.format == "TIFF" and is_min_white(header):
            image = 255 - image  # OpenCV only does this when it reduces the depth itself.
    elif pnm_maximum:
        image = to_eight_bits(image, pnm_maximum)
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)


def read_samples(encoded: bytes, header: Any, exif: bool = False, keeps_depth: bool = True) -> NDArray[Any]:
    """Return the file's grey or RGB values, unscaled."""
    flags = cv2.IMREAD_COLOR_RGB | (0 if exif else cv2.IMREAD_IGNORE_ORIENTATION)
    if header.format == "TIFF" and header.mode in ("F", "I"):
        image = _with_opencv(encoded, cv2.IMREAD_UNCHANGED)  # OpenCV cannot turn 32-bit grey into colour.
    else:
        image = _with_opencv(encoded, flags | (cv2.IMREAD_ANYDEPTH if keeps_depth else 0))
    if image is None and encoded.startswith(JPEG_START):
        image = _decode_without_end(encoded, flags)
    if image is None:
        np.empty((header.height, header.width, 12), np.uint8)  # libjpeg also gives up for lack of memory. This raises.
        raise DataError("it is damaged or cut short")
    return image


def is_deep(encoded: bytes, header: Any) -> bool:
    """Return whether its samples have more than 8 bits."""
    if header.format == "PNG":
        return encoded[24] == 16
    if header.format == "TIFF":
        return bool(np.max(header.tag_v2.get(_BITS_PER_SAMPLE, 1)) > 8)
    pnm = _PNM_HEADER.match(encoded[:4096])
    return pnm is not None and int(pnm[2]) > 255


def is_min_white(tiff: Any) -> bool:
    """Return whether 0 means white."""
    return bool(tiff.tag_v2.get(_PHOTOMETRIC) == _MIN_IS_WHITE)


def needs_white_level(encoded: bytes, header: Any) -> bool:
    return is_deep(encoded, header) and not _pnm_maximum(encoded)


def has_alpha(encoded: bytes, header: Any) -> bool:
    has_transparent_colour = header.format == "PNG" and b"tRNS" in encoded[: encoded.find(b"IDAT")]
    return has_transparent_colour or bool(header.has_transparency_data)


def as_rgba(image: PIL.Image.Image) -> Image:
    """Convert to RGBA. Of an image of more than 8 bits, only the alpha channel is right."""
    rgba = np.array(image.convert("RGBA"))
    if image.mode.startswith("I") and "transparency" in image.info:  # Pillow compares the clipped values.
        rgba[..., 3] = np.where(np.array(image) == image.info["transparency"], 0, 255)
    return rgba


def open_with_pillow(encoded: bytes) -> PIL.Image.Image:
    """Decode with Pillow, whose errors become a `DataError`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = PIL.Image.open(io.BytesIO(_without_metadata(encoded)))
            image.load()
    except MemoryError:
        raise
    except Exception as error:  # Each of Pillow's readers has its own way to fail.
        raise DataError(f"it is damaged or cut short ({error})") from None
    return image


def _without_metadata(encoded: bytes) -> bytes:
    """Drop a PNG's profile and text, which Pillow refuses if they are large."""
    if not encoded.startswith(_PNG_START):
        return encoded
    kept, start = [encoded[:8]], 8
    while start < len(encoded):
        end = start + 12 + int.from_bytes(encoded[start : start + 4])
        if encoded[start + 4 : start + 8] not in _PNG_METADATA:
            kept.append(encoded[start:end])
        start = end
    return b"".join(kept)


def inflate(packed: bytes, window: int) -> bytes:
    """Decompress at most `MAX_BYTES`. `window` is zlib's `wbits`."""
    inflater = zlib.decompressobj(window)
    try:
        data = inflater.decompress(packed, MAX_BYTES)
    except zlib.error as error:
        raise DataError(f"its compressed data is damaged ({error})") from None
    if not inflater.eof:
        raise DataError(f"its compressed data is cut short, or holds more than {MAX_BYTES:,} bytes")
    return data


def unzipped(encoded: bytes) -> bytes:
    """Decompress a gzipped file, as a few in ImageNet's fall11 release are. Any other is returned as it is."""
    return inflate(encoded, zlib.MAX_WBITS | 16) if encoded.startswith(_GZIP_START) else encoded


def read_header(encoded: bytes) -> Any:
    """Open an image with Pillow, without decoding. Too many pixels are an error: a small file can hold gigabytes."""
    encoded = unzipped(encoded)
    if encoded.startswith(_PNG_START):  # Show Pillow only the first chunk, as it refuses large metadata.
        encoded = encoded[:33] + b"\0\0\0\0IDAT"
    try:
        with warnings.catch_warnings(action="ignore"):
            header = PIL.Image.open(io.BytesIO(encoded))
    except PIL.Image.DecompressionBombError:
        header = None
    except MemoryError:
        raise
    except Exception:  # Each of Pillow's readers has its own way to fail. AVIF's is a RuntimeError.
        raise DataError(_why_unreadable(encoded)) from None
    if header is None or header.width * header.height > MAX_PIXELS:
        raise DataError(f"it has more than the limit of {MAX_PIXELS:,} pixels, and must be shrunk")
    return header


def image_size(encoded: bytes, decoding: Decoding) -> tuple[int, int]:
    """Return the width and height that `decode` gives or, for a copy, those of its original."""
    if original := original_of(encoded):
        return max(1, original.width), max(1, original.height)
    header = read_header(encoded)
    if header.format not in ("JPEG", "MPO", "BMP", "PPM", "GIF"):
        # PNG, TIFF, WebP and AVIF each store their orientation in their own way. Only decoding shows what it does.
        height, width = decode(encoded, decoding).shape[:2]
        return width, height
    on_its_side = decoding.exif and header.format in ("JPEG", "MPO") and header.getexif().get(ORIENTATION, 1) > 4
    return (header.height, header.width) if on_its_side else (header.width, header.height)


def _why_unreadable(encoded: bytes) -> str:
    if not encoded:
        return "it is empty"
    if encoded[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        return "it is a HEIC image, whatever its name says. Convert it to JPEG"
    if encoded.startswith(_TIFF_STARTS):
        return "it is a damaged TIFF, or has 64-bit samples, or 32-bit ones in colour. Convert those to 16 bits"
    is_known_format = encoded.startswith((JPEG_START, _PNG_START)) or encoded[4:11] == b"ftypavi"
    return "it is damaged or cut short" if is_known_format else "it is not an image"


def _pnm_maximum(encoded: bytes) -> int | None:
    """Return the value that means white in a PGM or PPM file, if OpenCV would not scale to it."""
    header = _PNM_HEADER.match(encoded[:4096])
    if not header:
        return None
    maximum, is_text = int(header[2]), header[1] in b"23"
    return None if maximum in (255, 65535) or (is_text and maximum < 255) else maximum


def _with_opencv(encoded: bytes, flags: int) -> Image | None:
    try:
        return cv2.imdecode(np.frombuffer(encoded, np.uint8), flags)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError from None
        return None


def _decode_without_end(encoded: bytes, flags: int) -> Image | None:
    """Decode a JPEG that lacks only its end marker.

    With the marker added, libjpeg would also accept a truncated image and fill it with grey. So decode a second time
    with junk before the marker: only a complete image comes out the same.
    """
    encoded = encoded.removesuffix(JPEG_END[:1])
    plain, padded = (_with_opencv(encoded + junk + JPEG_END, flags) for junk in (b"", bytes(range(1, 255)) * 16))
    return plain if plain is not None and padded is not None and np.array_equal(plain, padded) else None
