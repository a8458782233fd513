import csv
import io

import pytest

from helpers.images import write_folders
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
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


def test_a_checkpoints_holdout_does_not_carry_over_to_other_data(small_set, tmp_path):
    main(run_args(small_set / "train", tmp_path / "out", {"TRAIN.EPOCHS": 1, "DATA.VAL_HOLDOUT": 0.4}))
    for data in ([], ["--data-path", str(small_set)]):
        main(["--eval", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth"))), *data])
    assert [line["samples"] for line in metrics(tmp_path / "out", "val")] == [23, 23, 10]


def test_read_version_is_accepted_and_does_nothing(small_set, tmp_path, capsys):
    keys = {"DATA.VAL_HOLDOUT": 0.3, "TRAIN.EPOCHS": 1}
    train(small_set, tmp_path / "plain", keys)
    train(small_set, tmp_path / "named", keys, {"DATA.READ_VERSION": 1})
    assert "DATA.READ_VERSION is accepted, and does nothing" in "".join(capsys.readouterr())
    plain, named = (checkpoint(tmp_path / name, "ckpt_best.pth") for name in ("plain", "named"))
    assert_same(named["model"], plain["model"])
    assert named["splits"] == plain["splits"]
