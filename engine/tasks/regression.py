"""Numbers for each image. The model learns them standardised, and gives them in the user's units.

Metrics are in those units too, and losses are in standard deviations. A blank cell is NaN, and never counts.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.sources.entries import some_of
from vitkiln.engine.tasks.base import BestMetric, EvalResults, PerImage, Sums, logits_of, weighted_sum
from vitkiln.engine.tasks.confidence import Goal, percent, upper_bound
from vitkiln.engine.tasks.reports import plotting, printable, write_csv, write_mistakes
from vitkiln.engine.tasks.supervised import LabelCheck, Prediction, SupervisedTask, Table, TeacherTask, teacher_logits
from vitkiln.models.classes import class_rows
from vitkiln.models.heads import MEAN, STD, head_tensors, use_units
from vitkiln.models.weights.read import Weights
from vitkiln.utils.distributed import from_first_rank
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.log import log

_LOSSES: dict[str, Any] = {"auto": F.mse_loss, "mse": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}
_SCORES = ("mae", "rmse", "r2")
_MOST_COLUMNS_IN_A_LINE = 20  # With more, only errors_by_column.csv has each column's scores.
_MOST_PLOTS, _PLOTS_IN_A_ROW, _MOST_DOTS = 12, 3, 20_000


class Regression(SupervisedTask):
    """Learns a number for each column. `loss` is the squared error, unless `TRAIN.LOSS` chooses another."""

    best_metric: BestMetric = ("r2", "max")
    onnx_output = "values"
    scale: torch.Tensor | float = 1.0  # Each column's standard deviation in training. A run sets it.
    centre: torch.Tensor | float = 0.0  # And its mean.
    _has_units = True  # False while a user's `train_step` has not shown that its outputs are in the labels' units.

    def __init__(self, config: CfgNode) -> None:
        self._loss_function = _LOSSES[config.TRAIN.LOSS]
        self._is_users_model = bool(config.MODEL.FACTORY)
        self._columns: list[str] = []  # Those that get metrics of their own.

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        self._columns = val_set.classes if 1 < len(val_set.classes) <= _MOST_COLUMNS_IN_A_LINE else []
        self.metric_names = ("loss", *_SCORES, *(f"{name}_{column}" for column in self._columns for name in _SCORES))

    def attach_to(self, model: nn.Module, training: bool) -> None:
        self.scale, self.centre = getattr(model, STD, 1.0), getattr(model, MEAN, 0.0)
        if training and type(self) not in (Regression, RegressionDistillation):  # Ours call the model itself.
            self._has_units = False
            model.register_forward_hook(lambda *_: setattr(self, "_has_units", True))

    def in_units(self, head_outputs: torch.Tensor) -> torch.Tensor:
        """Convert the head's outputs to the user's units. Only a call of the model itself does that by itself."""
        self._has_units = True
        return head_outputs.float() * self.scale + self.centre

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        if not self._has_units:
            raise RunError(
                f"{type(self).__name__}.train_step does not call the model itself, so its outputs are not in the "
                "labels' units. Pass them through self.in_units first."
            )
        return self._distance(logits, batch.targets, batch)

    def guessing_loss(self, batch: Batch) -> torch.Tensor | None:
        return self._distance(torch.zeros_like(batch.targets) + self.centre, batch.targets, batch)

    def _distance(self, values: torch.Tensor, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return `TRAIN.LOSS` in standard deviations, averaged over the columns and summed over the samples."""
        errors = (values - targets.nan_to_num()) / self.scale * ~targets.isnan()
        return weighted_sum(self._loss_function(errors, torch.zeros_like(errors), reduction="none").mean(1), batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        values = logits_of(model, batch)
        return {"loss": self.loss(values, batch), "values": PerImage(values)}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        metrics = super().metrics(totals, samples)
        if "values" not in totals or totals["labels"].ndim != 2:
            return metrics
        by_column = _scores_by_column(totals["values"], totals["labels"])
        if not any(by_column):
            raise DataError("No validation image has a number. In a dict, an item's numbers belong under `label`.")
        metrics |= {name: _mean_score(by_column, name) for name in _SCORES}
        for column, scores in zip(self._columns, by_column, strict=False):
            metrics |= {f"{name}_{column}": score for name, score in scores.items()}
        return metrics

    def lower_is_better(self, metric: str) -> bool:
        # A column's name may have "loss" in it.
        return metric.startswith(("mae", "rmse")) or (not metric.startswith("r2") and super().lower_is_better(metric))

    def format_metrics(self, metrics: dict[str, float], samples: int) -> str:
        return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        if "values" not in totals or not dataset.labelled:
            return
        ids, values, labels, columns = totals["ids"], totals["values"], totals["labels"], dataset.classes
        side_by_side = torch.stack([labels, values], 2).flatten(1).numpy()
        rows = (
            [dataset.name(index), *("" if np.isnan(cell) else cell for cell in cells)]
            for index, cells in zip(ids.tolist(), side_by_side, strict=True)
        )
        header = ["file", *(name for column in columns for name in (column, f"predicted {column}"))]
        write_csv(folder / "predictions.csv", header, rows)

        by_column, counts = _scores_by_column(values, labels), (~labels.isnan()).sum(0).tolist()
        summary = [
            [column, count, *(float(f"{scores[name]:.6g}") if name in scores else "" for name in _SCORES)]
            for column, count, scores in zip(columns, counts, by_column, strict=True)
        ]
        write_csv(folder / "errors_by_column.csv", ["column", "images", *_SCORES], summary)
        _plot_against_truth(values, labels, columns, by_column, folder / "predicted_vs_true.png")

        # Columns differ in their units, so an error is measured against its column's typical one.
        typical = torch.tensor([scores.get("rmse") or 1.0 for scores in by_column])
        errors, worst_columns = ((values - labels).abs() / typical).nan_to_num().max(1)

        def caption(row: int) -> str:
            worst = int(worst_columns[row])
            return f"{columns[worst]} is {labels[row, worst]:.4g}\npredicted {values[row, worst]:.4g}"

        write_mistakes(ids, errors, caption, dataset, folder)
        log.info(f"Wrote predictions.csv, errors_by_column.csv, predicted_vs_true.png and mistakes.png in {folder}")

    def init_head(
        self, model: nn.Module, classes: list[str], labels: Callable[[], NDArray[Any]], pretrained: Weights | None
    ) -> None:
        """Give the model the labels' units, and let each new column start by predicting its mean."""
        mean, std = _mean_and_std(from_first_rank(labels()), classes)
        head = [model.state_dict()[name] for name in head_tensors(model, len(classes))]
        if pretrained and pretrained.units and not set(pretrained.classes or ()).isdisjoint(classes):
            # The trained head has been loaded, and only means something in the units that it learned.
            rows = torch.tensor(class_rows(pretrained.classes or (), classes))
            trained_mean, trained_std = pretrained.units
            mean, std = trained_mean[rows].where(rows >= 0, mean), trained_std[rows].where(rows >= 0, std)
            for tensor in head:
                tensor[rows < 0] = 0
        elif not self._is_users_model:
            for tensor in head:
                tensor.zero_()  # timm's own start is far off for a head with few outputs.
        use_units(model, mean, std)

    def predictions(self, values: torch.Tensor, classes: list[str], top_k: int | None) -> list[Prediction]:
        def by_column(row: torch.Tensor) -> dict[str, float]:
            # Through text, which has only the digits that a float32 has.
            return {name: float(str(value)) for name, value in zip(classes, row.float().numpy(), strict=True)}

        offsets = {"values": 0} | ({} if self.limits is None else {"low": -self.limits, "high": self.limits})
        return [{name: by_column(row + offset) for name, offset in offsets.items()} for row in values]

    def prediction_table(self, predictions: list[Prediction], classes: list[str]) -> Table:
        ends = [(name, end) for name in classes for end in (() if self.limits is None else ("low", "high"))]
        rows = [
            [each["file"], *each["values"].values(), *(each[end][name] for name, end in ends)] for each in predictions
        ]
        return ["file", *classes, *map(" ".join, ends)], rows

    def check_labels(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module
    ) -> list[LabelCheck]:
        """Score an image by its largest error, in standard deviations of that column."""

        def listed(row: torch.Tensor) -> str:
            return "|".join("" if value.isnan() else f"{value:.7g}" for value in row)

        scores = ((values - labels).abs() / getattr(model, STD).cpu()).nan_to_num().amax(1).tolist()
        rows = zip(labels, values, scores, strict=True)
        return [LabelCheck(listed(given), listed(predicted), score) for given, predicted, score in rows]

    def fit_limits(self, values: torch.Tensor, labels: torch.Tensor, goal: Goal) -> torch.Tensor:
        """Return half the width of each column's interval."""
        if goal.precision:
            raise RunError("--precision is for classes and tags. For numbers, --keep sets the interval.")
        widths = torch.tensor([upper_bound(errors[~errors.isnan()], goal.keep) for errors in (values - labels).abs().T])
        if widths.isinf().any():
            raise DataError(
                f"Column {widths.argmax() + 1} has too few numbers in validation for an interval. Lower --keep."
            )
        return widths.double()

    def calibration_figures(
        self, before: torch.Tensor, values: torch.Tensor, labels: torch.Tensor, accepted: torch.Tensor
    ) -> dict[str, float]:
        assert self.limits is not None
        return {
            "numbers in their interval": percent(
                ((values - labels).abs() <= self.limits)[accepted[:, None] & ~labels.isnan()]
            )
        }

    def describe_limits(self, classes: list[str]) -> str:
        assert self.limits is not None
        return "Intervals: " + some_of(
            [f"{name} +-{width:.4g}" for name, width in zip(classes, self.limits, strict=True)], 20
        )

    def knn_score(self, labels: torch.Tensor, neighbours: torch.Tensor, weights: torch.Tensor) -> float:
        """Return the R² of the neighbours' weighted mean, in percent."""
        weights = weights[..., None] * ~labels[neighbours].isnan()
        means = (weights * labels[neighbours].nan_to_num()).sum(1) / weights.sum(1)
        means = means.where(~means.isnan(), labels.nanmean(0))  # All of an image's neighbours may be blank.
        return 100 * _mean_score(_scores_by_column(means, labels), "r2")


class RegressionDistillation(TeacherTask, Regression):
    """Applies the same loss to the teacher's values. `agreement` is the R² against those, in percent."""

    uses_label_loss = True

    def teacher_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self._distance(logits, teacher_logits(batch), batch)

    def compare_with_teacher(self, logits: torch.Tensor, batch: Batch) -> EvalResults:
        return {"values": PerImage(logits), "teacher_values": PerImage(teacher_logits(batch))}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        metrics = super().metrics(totals, samples)
        if "teacher_values" in totals:
            by_column = _scores_by_column(totals["values"], totals["teacher_values"])
            metrics["agreement"] = 100 * _mean_score(by_column, "r2")
        return metrics


def _scores_by_column(values: torch.Tensor, labels: torch.Tensor) -> list[dict[str, float]]:
    """Return scikit-learn's scores for each column. A blank column has none, and a constant one has no R²."""
    by_column = []
    for predicted, true in zip(values.double().T, labels.double().T, strict=True):
        errors, true = (predicted - true)[~true.isnan()], true[~true.isnan()]
        squared = errors.square().mean().item()
        scores = {"mae": errors.abs().mean().item(), "rmse": math.sqrt(squared)} if len(true) else {}
        if len(true) and true.min() < true.max():
            scores["r2"] = 1 - squared / true.var(correction=0).item()
        by_column.append(scores)
    return by_column


def _mean_score(by_column: list[dict[str, float]], name: str) -> float:
    """Average a score over the columns that have it."""
    values = [scores[name] for scores in by_column if name in scores]
    return sum(values) / len(values) if values else math.nan


def _mean_and_std(labels: NDArray[Any], columns: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    labels = np.asarray(labels, np.float64)
    if (is_blank := np.isnan(labels).all(0)).any():
        raise DataError(
            f"None of {len(labels)} training images has a number for {columns[is_blank.argmax()]}. Leave that column "
            "out. If it is only rare in a data set of your own, list all labels in that set's attribute `targets`."
        )
    mean, std = np.nanmean(labels, 0), np.nanstd(labels, 0)
    shown = [
        f"{name} (mean {m:.4g}, standard deviation {s:.4g})" for name, m, s in zip(columns, mean, std, strict=True)
    ]
    log.info(f"Predicting {some_of(shown, 8)}")
    if constant := [columns[column] for column in np.flatnonzero(std <= 1e-5 * np.abs(mean))]:
        log.warning(
            f"{some_of(constant, 8)} hardly {'varies' if len(constant) == 1 else 'vary'} in {len(labels)} training "
            "images. If they come from a sorted stream, shuffle it. If the values differ only after their sixth "
            "digit, subtract a constant from them."
        )
    return torch.from_numpy(mean), torch.from_numpy(np.where(std > 0, std, np.maximum(np.abs(mean), 1)))


def _plot_against_truth(
    values: torch.Tensor, labels: torch.Tensor, columns: list[str], by_column: list[dict[str, float]], path: Path
) -> None:
    """Write a scatter plot for each of the first columns that have labels."""
    plotted = [column for column, scores in enumerate(by_column) if scores][:_MOST_PLOTS]
    across, down = min(len(plotted), _PLOTS_IN_A_ROW), math.ceil(len(plotted) / _PLOTS_IN_A_ROW)
    with plotting(path, width=4.3 * across, height=4.3 * down) as figure:
        for number, column in enumerate(plotted, 1):
            points = torch.stack([labels[:, column], values[:, column]], 1)[~labels[:, column].isnan()].double()
            scores = "  ".join(f"{name} {score:.3g}" for name, score in by_column[column].items())
            axes = figure.add_subplot(down, across, number, xlabel="true", ylabel="predicted")
            axes.set_title(f"{printable(columns[column])}\n{scores}")
            axes.grid(color="gainsboro")
            # The line of perfect predictions also gives both axes the same range.
            ends = points[points.isfinite()].aminmax()
            axes.plot(ends, ends, color="firebrick", linewidth=1)
            axes.plot(*points[:: max(1, len(points) // _MOST_DOTS)].T, ".", color="royalblue", alpha=0.5)
