import pytest

from helpers.configs import NAFLEX, TINY_VIT, tiny_config
from vitkiln.data import build_loader
from vitkiln.models import ModelError, build_model


def by_name(name):
    return {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": name}


def test_a_loop_of_ones_own_is_not_given_weights_for_another_normalisation():
    keys = by_name("vit_tiny_patch16_224.augreg_in21k_ft_in1k") | {"MODEL.TIMM.PRETRAINED": True}
    with pytest.raises(ModelError, match=r"Set DATA\.MEAN to \[0\.5, 0\.5, 0\.5\]"):
        build_model(tiny_config("unused", keys))


def test_default_tiny_vit_is_the_21m():
    model = build_model(tiny_config("unused", {"MODEL.TYPE": "tiny_vit"}))
    assert sum(parameter.numel() for parameter in model.parameters()) == 21_198_568


@pytest.mark.parametrize(
    "settings",
    [
        {**NAFLEX, "DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 12], "MODEL.NAFLEXVIT.GLOBAL_POOL": "map"},
        {**NAFLEX, "MODEL.NAFLEXVIT.GLOBAL_POOL": "token", "DATA.IN_CHANS": 1, "TRAIN.USE_CHECKPOINT": True},
        TINY_VIT | {"MODEL.TINY_VIT.IN_CHANS": 1},
        by_name("test_resnet"),
        by_name("test_vit"),
        {**by_name("dla46_c"), "DATA.IMG_SIZE": 32},
        {**NAFLEX, **by_name("vit_tiny_patch16_224"), "DATA.NAFLEX.PATCH_SIZE": 16, "MODEL.TIMM.ARGS.depth": 1},
    ],
)
def test_models_take_the_loaders_batches(small_set, settings):
    config = tiny_config(small_set, settings)
    loaders = build_loader(config)[2:4]
    model = build_model(config)
    for loader in loaders:
        samples, targets = next(iter(loader))
        logits = model(samples)
        assert logits.shape == (len(targets), 3)
        logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.get_classifier().parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (by_name("resnet1"), "Did you mean resnet1"),
        ({**NAFLEX, **by_name("test_resnet")}, "takes no patches"),
        ({**by_name("test_resnet"), "MODEL.TIMM.ARGS.wings": 2}, "wings"),
        ({**by_name("test_resnet"), "MODEL.TIMM.ARGS.num_classes": 2}, "num_classes must be 1000"),
    ],
)
def test_mistakes(settings, message):
    with pytest.raises(ModelError, match=message):
        build_model(tiny_config("unused", settings))
