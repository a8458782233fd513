"""Refusing data that could be read, but probably not as its owner means it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitkiln.data.labels.base import Unlabelled
from vitkiln.data.labels.build import check_packed_kind
from vitkiln.data.labels.class_names import plain_spelling
from vitkiln.data.sources.entries import (
    PARTIAL,
    DetectedSchema,
    Doubt,
    Listing,
    NoLabels,
    as_opts,
    canonical,
    name_bytes,
)
from vitkiln.data.sources.labels import MAX_BYTES
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source, open_source, refuse_folders_that_are_no_classes
from vitkiln.data.sources.tables.table import FOLDER, Table, tables_near
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log, muted


def raise_or_warn(problems: Iterable[Doubt], split: str, allowed: Sequence[str], only_warns: bool) -> None:
    """Raise the first problem whose name is not `allowed`, and warn of the others."""
    for name, message in problems:
        name = f"{name}_{split}" if name == PARTIAL else name
        if only_warns or name in allowed:
            log.warning(message)
        elif name:
            option = as_opts("DATA.ALLOW", ",".join([*allowed, name]))
            raise DataError(message + indented([f"{option}    (take the data as it is)"]))
        else:
            raise DataError(message)


def check_splits(splits: Mapping[str, Source], spec: DataSpec, only_scores: bool) -> None:
    """Refuse splits that may be misread.

    A run that has begun goes on training on its data. Only one of an earlier release may also score such data.
    """
    previous = spec.previous
    if spec.layout == "auto" and not (previous.split or previous.legacy_rules or spec.train_folders):
        _refuse_unused_tables(splits, spec)
    for name, source in splits.items():
        goes_on = name == "train" and not only_scores and previous.split
        raise_or_warn(source.doubts, name, spec.allowed_checks, only_warns=bool(goes_on or previous.legacy_rules))


def check_labels(source: Source, listing: Listing | None, spec: DataSpec) -> None:
    """Refuse labels that make no sensible class list, unless a run or a pack has been made with them already.

    With the split's `listing`, the names of its folders are checked too.
    """
    if listing and spec.layout == "auto" and not spec.previous.split:
        refuse_folders_that_are_no_classes(source, listing)
    check_packed_kind(source, spec.target)
    for problem in () if spec.classes else spec.target.check_labels(source):
        only_warns = spec.previous.split or spec.previous.legacy_rules or (source.packed and problem.name)
        raise_or_warn([problem], "train", spec.allowed_checks, bool(only_warns))


def check_decimal_marks(train: Source, val: Source) -> None:
    """Refuse two tables whose ways of writing numbers make those of training ambiguous."""
    train_mark, val_mark = train.schema.get("decimal mark"), val.schema.get("decimal mark")
    if train.schema.get("decimal mark is assumed") and val_mark not in (None, train_mark):
        raise DataError(
            f"{val.origin} has {val_mark!r} as its decimal mark, so {train_mark!r} may separate thousands in "
            f"{train.origin}. Save the numbers of both alike, and without separators for thousands."
        )


def _refuse_unused_tables(splits: Mapping[str, Source], spec: DataSpec) -> None:
    """Refuse class folders beside a table that gives their images other labels."""
    words: dict[str, str] = {}
    files = []
    for split, folders in splits.items():
        root = spec.val_root if split == "val" and spec.val_root else spec.root
        for file in tables_near(folders.origin, split) if folders.schema["layout"] == "folder" else ():
            with muted():
                schema = _schema_if_it_contradicts(
                    Table(file, split, root, is_for_all_splits=True), folders, spec.finder
                )
            if schema:
                words[f"DATA.TABLE.{split.upper()}"] = os.path.relpath(file, root)
                if len(schema.get("splits", ())) > 1 and not schema["split column"]:
                    words["DATA.TABLE.SPLIT_COLUMN"] = FOLDER
                files.append(file)
                break
    if files:
        options = [f"{as_opts(*(word for pair in words.items() for word in pair))}    (the table has the labels)"]
        if spec.target.has_classes:
            options.append("--opts DATA.LAYOUT folder    (the folders are the classes)")
        raise DataError(
            f"The table {files[0]} may give the images other labels than their folders. Choose one:{indented(options)}"
        )


def _schema_if_it_contradicts(table: Table, folders: Source, finder: Finder) -> DetectedSchema:
    """Return how the table is read, if it lists most images in the `folders` and has other labels for some."""
    class_folders = set(folders.index.containers)

    def class_of(folder: str) -> str:
        homes = (path for path in (Path(folder), *Path(folder).parents) if str(path) in class_folders)
        return next((canonical(path.name) for path in homes), "")

    try:
        listed = open_source(replace(finder, target=Unlabelled()).listing_of(table))
    except DataError:  # It is no list of these images, or one with a fault. Naming it will tell which fault.
        return {"table": table.file.name} if _mentions_most(table.file, folders) else {}
    is_inside = np.array([bool(class_of(folder)) for folder in listed.index.containers])
    if 2 * is_inside[listed.index.records["container"]].sum() <= len(folders):
        return {}
    try:
        index = open_source(finder.listing_of(table)).index
    except NoLabels:
        return {}
    except DataError:  # It has labels, and a key must say how to read them.
        return listed.schema
    if len(index.classes) == len(index.records):  # Such as captions or dates.
        return {}
    for row, container in np.unique(np.stack([index.group_rows, index.records["container"]], 1), axis=0).tolist():
        label, name = index.groups[row], class_of(index.containers[container])
        labels = [label] if isinstance(label, str) else label
        if not finder.target.has_classes or (name and list(map(plain_spelling, labels)) != [plain_spelling(name)]):
            return listed.schema
    return {}


def _mentions_most(file: Path, folders: Source) -> bool:
    if file.suffix.lower() not in (".csv", ".tsv") or file.stat().st_size > MAX_BYTES:
        return False
    text, sample = file.read_bytes(), range(0, len(folders), len(folders) // 20 + 1)
    return 2 * sum(name_bytes(os.path.basename(folders.index.name(image))) in text for image in sample) > len(sample)
