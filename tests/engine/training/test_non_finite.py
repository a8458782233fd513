"""Steps whose loss or gradient is not finite."""

import re

import pytest
import torch

from helpers.configs import RESNET, SGD, tiny_config
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.data import build_loader
from vitkiln.engine.tasks.classification import Classification


@pytest.mark.parametrize(
    "settings", [{}, SGD, {"AMP_DTYPE": "float16", "DATA.IMG_SIZE": 16}], ids=["fused", "sgd", "scaler"]
)
def test_a_non_finite_step_changes_nothing_and_repeated_ones_stop_the_run(small_set, tmp_path, monkeypatch, settings):
    call, seen = Classification.train_step, []

    def poisoned(self, model, batch):
        seen.append(
            (
                batch.ids,
                {name: value.clone() for name, value in model.state_dict().items() if value.is_floating_point()},
            )
        )
        if len(seen) in (2, 5, 6):
            batch.samples[0, 0, 0, 0] = torch.nan
        return call(self, model, batch)

    monkeypatch.setattr(Classification, "train_step", poisoned)
    with pytest.raises(SystemExit, match="2 steps in a row, up to step 6") as caught:
        train(
            small_set,
            tmp_path,
            RESNET,
            settings,
            {"TRAIN.MAX_SKIPPED_STEPS": 2, "TRAIN.SAVE_STEPS": 1, "PRINT_FREQ": 4},
        )
    assert_same(seen[1][1], seen[2][1])
    assert not torch.equal(seen[2][1]["bn1.running_mean"], seen[3][1]["bn1.running_mean"])
    files = sorted(small_set.glob("train/*/*"))
    assert all(str(files[index]) in str(caught.value) for index in seen[-1][0])
    assert metrics(tmp_path, "train")[0]["loss"] < 5
    assert sorted(path.name for path in tmp_path.glob("*/*/ckpt*")) == [
        f"ckpt_step_{step}_epoch_0.pth" for step in (3, 4)
    ]


def test_float16_gradients_that_never_become_finite_stop_the_run(small_set, tmp_path, monkeypatch):
    def poisoned(self, model, batch):
        return {"loss": (model(batch.samples).float() * 0).sum().abs().sqrt()}

    monkeypatch.setattr(Classification, "train_step", poisoned)
    # The scale starts at 2**16, and halves at each overflow.
    with pytest.raises(SystemExit, match="2 steps in a row, up to step 19"):
        train(small_set, tmp_path, {"AMP_DTYPE": "float16", "TRAIN.EPOCHS": 5, "TRAIN.MAX_SKIPPED_STEPS": 2})


def test_a_non_finite_loss_on_one_rank_skips_the_step_on_both(small_set, tmp_path):
    settings = {"TRAIN.MAX_SKIPPED_STEPS": 2, "TRAIN.SAVE_STEPS": 1, "DATA.BATCH_SIZE": 4, "TRAIN.WARMUP_EPOCHS": 0}
    log = launch(
        *run_args(small_set, tmp_path, RESNET, settings),
        ranks=2,
        script="tests/helpers/programs/poisoned_rank.py",
        fails=True,
    )
    assert re.findall(r"Step (\d) was skipped", log) == ["2", "5", "6"]
    assert "Error: The loss or gradient was not finite for 2 steps in a row" in log
    last_good = checkpoint(tmp_path, "ckpt_step_4_*")
    assert {state["step"].item() for state in last_good["optimizer"]["state"].values()} == {3}
    dataset, _, loader, *_ = build_loader(tiny_config(small_set))
    expected = {dataset.name(index) for index in list(loader)[5].ids.tolist()}
    assert set(next(tmp_path.glob("*/*/non_finite_images.txt")).read_text().splitlines()) == expected
