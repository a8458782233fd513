"""A model's head: finding it, removing it, copying it out and in, and the units of a regression head.

A regression model learns standardised values, and a hook on it turns them into the user's units. The mean and the
standard deviation are buffers of the model, so they are in its state dict wherever that goes.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from vitkiln.models.classes import OpenVocabularyModel, as_logits
from vitkiln.utils.errors import ModelError

MEAN, STD = "vitkiln_output_mean", "vitkiln_output_std"


def head_layers(model: nn.Module, num_outputs: int) -> list[str]:
    """Return the names of the layers that have a row per class. DeiT has two, whose outputs it averages.

    timm's and Hugging Face models say which those are. In any other, it is the last layer with that many outputs.
    """
    declared = getattr(model, "classifier_names", ()) or getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    layers = [declared] if isinstance(declared, str) else list(declared)
    prefixes = tuple(f"{layer}." for layer in layers)
    shapes = {value.shape[:1] for name, value in model.state_dict().items() if name.startswith(prefixes)}
    if shapes == {(num_outputs,)}:
        return layers
    return layers_with_outputs(model, num_outputs)[-1:]


def layers_with_outputs(model: nn.Module, count: int, besides: Collection[nn.Module] = ()) -> list[str]:
    """Return the names of the linear and convolutional layers that have `count` outputs."""
    return [
        name
        for name, layer in model.named_modules()
        if name and isinstance(layer, nn.Linear | nn.Conv2d) and layer not in besides and len(layer.weight) == count
    ]


def head_modules(model: Any, num_outputs: int) -> list[nn.Module]:
    """Return the modules that take the pooled features. In some of timm's models, each holds a norm and its layer."""
    declared = model.get_classifier() if hasattr(model, "get_classifier") else ()
    parts = [part for part in (declared if isinstance(declared, tuple) else [declared]) if isinstance(part, nn.Module)]
    owners = {layer: part for part in reversed(parts) for layer in part.modules()}
    layers = map(model.get_submodule, head_layers(model, num_outputs))
    return list(dict.fromkeys(owners.get(layer, layer) for layer in layers))


def head_tensors(model: nn.Module, num_outputs: int) -> list[str]:
    """Return the names in the state dict that have a row per class."""
    prefixes = tuple(f"{layer}." for layer in head_layers(model, num_outputs))
    state = model.state_dict()
    return [name for name in state if name.startswith(prefixes) and state[name].shape[:1] == (num_outputs,)]


def drop_head(model: Any, num_outputs: int) -> nn.Module:
    """Remove the head for good. Of an image-text model, return the image tower, whose outputs are the embeddings."""
    if isinstance(model, OpenVocabularyModel):
        return model.get_submodule("image")
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(0)
    else:
        if not (head := head_layers(model, num_outputs)):
            raise ModelError(f"{type(model).__name__} has no layer with {num_outputs} outputs to remove as its head.")
        for name in head:
            model.set_submodule(name, nn.Identity())
    headless: nn.Module = model
    return headless


def pooled_input(head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Return a head's input as a row for each sample. Some models apply their head at each position, and then pool."""
    values = inputs[0]
    if values.ndim == 2:
        return values
    return values.flatten(1, -2).mean(1) if isinstance(head, nn.Linear) else values.flatten(2).mean(2)


def _linear_layers(model: nn.Module, num_outputs: int) -> list[Any]:
    layers: list[Any] = list(map(model.get_submodule, head_layers(model, num_outputs)))
    if not layers or not all(isinstance(layer, nn.Linear | nn.Conv2d) for layer in layers):
        raise ModelError(f"{type(model).__name__} has no linear layer with {num_outputs} outputs to fit as its head.")
    return layers


def copy_of_head(model: nn.Module, num_outputs: int) -> nn.Linear:
    """Return a layer that maps `head_inputs` to the model's outputs, in the user's units if it has any."""
    layer = _linear_layers(model, num_outputs)[0]
    weight = layer.weight.detach().flatten(1)
    head = nn.Linear(weight.shape[1], len(weight), bias=layer.bias is not None, device="meta")
    head.weight = nn.Parameter(weight.clone())
    if layer.bias is not None:
        head.bias = nn.Parameter(layer.bias.detach().clone())
    if units := units_of(model):
        use_units(head, *units)
    return head


@torch.no_grad()
def write_head(model: nn.Module, head: nn.Linear) -> None:
    """Copy the weights of a `copy_of_head` back into the model."""
    for layer in _linear_layers(model, head.out_features):
        layer.weight.copy_(head.weight.view_as(layer.weight))
        if layer.bias is not None:
            layer.bias.copy_(head.bias)


@contextmanager
def noting_head_inputs(model: nn.Module, num_outputs: int) -> Iterator[Callable[[], torch.Tensor]]:
    """Yield a function that returns the `head_inputs` of the caller's one forward pass in this block."""
    inputs: list[torch.Tensor] = []
    with ExitStack() as hooks:
        for layer in _linear_layers(model, num_outputs):
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda *call: inputs.append(pooled_input(*call).float()))
            )
        yield lambda: torch.stack(inputs).mean(0)


