"""Where a config's training, validation and test splits lie."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.data.datasets.synthetic import synthetic_folder
from vitkiln.data.labels.no_labels import Unlabelled
from vitkiln.data.sources.entries import SPLIT_NAMES, DetectedSchema, Listing, NoLabels, NoTestSplit, as_opts, words_of
from vitkiln.data.sources.layouts import Finder, folders_listing
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.sources.split_names import holds_classes, missing_split, named_for, split_is_deeper
from vitkiln.data.sources.tables.finding import tables_near
from vitkiln.data.sources.tables.table import Table, download_table
from vitkiln.data.sources.unlabelled import holds_images, unlabelled_listing
from vitkiln.data.splits.grouping import with_groups
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import is_url


def data_root(config: CfgNode) -> Path:
    if config.DATA.DATA_PATH:
        root = local_path(config.DATA.DATA_PATH).absolute()
        if (
            not root.exists()
            and re.match(r"(pipe:|[a-z][a-z0-9]+:/)", config.DATA.DATA_PATH)
            and not is_url(config.DATA.DATA_PATH)
        ):
            raise DataError(
                "--data-path takes a path, or a URL with s3://, gs://, az://, http://, https:// or hf://. For anything "
                "else, stream the data from a function of your own in DATA.FACTORY."
            )
        if not root.exists():
            raise DataError(f"There is no {root}. Pass --data-path the folder that holds train and val.")
        return root
    if config.DATA.DATASET != "synthetic":
        raise DataError("No data: pass --data-path the folder that holds train and val.")
    log.warning("*** THE DATA IS SYNTHETIC: this run shows that things work, and its accuracy means nothing. ***")
    return synthetic_folder()


def find_train(data: CfgNode, root: Path, finder: Finder, required: bool, may_be_bare: bool = False) -> Listing | None:
    if data.TRAIN_FOLDERS:
        if missing := [root / name for name in data.TRAIN_FOLDERS if not (root / name).is_dir()]:
            raise DataError(f"DATA.TRAIN_FOLDERS: there is no folder {missing[0]}.")
        return folders_listing([root / name for name in dict.fromkeys(data.TRAIN_FOLDERS)])
    if table := finder.known_table(root, "train"):
        return finder.listing_of(table)
    val_is_elsewhere = may_be_bare or data.VAL_PATH or data.TABLE.VAL or data.DATASET == "imagenet22k"
    if not root.is_dir():
        return finder.as_split(root, "train") if required or val_is_elsewhere else None
    if found := finder.find_split(root, "train") or finder.table_with_its_own_name(root):
        return found
    # If validation comes from elsewhere, the path may be the training split itself. It is not if it holds a
    # validation split, or if a folder inside it holds a training split.
    if val_is_elsewhere and (holds_classes(root) or not (split_is_deeper(root, "train") or named_for(root, "val"))):
        return finder.as_split(root, "train")
    if required:
        raise missing_split(root, "train")
    return None


def find_val(data: CfgNode, root: Path, finder: Finder, only_evaluates: bool = False) -> tuple[Listing, bool]:
    """The validation split, and whether it belongs to another data set."""
    if data.VAL_PATH:
        other = local_path(data.VAL_PATH).absolute()
        if not other.exists():
            raise DataError(f"DATA.VAL_PATH: there is no {other}.")
        return _val_under(other, finder) or finder.as_split(other, "val"), True
    # A training table that is given as the data path is not its own validation split.
    if (root.is_dir() or data.TABLE.VAL) and (found := _val_under(root, finder)):
        return found, False
    if data.DATASET == "imagenet22k":
        other = root.parent / "ImageNet"
        if other.is_dir() and (found := finder.find_split(other, "val")):
            return found, True
        raise DataError(f"ImageNet-22k is validated on ImageNet-1k, which is not in {other}. Set DATA.VAL_PATH to it.")

    train = find_train(data, root, finder, required=not root.is_dir())
    if train and train.table and (found := _val_of_table(train.table, finder)):
        return found, False
    if only_evaluates and train and train.table and not words_of(train.origin.name) & {*SPLIT_NAMES["train"]}:
        return train, True  # Such as a labels.csv without splits.
    is_bare = not root.is_dir() or not (train or split_is_deeper(root, "val") or split_is_deeper(root, "train"))
    if only_evaluates and is_bare:
        return finder.as_split(root, "val"), True
    if not root.is_dir():
        raise NoLabels(f"{root} is one split. Pass --data-path its folder, or set DATA.VAL_PATH or DATA.VAL_HOLDOUT.")
    raise missing_split(root, "val")


def find_test(data: CfgNode, root: Path, finder: Finder, train: Listing | None) -> Listing:
    if data.TABLE.TEST and (table := finder.known_table(root, "test")):
        return finder.listing_of(table)
    if root.is_dir() and (official := download_table(root, "val")) and is_official_test(official):
        return finder.listing_of(official)
    if root.is_dir() and (found := finder.find_split(root, "test")):
        return found
    if train and train.table and (found := finder.other_rows(train.table, "test")):
        return found
    raise NoTestSplit(f"{root} has no test split, such as test/ or test.csv. Name its table in DATA.TABLE.TEST.")


def is_official_test(table: Table) -> bool:
    """Of a known download that has no validation split, such as Food-101."""
    return table.is_download and "test" in table.file.name + table.join


def open_test_images(config: CfgNode, finder: Finder, train: Listing | None, found: DetectedSchema) -> Source | None:
    """The test split, to keep it out of training. It need not have labels. `found` is the training split's."""
    root, finder = data_root(config), replace(finder, target=Unlabelled())
    if any(words_of(name) & {*SPLIT_NAMES["test"]} for name in config.DATA.TRAIN_FOLDERS):
        return None
    with muted():
        try:
            listing = find_test(config.DATA, root, finder, train)
            values = {value.lower() for value in listing.table.split_values} if listing.table else set()
            if train and listing.origin == train.origin and values.isdisjoint(found.get("splits", values)):
                return None  # This spares reading a long table again at each start.
            source: Source | None = open_source(listing)
        except NoTestSplit:
            return None
        except DataError:
            paths = [path for path in sorted(root.glob("*")) if words_of(path.name) & {*SPLIT_NAMES["test"]}]
            paths = [path for path in paths if path.is_dir()] or [path for path in paths if holds_images(path.name)]
            try:
                source = open_source(unlabelled_listing(paths, finder)) if paths else None
            except DataError:  # They hold no images.
                return None
    return source and with_groups(source, config, root, required=False)


