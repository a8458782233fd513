"""`DATA.MULTI_LABEL`: an image has any number of tags: in a cell, a list, one-hot columns or on a row each."""

import json
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.labels.base import Label, PackedLabels, Target, as_python, mixed
from vitkiln.data.labels.cells import TAG_SEPARATORS, split_cell
from vitkiln.data.labels.class_names import doubt_spellings, readable
from vitkiln.data.labels.label_lists import Split, choose_separators, names_in_item, read_lists
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.entries import UNSURE, Doubt, is_number, some_of
from vitkiln.data.sources.index import Index, stored_name
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written, clean_label
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log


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
        """One row for each image. How cells are spelt can only be told once all have been seen."""

        def choose_split(cells: Collection[str], a_row_a_label: bool) -> Split:
            return partial(split_cell, separators=choose_separators(cells, a_row_a_label, file))

        lists = read_lists(rows, file, self.meaning, choose_split, several=True)
        cleaned: dict[str, str] = {}
        images: dict[ImageT, tuple[Place, set[str]]] = {}
        for place, image, tags in lists:
            try:
                cleaned |= {tag: cleaned_tag(tag, file.class_names) for tag in tags if tag and tag not in cleaned}
            except ValueError as problem:
                raise file.error(place, f"{problem}. For no labels, leave the cell empty.") from None
            images.setdefault(image, (place, set()))[1].update(cleaned[tag] for tag in tags if tag)
        for image, (place, own) in images.items():
            yield place, image, tuple(sorted(own - {UNSURE + tag for tag in own}))

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> tuple[int, ...]:
        """Class numbers are not taken: [0, 1] could be those or a vector."""
        try:
            if not isinstance(label := as_python(label), str | Mapping | list | tuple | set):
                raise ValueError("it is a single value")
            return _as_label(names_in_item(label, label_of, self.meaning, several=True), label_of)
        except ValueError as problem:
            raise ValueError(
                f"but {problem}. DATA.MULTI_LABEL needs a list of class names, or a 0 or 1 for each of the "
                f"{len(label_of)} classes."
            ) from None

    def doubts(self, source: Source, data: CfgNode) -> Iterator[Doubt]:
        return doubt_spellings(_all_tags(_tag_sets(source.index)), source)

    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        if source.packed and self.pack_entry in source.packed:
            return list(source.packed[self.pack_entry])
        sets = _tag_sets(source.index)
        if not (tags := _all_tags(sets)):
            raise DataError(f"No image of {source.origin} has a label.")
        if all(len(of_group) == 1 for of_group in sets):
            log.warning(
                f"Every image of {source.origin} has exactly one label. If they should have several, list them in a "
                "table, and check DATA.TABLE.TAG_SEPARATOR. Copies of a file in several folders count as different "
                "images."
            )
        return sorted(tags, key=int) if all(map(is_number, tags)) else tags

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[tuple[int, ...]]:
        label_of, sets = {name: label for label, name in enumerate(classes)}, _tag_sets(source.index)
        if unknown := [tag for tag in _all_tags(sets) if tag not in label_of]:
            raise DataError(
                f"{source.origin} has {len(unknown)} labels that training lacks: {some_of(unknown)}. The model's "
                f"begin with {', '.join(classes[:3])}. Rename or remove the others."
            )
        return [_as_label(of_group, label_of) for of_group in sets]

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        return [*labels, tuple(range(-num_classes, 0))]  # None of its tags counts.

    def classes_in(self, label: Label) -> tuple[int, ...]:
        return tuple(tag for tag in label if tag >= 0)

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        names = [sorted(classes[tag] if tag >= 0 else UNSURE + classes[~tag] for tag in tags) for tags in labels]
        version = 3 if any(tag < 0 for tags in labels for tag in tags) else 2
        sets = [stored_name(tuple(of_set)) for of_set in names]
        return PackedLabels(sets, range(len(sets)), {"format_version": version, self.pack_entry: classes})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        unsure = {"unsure": sorted(classes[~tag] for tag in label if tag < 0)} if min(label, default=0) < 0 else {}
        return {"json": json.dumps({"labels": sorted(classes[tag] for tag in self.classes_in(label)), **unsure})}

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        """Booleans, unless some tag is not to count. Then they are floats, and that one is NaN."""
        has_unsure = any(min(tags, default=0) < 0 for tags in labels)
        present = np.zeros((len(labels), num_classes), np.float32 if has_unsure else bool)
        for row, tags in zip(present, labels, strict=True):
            row[list(self.classes_in(tags))] = True
            if has_unsure:
                row[[~tag for tag in tags if tag < 0]] = np.nan
        return present

    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        """As in timm, smoothing moves each target towards a half."""
        targets = labels.float()
        if mix_weights is not None:
            targets = mixed(targets, mix_weights)
        return targets * (1 - smoothing) + smoothing / 2, 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        tags = ", ".join(readable(classes[label]) for label in (batch.labels[slot] == 1).nonzero().flatten().tolist())
        share = "" if batch.mix_weights is None else f"{float(batch.mix_weights[slot]):.0%} "
        return textwrap.fill(share + (tags or "(no labels)"), 32, max_lines=2)


def _tag_sets(index: Index) -> list[list[str]]:
    """Those of each group. The name of a class's folder may list several too."""
    lists = (_split_folder_name(group) if isinstance(group, str) else group for group in index.groups)
    return [list(filter(None, tags)) for tags in lists]


def _all_tags(sets: list[list[str]]) -> list[str]:
    return sorted({tag.removeprefix(UNSURE) for tags in sets for tag in tags})


def _split_folder_name(name: str) -> list[str]:
    return [part.strip() for part in re.split(f"[{TAG_SEPARATORS}]", name)]


def _as_label(tags: Iterable[str], label_of: Mapping[str, int]) -> tuple[int, ...]:
    """The indices of the tags. One that is not to count is given as `~index`."""
    return tuple(sorted({~label_of[tag[1:]] if tag.startswith(UNSURE) else label_of[tag] for tag in tags}))


def cleaned_tag(written: str, names: dict[str, str] | None) -> str:
    tag = clean_label(written)
    if names is not None and tag not in names:
        raise ValueError(f"DATA.TABLE.CLASS_NAMES has no name for the class {tag}")
    return UNSURE * written.startswith(UNSURE) + (names[tag] if names else tag)
