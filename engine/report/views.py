"""What the page shows of an evaluation, for each kind of label: a table whose cells open groups of images."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.class_names import readable
from vitkiln.data.sources.entries import some_of
from vitkiln.engine.tasks.base import Sums, Task, has_predictions
from vitkiln.engine.tasks.multi_label import MultiLabel
from vitkiln.engine.tasks.regression import Regression
from vitkiln.engine.tasks.reports import most_confused_first

_MOST_CLASSES_IN_MATRIX, _MOST_TAGS_WITH_IMAGES, _MOST_COLUMNS, _MOST_ROWS = 20, 30, 12, 1000
_MOST_IN_A_GROUP, _MOST_RIGHT_IN_A_GROUP = 60, 8


class Case(NamedTuple):
    """One image in a group."""

    id: int
    truth: str
    answer: str
    explained: str | None  # The output whose heat map shows the mistake. None if the answer is right.


class Group(NamedTuple):
    title: str
    size: int
    cases: list[Case]  # The first of them.


class Cell(NamedTuple):
    text: str
    group: int | None = None  # The group that a click on it opens.
    shade: float = 0  # From 0 to 1: the strength of its colour in the matrix, and the length of its bar in a table.
    is_right: bool = False


@dataclass
class View:
    """Its first group is open when the page loads."""

    title: str
    hint: str
    groups: list[Group] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    rows: list[list[Cell]] = field(default_factory=list)
    is_matrix: bool = False
    by_class: list[list[Cell]] = field(default_factory=list)  # Below the matrix.
    scatters: list[tuple[str, NDArray[Any]]] = field(default_factory=list)  # A column's true and predicted numbers.

    def add(
        self,
        title: str,
        is_in: torch.Tensor,
        priority: torch.Tensor,
        case: Callable[[int], Case],
        most: int = _MOST_IN_A_GROUP,
    ) -> Cell:
        """Add the group of the marked rows, highest `priority` first, and return a cell with their number."""
        rows = is_in.nonzero().flatten()
        rows = rows[priority[rows].argsort(descending=True, stable=True)]
        if len(rows) or not self.groups:
            self.groups.append(Group(title, len(rows), list(map(case, rows[:most].tolist()))))
        return Cell(f"{len(rows):,}", len(self.groups) - 1 if len(rows) else None)


def view_of(task: Task, totals: Sums, dataset: Images) -> View | None:
    """Return the view of an evaluation, if it has an answer for each image."""
    if not dataset.labelled:
        return None
    if isinstance(task, MultiLabel) and "probabilities" in totals:
        return _of_tags(task, totals, dataset.classes)
    if isinstance(task, Regression) and "values" in totals:
        return _of_numbers(totals, dataset.classes)
    return _of_classes(totals, dataset.classes) if has_predictions(totals) else None


def _share(part: float, whole: float) -> Cell:
    return Cell(f"{part / whole:.1%}", shade=part / whole) if whole and not math.isnan(part) else Cell("")


def _of_classes(totals: Sums, classes: list[str]) -> View:
    ids, labels, predictions = totals["ids"], totals["labels"], totals["predictions"]
    names = list(map(readable, classes))
    sureness = totals.get("confidences", torch.zeros(len(ids)))

    def case(row: int) -> Case:
        label, predicted = int(labels[row]), int(predictions[row])
        answer = f"{names[predicted]} {sureness[row]:.0%}" if "confidences" in totals else names[predicted]
        return Case(int(ids[row]), names[label], answer, None if label == predicted else classes[predicted])

    involved = most_confused_first(Counter(zip(labels.tolist(), predictions.tolist(), strict=True)))
    shown, is_cut = sorted(involved[:_MOST_CLASSES_IN_MATRIX]), len(involved) > _MOST_CLASSES_IN_MATRIX
    which = f"These are the {len(shown)} most confused of {len(involved):,} classes. " if is_cut else ""
    view = View(
        "Confusion matrix",
        f"{which}A row is the true class, and a column the model's answer. Click a cell to see its images.",
        is_matrix=True,
    )
    view.add("The most confident mistakes", labels != predictions, sureness, case)
    columns = [(names[label], label, predictions == label) for label in shown]
    columns += [("any other", -1, ~torch.isin(predictions, torch.tensor(shown)))] if is_cut else []
    view.header, counts = ["", *(name for name, *_ in columns)], labels.bincount(minlength=len(classes)).tolist()
    for label in shown:
        view.rows.append([Cell(names[label])])
        for name, predicted, is_predicted in columns:
            is_in = is_predicted & (labels == label)
            if predicted == label:
                cell = view.add(
                    f"{name}, answered rightly: the least sure first", is_in, -sureness, case, _MOST_RIGHT_IN_A_GROUP
                )
            else:
                cell = view.add(f"{names[label]}, taken for {name}", is_in, sureness, case)
            shade = math.sqrt(is_in.sum() / max(1, counts[label]))  # The root keeps rare mistakes visible.
            view.rows[-1].append(cell._replace(shade=shade, is_right=predicted == label))
    hits, named = (
        each.bincount(minlength=len(classes)).tolist() for each in (labels[labels == predictions], predictions)
    )
    worst_first = sorted((label for label in involved if counts[label]), key=lambda label: hits[label] / counts[label])
    view.by_class = [
        [
            Cell(names[label]),
            Cell(f"{counts[label]:,}"),
            _share(hits[label], counts[label]),
            _share(hits[label], named[label]),
        ]
        for label in worst_first[:_MOST_ROWS]
    ]
    return view


def _of_tags(task: MultiLabel, totals: Sums, tags: list[str]) -> View:
    ids, values, labels = totals["ids"], totals["probabilities"], totals["labels"]
    is_on, has = (values >= task.threshold) & ~labels.isnan(), labels == 1
    is_wrong, names = is_on != has, list(map(readable, tags))
    errors = torch.where(has, 1 - values, values).mul_(is_wrong)

    def case(row: int, tag: int | None = None) -> Case:
        tag = int(errors[row].argmax()) if tag is None else tag
        truth = some_of([names[each] for each in has[row].nonzero().flatten().tolist()], 8) or "no tags"
        return Case(int(ids[row]), truth, f"{names[tag]} {values[row, tag]:.0%}", tags[tag])

    view = View(
        "Tags, the worst first",
        f"At a threshold of {task.threshold:g}. Click a number of mistakes to see its images.",
    )
    view.header = ["Tag", "Images", "Precision", "Recall", "Missed", "False alarms"]
    view.add("The most confident mistakes", is_wrong.any(1), errors.amax(1), case)
    for place, tag in enumerate(is_wrong.sum(0).argsort(descending=True, stable=True)[:_MOST_ROWS].tolist()):
        kinds = {"missed": is_wrong[:, tag] & has[:, tag], "false alarms": is_wrong[:, tag] & is_on[:, tag]}
        mistakes = [
            view.add(f"{names[tag]}: {kind}", is_in, errors[:, tag], partial(case, tag=tag))
            if place < _MOST_TAGS_WITH_IMAGES
            else Cell(f"{is_in.sum():,}")
            for kind, is_in in kinds.items()
        ]
        true, predicted, hits = (int(each.sum()) for each in (has[:, tag], is_on[:, tag], has[:, tag] & is_on[:, tag]))
        view.rows.append([Cell(names[tag]), Cell(f"{true:,}"), _share(hits, predicted), _share(hits, true), *mistakes])
    return view


def _of_numbers(totals: Sums, columns: list[str]) -> View:
    ids, values, labels = totals["ids"], totals["values"], totals["labels"]
    errors = values - labels
    relative = (errors.abs() / errors.square().nanmean(0).sqrt()).nan_to_num()  # Columns differ in their units.

    def case(row: int, column: int | None = None) -> Case:
        column = int(relative[row].argmax()) if column is None else column
        truth, answer = (f"{columns[column]} {each[row, column]:.6g}" for each in (labels, values))
        return Case(int(ids[row]), truth, answer, columns[column])

    view = View("Errors", "Click the number of answers that are too high or too low, to see the worst of them.")
    view.header = ["Column", "Mean absolute error", "Mean error", "Too high", "Too low"]
    view.add("The largest errors", relative.amax(1) > 0, relative.amax(1), case)
    for column, name in enumerate(columns[:_MOST_COLUMNS]):
        own = errors[:, column]
        sides = [
            view.add(f"{name}: too {side}", is_in, own.abs(), partial(case, column=column), _MOST_IN_A_GROUP // 3)
            for side, is_in in (("high", own > 0), ("low", own < 0))
        ]
        view.rows.append([Cell(name), Cell(f"{own.abs().nanmean():.4g}"), Cell(f"{own.nanmean():+.3g}"), *sides])
        if not own.isnan().all():
            view.scatters.append((name, torch.stack([labels[:, column], values[:, column]], 1)[~own.isnan()].numpy()))
    return view
