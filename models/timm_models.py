"""timm's models: any by its name, checked against what the loader will feed it, and the `MODEL.TYPE`s with own keys.

Those are plain timm models too, so timm can load their exports.
"""

import difflib
import json
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.models.naflexvit import NaFlexVit
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import CODE_KEYS, config_values, with_values
from vitkiln.models.weights.names import starting_weights
from vitkiln.models.weights.read import not_timms, read_description, timm_pretrained_cfg
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log, muted
from vitkiln.utils.user_code import load_function, user_code

Architecture = tuple[str, dict[str, Any]]


def create_by_name(config: CfgNode, name: str, num_classes: int | None, pretrained: bool) -> nn.Module:
    """With `num_classes` None, the model has the head that it was trained with."""
    _check_registered(name, config)
    required, optional = _arguments(config, name, num_classes)
    model = _create(name, pretrained, required, optional)

    naflex = config.DATA.NAFLEX
    if naflex.ENABLED and isinstance(model, NaFlexVit):
        if model.get_patch_size() != (naflex.PATCH_SIZE,) * 2:
            raise ModelError(f"DATA.NAFLEX.PATCH_SIZE is {naflex.PATCH_SIZE}, but {name} has {model.get_patch_size()}.")
    elif naflex.ENABLED and not _is_users(name):
        raise ModelError(f"MODEL.TIMM.NAME: {name} takes no patches. Set DATA.NAFLEX.ENABLED to false.")
    described = getattr(model, "pretrained_cfg", None)
    if pretrained and described and num_classes not in (None, described["num_classes"]):
        log.info(f"Loaded {name} without its head of {described['num_classes']} outputs; this run needs {num_classes}")
    return model


def check_fills_the_model(config: CfgNode, name: str) -> None:
    """timm loads strictly only if it keeps the published head. Otherwise it leaves missing tensors as they are."""
    try:
        with muted(), torch.random.fork_rng(devices=[]):
            create_by_name(config, name, num_classes=None, pretrained=True)
    except ModelError as error:
        if "Missing key" in str(error):  # A backbone may well leave some of the file's tensors out.
            raise


def describe_pretrained(name: str) -> dict[str, Any]:
    """timm's `pretrained_cfg` for a name, without fetching weights. Empty for a name that building it will refuse."""
    try:
        source, location = timm.models.parse_model_name(name)
        if source == "hf-hub":
            repository, _, revision = location.partition("@")
            file = Path(hf_hub_download(repository, "config.json", revision=revision or None))
        elif source == "local-dir":
            file = Path(location, "config.json")
        else:
            registered = timm.get_pretrained_cfg(name)
            return dict(registered.to_dict()) if registered else {}
        described = json.loads(file.read_bytes())
        return dict(described.get("vitkiln", {})) | timm_pretrained_cfg(described)
    except (RuntimeError, OSError, ValueError, KeyError, AssertionError):
        return {}


def as_timm_if_wrapped(config: CfgNode) -> CfgNode:
    """transformers loads timm's models too, by wrapping them. We build those with timm, and read the same weights."""
    keys = config.MODEL.TRANSFORMERS
    if config.MODEL.TYPE != "transformers" or config.MODEL.FACTORY or config.MODEL.RESUME.lower().endswith(".onnx"):
        return config
    if "architecture" not in (described := read_description(keys.NAME)):
        return config
    arguments = described.get("model_args") or {}
    ours_to_set = ("num_classes", "in_chans", "img_size")
    values = {
        "MODEL.TYPE": "timm",
        "MODEL.TIMM.NAME": described["architecture"],
        "MODEL.TIMM.PRETRAINED": False,
        "MODEL.TIMM.ARGS": {name: value for name, value in arguments.items() if name not in ours_to_set},
        "MODEL.PRETRAINED": starting_weights(config),
        "MODEL.TRANSFORMERS.NAME": "",
        "DATA.IN_CHANS": timm_pretrained_cfg(described).get("input_size", [3])[0],
    }
    return with_values(config, values)


