"""Upgrading single files. tests/system/test_releases.py goes on with whole runs and stores."""

import torch

from helpers.configs import tiny_config
from helpers.runs import assert_same, checkpoint, train
from vitkiln.config import dump_config, saved_values
from vitkiln.data.migrations.files import upgrade_checkpoint
from vitkiln.engine.checkpoint.stored_config import config_from_weights
from vitkiln.models.weights.read import WeightsReader


def test_a_checkpoint_whose_weight_of_labels_was_ignored_still_gives_a_config(tmp_path):
    keys = {"DATA.UNLABELLED": True, "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    saved = dump_config(tiny_config(tmp_path, keys)).replace("HARD_LABEL_WEIGHT: 0.0", "HARD_LABEL_WEIGHT: 0.5")
    assert saved_values(saved)["DISTILL.HARD_LABEL_WEIGHT"] == 0.5
    contents = {"format_version": 1, "config": saved, "model": {"weight": torch.zeros(1)}, "epoch": 0, "step": 1}
    torch.save(contents, tmp_path / "released.pth")
    config, _ = config_from_weights(str(tmp_path / "released.pth"), [], WeightsReader())
    assert (config.DATA.UNLABELLED, config.DISTILL.HARD_LABEL_WEIGHT) == (True, 0)


def test_only_a_released_checkpoint_is_changed(tmp_path):
    contents = {"config": "DATA: {UNLABELLED: false}", "best_acc1": 50.0}
    upgraded = upgrade_checkpoint(contents | {"format_version": 1}, tmp_path / "old.pth")
    assert upgraded["best"]["value"] == 50.0 and saved_values(upgraded["config"])["DATA.BACKGROUND"] is None
    assert upgrade_checkpoint(today := contents | {"format_version": 2}, tmp_path / "new.pth") is today


def test_read_version_is_accepted_and_does_nothing(small_set, tmp_path, capsys):
    keys = {"DATA.VAL_HOLDOUT": 0.3, "TRAIN.EPOCHS": 1}
    train(small_set, tmp_path / "plain", keys)
    train(small_set, tmp_path / "named", keys, {"DATA.READ_VERSION": 1})
    assert "DATA.READ_VERSION is accepted, and does nothing" in "".join(capsys.readouterr())
    plain, named = (checkpoint(tmp_path / name, "ckpt_best.pth") for name in ("plain", "named"))
    assert_same(named["model"], plain["model"])
    assert named["splits"] == plain["splits"]
