"""Synthetic model input, for code that must run a model without data."""

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.data.build import eval_shape
from vitkiln.data.loading.batch import Samples
from vitkiln.data.shapes import Patches, Shape, frame_size, patch_grid, patch_positions

# Neighbouring pixels then differ about as much as a photo's. On noise of 1, a fine-tuned MobileNetV3 gave logits in the
# hundreds, whose rounding errors failed the comparison with its export.
_NOISE_STD = 0.25


def example_samples(config: CfgNode, count: int, shape: Shape | None = None) -> Samples:
    """`count` samples of noise in the shape of an evaluation batch. NaFlex samples get different grids."""
    shape, channels = shape or eval_shape(config), config.DATA.IN_CHANS
    generator = torch.Generator().manual_seed(count)
    if not isinstance(shape, Patches):
        return _NOISE_STD * torch.randn(count, channels, *frame_size(shape, 1), generator=generator)
    grids = np.array([patch_grid(0.5 + 0.6 * number, shape.seq_len) for number in range(count)])
    coord, valid = patch_positions(grids, shape.seq_len)
    patches = _NOISE_STD * torch.randn(count, shape.seq_len, shape.patch_size**2 * channels, generator=generator)
    return {"patches": patches, "patch_coord": torch.from_numpy(coord), "patch_valid": torch.from_numpy(valid)}
