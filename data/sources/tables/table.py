"""What can be said about a label table. Whatever is left empty is worked out from the files."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..entries import SPLIT_NAMES, Found

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json")
FOLDER = "folder"  # In place of a column: the image's folder gives the label, or its top folder the split.


@dataclass(frozen=True)
class Table:
    file: Path
    split: str
    root: Path  # Where image folders are sought.
    images: tuple[str, ...] = ()
    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    group_column: str = ""
    score_column: str = ""
    split_values: tuple[str, ...] = ()  # Only rows with these are kept. Empty keeps all.
    join: str = ""
    class_names: str = ""
    first_number: int = 0  # Of the classes.
    name_pattern: str = ""  # Its group finds the name of a numbered class in an image's path.
    is_download: bool = False  # Of a well-known data set.
    is_for_all_splits: bool = False  # Then the paths' top folders may be the splits.
    labels_a_folder: bool = False  # It was found beside the images. Any that it leaves out get a warning.
    overrides_folders: bool = False  # Class folders are there too, so only a column that is titled as a label counts.
    tag_separator: str = ""
    is_checked: bool = True  # Otherwise rows are taken as they are, even if they are short, clash or name no file.
    target: Any = None  # The `LabelReader`. A `Finder` sets it before the table is read.
    earlier: Found = field(default_factory=dict, repr=False)  # Guesses follow it where it still fits.


def with_keys(table: Table, keys: Mapping[str, Any]) -> Table:
    """The keys under `DATA.TABLE` win over what was found."""
    given: dict[str, Any] = {
        name.lower(): tuple(keys[name]) if name == "IMAGES" else keys[name]
        for name in (
            "IMAGES",
            "PATH_COLUMN",
            "LABEL_COLUMN",
            "SPLIT_COLUMN",
            "JOIN",
            "CLASS_NAMES",
            "TAG_SEPARATOR",
            "GROUP_COLUMN",
            "SCORE_COLUMN",
        )
        if keys.get(name)
    }
    values = tuple(keys.get(f"{table.split.upper()}_VALUES", SPLIT_NAMES[table.split]))
    if values != SPLIT_NAMES[table.split] or (table.split == "train" and not table.split_values):
        given["split_values"] = values
    return replace(table, **given)
