"""Where the training, validation and test splits of a data path lie."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vitkiln.data.labels.base import Unlabelled
from vitkiln.data.sources.entries import (
    SPLIT_NAMES,
    SPLIT_WORDS,
    DetectedSchema,
    Listing,
    NoLabels,
    NoTestSplit,
    NoValidationSplit,
    as_opts,
    holds_images,
    visible,
    words_of,
)
from vitkiln.data.sources.layouts import Finder, folders_listing
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.sources.split_names import holds_classes, missing_split, named_for, numbered_shards, split_is_deeper
from vitkiln.data.sources.tables.table import Table, download_table, tables_near
from vitkiln.data.sources.unlabelled import unlabelled_listing
from vitkiln.data.splits.grouping import with_groups
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import muted

_LIKE_VALIDATION = re.compile(r"(^|[\W_])(e?val|dev|holdout)")


def find_train(spec: DataSpec, may_be_bare: bool = False) -> Listing | None:
    """Return the training split, if there is one. With `may_be_bare`, the data path may hold the classes itself."""
    root, finder = spec.root, spec.finder
    if spec.train_folders:
        if missing := [root / name for name in spec.train_folders if not (root / name).is_dir()]:
            raise DataError(f"DATA.TRAIN_FOLDERS: there is no folder {missing[0]}.")
        return folders_listing([root / name for name in dict.fromkeys(spec.train_folders)])
    if table := finder.known_table(root, "train"):
        return finder.listing_of(table)
    if not root.is_dir():
        return finder.as_split(root, "train")
    if listing := finder.find_split(root, "train") or finder.table_with_its_own_name(root):
        return listing
    # If validation comes from elsewhere, the path may be the training split itself. It is not if it holds a
    # validation split, or if a folder inside it holds a training split.
    val_is_elsewhere = may_be_bare or spec.val_path or spec.table_keys["VAL"] or spec.dataset == "imagenet22k"
    if val_is_elsewhere and (holds_classes(root) or not (split_is_deeper(root, "train") or named_for(root, "val"))):
        return finder.as_split(root, "train")
    return None


def require_train(spec: DataSpec, may_be_bare: bool = False) -> Listing:
    """Do as `find_train`, but raise an error with advice if there is no training split."""
    if listing := find_train(spec, may_be_bare):
        return listing
    raise missing_split(spec.root, "train")


def find_val(spec: DataSpec, finder: Finder, may_be_bare: bool = False) -> tuple[Listing, bool]:
    """Return the validation split, and whether it belongs to another data set than the training split.

    With `may_be_bare`, data without splits is the validation split itself.
    """
    root = spec.root
    if other := spec.val_root:
        if not other.exists():
            raise DataError(f"DATA.VAL_PATH: there is no {other}.")
        return _val_under(other, finder) or finder.as_split(other, "val"), True
    # A training table that is given as the data path is not its own validation split.
    if (root.is_dir() or spec.table_keys["VAL"]) and (listing := _val_under(root, finder)):
        return listing, False
    if spec.dataset == "imagenet22k":
        other = root.parent / "ImageNet"
        if other.is_dir() and (listing := finder.find_split(other, "val")):
            return listing, True
        raise DataError(f"ImageNet-22k is validated on ImageNet-1k, which is not in {other}. Set DATA.VAL_PATH to it.")

    train = find_train(spec)
    if train and train.table:
        if listing := _val_of_table(train.table, finder):
            return listing, False
        if may_be_bare and not _mentions(train.origin.name, "train"):
            return train, True  # Such as a labels.csv without splits.
    has_splits = root.is_dir() and (train or split_is_deeper(root, "val") or split_is_deeper(root, "train"))
    if may_be_bare and not has_splits:
        return finder.as_split(root, "val"), True
    if not root.is_dir():
        error = NoLabels if named_for(root.parent, "val") else NoValidationSplit
        raise error(f"{root} is one split. Pass --data-path its folder, or set DATA.VAL_PATH or DATA.VAL_HOLDOUT.")
    raise missing_split(root, "val")


def find_images_to_split(spec: DataSpec) -> Listing | None:
    """Return the images of data without a validation split, if some may be held out without being asked for."""
    train = find_train(spec)
    if train and open_test_images(spec, train, {}):
        return train
    if spec.may_lack_labels:  # Its folders may be years or cameras, and all of its images can teach.
        return None
    listing = train or find_train(spec, may_be_bare=True)
    if spec.root.is_dir():
        names = [child.name.lower() for child in visible(spec.root)]
    else:  # An archive's folders are its classes.
        names = [name.lower() for name in open_source(listing).classes] if listing and not listing.table else []
        train = None
    # The owner may have meant a folder as a split, under a name that we do not know or beside the classes.
    may_be_split = any(_LIKE_VALIDATION.search(name) if train else name in SPLIT_WORDS for name in names)
    return None if may_be_split else listing


def _val_under(path: Path, finder: Finder) -> Listing | None:
    if table := finder.known_table(path, "val"):
        return finder.listing_of(table)
    return finder.find_split(path, "val") if path.is_dir() else None


def _val_of_table(train: Table, finder: Finder) -> Listing | None:
    official = download_table(train.root, "val") if download_table(train.file, "train") else None
    return finder.listing_of(official) if official and train.split == "train" else finder.other_rows(train)


def _mentions(name: str, split: str) -> bool:
    return not words_of(name).isdisjoint(SPLIT_NAMES[split])


def find_test(spec: DataSpec, finder: Finder, train: Listing | None) -> Listing:
    """Return the test split, or raise `NoTestSplit`."""
    root = spec.root
    if spec.table_keys["TEST"] and (table := finder.known_table(root, "test")):
        return finder.listing_of(table)
    if root.is_dir() and (official := download_table(root, "val")) and is_official_test(official):
        return finder.listing_of(official)
    if root.is_dir() and (listing := finder.find_split(root, "test")):
        return listing
    if train and train.table and (listing := finder.other_rows(train.table, "test")):
        return listing
    raise NoTestSplit(f"{root} has no test split, such as test/ or test.csv. Name its table in DATA.TABLE.TEST.")


def is_official_test(table: Table) -> bool:
    """Return whether this is the test split of a known download without a validation split, such as Food-101."""
    return table.is_download and "test" in table.file.name + table.join


def open_test_images(spec: DataSpec, train: Listing | None, train_schema: DetectedSchema) -> Source | None:
    """Return the test split's images, to keep them out of training. They need not have labels."""
    if any(_mentions(name, "test") for name in spec.train_folders):
        return None
    finder = replace(spec.finder, target=Unlabelled())
    with muted():
        try:
            listing = find_test(spec, finder, train)
            values = {value.lower() for value in listing.table.split_values} if listing.table else set()
            if train and listing.origin == train.origin and values.isdisjoint(train_schema.get("splits", values)):
                return None  # The table has no test rows. This spares reading it again at each start.
            source: Source | None = open_source(listing)
        except NoTestSplit:
            return None
        except DataError:
            source = _open_whatever_is_called_test(spec.root, finder)
    return source and with_groups(source, spec.grouping, spec.root)