def head_inputs(model: nn.Module, samples: Any, num_outputs: int) -> torch.Tensor:
    """Return the input of the head's linear layer. Unlike the embedding, it comes after any norm of the head's.

    It refuses a model that does more than pool and average after its head, which a fitted head would not allow for.
    """
    outputs: list[torch.Tensor] = []

    def note(layer: nn.Module, given: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        # A head of zeros would pass any check, so the model goes on with other outputs.
        marked = torch.linspace(-1, 3, output.numel(), device=output.device).view(output.shape).to(output.dtype)
        outputs.append(pooled_input(layer, (marked,)).float())
        return marked.clone()

    with noting_head_inputs(model, num_outputs) as inputs, ExitStack() as hooks:
        for layer in _linear_layers(model, num_outputs):
            hooks.enter_context(layer.register_forward_hook(note))
        logits = as_logits(model(samples), num_outputs)
    if outputs:
        mean, std = getattr(model, MEAN, 0.0), getattr(model, STD, 1.0)
        gap = (torch.stack(outputs).mean(0) * std + mean - logits).abs()
        if (gap <= 0.03 * std + 1e-6 * abs(mean)).all():
            return inputs()
    raise ModelError(
        f"The outputs of {type(model).__name__} are not those of its last layer with {num_outputs} outputs, so a head "
        "cannot be fitted to its features. Fine-tune it with TRAIN.FREEZE backbone instead."
    )


def units_of(model: nn.Module) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return a regression model's mean and standard deviation."""
    mean = getattr(model, MEAN, None)
    return None if mean is None else (mean, getattr(model, STD))


def use_units(model: nn.Module, mean: torch.Tensor, std: torch.Tensor) -> None:
    """Make the model multiply its outputs by `std`, and add `mean`."""
    device = next(model.parameters()).device
    if not hasattr(model, MEAN):
        model.register_forward_hook(_to_units)
    model.register_buffer(MEAN, mean.to(device, torch.float32))
    model.register_buffer(STD, std.to(device, torch.float32))


def _to_units(model: nn.Module, _: Any, output: Any) -> Any:
    mean, std = getattr(model, MEAN), getattr(model, STD)
    if mean is None or not isinstance(output, torch.Tensor) or output.shape[1:] != mean.shape:
        return output  # The task reports an output of another shape.
    return output.float() * std + mean  # 16 bits could not tell the years 1990 and 1994 apart.


def drop_units(model: nn.Module) -> None:
    if hasattr(model, MEAN):
        model.register_buffer(MEAN, None)
        model.register_buffer(STD, None)


def fold_units(model: nn.Module, samples: Any) -> tuple[nn.Module, dict[str, Any]]:
    """Return a copy whose head gives the user's units without a hook, and an export's entry for `unfold_units`.

    A model stays as it is if it has no units, or if its head is not the last thing that it applies.
    """
    if not (units := units_of(model)):
        return model, {}
    mean, std = units
    folded, head = copy.deepcopy(model), head_tensors(model, len(mean))
    drop_units(folded)
    for name in head:
        tensor = folded.state_dict()[name]
        tensor.copy_(tensor * std + mean if name.endswith("bias") else tensor * _by_row(std, tensor))
    if not ((folded(samples) - model(samples)).abs() <= 1e-3 * std + 1e-6 * mean.abs()).all():
        return model, {}
    return folded, {"units": {"mean": mean.tolist(), "std": std.tolist(), "head": head}}


def unfold_units(tensors: dict[str, torch.Tensor], units: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Return an export's tensors as the checkpoint had them, to run in 16 bits or to train further."""
    mean, std = torch.tensor(units["mean"]), torch.tensor(units["std"])
    unfolded = tensors | {MEAN: mean, STD: std}
    for name in units["head"]:
        tensor = tensors[name]
        unfolded[name] = (tensor - mean) / std if name.endswith("bias") else tensor / _by_row(std, tensor)
    return unfolded


def _by_row(values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (weight.ndim - 1))
