"""Formats, colour modes, depths and orientations."""

import io
import random
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from PIL.PngImagePlugin import PngInfo

from helpers.configs import tiny_config
from helpers.images import picture, saved
from helpers.layouts import (
    write,
)
from vitkiln.data import DataError, build_loader
from vitkiln.data.datasets.custom import as_pixels
from vitkiln.data.sources.decode import Decoding, decode, image_size

RGB = Image.fromarray(picture(0, 64, 80))


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("1", "PNG"), ("RGB", "WEBP"),
     ("RGBA", "WEBP"), ("RGB", "BMP"), ("P", "GIF"), ("RGB", "TIFF"), ("RGB", "PPM")],
)  # fmt: skip
def test_colour_modes_and_formats_decode_as_in_pillow(mode, format):
    data = saved(RGB.convert(mode), format)
    assert np.abs(decode(data).astype(int) - np.array(Image.open(io.BytesIO(data)).convert("RGB"))).max() <= 2


def test_a_png_with_large_metadata():
    notes = PngInfo()
    notes.add_text("xmp", "x" * 3_000_000, zip=True)
    assert (decode(saved(RGB, "PNG", pnginfo=notes)) == np.array(RGB)).all()


def test_the_pixel_limit_is_checked_before_decoding():
    data = saved(RGB, "PNG")
    header = b"IHDR" + struct.pack(">2I", 20_000, 10_000) + data[24:29]
    with pytest.raises(DataError, match="limit of 178,956,970 pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_avif_loads_and_a_damaged_one_is_a_bad_image():
    data, rng = saved(RGB, "AVIF", quality=90, speed=10), random.Random(0)
    assert np.abs(decode(data).astype(int) - np.array(RGB)).mean() < 4
    damaged = [data[:offset] + rng.randbytes(4) + data[offset + 4 :] for offset in range(12, 300, 3)]
    refused = 0
    for file in (*damaged, data[:100], data[:-50]):
        try:
            decode(file)
        except DataError:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "WEBP"), ("RGBA", "TIFF")]
)
def test_black_ink_shows_on_a_background(mode, format):
    ink = Image.new(mode, (40, 32))
    ImageDraw.Draw(ink).rectangle((0, 0, 19, 31), fill={"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    options = {"transparency": 0} if mode == "P" else {"lossless": True} if format == "WEBP" else {}
    if mode == "P":
        ink.putpalette([0] * 6)
    decoding = Decoding(background=(255, 128, 0))
    encoded = saved(ink, format, **options)
    assert not decode(encoded).any()
    for pixels in (decode(encoded, decoding), as_pixels(Image.open(io.BytesIO(encoded)), decoding)):
        assert (pixels[0, 0].tolist(), pixels[0, -1].tolist()) == ([0, 0, 0], [255, 128, 0])


def test_the_keys_give_the_decoding():
    keys = {"DATA.APPLY_EXIF": False, "DATA.BACKGROUND": "#ff8000", "DATA.WHITE_LEVEL": 4095}
    assert Decoding.from_config(tiny_config("", keys)) == Decoding(False, (255, 128, 0), 4095)


def test_sixteen_bit_grey_is_scaled():
    grey = np.array(RGB.convert("L"))
    assert (decode(saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG")) == grey[..., None]).all()


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_twelve_bits_fill_the_range_with_a_white_level(format):
    ramp = Image.fromarray(np.array([[0, 2048, 4095, 9000]], np.uint16))
    assert decode(saved(ramp, format))[0, :3, 0].max() <= 16
    for pixels in (
        decode(saved(ramp, format), Decoding(white_level=4095)),
        as_pixels(ramp, Decoding(white_level=4095)),
    ):
        assert pixels[0, :, 0].tolist() == [0, 128, 255, 255]
    assert decode(saved(Image.new("L", (1, 1), 77), format), Decoding(white_level=4095)).max() == 77


@pytest.mark.parametrize("maximum", [15, 100, 255, 1023, 4095, 65535])
@pytest.mark.parametrize(("kind", "channels"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_a_pnm_files_own_maximum_is_white(kind, channels, maximum):
    values = np.repeat([0, maximum // 5, maximum], channels)
    body = values.astype(">u2" if maximum > 255 else "u1").tobytes()
    if kind in ("P2", "P3"):
        body = " ".join(map(str, values)).encode() + b"\n"
    pixels = decode(f"{kind}\n# a comment 7\n3 1\n{maximum}\n".encode() + body)
    assert pixels[0, :, 1].tolist() == pytest.approx([0, 51, 255], abs=1)


def test_float_tiffs_load_or_name_the_cause():
    assert decode(saved(Image.new("F", (4, 3), 0.5), "TIFF")).tolist() == [[[128] * 3] * 4] * 3
    bright = saved(Image.new("F", (4, 3), 500), "TIFF")
    with pytest.raises(DataError, match=r"32-bit samples run from 500 to 500\. Set DATA\.WHITE_LEVEL"):
        decode(bright)
    assert decode(bright, Decoding(white_level=1000)).max() == 128
    with pytest.raises(DataError, match="32-bit ones in colour"):
        decode(cv2.imencode(".tif", np.zeros((4, 4, 3), np.float32))[1].tobytes())


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
def test_a_deep_image_keeps_its_range_on_a_background(suffix):
    pixels = np.array([[[4095, 4095, 4095, 65535], [2048, 2048, 2048, 65535], [0, 0, 0, 0]]], np.uint16)
    decoded = decode(cv2.imencode(suffix, pixels)[1].tobytes(), Decoding(background=(0, 0, 255), white_level=4095))
    assert decoded.tolist() == [[[255] * 3, [128] * 3, [0, 0, 255]]]


def test_rare_headers_of_deep_grey_images():
    def greys(format, decoding, **options):
        Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(file := io.BytesIO(), format, **options)
        return decode(file.getvalue(), decoding)[0, :, 0].tolist()

    assert greys("PNG", Decoding(background=(9, 9, 9)), transparency=0) == [9, 51, 255]
    min_is_white = {"tiffinfo": {262: 0}}
    assert (
        greys("TIFF", Decoding(white_level=65535), **min_is_white)
        == greys("TIFF", Decoding(), **min_is_white)
        == [255, 204, 0]
    )
    assert decode(b"P5\r# note\r1 1\r1023\r\x03\xff").tolist() == [[[255] * 3]]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_turned_image_has_the_aspect_that_it_decodes_to(format):
    exif = Image.Exif()
    exif[0x112] = 6
    encoded = saved(Image.fromarray(picture(0, 32, 64)), format, exif=exif)
    assert decode(encoded).shape[:2] == (64, 32)
    for decoding in (Decoding(), Decoding(exif=False)):
        assert image_size(encoded, decoding) == decode(encoded, decoding).shape[1::-1]


def test_real_photos_are_turned_upright(outside_data):
    photos = sorted((outside_data / "exif").glob("*.jpg"))
    assert len(photos) == 8
    for path in photos:
        theirs = Image.open(path)
        for exif, expected in ((False, theirs), (True, ImageOps.exif_transpose(theirs))):
            assert cv2.absdiff(decode(path.read_bytes(), Decoding(exif)), np.array(expected)).max() <= 2
            assert image_size(path.read_bytes(), Decoding(exif)) == expected.size


@pytest.mark.parametrize(("applied", "shape"), [(True, (80, 64)), (False, (64, 80))])
def test_a_data_set_follows_the_key_for_exif(tmp_path, applied, shape):
    exif = Image.Exif()
    exif[0x112] = 6
    write(tmp_path, {"val/scene/1.jpg": saved(RGB, "JPEG", exif=exif)})
    dataset = build_loader(tiny_config(tmp_path, {"EVAL_MODE": True, "DATA.APPLY_EXIF": applied}))[1]
    assert (dataset[0][0].shape[:2], dataset.aspect(0)) == (shape, shape[1] / shape[0])
