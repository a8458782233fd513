"""A run is finished with what it began with, after an upgrade has changed a recipe, a default or the groups."""

import dataclasses
import shutil

import pytest

from helpers.configs import TINY, words
from helpers.runs import assert_same, checkpoint
from vitkiln.config import SCHEMA
from vitkiln.engine.training import optimizer
from vitkiln.main import main
from vitkiln.utils.config import files


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """A stand-in for a shipped recipe, which the test may change as an upgrade would."""
    (tmp_path / "configs").mkdir()
    monkeypatch.setattr(files, "SHIPPED", tmp_path / "configs")
    return shutil.copy(TINY, tmp_path / "configs/tiny.yaml")


@pytest.fixture
def run(small_set, tmp_path):
    def run(cfg, name="cut", *settings, flags=()):
        arguments = ["--cfg", cfg, "--data-path", small_set, "--output", tmp_path / name, *flags]
        main([*map(str, arguments), "--opts", *words({"SEED": 0}, *settings)])
        weights = checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"]
        next(tmp_path.glob(f"{name}/*/*/ckpt_epoch_1.pth")).unlink()
        return weights

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_recipe_the_defaults_and_the_groups_yield_to_the_checkpoint(recipe, run, monkeypatch, capsys):
    whole = run(recipe)
    run(recipe)
    assert "began with" not in capsys.readouterr().out
    edit(recipe, "BASE_LR: 0.1", "BASE_LR: 0.3, FREEZE: [head]")
    edit(recipe, "BATCH_SIZE: 8", "BATCH_SIZE: 4")
    for name, changes in {
        "TRAIN.WEIGHT_DECAY": {"default": 0.5},
        "AMP_DTYPE": {"default": "bfloat16"},
        "DATA.SAMPLING": {"default": "sqrt"},
    }.items():
        monkeypatch.setitem(SCHEMA.keys, name, dataclasses.replace(SCHEMA.keys[name], **changes))
    grouped = optimizer._parameter_groups
    monkeypatch.setattr(optimizer, "_parameter_groups", lambda *arguments: grouped(*arguments)[::-1])

    assert_same(run(recipe), whole)
    assert "TRAIN.BASE_LR: 0.1 in the checkpoint, 0.3 in this config" in capsys.readouterr().out
    assert not run(recipe, "new")["head.weight"].equal(whole["head.weight"])


@pytest.mark.parametrize("how", ["opts", "own file", "another recipe"])
def test_a_users_own_change_is_still_refused(recipe, run, tmp_path, how):
    changed = tmp_path / ("mine.yaml" if how == "own file" else "configs/other.yaml")
    changed.write_text(f"BASE: {recipe}\nTRAIN.BASE_LR: 0.3")
    run(recipe)
    with pytest.raises(SystemExit, match=r"changes the run.*\n.*TRAIN.BASE_LR: 0.1 in the checkpoint, 0.3"):
        run(recipe, "cut", {"TRAIN.BASE_LR": 0.3}) if how == "opts" else run(changed)


def test_leaving_out_a_choice_of_the_machine_is_a_change_that_holds(recipe, run, tmp_path):
    run(recipe, flags=["--use-checkpoint", "--batch-size", 4, "--accumulation-steps", 2])
    run(recipe)
    saved = next(tmp_path.glob("cut/*/*/config.yaml")).read_text()
    assert "USE_CHECKPOINT: false" in saved and "BATCH_SIZE: 8" in saved


def test_a_setting_that_the_user_takes_back_goes_only_with_allow_changes(recipe, run, tmp_path):
    run(recipe, "cut", {"AUG.HFLIP": 0})
    for flags, expected in (([], "HFLIP: 0.0"), (["--allow-changes"], "HFLIP: 0.5")):
        run(recipe, flags=flags)
        assert expected in next(tmp_path.glob("cut/*/*/config.yaml")).read_text()
