"""Exported folders, loaded as timm's users would. tests/models has those of transformers and of users' models."""

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from helpers.configs import NAFLEX, RESNET, SWIN, TINY_VIT, tiny_config
from helpers.runs import metrics, train
from vitkiln.data import build_loader
from vitkiln.engine import load
from vitkiln.models.spec import ModelSpec


def timms_model(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def timms_transform(folder):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(timms_model(folder)))


@pytest.mark.parametrize("buckets", [[], [2]])
def test_timms_model_and_transform_give_the_checkpoints_predictions(small_set, probed, export, tmp_path, buckets):
    checkpoint, files = probed(small_set, RESNET, {"DATA.ASPECT_BUCKETS": buckets}), sorted(small_set.glob("val/*/*"))
    folder, expected = export(checkpoint, tmp_path / "export"), load(checkpoint).predict(files)
    assert load(folder).predict(files) == pytest.approx(expected, abs=1e-4)
    model, transform = timms_model(folder), timms_transform(folder)
    assert model.pretrained_cfg["label_names"] == ["ant", "bee", "cat"]
    theirs = model(torch.stack([transform(Image.open(file)) for file in files])).softmax(1)
    assert theirs.detach().numpy() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "needs"),
    [
        (RESNET | {"DATA.ASPECT_BUCKETS": [0.5, 1, 2]}, "nearest of the aspect buckets"),
        (NAFLEX | {"DATA.INTERPOLATION": "bilinear"}, "NaFlex patches"),
    ],
)
def test_a_model_that_takes_no_squares_offers_no_transform(
    small_set, probed, export, tmp_path, capsys, settings, needs
):
    checkpoint, files = probed(small_set, settings), small_set / "val"
    folder = export(checkpoint, tmp_path / "export")
    assert needs in capsys.readouterr().err
    with pytest.raises(KeyError, match=needs):
        timms_transform(folder)
    assert load(folder).predict(files) == pytest.approx(load(checkpoint).predict(files), abs=1e-4)
    described = timms_model(folder).pretrained_cfg
    assert [described.get("tag"), described.get("license")] == [None, None]


def test_timms_own_weights_keep_their_tag_and_licence(export, tmp_path):
    described = timms_model(export("resnet18.a1_in1k", tmp_path / "export")).pretrained_cfg
    assert [described["tag"], described["license"]] == ["a1_in1k", "apache-2.0"]


@pytest.mark.parametrize(
    "settings", [TINY_VIT, SWIN, NAFLEX | {"DATA.IN_CHANS": 1}], ids=["tiny_vit", "swin", "naflex"]
)
def test_timm_loads_the_ema_of_our_own_model_types(small_set, export, tmp_path, settings):
    train(small_set, tmp_path, settings, {"TRAIN.EPOCHS": 1, "TRAIN.EMA_DECAY": 0.5, "DATA.BATCH_SIZE": 24})
    folder = export(next(tmp_path.glob("*/*/ckpt_best.pth")), tmp_path / "export", "--ema")
    ((samples, labels),) = build_loader(tiny_config(small_set, settings, {"DATA.BATCH_SIZE": 10}))[3]
    loss = F.cross_entropy(timms_model(folder)(samples), labels).item()
    assert loss == pytest.approx(metrics(tmp_path, "val")[0]["ema_loss"], abs=1e-5)


def test_foreign_weights_beside_our_description_are_not_replaced(resnet, export, tmp_path):
    folder = export(resnet, tmp_path / "export")
    (folder / "model.safetensors").write_bytes(b"someone else's")
    with pytest.raises(SystemExit, match="has been changed since"):
        export(resnet, folder)
    assert (folder / "model.safetensors").read_bytes() == b"someone else's"


def test_an_export_is_checked_on_input_no_rougher_than_photos(photos):
    def roughness(images):
        return images.diff().abs().mean().item()

    transform = timm.data.create_transform(96)
    of_photos = [roughness(transform(Image.open(file).convert("RGB"))) for file in sorted(photos.glob("val/*/*"))[::10]]
    assert min(of_photos) < roughness(ModelSpec.from_config(tiny_config("")).example(3)) < max(of_photos)
