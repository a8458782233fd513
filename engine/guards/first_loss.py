"""A first loss that is far above that of guessing. The run would spend its first steps undoing its own start."""

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.loading.batch import Batch
from vitkiln.models.units import MEAN
from vitkiln.utils.log import log

from ..tasks.base import Task
from ..tasks.classification import Classification

FACTOR = 2  # On a balanced set, a head of small random weights stays well within this.


class FirstLoss:
    """It is noted at the first batch and judged at the first log line, so that no step waits for the device."""

    def __init__(self, config: CfgNode, task: Task, model: nn.Module) -> None:
        self._config, self._task, self._model = config, task, model
        self._losses: torch.Tensor | None = None

    @torch.no_grad()
    def note(self, loss: torch.Tensor, batch: Batch) -> None:
        """A guess gives all classes the same logit, or predicts each column's mean."""
        config, task = self._config, self._task
        if isinstance(task, Classification) and not (config.TRAIN.TASK or config.DISTILL.ENABLED):
            zeros = torch.zeros(len(batch.ids), config.MODEL.NUM_CLASSES, device=loss.device)
            guessing = task.loss(zeros + getattr(self._model, MEAN, 0.0), batch)
            self._losses = torch.stack([loss, guessing]) / len(batch.ids)

    def review(self) -> None:
        if self._losses is None:
            return
        (first, guessing), self._losses = self._losses.cpu().numpy(), None
        if first > max(FACTOR * guessing, guessing + 0.5):
            advice = (
                "If the head is new, set MODEL.HEAD_INIT to zeros or, in a MODEL.FACTORY, start it from zeros. "
                if self._config.MODEL.HEAD_INIT == "random" or self._config.MODEL.FACTORY
                else ""
            )
            log.warning(
                f"The first loss is {first:.3g}, where guessing gives {guessing:.3g}. Such a start can cost several "
                f"points of accuracy. {advice}If the head was loaded, check that its classes mean what the data's do."
            )
