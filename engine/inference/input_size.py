"""Refusing an input size whose last rows and columns would fill no patch, so that the model would not see them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_shape_schedule
from vitkiln.data.sampling.buckets import bucket_shapes
from vitkiln.data.shapes import Patches, Shape, Square, frame_size
from vitkiln.engine.checkpoint.preprocessing import Recorded
from vitkiln.models.build import evaluating
from vitkiln.models.published import describe_published
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import ModelError


def check_whole_patches(
    model: nn.Module, config: CfgNode, recorded: Sequence[Recorded], device: torch.device, trains: bool = False
) -> None:
    """Refuse a size of which the model would not see the last rows and columns.

    The sizes that it was published with or has `recorded` are allowed, since it has learned on those.
    """
    spec, schedule, patch = ModelSpec.from_config(config), build_shape_schedule(config), _patch_size(model)
    if isinstance(spec.preprocessing.shape, Patches) or patch == 1:
        return
    own = {each.get(key) for each in recorded for key in ("DATA.IMG_SIZE", "TEST.IMG_SIZE")}
    cases = [("TEST.IMG_SIZE" if config.TEST.IMG_SIZE else "DATA.IMG_SIZE", spec.preprocessing.size, 1.0)]
    for scale in schedule.scales if trains else ():
        cases.append(("DATA.IMG_SIZE" if scale == 1 else "TRAIN.SIZE_SCHEDULE", spec.size, scale))
    for key, size, scale in cases:
        buckets: Sequence[Shape] = bucket_shapes(spec.preprocessing.aspect_buckets, size)
        for shape in buckets or [Square(size)]:
            height, width = frame_size(schedule.scaled(shape, scale), 1)
            side = height if height % patch else width
            if not (unseen := side % patch) or (scale == 1 and size in own) or side == _published_size(spec):
                continue
            if _ignores_corner(model, torch.zeros(2, spec.channels, height, width, device=device)):
                nearest = [str(each) for each in (side - unseen, side - unseen + patch) if each]
                raise ModelError(
                    f"{'DATA.ASPECT_BUCKETS' if buckets else key} gives {side} pixels, which this model's patches of "
                    f"{patch} do not divide, so it would not see the last {unseen}. Use a multiple of {patch}, such "
                    f"as {' or '.join(nearest)}."
                )


def _patch_size(model: nn.Module) -> int:
    """Return the stride of the convolution that cuts the image into patches, else a module's `patch_size`, else 1."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels <= 3), None)
    sizes: list[Any] = [first.stride] if first and first.stride == first.kernel_size else []
    sizes += [getattr(module, "patch_size", None) for module in model.modules()]
    for size in sizes:
        sides = size if isinstance(size, list | tuple) else [size]
        if all(isinstance(side, int) for side in sides) and math.lcm(*sides) > 1:
            return math.lcm(*sides)
    return 1


def _published_size(spec: ModelSpec) -> int | None:
    if spec.type in ("timm", "transformers"):
        with suppress(ModelError, KeyError):
            return int(describe_published(spec)["input_size"][-1])
    return None


def _ignores_corner(model: nn.Module, images: torch.Tensor) -> bool:
    """Return whether the outputs miss a NaN in the last pixel. A model may pad its last patches, as Swin does."""
    images[:, :, -1, -1] = math.nan
    try:
        with evaluating(model):
            output = model(images)
    except (AssertionError, RuntimeError, ValueError):
        return True
    return isinstance(output, torch.Tensor) and not output.isnan().any()
