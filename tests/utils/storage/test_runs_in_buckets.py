"""A run's folder in a bucket means the same weights as one on disk."""

import io

import pytest
import torch
from safetensors.torch import load_file

from helpers.runs import assert_same, run_args, train
from vitkiln.main import main


def test_a_folder_means_its_best_weights_and_for_a_resume_its_newest(s3, small_set, tmp_path):
    def stored(name):
        return torch.load(io.BytesIO(s3.get(f"runs/naflexvit/default/{name}")))

    output, run, keys = f"{s3.url}/runs", f"{s3.url}/runs/naflexvit/default", {"TRAIN.EMA_DECAY": 0.9}
    train(small_set, output, keys)
    main(["--resume", run, "--opts", "TRAIN.EPOCHS", "3"])
    assert stored("ckpt_epoch_2.pth")["step"] == 18

    best, file = stored("ckpt_epoch_0.pth"), io.BytesIO()
    best["model_ema"] = {name: value / 2 for name, value in best["model"].items()}
    best["best"] = {"metric": "acc1", "mode": "max", "value": 100.0, "line": {"acc1": 10.0, "ema_acc1": 100.0}}
    torch.save(best, file)
    s3.put("runs/naflexvit/default/ckpt_best.pth", file.getvalue())
    for number, flags in enumerate((["--resume", run], run_args(small_set, output, keys))):
        main(["export", "--to", str(tmp_path / str(number)), *flags])
        assert_same(load_file(tmp_path / str(number) / "model.safetensors"), dict(best["model_ema"]))

    train(small_set, tmp_path / "local", keys, {"TRAIN.EPOCHS": 4}, flags=["--resume", run])
    assert [path.name for path in tmp_path.glob("local/*/*/ckpt_epoch_*")] == ["ckpt_epoch_3.pth"]
    with pytest.raises(SystemExit, match="in this run's own folder"):
        train(small_set, output, keys, {"DISTILL.TEACHER": run, "TRAIN.AUTO_RESUME": False})
