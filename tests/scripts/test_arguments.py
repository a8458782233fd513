"""`--help`, and flags that are out of place."""

import re

import pytest

from helpers.configs import RESNET, ROOT, TINY
from helpers.images import write_folders
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import metrics, train
from vitkiln.config import SCHEMA
from vitkiln.main import main
from vitkiln.scripts.commands import COMMANDS, parse_args


def help_of(capsys, *args):
    with pytest.raises(SystemExit, match="0"):
        main([*args, "--help"])
    return capsys.readouterr().out


def test_the_bare_help_lists_the_commands(capsys):
    text = help_of(capsys)
    assert all(f"\n  {name} " in text and (ROOT / f"scripts/{name.replace('-', '_')}.py").exists() for name in COMMANDS)
    assert "--batch-size" not in text


def test_a_commands_help_has_only_its_flags(capsys):
    for name, command in COMMANDS.items():
        listed = re.findall(r"^  (--[\w-]+)", help_of(capsys, name), re.M)
        assert sorted(listed) == sorted(command.flags.split())
    assert "--top-k" not in help_of(capsys, "train")
    assert "a file that ends in .onnx" in help_of(capsys, "export")
    assert help_of(capsys, "--eval") == help_of(capsys, "evaluate")


def test_every_flag_that_a_key_names_exists():
    args = parse_args(["--cfg", TINY])
    assert all(hasattr(args, key.flag) for key in SCHEMA.keys.values() if key.flag)


def test_a_flag_that_does_nothing_gets_a_warning(small_set, tmp_path, capsys):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1}, flags=["--batch-size", "8", "--only-cpu"])
    assert "does nothing" not in capsys.readouterr().out
    for flags, useless in [
        (["--eval", "--to", "x.csv", "--top-k", "0"], ["--top-k", "--to"]),
        (["evaluate", "--optim", "sgd"], ["--optim"]),
        (["--opts", "EVAL_MODE", "true", "--use-sync-bn"], ["--use-sync-bn"]),
        (["preview", "--eval"], ["--eval"]),
    ]:
        train(small_set, tmp_path, flags=flags)
        assert re.findall(r"(--\S+) does nothing for", capsys.readouterr().out) == useless
    assert len(metrics(tmp_path, "val")) == 4


@pytest.mark.parametrize(
    "flags",
    [
        ["probe", "--split", "test"],
        ["train", "--ema"],
        ["predict", "--sizes", "64"],
        ["evaluate", "--int8"],
        ["train", "--overwrite"],
        ["probe", "--dry-run"],
    ],
)
def test_a_flag_whose_loss_would_mislead_is_refused(small_set, tmp_path, flags):
    with pytest.raises(SystemExit, match=f"{flags[0]} has no {flags[1]}"):
        train(small_set, tmp_path, flags=flags)
    assert not list(tmp_path.iterdir())


def test_a_flag_that_does_not_suit_the_model_is_refused(tmp_path):
    data, photos = write_table(tmp_path / "data"), str(tmp_path / "data/val")
    train(data, tmp_path / "numbers", REGRESSION, flags=["probe"])
    train(write_folders(tmp_path / "folders"), tmp_path / "classes", RESNET, flags=["probe"])
    numbers, classes = (str(next(tmp_path.glob(f"{name}/*/*"))) for name in ("numbers", "classes"))
    main(["export", "--resume", classes, "--to", onnx := str(tmp_path / "model.onnx")])
    for weights, arguments in [
        (classes, ["predict", "--threshold", "0.9", photos]),
        (classes, ["evaluate", "--threshold", "0.9"]),
        (numbers, ["predict", "--top-k", "1", photos]),
        (onnx, ["evaluate", "--sizes", "32", "--output", str(tmp_path)]),
        (onnx, ["embed", "--patches", "--to", str(tmp_path / "maps.npz"), photos]),
    ]:
        with pytest.raises(SystemExit, match=f"Error: {arguments[1]} is"):
            main([*arguments, "--resume", weights])
