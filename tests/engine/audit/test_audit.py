"""`audit`, on data with planted faults."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import run_args, train
from vitkiln.data.datasets.custom import GivenImages
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import load
from vitkiln.engine.audit import duplicates
from vitkiln.engine.audit.duplicates import LEAST_SIMILARITY, align, thumbnail

LINEAR = {"MODEL.FACTORY": "helpers.programs.own_code:linear"}


def write_textures(root):
    """Each class has its colour, and each image a texture of its own."""
    for split, count in (("train", 20), ("val", 6)):
        for label, name in enumerate(("red", "green", "blue")):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                rng = np.random.default_rng([count, label, number])
                values = rng.integers(0, 100, (16, 16, 1)) + 80 * np.eye(3)[label] + rng.integers(0, 40, 3)
                image = Image.fromarray(values.astype(np.uint8)).resize((96, 96), Image.BICUBIC)
                image.save(root / split / name / f"{name}{number}.png")
    return root


def audit(data, to, *settings):
    train(data, to.parent / "unused", *settings, flags=["audit", "--to", str(to)])
    tables = [list(csv.DictReader((to / f"{name}.csv").read_text().splitlines())) for name in ("labels", "duplicates")]
    return *tables, json.loads((to / "summary.json").read_text())


def test_it_finds_what_was_planted_and_changes_nothing(tmp_path):
    data = write_textures(tmp_path / "data")
    (data / "train/red/red3.png").rename(data / "train/blue/wrong.png")
    (data / "val/green/green1.png").rename(data / "val/red/wrong.png")
    Image.open(data / "train/red/red5.png").resize((60, 60)).save(data / "val/red/small.jpg", quality=70)
    Image.open(data / "train/blue/blue5.png").crop((4, 6, 90, 92)).save(data / "train/blue/cropped.png")
    shutil.copy(data / "train/green/green7.png", data / "train/red/copy.png")
    before = {path: hashlib.sha256(path.read_bytes()).digest() for path in data.rglob("*.*")}
    labels, pairs, summary = audit(data, tmp_path / "audit", LINEAR)

    assert before == {path: hashlib.sha256(path.read_bytes()).digest() for path in data.rglob("*.*")}
    assert not (tmp_path / "unused").exists() and len(labels) == len(before)
    assert {(row["name"].removeprefix(f"{data}/"), row["label"], row["suggested"]) for row in labels[:3]} == {
        ("train/blue/wrong.png", "blue", "red"),
        ("val/red/wrong.png", "red", "green"),
        ("train/red/copy.png", "red", "green"),
    }
    assert [{row[side].rpartition("/")[2] for side in ("name", "other")} for row in pairs] == [
        {"small.jpg", "red5.png"},
        {"copy.png", "green7.png"},
        {"cropped.png", "blue5.png"},
    ]
    assert (summary["doubtful_labels"], summary["across_splits"], summary["across_labels"]) == (3, 1, 1)
    assert summary["val"]["acc1"] == pytest.approx(100 * 18 / 19)
    assert summary["val_without_twins"]["acc1"] == pytest.approx(100 * 17 / 18)
    assert all(np.ptp(Image.open(tmp_path / f"audit/{name}.png").convert("L")) for name in ("labels", "duplicates"))

    launch("audit", "--to", tmp_path / "two", *run_args(data, tmp_path / "unused", LINEAR), ranks=2)
    assert (tmp_path / "two/duplicates.csv").read_text() == (tmp_path / "audit/duplicates.csv").read_text()
    with pytest.raises(SystemExit, match="would count as data"):
        audit(data, data / "train/audit", LINEAR)


def test_a_trained_model_gets_its_own_score(tmp_path, capsys):
    data = write_textures(tmp_path / "data")
    train(data, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    (path,) = tmp_path.glob("out/*/*/ckpt_best.pth")
    summary = audit(data, tmp_path / "audit", {"MODEL.RESUME": path})[2]
    assert summary["val"] == pytest.approx(load(path).evaluate(), abs=1e-4)
    assert "may have learned their wrong labels" in capsys.readouterr().err


def test_wrong_tags_and_numbers(tmp_path):
    data = write_textures(tmp_path / "tags")
    (data / "train/red,blue").mkdir()
    (data / "train/red/red3.png").rename(data / "train/red,blue/wrong.png")
    first = audit(data, tmp_path / "audit", LINEAR, {"DATA.MULTI_LABEL": True})[0][0]
    assert (first["label"], first["suggested"]) == ("blue|red", "red")

    table = write_table(tmp_path / "numbers") / "train.csv"
    table.write_text(table.read_text().replace("\n1.png,1918.25", "\n1.png,1981.25"))
    first = audit(table.parent, tmp_path / "second", LINEAR, REGRESSION)[0][0]
    assert first["name"].endswith("train/1.png") and float(first["suggested"].split("|")[0]) == pytest.approx(
        1918, abs=4
    )


def test_the_search_in_blocks_gives_what_the_whole_matrix_does(monkeypatch):
    monkeypatch.setattr(duplicates, "_SIMILARITIES_AT_ONCE", 100)
    features, sides = torch.randn(40, 5, generator=torch.Generator().manual_seed(0)), np.arange(40) // 30
    centred = features - features.mean(0)
    cosines = torch.cosine_similarity(centred[:, None], centred, dim=2).numpy()
    expected = {
        (min(row, other), max(row, other))
        for row in range(40)
        for side in (0, 1)
        for other in sorted(np.flatnonzero(sides == side), key=lambda each: -cosines[row, each])[:3]
        if other != row and cosines[row, other] >= 0.5
    }
    assert duplicates.nearest_pairs(features, features, sides, 2, 0.5) == expected


def test_copies_of_real_photos_are_twins_and_other_photos_are_not(photos, tmp_path):
    files = sorted(photos.glob("val/*/*"))[:30]
    for number, file in enumerate(files):
        image = Image.open(file).convert("RGB")
        left, top, right, bottom = np.random.default_rng(number).uniform(0, 0.08, 4) * np.tile(image.size, 2)
        cropped = image.crop((left, top, image.width - right, image.height - bottom))
        cropped = ImageOps.mirror(cropped) if number % 2 else cropped
        cropped.reduce(2).save(tmp_path / f"{number:02}.jpg", quality=50)
    originals, copies = (
        [thumbnail(given, index) for index in range(30)]
        for given in (GivenImages(each, Decoding()) for each in (files, tmp_path))
    )
    assert min(each.similarity for each in map(align, originals, copies)) >= LEAST_SIMILARITY
    assert max(each.similarity for each in map(align, originals, copies[1:])) < LEAST_SIMILARITY - 0.2


def test_a_twin_does_not_vouch_for_a_wrong_label(tmp_path):
    data = write_textures(tmp_path / "data")
    wrong = (data / "train/red/red3.png").rename(data / "train/blue/wrong0.png")
    for number in range(1, 5):
        Image.open(wrong).resize((96 - 8 * number,) * 2).save(wrong.with_name(f"wrong{number}.png"))
    labels, _, summary = audit(data, tmp_path / "audit", LINEAR)
    assert summary["doubtful_labels"] == 5
    assert all("wrong" in row["name"] and float(row["score"]) > 0.7 for row in labels[:5])


def write_frames(root, place_of):
    """A fixed camera: one grey scene with sensor noise, and before it a square of the class's colour."""
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(40, 200, (20, 20), np.uint8)).resize((128, 128), Image.BICUBIC).convert("RGB")
    for split, numbers in (("train", range(20)), ("val", range(20, 25))):
        for label, name in enumerate(("red", "green", "blue")):
            (root / split / name).mkdir(parents=True)
            for number in numbers:
                frame = Image.fromarray((scene + rng.normal(0, 3, (128, 128, 3))).clip(0, 255).astype(np.uint8))
                x, y = place_of(number)
                ImageDraw.Draw(frame).rectangle((x, y, x + 40, y + 40), tuple(40 + 180 * np.eye(3, dtype=int)[label]))
                frame.save(root / split / name / f"{name}{number}.png")
    (root / "train/red/red3.png").rename(root / "train/blue/wrong.png")
    return root


