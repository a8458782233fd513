"""Running a model without training it. Evaluation scores each image once, on any number of ranks, as the task says."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import nn

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.engine.device import Precision
from vitkiln.engine.tasks.base import EvalResults, PerImage, Sums, Task
from vitkiln.engine.tasks.build import check_result_names, checked_results
from vitkiln.models.classes import in_classes
from vitkiln.utils.distributed import from_all_ranks, share_buffers
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.log import log, progress
from vitkiln.utils.meters import RunningSums
from vitkiln.utils.stopping import StopRequests
from vitkiln.utils.torch_internals import tree_leaves
from vitkiln.utils.user_code import user_code

T = TypeVar("T")

_IMAGES_NAMED = 4


class Batches(Protocol):
    """As much of a loader as this module uses."""

    device: torch.device

    @property
    def dataset(self) -> Images: ...

    def __iter__(self) -> Iterator[Batch]: ...


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # A `val` line: `samples`, the task's metrics, and the same with `ema_` before them.
    totals: Sums  # What the model's metrics were computed from.
    of_ema: "Evaluation | None" = None  # The EMA's own, without the prefix.


def run_batches(
    loader: Batches, step: Callable[[Batch], T], precision: Precision, label: str, where: str = ""
) -> Iterator[tuple[Batch, T]]:
    """Yield each batch with the result of `step`, which runs under autocast and without gradients.

    `label` names the progress bar. An exception gets a note with the batch's images, and `where` or else the label.
    """
    for batch in progress(loader, label):
        noting_errors = user_code(partial(describe_batch, where or label, batch, loader.dataset))
        with noting_errors, torch.no_grad(), precision.autocast():
            result = step(batch)
        yield batch, result


def describe_batch(where: str, batch: Batch, dataset: Images) -> str:
    """Complete "... was raised in". This reads the batch's ids back from the device, so call it only after an error."""
    ids = batch.ids.tolist()
    more = f" and {len(ids) - _IMAGES_NAMED} more" if len(ids) > _IMAGES_NAMED else ""
    return f"{where} or the model, on the batch of {', '.join(map(dataset.name, ids[:_IMAGES_NAMED]))}{more}"


def checked_finite(outputs: T, batch: Batch, images: Images, whose: str = "model") -> T:
    """Return a tensor or a nest of them, or name an image for which it is not finite. This waits for the device."""
    for values in tree_leaves(outputs):
        if isinstance(values, torch.Tensor) and not values.isfinite().all():
            name = images.name(int(batch.ids[~values.isfinite().flatten(1).all(1)][0]))
            raise RunError(f"The {whose}'s outputs are not finite for {name}. Check its weights, or try --disable_amp.")
    return outputs


