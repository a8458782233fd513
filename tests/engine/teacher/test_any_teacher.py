"""Ensembles, unlabelled images and embeddings, stored and online."""

import shutil
import tarfile

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from sklearn.neighbors import KNeighborsClassifier

from helpers import layouts
from helpers.configs import NAFLEX, RESNET, SGD, tiny_config
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.config import load_config
from vitkiln.data.build import build_loader
from vitkiln.data.resolve import open_for_training
from vitkiln.engine.tasks.build import build_knn_task
from vitkiln.engine.teacher.members import teacher_configs
from vitkiln.main import main
from vitkiln.models.spec import ModelSpec

CLASSES = ["ant", "bee", "cat", "dog"]
EMBEDDING = {"DISTILL.TARGET": "embedding"}


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """Two configs. The second has another size, normalisation and order of classes."""
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    write_teacher(first, CLASSES)
    write_teacher(second, CLASSES[::-1], seed=1)
    other = "BASE: teacher.yaml\nDATA: {IMG_SIZE: 32, MEAN_AND_STD_TYPE: inception}"
    (second / "other.yaml").write_text(other)
    return str(first / "teacher.yaml"), str(second / "other.yaml")


@pytest.fixture(scope="module")
def flat(small_set, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unlabelled") / "photos"
    folder.mkdir()
    for file in sorted(small_set.glob("train/*/*"))[::2]:
        shutil.copy(file, folder)
    return folder


def stored(teacher, folder):
    return {"DISTILL.TEACHER": teacher, "DISTILL.TEACHER_LOGITS_PATH": folder, "TRAIN.EPOCHS": 1}


def stored_outputs(data, settings, field="teacher_logits"):
    return torch.cat([getattr(batch, field) for batch in build_loader(tiny_config(data, settings))[2]])


def test_an_ensemble_stores_the_weighted_mean_of_its_members(teachers, small_set, tmp_path):
    mixed = stored(list(teachers), tmp_path / "both") | {"DISTILL.ENSEMBLE_WEIGHTS": [3, 1]}
    stores = [stored(teachers[0], tmp_path / "first"), stored(teachers[1], tmp_path / "second"), mixed]
    for settings in stores:
        main(["save-logits", *run_args(small_set, tmp_path, settings)])
    first, second, both = (stored_outputs(small_set, settings).exp() for settings in stores)
    assert (first - second).abs().mean() > 0.05
    assert_same(both, 0.75 * first + 0.25 * second, rtol=0, atol=0.01)
    main(["check-logits", "--samples", "8", *run_args(small_set, tmp_path, mixed)])
    with pytest.raises(SystemExit, match=r"the teacher's shares: 0\.75 \+ 0\.25 in the store"):
        main(["save-logits", *run_args(small_set, tmp_path, mixed, {"DISTILL.ENSEMBLE_WEIGHTS": [1, 1]})])


@pytest.mark.parametrize("target", ["logits", "embedding"])
def test_unlabelled_images_teach_the_same_from_a_store_as_online(teachers, flat, tmp_path, target):
    teacher = list(teachers) if target == "logits" else teachers[0]
    settings = NAFLEX | SGD | stored(teacher, tmp_path / "store")
    settings |= {"DISTILL.TARGET": target, "AUG.MIXUP_MODE": "pair", "TRAIN.BASE_LR": 0.5}
    saving = run_args(flat, tmp_path / "saving", settings)
    if target == "logits":  # On two ranks, each of which gives some of the outputs for validation.
        assert "without labels" in launch("save-logits", *saving, ranks=2)
    else:
        main(["save-logits", *saving])
    main(["check-logits", *saving])
    train(flat, tmp_path / "stored", settings)
    train(flat, tmp_path / "online", settings, {"DISTILL.TEACHER_LOGITS_PATH": "none"})

    for split in ("train", "val"):
        first, second = ([line["loss"] for line in metrics(tmp_path / run, split)] for run in ("stored", "online"))
        assert first == pytest.approx(second, abs=5e-3)
    for run in ("stored", "online"):
        saved = checkpoint(tmp_path / run, "ckpt_best.pth")
        assert (saved["best"]["metric"], saved["classes"]) == ("agreement", CLASSES if target == "logits" else [])
        main(["--eval", "--resume", str(next(tmp_path.glob(f"{run}/*/*/ckpt_best.pth")))])
        trained, evaluated = metrics(tmp_path / run, "val")
        assert evaluated == pytest.approx(trained, abs=1e-4)


@pytest.mark.parametrize("shape", ["nested", "tar", "zip", "shards", "packed"])
def test_any_shape_of_unlabelled_data_gives_every_image(teachers, flat, tmp_path, shape):
    files, data = sorted(flat.iterdir()), tmp_path / "data"
    if shape == "nested":
        layouts.write(
            data, {f"{n % 2}0s/{'x/' * (n % 3)}{file.name}": file.read_bytes() for n, file in enumerate(files)}
        )
    elif shape == "shards":
        data.mkdir()
        for number in range(2):
            with tarfile.open(data / f"{number:05}.tar", "w") as archive:
                for file in files[number::2]:
                    archive.add(file, file.name)
    elif shape == "packed":
        main(["pack", "--data-path", str(flat), "--to", str(data), "--decoded", "--opts", "DATA.UNLABELLED", "true"])
    else:
        data = shutil.make_archive(str(data), shape, flat)
    config = tiny_config(data, {"DISTILL.TEACHER": teachers[0], "DATA.VAL_HOLDOUT": 0.2 * (shape in ("nested", "tar"))})
    _, train_set, val_set, _ = open_for_training(config, CLASSES)
    assert (train_set.classes, train_set.labelled, val_set.labelled) == (CLASSES, False, False)
    assert len(train_set) + len(val_set) == len(files)


def test_a_loss_that_needs_labels_refuses_unlabelled_images(teachers, flat, tmp_path):
    with pytest.raises(SystemExit, match="has no"):
        train(flat, tmp_path, {"DISTILL.TEACHER": teachers[0], "DISTILL.HARD_LABEL_WEIGHT": 0.5})
    with pytest.raises(SystemExit, match="nothing to learn"):
        train(flat, tmp_path, {"DATA.UNLABELLED": True})


def test_an_embedding_student_goes_on_to_fine_tuning_embed_and_export(teachers, small_set, tmp_path, capsys):
    settings = RESNET | EMBEDDING | stored(teachers[0], tmp_path / "store") | {"DATA.UNLABELLED": True}
    main(["save-logits", *run_args(small_set, tmp_path / "out", settings)])
    assert (tmp_path / "store/epoch_0.logits").stat().st_size == 52 * (16 + 8)
    train(small_set, tmp_path / "out", settings)
    (line,) = metrics(tmp_path / "out", "val")
    weights = str(next(tmp_path.glob("out/*/*/ckpt_best.pth")))
    launch("--eval", "--resume", weights, "--batch-size", 2, ranks=2)
    assert metrics(tmp_path / "out", "val")[1]["knn"] == line["knn"] and "teacher_knn" in line

    main(["embed", "--resume", weights, str(small_set / "val"), "--to", str(tmp_path / "own.npz")])
    main(["export", "--resume", weights, "--to", str(tmp_path / "exported")])
    main(["embed", "--cfg", f"timm:local-dir:{tmp_path / 'exported'}", str(small_set / "val"),
          "--to", str(tmp_path / "timm.npz"), "--opts", "DATA.NUM_WORKERS", "0"])  # fmt: skip
    own, timms = (np.load(tmp_path / name)["embeddings"] for name in ("own.npz", "timm.npz"))
    assert own.shape == (10, timm.create_model("test_resnet").num_features)
    np.testing.assert_allclose(own, timms, atol=1e-5)
    assert knn_accuracy(torch.from_numpy(own), torch.tensor([0] * 4 + [1] * 3 + [2] * 3)) == line["knn"]

    with pytest.raises(SystemExit, match="no classifier head"):
        main(["predict", "--resume", weights, str(small_set / "val")])
    capsys.readouterr()
    train(small_set, tmp_path / "tuned", RESNET, {"MODEL.PRETRAINED": weights, "TRAIN.EPOCHS": 1})
    assert "the head starts afresh" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"DISTILL\.TARGET: embedding in the store"):
        train(small_set, tmp_path / "other", settings, {"DISTILL.TARGET": "logits"})


