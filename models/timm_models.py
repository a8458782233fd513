"""timm's models: any by its name, and the `MODEL.TYPE`s that have keys of their own.

Those types are plain timm models too, so timm can load their exports.
"""

import difflib
from contextlib import nullcontext
from typing import Any

import timm
import torch
from timm.models.naflexvit import NaFlexVit
from torch import nn

from vitkiln.data.shapes import Patches
from vitkiln.models.naflex import MasklessNaFlexVit
from vitkiln.models.published import not_timms
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log, muted
from vitkiln.utils.user_code import load_function, user_code

Arguments = dict[str, Any]

_SWIN_SIZES = ("patch_size", "embed_dim", "depths", "num_heads", "window_size", "mlp_ratio", "qkv_bias")


def is_timms(model: nn.Module) -> bool:
    return type(model).__module__.startswith("timm.") or type(model) is MasklessNaFlexVit


def exempt_from_decay(model: Any) -> set[str]:
    """Return the names and `*patterns*` that get no weight decay, from the two methods that timm's models may have."""
    names = model.no_weight_decay() if hasattr(model, "no_weight_decay") else ()
    words = model.no_weight_decay_keywords() if hasattr(model, "no_weight_decay_keywords") else ()
    return {*names, *(f"*{word}*" for word in words)}


def create_by_name(spec: ModelSpec, num_classes: int | None, pretrained: bool) -> nn.Module:
    """Return timm's model `spec.name`. With `num_classes` None, it has the head that it was published with."""
    name, shape = spec.name, spec.preprocessing.shape
    _check_registered(name, spec.user_code)
    model = _create(name, pretrained, *_arguments(spec, num_classes))
    if isinstance(shape, Patches) and isinstance(model, NaFlexVit):
        if model.get_patch_size() != (shape.patch_size,) * 2:
            raise ModelError(f"DATA.NAFLEX.PATCH_SIZE is {shape.patch_size}, but {name} has {model.get_patch_size()}.")
    elif isinstance(shape, Patches) and not _is_users(name):
        raise ModelError(f"MODEL.TIMM.NAME: {name} takes no patches. Set DATA.NAFLEX.ENABLED to false.")
    described = getattr(model, "pretrained_cfg", None)
    if pretrained and described and num_classes not in (None, described["num_classes"]):
        log.info(f"Loaded {name} without its head of {described['num_classes']} outputs; this run needs {num_classes}")
    return model


def check_published_weights(spec: ModelSpec) -> None:
    """Refuse timm's weights if they lack a tensor. timm itself only notices that if it keeps the published head."""
    try:
        with muted(), torch.random.fork_rng(devices=[]):
            create_by_name(spec, num_classes=None, pretrained=True)
    except ModelError as error:
        if "Missing key" in str(error):  # A backbone may well leave some of the file's tensors out.
            raise


def _check_registered(name: str, code: dict[str, str]) -> None:
    if ":" in name or timm.is_model(name):  # With a colon it names a hub or a folder, not the registry.
        return
    # A module that the config names may register the model. Training has imported it by now, but `predict` has not.
    for key, reference in code.items():
        load_function(key, reference, ModelError)
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)[0]
        raise ModelError(
            f"MODEL.TIMM.NAME: timm has no model {name}. Did you mean {nearest}? If a module of yours registers it, "
            f"add: --opts MODEL.FACTORY YOUR_MODULE:{name}"
        )


def _is_users(name: str) -> bool:
    return timm.is_model(name) and not timm.model_entrypoint(name).__module__.startswith("timm.")


def _arguments(spec: ModelSpec, num_classes: int | None) -> tuple[Arguments, Arguments]:
    """Return the arguments that the model must take, and those that are dropped if it does not."""
    required: Arguments = {"num_classes": num_classes, "in_chans": spec.channels}
    optional: Arguments = {"drop_rate": spec.drop_rate, "drop_path_rate": spec.drop_path_rate}
    if isinstance(spec.preprocessing.shape, Patches):
        if spec.name.startswith(("vit_", "eva")):
            required["use_naflex"] = True
        if spec.varies_patch_size:
            required["enable_patch_interpolator"] = True
        optional["pos_embed_use_grid_sample"] = spec.drops_tokens  # As an argument, so that an export records it.
    else:
        optional["img_size"] = spec.size
        optional["dynamic_img_size"] = bool(spec.size_schedule)  # A plain ViT then resamples its positions.
    for argument, value in required.items():
        if spec.arguments.get(argument, value) != value:
            raise ModelError(f"MODEL.TIMM.ARGS: {argument} must be {value} for this data; leave it out.")
    if _is_users(spec.name) and spec.channels == 3:  # A user's model may take colour images and no such argument.
        optional["in_chans"] = required.pop("in_chans")
    optional = {argument: value for argument, value in optional.items() if value and argument not in spec.arguments}
    return required | spec.arguments, optional


