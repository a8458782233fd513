"""Freezing, balanced sampling, the best metric, early stopping and the dry run."""

import re
import shutil

import numpy as np
import pytest
import timm
import torch

from helpers.configs import PLAIN, RESNET, SGD, tiny_config
from helpers.images import write_folders
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.data.build import build_loader
from vitkiln.engine.training.freezing import Freezer, Freezing
from vitkiln.main import main
from vitkiln.models.build import build_model
from vitkiln.utils.errors import RunError


def test_a_frozen_backbone_thaws_on_two_ranks_and_across_a_resume(small_set, tmp_path):
    settings = RESNET | {"TRAIN.FREEZE": "backbone", "TRAIN.FREEZE_EPOCHS": 1, "DATA.BATCH_SIZE": 12}
    launch(*run_args(small_set, tmp_path / "whole", settings), ranks=2)
    torch.manual_seed(0)
    initial = build_model(tiny_config("", RESNET, {"MODEL.NUM_CLASSES": 3})).state_dict()
    frozen, thawed = (checkpoint(tmp_path / "whole", f"ckpt_epoch_{epoch}.pth")["model"] for epoch in (0, 1))
    assert [name for name in initial if not torch.equal(initial[name], frozen[name])] == ["fc.weight", "fc.bias"]
    assert not any(torch.equal(initial[name], thawed[name]) for name in ("conv1.0.weight", "bn1.running_mean"))

    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("*_1.pth", "*best*"))
    launch(*run_args(small_set, tmp_path / "resumed", settings), ranks=2)
    assert_same(checkpoint(tmp_path / "resumed", "ckpt_epoch_1.pth")["model"], thawed)

    # Only ranks that exchange the thawed gradients too end where a single process does.
    settings = SGD | {"TRAIN.EPOCHS": 2, "TRAIN.FREEZE": ["embeds", "blocks.0.*"], "TRAIN.FREEZE_EPOCHS": 1}
    train(small_set, tmp_path / "one", settings)
    launch("--batch-size", 4, *run_args(small_set, tmp_path / "two", settings), ranks=2)
    assert_same(
        *(checkpoint(tmp_path / run, "ckpt_epoch_1.pth")["model"] for run in ("one", "two")), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "early"),
    [
        ("resnet18", ("conv1.", "bn1.", "layer1.", "layer2.")),
        ("test_vit", ("cls_token", "pos_embed", "patch_embed.", "blocks.0.", "blocks.1.", "blocks.2.")),
    ],
)
def test_the_first_half_of_the_layers_stays_as_it_was(small_set, tmp_path, name, early):
    settings = RESNET | {"MODEL.TIMM.NAME": name, "DATA.IMG_SIZE": 32, "DATA.BATCH_SIZE": 24, "TRAIN.EPOCHS": 1}
    train(small_set, tmp_path, settings, {"TRAIN.FREEZE": "First_Half"})
    torch.manual_seed(0)
    initial = build_model(tiny_config("", settings, {"MODEL.NUM_CLASSES": 3})).state_dict()
    trained = checkpoint(tmp_path, "ckpt_epoch_0.pth")["model"]
    same = [name for name in initial if torch.equal(initial[name], trained[name])]
    assert same == [name for name in initial if name.startswith(early)]


@pytest.mark.parametrize("blocks", [None, r"^layer(\d+)", r"^body\.layer(\d+)"])
def test_a_model_whose_order_is_unknown_has_no_first_half(blocks):
    """It has no matcher, one that misses the wrapper's prefix, or one that puts the head first."""
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(96, 3), "body": timm.create_model("test_resnet")})
    model.pretrained_cfg = {"classifier": "head"}
    if blocks:
        model.group_matcher = lambda coarse: {"stem": r"^head|^conv1", "blocks": blocks}
    with pytest.raises(RunError, match="cannot tell the order of the layers"):
        Freezer(Freezing(["first_half"], 0, adapts_batch_norm=False, num_outputs=3, zeroes_new_head=False), model)


