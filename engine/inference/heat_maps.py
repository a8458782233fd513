"""Heat maps: which parts of an image raise one of a model's outputs. docs/performance.md compares the methods.

A model that pools its last feature map is explained on that map. One that reads a class token has no gradient there,
and is explained on the values of its last attention layers.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from torch.overrides import TorchFunctionMode

from vitkiln.data.loading.batch import Samples
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.render.frames import Axis, EvalCrop, eval_frame
from vitkiln.data.shapes import Image, Shape
from vitkiln.data.store.outputs import PATCHES
from vitkiln.data.store.patches import FeatureMap
from vitkiln.engine.inference.evaluate import checked_finite
from vitkiln.engine.tasks.supervised import SupervisedTask
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import Recording, as_feature_map, recording
from vitkiln.utils.errors import ModelError
from vitkiln.utils.torch_internals import tree_map

BATCH_SIZE = 8  # Gradients need far more memory than evaluation.
_SIDE = 32
_ATTENTION_LAYERS, _ATTENTION_BLUR = 4, 0.12  # The blur is a share of the frame's side.


class HeatMap(NamedTuple):
    output: int  # The class, tag or column that it explains.
    value: float  # That output's probability or number.
    grid: NDArray[np.float32]  # Over the frame that the model saw, from 0 to 1.
    shape: Shape
    crop: EvalCrop

    def on_photo(self, size: Sequence[int], resized: Sequence[int] | None = None) -> NDArray[np.float32]:
        """Return the map over a whole photo of this `size`, perhaps `resized`. It is 0 where the model saw nothing."""
        frame = eval_frame(np.broadcast_to(0, (*size, 3)), size, self.shape, self.crop, "bilinear")

        def weights(axis: Axis, side: int, count: int) -> NDArray[np.float32]:
            pixels = (np.arange(count) + 0.5) * side / count - axis.crop.start
            places = (pixels * axis.resized / len(axis.crop) - axis.start) / axis.size
            is_seen = (places >= 0) & (places <= 1) & (pixels >= 0) & (pixels <= len(axis.crop))
            cells = np.clip(places * _SIDE - 0.5, 0, _SIDE - 1)[:, None]
            return np.asarray((1 - np.abs(cells - np.arange(_SIDE))).clip(0) * is_seen[:, None], np.float32)

        rows, columns = map(weights, (frame.rows, frame.columns), size, resized or size)
        heat = rows @ self.grid @ columns.T
        return np.asarray(heat / max(heat.max(), 1e-12), np.float32)


def heat_maps(
    model: nn.Module, loader: EvalLoader, chosen: Sequence[int | None], explained: "Explained"
) -> Iterator[tuple[int, HeatMap]]:
    """Yield each readable image's index and map. `chosen` has an output for each image, or None for its top one."""
    task, width = explained.task, explained.num_outputs
    for batch in loader:
        samples = tree_map(
            lambda each: each.float().requires_grad_() if each.is_floating_point() else each, batch.samples
        )
        with torch.enable_grad(), recording(model, [PATCHES], width) as recorded, _AttentionValues() as attention:
            logits = as_logits(model(samples), width)
        values = task.activate(checked_finite(logits.detach(), batch, loader.dataset) / explained.temperature)
        tops = values.argmax(1).tolist() if task.gives_probabilities else [0] * len(values)
        ids = batch.ids.tolist()
        outputs = [top if (own := chosen[index]) is None else own for index, top in zip(ids, tops, strict=True)]
        with torch.enable_grad():
            score = logits[range(len(ids)), outputs].sum()
            if task.has_one_class and width > 1:  # A softmax ignores what raises all classes alike.
                score = score - logits.mean(1).sum()
        grids = _grids(score, recorded, attention.values[-_ATTENTION_LAYERS:], samples)
        for row, index in enumerate(ids):
            if batch.weights is None or batch.weights[row] > 0:
                value = float(values[row, outputs[row]])
                yield index, HeatMap(outputs[row], value, grids[row], batch.step.shape, explained.crop)


