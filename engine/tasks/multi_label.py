"""Any number of tags for each image: a sigmoid for each, and timm's multi-label losses.

Under `DATA.TABLE.UNCERTAIN: ignore`, some labels are NaN. Those count in no loss and no score.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from timm.loss import AsymmetricLossMultiLabel, BinaryCrossEntropy
from timm.loss.class_weights import compute_class_weights
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.sources.entries import some_of
from vitkiln.engine.tasks.base import BestMetric, EvalResults, PerImage, Sums, logits_of, weighted_sum
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.tasks.confidence import NEVER, Goal, best_temperature, best_threshold, calibration_error
from vitkiln.engine.tasks.reports import log_absent_classes, write_csv, write_mistakes
from vitkiln.engine.tasks.supervised import (
    LabelCheck,
    Loss,
    LossOptions,
    Prediction,
    SupervisedTask,
    TeacherTask,
    teacher_logits,
)
from vitkiln.utils.log import log

_ROWS_AT_ONCE = 4096  # Keeps temporary tensors small beside a result of images by tags.
# A store keeps an ensemble's logits in 8 bits, so their range must be bounded. This keeps them within 0.05.
_LEAST_PROBABILITY = 1e-5
_FEWEST_FOR_A_THRESHOLD = 5
_bce = partial(F.binary_cross_entropy_with_logits, reduction="none")


class MultiLabel(Classification):
    """Learns each tag by itself. `loss` is binary cross-entropy, unless `TRAIN.LOSS` chooses another."""

    best_metric: BestMetric = ("map", "max")
    metric_names: tuple[str, ...] = ("loss", "map", "f1_micro", "f1_macro")
    problem_type = "multi_label_classification"
    threshold: float

    def __init__(self, config: CfgNode) -> None:
        self.threshold = config.TEST.THRESHOLD

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.criterion:
            return self.criterion(logits, batch)
        return weighted_sum(_where_known(_bce, logits, batch.targets).mean(1), batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        logits = logits_of(model, batch)
        losses = _where_known(_bce, logits, batch.labels.float())
        return {"loss": losses.mean(1).sum(), "probabilities": PerImage(logits.sigmoid())}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        """Add scikit-learn's scores, in percent. `map` and `f1_macro` leave out the tags that no image has."""
        metrics = super().metrics(totals, samples)
        if "probabilities" in totals:
            true, predicted, hits = self._count(totals["probabilities"], totals["labels"])
            metrics["map"] = 100 * _average_precisions(totals["probabilities"], totals["labels"]).nanmean().item()
            metrics["f1_micro"] = 100 * (2 * hits.sum() / (true + predicted).sum()).item()
            metrics["f1_macro"] = 100 * (2 * hits / (true + predicted))[true > 0].mean().item()
        return metrics

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        if "probabilities" not in totals:
            return
        ids, probabilities, labels, tags = totals["ids"], totals["probabilities"], totals["labels"], dataset.classes
        rows = (
            [dataset.name(index), _listed(truth == 1, tags), _listed(self._is_on(scores), tags), *scores.numpy()]
            for index, truth, scores in zip(ids.tolist(), labels, probabilities, strict=True)
        )
        write_csv(folder / "predictions.csv", ["file", "labels", "predicted", *(f"p({tag})" for tag in tags)], rows)

        true, predicted, hits = self._count(probabilities, labels)
        figures = 100 * torch.stack([_average_precisions(probabilities, labels), hits / predicted, hits / true], 1)
        by_tag = [
            [tag, int(count), *("" if math.isnan(value) else round(value, 2) for value in of_tag)]
            for tag, count, of_tag in zip(tags, true.tolist(), figures.tolist(), strict=True)
        ]
        header = ["class", "images", "average_precision", "precision", "recall"]
        write_csv(folder / "accuracy_by_class.csv", header, by_tag)
        log_absent_classes(true.tolist(), tags)

        def errors_in(rows: int | torch.Tensor) -> torch.Tensor:
            is_wrong = self._is_on(probabilities[rows]) != labels[rows]
            return ((probabilities[rows] - labels[rows].float()).abs() * is_wrong).nan_to_num()

        def caption(row: int) -> str:
            worst = int(errors_in(row).argmax())
            return f"has {_listed(labels[row] == 1, tags) or 'none'}\n{probabilities[row, worst]:.0%} {tags[worst]}"

        errors = torch.cat([errors_in(rows).amax(1) for rows in torch.arange(len(ids)).split(_ROWS_AT_ONCE)])
        write_mistakes(ids, errors, caption, dataset, folder)
        log.info(f"Wrote predictions.csv and the other reports in {folder}")

    def build_criterion(self, options: LossOptions, train_set: Images, device: torch.device) -> Loss:
        weights = options.weights_for(train_set, _weights_from_counts, device)
        options.check_bce_threshold(least_target=options.smoothing / 2)
        if options.name in ("focal", "asymmetric"):
            positive, negative = options.gammas
            focal = AsymmetricLossMultiLabel(negative, positive, options.clip, reduction="none", pos_weight=weights)
            return lambda logits, batch: weighted_sum(_where_known(focal, logits, batch.targets).sum(1), batch)
        bce = BinaryCrossEntropy(0, options.bce_threshold, reduction="none", pos_weight=weights)
        return lambda logits, batch: weighted_sum(_where_known(bce, logits, batch.targets).mean(1), batch)

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.sigmoid()

    def onnx_activation(self, num_outputs: int) -> str:
        return "Sigmoid"

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        mean = sum(share * logits.sigmoid() for logits, share in zip(outputs, shares, strict=True))
        return torch.as_tensor(mean).logit(_LEAST_PROBABILITY)

    def predictions(self, values: torch.Tensor, classes: list[str], top_k: int | None) -> list[Prediction]:
        return super().predictions(values, classes, top_k or len(classes))

    def check_labels(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module
    ) -> list[LabelCheck]:
        """Score an image by the highest probability that one of its tags is wrong or missing."""
        scores = (values - labels.float()).abs().nan_to_num().amax(1).tolist()
        rows = zip(labels == 1, self._is_on(values), scores, strict=True)
        return [LabelCheck(_listed(given, classes), _listed(found, classes), score) for given, found, score in rows]

    def fit_temperature(self, outputs: torch.Tensor, labels: torch.Tensor) -> float:
        targets = (labels.float() * len(labels) + 1 / labels.shape[1]) / (len(labels) + 2 / labels.shape[1])
        return best_temperature(lambda by: _where_known(_bce, outputs / by, targets).mean())

    def fit_limits(self, values: torch.Tensor, labels: torch.Tensor, goal: Goal) -> torch.Tensor:
        """Return each tag's threshold. One with few images keeps `TEST.THRESHOLD`, since its own would be noise."""
        thresholds = torch.full((labels.shape[1],), self.threshold, dtype=torch.float64)
        for tag in ((labels == 1).sum(0) >= _FEWEST_FOR_A_THRESHOLD).nonzero().flatten().tolist():
            known = ~labels[:, tag].isnan()
            thresholds[tag] = best_threshold(values[known, tag], labels[known, tag] == 1, goal.precision)
        return thresholds

    def is_sure(self, values: torch.Tensor) -> torch.Tensor:
        return SupervisedTask.is_sure(self, values)

    def calibration_figures(
        self, before: torch.Tensor, values: torch.Tensor, labels: torch.Tensor, accepted: torch.Tensor
    ) -> dict[str, float]:
        known = ~labels.isnan()
        has, on = (labels == 1)[accepted], (self._is_on(values) & known)[accepted]
        true, predicted, hits = (int(each.sum()) for each in (has, on, has & on))
        return {
            "calibration error before": calibration_error(before[known], labels[known]),
            "calibration error": calibration_error(values[known], labels[known]),
            "precision": 100 * hits / predicted if predicted else math.nan,
            "recall": 100 * hits / true if true else math.nan,
        }

    def describe_limits(self, classes: list[str]) -> str:
        pairs = zip(classes, self._least_probabilities(len(classes)), strict=True)
        return "Thresholds: " + some_of([f"{tag} {'never' if at == NEVER else f'{at:.3g}'}" for tag, at in pairs], 20)

    def uncertainty(self, values: torch.Tensor) -> torch.Tensor:
        return -(values - self.thresholds).abs().amin(1)

    @property
    def thresholds(self) -> torch.Tensor:
        """One for each tag if the model is calibrated, and else one for all."""
        return torch.tensor([self.threshold], dtype=torch.float64) if self.limits is None else self.limits

    def _least_probabilities(self, count: int) -> list[float]:
        return self.thresholds.expand(count).tolist()

    def knn_score(self, labels: torch.Tensor, neighbours: torch.Tensor, weights: torch.Tensor) -> float:
        """Let each set of tags vote as one class."""
        return super().knn_score(labels.nan_to_num().unique(dim=0, return_inverse=True)[1], neighbours, weights)

    def _is_on(self, probabilities: torch.Tensor) -> torch.Tensor:
        return probabilities.double() >= self.thresholds  # As `predict` compares them.

    def _count(self, probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Count, for each tag, the images that have it, those that are predicted to, and those that are both."""
        counts = torch.zeros(3, labels.shape[1], dtype=torch.float64)
        for scores, truth in zip(probabilities.split(_ROWS_AT_ONCE), labels.split(_ROWS_AT_ONCE), strict=True):
            present, predicted = truth == 1, self._is_on(scores) & ~truth.isnan()
            counts += torch.stack([present.sum(0), predicted.sum(0), (predicted & present).sum(0)])
        return counts


class MultiLabelDistillation(TeacherTask, MultiLabel):
    """Takes each tag for a distribution of its own. `agreement` is how often both models predict the same tags."""

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        logits = logits_of(model, batch)
        return {"loss": self.blended_loss(logits, batch), "agreement": self._agreement(logits, batch)}

    def teacher_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        student, teacher = logits / self.temperature, teacher_logits(batch) / self.temperature
        divergences = _bce(student, teacher.sigmoid()) - _bce(teacher, teacher.sigmoid())
        return weighted_sum(divergences.mean(1), batch) * self.temperature**2

    def compare_with_teacher(self, logits: torch.Tensor, batch: Batch) -> EvalResults:
        return {"agreement": self._agreement(logits, batch)}

    def _agreement(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        agrees = (logits.sigmoid() >= self.threshold) == (teacher_logits(batch).sigmoid() >= self.threshold)
        return 100 * weighted_sum(agrees.all(1), batch)


def _where_known(loss: Callable[..., torch.Tensor], logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the loss of each entry, and 0 where the target is NaN."""
    return loss(logits, targets.nan_to_num()).masked_fill(targets.isnan(), 0)


def _weights_from_counts(counts: torch.Tensor, images: int, power: float) -> torch.Tensor:
    weights = compute_class_weights(counts, images, "neg_pos", power)[1]
    return weights.masked_fill(counts == images, 1)  # Without negatives, the ratio would switch the tag off.


def _average_precisions(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return, for each tag, the mean over its images of the precision among all that score at least as high."""
    results = []
    for scores, truth in zip(probabilities.T.numpy(), labels.T.numpy(), strict=True):
        known, positives = np.sort(scores[~np.isnan(truth)]), np.sort(scores[truth == 1])
        true_above = len(positives) - np.searchsorted(positives, positives)
        precisions = true_above / (len(known) - np.searchsorted(known, positives))
        results.append(precisions.mean() if len(positives) and not np.isnan(known[-1]) else math.nan)
    return torch.tensor(results, dtype=torch.float64)


def _listed(is_present: torch.Tensor, tags: list[str]) -> str:
    return "|".join(tags[tag] for tag in is_present.nonzero().flatten().tolist())
