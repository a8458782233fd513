"""From a config's data path to the training and validation sets."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import is_set
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..reading_rules import ReadingRules, rules_of
from ..sources.decode import Decoding
from ..sources.entries import NO_CLASS, Found, Listing, NoLabels
from ..sources.index import Index
from ..sources.labels import SPELLING
from ..sources.layouts import Finder, folders_listing
from ..sources.source import Source, open_source, refuse_folders_that_are_no_classes
from ..sources.split_names import holds_classes, missing_split, named_for, split_is_deeper
from ..sources.tables.downloads import download_table
from ..sources.tables.table import Table
from ..targets.base import UNLABELLED, Target
from ..targets.build import check_packed_kind, target_for
from ..targets.class_names import all_in_imagenet, class_list, labels_in
from ..targets.one_class import OneClass
from .holdout import hold_out
from .images import ImageDataset
from .overlap import warn_of_shared_files
from .synthetic import synthetic_folder

DEBUG_IMAGES = 2048

FoundBySplit = Mapping[str, Found]
NOTHING_FOUND: FoundBySplit = MappingProxyType({})


class Splits(NamedTuple):
    train: Source | None
    val: Source
    val_is_borrowed: bool  # Whether validation comes from another data set, as ImageNet-22k's does.


def open_datasets(
    config: CfgNode,
    classes: Sequence[str] | None = None,
    *,
    trains: bool | None,
    reindex: bool = False,
    earlier: FoundBySplit = NOTHING_FOUND,
) -> tuple[ImageDataset | None, ImageDataset]:
    """Both splits, labelled in one class list. `classes` fixes that list.

    With `trains` true the training split must exist, with false it is not returned, and with None it is optional.
    """
    data, decoding, target = config.DATA, Decoding.from_config(config), target_for(config)
    finder = build_finder(config, earlier)
    try:
        splits = _open_splits(config, finder, bool(classes), trains, reindex)
    except DataError:
        if finder.rules.finds_tables:
            raise
        splits = _open_splits(config, replace(finder, rules=finder.rules.with_tables()), bool(classes), trains, reindex)
    train, val = splits.train, splits.val
    if any(split and NO_CLASS in split.classes and not len(split.index.captions) for split in (train, val)):
        raise NoLabels(f"{(train or val).origin} was packed without labels. Only distillation can train on it.")
    if train and NO_CLASS in train.classes:
        return _label_captioned(train if trains is not False else None, val, data, decoding)

    is_imagenets = splits.val_is_borrowed and not train
    classes = list(classes or target.class_list(train or val, data, "imagenet" if is_imagenets else data.DATASET))
    val_set = label_validation(splits, classes, config)
    train_set = labelled(train, classes, target, decoding) if train and trains is not False else None

    counts = f"{len(train_set)} training and " if train_set else ""
    note = "; validation in ImageNet-1k's, matched by wnid" if val_set.classes != classes else ""
    log.info("Data: %s%d validation images, %s%s", counts, len(val), target.describe(classes), note)
    return train_set, val_set


def _open_splits(config: CfgNode, finder: Finder, has_classes: bool, trains: bool | None, reindex: bool) -> Splits:
    data, root = config.DATA, data_root(config)
    val_listing, val_is_borrowed = find_val(data, root, finder, only_evaluates=trains is False)
    rules = finder.rules
    val = _open(val_listing, reindex, rules) if val_listing and trains is False else None
    train_listing = None
    if val is None or _needs_training_split(val, has_classes, data.DATASET):
        train_listing = find_train(data, root, finder, required=bool(trains or not val_listing))
    _report_layouts(finder, data, {"train": train_listing, "val": val_listing})
    train = _open(train_listing, reindex, rules) if train_listing else None
    if train and not train.found.keys().isdisjoint(SPELLING):
        val_listing, val = find_val(data, root, finder.following(train.found), trains is False)[0], None
    if val_listing and val is None:
        val = _open(val_listing, reindex, rules)
    if train and val and rules.reads_labels_as_a_whole and not val_is_borrowed:
        _check_same_spelling(train, val)

    is_confirmed = val and train and not set(val.classes).isdisjoint(train.classes)
    if train and train_listing and finder.layout == "auto" and rules.finds_tables and not is_confirmed:
        refuse_folders_that_are_no_classes(train, train_listing)
    if first := train or val:
        check_packed_kind(first, target_for(config))
        target_for(config).check(first, config, is_training=first is train)
    if val is None:
        assert train is not None
        train, val = hold_out(train, data.VAL_HOLDOUT, data.HOLDOUT_SEED, rules)
    return checked_splits(Splits(train, val, val_is_borrowed), data)


def build_finder(config: CfgNode, earlier: FoundBySplit) -> Finder:
    data, target, rules = config.DATA, target_for(config), rules_of(config)
    if target != OneClass() or any(is_set(config, f"DATA.TABLE.{name}") for name in data.TABLE):
        rules = rules.with_tables()
    layout = "zip" if data.ZIP_MODE else data.LAYOUT
    return Finder(target, layout, data.FNAME_FORMAT, config.TEXT.ENABLED, data.TABLE, rules, earlier)


def checked_splits(splits: Splits, data: CfgNode) -> Splits:
    """Warns of overlap, and applies `DATA.DEBUG`."""
    train, val, val_is_borrowed = splits
    if train:
        warn_of_shared_files(train, val, held_out="holdout" in val.found)
    if data.DEBUG:
        log.warning("DATA.DEBUG: using at most %d images of each split.", DEBUG_IMAGES)
        train, val = train and train.select("debug", _evenly_spaced), val.select("debug", _evenly_spaced)
    return Splits(train, val, val_is_borrowed)


def _open(listing: Listing, reindex: bool, rules: ReadingRules) -> Source:
    source = open_source(listing, reindex)
    if rules.reads_avif or not re.search(rb"(?i)\.avif", source.index.names.data):
        return source

    def without_avif(index: Index) -> Index:
        keep = [not index.name(number).lower().endswith(".avif") for number in range(len(index.records))]
        return index.select(np.array(keep)).without_empty_classes()

    log.warning(f"{source.origin}: leaving out AVIF files, because this run or store began with DATA.READ_VERSION 1.")
    return source.derive("without AVIF", without_avif)


def _check_same_spelling(train: Source, val: Source) -> None:
    """A split may spell its labels in a way of its own, as long as that cannot change what the other's mean."""
    marks = [split.found.get("decimal mark") for split in (train, val)]
    if train.found.get("decimal mark is assumed") and marks[1] not in (None, marks[0]):
        raise DataError(
            f"{val.origin} has {marks[1]!r} as its decimal mark, so {marks[0]!r} may separate thousands in "
            f"{train.origin}. Save the numbers of both alike, and without separators for thousands."
        )


