"""A label table with its settings, and where tables are found: by their usual names, or in well-known downloads."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from vitkiln.data.sources.entries import SPLIT_NAMES, SPLIT_WORDS, DetectedSchema, visible, words_of
from vitkiln.utils.log import log

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json")
FOLDER = "folder"  # In place of a column: the image's folder gives the label, or its top folder the split.

_TABLE_FOLDERS = ("meta", "annotations", "labels")
_TABLE_WORDS = {"metadata", "label", "labels", "annotation", "annotations", "classes", "coco", "list", "set",
                "instances"}  # fmt: skip
_OTHER_FILE_WORDS = {"submission", "predictions", "corrections", "license", "readme"}
_MOST_TABLES = 10  # In a folder with more, they are notes on single images.


@dataclass(frozen=True)
class Table:
    """One split's table, and what is known about it before it is read."""

    file: Path
    split: str
    root: Path  # Where image folders are sought.

    # The keys under `DATA.TABLE` of the same names.
    images: Sequence[str] = ()
    path_column: str = ""
    label_column: str = ""
    split_column: str = ""
    group_column: str = ""
    score_column: str = ""
    tag_separator: str = ""
    join: str = ""
    class_names: str = ""
    split_values: tuple[str, ...] = ()  # Only rows with these are kept. Empty keeps all.
    # Each split's values. Empty if the user has chosen the rows to train on, and so knows of any others.
    known_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    # For well-known downloads.
    is_download: bool = False
    first_number: int = 0  # Of the classes.
    name_pattern: str = ""  # Its group finds the name of a numbered class in an image's path.

    # How the table was found.
    is_for_all_splits: bool = False  # Then the paths' top folders may be the splits.
    labels_a_folder: bool = False  # It lies beside the images, and should list them all.
    overrides_folders: bool = False  # Class folders are there too, so only a column that is titled as a label counts.

    # A `Finder` sets these before the table is read.
    target: Any = None  # The `Target`.
    saved_schema: DetectedSchema = field(default_factory=dict, repr=False)  # It is followed where it still fits.
    is_checked: bool = True  # Otherwise short or clashing rows pass, and the first of several columns is taken.
    joins_lines: bool = True  # Whether a quoted title may run over several lines.


def with_keys(table: Table, keys: Mapping[str, Any]) -> Table:
    """Return the table with those of the keys under `DATA.TABLE` that are set. They win over what was found."""
    given = {name.lower(): value for name, value in keys.items() if value and hasattr(table, name.lower())}
    values = {split: tuple(keys.get(f"{split.upper()}_VALUES", usual)) for split, usual in SPLIT_NAMES.items()}
    if values[table.split] != SPLIT_NAMES[table.split] or (table.split == "train" and not table.split_values):
        given["split_values"] = values[table.split]
    if values["train"] == SPLIT_NAMES["train"] and not table.is_download:
        given["known_values"] = values
    return replace(table, **given)


def table_at(file: Path, split: str, root: Path | None = None) -> Table:
    """Return the table in a file. By default its images are sought beside it, or beside its `meta/` or the like."""
    if root is None:
        root = file.parent.parent if file.parent.name.lower() in _TABLE_FOLDERS else file.parent
    return Table(file, split, root, is_for_all_splits=_is_named_for(file.name, ()))


def tables_for(root: Path, split: str) -> list[Table]:
    """Return the tables named for the split or, failing that and for training, those that may cover all splits."""
    files = [file for folder in (root, *_table_folders(root)) for file in _table_files(folder)]
    found = [file for file in files if _is_named_for(file.name, SPLIT_NAMES[split])]
    if not found and split == "train":
        found = [file for file in files if _is_named_for(file.name, ()) or _is_named_for(file.name, ["trainval"])]
    return [table_at(file, split, root) for file in found]


def tables_beside_images(folder: Path, children: Sequence[os.DirEntry[str]], split: str) -> list[Table]:
    """Return the tables in one split's folder, such as Hugging Face's `metadata.csv` or Roboflow's `_classes.csv`."""
    split_names = (*SPLIT_NAMES[split], *words_of(folder.name))
    files = [Path(child.path) for child in children if child.name.lower().endswith(TABLE_SUFFIXES)]
    files = [file for file in files if _is_named_for(file.name, ()) or _is_named_for(file.name, split_names)]
    has_classes = sum(child.is_dir() for child in children) > 1
    return [Table(file, split, folder, labels_a_folder=True, overrides_folders=has_classes) for file in files]


def other_tables(root: Path) -> list[Table]:
    """Return the tables under any name that could label the training split."""
    return [table_at(file, "train", root) for file in _possible_tables(root, "train")]


