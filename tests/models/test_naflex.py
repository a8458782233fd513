"""Our positions and `DATA.NAFLEX.FILL`, against plain timm."""

from unittest.mock import MagicMock

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from helpers.configs import NAFLEX, tiny_config, words
from helpers.runs import assert_same, checkpoint
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.data.shapes import patch_positions
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.models.naflex import MatrixPositions, adapt_naflex
from vitkiln.utils.errors import ModelError

FILL = NAFLEX | {"DATA.NAFLEX.FILL": True, "DATA.NAFLEX.TRAIN_SEQ_LENS": [31]}
SMALL = {"patch_size": 2, "embed_dim": 8, "depth": 1, "num_heads": 1, "pos_embed_grid_size": (5, 4)}


def timms(**arguments):
    torch.manual_seed(0)
    model = timm.create_model("naflexvit_base_patch16_gap", **SMALL | arguments).eval()
    for parameter in model.embeds.parameters():
        nn.init.normal_(parameter)
    return model


@pytest.mark.parametrize("by_grid_sample", [False, True])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"pos_embed_antialias": False},
        {"pos_embed_interp_mode": "bilinear", "pos_embed_ar_preserving": True, "pos_embed_grid_size": (4, 4)},
        {"pos_embed_interp_mode": "bilinear", "pos_embed_antialias": False, "pos_embed_grid_size": (1, 2)},
        {"pos_embed": "factorized"},
        {"pos_embed": "factorized", "pos_embed_ar_preserving": True},
    ],
)
def test_positions_and_their_gradients_are_timms(arguments, by_grid_sample):
    grids = torch.tensor([[5, 4], [2, 15], [30, 1], [1, 1], [3, 3], [6, 5]])
    coord, valid = map(torch.from_numpy, patch_positions(grids.numpy(), 30))
    patches, results = torch.randn(6, 30, 12), []
    ours, theirs = (timms(**arguments, pos_embed_use_grid_sample=by_grid_sample) for _ in range(2))
    adapt_naflex(nn.Sequential(ours), fills=False, drops_tokens=False)
    for model in (ours, theirs):
        tokens = model.embeds(patches, coord)[0][:, -30:][valid]
        tokens.square().mean().backward()
        results.append([tokens, [value.grad for name, value in model.named_parameters() if "pos_embed" in name]])
    assert type(ours.embeds) is MatrixPositions
    assert_same(*results, atol=2e-5, rtol=1e-4)


def test_a_filled_batch_has_no_padding_and_no_mask_and_gives_timms_logits(small_set, monkeypatch):
    config = tiny_config(small_set, FILL, {"AUG.CROP_FOLLOWS_ASPECT": True})
    _, _, loader, val_loader, _ = build_loader(config)
    assert not all(batch.samples["patch_valid"].all() or "patch_grid" in batch.samples for batch in val_loader)
    samples = next(iter(loader)).samples
    counts = samples["patch_grid"].prod(1)
    assert samples["patch_valid"].shape == (8, 31) and samples["patch_valid"].all()
    assert counts.min() > 31 and (counts - 31 < samples["patch_grid"][:, 0]).all()
    assert_same(samples["patch_coord"].amax(1) + 1, samples["patch_grid"])
    places = samples["patch_coord"][..., 0] * samples["patch_grid"][:, 1:] + samples["patch_coord"][..., 1]
    assert all(len(row.unique()) == 31 for row in places)
    assert ((places != torch.arange(31)).sum(1) <= counts - 31).all()

    model = build_model(config).eval()
    nn.init.normal_(model.embeds.pos_embed), nn.init.normal_(model.head.weight)
    sizes = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2, "pos_embed_grid_size": (4, 4)}
    keys = config.MODEL.NAFLEXVIT
    sizes |= {"reg_tokens": keys.REG_TOKENS, "init_values": keys.LAYER_SCALE or 0, "pos_embed_use_grid_sample": True}
    plain = timm.create_model("naflexvit_base_patch16_gap", num_classes=3, **sizes).eval()
    plain.load_state_dict(model.state_dict())
    expected = plain(samples)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention := MagicMock(wraps=F.scaled_dot_product_attention))
    assert_same(model(samples), expected, atol=1e-4, rtol=1e-4)
    assert {call.kwargs.get("attn_mask") for call in attention.call_args_list} == {None}


def test_a_recipe_fills_only_for_its_own_model(small_set):
    def fills(settings):
        return load_config("naflex/vit_small.yaml", words(settings)).DATA.NAFLEX.FILL

    by_name = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "eva02_tiny_patch14_224", "DATA.NAFLEX.PATCH_SIZE": 14}
    assert fills({}) and fills(by_name | FILL) and not tiny_config("", NAFLEX).DATA.NAFLEX.FILL
    assert not any(map(fills, [by_name, {"MODEL.FACTORY": "mine:build"}, {"MODEL.TIMM.ARGS.rope_type": "axial"}]))
    with pytest.raises(ModelError, match="FILL: timm's rotary positions"):
        adapt_naflex(timms(rope_type="axial"), fills=True, drops_tokens=False)
    with pytest.raises(ModelError, match="need timm's argument pos_embed_use_grid_sample"):
        adapt_naflex(timms(pos_embed_align_corners=True), fills=True, drops_tokens=False)


def test_a_run_from_before_the_key_goes_on_with_its_padding(small_set, tmp_path):
    settings = {"MODEL.NAFLEXVIT.DEPTH": 1, "MODEL.NAFLEXVIT.EMBED_DIM": 12, "DATA.NAFLEX.TRAIN_SEQ_LENS": [7]}
    settings |= {"DATA.NAFLEX.EVAL_SEQ_LEN": 7, "DATA.BATCH_SIZE": 24, "DATA.NUM_WORKERS": 0, "TRAIN.EPOCHS": 2}
    settings |= {"DATA.DATASET": "folder", "TRAIN.WARMUP_EPOCHS": 1, "ONLY_CPU": True}
    args = ["--cfg", "naflex/vit_small.yaml", "--data-path", str(small_set), "--output", str(tmp_path), "--opts"]
    main([*args, *words(settings)])
    next(tmp_path.glob("*/*/ckpt_epoch_1.pth")).unlink()
    old = checkpoint(tmp_path, "ckpt_epoch_0.pth")
    old["config"] = "".join(line for line in old["config"].splitlines(True) if "FILL" not in line)
    torch.save(old, next(tmp_path.glob("*/*/ckpt_epoch_0.pth")))
    main([*args, *words(settings)])
    assert "FILL: false" in checkpoint(tmp_path, "ckpt_epoch_1.pth")["config"]