class Explained(NamedTuple):
    """What `heat_maps` must know of a model."""

    task: SupervisedTask
    num_outputs: int
    crop: EvalCrop
    temperature: float = 1.0


class _AttentionValues(TorchFunctionMode):
    """Collects the `[images, heads, tokens, width]` values of each attention layer, in any library's model."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[torch.Tensor] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self.values.append(args[2] if len(args) > 2 else kwargs["value"])
        return func(*args, **kwargs or {})


def _grids(score: torch.Tensor, recorded: Recording, values: list[torch.Tensor], samples: Samples) -> NDArray[Any]:
    """Return the gradient's verdict on each token, spread over a grid."""
    features: FeatureMap = recorded.features(samples)[PATCHES]
    last = recorded.maps[0]["patches"] if isinstance(recorded.maps[0], dict) else recorded.maps[0]
    count, cell = features.tokens.shape[1], features.cell
    assert cell is not None
    valid = torch.ones_like(features.places[..., 0]) if features.valid is None else features.valid.float()
    (gradient,) = torch.autograd.grad(score, last, retain_graph=True, materialize_grads=True)
    gradient_of_tokens = as_feature_map(gradient, samples, recorded.tower).tokens
    values = [each for each in values if each.requires_grad and len(each) == len(last) and each.shape[2] >= count]
    if gradient_of_tokens.any() or not gradient.any():
        # The sum of HiResCAM, which is Grad-CAM after an average pool, and LayerCAM, which drops evidence against.
        products = features.tokens.detach() * gradient_of_tokens * valid[..., None]
        heat, blur = _scaled(products.sum(2)) + _scaled(products.relu().sum(2)), 0.6 * cell
    elif values:
        heat, blur = _from_attention(score, values, valid), torch.full_like(cell, _ATTENTION_BLUR)
    else:
        raise ModelError(
            f"{type(recorded.tower).__name__} has no heat map: it neither pools its patches nor uses torch's attention."
        )
    centres = (torch.arange(_SIDE, device=heat.device)[:, None] + 0.5) / _SIDE
    rows, columns = (
        (-((centres - features.places[:, None, :, axis]) / blur[:, axis, None, None]).square() / 2).exp()
        for axis in (0, 1)
    )
    # Fewer tokens lie near an edge. The root keeps their noise as large there as elsewhere.
    spread = (
        (rows * (heat * valid)[:, None]) @ columns.mT / ((rows * valid[:, None]) @ columns.mT).sqrt().clamp(min=1e-6)
    )
    return _scaled(spread.flatten(1)).view_as(spread).cpu().numpy()


def _from_attention(score: torch.Tensor, values: list[torch.Tensor], valid: torch.Tensor) -> torch.Tensor:
    """Return what each token's values offer the output, plus half of what attention has taken of that."""
    weights = (valid / valid.sum(1, keepdim=True))[:, None, :, None]
    offered, taken = torch.zeros(2, *valid.shape, device=valid.device)
    for value, gradient in zip(values, torch.autograd.grad(score, values, materialize_grads=True), strict=True):
        value, gradient = value.detach()[:, :, -valid.shape[1] :], gradient[:, :, -valid.shape[1] :]
        value = value - (value * weights).sum(2, keepdim=True)
        offered += (value * (gradient * weights).sum(2, keepdim=True)).sum(3).relu().sum(1)
        taken += (value * gradient).sum(3).relu().sum(1)

    def standardised(heat: torch.Tensor) -> torch.Tensor:
        return F.normalize((heat - (heat * weights[:, 0, :, 0]).sum(1, keepdim=True)) * valid, eps=1e-30)

    return standardised(offered) + standardised(taken) / 2


def _scaled(heat: torch.Tensor) -> torch.Tensor:
    return heat.relu() / heat.amax(1, keepdim=True).clamp(min=1e-30)


def paint_heat(photo: Image, heat: NDArray[np.float32]) -> Image:
    """Return the photo, dimmed where the map is low and glowing where it is high."""
    glow = cv2.applyColorMap((255 * heat).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    return np.asarray(cv2.addWeighted(photo, 0.5, np.ascontiguousarray(glow), 0.6, 0))
