"""Decoding only a crop, at a reduced scale, against Pillow's decoding and resizing of the whole image."""

import io
import random
from unittest.mock import MagicMock

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers.configs import NAFLEX, tiny_config
from helpers.images import picture
from helpers.layouts import distinct, write
from vitkiln.data import build_loader
from vitkiln.data.render.frames import cut, resize
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources import jpeg
from vitkiln.data.sources.decode import Decoding, decode_region


def photo(orientation=1, **options):
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(picture(0, 603, 811)).save(file := io.BytesIO(), "JPEG", quality=95, exif=exif, **options)
    return file.getvalue()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("progressive", [False, True])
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


@pytest.mark.parametrize("settings", [{}, NAFLEX, {"TEST.CROP_MODE": "border"}, {"TEST.CROP_BORDER": 40}])
def test_training_and_evaluation_batches_hardly_change(tmp_path, settings, monkeypatch):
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
