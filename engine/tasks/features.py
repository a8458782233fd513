"""Distillation of a teacher's embedding and patches, and scoring features by their nearest neighbours."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Samples
from vitkiln.data.store.outputs import EMBEDDING, PATCHES
from vitkiln.data.store.patches import FeatureMap, mean_patch
from vitkiln.engine.tasks.base import BestMetric, EvalResults, PerImage, Sums, Task, weighted_sum
from vitkiln.engine.tasks.supervised import teacher_weights
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import Outputs, outputs_of, read_at, recording
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import RunError
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.torch_internals import tree_map

_KNN_TEMPERATURE = 0.07  # A neighbour's vote grows with its cosine, as in DINO.
_QUERIES_AT_ONCE = 1024


@dataclass(frozen=True)
class Knn:
    """How features are scored: by each image's `neighbours` in a fixed sample of `bank_size` images."""

    bank_size: int
    neighbours: int
    score_votes: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], float]  # The `knn_score` of the kind of label.

    def score(self, features: torch.Tensor, labels: torch.Tensor) -> float:
        features = F.normalize(features, dim=1)
        bank = torch.from_numpy(KeyedRng("knn bank").permutation(len(features))[: self.bank_size].copy())
        bank_features, neighbours, weights = features[bank], [], []
        for queries in torch.arange(len(features)).split(_QUERIES_AT_ONCE):
            is_itself = queries[:, None] == bank
            cosines = (features[queries] @ bank_features.T).masked_fill(is_itself, -math.inf)
            nearest = cosines.topk(min(self.neighbours, len(bank)))
            neighbours.append(bank[nearest.indices])
            weights.append((nearest.values / _KNN_TEMPERATURE).exp())
        return self.score_votes(labels, torch.cat(neighbours), torch.cat(weights))


class NearestNeighbours(Task):
    """Evaluates a model's features by `knn`. Without labels, a subclass that distils gives `agreement` instead."""

    best_metric: BestMetric = ("knn", "max")
    metric_names: tuple[str, ...] = ("knn",)
    outputs_are_classes = False
    knn: Knn  # A run sets it.

    def __init__(self, num_outputs: int) -> None:
        """`num_outputs` is the width of the model's head, or 0 without one."""
        self._num_outputs = num_outputs

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if not val_set.labelled:
            self.score_by_agreement()

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        return {"features": PerImage(outputs_of(model, batch.samples, [EMBEDDING], self._num_outputs)[EMBEDDING])}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        if "features" not in totals:
            return super().metrics(totals, samples)
        return {"knn": self.knn.score(totals["features"], totals["labels"])}


class EmbeddingDistillation(NearestNeighbours):
    """Learns the teacher's embedding, to whose width the student's head projects. `agreement` is their cosine."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config.MODEL.NUM_CLASSES)
        self.teacher_weight = teacher_weights(config)[EMBEDDING]

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        assert batch.teacher_embeddings is not None
        projected = as_logits(model(batch.samples), batch.teacher_embeddings.shape[1])
        cosines = F.cosine_similarity(projected, batch.teacher_embeddings)
        loss = self.teacher_weight * weighted_sum(1 - cosines, batch)
        return {"loss": loss, "agreement": 100 * weighted_sum(cosines, batch)}

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        return super().eval_step(model, batch) if batch.labelled else dict(self.train_step(model, batch))


class PatchDistillation(NearestNeighbours):
    """Learns the teacher's patches alone, through a projection of its own. The model's head learns nothing."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config.MODEL.NUM_CLASSES)
        self._teacher_weight, self._example = teacher_weights(config)[PATCHES], ModelSpec.from_config(config).example(2)

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        self._head = _projections(model, self._example, self._num_outputs, {PATCHES: self._num_outputs})[PATCHES]
        return {PATCHES: self._head}

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        distances = _distances(PATCHES, outputs_of(model, batch.samples, [PATCHES], 0), self._head, batch)
        return {
            "loss": self._teacher_weight * weighted_sum(distances, batch),
            "patches_agreement": 100 * weighted_sum(1 - distances, batch),
        }

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        if batch.labelled:
            return super().eval_step(model, batch)
        # Teacher and student crop a validation image each in its own way, so only their mean patches are compared.
        assert batch.teacher_mean_patch is not None
        features = outputs_of(model, batch.samples, [PATCHES], 0)[PATCHES]
        projected = mean_patch(features._replace(tokens=self._head(features.tokens)))
        cosines = F.cosine_similarity(projected, batch.teacher_mean_patch)
        return {"loss": (1 - cosines).sum(), "agreement": 100 * cosines.sum()}


