"""Groups stay on one side of a holdout or fold, and each image is validated in exactly one fold."""

import json
import re
import shlex
from pathlib import Path

import pytest

from helpers import layouts
from helpers.configs import SGD, tiny_config, words
from helpers.regression_data import png, swatch
from helpers.runs import metrics, run_args
from vitkiln.data import build_loader
from vitkiln.data.resolve import open_data
from vitkiln.main import main
from vitkiln.utils.errors import ConfigError, DataError

HOLDOUT, COLUMN = {"DATA.VAL_HOLDOUT": 0.3}, {"DATA.TABLE.GROUP_COLUMN": "PatientID"}
NONE = {"DATA.TABLE.GROUP_COLUMN": "none"}
PATTERN = {"DATA.GROUP_PATTERN": r"^(?:.*/)?p(\d+)_"}
PNG = png((9, 9, 9))
FOLDERS = {"folders": "{split}/{label}/{name}.png", "subfolders": "{split}/{label}/{id}/{name}.png"}


def write(root, patients=range(20), split="train", layout="table", column="PatientID", other="patient_age"):
    """In the `other` column, pairs of patients share a value."""
    images = [(f"p{patient}_{shot}", patient, "ab"[shot % 2]) for patient in patients for shot in range(4)]
    if path := FOLDERS.get(layout):
        files = {path.format(split=split, label=label, id=id, name=name): PNG for name, id, label in images}
        return layouts.write(root, layouts.distinct(files))
    if layout == "shards":
        files = layouts.distinct({f"{name}.png": PNG + split.encode() for name, *_ in images})
        for name, id, label in images:
            files[f"{name}.json"] = json.dumps({"label": label, column: id, other: id // 2}).encode()
        return layouts.write(root, {f"{split}-0000.tar": layouts.tar_bytes(dict(sorted(files.items())))})
    rows = [f"image,{other},{column},label", *(f"{name},{id // 2},{id},{label}" for name, id, label in images)]
    files = layouts.distinct({f"{split}/{name}.png": PNG for name, *_ in images})
    return layouts.write(root, files | {f"{split}.csv": "\n".join(rows)})


def sides(root, *settings):
    splits = open_data(tiny_config(root, *settings), trains=True)[1:3]
    return [{Path(split.name(n).split(" ")[0]).stem for n in range(len(split))} for split in splits]


def patients(names):
    return {name.partition("_")[0] for name in names}


def options(text):
    """Each as a shell would read it, without the remark after it."""
    return [dict([shlex.split(line.split("    ")[0])]) for line in re.findall("--opts (.*)", text)]


def splits_a_patient(root, *settings):
    train, val = sides(root, *settings)
    assert val and len(train | val) == 80
    return bool(patients(train) & patients(val))


@pytest.mark.parametrize(
    ("layout", "keys"), [("table", COLUMN), ("shards", COLUMN), ("table", PATTERN), ("folders", PATTERN)]
)
def test_a_group_stays_on_its_side_as_data_is_added_and_moved(tmp_path, layout, keys):
    train, val = map(patients, sides(write(tmp_path / "p1_old", layout=layout), HOLDOUT, keys))
    assert val and not train & val
    more_train, more_val = map(patients, sides(write(tmp_path / "p2_new", range(40), layout=layout), HOLDOUT, keys))
    assert train < more_train and val < more_val and not more_train & more_val


@pytest.mark.parametrize("keys", [NONE, {}, COLUMN])
def test_every_image_is_validated_exactly_once(tmp_path, keys):
    write(tmp_path)
    folds = [sides(tmp_path, {"DATA.FOLDS": 3, "DATA.FOLD": fold}, keys) for fold in range(3)]
    everything = folds[0][0] | folds[0][1]
    assert sorted(name for _, val in folds for name in val) == sorted(everything) and len(everything) == 80
    assert all(train == everything - val for train, val in folds)
    assert all(not patients(train) & patients(val) for train, val in folds) == (keys != NONE)


def test_a_pack_keeps_the_groups_for_later_folds(tmp_path):
    data = write(write(tmp_path / "data"), [50], "val")
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack"), "--opts", *words({"DATA.NUM_WORKERS": 0})])
    for keys in (COLUMN, {}, NONE):
        assert sides(tmp_path / "pack", {"DATA.FOLDS": 3}, keys) == sides(data, {"DATA.FOLDS": 3}, keys)


def test_too_few_groups_for_the_folds_name_a_seed_that_works(tmp_path):
    keys = COLUMN | {"DATA.FOLDS": 4}
    with pytest.raises(DataError, match="leaves a fold with none of the 4 groups") as refusal:
        sides(write(tmp_path, range(4)), keys)
    assert len(sides(tmp_path, keys, *options(str(refusal.value)))[1]) == 4


@pytest.mark.parametrize(
    ("layout", "column"), [("table", "PatientID"), ("shards", "lesion_id"), ("table", "subject"), ("shards", "Video")]
)
def test_a_plain_group_column_is_used_unless_it_is_turned_off(tmp_path, caplog, layout, column):
    caplog.set_level("INFO", "vitkiln")
    write(tmp_path, layout=layout, column=column)
    for _ in ("cold", "warm"):
        caplog.clear()
        assert not splits_a_patient(tmp_path, HOLDOUT) and f"images of each {column} on one side" in caplog.text
    assert sides(tmp_path, HOLDOUT) == sides(tmp_path, HOLDOUT, {"DATA.TABLE.GROUP_COLUMN": column})
    assert splits_a_patient(tmp_path, HOLDOUT, NONE)


@pytest.mark.parametrize(
    ("data", "keys", "count"),
    [
        ({"column": "lesion id", "other": "patient"}, HOLDOUT, 2),
        ({"column": "lesion id", "other": "patient", "layout": "shards"}, {"DATA.FOLDS": 3}, 2),
        ({"column": "location"}, {"DATA.FOLDS": 3}, 1),
        ({"column": "location", "layout": "shards"}, HOLDOUT, 1),
        ({"layout": "subfolders"}, HOLDOUT, 1),
    ],
)
def test_unclear_groups_stop_a_holdout_with_options_that_work(tmp_path, keys, data, count):
    with pytest.raises(DataError, match="Choose one") as refusal:
        sides(write(tmp_path, **data), keys)
    offered = options(str(refusal.value))
    assert [splits_a_patient(tmp_path, keys, option) for option in offered] == [False] * count + [True]
    assert len({frozenset(sides(tmp_path, keys, option)[1]) for option in offered}) == len(offered)
    assert len(sides(write(tmp_path, [50], "val", **data))[0]) == 80  # Given splits need no choice.


def test_a_pack_of_a_table_with_two_group_columns_keeps_the_larger_groups(tmp_path):
    data = write(write(tmp_path / "data", other="lesion"), [50], "val", other="lesion")
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack"), "--opts", *words({"DATA.NUM_WORKERS": 0})])
    with pytest.raises(DataError, match="PatientID and lesion may name groups") as refusal:
        sides(tmp_path / "pack", HOLDOUT)
    assert [splits_a_patient(tmp_path / "pack", HOLDOUT, each) for each in options(str(refusal.value))] == [False, True]


def test_a_copy_joins_the_groups_that_have_it(tmp_path):
    write(tmp_path)
    for patient in range(0, 20, 2):
        (tmp_path / f"train/p{patient}_0.png").write_bytes((tmp_path / f"train/p{patient + 1}_0.png").read_bytes())
    train, val = ({int(name[1:]) // 2 for name in patients(side)} for side in sides(tmp_path, HOLDOUT))
    assert val and not train & val


@pytest.mark.parametrize(
    ("layout", "keys", "split"),
    [("table", COLUMN, "val"), ("shards", COLUMN, "test"), ("folders", PATTERN, "val"), ("folders", PATTERN, "test")],
)
def test_given_splits_that_share_a_named_group_are_refused(tmp_path, layout, keys, split):
    write(write(tmp_path, layout=layout), [30, 31] if split == "val" else [40, 41], "val", layout)
    assert len(sides(write(tmp_path, [30, 31], split, layout), keys)[0]) == 80
    with pytest.raises(DataError, match=rf"4 of the 12 {split}\w* images share a .*p19_") as refusal:
        sides(write(tmp_path, [19, 30, 31], split, layout), keys)
    assert len(sides(tmp_path, keys, *options(str(refusal.value)))[0]) == 80


def test_given_splits_that_share_a_plain_group_column_are_refused(tmp_path):
    sides(write(write(tmp_path), [30, 31], "val"))
    with pytest.raises(DataError, match="4 of the 12 validation images share a") as refusal:
        sides(write(tmp_path, [19, 30, 31], "val"))
    assert [len(sides(tmp_path, keys)[0]) for keys in options(str(refusal.value))] == [80, 80]


def test_a_test_split_that_shares_a_plain_group_column_is_refused_when_it_is_scored(tmp_path):
    data = write(write(write(tmp_path / "data"), [30, 31], "val"), [39, 40], "test")
    (data / "test.csv").write_text((data / "test.csv").read_text().replace(",39,", ",19,"))
    main(run_args(data, tmp_path / "out", SGD))
    scoring = ["--eval", "--split", "test", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth")))]
    with pytest.raises(SystemExit, match="4 of the 8 test images share a") as refusal:
        main(scoring)
    for keys in options(str(refusal.value)):
        main([*scoring, "--opts", *words(keys)])
    assert [line["samples"] for line in metrics(tmp_path / "out", "test")] == [8, 8]


@pytest.mark.parametrize(("layout", "keys"), [("table", {}), ("table", COLUMN), ("folders", PATTERN)])
def test_unlabelled_training_takes_no_group_of_validation_or_test(tmp_path, layout, keys):
    write(write(write(tmp_path, layout=layout), [19, 30], "val", layout), [18, 31], "test", layout)
    train, val = map(patients, sides(tmp_path, keys, {"DATA.UNLABELLED": True}))
    assert (train, val) == ({f"p{n}" for n in range(18)}, {"p19", "p30"})


def test_groups_that_cannot_be_had_are_refused(tmp_path):
    write(tmp_path, layout="folders")
    with pytest.raises(DataError, match="has no column PatientID"):
        sides(tmp_path, HOLDOUT, COLUMN)
    with pytest.raises(DataError, match=r"finds no group in train/a/p0_0\.png"):
        sides(tmp_path, HOLDOUT, {"DATA.GROUP_PATTERN": r"case(\d+)"})
    for keys in ({"DATA.FOLD": 1}, {"DATA.FOLDS": 1}, {"DATA.FOLDS": 3} | HOLDOUT, {"DATA.GROUP_PATTERN": "("}):
        with pytest.raises(ConfigError):
            tiny_config(tmp_path, keys)


class Visits(list):
    groups = tuple(n // 4 for n in range(80))


def test_a_users_set_has_folds_and_groups():
    items, seen = Visits((swatch((n, 0, 0)), n % 2) for n in range(80)), []
    for fold in range(3):
        config = tiny_config("", {"DATA.FOLDS": 3, "DATA.FOLD": fold, "DATA.TABLE.GROUP_COLUMN": "groups"})
        numbers = [int(image[0, 0, 0]) for image, _ in build_loader(config, items, classes="ab")[1]]
        assert len(numbers) == 4 * len({n // 4 for n in numbers})
        seen += numbers
    assert sorted(seen) == list(range(80))
