"""`DATA.MULTI_LABEL`: an image has any number of tags: in a cell, a list, one-hot columns or on a row each."""

import json
import logging
import re
import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitkiln.data.labels.base import Label, PackedLabels, Target, as_python, mix_rows
from vitkiln.data.labels.class_names import check_spellings, class_named, readable
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.parser import TAG_SEPARATORS, LabelParser, is_bracketed, parse_item_label, split_cell
from vitkiln.data.sources.entries import UNSURE, Doubt, as_opts, is_number, some_of
from vitkiln.data.sources.index import Index, stored_name
from vitkiln.data.sources.labels import ImageT, LabelFile, LabelRows, Place, RawRows, clean_label, parse_score
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log


class Tags(Target):
    """A label is a sorted tuple of the tags' indices. A tag that is not to count is there as `~index`."""

    name = "tags"
    key = "MULTI_LABEL"
    stored_as = "multi-label logits"
    pack_entry = "tags"
    allows_blanks = lists_labels = True

    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, tuple[str, ...]]:
        """Parse the tags, and join an image's rows into one."""
        parser = LabelParser(rows, file)
        split = partial(split_cell, separators=choose_separators(parser.texts, parser.has_row_per_label, file))
        clean = cache(lambda tag: cleaned_tag(tag, file.class_names))
        images: dict[ImageT, tuple[Place, set[str]]] = {}
        for place, image, tags in parser.parse(split, self.meaning, multi_label=True):
            try:
                images.setdefault(image, (place, set()))[1].update(clean(tag) for tag in tags if tag)
            except ValueError as problem:
                raise file.error(place, f"{problem}. For no labels, leave the cell empty.") from None
        for image, (place, own) in images.items():
            yield place, image, tuple(sorted(own - {UNSURE + tag for tag in own}))  # A sure row beats an unsure one.

    def find_classes(self, source: Source, dataset: str) -> list[str]:
        if source.packed and self.pack_entry in source.packed:
            return list(source.packed[self.pack_entry])
        groups = _tags_of_groups(source.index)
        if not (tags := _all_tags(groups)):
            raise DataError(f"No image of {source.origin} has a label.")
        if all(len(group) == 1 for group in groups):
            log.warning(
                f"Every image of {source.origin} has exactly one label. If they should have several, list them in a "
                "table, and check DATA.TABLE.TAG_SEPARATOR. Copies of a file in several folders count as different "
                "images."
            )
        return sorted(tags, key=int) if all(map(is_number, tags)) else tags

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[tuple[int, ...]]:
        label_of, groups = {name: label for label, name in enumerate(classes)}, _tags_of_groups(source.index)
        if unknown := [tag for tag in _all_tags(groups) if tag not in label_of]:
            raise DataError(
                f"{source.origin} has {len(unknown)} labels that training lacks: {some_of(unknown)}. The model's "
                f"begin with {', '.join(classes[:3])}. Rename or remove the others."
            )
        return [_as_label(group, label_of) for group in groups]

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> tuple[int, ...]:
        """Parse names or a vector. Class numbers are not taken: [0, 1] could be those or a vector."""
        try:
            if not isinstance(label := as_python(label), str | Mapping | list | tuple | set):
                raise ValueError("it is a single value")
            return _as_label(parse_item_label(label, label_of, self.meaning, multi_label=True), label_of)
        except ValueError as problem:
            raise ValueError(
                f"but {problem}. DATA.MULTI_LABEL needs a list of class names, or a 0 or 1 for each of the "
                f"{len(label_of)} classes."
            ) from None

    def from_text(self, text: str, classes: Sequence[str]) -> tuple[int, ...]:
        """Parse tags with `|` between them, or `[]` for none."""
        tags = [] if text == "[]" else [text] if text in classes else text.split("|")
        return tuple(sorted({class_named(tag.strip(), classes) for tag in tags}))

    def targets(self, labels: Tensor, mix: Tensor | None, num_classes: int, smoothing: float) -> tuple[Tensor, float]:
        """Return the multi-hot targets. As in timm, smoothing moves each towards a half."""
        targets = labels.float() if mix is None else mix_rows(labels.float(), mix)
        return targets * (1 - smoothing) + smoothing / 2, 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        tags = ", ".join(readable(classes[label]) for label in (batch.labels[slot] == 1).nonzero().flatten().tolist())
        share = "" if batch.mix_weights is None else f"{float(batch.mix_weights[slot]):.0%} "
        return textwrap.fill(share + (tags or "(no labels)"), 32, max_lines=2)

    @property
    def for_class_maps(self) -> Target:
        return OneClass()

    def check_labels(self, source: Source) -> Iterator[Doubt]:
        return check_spellings(_all_tags(_tags_of_groups(source.index)), source)

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        return [*labels, tuple(range(-num_classes, 0))]  # None of its tags counts.

    def classes_in(self, label: Label) -> tuple[int, ...]:
        return tuple(tag for tag in label if tag >= 0)

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        names = [sorted(classes[tag] if tag >= 0 else UNSURE + classes[~tag] for tag in tags) for tags in labels]
        version = 3 if any(map(_unsure_tags, labels)) else 2
        groups = [stored_name(tuple(group)) for group in names]
        return PackedLabels(groups, range(len(groups)), {"format_version": version, self.pack_entry: classes})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        record = {"labels": sorted(classes[tag] for tag in self.classes_in(label))}
        if unsure := _unsure_tags(label):
            record["unsure"] = sorted(classes[tag] for tag in unsure)
        return {"json": json.dumps(record)}

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        """Return booleans, unless some tag is not to count. Then they are floats, and that one is NaN."""
        has_unsure = any(min(tags, default=0) < 0 for tags in labels)
        present = np.zeros((len(labels), num_classes), np.float32 if has_unsure else bool)
        for row, tags in zip(present, labels, strict=True):
            row[list(self.classes_in(tags))] = True
            if has_unsure:
                row[_unsure_tags(tags)] = np.nan
        return present


