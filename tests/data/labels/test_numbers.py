"""Numbers from tables, shards, packs and users' sets. An image's red and green levels are its true values."""

import json
import math

import numpy as np
import pytest
import torch

from helpers import layouts
from helpers.configs import tiny_config, words
from helpers.regression_data import LEVELS, REGRESSION, TITLES, png, swatch, values_of, write_table
from helpers.runs import assert_same
from vitkiln.data.build import build_loader
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.sources.entries import Scan
from vitkiln.data.sources.labels import LabelFile
from vitkiln.main import main
from vitkiln.utils.errors import DataError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.25}


def training_set(root, *settings):
    return build_loader(tiny_config(root, REGRESSION, *settings))[0]


def check_values(dataset, titles=TITLES):
    assert dataset.classes == titles and len(dataset) > 20
    for pixels, values in dataset:
        assert values == pytest.approx(values_of(pixels[0, 0])[: len(titles)], abs=2.1)


def with_commas(number):
    return str(number).replace(".", ",")


@pytest.mark.parametrize(
    ("title", "row"),
    [
        ("file,year,tilt", "{},{},{}".format),
        ("file;year;tilt", lambda file, *values: ";".join([file, *map(with_commas, values)])),
        ("file,year,tilt", lambda file, *values: '{},"{}","{}"'.format(file, *map(with_commas, values))),
        ("file\tyear\ttilt", "{}\t{:,.2f}\t{:+.3e}".format),
        ("\ufeffid,file,year,tilt,note\r", "7,{},{},{},fine\r\n,,,,\r".format),
    ],
)
def test_every_form_of_table(tmp_path, title, row):
    check_values(training_set(write_table(tmp_path, title, row)))


def test_one_column_is_found_by_its_title_or_named(tmp_path):
    check_values(training_set(write_table(tmp_path / "a", "file,target,tilt")), ["target"])
    check_values(training_set(write_table(tmp_path / "b"), {"DATA.TABLE.LABEL_COLUMN": "Year"}), ["year"])
    check_values(training_set(write_table(tmp_path / "c", "", lambda file, year, _: f"{file} {year}")), ["value"])


def test_validation_may_have_its_columns_in_another_order(tmp_path):
    write_table(tmp_path)
    write_table(tmp_path, "Tilt,file,Year", "{2},{0},{1}".format, splits=["val"])
    check_values(build_loader(tiny_config(tmp_path, REGRESSION))[1])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234,5", "-0,25", "7"], [1234.5, -0.25, 7]),
        (["1,234.5", "\u22122", ".5", "1e-3"], [1234.5, -2, 0.5, 0.001]),
        (["1 234,5", "1,250"], [1234.5, 1.25]),
    ],
)
def test_the_decimal_mark_is_that_of_the_whole_file(cells, expected):
    rows = Numbers().read([(1, "image", cell) for cell in cells], LabelFile("table", Scan()))
    assert [value for *_, (value,) in rows] == expected


@pytest.mark.parametrize(
    ("cell", "message"),
    [("12 kg", "line 7: '12 kg' is not a number"), ("inf", "line 7"), ("1e50", "too large"), ('"0,5"', "decimal mark")],
)
def test_one_bad_cell_is_refused_by_its_line(tmp_path, cell, message):
    write_table(tmp_path, row=lambda file, year, tilt: f"{file},{year},{cell if file == '5.png' else tilt}")
    with pytest.raises(DataError, match=message):
        training_set(tmp_path)


def test_commas_that_could_be_either_are_refused(tmp_path):
    with pytest.raises(DataError, match="decimal mark or separate thousands"):
        training_set(write_table(tmp_path / "a", "file,year", lambda file, year, _: f'{file},"{int(year):,}"'))
    with pytest.raises(DataError, match="decimal comma, needs quotes"):
        training_set(write_table(tmp_path / "b", "file,year", lambda file, year, _: f"{file},{with_commas(year)}"))


