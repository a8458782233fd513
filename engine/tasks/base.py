"""What a task is. The loop and the evaluator know tasks only through this class."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from vitkiln.data import Batch, BatchPart
from vitkiln.data.datasets.images import Images
from vitkiln.engine.reports.classification import warn_if_top1_flatters, write_single_label_report
from vitkiln.engine.tasks.scores import has_predictions, single_label_scores
from vitkiln.models.classes import as_logits
from vitkiln.utils.errors import RunError

Sums = dict[str, torch.Tensor]
PERCENTAGES = ("balanced_acc", "f1_macro", "f1_micro", "map", "knn", "agreement")


class PerImage(NamedTuple):
    """Marks a result of `eval_step` that has a row per image. Its batches are concatenated instead of summed."""

    values: torch.Tensor


class Task:
    """Subclass this and write `train_step`. Unless you override them, the other methods evaluate a classifier.

    Steps return sums over the batch's samples, not means. The loop divides by the number of samples in the whole
    optimiser step, so the gradient does not depend on how that step is split into ranks and accumulation.
    """

    # The metric that chooses `ckpt_best.pth`, and whether its "max" or its "min" is best.
    best_metric: tuple[str, Literal["max", "min"]] = ("acc1", "max")
    # Set this if a sample's loss depends on the others in its batch. Accumulation then changes what is learned.
    compares_samples: bool = False
    # If so, evaluation matches the model's outputs to the validation set's classes by name.
    outputs_are_classes: bool = True
    # The figures of its `val` line, against which `TEST.BEST_METRIC` is checked before training.
    metric_names: tuple[str, ...] = ("loss", "acc1", "acc5", "balanced_acc", "f1_macro")

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        """Called once before any step. `train_set` is None when only evaluating."""

    def own_modules(self, model: nn.Module) -> Mapping[str, nn.Module]:
        """Modules that only the task needs, such as a projection head. Called once, after `setup`.

        They are moved to the device, trained, wrapped by DDP and checkpointed with the model, but never exported.
        """
        return {}

    def batch_parts(self, dataset: Images, training: bool) -> Sequence[BatchPart]:
        """What this task's batches need besides images and labels. Called for each of the two data sets."""
        return ()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        """Sums over the batch. The loop minimises the one named `loss`, and logs the mean of each.

        It runs under autocast. `model` is never wrapped in DDP, so you may call any of its methods, and more than once.
        """
        raise RunError(f"The task {type(self).__name__} has no train_step(self, model, batch).")

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        """Sums over a validation batch, of any shape. It runs under autocast and without gradients."""
        logits = as_logits(model(batch.samples), batch.num_classes)
        return {
            "loss": F.cross_entropy(logits, batch.labels, reduction="sum"),
            "acc1": top_k_hits(logits, batch.labels, 1),
            "acc5": top_k_hits(logits, batch.labels, 5),
            "predictions": PerImage(logits.argmax(1)),
            "confidences": PerImage(logits.softmax(1).amax(1)),
        }

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        """The figures of a `val` line, from the results of `eval_step` over all batches and ranks, on the CPU."""
        means = {name: total.item() / samples for name, total in totals.items() if total.ndim == 0}
        return (
            means | single_label_scores(totals["predictions"], totals["labels"]) if has_predictions(totals) else means
        )

    def is_error(self, metric: str) -> bool:
        """Whether the lowest value is best, for a figure that `TEST.BEST_METRIC` names."""
        return "loss" in metric

    def describe(self, metrics: dict[str, float], samples: int) -> str:
        """Those figures for the log."""
        shown = {
            name: f"{name} {value:.2f}%" if name in PERCENTAGES else f"{name} {value:.4f}"
            for name, value in metrics.items()
        }
        accuracies = []
        if shown.pop("acc1", None):
            accuracies.append(f"top-1 {metrics['acc1']:.2f}% ({metrics['acc1'] * samples / 100:.0f}/{samples})")
        if shown.pop("acc5", None):
            accuracies.append(f"top-5 {metrics['acc5']:.2f}%")
        return "  ".join([*accuracies, *shown.values()])

    def warn_of_results(self, totals: Sums, metrics: dict[str, float], classes: list[str]) -> None:
        """After each validation: warnings about what its figures might hide."""
        warn_if_top1_flatters(totals, metrics, classes)

    def score_by_agreement(self) -> None:
        """For a distillation task whose validation images have no labels."""
        self.best_metric, self.metric_names = ("agreement", "max"), ("loss", "agreement")

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        """Files that `--eval` writes besides its `val` line. `totals` also has each image's `ids` and `labels`."""
        if has_predictions(totals):
            write_single_label_report(totals, dataset, folder)

    def compile(self, model: nn.Module) -> Any:
        """Under `COMPILE`: what `train_step` gets in place of the model."""
        # The schedule has few batch shapes, and a graph for each is faster than one graph for any shape.
        return torch.compile(model, dynamic=False)


def top_k_hits(scores: torch.Tensor, labels: torch.Tensor, k: int = 1) -> torch.Tensor:
    """100 for each label among the top `k` scores, so that the mean over samples is a percentage."""
    return 100 * (scores.topk(min(k, scores.shape[1])).indices == labels[:, None]).sum()


def weighted_sum(per_sample: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Leaves out the samples that must not count, such as unreadable images."""
    return (per_sample if batch.weights is None else per_sample * batch.weights).sum()
