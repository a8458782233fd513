"""ONNX files, with and without the preprocessing, run as their consumers would."""

import json
import re

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform

from helpers.configs import NAFLEX, RESNET, ROOT, TINY_VIT, tiny_config
from helpers.images import picture
from helpers.regression_data import REGRESSION, write_table
from vitkiln.data.build import Preprocessing
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import load
from vitkiln.engine.export.onnx import EvalTransform
from vitkiln.utils.errors import RunError

LINEAR = {"MODEL.FACTORY": "helpers.programs.own_code:linear"}
GREY_TAGS = {"DATA.MULTI_LABEL": True, "DATA.IN_CHANS": 1}
SIZES = ((100, 161), (300, 90), (20, 31), (52, 52))


def transform_of(*settings):
    config = tiny_config("", *settings)
    return EvalTransform(Preprocessing.from_config(config), Decoding.from_config(config))


def noise(size):
    """It shows any aliasing."""
    return np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)


def assert_same_pixels(ours, theirs):
    levels = np.abs(np.asarray(ours[0]) - theirs.numpy()) * 0.225 * 255
    assert levels.mean() < 0.4 and levels.max() < 8


def test_the_file_takes_timms_transform_and_scores_as_the_checkpoint(small_set, resnet, resnet_onnx):
    session = onnxruntime.InferenceSession(resnet_onnx)
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    transform, files = create_transform(**metadata["preprocessing"]), sorted(small_set.glob("val/*/*"))
    (logits,) = session.run(None, {"images": np.stack([transform(Image.open(file)) for file in files])})
    labels = torch.tensor([metadata["label_names"].index(file.parent.name) for file in files])
    loss = F.cross_entropy(torch.from_numpy(logits), labels).item()
    assert loss == pytest.approx(load(resnet).evaluate()["loss"], abs=0.01)
    assert not re.search(rb"site-packages|\.py\b|" + re.escape(bytes(ROOT)), resnet_onnx.read_bytes())


def test_tiny_vit_is_traced_without_its_cached_biases(small_set, probed, export, tmp_path):
    sizes = {"MODEL.TINY_VIT.EMBED_DIMS": [8, 16], "MODEL.TINY_VIT.NUM_HEADS": [1, 2], "MODEL.TINY_VIT.DEPTHS": [1, 1]}
    checkpoint = probed(small_set, TINY_VIT, sizes, {"MODEL.TINY_VIT.WINDOW_SIZES": [3, 3]})
    file, images = export(checkpoint, tmp_path / "model.onnx"), small_set / "val"
    assert load(file).predict(images) == pytest.approx(load(checkpoint).predict(images), abs=1e-4)


def test_a_model_in_aspect_buckets_takes_each_of_them(small_set, probed, export, tmp_path):
    checkpoint, images = probed(small_set, LINEAR, {"DATA.ASPECT_BUCKETS": [0.5, 1, 2]}), small_set / "val"
    file = export(checkpoint, tmp_path / "model.onnx", opts=LINEAR)
    session = onnxruntime.InferenceSession(file)
    for shape in json.loads(session.get_modelmeta().custom_metadata_map["vitkiln"])["bucket_shapes"]:
        assert session.run(None, {"images": np.zeros((1, 3, *shape), np.float32)})[0].shape == (1, 3)
    assert load(file).predict(images) == pytest.approx(load(checkpoint, LINEAR).predict(images), abs=1e-4)


def test_a_timm_vit_under_naflex_keeps_its_positions(small_set, probed, export, tmp_path):
    vit = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "vit_tiny_patch16_224", "DATA.NAFLEX.PATCH_SIZE": 16}
    arguments = {"MODEL.TIMM.ARGS": {"embed_dim": 16, "depth": 1, "num_heads": 2}}
    checkpoint = torch.load(probed(small_set, vit, NAFLEX, arguments))
    for name, value in checkpoint["model"].items():
        if "pos_embed" in name or name == "head.weight" or ".attn." in name:
            value.normal_(generator=torch.Generator().manual_seed(0))
    torch.save(checkpoint, tmp_path / "trained.pth")
    file, images = export(tmp_path / "trained.pth", tmp_path / "vit.onnx"), [noise((20, 400)), *map(noise, SIZES)]
    assert load(file).predict(images) == pytest.approx(load(tmp_path / "trained.pth").predict(images), abs=1e-4)


