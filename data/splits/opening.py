"""From a data path to its training and validation sets. `open_data_path` is the way in."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.labels.base import UNLABELLED, Target, Unlabelled
from vitkiln.data.labels.build import check_packed_kind
from vitkiln.data.labels.class_names import all_in_imagenet, class_list
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.entries import NO_CLASS, WNID, Listing, NoLabels, NoTestSplit, NoValidationSplit, WrongLevel
from vitkiln.data.sources.identity import MOST_READ, is_among, with_ids
from vitkiln.data.sources.labels import SPELLING
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source, open_source
from vitkiln.data.sources.unlabelled import unlabelled_listing, without_classes
from vitkiln.data.splits.checks import check_decimal_marks, check_labels, check_splits, raise_or_warn
from vitkiln.data.splits.corrections import Corrections
from vitkiln.data.splits.finding import (
    advise_tables,
    find_images_to_split,
    find_test,
    find_train,
    find_training_list,
    find_val,
    is_official_test,
    open_test_images,
    require_train,
    split_paths,
    unlabelled_paths,
)
from vitkiln.data.splits.grouping import check_shared_groups, is_in_groups, with_groups
from vitkiln.data.splits.holdout import Holdout
from vitkiln.data.splits.separation import hold_out, separate_given
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path

DEBUG_IMAGES = 2048
SPLIT_TITLES = {"train": "training", "val": "validation", "test": "test"}
# The share to hold out of at least this many training images, if there is no validation split.
_LABELLED_SHARES = {200_000: 0.02, 20_000: 0.1, 0: 0.2}
_UNLABELLED_SHARES = {200_000: 0.005, 200: 0.05, 0: 0.25}
_IGNORES_LABELS = Finder(Unlabelled())


class Purpose(Enum):
    TRAIN = auto()  # The training split must exist, and loses its copies of scored images.
    SCORE = auto()  # No training set is returned.
    INSPECT = auto()  # For `check-data` and `pack`. The training split is optional, and keeps its copies.


Datasets = tuple[ImageDataset | None, ImageDataset]


class _Splits(NamedTuple):
    train: Source | None
    val: Source  # Or the split that is scored in its place.
    val_is_borrowed: bool = False  # Whether validation comes from another data set, as ImageNet-22k's does.


def open_data_path(spec: DataSpec, purpose: Purpose, split: str = "val") -> Datasets:
    """Return the training set and the set to score, labelled in one class list.

    With `Purpose.SCORE`, `split` may also be "train" or "test".
    """
    try:
        if spec.unlabelled:
            splits = _open_unlabelled(spec, purpose, split)
        elif split == "val":
            splits = _open_labelled(spec, purpose)
        else:
            splits = _open_test(spec) if split == "test" else _Splits(None, _open_train(spec))
        if spec.debug:
            splits = splits._replace(train=splits.train and for_debugging(splits.train), val=for_debugging(splits.val))
        train, val = (
            _without_labels(splits, spec, purpose) if spec.unlabelled else _with_labels(splits, spec, purpose, split)
        )
    except (NoLabels, NoTestSplit, WrongLevel) as error:
        advice = advise_tables(spec, split if purpose is Purpose.SCORE else "train")
        advice = [line for line in advice if line.removeprefix("Not used: ") not in str(error)]
        raise type(error)(f"{error}{indented(advice)}") from None
    if not spec.corrections:
        return train, val
    corrections = Corrections(spec, [each.source for each in (train, val) if each])
    return train and corrections.apply(train, "training"), corrections.apply(val, SPLIT_TITLES[split])


def open_test_split(spec: DataSpec, train: ImageDataset | None, val: ImageDataset) -> ImageDataset | None:
    """Return the test split as it is given, or None if the data has no usable one of its own."""
    as_given = replace(spec, allow_overlap=True, classes=(train or val).classes)
    try:
        test = open_data_path(as_given, Purpose.SCORE, "test")[1]
    except NoTestSplit:
        return None
    except DataError as error:
        log.warning(f"The test split is left out. {error}")
        return None
    return None if (val.source.origin, val.fingerprint) == (test.source.origin, test.fingerprint) else test


def for_debugging(source: Source) -> Source:
    """Return evenly spaced images of a split, for `DATA.DEBUG`."""
    log.warning(f"DATA.DEBUG: using at most {DEBUG_IMAGES} of the {len(source)} images of a split.")
    chosen = np.linspace(0, len(source) - 1, DEBUG_IMAGES).round().astype(int)
    return source.select("debug", lambda _: np.isin(np.arange(len(source)), chosen))


# ----------------------------------------------------------------------------------------------------------------------
# Opening labelled splits
# ----------------------------------------------------------------------------------------------------------------------
def _open_labelled(spec: DataSpec, purpose: Purpose) -> _Splits:
    if spec.holdout:
        return _open_with_holdout(spec, purpose, require_train(spec, may_be_bare=True))
    try:
        return _open_given(spec, purpose)
    except NoValidationSplit:
        if purpose is Purpose.SCORE or not (listing := find_images_to_split(spec)):
            raise
    return _open_with_holdout(spec, purpose, listing)


def _open_given(spec: DataSpec, purpose: Purpose) -> _Splits:
    only_scores = purpose is Purpose.SCORE
    val_listing, val_is_borrowed = find_val(spec, spec.finder, may_be_bare=only_scores)
    if _must_spare(val_listing, spec, purpose):
        raise NoValidationSplit(f"{spec.root} has no val split. Set DATA.VAL_HOLDOUT.")
    val = open_source(val_listing, spec.reindex) if only_scores else None
    train_listing = None
    if val is None or _scoring_needs_train(val, spec):
        train_listing = require_train(spec) if purpose is Purpose.TRAIN else find_train(spec)
    _report_layouts(spec.layout, {"train": train_listing, "val": val_listing})
    train = open_source(train_listing, spec.reindex) if train_listing else None
    if train and not train.schema.keys().isdisjoint(SPELLING):
        val_listing, _ = find_val(spec, spec.finder.following(train.schema), may_be_bare=only_scores)
        val = None
    val = with_groups(val or open_source(val_listing, spec.reindex), spec.grouping, spec.root)

    if train and not val_is_borrowed:
        check_decimal_marks(train, val)
    check_splits({"train": train, "val": val} if train and not only_scores else {"val": val}, spec, only_scores)
    shares_classes = train and not set(val.classes).isdisjoint(train.classes)  # Then its folders are classes.
    check_labels(train or val, None if shares_classes else train_listing, spec)
    if train is None:
        return _Splits(None, val, val_is_borrowed)

    train = with_groups(train, spec.grouping, spec.root, required=not only_scores)
    if purpose is Purpose.TRAIN:
        if spec.corrections:  # Training keeps its copy of an image that validation loses.
            val = Corrections(spec, [train, val]).without_dropped(val, "validation")
        test = None if spec.allow_overlap else _test_images_if_cheap(spec, train_listing, train)
        train, val = separate_given(train, val, test, spec)
    elif train.cache_key != val.cache_key and not spec.allow_overlap:
        check_shared_groups(train, val, "validation", only_scores and spec.grouping.is_named, refuses_plain=False)
    return _Splits(train, val, val_is_borrowed)


def _open_with_holdout(spec: DataSpec, purpose: Purpose, listing: Listing) -> _Splits:
    _report_layouts(spec.layout, {"train": listing})
    pool = open_source(listing, spec.reindex)
    check_splits({"train": pool}, spec, purpose is Purpose.SCORE)
    check_labels(pool, listing, spec)
    test = None if purpose is Purpose.INSPECT else _test_images_if_cheap(spec, listing, pool)
    if not spec.holdout:
        of_test = " Its test split is kept for --eval --split test." if test else ""
        log.info(f"{spec.root} has no validation split, so some of its images are held out.{of_test}")
    holdout = spec.holdout or _default_holdout(spec, len(pool), _LABELLED_SHARES)
    pool = with_groups(pool, spec.grouping, spec.root, required=not spec.previous.split)
    return _Splits(*hold_out(pool, holdout, test, spec, trains=purpose is not Purpose.SCORE))


def _open_train(spec: DataSpec) -> Source:
    """Open the training split, to be scored."""
    listing = require_train(spec, may_be_bare=True)
    if spec.holdout and (train := _open_with_holdout(spec, Purpose.INSPECT, listing).train):
        return train
    train = with_groups(open_source(listing, spec.reindex), spec.grouping, spec.root)
    check_splits({"train": train}, spec, only_scores=True)
    return train


def _open_test(spec: DataSpec) -> _Splits:
    """Open the test split, to be scored. The training split tells what its labels mean, and which groups it shares."""
    train_listing, train = find_train(spec), None
    listing = find_test(spec, spec.finder, train_listing)  # If there is none, say so before indexing.
    if train_listing:
        with muted():
            train = with_groups(open_source(train_listing, spec.reindex), spec.grouping, spec.root)
        listing = find_test(spec, spec.finder.following(train.schema), train_listing)
    log.info("test: %s layout, %s", listing.layout, listing.origin)
    test = with_groups(open_source(listing, spec.reindex), spec.grouping, spec.root)
    check_splits({"test": test}, spec, only_scores=True)
    if train and not spec.allow_overlap:
        refuses_plain = bool(spec.previous.split) and not spec.previous.legacy_rules
        check_shared_groups(train, test, "test", spec.grouping.is_named, refuses_plain)
    return _Splits(train, test)


def _scoring_needs_train(val: Source, spec: DataSpec) -> bool:
    """Return whether scoring needs the training split, for its groups or its labels. Indexing it can take minutes."""
    if val.origin == spec.root and not spec.root.is_dir():  # The file that is scored is all there is.
        return False
    if spec.grouping.is_named or val.index.numbers:
        return True
    if spec.classes:
        return False
    is_imagenets = spec.dataset != "folder" and val.classes and all_in_imagenet(val.classes)
    return not (is_imagenets and val.schema.keys().isdisjoint(SPELLING))


def _must_spare(val: Listing, spec: DataSpec, purpose: Purpose) -> bool:
    """Return whether `val` is really a download's test split, on which a new run must not choose its checkpoint."""
    is_chosen = purpose is Purpose.SCORE or spec.allow_overlap or spec.val_path or spec.previous.split
    return bool(val.table and is_official_test(val.table) and not is_chosen)


