"""Distillation of a teacher's pooled features, and scoring features by their nearest neighbours."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import EMBEDDING, outputs_of
from vitkiln.utils.random import Draws

from ..objectives.build import objective_for
from .base import PerImage, Sums, Task, weighted_sum
from .losses import loss_weight

KNN_TEMPERATURE = 0.07  # A neighbour's vote grows with its cosine, as in DINO.
_QUERIES_AT_ONCE = 1024


class NearestNeighbours(Task):
    """Only evaluates: a model's features, by `knn`."""

    best_metric: tuple[str, Literal["max", "min"]] = ("knn", "max")
    metric_names: tuple[str, ...] = ("knn",)
    outputs_are_classes = False

    def __init__(self, config: CfgNode, num_outputs: int = 0) -> None:
        self._num_outputs, self._objective = num_outputs, objective_for(config)
        self._bank_size, self._neighbours = config.TEST.KNN_BANK, config.TEST.KNN_NEIGHBOURS

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        return {"features": PerImage(outputs_of(model, batch.samples, [EMBEDDING], self._num_outputs)[EMBEDDING])}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        if "features" not in totals:
            return super().metrics(totals, samples)
        neighbours = nearest_neighbours(totals["features"], self._bank_size, self._neighbours)
        return {"knn": self._objective.score_by_neighbours(totals["labels"], *neighbours)}


class EmbeddingDistillation(NearestNeighbours):
    """The student's head projects its features to the teacher's width. The loss is one minus their cosine."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config, config.MODEL.NUM_CLASSES)
        self.teacher_weight = loss_weight(config, EMBEDDING)

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if not val_set.labelled:
            self.score_by_agreement()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        """`agreement` is the cosine in percent."""
        assert batch.teacher_embeddings is not None
        projected = as_logits(model(batch.samples), batch.teacher_embeddings.shape[1])
        cosines = F.cosine_similarity(projected, batch.teacher_embeddings)
        loss = self.teacher_weight * weighted_sum(1 - cosines, batch)
        return {"loss": loss, "agreement": 100 * weighted_sum(cosines, batch)}

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        return super().eval_step(model, batch) if batch.labelled else dict(self.train_step(model, batch))


def nearest_neighbours(features: torch.Tensor, bank_size: int, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and weights of each image's neighbours in a fixed sample of the images, leaving out itself."""
    features = F.normalize(features, dim=1)
    bank = torch.from_numpy(Draws("knn bank").permutation(len(features))[:bank_size].copy())
    bank_features, indices, weights = features[bank], [], []
    for queries in torch.arange(len(features)).split(_QUERIES_AT_ONCE):
        cosines = (features[queries] @ bank_features.T).masked_fill(queries[:, None] == bank, -math.inf)
        nearest = cosines.topk(min(count, len(bank)))
        indices.append(bank[nearest.indices])
        weights.append((nearest.values / KNN_TEMPERATURE).exp())
    return torch.cat(indices), torch.cat(weights)
