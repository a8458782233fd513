"""Tasks turn a batch into sums over its samples. The loop minimises the one named `loss` and logs them all."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from data import Batch

Task = Callable[[nn.Module, Batch], dict[str, torch.Tensor]]


def hits(scores: torch.Tensor, labels: torch.Tensor, k: int = 1) -> torch.Tensor:
    """100 for each label among the top `k` scores, so that the mean is a percentage."""
    return 100 * (scores.topk(min(k, scores.shape[1])).indices == labels[:, None]).sum()


@dataclass(frozen=True)
class Classification:
    smoothing: float

    def __call__(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor]:
        return {"loss": self.loss(model(batch.samples).float(), batch)}

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        smoothing = 0.0 if batch.targets.ndim == 2 else self.smoothing  # Mixed targets come smoothed.
        return F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=smoothing)