def _create(name: str, pretrained: bool, required: Arguments, optional: Arguments) -> nn.Module:
    """Create the model, and retry without an optional argument that it rejects. timm cannot tell which it takes."""
    try:
        with user_code(f"the registered model {name}") if _is_users(name) else nullcontext():
            return timm.create_model(name, pretrained=pretrained, **required, **optional)
    except KeyError:
        if ":" not in name:
            raise
        raise not_timms(name) from None
    except (TypeError, RuntimeError, OSError, ValueError, AssertionError) as error:
        rejected = [key for key in optional if isinstance(error, TypeError) and f"'{key}'" in str(error)]
        if not rejected:
            if _is_users(name):
                raise
            if isinstance(error, TypeError):
                raise ModelError(f"MODEL.TIMM.ARGS: cannot build {name}: {error}") from None
            raise ModelError(f"MODEL.TIMM.NAME: cannot build or fetch {name}: {error}") from None
    for key in rejected:
        if key.startswith("drop"):
            log.warning(f"MODEL.{key.upper()} does nothing for {name}, which has no such option.")
    return _create(name, pretrained, required, {key: value for key, value in optional.items() if key not in rejected})


def create_by_type(spec: ModelSpec) -> nn.Module:
    """Return the model of a `MODEL.TYPE` that has its sizes in a block of keys."""
    name, arguments = _architecture(spec)
    arguments |= {"in_chans": spec.channels, "drop_path_rate": spec.drop_path_rate, **spec.arguments}
    try:
        return timm.create_model(name, num_classes=spec.num_outputs, **arguments)
    except (TypeError, ValueError, AssertionError) as error:
        raise ModelError(f"MODEL.TYPE {spec.type}: timm cannot build it with these settings: {error}") from None


def _architecture(spec: ModelSpec) -> tuple[str, Arguments]:
    """Return a model of that type in timm, and the arguments that give it our sizes."""
    sizes = spec.sizes
    if spec.type == "naflexvit":
        same_names = ("patch_size", "embed_dim", "depth", "num_heads", "mlp_ratio", "reg_tokens", "global_pool")
        return "naflexvit_base_patch16_gap", {
            **{name: sizes[name] for name in same_names},
            "init_values": sizes["layer_scale"] or 0,
            "class_token": sizes["global_pool"] == "token",
            "fc_norm": sizes["global_pool"] == "avg",
            "drop_rate": spec.drop_rate,
            "enable_patch_interpolator": spec.varies_patch_size,
            "use_key_only_attn_mask": True,
            "pos_embed_grid_size": tuple(sizes["pos_grid"]),
            "pos_embed_antialias": False,
            "pos_embed_use_grid_sample": spec.drops_tokens,
        }
    if spec.type == "clip_vit_large14_224":
        # TinyViT's teacher. Its projection and head are two linear maps in a row, which load as one.
        arguments = {"img_size": spec.size, "drop_rate": spec.drop_rate, "dynamic_img_size": bool(spec.size_schedule)}
        return "vit_large_patch14_clip_quickgelu_224", arguments

    # TinyViT and Swin apply dropout inside their blocks, where timm's `drop_rate` would apply it before the head.
    arguments = {"proj_drop_rate": spec.drop_rate}
    if spec.type == "tiny_vit":
        return "tiny_vit_21m_224", sizes | arguments
    arguments |= {name: sizes[name] for name in _SWIN_SIZES} | {"img_size": spec.size}
    if spec.type == "swinv2":
        return "swinv2_tiny_window8_256", arguments | {"pretrained_window_sizes": sizes["pretrained_window_sizes"]}
    return "swin_tiny_patch4_window7_224", arguments
