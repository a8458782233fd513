"""What makes a step faster must not change what it learns: mixed precision, fused kernels and a GPU."""

import numpy as np
import pytest
import torch
from PIL import Image
from timm.models.naflexvit import NaFlexVit

from helpers.configs import NAFLEX, RESNET, SGD
from helpers.images import write_folders
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train

# On `tinted_set` the loss falls through both epochs. Erasing is by a colour, since each device has its own noise.
LEARNING = SGD | NAFLEX | {"TRAIN.EPOCHS": 2, "TRAIN.BASE_LR": 2, "TRAIN.LR_SCHEDULER.NAME": "step"}
LEARNING |= {"AUG.AUTO_AUGMENT": "none", "AUG.REMODE": "const"}


@pytest.fixture(scope="module")
def tinted_set(tmp_path_factory):
    """Each class has a colour, which a few steps can learn."""
    root = write_folders(tmp_path_factory.mktemp("tinted"), train=17, classes="012")
    for path in root.glob("*/*/*"):
        pixels = np.array(Image.open(path)) // 2
        pixels[..., int(path.parent.name)] += 100
        Image.fromarray(pixels).save(path, quality=90)
    return root


def assert_learns_alike(output, reference):
    """Losses near chance would agree for any two models, so the reference's must fall by far more than the margin."""
    for split in ("train", "val"):
        ours, theirs = ([line["loss"] for line in metrics(run, split)] for run in (output, reference))
        assert theirs[-1] < theirs[0] - 0.2
        assert ours == pytest.approx(theirs, abs=0.02), split


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("cpu", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_mixed_precision_follows_float32(tinted_set, tmp_path, dtype, cpu):
    train(tinted_set, tmp_path / "full", LEARNING)
    train(tinted_set, tmp_path / "half", LEARNING, {"AMP_DTYPE": dtype, "ONLY_CPU": cpu})
    full, half = ([line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("full", "half"))
    assert half != full
    assert_learns_alike(tmp_path / "half", tmp_path / "full")
    assert bool(checkpoint(tmp_path / "half", "ckpt_epoch_0.pth")["scaler"]) == (dtype == "float16")


def test_a_cpu_with_bfloat16_trains_in_it_unless_the_run_began_otherwise(small_set, tmp_path, monkeypatch, capsys):
    seen, forward = set(), NaFlexVit.forward

    def noting(model, *args):
        seen.add((model.training, (output := forward(model, *args)).dtype))
        return output

    def types_in(output, has_bfloat16, *settings, keep=False):
        seen.clear()
        monkeypatch.setattr("vitkiln.engine.device.cpu_has_bfloat16", lambda: has_bfloat16)
        train(small_set, tmp_path / output, {"DATA.BATCH_SIZE": 48}, *settings)
        if not keep:
            next(tmp_path.glob(f"{output}/*/*/ckpt_epoch_1.pth")).unlink()
        return dict(seen)

    monkeypatch.setattr(NaFlexVit, "forward", noting)
    full, half = {True: torch.float32, False: torch.float32}, {True: torch.bfloat16, False: torch.float32}
    assert types_in("small", True) == full
    monkeypatch.setattr("vitkiln.engine.device._FEWEST_PARAMETERS", 0)
    assert [types_in("new", True), types_in("new", True)] == [half, half]
    assert [types_in("old", False), types_in("old", True)] == [full, full]
    three = {"TRAIN.EPOCHS": 3}
    types_in("moved", True, three)
    for has_bfloat16, expected in ((False, full), (True, half)):
        next(tmp_path.glob("moved/*/*/ckpt_epoch_2.pth")).unlink()
        assert types_in("moved", has_bfloat16, three, keep=True) == expected
    assert capsys.readouterr().out.count("it goes on in float32") == 1
    assert types_in("off", True, {"AMP_ENABLE": False}) == full


def test_channels_last_and_the_fused_optimiser_change_no_result(small_set, tmp_path, monkeypatch):
    settings = RESNET, {"TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 0.01, "TRAIN.OPTIMIZER.EPS": 1e-3}
    train(small_set, tmp_path / "tuned", *settings)
    monkeypatch.setattr("vitkiln.engine.device.use_channels_last", lambda _: None)
    train(small_set, tmp_path / "plain", *settings, {"TRAIN.OPTIMIZER.NAME": "adamwlegacy"})
    tuned, plain = (checkpoint(tmp_path / name, "ckpt_epoch_0.pth")["model"] for name in ("tuned", "plain"))
    assert not all(value.is_contiguous() for value in tuned.values())
    assert_same(tuned, plain, rtol=1e-2, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "compiled"), [(1, False), (1, "auto"), (2, False), (2, "auto")])
def test_a_gpu_run_follows_the_cpu_and_resumes(tinted_set, tmp_path, ranks, compiled):
    if torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    train(tinted_set, tmp_path / "cpu", LEARNING)
    on_gpu = {
        "ONLY_CPU": False,
        "COMPILE": compiled,
        "DATA.BATCH_SIZE": 8 // ranks,
        "DATA.NUM_WORKERS": 2,
    }
    for _ in ("whole", "resumed"):
        printed = launch(*run_args(tinted_set, tmp_path / "gpu", LEARNING, on_gpu), ranks=ranks)
        assert "Compiling failed" not in printed and "Batches are rendered on cuda" in printed
        assert_learns_alike(tmp_path / "gpu", tmp_path / "cpu")
        next(tmp_path.glob("gpu/*/*/ckpt_epoch_1.pth")).unlink()
