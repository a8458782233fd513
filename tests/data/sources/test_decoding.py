"""Files that decode to something other than what they show, or only in part."""

import io
import json
import random
import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from helpers import layouts
from helpers.configs import tiny_config
from helpers.images import decode_top, picture, write_folders
from helpers.runs import run_args
from vitkiln.data.datasets.custom import as_pixels
from vitkiln.data.sources.decode import Decoding, decode, image_size
from vitkiln.main import main
from vitkiln.utils.errors import DataError


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def attempt(encoded, share=None):
    try:
        return decode_top(encoded, share) if share else decode(encoded)
    except DataError:
        return None


def corrupted_jpegs(count):
    rng, image = random.Random(0), Image.fromarray(picture(0, 48, 56))
    options = [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}, {"optimize": True}]
    originals = [saved(image, "JPEG", **option) for option in options] + [saved(image.convert("L"), "JPEG")]
    for _ in range(count):
        data = bytearray(rng.choice(originals))
        scan = data.find(b"\xff\xda")
        for _ in range(rng.randint(1, 3)):
            offset = rng.choice([rng.randrange(2, scan), scan + rng.randrange(14), rng.randrange(scan, len(data) - 3)])
            data[offset] = rng.choice([0, 0xFF, rng.randrange(256)])
        yield bytes(data)


def test_training_and_evaluation_agree_on_corrupted_jpegs_whatever_was_in_memory(monkeypatch):
    empty, accepted = np.empty, 0
    for encoded in corrupted_jpegs(4000):
        results = []
        for leftover in (17, 201):  # As if the image before had left these bytes in the memory that is reused.
            monkeypatch.setattr(np, "empty", lambda *args, level=leftover: (empty(*args) * 0 + level).astype(args[1]))
            results.append(attempt(encoded, 0.5))
        monkeypatch.undo()
        top, whole = results[0], attempt(encoded)
        assert (top is None) == (whole is None)
        if top is not None:
            accepted += 1
            assert np.array_equal(*results)
            assert np.array_equal(top, whole[: len(top)])
    assert 1000 < accepted < 3900


def test_a_warning_does_not_hide_a_fatal_error_in_the_header():
    data = bytearray(saved(Image.new("RGB", (40, 32), "red"), "JPEG"))
    data[data.find(b"\xff\xda") + 12] = 92  # Only a warning.
    assert attempt(bytes(data), 1) is not None
    data[415] = 147
    assert attempt(bytes(data), 1) is None


def test_a_pixel_of_the_marker_colour_is_no_fault():
    for green in range(250, 256):
        data = saved(Image.new("RGB", (16, 16), (1, green, 3)), "JPEG", quality=100)
        assert np.abs(decode(data).astype(int) - np.array(Image.open(io.BytesIO(data)))).max() <= 1


def test_avif_loads_and_a_damaged_one_is_a_bad_image():
    data, rng = saved(Image.fromarray(picture(0, 64, 80)), "AVIF", quality=90), random.Random(0)
    assert np.abs(decode(data).astype(int) - picture(0, 64, 80)).mean() < 4
    damaged = [data[:offset] + rng.randbytes(4) + data[offset + 4 :] for offset in range(12, 300, 3)]
    assert sum(attempt(encoded) is None for encoded in [*damaged, data[:100], data[:-50]]) > 20


@pytest.mark.parametrize(
    ("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("P", "PNG"), ("P", "GIF"), ("RGBA", "WEBP"), ("RGBA", "TIFF")]
)
def test_black_ink_shows_on_a_background(mode, format):
    ink = Image.new(mode, (40, 32))
    ImageDraw.Draw(ink).rectangle((0, 0, 19, 31), fill={"RGBA": (0, 0, 0, 255), "LA": (0, 255), "P": 1}[mode])
    options = {"transparency": 0} if mode == "P" else {"lossless": True} if format == "WEBP" else {}
    if mode == "P":
        ink.putpalette([0] * 6)
    decoding = Decoding.from_config(tiny_config("", {"DATA.BACKGROUND": "#ff8000"}))
    encoded = saved(ink, format, **options)
    assert not decode(encoded).any()
    for pixels in (decode(encoded, decoding), as_pixels(Image.open(io.BytesIO(encoded)), decoding)):
        assert (pixels[0, 0].tolist(), pixels[0, -1].tolist()) == ([0, 0, 0], [255, 128, 0])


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


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_turned_image_has_the_aspect_that_it_decodes_to(format):
    exif = Image.Exif()
    exif[0x112] = 6
    encoded = saved(Image.fromarray(picture(0, 32, 64)), format, exif=exif)
    assert decode(encoded).shape[:2] == (64, 32)
    for decoding in (Decoding(), Decoding(exif=False)):
        assert image_size(encoded, decoding) == decode(encoded, decoding).shape[1::-1]


def test_check_data_names_damaged_blank_and_identical_files_and_passes(tmp_path, capsys):
    root, noise = write_folders(tmp_path / "data"), Image.effect_noise((128, 128), 60)
    extra = {
        "train/ant/cut.jpg": saved(noise, "JPEG")[:1500] + b"\xff\xd9",
        "train/ant/ink.png": saved(Image.new("RGBA", (9, 9)), "PNG"),
        "train/ant/deep.png": saved(Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64)), "PNG"),
        "val/ant/leak.jpg": (root / "train/ant/ant_000.jpg").read_bytes(),
        "train/cat/twice.jpg": (root / "train/bee/bee_000.jpg").read_bytes(),
        "train/cat/harmless.jpg": (root / "train/cat/cat_000.jpg").read_bytes(),
    }
    main(["check-data", *run_args(layouts.write(root, extra), tmp_path / "out")])
    printed = capsys.readouterr().out
    assert re.search(r"cut\.jpg decodes, but may be damaged.*premature end", printed)
    assert "ink.png is blank" in printed and "deep.png" not in printed
    assert "1 may be damaged, 1 are blank or nearly so, and 2 have a copy" in printed
    report = json.loads(next(tmp_path.glob("out/*/*/check_data.json")).read_text())
    assert [[Path(name).name for name in names] for names in report["identical"]] == [
        ["ant_000.jpg", "leak.jpg"],
        ["bee_000.jpg", "twice.jpg"],
    ]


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
