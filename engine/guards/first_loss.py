"""A first loss that is far above that of guessing. The run would spend its first steps undoing its own start."""

from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.loading.batch import Batch
from vitkiln.models.units import MEAN
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log

from ..tasks.base import Task

FACTOR = 2  # On a balanced set, a head of small random weights stays well within this.


class _Guess(nn.Module):
    """Gives all classes the same logit, or predicts each column's mean."""

    def __init__(self, outputs: torch.Tensor) -> None:
        super().__init__()
        self.outputs = outputs

    def forward(self, samples: Any) -> torch.Tensor:
        return self.outputs


@torch.no_grad()
def warn_if_worse_than_guessing(
    loss: torch.Tensor, batch: Batch, task: Task, model: nn.Module, config: CfgNode
) -> None:
    """`loss` is the sum over the first batch. A user's task is left alone, since its step may change its state."""
    if rank() != 0 or config.TRAIN.TASK or config.TEXT.ENABLED or not task.outputs_are_classes:
        return
    outputs = torch.zeros(len(batch.ids), config.MODEL.NUM_CLASSES, device=loss.device) + getattr(model, MEAN, 0.0)
    first, guessing = (float(each) / len(batch.ids) for each in (loss, task.train_step(_Guess(outputs), batch)["loss"]))
    if first > max(FACTOR * guessing, guessing + 0.5):
        advice = (
            "If the head is new, set MODEL.HEAD_INIT to zeros or, in a MODEL.FACTORY, start it from zeros. "
            if config.MODEL.HEAD_INIT == "random" or config.MODEL.FACTORY
            else ""
        )
        log.warning(
            f"The first loss is {first:.3g}, where guessing gives {guessing:.3g}. Such a start can cost several points "
            f"of accuracy. {advice}If the head was loaded, check that its classes mean what the data's do."
        )