def choose_separators(cells: Collection[str], has_row_per_label: bool, file: LabelFile) -> str:
    """Return the character between the tags in a cell, or "" for none, and record it in the schema."""
    if file.tag_separator:
        separator = given_separator(file)
    else:
        separator = _find_separator({cell for cell in cells if not is_bracketed(cell)}, has_row_per_label, file)
    file.scan.schema["tag separator"] = separator
    return separator


def given_separator(file: LabelFile) -> str:
    """Return the characters that `DATA.TABLE.TAG_SEPARATOR` stands for."""
    return {"space": " ", "none": ""}.get(file.tag_separator.lower(), file.tag_separator)


def _find_separator(cells: set[str], has_row_per_label: bool, file: LabelFile) -> str:
    saved = file.saved_schema.get("tag separator")
    used = [separator for separator in TAG_SEPARATORS if any(separator in cell for cell in cells)]
    if not used and any(" " in cell for cell in cells):
        used = [" "]
    if saved in used:
        return str(saved)
    # If the tags are separated otherwise, by rows or in the rest of the data, a space belongs to a tag.
    if not used or (used == [" "] and (has_row_per_label or saved is not None)):
        return ""
    if used == [" "] and _words_are_tags(cells):
        file.scan.note(f"{file.origin}: taking spaces to separate labels. See DATA.TABLE.TAG_SEPARATOR.", logging.INFO)
        return " "
    if len(used) == 1 and used != [" "] and not has_row_per_label:
        return used[0]
    options = indented(as_opts("DATA.TABLE.TAG_SEPARATOR", name.strip() or "space") for name in (*used, "none"))
    raise DataError(f"{file.origin}: it is not clear what separates the labels in a cell. Choose one:{options}")


def _words_are_tags(cells: set[str]) -> bool:
    """Return whether the words are numbers, or mostly recur in other company. Those of "big cat" would not."""
    uses = Counter(word for cell in cells for word in set(cell.split()))
    words = {word for cell in cells if " " in cell for word in cell.split()}
    return None not in map(parse_score, words) or sum(uses[word] > 1 for word in words) > 0.75 * len(words)


def cleaned_tag(written: str, class_names: dict[str, str] | None) -> str:
    """Return a tag's plain spelling or, with `class_names`, its name. An unsure tag keeps its mark."""
    tag = clean_label(written)
    if class_names is not None:
        if tag not in class_names:
            raise ValueError(f"DATA.TABLE.CLASS_NAMES has no name for the class {tag}")
        tag = class_names[tag]
    return UNSURE + tag if written.startswith(UNSURE) else tag


def _tags_of_groups(index: Index) -> list[list[str]]:
    groups = []
    for group in index.groups:
        # The name of a class's folder may list several tags too.
        tags = map(str.strip, re.split(f"[{TAG_SEPARATORS}]", group)) if isinstance(group, str) else group
        groups.append([tag for tag in tags if tag])
    return groups


def _all_tags(groups: list[list[str]]) -> list[str]:
    return sorted({tag.removeprefix(UNSURE) for tags in groups for tag in tags})


def _as_label(tags: Iterable[str], label_of: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sorted({~label_of[tag[1:]] if tag.startswith(UNSURE) else label_of[tag] for tag in tags}))


def _unsure_tags(label: Label) -> list[int]:
    return [~tag for tag in label if tag < 0]
