"""Stacks images of one size into a uint8 batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vitkiln.data.datasets.custom import as_pixels
from vitkiln.data.render.canvas import empty_uint8
from vitkiln.utils.errors import DataError


def stack_images(images: Sequence[Any]) -> torch.Tensor:
    """uint8 `[B, C, H, W]`, or `[B, N, C, H, W]` if each is a list of N.

    Arrays and PIL images give channels-last memory.
    """
    if isinstance(images[0], list | tuple):
        if len(set(map(len, images))) > 1:
            raise DataError("the samples hold different numbers of images")
        flat = stack_images([image for of_sample in images for image in of_sample])
        return flat.view(len(images), -1, *flat.shape[1:])
    arrays = [as_pixels(image) for image in images]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(f"the images differ in height, width or channels: {sorted(shapes)[:3]}")
    height, width, channels = arrays[0].shape
    if isinstance(images[0], torch.Tensor):
        batch = empty_uint8(len(arrays), channels, height, width)
    else:
        batch = empty_uint8(len(arrays), height, width, channels).permute(0, 3, 1, 2)
    for slot, array in zip(batch.numpy().transpose(0, 2, 3, 1), arrays, strict=True):
        np.copyto(slot, array)
    return batch
