"""`export --with-preprocessing` and `--int8`, run as their consumers would."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from measured import REGRESSION, write_table
from PIL import Image
from support import NAFLEX, RESNET, picture, train, words, write_folders
from timm.data import create_transform

from vitkiln.config import with_values
from vitkiln.engine import load
from vitkiln.engine.export import int8
from vitkiln.engine.export.onnx import _graph_text, write_onnx
from vitkiln.main import main
from vitkiln.models.onnx import OnnxModel

LINEAR = {"MODEL.FACTORY": "programs.own_code:linear"}


def probed(data, output, *settings):
    train(data, output, *settings, flags=["probe"])
    return next(output.glob("*/*/ckpt_best.pth"))


def export(checkpoint, to, *flags):
    main(["export", "--resume", str(checkpoint), "--to", str(to), *map(str, flags)])
    return onnxruntime.InferenceSession(to)


@pytest.fixture(scope="module")
def resnet(small_set, tmp_path_factory):
    return probed(small_set, tmp_path_factory.mktemp("resnet"), RESNET)


@pytest.mark.parametrize(
    ("mode", "pct", "interpolation"),
    [("center", 0.875, "bicubic"), ("center", 1.2, "bilinear"), ("squash", 0.9, "bicubic"), ("border", 1.0, "bicubic")],
)
def test_the_graphs_pixels_are_timms(resnet, mode, pct, interpolation):
    values = {"TEST.CROP_MODE": mode, "TEST.CROP_PCT": pct, "DATA.INTERPOLATION": interpolation, "TEST.CROP_BORDER": 2}
    text = '<ir_version: 10, opset_import: ["" : 20]>' + _graph_text(with_values(load(resnet).config, values))
    session = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
    theirs = create_transform(48, crop_mode=mode, crop_pct=pct, interpolation=interpolation, crop_border_pixels=2)
    for size in ((100, 161), (300, 90), (20, 31), (52, 52)):
        image = picture(0, *size)
        gap = np.abs(session.run(None, {"image": image})[0][0] - theirs(Image.fromarray(image)).numpy())
        assert gap.max() * 0.225 * 255 < 2.1, size


@pytest.mark.parametrize("kind", ["classes", "grey tags", "numbers"])
def test_a_photo_goes_in_and_what_predict_gives_comes_out(small_set, tmp_path, kind):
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
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == predictor.classes
    np.testing.assert_allclose(load(to).predict(images), predictor.predict(images), atol=1e-3)


def test_preprocessing_is_refused_where_the_size_follows_the_image(small_set, tmp_path):
    with pytest.raises(SystemExit, match="uses NaFlex"):
        export(probed(small_set, tmp_path, NAFLEX), tmp_path / "model.onnx", "--with-preprocessing")


def test_int8_falls_back_from_a_broken_file_or_writes_nothing(tmp_path, monkeypatch, capsys):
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
    assert job._score(source) == {"R² against float": 100}
    ways = int8.quantisers_for(source)
    assert len(ways) == 3
    for name, quantiser in ways.items():
        quantiser(source, target := tmp_path / "int8.onnx", job._feeds)
        assert 90 < job._score(target)["R² against float"] < 100, name
        assert target.stat().st_size < 0.7 * source.stat().st_size and OnnxModel(target).metadata(), name


def test_resnet18_in_int8_on_real_photos(photos, tmp_path, capsys):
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