def test_numbers_decide_neither_the_order_nor_the_holdout(tmp_path):
    def names():
        return [
            list(map(split.name, range(len(split))))
            for split in build_loader(tiny_config(tmp_path, REGRESSION, HOLDOUT))[:2]
        ]

    write_table(tmp_path, splits=["train"])
    before = names()
    write_table(tmp_path, row=lambda file, year, tilt: f"{file},{-year},{tilt * tilt}", splits=["train"])
    title, *rows = (tmp_path / "train.csv").read_text().splitlines()
    (tmp_path / "train.csv").write_text("\n".join([title, *reversed(rows)]))
    assert names() == before


@pytest.mark.parametrize("flags", [[], ["--decoded"]])
def test_a_pack_keeps_numbers_and_blanks(tmp_path, flags):
    data = write_table(
        tmp_path / "data", row=lambda file, year, tilt: f"{file},{year},{tilt * (file != '3.png') or ''}"
    )
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack"), *flags, "--opts", *words(REGRESSION)])
    packed, original = training_set(tmp_path / "pack"), training_set(data)
    assert packed.classes == TITLES and np.isnan(packed.some_labels()).any()
    np.testing.assert_array_equal(packed.some_labels(), original.some_labels())
    with pytest.raises(DataError, match=r"Set DATA\.REGRESSION"):
        build_loader(tiny_config(tmp_path / "pack"))


def test_shards_have_numbers_in_their_json(tmp_path):
    files = {}
    for number, level in enumerate(LEVELS):
        files[f"{number}.png"] = png(level)
        files[f"{number}.json"] = json.dumps(dict(zip(TITLES, values_of(level), strict=True))).encode()
    layouts.write(tmp_path, {"train-0000.tar": layouts.tar_bytes(files)})
    check_values(training_set(tmp_path, HOLDOUT, {"DATA.TABLE.LABEL_COLUMN": "year,tilt"}))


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
        build_loader(tiny_config(tmp_path))
    assert len(build_loader(tiny_config(tmp_path, {"DATA.REGRESSION": False}))[0].classes) == len(LEVELS)


def test_a_pack_keeps_each_splits_columns_under_their_titles_and_may_serve_one(tmp_path):
    write_table(tmp_path / "data")
    write_table(tmp_path / "data", "tilt,file,year", "{2},{0},{1}".format, splits=["val"])
    main(["pack", "--data-path", str(tmp_path / "data"), "--to", str(tmp_path / "pack"), "--opts", *words(REGRESSION)])
    check_values(build_loader(tiny_config(tmp_path / "pack", REGRESSION))[1])
    check_values(training_set(tmp_path / "pack", {"DATA.TABLE.LABEL_COLUMN": "Year"}), ["year"])


def test_validation_has_the_decimal_mark_of_training(tmp_path):
    clear, unclear = (lambda file, year, _: f"{file}\t1.{int(year) - 1900:03},5"), "{}\t1.200".format
    for name, row in {"train": clear, "val": unclear}.items():
        write_table(tmp_path, "file\tyear", row, [name])
    assert set(build_loader(tiny_config(tmp_path, REGRESSION))[1].some_labels().ravel()) == {1200}
    for name, row in {"train": unclear, "val": clear}.items():
        write_table(tmp_path, "file\tyear", row, [name])
    with pytest.raises(DataError, match="may separate thousands"):
        training_set(tmp_path)


def test_a_column_is_never_left_out_or_taken_on_a_guess(tmp_path):
    table = write_table(tmp_path / "a", "row,file,mass index,uv_index", "7,{},{},{}".format)
    assert training_set(table).classes == ["mass index", "uv_index"]
    for title, row in (("file,plot,cover", "{},{},{}%"), ("file,class,weight", "{},{},{}")):
        with pytest.raises(DataError, match="several columns that hold numbers"):
            training_set(write_table(tmp_path / title, title, row.format))
    write_table(tmp_path / "b", "file,450,550")
    with pytest.raises(DataError, match="Give them the same titles"):
        training_set(write_table(tmp_path / "b", "file,550,650", splits=["val"]))
