"""Regression, from the labels or from a teacher. Outputs and figures are in the user's units, and losses are not."""

from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.engine.reports.regression import FIGURES, mean_scores, scores_by_column, write_regression_report
from vitkiln.engine.tasks.base import PerImage, Sums, weighted_sum
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.tasks.losses import blend, loss_weight
from vitkiln.models.classes import as_logits
from vitkiln.models.outputs import LOGITS
from vitkiln.utils.errors import DataError, RunError

_LOSSES: dict[str, Any] = {"auto": F.mse_loss, "mse": F.mse_loss, "l1": F.l1_loss, "huber": F.huber_loss}
_MOST_COLUMNS_IN_A_LINE = 20  # With more, only errors_by_column.csv has each column's figures.


class Regression(Classification):
    best_metric: tuple[str, Literal["max", "min"]] = ("r2", "max")
    distils_with_own_loss = False
    scale: torch.Tensor | float = 1.0  # Each column's standard deviation in training. A run sets it.
    centre: torch.Tensor | float = 0.0  # And its mean.
    _has_units = True

    def __init__(self, config: CfgNode) -> None:
        super().__init__()
        self._loss_name: str = config.TRAIN.LOSS
        self._columns: list[str] = []  # Those that get figures of their own.

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        self._columns = val_set.classes if 1 < len(val_set.classes) <= _MOST_COLUMNS_IN_A_LINE else []
        self.metric_names = ("loss", *FIGURES, *(f"{name}_{title}" for title in self._columns for name in FIGURES))

    def in_units(self, head_outputs: torch.Tensor) -> torch.Tensor:
        """For a `train_step` that calls the model's parts. Only a call of the model itself gives the user's units."""
        self._has_units = True
        return head_outputs.float() * self.scale + self.centre

    def expect_a_call_of(self, model: nn.Module) -> None:
        self._has_units = False
        model.register_forward_hook(lambda *_: setattr(self, "_has_units", True))

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        if not self._has_units:
            raise RunError(
                f"{type(self).__name__}.train_step does not call the model itself, so its outputs are not in the "
                "labels' units. Pass them through self.in_units first."
            )
        return self.distance(logits, batch.targets, batch)

    def distance(self, outputs: torch.Tensor, targets: torch.Tensor, batch: Batch) -> torch.Tensor:
        """`TRAIN.LOSS` in standard deviations: the mean over the columns, summed over the samples. Blanks cost 0."""
        errors = (outputs - targets.nan_to_num()) / self.scale * ~targets.isnan()
        return weighted_sum(_LOSSES[self._loss_name](errors, torch.zeros_like(errors), reduction="none").mean(1), batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        values = as_logits(model(batch.samples), batch.num_classes)
        return {"loss": self.loss(values, batch), "values": PerImage(values)}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        """With several columns, each figure is the mean over those that have labels, as in scikit-learn."""
        figures = super().metrics(totals, samples)
        if "values" not in totals or totals["labels"].ndim != 2:
            return figures
        scores = scores_by_column(totals["values"], totals["labels"])
        if not any(scores):
            raise DataError("No validation image has a number. In a dict, an item's numbers belong under `label`.")
        figures |= mean_scores(scores)
        for title, of_column in zip(self._columns, scores, strict=False):
            figures |= {f"{name}_{title}": of_column[name] for name in FIGURES if name in of_column}
        return figures

    def is_error(self, metric: str) -> bool:
        return metric.startswith(("mae", "rmse")) or (not metric.startswith("r2") and super().is_error(metric))

    def describe(self, metrics: dict[str, float], samples: int) -> str:
        return "  ".join(f"{name} {value:.4g}" for name, value in metrics.items())

    def write_report(self, totals: Sums, dataset: Images, folder: Path) -> None:
        if "values" in totals and dataset.labelled:
            write_regression_report(totals, dataset, folder)


class RegressionDistillation(Regression):
    """The same loss against the teacher's values, which also fill in for blank cells."""

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config)
        self.hard_label_weight: float = config.DISTILL.HARD_LABEL_WEIGHT
        self.teacher_weight = loss_weight(config, LOGITS)

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        super().setup(train_set, val_set, device)
        if not val_set.labelled:
            self.score_by_agreement()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        values = as_logits(model(batch.samples), batch.num_classes)
        return {
            "loss": blend(
                self._distance_to_teacher, self.teacher_weight, self.loss, self.hard_label_weight, values, batch
            )
        }

    def _distance_to_teacher(self, values: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert batch.teacher_logits is not None
        return self.distance(values, batch.teacher_logits, batch)

    def eval_step(self, model: nn.Module, batch: Batch) -> dict[str, torch.Tensor | PerImage]:
        if batch.labelled or batch.teacher_logits is None:
            return super().eval_step(model, batch)
        values, taught = as_logits(model(batch.samples), batch.num_classes), batch.teacher_logits
        return {"loss": self.distance(values, taught, batch), "values": PerImage(values), "taught": PerImage(taught)}

    def metrics(self, totals: Sums, samples: int) -> dict[str, float]:
        """Without labels, `agreement` is the R² against the teacher's values, in percent."""
        figures = super().metrics(totals, samples)
        if "taught" in totals:
            figures["agreement"] = 100 * mean_scores(scores_by_column(totals["values"], totals["taught"]))["r2"]
        return figures
