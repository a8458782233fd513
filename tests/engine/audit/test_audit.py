"""`audit`, on data with planted faults."""

import csv
import hashlib
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import run_args, train
from vitkiln.engine import load
from vitkiln.engine.probe import fitting

LINEAR = {"MODEL.FACTORY": "helpers.programs.own_code:linear"}


@pytest.fixture(autouse=True)
def few_penalties(monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [1e-1, 1e-2])


@pytest.fixture
def only_labels(monkeypatch):
    monkeypatch.setattr("vitkiln.scripts.audit.find_duplicates", lambda *_: {})


@pytest.fixture
def data(tmp_path):
    """Each class has its colour, and each image a texture of its own."""
    root = tmp_path / "data"
    for split, count in (("train", 10), ("val", 2)):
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


def test_it_finds_what_was_planted_and_changes_nothing(data, tmp_path):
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
    assert summary["val"]["acc1"] == pytest.approx(100 * 6 / 7)
    assert summary["val_without_twins"]["acc1"] == pytest.approx(100 * 5 / 6)
    for name, count in (("labels", 3), ("duplicates", 6)):
        centres_of_tiles = np.array(Image.open(tmp_path / f"audit/{name}.png"))[90, 90::186]
        assert (centres_of_tiles < 255).any(1).sum() == count

    launch("audit", "--to", tmp_path / "two", *run_args(data, tmp_path / "unused", LINEAR), ranks=2)
    assert (tmp_path / "two/duplicates.csv").read_text() == (tmp_path / "audit/duplicates.csv").read_text()
    with pytest.raises(SystemExit, match="would count as data"):
        audit(data, data / "train/audit", LINEAR)


def test_a_trained_model_gets_its_own_score(data, tmp_path, capsys, only_labels):
    train(data, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    (path,) = tmp_path.glob("out/*/*/ckpt_best.pth")
    summary = audit(data, tmp_path / "audit", {"MODEL.RESUME": path})[2]
    assert summary["unjudged_labels"] == 30
    assert summary["val"] == pytest.approx(load(path).evaluate(), abs=1e-4)
    assert "may have learned their wrong labels" in capsys.readouterr().err


def test_wrong_tags_and_numbers(data, tmp_path, only_labels):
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


def test_near_duplicates_share_a_fold_and_so_cannot_vouch_for_a_wrong_label(data, tmp_path, monkeypatch):
    wrong = (data / "train/red/red3.png").rename(data / "train/blue/wrong0.png")
    for number in range(1, 4):  # Brighter, so that their features differ.
        ImageEnhance.Brightness(Image.open(wrong)).enhance(1 + number / 30).save(wrong.with_name(f"wrong{number}.png"))
    assign, folds = fitting.assign_folds, []
    monkeypatch.setattr(fitting, "assign_folds", lambda *args: folds.append(assign(*args)) or folds[-1])
    labels = audit(data, tmp_path / "audit", LINEAR)[0]
    assert len(set(folds[0][10:14])) == 1  # They follow the ten blue images.
    assert all("wrong" in row["name"] and float(row["score"]) > 0.7 for row in labels[:4])
