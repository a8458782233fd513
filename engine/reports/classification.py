"""Reports on a classifier with one label or several: each image's prediction, scores by class, and what is confused."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.class_names import readable
from vitkiln.engine.reports.files import (
    MISTAKES,
    Outcomes,
    draw_confusion_matrix,
    log_absent_classes,
    write_csv,
    write_mistakes,
    write_picture,
)
from vitkiln.engine.tasks.scores import ROWS_AT_ONCE, average_precisions, has_predictions, label_counts
from vitkiln.utils.log import log

CONFUSED_PAIRS = 100


def write_single_label_report(totals: Mapping[str, torch.Tensor], dataset: Images, folder: Path) -> None:
    ids, labels, predictions = (totals[name].tolist() for name in ("ids", "labels", "predictions"))
    confidences = totals["confidences"].tolist() if "confidences" in totals else [math.nan] * len(ids)
    results, classes = list(zip(ids, labels, predictions, confidences, strict=True)), dataset.classes
    rows = [
        [dataset.name(index), classes[label], classes[prediction], round(confidence, 6), int(label == prediction)]
        for index, label, prediction, confidence in results
    ]
    write_csv(folder / "predictions.csv", ["file", "class", "predicted", "probability", "correct"], rows)

    wrong = sorted((result for result in results if result[1] != result[2]), key=lambda result: -result[3])
    mistakes = [
        (index, f"is {readable(classes[label])}\n{confidence:.0%} {readable(classes[prediction])}")
        for index, label, prediction, confidence in wrong[:MISTAKES]
    ]
    write_mistakes(mistakes, dataset, folder)
    outcomes = Counter(zip(labels, predictions, strict=True))
    write_picture(folder / "confusion_matrix.png", draw_confusion_matrix(outcomes, classes))
    _write_by_class(outcomes, Counter(labels), classes, folder)
    log.info(f"Wrote predictions.csv, accuracy_by_class.csv, confused_pairs.csv and pictures in {folder}")
    _warn_if_at_chance(outcomes, Counter(labels), len(classes))


def _write_by_class(outcomes: Outcomes, images: Counter[int], classes: list[str], folder: Path) -> None:
    by_class = []
    for label, name in enumerate(classes):
        count, correct = images[label], outcomes[label, label]
        by_class.append([name, readable(name), count, correct, round(100 * correct / count, 2) if count else ""])
    write_csv(folder / "accuracy_by_class.csv", ["class", "name", "images", "correct", "acc1"], by_class)
    log_absent_classes([images[label] for label in range(len(classes))], classes)

    mistakes = sorted((pair for pair in outcomes if pair[0] != pair[1]), key=lambda pair: (-outcomes[pair], pair))
    pairs = []
    for label, prediction in mistakes[:CONFUSED_PAIRS]:
        true, predicted = classes[label], classes[prediction]
        pairs.append([true, predicted, readable(true), readable(predicted), outcomes[label, prediction]])
    write_csv(folder / "confused_pairs.csv", ["class", "predicted", "class_name", "predicted_name", "images"], pairs)
    if pairs:
        log.info("Most confused: " + ", ".join(f"{name} as {other} ({count})" for *_, name, other, count in pairs[:3]))


def _warn_if_at_chance(outcomes: Outcomes, images: Counter[int], num_classes: int) -> None:
    """Chance is what the same predictions would score if shuffled. That also catches always naming one class."""
    total = images.total()
    if_shuffled = sum(count * images[prediction] for (_, prediction), count in outcomes.items()) / total**2
    chance = max(1 / num_classes, if_shuffled)
    correct = sum(outcomes[label, label] for label in images)
    deviation = math.sqrt(total * chance * (1 - chance))
    if correct < total and correct <= total * chance + 2 * deviation:
        log.warning(
            f"Top-1 is at chance ({chance:.2%}) within the noise of {total} images. "
            "Check the weights, the labels and DATA.MEAN_AND_STD_TYPE."
        )


def warn_if_top1_flatters(totals: Mapping[str, torch.Tensor], metrics: dict[str, float], classes: list[str]) -> None:
    """On imbalanced data, a model that nearly always names the largest class has a high top-1."""
    if not has_predictions(totals) or metrics.get("acc1", 0) - metrics.get("balanced_acc", 100) < 15:
        return
    favourite = int(totals["predictions"].mode().values)
    named, true = (int((totals[name] == favourite).sum()) for name in ("predictions", "labels"))
    log.warning(
        f"Top-1 hides that small classes do badly: balanced accuracy is {metrics['balanced_acc']:.1f}%. The model "
        f"calls {named} of {len(totals['labels'])} images {readable(classes[favourite])}, and {true} are. See "
        "TEST.BEST_METRIC, TRAIN.CLASS_WEIGHTS and DATA.SAMPLING."
    )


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
