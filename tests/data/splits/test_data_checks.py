"""Data that could be read wrongly is refused at every start, and each option that the error offers works."""

import os
import re
import shlex

import numpy as np
import pytest

from helpers import layouts
from helpers.configs import SGD, tiny_config
from helpers.runs import metrics, train
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.migrations.readings import LATEST
from vitkiln.data.migrations.splits import legacy_run
from vitkiln.data.resolve import open_data
from vitkiln.main import main
from vitkiln.utils.errors import DataError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}
TAGS, NUMBERS = HOLDOUT | {"DATA.MULTI_LABEL": True}, HOLDOUT | {"DATA.REGRESSION": True}
RELEASED = legacy_run(LATEST, None)
COLOURS = ["blue", "red"] * 12


def write(root, images, others=None):
    return layouts.write(root, {name: layouts.encoded(number) for number, name in enumerate(images)} | (others or {}))


def table(root, titles, cells, name="labels.csv"):
    rows = [f"{number}.jpg,{cell}" for number, cell in enumerate(cells)]
    text = "\n".join([f"file,{titles}", *rows] if titles else rows)
    return write(root, [f"images/{number}.jpg" for number in range(len(cells))], {name: text})


def opened(root, *settings, **keywords):
    return open_data(tiny_config(root, *settings), trains=True, **keywords)[1:3]


def offers(root, message, *settings):
    """The keys of each option in the refusal, which must also come from the cached index."""
    config = tiny_config(root, *settings)
    for _ in ("cold", "warm"):
        with pytest.raises(DataError, match=message) as refusal:
            open_data(config, trains=True)
    options = [shlex.split(option) for option in re.findall(r"--opts (.*?)(?:    |$)", str(refusal.value), re.M)]
    return [dict(zip(words[::2], words[1::2], strict=True)) for words in options]


def labels(splits):
    """By the number in each image's name."""
    found = {}
    for split in splits:
        for index in range(len(split)):
            found[int(re.search(r"(\d+)\.jpg", split.name(index))[1])] = split.label(index)
    return [found[number] for number in sorted(found)]


def names(splits):
    return [splits[0].classes[label] for label in labels(splits)]


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ("Red", "'Red' and 'red'"),
        ("red.", "letter case"),
        ("NA", "include NA"),
        ("na", "include na"),
        ("blue|red", "lists of tags"),
    ],
)
def test_odd_labels_are_no_classes_unless_allowed(tmp_path, odd, message):
    cells = [*COLOURS, odd, odd]
    table(tmp_path, "label", cells)
    assert names(opened(tmp_path, HOLDOUT, offers(tmp_path, message, HOLDOUT)[-1])) == cells
    assert names(opened(tmp_path, HOLDOUT, previous=RELEASED)) == cells


@pytest.mark.parametrize("pair", [["HER2+", "HER2-"], ["C", "C#"], ["कल", "काल"], ["ขาว", "ข้าว"]])
def test_signs_and_vowel_marks_tell_labels_apart(tmp_path, pair):
    table(tmp_path, "label", pair * 12)
    assert names(opened(tmp_path, HOLDOUT)) == pair * 12


def test_allowing_one_check_leaves_the_others(tmp_path):
    table(tmp_path, "label", [*COLOURS, "Red", "NA"])
    (first,) = offers(tmp_path, "letter case", TAGS)
    (second,) = offers(tmp_path, "include NA", TAGS, first)
    assert opened(tmp_path, TAGS, second)[0].classes == ["NA", "Red", "blue", "red"]


@pytest.mark.parametrize(
    "classes", [["Paris, France", "Lyon, France"], ["red apple", "red pear", "green apple", "green pear"]]
)
def test_names_of_several_words_are_classes(tmp_path, classes):
    assert names(opened(table(tmp_path, "label", [f'"{name}"' for name in classes * 6]), HOLDOUT)) == classes * 6


def test_ages_are_no_classes_unless_the_user_says_so(tmp_path):
    ages = [20 + number % 8 for number in range(32)]
    as_numbers, as_classes = offers(table(tmp_path, "age", ages), "measurements", HOLDOUT)
    assert np.ravel(labels(opened(tmp_path, HOLDOUT, as_numbers))).tolist() == ages
    assert names(opened(tmp_path, HOLDOUT, as_classes)) == list(map(str, ages))


