"""A table's shape, and its images' paths on rows from all over it. Advice is tested by following it."""

import os
import re
import shlex

import pytest

from helpers import layouts
from helpers.configs import tiny_config
from vitkiln.data.splits.opening import open_datasets
from vitkiln.utils.errors import DataError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}
KINDS = ["rust", "scab", "mould"]


def labels(root, *settings):
    """By each image's path below `root`, which must exist."""
    found = {}
    for split in open_datasets(tiny_config(root, *settings), trains=True):
        assert all(os.path.exists(split.name(index)) for index in range(len(split)))
        found |= {os.path.relpath(split.name(n), root): split.classes[split.label(n)] for n in range(len(split))}
    return found


def labels_after_advice(root, *settings):
    with pytest.raises(DataError) as refusal:
        labels(root, *settings)
    key, value = shlex.split(re.search(r"--opts (.*)", str(refusal.value))[1])[:2]
    return labels(root, *settings, {key: value})


def write(root, paths, title, row, table="train.csv"):
    rows = [row(n, os.path.basename(path), KINDS[n % 3]) for n, path in enumerate(paths)]
    layouts.write(root, {path: path for path in paths} | {table: "\n".join([title, *rows])})
    return {path: KINDS[n % 3] for n, path in enumerate(paths)}


IMAGES = [f"images/p{n}.jpg" for n in range(30)]


def test_titles_may_omit_the_first_column_as_celebas_and_rs_do(tmp_path):
    write(
        tmp_path / "a", IMAGES, "30\nBald Smiling Young", lambda n, name, _: f"{name}  1 {n % 2 or -1} -1", "train.txt"
    )
    found = labels(tmp_path / "a", HOLDOUT, {"DATA.TABLE.LABEL_COLUMN": "Smiling"})
    assert found == {path: str(n % 2 or -1) for n, path in enumerate(IMAGES)}
    expected = write(tmp_path / "b", IMAGES, '"file","label"', '"r{}","{}","{}"'.format)
    assert labels(tmp_path / "b", HOLDOUT) == expected


@pytest.mark.parametrize(
    ("title", "row", "message"),
    [
        ("file,label", lambda n, name, kind: f"{name},{kind}{',bad' * (n == 0)}", "line 2: it has more cells"),
        ("id,file,a,b", lambda n, name, _: f"{name},{n % 2},{1 - n % 2}", "has 4 titles, but its rows have 3"),
        ("file,a,b,c", lambda n, name, _: f"{name},1,0{',0' * (n != 9)}", "line 11: it has 3 cells"),
        ("file,a,b,a", lambda n, name, _: f"{name},1,0,0", "the same title"),
    ],
)
def test_rows_that_do_not_fit_the_titles_are_refused(tmp_path, title, row, message):
    write(tmp_path, IMAGES, title, row)
    with pytest.raises(DataError, match=message):
        labels(tmp_path, HOLDOUT)


@pytest.mark.parametrize(
    "cell",
    [
        "/data/upload/3/8f2a1b3c-{}",
        "/data/local-files/?d=photos/{}",
        "https://example.invalid/set%201/{}?signature=abc",
        "s3://bucket/set/{}",
        "C:\\Users\\me\\photos\\{}",
        "/home/me/photos/{}",
    ],
)
def test_paths_from_another_machine_find_the_local_files(tmp_path, cell):
    expected = write(tmp_path, IMAGES, "image,label", lambda _, name, kind: f"{cell.format(name)},{kind}")
    assert labels(tmp_path, HOLDOUT) == expected


def test_two_remote_paths_never_share_one_local_file(tmp_path):
    write(tmp_path, IMAGES, "image,label", lambda n, name, kind: f"/srv/{n}/p{n // 2}.jpg,{kind}")
    with pytest.raises(DataError, match="fit only"):
        labels(tmp_path, HOLDOUT)


def test_links_beside_ids_are_passed_over(tmp_path):
    expected = write(tmp_path, IMAGES, "link,id,label", "http://example.invalid/x{0}.jpg,p{0},{2}".format)
    assert labels(tmp_path, HOLDOUT) == expected


@pytest.mark.parametrize("cell", ["p{}.jpg", "p{}"])
def test_images_in_several_folders_are_found_or_the_advice_finds_them(tmp_path, cell, monkeypatch):
    def row(n, _, kind):
        return f"{cell.format(n)},{kind}"

    expected = write(tmp_path / "a", [f"lot_{n % 2}/p{n}.jpg" for n in range(30)], "image,label", row)
    assert labels(tmp_path / "a", HOLDOUT) == expected
    monkeypatch.setattr("vitkiln.data.sources.tables.images.ALL_CHECKED", 0)
    paths = [f"{'images' if n < 600 else 'later, too' if n < 700 else 'more/deep'}/p{n}.jpg" for n in range(800)]
    expected = write(tmp_path / "b", paths, "image,label", row)
    assert labels_after_advice(tmp_path / "b", HOLDOUT) == expected


def test_a_missing_image_is_never_taken_from_another_split_or_from_the_masks(tmp_path, caplog):
    write(tmp_path, [f"train/{n}.jpg" for n in range(30)], "image,label", "{1},{2}".format)
    layouts.write(tmp_path, {"test/7.jpg": b"", "masks/7.jpg": b""})
    (tmp_path / "train/7.jpg").unlink()
    splits = open_datasets(tiny_config(tmp_path, HOLDOUT), trains=True)
    assert {os.path.dirname(split.name(n)) for split in splits for n in range(len(split))} == {str(tmp_path / "train")}
    assert "line 9: there is no 7.jpg" in caplog.text
    for n in range(20, 30):
        (tmp_path / f"train/{n}.jpg").unlink()
    with pytest.raises(DataError, match="11 of its 30 images are missing"):
        labels(tmp_path, HOLDOUT)


def test_a_table_with_its_own_name_labels_the_folder_beside_it(tmp_path):
    paths = [f"Lot9_Input/p{n}.jpg" for n in range(30)]
    expected = write(tmp_path, paths, "image,label", "p{0},{2}".format, "Lot9_GroundTruth.csv")
    assert labels(tmp_path, HOLDOUT) == expected
    layouts.write(tmp_path, {"Lot10_Input/q.jpg": b""})
    assert labels_after_advice(tmp_path, HOLDOUT) == expected


def test_inaturalists_mini_split_and_places_easy_format_load_unedited(tmp_path):
    for name, train in (("inat", "train_mini"), ("places", "train")):
        files = {
            f"{split}/{kind}/{n}.jpg": f"{split} {kind} {n}"
            for split in (train, "val")
            for kind in KINDS
            for n in range(2)
        }
        expected = {path: path.split("/")[1] for path in files}
        for split in (train, "val"):
            paths = [path for path in expected if path.startswith(split)]
            files |= {f"{split}.txt": "\n".join(paths)} if name == "places" else {f"{split}.json": "{}"}
        assert labels(layouts.write(tmp_path / name, files)) == expected
