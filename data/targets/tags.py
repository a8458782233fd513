"""`DATA.MULTI_LABEL`: an image has any number of tags: in a cell, a list, one-hot columns or on a row each."""

import json
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.messages import indented

from ..sources.entries import as_opts, is_number
from ..sources.index import Index, stored_name
from ..sources.labels import ONE_HOT, ImageT, LabelFile, Place, Written, clean_label, note_odd_labels
from ..sources.source import Source
from .base import Label, PackedLabels, Target, as_python, partners
from .class_names import readable, warn_of_letter_case
from .flags import TAG_SEPARATORS, flagged_titles, is_bracketed, split_cell
from .one_class import OneClass


class Tags(Target):
    name = "tags"
    key = "MULTI_LABEL"
    stored_as = "multi-label logits"
    pack_entry = "tags"
    allows_blanks = lists_labels = True

    @property
    def for_class_maps(self) -> Target:
        return OneClass()

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, tuple[str, ...]]]:
        """One row for each image. How cells are split can only be told once all have been seen."""
        if file.is_shards:
            yield from ((place, image, _of_one_sample(written, file)) for place, image, written in rows)
            return
        images = _cells_by_image(rows, file)
        cells = {cell for _, written in images.values() for cell in written if isinstance(cell, str)}
        separators = _separators(cells, any(len(written) > 1 for _, written in images.values()), file)
        file.scan.found["tag separator"] = separators

        def tags_in(written: list[str | list[str]]) -> list[str]:
            return [
                tag for cell in written for tag in (split_cell(cell, separators) if isinstance(cell, str) else cell)
            ]

        are_vectors = _are_vectors(tags_in(written) for _, written in images.values())
        cleaned: dict[str, str] = {}
        for image, (place, written) in images.items():
            tags = [tag for tag in tags_in(written) if tag]
            if are_vectors:
                tags = [str(position) for position, flag in enumerate(tags) if ONE_HOT[flag]]
            try:
                cleaned |= {tag: _named(clean_label(tag), file.class_names) for tag in tags if tag not in cleaned}
            except ValueError as problem:
                raise file.error(place, f"{problem}. For no labels, leave the cell empty.") from None
            yield place, image, tuple(sorted({cleaned[tag] for tag in tags}))
        note_odd_labels(set(cleaned.values()), file)

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> tuple[int, ...]:
        """Class numbers are not taken: [0, 1] could be those or a vector."""
        values = as_python(label)
        if isinstance(values, list | tuple | set):
            if all(isinstance(value, str) for value in values):
                return tuple(sorted({OneClass().from_item(name, label_of) for name in values}))
            if len(values) == len(label_of) and all(value in (0, 1) for value in values):
                return tuple(place for place, value in enumerate(values) if value)
        raise ValueError(
            f"but DATA.MULTI_LABEL needs a list of class names, or a 0 or 1 for each of the {len(label_of)} classes."
        )

    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        if source.packed and self.pack_entry in source.packed:
            return list(source.packed[self.pack_entry])
        sets = _tag_sets(source.index)
        if not (tags := sorted({tag for of_group in sets for tag in of_group})):
            raise DataError(f"No image of {source.origin} has a label.")
        if all(len(of_group) == 1 for of_group in sets):
            log.warning(
                f"Every image of {source.origin} has exactly one label. If they should have several, list them in a "
                "table, and check DATA.TABLE.TAG_SEPARATOR. Copies of a file in several folders count as different "
                "images."
            )
        warn_of_letter_case(tags, source)
        return sorted(tags, key=int) if all(map(is_number, tags)) else tags

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[tuple[int, ...]]:
        label_of, sets = {name: label for label, name in enumerate(classes)}, _tag_sets(source.index)
        if unknown := sorted({tag for of_group in sets for tag in of_group} - label_of.keys()):
            raise DataError(
                f"{source.origin} has {len(unknown)} labels that training lacks: {', '.join(unknown[:5])}. The model's "
                f"begin with {', '.join(classes[:3])}. Rename or remove the others."
            )
        return [tuple(sorted({label_of[tag] for tag in of_group})) for of_group in sets]

    def classes_in(self, label: Label) -> tuple[int, ...]:
        return tuple(label)

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        sets = [stored_name(tuple(sorted(classes[tag] for tag in tags))) for tags in labels]
        return PackedLabels(sets, range(len(sets)), {"format_version": 2, self.pack_entry: classes})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        return {"json": json.dumps({"labels": sorted(classes[tag] for tag in label)})}

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        present = np.zeros((len(labels), num_classes), bool)
        for row, tags in zip(present, labels, strict=True):
            row[list(tags)] = True
        return present

    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        """As in timm, smoothing moves each target towards a half."""
        targets = labels.float()
        if mix_weights is not None:
            targets = partners(targets).lerp(targets, mix_weights[:, None])
        return targets * (1 - smoothing) + smoothing / 2, 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        tags = ", ".join(readable(classes[label]) for label in batch.labels[slot].nonzero().flatten().tolist())
        share = "" if batch.mix_weights is None else f"{float(batch.mix_weights[slot]):.0%} "
        return textwrap.fill(share + (tags or "(no labels)"), 32, max_lines=2)


