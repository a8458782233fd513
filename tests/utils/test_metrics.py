"""Where a run's metrics go."""

import sys
from unittest.mock import MagicMock

import pytest

from helpers.runs import metrics, train


def test_weights_and_biases(small_set, tmp_path, monkeypatch):
    wandb = MagicMock()
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    for epochs in (1, 2):
        train(small_set, tmp_path, {"TRAIN.EPOCHS": epochs}, flags=["--use-wandb"])
    first, second = (call.kwargs for call in wandb.init.call_args_list)
    assert (first["id"], first["config"]["TRAIN"]["EPOCHS"]) == (second["id"], 1)
    logged = wandb.init.return_value.log.call_args.args[0]
    assert (logged["step"], logged["val/acc1"]) == (12, metrics(tmp_path, "val")[-1]["acc1"])
    with pytest.raises(SystemExit, match="not finite"):
        train(small_set, tmp_path / "failing", {"TRAIN.BASE_LR": 1e30}, flags=["--use-wandb"])
    assert [call.kwargs["exit_code"] for call in wandb.init.return_value.finish.call_args_list] == [0, 0, 1]
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit, match="pip install"):
        train(small_set, tmp_path, flags=["--use-wandb"])
