"""From a config's data path to the training and validation sets."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.labels.base import UNLABELLED, Target
from vitkiln.data.labels.build import check_packed_kind, target_for
from vitkiln.data.labels.class_names import all_in_imagenet, class_list, labels_in
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.entries import NO_CLASS, WNID, Listing, NoLabels, NoValidationSplit
from vitkiln.data.sources.identity import MOST_READ
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import SPELLING
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source, open_source, refuse_folders_that_are_no_classes
from vitkiln.data.splits.doubts import refuse_doubts, refuse_unused_tables
from vitkiln.data.splits.finding import data_root, find_test, find_train, find_val, is_official_test, open_test_images
from vitkiln.data.splits.grouping import check_shared_groups, has_groups, with_groups
from vitkiln.data.splits.holdout import Holdout
from vitkiln.data.splits.separation import NOTHING_EARLIER, Earlier, separate
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path

DEBUG_IMAGES = 2048
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
# The share to hold out of at least this many training images, if the only other split is for testing.
_DEFAULT_HOLDOUT = {200_000: 0.02, 20_000: 0.1, 0: 0.2}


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
    earlier: Earlier = NOTHING_EARLIER,
    split: str = "val",
) -> tuple[ImageDataset | None, ImageDataset]:
    """Both splits, labelled in one class list. `classes` fixes that list.

    With `trains` true the training split must exist, and with false it is not returned. With None it is optional, and
    given splits keep their copies. `split` is the one to score, which takes validation's place.
    """
    data, decoding, target = config.DATA, Decoding.from_config(config), target_for(config)
    if split != "val":
        splits = _open_other_split(config, earlier, split, reindex)
    elif holdout := earlier.holdout(config):
        splits = _open_with_holdout(config, earlier, holdout, bool(classes), trains, reindex)
    else:
        try:
            splits = _open_given_splits(config, earlier, bool(classes), trains, reindex)
        except NoValidationSplit as cause:
            if trains is False:
                raise
            splits = _open_with_holdout(config, earlier, cause, bool(classes), trains, reindex)
    if data.DEBUG:
        splits = splits._replace(train=splits.train and for_debugging(splits.train), val=for_debugging(splits.val))
    train, val, _ = splits
    if any(each and NO_CLASS in each.classes and not len(each.index.captions) for each in (train, val)):
        raise NoLabels(f"{(train or val).origin} was packed without labels. Only distillation can train on it.")
    if train and NO_CLASS in train.classes:
        return _label_captioned(train if trains is not False else None, val, data, decoding)

    is_imagenets = splits.val_is_borrowed and not train
    classes = list(classes or target.class_list(train or val, data, "imagenet" if is_imagenets else data.DATASET))
    val_set = label_validation(splits, classes, config, earlier)
    train_set = labelled(train, classes, target, decoding) if train and trains is not False else None

    counts = f"{len(train_set)} training and " if train_set else ""
    note = "; validation in ImageNet-1k's, matched by wnid" if val_set.classes != classes else ""
    log.info("Data: %s%d %s images, %s%s", counts, len(val), SPLIT_TITLES[split], target.describe(classes), note)
    if train and train_set and 0 < len(train.classes) < len(classes) and WNID.fullmatch(classes[0]):
        log.warning(
            f"The data has {len(train.classes)} of ImageNet's classes, but the head has {len(classes):,}. For a head "
            "of only those, add --opts DATA.DATASET folder"
        )
    return train_set, val_set


def _open_given_splits(
    config: CfgNode, earlier: Earlier, has_classes: bool, trains: bool | None, reindex: bool
) -> Splits:
    data, root, finder = config.DATA, data_root(config), build_finder(config, earlier)
    val_listing, val_is_borrowed = find_val(data, root, finder, only_evaluates=trains is False)
    if spares_test_split(val_listing, data, earlier, trains):
        raise NoValidationSplit(f"{root} has no val split. Set DATA.VAL_HOLDOUT.")
    val = open_source(val_listing, reindex) if trains is False else None
    train_listing = None
    if val is None or has_groups(config) or _needs_training_split(val, has_classes, data.DATASET):
        train_listing = find_train(data, root, finder, required=bool(trains))
    _report_layouts(finder, data, {"train": train_listing, "val": val_listing})
    train = open_source(train_listing, reindex) if train_listing else None
    if train and not train.found.keys().isdisjoint(SPELLING):
        val_listing, val = find_val(data, root, finder.following(train.found), trains is False)[0], None
    val = with_groups(val or open_source(val_listing, reindex), config, root, required=False)
    if train and not val_is_borrowed:
        _check_same_spelling(train, val)
    is_confirmed = train and not set(val.classes).isdisjoint(train.classes)
    check_splits(
        {"train": train, "val": val} if train and trains is not False else {"val": val}, config, earlier, trains
    )
    _check_labels(train or val, None if is_confirmed else train_listing, config, earlier, has_classes)

    train = train and with_groups(train, config, root, required=trains is not False)
    if train and trains:
        is_cheap = _is_small(train) and not data.ALLOW_OVERLAP
        test = open_test_images(config, finder, train_listing, train.found) if is_cheap else None
        train, val = separate(train, val, test, earlier.split, config, True)
    elif train and train.cache_key != val.cache_key and not data.ALLOW_OVERLAP:
        check_shared_groups(train, val, "validation", config, refuses=trains is False)
    return Splits(train, val, val_is_borrowed)


def _open_with_holdout(
    config: CfgNode,
    earlier: Earlier,
    holdout: Holdout | NoValidationSplit,
    has_classes: bool,
    trains: bool | None,
    reindex: bool,
) -> Splits:
    """`holdout` may be the error for a missing validation split. It is raised, unless there is a test split."""
    data, root, finder = config.DATA, data_root(config), build_finder(config, earlier)
    is_asked = isinstance(holdout, Holdout)
    listing = find_train(data, root, finder, required=is_asked, may_be_bare=is_asked)
    if isinstance(holdout, NoValidationSplit) and not (listing and open_test_images(config, finder, listing, {})):
        raise holdout
    assert listing is not None
    _report_layouts(finder, data, {"train": listing})
    pool = open_source(listing, reindex)
    check_splits({"train": pool}, config, earlier, trains)
    _check_labels(pool, listing, config, earlier, has_classes)
    test = open_test_images(config, finder, listing, pool.found) if trains is not None and _is_small(pool) else None
    if not isinstance(holdout, Holdout):
        log.info(f"{root} has no validation split. Its test split is kept for --eval --split test.")
        holdout = default_holdout(config, len(pool), _DEFAULT_HOLDOUT)
    pool = with_groups(pool, config, root, required=not earlier.split)
    return Splits(*separate(pool, holdout, test, earlier.split, config, trains is not False), False)


def _is_small(train: Source) -> bool:
    """Otherwise listing the test split would slow the start. `--eval` then leaves out the test images' copies."""
    return len(train) <= MOST_READ and not train.makes_requests