@pytest.mark.parametrize("missing", ["n/a", "NaN", "null"])
def test_a_missing_flag_counts_as_the_user_says(tmp_path, missing):
    table(tmp_path, "bent,worn", [f"1,{missing}", f"0,{missing}"] * 3 + ["0,1", "1,0"] * 9)
    options = offers(tmp_path, f"line 2: '{missing}' for worn", TAGS)
    assert [labels(opened(tmp_path, TAGS, keys))[0] for keys in options] == [(~1, 0), (0,), (0, 1)]
    assert labels(opened(tmp_path, TAGS, previous=RELEASED))[0] == (0,)
    table(tmp_path, "bent,worn", [f"-1,{missing}"] + ["0,1", "1,0"] * 9)
    offers(tmp_path, f"both -1 and {missing}", TAGS, options[0])


def test_a_blank_among_written_flags_is_not_taken_for_no(tmp_path):
    table(tmp_path, "bent,worn", ["0,1", "1,"] + ["0,1", "1,0"] * 9)
    assert labels(opened(tmp_path, TAGS, *offers(tmp_path, "line 3: a flag is blank", TAGS)))[:2] == [(1,), (0,)]


def test_tied_votes_go_to_no_class(tmp_path):
    keys = HOLDOUT | {"DATA.TABLE.LABEL_COLUMN": "blue,red"}
    leave_out, predict = offers(table(tmp_path, "blue,red", ["3,3", *["5,1", "2,4"] * 12]), "line 2: .* tied", keys)
    assert names(opened(tmp_path, keys, leave_out)) == COLOURS
    assert labels(opened(tmp_path, keys, predict))[0].tolist() == [3, 3]
    assert names(opened(tmp_path, keys, previous=RELEASED)) == ["blue", *COLOURS]


def test_a_column_that_may_tell_presence_is_not_passed_over(tmp_path):
    table(tmp_path / "a", "label,is_positive", [f"{name},{int(number > 3)}" for number, name in enumerate(COLOURS)])
    counts = [len(labels(opened(tmp_path / "a", HOLDOUT, keys))) for keys in offers(tmp_path / "a", "present", HOLDOUT)]
    assert counts == [20, 24]
    table(tmp_path / "b", "label,confidence", ["blue,0.1", *(f"{name},0.9" for name in COLOURS)])
    assert labels(opened(tmp_path / "b", TAGS, *offers(tmp_path / "b", "0.1 may mean", TAGS)))[:2] == [(), (0,)]


@pytest.mark.parametrize("title", ["split", "phase"])
def test_rows_of_a_misspelt_split_are_not_dropped(tmp_path, title):
    splits = ["trian"] * 2 + ["train"] * 14 + ["val"] * 8
    table(tmp_path, f"label,{title}", list(map(",".join, zip(COLOURS, splits, strict=True))))
    column = offers(tmp_path, "phase may say which split", HOLDOUT)[0] if title == "phase" else {}
    sizes = [list(map(len, opened(tmp_path, column, keys))) for keys in offers(tmp_path, "2 rows .* trian", column)]
    assert sizes == [[16, 8], [14, 10], [14, 8], [14, 8]]


def test_a_misspelt_split_folder_is_no_class(tmp_path):
    write(tmp_path, [f"{split}/{name}/{n}.jpg" for split in ("trian", "test") for n, name in enumerate(COLOURS)])
    offers(tmp_path, "do not look like classes", HOLDOUT)