def test_among_the_frames_of_a_fixed_camera_only_copies_are_twins(tmp_path):
    data = write_frames(tmp_path / "data", lambda number: (20 + 9 * (number % 5), 20 + 9 * (number // 5)))
    edits = {
        "green1": lambda frame: frame,
        "green7": lambda frame: frame.resize((80, 80)),
        "green9": lambda frame: frame.crop((7, 3, 124, 120)),
        "green12": ImageOps.mirror,
        "green18": lambda frame: ImageOps.mirror(frame.crop((2, 8, 120, 125))),
    }
    for name, edit in edits.items():
        edit(Image.open(data / f"train/green/{name}.png")).save(data / f"val/green/{name}.jpg", quality=70)
    labels, pairs, summary = audit(data, tmp_path / "audit", LINEAR)
    found = sorted((Path(row["name"]).name, Path(row["other"]).name) for row in pairs)
    assert found == sorted((f"{name}.jpg", f"{name}.png") for name in edits)
    assert labels[0]["name"].endswith("wrong.png") and summary["doubtful_labels"] <= 3


def test_a_class_whose_images_are_all_twins_is_still_learned(tmp_path):
    labels, pairs, summary = audit(write_frames(tmp_path / "data", lambda _: (30, 50)), tmp_path / "audit", LINEAR)
    assert labels[0]["name"].endswith("wrong.png") and summary["doubtful_labels"] == 1
    colours = [{Path(row[side]).name.replace("wrong", "red")[:3] for side in ("name", "other")} for row in pairs]
    assert {len(each) for each in colours} == {1}


def test_a_mirrored_copy_is_found_whatever_its_features_are(tmp_path):
    data = write_textures(tmp_path / "data")
    ImageOps.mirror(Image.open(data / "train/red/red5.png")).save(data / "val/red/mirrored.jpg")
    pairs = audit(data, tmp_path / "audit", LINEAR)[1]
    assert [(Path(row["name"]).name, Path(row["other"]).name) for row in pairs] == [("mirrored.jpg", "red5.png")]
