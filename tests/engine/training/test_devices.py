"""What a GPU needs of the loop, checked as far as that can be done without one."""

import itertools
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from helpers.configs import NAFLEX, RESNET, SGD, tiny_config, words
from helpers.processes import launch
from helpers.runs import metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.engine.device import build_precision, kernel_settings
from vitkiln.engine.training.faults import NonFiniteGuard
from vitkiln.engine.training.loop import Loop
from vitkiln.main import main


def watch_steps(monkeypatch, watcher):
    """Runs each epoch inside `watcher()`, with nothing after each step and no log lines."""
    train_epoch = Loop.train_epoch

    def watched(self, metrics, _):
        with watcher():
            train_epoch(self, metrics, lambda _: None)

    monkeypatch.setattr(Loop, "train_epoch", watched)
    monkeypatch.setattr(Loop, "_report", lambda *_: "")
    monkeypatch.setattr(NonFiniteGuard, "review", lambda _: None)


def test_the_loop_reads_nothing_back_between_log_lines(small_set, tmp_path, monkeypatch):
    reads = []

    class NoteReads(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            caller = sys._getframe(1).f_code.co_filename
            read_backs = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")
            if func.__name__ in read_backs and "/data/" not in caller:  # Loaders work on the host.
                reads.append(func.__name__)
            return func(*args, **kwargs or {})

    watch_steps(monkeypatch, NoteReads)
    train(small_set, tmp_path / "fused", RESNET, {"TRAIN.EPOCHS": 1, "TRAIN.EMA_DECAY": 0.9})
    assert reads == []
    train(small_set, tmp_path / "sgd", RESNET, SGD)
    assert reads == ["__bool__"] * 6  # As the manual says, other optimisers ask whether to skip each step.


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [RESNET, NAFLEX])
def test_the_loop_never_waits_for_the_gpu(small_set, tmp_path, monkeypatch, settings):
    epochs = itertools.count()

    @contextmanager
    def refusing_to_wait():
        torch.cuda.set_sync_debug_mode("error" if next(epochs) else "default")  # The first epoch fills caches.
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    watch_steps(monkeypatch, refusing_to_wait)
    train(small_set, tmp_path, settings, {"ONLY_CPU": False, "TRAIN.EMA_DECAY": 0.9, "AUG.REPROB": 1})
    assert next(epochs) == 2


@pytest.mark.parametrize(("settings", "fixed_shapes"), [({}, True), (NAFLEX, False)])
def test_kernel_settings_hold_for_the_run_only(settings, fixed_shapes):
    with kernel_settings(tiny_config("", settings)):
        assert (torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32) == (fixed_shapes, True)
    assert not (torch.backends.cudnn.benchmark or torch.backends.cuda.matmul.allow_tf32)


@pytest.mark.parametrize("callers", ["tf32", "ieee"])
def test_a_caller_may_have_set_torchs_newer_flag_for_tf32(callers):
    matmul = torch.backends.cuda.matmul
    matmul.fp32_precision = callers
    try:
        with kernel_settings(tiny_config("")):
            assert (matmul.fp32_precision, matmul.allow_tf32) == ("tf32", True)
        assert matmul.fp32_precision == callers
    finally:
        matmul.allow_tf32, matmul.fp32_precision = False, "none"


@pytest.mark.parametrize(("macos", "dtype"), [((13, 6), torch.float16), ((14, 0), torch.bfloat16)])
def test_apple_silicon_has_bfloat16_from_macos_14(macos, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *version: macos >= version)
    assert build_precision(tiny_config("", {"AMP_ENABLE": True}), torch.device("mps")).dtype == dtype


@pytest.mark.parametrize(
    ("settings", "enabled"), [({}, True), (NAFLEX, False), (NAFLEX | {"DATA.NAFLEX.FILL": True}, True)]
)
def test_masks_never_go_to_cudnn_attention(small_set, tmp_path, monkeypatch, settings, enabled):
    seen = []
    monkeypatch.setattr(Loop, "_report", lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    train(small_set, tmp_path, settings, {"TRAIN.EPOCHS": 1})
    assert (set(seen), torch.backends.cuda.cudnn_sdp_enabled()) == ({enabled}, True)


def test_gpus_that_torch_cannot_use_are_refused(small_set, tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("vitkiln.utils.distributed.DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    settings = {"ONLY_CPU": False, "TRAIN.EPOCHS": 1}
    with pytest.raises(SystemExit, match="has NVIDIA GPUs, but torch cannot use them"):
        train(small_set, tmp_path / "out", settings)
    for flags in (["--only-cpu"], ["check-data"]):
        train(small_set, tmp_path / "out", settings, flags=flags)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("settings", [RESNET, NAFLEX | {"DATA.NAFLEX.TOKEN_DROP": 0.3, "TRAIN.OPTIMIZER.NAME": "muon"}])
def test_the_fast_settings_follow_the_cpu_on_a_gpu(small_set, tmp_path, ranks, settings):
    """Saving logits, then distilling with compilation, the decoded cache, growing sizes and saving by minutes."""
    if torch.cuda.device_count() < ranks:
        pytest.skip("NCCL needs a GPU for each rank")
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    fast = {
        "DATA.DECODED_CACHE": 64,
        "TRAIN.SIZE_SCHEDULE": [0.7, 1],
        "TRAIN.SAVE_MINUTES": 0.001,
        "TRAIN.SYNC_BN": True,
    }
    fast |= {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "MODEL.DROP_PATH_RATE": 0, "DATA.BATCH_SIZE": 8 // ranks}
    for device, own in {"cpu": {}, "gpu": {"ONLY_CPU": False, "COMPILE": True, "DATA.NUM_WORKERS": "auto"}}.items():
        args = run_args(
            small_set,
            tmp_path / device,
            settings,
            fast,
            own,
            {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / f"{device} logits"},
        )
        launch("save-logits", *args, ranks=ranks)
        launch(*args, ranks=ranks)
    cpu, gpu = ([line["loss"] for line in metrics(tmp_path / device, "train")] for device in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, abs=0.1)


@pytest.mark.parametrize("on_cpu", [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_a_probe_teaches_patches_in_bfloat16_as_in_float32(small_set, tmp_path, on_cpu):
    """The commands that run a model without training it. On the CPU, this only shows that the test itself works."""
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    maps = []
    for name, own in {"full": {"ONLY_CPU": True}, "half": {"ONLY_CPU": on_cpu, "AMP_DTYPE": "bfloat16"}}.items():
        common = ["--data-path", str(small_set), "--output", str(output := tmp_path / name)]
        for command in (["probe"], ["audit", "--to", str(output / "audit")]):
            main([*command, "--cfg", str(tmp_path / "teacher.yaml"), *common, "--opts", *words(own)])
        taught = {"DISTILL.TEACHER": (probe := output / "teacher/default/ckpt_best.pth"), "TRAIN.EPOCHS": 1}
        taught |= {"DISTILL.TARGET": ["logits", "patches"], "DISTILL.TEACHER_LOGITS_PATH": output / "store"}
        for command in ("save-logits", "check-logits"):
            train(small_set, output, taught, own, flags=[command])
        to = ["--to", str(output / "maps.npz"), "--opts", *words(own)]
        main(["embed", str(small_set / "val"), "--resume", str(probe), "--patches", *to])
        maps.append(np.load(output / "maps.npz")["patches"])
    np.testing.assert_allclose(*maps, atol=0.15)
