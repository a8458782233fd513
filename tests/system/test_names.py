"""Whatever a file or class is called, its name stays text in logs, errors and lists."""

import csv
import io

import pytest

from helpers.configs import SGD
from helpers.images import write_folders
from helpers.layouts import ODD, SHOWN
from helpers.runs import run_args, train
from vitkiln.main import main
from vitkiln.utils.errors import escaped_message, indented
from vitkiln.utils.tables import to_csv


def assert_is_text(said):
    assert SHOWN in said and "\nforged" not in said and not set("\x1b\r\x9b\u2028") & set(said)


def test_in_logs_errors_and_lists(tmp_path, capsys):
    data, folder = write_folders(tmp_path / "data", train=10, classes=(ODD, "b")), tmp_path / "naflexvit/default"
    main(["check-data", *run_args(data, tmp_path)])
    assert_is_text(capsys.readouterr().out)

    (data / "train" / ODD / "broken.jpg").write_text("no image")
    with pytest.raises(SystemExit) as stop:
        train(data, tmp_path, SGD, {"TRAIN.EPOCHS": 3})
    assert_is_text(str(stop.value))
    assert_is_text((folder / "log_rank0.txt").read_bytes().decode())

    (data / "train" / ODD / "broken.jpg").unlink()
    train(data, tmp_path / "held", SGD, {"DATA.VAL_HOLDOUT": 0.4})
    assert_is_text(listed := (tmp_path / "held/naflexvit/default/held_out.txt").read_bytes().decode())
    assert all(line.startswith(str(data)) for line in listed.splitlines())


def test_a_message_keeps_its_own_lines():
    message = f"{ODD} has:{indented([ODD, 'b'])}\nRename {ODD}."
    assert escaped_message(message).split("\n") == [f"{SHOWN} has:", f"  {SHOWN}", "  b", f"Rename {SHOWN}."]


def test_a_negative_number_is_no_formula():
    cells = ["-1.5", "-2e-05", "-1+A1", "=1"]
    assert list(csv.reader(io.StringIO(to_csv(["a"] * 4, [cells]))))[1] == ["-1.5", "-2e-05", "'-1+A1", "'=1"]
