"""Holding a share of the training images out for validation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.labels.base import as_python
from vitkiln.data.sources.entries import NO_CLASS, UNSURE
from vitkiln.data.sources.identity import Identities, identities_of
from vitkiln.data.sources.index import STEM, Index
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.groups import NO_GROUP, group_key
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

NEW, TRAIN, VAL, UNUSED = range(4)  # An image's side in a run's split. One that the run did not have is new.
# The keys that decide which images are held out, in the order of `Holdout`'s fields.
HOLDOUT_KEYS = ("DATA.VAL_HOLDOUT", "DATA.HOLDOUT_SEED", "DATA.FOLDS", "DATA.FOLD", "DATA.GROUP_PATTERN",
                "DATA.TABLE.GROUP_COLUMN")  # fmt: skip
NO_HOLDOUT = {"DATA.VAL_HOLDOUT": 0.0, "DATA.FOLDS": 0, "DATA.FOLD": 0}


def holds_out(config: CfgNode) -> bool:
    return bool(config.DATA.VAL_HOLDOUT or config.DATA.FOLDS)


@dataclass(frozen=True)
class Holdout:
    """Each image or group draws a number between 0 and 1. A share is the lowest numbers, and a fold an equal range."""

    share: float
    seed: int
    folds: int = 0
    fold: int = 0
    group_pattern: str = ""
    group_column: str = ""

    @classmethod
    def of(cls, config: CfgNode) -> "Holdout":
        data = config.DATA
        return cls(
            data.VAL_HOLDOUT, data.HOLDOUT_SEED, data.FOLDS, data.FOLD, data.GROUP_PATTERN, data.TABLE.GROUP_COLUMN
        )

    def takes(self, draws: NDArray[np.float64]) -> NDArray[np.bool_]:
        return np.asarray((draws * self.folds).astype(int) == self.fold if self.folds else draws < self.share)

    def by_draw(self, source: Source) -> NDArray[np.bool_]:
        """Whether each image is held out, by its own draw alone."""
        units, draws = _units(source, self.seed)
        return self.takes(draws)[units]

    def __str__(self) -> str:
        return f"held out as fold {self.fold} of {self.folds}" if self.folds else "held out"


def group_draw(group: int, seed: int) -> float:
    return KeyedRng("holdout of a group", seed, group).uniform()


def choose_held_out(source: Source, holdout: Holdout, recorded: NDArray[np.uint8] | None) -> NDArray[np.bool_]:
    """Returns which images to validate on. Those with a `recorded` side keep it, and their copies and groups follow."""
    units, draws = _units(source, holdout.seed)
    is_held = holdout.takes(draws)
    if recorded is not None:
        is_held[units[recorded == VAL]], is_held[units[recorded == TRAIN]] = True, False
        return np.where(recorded == NEW, is_held[units], recorded == VAL)
    is_taken_already = (source.packed or {}).get("holdout_seed") == holdout.seed
    if is_taken_already and is_held.mean() < (holdout.share or 1 / holdout.folds) / 4:
        raise DataError(
            f"{source.origin.parent} was packed with this holdout, which is now its validation split. Add --opts "
            "DATA.VAL_HOLDOUT 0 DATA.FOLDS 0 DATA.FOLD 0"
        )
    unit = "groups" if len(source.index.split_groups) else "different images"
    if holdout.folds:
        _check_folds(holdout, len(draws), lambda seed: _units(source, seed)[1], f"{unit} in {source.origin}")
    elif len(draws) < 2:
        raise DataError(f"A holdout needs two {unit}, and {source.origin} has only one.")
    else:
        _put_classes_on_both_sides(is_held, draws, _units_of_classes(source.index, units))
    return is_held[units]


def _units(source: Source, seed: int) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """A unit is an image with its copies, and with all that shares a group with those.

    Returns each image's unit, and each unit's draw. That depends on the unit alone, so no other image can move it.
    """
    keys, units = np.unique(
        _keys(source.identities if len(source.identities) else identities_of(source, False)), return_inverse=True
    )
    # The finaliser of SplitMix64 turns each key into a uniform number.
    keys ^= KeyedRng("holdout", seed).words(1)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    draws = (keys >> np.uint64(11)) * 2.0**-53
    if not len(grouped := np.flatnonzero(source.index.split_groups != NO_GROUP)):
        return units, draws
    from scipy.sparse import coo_array, csgraph  # Here, so that other runs and their workers need not load it.

    groups, of_image = np.unique(source.index.split_groups[grouped], return_inverse=True)
    draws = np.append([group_draw(group, seed) for group in groups.tolist()], draws)
    links = coo_array((np.ones(len(grouped)), (of_image, len(groups) + units[grouped])), (len(draws), len(draws)))
    joined = csgraph.connected_components(links, directed=False)[1]
    return joined[len(groups) + units], draws[np.unique(joined, return_index=True)[1]]  # That of its first group.


def _keys(images: Identities) -> NDArray[np.uint64]:
    """The best that is known of each image: its id, its checksum, its file's name and size, or its path."""
    named = np.where(images["size"] > 0, images["name"] & STEM | images["size"], images["name"])
    return np.where(images["id"] != 0, images["id"], np.where(images["checksum"] != 0, images["checksum"], named))


