"""The files and folders that are named for a split, and the errors for a split that is not there."""

import re
from contextlib import suppress
from pathlib import Path

from vitkiln.data.sources.archives import COMPRESSED
from vitkiln.data.sources.entries import (
    ARCHIVE_SUFFIXES,
    IMAGE_WORDS,
    PARQUET_ADVICE,
    SPLIT_NAMES,
    SPLIT_WORDS,
    NoLabels,
    NoValidationSplit,
    is_image,
    visible,
    words_of,
)
from vitkiln.data.sources.tables.table import TEXT_SUFFIXES
from vitkiln.utils.errors import DataError

KAGGLE_FOLDER = "ILSVRC/Data/CLS-LOC"


def _matching(folder: Path, pattern: str) -> list[Path]:
    """Return what is in `folder` and has such a name, in any letter case."""
    fits = re.compile(pattern, re.IGNORECASE).fullmatch
    return [Path(child.path) for child in visible(folder) if fits(child.name)]


def named_for(root: Path, split: str) -> list[Path]:
    """Return the folders, archives and lists in `root` that are named for the split."""
    suffixes = "|".join(map(re.escape, (*ARCHIVE_SUFFIXES, *COMPRESSED, *TEXT_SUFFIXES)))
    pattern = rf"(ilsvrc2012_img_)?({'|'.join(SPLIT_NAMES[split])})(_list|_labels)?({suffixes})?"
    return [path for home in (root, root / KAGGLE_FOLDER) if home.is_dir() for path in _matching(home, pattern)]


def numbered_shards(root: Path, split: str) -> list[Path]:
    return _matching(root, rf"(.*[-_.])?({'|'.join(SPLIT_NAMES[split])})[-_.]\d+(-of-\d+)?\.tar")


def split_parts(root: Path, split: str) -> list[Path]:
    """Return the folders that together are one split, such as `train.X1` or `train_mini`. `train_256` is a size."""
    pattern = rf"({'|'.join(SPLIT_NAMES[split])})[-_. ]?(x\d*|mini|part[-_]?\d+|\d\d?)"
    return [path for path in _matching(root, pattern) if path.is_dir()]


def holds_classes(root: Path) -> bool:
    """Return whether a folder in `root` that is called `train` or `valid` is just one of its classes."""
    children = visible(root)
    named = [child for child in children if child.is_dir() and child.name.lower() in SPLIT_WORDS]
    others = [child for child in children if child.is_dir() and child not in named]
    are_splits = len(named) > 1 and len(others) < 2  # Kaggle's train/ and test/ are flat too.
    if not named or not others or are_splits:
        return False
    if any(child.name.lower().endswith((".csv", ".json")) for child in children):
        return False
    if any(words_of(child.name) & {*IMAGE_WORDS, *SPLIT_WORDS, "annotations", "masks", "meta"} for child in others):
        return False
    has_only_images = {is_image(entry.name) for entry in visible(named[0].path)} == {True}
    return has_only_images and any(is_image(entry.name) for entry in visible(others[0].path))


def split_is_deeper(root: Path, split: str) -> Path | None:
    """Return a folder in `root` that has the split."""
    for path in map(Path, visible(root)[:100]):
        with suppress(PermissionError):
            if path.name.lower() not in ("meta", "annotations") and named_for(path, split):
                return path
    return None


def missing_split(root: Path, split: str) -> DataError:
    """Return the error for a split that is not there. If it is one level up or down, that says which path to pass."""
    if any(root.glob("*.parquet")) or any(root.glob("data/*.parquet")) or any(root.glob("*/train*.parquet")):
        return DataError(f"{root}: {PARQUET_ADVICE}")
    if not (named_for(root, "train") or named_for(root, "val")):
        with suppress(PermissionError):
            if named_for(root.parent, split):
                return NoLabels(f"{root} is one level too low. Pass --data-path {root.parent}")
        if folder := split_is_deeper(root, split):
            return DataError(f"{root} is one level too high. Pass --data-path {folder}")
    fact = f"{root} has no {split} split, such as {split}/, {split}.tar or {split}.csv."
    if split == "train":
        return NoLabels(
            f"{fact} Name its table in DATA.TABLE.TRAIN or, if it holds the classes themselves, set DATA.VAL_HOLDOUT."
        )
    of_test = " To score its test split, add --split test" if named_for(root, "test") else ""
    return NoValidationSplit(
        f"{fact} Set DATA.VAL_PATH, or DATA.VAL_HOLDOUT to a share of the training images.{of_test}"
    )
