"""`build_model`: chooses the backend that makes the model, and loads its pretrained weights."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from timm.layers import DropPath
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import is_set, layer_of, with_values
from vitkiln.data import Normalisation
from vitkiln.data.build import build_input_format
from vitkiln.models.classes import imagenet_classes
from vitkiln.models.factory import adapt_custom_model, create_from_factory
from vitkiln.models.huggingface import HuggingFaceModel, create_huggingface, describe_processor
from vitkiln.models.image_text import ImageTextModel
from vitkiln.models.naflex import accept_dropped_tokens
from vitkiln.models.timm_models import create_by_name, create_by_type, describe_pretrained
from vitkiln.models.weights.load import (
    has_known_order,
    load_for_fine_tuning,
    load_head,
    load_whole,
    named_or_listed,
    start_new_head,
    unknown_order,
    with_class_list,
)
from vitkiln.models.weights.names import published_name
from vitkiln.models.weights.read import Weights, WeightsReader, read_weights, timm_classes
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

_TIMM_LOADING_ARGUMENTS = ("checkpoint_path", "cache_dir", "pretrained_cfg", "pretrained_cfg_overlay")


def build_model(
    config: CfgNode, classes: Sequence[str] | None = None, *, reader: WeightsReader | None = None
) -> nn.Module:
    """The model on the CPU, with its pretrained weights. Call `build_loader` first: it sets `MODEL.NUM_CLASSES`.

    `classes` are the data's. Without them, a pretrained head can only be matched to ImageNet's standard lists.
    """
    reader = reader or WeightsReader()
    if not config.MODEL.PRETRAINED and (name := published_name(config)):
        _check_normalisation(name, config)
    if config.TEXT.ENABLED:
        return _build_image_text(config, classes, reader)
    model = _create_classifier(config, pretrained=config.MODEL.TIMM.PRETRAINED and not config.MODEL.PRETRAINED)
    if classes is None and config.DATA.DATASET.startswith("imagenet"):
        classes = imagenet_classes(config.MODEL.NUM_CLASSES, "imagenet-22k")
    if config.MODEL.PRETRAINED:
        load_for_fine_tuning(model, with_class_list(reader.read(config.MODEL.PRETRAINED), config), config, classes)
    elif isinstance(model, HuggingFaceModel) and not config.MODEL.FACTORY:
        _match_huggingface_head(model, config, classes)
    elif config.MODEL.TIMM.PRETRAINED and not config.MODEL.FACTORY:
        _match_timms_head(model, config, classes)
    elif not config.MODEL.FACTORY:  # A factory may have loaded a trained head.
        start_new_head(model, config, classes)
    if config.TRAIN.USE_CHECKPOINT:
        _checkpoint_activations(model)
    return model


def _check_normalisation(name: str, config: CfgNode) -> None:
    """The commands take it from the weights. In a user's own loop, `build_loader` has taken it from the config."""
    described = (describe_processor if config.MODEL.TYPE == "transformers" else describe_pretrained)(name)
    keys = ("DATA.MEAN_AND_STD_TYPE", "DATA.MEAN", "DATA.STD")
    if "mean" not in described or any(is_set(config, key) or layer_of(config, key) == Layer.WEIGHTS for key in keys):
        return
    needed = Normalisation.for_channels(described["mean"], described["std"], config.DATA.IN_CHANS)
    if str(needed) != str(used := build_input_format(config).normalisation):
        raise ModelError(
            f"{name} was trained with {needed}, but this config's loaders give {used}. Set DATA.MEAN to "
            f"{list(described['mean'])} and DATA.STD to {list(described['std'])} or, to keep those, "
            "DATA.MEAN_AND_STD_TYPE to default."
        )


def build_untrained(config: CfgNode, classes: Sequence[str] | None = None) -> nn.Module:
    """For a caller that brings all the weights itself. The pretrained ones are not needed, and may be gone."""
    return build_model(_without_pretrained(config), classes)


def _without_pretrained(config: CfgNode) -> CfgNode:
    # Those arguments tell timm where to read and cache weights. They may also come from someone else's checkpoint.
    arguments = {name: value for name, value in config.MODEL.TIMM.ARGS.items() if name not in _TIMM_LOADING_ARGUMENTS}
    sources = {"MODEL.PRETRAINED": "", "MODEL.TIMM.PRETRAINED": False, "MODEL.TRANSFORMERS.PRETRAINED": False}
    return with_values(config, sources | {"MODEL.TIMM.ARGS": arguments})