@pytest.mark.parametrize(
    ("name", "is_split"),
    [("survey.csv", False), ("labels.csv", True), ("train/metadata.csv", True), ("annotations/all.tsv", False)],
)
def test_a_table_beside_class_folders_must_agree_with_them(tmp_path, name, is_split):
    keys = {} if is_split else HOLDOUT
    paths = [f"{'val' if is_split and n % 12 > 7 else 'train'}/day{n // 12}/{n}.jpg" for n in range(24)]
    days = [path.split("/")[1] for path in paths]

    def write_table(cells):
        for split in ("train", "val") if name.startswith("train/") and is_split else ("",):
            file = name.replace("train", split or "train")
            start = os.path.dirname(file) if "metadata" in file else "."
            rows = [
                f"{os.path.relpath(p, start)},{c}" for p, c in zip(paths, cells, strict=True) if p.startswith(split)
            ]
            write(tmp_path, paths, {file: "\n".join(["file,kind", *rows])})

    write_table(days)
    assert names(opened(tmp_path, keys)) == days
    write_table(COLOURS)
    assert [names(opened(tmp_path, keys, own)) for own in offers(tmp_path, "other labels", keys)] == [COLOURS, days]


def test_a_table_that_lists_some_of_the_class_folders_images(tmp_path):
    paths = [f"{name}/{number}.jpg" for number, name in enumerate(COLOURS)]
    text = "\n".join(["file_name,label", *(f"{path},{path.split('/')[0]}" for path in paths[:10])])
    write(tmp_path, [f"train/{path}" for path in paths], {"train/metadata.csv": text})
    options = offers(tmp_path, "lists 10 of the 24", HOLDOUT)
    assert [names(opened(tmp_path, HOLDOUT, keys)) for keys in options] == [COLOURS[:10], COLOURS]


def test_advice_names_the_tables_that_are_there(tmp_path):
    text = "\n".join(["id,months", *(f"{100 + n},{n}" for n in range(24))])
    images = [f"hands-training/hands-training/{100 + n}.jpg" for n in range(24)] + ["hands-test/hands-test/7.jpg"]
    root = write(tmp_path / "a", images, {"hands-training.csv": text})
    assert np.ravel(labels(opened(root, NUMBERS, *offers(root, "hands-training.csv", NUMBERS)))).tolist() == list(
        range(24)
    )

    root = table(tmp_path / "b", "label", COLOURS, "dev.csv")
    rows = (root / "dev.csv").read_text().splitlines()
    layouts.write(root, {"train.csv": "\n".join(rows[:17]), "dev.csv": "\n".join([rows[0], *rows[17:]])})
    assert list(map(len, opened(root, *offers(root, "no val split")))) == [16, 8]


def test_a_table_with_a_fault_is_not_passed_over(tmp_path):
    rows = "".join(f"day{n % 2}/{n}.jpg,caf\u00e9\n" for n in range(24))
    write(tmp_path, [f"day{n % 2}/{n}.jpg" for n in range(24)], {"survey.csv": rows.encode("latin-1")})
    offers(tmp_path, "not UTF-8", HOLDOUT, offers(tmp_path, "survey.csv may give", HOLDOUT)[0])
    offers(tmp_path, "survey.csv may give")
    offers(tmp_path, "Not used: .*survey.csv is not UTF-8", {"DATA.VAL_PATH": write(tmp_path / "val", ["1.jpg"], {})})


def test_numbered_folders_are_matched_only_to_imagenets_classes(tmp_path, caplog):
    def folders(root, classes):
        return write(root, [f"train/{classes[n % 2]}/{n}.jpg" for n in range(8)] + ["val/0/8.jpg", "val/1/9.jpg"])

    root = folders(tmp_path / "a", COLOURS)
    assert names(opened(root, *offers(root, "0 as blue, 1 as red"))) == COLOURS[:10]
    root = folders(tmp_path / "b", imagenet_wnids())
    assert labels(opened(root)) == [0, 1] * 5
    assert "2 of ImageNet's classes, but the head has 1,000" in caplog.text
    fewer = dict([re.search("add --opts (.*)", caplog.text)[1].split()])
    assert len(opened(root, fewer, *offers(root, "labels by number", fewer))[0].classes) == 2


