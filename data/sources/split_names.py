"""The files and folders that are named for a split, and the errors for a split that is not there."""

import re
from contextlib import suppress
from pathlib import Path

from vitkiln.data.sources.entries import (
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
from vitkiln.data.sources.tar import COMPRESSED
from vitkiln.utils.errors import DataError

KAGGLE_FOLDER = "ILSVRC/Data/CLS-LOC"


def named_for(root: Path, split: str) -> list[Path]:
    """The folders, archives and lists in `root` that are named for the split, in any letter case."""
    suffixes = "|".join(map(re.escape, ("", ".tar", ".zip", *COMPRESSED, *TEXT_SUFFIXES)))
    pattern = re.compile(rf"(ilsvrc2012_img_)?({'|'.join(SPLIT_NAMES[split])})(_list|_labels)?({suffixes})")
    homes = [home for home in (root, root / KAGGLE_FOLDER) if home.is_dir()]
    return [Path(child.path) for home in homes for child in visible(home) if pattern.fullmatch(child.name.lower())]


def numbered_shards(root: Path, split: str) -> list[Path]:
    numbered = re.compile(rf"(.*[-_.])?({'|'.join(SPLIT_NAMES[split])})[-_.]\d+(-of-\d+)?\.tar", re.IGNORECASE)
    return [Path(child.path) for child in visible(root) if numbered.fullmatch(child.name)]


def split_parts(root: Path, split: str) -> list[Path]:
    """Folders such as `train.X1` and `train_part2`, which together are one split. `train_256` is a size.

    iNaturalist's `train_mini` counts too.
    """
    part = re.compile(rf"({'|'.join(SPLIT_NAMES[split])})[-_. ]?(x\d*|mini|part[-_]?\d+|\d\d?)", re.IGNORECASE)
    return [Path(child.path) for child in visible(root) if part.fullmatch(child.name) and child.is_dir()]


def holds_classes(root: Path) -> bool:
    """Whether a folder in `root` that is called `train` or `valid` is just one of its classes."""
    children = visible(root)
    named = [child for child in children if child.name.lower() in SPLIT_WORDS and child.is_dir()]
    others = [child for child in children if child.is_dir() and child not in named]
    only_splits = len(named) > 1 and len(others) < 2  # Kaggle's train/ and test/ are flat too.
    if (
        not named
        or not others
        or only_splits
        or any(child.name.lower().endswith((".csv", ".json")) for child in children)
    ):
        return False
    if any(words_of(child.name) & {*IMAGE_WORDS, *SPLIT_WORDS, "annotations", "masks", "meta"} for child in others):
        return False
    inside = visible(named[0].path)
    return (
        bool(inside)
        and all(is_image(entry.name) for entry in inside)
        and any(is_image(entry.name) for entry in visible(others[0].path))
    )


def split_is_deeper(root: Path, split: str) -> Path | None:
    """A folder in `root` that has the split."""
    for child in visible(root)[:100]:
        with suppress(PermissionError):
            if (
                child.is_dir()
                and child.name.lower() not in ("meta", "annotations")
                and named_for(Path(child.path), split)
            ):
                return Path(child.path)
    return None


def missing_split(root: Path, split: str) -> DataError:
    """The error for a split that is not there. If it is one level up or down, it says which folder to pass."""
    if any(root.glob("*.parquet")) or any(root.glob("data/*.parquet")) or any(root.glob("*/train*.parquet")):
        return DataError(f"{root}: {PARQUET_ADVICE}")
    if not (named_for(root, "train") or named_for(root, "val")):
        with suppress(PermissionError):
            if named_for(root.parent, split):
                return NoLabels(f"{root} is one level too low. Pass --data-path {root.parent}")
        if folder := split_is_deeper(root, split):
            return DataError(f"{root} is one level too high. Pass --data-path {folder}")
    advice = "Set DATA.VAL_PATH, or DATA.VAL_HOLDOUT to a share of the training images."
    if split == "train":
        advice = "Name its table in DATA.TABLE.TRAIN or, if it holds the classes themselves, set DATA.VAL_HOLDOUT."
    elif named_for(root, "test"):
        advice += " To score its test split, add --split test"
    kind = NoLabels if split == "train" else NoValidationSplit
    return kind(f"{root} has no {split} split, such as {split}/, {split}.tar or {split}.csv. {advice}")