def spares_test_split(val: Listing, data: CfgNode, earlier: Earlier, trains: bool | None) -> bool:
    """Whether `val` is really a download's test split, on which a new run must not choose its checkpoint."""
    is_chosen = trains is False or data.ALLOW_OVERLAP or data.VAL_PATH or earlier.split
    return bool(val.table and is_official_test(val.table) and not is_chosen)


def default_holdout(config: CfgNode, images: int, shares: dict[int, float]) -> Holdout:
    return replace(Holdout.of(config), share=next(share for least, share in shares.items() if images >= least))


def check_splits(splits: dict[str, Source], config: CfgNode, earlier: Earlier, trains: bool | None) -> None:
    """A run that has begun goes on training on its data. Only one of an earlier release may score doubtful data."""
    data = config.DATA
    if data.LAYOUT == "auto" and not (earlier.split or earlier.reading or data.TRAIN_FOLDERS):
        val_path = local_path(data.VAL_PATH).absolute() if data.VAL_PATH else None
        with muted():
            homes = {name: (val_path if name == "val" else None) or data_root(config) for name in splits}
        refuse_unused_tables({name: (homes[name], splits[name]) for name in splits}, build_finder(config, earlier))
    for name, source in splits.items():
        goes_on = name == "train" and trains is not False and earlier.split
        refuse_doubts(source.doubts, name, data.ALLOW, only_warns=bool(goes_on or earlier.reading))


