"""What an evaluation may replace, and what a checkpoint from someone else may decide."""

import json
import os
import shutil
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import yaml

from helpers.images import write_folders
from helpers.runs import metrics, train
from vitkiln.config import load_config, saved_values
from vitkiln.main import main
from vitkiln.utils.config.schema import nest


@pytest.fixture(scope="module")
def finished(small_set, tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    train(small_set, output, {"TRAIN.EPOCHS": 1})
    return output / "naflexvit/default"


@pytest.fixture
def run(finished, tmp_path, monkeypatch):
    """A copy of the run, and an empty working folder."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    return shutil.copytree(finished, tmp_path / "out/naflexvit/default")


def cli(*args):
    main(list(map(str, args)))


def altered(run, path, settings=(), **entries):
    """The run's checkpoint with other keys in its config, and other entries. An entry of None is removed."""
    contents = torch.load(run / "ckpt_best.pth", weights_only=True)
    contents["config"] = yaml.safe_dump(nest(saved_values(contents["config"]) | dict(settings)))
    torch.save({name: value for name, value in (contents | entries).items() if value is not None}, path)
    return path


def test_another_evaluation_gets_its_own_report_and_its_line_survives_a_resume(run, tmp_path):
    resume, other = ["--resume", run / "ckpt_best.pth"], write_folders(tmp_path / "other", val=1)
    cli("--eval", *resume)
    report = (run / "accuracy_by_class.csv").read_text()
    cli("--eval", *resume, "--data-path", other)
    cli("--eval", *resume, "--opts", "TEST.CROP", "false")
    cli(*resume, "--opts", "TRAIN.EPOCHS", 2)
    assert (run / "accuracy_by_class.csv").read_text() == report
    on_other, uncropped = (line for line in metrics(tmp_path / "out", "val") if "scored" in line)
    assert (on_other["samples"], on_other["scored"]["data"], uncropped["scored"]["TEST.CROP"]) == (3, str(other), False)
    assert ",1," in (run / on_other["scored"]["report"] / "accuracy_by_class.csv").read_text()
    assert os.listdir() == []


@pytest.mark.parametrize(
    "settings",
    [
        {"TAG": "@/escaped"},
        {"MODEL.NAME": "../../escaped"},
        {"OUTPUT": "@/escaped"},
        {"DEMO": "@/overlay.yaml"},
        {"DISTILL.SAVE_TEACHER_LOGITS": True, "MODEL.TIMM.ARGS": {"checkpoint_path": "@/escaped"}},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_checkpoint_chooses_neither_code_nor_where_to_write(run, small_set, tmp_path, settings):
    settings = json.loads(json.dumps(settings).replace("@", str(tmp_path)))
    (tmp_path / "overlay.yaml").write_text("DATA.FACTORY: planted:build")
    Path("planted.py").write_text(f"open({str(tmp_path / 'escaped')!r}, 'w')")
    if "DEMO" in settings:
        with pytest.raises(SystemExit, match="No data"):
            cli("--eval", "--resume", altered(run, tmp_path / "theirs.pth", settings | {"DATA.DATA_PATH": ""}))
    else:
        cli("--eval", "--resume", altered(run, tmp_path / "theirs.pth", settings))
        assert len(metrics("output", "val")) == 1
    assert not (tmp_path / "escaped").exists()


def test_a_checkpoint_does_not_choose_where_logits_are_saved(run, tmp_path):
    path = altered(run, tmp_path / "theirs.pth", {"DISTILL.TEACHER_LOGITS_PATH": str(tmp_path / "escaped")})
    with pytest.raises(SystemExit, match="save-logits needs a folder"):
        cli("save-logits", "--resume", path)


def test_a_checkpoint_never_reaches_the_remote_code_prompt(run, tmp_path, monkeypatch):
    described = {"model_type": "planted", "auto_map": {"AutoConfig": "planted.A", "AutoModel": "planted.B"}}
    Path("config.json").write_text(json.dumps(described))
    monkeypatch.setattr("builtins.input", prompt := MagicMock(return_value="n"))
    text = {"TEXT.ENABLED": True, "TEXT.MODEL": ".", "TEXT.TOKENIZER": ".", "AUG.MIXUP": 0, "AUG.CUTMIX": 0}
    for command in ("evaluate", "train"):
        with pytest.raises(SystemExit, match="cannot load"):
            cli(command, "--resume", altered(run, tmp_path / "theirs.pth", text))
    prompt.assert_not_called()


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"optimizer": None}, "cannot be resumed: it has no optimizer"),
        ({"optimizer": {}}, "optimiser state .* does not fit"),
        ({"config": None}, "holds no config"),
        ({"config": "3"}, "holds no config"),
        ({"format_version": "1.0"}, "not a vitkiln checkpoint"),
    ],
)
def test_a_stripped_checkpoint_gets_a_message_and_can_still_be_evaluated(run, small_set, tmp_path, entries, message):
    path = altered(run, tmp_path / "stripped.pth", **entries)
    with pytest.raises(SystemExit, match=message):
        cli("--resume", path)
    train(small_set, tmp_path / "eval", flags=["--eval", "--resume", str(path)])
    assert metrics(tmp_path / "eval", "val")[0]["loss"] == metrics(tmp_path / "out", "val")[0]["loss"]


