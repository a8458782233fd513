"""How earlier releases read labels. A run of theirs keeps one of these, and checks on its data then only warn."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.parser import TAG_SEPARATORS, FlagMeaning, split_cell
from vitkiln.data.labels.tags import Tags, choose_separators, cleaned_tag, given_separator
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written, clean_label, parse_score
from vitkiln.data.sources.layouts import Finder

Rows = Iterable[tuple[Place, ImageT, Written]]
_TRUE, _FALSE = {"1", "1.0", "True", "TRUE", "true"}, {"0", "0.0", "False", "FALSE", "false"}


def _flagged(flags: Iterable[str], titles: Iterable[object]) -> list[str]:
    return [str(title) for title, flag in zip(titles, flags, strict=False) if flag in _TRUE]


class _AsWritten(OneClass):
    def read(self, rows: Rows[ImageT], file: LabelFile) -> Iterator[tuple[Place, ImageT, str]]:
        for place, image, written in rows:
            yield place, image, "".join(_flagged(written, file.titles) if isinstance(written, tuple) else written)


class _WithoutVectors(_AsWritten):
    def read(self, rows: Rows[ImageT], file: LabelFile) -> Iterator[tuple[Place, ImageT, str]]:
        return ((place, image, clean_label(label)) for place, image, label in super().read(rows, file))


class _PlainTags(Tags):
    """Cells are vectors only if all are, and only of 0 and 1. In shards, each sample is judged alone."""

    def read(self, rows: Rows[ImageT], file: LabelFile) -> Iterator[tuple[Place, ImageT, tuple[str, ...]]]:
        images: dict[ImageT, tuple[Place, list[str | list[str]]]] = {}
        for place, image, written in rows:
            cell = _flagged(written, file.titles) if isinstance(written, tuple) else written
            if cell not in (cells := images.setdefault(image, (place, []))[1]):
                cells.append(cell)
        if file.is_shards:
            separators = given_separator(file) if file.tag_separator else TAG_SEPARATORS
        else:
            texts = {cell for _, cells in images.values() for cell in cells if isinstance(cell, str)}
            separators = choose_separators(texts, any(len(cells) > 1 for _, cells in images.values()), file)
        lists = [
            [tag for cell in cells for tag in (split_cell(cell, separators) if isinstance(cell, str) else cell)]
            for _, cells in images.values()
        ]
        are_flags = len(set(map(len, lists))) == 1 and all(set(tags) <= _TRUE | _FALSE for tags in lists)
        are_vectors = are_flags and any(len(set(tags)) < len(tags) or tags == ["1", "0"] for tags in lists)
        for (image, (place, cells)), tags in zip(images.items(), lists, strict=True):
            if file.is_shards:
                are_vectors = isinstance(cells[0], list) and len(set(tags)) < len(tags) and set(tags) <= _TRUE | _FALSE
            tags = _flagged(tags, range(len(tags))) if are_vectors else list(filter(None, tags))
            yield (
                place,
                image,
                tuple(sorted({tag if file.is_shards else cleaned_tag(tag, file.class_names) for tag in tags})),
            )


class _GuessedMeaning(FlagMeaning):
    """n/a means no, any score above 0 means yes, and the first class wins a tie."""

    def check_mix(self, values: Collection[str]) -> None:
        pass

    def _value(self, name: str, text: str) -> float:
        return 0 if math.isnan(parse_score(text) or 0) else super()._value(name, text)

    def _is_present(self, score: float) -> bool:
        return score > 0

    def _of_tie(self, names: list[str]) -> list[str]:
        return names[:1]


class _NumbersByPlace(Numbers):
    """Columns without titles are called 0, 1, 2 and so on."""

    def read(self, rows: Rows[ImageT], file: LabelFile) -> Iterator[tuple[Place, ImageT, list[float]]]:
        rows = list(rows)
        if not file.has_titles and len(file.titles) > 1:
            file.titles = file.scan.schema["label columns"] = list(map(str, range(len(file.titles))))
        return super().read(rows, file)


def _guessing(finder: Finder) -> Finder:
    target: Any = finder.target
    meaning = _GuessedMeaning(target.meaning.uncertain, target.meaning.min_score)
    target = _NumbersByPlace() if isinstance(target, Numbers) else replace(target, meaning=meaning)
    return replace(finder, target=target, joins_lines=False)


def _unchecked(finder: Finder, one_class: OneClass, *unused_columns: str) -> Finder:
    targets: dict[type, Any] = {OneClass: one_class, Tags: _PlainTags()}
    keys = {**finder.table_keys, **dict.fromkeys(unused_columns, "none")}
    target = targets.get(type(finder.target), finder.target)
    return _guessing(replace(finder, target=target, table_keys=keys, checks_tables=False))


LATEST = "labels of version 3"
LABEL_RULES: dict[str, Callable[[Finder], Finder]] = {
    LATEST: _guessing,
    "labels of version 1": lambda finder: _unchecked(finder, _AsWritten(), "SCORE_COLUMN", "SPLIT_COLUMN"),
    "folders of version 1": lambda finder: replace(finder, layout="folder"),
    "labels of version 2": lambda finder: _unchecked(finder, _WithoutVectors(), "SCORE_COLUMN"),
}
