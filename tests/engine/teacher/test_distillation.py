"""A student sees what its teacher saw, and learns the same from a store as online."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml

from helpers.configs import NAFLEX, tiny_config
from helpers.images import unpatch, write_folders
from helpers.runs import checkpoint, metrics
from helpers.teachers import TEACHER, Project, write_teacher
from vitkiln.data import DataError, Normalisation, build_loader
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.store.records import TopKFormat, record_checks
from vitkiln.engine.tasks.classification import Distillation
from vitkiln.models.classes import SelectClasses


def mismatch(project):
    """For each record: how far the teacher, shown the NaFlex student's pixels, is from its stored output."""
    settings = {**NAFLEX, "DATA.NAFLEX.TRAIN_SEQ_LENS": [100], "DATA.BATCH_SIZE": 2, "SEED": 3, "AUG.REMODE": "const"}
    own, theirs = Normalisation.named(), Normalisation.named("clip")
    gaps = []
    for batch in project.loader(settings):
        for slot, stored in enumerate(batch.teacher_logits):
            pixels = unpatch(batch.samples, slot, 8) * torch.tensor(own.std) + torch.tensor(own.mean)
            pixels = ((pixels - torch.tensor(theirs.mean)) / torch.tensor(theirs.std)).permute(2, 0, 1)
            logits = project.model(F.interpolate(pixels[None], (64, 64), mode="bilinear", antialias=True))[0]
            gaps.append((logits.log_softmax(0) - stored).abs().max().item())
    return np.array(gaps)


def test_a_naflex_student_sees_what_the_teacher_saw_and_a_shift_would_show(saved):
    shutil.rmtree(saved.store)
    saved.save({"AUG.REMODE": "const"})
    aligned = mismatch(saved)
    assert len(aligned) == 22
    assert aligned.max() < 0.6

    path = saved.store / "epoch_0.logits"
    records = np.fromfile(path, TopKFormat(3, 3).dtype)
    shifted = np.roll(records, 1)
    shifted.tofile(path)
    with pytest.raises(DataError, match="damaged at record 0"):
        mismatch(saved)
    # With the checks made to pass, only the comparison of contents is left to notice.
    shifted["image_check"] = records["image_check"]
    shifted["check"] = record_checks(shifted, 0, np.arange(22))
    shifted.tofile(path)
    assert np.median(mismatch(saved)) > 2 * 0.6
    with pytest.raises(SystemExit, match="does not match this teacher"):
        saved.run("check-logits", {"AUG.REMODE": "const"})


def test_online_renderings_show_the_same_content(small_set):
    config = tiny_config(small_set, NAFLEX, {"DATA.NAFLEX.TRAIN_SEQ_LENS": [100], "AUG.REMODE": "rand"})
    for batch in build_loader(config, teacher=tiny_config(small_set, {"DATA.IMG_SIZE": 64}))[2]:
        student = torch.stack(
            [F.adaptive_avg_pool2d(unpatch(batch.samples, slot, 8).permute(2, 0, 1), 8) for slot in range(8)]
        )
        teacher = F.adaptive_avg_pool2d(batch.teacher_samples, 8)
        assert (student - teacher).abs().mean((1, 2, 3)).max() < 0.06
        assert (student - teacher.roll(2, 0)).abs().mean((1, 2, 3)).min() > 0.15