def _units_of_classes(index: Index, units: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """For each class or tag, the smallest first, and at last for the whole split."""
    of_groups = np.split(units, np.searchsorted(index.group_rows, np.arange(1, len(index.groups))))
    parts: dict[str, list[NDArray[np.int64]]] = {}
    for group, own in zip(index.groups, of_groups, strict=True) if not index.flat_values.size else ():
        for name in [group] if isinstance(group, str) else group:
            if name != NO_CLASS and not name.startswith(UNSURE):
                parts.setdefault(name, []).append(own)
    return [*sorted((np.unique(np.concatenate(own)) for own in parts.values()), key=len), np.unique(units)]


def _put_classes_on_both_sides(
    is_held: NDArray[np.bool_], draws: NDArray[np.float64], classes: list[NDArray[np.int64]]
) -> None:
    """Moves the unit whose draw comes nearest, unless another class needs it. A class of one unit is trained on."""
    needed = np.zeros(len(draws), bool)
    for units in classes[:-1]:
        if len(units) == 1:
            is_held[units], needed[units] = False, True
    for units in (units for units in classes if len(units) > 1):
        for side, order in ((False, units[np.argsort(-draws[units])]), (True, units[np.argsort(draws[units])])):
            # Prefer a unit that is on this side already. Of those, prefer one that is needed there anyway.
            ranks = np.where(is_held[order] == side, 1 - needed[order], 2 + needed[order])
            if ranks.min() < 3 or units is classes[-1]:
                is_held[order[ranks.argmin()]], needed[order[ranks.argmin()]] = side, True


def _check_folds(holdout: Holdout, count: int, draws_for: Callable[[int], Any], what: str) -> None:
    """`draws_for` gives the draws of a seed, so that the advice can name one that works."""

    def works(seed: int) -> bool:
        return len(np.unique((draws_for(seed) * holdout.folds).astype(int))) == holdout.folds

    if count < 20 * holdout.folds and not works(holdout.seed):
        seed = next(filter(works, range(holdout.seed + 1, holdout.seed + 200)), None)
        advice = "." if seed is None else f", or add --opts DATA.HOLDOUT_SEED {seed}"
        raise DataError(f"DATA.FOLDS {holdout.folds} leaves a fold with none of the {count} {what}. Change it{advice}")


def name_lacking_classes(train: Source, val: Source, holdout: Holdout) -> None:
    present = train.index.present_labels(), val.index.present_labels()
    for lacking, problem in (
        (present[1] - present[0], "are not trained on, since all their images are"),
        (present[0] - present[1], "are not scored, since none of their images is"),
    ):
        if lacking:
            log.warning(f"{len(lacking)} classes {problem} {holdout}: {', '.join(sorted(lacking)[:20])}")


def hold_out_items(dataset: Any, holdout: Holdout) -> tuple["Items", "Items"]:
    """For a user's map-style set. An item's side follows from its group or index, so appending items moves no other."""
    by_group = holdout.group_column.lower() != "none" and bool(
        holdout.group_column or holdout.group_pattern or hasattr(dataset, "groups")
    )
    groups = list(getattr(dataset, "groups", ())) if by_group else []
    if by_group and len(groups) != len(dataset):
        raise DataError(
            "To keep the groups of your own data set whole, give it an attribute `groups` with each item's group. To "
            "hold out by index, set DATA.TABLE.GROUP_COLUMN to none."
        )
    keys = [group_key(str(as_python(group))) or -place - 1 for place, group in enumerate(groups)]

    def draws_for(seed: int) -> NDArray[np.float64]:
        if by_group:
            return np.array([group_draw(key, seed) for key in keys])
        return (KeyedRng("holdout of items", seed).words(len(dataset)) >> np.uint64(11)) * 2.0**-53

    draws = draws_for(holdout.seed)
    mask, count, unit = holdout.takes(draws), len(np.unique(draws)), "groups" if by_group else "items"
    if holdout.folds:
        _check_folds(holdout, count, draws_for, f"{unit} in the data set")
    if mask.all() or not mask.any():
        raise DataError(
            f"DATA.VAL_HOLDOUT {holdout.share} leaves a side without {unit}. Change it, or DATA.HOLDOUT_SEED."
        )
    log.info(
        f"val: {mask.sum()} of the {len(mask)} training items, {holdout} by their {'group' if by_group else 'index'}"
    )
    return Items(dataset, np.flatnonzero(~mask), holdout), Items(dataset, np.flatnonzero(mask), holdout)


@dataclass
class Items:
    """Like torch's `Subset`, but the indices stay in an array and the user's data set still gets plain ints."""

    dataset: Any
    indices: NDArray[np.intp]
    holdout: Holdout

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]
