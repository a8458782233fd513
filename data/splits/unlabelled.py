"""Training images without labels: any images under `DATA.UNLABELLED`, or those that `DATA.UNLABELLED_PATH` adds."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.labels.build import target_for
from vitkiln.data.labels.no_labels import Unlabelled
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.entries import NO_CLASS, Listing, NoLabels, visible
from vitkiln.data.sources.identity import is_among, with_ids
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.sources.split_names import holds_classes, named_for, numbered_shards
from vitkiln.data.sources.tables.groups import NO_GROUP
from vitkiln.data.sources.unlabelled import holds_images, unlabelled_listing, without_classes
from vitkiln.data.splits.finding import data_root, find_test, find_train, find_val, open_test_images
from vitkiln.data.splits.grouping import has_groups, with_groups
from vitkiln.data.splits.opening import (
    Splits,
    build_finder,
    check_splits,
    default_holdout,
    for_debugging,
    label_validation,
    labelled,
    spares_test_split,
)
from vitkiln.data.splits.separation import NOTHING_EARLIER, Earlier, separate
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path

# The share to hold out of a set with at least this many images, if there is no validation split.
_DEFAULT_HOLDOUT = {200_000: 0.005, 200: 0.05, 0: 0.25}


def open_unlabelled(
    config: CfgNode,
    classes: Sequence[str] | None,
    *,
    trains: bool | None,
    reindex: bool = False,
    earlier: Earlier = NOTHING_EARLIER,
    split: str = "val",
) -> tuple[ImageDataset | None, ImageDataset]:
    """`classes` are the teacher's. Validation keeps its labels if it has any."""
    data, root, decoding = config.DATA, data_root(config), Decoding.from_config(config)
    train_paths, val_paths = _find_images(root)
    finder, ignoring_labels, holdout = build_finder(config, earlier), Finder(Unlabelled()), earlier.holdout(config)
    listed, val = _listed_training_images(data, root, finder, bool(holdout)), None
    if split == "test":
        val = open_source(find_test(data, root, finder, listed), reindex)
    elif split == "val" and not holdout and (data.VAL_PATH or data.TABLE.VAL or val_paths or listed):
        val = _open_validation(config, earlier, val_paths, reindex, trains)
    if val:
        check_splits({split: val}, config, earlier, trains)
    val = val and with_groups(val, config, root, required=False)

    train = None
    if trains is not False or val is None:
        listing = (
            without_classes(listed, ignoring_labels) if listed else unlabelled_listing(train_paths, ignoring_labels)
        )
        required = val is None and split == "val" and not earlier.split
        train = with_groups(open_source(listing, reindex), config, root, required)
        log.info(f"train: every image in {train.origin}, without labels")
        test = open_test_images(config, finder, listed, train.found)
        if split == "val" and not (val or holdout):
            holdout = default_holdout(config, len(train), _DEFAULT_HOLDOUT)
        if scored := holdout or (trains and val):
            train, val = separate(train, scored, test, earlier.split, config, trains is not False or split == "train")
        if split == "train":
            train, val = None, train
    assert val is not None
    if data.DEBUG:
        train, val = train and for_debugging(train), for_debugging(val)

    if val.classes == [NO_CLASS]:
        val_set = labelled(val, classes or [], Unlabelled(), decoding)
    else:
        classes = list(classes or target_for(config).class_list(val, data, data.DATASET))
        val_set = label_validation(Splits(None, val, True), classes, config, earlier)
    train_set = labelled(train, classes or [], Unlabelled(), decoding) if train and trains is not False else None
    kind = "labelled" if val_set.labelled else "unlabelled"
    log.info(f"Data: {len(train_set or ())} unlabelled training and {len(val)} {kind} validation images")
    return train_set, val_set


def _listed_training_images(data: CfgNode, root: Path, finder: Finder, may_be_bare: bool) -> Listing | None:
    """A table or a list of folders also says which images are not for training."""
    try:
        listing = find_train(data, root, finder, not root.is_dir(), may_be_bare)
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


def _open_validation(
    config: CfgNode, earlier: Earlier, paths: list[Path], reindex: bool, trains: bool | None
) -> Source | None:
    data = config.DATA
    try:
        listing, _ = find_val(data, data_root(config), build_finder(config, earlier))
        return None if spares_test_split(listing, data, earlier, trains) else open_source(listing, reindex)
    except NoLabels as cause:
        if data.VAL_PATH:
            other = local_path(data.VAL_PATH).absolute()
            paths = (other.is_dir() and _named_paths(other, "val")) or [other]
        if not paths:
            return None
        log.info(f"Validating by agreement with the teacher. {cause}")
        return open_source(unlabelled_listing(paths, Finder(Unlabelled())), reindex)


def add_unlabelled(train: ImageDataset, val: ImageDataset, config: CfgNode, earlier: Earlier) -> ImageDataset:
    """The path may well hold the labelled images too. Those and their copies are left out, by their bytes."""
    data, finder, path = config.DATA, build_finder(config, earlier), local_path(config.DATA.UNLABELLED_PATH).absolute()
    if not path.exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {data.UNLABELLED_PATH}.")
    column = val.source.found.get("group column") if val.source.holdout or has_groups(config) else None
    if column and not (data.ALLOW_OVERLAP or earlier.split):
        raise DataError(
            f"The images in DATA.UNLABELLED_PATH have no {column}, so they may be of a validation or test group. Give "
            "the groups by DATA.GROUP_PATTERN or, if none of them is, add --opts DATA.ALLOW_OVERLAP true"
        )
    test = open_test_images(
        config, finder, find_train(data, data_root(config), finder, required=False), train.source.found
    )
    own, *scored = (with_ids(source, reads=True) for source in (train.source, val.source, test) if source)
    found = open_source(unlabelled_listing([path], Finder(Unlabelled())))
    found = with_ids(with_groups(found, config, path, required=False), reads=True)
    labelled = (own.whole, val.source.whole, own, *scored)
    is_new = ~is_among(found.identities, np.concatenate([source.identities for source in labelled]))
    if len(groups := found.index.split_groups):
        is_new &= ~np.isin(groups, np.concatenate([source.index.split_groups for source in scored])) | (
            groups == NO_GROUP
        )
    if not is_new.any():
        raise DataError(
            f"DATA.UNLABELLED_PATH: all {len(found)} images in {data.UNLABELLED_PATH} are among the labelled ones."
        )
    new = found.keeping(is_new)
    log.info(
        f"Adding {len(new)} unlabelled images from {found.origin}. {len(found) - len(new)} others there are training, "
        f"validation or test images, or copies of them{', or share their groups' * bool(data.GROUP_PATTERN)}."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(own.with_unlabelled(new), train.classes, labels, train.decoding, train.target)
    joined.added_unlabelled = len(new)
    return joined
