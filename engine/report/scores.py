"""How far a score can be trusted, and whether two scores on the same images differ by more than noise.

The images are dealt into blocks by their ids, and each metric is computed again without each block. That jackknife
gives an interval for any metric. Two runs have the same blocks, so their results can be paired without the images.
"""

import hashlib
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.sources.identity import MOST_READ, with_ids
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.tasks.base import Task, accuracy_interval, has_predictions, is_percentage
from vitkiln.engine.tasks.confidence import percent

# The number of blocks, for up to so many values in an evaluation's results. More would take too long.
_BLOCKS = {300_000: 100, 5_000_000: 10}
_SIGN_FLIPS = 20_000


@dataclass(frozen=True)
class Scores:
    metric: str  # The one that chooses the best checkpoint.
    lower_is_better: bool
    line: dict[str, float]  # The `val` line.
    images: str = ""  # A hash of the images and their labels, in any order. Empty if they cannot be told.
    blocks: str = ""  # A hash of which image is in which block.
    intervals: dict[str, list[float]] = field(default_factory=dict)  # 95%.
    without_block: dict[str, list[float]] = field(default_factory=dict)


def measure(task: Task, result: Evaluation, dataset: Images) -> Scores:
    """Return an evaluation's scores with their intervals. A metric that is only known as a sum has none."""
    line = {name: value for name, value in result.metrics.items() if not name.startswith(("ema_", "acc1_"))}
    metric = task.best_metric[0] if task.best_metric[0] in line else list(line)[-1]
    is_lower = task.best_metric[1] == "min" if metric == task.best_metric[0] else task.lower_is_better(metric)
    totals, count = result.totals, int(line["samples"])
    keys, groups = _keys_and_groups(dataset, totals["ids"].numpy())
    order = np.argsort(keys, kind="stable")
    scores = Scores(metric, is_lower, line, _hash_of_images(dataset, keys[order], totals["labels"].numpy()[order]))

    hits = totals["predictions"] == totals["labels"] if has_predictions(totals) and "acc1" in line else None
    if hits is not None:
        scores.intervals["acc1"] = list(accuracy_interval(hits.numpy(), groups if groups.any() else None))
    per_image = {name: values for name, values in totals.items() if values.shape[:1] == (count,)}
    units = np.unique(np.where(groups == 0, keys, groups.astype(np.uint64)), return_inverse=True)[1]
    size = sum(map(torch.numel, per_image.values()))
    blocks = min(units.max() + 1, next((blocks for most, blocks in _BLOCKS.items() if size <= most), 0))
    if blocks < 5:
        return scores

    def metrics_without(block: int) -> dict[str, float]:
        kept = torch.from_numpy(units % blocks != block)
        is_ours = type(task).metrics.__module__.startswith("vitkiln.")  # A user's may not expect further calls.
        metrics = (
            task.metrics(totals | {name: rows[kept] for name, rows in per_image.items()}, count) if is_ours else {}
        )
        return metrics | ({} if hits is None else {"acc1": percent(hits[kept])})

    lines = list(map(metrics_without, range(blocks)))
    for name in lines[0]:
        values = np.array([each.get(name, math.nan) for each in lines])
        if np.isfinite(values).all() and (np.ptp(values) > 0 or (name == "acc1" and hits is not None)):
            scores.without_block[name] = values.tolist()
            scores.intervals.setdefault(name, _interval(line[name], values, name))
    return replace(scores, blocks=_hash([(units % blocks)[order].tobytes()]))


def _keys_and_groups(dataset: Images, ids: NDArray[np.int64]) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Return what each scored image is known by, and its group or 0."""
    if not isinstance(dataset, ImageDataset):
        return np.arange(len(ids), dtype=np.uint64), np.zeros(len(ids), np.int64)
    index = with_ids(dataset.source, reads=not dataset.source.makes_requests and len(dataset) <= MOST_READ).index
    images = index.identities[ids]
    keys = np.where(images["id"] != 0, images["id"], images["name"] + images["size"])
    return keys, index.split_groups[ids] if len(index.split_groups) else np.zeros(len(ids), np.int64)


def _hash_of_images(dataset: Images, keys: NDArray[np.uint64], labels: NDArray[Any]) -> str:
    if isinstance(dataset, StreamImages):
        return ""
    origin = "" if isinstance(dataset, ImageDataset) else (getattr(dataset, "origin", ""), dataset.identity)
    if labels.ndim == 1 and dataset.labelled:  # By name, since two models may list the classes in another order.
        return _hash([origin, keys.tobytes(), [dataset.classes[label] for label in labels.tolist()]])
    return _hash([origin, keys.tobytes(), dataset.classes if dataset.labelled else "", labels.tobytes()])


def _hash(facts: list[Any]) -> str:
    return hashlib.sha256(
        b"".join(each if isinstance(each, bytes) else ascii(each).encode() for each in facts)
    ).hexdigest()[:16]


def _interval(value: float, without_block: NDArray[np.float64], name: str) -> list[float]:
    from scipy.special import stdtrit  # Here, so that other jobs need not load it.

    blocks = len(without_block)
    margin = float(stdtrit(blocks - 1, 0.975) * np.sqrt((blocks - 1) * without_block.var()))
    least, most = (0, 100) if is_percentage(name) else (-math.inf, 1) if name.startswith("r2") else (0, math.inf)
    return [max(value - margin, min(least, value)), min(value + margin, most)]


def chance_of_gap(first: Scores, second: Scores, metric: str) -> float | None:
    """Return the two-sided p-value of the gap between two scores, or None if their blocks cannot be paired.

    If the models were equally good, each block's share of the gap could as well have the other sign.
    """
    if first.blocks != second.blocks or metric not in first.without_block.keys() & second.without_block.keys():
        return None
    gap = first.line[metric] - second.line[metric]
    without = np.subtract(first.without_block[metric], second.without_block[metric])
    shares = len(without) * gap - (len(without) - 1) * without  # The jackknife's pseudo-values.
    signs = np.random.default_rng(0).choice([-1, 1], (_SIGN_FLIPS, len(shares)))
    return float((1 + (np.abs(signs @ shares) >= abs(shares.sum()) * (1 - 1e-9)).sum()) / (1 + _SIGN_FLIPS))
