"""Timing a few steps for any command's `--dry-run`, and reporting the estimate."""

from typing import Any

import torch

from vitkiln.data.loading.loader import Loader
from vitkiln.utils.errors import duration
from vitkiln.utils.log import log
from vitkiln.utils.meters import Stopwatch

SECONDS_TO_MEASURE = 5.0
LEAST_STEPS, MOST_STEPS = 8, 200


class StepTimer:
    """Call `step` after each. The first are not timed: their batches were loaded ahead, or they compiled."""

    def __init__(self, loader: Loader[Any], seconds: float = SECONDS_TO_MEASURE) -> None:
        self._untimed, self._seconds, self._device = 2 + 2 * loader.loader.num_workers, seconds, loader.device
        self._stopwatch = Stopwatch(lambda: loader.seconds_waited)
        self.steps, self.seconds_a_step, self.data_wait = 0, 0.0, 0.0

    def step(self) -> bool:
        """Count a step, and return whether enough have been timed."""
        torch.get_device_module(self._device).synchronize()
        self.steps += 1
        if (timed := self.steps - self._untimed) <= 0:
            self._stopwatch.lap()
            return False
        elapsed, self.data_wait = self._stopwatch.read()
        self.seconds_a_step = elapsed / timed
        return (timed >= LEAST_STEPS and elapsed >= self._seconds) or timed >= MOST_STEPS


def log_estimate(model: str, seconds: dict[str, float], data_wait: float, disk: str = "see above") -> None:
    """Log the result of any command's dry run. `seconds` has each part of the work."""
    parts = ", ".join(f"{name} {duration(of_part)}" for name, of_part in seconds.items())
    log.info(
        f"Dry run: the config, data and {model} are in order.\n"
        f"  Expected duration: {duration(sum(seconds.values()))}{f' ({parts})' if len(seconds) > 1 else ''}\n"
        f"  Expected disk: {disk}\n"
        f"  Data wait: {data_wait:.0%}"
    )
