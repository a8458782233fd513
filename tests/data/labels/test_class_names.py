"""Which label each class gets."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from helpers import layouts
from helpers.configs import tiny_config
from helpers.images import write_folders
from helpers.layouts import (
    JPEG,
    VAL_JPEG,
    WNIDS,
    WNIDS_1K,
    datasets,
    distinct,
    image_set,
    labels,
    write,
)
from helpers.runs import metrics, run_args
from vitkiln.data import DataError, build_loader
from vitkiln.data.labels.class_names import imagenet_wnids, labels_in
from vitkiln.main import main

pytestmark = pytest.mark.usefixtures("no_inspection")


def test_a_class_that_validation_lacks_shifts_no_label(tmp_path):
    assert labels(datasets(write_folders(tmp_path, val=(0, 1, 1)))[1]) == [1, 2]


def test_wnids_can_be_plain_folders_and_numbers_sort_as_numbers(tmp_path):
    write(tmp_path / "wnids", layouts.folder(image_set()))
    assert datasets(tmp_path / "wnids", {"DATA.DATASET": "folder"})[1].classes == list(WNIDS_1K)
    assert datasets(write_folders(tmp_path / "numbers", classes=("10", "9", "2")))[0].classes == ["2", "9", "10"]


def test_numbers_in_a_list_are_the_labels_and_must_agree_between_splits(tmp_path):
    files = distinct({f"{name}/{number}.jpg": JPEG for name in ("cat", "dog") for number in (1, 2)})
    train, val = datasets(write(tmp_path, files | {"train.txt": "cat/1.jpg 2\ndog/1.jpg 0", "val.txt": "cat/2.jpg 2"}))
    assert (train.classes, labels(val)) == (["dog", "1", "cat"], [2])
    with pytest.raises(DataError, match=r"Class 0 is dog in .*train\.txt but cat in"):
        datasets(write(tmp_path, {"val.txt": "cat/2.jpg 0\ndog/2.jpg 2"}))


def test_a_number_does_not_hide_a_class_that_training_lacks(tmp_path):
    files = distinct({f"{name}.jpg": JPEG for name in ("cat/1", "cat/2", "dog/1", "fox/1")})
    lists = {"train.txt": "cat/1.jpg 0\ndog/1.jpg 1", "val.txt": "cat/2.jpg 0\nfox/1.jpg 1"}
    with pytest.raises(DataError, match=r"Class 1 is dog in .* but fox in"):
        datasets(write(tmp_path, files | lists))


def test_padded_numbers_are_names_and_not_places(tmp_path):
    files = {f"train/{name}/1.jpg": JPEG for name in ("001", "002", "003")} | {"x.jpg": VAL_JPEG, "y.jpg": VAL_JPEG}
    assert labels(datasets(write(tmp_path, files | {"val.csv": "x.jpg,001\ny.jpg,2"}))[1]) == [0, 1]


def test_imagenet_22k_is_validated_on_1k(tmp_path):
    write(tmp_path / "ImageNet", layouts.swin_zip(image_set()))
    config = tiny_config(
        write(tmp_path / "22k", layouts.tinyvit_22k(image_set(WNIDS))), {"DATA.DATASET": "imagenet22K"}
    )
    train, val = build_loader(config)[:2]
    assert (config.MODEL.NUM_CLASSES, len(val.classes), labels(val)) == (21841, 1000, [1, 224, 999, 999])
    assert labels(train)[::3] == [imagenet_wnids("imagenet-22k").index(wnid) for wnid in WNIDS]


def test_another_21k_release_trains_and_evaluates_by_wnid(tmp_path):
    wnids = ["n00000001", *WNIDS_1K]
    write(tmp_path / "ImageNet", layouts.folder(image_set()))
    root = write(tmp_path / "21k", layouts.tars_22k(image_set(wnids)))
    assert datasets(root, {"DATA.DATASET": "imagenet22k"})[0].classes == wnids
    args = run_args(root, tmp_path / "out", {"DATA.DATASET": "imagenet22k", "TRAIN.EPOCHS": 1})
    main(args)
    main(["--eval", *args])
    trained, evaluated = metrics(tmp_path / "out", "val")
    assert trained == evaluated
    assert (trained["acc5"], trained["loss"]) == (100, pytest.approx(np.log(3), abs=0.2))


def test_debug_keeps_few_images_and_all_classes(small_set, monkeypatch):
    monkeypatch.setattr("vitkiln.data.splits.opening.DEBUG_IMAGES", 2)
    train, _ = datasets(small_set, {"DATA.DEBUG": True})
    assert (labels(train), len(train.classes)) == ([0, 2], 3)


def test_matching_numbered_classes_is_linear():
    comparisons = itertools.count()

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            next(comparisons)
            return super().__eq__(other)

    names = [Name(number) for number in range(2000)]
    source = SimpleNamespace(classes=names, index=SimpleNamespace(numbers=list(range(2000))), origin="")
    assert labels_in(names, source, source) == list(range(2000))
    assert next(comparisons) < 20 * 2000
