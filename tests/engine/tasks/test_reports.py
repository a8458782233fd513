"""Scores against scikit-learn, and the files that `--eval` writes."""

import csv
import math
from collections import Counter

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from sklearn import metrics as sklearn_metrics

from helpers.configs import NAFLEX, tiny_config
from helpers.runs import metrics, train
from vitkiln.data.datasets.custom import CustomImages, GivenImages
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import MultiLabel, Regression, Task
from vitkiln.engine.tasks.reports import draw_contact_sheet


@pytest.fixture
def figures(monkeypatch):
    """The figures that a test would write. They are not rendered."""
    saved = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: saved.append(figure))
    return saved


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def rows_of(path):
    return [list(row.values()) for row in table(path)]


def report(task, totals, classes, folder):
    """Image `n` is filled with the grey level `n`."""
    count = len(totals["labels"])
    images = [(np.full((8, 8, 3), number % 255, np.uint8), 0) for number in range(count)]
    task.write_report(
        totals | {"ids": torch.arange(count)}, CustomImages(images, classes, Decoding(), OneClass()), folder
    )


def totals_of(outcomes):
    labels, predictions = torch.tensor(list(Counter(outcomes).elements())).T
    return {"labels": labels, "predictions": predictions}


def mistakes_in(folder):
    """The images in the first row of mistakes.png."""
    levels = np.array(Image.open(folder / "mistakes.png"))[90, 90::186, 0]
    return levels[levels < 255].tolist()


def test_the_report_by_hand(tmp_path, caplog, figures):
    totals = totals_of({(0, 0): 30, (0, 1): 3, (1, 1): 39, (1, 2): 1})
    report(Task(), totals | {"confidences": torch.arange(73) / 100}, ["n01440764", "b", "c"], tmp_path)
    assert rows_of(tmp_path / "accuracy_by_class.csv") == [
        ["n01440764", "tench", "33", "30", "90.91"],
        ["b", "b", "40", "39", "97.5"],
        ["c", "c", "0", "0", ""],
    ]
    assert rows_of(tmp_path / "confused_pairs.csv") == [
        ["n01440764", "b", "tench", "b", "3"],
        ["b", "c", "b", "c", "1"],
    ]
    assert rows_of(tmp_path / "predictions.csv")[31] == ["item 31", "n01440764", "b", "0.31", "0"]
    assert mistakes_in(tmp_path) == [72, 32, 31, 30]
    (axes,) = figures[0].axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["tench", "b", "c"]
    cells = {text.get_position(): text.get_text() for text in axes.texts}
    assert cells == {(0, 0): "30", (1, 0): "3", (1, 1): "39", (2, 1): "1"}
    assert "at chance" not in caplog.text


def test_always_naming_the_largest_class_gets_warnings(tmp_path, caplog, figures):
    task, totals = Task(), totals_of({(0, 0): 90, (1, 0): 10})
    report(task, totals, ["a", "b"], tmp_path)
    task.warn_of_results(totals, {"acc1": 90} | task.metrics(totals, 100), ["a", "b"])
    assert "at chance (90.00%)" in caplog.text and "calls 100 of 100 images a, and 90 are" in caplog.text


def test_the_matrix_of_many_classes_shows_the_most_confused(tmp_path, figures):
    outcomes = {(label, label): 1 for label in range(1000)} | {(500 + label, label): 2 for label in range(20)}
    report(Task(), totals_of(outcomes | {(500, 999): 1}), [f"c{label}" for label in range(21_841)], tmp_path)
    (axes,) = figures[0].axes
    *names, last = [label.get_text() for label in axes.get_xticklabels()]
    assert set(names) == {f"c{first + label}" for first in (0, 500) for label in range(20)} and last == "(any other)"
    assert {text.get_position(): text.get_text() for text in axes.texts}[40, names.index("c500")] == "1"


@pytest.mark.filterwarnings("error")
def test_class_names_are_drawn_as_plain_text_whatever_the_users_matplotlibrc(tmp_path):
    with matplotlib.rc_context({"text.usetex": True}):
        report(Task(), totals_of({(0, 0): 1, (1, 1): 1}), [r"$\nosuch{$", "\N{CJK UNIFIED IDEOGRAPH-732B}"], tmp_path)
    red, _, blue = np.array(Image.open(tmp_path / "confusion_matrix.png").convert("RGB"), int).T
    assert (blue > red + 50).mean() > 0.1 and not (red > blue + 50).any()


