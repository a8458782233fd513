"""Which images are held out, and images that are in both splits."""

import random
import re
from pathlib import Path

import layouts
import pytest
from layouts import datasets, write
from support import metrics, train, write_folders

from vitkiln.main import main

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}


def sides(root, *settings):
    """The file names for training and for validation."""
    return [
        {Path(split.source.index.name(index)).name for index in range(len(split))}
        for split in datasets(root, HOLDOUT, *settings)
    ]


def test_no_image_changes_sides_when_others_come_or_go(tmp_path):
    rng, names = random.Random(0), [f"{name}/{name}{number}.jpg" for name in "abcd" for number in range(150)]
    side_of = {}
    for attempt in range(8):
        chosen = rng.sample(names, rng.randint(100, 600))
        train, val = sides(write(tmp_path / str(attempt), dict.fromkeys(chosen, b"")))
        assert (len(train | val), len(val) / len(chosen)) == (len(chosen), pytest.approx(0.3, abs=0.1))
        assert all(side_of.setdefault(name, name in val) == (name in val) for name in train | val)


def test_the_split_follows_its_own_seed_and_not_the_layout(small_set, tmp_path):
    expected = sides(small_set / "train")
    assert (
        sides(small_set / "train", {"DATA.SEED": 1}) == expected != sides(small_set / "train", {"DATA.HOLDOUT_SEED": 1})
    )
    files = {f"{path.parent.name}/{path.name}": b"" for path in small_set.glob("train/*/*")}
    assert sides(write(tmp_path, {"train.tar": layouts.tar_bytes(files)})) == expected


def test_the_rows_of_one_file_stay_together_and_its_folder_may_be_renamed(tmp_path):
    rows = "".join(
        f"{number}.jpg,{label}\n" for number in range(40) for label in ["rust" if number % 2 else "scab"] * 3
    )
    root = write(tmp_path / "before", {"train.csv": rows, **{f"{number}.jpg": b"" for number in range(40)}})
    train, val = sides(root)
    assert val and not train & val
    assert sides(root.rename(tmp_path / "after")) == [train, val]


def test_version_1_is_the_first_releases_split(small_set):
    assert sorted(sides(small_set / "train", {"DATA.VAL_HOLDOUT": 0.1, "DATA.READ_VERSION": 1})[1]) == [
        "ant_000.jpg",
        "ant_001.jpg",
        "bee_011.jpg",
        "cat_000.jpg",
        "cat_011.jpg",
    ]


def test_a_class_that_is_held_out_whole_is_named(tmp_path, caplog):
    datasets(write(tmp_path, {f"class{number}/1.jpg": b"" for number in range(20)}), HOLDOUT)
    assert re.search(r"All images of \d+ classes are held out", caplog.text)


def test_a_path_in_both_splits_gets_a_warning(tmp_path, caplog):
    root = write_folders(tmp_path / "data")
    datasets(root)
    assert "also training images" not in caplog.text
    (root / "link").symlink_to("train")
    write(root, {"some.csv": "link/ant/ant_001.jpg,ant\nval/ant/ant_100.jpg,ant\n"})
    datasets(root, {"DATA.VAL_PATH": root / "some.csv"})
    assert re.search(r"1 of the 2 validation images are also training images, such as .*ant_001\.jpg", caplog.text)
    archives = write(tmp_path / "tars", layouts.tar(layouts.image_set()))
    datasets(archives, {"DATA.VAL_PATH": archives / "train.tar"})
    assert "9 of the 9 validation images" in caplog.text


def test_links_between_the_splits_get_a_warning(tmp_path, caplog):
    root = write_folders(tmp_path / "data")
    (root / "val/ant/link.jpg").symlink_to(root / "train/ant/ant_001.jpg")
    datasets(root)
    assert "1 of the 7 validation images are also training images" in caplog.text
    caplog.clear()
    for number in range(20):
        (root / f"train/ant/link{number}.jpg").symlink_to("ant_001.jpg")
    datasets(root, HOLDOUT)
    assert "also training images" in caplog.text


def test_weights_that_were_trained_on_the_held_out_images_get_a_warning(tmp_path, capsys):
    root, settings = write_folders(tmp_path / "data", train=10), HOLDOUT | {"TRAIN.EPOCHS": 1}
    train(root, tmp_path / "first", settings)
    folder = tmp_path / "first/naflexvit/default"
    best, teacher = folder / "ckpt_best.pth", {"DISTILL.TEACHER": folder / "config.yaml"}
    uses = [({}, ["--eval", "--resume", str(best)]), ({"MODEL.PRETRAINED": best}, []), (teacher, [])]
    for renamed in (False, True):
        for path in list(root.glob("train/*/*")) if renamed else ():
            path.rename(path.with_name(f"renamed_{path.name}"))
        for number, (more, flags) in enumerate(uses):
            train(root, tmp_path / f"{renamed}{number}", settings, more, flags=flags)
            assert ("was trained on at least" in capsys.readouterr().out) == renamed


def test_the_first_releases_split_follows_a_run_into_its_export_and_its_pack(tmp_path):
    root = write_folders(tmp_path / "data", train=10)
    train(root, tmp_path / "run", HOLDOUT, {"TRAIN.EPOCHS": 1, "DATA.READ_VERSION": 1})
    best = str(tmp_path / "run/naflexvit/default/ckpt_best.pth")
    main(["export", "--resume", best, "--to", str(tmp_path / "exported")])
    main(["pack", "--resume", best, "--to", str(tmp_path / "packed")])
    train(root, tmp_path / "eval", HOLDOUT, flags=["--eval", "--resume", str(tmp_path / "exported")])
    train(tmp_path / "packed", tmp_path / "eval", flags=["--eval", "--resume", best])
    expected = metrics(tmp_path / "run", "val")[0]["loss"]
    assert [line["loss"] for line in metrics(tmp_path / "eval", "val")] == pytest.approx([expected] * 2)
