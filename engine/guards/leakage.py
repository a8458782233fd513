"""Validation images that a checkpoint was trained on.

A holdout is drawn from the images' paths, so it moves when they are renamed or repacked. Scores are then too high.
"""

from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import config_values
from vitkiln.data.datasets.checksums import sample_checksums, sampled_ids
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.reading_rules import RULES, TODAY, UNRECORDED_VERSION
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log
from vitkiln.utils.messages import differences


def warn_if_trained_on(checkpoint: dict[str, Any], origin: str, config: CfgNode, val_set: Images) -> None:
    """Does nothing unless `checkpoint` is ours, and its run or this one holds images out."""
    if not isinstance(checkpoint.get("config"), str) or "plan" not in checkpoint or rank() != 0:
        return
    recorded = config_values(checkpoint["config"]) | {
        "DATA.READ_VERSION": checkpoint.get("read_version", UNRECORDED_VERSION)
    }
    if not (recorded.get("DATA.VAL_HOLDOUT") or config.DATA.VAL_HOLDOUT):
        return
    current = {f"DATA.{name}": config.DATA[name] for name in ("VAL_HOLDOUT", "HOLDOUT_SEED")}
    if RULES.get(recorded["DATA.READ_VERSION"], TODAY).holds_out_by_name != val_set.decoding.rules.holds_out_by_name:
        current["DATA.READ_VERSION"] = val_set.decoding.version
    changes = differences(recorded, current, "in the checkpoint") if config.DATA.VAL_HOLDOUT else {}
    if changes and set(val_set.present_classes()) <= set(checkpoint.get("classes", ())):
        log.warning(
            f"This holdout is not the run's own ({'; '.join(changes.values())}). If the data is the same, validation "
            f"holds images that {origin} was trained on."
        )
    elif isinstance(trained_on := checkpoint.get("image_checksums"), torch.Tensor):
        _compare_checksums(set(trained_on.tolist()) - {0}, origin, val_set)


def _compare_checksums(trained_on: set[int], origin: str, val_set: Images) -> None:
    checksums = sample_checksums(val_set)
    if trained_on.isdisjoint(checksums) and isinstance(val_set, ImageDataset) and val_set.source.packed:
        checksums = sample_checksums(val_set, of_originals=True)
    shared = [index for index, crc in zip(sampled_ids(val_set), checksums, strict=False) if crc in trained_on]
    by_chance = len(trained_on) * len(checksums) / 2**32
    if len(shared) > 100 * by_chance:
        log.warning(
            f"{origin} was trained on at least {len(shared)} of the {len(val_set)} validation images, such as "
            f"{val_set.name(shared[0])}, so its scores are too high. They are copies of training images, or the "
            "holdout has moved because the images were renamed or repacked."
        )
