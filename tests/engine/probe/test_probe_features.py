"""A backbone's features, and their cache."""

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.models import squeezenet1_1

from helpers.configs import tiny_config
from helpers.images import picture, write_folders
from helpers.runs import assert_same
from vitkiln.data import build_loader
from vitkiln.engine.device import Precision
from vitkiln.engine.probe.features import Backbone
from vitkiln.models import build_model
from vitkiln.models.heads import copy_of_head, head_inputs, write_head
from vitkiln.utils.errors import ModelError


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    return write_folders(tmp_path / "data", train=2, val=1)


def features_of(data, settings=None, seed=0):
    """Return the training images' features, and how many of the images the model was run on."""
    config = tiny_config(data, settings or {})
    train_set = build_loader(config)[0]
    torch.manual_seed(seed)
    model, runs = build_model(config), []
    model.register_forward_hook(lambda _, __, output: runs.append(len(output)))
    return Backbone(model, config, Precision(torch.device("cpu"))).features(train_set, "training").values, sum(runs)


def test_only_new_images_are_run(data, tmp_path):
    assert features_of(data)[1] == 6
    (data / "train/ant/ant_000.jpg").rename(data / "train/bee/renamed.jpg")
    assert features_of(data)[1] == 0
    Image.fromarray(picture(1)).save(data / "train/bee/new.png")
    Image.fromarray(picture(2)).save(data / "train/cat/cat_000.jpg")
    partly_cached, run = features_of(data)
    assert run == 2

    for path in (tmp_path / "cache").glob("features-*/*.npz"):
        path.write_bytes(path.read_bytes()[:-300])
    fresh, run = features_of(data)
    assert run == 7
    assert_same(partly_cached, fresh, rtol=1e-4, atol=1e-5)


def test_other_weights_layers_or_preprocessing_have_other_features(data):
    features_of(data)
    assert features_of(data, seed=1)[1] == 6
    for change in (
        {"TEST.CROP": False},
        {"DATA.MEAN_AND_STD_TYPE": "clip"},
        {"MODEL.TIMM.ARGS.act_layer": "relu"},
        {"MODEL.NAFLEXVIT.NUM_HEADS": 4},
    ):
        assert features_of(data, change)[1] == 6, change


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224", "levit_128s"])
def test_unusual_heads_are_fitted_as_they_run(name):
    torch.manual_seed(0)
    images = torch.randn(2, 3, 64, 64)
    model = timm.create_model(name, num_classes=7, img_size=64, depth=1 if "deit" in name else (1, 1, 1)).eval()
    head = copy_of_head(model, 7)
    nn.init.normal_(head.weight)
    write_head(model, head)
    assert_same(head(head_inputs(model, images, 7)), model(images), rtol=1e-3, atol=1e-3)


def test_a_model_with_a_relu_after_its_head_is_refused():
    with pytest.raises(ModelError, match=r"TRAIN\.FREEZE"):
        head_inputs(squeezenet1_1(num_classes=7).eval(), torch.randn(2, 3, 64, 64), 7)
