"""Checkpoints are written from a thread, and by the clock."""

import threading
from types import SimpleNamespace

import pytest
import torch

from helpers.runs import train
from vitkiln.engine.checkpoint.files import CheckpointWriter, host_copy, write_checkpoint
from vitkiln.engine.training.loop import Loop


def test_training_goes_on_during_a_write_and_does_not_change_it(tmp_path, monkeypatch):
    may_finish, weights = threading.Event(), torch.zeros(3)
    monkeypatch.setattr(
        "vitkiln.engine.checkpoint.files.write_checkpoint",
        lambda *args: may_finish.wait(60) and write_checkpoint(*args),
    )
    with pytest.raises(KeyboardInterrupt), CheckpointWriter(tmp_path, keep=0, spare="") as writer:
        writer.save("ckpt_epoch_0.pth", {"model": {"weights": weights}})
        weights += 1
        assert not list(tmp_path.iterdir())
        threading.Timer(0.1, may_finish.set).start()
        raise KeyboardInterrupt
    assert torch.load(tmp_path / "ckpt_epoch_0.pth")["model"]["weights"].tolist() == [0, 0, 0]


def test_a_checkpoint_holds_only_cpu_tensors():
    class OnGpu(torch.Tensor):
        def to(self, device, **_):
            return torch.ones(2, device=device)

    weight = torch.zeros(2).as_subclass(OnGpu)
    saved = host_copy({"model": {"weight": weight}, "optimizer": {"state": {0: {"parts": [weight]}}}})
    assert saved["model"]["weight"].tolist() == saved["optimizer"]["state"][0]["parts"][0].tolist() == [1, 1]


def test_saving_by_minutes(small_set, tmp_path, monkeypatch):
    saved, now = [], SimpleNamespace(seconds=0)
    monkeypatch.setattr(Loop, "_report", lambda *_: setattr(now, "seconds", now.seconds + 25))
    monkeypatch.setattr("vitkiln.engine.training.loop.time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(CheckpointWriter, "save", lambda _, name, __: saved.append(name))
    train(small_set, tmp_path, {"TRAIN.SAVE_MINUTES": 1})
    assert [name for name in saved if "step" in name] == ["ckpt_step_3_epoch_0.pth", "ckpt_step_9_epoch_1.pth"]
