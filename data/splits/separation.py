"""Keeping the images that are scored apart from those that are trained on, now or by an earlier run."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.labels.class_names import all_in_imagenet
from vitkiln.data.sources.entries import DetectedSchema, is_number
from vitkiln.data.sources.identity import MOST_READ, Identities, find_copies, is_among, is_known, with_ids
from vitkiln.data.sources.index import IDENTITY
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.groups import NO_GROUP
from vitkiln.data.splits.grouping import check_groups_are_clear, check_shared_groups
from vitkiln.data.splits.holdout import (
    NEW,
    TRAIN,
    UNUSED,
    VAL,
    Holdout,
    Items,
    choose_held_out,
    holds_out,
    name_lacking_classes,
)
from vitkiln.data.splits.record import Sides, SplitRecord, as_rows
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

MOST_RECORDED = 2_000_000  # Up to this many training images are recorded one by one, and read for a holdout.
_NAMES_SHOWN = 20
AS_GIVEN = "To take the splits as they are, add --opts DATA.ALLOW_OVERLAP true"

SchemaBySplit = Mapping[str, DetectedSchema]
_FEWEST_LEFT = 20  # Unless that is at least half of them.
_WERE_TRAINED = "The model, its starting weights or its teacher were trained"


@dataclass(frozen=True)
class Earlier:
    """How an earlier run or a store read and split the data, which is then done in the same way again."""

    found: SchemaBySplit = field(default_factory=dict)
    split: SplitRecord | None = None  # Its images keep their sides.
    history: Sequence[SplitRecord] = ()  # Its own record, and then those of its starting weights and teachers.
    keeps_validation: bool = False  # Even images that were trained on, so that a run ends as it began.
    reading: str = ""  # A migration's name for its `adjust`. Checkpoints keep it. Doubts then only warn.
    adjust: Callable[[Finder], Finder] | None = None

    def holdout(self, config: CfgNode) -> Holdout | None:
        return self.split.holdout if self.split else Holdout.of(config) if holds_out(config) else None


NOTHING_EARLIER = Earlier()


def allows_overlap(config: CfgNode, val: Source) -> bool:
    """By default only on ImageNet itself, whose published figures count the few copies between its splits."""
    if config.DATA.ALLOW_OVERLAP is not None or val.holdout or config.DATA.DATASET == "folder":
        return bool(config.DATA.ALLOW_OVERLAP)
    are_numbers = all(map(is_number, val.classes)) and val.index.numbers is not None
    has_all_classes = len(val.classes) == 1000 and (all_in_imagenet(val.classes) or are_numbers)
    return has_all_classes or config.DATA.DATASET == "imagenet22k"


def separate(
    pool: Source, val: Source | Holdout, test: Source | None, record: SplitRecord | None, config: CfgNode, trains: bool
) -> tuple[Source, Source]:
    """Returns the training and the validation split, without training's copies of validation and test images.

    `val` is the split that is given, or the holdout to take from `pool`. The images of a `record` keep their sides.
    Unless the caller `trains`, those that the record's run did not have are held out.
    """
    holdout, given = (val, None) if isinstance(val, Holdout) else (None, val)
    if holdout and not record:
        check_groups_are_clear(pool, config)
    is_allowed = allows_overlap(config, given) if given else bool(config.DATA.ALLOW_OVERLAP)
    is_small = len(pool) + len(given or ()) <= (MOST_RECORDED if holdout else MOST_READ)
    needs_ids = is_small or config.DATA.ALLOW_OVERLAP is False or (record and record.is_complete)
    if needs_ids or not (is_allowed or len(pool) > MOST_RECORDED):
        pool = _identified(pool, is_small, config, record)
    elif not (is_allowed or holdout or config.DATA.UNLABELLED):
        log.info(f"{pool.origin} is too large to search for copies, unless you set DATA.ALLOW_OVERLAP to false")
    seeks_copies = not is_allowed and bool(len(pool.identities) or holdout or config.DATA.UNLABELLED)
    given, test = (split and _identified(split, is_small, config, record) for split in (given, test))
    scored = {title: split for title, split in (("validation", given), ("test", test)) if split and not is_allowed}

    def divide() -> Sides:
        sides, is_recorded = np.full(len(pool), NEW, np.uint8), bool(record and len(pool.identities))
        if record and is_recorded:
            sides, is_trained = record.pinned().find(pool, (TRAIN, VAL, UNUSED) if holdout else (TRAIN, UNUSED))
            if not trains and (record.is_complete or not record.find(pool)[1].any()):
                return np.where(sides == NEW, np.where(_with_their_groups(is_trained, pool), TRAIN, VAL), sides)
        for split in scored.values() if seeks_copies else ():
            sides[(sides == NEW) & _belongs_to(pool, split, by_group=bool(config.DATA.UNLABELLED))] = UNUSED
        if holdout and len(used := np.flatnonzero(sides != UNUSED)):
            is_held = choose_held_out(pool.keeping(sides != UNUSED), holdout, sides[used] if is_recorded else None)
            sides[used[is_held]] = VAL
            if seeks_copies and not is_known(pool.identities).any():  # Copies under other names have drawn apart.
                is_copy = find_copies(pool.keeping(sides == NEW), pool.keeping(sides == VAL))
                sides[np.flatnonzero(sides == NEW)[is_copy]] = UNUSED
        return np.where(sides == NEW, TRAIN, sides)

    purpose = f"{holdout!r} {[split.cache_key for split in scored.values()]} {record and record.digest} {trains}"
    side = selections(pool, f"{purpose} {config.DATA.UNLABELLED} {seeks_copies}", divide)
    unused = side(UNUSED) if holdout or seeks_copies or (record and record.is_complete) else None
    train, val = side(TRAIN) if holdout or unused else pool, given or side(VAL)
    if given and record and len(record.on(UNUSED)):
        val = val.keeping(record.find(val, (VAL, UNUSED))[0] != UNUSED)
    if trains and not len(train):
        raise DataError(f"None of the images in {pool.origin} is left to train on: all are scored too. {AS_GIVEN}")
    if not len(val):
        raise DataError(f"The model was trained on all of the images in {pool.origin}. Score others, or --split train")

    if holdout and len(train):
        val.holdout, val.found["holdout"], scored["validation"] = holdout, holdout.share, val
        groups = f", by {val.found.get('group column', 'group')}" if len(val.index.split_groups) else ""
        log.info(f"val: {len(val)} of the {len(pool)} training images, {holdout}{groups}")
        name_lacking_classes(train, val, holdout)
    if unused and trains:
        _log_unused(unused, config, bool(record))
    elif trains and given and seeks_copies and is_small and is_known(pool.identities).any():
        log.info("No training image is a copy of a validation image, so none is left out")
    for title, split in scored.items():
        check_shared_groups(
            train, split, title, config, refuses=not record, is_scored=title == "validation" and not record
        )
    return train, val


def _identified(source: Source, is_small: bool, config: CfgNode, record: SplitRecord | None) -> Source:
    is_asked = config.DATA.ALLOW_OVERLAP is False or bool(record and record.needs_checksums)
    source = with_ids(source, reads=is_asked or (is_small and not source.makes_requests))
    if not is_known(source.identities).any():
        log.info(f"{source.origin} is not read for ids, so its images are known by their names and sizes")
    return source


def selections(source: Source, purpose: str, divide: Callable[[], Sides]) -> Callable[[int], Source]:
    """Returns a function that selects the images of a side. They are cached, so a warm start does not `divide`."""
    divide = cache(divide)
    return lambda side: source.select(f"{purpose} {side}", lambda _: divide() == side)


def _belongs_to(source: Source, scored: Source, by_group: bool) -> NDArray[np.bool_]:
    """Whether each image is a copy of a scored one or, `by_group`, shares the group of one."""
    found, groups = find_copies(source, scored), source.index.split_groups
    if by_group and len(groups):
        found |= np.isin(groups, scored.index.split_groups) & (groups != NO_GROUP)
    return found


def _with_their_groups(marked: NDArray[np.bool_], source: Source) -> NDArray[np.bool_]:
    groups = source.index.split_groups
    return marked | (np.isin(groups, groups[marked]) & (groups != NO_GROUP)) if len(groups) else marked


def _log_unused(unused: Source, config: CfgNode, has_begun: bool) -> None:
    names = [unused.location(image) for image in range(min(len(unused), _NAMES_SHOWN))]
    if len(unused) > _NAMES_SHOWN:
        names.append("and more. check-data lists all copies.")
    cause = "that are copies of validation or test images"
    cause += ", or share their groups" if config.DATA.UNLABELLED and len(unused.index.split_groups) else ""
    cause += ", or that the run began without" if has_begun else ""
    log.info(f"Leaving out {len(unused)} training images {cause}:{indented(names)}")


def record_split(train: Images, val: Images, config: CfgNode) -> SplitRecord:
    if isinstance(train, ImageDataset) and isinstance(val, ImageDataset):
        return SplitRecord.of(train.source, val.source)
    if not isinstance(train, CustomImages):
        return SplitRecord()
    holdout = train.dataset.holdout if isinstance(train.dataset, Items) else None
    return SplitRecord(as_rows(_item_ids(train, config)[:MOST_RECORDED], TRAIN), holdout=holdout)


def _item_ids(images: CustomImages, config: CfgNode) -> Identities:
    """A user's items have no files. They are known by their index in the training set of the same factory."""
    indices = images.dataset.indices if isinstance(images.dataset, Items) else np.arange(len(images))
    draws = KeyedRng(f"items {config.DATA.FACTORY} {config.DATA.DATA_PATH} {sorted(config.CUSTOM.items())}")
    rows = np.zeros(len(indices), IDENTITY)
    rows["id"] = draws.words(int(indices[-1]) + 1)[indices]
    return rows


