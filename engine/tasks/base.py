"""`Task`, through which the loop and the evaluator know every task. By default it evaluates a classifier."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn

from vitkiln.data import Batch, BatchPart
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.labels.class_names import readable
from vitkiln.engine.tasks.reports import write_class_report
from vitkiln.models.classes import as_logits
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

PERCENTAGES = ("balanced_acc", "f1_macro", "f1_micro", "map", "knn", "agreement")


class PerImage(NamedTuple):
    """Marks a result of `eval_step` that has a row per image. Its batches are concatenated instead of summed."""

    values: torch.Tensor


Sums = dict[str, torch.Tensor]
EvalResults = dict[str, torch.Tensor | PerImage]
BestMetric = tuple[str, Literal["max", "min"]]


class Task:
    """Subclass this and write `train_step`. Unless you override them, the other methods evaluate a classifier.

    Steps return sums over the batch's samples, not means. The loop divides by the number of samples in the whole
    optimiser step, so the gradient does not depend on how that step is split into ranks and accumulation.
    """

    # The metric that chooses `ckpt_best.pth`, and whether its "max" or its "min" is best.
    best_metric: BestMetric = ("acc1", "max")
    # Set this if a sample's loss depends on the others in its batch. Accumulation then changes what is learned.
    compares_samples: bool = False
    # If so, evaluation matches the model's outputs to the validation set's classes by name.
    outputs_are_classes: bool = True
    # The metrics of its `val` line, against which `TEST.BEST_METRIC` is checked before training.
    metric_names: tuple[str, ...] = ("loss", "acc1", "acc5", "balanced_acc", "f1_macro")
    # A run sets it to `TEST.PRESENT_CLASSES_ONLY`.
    present_classes_only: bool = False
    # Evaluation sets it. Among five classes or fewer, top-5 is always 100%.
    top5_is_telling: bool = True

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        """Prepare for the data, once and before any step. `train_set` is None when only evaluating."""

    def attach_to(self, model: nn.Module, training: bool) -> None:
        """Take what the task needs from the model, once its head is initialised or loaded."""

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        """Return the modules that only the task needs, such as a projection head. It is called once, after `setup`.

        They are moved to the device, trained, wrapped by DDP and checkpointed with the model, but never exported.
        """
        return {}

    def batch_parts(self, dataset: Images, training: bool) -> Sequence[BatchPart]:
        """Return what this task's batches need besides images and labels. It is called for each data set."""
        return ()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        """Return sums over the batch. The loop minimises the one named `loss`, and logs the mean of each.

        It runs under autocast. `model` is never wrapped in DDP, so you may call any of its methods, and more than once.
        """
        raise RunError(f"The task {type(self).__name__} has no train_step(self, model, batch).")

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        """Return sums over a validation batch, of any shape. It runs under autocast and without gradients."""
        logits = logits_of(model, batch)
        return {
            "loss": F.cross_entropy(logits, batch.labels, reduction="sum"),
            "acc1": top_k_hits(logits, batch.labels, 1),
            "acc5": top_k_hits(logits, batch.labels, 5),
            "predictions": PerImage(logits.argmax(1)),
            "confidences": PerImage(logits.softmax(1).amax(1)),
        }

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        """Return the `val` line, from the results of `eval_step` over all batches and ranks, on the CPU.

        `totals` also has each image's `ids` and `labels`.
        """
        metrics = {name: total.item() / samples for name, total in totals.items() if total.ndim == 0}
        if has_predictions(totals):
            metrics |= _means_over_classes(totals["predictions"], totals["labels"])
        return metrics

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        """Write the tables and pictures of `--eval`."""
        if has_predictions(totals):
            write_class_report(totals, dataset, folder)

    def guessing_loss(self, batch: Batch) -> torch.Tensor | None:
        """Return the summed loss of a model that knows nothing, if that can be told, to judge the first step by."""
        return None

    def scored_classes(self, dataset: Images) -> list[str] | None:
        """Return the classes that the model may choose among in evaluation, or None for all."""
        if not self.present_classes_only:
            return None
        if not isinstance(dataset, ImageDataset):
            raise RunError(
                "TEST.PRESENT_CLASSES_ONLY needs a data path: your own data set does not say which classes it has."
            )
        return dataset.present_classes() or None

    def lower_is_better(self, metric: str) -> bool:
        """Return whether the lowest value is best, for a metric that `TEST.BEST_METRIC` names."""
        return "loss" in metric

    def format_metrics(self, metrics: dict[str, float], samples: int) -> str:
        """Return the `val` line as text for the log."""
        shown = []
        if "acc1" in metrics:
            shown.append(f"top-1 {metrics['acc1']:.2f}% ({metrics['acc1'] * samples / 100:.0f}/{samples})")
        if "acc5" in metrics and self.top5_is_telling:
            shown.append(f"top-5 {metrics['acc5']:.2f}%")
        for name, value in metrics.items():
            if name not in ("acc1", "acc5"):
                shown.append(f"{name} {metric_figure(name, value)}")
        return "  ".join(shown)

    def warn_of_results(self, totals: Sums, metrics: dict[str, float], classes: list[str]) -> None:
        """Warn of what a `val` line hides. On imbalanced data, always naming the largest class gives a high top-1."""
        if not has_predictions(totals) or metrics.get("acc1", 0) - metrics.get("balanced_acc", 100) < 15:
            return
        favourite = int(totals["predictions"].mode().values)
        named, true = (int((totals[name] == favourite).sum()) for name in ("predictions", "labels"))
        log.warning(
            f"Top-1 hides that small classes do badly: balanced accuracy is {metrics['balanced_acc']:.1f}%. The model "
            f"calls {named} of {len(totals['labels'])} images {readable(classes[favourite])}, and {true} are. See "
            "TEST.BEST_METRIC, TRAIN.CLASS_WEIGHTS and DATA.SAMPLING."
        )

    def score_by_agreement(self) -> None:
        """Let agreement with the teacher choose the best epoch, unless a user's subclass has chosen a metric."""
        ours: Any = next(kind for kind in type(self).__mro__ if kind.__module__.startswith("vitkiln."))
        if self.best_metric == ours.best_metric:
            self.best_metric = ("agreement", "max")
        self.metric_names = ("loss", "agreement")