def advise_tables(config: CfgNode, finder: Finder, split: str) -> list[str]:
    """For an error about the labels of `split`: the option for each table that is not in use, or its fault."""
    lines, used = [], None
    with muted():
        root = data_root(config)
        with suppress(DataError):
            used = find_train(config.DATA, root, finder, required=False)
    if not root.is_dir():
        return []
    for name in ("train", "val") if split == "train" else (split,):
        folders = [root, *filter(Path.is_dir, named_for(root, name))]
        for file in dict.fromkeys(file for folder in folders for file in tables_near(folder, name)):
            path = os.path.relpath(file, root)
            is_for_validation = bool(words_of(path) & {*SPLIT_NAMES["val"], "dev", "eval", "holdout"})
            if (used and used.origin == file) or (split == "train" and is_for_validation != (name == "val")):
                continue
            if name == "train" and used and used.table:
                continue
            if not (fault := finder.fault_of(Table(file, name, root))):
                lines.append(f"{as_opts(f'DATA.TABLE.{name.upper()}', path)}    (if that table has the labels)")
            elif file.suffix.lower() in (".csv", ".tsv"):
                lines.append(f"Not used: {fault}")
    return list(dict.fromkeys(lines))


def _val_under(path: Path, finder: Finder) -> Listing | None:
    if table := finder.known_table(path, "val"):
        return finder.listing_of(table)
    return finder.find_split(path, "val") if path.is_dir() else None


def _val_of_table(train: Table, finder: Finder) -> Listing | None:
    official = download_table(train.root, "val") if download_table(train.file, "train") else None
    return finder.listing_of(official) if official and train.split == "train" else finder.other_rows(train)
