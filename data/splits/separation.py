"""Keeping the images that are scored apart from those that are trained on, now or by a previous run.

`separate_given` and `hold_out` divide a data set. `drop_trained_images` then takes out of the scored split what the
model, its starting weights or its teacher have been trained on.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.labels.class_names import all_in_imagenet
from vitkiln.data.sources.entries import is_number
from vitkiln.data.sources.identity import MOST_READ, find_copies, is_among, is_known, with_ids
from vitkiln.data.sources.source import Source
from vitkiln.data.splits.grouping import check_groups_are_clear, check_shared_groups, is_in_groups, spread_to_groups
from vitkiln.data.splits.holdout import (
    NEW,
    TRAIN,
    UNUSED,
    VAL,
    Holdout,
    ItemSubset,
    Sides,
    draw_holdout,
    extend_holdout,
)
from vitkiln.data.splits.record import MOST_RECORDED, SplitRecord, item_ids
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log

_NAMES_SHOWN = 20
_FEWEST_LEFT = 20  # To score, unless that is at least half of the images.
_AS_GIVEN = "To take the splits as they are, add --opts DATA.ALLOW_OVERLAP true"
_WERE_TRAINED = "The model, its starting weights or its teacher were trained"


def allows_overlap(val: Source, spec: DataSpec) -> bool:
    """Return whether the splits are taken as given. By default only ImageNet's are, as in its published figures."""
    if spec.allow_overlap is not None or val.holdout or spec.dataset == "folder":
        return bool(spec.allow_overlap)
    are_numbers = all(map(is_number, val.classes)) and val.index.numbers is not None
    has_all_classes = len(val.classes) == 1000 and (all_in_imagenet(val.classes) or are_numbers)
    return has_all_classes or spec.dataset == "imagenet22k"


def separate_given(train: Source, val: Source, test: Source | None, spec: DataSpec) -> tuple[Source, Source]:
    """Return the splits to train and validate on, without training's copies of validation and test images."""
    record, is_allowed = spec.previous.split, allows_overlap(val, spec)
    is_small = len(train) + len(val) <= MOST_READ
    if is_small or _needs_ids(spec) or (not is_allowed and len(train) <= MOST_RECORDED):
        train = _identified(train, is_small, spec)
    val = _identified(val, is_small, spec)
    test = _identified(test, is_small, spec) if test and not is_allowed else None

    compared = [] if is_allowed else [val, test] if test else [val]
    if compared and not (len(train.identities) or spec.unlabelled):
        log.info(f"{train.origin} is too large to search for copies, unless you set DATA.ALLOW_OVERLAP to false")
        compared = []
    if compared or (record and record.is_complete):
        select = cached_sides(train, _cache_key(compared, spec), lambda: _given_sides(train, compared, spec))
        if select(UNUSED):
            train = _training_side(select, spec)
        elif compared and is_small and is_known(train.identities).any():
            log.info("No training image is a copy of a validation image, so none is left out")
    if record and len(record.on(UNUSED)):
        val = val.keeping(record.find(val, (VAL, UNUSED))[0] != UNUSED)
        if not val:
            raise DataError(f"The model was trained on all of the images in {val.origin}. Score others.")
    if not is_allowed:
        _check_groups(train, val, test, spec)
    return train, val


def hold_out(
    pool: Source, holdout: Holdout, test: Source | None, spec: DataSpec, trains: bool
) -> tuple[Source, Source]:
    """Divide `pool` into the images to train and to validate on. Copies of test images are left out.

    A previous run's images keep their sides. Unless the caller `trains`, all that the run did not have are held out.
    """
    record = spec.previous.split
    if not (record or spec.grouping.pattern or spec.grouping.column):
        check_groups_are_clear(pool, spec.root, has_classes=not spec.unlabelled)
    is_small = len(pool) <= MOST_RECORDED
    if is_small or _needs_ids(spec):
        pool = _identified(pool, is_small, spec)
    test = _identified(test, is_small, spec) if test and not spec.allow_overlap else None
    compared = [test] if test else []

    def divide() -> Sides:
        if record and not trains and len(pool.identities):
            sides, is_trained = record.pinned().find(pool)
            # A sample cannot tell the run's other images from new ones, so on its data the holdout is drawn again.
            if record.is_complete or not record.find(pool)[1].any():
                return np.where(sides == NEW, np.where(spread_to_groups(is_trained, pool), TRAIN, VAL), sides)
        return _holdout_sides(pool, holdout, compared, spec)

    select = cached_sides(pool, f"{holdout!r} {trains} {_cache_key(compared, spec)}", divide)
    train, val = _training_side(select, spec) if trains else select(TRAIN), select(VAL)
    if not val:
        raise DataError(f"The model was trained on all of the images in {pool.origin}. Score others, or --split train")
    if train:  # Otherwise this is other data, all of which is scored.
        val.holdout, val.schema["holdout"] = holdout, holdout.share
        _log_holdout(pool, train, val)
        _check_groups(train, val, test, spec)
    return train, val