@pytest.mark.parametrize(
    ("mode", "pct", "interpolation"),
    [("center", 0.875, "bicubic"), ("center", 1.2, "bilinear"), ("squash", 0.9, "bicubic"), ("border", 1.0, "bicubic")],
)
def test_the_transforms_pixels_are_timms(mode, pct, interpolation):
    keys = {"TEST.CROP_MODE": mode, "TEST.CROP_PCT": pct, "DATA.INTERPOLATION": interpolation, "TEST.CROP_BORDER": 2}
    theirs = create_transform(48, crop_mode=mode, crop_pct=pct, interpolation=interpolation, crop_border_pixels=2)
    ours = transform_of(keys)
    for image in map(noise, SIZES):
        assert_same_pixels(ours(torch.from_numpy(image)), theirs(Image.fromarray(image)))


def test_both_runtimes_give_those_pixels_at_any_size(openvino):
    graph = transform_of({"TEST.CROP_PCT": 1.2, "TEST.CROP_BORDER": 2}).to_onnx().SerializeToString()
    session, compiled = onnxruntime.InferenceSession(graph), openvino(graph)
    theirs = create_transform(48, crop_pct=1.2, interpolation="bicubic", crop_border_pixels=2)
    for image in map(noise, (*SIZES, (1500, 2001))):
        for pixels in (session.run(None, {"image": image})[0], compiled(image)[0]):
            assert_same_pixels(pixels, theirs(Image.fromarray(image)))


@pytest.mark.parametrize(
    ("settings", "dtype", "channels"),
    [
        (RESNET | GREY_TAGS | {"DATA.WHITE_LEVEL": 4095, "TEST.CROP": False}, "uint16", 3),
        (LINEAR | REGRESSION | {"DATA.BACKGROUND": "teal", "TEST.CROP_MODE": "border"}, "uint8", 4),
    ],
    ids=["grey tags of 12 bits", "numbers on a background"],
)
def test_a_photo_goes_in_and_what_predict_gives_comes_out(
    small_set, probed, export, openvino, tmp_path, settings, dtype, channels
):
    is_regression = "DATA.REGRESSION" in settings
    data, code = (write_table(tmp_path / "data"), LINEAR) if is_regression else (small_set, {})
    checkpoint = probed(data, settings)
    file = export(checkpoint, tmp_path / "model.onnx", "--with-preprocessing", opts=code)
    session, written, predictor = onnxruntime.InferenceSession(file), onnx.load(file), load(checkpoint, code)
    onnx.checker.check_model(written)
    assert written.ir_version == onnx.helper.find_min_ir_version_for(written.opset_import)
    assert [(each.name, each.type, each.shape) for each in session.get_inputs()] == [
        ("image", f"tensor({dtype})", ["height", "width", channels])
    ]
    assert json.loads(session.get_modelmeta().custom_metadata_map["label_names"]) == predictor.classes

    images, files = [], [tmp_path / f"{seed}.png" for seed in range(4)]
    for seed, path in enumerate(files):
        rgb = picture(seed)
        image = np.dstack([rgb, rgb[::-1, :, 0]])[..., :channels] * (np.uint16(18) if dtype == "uint16" else 1)
        cv2.imwrite(str(path), image[..., [2, 1, 0, 3][:channels]])
        images.append(image)
    outputs = np.concatenate([session.run(None, {"image": image})[0] for image in images])
    np.testing.assert_allclose(outputs, predictor.predict(files), atol=0.1 if is_regression else 0.003)
    compiled = openvino(file.read_bytes())
    np.testing.assert_allclose(np.concatenate([compiled(image)[0] for image in images]), outputs, 0.003, 0.003)
    np.testing.assert_allclose(load(file).predict(files), predictor.predict(files), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (NAFLEX, "uses NaFlex"),
        (RESNET | {"DATA.ASPECT_BUCKETS": [2]}, "uses aspect buckets"),
        ({"DATA.INTERPOLATION": "lanczos"}, "cannot resize with lanczos"),
        ({"DATA.WHITE_LEVEL": 1.5}, r"DATA\.WHITE_LEVEL 1\.5"),
    ],
)
def test_a_transform_that_a_graph_cannot_hold_is_refused(settings, message):
    with pytest.raises(RunError, match=message):
        transform_of(settings)
