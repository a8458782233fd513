"""`build_model`: a builder for each `MODEL.TYPE`."""

from collections.abc import Callable
from typing import Any

import torch
from timm.models.naflexvit import NaFlexVit, NaFlexVitCfg
from timm.models.tiny_vit import TinyVit
from torch import nn
from yacs.config import CfgNode

from .by_name import build_by_name
from .errors import ModelError


def build_model(config: CfgNode) -> nn.Module:
    """The model on the CPU. Call `build_loader` first: it sets `MODEL.NUM_CLASSES`."""
    model: Any = _BUILDERS[config.MODEL.TYPE](config)
    if config.TRAIN.USE_CHECKPOINT:
        try:
            model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError, NotImplementedError):
            raise ModelError(f"TRAIN.USE_CHECKPOINT: {type(model).__name__} cannot checkpoint activations.") from None
    assert isinstance(model, nn.Module)
    return model


def _naflexvit(config: CfgNode) -> nn.Module:
    own = config.MODEL.NAFLEXVIT
    settings = NaFlexVitCfg(
        patch_size=own.PATCH_SIZE,
        embed_dim=own.EMBED_DIM,
        depth=own.DEPTH,
        num_heads=own.NUM_HEADS,
        mlp_ratio=own.MLP_RATIO,
        init_values=own.LAYER_SCALE,
        reg_tokens=own.REG_TOKENS,
        global_pool=own.GLOBAL_POOL,
        class_token=own.GLOBAL_POOL == "token",
        drop_rate=config.MODEL.DROP_RATE,
        drop_path_rate=config.MODEL.DROP_PATH_RATE,
        enable_patch_interpolator=bool(config.DATA.NAFLEX.PATCH_SIZE_CHOICES),
        use_key_only_attn_mask=True,
        pos_embed_grid_size=tuple(own.POS_GRID),
        # timm's default path reads each image's grid back from the device, and its other path is slow on a CPU.
        # Without antialiasing the two compute the same.
        pos_embed_antialias=False,
        pos_embed_use_grid_sample=torch.accelerator.is_available() and not config.ONLY_CPU,
    )
    return NaFlexVit(settings, in_chans=config.DATA.IN_CHANS, num_classes=config.MODEL.NUM_CLASSES)


def _tiny_vit(config: CfgNode) -> nn.Module:
    own = config.MODEL.TINY_VIT
    return TinyVit(
        in_chans=own.IN_CHANS,
        num_classes=config.MODEL.NUM_CLASSES,
        embed_dims=tuple(own.EMBED_DIMS),
        depths=tuple(own.DEPTHS),
        num_heads=tuple(own.NUM_HEADS),
        window_sizes=tuple(own.WINDOW_SIZES),
        mlp_ratio=own.MLP_RATIO,
        mbconv_expand_ratio=own.MBCONV_EXPAND_RATIO,
        local_conv_size=own.LOCAL_CONV_SIZE,
        proj_drop_rate=config.MODEL.DROP_RATE,  # TinyViT drops inside its blocks, not before the head.
        drop_path_rate=config.MODEL.DROP_PATH_RATE,
    )


_BUILDERS: dict[str, Callable[[CfgNode], nn.Module]] = {
    "naflexvit": _naflexvit,
    "tiny_vit": _tiny_vit,
    "timm": build_by_name,
}
