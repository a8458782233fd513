import pytest
import timm
import torch
from torch import nn

from helpers.runs import assert_same
from vitkiln.data.store.outputs import EMBEDDING, LOGITS
from vitkiln.models.outputs import outputs_of
from vitkiln.utils.errors import ModelError

# Among them: two heads, a norm inside the head, a hidden layer before it, and a convolution as the head.
ONE_BLOCK = {"img_size": 64, "depth": 1}
MODELS = {
    "test_resnet": {},
    "test_vit": ONE_BLOCK,
    "deit_tiny_distilled_patch16_224": ONE_BLOCK,
    "repvit_m0_9": {"depth": (1, 1, 1, 1)},
    "mobilenetv3_small_050": {},
    "dla46_c": {},
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_one_pass_gives_the_logits_and_timms_own_features(name):
    model = timm.create_model(name, num_classes=7, **MODELS[name])
    samples = torch.randn(2, 3, 64, 64)
    model(samples)  # Batch norm now has statistics that change its input.
    passes = []
    model.eval().register_forward_hook(lambda *_: passes.append(1))
    outputs = outputs_of(model, samples, [LOGITS, EMBEDDING], 7)
    assert len(passes) == 1
    assert_same(outputs[LOGITS], model(samples))
    model.reset_classifier(0)
    assert_same(outputs[EMBEDDING], model.eval()(samples).flatten(1), rtol=1e-5, atol=1e-6)


def test_logits_never_pass_as_features():
    model = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Flatten(), nn.AdaptiveAvgPool1d(4))
    with pytest.raises(ModelError, match="Cannot tell the features"):
        outputs_of(model, torch.zeros(2, 3, 4, 4), [EMBEDDING], 4)
