"""Running a model without training it. Evaluation scores each image once, on any number of ranks, as the task says."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch, ImageDataset
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.loader import EvalLoader, Loader
from vitkiln.engine.device import Precision
from vitkiln.engine.tasks.base import PerImage, Sums, Task
from vitkiln.engine.tasks.build import check_names, checked_results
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


def run_over(
    loader: Loader[Any], step: Callable[[Batch], T], precision: Precision, label: str, where: str = ""
) -> Iterator[tuple[Batch, T]]:
    """Each batch with the result of `step`, which runs under autocast and without gradients.

    `label` names the progress bar. An exception gets a note with the batch's images, and `where` or else the label.
    """
    for batch in progress(loader, label):
        noting_errors = user_code(partial(describe_batch, where or label, batch, loader.dataset))
        with noting_errors, torch.no_grad(), precision.autocast():
            result = step(batch)
        yield batch, result


def describe_batch(where: str, batch: Batch, dataset: Images) -> str:
    """Completes "... was raised in". It reads the batch's ids back from the device, so call it only after an error."""
    ids = batch.ids.tolist()
    more = f" and {len(ids) - _IMAGES_NAMED} more" if len(ids) > _IMAGES_NAMED else ""
    return f"{where} or the model, on the batch of {', '.join(map(dataset.name, ids[:_IMAGES_NAMED]))}{more}"


def checked_finite(outputs: T, batch: Batch, images: Images, whose: str = "model") -> T:
    """For a tensor, or any nest of them. This waits for the device, so the training loop does not use it."""
    for values in tree_leaves(outputs):
        if isinstance(values, torch.Tensor) and not values.isfinite().all():
            name = images.name(int(batch.ids[~values.isfinite().flatten(1).all(1)][0]))
            raise RunError(f"The {whose}'s outputs are not finite for {name}. Check its weights, or try --disable_amp.")
    return outputs


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # A `val` line: `samples`, the task's metrics, and the same with `ema_` before them.
    totals: Sums  # What the model's metrics were computed from.


@torch.no_grad()
def evaluate(
    task: Task,
    model: nn.Module,
    classes: list[str],
    loader: EvalLoader,
    precision: Precision,
    *,
    ema: nn.Module | None = None,
    task_modules: nn.Module | None = None,
    among: Collection[str] | None = None,
    name: str = "val",
    stop: StopRequests | None = None,
    prepare: Callable[[Batch], None] | None = None,
    is_enough: Callable[[], bool] | None = None,
) -> Evaluation:
    """Scores `model`, whose outputs are `classes`, and its `ema`. Every rank gets the same result.

    `among` restricts its answers to those classes. `prepare` may change each batch, and `is_enough` is asked after it.
    Pass the bare model, not its DDP wrapper: ranks may differ in their number of batches.
    """
    models = {"": model} if ema is None else {"": model, "ema_": ema}
    for prefix, network in models.items():
        if task.outputs_are_classes:
            models[prefix] = in_classes(network, classes, loader.dataset.classes, among)
        share_buffers(network)
        models[prefix].train()  # Only this clears the attention biases that TinyViT caches in eval mode.
        models[prefix].eval()
    if task_modules is not None:
        share_buffers(task_modules.eval())
    collectors = {prefix: _Collector(task, loader.device) for prefix in models}
    where = f"{type(task).__name__}.eval_step"

    def step(batch: Batch) -> dict[str, Any]:
        if prepare:
            prepare(batch)
        return {prefix: task.eval_step(network, batch) for prefix, network in models.items()}

    steps = run_over(loader, step, precision, name, where)
    for batch, results in stop.interruptible(steps) if stop else steps:
        for prefix, collector in collectors.items():
            collector.add(batch, checked_results(results[prefix], where, loader.device), where)
        if is_enough and is_enough():
            break

    evaluation = Evaluation({}, {})
    for prefix, collector in collectors.items():
        samples, totals = collector.take_totals()
        if not samples:
            raise DataError("The validation set gave no images.")
        with user_code(f"{type(task).__name__}.metrics"):
            metrics = {metric: float(value) for metric, value in task.metrics(totals, samples).items()}
            check_names(metrics, f"{type(task).__name__}.metrics")
            log.info(f"{name}{' (EMA)' if prefix else ''}  {task.describe(metrics, samples)}")
        evaluation.metrics.update({"samples": samples} | {prefix + metric: value for metric, value in metrics.items()})
        if not prefix:
            evaluation.totals.update(totals)
            if name in ("val", "test"):
                task.warn_of_results(totals, metrics, loader.dataset.classes)
    return evaluation


def scored_classes(config: CfgNode, val_set: Images) -> list[str] | None:
    """The classes that evaluation is restricted to, or None for all."""
    if not config.TEST.PRESENT_CLASSES_ONLY:
        return None
    if not isinstance(val_set, ImageDataset):
        raise RunError(
            "TEST.PRESENT_CLASSES_ONLY needs a data path: your own data set does not say which classes it has."
        )
    return val_set.present_classes() or None


class _Collector:
    """Sums the results of `eval_step` over batches and ranks, and concatenates those that have a row per image."""

    def __init__(self, task: Task, device: torch.device) -> None:
        self._only_scalars = type(task).metrics is Task.metrics  # The default would drop any other sum.
        self._shapes: dict[str, torch.Size] = {}
        self._sums = RunningSums(device)
        self._rows: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, batch: Batch, results: dict[str, torch.Tensor | PerImage], where: str) -> None:
        for name, value in results.items():
            if isinstance(value, PerImage):
                continue
            if self._shapes.setdefault(name, value.shape) != value.shape or (value.ndim and self._only_scalars):
                raise RunError(
                    f"{where} returns {name!r} with shape {list(value.shape)}. Return its sum over the batch, or wrap "
                    "it in PerImage. For a sum that is not a single number, also override the task's metrics method."
                )
        self._sums.add(
            len(batch.ids), {name: value for name, value in results.items() if not isinstance(value, PerImage)}
        )
        for name, value in {"ids": PerImage(batch.ids), "labels": PerImage(batch.labels), **results}.items():
            if isinstance(value, PerImage):
                if value.values.shape[:1] != batch.ids.shape:
                    raise RunError(f"{where} returns {name!r} as PerImage, but it does not have a row for each image.")
                self._rows[name].append(value.values.float() if value.values.is_floating_point() else value.values)

    def take_totals(self) -> tuple[int, Sums]:
        samples, totals = self._sums.take_totals()
        by_rank = from_all_ranks({name: torch.cat(rows).cpu().numpy() for name, rows in self._rows.items()})
        by_rank = [rows for rows in by_rank if rows]  # A rank may have had no batch.
        if by_rank:
            # Sorted by image, so that the order does not depend on the number of ranks.
            order = np.concatenate([rows["ids"] for rows in by_rank]).argsort(kind="stable")
            totals |= {
                name: torch.from_numpy(np.concatenate([rows[name] for rows in by_rank])[order]) for name in by_rank[0]
            }
        return samples, totals
