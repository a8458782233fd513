"""Validation images that a checkpoint was trained on.

A holdout is drawn from the images' paths, so it moves when they are renamed or repacked. Scores are then too high.
"""

from typing import Any, NamedTuple

import torch
from yacs.config import CfgNode

from vitkiln.config import config_values
from vitkiln.data.datasets.checksums import sample_checksums, sampled_ids
from vitkiln.data.datasets.holdout import HOLDOUT_KEYS
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.reading_rules import RULES, TODAY, UNRECORDED_VERSION
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log
from vitkiln.utils.messages import differences


class Overlap(NamedTuple):
    """Between some images and those that a checkpoint was trained on, by the checksums of a sample of each."""

    shared: list[int]  # Indices of images that are in both.
    if_all_were: float  # How many would have been found if the smaller set lay within the larger one.

    @property
    def is_telling(self) -> bool:
        """Two samples of a very large set hardly meet."""
        return self.if_all_were >= 1


def overlap_with_training(checkpoint: dict[str, Any], images: Images) -> Overlap:
    recorded = checkpoint.get("image_checksums")
    if not isinstance(recorded, torch.Tensor) or not len(recorded) or not isinstance(images, ImageDataset):
        return Overlap([], 0)
    trained_on, checksums = set(recorded.tolist()) - {0}, sample_checksums(images)
    if trained_on.isdisjoint(checksums) and images.source.packed:
        checksums = sample_checksums(images, of_originals=True)
    shared = [index for index, crc in zip(sampled_ids(images), checksums, strict=False) if crc in trained_on]
    by_chance = len(trained_on) * len(checksums) / 2**32
    trained = int(checkpoint["plan"]["training images"].split()[0])
    if_all_were = min(trained, len(images)) * len(recorded) / trained * len(checksums) / len(images)
    return Overlap(shared if len(shared) > 100 * by_chance else [], if_all_were)


def is_a_run(checkpoint: dict[str, Any]) -> bool:
    return isinstance(checkpoint.get("config"), str) and "training images" in checkpoint.get("plan", {})


def warn_if_trained_on(
    checkpoint: dict[str, Any], origin: str, config: CfgNode, val_set: Images, title: str = "validation"
) -> None:
    """Does nothing unless `checkpoint` is ours."""
    if not is_a_run(checkpoint) or rank() != 0:
        return
    recorded, current = config_values(checkpoint["config"]), config_values(config)
    held_out = [bool(values.get("DATA.VAL_HOLDOUT") or values["DATA.FOLDS"]) for values in (recorded, current)]
    if not any(held_out) and val_set.fingerprint == checkpoint.get("val_fingerprint"):
        return
    changes = _changes_to_the_holdout(checkpoint, recorded, current, val_set) if held_out[1] else []
    overlap = overlap_with_training(checkpoint, val_set)
    if overlap.shared:
        if changes:
            cause = f"This holdout is not that run's ({'; '.join(changes)})."
        elif held_out[0] and not held_out[1] and 2 * len(overlap.shared) > overlap.if_all_were:
            cause = "That run held out a part of these images. To score only that part, give this config its holdout."
        elif all(held_out) and val_set.fingerprint != checkpoint.get("val_fingerprint"):
            cause = "The holdout has moved because the images were renamed or repacked, or they are copies."
        else:
            cause = "They are training images, or copies of them. check-data lists copies."
        log.warning(
            f"{origin} was trained on at least {len(overlap.shared)} of the {len(val_set)} {title} images, such as "
            f"{val_set.name(overlap.shared[0])}, so its scores are too high. {cause}"
        )
    elif changes and not overlap.is_telling and set(val_set.present_classes()) <= set(checkpoint.get("classes", ())):
        log.warning(
            f"This holdout is not the run's own ({'; '.join(changes)}). If the data is the same, validation "
            f"holds images that {origin} was trained on."
        )


def _changes_to_the_holdout(
    checkpoint: dict[str, Any], recorded: dict[str, Any], current: dict[str, Any], val_set: Images
) -> list[str]:
    changes = differences({name: recorded.get(name) for name in HOLDOUT_KEYS}, current, "in the checkpoint")
    if changes.keys() == {"DATA.VAL_HOLDOUT"} and current["DATA.VAL_HOLDOUT"] < recorded["DATA.VAL_HOLDOUT"]:
        changes = {} if val_set.decoding.rules.holds_out_by_name else changes  # It lies within the larger share.
    version = checkpoint.get("read_version", UNRECORDED_VERSION)
    if RULES.get(version, TODAY).holds_out_by_name != val_set.decoding.rules.holds_out_by_name:
        changes["version"] = f"DATA.READ_VERSION: {version} in the checkpoint, {val_set.decoding.version} here"
    if bool(recorded["DATA.UNLABELLED"]) != bool(current["DATA.UNLABELLED"]):
        changes["names"] = "only one of them has DATA.UNLABELLED, under which the draw goes by other names"
    return list(changes.values())
