import copy
import math

import pytest
import torch
from timm.optim import list_optimizers

from helpers.configs import tiny_config
from helpers.runs import assert_same, checkpoint, train
from vitkiln.engine.training.optimizer import build_optimizer, build_scheduler
from vitkiln.models import build_model
from vitkiln.utils.torch_internals import step_unless

COSINE = 0.1 + 0.9 * (1 + math.cos(math.pi * 0.6)) / 2


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"NAME": "cosine"}, {0: 0.2, 100: 0.6, 600: COSINE, 1000: 0.1}),
        ({"NAME": "cosine", "WARMUP_PREFIX": True}, {200: 1, 600: 0.55, 1000: 0.1}),
        ({"NAME": "linear"}, {100: 0.6, 400: 0.775, 1000: 0.1}),
        ({"NAME": "step", "DECAY_EPOCHS": 3, "DECAY_RATE": 0.5}, {299: 1, 300: 0.5, 600: 0.25}),
        ({"NAME": "multistep", "MULTISTEPS": [4, 9]}, {399: 1, 400: 0.1, 900: 0.01}),
    ],
)
def test_schedules_by_hand(settings, rates):
    """Ten epochs of 100 samples, at twice the reference batch."""
    train = {
        "EPOCHS": 10,
        "WARMUP_EPOCHS": 2,
        "BASE_LR": 0.5,
        "WARMUP_LR": 0.1,
        "MIN_LR": 0.05,
        "ACCUMULATION_STEPS": 128,
    }
    train |= {f"LR_SCHEDULER.{key}": value for key, value in settings.items()}
    config = tiny_config("unused", {f"TRAIN.{key}": value for key, value in train.items()})
    optimizer = build_optimizer(config, torch.nn.Linear(2, 2))
    scheduler = build_scheduler(config, optimizer, 100)
    for samples, rate in rates.items():
        scheduler.step_update(samples)
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate] * 2)


def test_what_is_not_decayed():
    config = tiny_config("unused", {"MODEL.TYPE": "tiny_vit", "MODEL.TINY_VIT.DEPTHS": [1, 1, 1, 1]})
    model = build_model(config)
    decay = {
        id(each): group["weight_decay"]
        for group in build_optimizer(config, model).param_groups
        for each in group["params"]
    }
    for name, parameter in model.named_parameters():
        assert decay[id(parameter)] == (0 if parameter.ndim == 1 or "attention_biases" in name else 0.05)


def test_timms_optimisers_take_a_step_and_their_state_loads_safely(tmp_path):
    needs_extras = ("bnb", "fused", "adahessian", "kron")  # Other packages, a second pass or a compiler.
    for name in (name for name in list_optimizers() if not name.startswith(needs_extras)):
        model = torch.nn.Linear(4, 4)
        before = model.weight.detach().clone()
        optimizer = build_optimizer(tiny_config("unused", {"TRAIN.OPTIMIZER.NAME": name, "TRAIN.BASE_LR": 10}), model)
        for _ in range(2):
            model(torch.ones(2, 4)).square().sum().backward()
            optimizer.step()
        assert not torch.equal(model.weight, before), name
        torch.save(optimizer.state_dict(), tmp_path / "state")
        optimizer.load_state_dict(torch.load(tmp_path / "state", weights_only=True))


@pytest.mark.parametrize(
    ("kind", "exponents"),
    [
        (
            "tiny_vit",
            {"patch_embed": 5, "stages.0.blocks.0": 5, "stages.1.downsample": 4, "stages.3.blocks.0": 0, "head": 0},
        ),
        (
            "swin",
            {
                "patch_embed": 7,
                "layers.0.blocks.0": 6,
                "layers.1.downsample": 5,
                "layers.3.blocks.0": 1,
                "norm": 0,
                "head": 0,
            },
        ),
        ("naflexvit", {"embeds": 3, "blocks.0": 2, "blocks.1": 1, "head": 0}),
    ],
)
def test_layer_decay_by_hand(kind, exponents):
    depths = {"MODEL.TINY_VIT.DEPTHS": [2, 1, 2, 1], "MODEL.SWIN.DEPTHS": [2, 1, 2, 1]}
    config = tiny_config(
        "unused",
        depths,
        {"MODEL.TYPE": kind, "TRAIN.LAYER_LR_DECAY": 0.5, "TRAIN.BASE_LR": 64, "TRAIN.WARMUP_EPOCHS": 0},
    )
    model = build_model(config)
    optimizer = build_optimizer(config, model)
    build_scheduler(config, optimizer, 100).step_update(0)
    rates = {each: group["lr"] for group in optimizer.param_groups for each in group["params"]}
    assert len(rates) == len(list(model.parameters()))
    for part, exponent in exponents.items():
        assert {rates[each] for each in model.get_submodule(part).parameters()} == {0.5**exponent}


def test_muon_takes_only_the_hidden_matrices_and_resumes_exactly(small_set, tmp_path):
    muon = {"TRAIN.OPTIMIZER.NAME": "muon", "MODEL.NUM_CLASSES": 8, "TRAIN.KEEP_CHECKPOINTS": 0}
    config = tiny_config(small_set, muon, {"TRAIN.WEIGHT_DECAY": 0.5})
    model = build_model(config)
    optimizer, before = build_optimizer(config, model), copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    taken = {name for name, parameter in model.named_parameters() if optimizer.state[parameter]["use_muon"]}
    assert taken == {
        f"blocks.{block}.{layer}.weight"
        for block in (0, 1)
        for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    }
    for name in (*taken, "head.weight"):  # Without a gradient only the decay is left, and it is AdamW's.
        assert_same(model.state_dict()[name], before[name] * (1 - 0.1 * 8 / 512 * 0.5), rtol=1e-6, atol=0)

    train(small_set, tmp_path, muon)
    whole = checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"]
    next(tmp_path.glob("*/*/ckpt_epoch_1.pth")).unlink()
    train(small_set, tmp_path, muon)
    assert_same(checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"], whole)


def test_the_head_alone_gets_its_own_factor_on_top_of_layer_decay():
    def scales(settings):
        config = tiny_config("unused", {"MODEL.NUM_CLASSES": 3, "TRAIN.LAYER_LR_DECAY": 0.5}, settings)
        groups = build_optimizer(config, model := build_model(config)).param_groups
        scale_of = {parameter: group["lr_scale"] for group in groups for parameter in group["params"]}
        return {name: scale_of[parameter] for name, parameter in model.named_parameters()}

    plain = scales({})
    assert scales({"TRAIN.HEAD_LR_SCALE": 5}) == plain | {"head.weight": 5, "head.bias": 5}


@pytest.mark.parametrize("scales_loss", [False, True])
def test_an_unfused_state_as_from_apple_silicon_goes_on_as_torch_would(scales_loss):
    model = torch.nn.Linear(2, 2)
    twin = copy.deepcopy(model)
    unfused = torch.optim.AdamW([{"params": [twin.bias], "weight_decay": 0}, {"params": [twin.weight]}], lr=0.1)
    twin(torch.ones(2)).square().sum().backward()
    unfused.step()
    unfused.zero_grad()
    model.load_state_dict(twin.state_dict())
    optimizer = build_optimizer(tiny_config("unused"), model)
    optimizer.load_state_dict(copy.deepcopy(unfused.state_dict()))

    scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=scales_loss)
    scaler.scale(model(torch.ones(2)).square().sum()).backward()
    if scales_loss:
        scaler.step(optimizer)
    else:
        step_unless(optimizer, torch.tensor(False))
    twin(torch.ones(2)).square().sum().backward()
    unfused.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