def cached_sides(source: Source, key: str, divide: Callable[[], Sides]) -> Callable[[int], Source]:
    """Return a function that selects the images of a side. They are cached, so a warm start does not `divide`."""
    divide = cache(divide)
    return lambda side: source.select(f"{key} {side}", lambda _: divide() == side)


def _cache_key(compared: list[Source], spec: DataSpec) -> str:
    record = spec.previous.split
    return (
        f"{[split.cache_key for split in compared]} {record and record.digest} {spec.unlabelled} {spec.allow_overlap}"
    )


def _needs_ids(spec: DataSpec) -> bool:
    """Return whether even a large data set must have ids."""
    return spec.allow_overlap is False or bool(spec.previous.split and spec.previous.split.is_complete)


def _identified(source: Source, is_small: bool, spec: DataSpec) -> Source:
    """Return the source with its ids. The files of a large or remote one are read only if they must be."""
    must_read = spec.allow_overlap is False or bool(spec.previous.split and spec.previous.split.needs_checksums)
    source = with_ids(source, reads=must_read or (is_small and not source.makes_requests))
    if not is_known(source.identities).any():
        log.info(f"{source.origin} is not read for ids, so its images are known by their names and sizes")
    return source


def _first_sides(pool: Source, among: Sequence[int], compared: Iterable[Source], spec: DataSpec) -> Sides:
    """Return each image's recorded side, else `UNUSED` if it is a copy of a `compared` image, else `NEW`."""
    sides = np.full(len(pool), NEW, np.uint8)
    if spec.previous.split and len(pool.identities):
        sides = spec.previous.split.pinned().find(pool, among)[0]
    for split in compared:
        is_scored = find_copies(pool, split)
        if spec.unlabelled:  # The user has not divided these images, so their groups are kept apart here too.
            is_scored |= is_in_groups(pool, split.index.split_groups)
        sides[(sides == NEW) & is_scored] = UNUSED
    return sides


def _given_sides(train: Source, compared: list[Source], spec: DataSpec) -> Sides:
    sides = _first_sides(train, (TRAIN, UNUSED), compared, spec)
    return np.where(sides == NEW, TRAIN, sides)


def _holdout_sides(pool: Source, holdout: Holdout, compared: list[Source], spec: DataSpec) -> Sides:
    sides = _first_sides(pool, (TRAIN, VAL, UNUSED), compared, spec)
    used = np.flatnonzero(sides != UNUSED)
    if not len(used):
        return sides
    if spec.previous.split and len(pool.identities):
        is_held = extend_holdout(pool.keeping(sides != UNUSED), holdout, sides[used])
    else:
        is_held = draw_holdout(pool.keeping(sides != UNUSED), holdout)
    sides[used[is_held]] = VAL
    if not (spec.allow_overlap or is_known(pool.identities).any()):  # Copies under other names have drawn apart.
        is_copy = find_copies(pool.keeping(sides == NEW), pool.keeping(sides == VAL))
        sides[np.flatnonzero(sides == NEW)[is_copy]] = UNUSED
    return np.where(sides == NEW, TRAIN, sides)


def _training_side(select: Callable[[int], Source], spec: DataSpec) -> Source:
    """Return the images to train on, and name those that are left out."""
    train, unused = select(TRAIN), select(UNUSED)
    if not train:
        raise DataError(f"None of the images in {train.origin} is left to train on: all are scored too. {_AS_GIVEN}")
    if unused:
        names = [unused.location(image) for image in range(min(len(unused), _NAMES_SHOWN))]
        if len(unused) > _NAMES_SHOWN:
            names.append("and more. check-data lists all copies.")
        cause = "that are copies of validation or test images"
        cause += ", or share their groups" if spec.unlabelled and len(unused.index.split_groups) else ""
        cause += ", or that the run began without" if spec.previous.split else ""
        log.info(f"Leaving out {len(unused)} training images {cause}:{indented(names)}")
    return train