def _test_images_if_cheap(spec: DataSpec, listing: Listing | None, train: Source) -> Source | None:
    """Return the test images, unless listing them would slow the start. `--eval` then leaves out their copies."""
    return (
        open_test_images(spec, listing, train.schema) if len(train) <= MOST_READ and not train.makes_requests else None
    )


def _default_holdout(spec: DataSpec, images: int, shares: Mapping[int, float]) -> Holdout:
    return replace(spec.holdout_keys, share=next(share for least, share in shares.items() if images >= least))


def _report_layouts(layout: str, listings: Mapping[str, Listing | None]) -> None:
    present = {split: listing for split, listing in listings.items() if listing}
    for split, listing in present.items():
        log.info("%s: %s layout, %s", split, listing.layout, listing.origin)
    if layout not in ("auto", *(listing.layout for listing in present.values())):
        shown = " and ".join(f"{listing.origin} ({listing.layout})" for listing in present.values())
        raise DataError(f"DATA.LAYOUT or --zip asks for the {layout} layout, but there is only {shown}.")


# ----------------------------------------------------------------------------------------------------------------------
# Opening images without labels
# ----------------------------------------------------------------------------------------------------------------------
def _open_unlabelled(spec: DataSpec, purpose: Purpose, split: str) -> _Splits:
    """Open the training images without their labels. A given split that is scored keeps its own."""
    train_paths, val_paths = unlabelled_paths(spec.root)
    listed, val = find_training_list(spec), None
    if split == "test":
        val = open_source(find_test(spec, spec.finder, listed), spec.reindex)
    elif split == "val" and not spec.holdout and (val_paths or listed or spec.val_path or spec.table_keys["VAL"]):
        val = _open_val_beside_unlabelled(spec, purpose, val_paths)
    if val:
        check_splits({split: val}, spec, purpose is Purpose.SCORE)
        val = with_groups(val, spec.grouping, spec.root)
        if purpose is Purpose.SCORE:
            return _Splits(None, val)

    listing = without_classes(listed, _IGNORES_LABELS) if listed else unlabelled_listing(train_paths, _IGNORES_LABELS)
    draws_holdout = val is None and split == "val" and not spec.previous.split
    train = with_groups(open_source(listing, spec.reindex), spec.grouping, spec.root, required=draws_holdout)
    log.info(f"train: every image in {train.origin}, without labels")
    if val and purpose is Purpose.TRAIN:
        train, val = separate_given(train, val, open_test_images(spec, listed, train.schema), spec)
    elif not val and (spec.holdout or split == "val"):
        holdout = spec.holdout or _default_holdout(spec, len(train), _UNLABELLED_SHARES)
        test = open_test_images(spec, listed, train.schema)
        train, val = hold_out(train, holdout, test, spec, trains=purpose is not Purpose.SCORE or split == "train")
    return _Splits(train, val) if val and split != "train" else _Splits(None, train)


