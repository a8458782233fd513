"""The usual target: each image has one class."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.utils.log import log

from ..sources.labels import ImageT, LabelFile, Place, Written, clean_label, note_odd_labels
from ..sources.source import Source
from .base import UNLABELLED, Label, Target, partners
from .class_names import class_list, imagenet_wnids, labels_in, readable, validates_in_1k
from .flags import TAG_SEPARATORS, flagged_titles
from .measurements import check_for_measurements


class OneClass(Target):
    name = "classes"

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, str]]:
        cleaned: dict[str, str] = {}
        for place, image, written in rows:
            try:
                text = written if isinstance(written, str) else _only_label(written, file)
                if (label := cleaned.get(text)) is None:
                    label = cleaned[text] = clean_label(text) if file.rules.cleans_labels or not text else text
            except ValueError as problem:
                raise file.error(place, f"{problem}. Correct or remove it.") from None
            yield place, image, label
        note_odd_labels(set(cleaned.values()), file)

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> int:
        try:
            number = label_of[label] if isinstance(label, str) else operator.index(label)
        except (KeyError, TypeError):
            number = -1
        if not 0 <= number < len(label_of):
            raise ValueError(
                f"which is not among {len(label_of)} classes. Pass build_loader `classes`, or set MODEL.NUM_CLASSES. "
                "A vector needs DATA.MULTI_LABEL, and a measurement DATA.REGRESSION."
            )
        return number

    def check(self, source: Source, config: CfgNode, is_training: bool) -> None:
        if is_training:
            check_for_measurements(source, config)
        _warn_of_lists(source)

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
            targets.scatter_add_(1, classes[:, None], weights[:, None] * (1 - smoothing))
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


def _only_label(written: list[str] | tuple[str, ...], file: LabelFile) -> str:
    labels = flagged_titles(written, file) if isinstance(written, tuple) else written
    if len(labels) > 1:
        raise ValueError(f"it has {len(labels)} labels, which needs DATA.MULTI_LABEL or DATA.REGRESSION")
    return "".join(labels)


def _warn_of_lists(source: Source) -> None:
    """A list of tags would otherwise train as a class of its own."""
    for separators in (TAG_SEPARATORS, " "):
        parts = {name: {part.strip(" '\"[]") for part in re.split(f"[{separators}]", name)} for name in source.classes}
        uses = Counter(part for of_name in parts.values() for part in of_name)
        lists = [name for name, of_name in parts.items() if len(of_name) > 1]
        # "Washington, D.C." is one name. But the parts of a list are found in other labels too.
        recurring = any if separators != " " else all
        lists = [name for name in lists if recurring(uses[part] > 1 for part in parts[name])]
        if lists and (separators != " " or 2 * len(lists) >= len(parts)):
            log.warning(
                f"{source.origin} has labels that look like lists of tags, such as {lists[0]!r}. Each trains as a "
                "class of its own. If an image can have several labels, set DATA.MULTI_LABEL."
            )
            return
