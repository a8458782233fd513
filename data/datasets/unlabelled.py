"""`DATA.UNLABELLED`: any images as the training set, for a loss that uses no labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.places import local_path

from ..reading_rules import TODAY
from ..sources.decode import Decoding
from ..sources.entries import NO_CLASS, Listing, NoLabels, visible
from ..sources.layouts import Finder
from ..sources.source import Source, open_source
from ..sources.split_names import holds_classes, named_for, numbered_shards
from ..sources.unlabelled import holds_images, unlabelled_listing, without_classes
from ..targets.build import target_for
from ..targets.no_labels import Unlabelled
from .finding import data_root, find_test, find_train, find_val
from .grouping import with_groups
from .holdout import Holdout, hold_out, holds_out
from .images import ImageDataset
from .splits import (
    NOTHING_FOUND,
    FoundBySplit,
    Splits,
    build_finder,
    checked_splits,
    label_validation,
    labelled,
)

log = logging.getLogger("vitkiln")

# The share to hold out of a set with at least this many images, if there is no validation split.
_DEFAULT_HOLDOUT = {200_000: 0.005, 200: 0.05, 0: 0.25}


def open_unlabelled(
    config: CfgNode,
    classes: Sequence[str] | None,
    *,
    trains: bool | None,
    reindex: bool = False,
    earlier: FoundBySplit = NOTHING_FOUND,
    split: str = "val",
) -> tuple[ImageDataset | None, ImageDataset]:
    """`classes` are the teacher's. Validation keeps its labels if it has any."""
    data, root, decoding = config.DATA, data_root(config), Decoding.from_config(config)
    train_paths, val_paths = _find_images(root)
    finder, ignoring_labels = build_finder(config, earlier), Finder(Unlabelled())
    listed, val = _listed_training_images(data, root, finder), None
    if split == "test":
        val = open_source(find_test(data, root, finder, listed), reindex)
    elif split == "val" and not holds_out(config) and (data.VAL_PATH or data.TABLE.VAL or val_paths or listed):
        val = _open_validation(data, root, finder, val_paths, reindex)

    train = None
    if trains is not False or val is None:
        listing = (
            without_classes(listed, ignoring_labels) if listed else unlabelled_listing(train_paths, ignoring_labels)
        )
        train = open_source(listing, reindex)
        log.info(f"train: every image in {train.origin}, without labels")
    if val is None:
        assert train is not None
        train, holdout = with_groups(train, config, root, required=split == "val"), Holdout.of(config)
        if split == "train":
            val = hold_out(train, holdout, TODAY)[0] if holds_out(config) else train
            train = None
        else:
            usual = next(share for least, share in _DEFAULT_HOLDOUT.items() if len(train) >= least)
            train, val = hold_out(train, holdout if holds_out(config) else replace(holdout, share=usual), TODAY)
    train, val, _ = checked_splits(Splits(train, val, False), data)

    if val.classes == [NO_CLASS]:
        val_set = labelled(val, classes or [], Unlabelled(), decoding)
    else:
        classes = list(classes or target_for(config).class_list(val, data, data.DATASET))
        val_set = label_validation(Splits(None, val, True), classes, config)
    train_set = labelled(train, classes or [], Unlabelled(), decoding) if train and trains is not False else None
    kind = "labelled" if val_set.labelled else "unlabelled"
    log.info(f"Data: {len(train_set or ())} unlabelled training and {len(val)} {kind} validation images")
    return train_set, val_set


def _listed_training_images(data: CfgNode, root: Path, finder: Finder) -> Listing | None:
    """A table or a list of folders also says which images are not for training."""
    try:
        listing = find_train(data, root, finder, required=not root.is_dir())
    except DataError:
        if data.TABLE.TRAIN or data.TRAIN_FOLDERS:
            raise
        return None
    if data.TRAIN_FOLDERS:
        return unlabelled_listing([root / name for name in data.TRAIN_FOLDERS], finder)
    return listing if listing and listing.table else None


def _find_images(root: Path) -> tuple[list[Path], list[Path]]:
    """The paths of the training and the validation images. The second list may be empty."""
    if not root.is_dir() or holds_classes(root):
        return [root], []
    train, val = _named_paths(root, "train"), _named_paths(root, "val")
    if train or not val:
        return train or [root], val
    named = {*named_for(root, "val"), *val}
    others = [Path(child.path) for child in visible(root) if child.is_dir() or holds_images(child.name)]
    others = [path for path in others if path not in named]
    return (others, val) if others else (val, [])


def _named_paths(root: Path, split: str) -> list[Path]:
    """A split may be there as a folder, as its archive and as a list, which must not count three times."""
    named = sorted(named_for(root, split), key=lambda path: (not path.is_dir(), not holds_images(path.name)))
    return numbered_shards(root, split) or named[:1]


def _open_validation(data: CfgNode, root: Path, finder: Finder, paths: list[Path], reindex: bool) -> Source | None:
    try:
        listing, _ = find_val(data, root, finder)
        assert listing is not None
        return open_source(listing, reindex)
    except NoLabels as cause:
        if data.VAL_PATH:
            other = local_path(data.VAL_PATH).absolute()
            paths = (other.is_dir() and _named_paths(other, "val")) or [other]
        if not paths:
            return None
        log.info(f"Validating by agreement with the teacher. {cause}")
        return open_source(unlabelled_listing(paths, Finder(Unlabelled())), reindex)
