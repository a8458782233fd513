"""Advice on a run that is allowed, but probably not what its user wants. Nothing here changes or stops the run."""

import statistics

import torch
from yacs.config import CfgNode

from vitkiln.data.build import Preprocessing
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch
from vitkiln.data.shapes import Square
from vitkiln.engine.tasks.base import Task
from vitkiln.models.weights.names import starting_weights
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log

_TIMES_GUESSING = 2  # On a balanced set, the first loss of a head of small random weights stays well within this.
# The model is starved when this many log lines in a row have spent more than this share of their time waiting.
_STARVED_LINES, _STARVED_WAIT = 3, 0.3
_IMAGES_MEASURED = 31
_LEAST_CROP = 0.4  # The usual crop keeps 57% of a 4:3 photo, and 43% at 16:9.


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

    def __init__(self, task: Task | None, has_random_head: bool) -> None:
        """`task` is None if its loss is not to be judged."""
        self._task, self._has_random_head = task, has_random_head
        self._losses: torch.Tensor | None = None
        self._starved_lines = 0

    @torch.no_grad()
    def note_first_loss(self, loss: torch.Tensor, batch: Batch) -> None:
        """Keep the loss on the device, beside that of guessing, until the next `review`."""
        if self._task and (guessing := self._task.guessing_loss(batch)) is not None:
            self._losses = torch.stack([loss, guessing]) / len(batch.ids)

    def review(self, data_wait: float) -> None:
        """Give any advice that is due, once each. Call it at a log line, which waits for the device anyway."""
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


def warn_of_lost_edges(preprocessing: Preprocessing, val_set: Images) -> None:
    """Warn if the evaluation crop keeps little of the typical image."""
    if isinstance(val_set, StreamImages) or rank() != 0:
        return
    crop, stretch = preprocessing.crop, 1.0
    if crop.mode == "center" and isinstance(preprocessing.shapes[0], Square):
        aspects = map(val_set.aspect, val_set.some_ids(_IMAGES_MEASURED))
        stretch = statistics.median(max(aspect, 1 / aspect) for aspect in aspects)
    if (share := min(crop.pct, 1) ** 2 / stretch) < _LEAST_CROP:
        cause = f", whose aspect is {stretch:.1f} to 1" if stretch > 1 else ""
        log.warning(
            f"The evaluation crop keeps only {share:.0%} of the typical image{cause}. "
            "To use all of it, add --opts TEST.CROP false AUG.CROP_FOLLOWS_ASPECT true"
        )


def log_scored_classes(val_set: Images, present_only: bool) -> None:
    """Say among which classes a validation set is scored, if it has only some of the model's."""
    present, known = len(val_set.present_classes()), len(val_set.classes)
    if present and present_only:
        log.info(f"Scoring among the {present} of {known} classes that validation has")
    elif 0 < present < known:
        log.info(
            f"Validation has {present} of the model's {known} classes, and is scored among all {known}. Figures for "
            "subsets such as ImageNet-R and -A are usually published with TEST.PRESENT_CLASSES_ONLY true."
        )
