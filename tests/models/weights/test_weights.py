import logging
import os
import re

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from timm.data.naflex_transforms import patchify_image
from torch import nn
from yacs.config import CfgNode

from helpers.configs import NAFLEX, RESNET, SWIN, SWINV2, TINY_VIT, tiny_config
from helpers.runs import assert_same, checkpoint, metrics, run_args
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.main import main
from vitkiln.models import ModelError, build_model


def randomised(model):
    for name, value in model.state_dict().items():
        if value.is_floating_point() and "running_var" not in name:
            value.add_(0.1 * torch.randn_like(value))
    return model.eval()


def as_original(model):
    """The names that Swin's and TinyViT's own code gives, with the buffers that it saves."""
    tensors = {}
    for name, value in [*model.named_parameters(), *model.named_buffers()]:
        name = re.sub(
            r"^(stages|layers)\.(\d)\.downsample", lambda found: f"layers.{int(found[2]) - 1}.downsample", name
        )
        name = name.replace("stages.", "layers.").replace(".conv.weight", ".c.weight")
        name = name.replace("patch_embed.conv1", "patch_embed.seq.0").replace("patch_embed.conv2", "patch_embed.seq.2")
        if not name.endswith("k_bias"):
            tensors[name.replace("head.norm.", "norm_head.").replace("head.fc.", "head.")] = value.detach()
    return tensors


def save_original(path, model):
    config = CfgNode({"MODEL": {"NAME": "theirs"}, "BETAS": (0.9, 0.999)})
    config.freeze()
    torch.save({"model": as_original(model), "optimizer": {}, "epoch": 0, "max_accuracy": 1.0, "config": config}, path)
    return path


def model_of(*settings, classes=None):
    return build_model(tiny_config("unused", *settings), classes).eval()


