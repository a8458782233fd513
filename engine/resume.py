"""Which checkpoint a run starts from, and whether it may."""

from pathlib import Path
from typing import Any

import yaml
from yacs.config import CfgNode

from data import Loader
from engine.checkpoints import is_ours, list_checkpoints
from engine.state import TrainState
from models.load import load_weights
from models.weights import is_pickle, load_pickle, read_weights, weights_in
from utils.distributed import from_first_rank
from utils.errors import RunError
from utils.log import log


def find_checkpoint(config: CfgNode, *, training: bool) -> Path | None:
    """In training the output folder's newest wins over `--resume`, so that a requeued command goes on."""
    asked = Path(config.MODEL.RESUME) if config.MODEL.RESUME else None
    if not config.TRAIN.AUTO_RESUME or (asked and not training):
        return asked
    own = from_first_rank(list_checkpoints(Path(config.OUTPUT)))
    if own and asked and asked.resolve() != own[-1].resolve():
        log.warning("Going on from %s, not %s. Set TRAIN.AUTO_RESUME to false to prevent that.", own[-1], asked)
    return own[-1] if own else asked


def resume(config: CfgNode, path: Path, state: TrainState, loader: Loader) -> None:
    contents = load_pickle(path) if is_pickle(path) else {}
    if is_ours(contents, path):
        _check_resumable(contents, path, loader)
        _check_optimizer(yaml.safe_load(contents["config"]), yaml.safe_load(config.dump()), path)
        state.load(contents, path)
    else:  # Swin's and TinyViT's optimiser states list the parameters in another order.
        weights = weights_in(contents, str(path)) if contents else read_weights(str(path))
        load_weights(state.model, weights, loader.dataset.classes, config.MODEL.CLASS_ORDER_22K)
        if state.ema:
            state.ema.set(state.model)
        if isinstance(epoch := contents.get("epoch"), int):
            state.progress.epoch, state.progress.epoch_done = epoch, True
        log.warning(f"{path} is not a vitkiln checkpoint: taking its weights and epoch, with a fresh optimiser.")
    at = state.progress
    log.info(f"Resuming from {path}: epoch {at.epoch}, step {at.step}")
    if at.epoch + at.epoch_done >= config.TRAIN.EPOCHS:
        log.warning("This run has already finished. Raise TRAIN.EPOCHS to go on, or use another --tag.")


def _check_optimizer(there: dict[str, Any], here: dict[str, Any], path: Path) -> None:
    """The optimiser's saved state brings its settings along, which would silently win over these."""
    for key in ("TRAIN.OPTIMIZER", "TRAIN.WEIGHT_DECAY", "TRAIN.LAYER_LR_DECAY", "TEXT.FROZEN", "TEXT.LR_SCALE"):
        group, name = key.split(".")
        if (was := there[group][name]) != here[group][name]:
            raise RunError(
                f"{path} was trained with {key} {was}; it is {here[group][name]} here. Restore that, or start a "
                "new run from these weights with --pretrained and another --tag."
            )


def _check_resumable(checkpoint: dict[str, Any], path: Path, loader: Loader) -> None:
    there, here = checkpoint["classes"], loader.dataset.classes
    if there != here:
        odd = ", ".join(sorted(set(there) ^ set(here))[:5])
        raise RunError(
            f"{path} was trained on other classes: {len(there)} there, {len(here)} here; only one side has {odd}. "
            "Use another --tag for a new run."
        )
    plan = loader.describe_plan()
    changes = [
        f"{name}: {was} there, {plan[name]} here" for name, was in checkpoint["plan"].items() if was != plan[name]
    ]
    if changes and not checkpoint["epoch_done"]:
        raise RunError(
            f"{path} stopped inside an epoch that this run would lay out differently ({'; '.join(changes)}). "
            "Restore these, or use another --tag for a new run."
        )
    for change in changes:
        log.warning("Changed since %s: %s", path, change)
