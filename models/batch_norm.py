"""Batch norm: finding it, freezing its statistics, and sharing them between ranks."""

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.overrides import TorchFunctionMode

from vitkiln.utils.distributed import world_size
from vitkiln.utils.torch_internals import BatchNorm


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def freeze_batch_norm(model: nn.Module) -> None:
    """Stop the running statistics from changing until the next `train()`. Scale and shift are still learned."""
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """Make batch norm use the statistics of all ranks' batches."""
    if world_size() == 1:
        return model
    if device.type != "cpu":
        converted: nn.Module = convert_sync_batchnorm(model)
        return converted
    mode = _AcrossRanks()  # torch's SyncBatchNorm runs only on accelerators.
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.register_forward_pre_hook(mode.begin)
            module.register_forward_hook(mode.end, always_call=True)
    return model


class _AcrossRanks(TorchFunctionMode):
    """Replaces `F.batch_norm` while a batch-norm layer runs. Replacing the layer would drop timm's fused activation."""

    def __init__(self) -> None:
        self._active = ExitStack()

    def begin(self, *_: Any) -> None:
        self._active.enter_context(self)

    def end(self, *_: Any) -> None:
        self._active.close()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm and kwargs["training"]:
            return _batch_norm(*args, **{name: value for name, value in kwargs.items() if name != "training"})
        return func(*args, **kwargs or {})


def _batch_norm(
    x: torch.Tensor, means: Any, variances: Any, weight: Any, bias: Any, momentum: float, eps: float
) -> Any:
    rows = x.transpose(0, 1).flatten(1).double()
    count, total, squares = all_reduce(torch.stack([torch.ones_like(rows).sum(1), rows.sum(1), rows.square().sum(1)]))
    mean = total / count
    variance = squares / count - mean.square()
    if means is not None:
        means.lerp_(mean.detach().to(means), momentum)
        variances.lerp_((variance * count / (count - 1)).detach().to(variances), momentum)
    shape = (-1, *[1] * (x.ndim - 2))
    normal = (x - mean.float().view(shape)) * (variance + eps).rsqrt().float().view(shape)
    return (normal if weight is None else normal * weight.view(shape) + bias.view(shape)).to(x.dtype)