def knn_accuracy(features, labels):
    return build_knn_task(tiny_config("")).metrics({"features": features, "labels": labels}, len(labels))["knn"]


def test_knn_accuracy_equals_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 5
    features = torch.randn(200, 8, generator=generator) + F.one_hot(labels, 8)
    peer = KNeighborsClassifier(10, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    expected = (peer.fit(features.numpy(), labels.numpy()).predict(None) == labels.numpy()).mean()
    assert knn_accuracy(features, labels) == pytest.approx(100 * expected)


def test_teachers_by_name_need_no_file(tmp_path):
    (tmp_path / "student.yaml").write_text(
        "DISTILL:\n  TEACHER: [timm:resnet18, 'transformers:a/b', teacher/resnet50.yaml]"
    )
    configs = teacher_configs(load_config(tmp_path / "student.yaml"))
    assert [ModelSpec.from_config(config).name for config in configs] == ["resnet18", "a/b", "resnet50.a1_in1k"]
    assert all(ModelSpec.from_config(config).is_published for config in configs)


def test_ensemble_weights_that_overflow_get_a_plain_error(teachers, small_set, tmp_path):
    with pytest.raises(SystemExit, match=r"DISTILL\.ENSEMBLE_WEIGHTS are too large"):
        train(small_set, tmp_path, {"DISTILL.TEACHER": list(teachers), "DISTILL.ENSEMBLE_WEIGHTS": [1e308, 1e308]})
