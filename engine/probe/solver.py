"""Fitting a linear head to features with torch's L-BFGS, under any task's loss and an L2 penalty."""

import copy
from collections.abc import Iterator

import torch
from torch import nn

from vitkiln.data.loading.batch import Batch, to_batch
from vitkiln.data.sampling.plan import Step
from vitkiln.data.shapes import Square

from ..tasks.losses import Loss
from .features import Features

_ROWS_AT_ONCE = 8192  # Keeps the logits small when there are many classes.
_MOST_ITERATIONS = 100
_BIAS_PENALTY = 1e-6  # Keeps the bias of a class without images finite.


def batches_of(features: Features, device: torch.device, smoothing: float = 0.0) -> Iterator[Batch]:
    """Batches whose samples are features."""
    for first in range(0, len(features.ids), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        ids = torch.from_numpy(features.ids[rows]).to(device)
        fields = {"samples": features.values[rows].to(device), "labels": features.labels[rows].to(device)}
        yield to_batch(
            fields | {"ids": ids, "positions": ids, "step": Step(first, len(ids), Square(1)), "ends_step": True},
            features.dataset,
            smoothing,
        )


class Solver:
    """Minimises the mean loss plus `penalty / 2` times the squared norm of the weights.

    The penalty is for features that are centred and scaled to a mean square of 1, so it means the same for any
    backbone. They are all scaled alike, because those that vary little are mostly noise.
    """

    def __init__(self, features: Features, blank: nn.Linear, loss: Loss, smoothing: float) -> None:
        """`blank` has the head's shape, device and units."""
        self._blank, self._loss, self._smoothing, device = blank, loss, smoothing, blank.weight.device
        values = features.values.to(device)
        self._centre = values.mean(0) * (blank.bias is not None)
        values = values - self._centre
        scale = values.square().mean().sqrt().clamp(min=1e-12)
        # Along the principal axes each weight's curvature is known roughly, which saves most of the iterations.
        variances, axes = torch.linalg.eigh(((values / scale).T @ (values / scale) / len(values)).cpu().double())
        used = variances > 1e-7 * variances[-1]
        self._variances, self._axes = variances[used].float().to(device), axes[:, used].float().to(device) / scale

    def batches(self, features: Features) -> list[Batch]:
        turned = features._replace(values=(features.values.to(self._axes.device) - self._centre) @ self._axes)
        return list(batches_of(turned, self._axes.device, self._smoothing))

    def zeros(self) -> torch.Tensor:
        """A solution has a row of weights for each output, followed by its bias."""
        return torch.zeros(self._blank.out_features, len(self._variances) + 1, device=self._axes.device)

    def outputs(self, solution: torch.Tensor, batch: Batch) -> torch.Tensor:
        weights = {"weight": solution[:, :-1]} | ({} if self._blank.bias is None else {"bias": solution[:, -1]})
        outputs: torch.Tensor = torch.func.functional_call(self._blank, weights, (batch.samples,))
        return outputs

    def loss(self, solution: torch.Tensor, batch: Batch) -> torch.Tensor:
        return self._loss(self.outputs(solution, batch), batch)

    @torch.enable_grad()
    def solve(self, batches: list[Batch], penalty: float, start: torch.Tensor) -> torch.Tensor:
        count, ones = sum(len(batch.ids) for batch in batches), self._variances.new_ones(1)
        penalties = torch.cat([ones.expand(len(self._variances)) * penalty, ones * _BIAS_PENALTY])
        stretch = (torch.cat([self._variances, ones]) / (4 * len(start)) + penalties).rsqrt()
        point = (start / stretch).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [point], max_iter=_MOST_ITERATIONS, history_size=10, tolerance_change=1e-6, line_search_fn="strong_wolfe"
        )

        def terms() -> Iterator[torch.Tensor]:
            yield (penalties * (point * stretch).square()).sum() / 2
            yield from (self.loss(point * stretch, batch) / count for batch in batches)

        def objective() -> torch.Tensor:
            optimizer.zero_grad()
            total = torch.zeros((), device=point.device)
            for term in terms():
                term.backward()
                total += term.detach()
            return total

        optimizer.step(objective)
        return point.detach() * stretch

    @torch.no_grad()
    def head(self, solution: torch.Tensor) -> nn.Linear:
        """For features as the model gives them."""
        head = copy.deepcopy(self._blank)
        head.weight.copy_(solution[:, :-1] @ self._axes.T)
        if head.bias is not None:
            head.bias.copy_(solution[:, -1] - head.weight @ self._centre)
        return head
