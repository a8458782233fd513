"""Every task's training and evaluation step, under CUDA's rules without a GPU, and on a real one."""

import pytest
import torch

from helpers.combinations import KINDS, NAMES, add_images, write_data
from helpers.configs import NAFLEX, RESNET, tiny_config
from helpers.fake_gpu import ON_GPU, steps_on_fake_gpu
from helpers.runs import metrics, train
from vitkiln.engine import Classification

ALL_OUTPUTS = {"DISTILL.TARGET": ["logits", "embedding", "patches"], "DISTILL.HARD_LABEL_WEIGHT": 0.5}

# The kind of label, whether and how it is taught, and the other settings.
CASES = {
    "classes": ("classes", None, RESNET | {"TRAIN.EMA_DECAY": 0.9, "AUG.REPROB": 1}),
    "weighted classes": ("classes", None, NAFLEX | {"TRAIN.CLASS_WEIGHTS": "sqrt", "TRAIN.LOSS": "focal"}),
    "tags": ("tags", None, {"TRAIN.CLASS_WEIGHTS": "balanced", "DATA.TABLE.UNCERTAIN": "ignore"}),
    "by workers": ("classes", None, NAFLEX | {"DATA.RENDER": "workers", "AUG.REPROB": 1}),
    "filled from the cache": ("classes", None, NAFLEX | {"DATA.NAFLEX.FILL": True, "DATA.DECODED_CACHE": 48}),
    "jitter and blur": ("classes", None, {"AUG.AUTO_AUGMENT": "3a", "DATA.IMG_SIZE": 32, "DATA.IN_CHANS": 1}),
    "numbers": ("numbers", None, {"AUG.MIXUP": 1}),
    "taught tags": ("tags", "stored", {}),
    "taught numbers": ("numbers", "online", {}),
    "all outputs, online": ("classes", "online", ALL_OUTPUTS | NAFLEX),
    "all outputs, stored": ("classes", "stored", ALL_OUTPUTS | NAFLEX | {"DATA.NAFLEX.TOKEN_DROP": 0.25}),
    "embedding alone": ("classes", "stored", {"DISTILL.TARGET": "embedding"}),
    "patches alone": ("classes", "stored", RESNET | {"DISTILL.TARGET": "patches"}),
}


def settings_of(case, folder):
    kind, teaching, own = CASES[case]
    root = write_data(folder / "data", kind, "DATA.TABLE.UNCERTAIN" in own)
    data = KINDS[kind] | {"DATA.TABLE.LABEL_COLUMN": "label" if kind == "classes" else ",".join(NAMES)}
    settings = data | own
    if teaching:
        train(root, folder, data, {"MODEL.NAME": "teacher", "TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 36})
        settings["DISTILL.TEACHER"] = folder / "teacher/default/ckpt_best.pth"
        settings["DATA.UNLABELLED_PATH"] = add_images(folder / "more", range(100, 104))
    if teaching == "stored":
        settings |= {"DISTILL.TEACHER_LOGITS_PATH": folder / "store", "DISTILL.STORED_EPOCHS": 1}
        train(root, folder, settings, flags=["save-logits"])
    return root, settings


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_each_task_follows_the_cpu_on_a_real_gpu(case, tmp_path):
    root, settings = settings_of(case, tmp_path)
    for device in ("cpu", "gpu"):
        train(root, tmp_path / device, settings, {"ONLY_CPU": device == "cpu", "MODEL.DROP_PATH_RATE": 0})
    cpu, gpu = ([line["loss"] for line in metrics(tmp_path / device, "train")] for device in ("cpu", "gpu"))
    assert gpu == pytest.approx(cpu, rel=0.1, abs=0.05)


@pytest.mark.parametrize("case", CASES)
def test_each_task_steps_in_bfloat16_without_the_host(case, tmp_path, monkeypatch):
    config = tiny_config(*settings_of(case, tmp_path), ON_GPU, {"OUTPUT": tmp_path})
    assert torch.bfloat16 in steps_on_fake_gpu(config, monkeypatch)


@pytest.mark.parametrize(
    ("step", "mistake", "message"),
    [
        ("train_step", lambda labels: labels.tolist(), "_local_scalar_dense"),
        ("train_step", lambda labels: labels[0].item(), "_local_scalar_dense"),
        ("train_step", lambda labels: bool(labels[0]), "_local_scalar_dense"),
        ("train_step", lambda labels: labels.cpu(), "cpu would wait"),
        ("train_step", lambda labels: labels.to("cpu"), "to would wait"),
        ("train_step", lambda labels: f"{labels[0]}", "__format__ would wait"),
        ("train_step", lambda labels: torch.ones(3)[labels], "__getitem__ would wait"),
        ("eval_step", lambda labels: labels + torch.ones(len(labels)), "two (different )?devices"),
    ],
)
def test_a_planted_mistake_is_caught(small_set, tmp_path, monkeypatch, step, mistake, message):
    right = getattr(Classification, step)

    def careless(task, model, batch):
        mistake(batch.labels)
        return right(task, model, batch)

    monkeypatch.setattr(Classification, step, careless)
    with pytest.raises(RuntimeError, match=message):
        steps_on_fake_gpu(tiny_config(small_set, ON_GPU, {"OUTPUT": tmp_path, "DATA.BATCH_SIZE": 48}), monkeypatch)
