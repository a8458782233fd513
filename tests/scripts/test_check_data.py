"""`check-data`."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import layouts
from helpers.images import saved, write_broken_folders, write_folders
from helpers.runs import run_args
from vitkiln.main import main


@pytest.fixture
def broken(tmp_path):
    return write_broken_folders(tmp_path / "data")


def test_check_data_reports_classes_sizes_and_bad_files(broken, small_set, tmp_path, capsys):
    main(["check-data", *run_args(small_set, tmp_path / "good")])
    report = json.loads(next(tmp_path.glob("good/*/*/check_data.json")).read_text())
    widths = [Image.open(path).width for path in small_set.glob("train/*/*")]
    assert report["val"]["classes"] == {"ant": 4, "bee": 3, "cat": 3}
    assert [report["train"]["width"][share] for share in ("0", "50", "100")] == [
        min(widths),
        np.median(widths),
        max(widths),
    ]
    with pytest.raises(SystemExit, match="Bad files: 2"):
        main(["check-data", *run_args(broken, tmp_path / "bad")])
    printed = capsys.readouterr().out
    assert "ant_001.jpg: it is not an image" in printed
    assert "cat_005.jpg: it is damaged or cut short" in printed


def test_check_data_names_damaged_blank_and_identical_files_and_passes(tmp_path, capsys):
    root, noise = write_folders(tmp_path / "data"), Image.effect_noise((128, 128), 60)
    extra = {
        "train/ant/cut.jpg": saved(noise, "JPEG")[:1500] + b"\xff\xd9",
        "train/ant/ink.png": saved(Image.new("RGBA", (9, 9)), "PNG"),
        "train/ant/deep.png": saved(Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64)), "PNG"),
        "val/ant/leak.jpg": (root / "train/ant/ant_000.jpg").read_bytes(),
        "train/cat/twice.jpg": (root / "train/bee/bee_000.jpg").read_bytes(),
        "train/cat/harmless.jpg": (root / "train/cat/cat_000.jpg").read_bytes(),
    }
    main(["check-data", *run_args(layouts.write(root, extra), tmp_path / "out")])
    printed = capsys.readouterr().out
    assert re.search(r"cut\.jpg decodes, but may be damaged.*premature end", printed)
    assert "ink.png is blank" in printed and "deep.png" not in printed
    assert "1 may be damaged, 1 are blank or nearly so, and 2 have a copy" in printed
    report = json.loads(next(tmp_path.glob("out/*/*/check_data.json")).read_text())
    assert [[Path(name).name for name in names] for names in report["identical"]] == [
        ["ant_000.jpg", "leak.jpg"],
        ["bee_000.jpg", "twice.jpg"],
    ]


def test_check_data_says_how_to_check_a_folder_without_labels(small_set, tmp_path, capsys):
    shutil.copytree(small_set / "val/ant", tmp_path / "flat")
    command = ["check-data", "--data-path", str(tmp_path / "flat"), "--output", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"add --opts DATA\.UNLABELLED true"):
        main(command)
    main([*command, "--opts", "DATA.UNLABELLED", "true", "DATA.NUM_WORKERS", "1"])
    assert "Every image decodes." in capsys.readouterr().out
