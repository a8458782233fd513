"""`DATA.CORRECTIONS`: a CSV file that gives some images other labels, or leaves them out.

It is applied after the splits are drawn, so no image changes sides. The data itself stays as it is.
"""

import copy
import csv
import hashlib
import io
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vitkiln.data.datasets.images import CORRECTED, ImageDataset
from vitkiln.data.labels.base import Label, as_python
from vitkiln.data.sources.entries import FILE, Listing, canonical
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.splits.finding import find_test, find_train, find_val
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path, storage_of
from vitkiln.utils.tables import without_guard

MAX_BYTES = 1 << 27
_MOST_LINES_ABOVE_HEADER = 20
_NOT_AUDITS_LIST = (
    "it is audit's labels.csv, in which an empty label does not mean to leave the image out. Copy the rows to correct "
    "into a file with only name and label"
)


class Correction(NamedTuple):
    line: int
    name: str
    label: str  # Empty to leave the image out.


def read_corrections(spec: DataSpec) -> list[Correction]:
    """Return the rows of the spec's file, if it names one."""
    if not spec.corrections:
        return []
    path = local_path(spec.corrections)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _error(spec, f"it is larger than {MAX_BYTES:,} bytes")
        return _rows_below_header(path.read_text("utf-8-sig"), spec)
    except UnicodeDecodeError:
        raise _error(spec, "it is not UTF-8 text. Save it as UTF-8") from None
    except (OSError, csv.Error) as error:
        raise _error(spec, f"it cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _rows_below_header(text: str, spec: DataSpec) -> list[Correction]:
    for separator in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        for cells in itertools.islice(reader, _MOST_LINES_ABOVE_HEADER):
            titles = [cell.strip().lower() for cell in cells]
            if titles.count("name") == titles.count("label") == 1:
                if "suggested" in titles and spec.target.allows_blanks:
                    raise _error(spec, _NOT_AUDITS_LIST)
                return [_as_row(cells, titles, reader.line_num, spec) for cells in reader if "".join(cells).strip()]
    raise _error(spec, "it has no header with the columns name and label")


def _as_row(cells: list[str], titles: list[str], line: int, spec: DataSpec) -> Correction:
    if len(cells) <= max(map(titles.index, ("name", "label"))) or any(cells[len(titles) :]):
        raise _error(spec, f"it has {len(cells)} cells, and the header {len(titles)}", line)
    name, label = (without_guard(cells[titles.index(title)].strip()) for title in ("name", "label"))
    return Correction(line, name, label)


def _error(spec: DataSpec, problem: str, line: int = 0) -> DataError:
    return DataError(f"DATA.CORRECTIONS: {spec.corrections}{f', line {line}' if line else ''}: {problem}.")


def short_name(source: Source, image: int, root: Path) -> str:
    """Return the image's path below the data path, by which a correction finds it wherever the data moves."""
    top = root if root.is_dir() else root.parent
    return source.path(image).removeprefix(f"{storage_of(top).name(str(top))}/")


def _place(source: Source, image: int) -> tuple[str, int]:
    """Return where an image's bytes lie. That is the same however its split is read."""
    container, kind, offset, _ = source.index.records[image].item()
    return source.path(image) if kind == FILE else source.index.containers[container], offset


class Corrections:
    """The rows of a file, each matched to its image."""

    def __init__(self, spec: DataSpec, opened: Sequence[Source]) -> None:
        """Refuse a row that does not name exactly one image, in the `opened` splits or in the data's others."""
        self._spec, rows = spec, read_corrections(spec)
        self._file_names = {os.path.basename(_plain(row.name)) for row in rows}
        self._file_names |= {os.path.basename(_plain(re.split(r" \(class | in ", row.name)[0])) for row in rows}
        exact, by_ending, self._short_names = defaultdict(set), defaultdict(set), {}
        for source in {each.cache_key: each for each in (*map(_as_listed, opened), *_all_splits(spec))}.values():
            for image in self._candidates(source):
                place, parts = _place(source, image), _plain(source.path(image)).split("/")
                self._short_names[place] = short_name(source, image, spec.root)
                for name in (source.location(image), self._short_names[place]):
                    exact[_plain(name)].add(place)
                for first in range(len(parts)):
                    by_ending["/".join(parts[first:])].add(place)
        self.rows: dict[tuple[str, int], Correction] = {}
        for row in rows:
            places = exact.get(_plain(row.name)) or by_ending.get(_plain(row.name), set())
            if len(places) != 1:
                problem = (
                    f"may be any of {len(places)} images. Give more of its path"
                    if places
                    else f"is no image of {spec.path}"
                )
                raise _error(spec, f"{row.name!r} {problem}", row.line)
            if (earlier := self.rows.setdefault(min(places), row)).label != row.label:
                raise _error(spec, f"line {earlier.line} gives the same image another label", row.line)

    def by_short_name(self) -> dict[str, str]:
        return {self._short_names[place]: row.label for place, row in self.rows.items()}

    def _candidates(self, source: Source) -> Iterator[int]:
        names = (os.path.basename(_plain(source.index.name(image))) for image in range(len(source)))
        return (image for image, name in enumerate(names) if name in self._file_names or " in " in name)

    def _rows_in(self, source: Source) -> dict[int, Correction]:
        places = ((image, _place(source, image)) for image in self._candidates(source))
        return {image: self.rows[place] for image, place in places if place in self.rows}

    def without_dropped(self, source: Source, title: str) -> Source:
        """Return the images that no row leaves out. `title` names them in the log."""
        keep = np.ones(len(source), bool)
        keep[[image for image, row in self._rows_in(source).items() if not row.label]] = False
        if not keep.any():
            raise _error(self._spec, f"it leaves none of the images of a split in {source.origin}")
        if not keep.all():
            log.info(f"DATA.CORRECTIONS leaves out {(~keep).sum()} of the {len(keep)} {title} images")
        return source.keeping(keep)

    def apply(self, dataset: ImageDataset, title: str) -> ImageDataset:
        """Return the data set with its corrections. `title` names it in the log."""
        source, labels = self.without_dropped(dataset.source, title), {}
        for image, row in self._rows_in(source).items() if dataset.labelled else ():
            try:
                label = dataset.target.from_text(row.label, dataset.classes)
            except ValueError as problem:
                raise _error(self._spec, str(problem), row.line) from None
            if not np.array_equal(label, dataset.target.label_at(dataset.group_labels, source.index, image)):
                labels[image] = label
        log.info(f"DATA.CORRECTIONS gives {len(labels)} of the {len(source)} {title} images another label")
        return _relabelled(dataset.with_source(source), labels)


def _plain(name: str) -> str:
    """Return one spelling of a path. Bytes that are not UTF-8 are spelt out, as in our tables and on the page."""
    return canonical(name).encode(errors="backslashreplace").decode().replace("\\", "/").removeprefix("./")


def _as_listed(source: Source) -> Source:
    return _as_listed(source.parent) if source.parent else source


def _all_splits(spec: DataSpec) -> list[Source]:
    """Return each split that can be opened, since a job that scores one is given the corrections of all."""
    own = replace(spec, val_path="")
    finders: list[Callable[[], Listing | None]] = [
        lambda: find_train(spec, may_be_bare=True),
        lambda: find_val(spec, spec.finder)[0],
        lambda: find_val(own, own.finder)[0],
        lambda: find_test(spec, spec.finder, find_train(spec)),
    ]
    sources = []
    for find in finders:
        with suppress(DataError), muted():
            sources += [open_source(listing)] if (listing := find()) else []
    return sources


def _relabelled(dataset: ImageDataset, labels: dict[int, Label]) -> ImageDataset:
    """Give images new labels. Each keeps its place and its name, which in an archive holds its old class."""
    if not labels:
        return dataset
    index, changed = dataset.source.index, copy.copy(dataset)
    if index.flat_values.size:
        values = index.values.copy()
        values[np.ix_(list(labels), dataset.group_labels)] = list(labels.values())
        index = replace(index, flat_values=values.ravel())
    else:  # The images of one group that get one label become a further group of the same name.
        rows, added = index.group_rows.copy(), dict[tuple[int, Label], int]()
        for image, label in labels.items():
            rows[image] = added.setdefault((int(rows[image]), label), len(index.groups) + len(added))
        index = replace(index, groups=[*index.groups, *(index.groups[row] for row, _ in added)], group_rows=rows)
        changed.group_labels = [*dataset.group_labels, *(label for _, label in added)]
    digest = hashlib.sha256(ascii([(image, as_python(label)) for image, label in labels.items()]).encode()).hexdigest()
    changed.source = dataset.source.derive(f"corrected {digest}", lambda _: index)
    changed.source.schema[CORRECTED] = digest[:16]
    return changed