def leave_out_trained(
    scored: Images, history: Sequence[SplitRecord], config: CfgNode, earlier: Earlier, title: str = "validation"
) -> Images:
    """Returns the images that no run in `history` was trained on."""
    if not history or config.DATA.ALLOW_OVERLAP:
        return scored
    if isinstance(scored, ImageDataset) and not allows_overlap(config, scored.source):
        source = comparable_with(history, scored.source)
        is_trained = _find_trained(source, history, earlier.split if earlier.keeps_validation else None)
        _check_enough_is_left(is_trained, scored, title)
        return scored.with_source(source.keeping(~is_trained))
    if isinstance(scored, CustomImages) and isinstance(items := scored.dataset, Items):
        is_trained = is_among(_item_ids(scored, config), np.concatenate([record.on(TRAIN) for record in history]))
        _check_enough_is_left(is_trained, scored, title)
        scored = copy.copy(scored)
        scored.dataset = replace(items, indices=items.indices[~is_trained])
    return scored


def comparable_with(history: Sequence[SplitRecord], scored: Source) -> Source:
    """With the ids that the records need. Images that are about to be scored may as well be read for them."""
    scored = with_ids(scored, reads=any(record.needs_checksums for record in history))
    has_ids = any(is_known(record.rows).any() for record in history)
    return with_ids(scored, reads=True) if has_ids and not is_known(scored.identities).all() else scored


