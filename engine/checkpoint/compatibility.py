"""What may differ between the run that wrote a checkpoint and the run that resumes it."""

from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.datasets.checksums import sampled_ids
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.loader import describe_images
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.messages import class_difference, differences, indented


def check_changes(
    checkpoint: dict[str, Any], run: dict[str, Any], config: CfgNode, dataset: Images, path: Path
) -> None:
    """Refuses the changes that are not allowed, and warns of the others. `run` is this run's `describe_run`."""
    if checkpoint["classes"] != run["classes"]:
        difference = class_difference(checkpoint["classes"], run["classes"], "in the checkpoint")
        raise RunError(f"{path} was trained on other classes: {difference}. Use another --tag for a new run.")

    changes = differences(_what_is_learned(checkpoint), _what_is_learned(run), "in the checkpoint")
    warn_if_holdout_moved(checkpoint, dataset)
    if "training images" not in changes:
        changes |= _changed_images(checkpoint, run, dataset)
    if run["compares_samples"]:
        # Samples are only compared within one accumulation step, so the same global batch is not enough.
        name = "TRAIN.ACCUMULATION_STEPS"
        before, now = (config_values(side["config"]).get(name) for side in (checkpoint, run))
        if before != now:
            changes["global batch per pass"] = f"{name}: {before} in the checkpoint, {now} in this config"
    if checkpoint["epoch_done"] and checkpoint["epoch"] + 1 >= config.TRAIN.EPOCHS:
        # No step is left, so a finished run may be started again on any number of ranks.
        changes = {name: line for name, line in changes.items() if not name.startswith("global batch")}
    if optimizer_changes := [line for name, line in changes.items() if SCHEMA.has(name, Fact.NEVER_CHANGES)]:
        raise RunError(
            f"{path} has another optimiser:{indented(optimizer_changes)}\n"
            "Restore these, or start a new run with --pretrained."
        )
    if not config.TRAIN.ALLOW_CHANGES and not all(SCHEMA.has(name, Fact.CHANGE_WARNS) for name in changes):
        raise RunError(
            f"This config changes the run in {path}:{indented(changes.values())}\n"
            "Restore these, pass --allow-changes to continue with them, or use another --tag for a new run."
        )
    for line in changes.values():
        log.warning("Changed since the checkpoint: %s", line)


def _changed_images(checkpoint: dict[str, Any], run: dict[str, Any], dataset: Images) -> dict[str, str]:
    if "image_checksums" not in checkpoint:
        log.info("This checkpoint is from the first release, so only the images' names can be compared with it")
    pairs = list(
        zip(checkpoint.get("image_checksums", torch.empty(0)).tolist(), run["image_checksums"].tolist(), strict=False)
    )
    changed = [index for index, (before, now) in zip(sampled_ids(dataset), pairs, strict=False) if before != now]
    if not changed:
        return {}
    return {"images": f"{len(changed)} of {len(pairs)} checked images have changed, such as {dataset.name(changed[0])}"}


def warn_if_holdout_moved(checkpoint: dict[str, Any], train_set: Images) -> None:
    """A holdout of `DATA.READ_VERSION` 1 is drawn afresh whenever the data changes."""
    if train_set.decoding.rules.holds_out_by_name or not config_values(checkpoint["config"]).get("DATA.VAL_HOLDOUT"):
        return
    if checkpoint["plan"].get("training images") != describe_images(train_set):
        log.warning(
            "The data has changed since this run began, and its holdout was drawn by position. Validation may now hold "
            "images that it trained on, which makes scores too high. Restore the data, or validate on DATA.VAL_PATH."
        )


def _what_is_learned(run: dict[str, Any]) -> dict[str, Any]:
    """Everything that affects the weights.

    Paths and the split of a step into ranks are not among the keys. The plan and the teacher's identity stand in for
    them, with the data's fingerprint, the global batch and a hash of the teacher's weights.
    """
    keys = {
        name: value for name, value in config_values(run["config"]).items() if not SCHEMA.has(name, Fact.MAY_CHANGE)
    }
    teacher = {f"the teacher's {name}": value for name, value in run.get("teacher", {}).items() if name != "name"}
    return {**keys, **run["plan"], **teacher}
