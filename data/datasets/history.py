"""What a model has been trained on: recording that, and leaving it out of what is scored."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import Draws

from ..sources.identity import Identities, is_among, is_known, with_ids
from ..sources.index import IDENTITY
from ..sources.source import Source
from ..sources.tables.groups import NO_GROUP
from .custom import CustomImages
from .holdout import TRAIN, UNUSED, VAL, Items
from .images import ImageDataset, Images
from .separation import AS_GIVEN, MOST_RECORDED, Earlier, allows_overlap
from .split_record import SplitRecord, as_rows

_FEWEST_LEFT = 20  # Unless that is at least half of them.
_WERE_TRAINED = "The model, its starting weights or its teacher were trained"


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
    draws = Draws(f"items {config.DATA.FACTORY} {config.DATA.DATA_PATH} {sorted(config.CUSTOM.items())}")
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
    """The others of their groups count too. What the run of the record `kept` validated on never does."""
    is_trained, groups = np.zeros(len(scored), bool), scored.index.split_groups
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
        if len(groups):
            found |= np.isin(groups, groups[found]) & (groups != NO_GROUP) & (sides != VAL)
        is_trained |= found & may_go
    return is_trained


def _check_enough_is_left(is_trained: NDArray[np.bool_], scored: Images, title: str) -> None:
    if count := int(is_trained.sum()):
        example = scored.name(int(is_trained.argmax()))
        fact = f"{_WERE_TRAINED} on {count} of the {len(scored)} {title} images, such as {example}"
        if len(scored) - count < min(_FEWEST_LEFT, count):
            raise DataError(f"{fact}. Too few are left to score. Use that run's holdout, or other images. {AS_GIVEN}")
        log.info(f"{fact}. Leaving those out.")
