"""Distillation of a teacher's embedding and patches, and scoring features by their nearest neighbours."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.store.outputs import learns_classes, taught_outputs
from vitkiln.data.store.patches import FeatureMap, mean_patch
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.tasks.base import PerImage, Sums, Task, weighted_sum
from vitkiln.engine.tasks.losses import loss_weight
from vitkiln.models.classes import as_logits
from vitkiln.models.example import example_samples
from vitkiln.models.outputs import EMBEDDING, LOGITS, PATCHES, Outputs, outputs_of, read_at, recording
from vitkiln.utils.errors import RunError
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.torch_internals import tree_map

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
    bank = torch.from_numpy(KeyedRng("knn bank").permutation(len(features))[:bank_size].copy())
    bank_features, indices, weights = features[bank], [], []
    for queries in torch.arange(len(features)).split(_QUERIES_AT_ONCE):
        cosines = (features[queries] @ bank_features.T).masked_fill(queries[:, None] == bank, -math.inf)
        nearest = cosines.topk(min(count, len(bank)))
        indices.append(bank[nearest.indices])
        weights.append((nearest.values / KNN_TEMPERATURE).exp())
    return torch.cat(indices), torch.cat(weights)


@torch.no_grad()
def _new_heads(model: nn.Module, config: CfgNode, teacher_widths: Mapping[str, int]) -> dict[str, nn.Module]:
    device, was_training = next(model.parameters()).device, model.training
    samples = tree_map(lambda values: values.to(device), example_samples(config, 2))
    outputs = outputs_of(model.eval(), samples, teacher_widths, config.MODEL.NUM_CLASSES)
    model.train(was_training)
    return {name: nn.Linear(width_of(outputs[name]), width) for name, width in teacher_widths.items()}


def width_of(output: torch.Tensor | FeatureMap) -> int:
    return (output.tokens if isinstance(output, FeatureMap) else output).shape[-1]


def patch_distances(student: FeatureMap, head: nn.Module, teacher: FeatureMap) -> torch.Tensor:
    """For each view, the mean of one minus the cosine, over those of the teacher's places that the student sees."""
    read, counts = read_at(student, teacher.places)
    counts = counts if teacher.valid is None else counts & teacher.valid
    distances = 1 - F.cosine_similarity(head(read).float(), teacher.tokens.float(), dim=2)
    return distances.where(counts, 0).sum(1) / counts.sum(1).clamp(min=1)


def _distances(name: str, outputs: Outputs, head: nn.Module, batch: Batch) -> torch.Tensor:
    if name == PATCHES:
        assert batch.teacher_patches is not None
        return patch_distances(outputs[name], head, batch.teacher_patches)
    assert batch.teacher_embeddings is not None
    return 1 - F.cosine_similarity(head(outputs[name]).float(), batch.teacher_embeddings)


class PatchDistillation(NearestNeighbours):
    """For patches alone. The model's own head learns nothing."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config, config.MODEL.NUM_CLASSES)
        self._config = config

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if not val_set.labelled:
            self.score_by_agreement()

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        self._heads = _new_heads(model, self._config, {PATCHES: self._config.MODEL.NUM_CLASSES})
        return self._heads

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        distances = _distances(PATCHES, outputs_of(model, batch.samples, [PATCHES], 0), self._heads[PATCHES], batch)
        return {
            "loss": loss_weight(self._config, PATCHES) * weighted_sum(distances, batch),
            "patches_agreement": 100 * weighted_sum(1 - distances, batch),
        }

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        """Teacher and student crop a validation image each in its own way, so only their mean patches are compared."""
        if batch.labelled:
            return super().eval_step(model, batch)
        assert batch.teacher_mean_patch is not None
        features = outputs_of(model, batch.samples, [PATCHES], 0)[PATCHES]
        projected = mean_patch(features._replace(tokens=self._heads[PATCHES](features.tokens)))
        cosines = F.cosine_similarity(projected, batch.teacher_mean_patch)
        return {"loss": (1 - cosines).sum(), "agreement": 100 * cosines.sum()}


class WithFeatures(Task):
    """Only trains: another task's step, plus a loss on the features that pass through the model in that step."""

    def __init__(self, task: Task, config: CfgNode, teacher_widths: Mapping[str, int]) -> None:
        self._task, self._config, self._widths = task, config, teacher_widths
        self._label_share: float = config.DISTILL.HARD_LABEL_WEIGHT
        # A task that distils logits gives the labels their share itself.
        self._scales_labels = bool(self._label_share) and LOGITS not in taught_outputs(config)

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        self._model, self._heads = model, _new_heads(model, self._config, self._widths)
        return {**self._task.own_modules(model), **{f"{name}_head": head for name, head in self._heads.items()}}

    def compile(self, model: nn.Module) -> Any:
        return self._task.compile(model)

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        weights = torch.ones_like(batch.ids) if batch.weights is None else batch.weights
        has_label = 1 if batch.has_label is None else batch.has_label
        own_batch = replace(batch, weights=weights * has_label) if self._scales_labels else batch
        with recording(self._model, self._heads, self._config.MODEL.NUM_CLASSES) as recorded:
            sums = dict(self._task.train_step(model, own_batch))
        if len(recorded.maps) > 1 or len(recorded.head_inputs) > 2:
            raise RunError(f"To learn a teacher's features, {type(self._task).__name__} must run the model only once.")
        outputs, loss = (
            recorded.features(batch.samples),
            sums["loss"] * (self._label_share if self._scales_labels else 1),
        )
        for name, head in self._heads.items():
            distances = _distances(name, outputs, head, batch)
            taught = (distances * weights * (1 - self._label_share * has_label)).sum()
            loss = loss + loss_weight(self._config, name) * taught
            sums[f"{name}_agreement"] = 100 * weighted_sum(1 - distances, batch)
        return sums | {"loss": loss}


def with_features(task: Task, config: CfgNode, teacher_widths: Mapping[str, int]) -> Task:
    """The task to train with. The first output of a student that learns no classes is the given task's own business."""
    names: Sequence[str] = taught_outputs(config)[not learns_classes(config) :]
    widths = {name: teacher_widths[name] for name in (EMBEDDING, PATCHES) if name in names}
    return WithFeatures(task, config, widths) if widths else task