def _needs_training_split(val: Source, has_classes: bool, dataset: str) -> bool:
    """Whether evaluation needs the training split to know what its labels mean. Indexing that can take minutes."""
    if val.index.numbers or (not has_classes and not val.found.keys().isdisjoint(SPELLING)):
        return True
    return not has_classes and (dataset == "folder" or not (val.classes and all_in_imagenet(val.classes)))


def labelled(
    source: Source, classes: Sequence[str], target: Target, decoding: Decoding, train: Source | None = None
) -> ImageDataset:
    return ImageDataset(source, classes, target.labels_in(classes, source, train), decoding=decoding, target=target)


def label_validation(splits: Splits, classes: list[str], config: CfgNode) -> ImageDataset:
    train, val, target = splits.train, splits.val, target_for(config)
    check_packed_kind(val, target)
    if splits.val_is_borrowed or not train or val.declared_classes not in (None, classes):
        own_classes = target.validation_classes(classes, val, config.DATA.DATASET)
        classes, train = own_classes, train if own_classes is classes else None
    return labelled(val, classes, target, Decoding.from_config(config), train)


def _label_captioned(
    train: Source | None, val: Source, data: CfgNode, decoding: Decoding
) -> tuple[ImageDataset | None, ImageDataset]:
    """The training images have only captions, so the classes are those of validation."""
    if NO_CLASS in val.classes:
        raise DataError(
            f"{val.origin} has captions but no classes to validate on. Set DATA.VAL_PATH to a labelled set."
        )
    if train and len(train.classes) > 1:
        raise DataError(f"Only some images of {train.origin} have a .cls file. Give one to all, or to none.")
    classes = class_list(val, data.DATASET)
    log.info("Data: %d captioned and %d validation images, %d classes", len(train or ()), len(val), len(classes))
    train_set = ImageDataset(train, classes, [UNLABELLED], decoding=decoding) if train else None
    return train_set, ImageDataset(val, classes, labels_in(classes, val), decoding=decoding)


def data_root(config: CfgNode) -> Path:
    if config.DATA.DATA_PATH:
        root = Path(config.DATA.DATA_PATH).absolute()
        if not root.exists() and re.match(r"(pipe:|[a-z][a-z0-9]+:/)", config.DATA.DATA_PATH):
            raise DataError(
                "--data-path takes no URL. Copy or mount the data locally, or stream it from a function of your own "
                "in DATA.FACTORY."
            )
        if not root.exists():
            raise DataError(f"There is no {root}. Pass --data-path the folder that holds train and val.")
        return root
    if config.DATA.DATASET != "synthetic":
        raise DataError("No data: pass --data-path the folder that holds train and val.")
    log.warning("*** THE DATA IS SYNTHETIC: this run shows that things work, and its accuracy means nothing. ***")
    return synthetic_folder()


