"""The usual target: each image has one class."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.data.labels.base import UNLABELLED, Label, Target, as_python, partners
from vitkiln.data.labels.cells import TAG_SEPARATORS, Scores, is_bracketed, is_numeric, parse_bracketed, unwrapped
from vitkiln.data.labels.class_names import (
    class_list,
    doubt_numbered_classes,
    doubt_spellings,
    has_written_labels,
    imagenet_wnids,
    labels_in,
    readable,
    validates_in_1k,
)
from vitkiln.data.labels.flags import parse_score
from vitkiln.data.labels.label_lists import Split, names_in_item, read_lists
from vitkiln.data.sources.entries import UNSURE, Doubt, as_opts, is_number, words_of
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written, clean_label
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.formats import HEAD_ROWS
from vitkiln.utils.errors import indented
from vitkiln.utils.log import log

_LEAST_CLASSES = 8  # Fewer may well be grades, such as 1.5 and 2.5.
_MEASURES = {"age", "year", "years", "months", "price", "weight", "mass", "height", "length", "size", "count", "score",
             "angle", "distance", "speed", "temperature", "bmi", "yield"}  # fmt: skip


class OneClass(Target):
    name = "classes"

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, str]]:
        """Plain labels are streamed, since there may be millions. Only vectors must all be seen first."""
        cleaned: dict[str, str] = {}
        head = list(itertools.islice(rows := iter(rows), HEAD_ROWS))
        rows = itertools.chain(head, rows)
        if split := _split_for_vectors([written for *_, written in head]):
            lists = read_lists(rows, file, self.meaning, lambda *_: split, several=False)
            rows = (row for row in lists if row[2] != [UNSURE])
        for place, image, written in rows:
            try:
                text = written
                if not isinstance(text, str) or (text not in cleaned and _is_structured(text)):
                    text = _only_label(written)
                if (label := cleaned.get(text)) is None:
                    label = cleaned[text] = clean_label(text)
            except ValueError as problem:
                raise file.error(place, f"{problem}. Correct or remove it.") from None
            yield place, image, label

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> int:
        try:
            number = operator.index(label) if np.ndim(label) == 0 and hasattr(label, "__index__") else -1
        except TypeError:  # A tensor of floats.
            number = -1
        if number < 0:
            number = self._spelt_otherwise(as_python(label), label_of)
        if not 0 <= number < len(label_of):
            raise ValueError(
                f"which is not among {len(label_of)} classes. Pass build_loader `classes`, or set MODEL.NUM_CLASSES. "
                "Several labels need DATA.MULTI_LABEL, and a measurement DATA.REGRESSION."
            )
        return number

    def _spelt_otherwise(self, label: Any, label_of: Mapping[str, int]) -> int:
        """A name, 1.0 or a one-hot vector. -1 if it is not one class."""
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        if isinstance(label, int | float | np.number | np.bool_):
            return int(label) if float(label).is_integer() else -1
        try:
            names = names_in_item(label, label_of, self.meaning, several=False)
        except (ValueError, TypeError):
            return -1
        return label_of.get(names[0], -1) if len(names) == 1 else -1

    def doubts(self, source: Source, data: CfgNode) -> Iterator[Doubt]:
        if data.REGRESSION is None:
            yield from _doubt_measurements(source)
        yield from _doubt_lists(source)
        yield from doubt_spellings(source.classes, source)

    def doubts_in(self, classes: Sequence[str], source: Source, train: Source | None) -> Iterator[Doubt]:
        return doubt_numbered_classes(classes, source, train)

    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        classes = class_list(source, dataset, data.COMPACT_LABELS)
        if len(classes) == 1:
            log.warning("%s is the only class. If its images are not of one kind, the data has no labels.", classes[0])
        return classes

    def validation_classes(self, classes: list[str], val: Source, dataset: str) -> list[str]:
        """A model of a larger ImageNet is validated in ImageNet-1k's classes."""
        return list(imagenet_wnids()) if validates_in_1k(classes, val, dataset) else classes

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        return labels_in(classes, source, train)

    def classes_in(self, label: Label) -> tuple[int, ...]:
        return () if label == UNLABELLED else (label,)

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        return {} if label == UNLABELLED else {"cls": str(label)}

    def lacks_label(self, label: Label) -> bool:
        return bool(label == UNLABELLED)

    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        if mix_weights is None:
            return labels, smoothing
        targets = torch.full((len(labels), num_classes), smoothing / num_classes, device=labels.device)
        for classes, weights in ((labels, mix_weights), (partners(labels), 1 - mix_weights)):
            targets.scatter_add_(1, classes[:, None].clamp(min=0), weights[:, None] * (1 - smoothing))
        return targets, 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        if batch.labels[slot] < 0:
            return "(a caption)"
        if batch.targets.ndim == 1:
            return readable(classes[int(batch.labels[slot])])[:30]
        target = batch.targets[slot].cpu()
        labels = {int(batch.labels[slot]), int(batch.labels[slot ^ 1])}
        floor = target.min() if len(classes) > len(labels) else 0  # What label smoothing gave every class.
        shares = {label: float((target[label] - floor) / (target - floor).sum()) for label in labels}
        ranked = sorted(shares.items(), key=lambda item: -item[1])
        return "\n".join(f"{share:.0%} {readable(classes[label])[:26]}" for label, share in ranked if share >= 0.005)


