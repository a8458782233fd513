"""Renaming other repositories' tensors to timm's names, and resizing position tables and stems."""

import inspect
import math
import re
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import resample_abs_pos_embed
from timm.models import adapt_input_conv, naflexvit, vision_transformer
from timm.models.swin_transformer import SwinTransformer
from timm.models.swin_transformer_v2 import SwinTransformerV2
from timm.models.tiny_vit import TinyVit

from vitkiln.models.huggingface import HuggingFaceModel, Tensors, to_huggingface_names
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

_DEEPEST_PREFIX = 10
_TIMM_FILTERS = ("checkpoint_filter_fn", "_filter_fn", "_filter_torchvision_pretrained")
# Buffers that the originals save and timm computes.
_DERIVED = ("attention_bias_idxs", "relative_position_index", "relative_coords_table", "attn_mask")
_TINY_VIT = [
    (r"^patch_embed\.seq\.0\.", "patch_embed.conv1."),
    (r"^patch_embed\.seq\.2\.", "patch_embed.conv2."),
    (r"^layers\.", "stages."),
    (r"\.c\.weight$", ".conv.weight"),
    (r"^norm_head\.", "head.norm."),
]


def convert_names(tensors: Tensors, model: Any) -> Tensors:
    """Return the tensors under the model's names.

    A wrapper, such as Lightning's module, puts a prefix before every name. It may hold other parts too.
    """
    names = model.state_dict().keys()
    converted = _converted(tensors, model)
    matches = len(names & converted.keys())
    if 2 * matches >= len(names):
        return converted

    best: dict[str, Tensors] = {}  # The prefixes under which the most names match.
    for prefix, count in Counter(prefix for name in tensors for prefix in _prefixes(name)).items():
        if 2 * count < len(names):
            continue
        inner = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        candidate = _converted(inner, model)
        found = len(names & candidate.keys())
        if found > matches:
            best, matches = {prefix: candidate}, found
        elif found == matches and best:
            best[prefix] = candidate
    if not best:
        return converted
    plain = [prefix for prefix in best if not re.search("ema|momentum", prefix)] or list(best)
    if len(plain) > 1:
        raise ModelError(
            f"The file holds this model more than once, under {' and '.join(plain)} Save the one that you want alone."
        )
    log.info(f"Taking the tensors whose names begin with {plain[0]}")
    return best[plain[0]]


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:depth]) + "." for depth in range(1, min(len(parts), _DEEPEST_PREFIX + 1))]


def _converted(tensors: Tensors, model: Any) -> Tensors:
    if isinstance(model, HuggingFaceModel):
        return to_huggingface_names(tensors, model)
    state = model.state_dict()
    tensors = {name: value for name, value in tensors.items() if name in state or not name.endswith(_DERIVED)}
    if isinstance(model, TinyVit | SwinTransformer | SwinTransformerV2):
        if any(name.startswith("layers.0.downsample.") for name in tensors):
            renames = _TINY_VIT if isinstance(model, TinyVit) else []
            return {_rename_staged(name, renames): value for name, value in tensors.items()}
    elif isinstance(model, vision_transformer.VisionTransformer) and "visual.class_embedding" in tensors:
        return _from_clip(tensors, model)
    elif isinstance(model, naflexvit.NaFlexVit) and "pos_embed" in tensors:
        return _from_classic_vit(tensors, model)
    return _filtered_by_timm(tensors, model) if tensors.keys() - state.keys() else tensors


def _filtered_by_timm(tensors: Tensors, model: Any) -> Tensors:
    """Apply the function that most of timm's families have for the files of the model's authors, such as DINOv2's."""
    module = inspect.getmodule(type(model))
    functions = [getattr(module, name) for name in _TIMM_FILTERS if hasattr(module, name)]
    if not functions or not type(model).__module__.startswith("timm."):
        return tensors
    parameters = inspect.signature(functions[0]).parameters
    options = {"model": model, "adapt_layer_scale": True}  # DeiT III needs the second, which harms no other ViT.
    copies = {name: value.clone() for name, value in tensors.items()}  # Some filters work in place.
    try:
        filtered = functions[0](copies, **{name: options[name] for name in options.keys() & parameters})
    except (KeyError, ValueError, IndexError, RuntimeError, AssertionError, AttributeError):  # Another model's file.
        return tensors
    names = model.state_dict().keys()
    return dict(filtered) if len(filtered.keys() ^ names) < len(tensors.keys() ^ names) else tensors


