"""Scores against scikit-learn, and the files that `--eval` writes."""

import csv
from collections import Counter

import pytest
import torch
from PIL import Image
from sklearn import metrics as sklearn_metrics

from helpers.configs import NAFLEX
from helpers.images import picture
from helpers.runs import metrics, train
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.reports import regression
from vitkiln.engine.reports.classification import warn_if_top1_flatters, write_single_label_report
from vitkiln.engine.reports.files import draw_confusion_matrix
from vitkiln.engine.tasks.scores import multi_label_scores, single_label_scores


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def report(outcomes, classes, folder):
    labels, predictions = torch.tensor(list(Counter(outcomes).elements())).T
    totals = {"ids": torch.arange(len(labels)), "labels": labels, "predictions": predictions}
    dataset = CustomImages([(picture(0), 0)] * len(labels), classes, Decoding(), OneClass())
    write_single_label_report(totals, dataset, folder)
    return totals


def test_the_report_by_hand(tmp_path, caplog):
    report({(0, 0): 30, (0, 1): 10, (1, 1): 39, (1, 2): 1}, ["n01440764", "b", "c"], tmp_path)
    assert [list(row.values()) for row in table(tmp_path / "accuracy_by_class.csv")] == [
        ["n01440764", "tench", "40", "30", "75.0"],
        ["b", "b", "40", "39", "97.5"],
        ["c", "c", "0", "0", ""],
    ]
    assert [(row["predicted"], row["images"]) for row in table(tmp_path / "confused_pairs.csv")] == [
        ("b", "10"),
        ("c", "1"),
    ]
    assert "at chance" not in caplog.text


def test_always_naming_the_largest_class_gets_warnings(tmp_path, caplog):
    totals = report({(0, 0): 90, (1, 0): 10}, ["a", "b"], tmp_path)
    warn_if_top1_flatters(
        totals, {"acc1": 90} | single_label_scores(totals["predictions"], totals["labels"]), ["a", "b"]
    )
    assert "at chance (90.00%)" in caplog.text and "calls 100 of 100 images a, and 90 are" in caplog.text


def test_the_matrix_of_a_thousand_classes_stays_small():
    outcomes = Counter({(label, label): 40 for label in range(1000)} | {(label, 999 - label): 5 for label in range(99)})
    assert max(draw_confusion_matrix(outcomes, imagenet_wnids()).size) < 1500


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_scores_equal_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    labels, predictions = (torch.randint(high, (200,), generator=generator) for high in (5, 7))
    assert single_label_scores(predictions, labels) == pytest.approx({
        "balanced_acc": 100 * sklearn_metrics.balanced_accuracy_score(labels, predictions),
        "f1_macro": 100 * sklearn_metrics.f1_score(labels, predictions, labels=range(5), average="macro"),
    })  # fmt: skip
    labels = torch.rand(200, 6, generator=generator) < 0.3
    scores = (torch.rand(200, 6, generator=generator) * 0.8 + 0.2 * labels).round(decimals=1)  # With many ties.
    assert multi_label_scores(scores, labels, 0.5) == pytest.approx({
        "map": 100 * sklearn_metrics.average_precision_score(labels, scores),
        "f1_micro": 100 * sklearn_metrics.f1_score(labels, scores >= 0.5, average="micro"),
        "f1_macro": 100 * sklearn_metrics.f1_score(labels, scores >= 0.5, average="macro"),
    })  # fmt: skip
    labels[:, 0] = False
    expected = sklearn_metrics.f1_score(labels[:, 1:], scores[:, 1:] >= 0.5, average="macro")
    assert multi_label_scores(scores, labels, 0.5)["f1_macro"] == pytest.approx(100 * expected)


@pytest.mark.parametrize("constant", [0, 0.1, 1.7e18])
def test_a_constant_column_has_a_plot_and_no_r2(constant):
    varying = torch.rand(2, 30, generator=torch.Generator().manual_seed(0))
    labels, values = (torch.stack([column, torch.full((30,), constant)], 1) for column in varying)
    scores = regression.scores_by_column(values, labels)
    assert scores[1] == {"mae": 0, "rmse": 0}
    assert regression.mean_scores(scores)["r2"] == pytest.approx(sklearn_metrics.r2_score(*varying.double()))
    assert regression._plot(labels[:, 1].numpy(), values[:, 1].numpy(), "time", scores[1]).width > 300


def test_predictions_and_several_sizes(small_set, tmp_path):
    train(small_set, tmp_path, NAFLEX, {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, NAFLEX, flags=["--eval", "--sizes", "16", "36"])
    folder, (trained, short, full) = tmp_path / "naflexvit/default", metrics(tmp_path, "val")
    sizes = table(folder / "sizes.csv")
    assert [(row["tokens"], float(row["loss"])) for row in sizes] == [
        ("16", round(short["loss"], 4)),
        ("36", round(trained["loss"], 4)),
    ]
    assert short["loss"] != full["loss"]
    rows = table(folder / "predictions.csv")
    assert [row["file"] for row in rows] == sorted(map(str, small_set.glob("val/*/*")))
    assert 10 * sum(row["class"] == row["predicted"] for row in rows) == full["acc1"]
    assert all(Image.open(folder / name).width > 500 for name in ("confusion_matrix.png", "mistakes.png"))
