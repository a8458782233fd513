"""Well-known downloads. Each row says what `DATA.TABLE` would have to, and gives the official splits."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from .table import FOLDER, Table

log = logging.getLogger("vitkiln")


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
