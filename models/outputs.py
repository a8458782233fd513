"""A model's outputs by name, from one forward pass. Its last feature map comes as tokens with their places."""

import math
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.data.store.patches import FeatureMap
from vitkiln.models.classes import OpenVocabularyModel, as_logits
from vitkiln.models.heads import head_modules, pooled_input
from vitkiln.models.huggingface import HuggingFaceModel
from vitkiln.utils.errors import ModelError

_MOST_UNDECLARED_PREFIX = 2  # Class and distillation tokens.
# The logits and the embedding are float32 tensors with a row for each sample. The patches are a `FeatureMap`.
Outputs = dict[str, Any]


def as_feature_map(features: Any, samples: Any, model: nn.Module) -> FeatureMap:
    """Place what `model.forward_features` returned for `samples`. Class and register tokens are left out."""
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
    """Return the share of a side that each of `count` cells covers. ConvNeXt drops what its stride leaves over."""
    stride = 1 << max(0, (pixels // count).bit_length() - 1)
    # With only two cells, a model that pads could give the same count at twice the stride.
    return stride / pixels if count > 2 and pixels // stride == count else 1 / count


def _on_grid(grid: torch.Tensor, cell_height: float, cell_width: float) -> FeatureMap:
    """Place `[B, rows, columns, D]`."""
    batch, rows, columns, _ = grid.shape
    places = _grid_places(rows, columns, cell_height, cell_width, grid.device)
    return FeatureMap(grid.flatten(1, 2), places.expand(batch, -1, -1), None, 2 * places[:1].expand(batch, -1))


def _grid_places(rows: int, columns: int, cell_height: float, cell_width: float, device: torch.device) -> torch.Tensor:
    """Return the cells' centres as `[rows * columns, 2]`, row by row."""
    sides = ((rows, cell_height), (columns, cell_width))
    return torch.cartesian_prod(*((torch.arange(count, device=device) + 0.5) * cell for count, cell in sides))


def _token_grid(model: nn.Module, tokens: int, height: int, width: int) -> tuple[int, int, tuple[int, int]]:
    """Return the rows, the columns and the stride in pixels. A model may drop or pad an incomplete last patch."""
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
    """Return the patch size, and its doublings for a model that merges patches."""
    holders: tuple[Any, ...] = (getattr(model, "patch_embed", None), getattr(model, "embeds", None), model)
    size = next((holder.patch_size for holder in holders if getattr(holder, "patch_size", None)), 1)
    down, across = (size, size) if isinstance(size, int) else size[:2]
    return ((down << doublings, across << doublings) for doublings in range(7))


def _no_patches(model: nn.Module, cause: str) -> ModelError:
    return ModelError(f"{type(model).__name__} has no patch features that vitkiln can place: {cause}.")


def read_at(features: FeatureMap, places: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the map at `[B, K, 2]` places, bilinearly, and whether each is on a token that was not dropped or padded.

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
    """Return `[B, rows * columns, D]`, on a grid over the whole frame."""
    places = _grid_places(rows, columns, 1 / rows, 1 / columns, features.tokens.device)
    return read_at(features, places.expand(len(features.tokens), -1, -1))[0]


def outputs_of(model: nn.Module, samples: Any, names: Collection[str], num_outputs: int) -> Outputs:
    """Run the model once, and return the named outputs. `num_outputs` is the head's width, or 0 without a head."""
    with recording(model, names, num_outputs) as recorded:
        output = model(samples)
    outputs = recorded.features(samples, output)
    if LOGITS in names:
        outputs[LOGITS] = as_logits(output, num_outputs)
    return outputs


class Recording:
    """What passes through a model on its way to the head."""

    def __init__(self, model: nn.Module, names: Collection[str], num_outputs: int) -> None:
        self._model, self._names, self._num_outputs = model, names, num_outputs
        self.tower = model.get_submodule("image") if isinstance(model, OpenVocabularyModel) else model
        self.head_inputs: list[torch.Tensor] = []
        self.maps: list[Any] = []

    def features(self, samples: Any, output: Any = None) -> Outputs:
        """Return the embedding and the patches, if they were asked for. Without a head, `output` is the embedding."""
        outputs: Outputs = {}
        model = type(self._model).__name__
        if EMBEDDING in self._names:
            pooled = self.head_inputs if self._num_outputs else [output]
            if not pooled:
                raise ModelError(
                    f"Cannot tell the features of {model} from its logits: it runs no linear or convolutional layer "
                    f"with {self._num_outputs} outputs. Make its head such a layer."
                )
            # DeiT has two heads, and timm takes the mean of their inputs as its features.
            outputs[EMBEDDING] = torch.stack(list(map(_as_features, pooled))).mean(0)
        if PATCHES in self._names:
            if not self.maps:
                raise ModelError(
                    f"{model} gives no patch features. They are what its method forward_features returns, as in "
                    "timm's models, and its forward must call that method."
                )
            outputs[PATCHES] = as_feature_map(self.maps[0], samples, self.tower)
        return outputs


@contextmanager
def recording(model: nn.Module, names: Collection[str], num_outputs: int) -> Iterator[Recording]:
    """Record the named features while the caller runs the model, or a wrapper around it, once inside this block."""
    recorded = Recording(model, names, num_outputs)
    tower, pooled, maps = recorded.tower, recorded.head_inputs, recorded.maps
    with ExitStack() as hooks:
        if EMBEDDING in names and num_outputs and tower is not model:
            hooks.enter_context(tower.register_forward_hook(lambda _, __, output: pooled.append(output)))
        elif EMBEDDING in names and num_outputs:
            for head in head_modules(model, num_outputs):
                hooks.enter_context(head.register_forward_pre_hook(lambda *call: pooled.append(pooled_input(*call))))
        if PATCHES in names and isinstance(tower, HuggingFaceModel):
            hooks.enter_context(tower.body.register_forward_hook(lambda _, __, output: maps.append(_in_order(output))))
        elif PATCHES in names and hasattr(tower, "forward_features"):
            hooks.enter_context(_noting_features(tower, maps))
        yield recorded


def _in_order(output: Any) -> Any:
    """Return a transformers model's last hidden state. MAE shuffles its patches, even when it hides none."""
    if (order := getattr(output, "ids_restore", None)) is None:
        return output[0]
    return torch.cat([output[0][:, :1], output[0][:, 1:].take_along_dim(order[..., None], 1)], 1)


@contextmanager
def _noting_features(model: Any, results: list[Any]) -> Iterator[None]:
    """Collect what `forward_features` returns. A method has no hooks, so an attribute hides it for the while."""
    method = model.forward_features

    def noting(*args: Any, **kwargs: Any) -> Any:
        results.append(method(*args, **kwargs))
        return results[-1]

    model.forward_features = noting
    try:
        yield
    finally:
        del model.forward_features


def _as_features(output: Any) -> torch.Tensor:
    if not isinstance(output, torch.Tensor) or output.ndim < 2:
        raise ModelError(f"Without its head, the model must return a row of features per image, not {output!r:.80}.")
    return output.float().flatten(1)
