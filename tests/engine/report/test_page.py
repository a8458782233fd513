"""report.html of training, `--eval` and `probe`, in a browser."""

import csv
import json
import os
import re
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch

from benchmarks.after_training import write_large_page
from helpers import regression_data
from helpers.calibrated import CLASSES, probe, write_tinted
from helpers.configs import NAFLEX, RESNET, ROOT, tiny_config
from helpers.images import write_folders
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.engine import Task, load
from vitkiln.engine import train as train_from_python
from vitkiln.engine.probe import fitting
from vitkiln.engine.report import gallery, page
from vitkiln.engine.tasks.base import accuracy_interval
from vitkiln.main import main

pytestmark = pytest.mark.reports


@pytest.fixture(autouse=True)
def one_penalty(monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [1.0])


def embedded(folder):
    return json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', (folder / "report.html").read_text())[1])


def summary(folder):
    return json.loads((folder / "report.json").read_text())


def files_in(opened):
    return opened.locator("#cards .file").all_text_contents()


def predictions(folder):
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))


def test_each_cell_of_a_probes_matrix_opens_its_images(tmp_path, open_page):
    data = write_tinted(tmp_path / "data", 15, 12)
    for path in sorted(data.glob("val/red/*"))[:3]:
        path.rename(data / "val/blue" / path.name)
    rows = predictions(run := probe(data, tmp_path / "out", RESNET))
    opened, wrong = open_page(run / "report.html"), [row for row in rows if row["correct"] == "0"]
    low, high = accuracy_interval(np.array([row["correct"] == "1" for row in rows]))
    assert opened.locator(".figures .panel").first.inner_text().split("\n") == [
        "top-1",
        f"{100 - 100 * len(wrong) / 36:.2f}%",
        f"95% interval: {low:.1f} to {high:.1f}",
    ]
    assert files_in(opened) == [row["file"] for row in sorted(wrong, key=lambda row: -float(row["probability"]))]
    assert opened.locator("#cards .heat").count() == len(wrong) >= 3
    assert "top-5" not in opened.inner_text("main")

    predictor, known = load(run), sorted(data.glob("train/*/*"))
    features, query = predictor.embed(known), predictor.embed(files_in(opened)[0])[0]
    centred = features - features.mean(0)
    nearest = np.argsort(-centred @ (query - features.mean(0)) / np.linalg.norm(centred, axis=1))[:3]
    shown = opened.locator("#cards .card").first.locator(".nearest img")
    assert shown.evaluate_all("all => all.map(each => each.title)") == [str(known[row]) for row in nearest]
    assert (
        opened.locator("#cards .photos img").first.evaluate("image => image.decode().then(() => image.naturalWidth)")
        == 48
    )

    for (true, predicted), count in Counter((row["class"], row["predicted"]) for row in rows).items():
        cell = opened.locator(".matrix tr").nth(1 + CLASSES.index(true)).locator("td").nth(CLASSES.index(predicted))
        cell.locator("button").click()
        expected = {row["file"] for row in rows if (row["class"], row["predicted"]) == (true, predicted)}
        assert cell.inner_text() == str(count) and set(files_in(opened)) <= expected
        assert len(files_in(opened)) == (min(count, 8) if true == predicted else count)
    assert open_page(run / "report.html", 380).evaluate("document.documentElement.scrollWidth") == 380

    main(["--eval", "--resume", str(run)])
    assert all(card["nearest"] for card in embedded(run)["groups"][0]["cards"])
    assert summary(run)["made"]["Command"].startswith("vitkiln probe ") and summary(run)["seconds"] > 0


