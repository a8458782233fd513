"""What may differ between a checkpoint's run and the one that resumes it."""

from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from data import Loader
from utils.errors import RunError
from utils.log import log

# Keys and groups that leave what is learned alone, up to rounding. Where the data lies and how a step is split
# are among them, since the plan holds the data's fingerprint and the global batch.
_HARMLESS = """
    OUTPUT TAG LOCAL_RANK PRINT_FREQ SAVE_FREQ USE_WANDB COMPILE ONLY_CPU AMP_ENABLE AMP_DTYPE AMP_OPT_LEVEL
    FUSED_WINDOW_PROCESS FUSED_LAYERNORM TEST MODEL.NAME MODEL.RESUME MODEL.PRETRAINED MODEL.TIMM.PRETRAINED
    DATA.DATA_PATH DATA.VAL_PATH DATA.LAYOUT DATA.ZIP_MODE DATA.CACHE_MODE DATA.FNAME_FORMAT DATA.DATASET DATA.FACTORY
    DATA.BATCH_SIZE DATA.NUM_WORKERS DATA.START_METHOD DATA.PIN_MEMORY DATA.IMG_DTYPE DATA.MAX_BAD_IMAGES
    DATA.NAFLEX.EVAL_SEQ_LEN TRAIN.ACCUMULATION_STEPS TRAIN.USE_CHECKPOINT TRAIN.AUTO_RESUME TRAIN.SAVE_STEPS
    TRAIN.KEEP_CHECKPOINTS TRAIN.START_EPOCH TRAIN.ALLOW_CHANGES TRAIN.MAX_SKIPPED_STEPS
    DISTILL.SKIP_EVAL DISTILL.LOGITS_TOPK DISTILL.CHECK_SAMPLES DISTILL.CHECK_TOLERANCE
"""
# Making a run longer and moving a teacher's files are common, and are only reported.
_REPORTED = "TRAIN.EPOCHS DISTILL.TEACHER DISTILL.TEACHER_WEIGHTS DISTILL.TEACHER_LOGITS_PATH"
# The optimiser's saved state brings these along, and would silently win.
_FIXED = "TRAIN.OPTIMIZER TRAIN.WEIGHT_DECAY TRAIN.LAYER_LR_DECAY TEXT.FROZEN TEXT.LR_SCALE"


def check_changes(checkpoint: dict[str, Any], path: Path, config: CfgNode, loader: Loader) -> bool:
    """Refuses what is not allowed. Returns whether the checkpoint's position in its epoch still holds."""
    there, here = checkpoint["classes"], loader.dataset.classes
    if there != here:
        odd = ", ".join(sorted(set(there) ^ set(here))[:5])
        raise RunError(
            f"{path} was trained on other classes: {len(there)} there, {len(here)} here; only one side has {odd}. "
            "Use another --tag for a new run."
        )
    replanned = _differences(checkpoint["plan"], loader.describe_plan())
    changed = _differences(*(_flatten(yaml.safe_load(text)) for text in (checkpoint["config"], config.dump())))
    changed = {key: line for key, line in changed.items() if not _among(key, _HARMLESS)} | replanned
    if checkpoint["epoch_done"] and checkpoint["epoch"] + 1 >= config.TRAIN.EPOCHS:
        # No step is left, so a finished run may be started again on any number of ranks.
        changed = {key: line for key, line in changed.items() if not key.startswith("global batch")}
    if fixed := [line for key, line in changed.items() if _among(key, _FIXED)]:
        raise RunError(
            f"{path} has another optimiser:{_listed(fixed)}\nRestore these, or start anew with --pretrained."
        )
    if not config.TRAIN.ALLOW_CHANGES and not all(_among(key, _REPORTED) for key in changed):
        raise RunError(
            f"This config changes the run in {path}:{_listed(list(changed.values()))}\n"
            "Restore these, pass --allow-changes to go on with them, or use another --tag for a new run."
        )
    for line in changed.values():
        log.warning("Changed since the checkpoint: %s", line)
    return not replanned


def _flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= (
            _flatten(value, f"{prefix}{name}.")
            if isinstance(value, dict) and name != "ARGS"
            else {prefix + name: value}
        )
    return flat


def _differences(there: dict[str, Any], here: dict[str, Any]) -> dict[str, str]:
    """A key that only one side has came with another release."""
    return {key: f"{key}: {was} there, {here[key]} here" for key, was in there.items() if here.get(key, was) != was}


def _among(key: str, names: str) -> bool:
    return f"{key}.".startswith(tuple(f"{name}." for name in names.split()))


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
