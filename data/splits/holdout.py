"""Holding a share of the training images, or one fold of them, out for validation."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.labels.base import as_python
from vitkiln.data.sources.entries import NO_CLASS, UNSURE
from vitkiln.data.sources.identity import identities_of
from vitkiln.data.sources.index import STEM, Index
from vitkiln.data.sources.labels import NO_GROUP, group_key
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

NEW, TRAIN, VAL, UNUSED = range(4)  # An image's side in a run's split. One that the run did not have is new.
Sides = NDArray[np.uint8]
Draws = NDArray[np.float64]
# The keys that decide which images are held out, in the order of `Holdout`'s fields.
HOLDOUT_KEYS = ("DATA.VAL_HOLDOUT", "DATA.HOLDOUT_SEED", "DATA.FOLDS", "DATA.FOLD", "DATA.GROUP_PATTERN",
                "DATA.TABLE.GROUP_COLUMN")  # fmt: skip


@dataclass(frozen=True)
class Holdout:
    """Each image or group draws a number between 0 and 1. A share is the lowest numbers, and a fold an equal range."""

    share: float
    seed: int
    folds: int = 0
    fold: int = 0
    group_pattern: str = ""
    group_column: str = ""

    def takes(self, draws: Draws) -> NDArray[np.bool_]:
        """Return whether each draw is held out."""
        return np.asarray((draws * self.folds).astype(int) == self.fold if self.folds else draws < self.share)

    def by_draw(self, source: Source) -> NDArray[np.bool_]:
        """Return whether each image is held out, by its own draw alone."""
        units, draws = _draw_units(source, self.seed)
        return self.takes(draws)[units]

    def __str__(self) -> str:
        return f"held out as fold {self.fold} of {self.folds}" if self.folds else "held out"


def group_draw(group: int, seed: int) -> float:
    return KeyedRng("holdout of a group", seed, group).uniform()


def draw_holdout(source: Source, holdout: Holdout) -> NDArray[np.bool_]:
    """Return which images a new run validates on."""
    units, draws = _draw_units(source, holdout.seed)
    is_held = holdout.takes(draws)
    was_taken_by_pack = (source.packed or {}).get("holdout_seed") == holdout.seed
    if was_taken_by_pack and is_held.mean() < (holdout.share or 1 / holdout.folds) / 4:
        raise DataError(
            f"{source.origin.parent} was packed with this holdout, which is now its validation split. Add --opts "
            "DATA.VAL_HOLDOUT 0 DATA.FOLDS 0 DATA.FOLD 0"
        )
    unit = "groups" if len(source.index.split_groups) else "different images"
    if holdout.folds:
        _check_folds(holdout, len(draws), lambda seed: _draw_units(source, seed)[1], f"{unit} in {source.origin}")
    elif len(draws) < 2:
        raise DataError(f"A holdout needs two {unit}, and {source.origin} has only one.")
    else:
        _put_classes_on_both_sides(is_held, draws, _units_of_classes(source.index, units))
    return is_held[units]


def extend_holdout(source: Source, holdout: Holdout, recorded: Sides) -> NDArray[np.bool_]:
    """Return which images to validate on. Those with a `recorded` side keep it, and their copies and groups follow."""
    units, draws = _draw_units(source, holdout.seed)
    is_held = holdout.takes(draws)
    is_held[units[recorded == VAL]] = True
    is_held[units[recorded == TRAIN]] = False
    return np.where(recorded == NEW, is_held[units], recorded == VAL)


def _draw_units(source: Source, seed: int) -> tuple[NDArray[np.int64], Draws]:
    """Return each image's unit, and each unit's draw.

    A unit is an image with its copies, and with all that shares a group with those. Its draw depends on the unit
    alone, so no other image can move it.
    """
    keys, units = np.unique(_image_keys(source), return_inverse=True)
    # The finaliser of SplitMix64 turns each key into a uniform number.
    keys ^= KeyedRng("holdout", seed).words(1)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    draws = _as_fractions(keys)
    grouped = np.flatnonzero(source.index.split_groups != NO_GROUP)
    if not len(grouped):
        return units, draws
    from scipy.sparse import coo_array, csgraph  # Here, so that other runs and their workers need not load it.

    # A graph of the groups and then the images. Each component is a unit, and takes the draw of its first node.
    groups, group_of_image = np.unique(source.index.split_groups[grouped], return_inverse=True)
    draws = np.append([group_draw(group, seed) for group in groups.tolist()], draws)
    edges = coo_array((np.ones(len(grouped)), (group_of_image, len(groups) + units[grouped])), (len(draws), len(draws)))
    components = csgraph.connected_components(edges, directed=False)[1]
    return components[len(groups) + units], draws[np.unique(components, return_index=True)[1]]


def _as_fractions(words: NDArray[np.uint64]) -> Draws:
    return (words >> np.uint64(11)) * 2.0**-53


def _image_keys(source: Source) -> NDArray[np.uint64]:
    """Return the best that is known of each image: its id, its checksum, its file's name and size, or its path."""
    images = source.identities if len(source.identities) else identities_of(source, False)
    keys = np.where(images["size"] > 0, images["name"] & STEM | images["size"], images["name"])
    keys = np.where(images["checksum"] != 0, images["checksum"], keys)
    return np.where(images["id"] != 0, images["id"], keys)


