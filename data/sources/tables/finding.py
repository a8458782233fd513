"""Where tables usually lie, and what they are usually called."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from vitkiln.data.sources.entries import SPLIT_NAMES, SPLIT_WORDS, NoLabels, as_opts, visible, words_of
from vitkiln.data.sources.tables.reader import columns_of
from vitkiln.data.sources.tables.table import TABLE_SUFFIXES, Table
from vitkiln.utils.errors import DataError, indented

_HOMES = ("meta", "annotations", "labels")
_NEVER_LABELS = {"submission", "predictions", "license", "readme"}
_TABLE_WORDS = {
    "metadata",
    "label",
    "labels",
    "annotation",
    "annotations",
    "classes",
    "coco",
    "list",
    "set",
    "instances",
}


def table_at(file: Path, split: str, root: Path | None = None) -> Table:
    in_a_home = file.parent.name.lower() in _HOMES
    root = root or (file.parent.parent if in_a_home else file.parent)
    return Table(file, split, root, is_for_all_splits=_is_for(file.name, ()))


def tables_beside_images(folder: Path, children: Sequence[os.DirEntry[str]], split: str) -> list[Table]:
    """Such as Hugging Face's `metadata.csv` and Roboflow's `_classes.csv`, in the folder of one split."""
    names = (*SPLIT_NAMES[split], *words_of(folder.name))
    files = [Path(child.path) for child in children if _is_for(child.name, ()) or _is_for(child.name, names)]
    has_classes = sum(child.is_dir() for child in children) > 1
    return [Table(file, split, folder, labels_a_folder=True, overrides_folders=has_classes) for file in files]


def tables_for(root: Path, split: str) -> list[Table]:
    """Those named for the split or, failing that and for training, those that may cover all splits."""
    children = visible(root)
    homes = [visible(child.path) for child in children if child.name.lower() in _HOMES and child.is_dir()]
    files = [Path(child.path) for group in (children, *homes) for child in group if _is_table(child.name)]
    found = [file for file in files if _is_for(file.name, SPLIT_NAMES[split])]
    if not found and split == "train":
        found = [file for file in files if _is_for(file.name, ()) or _is_for(file.name, ["trainval"])]
    return [table_at(file, split, root) for file in found]


def other_tables(root: Path) -> list[Table]:
    """Those under any name that is not for another split."""
    return [table_at(file, "train", root) for file in _tables_in(root, "train")]


def tables_near(folder: Path, split: str) -> list[Path]:
    """All that could label the images in `folder`: those in it and, if it is named for a split, those beside it."""
    homes = [folder, folder.parent] if words_of(folder.name) & SPLIT_WORDS else [folder]
    homes += [Path(child.path) for child in visible(homes[-1]) if child.name.lower() in _HOMES and child.is_dir()]
    return [file for home in homes for file in _tables_in(home, split)]


def _tables_in(folder: Path, split: str) -> list[Path]:
    """Thousands would be files beside images."""
    others = _NEVER_LABELS | SPLIT_WORDS - {*SPLIT_NAMES[split]}
    files = [Path(each.path) for each in visible(folder) if _is_table(each.name) and not words_of(each.name) & others]
    return files if len(files) <= 10 else []


def _is_table(name: str) -> bool:
    return name.lower().endswith(TABLE_SUFFIXES)


def _is_for(name: str, split_names: Collection[str]) -> bool:
    """Whether it has one of `split_names`, if there are any, and otherwise only words that tables are called by."""
    if not _is_table(name):
        return False
    words = words_of(os.path.splitext(name)[0])
    has_split = not words.isdisjoint(split_names) if split_names else bool(words)
    return has_split and words <= _TABLE_WORDS | {*split_names}


def only_one_with_labels(tables: list[Table]) -> Table | None:
    """A list of class names, or metadata with only captions, is passed over."""
    usable = []
    for table in tables:
        with suppress(NoLabels):
            # JSON is read whole, so only look into it if there is a choice to make.
            if (len(tables) == 1 and table.file.suffix.lower() == ".json" and "coco" in table.file.name) or columns_of(
                table
            ):
                usable.append(table)
    usable = [table for table in usable if table.file.name == table.earlier.get("table")] or usable
    if len(usable) > 1:
        readings = indented(as_opts(f"DATA.TABLE.{table.split.upper()}", table.file) for table in usable)
        raise DataError(f"Several tables could label the {usable[0].split} split. Choose one:{readings}")
    return usable[0] if usable else None