@torch.no_grad()
def evaluate(
    task: Task,
    model: nn.Module,
    classes: list[str],
    loader: Batches,
    precision: Precision,
    *,
    ema: nn.Module | None = None,
    task_modules: nn.Module | None = None,
    name: str = "val",
    stop: StopRequests | None = None,
    prepare: Callable[[Batch], None] | None = None,
    is_enough: Callable[[], bool] | None = None,
    log_extra: dict[str, Any] | None = None,
) -> Evaluation:
    """Score `model`, whose outputs are `classes`, and its `ema`. Every rank gets the same result.

    `prepare` may change each batch, and `is_enough` is asked after it.
    Pass the bare model, not its DDP wrapper: ranks may differ in their number of batches.
    """
    dataset, where = loader.dataset, f"{type(task).__name__}.eval_step"
    models = {"": model} if ema is None else {"": model, "ema_": ema}  # By the prefix of their metrics.
    task.top5_is_telling = len(task.scored_classes(dataset) or classes or dataset.classes) > 5
    for prefix, network in models.items():
        share_buffers(network)
        if task.outputs_are_classes:
            models[prefix] = network = in_classes(network, classes, dataset.classes, task.scored_classes(dataset))
        network.train()  # Only this clears the attention biases that TinyViT caches in eval mode.
        network.eval()
    if task_modules is not None:
        share_buffers(task_modules.eval())

    def step(batch: Batch) -> dict[str, EvalResults]:
        if prepare:
            prepare(batch)
        return {prefix: task.eval_step(network, batch) for prefix, network in models.items()}

    collectors = {prefix: _Collector(task, where, loader.device) for prefix in models}
    steps = run_batches(loader, step, precision, name, where)
    for batch, results in stop.interruptible(steps) if stop else steps:
        for prefix, collector in collectors.items():
            collector.add(batch, results[prefix])
        if is_enough and is_enough():
            break

    samples, totals = collectors[""].take_totals()
    metrics = _log_metrics(task, samples, totals, name, log_extra)
    if name in ("val", "test"):
        task.warn_of_results(totals, metrics, dataset.classes)
    of_ema = None
    if ema is not None:
        ema_totals = collectors["ema_"].take_totals()[1]
        ema_metrics = _log_metrics(task, samples, ema_totals, f"{name} (EMA)", log_extra)
        of_ema = Evaluation({"samples": samples, **ema_metrics}, ema_totals)
        metrics |= {f"ema_{metric}": value for metric, value in ema_metrics.items()}
    return Evaluation({"samples": samples, **metrics}, totals, of_ema)


def _log_metrics(task: Task, samples: int, totals: Sums, title: str, extra: dict[str, Any] | None) -> dict[str, float]:
    """Compute the task's metrics, log them and return them."""
    if not samples:
        raise DataError("The validation set gave no images.")
    where = f"{type(task).__name__}.metrics"
    with user_code(where):
        metrics = {metric: float(value) for metric, value in task.metrics(totals, samples).items()}
        check_result_names(metrics, where)
        log.info(f"{title}  {task.format_metrics(metrics, samples)}", extra=extra)
    return metrics


class _Collector:
    """Sums the results of `eval_step` over batches and ranks, and concatenates those that have a row per image."""

    def __init__(self, task: Task, where: str, device: torch.device) -> None:
        self._only_scalars = type(task).metrics is Task.metrics  # The default would drop any other sum.
        self._where, self._device = where, device
        self._shapes: dict[str, torch.Size] = {}
        self._sums = RunningSums(device)
        self._rows: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, batch: Batch, results: EvalResults) -> None:
        where, sums = self._where, {}
        known = {"ids": PerImage(batch.ids), "labels": PerImage(batch.labels)}
        for name, value in (known | checked_results(results, where, self._device)).items():
            if isinstance(value, PerImage):
                if value.values.shape[:1] != batch.ids.shape:
                    raise RunError(f"{where} returns {name!r} as PerImage, but it does not have a row for each image.")
                self._rows[name].append(value.values.float() if value.values.is_floating_point() else value.values)
            elif self._shapes.setdefault(name, value.shape) != value.shape or (value.ndim and self._only_scalars):
                raise RunError(
                    f"{where} returns {name!r} with shape {list(value.shape)}. Return its sum over the batch, or wrap "
                    "it in PerImage. For a sum that is not a single number, also override the task's metrics method."
                )
            else:
                sums[name] = value
        self._sums.add(len(batch.ids), sums)

    def take_totals(self) -> tuple[int, Sums]:
        """Return the number of samples and the totals of all ranks."""
        samples, totals = self._sums.take_totals()
        by_rank = from_all_ranks({name: torch.cat(rows).cpu().numpy() for name, rows in self._rows.items()})
        by_rank = [rows for rows in by_rank if rows]  # A rank may have had no batch.
        if by_rank:
            # Sorted by image, so that the order does not depend on the number of ranks.
            order = np.concatenate([rows["ids"] for rows in by_rank]).argsort(kind="stable")
            for name in by_rank[0]:
                totals[name] = torch.from_numpy(np.concatenate([rows[name] for rows in by_rank])[order])
        return samples, totals
