"""`load` and its `Predictor`, against timm and against the commands."""

import csv
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from helpers.configs import NAFLEX, RESNET, tiny_config
from helpers.images import picture, write_folders
from helpers.processes import launch
from helpers.runs import metrics
from vitkiln import VitkilnError, engine
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.main import main


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"), train=8, val=4, suffix=".png")


def trained(data, output, model):
    settings = {"OUTPUT": output, "DATA.MEAN_AND_STD_TYPE": "clip", "TRAIN.BASE_LR": 1, "TRAIN.EPOCHS": 1}
    return engine.train(tiny_config(data, model, settings))


@pytest.fixture(scope="module")
def result(data, tmp_path_factory):
    return trained(data, tmp_path_factory.mktemp("out"), RESNET)


@pytest.fixture(scope="module")
def grey_naflex(data, tmp_path_factory):
    return trained(data, tmp_path_factory.mktemp("out"), NAFLEX | {"DATA.IN_CHANS": 1, "MODEL.NAFLEXVIT.DEPTH": 1})


@pytest.mark.parametrize("run", ["result", "grey_naflex"])
def test_paths_pil_images_and_arrays_give_the_rows_of_the_commands(run, data, tmp_path, request):
    result = request.getfixturevalue(run)
    predictor, files = engine.load(result.folder), sorted(data.glob("val/*/*"))
    expected = predictor.predict(files)
    assert (predictor.classes, expected.shape, expected.dtype) == (["ant", "bee", "cat"], (12, 3), np.float32)
    assert expected.std(0).min() > 1e-4 and predictor.names(data / "val") == list(map(str, files))
    arrays = [np.array(Image.open(file)) for file in files]
    tensors = [torch.from_numpy(array).permute(2, 0, 1) for array in arrays]
    for images in (data / "val", map(Image.open, files), arrays, tensors):
        np.testing.assert_allclose(predictor.predict(images), expected, atol=1e-6)
    for image in (str(files[5]), Image.open(files[5]), arrays[5], arrays[5][None]):
        np.testing.assert_allclose(predictor.predict(image), expected[5:6], atol=1e-5)

    weights = ["--resume", str(result.folder / "ckpt_best.pth"), str(data / "val"), "--to"]
    main(["predict", *weights, str(tmp_path / "rows.csv")])
    rows = sorted(csv.DictReader((tmp_path / "rows.csv").open()), key=lambda row: (row["file"], row["class"]))
    np.testing.assert_allclose([float(row["probability"]) for row in rows], expected.ravel(), atol=1e-6)
    main(["embed", *weights, str(tmp_path / "rows.npz")])
    np.testing.assert_array_equal(predictor.embed(files), np.load(tmp_path / "rows.npz")["embeddings"])
    np.testing.assert_array_equal(predictor.predict(files), expected)


@pytest.mark.parametrize(
    ("run", "name"), [("result", "exported"), ("grey_naflex", "exported"), ("grey_naflex", "model.onnx")]
)
def test_an_export_needs_no_config(run, name, data, tmp_path, request):
    result = request.getfixturevalue(run)
    main(["export", "--resume", str(result.folder), "--to", str(tmp_path / name)])
    original, exported = engine.load(result.folder), engine.load(tmp_path / name)
    assert exported.classes == original.classes
    np.testing.assert_allclose(exported.predict(data / "val"), original.predict(data / "val"), atol=1e-5)
    assert exported.evaluate(data) == pytest.approx(result.best_metrics, abs=1e-4)
    assert original.evaluate() == result.best_metrics


def test_a_model_by_name_gives_timms_probabilities(photos):
    files = sorted(photos.glob("val/*/*"))[:3]
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files])).softmax(1)
    predictor = engine.load("resnet18.a1_in1k", ["ONLY_CPU", True])
    np.testing.assert_allclose(predictor.predict(files), expected.detach(), atol=0.03)
    assert predictor.classes[0] == "n01440764"


def test_a_turned_photo_gives_the_same_as_a_file_and_as_a_pil_image(result, tmp_path):
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(picture(0, 60, 90)).save(tmp_path / "turned.jpg", exif=exif, quality=100, subsampling=0)
    rows = engine.load(result.folder).embed(
        [tmp_path / "turned.jpg", Image.open(tmp_path / "turned.jpg"), picture(0, 60, 90)]
    )
    assert np.abs(rows[0] - rows[1]).max() < np.abs(rows[0] - rows[2]).max() / 10


def test_evaluate_keeps_the_holdout_of_the_runs_own_data_and_no_other(data, tmp_path):
    result = engine.train(tiny_config(data / "train", {"OUTPUT": tmp_path, "DATA.VAL_HOLDOUT": 0.3}))
    predictor = engine.load(result.folder / "ckpt_epoch_1.pth")
    assert predictor.evaluate(data / "train") == result.metrics and result.metrics["samples"] < 12
    assert predictor.evaluate(data / "val")["samples"] == 12
    assert len(metrics(tmp_path, "val")) == 2  # It writes nothing.


def test_under_torchrun_each_rank_predicts_its_own_images(result, data, tmp_path):
    launch(result.folder, data / "val", tmp_path, ranks=2, script="tests/helpers/programs/predict_on_ranks.py")
    expected = engine.load(result.folder).predict(data / "val")
    for rank in (0, 1):
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), expected[rank::2], atol=1e-5)


@pytest.mark.parametrize(
    ("images", "message"),
    [([], "no images"), ("gone.jpg", "There is no gone.jpg"), (np.zeros((8, 8, 3)), "image 0.*uint8.*float64")],
)
def test_bad_images_are_named(result, images, message):
    with pytest.raises(VitkilnError, match=message):
        engine.load(result.folder).predict(images)


def test_weights_that_say_too_little_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_classes": 3}))
    (tmp_path / "other.onnx").write_text("no")
    cases = {tmp_path: "Give the config", "a/b": "transformers:a/b", tmp_path / "other.onnx": "Cannot read"}
    for weights, message in cases.items():
        with pytest.raises(VitkilnError, match=message):
            engine.load(weights)


def test_the_result_tells_the_last_epoch_from_the_best_also_after_a_resume(data, tmp_path, monkeypatch):
    scores = [10.0, 30.0, 20.0, 20.0]
    monkeypatch.setattr(
        "vitkiln.engine.training.loop.evaluate", lambda *_, **__: Evaluation({"acc1": scores.pop(0)}, {})
    )
    for _ in range(2):
        result = engine.train(tiny_config(data, {"OUTPUT": tmp_path, "TRAIN.EPOCHS": 3}))
        assert (result.epoch, result.metrics) == (2, {"acc1": 20})
        assert (result.best_epoch, result.best_metrics, result.best) == (1, {"acc1": 30}, 30)
    assert "last epoch, 2" in repr(result)