@dataclass(eq=False)
class WithFeatures(Task):
    """Trains with another task, and adds a loss on the features that pass through the model in that task's step."""

    task: Task
    widths: Mapping[str, int]  # Of the teacher's features that are learned here.
    weights: Mapping[str, float]  # Of their losses.
    label_share: float  # `DISTILL.HARD_LABEL_WEIGHT`.
    scales_labels: bool  # Whether `task` learns only from the labels. One that distils gives them their share itself.
    num_outputs: int
    example: Samples

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        self._model, self._heads = model, _projections(model, self.example, self.num_outputs, self.widths)
        return {**self.task.own_modules(model), **{f"{name}_head": head for name, head in self._heads.items()}}

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        weights = torch.ones_like(batch.ids) if batch.weights is None else batch.weights
        has_label = 1 if batch.has_label is None else batch.has_label
        tasks_batch = replace(batch, weights=weights * has_label) if self.scales_labels else batch
        with recording(self._model, self._heads, self.num_outputs) as recorded:
            sums = dict(self.task.train_step(model, tasks_batch))
        if len(recorded.maps) > 1 or len(recorded.head_inputs) > 2:
            raise RunError(f"To learn a teacher's features, {type(self.task).__name__} must run the model only once.")
        outputs = recorded.features(batch.samples)
        loss = sums["loss"] * (self.label_share if self.scales_labels else 1)
        for name, head in self._heads.items():
            distances = _distances(name, outputs, head, batch)
            loss = loss + self.weights[name] * (distances * weights * (1 - self.label_share * has_label)).sum()
            sums[f"{name}_agreement"] = 100 * weighted_sum(1 - distances, batch)
        return sums | {"loss": loss}


def width_of(output: torch.Tensor | FeatureMap) -> int:
    """Return the number of values for each image or, in a feature map, for each token."""
    return (output.tokens if isinstance(output, FeatureMap) else output).shape[-1]


def patch_distances(student: FeatureMap, head: nn.Module, teacher: FeatureMap) -> torch.Tensor:
    """Return each view's mean of one minus the cosine, over those of the teacher's tokens that the student sees."""
    tokens, is_seen = read_at(student, teacher.places)
    if teacher.valid is not None:
        is_seen = is_seen & teacher.valid
    distances = 1 - F.cosine_similarity(head(tokens).float(), teacher.tokens.float(), dim=2)
    return distances.where(is_seen, 0).sum(1) / is_seen.sum(1).clamp(min=1)


def _distances(name: str, outputs: Outputs, head: nn.Module, batch: Batch) -> torch.Tensor:
    if name == PATCHES:
        assert batch.teacher_patches is not None
        return patch_distances(outputs[name], head, batch.teacher_patches)
    assert batch.teacher_embeddings is not None
    return 1 - F.cosine_similarity(head(outputs[name]).float(), batch.teacher_embeddings)


@torch.no_grad()
def _projections(
    model: nn.Module, example: Samples, num_outputs: int, teacher_widths: Mapping[str, int]
) -> dict[str, nn.Module]:
    """Create a linear layer from each of the model's features to the teacher's."""
    device, was_training = next(model.parameters()).device, model.training
    outputs = outputs_of(model.eval(), tree_map(lambda values: values.to(device), example), teacher_widths, num_outputs)
    model.train(was_training)
    return {name: nn.Linear(width_of(outputs[name]), width) for name, width in teacher_widths.items()}
