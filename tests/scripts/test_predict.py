"""The command `predict`: its formats, and its mistakes."""

import csv
import io

import pytest

from helpers.images import write_folders
from helpers.runs import run_args
from vitkiln.main import main


def predictions(capsys, *args):
    capsys.readouterr()
    main(["predict", *map(str, args)])
    return capsys.readouterr().out


def table(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def test_predict_formats_and_mistakes(tmp_path, capsys):
    root = write_folders(tmp_path / "data", classes=("=SUM(1)", "b, c"))
    main(run_args(root, tmp_path / "out", {"TRAIN.EPOCHS": 1}))
    resume, file = ["--resume", next(tmp_path.glob("out/*/*/ckpt_best.pth"))], next(root.glob("val/*/*"))
    header, row = predictions(capsys, file, *resume, "--top-k", 1).splitlines()
    assert (header.split(), row.startswith(str(file))) == (["file", "rank", "class", "name", "probability"], True)
    predictions(capsys, *resume, file, "--to", tmp_path / "top.csv")
    rows = table(tmp_path / "top.csv")
    assert {row["class"] for row in rows} == {"'=SUM(1)", "b, c"}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=1e-5)
    for args, message in (
        ([tmp_path / "gone.jpg"], "There is no"),
        ([tmp_path / "out"], "holds no images"),
        ([file, "--ema"], "no EMA"),
    ):
        with pytest.raises(SystemExit, match=message):
            predictions(capsys, *resume, *args)
