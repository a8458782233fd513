import os
import shutil
import signal
from unittest.mock import MagicMock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from helpers.configs import NAFLEX, PLAIN, RESNET, SGD, TINY, tiny_config
from helpers.images import write_folders
from helpers.processes import launch, started, wait_until
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.data import build_loader
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.training.loop import Loop, TaskForward
from vitkiln.engine.training.parallel import parallelize
from vitkiln.main import main
from vitkiln.models import build_model


@pytest.mark.parametrize("mixing", [{}, PLAIN])
def test_the_loop_equals_a_plain_one(small_set, tmp_path, mixing):
    settings = [SGD, mixing, {"TRAIN.WARMUP_EPOCHS": 0, "TRAIN.LR_SCHEDULER.NAME": "step", "TRAIN.WEIGHT_DECAY": 0}]
    train(small_set, tmp_path, *settings, {"TRAIN.CLIP_GRAD": 0.5, "TRAIN.EMA_DECAY": 0.3})
    config = tiny_config(small_set, *settings)
    loader, val_loader = build_loader(config)[2:4]
    torch.manual_seed(0)
    model, losses, average = build_model(config), [], None
    optimizer = torch.optim.SGD(model.parameters(), 3 * 8 / 512, momentum=0.9, nesterov=True)
    for samples, targets in loader:
        losses.append(F.cross_entropy(model(samples), targets, label_smoothing=0.1 if mixing else 0))
        optimizer.zero_grad()
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        head = model.head.weight.detach().clone()
        average = head if average is None else 0.3 * average + 0.7 * head
    saved = checkpoint(tmp_path, "ckpt_epoch_0.pth")
    assert_same(saved["model"], model.state_dict(), rtol=1e-4, atol=1e-5)
    assert_same(saved["model_ema"]["head.weight"], average, rtol=1e-4, atol=1e-5)
    assert [line["loss"] for line in metrics(tmp_path, "train")] == pytest.approx(
        [loss.item() for loss in losses], rel=1e-4
    )
    logits, labels = map(torch.cat, zip(*((model(samples), labels) for samples, labels in val_loader), strict=True))
    (line,) = metrics(tmp_path, "val")
    assert line["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
    assert (line["samples"], line["acc1"], line["acc5"]) == (10, 10 * (logits.argmax(1) == labels).sum(), 100)


def test_gradients_do_not_depend_on_the_split(small_set, tmp_path):
    """Steps of 18 images split unevenly into four."""
    train(small_set, tmp_path / "whole", SGD, NAFLEX)
    split = {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 2, "TRAIN.USE_CHECKPOINT": True}
    launch(*run_args(small_set, tmp_path / "split", SGD, NAFLEX, split), ranks=2)
    weights = [checkpoint(tmp_path / name, "ckpt_epoch_0.pth")["model"] for name in ("whole", "split")]
    assert_same(*weights, rtol=1e-4, atol=1e-5)
    assert metrics(tmp_path / "split", "val") == [pytest.approx(metrics(tmp_path / "whole", "val")[0], abs=1e-4)]


def test_a_killed_run_ends_with_the_same_weights(small_set, tmp_path):
    settings = (
        NAFLEX,
        {
            "TRAIN.SAVE_STEPS": 1,
            "DATA.BATCH_SIZE": 2,
            "TRAIN.EMA_DECAY": 0.9,
            "MODEL.DROP_RATE": 0.2,
            "DATA.NUM_WORKERS": 2,
        },
    )
    train(small_set, tmp_path / "whole", *settings)
    args = run_args(small_set, tmp_path / "killed", *settings)
    with started(*args) as process:
        wait_until(lambda: list(tmp_path.glob("killed/*/*/ckpt_step_*")), process)
        os.killpg(process.pid, signal.SIGKILL)
    assert not list(tmp_path.glob("killed/*/*/ckpt_epoch_0.pth"))
    main(args)
    whole, killed = (checkpoint(tmp_path / name, "ckpt_epoch_1.pth") for name in ("whole", "killed"))
    assert_same((whole["model"], whole["model_ema"]), (killed["model"], killed["model_ema"]))
    curves = [
        [(line["step"], line["loss"]) for line in metrics(tmp_path / name, "train")] for name in ("whole", "killed")
    ]
    assert curves[0] == curves[1]


def test_three_ranks_with_batch_norm_resume_exactly(small_set, tmp_path):
    settings = RESNET, {"DATA.BATCH_SIZE": 4}
    launch(*run_args(small_set, tmp_path / "whole", *settings), ranks=3)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    next(tmp_path.glob("resumed/*/*/ckpt_epoch_1.pth")).unlink()
    launch(*run_args(small_set, tmp_path / "resumed", *settings), ranks=3)
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "resumed")))
    lines = metrics(tmp_path / "whole", "val")
    assert metrics(tmp_path / "resumed", "val") == lines
    train(small_set, tmp_path / "whole", *settings, flags=["--eval"])
    best = max(lines, key=lambda line: line["acc1"])
    assert metrics(tmp_path / "whole", "val")[-1] == pytest.approx(best, abs=1e-5)


