"""Refusing data that could be read, but probably not as its owner means it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vitkiln.data.labels.class_names import plain_spelling
from vitkiln.data.labels.no_labels import Unlabelled
from vitkiln.data.sources.entries import PARTIAL, DetectedSchema, Doubt, NoLabels, as_opts, canonical, name_bytes
from vitkiln.data.sources.labels import MAX_BYTES
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.sources.tables.finding import tables_near
from vitkiln.data.sources.tables.table import FOLDER, Table
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log, muted


def refuse_doubts(doubts: Iterable[Doubt], split: str, allowed: Sequence[str], only_warns: bool = False) -> None:
    """Raise the first doubt whose name is not `allowed`, and warn of the others."""
    for name, message in doubts:
        name = f"{name}_{split}" if name == PARTIAL else name
        if only_warns or name in allowed:
            log.warning(message)
        elif name:
            option = as_opts("DATA.ALLOW", ",".join([*allowed, name]))
            raise DataError(message + indented([f"{option}    (take the data as it is)"]))
        else:
            raise DataError(message)


def refuse_unused_tables(splits: Mapping[str, tuple[Path, Source]], finder: Finder) -> None:
    """Refuse class folders beside a table that labels their images otherwise. Each split comes with its data path."""
    keys, files = {}, []
    for split, (root, folders) in splits.items():
        for file in tables_near(folders.origin, split) if folders.found["layout"] == "folder" else ():
            table = Table(file, split, root, is_for_all_splits=True)
            if found := _if_it_contradicts(table, folders, finder):
                keys[f"DATA.TABLE.{split.upper()}"] = os.path.relpath(file, root)
                if len(found.get("splits", ())) > 1 and not found["split column"]:
                    keys["DATA.TABLE.SPLIT_COLUMN"] = FOLDER
                files.append(file)
                break
    if files:
        options = [f"{as_opts(*(word for pair in keys.items() for word in pair))}    (the table has the labels)"]
        if finder.target.has_classes:
            options.append(f"{as_opts('DATA.LAYOUT', 'folder')}    (the folders are the classes)")
        raise DataError(
            f"The table {files[0]} may give the images other labels than their folders. Choose one:{indented(options)}"
        )


def _if_it_contradicts(table: Table, folders: Source, finder: Finder) -> DetectedSchema:
    """Return how the table is read, if it lists most of those in the `folders`, and has other labels for some."""
    class_folders = set(folders.index.containers)

    def class_of(folder: str) -> str:
        homes = (path for path in (Path(folder), *Path(folder).parents) if str(path) in class_folders)
        return next((canonical(path.name) for path in homes), "")

    with muted():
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
            return listed.found
    if len(index.classes) == len(index.records):  # Such as captions or dates.
        return {}
    for row, container in np.unique(np.stack([index.group_rows, index.records["container"]], 1), axis=0).tolist():
        group, name = index.groups[row], class_of(index.containers[container])
        labels = [group] if isinstance(group, str) else group
        if not finder.target.has_classes or (name and list(map(plain_spelling, labels)) != [plain_spelling(name)]):
            return listed.found
    return {}


def _mentions_most(file: Path, folders: Source) -> bool:
    if file.suffix.lower() not in (".csv", ".tsv") or file.stat().st_size > MAX_BYTES:
        return False
    text, sample = file.read_bytes(), range(0, len(folders), len(folders) // 20 + 1)
    return 2 * sum(name_bytes(os.path.basename(folders.index.name(image))) in text for image in sample) > len(sample)