def _create_classifier(config: CfgNode, pretrained: bool) -> nn.Module:
    if config.MODEL.FACTORY:
        model = create_from_factory(config)
    elif config.MODEL.TYPE == "timm":
        model = create_by_name(config, config.MODEL.TIMM.NAME, config.MODEL.NUM_CLASSES, pretrained)
    elif config.MODEL.TYPE == "transformers":
        model = create_huggingface(config, config.MODEL.TRANSFORMERS.PRETRAINED and not config.MODEL.PRETRAINED)
        if config.MODEL.PRETRAINED:
            model.reset_classifier(config.MODEL.NUM_CLASSES)
    else:
        model = create_by_type(config)
    adapt_custom_model(model, config)
    if config.MODEL.DROP_PATH_UNIFORM:
        _use_one_drop_path_rate(model, config.MODEL.DROP_PATH_RATE)
    if config.DATA.NAFLEX.TOKEN_DROP:
        accept_dropped_tokens(model)
    return model


def _build_image_text(config: CfgNode, classes: Sequence[str] | None, reader: WeightsReader) -> nn.Module:
    """`MODEL.PRETRAINED` is for the image tower, unless it holds both towers."""
    weights = reader.read(config.MODEL.PRETRAINED) if config.MODEL.PRETRAINED else None
    has_both_towers = weights is not None and "log_scale" in weights.tensors
    as_classifier = {"TEXT.ENABLED": False, "MODEL.NUM_CLASSES": config.TEXT.EMBED_DIM}
    tower_config = with_values(_without_pretrained(config) if has_both_towers else config, as_classifier)
    model = ImageTextModel(build_model(tower_config, classes=[], reader=reader), config)
    if weights and has_both_towers:
        load_whole(model, weights)
    if classes:
        model.set_classes(classes)
    return model


def _match_timms_head(model: Any, config: CfgNode, classes: Sequence[str] | None) -> None:
    """timm keeps a pretrained head of the right width and drops any other, whatever their classes. Match by name."""
    described, name = getattr(model, "pretrained_cfg", {}), config.MODEL.TIMM.NAME
    outputs = described.get("num_classes", 0)
    named = named_or_listed(timm_classes(described), name, config) if classes else None
    known = named or imagenet_classes(outputs, config.MODEL.CLASS_ORDER_22K)
    if known and classes and not set(known).isdisjoint(classes):
        if list(known) != list(classes):
            load_head(model, replace(read_weights(name), classes=named), config, classes)
    elif outputs != config.MODEL.NUM_CLASSES:
        start_new_head(model, config, classes)
    elif classes and (known or not has_known_order(classes, config)):
        if not known:
            log.warning(f"The head starts afresh. To keep it: {unknown_order(name, classes)}")
        model.reset_classifier(outputs)
        start_new_head(model, config, classes)


def _match_huggingface_head(model: HuggingFaceModel, config: CfgNode, classes: Sequence[str] | None) -> None:
    name = config.MODEL.TRANSFORMERS.NAME
    published = Weights(name, model.state_dict(), model.label_names)
    model.reset_classifier(config.MODEL.NUM_CLASSES)
    if config.MODEL.TRANSFORMERS.PRETRAINED:
        load_head(model, with_class_list(published, config), config, classes)
    else:
        start_new_head(model, config, classes)


def _use_one_drop_path_rate(model: nn.Module, rate: float) -> None:
    """timm raises the rate linearly, which halves its mean, and gives the first block no such layer at all."""
    names = [name for name, _ in model.named_modules() if re.search(r"(^|\.)drop_path\d?$", name)]
    if not names:
        raise ModelError(f"MODEL.DROP_PATH_UNIFORM: {type(model).__name__} has no layers called drop_path.")
    for name in names:
        model.set_submodule(name, DropPath(rate))


def _checkpoint_activations(model: Any) -> None:
    try:
        model.set_grad_checkpointing(True)
    except (AttributeError, AssertionError, NotImplementedError):
        raise ModelError(
            f"TRAIN.USE_CHECKPOINT: {type(model).__name__} cannot checkpoint activations. That takes a method "
            "set_grad_checkpointing(enable), as most of timm's models have."
        ) from None
