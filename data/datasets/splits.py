"""From a config's data path to the training and validation sets."""

import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import is_set
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted

from ..reading_rules import ReadingRules, rules_of
from ..sources.decode import Decoding
from ..sources.entries import NO_CLASS, Found, Listing, NoLabels
from ..sources.index import Index
from ..sources.labels import SPELLING
from ..sources.layouts import Finder
from ..sources.source import Source, open_source, refuse_folders_that_are_no_classes
from ..targets.base import UNLABELLED, Target
from ..targets.build import check_packed_kind, target_for
from ..targets.class_names import all_in_imagenet, class_list, labels_in
from ..targets.one_class import OneClass
from .finding import data_root, find_test, find_train, find_val
from .grouping import warn_of_shared_groups, with_groups
from .holdout import Holdout, hold_out, holds_out
from .images import ImageDataset
from .overlap import warn_of_copies, warn_of_shared_files

DEBUG_IMAGES = 2048
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}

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
    split: str = "val",
) -> tuple[ImageDataset | None, ImageDataset]:
    """Both splits, labelled in one class list. `classes` fixes that list.

    With `trains` true the training split must exist, with false it is not returned, and with None it is optional.
    `split` is the one to score, which takes validation's place.
    """
    data, decoding, target = config.DATA, Decoding.from_config(config), target_for(config)
    finder = build_finder(config, earlier)
    try:
        if split == "val":
            splits = _open_splits(config, finder, bool(classes), trains, reindex)
        else:
            splits = _open_other_split(config, replace(finder, rules=finder.rules.with_tables()), split, reindex)
    except DataError:
        if finder.rules.finds_tables or split != "val":
            raise
        splits = _open_splits(config, replace(finder, rules=finder.rules.with_tables()), bool(classes), trains, reindex)
    train, val = splits.train, splits.val
    if any(each and NO_CLASS in each.classes and not len(each.index.captions) for each in (train, val)):
        raise NoLabels(f"{(train or val).origin} was packed without labels. Only distillation can train on it.")
    if train and NO_CLASS in train.classes:
        return _label_captioned(train if trains is not False else None, val, data, decoding)

    is_imagenets = splits.val_is_borrowed and not train
    classes = list(classes or target.class_list(train or val, data, "imagenet" if is_imagenets else data.DATASET))
    val_set = label_validation(splits, classes, config)
    train_set = labelled(train, classes, target, decoding) if train and trains is not False else None

    counts = f"{len(train_set)} training and " if train_set else ""
    note = "; validation in ImageNet-1k's, matched by wnid" if val_set.classes != classes else ""
    log.info("Data: %s%d %s images, %s%s", counts, len(val), SPLIT_TITLES[split], target.describe(classes), note)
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
    train = train and with_groups(train, config, root, required=val is None or trains is not False)
    if val is None:
        assert train is not None
        train, val = hold_out(train, Holdout.of(config), rules)
    else:
        val = with_groups(val, config, root, required=False)
    return checked_splits(Splits(train, val, val_is_borrowed), data)


def _open_other_split(config: CfgNode, finder: Finder, split: str, reindex: bool) -> Splits:
    """The test split, or the training split, to be scored."""
    data, root, rules = config.DATA, data_root(config), finder.rules
    listing = find_train(
        data, root, finder, required=split == "train" or not root.is_dir(), may_be_bare=split == "train"
    )
    if split == "test":
        find_test(data, root, finder, listing)  # If there is none, say so before indexing the training split.
    with muted() if split == "test" else nullcontext():
        train = with_groups(_open(listing, reindex, rules), config, root, required=False) if listing else None
    if split == "train":
        assert train is not None
        return Splits(None, hold_out(train, Holdout.of(config), rules)[0] if holds_out(config) else train, False)
    listing = find_test(data, root, finder.following(train.found) if train else finder, listing)
    log.info("test: %s layout, %s", listing.layout, listing.origin)
    test = with_groups(_open(listing, reindex, rules), config, root, required=False)
    _warn_of_overlap_with_validation(config, finder, test)
    return checked_splits(Splits(train, test, False), data, "test")


def _warn_of_overlap_with_validation(config: CfgNode, finder: Finder, test: Source) -> None:
    """Validation chooses the checkpoint, which the test images must not help to do."""
    root = data_root(config)
    try:
        with muted():
            listing, _ = find_val(config.DATA, root, finder.following(test.found))
            val = listing and with_groups(_open(listing, False, finder.rules), config, root, required=False)
    except DataError:
        return
    if val and (val.origin, val.fingerprint) != (test.origin, test.fingerprint):
        warn_of_shared_groups(val, test, ("validation", "test"))
        warn_of_copies(val, test, ("validation", "test"))


def build_finder(config: CfgNode, earlier: FoundBySplit) -> Finder:
    data, target, rules = config.DATA, target_for(config), rules_of(config)
    if target != OneClass() or any(is_set(config, f"DATA.TABLE.{name}") for name in data.TABLE):
        rules = rules.with_tables()
    layout = "zip" if data.ZIP_MODE else data.LAYOUT
    return Finder(target, layout, data.FNAME_FORMAT, config.TEXT.ENABLED, data.TABLE, rules, earlier)


def checked_splits(splits: Splits, data: CfgNode, title: str = "validation") -> Splits:
    """Warns of overlap, and applies `DATA.DEBUG`."""
    train, val, val_is_borrowed = splits
    if train:
        warn_of_shared_files(train, val, held_out="holdout" in val.found, title=title)
        warn_of_shared_groups(train, val, ("training", title))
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
