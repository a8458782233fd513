"""Classification with any number of labels for each image, from the labels or from a teacher."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import LOGITS

from ..reports.multi_label import write_multi_label_report
from ..scores import multi_label_scores
from .base import PerImage, Sums, weighted_sum
from .classification import Classification
from .losses import blend, loss_weight


def where_known(loss: Callable[..., torch.Tensor], logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """A loss for each entry. Under `DATA.TABLE.UNCERTAIN: ignore`, some targets are NaN, and cost nothing."""
    return loss(logits, targets.nan_to_num()).masked_fill(targets.isnan(), 0)


class MultiLabel(Classification):
    best_metric: tuple[str, Literal["max", "min"]] = ("map", "max")
    metric_names: tuple[str, ...] = ("loss", "map", "f1_micro", "f1_macro")

    def __init__(self, config: CfgNode) -> None:
        super().__init__()
        self.threshold: float = config.TEST.THRESHOLD

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        logits = as_logits(model(batch.samples), batch.num_classes)
        bce = partial(F.binary_cross_entropy_with_logits, reduction="none")
        losses = where_known(bce, logits, batch.labels.float())
        return {"loss": losses.mean(1).sum(), "probabilities": PerImage(logits.sigmoid())}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        figures = super().metrics(totals, samples)
        if "probabilities" in totals:
            figures |= multi_label_scores(totals["probabilities"], totals["labels"], self.threshold)
        return figures

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        if "probabilities" in totals:
            write_multi_label_report(totals, self.threshold, dataset, folder)


class MultiLabelDistillation(MultiLabel):
    """Each class is a distribution of its own. The loss is the mean of their KL divergences to the teacher's."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config)
        self.temperature: float = config.DISTILL.TEMPERATURE
        self.hard_label_weight: float = config.DISTILL.HARD_LABEL_WEIGHT
        self.teacher_weight = loss_weight(config, LOGITS)

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if not val_set.labelled:
            self.score_by_agreement()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        """`agreement` is the share of images for which both models predict the same labels."""
        assert batch.teacher_logits is not None
        logits = as_logits(model(batch.samples), batch.num_classes)
        loss = blend(self._divergence, self.teacher_weight, self.loss, self.hard_label_weight, logits, batch)
        agrees = (logits.sigmoid() >= self.threshold) == (batch.teacher_logits.sigmoid() >= self.threshold)
        return {"loss": loss, "agreement": 100 * weighted_sum(agrees.all(1), batch)}

    def _divergence(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert batch.teacher_logits is not None
        student, teacher = logits / self.temperature, batch.teacher_logits / self.temperature
        cross_entropy = partial(F.binary_cross_entropy_with_logits, target=teacher.sigmoid(), reduction="none")
        return weighted_sum((cross_entropy(student) - cross_entropy(teacher)).mean(1), batch) * self.temperature**2

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        return super().eval_step(model, batch) if batch.labelled else dict(self.train_step(model, batch))