def _log_holdout(pool: Source, train: Source, val: Source) -> None:
    groups = f", by {val.schema.get('group column', 'group')}" if len(val.index.split_groups) else ""
    log.info(f"val: {len(val)} of the {len(pool)} training images, {val.holdout}{groups}")
    trained, scored = train.index.present_labels(), val.index.present_labels()
    for lacking, problem in (
        (scored - trained, "are not trained on, since all their images are"),
        (trained - scored, "are not scored, since none of their images is"),
    ):
        if lacking:
            log.warning(f"{len(lacking)} classes {problem} {val.holdout}: {', '.join(sorted(lacking)[:20])}")


def _check_groups(train: Source, val: Source, test: Source | None, spec: DataSpec) -> None:
    """Refuse a new run whose splits share groups. One that has begun is only warned."""
    is_new = not spec.previous.split
    refuses_any = is_new and spec.grouping.is_named
    check_shared_groups(train, val, "validation", refuses_any, refuses_plain=is_new)
    if test:
        check_shared_groups(train, test, "test", refuses_any, refuses_plain=False)  # Not until it is scored.


def drop_trained_images(scored: Images, history: Sequence[SplitRecord], spec: DataSpec, title: str) -> Images:
    """Return the images that no run in `history` was trained on. `title` names the split in messages."""
    if not history or spec.allow_overlap:
        return scored
    if isinstance(scored, ImageDataset) and not allows_overlap(scored.source, spec):
        source = comparable_with(history, scored.source)
        is_trained = _find_trained(source, history, spec.previous.split if spec.previous.keeps_validation else None)
        _check_enough_is_left(is_trained, scored, title)
        return scored.with_source(source.keeping(~is_trained))
    if isinstance(scored, CustomImages) and isinstance(items := scored.dataset, ItemSubset):
        is_trained = is_among(item_ids(scored), np.concatenate([record.on(TRAIN) for record in history]))
        _check_enough_is_left(is_trained, scored, title)
        scored = copy.copy(scored)
        scored.dataset = replace(items, indices=items.indices[~is_trained])
    return scored


def comparable_with(history: Sequence[SplitRecord], scored: Source) -> Source:
    """Return the source with the ids that the records need. Images that are about to be scored may as well be read."""
    scored = with_ids(scored, reads=any(record.needs_checksums for record in history))
    has_ids = any(is_known(record.rows).any() for record in history)
    return with_ids(scored, reads=True) if has_ids and not is_known(scored.identities).all() else scored


def _find_trained(scored: Source, history: Sequence[SplitRecord], kept: SplitRecord | None) -> NDArray[np.bool_]:
    """Mark the images that were trained on, and the rest of their groups, but never `kept`'s validation images."""
    marked = np.zeros(len(scored), bool)
    may_go = kept.find(scored, (VAL,))[0] != VAL if kept else np.ones(len(scored), bool)
    for record in history:
        sides, is_trained = record.find(scored, (VAL, TRAIN, UNUSED))
        by_chance = len(scored) * len(record.rows) / 2**32 if record.needs_checksums else 0  # A checksum has 32 bits.
        if not record.is_complete and (is_trained & may_go).sum() > 10 * by_chance:
            raise DataError(
                f"{_WERE_TRAINED} on some of the images to score, such as {scored.location(int(is_trained.argmax()))}. "
                "Their record holds only a sample, so the others cannot be left out. Score other images or, in place "
                f"of an export, use its checkpoint. {_AS_GIVEN}"
            )
        marked |= is_trained | (spread_to_groups(is_trained, scored) & (sides != VAL))
    return np.asarray(marked & may_go)


def _check_enough_is_left(is_trained: NDArray[np.bool_], scored: Images, title: str) -> None:
    if count := int(is_trained.sum()):
        example = scored.name(int(is_trained.argmax()))
        fact = f"{_WERE_TRAINED} on {count} of the {len(scored)} {title} images, such as {example}"
        if len(scored) - count < min(_FEWEST_LEFT, count):
            raise DataError(f"{fact}. Too few are left to score. Use that run's holdout, or other images. {_AS_GIVEN}")
        (log.warning if 2 * count > len(scored) else log.info)(f"{fact}. Scoring the other {len(scored) - count}.")
