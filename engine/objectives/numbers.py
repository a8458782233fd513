"""Numbers for each image: the model learns them standardised, and gives them in the user's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.sources.entries import some_of
from vitkiln.engine.objectives.base import Objective, Prediction, Start, Verdict
from vitkiln.engine.reports.regression import mean_scores, scores_by_column
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.regression import Regression, RegressionDistillation
from vitkiln.models.classes import class_rows
from vitkiln.models.head import head_tensors
from vitkiln.models.units import MEAN, STD, use_units
from vitkiln.utils.distributed import from_first_rank
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log


class NumbersObjective(Objective):
    target = Numbers()
    task_class = Regression
    problem_type = "regression"
    output_name = "values"

    def task(self, config: CfgNode) -> Task:
        return Regression(config)

    def distillation(self, config: CfgNode) -> Task:
        return RegressionDistillation(config)

    def loss(self, config: CfgNode, train_set: Images, device: torch.device) -> None:
        """The task has it, because it validates and distils with it too."""

    def prepare(self, task: Task, model: nn.Module, config: CfgNode, start: Start | None = None) -> None:
        if start and start.classes:  # A student of embeddings has none. A checkpoint replaces all of this.
            _start_head(model, config, start)
        if isinstance(task, Regression):
            task.scale, task.centre = getattr(model, STD, 1.0), getattr(model, MEAN, 0.0)
            if start and config.TRAIN.TASK:
                task.expect_a_call_of(model)

    def score_by_neighbours(self, labels: torch.Tensor, nearest: torch.Tensor, weights: torch.Tensor) -> float:
        """R² of the neighbours' weighted mean."""
        weights = weights[..., None] * ~labels[nearest].isnan()
        means = (weights * labels[nearest].nan_to_num()).sum(1) / weights.sum(1)
        return 100 * mean_scores(scores_by_column(means.where(~means.isnan(), labels.nanmean(0)), labels))["r2"]

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        return torch.as_tensor(sum(share * values for values, share in zip(outputs, shares, strict=True)))

    def predictions(
        self, values: torch.Tensor, classes: list[str], config: CfgNode, top_k: int | None
    ) -> list[Prediction]:
        # Through text, which has only the digits that a float32 has.
        rows = ([float(str(value)) for value in row] for row in values.numpy())
        return [{"values": dict(zip(classes, row, strict=True))} for row in rows]

    def judge(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module, config: CfgNode
    ) -> list[Verdict]:
        """The score is its largest error, in standard deviations of that column."""

        def listed(row: torch.Tensor) -> str:
            return "|".join("" if value.isnan() else f"{value:.7g}" for value in row)

        scores = ((values - labels).abs() / getattr(model, STD).cpu()).nan_to_num().amax(1).tolist()
        return [Verdict(listed(a), listed(b), score) for a, b, score in zip(labels, values, scores, strict=True)]

    def table(self, predictions: list[Prediction], classes: list[str]) -> tuple[list[str], list[list[Any]]]:
        return ["file", *classes], [[each["file"], *each["values"].values()] for each in predictions]


def _start_head(model: nn.Module, config: CfgNode, start: Start) -> None:
    mean, std = _statistics(from_first_rank(start.some_labels()), start.classes)
    known = (start.pretrained and start.pretrained.units and start.pretrained.classes) or []
    if start.pretrained and start.pretrained.units and not set(known).isdisjoint(start.classes):
        # The trained head has been loaded, and only means something in the units that it learned.
        rows = torch.tensor(class_rows(known, start.classes))
        mean, std = (
            old[rows].where(rows >= 0, new) for old, new in zip(start.pretrained.units, (mean, std), strict=True)
        )
        for name in head_tensors(model, len(start.classes)):
            model.state_dict()[name][rows < 0] = 0
    elif not config.MODEL.FACTORY:
        # It then starts by predicting the mean. timm's own start is far off for a head with few outputs.
        for name in head_tensors(model, len(start.classes)):
            model.state_dict()[name].zero_()
    use_units(model, mean, std)


def _statistics(labels: Any, titles: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    labels = np.asarray(labels, np.float64)
    if (blank := np.isnan(labels).all(0)).any():
        raise DataError(
            f"None of {len(labels)} training images has a number for {titles[blank.argmax()]}. Leave that column out. "
            "If it is only rare in a data set of your own, list all labels in that set's attribute `targets`."
        )
    mean, std = np.nanmean(labels, 0), np.nanstd(labels, 0)
    shown = [
        f"{title} (mean {m:.4g}, standard deviation {s:.4g})" for title, m, s in zip(titles, mean, std, strict=True)
    ]
    log.info(f"Predicting {some_of(shown, 8)}")
    if constant := [titles[column] for column in np.flatnonzero(std <= 1e-5 * np.abs(mean))]:
        log.warning(
            f"{some_of(constant, 8)} hardly {'varies' if len(constant) == 1 else 'vary'} in {len(labels)} training "
            "images. If they come from a sorted stream, shuffle it. If the values differ only after their sixth "
            "digit, subtract a constant from them."
        )
    return torch.from_numpy(mean), torch.from_numpy(np.where(std > 0, std, np.maximum(np.abs(mean), 1)))