def _open_val_beside_unlabelled(spec: DataSpec, purpose: Purpose, paths: list[Path]) -> Source | None:
    """Open the validation split with its labels or, if it has none, the images at `paths`."""
    try:
        listing, _ = find_val(spec, spec.finder)
        return None if _must_spare(listing, spec, purpose) else open_source(listing, spec.reindex)
    except NoLabels as cause:
        if other := spec.val_root:
            paths = (other.is_dir() and split_paths(other, "val")) or [other]
        if not paths:
            return None
        log.info(f"Validating by agreement with the teacher. {cause}")
        return open_source(unlabelled_listing(paths, _IGNORES_LABELS), spec.reindex)


def add_unlabelled(train: ImageDataset, val: ImageDataset, path: str, spec: DataSpec) -> ImageDataset:
    """Return the training set with the images under `path` at its end.

    The path may well hold the labelled images too. Those and their copies are left out, by their bytes.
    """
    if not (root := local_path(path).absolute()).exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {path}.")
    column = val.source.schema.get("group column") if val.source.holdout or spec.grouping.is_named else None
    if column and not (spec.allow_overlap or spec.previous.split):
        raise DataError(
            f"The images in DATA.UNLABELLED_PATH have no {column}, so they may be of a validation or test group. Give "
            "the groups by DATA.GROUP_PATTERN or, if none of them is, add --opts DATA.ALLOW_OVERLAP true"
        )
    test = open_test_images(spec, find_train(spec), train.source.schema)
    own, *scored = (with_ids(source, reads=True) for source in (train.source, val.source, test) if source)
    extra = with_groups(open_source(unlabelled_listing([root], _IGNORES_LABELS)), spec.grouping, root)
    extra = with_ids(extra, reads=True)
    labelled = np.concatenate([source.identities for source in (own.whole, val.source.whole, own, *scored)])
    scored_groups = np.concatenate([source.index.split_groups for source in scored])
    is_new = ~(is_among(extra.identities, labelled) | is_in_groups(extra, scored_groups))
    if not is_new.any():
        raise DataError(f"DATA.UNLABELLED_PATH: all {len(extra)} images in {path} are among the labelled ones.")

    new = extra.keeping(is_new)
    log.info(
        f"Adding {len(new)} unlabelled images from {extra.origin}. {len(extra) - len(new)} others there are training, "
        f"validation or test images, or copies of them{', or share their groups' if spec.grouping.pattern else ''}."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(own.with_unlabelled(new), train.classes, labels, train.decoding, train.target)
    joined.added_unlabelled = len(new)
    return joined


# ----------------------------------------------------------------------------------------------------------------------
# Giving the splits their class list and labels
# ----------------------------------------------------------------------------------------------------------------------
def _with_labels(splits: _Splits, spec: DataSpec, purpose: Purpose, split: str) -> Datasets:
    train, val, target = splits.train, splits.val, spec.target
    if any(each and NO_CLASS in each.classes and not len(each.index.captions) for each in (train, val)):
        raise NoLabels(f"{(train or val).origin} was packed without labels. Only distillation can train on it.")
    if train and NO_CLASS in train.classes:
        return _with_captions(None if purpose is Purpose.SCORE else train, val, spec)

    dataset = "imagenet" if splits.val_is_borrowed and not train else spec.dataset
    classes = list(spec.classes or target.find_classes(train or val, dataset))
    val_set = _label_validation(splits, classes, spec)
    train_set = _dataset(train, classes, target, spec) if train and purpose is not Purpose.SCORE else None

    counts = f"{len(train_set)} training and " if train_set else ""
    note = "; validation in ImageNet-1k's, matched by wnid" if val_set.classes != classes else ""
    log.info("Data: %s%d %s images, %s%s", counts, len(val), SPLIT_TITLES[split], target.describe(classes), note)
    if train and train_set and 0 < len(train.classes) < len(classes) and WNID.fullmatch(classes[0]):
        log.warning(
            f"The data has {len(train.classes)} of ImageNet's classes, but the head has {len(classes):,}. For a head "
            "of only those, add --opts DATA.DATASET folder"
        )
    return train_set, val_set


def _with_captions(train: Source | None, val: Source, spec: DataSpec) -> Datasets:
    """Label validation in its own classes, since the training images have only captions."""
    if NO_CLASS in val.classes:
        raise DataError(
            f"{val.origin} has captions but no classes to validate on. Set DATA.VAL_PATH to a labelled set."
        )
    if train and len(train.classes) > 1:
        raise DataError(f"Only some images of {train.origin} have a .cls file. Give one to all, or to none.")
    classes = class_list(val, spec.dataset)
    log.info("Data: %d captioned and %d validation images, %d classes", len(train or ()), len(val), len(classes))
    train_set = ImageDataset(train, classes, [UNLABELLED], spec.decoding, OneClass()) if train else None
    return train_set, _dataset(val, classes, OneClass(), spec)


def _without_labels(splits: _Splits, spec: DataSpec, purpose: Purpose) -> Datasets:
    """Label only validation, if it has labels. `spec.classes` are the teacher's."""
    train, val, classes = splits.train, splits.val, list(spec.classes or ())
    if val.classes == [NO_CLASS]:
        val_set = _dataset(val, classes, Unlabelled(), spec)
    else:
        classes = classes or spec.target.find_classes(val, spec.dataset)
        val_set = _label_validation(_Splits(None, val), classes, spec)
    train_set = _dataset(train, classes, Unlabelled(), spec) if train and purpose is not Purpose.SCORE else None
    kind = "labelled" if val_set.labelled else "unlabelled"
    log.info(f"Data: {len(train_set or ())} unlabelled training and {len(val)} {kind} validation images")
    return train_set, val_set


def _label_validation(splits: _Splits, classes: list[str], spec: DataSpec) -> ImageDataset:
    train, val, target = splits.train, splits.val, spec.target
    check_packed_kind(val, target)
    if splits.val_is_borrowed or not train or val.declared_classes not in (None, classes):
        own_classes = target.validation_classes(classes, val, spec.dataset)
        if own_classes is not classes:
            classes, train = own_classes, None
    problems = target.doubts_in(classes, val, train)
    raise_or_warn(problems, "val", spec.allowed_checks, only_warns=bool(spec.previous.legacy_rules))
    return ImageDataset(val, classes, target.labels_in(classes, val, train), spec.decoding, target)


def _dataset(source: Source, classes: Sequence[str], target: Target, spec: DataSpec) -> ImageDataset:
    return ImageDataset(source, classes, target.labels_in(classes, source), spec.decoding, target)
