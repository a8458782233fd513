"""Putting a model on its device: precision, memory format, and torch's choices of GPU kernels."""

import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.models import build_model
from vitkiln.models.batch_norm import synchronise_batch_norm
from vitkiln.models.build import create_model
from vitkiln.models.classes import OpenVocabularyModel
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import is_timms
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks, world_size
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import cpu_has_bfloat16

STEPS_IN_BFLOAT16 = "steps_in_bfloat16_on_cpu"  # In a checkpoint.
_FEWEST_PARAMETERS = 1_000_000


@dataclass(frozen=True)
class Precision:
    device: torch.device
    dtype: torch.dtype = torch.float32

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)


def build_precision(config: CfgNode, device: torch.device) -> Precision:
    """Choose the type in which the model computes."""
    image_dtype = config.DATA.IMG_DTYPE
    name = config.AMP_DTYPE if config.AMP_ENABLE else "float32"
    if name == "auto" and (image_dtype != "float32" or device.type == "cpu"):
        name = image_dtype
    elif name == "auto":
        name = "bfloat16" if _has_bfloat16(device) else "float16"
    if image_dtype not in ("float32", name):
        raise RunError(
            f"DATA.IMG_DTYPE is {image_dtype}, but AMP_ENABLE and AMP_DTYPE make the model compute in {name}."
        )
    return Precision(device, getattr(torch, name))


def steps_in_bfloat16(config: CfgNode, precision: Precision, model: nn.Module, resumed: dict[str, Any]) -> bool:
    """Return whether `AMP_DTYPE: auto` trains in bfloat16 on this CPU. Scores and teachers stay in float32.

    A resumed run keeps what it began with. A user's own code may not expect the type, so it must ask for it.
    """
    in_float32_on_cpu = precision == Precision(torch.device("cpu"))
    is_auto = config.AMP_ENABLE and config.AMP_DTYPE == "auto" and in_float32_on_cpu
    if resumed:
        is_wanted = resumed.get(STEPS_IN_BFLOAT16, False)
    else:
        # In a small model the conversions cost more than they save, and depthwise convolutions are slower.
        is_large = sum(map(torch.numel, model.parameters())) >= _FEWEST_PARAMETERS
        has_groups = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in model.modules())
        runs_users_code = config.TRAIN.TASK or config.MODEL.FACTORY
        is_wanted = is_timms(model) and is_large and not (has_groups or runs_users_code)
    is_used = all(from_all_ranks(bool(is_auto and is_wanted and cpu_has_bfloat16())))
    if is_used:
        log.info("This CPU has bfloat16, so the training steps use it. --disable_amp keeps them in float32.")
    elif resumed.get(STEPS_IN_BFLOAT16) and in_float32_on_cpu:
        log.warning("This run began with steps in bfloat16. With this CPU and these settings it goes on in float32.")
    return is_used


def hardware_of(device: torch.device) -> str:
    """Name the accelerator or, without one, the processor and torch's number of threads."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    listed = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"^model name\s*: (.+)", listed, re.MULTILINE)
    return f"{name[1].strip() if name else platform.machine()} (threads: {torch.get_num_threads()})"


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    backend = torch.get_device_module(device)
    return hasattr(backend, "is_bf16_supported") and bool(backend.is_bf16_supported(including_emulation=False))


@contextmanager
def kernel_settings(config: CfgNode) -> Iterator[None]:
    """Choose torch's GPU kernels for this run, and restore its settings afterwards."""
    cuda, cudnn, data = torch.backends.cuda, torch.backends.cudnn, config.DATA
    before = cuda.cudnn_sdp_enabled(), cudnn.benchmark, cuda.matmul.fp32_precision
    # With a mask, cuDNN's attention can give NaN gradients if the length modulo 128 is 64, as 576 is
    # (github.com/pytorch/pytorch/issues/196678). Register tokens and texts make the length hard to foresee, so any run
    # that may train with masks leaves them to torch's other kernels. A user's code may make one for any batch.
    is_maskless = (data.NAFLEX.FILL or data.NAFLEX.TOKEN_DROP) and not (config.MODEL.FACTORY or config.TRAIN.TASK)
    if (data.NAFLEX.ENABLED and not is_maskless) or config.TEXT.ENABLED:
        cuda.enable_cudnn_sdp(False)
    # Timing the convolution kernels for each new shape only pays if the same shapes keep coming.
    cudnn.benchmark = not (data.NAFLEX.ENABLED or data.ASPECT_BUCKETS)
    # Convolutions allow TF32 by default. torch has two flags for it, and reading the older one raises if they disagree.
    # So read `fp32_precision`, and write `allow_tf32`, which sets both.
    cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(before[0])
        cuda.matmul.allow_tf32 = before[2] == "tf32"
        cudnn.benchmark, cuda.matmul.fp32_precision = before[1:]


def place_model(
    config: CfgNode,
    precision: Precision,
    classes: list[str] | None,
    untrained: bool = False,
    reader: WeightsReader | None = None,
) -> nn.Module:
    """Return a new model on the device, initialised from `SEED`. Unless `untrained`, it has its pretrained weights."""
    torch.manual_seed(config.SEED)
    if untrained:
        model = create_model(ModelSpec.from_config(config).without_weights(), classes)
    else:
        model = build_model(config, classes, reader=reader)
    model.to(precision.device)
    use_channels_last(model)
    if config.TRAIN.SYNC_BN:
        model = synchronise_batch_norm(model, precision.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    where = f"{world_size()} x {precision.device.type}, {str(precision.dtype).removeprefix('torch.')}"
    log.info(f"Model: {config.MODEL.NAME}, {size:,} parameters, on {where}")
    return model


def use_channels_last(model: nn.Module) -> None:
    """Give the convolutions of timm's models the batches' memory format. A user's own code may not expect it.

    `model.to(memory_format=...)` would also change position tables, which have four dimensions too.
    """
    if is_timms(model):
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    elif isinstance(model, OpenVocabularyModel):
        for tower in model.children():
            use_channels_last(tower)
