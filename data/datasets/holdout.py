"""Holding a share of the training images out for validation."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import Draws

from ..reading_rules import ReadingRules, holdout_by_position
from ..sources.entries import FILE, as_opts, canonical
from ..sources.source import Source
from ..sources.tables.groups import NO_GROUP, group_key
from ..targets.base import as_python
from .grouping import has_groups

# The keys that decide which images are held out.
HOLDOUT_KEYS = ("DATA.VAL_HOLDOUT", "DATA.FOLDS", "DATA.FOLD", "DATA.HOLDOUT_SEED", "DATA.TABLE.GROUP_COLUMN",
                "DATA.GROUP_PATTERN")  # fmt: skip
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
    by_group: bool = False

    @classmethod
    def of(cls, config: CfgNode) -> "Holdout":
        data = config.DATA
        return cls(data.VAL_HOLDOUT, data.HOLDOUT_SEED, data.FOLDS, data.FOLD, has_groups(config))

    def select(self, draws: NDArray[np.float64], what: str, redraw: Callable[[int], Any]) -> NDArray[np.bool_]:
        """`redraw` gives the draws of another seed, so that the advice can name one that works."""
        if self.works(draws):
            return np.asarray((draws * self.folds).astype(int) == self.fold if self.folds else draws < self.share)
        units = np.unique(draws) if self.by_group else draws
        count, unit = len(units), "groups" if self.by_group else "images"
        seeds = range(self.seed + 1, self.seed + (200 if len(draws) < 20_000 else 1))
        seed = next((seed for seed in seeds if self.works(redraw(seed))), None)
        problem = f"DATA.VAL_HOLDOUT {self.share} holds out {(units < self.share).sum()} of"
        raise DataError(
            f"{f'DATA.FOLDS {self.folds} leaves a fold with none of' if self.folds else problem} the {count} {unit} "
            f"in {what}. Change it{'.' if seed is None else f', or add --opts DATA.HOLDOUT_SEED {seed}'}"
        )

    def works(self, draws: NDArray[np.float64]) -> bool:
        sides = (draws * self.folds).astype(int) if self.folds else draws < self.share
        return len(np.unique(sides)) == (self.folds or 2)

    def __str__(self) -> str:
        return f"held out{f' as fold {self.fold} of {self.folds}' if self.folds else ''}{' by group' * self.by_group}"


def hold_out(source: Source, holdout: Holdout, rules: ReadingRules) -> tuple[Source, Source]:
    """The training and the validation split."""

    @cache
    def held_out() -> NDArray[np.bool_]:
        if not (rules.holds_out_by_name or holdout.folds or holdout.by_group):
            draws = np.where(holdout_by_position(source.index.group_rows, holdout.share, holdout.seed), 0.0, 1.0)
            return holdout.select(draws, str(source.origin), lambda _: draws)
        redraw = partial(_draws, source, holdout.by_group)
        draws = redraw(holdout.seed)
        if rules.checks_holdout and not holdout.by_group:
            _check_names_differ(source, draws)
        if source.packed and (source.origin.parent / "val").is_dir() and not holdout.works(draws):
            raise DataError(
                f"{source.origin.parent} was packed with this holdout, which is now its validation split. Add --opts "
                "DATA.VAL_HOLDOUT 0 DATA.FOLDS 0 DATA.FOLD 0"
            )
        return holdout.select(draws, str(source.origin), redraw)

    purpose = f"holdout {rules.holds_out_by_name} {rules.checks_holdout} {holdout!r}"
    train = source.select(f"{purpose} train", lambda _: ~held_out())
    val = source.select(f"{purpose} val", lambda _: held_out())
    log.info(f"val: {len(val)} of the {len(source)} training images, {holdout}")
    val.found["holdout"] = holdout.share
    if emptied := sorted(source.index.present_labels() - train.index.present_labels()):
        log.warning(
            f"All images of {len(emptied)} classes are held out, so the model cannot learn them: "
            f"{', '.join(emptied[:5])}. Add images, lower DATA.VAL_HOLDOUT or try another DATA.HOLDOUT_SEED."
        )
    return train, val


def _check_names_differ(source: Source, draws: NDArray[np.float64]) -> None:
    """Images with one name in folders of one name share a draw, as in CheXpert's `patient*/study1/view1.jpg`."""
    values, counts = np.unique(draws, return_counts=True)
    sharing = np.flatnonzero(draws == values[counts.argmax()])
    if len(np.unique(source.index.records["container"][sharing])) > max(10, len(draws) // 200):
        raise DataError(
            f"{len(sharing)} images have the same name in folders of the same name, such as "
            f"{source.location(sharing[0])}. A holdout goes by those two names, and would keep them all on one side. "
            f"To go by the folder above, add {as_opts('DATA.GROUP_PATTERN', '(.*)/[^/]+/')}"
        )


def _draws(source: Source, by_group: bool, seed: int) -> NDArray[np.float64]:
    """Each image draws from its own path or group alone, so no other image can change its side.

    That rules out exact shares: any quota would make one image's side depend on the others.
    """
    index, draws = source.index, np.zeros(len(source))
    groups = index.split_groups if by_group and len(index.split_groups) else np.full(len(source), NO_GROUP)
    # Only the last folder counts, so that the data can move. For class folders and their archives, it is the class.
    homes = (source.origin.parent, source.origin)
    folders = ["" if Path(path) in homes else os.path.basename(path) for path in index.containers]
    for number, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        if groups[number] != NO_GROUP:
            draws[number] = Draws("holdout of a group", seed, int(groups[number])).uniform()
            continue
        in_archive = "" if kind == FILE or index.numbers else index.folder_in_archive(number)
        folder = folders[container] if kind == FILE else in_archive
        path = canonical(f"{folder}/{index.name(number)}").encode("utf-8", "surrogateescape")
        draws[number] = Draws(f"holdout {path.hex()}", seed).uniform()
    return draws


def hold_out_items(dataset: Any, holdout: Holdout) -> tuple[Any, Any]:
    """For a user's map-style set. An item's side follows from its index, so appending items moves no other."""
    groups = list(getattr(dataset, "groups", ())) if holdout.by_group else []
    if holdout.by_group and len(groups) != len(dataset):
        raise DataError(
            "To keep the groups of your own data set whole, give it an attribute `groups` with each item's group. "
            "DATA.TABLE.GROUP_COLUMN then only turns that on."
        )

    def redraw(seed: int) -> NDArray[np.float64]:
        if holdout.by_group:
            keys = [group_key(str(as_python(group))) or -place - 1 for place, group in enumerate(groups)]
            return np.array([Draws("holdout of a group", seed, key).uniform() for key in keys])
        return (Draws("holdout of items", seed).words(len(dataset)) >> np.uint64(11)) * 2.0**-53

    mask = holdout.select(redraw(holdout.seed), "the data set", redraw)
    if hasattr(dataset, "groups") and not holdout.by_group:
        log.warning("The data set's `groups` may be split by the holdout. Set DATA.TABLE.GROUP_COLUMN to groups.")
    log.info(
        f"val: {mask.sum()} of the {len(mask)} training items, {holdout}{'' if holdout.by_group else ' by their index'}"
    )
    return Items(dataset, np.flatnonzero(~mask)), Items(dataset, np.flatnonzero(mask))


@dataclass
class Items:
    """Like torch's `Subset`, but the indices stay in an array and the user's data set still gets plain ints."""

    dataset: Any
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]
