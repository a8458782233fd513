"""`export --with-preprocessing` and `--int8`, run as their consumers would."""

import json
import shutil
import sys

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from timm.data import create_transform

from helpers.configs import NAFLEX, RESNET, words
from helpers.images import picture, write_folders
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import train
from vitkiln.config import with_values
from vitkiln.engine import load
from vitkiln.engine.export import int8
from vitkiln.engine.export.onnx import write_onnx
from vitkiln.engine.export.preprocessing_graph import graph_text
from vitkiln.main import main
from vitkiln.models.onnx import OnnxModel

LINEAR = {"MODEL.FACTORY": "helpers.programs.own_code:linear"}


def probed(data, output, *settings):
    train(data, output, *settings, flags=["probe"])
    return next(output.glob("*/*/ckpt_best.pth"))


def export(checkpoint, to, *flags):
    main(["export", "--resume", str(checkpoint), "--to", str(to), *map(str, flags)])
    return onnxruntime.InferenceSession(to)


@pytest.fixture(scope="module")
def openvino():
    """Compiles a model's bytes in a second runtime."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub, which sends nothing.
    import openvino

    core = openvino.Core()
    return lambda model: core.compile_model(core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})


@pytest.fixture
def few_images(monkeypatch):
    monkeypatch.setattr(int8, "FEWEST_IMAGES", 1)


@pytest.fixture(scope="module")
def resnet(small_set, tmp_path_factory):
    return probed(small_set, tmp_path_factory.mktemp("resnet"), RESNET)


@pytest.mark.parametrize(
    ("mode", "pct", "interpolation"),
    [("center", 0.875, "bicubic"), ("center", 1.2, "bilinear"), ("squash", 0.9, "bicubic"), ("border", 1.0, "bicubic")],
)
def test_the_graphs_pixels_are_timms(resnet, openvino, mode, pct, interpolation):
    values = {"TEST.CROP_MODE": mode, "TEST.CROP_PCT": pct, "DATA.INTERPOLATION": interpolation, "TEST.CROP_BORDER": 2}
    graph = onnx.parser.parse_model(graph_text(with_values(load(resnet).config, values))).SerializeToString()
    session, compiled = onnxruntime.InferenceSession(graph), openvino(graph)
    theirs = create_transform(48, crop_mode=mode, crop_pct=pct, interpolation=interpolation, crop_border_pixels=2)
    for size in ((100, 161), (300, 90), (20, 31), (52, 52), (1500, 2001)):
        image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)  # Noise shows any aliasing.
        for pixels in (session.run(None, {"image": image})[0], compiled(image)[0]):
            levels = np.abs(pixels[0] - theirs(Image.fromarray(image)).numpy()) * 0.225 * 255
            assert levels.mean() < 0.4 and levels.max() < 8, size


@pytest.mark.parametrize("kind", ["classes", "grey tags", "numbers"])
def test_a_photo_goes_in_and_what_predict_gives_comes_out(small_set, tmp_path, openvino, kind):
    data = write_table(tmp_path / "data") if kind == "numbers" else small_set
    settings = {
        "classes": LINEAR,
        "grey tags": RESNET | {"DATA.MULTI_LABEL": True, "DATA.IN_CHANS": 1},
        "numbers": LINEAR | REGRESSION,
    }[kind]
    code = words({name: value for name, value in settings.items() if name == "MODEL.FACTORY"})
    checkpoint, to = probed(data, tmp_path / "out", settings), tmp_path / "model.onnx"
    session = export(checkpoint, to, "--with-preprocessing", *(["--opts", *code] if code else []))
    onnx.checker.check_model(to)
    assert [(each.name, each.type) for each in session.get_inputs()] == [("image", "tensor(uint8)")]
    images, predictor = [picture(seed) for seed in range(5)], load(checkpoint, code)
    outputs = np.concatenate([session.run(None, {"image": image})[0] for image in images])
    np.testing.assert_allclose(outputs, predictor.predict(images), atol=0.1 if kind == "numbers" else 0.003)
    compiled = openvino(to.read_bytes())
    np.testing.assert_allclose(np.concatenate([compiled(image)[0] for image in images]), outputs, 0.003, 0.003)
    assert (written := onnx.load(to)).ir_version == onnx.helper.find_min_ir_version_for(written.opset_import)
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == predictor.classes
    np.testing.assert_allclose(load(to).predict(images), predictor.predict(images), atol=1e-3)


@pytest.mark.parametrize(("setting", "has_alpha"), [({"DATA.WHITE_LEVEL": 4095}, 0), ({"DATA.BACKGROUND": "teal"}, 1)])
def test_the_graph_applies_the_runs_white_level_or_background(resnet, tmp_path, setting, has_alpha):
    session = export(resnet, tmp_path / "model.onnx", "--with-preprocessing", "--opts", *words(setting))
    image = np.dstack([picture(0, 60, 70), picture(1, 60, 70)[..., 0]]) if has_alpha else picture(0) * np.uint16(18)
    cv2.imwrite(str(tmp_path / "image.png"), image[..., [2, 1, 0, 3][: image.shape[2]]])
    expected = load(resnet, setting).predict(tmp_path / "image.png")
    np.testing.assert_allclose(session.run(None, {"image": image})[0], expected, atol=0.003)
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        session.run(None, {"image": picture(0)})
    with pytest.raises(SystemExit, match=r"DATA\.WHITE_LEVEL 1\.5"):
        export(resnet, tmp_path / "other.onnx", "--with-preprocessing", "--opts", "DATA.WHITE_LEVEL", 1.5)


def test_preprocessing_is_refused_where_the_size_follows_the_image(small_set, tmp_path):
    with pytest.raises(SystemExit, match="uses NaFlex"):
        export(probed(small_set, tmp_path, NAFLEX), tmp_path / "model.onnx", "--with-preprocessing")


def test_int8_falls_back_from_a_broken_file_or_writes_nothing(few_images, tmp_path, monkeypatch, capsys):
    checkpoint = probed(write_table(tmp_path / "data"), tmp_path / "out", RESNET, REGRESSION)

    def broken(source, target, _):
        model = onnx.load(source)
        weight = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
        weight.CopyFrom(onnx.numpy_helper.from_array(-9 * onnx.numpy_helper.to_array(weight) + 1, weight.name))
        onnx.save(model, target)

    monkeypatch.setattr(int8, "_static", broken)
    export(checkpoint, tmp_path / "model.onnx", "--int8", "--with-preprocessing")
    assert "Keeping INT8 weights alone" in capsys.readouterr().err
    assert load(tmp_path / "model.onnx").evaluate(tmp_path / "data")["r2"] > load(checkpoint).evaluate()["r2"] - 0.01

    monkeypatch.setattr(int8, "_weights_alone", broken)
    before = (tmp_path / "model.onnx").read_bytes()
    with pytest.raises(SystemExit, match="nothing was written"):
        export(checkpoint, tmp_path / "model.onnx", "--int8")
    assert (tmp_path / "model.onnx").read_bytes() == before and not list(tmp_path.glob(".export*"))


def test_each_quantiser_keeps_a_transformers_outputs(small_set, tmp_path):
    wide = {"MODEL.NAFLEXVIT.EMBED_DIM": 64, "MODEL.NAFLEXVIT.DEPTH": 1}
    trained = load(probed(small_set, tmp_path, NAFLEX, wide)).trained
    trained.drop_head()
    with torch.no_grad():
        write_onnx(trained, source := tmp_path / "float.onnx")
    job = int8.Int8Export(trained)
    exact = job.outputs(source)
    ways = int8.quantisers_for(source)
    assert len(ways) == 3
    for name, quantiser in ways.items():
        quantiser(source, target := tmp_path / "int8.onnx", job._feeds)
        assert 90 < job.compare(exact, job.outputs(target))["R²"] < 100, name
        assert target.stat().st_size < 0.7 * source.stat().st_size and OnnxModel(target).metadata(), name


def test_resnet18_in_int8_on_real_photos(few_images, photos, openvino, tmp_path, capsys, monkeypatch):
    for name in ("LEAST_AGREEMENT", "LEAST_AGREEMENT_BY_CLASS"):  # One answer of so few is over three points.
        monkeypatch.setattr(int8, name, 80)
    for split, first in (("train", 0), ("val", 1)):
        for folder in sorted(photos.glob("val/*"))[first::10]:
            shutil.copytree(folder, tmp_path / "data" / split / folder.name)
    flags = [
        "--int8",
        "--with-preprocessing",
        "--data-path",
        tmp_path / "data",
        "--opts",
        "DATA.IMG_SIZE",
        96,
        "DATA.NUM_WORKERS",
        0,
    ]
    export("resnet18.a1_in1k", tmp_path / "model.onnx", *flags)
    assert "ms an image" in capsys.readouterr().err
    assert (tmp_path / "model.onnx").stat().st_size < 0.3 * 4 * 11_689_512
    ours, exact = (
        load(each, ["DATA.IMG_SIZE", 96]).predict(tmp_path / "data/val")
        for each in (tmp_path / "model.onnx", "resnet18.a1_in1k")
    )
    assert (ours.argmax(1) == exact.argmax(1)).mean() >= 0.8
    compiled, files = openvino((tmp_path / "model.onnx").read_bytes()), sorted(tmp_path.glob("data/val/*/*"))
    theirs = np.concatenate([compiled(np.array(Image.open(file).convert("RGB")))[0] for file in files])
    assert (theirs.argmax(1) == exact.argmax(1)).mean() >= 0.8


def test_agreement_forgives_near_ties_and_not_clear_answers():
    clear, close = torch.tensor([[0.9, 0.1], [0.1, 0.9]]).repeat(76, 1), torch.tensor([[0.52, 0.48]] * 2)
    exact = torch.cat([clear, close])
    # Each of two ties has a twentieth of the usual margin. Two clear answers count in full.
    assert int8.agreement(exact, torch.cat([clear, close.flip(1)]), None)["agreement"] == pytest.approx(100 - 10 / 154)
    changed = torch.cat([exact[:2].flip(1), exact[2:]])
    assert int8.agreement(exact, changed, None)["agreement"] == pytest.approx(100 - 200 / 154)
    assert int8.agreement(exact, changed, 0.5)["agreement"] == pytest.approx(100 - 200 / 154)
    assert int8.agreement(exact, exact[:, [0, 0]] * torch.tensor([1, 0]), 0.5)["by class"] == pytest.approx(50, abs=1)


def test_int8_is_refused_on_few_images_and_takes_unlabelled_ones(resnet, tmp_path):
    with pytest.raises(SystemExit, match="100 validation images") as refusal:
        export(resnet, tmp_path / "model.onnx", "--int8")
    assert not (tmp_path / "model.onnx").exists()
    (tmp_path / "more").mkdir()
    for number in range(100):
        Image.fromarray(picture(number + 1000)).save(tmp_path / f"more/{number}.jpg")
    advice = str(refusal.value).partition("add ")[2].replace("OTHER_PHOTOS", str(tmp_path / "more")).split()
    export(resnet, tmp_path / "model.onnx", "--int8", *advice)


def test_int8_that_never_names_a_rare_class_is_refused(tmp_path, monkeypatch):
    data = write_folders(tmp_path / "data", train=(6, 6), val=(110, 1), classes=("ant", "bee"))
    for number, path in enumerate(sorted(data.glob("*/bee/*"))):
        Image.new("RGB", (48, 48), (250, 250, 11)).save(path, comment=str(number))
    checkpoint = probed(data, tmp_path / "out")
    assert load(checkpoint).evaluate()["balanced_acc"] > 80

    def always_ant(source, target, _):
        model = onnx.load(source)
        bias = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("head.bias"))
        bias.CopyFrom(onnx.numpy_helper.from_array(np.float32([1e4, 0]), bias.name))
        onnx.save(model, target)

    monkeypatch.setattr(int8, "quantisers_for", lambda _: {"weights alone": always_ant})
    with pytest.raises(SystemExit, match="in the mean over its classes"):
        export(checkpoint, tmp_path / "model.onnx", "--int8")
