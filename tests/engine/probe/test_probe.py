"""`probe`, against scikit-learn and against `--eval`."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge

from helpers.configs import NAFLEX, RESNET
from helpers.images import write_folders
from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.engine import Regression, Task, load
from vitkiln.engine.checkpoint.files import write_checkpoint
from vitkiln.engine.probe import fitting
from vitkiln.main import main


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Two penalties to choose from, and no reports. Other tests cover the search and those."""
    monkeypatch.setattr(fitting, "_PENALTIES", [1e-2, 1e-3])
    for task in (Task, Regression):
        monkeypatch.setattr(task, "write_report", lambda *_: None)


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Each class is a little richer in one colour."""
    root = write_folders(tmp_path_factory.mktemp("tinted"), train=(12, 6, 6), val=2)
    for path in root.glob("*/*/*"):
        tint = 25 * np.eye(3)[["ant", "bee", "cat"].index(path.parent.name)]
        Image.fromarray((np.array(Image.open(path)) + tint).clip(0, 255).astype(np.uint8)).save(path)
    return root


@pytest.fixture
def data(tinted, tmp_path):
    return shutil.copytree(tinted, tmp_path / "data")


def probe(root, output, *settings, flags=()):
    train(root, output, *settings, flags=["probe", *flags])
    (path,) = output.glob("*/*/ckpt_best.pth")
    return path


def scaled_features(predictor, files):
    features = predictor.embed(files).astype(np.float64)
    features -= features.mean(0)
    return features / np.sqrt(np.square(features).mean())


@pytest.mark.parametrize("weights", [None, "balanced"])
def test_the_head_is_scikit_learns(data, tmp_path, weights):
    predictor = load(probe(data, tmp_path / "out", {"TRAIN.CLASS_WEIGHTS": weights}))
    files, penalty = sorted(data.glob("train/*/*")), checkpoint(tmp_path / "out", "ckpt_best.pth")["probe"]["penalty"]
    features = scaled_features(predictor, files)
    theirs = LogisticRegression(C=1 / (penalty * len(files)), class_weight=weights, tol=1e-8, max_iter=1000)
    theirs.fit(features, [file.parent.name for file in files])
    assert theirs.predict_proba(features).std(0).min() > 0.1
    np.testing.assert_allclose(predictor.predict(files), theirs.predict_proba(features), atol=0.01)


def test_tags_are_scikit_learns(data, tmp_path):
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


def test_numbers_are_scikit_learns_and_in_the_units_of_their_own_data(tmp_path):
    data = write_table(tmp_path / "data")
    path = probe(data, tmp_path / "out", REGRESSION)
    predictor, weights = load(path), torch.load(path)
    files = [data / f"train/{n}.png" for n in range(32)]
    values = np.loadtxt(data / "train.csv", delimiter=",", skiprows=1, usecols=(1, 2))
    features = scaled_features(predictor, files)
    theirs = Ridge(alpha=weights["probe"]["penalty"] * len(files)).fit(features, values).predict(features)
    assert (np.abs(predictor.predict(files) - theirs) / values.std(0)).max() < 0.03
    r2 = predictor.evaluate()["r2"]
    assert r2 > 0.95 and metrics(tmp_path / "out", "val")[0]["r2"] == pytest.approx(r2, abs=1e-4)

    weights["model"]["vitkiln_output_std"] = 1000 * weights["model"]["vitkiln_output_std"]
    write_checkpoint(tmp_path / "grams.pth", weights)
    again = probe(data, tmp_path / "again", REGRESSION, {"MODEL.PRETRAINED": tmp_path / "grams.pth"})
    assert_same(torch.load(again)["model"], torch.load(path)["model"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        NAFLEX,
        RESNET | {"DATA.ASPECT_BUCKETS": [0.75, 1.5], "DATA.VAL_HOLDOUT": 0.3},
        {"MODEL.FACTORY": "helpers.programs.own_code:linear"},
    ],
    ids=["naflex", "buckets", "factory"],
)
def test_the_result_is_an_ordinary_checkpoint(data, tmp_path, settings):
    out = tmp_path / "out"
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


def test_a_training_run_is_a_backbone_and_is_never_replaced(data, tmp_path):
    train(data, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    (best,) = tmp_path.glob("out/*/*/ckpt_best.pth")
    before = best.read_bytes()
    with pytest.raises(SystemExit, match=r"holds a training run.*--tag probe"):
        main(["probe", "--resume", str(best)])
    main(["probe", "--resume", str(best), "--tag", "probe"])
    assert best.read_bytes() == before
    trained, probed = (torch.load(best.parents[1] / tag / best.name)["model"] for tag in ("default", "probe"))
    assert [name for name in trained if not trained[name].equal(probed[name])] == ["head.weight", "head.bias"]


def test_two_ranks_give_what_one_does_and_tolerate_bad_images(data, tmp_path, monkeypatch):
    monkeypatch.undo()  # The ranks search all penalties.
    tolerant = {"DATA.MAX_BAD_IMAGES": 1}
    (data / "train/ant/broken.jpg").write_bytes(b"not an image")
    with pytest.raises(SystemExit, match=r"broken\.jpg"):
        probe(data, tmp_path / "one")
    probe(data, tmp_path / "one", tolerant)
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "empty cache"))
    launch("probe", *run_args(data, tmp_path / "two", tolerant), ranks=2)
    assert metrics(tmp_path / "two", "val") == [pytest.approx(metrics(tmp_path / "one", "val")[0], abs=1e-2)]
    assert checkpoint(tmp_path / "two", "ckpt_best.pth")["probe"]["images"] == 24
