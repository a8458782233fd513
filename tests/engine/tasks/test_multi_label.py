"""Multi-label data from its tables to its reports. An image's colour channels say which labels it truly has."""

import csv
import json

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score

from helpers import layouts
from helpers.configs import NAFLEX, SGD, tiny_config, words
from helpers.regression_data import png
from helpers.runs import assert_same, metrics, run_args, train
from vitkiln.data.build import build_loader
from vitkiln.main import main
from vitkiln.utils.errors import DataError

TAGS = ["blue", "green", "red"]
MULTI = {"DATA.MULTI_LABEL": True}
SETS = [[tag for bit, tag in enumerate(TAGS) if n >> bit & 1] for n in range(24)]


def image(tags):
    return np.full((40, 56, 3), [230 * (tag in tags) for tag in reversed(TAGS)], np.uint8)


def write(root, title, row):
    files = {}
    for split in ("train", "val"):
        for n, tags in enumerate(SETS):
            files[f"{split}/{n}.png"] = png(image(tags)[0, 0], f"{split} {n}")
        files[f"{split}.csv"] = "\n".join([title, *(row(f"{n}.png", tags) for n, tags in enumerate(SETS))])
    return layouts.write(root, files)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tags"), "file,tags", lambda file, tags: f'{file},"{",".join(tags)}"')


def check_labels(dataset):
    assert (dataset.classes, len(dataset)) == (TAGS, 24)
    for pixels, labels in dataset:
        assert labels == tuple(np.flatnonzero(pixels[0, 0, ::-1] > 100))


@pytest.mark.parametrize(
    ("title", "row"),
    [
        ("file,tags", lambda file, tags: f"{file},{' '.join(tags)}"),
        ("file;tags", lambda file, tags: f"{file};{' | '.join(tags)}"),
        ("file,labels", lambda file, tags: f'{file},"{tags}"'),
        ("file,blue,green,red", lambda file, tags: ",".join([file, *(str(int(tag in tags)) for tag in TAGS)])),
        ("file,labels", lambda file, tags: f'{file},"{tuple(tags)}"'),
        ("file,labels", lambda file, tags: f"{file},{np.array(tags)}"),
        ("", lambda file, tags: " ".join([file, *tags])),
        ("file,label", lambda file, tags: "\n".join(f"{file},{tag}" for tag in tags or [""])),
    ],
)
def test_every_form_of_table(tmp_path, title, row):
    check_labels(build_loader(tiny_config(write(tmp_path, title, row), MULTI))[0])


@pytest.mark.parametrize("pattern", ['{},"[{}, {}, {}]"', "{} {} {} {}", "{}\t{},{},{}"])
def test_a_vector_in_a_cell_has_a_place_for_each_class(tmp_path, pattern):
    write(tmp_path, "", lambda file, tags: pattern.format(file, *(int(tag in tags) for tag in TAGS)))
    (tmp_path / "names.txt").write_text("\n".join(TAGS))
    check_labels(build_loader(tiny_config(tmp_path, MULTI, {"DATA.TABLE.CLASS_NAMES": "names.txt"}))[0])


def test_vectors_packs_and_the_holdout_keep_the_labels(data, tmp_path):
    items = [(image(tags), torch.tensor([float(tag in tags) for tag in TAGS])) for tags in SETS]
    check_labels(build_loader(tiny_config("", MULTI), items, items, classes=TAGS)[0])
    for flags in ([], ["--decoded"]):
        packed = tmp_path / str(len(flags))
        main(["pack", "--data-path", str(data), "--to", str(packed), *flags, "--opts", *words(MULTI)])
        check_labels(build_loader(tiny_config(packed, MULTI))[0])
        with pytest.raises(DataError, match=r"Set DATA\.MULTI_LABEL"):
            build_loader(tiny_config(packed))
    train_set, val_set = build_loader(tiny_config(data, MULTI, {"DATA.VAL_HOLDOUT": 0.3, "DATA.DECODED_CACHE": 48}))[:2]
    assert (train_set.class_counts() + val_set.class_counts()).tolist() == [12] * 3
    for command in ("preview", "check-data"):
        main([command, *run_args(data, tmp_path / "out", MULTI, NAFLEX)])


def test_mixed_targets_are_the_shares_of_the_pixels(data):
    plain = {"AUG.AUTO_AUGMENT": "none", "AUG.COLOR_JITTER": 0, "AUG.REPROB": 0, "DATA.MEAN": [0], "DATA.STD": [1]}
    for samples, targets in build_loader(tiny_config(data, MULTI, plain, {"AUG.MIXUP_MODE": "elem"}))[2]:
        assert_same(targets, samples.mean((2, 3)).flip(1) * 255 / 230, rtol=0, atol=0.01)


def test_tag_lists_without_the_key_are_refused(tmp_path):
    write(tmp_path, "file;label", lambda file, tags: f"{file};{','.join(tags) or 'black'}")
    with pytest.raises(DataError, match="look like lists of tags, such as 'blue,green'"):
        build_loader(tiny_config(tmp_path))


def test_it_learns_reports_predicts_exports_and_teaches(data, tmp_path, capsys):
    settings = MULTI | NAFLEX | {"AUG.AUTO_AUGMENT": "none", "TRAIN.EPOCHS": 12, "TEST.FREQ": 12, "TRAIN.BASE_LR": 1}
    settings |= {"SAVE_FREQ": 12, "PRINT_FREQ": 100, "MODEL.NAFLEXVIT.DEPTH": 1}
    train(data, tmp_path / "teacher", settings)
    folder = tmp_path / "teacher/naflexvit/default"
    main(["--eval", "--resume", str(folder / "ckpt_best.pth"), "--batch-size", "5"])
    trained, line = metrics(tmp_path / "teacher", "val")
    assert line == pytest.approx(trained, abs=1e-4) and line["map"] > 95

    rows = list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))
    truth = np.array([[tag in row["labels"] for tag in TAGS] for row in rows])
    scores = np.array([[float(row[f"p({tag})"]) for tag in TAGS] for row in rows])
    assert line["map"] == pytest.approx(100 * average_precision_score(truth, scores))
    assert line["f1_micro"] == pytest.approx(100 * f1_score(truth, scores >= 0.5, average="micro"))

    main(["export", "--resume", str(folder / "ckpt_best.pth"), "--to", str(tmp_path / "exported")])
    capsys.readouterr()
    main(["predict", *(row["file"] for row in rows), "--resume", str(tmp_path / "exported"), "--threshold", "0.6",
          "--format", "json", *run_args("", tmp_path, NAFLEX, {"MODEL.NAFLEXVIT.DEPTH": 1})])  # fmt: skip
    predicted = [
        [any(entry["class"] == tag for entry in result["top"]) for tag in TAGS]
        for result in json.loads(capsys.readouterr().out)
    ]
    assert predicted == (scores >= 0.6).tolist()

    student = (
        MULTI
        | SGD
        | {"DISTILL.TEACHER": folder / "config.yaml", "AUG.MIXUP_MODE": "pair", "DISTILL.HARD_LABEL_WEIGHT": 0.3}
    )
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    for command in ("save-logits", "check-logits", "train"):
        main([command, *run_args(data, tmp_path / "stored", student, store)])
    train(data, tmp_path / "online", student)
    stored, online = ([line["loss"] for line in metrics(tmp_path / run, "train")] for run in ("stored", "online"))
    assert stored == pytest.approx(online, abs=2e-3)
    assert metrics(tmp_path / "stored", "val")[0]["teacher_map"] == pytest.approx(line["map"])