def _find_trained(scored: Source, history: Sequence[SplitRecord], kept: SplitRecord | None) -> NDArray[np.bool_]:
    """Marks the images that were trained on, and the rest of their groups, but never `kept`'s validation images."""
    is_trained = np.zeros(len(scored), bool)
    may_go = kept.find(scored, (VAL,))[0] != VAL if kept else ~is_trained
    for record in history:
        sides, found = record.find(scored, (VAL, TRAIN, UNUSED))
        by_chance = len(scored) * len(record.rows) / 2**32 if record.needs_checksums else 0  # A checksum has 32 bits.
        if not record.is_complete and (found & may_go).sum() > 10 * by_chance:
            raise DataError(
                f"{_WERE_TRAINED} on some of the images to score, such as {scored.location(int(found.argmax()))}. "
                "Their record holds only a sample, so the others cannot be left out. Score other images or, in place "
                f"of an export, use its checkpoint. {AS_GIVEN}"
            )
        is_trained |= (found | (_with_their_groups(found, scored) & (sides != VAL))) & may_go
    return is_trained


def _check_enough_is_left(is_trained: NDArray[np.bool_], scored: Images, title: str) -> None:
    if count := int(is_trained.sum()):
        example = scored.name(int(is_trained.argmax()))
        fact = f"{_WERE_TRAINED} on {count} of the {len(scored)} {title} images, such as {example}"
        if len(scored) - count < min(_FEWEST_LEFT, count):
            raise DataError(f"{fact}. Too few are left to score. Use that run's holdout, or other images. {AS_GIVEN}")
        (log.warning if 2 * count > len(scored) else log.info)(f"{fact}. Scoring the other {len(scored) - count}.")
