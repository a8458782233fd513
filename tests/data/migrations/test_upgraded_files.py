"""Upgrading single files. tests/system/test_releases.py goes on with whole runs and stores."""

import torch

from helpers.configs import tiny_config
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
