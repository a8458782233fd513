"""`TRAIN.FREEZE`: parts of the model that do not learn, for the whole run or its first epochs."""

import math
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from timm.models import group_parameters
from torch import nn

from vitkiln.models.heads import head_layers, head_tensors
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import BatchNorm

_FEWEST_LAYERS = 4  # A stem, two blocks and a head. With fewer, the model's `group_matcher` has not found its blocks.


class Freezing(NamedTuple):
    patterns: list[str]
    epochs: int  # 0 for the whole run.
    adapts_batch_norm: bool  # Whether frozen batch norms still update their statistics.
    num_outputs: int  # Of the head, which is recognised by that.
    zeroes_new_head: bool


class Freezer:
    """Freezes and thaws parameters. The optimiser holds frozen ones too, and skips them: they have no gradient."""

    def __init__(self, freezing: Freezing, model: nn.Module) -> None:
        self._epochs, num_outputs = freezing.epochs or math.inf, freezing.num_outputs
        self._is_frozen = self._keeps_statistics = False
        names = {name for pattern in freezing.patterns for name in _matching(pattern, model, num_outputs)}
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self._parameters = {name: parameter for name, parameter in trainable.items() if name in names}
        self._batch_norms = [
            layer
            for name, layer in model.named_modules()
            if isinstance(layer, BatchNorm) and not names.isdisjoint((f"{name}.running_mean", f"{name}.weight"))
        ]
        if freezing.adapts_batch_norm:
            self._batch_norms = []
        if not names:
            return

        if len(self._parameters) == len(trainable):
            raise RunError("TRAIN.FREEZE leaves no parameter to train.")
        head = [trainable[name] for name in head_tensors(model, num_outputs) if name in self._parameters]
        if head and freezing.zeroes_new_head and not any(value.any() for value in head):
            raise RunError(
                "TRAIN.FREEZE includes a head of zeros, through which nothing learns. Set MODEL.HEAD_INIT random."
            )
        frozen, total = (sum(map(torch.numel, group.values())) for group in (self._parameters, trainable))
        span = f"the first {self._epochs} epochs" if freezing.epochs else "the whole run"
        log.info(f"Freezing {frozen:,} of {total:,} parameters for {span}")

    def set_epoch(self, epoch: int) -> bool:
        """Freeze or thaw for this epoch. Return whether that changed which parameters learn."""
        was_frozen, self._is_frozen = self._is_frozen, bool(self._parameters) and epoch < self._epochs
        self._keeps_statistics = epoch < self._epochs
        for parameter in self._parameters.values():
            parameter.requires_grad_(not self._is_frozen)
        return was_frozen != self._is_frozen

    def keep_statistics(self) -> None:
        """Keep the frozen batch norms from updating their statistics. Call this after `train()`."""
        for layer in self._batch_norms if self._keeps_statistics else ():
            layer.eval()


def _matching(pattern: str, model: nn.Module, num_outputs: int) -> list[str]:
    """Return the names of the parameters and buffers that one entry of `TRAIN.FREEZE` means."""
    names = [*dict(model.named_parameters()), *dict(model.named_buffers())]
    # A model that has a module of that name knows best where its head begins.
    if pattern == "backbone" and not hasattr(model, "backbone") and (head := head_layers(model, num_outputs)):
        return [name for name in names if not name.startswith(tuple(f"{layer}." for layer in head))]
    if pattern == "first_half" and not hasattr(model, pattern):
        return _first_half(model, num_outputs)
    matches = [name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not matches:
        parts = dict.fromkeys(name.partition(".")[0] for name in names)
        raise RunError(f"TRAIN.FREEZE: nothing in the model is called {pattern}. It has {', '.join(parts)}.")
    return matches


def _first_half(model: Any, num_outputs: int) -> list[str]:
    # The order in which a model declares its modules need not be that of its forward pass, so the model must say.
    found = group_parameters(model, model.group_matcher(coarse=False)) if hasattr(model, "group_matcher") else {}
    layers = [found[depth] for depth in sorted(found)]
    names = [name for layer in layers[: len(layers) // 2] for name in layer]
    if len(layers) < _FEWEST_LAYERS or not set(names).isdisjoint(head_tensors(model, num_outputs)):
        raise RunError(
            f"TRAIN.FREEZE first_half cannot tell the order of the layers of {type(model).__name__}. It needs a method "
            f"group_matcher, as timm's models have, that finds at least {_FEWEST_LAYERS} layers and puts the head "
            "last. Name the layers instead, or set TRAIN.FREEZE to []."
        )
    log.info(f"The first half of the {len(layers)} layers ends with {names[-1]}")
    return names
