"""Resuming: which checkpoint a run starts from, what may differ from its run, and what becomes of the others."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, load_config, saved_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sources.identity import differ
from vitkiln.data.splits.holdout import TRAIN
from vitkiln.data.splits.record import recorded_rows
from vitkiln.engine.checkpoint.files import (
    check_resumable,
    is_ours,
    newest_usable,
    read_if_usable,
    set_aside,
)
from vitkiln.engine.checkpoint.preprocessing import with_statistics
from vitkiln.engine.inference.scored_data import validated_on
from vitkiln.engine.teacher.members import teacher_configs
from vitkiln.engine.training.state import TrainState
from vitkiln.models.spec import ModelSpec
from vitkiln.models.weights.load import load_pretrained
from vitkiln.models.weights.names import (
    BEST,
    find_weights,
    holds_run,
    is_chosen,
    is_config_file,
    list_checkpoints,
    starting_weights,
    weights_of,
)
from vitkiln.models.weights.read import WeightsReader, hash_of
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.distributed import from_first_rank, rank
from vitkiln.utils.errors import RunError, VitkilnError, class_difference, differences, indented
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import is_url


def _check_changes(
    checkpoint: dict[str, Any], run: dict[str, Any], dataset: Images, path: Path, epochs: int, allows_changes: bool
) -> None:
    """Refuse the changes that are not allowed, and warn of the others."""
    if checkpoint["classes"] != run["classes"]:
        difference = class_difference(checkpoint["classes"], run["classes"], "in the checkpoint")
        raise RunError(f"{path} was trained on other classes: {difference}. Use another --tag for a new run.")

    # A key that the checkpoint lacks counts as its default. Where that is wrong, data/migrations/ has added the key.
    changes = differences(SCHEMA.defaults() | _what_is_learned(checkpoint), _what_is_learned(run), "in the checkpoint")
    if "training images" not in changes:
        changes |= _changed_images(checkpoint, run, dataset)
    if run["compares_samples"]:
        # Samples are only compared within one accumulation step, so the same global batch is not enough.
        name = "TRAIN.ACCUMULATION_STEPS"
        before, now = (saved_values(side["config"]).get(name) for side in (checkpoint, run))
        if before != now:
            changes["global batch per pass"] = f"{name}: {before} in the checkpoint, {now} in this config"
    if checkpoint["epoch_done"] and checkpoint["epoch"] + 1 >= epochs:
        # No step is left, so a finished run may be started again on any number of ranks.
        changes = {name: line for name, line in changes.items() if not name.startswith("global batch")}
    if optimizer_changes := [line for name, line in changes.items() if SCHEMA.has(name, Fact.NEVER_CHANGES)]:
        raise RunError(
            f"{path} has another optimiser:{indented(optimizer_changes)}\n"
            "Restore these, or start a new run with --pretrained."
        )
    if not allows_changes and changes.keys() - {"TRAIN.EPOCHS"}:  # Extending a run is common, and only warns.
        raise RunError(
            f"This config changes the run in {path}:{indented(changes.values())}\n"
            "Restore these, pass --allow-changes to continue with them, or use another --tag for a new run."
        )
    for line in changes.values():
        log.warning("Changed since the checkpoint: %s", line)


def _changed_images(checkpoint: dict[str, Any], run: dict[str, Any], dataset: Images) -> dict[str, str]:
    """Compare two lists of the same names and labels. A shrunk copy has its original's id, but not its size."""
    before, now = recorded_rows(checkpoint, TRAIN), recorded_rows(run, TRAIN)
    if len(before) != len(now) or not isinstance(dataset, ImageDataset):
        return {}
    is_changed = differ(before, now) | ((before["size"] != now["size"]) & (before["size"] > 0) & (now["size"] > 0))
    example = f", such as {dataset.name(int(is_changed.argmax()))}" if len(now) == len(dataset) else ""
    return {"images": f"{is_changed.sum()} of {len(now)} images have changed{example}"} if is_changed.any() else {}


def _what_is_learned(run: dict[str, Any]) -> dict[str, Any]:
    """Return everything that affects the weights.

    Paths and the split of a step into ranks are not among the keys. The plan and the teacher's identity stand in for
    them, with the data's fingerprint, the global batch and a hash of the teacher's weights.
    """
    values = with_statistics(saved_values(run["config"]))
    keys = {name: value for name, value in values.items() if not SCHEMA.has(name, Fact.MAY_CHANGE)}
    teacher = {f"the teacher's {name}": value for name, value in run.get("teacher", {}).items() if name != "name"}
    return {**keys, **run["plan"], **teacher}


def find_checkpoint(config: CfgNode, reader: WeightsReader) -> Path | None:
    """Return the checkpoint to resume from. The output folder's newest wins, so that a requeued job continues."""
    name, folder = config.MODEL.RESUME, local_path(config.OUTPUT)
    newest = _newest(folder, reader) if config.TRAIN.AUTO_RESUME else None
    began_with = saved_values(reader.read(newest).contents.get("config")).get("MODEL.RESUME") if newest else None
    if from_first_rank(not name or name == began_with):  # Other machines may have it at another path.
        return newest
    source, run = find_weights(name, resuming=True)
    asked = (run and _newest(run, reader)) or Path(source)
    is_own = asked.resolve().is_relative_to(folder.resolve()) or Path(name).is_relative_to(config.OUTPUT)
    if newest and not is_own:
        raise RunError(
            f"{folder} holds a run that did not start from --resume {name}. Leave that out to continue the run, or use "
            "another --tag. With TRAIN.AUTO_RESUME false, the run is set aside."
        )
    if newest and asked.resolve() != newest.resolve():
        log.warning("Resuming from %s, not %s. Set TRAIN.AUTO_RESUME to false to prevent that.", newest, asked)
    return newest or asked


