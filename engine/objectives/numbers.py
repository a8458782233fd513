"""Numbers for each image: the model learns them standardised, and gives them in the user's units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import origin_of
from vitkiln.data.datasets.images import Images
from vitkiln.data.targets.numbers import Numbers
from vitkiln.models.head import head_tensors
from vitkiln.models.units import STD, use_units
from vitkiln.utils.config.files import shipped_name
from vitkiln.utils.distributed import from_first_rank
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..tasks.base import Task
from ..tasks.regression import Regression, RegressionDistillation
from .base import Objective, Prediction, Start


class NumbersObjective(Objective):
    target = Numbers()
    task_class = Regression
    output_name = "values"

    def task(self, config: CfgNode) -> Task:
        return Regression(config)

    def distillation(self, config: CfgNode) -> Task:
        return RegressionDistillation(config)

    def loss(self, config: CfgNode, train_set: Images, device: torch.device) -> None:
        """The task has it, because it validates and distils with it too."""

    def prepare(self, task: Task, model: nn.Module, config: CfgNode, start: Start | None = None) -> None:
        if start and start.classes:  # A student of embeddings has none. A checkpoint replaces all of this.
            use_units(model, *_statistics(from_first_rank(start.some_labels()), start.classes))
            _warn_of_augmentation(config)
            has_trained_head = start.pretrained and start.pretrained.units and start.pretrained.classes == start.classes
            if not (has_trained_head or config.MODEL.FACTORY):
                # It then starts by predicting the mean. timm's own start is far off for a head with few outputs.
                for name in head_tensors(model, len(start.classes)):
                    model.state_dict()[name].zero_()
        if isinstance(task, Regression):
            task.scale = getattr(model, STD, 1.0)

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

    def table(self, predictions: list[Prediction], classes: list[str]) -> tuple[list[str], list[list[Any]]]:
        return ["file", *classes], [[each["file"], *each["values"].values()] for each in predictions]


def _statistics(labels: Any, titles: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
    labels = np.asarray(labels, np.float64)
    if (blank := np.isnan(labels).all(0)).any():
        raise DataError(
            f"No training image has a number for {titles[blank.argmax()]}. Leave it out of DATA.TABLE.LABEL_COLUMN."
        )
    mean, std = np.nanmean(labels, 0), np.nanstd(labels, 0)
    shown = (
        f"{title} (mean {m:.4g}, standard deviation {s:.4g})"
        for title, m, s in zip(titles[:8], mean, std, strict=False)
    )
    log.info(f"Predicting {', '.join(shown)}{' and more' if len(titles) > 8 else ''}")
    for column in np.flatnonzero(std <= 1e-5 * np.abs(mean))[:8]:
        log.warning(
            f"{titles[column]} hardly varies in training: 32-bit floats keep seven digits. If its values differ only "
            "in later ones, subtract a constant from them."
        )
    return torch.from_numpy(mean), torch.from_numpy(np.where(std > 0, std, 1))


def _warn_of_augmentation(config: CfgNode) -> None:
    aug = config.AUG
    in_use = {"HFLIP": aug.HFLIP, "SCALE": aug.SCALE[0] < 0.75, "AUTO_AUGMENT": aug.AUTO_AUGMENT != "none"}
    origins = {f"AUG.{name}": origin_of(config, f"AUG.{name}") for name, is_on in in_use.items() if is_on}
    if (unchosen := [key for key, origin in origins.items() if not origin or shipped_name(origin)]) and not aug.NO_AUG:
        log.warning(
            f"{', '.join(unchosen)} are as for classes, and may change the true value of a size, a count or an angle. "
            "Use regression.yaml, or set them yourself."
        )
