"""Groups stay on one side of a holdout or fold, and each image is validated in exactly one fold."""

import json
import re
import shlex
from pathlib import Path

import layouts
import pytest
from measured import png, swatch
from support import tiny_config, words

from vitkiln.data import build_loader
from vitkiln.main import main
from vitkiln.utils.errors import ConfigError, DataError

HOLDOUT, COLUMN = {"DATA.VAL_HOLDOUT": 0.3}, {"DATA.TABLE.GROUP_COLUMN": "PatientID"}
PATTERN = {"DATA.GROUP_PATTERN": r"^(?:.*/)?p(\d+)_"}
PNG = png((9, 9, 9))


def write(root, patients=range(20), split="train", layout="table"):
    images = [(f"p{patient}_{shot}", patient, "ab"[shot % 2]) for patient in patients for shot in range(4)]
    if layout == "folders":
        return layouts.write(root, {f"{split}/{label}/{name}.png": PNG for name, _, label in images})
    if layout == "shards":
        files = {f"{name}.png": PNG for name, *_ in images}
        files |= {f"{name}.json": json.dumps({"label": label, "PatientID": id}).encode() for name, id, label in images}
        return layouts.write(root, {f"{split}-0000.tar": layouts.tar_bytes(dict(sorted(files.items())))})
    rows = ["image,patient_age,PatientID,label", *(f"{name},50,{id},{label}" for name, id, label in images)]
    return layouts.write(root, {f"images/{name}.png": PNG for name, *_ in images} | {f"{split}.csv": "\n".join(rows)})


def sides(root, *settings):
    splits = build_loader(tiny_config(root, {"DATA.BATCH_SIZE": 2}, *settings))[:2]
    return [{Path(split.name(n).split(" ")[0]).stem for n in range(len(split))} for split in splits]


def patients(names):
    return {name.partition("_")[0] for name in names}


def advice(text):
    return dict([shlex.split(re.search("--opts (.*)", text)[1])])


@pytest.mark.parametrize(
    ("layout", "keys"), [("table", COLUMN), ("shards", COLUMN), ("table", PATTERN), ("folders", PATTERN)]
)
def test_a_group_stays_on_its_side_as_data_is_added_and_moved(tmp_path, layout, keys):
    train, val = map(patients, sides(write(tmp_path / "p1_old", layout=layout), HOLDOUT, keys))
    assert val and not train & val
    more_train, more_val = map(patients, sides(write(tmp_path / "p2_new", range(40), layout=layout), HOLDOUT, keys))
    assert train < more_train and val < more_val and not more_train & more_val


@pytest.mark.parametrize("keys", [{}, COLUMN])
def test_every_image_is_validated_exactly_once(tmp_path, keys):
    folds = [sides(write(tmp_path), {"DATA.FOLDS": 3, "DATA.FOLD": fold}, keys) for fold in range(3)]
    everything = folds[0][0] | folds[0][1]
    assert sorted(name for _, val in folds for name in val) == sorted(everything) and len(everything) == 80
    assert all(train == everything - val for train, val in folds)
    assert all(not patients(train) & patients(val) for train, val in folds) == bool(keys)


def test_a_pack_keeps_the_groups_for_later_folds(tmp_path):
    data = write(write(tmp_path / "data"), [50], "val")
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack"), "--opts", *words({"DATA.NUM_WORKERS": 0})])
    assert sides(tmp_path / "pack", {"DATA.FOLDS": 3}, COLUMN) == sides(data, {"DATA.FOLDS": 3}, COLUMN)


def test_too_few_groups_for_the_folds_name_a_seed_that_works(tmp_path):
    keys = COLUMN | {"DATA.FOLDS": 4}
    with pytest.raises(DataError, match="leaves a fold with none of the 4 groups") as refusal:
        sides(write(tmp_path, range(4)), keys)
    assert len(sides(tmp_path, keys, advice(str(refusal.value)))[1]) == 4


def test_a_holdout_beside_an_unused_group_column_warns_until_the_advice_is_followed(tmp_path, caplog):
    sides(write(tmp_path), HOLDOUT)
    keys = advice(caplog.text)
    caplog.clear()
    train, val = map(patients, sides(tmp_path, HOLDOUT, keys))
    assert not train & val and "share a" not in caplog.text


@pytest.mark.parametrize(("layout", "keys"), [("table", {}), ("folders", PATTERN)])
def test_given_splits_that_share_a_group_get_a_warning(tmp_path, caplog, layout, keys):
    sides(write(write(tmp_path, layout=layout), [30, 31], "val", layout), keys)
    assert "share a" not in caplog.text
    sides(write(tmp_path, [19, 30, 31], "val", layout), keys)
    assert "4 of the 12 validation images share a" in caplog.text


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
