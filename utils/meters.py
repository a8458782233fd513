"""Running sums that stay on the device until they are read, and a stopwatch for the time spent waiting for data."""

import math
import time
from collections.abc import Callable, Mapping

import torch

from vitkiln.utils.distributed import from_all_ranks


class RunningSums:
    """Adds up named tensors without waiting for the device. The names may differ between batches and between ranks."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64.
        self._sums: dict[str, torch.Tensor] = {}

    def add(self, samples: int | torch.Tensor, sums: Mapping[str, torch.Tensor]) -> None:
        for name, value in {"samples": samples, **sums}.items():
            if name not in self._sums:
                self._sums[name] = torch.zeros(getattr(value, "shape", ()), dtype=self._dtype, device=self._device)
            self._sums[name] += value.detach() if isinstance(value, torch.Tensor) else value

    def take_totals(self) -> tuple[int, dict[str, torch.Tensor]]:
        """Return the number of samples and each sum, over all ranks and on the CPU. Then start again from zero.

        Every rank must call this at the same point.
        """
        totals = {"samples": torch.zeros((), dtype=torch.float64)}
        for sums in from_all_ranks({name: value.cpu().double().numpy() for name, value in self._sums.items()}):
            for name, value in sums.items():
                totals[name] = totals.get(name, 0) + torch.from_numpy(value)
        self._sums = {}
        return round(float(totals.pop("samples").numpy())), totals

    def take_means(self) -> tuple[int, dict[str, float]]:
        """Do as `take_totals`, and divide each sum by the number of samples. Without samples, the means are NaN."""
        samples, totals = self.take_totals()
        return samples, {
            name: float(total.numpy()) / samples if samples else math.nan for name, total in totals.items()
        }


class Stopwatch:
    """Elapsed time, and how much of it went on waiting. `waited` gives the seconds of all waiting so far."""

    def __init__(self, waited: Callable[[], float]) -> None:
        self._waited = waited
        self._start, self._waited_before = time.perf_counter(), waited()

    def read(self) -> tuple[float, float]:
        """Return the seconds since the last lap, and the share of them spent waiting."""
        seconds = time.perf_counter() - self._start
        return seconds, min(1.0, (self._waited() - self._waited_before) / seconds)

    def lap(self) -> tuple[float, float]:
        reading = self.read()
        self._start, self._waited_before = time.perf_counter(), self._waited()
        return reading


class TimeLeft:
    """Estimates from the work that has been done since it was made."""

    SECONDS_BETWEEN_LINES = 30

    def __init__(self) -> None:
        self._start = self._last_line = time.monotonic()

    def seconds(self, done: float, left: float) -> float:
        return (time.monotonic() - self._start) * left / done

    def line_is_due(self) -> bool:
        """Return whether it is time to log the progress again. Logs without a terminal show no bar."""
        is_due = time.monotonic() - self._last_line >= self.SECONDS_BETWEEN_LINES
        if is_due:
            self._last_line = time.monotonic()
        return is_due
