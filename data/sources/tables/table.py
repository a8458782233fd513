"""What can be said about a label table, and what well-known downloads say. The rest is worked out from the files."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from vitkiln.data.sources.entries import SPLIT_NAMES, DetectedSchema

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (*TEXT_SUFFIXES, ".jsonl", ".ndjson", ".json")
FOLDER = "folder"  # In place of a column: the image's folder gives the label, or its top folder the split.
log = logging.getLogger("vitkiln")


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
    # Each split's values. Empty if the user has chosen the rows to train on, and so knows of any others.
    known_values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    join: str = ""
    class_names: str = ""
    first_number: int = 0  # Of the classes.
    name_pattern: str = ""  # Its group finds the name of a numbered class in an image's path.
    is_download: bool = False  # Of a well-known data set.
    is_for_all_splits: bool = False  # Then the paths' top folders may be the splits.
    labels_a_folder: bool = False  # It was found beside the images. It should then list them all.
    overrides_folders: bool = False  # Class folders are there too, so only a column that is titled as a label counts.
    tag_separator: str = ""
    is_checked: bool = True  # Otherwise rows are taken as they are, even if they are short, clash or name no file.
    joins_lines: bool = True  # Whether a quoted title may run over several lines.
    target: Any = None  # The `LabelReader`. A `Finder` sets it before the table is read.
    earlier: DetectedSchema = field(default_factory=dict, repr=False)  # Guesses follow it where it still fits.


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
    of_splits = {split: tuple(keys.get(f"{split.upper()}_VALUES", usual)) for split, usual in SPLIT_NAMES.items()}
    if of_splits["train"] == SPLIT_NAMES["train"] and not table.is_download:
        given["known_values"] = of_splits
    return replace(table, **given)


class Download(NamedTuple):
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
    """The split's table, if `path` is a known download, or one of its tables or their folders."""
    for root in (path, *path.parents[:2]):
        for download in DOWNLOADS if root.is_dir() else ():
            tables = _tables(download, root)
            if not tables:
                continue
            # A table that is asked for by name serves whichever split it is asked for.
            named = [table for table in tables.values() if table.file == path]
            table = named[0] if len(named) == 1 else tables.get(split)
            if table and (path == root or named or _is_part_of(path, table, split)):
                log.info(f"{split}: recognised {download.name} in {root}")
                return table
    return None


def _is_part_of(path: Path, table: Table, split: str) -> bool:
    if path not in [table.root / name for name in table.images]:
        return path == table.file.parent
    if table.label_column == FOLDER and split == "train":
        log.warning(f"{path} also holds the test images. For the official splits, pass --data-path {table.root}")
    return table.label_column != FOLDER


def _tables(download: Download, root: Path) -> dict[str, Table]:
    """Empty unless `root` has the download's tables and, if the row names any, one of its image folders."""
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
