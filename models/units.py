"""A regression model learns standardised values. A hook on it turns them into the user's units.

The mean and the standard deviation are buffers of the model, so they are in its state dict wherever that goes.
"""

import copy
from typing import Any

import torch
from torch import nn

from vitkiln.models.head import head_tensors

MEAN, STD = "vitkiln_output_mean", "vitkiln_output_std"


def use_units(model: nn.Module, mean: torch.Tensor, std: torch.Tensor) -> None:
    device = next(model.parameters()).device
    if not hasattr(model, MEAN):
        model.register_forward_hook(_to_units)
    model.register_buffer(MEAN, mean.to(device, torch.float32))
    model.register_buffer(STD, std.to(device, torch.float32))


def _to_units(model: nn.Module, _: Any, output: Any) -> Any:
    """In float32, because 16 bits could not tell the years 1990 and 1994 apart."""
    mean, std = getattr(model, MEAN), getattr(model, STD)
    fits = mean is not None and isinstance(output, torch.Tensor) and output.shape[1:] == mean.shape
    return output.float() * std + mean if fits else output  # The task reports an output of another shape.


def drop_units(model: nn.Module) -> None:
    if hasattr(model, MEAN):
        model.register_buffer(MEAN, None)
        model.register_buffer(STD, None)


def described_scale(model: nn.Module) -> dict[str, Any]:
    """For an ONNX file. Its outputs are in the user's units already, but its loss is measured in these."""
    return {} if (std := getattr(model, STD, None)) is None else {"output_std": std.tolist()}


def with_units_in_head(model: nn.Module, samples: Any) -> tuple[nn.Module, dict[str, Any]]:
    """For an export: a copy that needs no hook, and the record with which `standardised` undoes that.

    A model stays as it is if it has no units, or if its head is not the last thing that it applies.
    """
    mean, std = getattr(model, MEAN, None), getattr(model, STD, None)
    if mean is None or std is None:
        return model, {}
    plain, head = copy.deepcopy(model), head_tensors(model, len(mean))
    drop_units(plain)
    for name, tensor in plain.state_dict().items():
        if name in head:
            tensor.copy_(tensor * std + mean if name.endswith("bias") else tensor * _by_row(std, tensor))
    if not ((plain(samples) - model(samples)).abs() <= 1e-3 * std + 1e-6 * mean.abs()).all():
        return model, {}
    return plain, {"units": {"mean": mean.tolist(), "std": std.tolist(), "head": head}}


def standardised(tensors: dict[str, torch.Tensor], units: dict[str, Any] | None) -> dict[str, torch.Tensor]:
    """An export's tensors as the checkpoint had them, to run in 16 bits or to train further."""
    if not units:
        return tensors
    mean, std = torch.tensor(units["mean"]), torch.tensor(units["std"])
    head = {
        name: (tensors[name] - mean) / std if name.endswith("bias") else tensors[name] / _by_row(std, tensors[name])
        for name in units["head"]
    }
    return tensors | head | {MEAN: mean, STD: std}


def _by_row(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))
