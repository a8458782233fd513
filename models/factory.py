"""Users' own models: `MODEL.FACTORY`, and what any model needs that is not one of timm's."""

from typing import Any

import timm
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.models.example import example_samples
from vitkiln.models.naflex import TokenDropNaFlexVit
from vitkiln.models.timm_models import create_by_name
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function, user_code


def create_from_factory(config: CfgNode) -> nn.Module:
    reference = config.MODEL.FACTORY
    factory = load_function("MODEL.FACTORY", reference, ModelError)
    name = getattr(factory, "__name__", "")
    if timm.is_model(name) and timm.model_entrypoint(name) is factory:
        # A function under timm's `@register_model` takes timm's arguments, and not a config.
        return create_by_name(config, name, config.MODEL.NUM_CLASSES, config.MODEL.TIMM.PRETRAINED)
    if config.MODEL.TIMM.PRETRAINED:
        log.warning("MODEL.TIMM.PRETRAINED loads no weights unless %s itself reads that key.", reference)
    with user_code(f"MODEL.FACTORY {reference}"):
        model = factory(config)
    if not isinstance(model, nn.Module):
        raise ModelError(f"MODEL.FACTORY: {reference} must return an nn.Module, not {type(model).__name__}.")
    return model


def is_timms(model: nn.Module) -> bool:
    return type(model).__module__.startswith("timm.") or type(model) is TokenDropNaFlexVit


def adapt_custom_model(model: nn.Module, config: CfgNode) -> None:
    """Does nothing to a model that is all timm's."""
    if not is_timms(model):
        # Batches lie in channels-last memory, on which the common `x.view(len(x), -1)` fails.
        model.register_forward_pre_hook(_contiguous_input)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        # Lazy layers get their shapes from the first input. The optimiser and DDP need them before that.
        modes = {module: module.training for module in model.modules()}
        model.eval()
        with torch.no_grad(), user_code("the model, on an example batch that sets the shapes of its lazy layers"):
            model(example_samples(config, 2))
        for module, training in modes.items():
            module.training = training


def _contiguous_input(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(value.contiguous() if isinstance(value, torch.Tensor) else value for value in inputs)
