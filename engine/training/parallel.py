"""A task's training step as a module, compiled and wrapped in DDP."""

from functools import partial

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from vitkiln.data import Batch
from vitkiln.engine.tasks.base import Sums, Task
from vitkiln.engine.tasks.build import checked_train_sums
from vitkiln.utils.distributed import mean_in_rank_order, world_size
from vitkiln.utils.torch_internals import BatchNorm


class TrainStep(nn.Module):
    """The task's training step as a module.

    DDP wraps this and not the model. It therefore sees one forward pass per batch, however the task uses the model.
    """

    def __init__(
        self, model: nn.Module, task: Task, device: torch.device, compiled: bool, task_modules: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.task_modules = task_modules
        self.model, self.name, self._device = model, f"{type(task).__name__}.train_step", device
        self._step = partial(task.train_step, task.compile(model) if compiled else model)

    def forward(self, batch: Batch) -> Sums:
        return checked_train_sums(self._step(batch), self.name, self._device)


def parallelize(step: TrainStep, device: torch.device, find_unused: bool) -> nn.Module:
    """Wrap the step in DDP if there are several ranks."""
    if world_size() == 1:
        return step
    ddp = DistributedDataParallel(step, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    ddp.broadcast_buffers = _may_train_on_its_buffers(step)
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
