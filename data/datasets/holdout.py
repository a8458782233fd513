"""Holding a share of the training images out for validation."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import Draws

from ..reading_rules import ReadingRules, holdout_by_position
from ..sources.entries import FILE, canonical
from ..sources.source import Source


def hold_out(source: Source, share: float, seed: int, rules: ReadingRules) -> tuple[Source, Source]:
    """The training and the validation split."""

    @cache
    def held_out() -> NDArray[np.bool_]:
        by_name = rules.holds_out_by_name
        mask = _by_name(source, share, seed) if by_name else holdout_by_position(source.index.group_rows, share, seed)
        if mask.all() or not mask.any():
            raise DataError(
                f"DATA.VAL_HOLDOUT {share} holds out {mask.sum()} of the {len(mask)} images in {source.origin}. "
                "Change it, or try another DATA.HOLDOUT_SEED."
            )
        return mask

    purpose = f"holdout {rules.version} {share} {seed}"
    train = source.select(f"{purpose} train", lambda _: ~held_out())
    val = source.select(f"{purpose} val", lambda _: held_out())
    log.info(f"val: {len(val)} of the {len(source)} training images, held out")
    val.found["holdout"] = share
    if emptied := sorted(source.index.present_labels() - train.index.present_labels()):
        log.warning(
            f"All images of {len(emptied)} classes are held out, so the model cannot learn them: "
            f"{', '.join(emptied[:5])}. Add images, lower DATA.VAL_HOLDOUT or try another DATA.HOLDOUT_SEED."
        )
    return train, val


def _by_name(source: Source, share: float, seed: int) -> NDArray[np.bool_]:
    """Each image is held out by a draw from its own path alone, so no other image can change its side.

    That rules out exact shares: any quota would make one image's side depend on the others.
    """
    index, mask = source.index, np.zeros(len(source), bool)
    # Only the last folder counts, so that the data can move. For class folders and their archives, it is the class.
    homes = (source.origin.parent, source.origin)
    folders = ["" if Path(path) in homes else os.path.basename(path) for path in index.containers]
    for number, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        in_archive = "" if kind == FILE or index.numbers else index.folder_in_archive(number)
        folder = folders[container] if kind == FILE else in_archive
        path = canonical(f"{folder}/{index.name(number)}").encode("utf-8", "surrogateescape")
        mask[number] = Draws(f"holdout {path.hex()}", seed).chance(share)
    return mask


def hold_out_items(dataset: Any, share: float, seed: int) -> tuple[Any, Any]:
    """For a user's map-style set. An item's side follows from its index, so appending items moves no other."""
    mask = Draws("holdout of items", seed).words(len(dataset)) < np.uint64(int(share * 2**64))
    if mask.all() or not mask.any():
        raise DataError(
            f"DATA.VAL_HOLDOUT {share} holds out {mask.sum()} of the data set's {len(mask)} items. Change it."
        )
    log.info(f"val: {mask.sum()} of the {len(mask)} training items, held out by their index")
    return _Items(dataset, np.flatnonzero(~mask)), _Items(dataset, np.flatnonzero(mask))


@dataclass
class _Items:
    """Like torch's `Subset`, but the indices stay in an array and the user's data set still gets plain ints."""

    dataset: Any
    indices: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]
