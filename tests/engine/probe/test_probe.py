"""`probe`, against scikit-learn and against `--eval`."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn
from torchvision.models import squeezenet1_1

from helpers.configs import NAFLEX, RESNET
from helpers.images import picture, write_folders
from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.engine import load
from vitkiln.engine.checkpoint.files import write_checkpoint
from vitkiln.engine.probe import fitting
from vitkiln.main import main
from vitkiln.models.linear_head import copy_of_head, head_inputs, write_head
from vitkiln.utils.errors import ModelError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))


def write_tinted(root, train=(20, 10, 6)):
    """Each class is a little richer in one colour."""
    for path in write_folders(root, train=train, val=5).glob("*/*/*"):
        tint = 25 * np.eye(3)[["ant", "bee", "cat"].index(path.parent.name)]
        Image.fromarray((np.array(Image.open(path)) + tint).clip(0, 255).astype(np.uint8)).save(path)
    return root


def probe(root, output, *settings, flags=()):
    train(root, output, *settings, flags=["probe", *flags])
    (path,) = output.glob("*/*/ckpt_best.pth")
    return path


def scaled_features(predictor, files):
    features = predictor.embed(files).astype(np.float64)
    features -= features.mean(0)
    return features / np.sqrt(np.square(features).mean())


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_the_head_is_scikit_learns(tmp_path, weights):
    data = write_tinted(tmp_path / "data")
    predictor = load(probe(data, tmp_path / "out", {"TRAIN.CLASS_WEIGHTS": weights}))
    files, penalty = sorted(data.glob("train/*/*")), checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"]
    features = scaled_features(predictor, files)
    theirs = LogisticRegression(C=1 / (penalty * len(files)), class_weight=weights, tol=1e-8, max_iter=1000)
    theirs.fit(features, [file.parent.name for file in files])
    assert theirs.predict_proba(features).std(0).min() > 0.1
    np.testing.assert_allclose(predictor.predict(files), theirs.predict_proba(features), atol=0.01)


def test_tags_are_scikit_learns(tmp_path):
    data = write_tinted(tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "cat").rename(data / split / "ant,cat")
    predictor = load(probe(data, tmp_path / "out", {"DATA.MULTI_LABEL": True}))
    files, penalty = sorted(data.glob("train/*/*")), checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"]
    features, ours = scaled_features(predictor, files), predictor.predict(files)
    for column, tag in enumerate(predictor.classes):
        theirs = LogisticRegression(C=1 / (3 * penalty * len(files)), tol=1e-8, max_iter=1000)
        theirs.fit(features, [tag in file.parent.name for file in files])
        np.testing.assert_allclose(ours[:, column], theirs.predict_proba(features)[:, 1], atol=0.01)
    assert metrics(tmp_path / "out", "val") == [
        pytest.approx({"split": "val", "epoch": 0, "step": 0} | predictor.evaluate())
    ]


def test_numbers_are_scikit_learns_and_in_the_users_units(tmp_path):
    data = write_table(tmp_path / "data")
    predictor = load(probe(data, tmp_path / "out", REGRESSION))
    files, values = (
        [data / f"train/{n}.png" for n in range(32)],
        np.loadtxt(data / "train.csv", delimiter=",", skiprows=1, usecols=(1, 2)),
    )
    features, penalty = (
        scaled_features(predictor, files),
        checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"],
    )
    theirs = Ridge(alpha=penalty * len(files)).fit(features, values).predict(features)
    assert (np.abs(predictor.predict(files) - theirs) / values.std(0)).max() < 0.03
    assert metrics(tmp_path / "out", "val")[0]["r2"] == pytest.approx(predictor.evaluate()["r2"], abs=1e-4)
    assert predictor.evaluate()["r2"] > 0.95


def test_only_new_images_are_run(tmp_path, capsys):
    data = write_tinted(tmp_path / "data")

    def ran(*settings):
        capsys.readouterr()
        probe(data, tmp_path / "out", {"MODEL.PRETRAINED": tmp_path / "teacher.pth"}, *settings)
        return [int(line.split()[-3]) for line in capsys.readouterr().out.splitlines() if line.endswith("to run")]

    write_teacher(tmp_path, "xy")
    assert ran() == [15, 36]
    (data / "train/dog").mkdir()
    for path in sorted(data.glob("train/ant/*"))[:10]:
        path.rename(data / "train/dog" / f"renamed_{path.name}")
    assert ran() == [0, 0]
    Image.fromarray(picture(1)).save(data / "train/bee/new.png")
    Image.fromarray(picture(2)).save(data / "train/cat/cat_000.jpg")
    assert ran() == [0, 2]
    assert len(metrics(tmp_path / "out", "val")) == 1
    from_cache = checkpoint(tmp_path / "out", "ckpt_best.pth")["model"]

    for path in (tmp_path / "cache").glob("features-*/*.npz"):
        path.write_bytes(path.read_bytes()[:-300])
    assert ran() == [15, 37]
    assert_same(checkpoint(tmp_path / "out", "ckpt_best.pth")["model"], from_cache, rtol=0.05, atol=0.5)
    for change in (
        {"TEST.CROP": False},
        {"DATA.MEAN_AND_STD_TYPE": "clip"},
        {"MODEL.TIMM.ARGS.act_layer": "relu"},
    ):
        assert ran(change) == [15, 37], change
    write_teacher(tmp_path, "xy", seed=1)
    assert ran() == [15, 37]


@pytest.mark.parametrize(
    "settings",
    [
        NAFLEX,
        RESNET | {"DATA.ASPECT_BUCKETS": [0.75, 1.5], "DATA.VAL_HOLDOUT": 0.3},
        {"MODEL.FACTORY": "helpers.programs.own_code:linear"},
    ],
    ids=["naflex", "buckets", "factory"],
)
def test_the_result_is_an_ordinary_checkpoint(tmp_path, settings):
    data, out = write_tinted(tmp_path / "data"), tmp_path / "out"
    path = probe(data, out, settings)
    train(data, out, settings, flags=["--eval"])
    own, evaluated = metrics(out, "val")
    assert evaluated == pytest.approx(own, abs=1e-3)
    if settings is not NAFLEX:
        return
    main(["export", "--resume", str(path), "--to", str(tmp_path / "export")])
    assert load(tmp_path / "export").evaluate(data)["loss"] == pytest.approx(own["loss"], abs=1e-3)
    train(data, tmp_path / "student", {"DISTILL.TEACHER": path, "TRAIN.EPOCHS": 1})
    assert metrics(tmp_path / "student", "val")[0]["teacher_acc1"] == own["acc1"]
    still = {"TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 0, "TRAIN.WARMUP_LR": 0, "TRAIN.MIN_LR": 0}
    train(data, tmp_path / "tuned", settings, still, flags=["--pretrained", str(path)])
    assert metrics(tmp_path / "tuned", "val")[0]["loss"] == pytest.approx(own["loss"], abs=1e-3)


def test_a_training_run_is_a_backbone_and_is_never_replaced(tmp_path):
    data = write_tinted(tmp_path / "data")
    train(data, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    (best,) = tmp_path.glob("out/*/*/ckpt_best.pth")
    before = best.read_bytes()
    with pytest.raises(SystemExit, match=r"holds a training run.*--tag probe"):
        main(["probe", "--resume", str(best)])
    main(["probe", "--resume", str(best), "--tag", "probe"])
    assert best.read_bytes() == before
    trained, probed = (torch.load(best.parents[1] / tag / best.name)["model"] for tag in ("default", "probe"))
    assert [name for name in trained if not trained[name].equal(probed[name])] == ["head.weight", "head.bias"]


def test_two_ranks_give_what_one_does_and_tolerate_bad_images(tmp_path):
    data, tolerant = write_tinted(tmp_path / "data"), {"DATA.MAX_BAD_IMAGES": 1}
    (data / "train/ant/broken.jpg").write_bytes(b"not an image")
    with pytest.raises(SystemExit, match=r"broken\.jpg"):
        probe(data, tmp_path / "one")
    probe(data, tmp_path / "one", tolerant)
    shutil.rmtree(tmp_path / "cache")
    launch("probe", *run_args(data, tmp_path / "two", tolerant), ranks=2)
    assert metrics(tmp_path / "two", "val") == [pytest.approx(metrics(tmp_path / "one", "val")[0], abs=1e-2)]
    assert checkpoint(tmp_path / "two", "ckpt_best.pth")["probe"]["images"] == 36


def test_a_large_set_is_sampled_with_its_rare_classes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fitting, "MAX_IMAGES", 26)
    data = write_tinted(tmp_path / "data", train=(100, 30, 1))
    predictor = load(probe(data, tmp_path / "out"))
    assert "a sample of 26 of the 131 training images" in capsys.readouterr().out
    assert predictor.predict(data / "train/cat")[0, 2] > 1 / 26


def test_folds_keep_groups_whole(tmp_path):
    """Each group is one picture with a label of its own, which only a leak could predict."""
    for number in range(120):
        group = number // 6
        (folder := tmp_path / "data/train" / "ab"[group % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(group)).save(folder / f"g{group}_{number}.jpg", quality=80 + number % 6)
    write_folders(tmp_path / "data", train=0, classes="ab")
    penalties = []
    for settings in ({}, {"DATA.GROUP_PATTERN": r"(g\d+)_"}):
        probe(tmp_path / "data", tmp_path / "out", settings)
        penalties.append(checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"])
    assert penalties[1] > 100 * penalties[0]


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s", "squeezed"])
def test_unusual_heads_are_fitted_as_they_run(name):
    torch.manual_seed(0)
    images = torch.randn(2, 3, 224, 224)
    if name == "squeezed":  # It has a ReLU after its head.
        with pytest.raises(ModelError, match=r"TRAIN\.FREEZE"):
            head_inputs(squeezenet1_1(num_classes=7).eval(), images, 7)
        return
    model = timm.create_model(name, num_classes=7, **({"depth": 1} if "deit" in name else {})).eval()
    head = copy_of_head(model, 7)
    nn.init.normal_(head.weight)
    write_head(model, head)
    assert_same(head(head_inputs(model, images, 7)), model(images), rtol=1e-3, atol=1e-3)


def test_a_setting_that_changes_no_weight_still_changes_the_features(tmp_path, capsys):
    data = write_tinted(tmp_path / "data")
    first = probe(data, tmp_path / "first")
    capsys.readouterr()
    probe(data, tmp_path / "same", {"MODEL.PRETRAINED": first})
    assert "36 are in the cache" in capsys.readouterr().out
    probe(data, tmp_path / "other", {"MODEL.PRETRAINED": first, "MODEL.NAFLEXVIT.NUM_HEADS": 4})
    assert "0 are in the cache, 36 to run" in capsys.readouterr().out
    assert load(tmp_path / "other/naflexvit/default").classes == ["ant", "bee", "cat"]


def test_copies_of_an_image_share_a_fold(tmp_path):
    data = write_folders(tmp_path / "data", train=12)  # Nothing can be learned, so the penalty should be strong.
    for path in list(data.glob("train/*/*")):
        for copy in "ab":
            shutil.copy(path, path.with_name(f"{copy}_{path.name}"))
    probe(data, tmp_path / "out", {"MODEL.NAFLEXVIT.EMBED_DIM": 64})
    assert checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"] >= 1


def test_a_new_head_has_the_units_of_its_own_data(tmp_path):
    data = write_table(tmp_path / "data")
    weights = torch.load(path := probe(data, tmp_path / "first", REGRESSION))
    weights["model"]["vitkiln_output_std"] = 1000 * weights["model"]["vitkiln_output_std"]
    write_checkpoint(tmp_path / "grams.pth", weights)
    again = probe(data, tmp_path / "again", REGRESSION, {"MODEL.PRETRAINED": tmp_path / "grams.pth"})
    assert_same(torch.load(again)["model"], torch.load(path)["model"], rtol=1e-4, atol=1e-5)