def _tag_sets(index: Index) -> list[list[str]]:
    """Those of each group. The name of a class's folder may list several too."""
    lists = (re.split(f"[{TAG_SEPARATORS}]", group) if isinstance(group, str) else group for group in index.groups)
    return [[tag for part in parts if (tag := part.strip())] for parts in lists]


def _of_one_sample(written: Written, file: LabelFile) -> tuple[str, ...]:
    """In shards, each label is judged alone and taken as it is written."""
    if isinstance(written, str):
        tags = list(filter(None, split_cell(written, _given_separator(file) if file.tag_separator else TAG_SEPARATORS)))
    elif isinstance(written, tuple):
        tags = flagged_titles(written, file)
    elif len(set(written)) < len(written) and ONE_HOT.keys() >= set(written):  # A 0 or 1 for each class.
        tags = [str(place) for place, flag in enumerate(written) if ONE_HOT[flag]]
    else:
        tags = written
    return tuple(sorted(set(tags)))


def _cells_by_image(
    rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
) -> dict[ImageT, tuple[Place, list[str | list[str]]]]:
    images: dict[ImageT, tuple[Place, list[str | list[str]]]] = {}
    for place, image, written in rows:
        try:
            cell = flagged_titles(written, file) if isinstance(written, tuple) else written
        except ValueError as problem:
            raise file.error(place, f"{problem}. Correct or remove it.") from None
        if cell not in (cells := images.setdefault(image, (place, []))[1]):
            cells.append(cell)
    return images


def _given_separator(file: LabelFile) -> str:
    return {"space": " ", "none": ""}.get(file.tag_separator.lower(), file.tag_separator)


def _separators(cells: set[str], a_row_a_label: bool, file: LabelFile) -> str:
    if file.tag_separator:
        return _given_separator(file)
    cells = {cell for cell in cells if not is_bracketed(cell)}
    if (earlier := file.earlier.get("tag separator")) and any(earlier in cell for cell in cells):
        return str(earlier)
    used = [separator for separator in TAG_SEPARATORS if any(separator in cell for cell in cells)]
    if len(used) == 1 and not a_row_a_label:
        return used[0]
    if not used and (a_row_a_label or not any(" " in cell for cell in cells)):
        return ""
    if not used and _spaces_separate(cells):
        file.scan.note(f"{file.origin}: taking spaces to separate labels. See DATA.TABLE.TAG_SEPARATOR.", logging.INFO)
        return " "
    readings = indented(as_opts("DATA.TABLE.TAG_SEPARATOR", name) for name in (*(used or ["space"]), "none"))
    raise DataError(f"{file.origin}: it is not clear what separates the labels in a cell. Choose one:{readings}")


def _named(tag: str, names: dict[str, str] | None) -> str:
    if names is not None and tag not in names:
        raise ValueError(f"DATA.TABLE.CLASS_NAMES has no name for the class {tag}")
    return names[tag] if names else tag


def _are_vectors(lists: Iterator[list[str]]) -> bool:
    """A 0 or 1 for each class. A list of the classes 0 and 1 would vary in length, and repeat neither."""
    lengths, repeats = set(), False
    for tags in lists:
        if not ONE_HOT.keys() >= set(tags):
            return False
        lengths.add(len(tags))
        repeats = repeats or len(set(tags)) < len(tags) or tags == ["1", "0"]
    return len(lengths) == 1 and repeats


def _spaces_separate(cells: set[str]) -> bool:
    """They do if most of the words recur in other company. Those of "big cat" would not."""
    uses = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    return all(map(is_number, words)) or sum(uses[word] > 1 for word in words) > 0.75 * len(words)