def test_a_runs_page_says_how_it_was_made(small_set, tmp_path, open_page):
    (tmp_path / "mine.yaml").write_text("BASE: finetune.yaml\nMODEL: {TIMM: {NAME: test_resnet, PRETRAINED: false}}")
    keys = [
        "DATA.IMG_SIZE",
        "32",
        "TRAIN.EPOCHS",
        "2",
        "DATA.NUM_WORKERS",
        "0",
        "CUSTOM.at",
        "https://me:pw@x.test/a?t=pw",
    ]
    main(
        [
            "--cfg",
            str(tmp_path / "mine.yaml"),
            "--data-path",
            str(small_set),
            "--output",
            str(tmp_path),
            "--opts",
            *keys,
        ]
    )
    opened = open_page(path := tmp_path / "test_resnet/finetune/report.html")
    made = dict(zip(*(opened.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (
        f"--data-path {small_set}" in made["Command"]
        and f"torch {torch.__version__.partition('+')[0]}" in made["Versions"]
    )
    assert made["Data"] == f"{small_set}: 3 classes, 10 validation images" and "1 x " in made["Hardware"]
    if (ROOT / ".git").exists():
        assert subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).startswith(
            made["Commit"].split()[0]
        )
    rows = [row.split("\t") for row in opened.locator(".settings tr").all_inner_texts()]
    assert ["TRAIN.EPOCHS", "2", "10"] in rows and "TRAIN.BASE_LR" not in [row[0] for row in rows]
    assert "differ from finetune.yaml" in opened.inner_text("main") and "pw" not in opened.inner_text("main")
    assert opened.locator(".plots b").all_inner_texts() == ["Loss", "Validation top-1", "Learning rate"]
    assert opened.locator(".plots img").evaluate_all("all => all.every(image => image.naturalWidth > 0)")
    assert "https://x.test/a" in path.read_text()


def test_a_curve_counts_epochs():
    steps = [
        ("train", 0, 5, 4.0),
        ("train", 0, 10, 3.0),
        ("val", 0, 10, 2.5),
        ("train", 1, 15, None),
        ("train", 1, 30, 1.0),
    ]
    lines = [dict(zip(("split", "epoch", "step", "loss"), each, strict=True)) for each in steps]
    lines.append({"split": "val", "epoch": 0, "step": 10, "loss": 9})  # A later --eval of the best checkpoint.
    assert page.curve(lines, "train", "loss").tolist() == [[0.5, 4], [1, 3], [2, 1]]
    assert page.curve(lines, "val", "loss").tolist() == [[1, 2.5]]


class FirstIsBest(Task):
    """The head begins at zero and grows, so the first epoch has the least `distance`."""

    best_metric = ("distance", "min")

    def train_step(self, model, batch):
        return {"loss": torch.nn.functional.cross_entropy(model(batch.samples), batch.targets, reduction="sum")}

    def eval_step(self, model, batch):
        return super().eval_step(model, batch) | {"distance": model.head.weight.norm() * len(batch.ids)}


@pytest.mark.parametrize("settings", [{}, {"TRAIN.EMA_DECAY": 0.99}], ids=["plain", "ema"])
def test_the_page_is_of_the_best_checkpoint_even_after_a_resume(small_set, tmp_path, settings):
    settings = settings | {"TRAIN.TASK": f"{__name__}:FirstIsBest", "TRAIN.BASE_LR": 1, "TRAIN.WEIGHT_DECAY": 0}
    config = tiny_config(small_set, settings, {"OUTPUT": tmp_path})
    result = train_from_python(config)
    assert (result.best_epoch, result.epoch) == (0, 1)
    assert_same(dict(result.model.state_dict()), dict(checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"]))
    first, scores = embedded(result.folder), summary(result.folder)["scores"]
    assert scores["line"]["distance"] == pytest.approx(result.best) and first["groups"][0]["cards"][0]["heat"]

    (result.folder / "report.html").unlink()
    train_from_python(config)  # It has finished, and never scores the first epoch.
    assert embedded(result.folder) == first and summary(result.folder)["scores"] == scores
    main(["--eval", "--resume", str(result.folder)])
    assert first in [
        embedded(path.parent) for path in result.folder.rglob("report.html") if "Evaluation" in path.read_text()
    ]


def test_two_ranks_leave_one_page(small_set, tmp_path):
    settings = NAFLEX | {"DATA.BATCH_SIZE": 4, "TEST.BEST_METRIC": "acc5"}  # The first epoch's 100% is never beaten.
    launch(*run_args(small_set, tmp_path, settings), ranks=2)
    first = embedded(run := tmp_path / "naflexvit/default")
    launch(*run_args(small_set, tmp_path, settings, {"TRAIN.EPOCHS": 3}), ranks=2)
    assert embedded(run) == first and summary(run)["scores"]["line"]["loss"] == metrics(tmp_path, "val")[0]["loss"]
    assert sum(group["size"] for group in first["groups"][1:]) == 10 and "2 x " in summary(run)["made"]["Hardware"]


def test_names_stay_text(tmp_path, open_page):
    classes = ["<img src=x onerror=alert(1)>", "{{ 7 * 7 }}\"'&amp;", "$a_b$ \u82b1 <!--<script>"]
    data = write_folders(tmp_path / "data", 6, 2, classes)
    for number, path in enumerate(sorted(data.glob("val/*/*"))):
        path.rename(path.with_name(os.fsdecode(b"\xff<b onload=alert(2)>%d.jpg" % number)))
    train(data, tmp_path / "out", {"TRAIN.EPOCHS": 1, "MODEL.NAME": "<i>model"})
    opened = open_page(tmp_path / "out/<i>model/default/report.html")
    assert opened.locator(".matrix tr:first-child th").all_text_contents() == ["", *sorted(classes)]
    assert opened.inner_text("h1") == "<i>model" and all("<b onload=alert(2)>" in name for name in files_in(opened))
    assert files_in(opened) and not opened.locator("[onerror], [onload], i").count()


def test_tags_have_their_own_view(tmp_path, open_page):
    data = write_tinted(tmp_path / "data", 15, 12)
    for path in sorted(data.glob("val/red/*"))[:3]:
        path.rename(data / "val/blue" / path.name)
    rows = predictions(run := probe(data, tmp_path / "out", RESNET, {"DATA.MULTI_LABEL": True}))
    opened = open_page(run / "report.html")
    missed = {row["file"] for row in rows if row["labels"] == "blue" and "blue" not in row["predicted"]}
    opened.locator(".list tr", has_text="blue").locator("td").nth(3).locator("button").click()
    assert opened.inner_text("#group-title") == "blue: missed" and set(files_in(opened)) == missed
    assert opened.locator("#cards .heat").count() == len(missed) >= 3
    assert re.match(r"map\n[\d.]+%\n95% interval", opened.locator(".figures .panel").first.inner_text())


def test_numbers_have_their_own_view(tmp_path, open_page):
    data = regression_data.write_table(tmp_path / "data")
    rows = predictions(
        run := probe(data, tmp_path / "out", RESNET, regression_data.REGRESSION, {"DATA.ALLOW_OVERLAP": True})
    )
    opened = open_page(run / "report.html")
    assert opened.locator(".plots b").all_inner_texts() == ["year", "tilt"]
    errors = {row["file"]: float(row["predicted tilt"]) - float(row["tilt"]) for row in rows}
    opened.locator(".list tr", has_text="tilt").locator("button").first.click()
    assert (
        files_in(opened) == sorted((name for name in errors if errors[name] > 0), key=lambda name: -errors[name])[:20]
    )
    assert opened.locator("#cards .heat").count() == len(files_in(opened))


def test_a_failure_to_write_it_fails_no_job(small_set, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(page, "SPARED", Exception)
    monkeypatch.setattr(page, "render", lambda *_, **__: 1 / 0)
    train(small_set, tmp_path / "a")
    train(small_set, tmp_path / "a", flags=["--eval"])
    train(small_set, tmp_path / "b", flags=["probe"])
    main(["audit", "--to", str(tmp_path / "c"), *run_args(small_set, tmp_path)])
    assert "".join(capsys.readouterr()).count("Could not write report.html") == 4
    assert not list(tmp_path.rglob("report.html")) and (tmp_path / "c/labels.csv").exists()


def test_a_model_without_patches_gets_its_page_without_heat_maps(small_set, tmp_path, monkeypatch):
    (tmp_path / "flat.py").write_text(
        "from torch import nn\n"
        "def build(config): return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))"
    )
    monkeypatch.chdir(tmp_path)
    train(small_set, tmp_path / "out", {"MODEL.FACTORY": "flat:build", "TRAIN.EPOCHS": 1})
    (path,) = tmp_path.glob("out/*/*/report.html")
    assert "There are no heat maps" in path.read_text() and embedded(path.parent)["groups"][0]["cards"]


def test_a_page_of_50000_images_in_1000_classes_is_small(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "SECONDS_FOR_DETAILS", 600)
    monkeypatch.setattr(gallery, "SECONDS_FOR_PHOTOS", 600)
    write_large_page(photos, tmp_path, "mobilenetv3_small_100.lamb_in1k")
    groups = embedded(tmp_path)["groups"]
    assert (tmp_path / "report.html").stat().st_size < 15e6 and len(groups) > 50
    assert all(group["cards"] and all(("heat" in card) == card["wrong"] for card in group["cards"]) for group in groups)


def test_pictures_stop_at_the_pages_limit(small_set, tmp_path, monkeypatch):
    monkeypatch.setattr(gallery, "MOST_BYTES", 1)
    monkeypatch.setattr(gallery, "_CASES_AT_ONCE", 2)
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1})
    assert (
        len({card["name"] for group in embedded(tmp_path / "naflexvit/default")["groups"] for card in group["cards"]})
        == 2
    )