def test_the_first_half_counts_layers_that_are_frozen_already():
    model = timm.create_model("resnet18", num_classes=3)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.startswith(("layer4", "fc")))
    Freezer(
        Freezing(["first_half"], 0, adapts_batch_norm=False, num_outputs=3, zeroes_new_head=False), model
    ).set_epoch(0)
    assert all(parameter.requires_grad for parameter in model.layer4.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"TRAIN.FREEZE": "stem"}, "nothing in the model is called stem. It has embeds, blocks"),
        ({"TRAIN.FREEZE": "*"}, "no parameter to train"),
        ({"TRAIN.LOSS": "bce", "TRAIN.BCE_TARGET_THRESHOLD": 0}, "makes them all 1"),
        ({"TRAIN.LOSS": "focal", "TRAIN.FOCAL_GAMMA": 0.5}, "at least 1"),
        ({"TEST.BEST_METRIC": "map"}, "this run measures loss, acc1"),
        ({"TRAIN.CLASS_WEIGHTS": [1, 2]}, "has 2 weights, and the data 3"),
    ],
)
def test_mistakes_are_refused_before_training(small_set, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        train(small_set, tmp_path, settings)
    assert not list(tmp_path.glob("*/*/metrics.jsonl"))


def test_balanced_sampling_shows_each_class_equally_and_resumes(tmp_path):
    config = tiny_config(write_folders(tmp_path, train=(40, 6, 2)), PLAIN, {"DATA.SAMPLING": "balanced"})
    loader, seen = build_loader(config)[2], set()
    for epoch in range(20):
        ids = loader.sampler.ids(epoch)
        seen |= set(ids.tolist())
        assert np.bincount(ids, minlength=48)[46:].tolist() == [8, 8]
        assert np.abs(np.bincount(loader.dataset.labels_of(ids)) - 16).max() <= 5
    assert len(seen) == 48
    whole = [batch.ids.tolist() for batch in loader]
    next(iter(loader))
    resumed = build_loader(config)[2]
    resumed.load_state_dict(loader.state_dict())
    assert [batch.ids.tolist() for batch in resumed] == whole[1:]


def test_early_stopping_by_another_metric_also_holds_when_run_again(small_set, tmp_path, capsys):
    settings = {"TRAIN.BASE_LR": 0, "TRAIN.WARMUP_LR": 0, "TRAIN.MIN_LR": 0, "TRAIN.EPOCHS": 20, "SAVE_FREQ": 20}
    settings |= {"TEST.FREQ": 2, "TRAIN.PATIENCE": 3, "TEST.BEST_METRIC": "balanced_acc", "DATA.BATCH_SIZE": 24}
    for _ in range(2):
        train(small_set, tmp_path, settings)
        assert [line["epoch"] for line in metrics(tmp_path, "val")] == [1, 3, 5]
    assert checkpoint(tmp_path, "ckpt_best.pth")["best"]["metric"] == "balanced_acc"
    assert re.search(r"epoch 5/20 .* s left", capsys.readouterr().out)


def test_a_dry_run_estimates_and_leaves_nothing(small_set, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("vitkiln.engine.training.step_timer.MOST_STEPS", 8)
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    store = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    main(["save-logits", "--dry-run", *run_args(small_set, tmp_path / "out", store)])
    train(small_set, tmp_path / "out", {"TRAIN.SIZE_SCHEDULE": [0.5, 1], "DATA.NUM_WORKERS": 1}, flags=["--dry-run"])
    log = capsys.readouterr().out
    assert log.count("Expected duration") == log.count("Data wait") == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["teacher.pth", "teacher.yaml"]

    train(small_set, tmp_path / "out")
    size = sum(path.stat().st_size for path in tmp_path.glob("out/*/*/*.pth")) / 1e6
    assert float(re.search(r"Expected disk: ([\d.]+) MB", log)[1]) == pytest.approx(size, abs=0.06)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    train(small_set, tmp_path / "out", {"TRAIN.EPOCHS": 3}, flags=["--dry-run"])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before