def test_what_a_run_writes(small_set, tmp_path):
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 4, "TRAIN.KEEP_CHECKPOINTS": 2, "TRAIN.SAVE_STEPS": 2})
    folder = tmp_path / "naflexvit/default"
    kept = {path.name for path in folder.iterdir() if not path.name.startswith(("events", "."))}
    assert kept == {
        "ckpt_epoch_2.pth",
        "ckpt_epoch_3.pth",
        "resolved.json",
        "ckpt_best.pth",
        "config.yaml",
        "log_rank0.txt",
        "metrics.jsonl",
    }
    assert list(metrics(tmp_path, "train")[0]) == [
        "split",
        "epoch",
        "step",
        "loss",
        "lr",
        "images_per_s",
        "data_wait",
        "elapsed_s",
    ]
    best = max(metrics(tmp_path, "val"), key=lambda line: line["acc1"])
    assert checkpoint(tmp_path, "ckpt_best.pth")["epoch"] == best["epoch"]
    assert [event.step for event in EventAccumulator(str(folder)).Reload().Scalars("val/acc1")] == [6, 12, 18, 24]

    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1, "TRAIN.AUTO_RESUME": False})
    assert (folder / "previous_1/ckpt_epoch_3.pth").exists()
    assert [path.name for path in folder.glob("ckpt_epoch*")] == ["ckpt_epoch_0.pth"]
    assert len(metrics(tmp_path, "val")) == 1


def test_evaluation_takes_its_classes_from_the_checkpoint(tmp_path):
    root = write_folders(tmp_path / "data", val=(0, 2, 2))
    train(root, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    shutil.rmtree(root / "train")
    train(root, tmp_path / "out", flags=["--eval"])
    trained, evaluated = metrics(tmp_path / "out", "val")
    assert evaluated == trained


def test_resuming_on_other_data_is_refused(small_set, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(Loop, "_report", MagicMock(side_effect=KeyboardInterrupt))
        train(small_set, tmp_path / "out", {"TRAIN.SAVE_STEPS": 1, "PRINT_FREQ": 3})
    with pytest.raises(SystemExit, match=r"DATA\.SEED: 0 in the checkpoint, 1 in this config"):
        train(small_set, tmp_path / "out", {"DATA.SEED": 1})
    with pytest.raises(SystemExit, match=r"WEIGHT_DECAY: 0\.05 in the checkpoint, 0\.5 in this config"):
        train(small_set, tmp_path / "out", {"TRAIN.WEIGHT_DECAY": 0.5})
    with pytest.raises(SystemExit, match="other classes"):
        train(write_folders(tmp_path / "data", classes=("ant", "bee", "dog")), tmp_path / "out")
    with pytest.raises(SystemExit, match="holds another model"):
        train(small_set, tmp_path / "out", {"MODEL.NAFLEXVIT.DEPTH": 3}, flags=["--allow-changes"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--eval"], "has no weights"),
        (["--batch-size", "64"], "51 training images do not fill one global batch of 64"),
        (["--resume", TINY], "holds no checkpoint"),
        (["--resume", __file__], "is damaged, or is not a checkpoint"),
        (["--opts", "TRAIN.BASE_LR", "1e30"], "not finite"),
    ],
)
def test_mistakes_end_in_a_message(small_set, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(small_set, tmp_path, flags=flags)


def test_weights_that_are_not_finite_replace_no_checkpoint(small_set, tmp_path):
    with pytest.raises(SystemExit, match="not finite"):
        train(small_set, tmp_path, {"TRAIN.BASE_LR": 1e30, "TRAIN.SAVE_STEPS": 1, "PRINT_FREQ": 100})
    kept = [torch.load(path, weights_only=True)["model"] for path in tmp_path.glob("*/*/ckpt_*")]
    assert kept
    assert all(value.isfinite().all() for weights in kept for value in weights.values())


def test_the_best_checkpoint_survives_a_restart_and_a_rewind(small_set, tmp_path, monkeypatch):
    scores = [10, 20, 90, 30, 40, 40, 5, 5, 5]
    monkeypatch.setattr(
        "vitkiln.engine.training.loop.evaluate", lambda *_, **__: Evaluation({"acc1": scores.pop(0)}, {})
    )
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 3})
    folder = tmp_path / "naflexvit/default"
    (folder / "ckpt_epoch_2.pth").unlink()  # As if SAVE_FREQ had skipped it.
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 4})
    assert checkpoint(tmp_path, "ckpt_best.pth")["best_acc1"] == 90
    train(
        small_set,
        tmp_path,
        {"TRAIN.EPOCHS": 4, "TRAIN.AUTO_RESUME": False, "MODEL.RESUME": folder / "ckpt_epoch_1.pth"},
    )
    assert checkpoint(tmp_path, "ckpt_best.pth")["best_acc1"] == 5
    assert torch.load(folder / "previous_1/ckpt_best.pth", weights_only=True)["best_acc1"] == 90


