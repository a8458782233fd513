"""A model's head as a linear map: its inputs, and reading and writing its weights."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from vitkiln.models.classes import as_logits
from vitkiln.models.head import head_layers
from vitkiln.models.outputs import pooled_input
from vitkiln.models.units import MEAN, STD, use_units
from vitkiln.utils.errors import ModelError


def linear_layers(model: nn.Module, num_outputs: int) -> list[Any]:
    """DeiT has two, whose outputs it averages."""
    layers: list[Any] = list(map(model.get_submodule, head_layers(model, num_outputs)))
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        raise ModelError(f"{type(model).__name__} has no linear layer with {num_outputs} outputs to fit as its head.")
    return layers


def copy_of_head(model: nn.Module, num_outputs: int) -> nn.Linear:
    """From `head_inputs` to the model's outputs, in the user's units if it has any."""
    layer = linear_layers(model, num_outputs)[0]
    weight = layer.weight.detach().flatten(1)
    head = nn.Linear(weight.shape[1], len(weight), bias=layer.bias is not None, device="meta")
    head.weight = nn.Parameter(weight.clone())
    if layer.bias is not None:
        head.bias = nn.Parameter(layer.bias.detach().clone())
    if getattr(model, MEAN, None) is not None:
        use_units(head, getattr(model, MEAN), getattr(model, STD))
    return head


@torch.no_grad()
def write_head(model: nn.Module, head: nn.Linear) -> None:
    for layer in linear_layers(model, head.out_features):
        layer.weight.copy_(head.weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(head.bias)


def head_inputs(model: nn.Module, samples: Any, num_outputs: int) -> torch.Tensor:
    """Unlike the embedding, these come after any norm that belongs to the head.

    It refuses a model that does more than pool and average after its head, which a fitted head would not allow for.
    """
    inputs: list[torch.Tensor] = []
    outputs: list[torch.Tensor] = []

    def note(layer: nn.Module, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        inputs.append(pooled_input(layer, given).float())
        # A head of zeros would pass any check, so the model goes on with other outputs.
        marked = torch.linspace(-1, 3, output.numel(), device=output.device).view(output.shape).to(output.dtype)
        outputs.append(pooled_input(layer, (marked,)).float())
        return marked.clone()

    with ExitStack() as hooks:
        for layer in linear_layers(model, num_outputs):
            hooks.enter_context(layer.register_forward_hook(note))
        logits = as_logits(model(samples), num_outputs)
    if inputs:
        mean, std = getattr(model, MEAN, 0.0), getattr(model, STD, 1.0)
        gap = (torch.stack(outputs).mean(0) * std + mean - logits).abs()
        if (gap <= 0.03 * std + 1e-6 * abs(mean)).all():
            return torch.stack(inputs).mean(0)
    raise ModelError(
        f"The outputs of {type(model).__name__} are not those of its last layer with {num_outputs} outputs, so a head "
        "cannot be fitted to its features. Fine-tune it with TRAIN.FREEZE backbone instead."
    )
