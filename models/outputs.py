"""A model's outputs by name, from one forward pass."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from vitkiln.data.logits.outputs import EMBEDDING as EMBEDDING
from vitkiln.data.logits.outputs import LOGITS as LOGITS
from vitkiln.data.logits.outputs import PATCHES as PATCHES
from vitkiln.utils.errors import ModelError

from .classes import OpenVocabularyModel, as_logits
from .feature_maps import as_feature_map
from .head import head_modules
from .huggingface import HuggingFaceModel

# The logits and the embedding are float32 tensors with a row for each sample. The patches are a `FeatureMap`.
Outputs = dict[str, Any]


def outputs_of(model: nn.Module, samples: Any, names: Collection[str], num_outputs: int) -> Outputs:
    """`num_outputs` is the head's width, or 0 without a head."""
    with recording(model, names, num_outputs) as recorded:
        output = model(samples)
    outputs = recorded.features(samples, output)
    return outputs | {LOGITS: as_logits(output, num_outputs)} if LOGITS in names else outputs


class Recorded:
    """What passes through a model on its way to the head."""

    def __init__(self, model: nn.Module, names: Collection[str], num_outputs: int) -> None:
        self._model, self._names, self._num_outputs = model, names, num_outputs
        self.tower = model.get_submodule("image") if isinstance(model, OpenVocabularyModel) else model
        self.head_inputs: list[torch.Tensor] = []
        self.maps: list[Any] = []

    def features(self, samples: Any, output: Any = None) -> Outputs:
        """The embedding and the patches, as far as they were asked for. Without a head, `output` is the embedding."""
        outputs, model = {}, type(self._model).__name__
        if EMBEDDING in self._names and self._num_outputs and not self.head_inputs:
            raise ModelError(
                f"Cannot tell the features of {model} from its logits: it runs no linear or convolutional layer with "
                f"{self._num_outputs} outputs. Make its head such a layer."
            )
        if EMBEDDING in self._names:
            # DeiT has two heads, and timm takes the mean of their inputs as its features.
            pooled = self.head_inputs if self._num_outputs else [output]
            outputs[EMBEDDING] = torch.stack(list(map(_as_features, pooled))).mean(0)
        if PATCHES in self._names and not self.maps:
            raise ModelError(
                f"{model} gives no patch features. They are what its method forward_features returns, as in timm's "
                "models, and its forward must call that method."
            )
        if PATCHES in self._names:
            return outputs | {PATCHES: as_feature_map(self.maps[0], samples, self.tower)}
        return outputs


@contextmanager
def recording(model: nn.Module, names: Collection[str], num_outputs: int) -> Iterator[Recorded]:
    """For a caller that runs the model, or a wrapper around it, once inside this block."""
    recorded = Recorded(model, names, num_outputs)
    tower, pooled, maps = recorded.tower, recorded.head_inputs, recorded.maps
    with ExitStack() as hooks:
        if EMBEDDING in names and num_outputs and tower is not model:
            hooks.enter_context(tower.register_forward_hook(lambda _, __, output: pooled.append(output)))
        elif EMBEDDING in names and num_outputs:
            for head in head_modules(model, num_outputs):
                hooks.enter_context(head.register_forward_pre_hook(lambda *call: pooled.append(pooled_input(*call))))
        if PATCHES in names and isinstance(tower, HuggingFaceModel):
            hooks.enter_context(tower.body.register_forward_hook(lambda *call: maps.append(_in_order(call[2]))))
        elif PATCHES in names and hasattr(tower, "forward_features"):
            hooks.enter_context(_noting_features(tower, maps))
        yield recorded


def _in_order(output: Any) -> Any:
    """A transformers model's last hidden state. MAE shuffles its patches, even when it hides none."""
    if (order := getattr(output, "ids_restore", None)) is None:
        return output[0]
    return torch.cat([output[0][:, :1], output[0][:, 1:].take_along_dim(order[..., None], 1)], 1)


@contextmanager
def _noting_features(model: Any, results: list[Any]) -> Iterator[None]:
    """A method has no hooks, so an attribute hides it for the while."""
    method = model.forward_features

    def noting(*args: Any, **kwargs: Any) -> Any:
        results.append(method(*args, **kwargs))
        return results[-1]

    model.forward_features = noting
    try:
        yield
    finally:
        del model.forward_features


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
