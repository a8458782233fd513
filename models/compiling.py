"""`COMPILE`: compiling a model block by block. Blocks that are alike share one graph for each batch shape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from timm.layers import DropPath
from torch import nn

from vitkiln.models.timm_models import is_timms
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import compile_error, has_hooks, prepare_to_compile


def compiles(asked: bool | str, model: nn.Module, device: torch.device) -> bool:
    """Return what a value of `COMPILE` means for this model."""
    return device.type == "cuda" and is_timms(model) if asked == "auto" else bool(asked)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Return the innermost members of lists and sequences that are made of several layers with weights."""
    blocks = []
    for child in module.children():
        layers = sum(next(layer.parameters(), None) is not None for layer in child.children())
        blocks += blocks_of(child) or [child] * (isinstance(module, nn.Sequential | nn.ModuleList) and layers > 1)
    return [block for block in blocks if not isinstance(block, nn.ModuleList | nn.ModuleDict)]


class CompiledBlocks:
    """Compiled stand-ins for the `forward` of a model's blocks or, if it has none, for its own."""

    def __init__(self, model: nn.Module) -> None:
        prepare_to_compile()
        self._has_failed, self._working, self._hooked = False, set[nn.Module](), set[nn.Module]()
        blocks = [block for block in blocks_of(model) or [model] if "forward" not in vars(block)]
        self._layers = {block: list(block.modules())[1:] for block in blocks}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {
            # A run has few batch shapes, and a graph for each is faster than one graph for any shape.
            block: partial(self._run, block, block.forward, torch.compile(block.forward, dynamic=False))
            for block in blocks
        }
        self._drop_paths: list[Any] = [
            layer for layer in model.modules() if type(layer) is DropPath and layer.drop_prob and layer.scale_by_keep
        ]
        self._keeps = [
            torch.tensor(1 - layer.drop_prob).to(next(model.parameters()).device) for layer in self._drop_paths
        ]

    def install(self) -> None:
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        for layer, keep in zip(self._drop_paths, self._keeps, strict=True):
            layer.__class__, layer.keep = _SharedDropPath, keep

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Outside this block the model is a plain one, which evaluates without more graphs and can be copied."""
        self.install()
        try:
            yield
        finally:
            for module in self._forwards:
                del vars(module)["forward"]
            for layer in self._drop_paths:
                layer.__class__ = DropPath
                del layer.keep

    def _run(self, block: nn.Module, eager: Any, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        if any(map(has_hooks, self._layers[block])):  # torch would give it another block's graph, without the hooks.
            self._hooked.add(block)
        # A block stays as it has run, since activation checkpointing must run it the same way again.
        if block in self._hooked or (self._has_failed and block not in self._working):
            return eager(*args, **kwargs)
        try:
            result = compiled(*args, **kwargs)
        except compile_error() as error:
            result = eager(*args, **kwargs)  # If the model itself is at fault, this raises the plain error.
            if not self._has_failed:
                log.warning(f"Compiling failed, so the run goes on without it: {str(error).strip().splitlines()[0]}")
            self._has_failed = True
            self._working.discard(block)
            return result
        self._working.add(block)
        return result


class _SharedDropPath(DropPath):
    """Has its rate as a tensor. As a number, each block's own rate would need its own graph."""

    keep: torch.Tensor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        is_kept = torch.rand(x.shape[0], *[1] * (x.ndim - 1), device=x.device) < self.keep
        return x * (is_kept / self.keep).to(x.dtype)