def _open_whatever_is_called_test(root: Path, finder: Finder) -> Source | None:
    paths = [path for path in sorted(root.glob("*")) if _mentions(path.name, "test")]
    paths = [path for path in paths if path.is_dir()] or [path for path in paths if holds_images(path.name)]
    try:
        return open_source(unlabelled_listing(paths, finder)) if paths else None
    except DataError:  # They hold no images.
        return None


def find_training_list(spec: DataSpec) -> Listing | None:
    """Return the table or `DATA.TRAIN_FOLDERS`, if either says which of the unlabelled images are for training."""
    try:
        listing = find_train(spec, may_be_bare=bool(spec.holdout))
    except DataError:
        if spec.table_keys["TRAIN"] or spec.train_folders:
            raise
        return None
    if spec.train_folders:
        return unlabelled_listing([spec.root / name for name in spec.train_folders], spec.finder)
    return listing if listing and listing.table else None


def unlabelled_paths(root: Path) -> tuple[list[Path], list[Path]]:
    """Return the paths of the training and of the validation images, by their names alone. The second may be empty."""
    if not root.is_dir() or holds_classes(root):
        return [root], []
    train, val = split_paths(root, "train"), split_paths(root, "val")
    if train or not val:
        return train or [root], val
    others = [Path(child.path) for child in visible(root) if child.is_dir() or holds_images(child.name)]
    others = [path for path in others if path not in {*named_for(root, "val"), *val}]
    return (others, val) if others else (val, [])


def split_paths(root: Path, split: str) -> list[Path]:
    """Return a split's shards, or else just one of its folder, its archive and its list."""
    named = sorted(named_for(root, split), key=lambda path: (not path.is_dir(), not holds_images(path.name)))
    return numbered_shards(root, split) or named[:1]


def advise_tables(spec: DataSpec, split: str) -> list[str]:
    """Return lines for an error about the labels of `split`: the option for each unused table, or its fault."""
    root, lines, used = spec.root, [], None
    if not root.is_dir():
        return []
    with muted(), suppress(DataError):
        used = find_train(spec)
    for name in ("train", "val") if split == "train" else (split,):
        if name == "train" and used and used.table:
            continue
        folders = [root, *filter(Path.is_dir, named_for(root, name))]
        for file in dict.fromkeys(file for folder in folders for file in tables_near(folder, name)):
            path = os.path.relpath(file, root)
            is_for_validation = not words_of(path).isdisjoint([*SPLIT_NAMES["val"], "dev", "eval", "holdout"])
            if (used and used.origin == file) or (split == "train" and is_for_validation != (name == "val")):
                continue
            if not (fault := spec.finder.fault_of(Table(file, name, root))):
                lines.append(f"{as_opts(f'DATA.TABLE.{name.upper()}', path)}    (if that table has the labels)")
            elif file.suffix.lower() in (".csv", ".tsv"):
                lines.append(f"Not used: {fault}")
    return list(dict.fromkeys(lines))
