"""What a run prints, on a terminal and elsewhere."""

import re
import sys

import pytest

from helpers.configs import RESNET
from helpers.images import write_folders
from helpers.runs import checkpoint, metrics, train
from vitkiln.main import main


def test_a_terminal_gets_a_bar_and_a_row_an_epoch_and_the_file_every_line(small_set, tmp_path, capsys, monkeypatch):
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 3, "TEST.FREQ": 2})
    printed, bars = capsys.readouterr()
    assert "epoch 2/3:" in bars and "step" not in printed and "balanced_acc" not in printed
    assert len(re.findall(r"epoch +loss +lr +val loss +val top-1 +time", printed)) == 1
    rows = [line.split() for line in printed.splitlines() if re.match(r" +\d/3 ", line)]
    assert [row[0] for row in rows] == ["0/3", "1/3", "2/3"]
    assert [row[4] for row in rows[1:]] == [f"{line['acc1']:.2f}%" for line in metrics(tmp_path, "val")]
    losses = [line["loss"] for line in metrics(tmp_path, "train") if line["epoch"] == 0]
    assert float(rows[0][1]) == pytest.approx(sum(losses) / len(losses), rel=1e-3)
    assert rows[1][-1] == "best"
    logged = (tmp_path / "naflexvit/default/log_rank0.txt").read_text()
    assert logged.count("images/s") == 18 and logged.count("val  top-1") == 2


def test_the_printed_rates_are_the_optimisers(small_set, tmp_path, capsys):
    rates = {"TRAIN.BASE_LR": 0.64, "TRAIN.HEAD_LR_SCALE": 5, "TRAIN.WARMUP_EPOCHS": 0, "TRAIN.LAYER_LR_DECAY": 0.5}
    train(small_set, tmp_path, RESNET, rates)
    # 0.64 x 8 / 512 is 0.01. The layer below the head gets half of that.
    assert "peak learning rate 0.005, and 0.05 for the head" in capsys.readouterr().out
    first, *_, last = metrics(tmp_path, "train")
    assert (first["lr"], first["head_lr"]) == pytest.approx((0.005, 0.05))
    used = sorted({group["lr"] for group in checkpoint(tmp_path, "ckpt_epoch_1.pth")["optimizer"]["param_groups"]})
    assert [last["lr"], last["head_lr"]] == used[-2:]
    train(small_set, tmp_path, RESNET, rates, {"TRAIN.EPOCHS": 3})
    assert "peak learning rate 0.005, and 0.05 for the head" in capsys.readouterr().out


@pytest.mark.parametrize("classes", ["abcde", "abcdef"])
def test_top5_is_printed_only_for_more_than_five_classes(tmp_path, capsys, classes):
    train(write_folders(tmp_path / "data", 2, 1, classes), tmp_path, {"TRAIN.EPOCHS": 1})
    assert ("top-5" in capsys.readouterr().out) == (len(classes) > 5)
    assert "acc5" in metrics(tmp_path, "val")[0]


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert re.fullmatch(r"vitkiln \d+\.\d+\.\d+\n", capsys.readouterr().out)
