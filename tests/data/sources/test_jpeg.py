"""Decoding only a JPEG's crop, at a reduced scale, against decoding all of it."""

import io
import random
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from helpers.configs import NAFLEX, tiny_config
from helpers.images import decode_top, picture, saved
from helpers.layouts import (
    distinct,
    write,
)
from vitkiln.data import DataError, build_loader
from vitkiln.data.render.frames import cut, resize
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources import jpeg
from vitkiln.data.sources.decode import Decoding, decode, decode_region
from vitkiln.data.sources.jpeg import decode_plain_jpeg

RGB = Image.fromarray(picture(0, 64, 80))


LARGE = Image.fromarray(picture(0, 603, 811))


def photo(orientation=1, **options):
    exif = Image.Exif()
    exif[0x112] = orientation
    return saved(LARGE, "JPEG", quality=95, exif=exif, **options)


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
    for encoded in corrupted_jpegs(1000):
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
    assert 250 < accepted < 975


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


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(progressive):
    data = saved(RGB, "JPEG", quality=95, progressive=progressive)
    for lost in (1, 2):
        assert (decode(data[:-lost]) == decode(data)).all()
    for lost in (20, 200, len(data) // 2, len(data) - 30):
        with pytest.raises(DataError):
            decode(data[:-lost])


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}, {"progressive": True}]
)
def test_decoding_only_the_top_gives_the_same_rows(options):
    for image in (RGB, RGB.convert("L"), RGB.convert("CMYK")):
        data = saved(image, "JPEG", **options)
        whole = decode(data)
        for rows in range(1, 65):
            assert np.array_equal(decode_top(data, rows / 64), whole[:rows])
    with pytest.raises(DataError, match="cut short"):
        decode_top(saved(RGB, "JPEG", **options)[:-200], 0.1)


def test_batches_do_not_depend_on_that_shortcut(small_set, monkeypatch, no_inspection):
    shortcuts = []
    monkeypatch.setattr(
        "vitkiln.data.sources.decode.decode_plain_jpeg",
        lambda *args: shortcuts.append(decode_plain_jpeg(*args)) or shortcuts[-1],
    )
    loader = build_loader(tiny_config(small_set))[2]
    shortcuts.clear()
    fast = list(map(tuple, loader))
    assert sum(each is not None for each in shortcuts) == 48
    monkeypatch.setattr("vitkiln.data.sources.decode.decode_plain_jpeg", lambda *_: None)
    torch.testing.assert_close(fast, list(map(tuple, build_loader(tiny_config(small_set))[2])), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("orientation", "progressive"), [*((turn, False) for turn in range(1, 9)), (1, True), (7, True)]
)
def test_a_crop_is_the_same_at_any_scale_and_orientation(orientation, progressive):
    encoded, rng = photo(orientation, progressive=progressive), random.Random(orientation)
    whole = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))))
    for scale in (1, 2, 4, 8):
        box = Box(rng.uniform(0, 0.4), rng.uniform(0, 0.4), 0.6, 0.5)
        expected = Image.fromarray(cut(whole, box))
        width, height = (int(side / scale / 1.2) for side in expected.size)
        crop, size = decode_region(encoded, Decoding(), MagicMock(return_value=Region(box, height, width)))
        assert size == whole.shape[:2]
        assert crop.shape[:2] == pytest.approx((expected.height / scale, expected.width / scale), abs=1.5)
        difference = resize(crop, height, width, "bicubic") - np.array(expected.resize((width, height)), int)
        assert np.abs(difference).mean() < 4  # The crop may lie up to one reduced pixel off.


def test_fine_stripes_do_not_alias():
    stripes = np.tile(np.array([0, 255, 255, 0, 0], np.uint8), (640, 128))
    Image.fromarray(stripes).save(file := io.BytesIO(), "JPEG", quality=100)
    crop, _ = decode_region(file.getvalue(), Decoding(), lambda _: Region(Box(), 37, 37))
    assert len(crop) == 80
    assert resize(crop, 37, 37, "bicubic").std() < 8 < 100 < stripes[::17, ::17].std()


@pytest.mark.parametrize("settings", [{"TEST.CROP_MODE": "border"}, NAFLEX, {"TEST.CROP_BORDER": 40}])
def test_training_and_evaluation_batches_hardly_change(tmp_path, settings, monkeypatch, no_inspection):
    files = {f"{split}/a/{turn}.jpg": photo(turn) for split in ("train", "val") for turn in range(1, 9)}
    root, plain = write(tmp_path, distinct(files)), {"AUG.AUTO_AUGMENT": "none", "AUG.COLOR_JITTER": 0}

    def first_batches():
        return [next(iter(loader)).samples for loader in build_loader(tiny_config(root, settings, plain))[2:4]]

    reduced = first_batches()
    monkeypatch.setattr(jpeg, "MIN_PIXELS_TO_REDUCE", np.inf)
    full = first_batches()
    for ours, theirs in zip(reduced, full, strict=True):
        ours, theirs = (batch["patches"] if settings == NAFLEX else batch for batch in (ours, theirs))
        assert (ours - theirs).abs().mean() < 0.04
    assert str(reduced[0]) != str(full[0])