@pytest.mark.parametrize("settings", [TINY_VIT, SWIN, SWINV2], ids=["tiny_vit", "swin", "swinv2"])
def test_original_checkpoints_give_the_same_outputs(tmp_path, settings, caplog):
    source, images = randomised(model_of(settings)), torch.randn(2, 3, 64, 64)
    loaded = model_of(settings, {"MODEL.PRETRAINED": save_original(tmp_path / "theirs.pth", source)})
    torch.testing.assert_close(loaded(images), source(images))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_original_checkpoint_is_evaluated_and_resumed(small_set, tmp_path):
    main(run_args(small_set, tmp_path / "ours", TINY_VIT, {"TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 48}))
    model = model_of(TINY_VIT, {"MODEL.NUM_CLASSES": 3})
    model.load_state_dict(checkpoint(tmp_path / "ours", "ckpt_epoch_0.pth")["model"])
    save_file(model.state_dict(), tmp_path / "plain.safetensors")
    for path in (tmp_path / "plain.safetensors", save_original(tmp_path / "theirs.pth", model)):
        main(
            [
                "--eval",
                "--resume",
                str(path),
                *run_args(small_set, tmp_path / "eval", TINY_VIT, {"DATA.BATCH_SIZE": 48}),
            ]
        )
        assert metrics(tmp_path / "eval", "val")[-1]["loss"] == metrics(tmp_path / "ours", "val")[0]["loss"]
    main(["--resume", str(path), *run_args(small_set, tmp_path / "on", TINY_VIT, {"DATA.BATCH_SIZE": 48})])
    assert {line["epoch"] for line in metrics(tmp_path / "on", "train")} == {1}


@pytest.mark.parametrize(
    ("settings", "larger", "table"),
    [
        (TINY_VIT, {"MODEL.TINY_VIT.WINDOW_SIZES": [12, 12, 24, 12]}, "stages.1.blocks.0.attn.attention_biases"),
        (SWIN, {"MODEL.SWIN.WINDOW_SIZE": 8}, "layers.0.blocks.0.attn.relative_position_bias_table"),
        ({}, {"MODEL.NAFLEXVIT.POS_GRID": [8, 8]}, "embeds.pos_embed"),
        ({"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_vit"}, {}, "pos_embed"),
    ],
)
def test_position_tables_are_resized(tmp_path, settings, larger, table, caplog):
    """A ramp over the table stays that ramp."""

    def square(tensor):
        rows = tensor.T if "biases" in table else tensor[0, 1:] if tensor.ndim == 3 else tensor.flatten(0, -2)
        return rows.unflatten(0, (int(len(rows) ** 0.5), -1))

    def ramp(side):
        return ((torch.arange(side) + 0.5) / side)[:, None, None]

    weights = model_of(settings).state_dict()
    square(weights[table]).copy_(ramp(len(square(weights[table]))))
    save_file(weights, tmp_path / "small.safetensors")
    caplog.set_level(logging.INFO, "vitkiln")
    model = model_of(settings, larger, {"DATA.IMG_SIZE": 128, "MODEL.PRETRAINED": tmp_path / "small.safetensors"})
    result = square(model.state_dict()[table])
    assert len(result) > len(square(weights[table]))
    assert (result - ramp(len(result))).abs().max() < 0.08
    assert f"Resized {table}" in caplog.text


@pytest.mark.parametrize("layer_scale", ["none", 1e-5])
def test_a_classic_vit_becomes_a_naflex_vit_with_the_same_outputs(tmp_path, layer_scale):
    classic = randomised(
        timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=16, depth=2, num_heads=2)
    )
    save_file(classic.state_dict(), tmp_path / "vit.safetensors")
    settings = {"MODEL.NAFLEXVIT.GLOBAL_POOL": "token", "MODEL.NAFLEXVIT.LAYER_SCALE": layer_scale}
    model, image = (
        model_of(NAFLEX, settings, {"MODEL.PRETRAINED": tmp_path / "vit.safetensors"}),
        torch.randn(3, 32, 32),
    )
    samples = {
        name: value[None]
        for name, value in zip(("patches", "patch_coord", "patch_valid"), patchify_image(image, (8, 8)), strict=True)
    }
    torch.testing.assert_close(model(samples), classic(image[None]))


def test_tinyvits_clip_teacher_against_a_forward_pass_by_hand(tmp_path):
    attention, width = nn.MultiheadAttention(32, 2, batch_first=True), 32
    block = nn.ModuleDict(
        {
            "attn": attention,
            "ln_1": nn.LayerNorm(width),
            "ln_2": nn.LayerNorm(width),
            "mlp": nn.ModuleDict({"c_fc": nn.Linear(width, 128), "c_proj": nn.Linear(128, width)}),
        }
    )
    visual = nn.ModuleDict(
        {
            "conv1": nn.Conv2d(3, width, 14, 14, bias=False),
            "ln_pre": nn.LayerNorm(width),
            "ln_post": nn.LayerNorm(width),
            "transformer": nn.ModuleDict({"resblocks": nn.ModuleList([block])}),
        }
    )
    for name, shape in (("class_embedding", [width]), ("positional_embedding", [5, width]), ("proj", [width, 24])):
        visual.register_parameter(name, nn.Parameter(torch.randn(shape)))
    theirs = randomised(nn.ModuleDict({"visual": visual, "head": nn.Linear(24, 1000)}))
    torch.save({"model": theirs.state_dict()}, tmp_path / "clip.pth")

    images = torch.randn(2, 3, 28, 28)
    x = torch.cat([visual.class_embedding.expand(2, 1, -1), visual.conv1(images).flatten(2).mT], 1)
    x = visual.ln_pre(x + visual.positional_embedding)
    x = x + attention(*[block.ln_1(x)] * 3)[0]
    hidden = block.mlp.c_fc(block.ln_2(x))
    x = x + block.mlp.c_proj(hidden * F.sigmoid(1.702 * hidden))
    settings = {"MODEL.TYPE": "clip_vit_large14_224", "MODEL.TIMM.ARGS": "{embed_dim: 32, depth: 1, num_heads: 2}"}
    ours = model_of(settings, {"DATA.IMG_SIZE": 28, "MODEL.PRETRAINED": tmp_path / "clip.pth"})
    torch.testing.assert_close(ours(images), theirs.head(visual.ln_post(x[:, 0]) @ visual.proj), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("settings", "last_row"), [(TINY_VIT, 21815), (SWIN, 21817)])
def test_a_22k_head_is_mapped_in_its_own_order(tmp_path, settings, last_row):
    """The rows of tench and toilet tissue are those in the two repositories' own maps."""
    source = model_of(settings, {"MODEL.NUM_CLASSES": 21841})
    source.head.fc.bias.data = torch.arange(21841.0)
    head = model_of(settings, {"MODEL.PRETRAINED": save_original(tmp_path / "22k.pth", source)}).head.fc
    assert (head.bias[0], head.bias[999]) == (359, last_row)
    assert torch.equal(head.weight[999], source.head.fc.weight[last_row])
    assert head.bias[850].item() == pytest.approx(head.bias[torch.arange(1000) != 850].mean().item())


def test_any_other_head_starts_afresh(tmp_path):
    source = randomised(model_of(TINY_VIT))
    settings = {"MODEL.PRETRAINED": save_original(tmp_path / "1k.pth", source), "MODEL.NUM_CLASSES": 2}
    fresh = model_of(TINY_VIT, settings, classes=["ant", "bee"])
    assert not fresh.head.fc.bias.any()
    assert torch.equal(fresh.head.norm.bias, source.head.norm.bias)
    subset = model_of(TINY_VIT, settings, classes=[imagenet_wnids()[7], imagenet_wnids()[3]])
    assert torch.equal(subset.head.fc.bias, source.head.fc.bias[[7, 3]])


class Payload:
    def __reduce__(self):
        return os.getcwd, ()


def test_wrong_files_are_errors(tmp_path, small_set):
    torch.save({"model": Payload()}, tmp_path / "code.pth")
    (tmp_path / "cut.safetensors").write_bytes(b"1234")
    for settings, source, message in [
        (
            SWIN,
            save_original(tmp_path / "tiny.pth", model_of(TINY_VIT)),
            r"holds another model: 0 of this one's \d+ tensors",
        ),
        ({**TINY_VIT, "MODEL.TINY_VIT.EMBED_DIMS": [8, 16, 32, 64]}, tmp_path / "tiny.pth", "holds another model"),
        (SWIN, tmp_path / "code.pth", "would run posix.getcwd"),
        (SWIN, tmp_path / "cut.safetensors", "Cannot read"),
        (SWIN, "gone.pth", "neither a file nor a model"),
    ]:
        with pytest.raises(ModelError, match=message):
            model_of(settings, {"MODEL.PRETRAINED": source})
    deeper = {"MODEL.TINY_VIT.DEPTHS": [1, 1, 3, 1], "MODEL.RESUME": tmp_path / "tiny.pth"}
    with pytest.raises(SystemExit, match=r"another shape: stages\.2\.blocks\.2"):
        main(["--eval", *run_args(small_set, tmp_path, TINY_VIT, deeper)])


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {
            "state_dict": {f"model.{name}": value for name, value in state.items()} | {"loss.w": torch.ones(2)}
        },
        lambda state: {f"net.module._orig_mod.{name}": value for name, value in state.items()},
        lambda state: {
            "model_state_dict": state,
            "ema": {name: value * 0 for name, value in state.items()},
            "epoch": 3,
        },
    ],
)
def test_weights_load_from_under_any_prefix(tmp_path, wrap):
    keys = RESNET | {"MODEL.NUM_CLASSES": 3, "MODEL.PRETRAINED": tmp_path / "last.ckpt"}
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(wrap(state), tmp_path / "last.ckpt")
    assert_same(build_model(tiny_config("", keys)).state_dict(), state)
    torch.save({"student": state, "teacher": state}, tmp_path / "last.ckpt")
    with pytest.raises(ModelError, match="more than once"):
        build_model(tiny_config("", keys))
