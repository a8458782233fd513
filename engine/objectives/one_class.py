"""One class for each image: a softmax, and timm's single-label losses."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.loss import AsymmetricLossSingleLabel, BinaryCrossEntropy
from timm.loss.class_weights import compute_class_weights
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.base import partners
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.loading.batch import Batch
from vitkiln.engine.objectives.base import Objective, Prediction, Verdict, ranked
from vitkiln.engine.tasks.base import Task, weighted_sum
from vitkiln.engine.tasks.classification import Classification, Distillation
from vitkiln.engine.tasks.losses import Loss, check_threshold, class_weights, focusing_exponents


class OneClassObjective(Objective):
    target = OneClass()
    task_class = Classification
    problem_type = "single_label_classification"

    def task(self, config: CfgNode) -> Task:
        return Classification()

    def distillation(self, config: CfgNode) -> Task:
        return Distillation(config)

    def loss(self, config: CfgNode, train_set: Images, device: torch.device) -> Loss | None:
        name, smoothing = config.TRAIN.LOSS, config.MODEL.LABEL_SMOOTHING
        if name == "auto" and not config.TRAIN.CLASS_WEIGHTS:
            return None
        weights = class_weights(config, train_set, _weights_from_counts, device)
        check_threshold(config, least_target=smoothing / len(train_set.classes))
        if name == "bce":
            bce = BinaryCrossEntropy(smoothing, config.TRAIN.BCE_TARGET_THRESHOLD, reduction="none")
            return partial(_single_label_bce, bce, weights)
        criterion: Any = partial(F.cross_entropy, reduction="none", label_smoothing=smoothing)
        if name in ("focal", "asymmetric"):
            gamma_pos, gamma_neg = focusing_exponents(config)
            criterion = AsymmetricLossSingleLabel(
                gamma_pos, gamma_neg if name == "asymmetric" else 0, smoothing, "none"
            )
        return partial(_of_both_labels, criterion, weights)

    def strata(self, labels: torch.Tensor) -> torch.Tensor:
        return labels

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        """A binary model may have a single logit, whose softmax would always be 1."""
        return outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)

    def onnx_activation(self, num_outputs: int) -> str:
        return "Sigmoid" if num_outputs == 1 else "Softmax"

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        """The logarithm of the weighted mean of the probabilities."""
        if len(outputs) == 1:
            return outputs[0]
        weighted = [logits.log_softmax(1) + math.log(share) for logits, share in zip(outputs, shares, strict=True)]
        return torch.stack(weighted).logsumexp(0)

    def predictions(
        self, values: torch.Tensor, classes: list[str], config: CfgNode, top_k: int | None
    ) -> list[Prediction]:
        return ranked(values, classes, top_k or 5)

    def judge(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module, config: CfgNode
    ) -> list[Verdict]:
        """The score is above a half if another class is more probable than the label, and 1 if that one is certain."""
        own, rival = values.gather(1, labels[:, None])[:, 0], values.scatter(1, labels[:, None], 0).amax(1)
        columns = (labels.tolist(), values.argmax(1).tolist(), ((1 + rival - own) / 2).tolist())
        return [Verdict(classes[label], classes[best], score) for label, best, score in zip(*columns, strict=True)]


def _weights_from_counts(counts: torch.Tensor, images: int, power: float) -> torch.Tensor:
    weights = compute_class_weights(counts, images, "inv_freq", power)[1]
    return weights * (images / (weights * counts).sum())  # The mean over samples is 1, so the rate still fits.


def _of_both_labels(criterion: Any, weights: torch.Tensor | None, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """A mixed sample's loss is that of each of its two labels, by their shares."""

    def loss_of(labels: torch.Tensor) -> torch.Tensor:
        losses: torch.Tensor = criterion(logits, labels)
        return losses if weights is None else losses * weights[labels]

    return weighted_sum(_mixed(loss_of, batch), batch)


def _single_label_bce(bce: Any, weights: torch.Tensor | None, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    losses = bce(logits, _labels_of(batch) if batch.mix_weights is None else batch.targets).mean(1)
    return weighted_sum(losses if weights is None else losses * _mixed(weights.__getitem__, batch), batch)


def _mixed(value_of: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> torch.Tensor:
    labels = _labels_of(batch)
    if batch.mix_weights is None:
        return value_of(labels)
    return value_of(partners(labels)).lerp(value_of(labels), batch.mix_weights)


def _labels_of(batch: Batch) -> torch.Tensor:
    """An image without a label has no weight in these losses, but they still need a class for it."""
    return batch.labels.clamp(min=0)
