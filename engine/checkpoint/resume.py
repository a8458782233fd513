"""Which checkpoint a run starts from, and what becomes of the others in its folder."""

from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.models.weights.class_list import with_class_list
from vitkiln.models.weights.load import load_for_fine_tuning
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.distributed import from_first_rank, rank
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path, local_weights

from .compatibility import check_changes, validated_on
from .files import BEST, check_resumable, is_ours, is_probe, list_checkpoints, newest_usable, read_if_usable, set_aside
from .state import TrainState


def find_checkpoint(config: CfgNode, reader: WeightsReader, *, training: bool) -> Path | None:
    """In training, the newest checkpoint in the output folder wins over `--resume`, so a requeued job continues."""
    asked = Path(local_weights(config.MODEL.RESUME)) if config.MODEL.RESUME else None
    if not config.TRAIN.AUTO_RESUME or (asked and not training):
        return asked
    folder = local_path(config.OUTPUT)  # With a bucket, this path differs between machines.
    newest = from_first_rank(newest_usable(folder, reader) if rank() == 0 else None)
    newest = newest and folder / newest.name
    if not (newest or training) and (best := folder / BEST).is_file() and is_probe(reader.read(best)):
        return best
    if newest and asked and asked.resolve() != newest.resolve():
        log.warning("Resuming from %s, not %s. Set TRAIN.AUTO_RESUME to false to prevent that.", newest, asked)
    return newest or asked


def resume(config: CfgNode, start: Path | None, state: TrainState, run: dict[str, Any], reader: WeightsReader) -> None:
    """Loads `start`, if there is one. `run` is this run's `describe_run`."""
    if start:
        weights = reader.read(start)
        if not is_ours(weights):
            _load_foreign(config, weights, state)
        else:
            check_resumable(weights)
            check_changes(weights.contents, run, config, state.loader.dataset, start)
            state.load(weights.contents, start)
        log.info(f"Resuming from {start}: epoch {state.epoch}, step {state.step}")
        if state.epoch + state.epoch_done >= config.TRAIN.EPOCHS:
            log.warning("This run has already finished. Raise TRAIN.EPOCHS to continue it, or use another --tag.")


def take_over_folder(
    folder: Path, start: Path | None, state: TrainState, val_set: Images, reader: WeightsReader
) -> None:
    """Clears the output folder of what is not this run's past, and takes the score to beat from it."""
    best = state.best
    best.epoch = state.epoch
    if rank() == 0:
        foreign = start is not None and not is_ours(reader.read(start))
        if (score := _tidy_folder(folder, start, foreign, state, val_set, reader)) is not None:
            saved = reader.read(folder / BEST).contents
            best.value, best.epoch = score, saved.get("epoch", state.epoch)
            best.line = saved.get("best", {}).get("line") or {}
    state.best = from_first_rank(best)


def _load_foreign(config: CfgNode, weights: Weights, state: TrainState) -> None:
    """Swin's and TinyViT's optimiser states list the parameters in another order, so they cannot be used."""
    load_for_fine_tuning(state.model, with_class_list(weights, config), config, state.loader.dataset.classes)
    if state.ema:
        state.ema.set(state.model)
    if isinstance(epoch := weights.contents.get("epoch"), int):
        state.start_epoch(epoch)
        state.epoch_done = True
    log.warning(f"{weights.origin} is not a vitkiln checkpoint: taking its weights and epoch, with a fresh optimiser.")


def _tidy_folder(
    folder: Path, resumed: Path | None, foreign: bool, state: TrainState, val_set: Images, reader: WeightsReader
) -> float | None:
    """Sets aside the checkpoints that the next auto-resume would wrongly take for this run's.

    Returns the score to beat, which is that of the `ckpt_best.pth` that stays.
    """
    checkpoints, best = list_checkpoints(folder), folder / BEST
    start = next((path for path in (*checkpoints, best) if resumed and path.resolve() == resumed.resolve()), None)
    continues_here = start in checkpoints and not foreign
    past = checkpoints[: checkpoints.index(start) + 1] if start and continues_here else [start]
    stale = [path for path in checkpoints if path not in past]

    score = None
    if best.exists():
        saved = read_if_usable(best, reader) if continues_here or start == best else None
        score = state.best.value_in(saved.contents) if saved else None
        if saved and not validated_on(saved.contents, val_set):
            log.warning("The validation set has changed, so the best score so far no longer counts.")
            score = None
        # After a plain restart the best may be ahead of the newest checkpoint, and is still this run's. After a
        # rewind to an earlier checkpoint, it is from the future that is being discarded.
        rewound_past_it = saved is not None and bool(stale) and saved.contents.get("step", 0) > state.step
        if start != best and (score is None or rewound_past_it):
            stale.append(best)
            score = None

    # Swin and TinyViT name their checkpoints as we do, so pruning would delete the one that we start from.
    copies = [start] if start and (foreign or (start == best and score is None)) else []
    if stale or copies:
        set_aside(folder, stale, copies)
    return score
