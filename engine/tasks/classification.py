"""Classification with one label or several for each image, from the labels or from a teacher's logits."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.one_class import OneClass
from vitkiln.engine.reports.classification import write_multi_label_report
from vitkiln.engine.tasks.base import PerImage, Sums, Task, top_k_hits, weighted_sum
from vitkiln.engine.tasks.losses import Loss, blend, loss_weight
from vitkiln.engine.tasks.scores import multi_label_scores
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import LOGITS
from vitkiln.utils.errors import RunError


class Classification(Task):
    _smoothing: float | None = None
    criterion: Loss | None = None  # A run sets it if `TRAIN.LOSS` or `TRAIN.CLASS_WEIGHTS` asks for one.
    distils_with_own_loss = True  # If not, `TRAIN.LOSS` also compares the student with its teacher.

    def __init__(self, *, smoothing: float | None = None) -> None:
        """Label smoothing follows `MODEL.LABEL_SMOOTHING`.

        `smoothing` overrides that for batches that are not mixed.
        """
        self._smoothing = smoothing

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if train_set and len(train_set.classes) == 1 and train_set.target == OneClass():
            raise RunError(f"{train_set.classes[0]} is the only class. Put each image in a folder named for its class.")
        if not train_set and val_set.labelled and len(val_set.classes) == 1 and val_set.target == OneClass():
            raise RunError(
                "A model with one logit is scored as a tag: list the images in a table, and set DATA.MULTI_LABEL."
            )

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        return {"loss": self.loss(as_logits(model(batch.samples), batch.num_classes), batch)}

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """The config's loss with the batch's targets, summed over its samples. By default that is cross-entropy."""
        if self.criterion:
            return self.criterion(logits, batch)
        mixed = batch.targets.ndim == 2
        smoothing = batch.label_smoothing if mixed or self._smoothing is None else self._smoothing
        return F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=smoothing)


class Distillation(Classification):
    """The KL divergence to `batch.teacher_logits`, mixed with cross-entropy by `DISTILL.HARD_LABEL_WEIGHT`."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__()
        self.temperature: float = config.DISTILL.TEMPERATURE
        self.hard_label_weight: float = config.DISTILL.HARD_LABEL_WEIGHT
        self.teacher_weight = loss_weight(config, LOGITS)

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        super().setup(train_set, val_set, device)
        if not val_set.labelled and self.best_metric == Task.best_metric:
            self.score_by_agreement()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        logits = as_logits(model(batch.samples), batch.num_classes)
        teacher, share = _teacher_logits(batch), self.hard_label_weight if batch.labelled else 0
        loss = blend(self._divergence, self.teacher_weight, self.loss, share, logits, batch)
        if not batch.labelled or batch.has_label is not None:
            return {"loss": loss, "agreement": top_k_hits(logits, teacher.argmax(1))}
        # A mixed view counts as the class that has the larger share of it.
        labels = batch.targets.argmax(1) if batch.targets.ndim == 2 else batch.targets
        return {"loss": loss, "acc1": top_k_hits(logits, labels), "teacher_acc1": top_k_hits(teacher, labels)}

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        """Without labels, `agreement` is the share of images for which both models name the same class."""
        if batch.labelled:
            return super().eval_step(model, batch)
        logits = as_logits(model(batch.samples), batch.num_classes)
        agreement = top_k_hits(logits, _teacher_logits(batch).argmax(1))
        return {"loss": self._divergence(logits, batch), "agreement": agreement}

    def _divergence(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        student = (logits / self.temperature).log_softmax(1)
        teacher = (_teacher_logits(batch) / self.temperature).log_softmax(1)
        # Multiplying by the squared temperature keeps the size of the gradient independent of the temperature.
        return weighted_sum(
            F.kl_div(student, teacher, reduction="none", log_target=True).sum(1) * self.temperature**2, batch
        )


def _teacher_logits(batch: Batch) -> torch.Tensor:
    if batch.teacher_logits is None:
        raise RunError("Distillation needs a store in DISTILL.TEACHER_LOGITS_PATH, or a teacher in DISTILL.TEACHER.")
    return batch.teacher_logits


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