def test_a_very_thin_image_fits_a_contact_sheet():
    sheet = draw_contact_sheet([(GivenImages(np.zeros((4, 4000, 3), np.uint8), Decoding()), 0, "")], "")
    assert (np.array(sheet).max(2) == 0).sum(1).max() == 180


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_equal_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    labels, predictions = (torch.randint(high, (200,), generator=generator) for high in (5, 7))
    assert Task().metrics({"predictions": predictions, "labels": labels}, 200) == pytest.approx({
        "balanced_acc": 100 * sklearn_metrics.balanced_accuracy_score(labels, predictions),
        "f1_macro": 100 * sklearn_metrics.f1_score(labels, predictions, labels=range(5), average="macro"),
    })  # fmt: skip
    labels = torch.rand(200, 6, generator=generator) < 0.3
    scores = (torch.rand(200, 6, generator=generator) * 0.8 + 0.2 * labels).round(decimals=1)  # With many ties.
    task, totals = MultiLabel(tiny_config("")), {"probabilities": scores, "labels": labels}
    assert task.metrics(totals, 200) == pytest.approx({
        "map": 100 * sklearn_metrics.average_precision_score(labels, scores),
        "f1_micro": 100 * sklearn_metrics.f1_score(labels, scores >= 0.5, average="micro"),
        "f1_macro": 100 * sklearn_metrics.f1_score(labels, scores >= 0.5, average="macro"),
    })  # fmt: skip
    labels[:, 0] = False
    expected = sklearn_metrics.f1_score(labels[:, 1:], scores[:, 1:] >= 0.5, average="macro")
    assert task.metrics(totals, 200)["f1_macro"] == pytest.approx(100 * expected)


def test_the_report_on_tags_by_hand(tmp_path):
    labels = torch.tensor([[1, 0], [1, 1], [0, math.nan], [0, 0]])
    probabilities = torch.tensor([[0.75, 0.25], [0.25, 0.75], [0.125, 1], [0.875, 0]])
    report(MultiLabel(tiny_config("")), {"probabilities": probabilities, "labels": labels}, ["a", "b"], tmp_path)
    assert rows_of(tmp_path / "predictions.csv")[1] == ["item 1", "a|b", "b", "0.25", "0.75"]
    assert rows_of(tmp_path / "accuracy_by_class.csv") == [
        ["a", "2", "58.33", "50.0", "50.0"],
        ["b", "1", "100.0", "100.0", "100.0"],
    ]
    assert mistakes_in(tmp_path) == [3, 1]


def test_the_report_on_numbers_by_hand(tmp_path, figures):
    labels = torch.tensor([[100, 1], [200, math.nan], [300, 3]])
    values = torch.tensor([[100.0, 1], [230, 9], [340, 4]])
    report(Regression(tiny_config("")), {"values": values, "labels": labels}, ["a", "b"], tmp_path)
    assert rows_of(tmp_path / "predictions.csv")[1] == ["item 1", "200.0", "230.0", "", "9.0"]
    assert rows_of(tmp_path / "errors_by_column.csv") == [
        ["a", "3", "23.3333", "28.8675", "0.875"],
        ["b", "2", "0.5", "0.707107", "0.5"],
    ]
    assert mistakes_in(tmp_path) == [2, 1]
    diagonal, dots = figures[0].axes[1].lines
    assert (diagonal.get_xydata().tolist(), dots.get_xydata().tolist()) == ([[1, 1], [4, 4]], [[1, 1], [3, 4]])


@pytest.mark.filterwarnings("error")
def test_constant_columns_have_a_plot_and_no_r2(tmp_path):
    varying = torch.rand(2, 30, generator=torch.Generator().manual_seed(0))
    constants = torch.tensor([0, 1.7e18]).expand(30, -1)
    labels, values = (torch.cat([column[:, None], constants], 1) for column in varying)
    task, totals = Regression(tiny_config("")), {"values": values, "labels": labels}
    assert task.metrics(totals, 30)["r2"] == pytest.approx(sklearn_metrics.r2_score(*varying.double()))
    report(task, totals, ["varying", "zero", "time"], tmp_path)
    assert rows_of(tmp_path / "errors_by_column.csv")[2] == ["time", "30", "0.0", "0.0", ""]
    red, _, blue = np.array(Image.open(tmp_path / "predicted_vs_true.png").convert("RGB"), int).T
    assert all(plot.any() for plot in np.array_split(blue > red + 50, 3))


def test_predictions_and_several_sizes(small_set, tmp_path, figures):
    train(small_set, tmp_path, NAFLEX, {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, NAFLEX, flags=["--eval", "--sizes", "16", "36"])
    folder, (trained, short, full) = tmp_path / "naflexvit/default", metrics(tmp_path, "val")
    assert [(row["tokens"], float(row["loss"])) for row in table(folder / "sizes.csv")] == [
        ("16", round(short["loss"], 4)),
        ("36", round(trained["loss"], 4)),
    ]
    assert short["loss"] != full["loss"]
    rows = table(folder / "predictions.csv")
    assert [row["file"] for row in rows] == sorted(map(str, small_set.glob("val/*/*")))
    assert 10 * sum(row["class"] == row["predicted"] for row in rows) == full["acc1"]
