"""`export --int8`: the kinds of quantisation, and the check against the float file."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from helpers.configs import NAFLEX
from helpers.images import picture
from vitkiln.engine import load
from vitkiln.engine.export import int8
from vitkiln.engine.export.onnx import write_onnx
from vitkiln.models.onnx import OnnxModel
from vitkiln.utils.errors import RunError


@pytest.fixture
def few_images(monkeypatch):
    monkeypatch.setattr(int8, "FEWEST_IMAGES", 1)


@pytest.fixture
def float_file(resnet_onnx, tmp_path):
    return shutil.copy(resnet_onnx, tmp_path / "model.onnx")


def with_bias(bias):
    """Return a quantiser that adds `bias` to the ResNet's logits."""

    def quantiser(source, target, _):
        model = onnx.load(source)
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("fc.bias"))
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) + np.float32(bias), tensor.name)
        )
        onnx.save(model, target)

    return quantiser


def test_a_broken_file_gives_way_to_the_next_kind_or_nothing_is_written(few_images, resnet, float_file, monkeypatch):
    job, exact = int8.Int8Export(load(resnet).trained), float_file.read_bytes()
    monkeypatch.setattr(int8, "_static", with_bias([1e4, 0, 0]))
    with monkeypatch.context() as patch, pytest.raises(RunError, match="nothing was written"):
        patch.setattr(int8, "_weights_alone", with_bias([0, 1e4, 0]))
        job.quantise(float_file)
    assert float_file.read_bytes() == exact

    expected = job.outputs(float_file)
    job.quantise(float_file)
    assert float_file.stat().st_size < 0.5 * len(exact)
    torch.testing.assert_close(job.outputs(float_file), expected, atol=0.02, rtol=0)


def test_a_file_that_never_names_a_rare_class_is_refused(resnet, float_file, monkeypatch):
    job, exact = int8.Int8Export(load(resnet).trained), torch.eye(3)[[0] * 100 + [1] * 100 + [2]]
    other = torch.cat([exact[:-1], exact[:1]])
    assert job.compare([exact], [other])["agreement"] > int8.LEAST_AGREEMENT
    monkeypatch.setattr(int8, "quantisers_for", lambda _: {"weights alone": with_bias([0, 0, -1e4])})
    monkeypatch.setattr(job, "outputs", lambda path: [exact if path == float_file else other])
    with pytest.raises(RunError, match="in the mean over its classes"):
        job.quantise(float_file)


def test_few_images_are_refused_with_advice_that_works(resnet, float_file, tmp_path):
    with pytest.raises(RunError, match="100 validation images") as refusal:
        int8.Int8Export(load(resnet).trained).quantise(float_file)
    (tmp_path / "more").mkdir()
    for number in range(100):
        Image.fromarray(picture(number + 1000, 48, 48)).save(tmp_path / f"more/{number}.jpg")
    advice = str(refusal.value).partition("add --opts ")[2].replace("OTHER_PHOTOS", str(tmp_path / "more")).split()
    assert len(int8.Int8Export(load(resnet, advice).trained).outputs(float_file)[0]) == 100


def test_each_quantiser_keeps_a_transformers_outputs(small_set, probed, tmp_path):
    wide = {"MODEL.NAFLEXVIT.EMBED_DIM": 64, "MODEL.NAFLEXVIT.DEPTH": 1}
    predictor = load(probed(small_set, NAFLEX, wide))
    trained, embeddings = predictor.trained, predictor.embed(small_set / "val")
    trained.drop_head()
    with torch.no_grad():
        write_onnx(trained, source := tmp_path / "float.onnx")
    job = int8.Int8Export(trained)
    exact, quantisers = job.outputs(source), int8.quantisers_for(source)
    assert exact[0].numpy() == pytest.approx(embeddings, abs=1e-4)
    assert len(quantisers) == 3
    for name, quantiser in quantisers.items():
        quantiser(source, target := tmp_path / "int8.onnx", job.feeds)
        assert 90 < job.compare(exact, job.outputs(target))["R²"] < 100, name
        assert target.stat().st_size < 0.7 * source.stat().st_size and OnnxModel(target).metadata(), name


def test_resnet18_in_int8_on_real_photos(few_images, photos, export, openvino, tmp_path, capsys, monkeypatch):
    for name in ("LEAST_AGREEMENT", "LEAST_AGREEMENT_BY_CLASS"):  # One answer of so few is eight points.
        monkeypatch.setattr(int8, name, 75)
    for split, first in (("train", 0), ("val", 1)):
        for folder in sorted(photos.glob("val/*"))[first::25]:
            shutil.copytree(folder, tmp_path / "data" / split / folder.name)
    opts, files = {"DATA.IMG_SIZE": 96, "DATA.NUM_WORKERS": 0}, sorted(tmp_path.glob("data/val/*/*"))
    flags = ["--int8", "--with-preprocessing", "--data-path", tmp_path / "data"]
    file = export("resnet18.a1_in1k", tmp_path / "model.onnx", *flags, opts=opts)
    assert "Keeping INT8 weights and activations" in capsys.readouterr().err
    assert file.stat().st_size < 0.3 * 4 * 11_689_512

    exact, compiled = load("resnet18.a1_in1k", opts).predict(files), openvino(file.read_bytes())
    by_openvino = np.concatenate([compiled(np.array(Image.open(each).convert("RGB")))[0] for each in files])
    for outputs in (load(file, opts).predict(files), by_openvino):
        assert (outputs.argmax(1) == exact.argmax(1)).mean() >= 0.8


def test_values_are_judged_by_their_worst_column_and_embeddings_as_a_whole():
    exact = torch.tensor([[-100.0, -1.0], [100.0, 1.0]])
    other = exact * torch.tensor([1, 0.5])
    assert int8.explained_variance(exact, other, by_column=True) == {"R²": 75}
    assert int8.explained_variance(exact, other, by_column=False)["R²"] == pytest.approx(100 - 25 / 10001, abs=1e-4)


def test_agreement_forgives_near_ties_and_not_clear_answers():
    clear, close = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).repeat(76, 1), torch.tensor([[0.52, 0.48]] * 2)
    exact = torch.cat([clear, close])
    # Each of two ties has a twentieth of the usual margin. Two clear answers count in full.
    assert int8.agreement(exact, torch.cat([clear, close.flip(1)]), None)["agreement"] == pytest.approx(100 - 10 / 154)
    changed = torch.cat([exact[:2].flip(1), exact[2:]])
    assert int8.agreement(exact, changed, None)["agreement"] == pytest.approx(100 - 200 / 154)
    assert int8.agreement(exact, changed, 0.5)["agreement"] == pytest.approx(100 - 200 / 154)
    assert int8.agreement(exact, exact[:, [0, 0]] * torch.tensor([1, 0]), 0.5)["by class"] == pytest.approx(50, abs=1)
