"""`DATA.CORRECTIONS`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from helpers import layouts
from helpers.bucket_runs import pack
from helpers.configs import open_datasets, tiny_config
from helpers.images import write_folders
from helpers.layouts import digests, file_names, write
from helpers.runs import metrics, train
from vitkiln.data import build_loader
from vitkiln.data.splits.corrections import short_name
from vitkiln.main import main
from vitkiln.utils.errors import DataError

CLASSES = ("ant", "bee", "cat")


def corrected(root, text, *settings, trains=True, split="val"):
    path = root.parent / "corrections.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_datasets(tiny_config(root, {"DATA.CORRECTIONS": path}, *settings), trains, split)


def by_bytes(dataset):
    return {dataset.raw(image): dataset.classes[dataset.label(image)] for image in range(len(dataset))}


@pytest.fixture
def root(tmp_path):
    names = [
        f"{split}/{name}/{name}{n}.jpg" for split in ("train", "val", "test") for name in CLASSES for n in range(3)
    ]
    return write(tmp_path / "data", {name: name.encode() for name in names})


@pytest.mark.parametrize(
    "name_of", [lambda data, n, _: data.name(n), lambda data, n, top: short_name(data.source, n, top)]
)
@pytest.mark.parametrize("layout", ["folder", "tar", "swin_zip", "plain_zip", "webdataset", "csv_list", "packed"])
def test_any_layout_gets_the_labels_and_stays_as_it_is(tmp_path, layout, name_of):
    root = write(tmp_path / "data", getattr(layouts, layout, layouts.folder)(layouts.image_set(CLASSES)))
    root = pack(root, tmp_path / "packed") if layout == "packed" else root
    files = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    before, rows, expected = open_datasets(tiny_config(root), trains=True), ["name,label"], []
    for data in before:
        other = data.classes[(data.label(0) + 1) % 3]
        rows += [f"{name_of(data, 0, root)},{other}", f"{name_of(data, len(data) - 1, root)},"]
        expected.append(by_bytes(data) | {data.raw(0): other})
        del expected[-1][data.raw(len(data) - 1)]
    after = corrected(root, "\n".join(rows))
    assert list(map(by_bytes, after)) == expected
    assert after[0].name(0) == before[0].name(0)
    assert after[0].class_counts().tolist() == [list(expected[0].values()).count(name) for name in after[0].classes]
    assert by_bytes(corrected(root, "\n".join(rows), trains=False)[1]) == expected[1]
    assert files == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def test_no_image_changes_sides_even_if_its_class_needed_it_there(tmp_path):
    names = [f"{name}/{name}{n}.jpg" for name, count in (("ant", 30), ("bee", 2), ("cat", 2)) for n in range(count)]
    root = write(tmp_path / "data", {name: name.encode() for name in names})
    before = open_datasets(tiny_config(root), trains=True)
    rows = [f"{name},ant" for name in names[30:32]] + [f"{max(file_names(before[1]))},"]
    after = corrected(root, "\n".join(["name,label", *rows]))
    assert digests(after[0]) == digests(before[0]) and len(after[1]) == len(before[1]) - 1
    assert set(digests(after[1])) < set(digests(before[1]))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffName;Label\r\ntrain/ant/ant0.jpg;Bee\r\n\r\n;\r\nval/cat/cat1.jpg;\r\n",
        "My corrections\n\nlabel\tnote\tname\n bee \twhy, not\t./train/ant/ant0.jpg\n\t\tval\\cat\\cat1.jpg\n",
        'name,label,suggested,score\n"train/ant/ant0.jpg","bee",,\ndata/val/cat/cat1.jpg,\ntrain/ant/ant0.jpg,bee\n',
    ],
)
def test_a_file_as_users_save_it(root, text):
    clean = corrected(root, "name,label\ntrain/ant/ant0.jpg,bee\nval/cat/cat1.jpg,\n")
    assert by_bytes(clean[0])[b"train/ant/ant0.jpg"] == "bee" and len(clean[1]) == 8
    assert list(map(by_bytes, corrected(root, text))) == list(map(by_bytes, clean))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,label\ntrain/ant/ant7.jpg,bee", "line 2: 'train/ant/ant7.jpg' is no image of"),
        ("name,label\nnt/ant0.jpg,bee", "is no image of"),
        ("name,label\n,bee", "is no image of"),
        ("name,label\nant/ant0.jpg,bee", "may be any of 3 images"),
        ("name,label\ntrain/ant/ant0.jpg,wasp", "'wasp' is not one of the classes, which are ant, bee, cat"),
        ("name,label\ntrain/ant/ant0.jpg", "line 2: it has 1 cells"),
        ("name,label\ntrain/ant/ant0.jpg,bee,cat", "line 2: it has 3 cells"),
        ("name,label\ntrain/ant/ant0.jpg,bee\ndata/train/ant/ant0.jpg,", "line 3: line 2 gives the same image"),
        ("train/ant/ant0.jpg,bee", "no header"),
        ("name,label\ncaf\xe9.jpg,bee".encode("latin-1"), "not UTF-8"),
    ],
)
def test_refusals(root, text, message):
    with pytest.raises(DataError, match=message):
        corrected(root, text)


def test_the_test_split_is_corrected_and_moved_data_too(root, tmp_path):
    moved = Path(shutil.move(root, tmp_path / "moved"))
    text = "name,label\ntest/ant/ant0.jpg,cat\ntrain/ant/ant0.jpg,bee"
    assert by_bytes(corrected(moved, text, trains=False, split="test")[1])[b"test/ant/ant0.jpg"] == "cat"
    assert by_bytes(corrected(moved, text)[0])[b"train/ant/ant0.jpg"] == "bee"


def test_training_keeps_its_copy_of_a_validation_image_that_is_left_out(root):
    shutil.copy(root / "train/ant/ant0.jpg", root / "val/ant/copy.jpg")
    assert list(map(len, corrected(root, "name,label"))) == [8, 10]
    assert list(map(len, corrected(root, "name,label\ncopy.jpg,"))) == [9, 9]


def test_tags_and_numbers(tmp_path):
    def table(header, cells):
        files = {f"images/{n}.jpg": bytes([n]) for n in range(6)}
        rows = [f"{n}.jpg,{cells(n)},{'val' if n > 3 else 'train'}\n" for n in range(6)]
        return write(tmp_path / header, files | {"labels.csv": "".join([f"file,{header},split\n", *rows]).encode()})

    def labels(dataset):
        return {Path(dataset.name(n)).name: dataset.labels_of([n])[0].tolist() for n in range(len(dataset))}

    tagged = table("labels", lambda n: "a|b" if n % 2 else "c")
    train_set, val = corrected(tagged, "name,label\n0.jpg,c | A\n1.jpg,[]\n2.jpg,\n4.jpg,b", {"DATA.MULTI_LABEL": True})
    assert labels(train_set) == {"0.jpg": [1, 0, 1], "1.jpg": [0, 0, 0], "3.jpg": [1, 1, 0]}
    assert labels(val)["4.jpg"] == [0, 1, 0]
    with pytest.raises(DataError, match=r"audit's labels\.csv"):
        corrected(tagged, "name,label,suggested,score\n0.jpg,,a,0.9", {"DATA.MULTI_LABEL": True})

    measured, numbers = table("age,mass", lambda n: f"{n}.5,{2 * n}.5"), {"DATA.REGRESSION": True}
    found = labels(corrected(measured, "name;label\n0.jpg;'-7,25|8\n1.jpg;|3", numbers)[0])
    assert (found["0.jpg"], found["2.jpg"], found["1.jpg"][1]) == ([-7.25, 8], [2.5, 4.5], 3)
    assert np.isnan(found["1.jpg"][0])
    for cell, message in (("1", "a number for each of"), ("1,200|1", "may separate thousands")):
        with pytest.raises(DataError, match=message):
            corrected(measured, f"name;label\n0.jpg;{cell}", numbers)


def test_a_run_keeps_its_corrections_and_notices_other_ones(tmp_path):
    root, file = write_folders(tmp_path / "data", train=6), tmp_path / "fix.csv"
    first, second = sorted((root / "train/ant").iterdir())[0], sorted((root / "val/ant").iterdir())[0]
    file.write_text(f"name,label\n{first},bee\n{second},\n")
    train(root, tmp_path / "out", {"DATA.CORRECTIONS": file, "TRAIN.EPOCHS": 1, "DATA.SAMPLING": "balanced"})
    main(["--eval", "--resume", str(tmp_path / "out/naflexvit/default")])
    trained, scored = metrics(tmp_path / "out", "val")
    assert trained == scored and scored["samples"] == 5

    main(["pack", "--data-path", str(root), "--to", str(tmp_path / "pack"), "--opts", "DATA.CORRECTIONS", str(file)])
    assert by_bytes(open_datasets(tiny_config(tmp_path / "pack"), trains=True)[0])[first.read_bytes()] == "bee"

    file.write_text(f"name,label\n{first},cat\n{second},\n")
    with pytest.raises(SystemExit, match="training images"):
        train(root, tmp_path / "out", {"DATA.CORRECTIONS": file, "DATA.SAMPLING": "balanced"})


def test_a_run_that_is_resumed_on_moved_data_keeps_them(tmp_path, capsys):
    root, file = write_folders(tmp_path / "data", train=6), tmp_path / "fix.csv"
    file.write_text(f"name,label\n{min(root.glob('val/ant/*')).relative_to(root)},\n")
    train(root, tmp_path / "out", {"DATA.CORRECTIONS": file, "TRAIN.EPOCHS": 1})
    assert "leaves out 1 of the 6 validation images" in capsys.readouterr().out
    moved = ["--resume", str(tmp_path / "out/naflexvit/default"), "--data-path", str(root.rename(tmp_path / "moved"))]
    main([*moved, "--opts", "TRAIN.EPOCHS", "2"])
    assert [line["samples"] for line in metrics(tmp_path / "out", "val")] == [5, 5]
    main(["probe", *moved, "--tag", "probe"])
    assert f"add --opts DATA.CORRECTIONS {file}" in capsys.readouterr().out


def test_a_users_own_data_set_is_refused(tmp_path):
    items = [(np.zeros((8, 8, 3), np.uint8), 0)] * 8
    with pytest.raises(DataError, match="needs a data path"):
        build_loader(tiny_config("", {"DATA.CORRECTIONS": tmp_path / "fix.csv"}), items, items)