def _check_registered(name: str, config: CfgNode) -> None:
    if ":" in name or timm.is_model(name):  # With a colon it names a hub or a folder, not the registry.
        return
    # A module that the config names may register the model. Training has imported it by now, but `predict` has not.
    for key in CODE_KEYS:
        if reference := config_values(config)[key]:
            load_function(key, reference, ModelError)
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, timm.list_models(), n=1, cutoff=0)[0]
        raise ModelError(
            f"MODEL.TIMM.NAME: timm has no model {name}. Did you mean {nearest}? If a module of yours registers it, "
            f"add: --opts MODEL.FACTORY YOUR_MODULE:{name}"
        )


def _is_users(name: str) -> bool:
    return timm.is_model(name) and not timm.model_entrypoint(name).__module__.startswith("timm.")


def _arguments(config: CfgNode, name: str, num_classes: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arguments that the model must take, and those that are dropped if it does not."""
    naflex, given = config.DATA.NAFLEX, config.MODEL.TIMM.ARGS
    required: dict[str, Any] = {"num_classes": num_classes, "in_chans": config.DATA.IN_CHANS}
    optional = {"drop_rate": config.MODEL.DROP_RATE, "drop_path_rate": config.MODEL.DROP_PATH_RATE}
    if not naflex.ENABLED:
        optional["img_size"] = config.DATA.IMG_SIZE
    if not naflex.ENABLED and config.TRAIN.SIZE_SCHEDULE:
        optional["dynamic_img_size"] = True  # A plain ViT then resamples its positions to each size.
    if naflex.ENABLED and name.startswith(("vit_", "eva")):
        required["use_naflex"] = True
    if naflex.TOKEN_DROP:
        optional["pos_embed_use_grid_sample"] = True  # As an argument, so that an export records it.
    if naflex.ENABLED and naflex.PATCH_SIZE_CHOICES:
        required["enable_patch_interpolator"] = True
    for argument in given.keys() & required.keys():
        if given[argument] != required[argument]:
            raise ModelError(f"MODEL.TIMM.ARGS: {argument} must be {required[argument]} for this data; leave it out.")
    if _is_users(name) and config.DATA.IN_CHANS == 3:  # A user's model may take colour images and no such argument.
        optional["in_chans"] = required.pop("in_chans")
    return required | given, {key: value for key, value in optional.items() if value and key not in given}


def _create(name: str, pretrained: bool, required: dict[str, Any], optional: dict[str, Any]) -> nn.Module:
    """timm cannot tell which arguments a model takes, so an optional one is dropped when the model rejects it."""
    try:
        with user_code(f"the registered model {name}") if _is_users(name) else nullcontext():
            return timm.create_model(name, pretrained=pretrained, **required, **optional)
    except KeyError:
        if ":" not in name:
            raise
        raise not_timms(name) from None
    except (TypeError, RuntimeError, OSError, ValueError, AssertionError) as error:
        rejected = [key for key in optional if isinstance(error, TypeError) and f"'{key}'" in str(error)]
        if not rejected and _is_users(name):
            raise
        if not rejected and isinstance(error, TypeError):
            raise ModelError(f"MODEL.TIMM.ARGS: cannot build {name}: {error}") from None
        if not rejected:
            raise ModelError(f"MODEL.TIMM.NAME: cannot build or fetch {name}: {error}") from None
    for key in rejected:
        if key.startswith("drop"):
            log.warning("MODEL.%s does nothing for %s, which has no such option.", key.upper(), name)
    return _create(name, pretrained, required, {key: value for key, value in optional.items() if key not in rejected})


def _naflexvit(config: CfgNode) -> Architecture:
    keys = config.MODEL.NAFLEXVIT
    return "naflexvit_base_patch16_gap", {
        "patch_size": keys.PATCH_SIZE,
        "embed_dim": keys.EMBED_DIM,
        "depth": keys.DEPTH,
        "num_heads": keys.NUM_HEADS,
        "mlp_ratio": keys.MLP_RATIO,
        "init_values": keys.LAYER_SCALE or 0,
        "reg_tokens": keys.REG_TOKENS,
        "global_pool": keys.GLOBAL_POOL,
        "class_token": keys.GLOBAL_POOL == "token",
        "fc_norm": keys.GLOBAL_POOL == "avg",
        "drop_rate": config.MODEL.DROP_RATE,
        "enable_patch_interpolator": bool(config.DATA.NAFLEX.PATCH_SIZE_CHOICES),
        "use_key_only_attn_mask": True,
        "pos_embed_grid_size": tuple(keys.POS_GRID),
        # timm has two ways to resample the position table. The default reads each image's grid back from the device,
        # and `grid_sample` is slow on a CPU. Without antialiasing, both give the same result.
        "pos_embed_antialias": False,
        "pos_embed_use_grid_sample": not config.ONLY_CPU and _can_train_with_grid_sample(),
    }


def _can_train_with_grid_sample() -> bool:
    """On MPS it has no backward pass in torch 2.11."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def _as_arguments(node: CfgNode, *names: str) -> dict[str, Any]:
    """For keys whose name in lower case is timm's name for the argument."""
    return {key.lower(): node[key] for key in names}


def _tiny_vit(config: CfgNode) -> Architecture:
    names = ("EMBED_DIMS", "DEPTHS", "NUM_HEADS", "WINDOW_SIZES", "MLP_RATIO", "MBCONV_EXPAND_RATIO", "LOCAL_CONV_SIZE")
    # TinyViT and Swin apply dropout inside their blocks, where timm's `drop_rate` would apply it before the head.
    return "tiny_vit_21m_224", _as_arguments(config.MODEL.TINY_VIT, *names) | {"proj_drop_rate": config.MODEL.DROP_RATE}


def _swin_arguments(config: CfgNode, keys: CfgNode) -> dict[str, Any]:
    names = ("PATCH_SIZE", "EMBED_DIM", "DEPTHS", "NUM_HEADS", "WINDOW_SIZE", "MLP_RATIO", "QKV_BIAS")
    return _as_arguments(keys, *names) | {"img_size": config.DATA.IMG_SIZE, "proj_drop_rate": config.MODEL.DROP_RATE}


def _swin(config: CfgNode) -> Architecture:
    return "swin_tiny_patch4_window7_224", _swin_arguments(config, config.MODEL.SWIN)


def _swinv2(config: CfgNode) -> Architecture:
    keys = config.MODEL.SWINV2
    return "swinv2_tiny_window8_256", _swin_arguments(config, keys) | _as_arguments(keys, "PRETRAINED_WINDOW_SIZES")


def _clip(config: CfgNode) -> Architecture:
    """TinyViT's teacher. Its projection and head are two linear maps in a row, which load as one."""
    return "vit_large_patch14_clip_quickgelu_224", {
        "img_size": config.DATA.IMG_SIZE,
        "drop_rate": config.MODEL.DROP_RATE,
        "dynamic_img_size": bool(config.TRAIN.SIZE_SCHEDULE),
    }


_ARCHITECTURES: dict[str, Callable[[CfgNode], Architecture]] = {
    "naflexvit": _naflexvit,
    "tiny_vit": _tiny_vit,
    "swin": _swin,
    "swinv2": _swinv2,
    "clip_vit_large14_224": _clip,
}


def create_by_type(config: CfgNode) -> nn.Module:
    name, arguments = _ARCHITECTURES[config.MODEL.TYPE](config)
    arguments |= {"in_chans": config.DATA.IN_CHANS, "drop_path_rate": config.MODEL.DROP_PATH_RATE}
    try:
        return timm.create_model(name, num_classes=config.MODEL.NUM_CLASSES, **arguments | config.MODEL.TIMM.ARGS)
    except (TypeError, ValueError, AssertionError) as error:
        raise ModelError(f"MODEL.TYPE {config.MODEL.TYPE}: timm cannot build it with these settings: {error}") from None
