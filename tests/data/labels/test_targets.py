"""Classes and tags from a table, a shard, a pack or a user's set reach the data set, and a new kind can be added."""

import csv
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from helpers import layouts
from helpers.configs import SGD, open_datasets, tiny_config, words
from helpers.regression_data import png, swatch
from helpers.runs import metrics, train
from vitkiln.data import build_loader
from vitkiln.data.labels.build import KINDS, target_for
from vitkiln.data.labels.class_names import plain_spelling
from vitkiln.data.labels.one_class import OneClass
from vitkiln.engine import MultiLabel
from vitkiln.main import main
from vitkiln.utils.errors import ConfigError

NAMES = ["bent", "dull", "worn"]
MULTI = {"DATA.MULTI_LABEL": True}
TAGS = [[n >> bit & 1 for bit in range(3)] for n in range(8)]
ONE_HOT = [[int(n % 3 == place) for place in range(3)] for n in range(8)]
PNG = {split: png((9, 9, 9), split) for split in ("train", "val")}


def write_table(root, header, rows, splits=("train", "val")):
    text = io.StringIO()
    csv.writer(text).writerows([["file", *header], *([f"{n}.png", *row] for n, row in enumerate(rows))])
    for split in splits:
        images = {f"{split}/{n}.png": PNG[split] for n in range(len(rows))}
        layouts.write(root, images | {f"{split}.csv": text.getvalue()})
    return root


def write_shards(root, suffix, texts):
    for split, image in PNG.items():
        files = {}
        for n, text in enumerate(texts):
            files |= {f"{n}.png": image, f"{n}.{suffix}": text.encode()}
        layouts.write(root, {f"{split}-0000.tar": layouts.tar_bytes(files)})
    return root


def validation_flags(root, *settings):
    """A row for each image, in the order of their numbers."""
    dataset = open_datasets(tiny_config(root, *settings), trains=True)[1]
    order = sorted(range(len(dataset)), key=lambda index: int(Path(dataset.name(index).split(" ")[0]).stem))
    labels = dataset.labels_of(np.array(order))
    return (labels if labels.ndim == 2 else np.eye(len(dataset.classes))[labels]).astype(float).tolist()


@pytest.mark.parametrize(("truth", "keys"), [(TAGS, MULTI), (ONE_HOT, {})], ids=["tags", "one class"])
def test_tables_shards_and_a_users_set_give_the_same_labels(tmp_path, truth, keys):
    objects = [dict(zip(NAMES, map(float, row), strict=True)) for row in truth]
    for root in (
        write_table(tmp_path / "table", ["label"], [[row] for row in truth]),
        write_shards(tmp_path / "cls", "cls", list(map(str, truth))),
        write_shards(tmp_path / "lists", "json", [json.dumps({"label": row}) for row in truth]),
        write_shards(tmp_path / "objects", "json", [json.dumps({"label": row}) for row in objects]),
    ):
        assert validation_flags(root, keys) == truth, root.name
    items = [(swatch((9, 9, 9)), str(row)) for row in truth]
    dataset = build_loader(tiny_config("", keys), items, items, classes=NAMES)[0]
    assert [label for _, label in dataset] == [tuple(np.flatnonzero(row)) if keys else row.index(1) for row in truth]


def test_validation_is_spelt_as_training_is(tmp_path):
    write_table(tmp_path / "a", ["label"], [[row[:2]] for row in TAGS], ["train"])
    assert validation_flags(write_table(tmp_path / "a", ["label"], [[[0, 1]]] * 3, ["val"]), MULTI) == [[0, 1]] * 3
    write_table(tmp_path / "b", ["label"], [["big cat|dog"], ["dog"]], ["train"])
    assert validation_flags(write_table(tmp_path / "b", ["label"], [["big cat"]], ["val"]), MULTI) == [[1, 0]]


def test_slips_have_one_plain_spelling_and_different_numbers_do_not():
    slips = ["golden retriever", "golden retriever.", "golden-retriever", "\uff47olden retriever", "Golden Retriever"]
    assert len(set(map(plain_spelling, slips))) == 1
    assert plain_spelling("grade 1.5") != plain_spelling("grade 15")


UNSURE = [[-1 if n % 5 == place else flag or "" for place, flag in enumerate(row)] for n, row in enumerate(TAGS)]
IGNORE = MULTI | {"DATA.TABLE.UNCERTAIN": "ignore"}


@pytest.fixture(scope="module")
def unsure(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("unsure"), NAMES, UNSURE)


def test_an_ignored_flag_is_nan_in_a_table_and_in_its_pack(unsure, tmp_path):
    main(["pack", "--data-path", str(unsure), "--to", str(tmp_path), "--opts", *words(IGNORE, {"DATA.NUM_WORKERS": 0})])
    expected = [[np.nan if cell == -1 else cell or 0 for cell in row] for row in UNSURE]
    np.testing.assert_array_equal(validation_flags(unsure, IGNORE), expected)
    np.testing.assert_array_equal(validation_flags(tmp_path, MULTI), expected)


def test_an_ignored_flag_is_in_neither_the_loss_nor_the_scores(unsure, tmp_path):
    train(unsure, tmp_path, IGNORE, SGD, {"TRAIN.LOSS": "asymmetric"})
    assert all(line["loss"] > 0 for line in metrics(tmp_path, "train") + metrics(tmp_path, "val"))

    config = tiny_config(unsure, IGNORE)
    task, batch = MultiLabel(config), next(iter(build_loader(config)[3]))
    logits = torch.randn(8, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results, known = task.eval_step(lambda _: logits, batch), ~batch.labels.isnan()
    results["loss"].backward()
    assert not known.all() and (logits.grad != 0).equal(known)
    scores = task.metrics({"probabilities": logits.detach().sigmoid(), "labels": batch.labels}, 8)
    by_tag = [
        average_precision_score(t[k], p[k]) for t, p, k in zip(batch.labels.T, logits.detach().T, known.T, strict=True)
    ]
    assert scores["map"] == pytest.approx(100 * np.mean(by_tag))


@dataclass(frozen=True)
class Grades(OneClass):
    name = "grades"
    key = "COMPACT_LABELS"  # It borrows a key, since a test cannot add one.

    def find_classes(self, source, dataset):
        return ["low", "middle", "high"]


def test_a_new_kind_needs_only_its_class_and_its_place_in_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr("vitkiln.data.labels.build.KINDS", [*KINDS, Grades])
    root = write_table(tmp_path, ["grade"], [["low"], ["middle"], ["high"]])
    assert validation_flags(root, {"DATA.COMPACT_LABELS": True}) == np.eye(3).tolist()
    with pytest.raises(ConfigError, match=r"DATA\.MULTI_LABEL and DATA\.COMPACT_LABELS"):
        target_for(tiny_config(root, MULTI, {"DATA.COMPACT_LABELS": True}))
