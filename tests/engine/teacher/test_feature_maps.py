"""Where each kind of model's patch tokens lie, and reading a map at other places."""

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

from helpers.runs import assert_same
from vitkiln.models.huggingface import HuggingFaceModel
from vitkiln.models.outputs import as_feature_map, outputs_of, read_at
from vitkiln.utils.errors import ModelError

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {}),
        ("test_vit", {"img_size": (64, 96), "reg_tokens": 3}),
        ("deit_tiny_distilled_patch16_224", {"img_size": (64, 96), "depth": 1}),
        ("swin_tiny_patch4_window7_224", {"img_size": (64, 96), "embed_dim": 12, "depths": (1, 1, 1, 1)}),
    ],
)
def test_patches_are_timms_last_feature_map(name, arguments):
    model, images = timm.create_model(name, num_classes=3, **arguments).eval(), torch.randn(2, 3, 64, 96)
    outputs = outputs_of(model, images, ["logits", "embedding", "patches"], 3)
    (expected,) = model.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    rows, columns = expected.shape[2:]
    assert_same(outputs["patches"].tokens, expected.flatten(2).mT)
    assert_same(outputs["logits"], model(images))
    assert outputs["patches"].places[1, columns + 1].tolist() == pytest.approx([1.5 / rows, 1.5 / columns])
    assert "forward_features" not in vars(model)


@pytest.mark.parametrize(
    ("kind", "arguments", "side", "stride"),
    [
        ("Dinov2WithRegistersModel", SMALL | {"patch_size": 14, "image_size": 56}, 4, 14),  # 8 pixels are left over.
        ("ViTForImageClassification", SMALL | {"patch_size": 16, "image_size": 64}, 4, 16),
        ("DINOv3ViTModel", SMALL | {"patch_size": 16, "image_size": 64, "num_register_tokens": 4}, 4, 16),
        ("CLIPVisionModel", SMALL | {"patch_size": 16, "image_size": 64}, 4, 16),
        ("SwinModel", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "image_size": 64}, 8, 8),
        ("ResNetForImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}, 8, 8),
    ],
)
def test_patches_of_transformers_models(kind, arguments, side, stride):
    made = getattr(transformers, kind)
    model = HuggingFaceModel(made(made.config_class(**arguments)), "Classification" in kind, 64).eval()
    features = outputs_of(model, torch.randn(1, 3, 64, 64), ["patches"], model.num_classes)["patches"]
    assert features.tokens.shape == (1, side * side, 16)
    assert features.places[0, -1].tolist() == pytest.approx([(side - 0.5) * stride / 64] * 2)


def test_a_model_that_returns_only_its_class_token_is_refused():
    with pytest.raises(ModelError, match="no patch features"):
        outputs_of(timm.create_model("pit_ti_224", img_size=64), torch.randn(1, 3, 64, 64), ["patches"], 1000)


def test_a_model_that_drops_tokens_by_itself_is_refused():
    """The quarter that is left would pass for a coarser grid."""
    model = timm.create_model("test_vit", img_size=64, patch_drop_rate=0.75)
    with pytest.raises(ModelError, match="patch_drop_rate"):
        outputs_of(model, torch.randn(1, 3, 64, 64), ["patches"], 1000)


@pytest.mark.parametrize(("name", "last"), [("test_convnext", 2.5 * 32 / 120), ("test_resnet", 3.5 / 4)])
def test_places_allow_for_the_pixels_that_a_stride_leaves_over(name, last):
    features = outputs_of(timm.create_model(name).eval(), torch.randn(1, 3, 120, 120), ["patches"], 1000)["patches"]
    assert features.places[0, -1].tolist() == pytest.approx([last, last])


def test_maes_shuffled_patches_are_put_back():
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(**SMALL, image_size=64, mask_ratio=0.0)).eval()
    images = torch.randn(2, 3, 64, 64)
    tokens = outputs_of(HuggingFaceModel(network, False, 64), images, ["patches"], 0)["patches"].tokens
    unshuffled = network(images, noise=torch.arange(16.0).expand(2, -1))[0][:, 1:]
    assert_same(tokens, unshuffled, rtol=0, atol=1e-5)


def test_reading_a_map_is_grid_sample():
    maps, places = torch.randn(2, 5, 3, 4), torch.rand(2, 50, 2)
    read, is_on = read_at(as_feature_map(maps, torch.empty(2, 3, 12, 16), None), places)
    expected = F.grid_sample(maps, (2 * places - 1).flip(2)[:, None], padding_mode="border", align_corners=False)
    assert_same(read, expected[:, :, 0].mT, rtol=0, atol=1e-5)
    assert is_on.all()
