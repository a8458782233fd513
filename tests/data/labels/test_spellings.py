"""Every ordinary spelling of flags and vectors gives the same labels, in tables, shards and users' data sets."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from helpers import layouts
from helpers.configs import SGD, tiny_config, words
from helpers.regression_data import png, swatch
from helpers.runs import metrics, train
from vitkiln.data import build_loader
from vitkiln.engine import MultiLabel
from vitkiln.main import main
from vitkiln.utils.errors import DataError

NAMES = ["bent", "dull", "worn"]
MULTI = {"DATA.MULTI_LABEL": True}
TAGS = [[n >> bit & 1 for bit in range(3)] for n in range(24)]
ONE_HOT = [[int(n % 3 == place) for place in range(3)] for n in range(24)]
PNG = {split: png((9, 9, 9), split) for split in ("train", "val")}


def named(flags):
    return [name for name, flag in zip(NAMES, flags, strict=True) if flag]


def write_table(root, titles, rows, splits=("train", "val")):
    text = io.StringIO()
    csv.writer(text).writerows([["file", *titles], *([f"{n}.png", *row] for n, row in enumerate(rows))])
    for split in splits:
        layouts.write(
            root, {f"{split}.csv": text.getvalue()} | {f"{split}/{n}.png": PNG[split] for n in range(len(rows))}
        )
    return root


def write_shards(root, suffix, texts):
    for split, image in PNG.items():
        files = {
            f"{n}.{kind}": data
            for n, text in enumerate(texts)
            for kind, data in (("png", image), (suffix, text.encode()))
        }
        layouts.write(root, {f"{split}-0000.tar": layouts.tar_bytes(files)})
    return root


def flags_in(dataset):
    """A row for each image, in the order of their numbers."""
    order = sorted(range(len(dataset)), key=lambda index: int(Path(dataset.name(index).split(" ")[0]).stem))
    labels = dataset.target.collate([dataset[index][1] for index in order], len(dataset.classes))
    return (labels if labels.ndim == 2 else np.eye(len(dataset.classes))[labels]).astype(float).tolist()


def read(root, *settings, split=0):
    return flags_in(build_loader(tiny_config(root, {"DATA.BATCH_SIZE": 2}, *settings))[split])


CELLS = {
    "list": str,
    "floats": lambda flags: str(list(map(float, flags))),
    "numpy": lambda flags: str(np.array(flags, float)),
    "numpy's repr": lambda flags: repr(np.array(flags, np.float32)),
    "numpy's scalars": lambda flags: "[" + ", ".join(f"np.int64({flag})" for flag in flags) + "]",
    "tensor": lambda flags: str(torch.tensor([flags]).float()),
    "booleans": lambda flags: str(np.array(flags, bool)),
    "exponents": lambda flags: " ".join(f"{flag:.18e}" for flag in flags),
    "commas": lambda flags: ",".join(map(str, flags)),
    "signs": lambda flags: str([2 * flag - 1 for flag in flags]),
    "object": lambda flags: json.dumps(dict(zip(NAMES, map(bool, flags), strict=True))),
    "python's object": lambda flags: str(dict(zip(NAMES, flags, strict=True))),
    "choices": lambda flags: json.dumps({"choices": named(flags)}) if sum(flags) > 1 else "".join(named(flags)),
    "result": lambda flags: json.dumps([{"from_name": "flaw", "value": {"choices": named(flags)}}]),
    "boxes": lambda flags: json.dumps([{"x": 1, "rectanglelabels": [name]} for name in named(flags)]),
    "checkboxes": lambda flags: json.dumps({"flaw": dict.fromkeys(named(flags), True)}),
}


@pytest.mark.parametrize("spell", CELLS.values(), ids=CELLS)
@pytest.mark.parametrize(("truth", "keys"), [(TAGS, MULTI), (ONE_HOT, {})], ids=["tags", "one class"])
def test_a_cell_reads_the_same_in_a_table_a_shard_and_a_users_set(tmp_path, spell, truth, keys):
    cells = list(map(spell, truth))
    assert read(write_table(tmp_path / "table", ["label"], [[cell] for cell in cells]), keys) == truth
    assert read(write_shards(tmp_path / "shards", "cls", cells), keys) == truth
    items = [(swatch((9, 9, 9)), cell) for cell in cells]
    dataset = build_loader(tiny_config("", keys), items, items, classes=NAMES)[0]
    assert [dataset[n][1] for n in range(24)] == [tuple(np.flatnonzero(row)) if keys else row.index(1) for row in truth]


@pytest.mark.parametrize("spell", [list, lambda flags: dict(zip(NAMES, map(float, flags), strict=True))])
@pytest.mark.parametrize(("truth", "keys"), [(TAGS, MULTI), (ONE_HOT, {})], ids=["tags", "one class"])
def test_json_has_real_lists_and_objects(tmp_path, spell, truth, keys):
    assert (
        read(write_shards(tmp_path / "a", "json", [json.dumps({"label": spell(row)}) for row in truth]), keys) == truth
    )
    lines = "\n".join(json.dumps({"file": f"{n}.png", "label": spell(row)}) for n, row in enumerate(truth))
    files = {f"{split}/{n}.png": PNG[split] for split in PNG for n in range(24)} | {
        "train.jsonl": lines,
        "val.jsonl": lines,
    }
    assert read(layouts.write(tmp_path / "b", files), keys) == truth


@pytest.mark.parametrize("spellings", ["0 1", "0.0 1.0", "-1 1", "no Yes", " x", "0.000e+00 1.000e+00", "0,0 1,0"])
@pytest.mark.parametrize(("truth", "keys"), [(TAGS, MULTI), (ONE_HOT, {})], ids=["tags", "one class"])
def test_columns_of_flags(tmp_path, spellings, truth, keys):
    assert (
        read(write_table(tmp_path, NAMES, [[spellings.split(" ")[flag] for flag in row] for row in truth]), keys)
        == truth
    )


@pytest.mark.parametrize("bad", ["2", "O", "0.5", "-1"])
@pytest.mark.parametrize("keys", [MULTI, {}])
def test_one_bad_flag_is_refused_by_its_line(tmp_path, bad, keys):
    rows = [*ONE_HOT[:20], [1, bad, 0], *ONE_HOT[21:]]
    for root in (
        write_table(tmp_path / "a", NAMES, rows),
        write_table(tmp_path / "b", ["label"], [[row] for row in rows]),
    ):
        with pytest.raises(DataError, match="line 22"):
            read(root, keys)


def test_an_empty_or_short_vector_does_not_change_the_others(tmp_path):
    assert read(write_table(tmp_path / "a", ["label"], [[row if any(row) else ""] for row in TAGS]), MULTI) == TAGS
    for cell, message in (("[1, 0]", "it has 2 values"), ("[1 0 ... 0]", "left out the middle")):
        with pytest.raises(DataError, match=f"line 26: .*{message}"):
            read(write_table(tmp_path / "b", ["label"], [*([row] for row in TAGS), [cell]]), MULTI)


def test_lists_of_class_numbers_are_no_vectors(tmp_path):
    lists = [[np.flatnonzero(row).tolist()] for row in TAGS]
    assert read(write_table(tmp_path, ["label"], lists), MULTI) == TAGS


def test_validation_is_spelt_as_training_is(tmp_path):
    write_table(tmp_path / "a", ["label"], [[row[:2]] for row in TAGS], ["train"])
    assert read(write_table(tmp_path / "a", ["label"], [[[0, 1]]] * 3, ["val"]), MULTI, split=1) == [[0, 1]] * 3
    write_table(tmp_path / "b", ["label"], [["big cat|dog"], ["dog"]], ["train"])
    assert read(write_table(tmp_path / "b", ["label"], [["big cat"]], ["val"]), MULTI, split=1) == [[1, 0]]


def test_votes_choose_a_class_or_pass_a_threshold(tmp_path, caplog):
    votes = write_table(tmp_path / "a", NAMES, [[1 + 6 * flag for flag in row] for row in ONE_HOT])
    with pytest.raises(DataError, match=r"LABEL_COLUMN bent,dull,worn +\(votes"):
        read(votes)
    columns = {"DATA.TABLE.LABEL_COLUMN": ",".join(NAMES)}
    assert read(votes, columns) == ONE_HOT
    with pytest.raises(DataError, match="MIN_SCORE"):
        read(votes, columns, MULTI)
    assert read(votes, columns, MULTI, {"DATA.TABLE.MIN_SCORE": 5}) == ONE_HOT
    with pytest.raises(DataError, match="REGRESSION"):
        read(write_table(tmp_path / "b", NAMES, [[1.5 + n, 7.25, 0] for n in range(9)]), columns)


UNSURE = [[-1 if n % 5 == place else flag or "" for place, flag in enumerate(row)] for n, row in enumerate(TAGS)]


@pytest.mark.parametrize(("meaning", "value"), [("negative", 0), ("positive", 1), ("ignore", np.nan)])
def test_minus_one_beside_blanks_means_what_the_user_says(tmp_path, meaning, value):
    root, keys = write_table(tmp_path / "data", NAMES, UNSURE), MULTI | {"DATA.TABLE.UNCERTAIN": meaning}
    with pytest.raises(DataError, match=r"line 2: -1 for bent.*\n.*DATA\.TABLE\.UNCERTAIN"):
        read(root, MULTI)
    main(["pack", "--data-path", str(root), "--to", str(tmp_path / "pack"), "--opts", *words(keys)])
    expected = [[value if cell == -1 else cell or 0 for cell in row] for row in UNSURE]
    np.testing.assert_array_equal(read(root, keys), expected)
    np.testing.assert_array_equal(read(tmp_path / "pack", MULTI), expected)


def test_an_ignored_flag_is_in_neither_the_loss_nor_the_scores(tmp_path):
    root, keys = write_table(tmp_path / "data", NAMES, UNSURE), MULTI | {"DATA.TABLE.UNCERTAIN": "ignore"}
    train(root, tmp_path, keys, SGD, {"TRAIN.LOSS": "asymmetric"})
    train(root, tmp_path, keys, SGD, {"TRAIN.LOSS": "asymmetric"}, flags=["--eval"])
    assert all(line["loss"] > 0 for line in metrics(tmp_path, "train") + metrics(tmp_path, "val"))

    task, batch = MultiLabel(tiny_config(root, keys)), next(iter(build_loader(tiny_config(root, keys))[3]))
    logits = torch.randn(8, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    results, known = task.eval_step(lambda _: logits, batch), ~batch.labels.isnan()
    results["loss"].backward()
    assert not known.all() and (logits.grad != 0).equal(known)
    scores = task.metrics({"probabilities": logits.detach().sigmoid(), "labels": batch.labels}, 8)
    by_tag = [
        average_precision_score(t[k], p[k]) for t, p, k in zip(batch.labels.T, logits.detach().T, known.T, strict=True)
    ]
    assert scores["map"] == pytest.approx(100 * np.mean(by_tag))


@pytest.mark.parametrize("title", ["Confidence", "checked"])
def test_a_row_may_say_that_its_label_is_absent(tmp_path, title):
    rows = [f"{n}.png,{name},{flag}" for n, row in enumerate(TAGS) for name, flag in zip(NAMES, row, strict=True)]
    write_table(tmp_path, NAMES, TAGS)
    layouts.write(tmp_path, dict.fromkeys(("train.csv", "val.csv"), "\n".join([f"file,label,{title}", *rows])))
    keys = {} if title == "Confidence" else {"DATA.TABLE.SCORE_COLUMN": title}
    if keys:
        with pytest.raises(DataError, match=r"--opts DATA\.TABLE\.SCORE_COLUMN checked"):
            read(tmp_path, MULTI)
    assert read(tmp_path, MULTI, keys) == TAGS


@pytest.mark.parametrize("slip", ["golden retriever.", "golden-retriever", "\uff47olden retriever", "Golden Retriever"])
def test_labels_that_differ_by_a_slip_are_refused(tmp_path, slip):
    read(write_table(tmp_path / "a", ["label"], [["pug"], ["grade 1.5"], ["grade 15"], ["golden retriever"]]))
    with pytest.raises(DataError, match=f"differ only.*{slip}"):
        read(write_table(tmp_path / "b", ["label"], [["pug"], [slip], ["golden retriever"]]))


def test_short_lists_of_zeros_and_ones_are_flags(tmp_path):
    root = write_shards(tmp_path, "json", [json.dumps({"labels": row}) for row in ([1, 0], [0, 1], [1, 1], [0, 0])])
    assert read(root, MULTI) == [[1, 0], [0, 1], [1, 1], [0, 0]]


def write_row_for_each_label(root, title, cell):
    rows = [
        f"{n}.png,{name},{cell(n, flag)}"
        for n, flags in enumerate(TAGS)
        for name, flag in zip(NAMES, flags, strict=True)
    ]
    write_table(root, ["label"], [["x"]] * len(TAGS))
    return layouts.write(root, dict.fromkeys(("train.csv", "val.csv"), "\n".join([f"file,label,{title}", *rows])))


def test_one_odd_score_does_not_turn_its_column_off(tmp_path):
    least = MULTI | {"DATA.TABLE.MIN_SCORE": 0.5}
    assert (
        read(
            write_row_for_each_label(tmp_path / "a", "confidence", lambda n, flag: flag or ("1e-05" if n else 0)), least
        )
        == TAGS
    )
    assert read(write_row_for_each_label(tmp_path / "b", "present", lambda _, flag: "x" * flag), MULTI) == TAGS
    for name, odd in (("c", "?"), ("d", "")):
        with pytest.raises(DataError, match="line 2"):
            read(
                write_row_for_each_label(tmp_path / name, "confidence", lambda n, flag, odd=odd: flag if n else odd),
                MULTI,
            )
    unnamed = write_row_for_each_label(tmp_path / "e", "score", lambda _, flag: 0.1 + 0.8 * flag)
    with pytest.raises(DataError, match="SCORE_COLUMN"):
        read(unnamed, least)
    assert read(unnamed, least, {"DATA.TABLE.SCORE_COLUMN": "score"}) == TAGS


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        (lambda flags: [{"label": name, "present": bool(flag)} for name, flag in zip(NAMES, flags, strict=True)], {}),
        (
            lambda flags: [{"label": name, "score": 0.2 + flag / 2} for name, flag in zip(NAMES, flags, strict=True)],
            {"DATA.TABLE.MIN_SCORE": 0.5},
        ),
        (lambda flags: [place + 5 * flag for place, flag in enumerate(flags)], {"DATA.TABLE.MIN_SCORE": 4}),
    ],
    ids=["present", "score", "votes that all differ"],
)
def test_scores_inside_a_cell_count(tmp_path, cell, settings):
    assert (
        read(write_table(tmp_path, ["labels"], [[json.dumps(cell(flags))] for flags in TAGS]), MULTI, settings) == TAGS
    )


@pytest.mark.parametrize(
    "cell",
    [
        lambda flags: json.dumps(list(map(bool, flags))),
        lambda flags: str(tuple(flags)),
        lambda flags: f"tensor({flags.index(1)})",
        lambda flags: f"np.int64({flags.index(1)})",
        lambda flags: str([place + 5 * flag for place, flag in enumerate(flags)]),
    ],
)
def test_one_class_as_programs_print_it(tmp_path, cell):
    root = write_table(tmp_path, ["label"], [[cell(flags)] for flags in ONE_HOT])
    assert read(root) == ONE_HOT
    assert build_loader(tiny_config(root))[0].classes == ["0", "1", "2"]


def test_uncertain_applies_to_a_single_column(tmp_path):
    root = write_table(tmp_path, ["Edema", "Mass"], [[flag, 1] for flag in ["1.0", "0.0", "-1.0", ""] * 3])
    one = {"DATA.TABLE.LABEL_COLUMN": "Edema"}
    assert read(root, one, MULTI, {"DATA.TABLE.UNCERTAIN": "positive"}) == [[1], [0], [1], [0]] * 3
    assert read(root, one, {"DATA.TABLE.UNCERTAIN": "ignore"}) == [[0, 1], [1, 0], [1, 0]] * 3


def test_a_missing_title_and_links_to_other_images_are_not_passed_over(tmp_path, caplog):
    assert read(write_table(tmp_path / "a", NAMES, TAGS), MULTI) == TAGS and "one title less" not in caplog.text
    for table in (tmp_path / "a").glob("*.csv"):
        table.write_text(table.read_text().removeprefix("file,"))
    assert read(tmp_path / "a", MULTI) == TAGS and "one title less" in caplog.text

    text = "id,url,label\n" + "".join(f"{n},https://example.invalid/{(n + 1) % 24}.png,{n % 3}\n" for n in range(24))
    root = layouts.write(write_table(tmp_path / "b", NAMES, TAGS), {"train.csv": text, "val.csv": text})
    with pytest.raises(DataError, match="PATH_COLUMN id"):
        read(root)
    assert read(root, {"DATA.TABLE.PATH_COLUMN": "id"}) == ONE_HOT
