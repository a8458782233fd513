"""Numbers from tables, shards, packs and users' sets. An image's red and green levels are its true values."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import layouts
from helpers.configs import open_datasets, tiny_config, words
from helpers.regression_data import LEVELS, REGRESSION, TITLES, png, swatch, values_of, write_table
from helpers.runs import assert_same
from vitkiln.data.build import build_loader
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.sources.entries import Scan
from vitkiln.data.sources.labels import LabelFile
from vitkiln.main import main
from vitkiln.utils.errors import DataError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.25}


def opened(root, *settings):
    return open_datasets(tiny_config(root, REGRESSION, *settings), trains=True)


def read(cells):
    rows = [(line, line, cell) for line, cell in enumerate(cells, 2)]
    return [value for *_, (value,) in Numbers().read(rows, LabelFile(Path("labels.csv"), Scan()))]


def pack(data, to, *flags):
    main(
        [
            "pack",
            "--data-path",
            str(data),
            "--to",
            str(to),
            *flags,
            "--opts",
            *words(REGRESSION, {"DATA.NUM_WORKERS": 0}),
        ]
    )


def check_values(dataset, titles=TITLES):
    assert dataset.classes == titles and len(dataset) > 20
    for pixels, values in dataset:
        assert values == pytest.approx(values_of(pixels[0, 0])[: len(titles)], abs=2.1)


def test_columns_are_named_by_their_titles_and_matched_in_any_order(tmp_path):
    write_table(tmp_path, splits=["train"])
    write_table(tmp_path, "Tilt,file,Year", "{2},{0},{1}".format, splits=["val"])
    for split in opened(tmp_path):
        check_values(split)
    check_values(opened(tmp_path, {"DATA.TABLE.LABEL_COLUMN": "Year"})[0], ["year"])
    write_table(tmp_path, "", lambda file, year, _: f"{file} {year}", ["train"])
    check_values(opened(tmp_path, HOLDOUT)[0], ["value"])


def test_other_titles_are_not_matched_by_their_place(tmp_path):
    write_table(tmp_path, "file,450,550", splits=["train"])
    with pytest.raises(DataError, match="Give them the same titles"):
        opened(write_table(tmp_path, "file,550,650", splits=["val"]))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "-0,25", "7"], [1234.5, -0.25, 7]),
        (["1,234.5", "\u22122", ".5", "1e-3"], [1234.5, -2, 0.5, 0.001]),
        (["1 234,5", "1,250"], [1234.5, 1.25]),
    ],
)
def test_the_decimal_mark_is_that_of_the_whole_file(cells, expected):
    assert read(cells) == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [("12 kg", "'12 kg' is not a number"), ("inf", "not a number"), ("1e50", "too large"), ("0,5", "decimal mark")],
)
def test_one_bad_cell_is_refused_by_its_line(cell, message):
    with pytest.raises(DataError, match=f"line 4: .*{message}"):
        read(["1.5", "2.25", cell])


def test_numbers_decide_neither_the_order_nor_the_holdout(tmp_path):
    def names():
        return [list(map(split.name, range(len(split)))) for split in opened(tmp_path, HOLDOUT)]

    write_table(tmp_path, splits=["train"])
    before = names()
    write_table(tmp_path, row=lambda file, year, tilt: f"{file},{-year},{tilt * tilt}", splits=["train"])
    title, *rows = (tmp_path / "train.csv").read_text().splitlines()
    (tmp_path / "train.csv").write_text("\n".join([title, *reversed(rows)]))
    assert names() == before


@pytest.mark.parametrize("flags", [[], ["--decoded"]])
def test_a_pack_keeps_each_splits_numbers_and_blanks_under_their_titles(tmp_path, flags):
    data, to = tmp_path / "data", tmp_path / "pack"
    write_table(data, row=lambda file, year, tilt: f"{file},{year},{'' if file == '3.png' else tilt}", splits=["train"])
    write_table(data, "tilt,file,year", "{2},{0},{1}".format, splits=["val"])
    pack(data, to, *flags)
    train_set, val_set = opened(to)
    assert train_set.classes == TITLES and np.isnan(train_set.some_labels()).any()
    np.testing.assert_array_equal(train_set.some_labels(), opened(data)[0].some_labels())
    check_values(val_set)
    check_values(opened(to, {"DATA.TABLE.LABEL_COLUMN": "Year"})[0], ["year"])
    with pytest.raises(DataError, match=r"Set DATA\.REGRESSION"):
        open_datasets(tiny_config(to), trains=True)


def test_shards_have_numbers_in_their_json(tmp_path):
    files = {}
    for number, level in enumerate(LEVELS):
        files[f"{number}.png"] = png(level)
        files[f"{number}.json"] = json.dumps(dict(zip(TITLES, values_of(level), strict=True))).encode()
    layouts.write(tmp_path, {"train-0000.tar": layouts.tar_bytes(files)})
    check_values(opened(tmp_path, HOLDOUT, {"DATA.TABLE.LABEL_COLUMN": "year,tilt"})[0])


@pytest.mark.parametrize(
    ("spell", "titles"),
    [
        (torch.tensor, ["value_0", "value_1"]),
        (lambda values: np.float64(values[0]), ["value"]),
        (lambda values: dict(zip(TITLES, values, strict=True)), TITLES),
    ],
)
def test_a_users_set_has_numbers_in_any_container(spell, titles):
    items = [(swatch(level), spell(values_of(level))) for level in LEVELS]
    check_values(build_loader(tiny_config("", REGRESSION), items, items)[0], titles)


def test_a_mixed_cell_is_the_share_of_the_pixels_or_blank_if_either_is(tmp_path):
    write_table(tmp_path, row=lambda file, year, tilt: f"{file},{year},{'' if tilt < -8 else tilt}")
    mixing = {"AUG.MIXUP": 1, "AUG.MIXUP_MODE": "elem", "AUG.AUTO_AUGMENT": "none", "AUG.COLOR_JITTER": 0}
    raw = {"AUG.REPROB": 0, "DATA.MEAN": [0], "DATA.STD": [1]}
    blanks = 0
    for batch in build_loader(tiny_config(tmp_path, REGRESSION, mixing, raw))[2]:
        expected = torch.stack(values_of(255 * batch.samples.mean((2, 3)).T), 1)
        either = batch.labels[:, 1].isnan().view(-1, 2).any(1).repeat_interleave(2)
        expected[either, 1] = math.nan
        assert_same(batch.targets, expected, rtol=0, atol=0.6, equal_nan=True)
        blanks += int(either.sum())
    assert 0 < blanks < len(LEVELS)


def test_measurements_are_refused_as_classes_unless_the_user_insists(tmp_path):
    write_table(tmp_path, "file,score", lambda file, _, tilt: f"{file},{tilt}")
    with pytest.raises(DataError, match=r"look like measurements.*\n.*DATA\.REGRESSION"):
        opened(tmp_path, {"DATA.REGRESSION": None})
    assert len(opened(tmp_path, {"DATA.REGRESSION": False})[0].classes) == len(LEVELS)


def test_validation_has_the_decimal_mark_of_training(tmp_path):
    clear, unclear = (lambda file, year, _: f"{file}\t1.{int(year) - 1900:03},5"), "{}\t1.200".format
    for name, row in {"train": clear, "val": unclear}.items():
        write_table(tmp_path, "file\tyear", row, [name])
    assert set(opened(tmp_path)[1].some_labels().ravel()) == {1200}
    for name, row in {"train": unclear, "val": clear}.items():
        write_table(tmp_path, "file\tyear", row, [name])
    with pytest.raises(DataError, match="may separate thousands"):
        opened(tmp_path)