@pytest.mark.parametrize("own_buffer", [False, True])
def test_buffers_are_broadcast_at_each_step_only_if_a_users_layer_has_one(monkeypatch, own_buffer):
    model = build_model(tiny_config("", RESNET))
    if own_buffer:
        model.add_module("counter", nn.Identity())
        model.counter.register_buffer("calls", torch.zeros(1))
    monkeypatch.setattr("vitkiln.engine.training.parallel.world_size", lambda: 2)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        cpu = torch.device("cpu")
        ddp = parallelize(TaskForward(model, Classification(), cpu), cpu, find_unused=False)
        assert ddp.will_sync_module_buffers() == own_buffer
    finally:
        dist.destroy_process_group()


def test_the_demo_learns(tmp_path, capsys):
    main(
        ["--cfg", "vit_naflex.yaml", "--output", str(tmp_path), "--opts", "TRAIN.EPOCHS", "2", "DATA.NUM_WORKERS", "0"]
    )
    assert metrics(tmp_path, "val")[-1]["acc1"] >= 80
    assert "SYNTHETIC" in capsys.readouterr().out


def test_resnet18_reaches_its_reference_figures_on_three_ranks(photos, tmp_path):
    log = launch("--cfg", "timm/resnet18.yaml", "--eval", "--only-cpu", "--data-path", photos, "--output", tmp_path,
                 "--batch-size", 8, "--opts", "DATA.NUM_WORKERS", 0, "TEST.PRESENT_CLASSES_ONLY", True,
                 ranks=3)  # fmt: skip
    (line,) = metrics(tmp_path, "val")
    assert line["samples"] == 300
    assert (3 * line["acc1"], line["loss"]) == (pytest.approx(270, abs=1.1), pytest.approx(0.443, abs=0.004))
    assert "usually published with TEST.PRESENT" not in log


def test_synchronised_batch_norm_on_two_ranks_equals_one_batch(small_set, tmp_path):
    train(small_set, tmp_path / "whole", SGD, RESNET, {"TRAIN.BASE_LR": 0.1})
    launch(
        "--use-sync-bn",
        "--batch-size",
        4,
        *run_args(small_set, tmp_path / "split", SGD, RESNET, {"TRAIN.BASE_LR": 0.1}),
        ranks=2,
    )
    assert_same(
        *(checkpoint(tmp_path / name, "ckpt_epoch_0.pth")["model"] for name in ("whole", "split")), rtol=1e-3, atol=1e-3
    )


def test_frozen_batch_norm_keeps_its_statistics_and_learns_its_scale(small_set, tmp_path):
    train(small_set, tmp_path, RESNET, {"TRAIN.EVAL_BN_WHEN_TRAINING": True})
    weights = checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"]
    assert all((value == 1).all() for name, value in weights.items() if name.endswith("running_var"))
    assert (weights["bn1.weight"] != 1).any()
