"""Distillation from a teacher's logits, stored or online."""

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import LOGITS
from vitkiln.utils.errors import RunError

from .base import PerImage, Sums, Task, top_k_hits, weighted_sum
from .classification import Classification
from .losses import blend, loss_weight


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