def metric_title(name: str) -> str:
    return re.sub(r"^(ema_)?acc([15])$", r"\1top-\2", name)


def is_percentage(name: str) -> bool:
    return name.removeprefix("ema_") in ("acc1", "acc5", *PERCENTAGES)


def metric_figure(name: str, value: float) -> str:
    return f"{value:.2f}%" if is_percentage(name) else f"{value:.4f}"


def logits_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    """Run the model, and return its outputs in float32 after checking that there is one for each class."""
    return as_logits(model(batch.samples), batch.num_classes)


def top_k_hits(scores: torch.Tensor, labels: torch.Tensor, k: int = 1) -> torch.Tensor:
    """Count 100 for each label among the top `k` scores, so that the mean over samples is a percentage."""
    return 100 * (scores.topk(min(k, scores.shape[1])).indices == labels[:, None]).sum()


def weighted_sum(per_sample: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Sum over the batch, leaving out the samples that must not count, such as unreadable images."""
    return (per_sample if batch.weights is None else per_sample * batch.weights).sum()


def has_predictions(totals: Sums) -> bool:
    """Return whether `totals` has one predicted class for each image. A user's task may give that name to anything."""
    predictions = totals.get("predictions")
    return bool(
        predictions is not None
        and predictions.dtype == torch.int64
        and predictions.shape == totals["labels"].shape == (len(predictions),)
        and min(predictions.min(), totals["labels"].min()) >= 0
    )


def _means_over_classes(predictions: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    """Return recall and F1 in percent, averaged over the classes that `labels` has."""
    size = int(max(predictions.max(), labels.max())) + 1
    true = labels.bincount(minlength=size).double()
    predicted = predictions.bincount(minlength=size)
    hits = labels[labels == predictions].bincount(minlength=size)
    return {
        "balanced_acc": 100 * (hits / true)[true > 0].mean().item(),
        "f1_macro": 100 * (2 * hits / (true + predicted))[true > 0].mean().item(),
    }


def accuracy_interval(hits: NDArray[np.bool_], groups: NDArray[np.int64] | None = None) -> tuple[float, float]:
    """Return Wilson's 95% interval of the share of `hits`, in percent.

    Images of one group tend to be right or wrong together, and then count for fewer. Group 0 means no group.
    """
    share, count = hits.mean(), float(len(hits))
    if groups is not None:
        groups = np.where(groups == 0, -1 - np.arange(len(groups)), groups)
        distinct, group_of_image = np.unique(groups, return_inverse=True)
        variance = np.square(np.bincount(group_of_image, hits - share)).sum() / count**2
        count = min(count, share * (1 - share) / variance) if variance > 1e-12 else len(distinct)
    z = 1.959964
    centre = share + z**2 / (2 * count)
    margin = z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    low, high = np.clip(100 * np.array([centre - margin, centre + margin]) / (1 + z**2 / count), 0, 100)
    return float(low), float(high)
