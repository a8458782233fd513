"""From a fresh model to a training step on this rank's device: memory format, batch norm, DDP and `torch.compile`."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import convert_sync_batchnorm
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.logits.outputs import PATCHES, learns_classes, taught_outputs
from vitkiln.engine.precision import Precision
from vitkiln.engine.tasks.base import Sums, Task
from vitkiln.engine.tasks.build import checked_train_sums
from vitkiln.models import build_model
from vitkiln.models.build import build_untrained
from vitkiln.models.classes import OpenVocabularyModel
from vitkiln.models.factory import is_timms
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import mean_in_rank_order, world_size
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import BatchNorm


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, BatchNorm) for module in model.modules())


def freeze_batch_norm(model: nn.Module) -> None:
    """Stops the running statistics from changing until the next `train()`. Scale and shift are still learned."""
    for module in model.modules():
        if isinstance(module, BatchNorm):
            module.eval()


def synchronise_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    """Makes batch norm use the statistics of all ranks' batches."""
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


def place_model(
    config: CfgNode,
    precision: Precision,
    classes: list[str] | None,
    untrained: bool = False,
    reader: WeightsReader | None = None,
) -> nn.Module:
    """A new model on the device, initialised from `SEED`. Unless `untrained`, it has its pretrained weights."""
    pretrained = config.MODEL.PRETRAINED or config.MODEL.TIMM.PRETRAINED or config.MODEL.FACTORY
    if config.TRAIN.EVAL_BN_WHEN_TRAINING and not (untrained or pretrained or config.MODEL.TRANSFORMERS.NAME):
        log.warning("TRAIN.EVAL_BN_WHEN_TRAINING freezes batch norm at its initial values. Is --pretrained missing?")
    torch.manual_seed(config.SEED)
    model = build_untrained(config, classes) if untrained else build_model(config, classes, reader=reader)
    model.to(precision.device)
    use_channels_last(model)
    if config.TRAIN.SYNC_BN:
        model = synchronise_batch_norm(model, precision.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    where = f"{world_size()} x {precision.device.type}, {str(precision.dtype).removeprefix('torch.')}"
    log.info(f"Model: {config.MODEL.NAME}, {size:,} parameters, on {where}")
    return model


def use_channels_last(model: nn.Module) -> None:
    """Gives the convolutions of timm's models the batches' memory format. A user's own code may not expect it.

    `model.to(memory_format=...)` would also change position tables, which have four dimensions too.
    """
    if is_timms(model):
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    elif isinstance(model, OpenVocabularyModel):
        for tower in model.children():
            use_channels_last(tower)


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


def parallelize(step: TrainStep, config: CfgNode, device: torch.device) -> nn.Module:
    """The step itself in a single process, and in DDP on several ranks."""
    if world_size() == 1:
        return step
    find_unused = config.TRAIN.FIND_UNUSED_PARAMETERS
    if find_unused is None:
        find_unused = bool(config.MODEL.FACTORY or config.TRAIN.TASK or config.MODEL.TRANSFORMERS.NAME)
        find_unused |= taught_outputs(config)[0] == PATCHES and not learns_classes(config)  # The head gets no gradient.
    ddp = DistributedDataParallel(step, gradient_as_bucket_view=True, find_unused_parameters=find_unused)
    ddp.broadcast_buffers = _may_train_on_its_buffers(step)
    if device.type == "cpu":
        ddp.register_comm_hook(None, mean_in_rank_order)
    return ddp


def _may_train_on_its_buffers(model: nn.Module) -> bool:
    """Whether the ranks must share buffers before every step, as DDP does by default.

    Batch norm does not read its statistics while it updates them, and evaluation shares them first. But a user's own
    layer may both update and read a buffer, and only rank 0's is in the checkpoint.
    """
    return any(
        next(module.buffers(recurse=False), None) is not None
        and not isinstance(module, BatchNorm)
        and not type(module).__module__.startswith(("timm.", "transformers."))
        for module in model.modules()
    )