def find_train(data: CfgNode, root: Path, finder: Finder, required: bool) -> Listing | None:
    if data.TRAIN_FOLDERS:
        if missing := [root / name for name in data.TRAIN_FOLDERS if not (root / name).is_dir()]:
            raise DataError(f"DATA.TRAIN_FOLDERS: there is no folder {missing[0]}.")
        return folders_listing([root / name for name in dict.fromkeys(data.TRAIN_FOLDERS)])
    if table := finder.known_table(root, "train"):
        return finder.listing_of(table)
    val_is_elsewhere = data.VAL_HOLDOUT or data.VAL_PATH or data.TABLE.VAL or data.DATASET == "imagenet22k"
    if not root.is_dir():
        return finder.as_split(root, "train") if required or val_is_elsewhere else None
    if found := finder.find_split(root, "train"):
        return found
    # If validation comes from elsewhere, the path may be the training split itself. It is not if it holds a
    # validation split, or if a folder inside it holds a training split.
    if val_is_elsewhere and (holds_classes(root) or not (split_is_deeper(root, "train") or named_for(root, "val"))):
        return finder.as_split(root, "train")
    if required:
        raise missing_split(root, "train")
    return None


def find_val(data: CfgNode, root: Path, finder: Finder, only_evaluates: bool = False) -> tuple[Listing | None, bool]:
    """The validation split, or None if it is to be held out, and whether it belongs to another data set."""
    if data.VAL_HOLDOUT:
        return None, False
    if data.VAL_PATH:
        other = Path(data.VAL_PATH).absolute()
        if not other.exists():
            raise DataError(f"DATA.VAL_PATH: there is no {other}. It must be a local path.")
        return _val_under(other, finder) or finder.as_split(other, "val"), True
    # A training table that is given as the data path is not its own validation split.
    if (root.is_dir() or data.TABLE.VAL) and (found := _val_under(root, finder)):
        return found, False
    if data.DATASET == "imagenet22k":
        other = root.parent / "ImageNet"
        if other.is_dir() and (found := finder.find_split(other, "val")):
            return found, True
        raise DataError(f"ImageNet-22k is validated on ImageNet-1k, which is not in {other}. Set DATA.VAL_PATH to it.")

    train = find_train(data, root, finder, required=not root.is_dir()) if finder.rules.finds_tables else None
    if train and train.table and (found := _val_of_table(train.table, finder)):
        return found, False
    is_bare = not root.is_dir() or not (train or split_is_deeper(root, "val") or split_is_deeper(root, "train"))
    if only_evaluates and is_bare and finder.rules.finds_tables:
        return finder.as_split(root, "val"), True
    if not root.is_dir():
        raise NoLabels(f"{root} is one split. Pass --data-path its folder, or set DATA.VAL_PATH or DATA.VAL_HOLDOUT.")
    raise missing_split(root, "val")


def _val_under(path: Path, finder: Finder) -> Listing | None:
    if table := finder.known_table(path, "val"):
        return finder.listing_of(table)
    return finder.find_split(path, "val") if path.is_dir() else None


def _val_of_table(train: Table, finder: Finder) -> Listing | None:
    official = download_table(train.root, "val") if download_table(train.file, "train") else None
    return finder.listing_of(official) if official and train.split == "train" else finder.other_rows(train)


def _report_layouts(finder: Finder, data: CfgNode, listings: dict[str, Listing | None]) -> None:
    found = {split: listing for split, listing in listings.items() if listing}
    for split, listing in found.items():
        log.info("%s: %s layout, %s", split, listing.layout, listing.origin)
        if listing.packed and listing.packed["short_side"]:
            for name in ("APPLY_EXIF", "BACKGROUND", "WHITE_LEVEL"):
                if (packed_with := listing.packed.get(name.lower())) != data[name]:
                    log.warning(
                        f"{listing.origin} was shrunk with DATA.{name} {packed_with}, which cannot be undone. "
                        f"For {data[name]} to take effect, pack the originals again."
                    )
    if finder.layout not in ("auto", *(listing.layout for listing in found.values())):
        shown = " and ".join(f"{listing.origin} ({listing.layout})" for listing in found.values())
        raise DataError(f"DATA.LAYOUT or --zip asks for the {finder.layout} layout, but there is only {shown}.")


def _evenly_spaced(index: Index) -> NDArray[np.bool_]:
    keep = np.zeros(len(index.records), bool)
    keep[np.linspace(0, len(keep) - 1, DEBUG_IMAGES).round().astype(int)] = True
    return keep
