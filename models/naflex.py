"""Our two changes to timm's NaFlex ViT: positions by a matrix product, and no mask for a batch without padding.

Neither changes its parameters or its results, so plain timm loads the weights.
"""

from typing import Any

import torch
from timm.models.naflexvit import NaFlexEmbeds, NaFlexVit
from torch import nn

from vitkiln.data.render.filters import TORCH_CUBIC, filter_weights, resize_weights
from vitkiln.utils.errors import ModelError


class MatrixPositions(NaFlexEmbeds):
    """Resamples the position table to each image's grid by weighting its rows and columns.

    timm has two ways. One reads the grids back from the device, and takes the tokens to be a grid's first. The other,
    `grid_sample`, is slow on a CPU, and its gradient on a GPU is not repeatable. This gives the values of either.
    """

    def _apply_learned_naflex_pos_embed(self, x: torch.Tensor, patch_coord: torch.Tensor) -> None:
        table: Any = self.pos_embed
        antialiases = self.pos_embed_antialias and not self.pos_embed_use_grid_sample
        rows, columns = self._weights(patch_coord, table.shape[1:3], self.pos_embed_interp_mode, antialiases)
        x += (rows[..., :, None] * columns[..., None, :]).flatten(2).to(table.dtype) @ table.flatten(0, 2)

    def _apply_factorized_naflex_pos_embed(self, x: torch.Tensor, patch_coord: torch.Tensor) -> None:
        tables: list[Any] = [self.pos_embed_y, self.pos_embed_x]
        weights = self._weights(patch_coord, [table.shape[1] for table in tables], "bilinear", antialiases=False)
        x += torch.cat(weights, 2).to(tables[0].dtype) @ torch.cat(tables, 1)[0]

    _apply_learned_naflex_pos_embed_grid_sample = _apply_learned_naflex_pos_embed
    _apply_factorized_naflex_pos_embed_grid_sample = _apply_factorized_naflex_pos_embed

    def _weights(self, patch_coord: torch.Tensor, sides: Any, mode: str, antialiases: bool) -> list[torch.Tensor]:
        """Return what each token takes from each of the table's rows, and from each of its columns."""
        grid = patch_coord.amax(1, keepdim=True) + 1
        if self.pos_embed_ar_preserving:
            grid = grid.amax(2, keepdim=True).expand(-1, -1, 2)
        weights = []
        for axis, old in enumerate(sides):
            places, new = patch_coord[..., axis, None], grid[..., axis, None]
            if antialiases:
                weights.append(resize_weights(torch.arange(old, device=new.device), old, places, new, mode))
                continue
            # Without antialiasing, the filter keeps its width, and the table's edge repeats.
            sources = torch.arange(-2, old + 2, device=new.device)
            distances = ((2 * sources + 1) * new - (2 * places + 1) * old).abs().float() / (2 * new).float()
            wide = filter_weights(distances.clamp(max=2), mode, TORCH_CUBIC)
            before, after = (wide[..., part].sum(2, keepdim=True) for part in (slice(2), slice(-2, None)))
            weights.append(wide[..., 2:-2] + before * (sources[2:-2] == 0) + after * (sources[2:-2] == old - 1))
        return weights


class MasklessNaFlexVit(NaFlexVit):
    """Runs without a mask on batches with `patch_grid`, which have no padding. Attention can then use any kernel."""

    def forward(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(x, dict) and "patch_grid" in x):
            return super().forward(x, *args, **kwargs)
        features: Any = self.forward_features(x["patches"], x["patch_coord"])  # `forward` insists on a mask.
        return self.forward_head(features["patches"])


def _resamples_as_usual(embeds: Any) -> bool:
    # With an oblong table, timm preserves the aspect for every grid but the table's own.
    is_oblong = embeds.pos_embed is not None and embeds.pos_embed.shape[1] != embeds.pos_embed.shape[2]
    is_odd = embeds.pos_embed_align_corners or (embeds.pos_embed_ar_preserving and is_oblong)
    return embeds.pos_embed_interp_mode in ("bicubic", "bilinear") and not is_odd


def adapt_naflex(model: nn.Module, fills: bool, drops_tokens: bool) -> None:
    """Apply both changes to each of timm's NaFlex ViTs in `model`."""
    for module in model.modules():
        if not isinstance(module, NaFlexVit):
            continue
        embeds = module.embeds
        if type(module) is NaFlexVit:
            module.__class__ = MasklessNaFlexVit
        if type(embeds) is NaFlexEmbeds and _resamples_as_usual(embeds):
            embeds.__class__ = MatrixPositions
        # Of timm's own ways, only this one heeds the coordinates. Stored runs with dropped tokens learned its values.
        embeds.pos_embed_use_grid_sample |= drops_tokens
        if module.rope is not None and (fills or drops_tokens):
            key = "TOKEN_DROP" if drops_tokens else "FILL"
            raise ModelError(f"DATA.NAFLEX.{key}: timm's rotary positions ignore which tokens were dropped.")
        if fills and not (type(embeds) is MatrixPositions or embeds.pos_embed_use_grid_sample):
            raise ModelError("DATA.NAFLEX.FILL: this model's positions need timm's argument pos_embed_use_grid_sample.")
