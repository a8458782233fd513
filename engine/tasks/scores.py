"""Scores that need every image's result at once, in percent. They are defined as in scikit-learn."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray

ROWS_AT_ONCE = 4096  # Keeps temporary tensors small beside a result of images by tags.


def single_label_scores(predictions: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    """Both are means over the classes that `labels` has."""
    size = int(max(predictions.max(), labels.max())) + 1
    true, predicted, hits = (
        torch.bincount(values, minlength=size).double()
        for values in (labels, predictions, labels[labels == predictions])
    )
    return {
        "balanced_acc": 100 * (hits / true)[true > 0].mean().item(),
        "f1_macro": 100 * (2 * hits / (true + predicted))[true > 0].mean().item(),
    }


def accuracy_interval(hits: NDArray[np.bool_], groups: NDArray[np.int64] | None = None) -> tuple[float, float]:
    """Wilson's 95% interval. Images of one group tend to be right or wrong together, and then count for fewer."""
    share, count = hits.mean(), float(len(hits))
    if groups is not None:
        numbers = np.unique(np.where(groups == 0, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
        variance = np.square(np.bincount(numbers, hits - share)).sum() / count**2
        count = min(count, share * (1 - share) / variance) if variance > 1e-12 else numbers.max() + 1.0
    z = 1.959964
    centre, margin = share + z**2 / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    low, high = (float(np.clip(100 * (centre + side) / (1 + z**2 / count), 0, 100)) for side in (-margin, margin))
    return low, high


def multi_label_scores(probabilities: torch.Tensor, labels: torch.Tensor, threshold: float) -> dict[str, float]:
    """`map` and `f1_macro` leave out the classes that no image has."""
    true, predicted, hits = label_counts(probabilities, labels, threshold)
    return {
        "map": 100 * average_precisions(probabilities, labels).nanmean().item(),
        "f1_micro": 100 * (2 * hits.sum() / (true + predicted).sum()).item(),
        "f1_macro": 100 * (2 * hits / (true + predicted))[true > 0].mean().item(),
    }


def label_counts(probabilities: torch.Tensor, labels: torch.Tensor, threshold: float) -> torch.Tensor:
    """For each class: how many images have it, are predicted to, and both."""
    counts = torch.zeros(3, labels.shape[1], dtype=torch.float64)
    for scores, truth in zip(probabilities.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
        predicted, present = (scores.double() >= threshold) & ~truth.isnan(), truth == 1
        counts += torch.stack([present.sum(0), predicted.sum(0), (predicted & present).sum(0)])
    return counts


def average_precisions(probabilities: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """For each class: the mean, over its images, of the precision among all that score at least as high."""
    results = []
    for scores, truth in zip(probabilities.T.numpy(), labels.T.numpy(), strict=True):
        everyone, positives = np.sort(scores[~np.isnan(truth)]), np.sort(scores[truth == 1])
        true_above = len(positives) - np.searchsorted(positives, positives)
        precisions = true_above / (len(everyone) - np.searchsorted(everyone, positives))
        results.append(precisions.mean() if len(positives) and not np.isnan(everyone[-1]) else math.nan)
    return torch.tensor(results, dtype=torch.float64)


def has_predictions(totals: Mapping[str, torch.Tensor]) -> bool:
    """Whether a task's results include one class for each image. A user's task may give the name to anything."""
    predictions = totals.get("predictions")
    return bool(
        predictions is not None
        and predictions.dtype == torch.int64
        and predictions.shape == totals["labels"].shape == (len(predictions),)
        and min(predictions.min(), totals["labels"].min()) >= 0
    )