def _units_of_classes(index: Index, units: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Return the units of each class or tag, the smallest class first."""
    if index.flat_values.size:  # The labels are numbers.
        return []
    parts = defaultdict(list)
    units_by_label = np.split(units, np.searchsorted(index.group_rows, np.arange(1, len(index.groups))))
    for label, own in zip(index.groups, units_by_label, strict=True):
        for name in [label] if isinstance(label, str) else label:
            if name != NO_CLASS and not name.startswith(UNSURE):
                parts[name].append(own)
    return sorted((np.unique(np.concatenate(own)) for own in parts.values()), key=len)


def _put_classes_on_both_sides(is_held: NDArray[np.bool_], draws: Draws, classes: list[NDArray[np.int64]]) -> None:
    """Change `is_held`, so that each class has a unit on each side. A class of one unit is trained on.

    The unit that moves is the one whose draw comes nearest, unless another class needs that where it is.
    """
    is_needed = np.zeros(len(draws), bool)

    def fill_both_sides(units: NDArray[np.int64], may_move_needed: bool) -> None:
        for side, order in ((False, units[np.argsort(-draws[units])]), (True, units[np.argsort(draws[units])])):
            # From best to worst: on this side and needed, on this side, on the other, and needed on the other.
            costs = np.where(is_held[order] == side, 1 - is_needed[order], 2 + is_needed[order])
            if costs.min() < 3 or may_move_needed:
                chosen = order[costs.argmin()]
                is_held[chosen], is_needed[chosen] = side, True

    for units in classes:
        if len(units) == 1:
            is_held[units], is_needed[units] = False, True
        elif len(units) > 1:
            fill_both_sides(units, may_move_needed=False)
    fill_both_sides(np.arange(len(draws)), may_move_needed=True)  # Whatever the classes need, no side may be empty.


def _check_folds(holdout: Holdout, count: int, draws_for: Callable[[int], Draws], what: str) -> None:
    """Refuse an empty fold. `draws_for` gives the draws of any seed, so that the error can name one that works."""

    def works(seed: int) -> bool:
        return len(np.unique((draws_for(seed) * holdout.folds).astype(int))) == holdout.folds

    if count < 20 * holdout.folds and not works(holdout.seed):
        seed = next(filter(works, range(holdout.seed + 1, holdout.seed + 200)), None)
        advice = "." if seed is None else f", or add --opts DATA.HOLDOUT_SEED {seed}"
        raise DataError(f"DATA.FOLDS {holdout.folds} leaves a fold with none of the {count} {what}. Change it{advice}")


@dataclass
class ItemSubset:
    """Like torch's `Subset`, but the indices stay in an array and the user's data set still gets plain ints."""

    dataset: Any
    indices: NDArray[np.intp]
    holdout: Holdout

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


def hold_out_items(dataset: Any, holdout: Holdout) -> tuple[ItemSubset, ItemSubset]:
    """Split a user's map-style set. An item's side follows from its group or index, so appending moves no other."""
    has_groups = holdout.group_column or holdout.group_pattern or hasattr(dataset, "groups")
    by_group = has_groups and holdout.group_column.lower() != "none"
    groups = list(getattr(dataset, "groups", ())) if by_group else []
    if by_group and len(groups) != len(dataset):
        raise DataError(
            "To keep the groups of your own data set whole, give it an attribute `groups` with each item's group. To "
            "hold out by index, set DATA.TABLE.GROUP_COLUMN to none."
        )
    # An item without a group gets a negative key of its own.
    keys = [group_key(str(as_python(group))) or -index - 1 for index, group in enumerate(groups)]

    def draws_for(seed: int) -> Draws:
        if by_group:
            return np.array([group_draw(key, seed) for key in keys])
        return _as_fractions(KeyedRng("holdout of items", seed).words(len(dataset)))

    draws = draws_for(holdout.seed)
    is_held = holdout.takes(draws)
    unit, basis = ("groups", "group") if by_group else ("items", "index")
    if holdout.folds:
        _check_folds(holdout, len(np.unique(draws)), draws_for, f"{unit} in the data set")
    if is_held.all() or not is_held.any():
        raise DataError(
            f"DATA.VAL_HOLDOUT {holdout.share} leaves a side without {unit}. Change it, or DATA.HOLDOUT_SEED."
        )
    log.info(f"val: {is_held.sum()} of the {len(is_held)} training items, {holdout} by their {basis}")
    return ItemSubset(dataset, np.flatnonzero(~is_held), holdout), ItemSubset(dataset, np.flatnonzero(is_held), holdout)
