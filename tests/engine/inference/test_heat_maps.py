"""`explain`, on models whose evidence is known: a red spot on grey."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.calibrated import probe
from helpers.configs import NAFLEX, RESNET, SWIN
from helpers.regression_data import REGRESSION
from vitkiln import VitkilnError
from vitkiln.engine import load
from vitkiln.engine.probe import fitting
from vitkiln.main import main

SPOTS = {"blue": (20, 20, 240), "red": (240, 20, 20)}
CLASS_TOKEN = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "vit_tiny_patch16_224", "MODEL.TIMM.ARGS.depth": 1}


def spotted(spots, size=(96, 96), seed=0):
    """`spots` has each colour's centre, as shares of the height and width."""
    pixels = np.random.default_rng(seed).integers(120, 136, (*size, 3), np.uint8)
    for colour, centre in spots.items():
        (row, column), reach = np.multiply(centre, size).astype(int), min(size) // 8
        pixels[row - reach : row + reach, column - reach : column + reach] = SPOTS[colour]
    return pixels


def peak(heat):
    return np.divide(np.unravel_index(heat.argmax(), heat.shape), heat.shape)


@pytest.fixture(scope="module", autouse=True)
def one_penalty():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_PENALTIES", [1.0])
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng, rows = tmp_path_factory.mktemp("spots"), np.random.default_rng(0), ["file,kind,redness,split"]
    (root / "images").mkdir()
    for number in range(70):
        colour = list(SPOTS)[number % 2]
        Image.fromarray(spotted({colour: rng.uniform(0.2, 0.8, 2)}, seed=number)).save(root / f"images/{number}.png")
        rows.append(f"{number}.png,{colour},{number % 2 + number / 1000},{'val' if number < 6 else 'train'}")
    (root / "labels.csv").write_text("\n".join(rows))
    return root


def fitted(data, output, *settings):
    return probe(data, output, {"DATA.TABLE.LABEL_COLUMN": "kind", "DATA.IMG_SIZE": 96}, *settings)


@pytest.fixture(scope="module")
def resnet(data, tmp_path_factory):
    return fitted(data, tmp_path_factory.mktemp("resnet"), RESNET)


@pytest.mark.parametrize(
    "settings",
    [
        RESNET,
        RESNET | {"TEST.CROP_MODE": "border"},
        RESNET | {"DATA.ASPECT_BUCKETS": [0.7, 1, 1.5]},
        RESNET | {"DATA.MULTI_LABEL": True},
        SWIN | {"DATA.IMG_SIZE": 128, "MODEL.SWIN.DEPTHS": [1] * 4},
        CLASS_TOKEN,
        NAFLEX,
        CLASS_TOKEN | NAFLEX | {"DATA.NAFLEX.PATCH_SIZE": 16},
    ],
    ids=["cnn", "padded", "buckets", "tags", "swin", "vit", "naflex", "naflex with a class token"],
)
def test_each_class_has_its_peak_on_its_spot_in_the_photos_coordinates(data, tmp_path, settings):
    predictor = load(fitted(data, tmp_path, settings))
    places = [{"red": (0.3, 0.35), "blue": (0.7, 0.65)}, {"red": (0.7, 0.35), "blue": (0.3, 0.65)}]
    photos = [spotted(places[0], (150, 200)), spotted(places[1], (170, 130))]
    for colour in SPOTS:
        for heat, photo, spots in zip(predictor.explain(photos, colour), photos, places, strict=True):
            assert (heat.shape, heat.dtype, heat.max()) == (photo.shape[:2], np.float32, 1) and heat.min() >= 0
            assert np.abs(peak(heat) - spots[colour]).max() < 0.2, colour


def test_a_number(data, tmp_path):
    predictor = load(fitted(data, tmp_path, RESNET, REGRESSION, {"DATA.TABLE.LABEL_COLUMN": "redness"}))
    (heat,) = predictor.explain(spotted({"red": (0.75, 0.25), "blue": (0.25, 0.75)}))
    assert np.abs(peak(heat) - (0.75, 0.25)).max() < 0.2


def test_what_the_crop_cuts_off_is_zero_and_a_photo_is_upright(resnet, tmp_path):
    predictor, photo = load(resnet, {"DATA.APPLY_EXIF": True}), spotted({"red": (0.5, 0.4)}, (120, 360))
    (heat,) = predictor.explain(photo)
    # 96 of 109 resized pixels are seen: 105 of the photo's, about its middle.
    rows, columns = np.nonzero(heat)
    assert rows.min() >= 6 and rows.max() < 114 and 126 <= columns.min() < 131 and columns.max() < 234
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(photo)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_allclose(predictor.explain(tmp_path / "turned.png")[0], heat, atol=1e-4)


def test_classes_by_default_by_index_and_for_each_image(resnet):
    predictor, photos = load(resnet), [spotted({colour: (0.4, 0.4)}) for colour in SPOTS]
    with torch.inference_mode():
        by_default = predictor.explain(photos)
    np.testing.assert_array_equal(by_default, predictor.explain(photos, ["Blue", 1]))
    assert not np.allclose(by_default[0], predictor.explain(photos, np.int64(1))[0], atol=0.1)
    assert all(parameter.grad is None for parameter in predictor.model.parameters())
    for classes, message in (("green", "not one of the classes"), (2, "no index"), ([0], "1 classes to explain for 2")):
        with pytest.raises(VitkilnError, match=message):
            predictor.explain(photos, classes)


def test_the_command(resnet, tmp_path):
    for folder, colour in zip("ab", SPOTS, strict=True):
        (tmp_path / "new" / folder).mkdir(parents=True)
        Image.fromarray(spotted({colour: (0.3, 0.3)})).save(tmp_path / "new" / folder / "1.png")
    command = ["explain", "--resume", str(resnet), str(tmp_path / "new"), "--to"]
    main([*command, str(tmp_path / "maps")])
    (tmp_path / "new/notes.jpg").write_text("no image")
    with pytest.raises(SystemExit, match="Cannot read 1 of the 3 images"):
        main([*command, str(tmp_path / "maps")])
    rows = list(csv.DictReader((tmp_path / "maps/explanations.csv").read_text().splitlines()))
    assert [(row["picture"], row["class"]) for row in rows] == [("1.heat.jpg", "blue"), ("1.heat2.jpg", "red")]
    picture = np.array(Image.open(tmp_path / "maps/1.heat.jpg").convert("L"))
    assert picture.shape == (96, 192) and picture[20:38, 116:134].mean() > picture[60:85, 160:185].mean() + 30
    with pytest.raises(SystemExit, match="would count as photos"):
        main([*command, str(tmp_path / "new/maps")])
