"""Changes to timm's NaFlex ViT: for batches from which tokens were dropped, and position tables that ONNX can hold.

timm's own way to resample the tables loops over the batch in Python, which fixes the batch size and the grids. Its
other way, `grid_sample`, does not antialias, and so gives a pretrained ViT other positions than it was trained with.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.models.naflexvit import NaFlexVit
from torch import nn

from vitkiln.utils.errors import ModelError


class TokenDropNaFlexVit(NaFlexVit):
    """Has the same parameters as timm's class, and behaves the same on any other batch."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(x, dict) and "patch_grid" in x):
            return super().forward(x, *args, **kwargs)
        # timm's default way to look positions up ignores the coordinates: it takes the tokens to be the grid's first.
        usual, self.embeds.pos_embed_use_grid_sample = self.embeds.pos_embed_use_grid_sample, True
        # Nothing is padded, so no mask is needed, and attention can use its fastest kernel. `forward` insists on one.
        features: Any = self.forward_features(x["patches"], x["patch_coord"])
        self.embeds.pos_embed_use_grid_sample = usual
        return self.forward_head(features["patches"])


def accept_dropped_tokens(model: nn.Module) -> None:
    """Changes each of timm's NaFlex ViTs in `model`, in place."""
    for module in model.modules():
        if not isinstance(module, NaFlexVit):
            continue
        if module.rope is not None:
            raise ModelError("DATA.NAFLEX.TOKEN_DROP: timm's rotary positions ignore which tokens were dropped.")
        if module is model and type(module) is NaFlexVit:
            module.__class__ = TokenDropNaFlexVit
        # A user's code may call the module in any way. And with antialiasing, timm's default way would give
        # evaluation other positions than training had.
        if type(module) is not TokenDropNaFlexVit or module.embeds.pos_embed_antialias:
            module.embeds.pos_embed_use_grid_sample = True


def prewarm_patch_sizes(model: nn.Module, sizes: Sequence[int]) -> None:
    """timm caches a matrix for each patch size when it first meets it.

    Under `compile`, that would double the graphs.
    """
    for module in model.modules():
        if isinstance(module, NaFlexVit) and sizes:
            module.prewarm_patch_interpolator(sizes)


def make_positions_traceable(model: nn.Module) -> None:
    """Changes the model for good."""
    module: Any
    for module in model.modules():
        if not hasattr(module, "pos_embed_use_grid_sample") or module.pos_embed_use_grid_sample:
            continue
        module.pos_embed_use_grid_sample = True
        if module.pos_embed_antialias and module.pos_embed_type == "learned":
            module._apply_learned_naflex_pos_embed_grid_sample = partial(_add_positions, module)


def _add_positions(embeds: Any, x: torch.Tensor, patch_coord: torch.Tensor) -> None:
    table, grid = embeds.pos_embed[0], patch_coord.amax(1, keepdim=True) + 1
    if embeds.pos_embed_ar_preserving:
        grid = grid.amax(2, keepdim=True).expand(-1, -1, 2)
    rows, columns = (
        _weights(patch_coord[..., axis], grid[..., axis], table.shape[axis], embeds.pos_embed_interp_mode)
        for axis in (0, 1)
    )
    x += (rows[..., :, None] * columns[..., None, :]).flatten(2) @ table.flatten(0, 1)


def _weights(places: torch.Tensor, new_side: torch.Tensor, old_side: int, mode: str) -> torch.Tensor:
    """`[B, tokens, old_side]`: what `F.interpolate` with antialiasing takes from each row of the table."""
    scale = (old_side / new_side.float())[..., None]
    centres = (places.float()[..., None] + 0.5) * scale
    gaps = ((torch.arange(old_side) + 0.5 - centres) / scale.clamp(min=1)).abs()
    if mode == "bilinear":
        weights = (1 - gaps).clamp(min=0)
    else:  # Keys' cubic, with Pillow's constant of -0.5.
        near, far = (1.5 * gaps - 2.5) * gaps * gaps + 1, ((-0.5 * gaps + 2.5) * gaps - 4) * gaps + 2
        weights = torch.where(gaps < 1, near, far * (gaps < 2))
    return weights / weights.sum(2, keepdim=True)