def tables_near(folder: Path, split: str) -> list[Path]:
    """Return all tables that could label a folder's images: in it and, if it is named for a split, beside it."""
    folders = [folder, folder.parent] if words_of(folder.name) & SPLIT_WORDS else [folder]
    return [file for each in (*folders, *_table_folders(folders[-1])) for file in _possible_tables(each, split)]


def _table_folders(root: Path) -> list[Path]:
    return [Path(child.path) for child in visible(root) if child.name.lower() in _TABLE_FOLDERS and child.is_dir()]


def _table_files(folder: Path) -> list[Path]:
    return [Path(child.path) for child in visible(folder) if child.name.lower().endswith(TABLE_SUFFIXES)]


def _possible_tables(folder: Path, split: str) -> list[Path]:
    excluded = _OTHER_FILE_WORDS | (SPLIT_WORDS - {*SPLIT_NAMES[split]})
    files = [file for file in _table_files(folder) if not words_of(file.name) & excluded]
    return files if len(files) <= _MOST_TABLES else []


def _is_named_for(name: str, split_names: Collection[str]) -> bool:
    """Return whether a name has one of `split_names`, if there are any, and otherwise only words such as "labels"."""
    words = words_of(os.path.splitext(name)[0])
    has_split = not words.isdisjoint(split_names) if split_names else bool(words)
    return has_split and words <= _TABLE_WORDS | {*split_names}


class Download(NamedTuple):
    """A well-known data set, as it is published."""

    name: str
    train: str  # A pattern for its table. Empty if that split is class folders.
    val: str
    settings: dict[str, Any]  # Fields of `Table`. Under `train` and `val` are those of one split.
    first_line: str = ".*"  # A table's first line must match this, where its name could be anyone's.


DOWNLOADS = (
    Download("Tiny-ImageNet", "", "val/val_annotations.txt",
             {"images": ("val/images",), "path_column": "1", "label_column": "2"}),
    Download("Food-101", "meta/train.txt", "meta/test.txt", {"images": ("images",), "label_column": FOLDER},
             r"\w+/\w+"),
    Download("Oxford-IIIT Pet", "annotations/trainval.txt", "annotations/test.txt",
             {"images": ("images",), "path_column": "1", "label_column": "2", "first_number": 1,
              "name_pattern": r"(.*)_\d+$"}),
    Download("CUB-200-2011", "images.txt", "train_test_split.txt",
             {"file": "images.txt", "images": ("images",), "join": "train_test_split.txt", "path_column": "2",
              "label_column": FOLDER, "split_column": "3", "train": {"split_values": ("1",)},
              "val": {"split_values": ("0",)}}),
    Download("Places365", "places365_train_standard.txt", "places365_val.txt",
             {"name_pattern": r"/(.+)/", "val": {"images": ("val_large", "val_256")},
              "train": {"images": ("data_256", "data_256_standard", "data_large", "data_large_standard")}}),
    Download("iNaturalist", "train201[789].json", "val201[789].json", {"images": (".",)}),
    Download("MMPretrain", "meta/train.txt", "meta/val.txt", {}),
)  # fmt: skip


def download_table(path: Path, split: str) -> Table | None:
    """Return the split's table, if `path` is a well-known download, or one of its tables or their folders."""
    for root in filter(Path.is_dir, (path, *path.parents[:2])):
        for download in DOWNLOADS:
            tables = _tables_of_download(download, root)
            # A table that is asked for by name serves whichever split it is asked for.
            named = [table for table in tables.values() if table.file == path]
            table = named[0] if len(named) == 1 else tables.get(split)
            if table and (path == root or named or _is_folder_of(path, table, split)):
                log.info(f"{split}: recognised {download.name} in {root}")
                return table
    return None


def _is_folder_of(path: Path, table: Table, split: str) -> bool:
    """Return whether `path` holds the table or its images. Class folders can be read without the table."""
    if path not in [table.root / name for name in table.images]:
        return path == table.file.parent
    if table.label_column == FOLDER and split == "train":
        log.warning(f"{path} also holds the test images. For the official splits, pass --data-path {table.root}")
    return table.label_column != FOLDER


def _tables_of_download(download: Download, root: Path) -> dict[str, Table]:
    """Return each split's table, or none unless `root` has them all, each with one of its image folders."""
    tables = {}
    for split, pattern in (("train", download.train), ("val", download.val)):
        if not pattern:
            continue
        fields = download.settings | download.settings.get(split, {})
        file = min(root.glob(pattern), default=None)
        if file is None or not any((root / name).is_dir() for name in fields.get("images", ["."])):
            return {}
        with open(file, errors="replace") as lines:
            if not re.fullmatch(download.first_line, lines.readline(1000).strip()):
                return {}
        file = root / fields["file"] if "file" in fields else file
        fields = {name: value for name, value in fields.items() if name not in ("file", "train", "val")}
        tables[split] = Table(file, split, root, is_download=True, **fields)
    return tables