def _is_structured(cell: str) -> bool:
    """A class may be called `[other]` or `(none)`."""
    opening = r"""(array\(|tensor\()?[\[{]\s*([\[{'"\]\d-]|np\.|(?i:true|false)\b)"""
    number_in_parentheses = r"(\w+\.\w+|tensor|array)\([-\d.]+[,)]|\([-\d.]+(,\s*[-\d.]+)+\)$"
    return cell[:1] in "[{(atn" and bool(re.match(f"{opening}|{number_in_parentheses}", cell))


def _split_for_vectors(head: list[Written]) -> Split | None:
    """None if the first rows have plain labels. `1,0` is a number, unless `0,1` is there too."""

    def split(cell: str) -> list[str]:
        items = re.split(r"[,;|]\s*|\s+", cell)
        values = set(map(parse_score, items))
        is_pair = len(items) == 2 and values == {0, 1} and ("," not in cell or has_both_pairs)
        return items if None not in values and (len(items) > 2 or is_pair) else [cell]

    has_both_pairs = "0,1" in head and "1,0" in head
    has_several = [
        len(split(cell)) > 1 or _is_structured(cell) if isinstance(cell, str) else len(cell) > 1 or "{" in str(cell)
        for cell in head
    ]
    return split if 2 * sum(has_several) > len(head) else None


def _only_label(written: Written) -> str:
    if not isinstance(written, str):
        labels: list[str] | Scores = list(written)
    else:
        labels = parse_bracketed(cell) if is_bracketed(cell := unwrapped(written)) else [cell]
    if isinstance(labels, Scores):
        raise ValueError("it has an object of flags, unlike the first rows")
    labels = list(dict.fromkeys(labels))
    if len(labels) > 1:
        raise ValueError(f"it has {len(labels)} labels, which needs DATA.MULTI_LABEL or DATA.REGRESSION")
    return "".join(labels)


def _doubt_lists(source: Source) -> Iterator[Doubt]:
    """A list of tags would otherwise train as a class of its own."""
    classes = set(source.classes)
    for separators in (TAG_SEPARATORS, " ") if has_written_labels(source) else (TAG_SEPARATORS,):
        parts = {name: {part.strip(" '\"[]") for part in re.split(f"[{separators}]", name)} for name in source.classes}
        uses = Counter(part for of_name in parts.values() for part in of_name)
        # "Paris, France" is one name. But the parts of a list are found in other lists too, or as labels by themselves.
        lists = [name for name in parts if len(parts[name]) > 1]
        recurring = [name for name in lists if all(uses[part] > 1 for part in parts[name])]
        with_a_label = [name for name in lists if parts[name] & classes]
        if separators == " ":
            lists = recurring if with_a_label and 2 * len(recurring) >= len(lists) > 1 else []
        else:
            lists = recurring + with_a_label
        if lists:
            option = as_opts("DATA.MULTI_LABEL", "true")
            yield Doubt(
                "tag_lists",
                f"{source.origin} has labels that look like lists of tags, such as {lists[0]!r}. Each would be a class "
                f"of its own. If an image can have several labels, add:{indented([option])}",
            )
            return


def _doubt_measurements(source: Source) -> Iterator[Doubt]:
    """Each value would become a class of its own."""
    classes = source.classes
    numeric = [name for name in classes if is_numeric(name)]
    if len(numeric) < max(_LEAST_CLASSES, 0.9 * len(classes)):
        return
    are_fractions = 3 * sum(not is_number(name.removeprefix("-")) for name in numeric) > len(numeric)
    mostly_differ = 2 * len(classes) > len(source)
    title = words_of(" ".join(source.found.get("label columns", ())))
    is_titled_so = bool(title & _MEASURES) and not title & {"class", "group", "id"}
    if (are_fractions and mostly_differ) or (
        "table" in source.found and (are_fractions or mostly_differ or is_titled_so)
    ):
        options = [
            f"{as_opts('DATA.REGRESSION', 'true')}    (predict them as numbers, as regression.yaml does)",
            f"{as_opts('DATA.REGRESSION', 'false')}    (they are classes)",
        ]
        yield Doubt(
            "",
            f"The labels in {source.origin} look like measurements: {len(classes)} different values on {len(source)} "
            f"images, such as {', '.join(numeric[:3])}. Choose one:{indented(options)}",
        )
