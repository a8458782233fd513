"""Any model's last feature map as tokens with places, and reading such a map at other places."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vitkiln.data.logits.patches import FeatureMap
from vitkiln.utils.errors import ModelError

_MOST_UNDECLARED_PREFIX = 2  # Class and distillation tokens.


def as_feature_map(features: Any, samples: Any, model: nn.Module) -> FeatureMap:
    """`features` are what `model.forward_features` returned for `samples`. Class and register tokens are left out."""
    if getattr(getattr(model, "patch_drop", None), "prob", 0) and model.training:
        raise _no_patches(model, "its patch_drop_rate hides which tokens are left. Use DATA.NAFLEX.TOKEN_DROP instead")
    if isinstance(features, dict):
        features = features.get("patches")
    if not isinstance(features, torch.Tensor) or features.ndim not in (3, 4):
        raise _no_patches(model, "its features are neither a map nor a sequence of tokens")
    if isinstance(samples, dict):
        coordinates = samples["patch_coord"]
        if features.ndim != 3 or features.shape[1] < coordinates.shape[1]:
            raise _no_patches(model, "it does not return a token for each NaFlex patch")
        cell = 1 / (samples["patch_grid"] if "patch_grid" in samples else coordinates.amax(1) + 1)
        tokens = features[:, -coordinates.shape[1] :]
        return FeatureMap(tokens, (coordinates + 0.5) * cell[:, None], samples["patch_valid"], cell)
    height, width = samples.shape[2:]
    if features.ndim == 4:
        channels_last = getattr(model, "output_fmt", "") == "NHWC"
        channels_last |= features.shape[1] != getattr(model, "num_features", None) == features.shape[3]
        grid = features if channels_last else features.permute(0, 2, 3, 1)
        return _on_grid(grid, _cell_share(grid.shape[1], height), _cell_share(grid.shape[2], width))
    rows, columns, (down, across) = _token_grid(model, features.shape[1], height, width)
    return _on_grid(features[:, -rows * columns :].unflatten(1, (rows, columns)), down / height, across / width)


def _cell_share(count: int, pixels: int) -> float:
    """The share of a side that each of `count` cells covers. ConvNeXt, for one, drops what its stride leaves over."""
    stride = 1 << max(0, (pixels // count).bit_length() - 1)
    # With only two cells, a model that pads could give the same count at twice the stride.
    return stride / pixels if count > 2 and pixels // stride == count else 1 / count


def _on_grid(grid: torch.Tensor, cell_height: float, cell_width: float) -> FeatureMap:
    """From `[B, rows, columns, D]`."""
    batch, rows, columns, _ = grid.shape
    places = grid_places(rows, columns, cell_height, cell_width, grid.device)
    return FeatureMap(grid.flatten(1, 2), places.expand(batch, -1, -1), None, 2 * places[:1].expand(batch, -1))


def grid_places(rows: int, columns: int, cell_height: float, cell_width: float, device: torch.device) -> torch.Tensor:
    """`[rows * columns, 2]`, row by row."""
    sides = ((rows, cell_height), (columns, cell_width))
    return torch.cartesian_prod(*((torch.arange(count, device=device) + 0.5) * cell for count, cell in sides))


def _token_grid(model: nn.Module, tokens: int, height: int, width: int) -> tuple[int, int, tuple[int, int]]:
    """The rows, the columns and the stride in pixels. A model may drop or pad an incomplete last patch."""
    declared = getattr(model, "num_prefix_tokens", None)
    grids = [
        (rounded(height / stride[0]), rounded(width / stride[1]), stride)
        for stride in _strides(model)
        for rounded in (math.floor, math.ceil)
    ]
    for prefix in range(_MOST_UNDECLARED_PREFIX + 1) if declared is None else [declared]:
        for rows, columns, stride in grids:
            # A model that returns only its class token would pass for one with a single patch.
            if rows * columns == tokens - prefix > 0 and tokens > 1:
                return rows, columns, stride
    raise _no_patches(model, f"its {tokens} tokens are no grid over {height} x {width} pixels")


def _strides(model: Any) -> Iterator[tuple[int, int]]:
    """The patch size, and its doublings for a model that merges patches."""
    holders: tuple[Any, ...] = (getattr(model, "patch_embed", None), getattr(model, "embeds", None), model)
    size = next((holder.patch_size for holder in holders if getattr(holder, "patch_size", None)), 1)
    down, across = (size, size) if isinstance(size, int) else size[:2]
    return ((down << doublings, across << doublings) for doublings in range(7))


def _no_patches(model: nn.Module, cause: str) -> ModelError:
    return ModelError(f"{type(model).__name__} has no patch features that vitkiln can place: {cause}.")


def read_at(features: FeatureMap, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The map at `[B, K, 2]` places, bilinearly, and whether each lies on a token that is neither dropped nor padding.

    It is a matrix product, because `grid_sample` needs a whole grid, and its gradient on a GPU is not repeatable.
    """
    assert features.cell is not None
    distances = (places[:, :, None] - features.places[:, None]).abs() / features.cell[:, None, None]
    weights, is_on = (1 - distances).clamp(min=0).prod(3), distances.amax(3) <= 0.5 + 1e-4
    if features.valid is not None:
        weights, is_on = weights * features.valid[:, None], is_on & features.valid[:, None]
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-6)
    return weights.to(features.tokens.dtype) @ features.tokens, is_on.any(2)


def resampled(features: FeatureMap, rows: int, columns: int) -> torch.Tensor:
    """`[B, rows * columns, D]`, on a grid over the whole frame."""
    places = grid_places(rows, columns, 1 / rows, 1 / columns, features.tokens.device)
    return read_at(features, places.expand(len(features.tokens), -1, -1))[0]
