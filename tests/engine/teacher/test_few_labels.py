"""`DATA.UNLABELLED_PATH` and `DISTILL.SAVE_MISSING`."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from helpers import layouts
from helpers.configs import PLAIN, tiny_config
from helpers.images import write_folders
from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.teachers import CLASSES, write_teacher
from vitkiln.data import build_loader
from vitkiln.engine.tasks.build import build_task
from vitkiln.main import main


def write_extra(folder, count=12):
    files = {f"day{number % 2}/{number}.jpg": layouts.encoded([7, number]) for number in range(count)}
    return layouts.write(folder, files | {"more.zip": layouts.zip_bytes({"a/zipped.jpg": layouts.encoded(99)})})


@pytest.mark.parametrize("how", ["folders", "holdout", "pack"])
def test_labelled_images_and_their_copies_are_kept_out(tmp_path, how):
    data = write_folders(tmp_path / "data")
    shutil.copytree(data / "val", data / "test")
    for number, path in enumerate(data.glob("test/*/*")):
        path.write_bytes(layouts.encoded([8, number]))
    extra, settings = write_extra(tmp_path / "extra"), {}
    if how == "holdout":
        shutil.rmtree(data / "val")
        settings = {"DATA.VAL_HOLDOUT": 0.4}
    for number, path in enumerate(data.glob("*/*/*")):
        shutil.copy(path, extra / f"copy{number}.jpg")
    if how == "pack":
        main(["pack", "--data-path", str(data), "--to", str(data := tmp_path / "pack"), "--short-side", "32"])
    dataset = build_loader(tiny_config(data, settings, {"DATA.UNLABELLED_PATH": extra}))[0]
    added = [dataset.name(index) for index in range(len(dataset)) if dataset[index][1] < 0]
    assert len(added) == dataset.added_unlabelled == 13 and not any("copy" in name for name in added)
    assert dataset.classes == CLASSES and dataset.class_counts().sum() == len(dataset) - 13


def test_an_image_that_is_overwritten_with_a_validation_image_is_noticed(tmp_path):
    data, extra = write_folders(tmp_path / "data"), write_extra(tmp_path / "extra")
    config = tiny_config(data, {"DATA.UNLABELLED_PATH": extra})
    assert build_loader(config)[0].added_unlabelled == 13
    (extra / "day0/0.jpg").write_bytes(next(data.glob("val/ant/*")).read_bytes())
    assert build_loader(config)[0].added_unlabelled == 12


@pytest.mark.parametrize(
    ("kind", "mixes"), [("class", False), ("weighted", True), ("tags", True), ("numbers", False), ("numbers", True)]
)
def test_only_labelled_images_get_the_labels_loss(tmp_path, kind, mixes):
    data = write_table(tmp_path / "data") if kind == "numbers" else write_folders(tmp_path / "data", train=8)
    settings = {
        "weighted": {"TRAIN.CLASS_WEIGHTS": "balanced"},
        "tags": {"DATA.MULTI_LABEL": True},
        "numbers": REGRESSION,
    }
    config = tiny_config(
        data,
        {"DATA.UNLABELLED_PATH": write_extra(tmp_path / "extra"), "DATA.BATCH_SIZE": 32, "MODEL.LABEL_SMOOTHING": 0},
        {"DISTILL.ENABLED": True, "DISTILL.HARD_LABEL_WEIGHT": 0.3},
        PLAIN | ({"AUG.MIXUP": 1} if mixes else {}),
        settings.get(kind, {}),
    )
    train_set, val_set, loader, *_ = build_loader(config)
    batch, task = next(iter(loader)), build_task(config, train_set, val_set, torch.device("cpu"))
    logits, batch.teacher_logits = torch.randn(2, 32, len(train_set.classes))
    expected, kinds = 0, set()
    for slot, (ours, theirs) in enumerate(zip(logits, batch.teacher_logits, strict=True)):
        members = {slot: batch.mix_weights[slot], slot ^ 1: 1 - batch.mix_weights[slot]} if mixes else {slot: 1}
        is_extra = tuple("extra" in Path(train_set.name(int(batch.ids[each])).split()[-1]).parts for each in members)
        kinds.add(is_extra)
        if kind == "numbers":
            taught, loss = F.mse_loss(ours, theirs), F.mse_loss
        elif kind == "tags":
            both = (torch.distributions.Bernoulli(logits=side) for side in (theirs, ours))
            taught, loss = torch.distributions.kl_divergence(*both).mean(), F.binary_cross_entropy_with_logits
        else:
            taught, loss = F.kl_div(ours.log_softmax(0), theirs.softmax(0), reduction="sum"), F.cross_entropy
        if any(is_extra):
            expected += taught
            continue
        labels = batch.labels.float() if batch.labels.ndim == 2 else F.one_hot(batch.labels.clamp(min=0), 3).float()
        expected += 0.7 * taught + 0.3 * loss(ours, sum(share * labels[each] for each, share in members.items()))
    assert len(kinds) >= (3 if mixes else 2)
    assert_same(task.train_step(lambda _: logits, batch)["loss"], expected, rtol=1e-4, atol=0)


def test_training_saves_what_its_store_lacks(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    write_teacher(tmp_path, CLASSES)
    settings = {"DATA.UNLABELLED_PATH": write_extra(tmp_path / "extra"), "DISTILL.HARD_LABEL_WEIGHT": 0.5}
    settings |= {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DATA.DECODED_CACHE": 64}
    apart = settings | {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    train(data, tmp_path / "apart", apart, flags=["save-logits"])
    train(data, tmp_path / "apart", apart)

    saving = settings | {"DISTILL.SAVE_MISSING": True}
    train(data, tmp_path / "joined", saving, flags=["--dry-run"])
    assert not list(tmp_path.glob("joined/**/*.logits"))
    train(data, tmp_path / "joined", saving)
    weights = checkpoint(tmp_path / "apart", "ckpt_epoch_1.pth")["model"]
    assert_same(checkpoint(tmp_path / "joined", "ckpt_epoch_1.pth")["model"], weights)

    (folder,) = tmp_path.glob("joined/*/*")
    for name in ("teacher/epoch_1.logits", "ckpt_epoch_1.pth"):
        (folder / name).unlink()
    capsys.readouterr()
    train(data, tmp_path / "joined", saving)
    assert "epoch 0: already saved" in capsys.readouterr().out
    assert_same(checkpoint(tmp_path / "joined", "ckpt_epoch_1.pth")["model"], weights)

    (tmp_path / "teacher.pth").unlink()  # A complete store needs no teacher.
    (folder / "ckpt_epoch_1.pth").unlink()
    main(["--resume", str(folder / "ckpt_epoch_0.pth")])
    assert_same(checkpoint(tmp_path / "joined", "ckpt_epoch_1.pth")["model"], weights)

    write_teacher(tmp_path, CLASSES)
    launch(*run_args(data, tmp_path / "two", saving, {"DATA.BATCH_SIZE": 4}), ranks=2)
    assert len(metrics(tmp_path / "two", "val")) == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "without a teacher"),
        ({"DISTILL.SAVE_MISSING": True}, "needs a teacher"),
        ({"DATA.UNLABELLED_PATH": "nowhere"}, "there is no"),
        ({"DATA.SAMPLING": "balanced"}, "have no class"),
    ],
)
def test_what_cannot_work_is_refused(small_set, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        train(small_set, tmp_path, {"DATA.UNLABELLED_PATH": write_extra(tmp_path / "extra")}, settings)


@pytest.mark.parametrize("folder", ["test", "test/dog"])
def test_a_test_split_that_cannot_be_scored_is_kept_out_too(tmp_path, folder):
    data = write_folders(tmp_path / "data")
    layouts.write(data, {f"{folder}/{number}.jpg": layouts.encoded([8, number]) for number in range(3)})
    write_extra(tmp_path / "extra")
    assert build_loader(tiny_config(data, {"DATA.UNLABELLED_PATH": tmp_path}))[0].added_unlabelled == 13


def test_other_images_of_a_validation_group_are_kept_out(tmp_path):
    names = ["ant_000", "ant_100", "bee_101", "new_7"]  # Validation has the second and the third.
    extra = layouts.write(
        tmp_path / "extra",
        {f"{name}.png": layouts.encoded([6, len(name), ord(name[0]), ord(name[4])]) for name in names},
    )
    settings = {"DATA.UNLABELLED_PATH": extra, "DATA.GROUP_PATTERN": r"([a-z]+_\d+)\."}
    dataset = build_loader(tiny_config(write_folders(tmp_path / "data"), settings))[0]
    assert [Path(dataset.name(index)).stem for index in range(12, len(dataset))] == ["ant_000", "new_7"]
