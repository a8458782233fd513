"""Finding a model's head, and removing it."""

from collections.abc import Collection
from typing import Any

from torch import nn

from vitkiln.models.classes import OpenVocabularyModel
from vitkiln.utils.errors import ModelError


def head_layers(model: nn.Module, num_outputs: int) -> list[str]:
    """The names of the layers that have a row per class.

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
    return [
        name
        for name, layer in model.named_modules()
        if name and isinstance(layer, nn.Linear | nn.Conv2d) and layer not in besides and len(layer.weight) == count
    ]


def head_modules(model: Any, num_outputs: int) -> list[nn.Module]:
    """The modules that take the pooled features. In some of timm's models, each holds a norm besides its layer."""
    layers = list(map(model.get_submodule, head_layers(model, num_outputs)))
    declared = model.get_classifier() if hasattr(model, "get_classifier") else ()
    outer = [part for part in (declared if isinstance(declared, tuple) else [declared]) if isinstance(part, nn.Module)]
    return list(dict.fromkeys(next((part for part in outer if layer in part.modules()), layer) for layer in layers))


def head_tensors(model: nn.Module, num_outputs: int) -> list[str]:
    prefixes = tuple(f"{layer}." for layer in head_layers(model, num_outputs))
    state = model.state_dict()
    return [name for name in state if name.startswith(prefixes) and state[name].shape[:1] == (num_outputs,)]


def drop_head(model: Any, num_outputs: int) -> nn.Module:
    """Changes the model for good. An image-text model gives its image tower, whose outputs are the embeddings."""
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
