"""A model's outputs by name, from one forward pass."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from vitkiln.utils.errors import ModelError

from .classes import OpenVocabularyModel, as_logits
from .head import head_modules

LOGITS = "logits"  # Whatever the head gives.
EMBEDDING = "embedding"  # The head's input or, for a model without a head, its output.


def outputs_of(model: nn.Module, samples: Any, names: Collection[str], num_outputs: int) -> dict[str, torch.Tensor]:
    """Each is a float32 tensor with a row for each sample. `num_outputs` is the head's width, or 0 without a head."""
    if EMBEDDING not in names:
        return {LOGITS: as_logits(model(samples), num_outputs)}
    if not num_outputs:
        return {EMBEDDING: _as_features(model(samples))}
    with _recording_features(model, num_outputs) as features:
        output = model(samples)
    if not features:
        raise ModelError(
            f"Cannot tell the features of {type(model).__name__} from its logits: it runs no linear or convolutional "
            f"layer with {num_outputs} outputs. Make its head such a layer."
        )
    # DeiT has two heads, and timm takes the mean of their inputs as its features.
    outputs = {EMBEDDING: torch.stack(list(map(_as_features, features))).mean(0)}
    return outputs | {LOGITS: as_logits(output, num_outputs)} if LOGITS in names else outputs


@contextmanager
def _recording_features(model: nn.Module, num_outputs: int) -> Iterator[list[torch.Tensor]]:
    features: list[torch.Tensor] = []
    with ExitStack() as hooks:
        if isinstance(model, OpenVocabularyModel):
            tower = model.get_submodule("image")
            hooks.enter_context(tower.register_forward_hook(lambda _, __, output: features.append(output)))
        else:
            for head in head_modules(model, num_outputs):
                hooks.enter_context(head.register_forward_pre_hook(lambda *call: features.append(pooled_input(*call))))
        yield features


def pooled_input(head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """Some models apply their head at each position, and pool afterwards."""
    values = inputs[0]
    if values.ndim == 2:
        return values
    return values.flatten(1, -2).mean(1) if isinstance(head, nn.Linear) else values.flatten(2).mean(2)


def _as_features(output: Any) -> torch.Tensor:
    if not isinstance(output, torch.Tensor) or output.ndim < 2:
        raise ModelError(f"Without its head, the model must return a row of features per image, not {output!r:.80}.")
    return output.float().flatten(1)
