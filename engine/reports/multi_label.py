"""Reports on a multi-label classifier: each image's probabilities, the scores by class, and the worst mistakes."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch

from vitkiln.data.datasets.images import Images
from vitkiln.utils.log import log

from ..scores import ROWS_AT_ONCE, average_precisions, label_counts
from .files import log_absent_classes, write_csv, write_mistakes
from .pictures import MISTAKES


def write_multi_label_report(
    totals: Mapping[str, torch.Tensor], threshold: float, dataset: Images, folder: Path
) -> None:
    ids, probabilities, labels, classes = (
        totals["ids"].tolist(),
        totals["probabilities"],
        totals["labels"],
        dataset.classes,
    )

    def named(present: torch.Tensor) -> str:
        return "|".join(classes[label] for label in (present == 1).nonzero().flatten().tolist())

    rows = (
        [dataset.name(index), named(true), named(scores.double() >= threshold), *scores.numpy()]
        for index, true, scores in zip(ids, labels, probabilities, strict=True)
    )
    write_csv(folder / "predictions.csv", ["file", "labels", "predicted", *(f"p({name})" for name in classes)], rows)

    true, predicted, hits = label_counts(probabilities, labels, threshold)
    figures = 100 * torch.stack([average_precisions(probabilities, labels), hits / predicted, hits / true], 1)
    by_class = [
        [name, int(count), *("" if math.isnan(value) else round(value, 2) for value in of_class)]
        for name, count, of_class in zip(classes, true.tolist(), figures.tolist(), strict=True)
    ]
    write_csv(
        folder / "accuracy_by_class.csv", ["class", "images", "average_precision", "precision", "recall"], by_class
    )
    log_absent_classes(true.tolist(), classes)

    errors, worst_labels = [], []
    for scores, truth in zip(probabilities.split(ROWS_AT_ONCE), labels.split(ROWS_AT_ONCE), strict=True):
        worst = ((scores - truth.float()).abs() * ((scores.double() >= threshold) != truth)).nan_to_num().max(1)
        errors.append(worst.values)
        worst_labels += worst.indices.tolist()
    error, mistakes = torch.cat(errors), []
    for row in error.argsort(descending=True, stable=True)[: min(MISTAKES, int(error.count_nonzero()))].tolist():
        label = worst_labels[row]
        mistakes.append(
            (ids[row], f"has {named(labels[row]) or 'none'}\n{probabilities[row, label]:.0%} {classes[label]}")
        )
    write_mistakes(mistakes, dataset, folder)
    log.info(f"Wrote predictions.csv and the other reports in {folder}")
