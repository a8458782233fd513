"""Refuses an image size of which a model would not see the last rows and columns, because they fill no patch."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_shape_schedule, eval_size
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.sampling.buckets import bucket_shapes
from vitkiln.data.shapes import Shape, Square, frame_size
from vitkiln.engine.checkpoint.preprocessing import Recorded
from vitkiln.models.huggingface import describe_processor
from vitkiln.models.timm_models import describe_pretrained
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

_IMAGES = 31
_LEAST_SHARE = 0.4  # The usual crop keeps 57% of a 4:3 photo, and 43% at 16:9.


def check_whole_patches(
    model: nn.Module, config: CfgNode, recorded: Sequence[Recorded], device: torch.device, trains: bool = False
) -> None:
    """The sizes that the model was published with or has `recorded` are allowed, since it has learned on those."""
    if config.DATA.NAFLEX.ENABLED or (patch := _patch_size(model)) == 1:
        return
    own = {each.get(key) for each in recorded for key in ("DATA.IMG_SIZE", "TEST.IMG_SIZE")}
    schedule = build_shape_schedule(config)
    cases = [("TEST.IMG_SIZE" if config.TEST.IMG_SIZE else "DATA.IMG_SIZE", eval_size(config), 1.0)]
    if trains:
        for scale in schedule.scales:
            cases.append(("DATA.IMG_SIZE" if scale == 1 else "TRAIN.SIZE_SCHEDULE", config.DATA.IMG_SIZE, scale))
    for key, size, scale in cases:
        shapes: Sequence[Shape] = bucket_shapes(config.DATA.ASPECT_BUCKETS, size)
        for shape in shapes or [Square(size)]:
            height, width = frame_size(schedule.scaled(shape, scale), 1)
            side = height if height % patch else width
            if not side % patch or (scale == 1 and size in own) or side == _published_size(config):
                continue
            if _ignores_corner(model, (config.DATA.IN_CHANS, height, width), device):
                nearest = [each for each in (side - side % patch, side - side % patch + patch) if each]
                raise ModelError(
                    f"{key if isinstance(shape, Square) else 'DATA.ASPECT_BUCKETS'} gives {side} pixels, which this "
                    f"model's patches of {patch} do not divide, so it would not see the last {side % patch}. Use a "
                    f"multiple of {patch}, such as {' or '.join(map(str, nearest))}."
                )


def _patch_size(model: nn.Module) -> int:
    """That of the convolution which cuts the image into patches, or else the one that a module states. 1 for none."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels <= 3), None)
    sizes: list[Any] = [first.stride] if first and first.stride == first.kernel_size else []
    sizes += [getattr(module, "patch_size", None) for module in model.modules()]
    for size in sizes:
        sides = size if isinstance(size, list | tuple) else [size]
        if all(isinstance(side, int) for side in sides) and math.lcm(*sides) > 1:
            return math.lcm(*sides)
    return 1


def _published_size(config: CfgNode) -> int | None:
    described = {}
    with suppress(ModelError):
        if config.MODEL.TYPE == "transformers" and not config.MODEL.FACTORY:
            described = describe_processor(config.MODEL.TRANSFORMERS.NAME)
        elif config.MODEL.TYPE == "timm" and not config.MODEL.FACTORY:
            described = describe_pretrained(config.MODEL.TIMM.NAME)
    return int(described["input_size"][-1]) if "input_size" in described else None


@torch.no_grad()
def _ignores_corner(model: nn.Module, shape: tuple[int, int, int], device: torch.device) -> bool:
    """A model may pad its last patches, as Swin does. A NaN in the last pixel then reaches its outputs."""
    images = torch.zeros(2, *shape, device=device)
    images[:, :, -1, -1] = math.nan
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        output = model(images)
        return isinstance(output, torch.Tensor) and not output.isnan().any()
    except (AssertionError, RuntimeError, ValueError):
        return True
    finally:
        for module, training in modes.items():
            module.training = training


def warn_of_lost_edges(config: CfgNode, val_set: Images) -> None:
    if isinstance(val_set, StreamImages) or rank() != 0:
        return
    crop, stretch = build_eval_crop(config), 1.0
    if crop.mode == "center" and not (config.DATA.NAFLEX.ENABLED or config.DATA.ASPECT_BUCKETS):
        stretch = statistics.median(
            max(aspect, 1 / aspect) for aspect in map(val_set.aspect, val_set.some_ids(_IMAGES))
        )
    if (share := min(crop.pct, 1) ** 2 / stretch) < _LEAST_SHARE:
        cause = f", whose aspect is {stretch:.1f} to 1" if stretch > 1 else ""
        log.warning(
            f"The evaluation crop keeps only {share:.0%} of the typical image{cause}. "
            "To use all of it, add --opts TEST.CROP false AUG.CROP_FOLLOWS_ASPECT true"
        )
