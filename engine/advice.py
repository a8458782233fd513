"""Advice on a run that is allowed, but probably not what its user wants. Nothing here changes or stops the run."""

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.loading.batch import Batch
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.supervised import SupervisedTask
from vitkiln.models.units import MEAN
from vitkiln.models.weights.names import starting_weights
from vitkiln.utils.log import log

_TIMES_GUESSING = 2  # On a balanced set, the first loss of a head of small random weights stays well within this.
# The model is starved when this many log lines in a row have spent more than this share of their time waiting.
_STARVED_LINES, _STARVED_WAIT = 3, 0.3


def warn_of_settings(config: CfgNode, resumes: bool) -> None:
    """Warn of training settings that make little sense together."""
    if config.TRAIN.WARMUP_EPOCHS >= config.TRAIN.EPOCHS:
        log.warning("TRAIN.WARMUP_EPOCHS is not below TRAIN.EPOCHS: the whole run is warm-up.")
    if resumes or starting_weights(config) or config.MODEL.FACTORY:
        return
    if config.TRAIN.EVAL_BN_WHEN_TRAINING:
        log.warning("TRAIN.EVAL_BN_WHEN_TRAINING freezes batch norm at its initial values. Is --pretrained missing?")
    if config.TRAIN.FREEZE:
        log.warning("TRAIN.FREEZE keeps those layers at their random initial values. Is --pretrained missing?")


class LoopAdvice:
    """Watches the loop for a first loss far above that of guessing, and for a model that waits for its data."""

    def __init__(self, config: CfgNode, task: Task, model: nn.Module) -> None:
        self._task, self._model, self._num_outputs = task, model, config.MODEL.NUM_CLASSES
        self._judges_loss = not (config.TRAIN.TASK or config.DISTILL.ENABLED)
        self._has_random_head = config.MODEL.HEAD_INIT == "random" or bool(config.MODEL.FACTORY)
        self._losses: torch.Tensor | None = None
        self._starved_lines = 0

    @torch.no_grad()
    def note_first_loss(self, loss: torch.Tensor, batch: Batch) -> None:
        """Keep it on the device, beside the loss of a guess: the same logit for all classes, or each column's mean."""
        if self._judges_loss and isinstance(self._task, SupervisedTask):
            zeros = torch.zeros(len(batch.ids), self._num_outputs, device=loss.device)
            guessing = self._task.loss(zeros + getattr(self._model, MEAN, 0.0), batch)
            self._losses = torch.stack([loss, guessing]) / len(batch.ids)

    def review(self, data_wait: float) -> None:
        """Call this at each log line, which waits for the device anyway. Each piece of advice is given once."""
        if self._losses is not None:
            self._review_first_loss(*self._losses.cpu().numpy())
            self._losses = None
        if self._starved_lines < _STARVED_LINES:
            self._review_data_wait(data_wait)

    def _review_first_loss(self, first: float, guessing: float) -> None:
        if not first > max(_TIMES_GUESSING * guessing, guessing + 0.5):  # A NaN is reported as a skipped step.
            return
        new_head = "If the head is new, set MODEL.HEAD_INIT to zeros or, in a MODEL.FACTORY, start it from zeros. "
        log.warning(
            f"The first loss is {first:.3g}, where guessing gives {guessing:.3g}. Such a start can cost several points "
            f"of accuracy. {new_head if self._has_random_head else ''}If the head was loaded, check that its classes "
            "mean what the data's do."
        )

    def _review_data_wait(self, wait: float) -> None:
        # A single slow line means nothing: the first of each epoch waits for the workers to fill up.
        self._starved_lines = self._starved_lines + 1 if wait > _STARVED_WAIT else 0
        if self._starved_lines == _STARVED_LINES:
            log.warning(
                f"The model waits for data {wait:.0%} of the time. Raise DATA.NUM_WORKERS, or set it to auto, if cores "
                "are idle. If they are not, set DATA.DECODED_CACHE to 320, which decodes each image only once."
            )