@pytest.mark.parametrize("pack", [None, layouts.tar_bytes, layouts.zip_bytes])
def test_images_that_cannot_be_read_are_not_left_out_unless_they_have_been_converted(tmp_path, pack):
    def write_val(files):
        packed = {f"val.{pack.__name__[:3]}": pack(files)} if pack else {f"val/{n}": data for n, data in files.items()}
        return write(tmp_path, ["train/a/1.jpg", "train/b/2.jpg"], packed)

    files = {"a/3.jpg": layouts.encoded(3), "b/3.HEIC": b""}
    assert len(opened(write_val(files), *offers(tmp_path, r"1 images .*b/3\.HEIC"))[1]) == 1
    assert len(opened(write_val(files | {"b/3.jpg": layouts.encoded(4)}))[1]) == 2


def write_shards(root, paths):
    for number, path in enumerate(paths):
        files = {f"{number}_{n}.jpg": layouts.encoded(8 * number + n) for n in range(8)}
        layouts.write(root, {path: layouts.tar_bytes(files | {f"{number}_{n}.cls": b"%d" % (n % 2) for n in range(8)})})
    return root


@pytest.mark.parametrize(
    "shards",
    [["val-0-of-3", "val-1-of-3"], ["val-0000", "val-0002"], ["val-0002", "val-0003"], ["val/0005", "val/0007"]],
)
def test_a_missing_shard_is_refused(tmp_path, shards):
    write_shards(tmp_path, ["train-0000.tar", *(f"{name}.tar" for name in shards)])
    assert len(opened(tmp_path, *offers(tmp_path, "2 val shards"))[1]) == 16
    assert len(opened(tmp_path, previous=RELEASED)[1]) == 16
    assert len(opened(tmp_path, {"DATA.VAL_PATH": tmp_path / f"{shards[1]}.tar"})[1]) == 8


def test_shards_may_go_on_counting_from_another_split(tmp_path):
    write_shards(tmp_path, [f"{'train' if number < 2 else 'val'}/{number:04}.tar" for number in range(4)])
    assert list(map(len, opened(tmp_path))) == [16, 16]


def test_a_run_is_not_scored_on_what_is_left_of_its_validation(tmp_path):
    data = write_shards(tmp_path / "data", ["train-0000.tar", *(f"val-{number:04}.tar" for number in range(3))])
    train(data, tmp_path / "out", SGD)
    (data / "val-0001.tar").unlink()
    scoring = ["--eval", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth")))]
    with pytest.raises(SystemExit, match="2 val shards"):
        main(scoring)
    main([*scoring, "--opts", "DATA.ALLOW", "partial_val"])
    assert [line["samples"] for line in metrics(tmp_path / "out", "val")] == [24, 16]


def test_a_holdout_does_not_stand_in_for_a_validation_split_that_is_refused(tmp_path):
    train(write_shards(tmp_path / "own", ["train-0000.tar", "train-0001.tar"]), tmp_path / "out", SGD, HOLDOUT)
    other = write(
        tmp_path / "other",
        [],
        {f"{s}/{n % 2}/{n}.jpg": layouts.encoded(k + n) for s, k in (("train", 40), ("val", 60)) for n in range(8)},
    )
    layouts.write(other, {"val/0/9.heic": b""})
    with pytest.raises(SystemExit, match=r"9\.heic"):
        main(["--eval", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth"))), "--data-path", str(other)])


@pytest.mark.parametrize("title", ['"weight\n(kg)"', '"weight\r\n\r\n(kg)\r\n"'])
def test_a_quoted_title_may_have_line_breaks(tmp_path, title):
    splits = opened(table(tmp_path, f"id,{title}", [f"{100 + n},{n}" for n in range(24)]), NUMBERS)
    assert splits[0].classes == ["weight (kg)"] and np.ravel(labels(splits)).tolist() == list(range(24))


def test_columns_without_titles_are_called_by_their_numbers(tmp_path, caplog):
    caplog.set_level("INFO", "vitkiln")
    table(tmp_path, "", [",".join(str(n + column) for column in range(7)) for n in range(24)])
    assert opened(tmp_path, NUMBERS)[0].classes == [f"column_{number}" for number in range(2, 9)]
    assert "labels from 2, 3, 4, 5, 6, 7, 8" in caplog.text
    assert opened(tmp_path, NUMBERS, previous=RELEASED)[0].classes == list("0123456")
