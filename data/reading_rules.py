"""The rules by which each release read and split data. Runs and logit stores keep those that they began with.

A change to the images, labels or holdout that the same files give needs a new field here, and a new version.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.random import Draws


@dataclass(frozen=True)
class ReadingRules:
    """The defaults are today's rules."""

    version: int = 3
    reads_avif: bool = True
    scales_to_own_range: bool = True  # A PGM file's maximum means white, and so does 1 in a PIL image of floats.
    turns_all_formats_for_aspect: bool = True  # Otherwise a PNG's EXIF rotation is ignored for its aspect bucket.
    reduces_jpegs: bool = True  # Otherwise every JPEG is decoded at its full size.
    holds_out_by_name: bool = True  # Otherwise see `holdout_by_position`.
    holds_out_own_data: bool = True  # Otherwise `DATA.VAL_HOLDOUT` is ignored for a user's own data set.
    finds_tables: bool = True  # Otherwise only a list that is named for its split counts, and no layout is checked.
    cleans_labels: bool = True  # Otherwise labels are taken as they are written, and never from a shard's `.json`.
    refuses_measurements: bool = True  # Otherwise each fraction becomes a class, with only a warning.
    reads_labels_as_a_whole: bool = True  # Otherwise each split, and each sample of a shard, is judged alone.
    checks_tables: bool = True  # Otherwise a table's shape and its images' paths are only checked on its first row.
    checks_holdout: bool = True  # Otherwise any number of images may share one draw, by having the same name.

    def with_tables(self) -> "ReadingRules":
        """For data that version 1 could not read at all, so that no run depends on its rules for tables."""
        return replace(self, finds_tables=True, cleans_labels=True)


TODAY = ReadingRules()
_VERSION_2 = replace(
    TODAY,
    version=2,
    refuses_measurements=False,
    reads_labels_as_a_whole=False,
    checks_tables=False,
    checks_holdout=False,
)
_VERSION_1 = replace(
    _VERSION_2,
    version=1,
    reads_avif=False,
    scales_to_own_range=False,
    turns_all_formats_for_aspect=False,
    reduces_jpegs=False,
    holds_out_by_name=False,
    holds_out_own_data=False,
    finds_tables=False,
    cleans_labels=False,
)
RULES = {rules.version: rules for rules in (_VERSION_1, _VERSION_2, TODAY)}
UNRECORDED_VERSION = 1  # Of a checkpoint, store or export that does not say its version.


def rules_of(config: CfgNode) -> ReadingRules:
    return RULES[config.DATA.READ_VERSION or TODAY.version]


def holdout_by_position(class_rows: NDArray[np.int32], share: float, seed: int) -> NDArray[np.bool_]:
    """Version 1 held out the same share of each class, drawn by position. One added image changes it throughout."""
    counts = np.bincount(class_rows)
    ends = np.cumsum(counts)
    quotas = np.minimum(np.diff(np.round(ends * share), prepend=0).astype(int), counts - 1)
    mask = np.zeros(len(class_rows), bool)
    for row, (count, end, quota) in enumerate(zip(counts.tolist(), ends, quotas, strict=True)):
        mask[end - count + Draws("holdout", seed, row).permutation(count)[:quota]] = True
    return mask
