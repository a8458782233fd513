"""`build_model`: makes a model with timm, transformers or the user's factory, and loads its pretrained weights."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import timm
import torch
from timm.layers import DropPath
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import is_set, layer_of
from vitkiln.data import Normalisation
from vitkiln.data.shapes import Patches
from vitkiln.models.classes import imagenet_classes
from vitkiln.models.huggingface import create_huggingface
from vitkiln.models.image_text import ImageTextModel
from vitkiln.models.naflex import adapt_naflex
from vitkiln.models.published import describe_published
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import create_by_name, create_by_type, is_timms
from vitkiln.models.weights.load import load_head, load_pretrained, load_whole, match_timms_head, start_new_head
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function, user_code

_NORMALISATION_KEYS = ("DATA.MEAN_AND_STD_TYPE", "DATA.MEAN", "DATA.STD")


def build_model(
    config: CfgNode, classes: Sequence[str] | None = None, *, reader: WeightsReader | None = None
) -> nn.Module:
    """Return the model on the CPU, with its pretrained weights. Call `build_loader` first, for `MODEL.NUM_CLASSES`.

    `classes` are the data's. Without them, a pretrained head can only be matched to ImageNet's standard lists.
    """
    spec = ModelSpec.from_config(config)
    # The commands take the normalisation from the weights. In a user's own loop, `build_loader` has not.
    is_settled = any(is_set(config, key) or layer_of(config, key) == Layer.WEIGHTS for key in _NORMALISATION_KEYS)
    if spec.is_published and not spec.weights and not is_settled:
        _check_normalisation(spec)
    if classes is None and not spec.text and config.DATA.DATASET.startswith("imagenet"):
        classes = imagenet_classes(spec.num_outputs, "imagenet-22k")
    return create_model(spec, classes, reader)


def _check_normalisation(spec: ModelSpec) -> None:
    described = describe_published(spec)
    if "mean" not in described:
        return
    needed = Normalisation.for_channels(described["mean"], described["std"], spec.channels)
    used = spec.preprocessing.input_format.normalisation
    if str(needed) != str(used):
        raise ModelError(
            f"{spec.name} was trained with {needed}, but this config's loaders give {used}. Set DATA.MEAN to "
            f"{list(described['mean'])} and DATA.STD to {list(described['std'])} or, to keep those, "
            "DATA.MEAN_AND_STD_TYPE to default."
        )


def create_model(spec: ModelSpec, classes: Sequence[str] | None, reader: WeightsReader | None = None) -> nn.Module:
    """Return the model with the weights that `spec` names. With `classes` empty, its head is a projection."""
    reader = reader or WeightsReader()
    if spec.text:
        return _create_image_text(spec, classes, reader)
    from_library = spec.is_published and not spec.weights

    model: nn.Module
    if spec.type == "factory":
        model = _create_with_factory(spec)
    elif spec.type == "transformers":
        model = create_huggingface(spec, from_library)
        published = Weights(spec.name, model.state_dict(), model.label_names)
        model.reset_classifier(spec.num_outputs)
    elif spec.type == "timm":
        model = create_by_name(spec, spec.num_outputs, from_library)
    else:
        model = create_by_type(spec)
    _adapt(model, spec)

    if spec.weights:
        load_pretrained(model, reader.read(spec.weights), spec, classes)
    elif from_library and spec.type == "transformers":
        load_head(model, published.with_class_list(spec.class_list), spec, classes)
    elif from_library:
        match_timms_head(model, spec, classes)
    elif spec.type != "factory":  # A factory may have loaded a trained head.
        start_new_head(model, spec, classes)
    return model


def _create_image_text(spec: ModelSpec, classes: Sequence[str] | None, reader: WeightsReader) -> nn.Module:
    """Return both towers. The pretrained weights are the image tower's, unless they hold both."""
    assert spec.text
    weights = reader.read(spec.weights) if spec.weights else None
    has_both_towers = weights is not None and "log_scale" in weights.tensors
    tower = replace(spec.without_weights() if has_both_towers else spec, text=None, num_outputs=spec.text.embed_dim)
    model = ImageTextModel(create_model(tower, [], reader), spec.text)
    if weights and has_both_towers:
        load_whole(model, weights)
    if classes:
        model.set_classes(classes)
    return model


def _create_with_factory(spec: ModelSpec) -> nn.Module:
    factory = load_function("MODEL.FACTORY", spec.name, ModelError)
    name = getattr(factory, "__name__", "")
    if timm.is_model(name) and timm.model_entrypoint(name) is factory:
        # A function under timm's `@register_model` takes timm's arguments, and not a config.
        return create_by_name(replace(spec, name=name), spec.num_outputs, spec.timm_pretrained)
    if spec.timm_pretrained:
        log.warning(f"MODEL.TIMM.PRETRAINED loads no weights unless {spec.name} itself reads that key.")
    config = spec.config_for_factory()
    with user_code(f"MODEL.FACTORY {spec.name}"):
        model = factory(config)
    if not isinstance(model, nn.Module):
        raise ModelError(f"MODEL.FACTORY: {spec.name} must return an nn.Module, not {type(model).__name__}.")
    return model


def _adapt(model: Any, spec: ModelSpec) -> None:
    """Make a new model take our batches, and apply the settings that hold for every kind of model."""
    if not is_timms(model):
        # Batches lie in channels-last memory, on which the common `x.view(len(x), -1)` fails.
        model.register_forward_pre_hook(_contiguous_input)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        # Lazy layers get their shapes from the first input. The optimiser and DDP need them before that.
        with evaluating(model), user_code("the model, on an example batch that sets the shapes of its lazy layers"):
            model(spec.example(2))
    if spec.uniform_drop_path:
        # timm raises the rate linearly, which halves its mean, and gives the first block no such layer at all.
        names = [name for name, _ in model.named_modules() if re.search(r"(^|\.)drop_path\d?$", name)]
        if not names:
            raise ModelError(f"MODEL.DROP_PATH_UNIFORM: {type(model).__name__} has no layers called drop_path.")
        for name in names:
            model.set_submodule(name, DropPath(spec.drop_path_rate))
    if isinstance(spec.preprocessing.shape, Patches):
        adapt_naflex(model, spec.fills_sequence, spec.drops_tokens)
    if spec.grad_checkpointing:
        try:
            model.set_grad_checkpointing(True)
        except (AttributeError, AssertionError, NotImplementedError):
            raise ModelError(
                f"TRAIN.USE_CHECKPOINT: {type(model).__name__} cannot checkpoint activations. That takes a method "
                "set_grad_checkpointing(enable), as most of timm's models have."
            ) from None


def _contiguous_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.contiguous() if isinstance(value, torch.Tensor) else value for value in inputs)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the block in eval mode and without gradients, and then give each module its mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
