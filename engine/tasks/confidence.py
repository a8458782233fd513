"""The statistics with which tasks calibrate their outputs: temperatures, thresholds, and the error that is left."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

NEVER = 2.0  # A threshold that no probability reaches.
_BINS = 15


class Goal(NamedTuple):
    """What `calibrate` is asked for."""

    keep: float  # The share of known images to accept, and of numbers to lie in their interval.
    precision: float | None  # The share of answers that must be right.


def best_temperature(loss_at: Callable[[float], torch.Tensor]) -> float:
    """Return the temperature with the lowest loss, between a fiftieth and fifty."""
    from scipy.optimize import minimize_scalar  # Here, so that other jobs need not load it.

    return math.exp(minimize_scalar(lambda x: float(loss_at(math.exp(x))), bounds=(-4, 4), method="bounded").x)


def upper_bound(values: torch.Tensor, share: float) -> float:
    """Return a bound below which that `share` of new values lies, on average. This is split conformal prediction."""
    ordered, rank = values.sort().values, math.ceil((len(values) + 1) * share - 1e-9)
    if rank > len(values):
        return math.inf
    # Halfway to the next, so that no known value lies on the bound, where rounding would decide.
    return float(ordered[rank - 1 : rank + 1].mean())


def best_threshold(probabilities: torch.Tensor, is_right: torch.Tensor, precision: float | None) -> float:
    """Return the lowest threshold that reaches the `precision` or, without one, that with the best F1 score."""
    ordered, order = probabilities.double().sort(descending=True)
    hits, taken = is_right[order].cumsum(0), torch.arange(1, len(order) + 1)
    following = torch.cat([ordered[1:], -ordered[-1:]])
    can_end = ordered > following  # No threshold separates equal probabilities.
    scores = taken * (hits >= precision * taken - 1e-9) if precision else hits / (taken + is_right.sum())
    if not (scores * can_end).any():
        return NEVER
    return float(((ordered + following) / 2)[(scores * can_end).argmax()])


def calibration_error(probabilities: torch.Tensor, is_right: torch.Tensor) -> float:
    """Return the expected calibration error in percent: the mean gap between probability and accuracy, in 15 bins."""
    bins = (probabilities * _BINS).long().clamp(max=_BINS - 1)
    return 100 * float(bins.bincount(probabilities.double() - is_right.double()).abs().sum()) / len(bins)


def percent(flags: torch.Tensor) -> float:
    return 100 * float(flags.double().mean())
