"""Everything that a run needs to continue exactly where it was."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from timm.utils import ModelEmaV3
from torch import nn

from vitkiln.data.loading.loader import TrainLoader
from vitkiln.engine.checkpoint.files import load_exactly
from vitkiln.engine.tasks.base import metric_figure, metric_title
from vitkiln.engine.training.optimizer import named_parameters
from vitkiln.models.weights.read import is_by_ema
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.log import log


@dataclass
class Best:
    """The best value so far of the metric that chooses `ckpt_best.pth`."""

    metric: str
    mode: str  # "max" or "min".
    value: float | None = None
    epoch: int = 0  # In which it was reached.
    line: dict[str, float] = field(default_factory=dict)  # That epoch's `val` line.

    def update(self, result: dict[str, float], epoch: int = 0) -> bool:
        """Take a `val` line, and return whether the model or its EMA has set a new best."""
        if self.metric not in result:
            raise RunError(f"The task's best_metric is {self.metric}, but its evaluation gives {', '.join(result)}.")
        earlier = self.value
        candidates = [earlier, result[self.metric], result.get(f"ema_{self.metric}")]
        values = [value for value in candidates if value is not None and not math.isnan(value)]
        self.value = (max if self.mode == "max" else min)(values, default=None)
        if self.value != earlier:
            self.epoch, self.line = epoch, result
        return self.value != earlier

    def state_dict(self) -> dict[str, Any]:
        is_top1 = (self.metric, self.mode) == ("acc1", "max") and self.value is not None
        return {
            "best": {"metric": self.metric, "mode": self.mode, "value": self.value, "line": self.line},
            "best_acc1": self.value if is_top1 else -1.0,
        }

    def value_in(self, checkpoint: dict[str, Any]) -> float | None:
        """Return the best value that a checkpoint records, if it is of this metric."""
        stored = checkpoint.get("best", {})
        return stored["value"] if (stored.get("metric"), stored.get("mode")) == (self.metric, self.mode) else None

    def shown(self, value: float | None) -> str:
        """Format a value of the metric, with its name."""
        if value is None:
            return f"{self.metric}: none was a number"
        return f"{metric_title(self.metric)} {metric_figure(self.metric, value)}"

    def __str__(self) -> str:
        whose = " (with the EMA weights)" if is_by_ema(self.state_dict()) else ""
        return self.shown(self.value) + whose


@dataclass
class TrainState:
    """No random generator's state is needed: augmentation is keyed by position, and dropout is seeded at each step."""

    model: nn.Module
    ema: ModelEmaV3 | None
    optimizer: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    loader: TrainLoader  # Knows the epoch, and the position in it.
    best: Best
    step: int = 0  # Optimiser steps taken, over all epochs.
    epoch_done: bool = False
    task_modules: nn.ModuleDict = field(default_factory=nn.ModuleDict)

    def parameters(self) -> list[nn.Parameter]:
        return [*self.model.parameters(), *self.task_modules.parameters()]

    @property
    def epoch(self) -> int:
        return self.loader.sampler.epoch

    def start_epoch(self, epoch: int) -> None:
        self.loader.sampler.set_epoch(epoch, position=0)
        self.epoch_done = False

    def state_dict(self) -> dict[str, Any]:
        contents: dict[str, Any] = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        name_of = {parameter: name for name, parameter in named_parameters(self.model, self.task_modules).items()}
        groups = self.optimizer.param_groups
        contents["parameter_names"] = [[name_of[parameter] for parameter in group["params"]] for group in groups]
        if self.task_modules:
            contents["task_modules"] = self.task_modules.state_dict()
        if self.ema:
            contents["model_ema"] = self.ema.module.state_dict()
        # The loader's `epoch`, `position` and `plan` are entries of the checkpoint, under the checkpoint's version.
        loader_state = {name: value for name, value in self.loader.state_dict().items() if name != "format_version"}
        counters = {"step": self.step, "epoch_done": self.epoch_done}
        return {**contents, "scaler": self.scaler.state_dict(), **loader_state, **counters, **self.best.state_dict()}

    def load(self, checkpoint: dict[str, Any], path: Path) -> None:
        """Restore the state from a checkpoint. The caller has checked that any change to the run is allowed."""
        load_exactly(self.model, checkpoint["model"], path)
        load_exactly(self.task_modules, checkpoint.get("task_modules", {}), path)
        if self.ema:
            load_exactly(self.ema.module, checkpoint.get("model_ema", checkpoint["model"]), path)
        try:
            self.optimizer.load_state_dict(checkpoint["optimizer"])
        except (KeyError, ValueError) as error:
            raise RunError(f"The optimiser state in {path} does not fit ({error}). Pass it as --pretrained.") from None
        if checkpoint["scaler"]:
            self.scaler.load_state_dict(checkpoint["scaler"])
        self.step, self.epoch_done = checkpoint["step"], checkpoint["epoch_done"]
        try:
            self.loader.load_state_dict(checkpoint)
        except DataError:  # The plan has changed, so the position means nothing any more.
            if not self.epoch_done:
                log.warning("The epoch is laid out differently now, so it starts again.")
            self.loader.sampler.set_epoch(checkpoint["epoch"], position=0)