def _rename_staged(name: str, renames: list[tuple[str, str]]) -> str:
    """Rename a tensor of Swin's or TinyViT's. They end a stage with the downsampling that begins timm's next one."""
    name = re.sub(r"^layers\.(\d+)\.downsample", lambda found: f"layers.{int(found[1]) + 1}.downsample", name)
    for pattern, replacement in [(r"^head\.", "head.fc."), *renames]:
        name = re.sub(pattern, replacement, name)
    return name


def _from_clip(tensors: Tensors, model: Any) -> Tensors:
    converted = vision_transformer.checkpoint_filter_fn({name: value.float() for name, value in tensors.items()}, model)
    if "head.weight" in tensors:  # timm has made CLIP's projection the head. Multiply the real head into it.
        converted["head.weight"] = tensors["head.weight"].float() @ converted["head.weight"]
        converted["head.bias"] = tensors["head.bias"]
    return converted


def _from_classic_vit(tensors: Tensors, model: Any) -> Tensors:
    # Copied, because timm's filter changes the class token in place.
    converted = naflexvit.checkpoint_filter_fn({name: value.clone() for name, value in tensors.items()}, model)
    for name, target in model.state_dict().items():
        if name in converted:
            continue
        if name.startswith("fc_norm.") and name.removeprefix("fc_") in converted:
            converted[name] = converted.pop(name.removeprefix("fc_"))
        elif name.endswith((".ls1.gamma", ".ls2.gamma")):  # Layer scale starts near 0, which would switch blocks off.
            converted[name] = torch.ones_like(target)
    return converted


def resize_to_fit(name: str, value: torch.Tensor, target: torch.Tensor, model: Any) -> torch.Tensor | None:
    """Return `value` at the shape of `target`, if it is a position table or the first convolution. Otherwise None."""
    if value.ndim != target.ndim:
        return None
    value, result = value.float(), None
    if name.endswith("relative_position_bias_table") and target.ndim == 2:
        table = _resize_square(value.T, target.shape[0])
        result = None if table is None else table.T
    elif name.endswith("attention_biases"):
        result = _resize_square(value, target.shape[1])
    elif name.endswith("pos_embed") and target.ndim == 4:
        result = F.interpolate(value.permute(0, 3, 1, 2), target.shape[1:3], mode="bicubic").permute(0, 2, 3, 1)
    elif name == "pos_embed" and target.ndim == 3 and hasattr(model, "patch_embed"):
        prefix = target.shape[1] - math.prod(model.patch_embed.grid_size)
        if math.sqrt(value.shape[1] - prefix).is_integer():
            result = resample_abs_pos_embed(value, model.patch_embed.grid_size, num_prefix_tokens=prefix)
    elif name == f"{getattr(model, 'pretrained_cfg', {}).get('first_conv')}.weight":
        if target.ndim == 4 and (value.shape[1], target.shape[1]) == (3, 1):
            result = adapt_input_conv(1, value)
        elif target.ndim == 2 and value.shape[1] == 3 * target.shape[1] and model.in_chans == 1:
            result = value.view(len(value), -1, 3).sum(2)
    return result if result is not None and result.shape == target.shape else None


def _resize_square(rows: torch.Tensor, length: int) -> torch.Tensor | None:
    """Resize each row as a flattened square, bicubically, as Swin and TinyViT do."""
    old, new = math.isqrt(rows.shape[1]), math.isqrt(length)
    if old * old != rows.shape[1]:
        return None
    return F.interpolate(rows.reshape(1, -1, old, old), (new, new), mode="bicubic").flatten(2)[0]