def _check_labels(
    source: Source, listing: Listing | None, config: CfgNode, earlier: Earlier, has_classes: bool
) -> None:
    """The labels of a run that has begun are not refused again, and neither are those that a pack was made with."""
    if listing and config.DATA.LAYOUT == "auto" and not (config.DATA.ZIP_MODE or earlier.split):
        refuse_folders_that_are_no_classes(source, listing)
    check_packed_kind(source, target_for(config))
    for doubt in () if has_classes else target_for(config).doubts(source, config.DATA):
        only_warns = earlier.split or earlier.reading or (source.packed and doubt.name)
        refuse_doubts([doubt], "train", config.DATA.ALLOW, bool(only_warns))


def _open_other_split(config: CfgNode, earlier: Earlier, split: str, reindex: bool) -> Splits:
    """The test split, or the training split, to be scored."""
    data, root, finder = config.DATA, data_root(config), build_finder(config, earlier)
    if split == "train" and (holdout := earlier.holdout(config)):
        train = _open_with_holdout(config, earlier, holdout, True, None, reindex).train
        assert train is not None
        return Splits(None, train, False)
    listing = find_train(
        data, root, finder, required=split == "train" or not root.is_dir(), may_be_bare=split == "train"
    )
    if split == "test":
        find_test(data, root, finder, listing)  # If there is none, say so before indexing the training split.
    with muted() if split == "test" else nullcontext():
        train = with_groups(open_source(listing, reindex), config, root, required=False) if listing else None
    if split == "train":
        assert train is not None
        check_splits({"train": train}, config, earlier, trains=False)
        return Splits(None, train, False)
    listing = find_test(data, root, finder.following(train.found) if train else finder, listing)
    log.info("test: %s layout, %s", listing.layout, listing.origin)
    test = with_groups(open_source(listing, reindex), config, root, required=False)
    check_splits({"test": test}, config, earlier, trains=False)
    if train and not data.ALLOW_OVERLAP:
        is_scored = bool(earlier.split) and not earlier.reading
        check_shared_groups(train, test, "test", config, refuses=True, is_scored=is_scored)
    return Splits(train, test, False)


def build_finder(config: CfgNode, earlier: Earlier) -> Finder:
    data = config.DATA
    layout = "zip" if data.ZIP_MODE else data.LAYOUT
    finder = Finder(target_for(config), layout, data.FNAME_FORMAT, config.TEXT.ENABLED, data.TABLE, earlier.found)
    return earlier.adjust(finder) if earlier.adjust else finder


def for_debugging(source: Source) -> Source:
    log.warning(f"DATA.DEBUG: using at most {DEBUG_IMAGES} of the {len(source)} images of a split.")
    return source.select("debug", _evenly_spaced)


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
    return ImageDataset(source, classes, target.labels_in(classes, source, train), decoding, target)


def label_validation(splits: Splits, classes: list[str], config: CfgNode, earlier: Earlier) -> ImageDataset:
    train, val, target = splits.train, splits.val, target_for(config)
    check_packed_kind(val, target)
    if splits.val_is_borrowed or not train or val.declared_classes not in (None, classes):
        own_classes = target.validation_classes(classes, val, config.DATA.DATASET)
        classes, train = own_classes, train if own_classes is classes else None
    refuse_doubts(target.doubts_in(classes, val, train), "val", config.DATA.ALLOW, only_warns=bool(earlier.reading))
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
    train_set = ImageDataset(train, classes, [UNLABELLED], decoding, OneClass()) if train else None
    return train_set, ImageDataset(val, classes, labels_in(classes, val), decoding, OneClass())


def _report_layouts(finder: Finder, data: CfgNode, listings: dict[str, Listing | None]) -> None:
    found = {split: listing for split, listing in listings.items() if listing}
    for split, listing in found.items():
        log.info("%s: %s layout, %s", split, listing.layout, listing.origin)
        if listing.packed and listing.packed["short_side"]:
            for name in ("APPLY_EXIF", "BACKGROUND", "WHITE_LEVEL"):
                if data[name] not in (AUTO, packed_with := listing.packed.get(name.lower())):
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