def test_stored_and_online_teachers_train_the_same_student(saved):
    settings = NAFLEX, {"AUG.MIXUP_MODE": "pair", "TRAIN.OPTIMIZER.NAME": "sgd", "DISTILL.HARD_LABEL_WEIGHT": 0.2}
    saved.run("train", *settings, {"DISTILL.TEACHER_LOGITS_PATH": "none"}, output="online")
    printed = saved.run("train", *settings, {"DISTILL.TEACHER": saved.folder / "gone.yaml"}, output="stored")
    online, stored = (metrics(saved.folder / name, "train") for name in ("online", "stored"))
    assert [line["loss"] for line in stored] == pytest.approx([line["loss"] for line in online], abs=3e-3)
    assert [line["teacher_acc1"] for line in stored] == [line["teacher_acc1"] for line in online]
    weights = [checkpoint(saved.folder / name, "ckpt_epoch_1.pth")["model"] for name in ("online", "stored")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert (
        metrics(saved.folder / "stored", "val")[0]["teacher_acc1"]
        == metrics(saved.folder / "online", "val")[0]["teacher_acc1"]
    )
    assert "of the teacher" in printed


def test_a_student_never_becomes_its_own_teacher(saved):
    own = tiny_config("unused", {"DATA.IMG_SIZE": 64, "MODEL.PRETRAINED": saved.folder / "teacher.pth"})
    published = {name: keys for name, keys in yaml.safe_load(own.dump()).items() if name not in ("TRAIN", "AUG")}
    (saved.folder / "teacher.yaml").write_text(yaml.safe_dump(published))
    for epochs in (1, 2):
        printed = saved.run("train", {"DISTILL.TEACHER_LOGITS_PATH": "none", "TRAIN.EPOCHS": epochs})
        assert f"The teacher: {saved.folder / 'teacher.pth'}" in printed


def test_a_run_resumes_with_its_store_moved_but_not_with_another_teachers(saved):
    saved.run("train", {"TRAIN.EPOCHS": 1})
    write_teacher(saved.folder, ["ant", "bee", "cat"], seed=1)
    teacher = {"DISTILL.TEACHER_WEIGHTS": saved.folder / "teacher.pth"}
    other = {"DISTILL.TEACHER_LOGITS_PATH": saved.folder / "other"}
    saved.save(teacher, other)
    with pytest.raises(SystemExit, match=r"the teacher's weights: \w{16} in the checkpoint, \w{16} in this config"):
        saved.run("train", other)
    saved.run("train", {"DISTILL.TEACHER_LOGITS_PATH": saved.store.rename(saved.folder / "renamed")})
    assert len(metrics(saved.folder / "out", "val")) == 2


def test_a_22k_teacher_is_mapped_by_wnid(tmp_path):
    wide, narrow = imagenet_wnids("imagenet-22k"), imagenet_wnids()
    write_folders(tmp_path / "data", classes=narrow[:2])
    model = write_teacher(tmp_path, wide)
    project = Project(tmp_path, model)
    project.save({"TRAIN.EPOCHS": 1})
    batch = next(iter(project.loader(TEACHER, {"TRAIN.EPOCHS": 1})))
    logits = model(batch.samples)
    for slot, row in enumerate(batch.teacher_logits):
        scores = {wnid: logits[slot, wide.index(wnid)] for wnid in (narrow[label] for label in row.topk(5).indices)}
        assert max(scores.values()) == logits[slot, np.isin(wide, narrow)].max()
    assert SelectClasses(model, wide, narrow)(batch.samples).softmax(1)[:, 850].max() == 0


def test_the_loss_at_a_temperature_by_hand():
    """At temperature 2 the teacher's odds of 9 to 1 become 3 to 1, against a student at 1 to 1."""
    batch = SimpleNamespace(
        has_label=None,
        samples=torch.zeros(1, 2),
        targets=torch.tensor([1]),
        weights=None,
        num_classes=2,
        labelled=True,
        label_smoothing=0.0,
        teacher_logits=torch.tensor([[0.9, 0.1]]).log(),
    )
    config = tiny_config("unused", {"DISTILL.TEMPERATURE": 2, "DISTILL.HARD_LABEL_WEIGHT": 0.25})
    sums = Distillation(config).train_step(torch.nn.Identity(), batch)
    kl = 0.75 * np.log(1.5) + 0.25 * np.log(0.5)
    assert sums["loss"].item() == pytest.approx(0.75 * 4 * kl + 0.25 * np.log(2))
    assert sums["teacher_acc1"] == 0
