"""Wrapping a module in DDP, if there are several ranks."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vitkiln.utils.distributed import mean_in_rank_order, world_size
from vitkiln.utils.torch_internals import BatchNorm


def parallelize(module: nn.Module, device: torch.device, find_unused: bool) -> nn.Module:
    """Wrap the module in DDP if there are several ranks."""
    if world_size() == 1:
        return module
    ddp = DistributedDataParallel(module, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    ddp.broadcast_buffers = _may_train_on_its_buffers(module)
    if device.type == "cpu":
        ddp.register_comm_hook(None, mean_in_rank_order)
    return ddp


def _may_train_on_its_buffers(model: nn.Module) -> bool:
    """Return whether the ranks must share buffers before every step, as DDP does by default.

    Batch norm does not read its statistics while it updates them, and evaluation shares them first. But a user's own
    layer may both update and read a buffer, and only rank 0's is in the checkpoint.
    """
    return any(
        next(module.buffers(recurse=False), None) is not None
        and not isinstance(module, BatchNorm)
        and not type(module).__module__.startswith(("timm.", "transformers."))
        for module in model.modules()
    )