def _newest(folder: Path, reader: WeightsReader) -> Path | None:
    """Return the same checkpoint on all ranks. With a bucket, its path differs between machines."""
    newest = from_first_rank(newest_usable(folder, reader) if rank() == 0 else None)
    return newest and folder / newest.name


def describe_start(config: CfgNode, start: Path | None, reader: WeightsReader) -> dict[str, str]:
    """Return the name and hash of the run's starting weights. A resume that names other ones is refused."""
    pretrained, now = config.MODEL.PRETRAINED, {"name": starting_weights(config), "hash": ""}
    if is_url(pretrained) or is_config_file(pretrained) or (pretrained and Path(pretrained).exists()):
        with suppress(VitkilnError):  # A run that has begun does not need them any more.
            now["hash"] = hash_of(reader.read(pretrained).tensors)
    if not start:
        return now
    resumed = reader.read(start)
    then: dict[str, str] = resumed.contents.get("starting_weights", {}) if is_ours(resumed) else {}
    library = "TRANSFORMERS" if config.MODEL.TYPE == "transformers" else "TIMM"
    is_named = is_chosen(config, "MODEL.PRETRAINED") or is_chosen(config, f"MODEL.{library}.PRETRAINED")
    compared = "hash" if then.get("hash") and now["hash"] else "name"
    if then and is_named and then[compared] != now[compared] and not config.TRAIN.ALLOW_CHANGES:
        old, new = (f"{side['name'] or 'random weights'} {side['hash']}".strip() for side in (then, now))
        raise RunError(
            f"The run in {start} began from {old}, and this config starts from {new}. Use another --tag for a new "
            "run. To continue this one, restore --pretrained or pass --allow-changes."
        )
    return then


def resume(config: CfgNode, start: Path, state: TrainState, run: dict[str, Any], reader: WeightsReader) -> None:
    """Load the checkpoint into the state, unless the run has changed. `run` is this run's `describe_run`."""
    weights, dataset = reader.read(start), state.loader.dataset
    if is_ours(weights):
        check_resumable(weights)
        _check_changes(weights.contents, run, dataset, start, config.TRAIN.EPOCHS, config.TRAIN.ALLOW_CHANGES)
        state.load(weights.contents, start)
    else:  # Swin's and TinyViT's optimiser states list the parameters in another order, so they cannot be used.
        load_pretrained(state.model, weights, ModelSpec.from_config(config), dataset.classes, needs_head=True)
        if state.ema:
            state.ema.set(state.model)
        if isinstance(epoch := weights.contents.get("epoch"), int):
            state.start_epoch(epoch)
            state.epoch_done = True
        log.warning(f"{start} is not a vitkiln checkpoint: taking its weights and epoch, with a fresh optimiser.")
    log.info(f"Resuming from {start}: epoch {state.epoch}, step {state.step}")
    if state.epoch + state.epoch_done >= config.TRAIN.EPOCHS:
        log.warning("This run has already finished. Raise TRAIN.EPOCHS to continue it, or use another --tag.")


def take_over_folder(
    folder: Path, start: Path | None, state: TrainState, val_set: Images, reader: WeightsReader
) -> None:
    """Clear the output folder of what is not this run's past, and take the score to beat from it."""
    best = state.best
    best.epoch = state.epoch
    if rank() == 0:
        foreign = start is not None and not is_ours(reader.read(start))
        if (score := _tidy_folder(folder, start, foreign, state, val_set, reader)) is not None:
            saved = reader.read(folder / BEST).contents
            best.value, best.epoch = score, saved.get("epoch", state.epoch)
            best.line = saved.get("best", {}).get("line") or {}
    state.best = from_first_rank(best)


def _tidy_folder(
    folder: Path, resumed: Path | None, foreign: bool, state: TrainState, val_set: Images, reader: WeightsReader
) -> float | None:
    """Set aside the checkpoints that the next auto-resume would wrongly take for this run's.

    Return the score to beat, which is that of the `ckpt_best.pth` that stays.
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


def check_spares_its_sources(config: CfgNode, start: Path | None, reader: WeightsReader) -> None:
    """Refuse to learn from a checkpoint in the run's own folder, since the run replaces, prunes and moves those."""
    if not holds_run(folder := local_path(config.OUTPUT)):
        return
    # What a resumed run began with may be gone by now, and is not looked for.
    stored = saved_values(reader.read(start).contents.get("config")) if start else {}
    new = {key for key, value in config_values(config).items() if value and value != stored.get(key)}
    sources = {}
    with suppress(VitkilnError):  # If they are needed, loading them will tell.
        if "MODEL.PRETRAINED" in new:
            name = config.MODEL.PRETRAINED
            sources[weights_of(load_config(name)) if is_config_file(name) else name] = "--pretrained"
        if new & {"DISTILL.TEACHER", "DISTILL.TEACHER_WEIGHTS"}:
            for teacher in teacher_configs(config):
                sources[weights_of(teacher)] = "The teacher"
    own = {folder.resolve(), Path(config.OUTPUT).resolve()}  # A bucket has two names.
    for name, role in sources.items():
        path = Path(name).resolve()
        if path in own or (path.parent in own and path.match("ckpt_*.pth")):
            raise RunError(
                f"{role} is {name}, in this run's own folder, where training would replace it. "
                "Give this run another --tag."
            )
