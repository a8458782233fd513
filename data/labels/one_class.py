"""The usual target: each image has one class."""

import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from yacs.config import CfgNode

from vitkiln.data.labels.base import UNLABELLED, Label, Target, as_python, partners
from vitkiln.data.labels.class_names import (
    all_in_imagenet,
    check_numbered_classes,
    check_spellings,
    class_list,
    has_typed_labels,
    imagenet_wnids,
    labels_in,
    readable,
)
from vitkiln.data.labels.numbers import is_numeric
from vitkiln.data.labels.parser import (
    TAG_SEPARATORS,
    LabelParser,
    Scores,
    is_bracketed,
    parse_bracketed,
    parse_item_label,
    unwrap,
)
from vitkiln.data.sources.entries import UNSURE, WNID, Doubt, as_opts, is_number, words_of
from vitkiln.data.sources.labels import ImageT, LabelFile, LabelRows, RawRows, Written, clean_label, parse_score
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.formats import SAMPLE_ROWS
from vitkiln.utils.errors import indented
from vitkiln.utils.log import log

# The start of a list or an object, or numbers in parentheses. A class may still be called `[other]` or `(none)`.
_STRUCTURED = re.compile(
    r"""(array\(|tensor\()?[\[{]\s*([\[{'"\]\d-]|np\.|(?i:true|false)\b)"""
    r"|([atn]\w*\.\w+|tensor|array)\([-\d.]+[,)]|\([-\d.]+(,\s*[-\d.]+)+\)$"
)
_FEWEST_MEASUREMENTS = 8  # Fewer distinct numbers may well be grades, such as 1.5 and 2.5.
_MEASUREMENT_WORDS = {"age", "year", "years", "months", "price", "weight", "mass", "height", "length", "size", "count",
                      "score", "angle", "distance", "speed", "temperature", "bmi", "yield"}  # fmt: skip


@dataclass(frozen=True)
class OneClass(Target):
    """A label is the index of a class."""

    name = "classes"

    compact: bool = field(default=False, compare=False, repr=False)  # `DATA.COMPACT_LABELS`
    may_be_numbers: bool = field(default=True, compare=False, repr=False)  # Until `DATA.REGRESSION` is set to false.

    @classmethod
    def from_config(cls, config: CfgNode) -> Self:
        target = super().from_config(config)
        return replace(target, compact=config.DATA.COMPACT_LABELS, may_be_numbers=config.DATA.REGRESSION is None)

    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, str]:
        """Stream plain labels, since there may be millions. Only vectors must all be seen first."""
        rows = iter(rows)
        first_rows = list(itertools.islice(rows, SAMPLE_ROWS))
        rows, sample = itertools.chain(first_rows, rows), [raw for *_, raw in first_rows]
        split = partial(_split_vector, has_comma_pairs="0,1" in sample and "1,0" in sample)
        vectors = sum(_is_structured(raw) or (isinstance(raw, str) and len(split(raw)) > 1) for raw in sample)
        if 2 * vectors > len(sample):
            parsed = LabelParser(rows, file).parse(split, self.meaning, multi_label=False)
            rows = (row for row in parsed if row[2] != [UNSURE])

        known: dict[Any, str] = {}
        for place, image, raw in rows:
            key = raw if isinstance(raw, str) else tuple(raw)
            if key not in known:
                try:
                    known[key] = clean_label(_only_label(raw))
                except ValueError as problem:
                    raise file.error(place, f"{problem}. Correct or remove it.") from None
            yield place, image, known[key]

    def find_classes(self, source: Source, dataset: str) -> list[str]:
        classes = class_list(source, dataset, self.compact)
        if len(classes) == 1:
            log.warning("%s is the only class. If its images are not of one kind, the data has no labels.", classes[0])
        return classes

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        return labels_in(classes, source, train)

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> int:
        """Parse an index, such as 1, 1.0 or [1], a class's name, or a one-hot vector."""
        label, number = as_python(label), -1
        if isinstance(label, list) and len(label) == 1:
            label = label[0]
        if isinstance(label, float | np.floating | np.bool_):
            number = int(label) if float(label).is_integer() else -1
        elif hasattr(label, "__index__") and np.ndim(label) == 0:
            number = operator.index(label)
        else:
            with suppress(ValueError, TypeError, KeyError):
                (name,) = parse_item_label(label, label_of, self.meaning, multi_label=False)
                number = label_of[name]
        if not 0 <= number < len(label_of):
            raise ValueError(
                f"which is not among {len(label_of)} classes. Pass build_loader `classes`, or set MODEL.NUM_CLASSES. "
                "Several labels need DATA.MULTI_LABEL, and a measurement DATA.REGRESSION."
            )
        return number

    def targets(self, labels: Tensor, mix: Tensor | None, num_classes: int, smoothing: float) -> tuple[Tensor, float]:
        if mix is None:
            return labels, smoothing
        targets = torch.full((len(labels), num_classes), smoothing / num_classes, device=labels.device)
        for classes, weights in ((labels, mix), (partners(labels), 1 - mix)):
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

    def check_labels(self, source: Source) -> Iterator[Doubt]:
        if self.may_be_numbers:
            yield from _check_measurements(source)
        yield from _check_tag_lists(source)
        yield from check_spellings(source.classes, source)

    def doubts_in(self, classes: Sequence[str], source: Source, train: Source | None) -> Iterator[Doubt]:
        return check_numbered_classes(classes, source, train)

    def validation_classes(self, classes: list[str], val: Source, dataset: str) -> list[str]:
        """Return ImageNet-1k's classes for a model of a larger ImageNet, if `val` has their wnids or indices."""
        if (dataset == "imagenet22k" or len(classes) > 1000) and WNID.fullmatch(classes[0]):
            has_indices = all(is_number(name) and int(name) < 1000 for name in val.classes)
            if has_indices or all_in_imagenet(val.classes):
                return list(imagenet_wnids())
        return classes

    def classes_in(self, label: Label) -> tuple[int, ...]:
        return () if label == UNLABELLED else (label,)

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        return {} if label == UNLABELLED else {"cls": str(label)}

    def lacks_label(self, label: Label) -> bool:
        return bool(label == UNLABELLED)


