"""Classification with one label for each image."""

import torch
import torch.nn.functional as F
from torch import nn

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.targets.one_class import OneClass
from vitkiln.models.classes import as_logits
from vitkiln.utils.errors import RunError

from .base import Sums, Task
from .losses import Loss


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