def test_weights_that_are_not_finite_are_refused(run, small_set, tmp_path):
    weights = torch.load(run / "ckpt_best.pth", weights_only=True)["model"]
    weights["head.bias"][1] = torch.nan
    path = altered(run, tmp_path / "nan.pth", model=weights)
    for args in (["predict", small_set / "val"], ["export", "--to", "exported"], ["--eval"]):
        with pytest.raises(SystemExit, match=r"not finite, first in head\.bias"):
            cli(*args, "--resume", path)
    with pytest.raises(SystemExit, match=r"not finite, first in head\.bias"):
        train(small_set, tmp_path / "tuned", {"MODEL.PRETRAINED": path})


def test_a_checkpoint_neither_prunes_nor_uploads_the_run_that_its_name_selects(small_set, run, tmp_path):
    train(small_set, "output", {"TRAIN.EPOCHS": 2, "TRAIN.KEEP_CHECKPOINTS": 0})
    theirs = {"TRAIN.KEEP_CHECKPOINTS": 1, "TRAIN.EPOCHS": 3, "USE_WANDB": True}
    cli("--resume", altered(run, Path("output/naflexvit/default/theirs.pth"), theirs))
    assert len(list(Path("output").glob("*/*/ckpt_epoch_*"))) == 3
    assert not load_config("output/naflexvit/default/config.yaml").USE_WANDB


def test_other_weights_in_the_runs_folder_and_a_grown_split_get_their_own_reports(tmp_path):
    root, folder = write_folders(tmp_path / "data"), tmp_path / "out/naflexvit/default"
    train(root, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    cli("--eval", "--resume", altered(folder, folder / "soup.pth"))
    altered(folder, folder / "ckpt_best.pth", val_fingerprint=None, read_version=None)  # As the first release wrote it.
    write_folders(root, val=3)
    cli("--eval", "--resume", folder / "ckpt_best.pth")
    assert len(list(folder.glob("eval_*"))) == 2 and not (folder / "accuracy_by_class.csv").exists()


def test_odd_descriptions_of_weights_end_in_no_traceback(run, small_set, tmp_path):
    def evaluate(path):
        train(small_set, tmp_path / "eval", flags=["--eval", "--resume", str(path)])

    evaluate(altered(run, tmp_path / "odd.pth", config={"a": 1}))
    evaluate(altered(run, tmp_path / "odd.pth", {"DATA.MEAN_AND_STD_TYPE": ["x"]}))
    with pytest.raises(SystemExit, match=r"odd\.pth.*DATA\.(MEAN|STD)"):
        evaluate(altered(run, tmp_path / "odd.pth", {"DATA.MEAN": "x", "DATA.STD": "y"}))
    cli("export", "--resume", run / "ckpt_best.pth", "--to", "exported")
    Path("exported/config.json").write_text(
        '{"pretrained_cfg": null, "vitkiln": null, "label_names": ["ant", "bee", "cat"]}'
    )
    evaluate("exported")
    assert len({line["loss"] for line in metrics(tmp_path / "eval", "val")}) == 1