def _is_structured(raw: Written) -> bool:
    return bool(_STRUCTURED.match(raw)) if isinstance(raw, str) else len(raw) > 1 or "{" in str(raw)


def _split_vector(cell: str, has_comma_pairs: bool) -> list[str]:
    """Split a cell of several numbers, and leave any other whole. `1,0` is one number, unless `0,1` is there too."""
    items = re.split(r"[,;|]\s*|\s+", cell)
    values = set(map(parse_score, items))
    is_pair = len(items) == 2 and values == {0, 1} and ("," not in cell or has_comma_pairs)
    return items if None not in values and (len(items) > 2 or is_pair) else [cell]


def _only_label(raw: Written) -> str:
    labels: Any = raw
    if isinstance(raw, str):
        if not _is_structured(raw):
            return raw
        cell = unwrap(raw)
        labels = parse_bracketed(cell) if is_bracketed(cell) else [cell]
    if isinstance(labels, Scores):
        raise ValueError("it has an object of flags, unlike the first rows")
    if len(set(labels)) > 1:
        raise ValueError(f"it has {len(set(labels))} labels, which needs DATA.MULTI_LABEL or DATA.REGRESSION")
    return "".join(set(labels))


def _check_tag_lists(source: Source) -> Iterator[Doubt]:
    """Yield a doubt if classes look like lists of tags, each of which would train as a class of its own."""
    lists = _find_tag_lists(source.classes, TAG_SEPARATORS)
    if not lists and has_typed_labels(source):
        lists = _find_tag_lists(source.classes, " ")
    if lists:
        yield Doubt(
            "tag_lists",
            f"{source.origin} has labels that look like lists of tags, such as {lists[0]!r}. Each would be a class "
            f"of its own. If an image can have several labels, add:{indented([as_opts('DATA.MULTI_LABEL', 'true')])}",
        )


def _find_tag_lists(classes: list[str], separators: str) -> list[str]:
    """Return the names whose parts recur in others, or are classes themselves. "Paris, France" is one name."""
    parts = {name: {part.strip(" '\"[]") for part in re.split(f"[{separators}]", name)} for name in classes}
    uses = Counter(part for of_name in parts.values() for part in of_name)
    lists = [name for name in classes if len(parts[name]) > 1]
    recurring = [name for name in lists if all(uses[part] > 1 for part in parts[name])]
    with_a_class = [name for name in lists if any(part in parts for part in parts[name])]
    if separators != " ":
        return recurring + with_a_class
    # Many names have spaces, so those take both signs.
    return recurring if with_a_class and 2 * len(recurring) >= len(lists) > 1 else []


def _check_measurements(source: Source) -> Iterator[Doubt]:
    """Yield a doubt if classes look like measurements, each value of which would train as a class of its own."""
    classes = source.classes
    numeric = [name for name in classes if is_numeric(name)]
    if len(numeric) < max(_FEWEST_MEASUREMENTS, 0.9 * len(classes)):
        return
    are_fractions = 3 * sum(not is_number(name.removeprefix("-")) for name in numeric) > len(numeric)
    mostly_differ = 2 * len(classes) > len(source)
    title = words_of(" ".join(source.schema.get("label columns", ())))
    is_titled_so = bool(title & _MEASUREMENT_WORDS) and not title & {"class", "group", "id"}
    if "table" in source.schema:
        are_measurements = are_fractions or mostly_differ or is_titled_so
    else:
        are_measurements = are_fractions and mostly_differ
    if are_measurements:
        options = [
            f"{as_opts('DATA.REGRESSION', 'true')}    (predict them as numbers, as regression.yaml does)",
            f"{as_opts('DATA.REGRESSION', 'false')}    (they are classes)",
        ]
        yield Doubt(
            "",
            f"The labels in {source.origin} look like measurements: {len(classes)} different values on {len(source)} "
            f"images, such as {', '.join(numeric[:3])}. Choose one:{indented(options)}",
        )
