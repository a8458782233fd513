"""Which images `--eval` scores. A run's holdout applies only to its data, which is told by its images, not its path."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_set, new_conflicts, with_values
from vitkiln.data.datasets.holdout import HOLDOUT_KEYS, NO_HOLDOUT, holds_out
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.splits import FoundBySplit
from vitkiln.data.resolve import OpenedData, open_as_given
from vitkiln.data.sources.entries import NoLabels
from vitkiln.data.sources.labels import SPELLING
from vitkiln.utils.config.flags import read_opts
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import UNFOLLOWED

from .guards.leakage import is_a_run, overlap_with_training

_MEANING_KEYS = [f"DATA.TABLE.{name}" for name in ("LABEL_COLUMN", "UNCERTAIN", "MIN_SCORE", "SCORE_COLUMN")]


def found_by(checkpoint: dict[str, Any]) -> FoundBySplit:
    return dict(checkpoint.get("resolved", {}).get("data", {}))


def is_same_path(config: CfgNode, checkpoint: dict[str, Any]) -> bool:
    recorded = config_values(str(checkpoint.get("config"))).get("DATA.DATA_PATH", "")
    return Path(recorded).resolve() == Path(config.DATA.DATA_PATH).resolve()


def open_for_scoring(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any], split: str) -> OpenedData:
    """`run` is what the checkpoint says of its run, if the weights come from one."""
    earlier = found_by(run)
    config = _with_the_runs_table_keys(config, classes, run)
    as_in_the_run = _with_the_runs_holdout(config, run) if split == "val" else None
    if as_in_the_run and not holds_out(config) and _has_validation_split(config, classes):
        as_in_the_run = None
    if as_in_the_run and _is_the_runs_data(as_in_the_run, classes, run):
        return open_as_given(as_in_the_run, classes, trains=False, earlier=earlier)
    if not is_same_path(config, run):  # Other data may have other habits.
        earlier = {name: {key: found[key] for key in found if key not in SPELLING} for name, found in earlier.items()}
    if not as_in_the_run:
        return open_as_given(config, classes, trains=False, earlier=earlier, split=split)

    _warn_of_same_names(as_in_the_run, classes, run)
    if holds_out(config):
        log.info("These are not the images that the run held its validation images out of, so none is held out here")
    config = with_values(config, NO_HOLDOUT)
    try:
        opened = open_as_given(config, classes, trains=False, earlier=earlier)
        if "holdout" not in opened.found.get("val", {}):  # Unlabelled data has one by default.
            return opened
    except NoLabels as cause:
        try:
            return open_as_given(config, classes, trains=False, earlier=earlier, split="train")
        except DataError:
            raise cause from None
    return open_as_given(config, classes, trains=False, earlier=earlier, split="train")


def open_for_calibration(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> tuple[Images, Images]:
    """The images that `--eval` scores, after the training images that go with them."""
    scored = open_for_scoring(with_values(config, {"DATA.UNLABELLED_PATH": ""}), classes, run, "val")
    # With few labels, most of what the model was trained on is in the other path.
    other = config.DATA.UNLABELLED_PATH
    other = other if not other.startswith(UNFOLLOWED) and local_path(other).exists() else ""
    with muted():
        train = open_as_given(
            with_values(scored.config, {"DATA.UNLABELLED_PATH": other}), classes, trains=True, earlier=found_by(run)
        ).train
    assert train is not None
    return train, scored.val


def _with_the_runs_table_keys(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> CfgNode:
    """A new data path has reset them, but a copy of the run's data must give the run's labels."""
    recorded = config_values(run["config"]) if is_a_run(run) and not config.DATA.FACTORY else {}
    names = [name for name in recorded if name.startswith("DATA.TABLE.") and not is_set(config, name)]
    lost = {name: recorded[name] for name in names if recorded[name] != SCHEMA.keys[name].default}
    if not lost or is_same_path(config, run):
        return config
    values = {name: value for name, value, _ in read_opts([word for pair in lost.items() for word in pair], SCHEMA)}
    if not new_conflicts(config, values):
        restored = with_values(config, values)
        with suppress(DataError), muted():
            val = open_as_given(restored, classes, trains=False, earlier=found_by(run)).val
            if val.fingerprint == run.get("val_fingerprint"):
                return restored
        if _is_the_runs_data(_with_the_runs_holdout(restored, run) or restored, classes, run):
            return restored
    if meanings := [f"{name} {lost[name]}" for name in _MEANING_KEYS if name in lost]:
        log.warning(f"The run's labels were read with {', '.join(meanings)}. For other data, set those again.")
    return config


def _warn_of_same_names(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> None:
    with suppress(DataError):
        with muted():
            val = open_as_given(config, classes, trains=False, earlier=found_by(run)).val
        if val.fingerprint == run.get("val_fingerprint"):
            log.warning(
                "These images have the names and labels of the run's, but other bytes. If they are resized or "
                "re-encoded copies, most were trained on, and the score is too high. Score the originals, or a `pack`."
            )


def _with_the_runs_holdout(config: CfgNode, run: dict[str, Any]) -> CfgNode | None:
    """None if the run held nothing out, or the user has asked for another holdout or validation set."""
    recorded = config_values(run["config"]) if is_a_run(run) and not config.DATA.FACTORY else {}
    if not (recorded.get("DATA.VAL_HOLDOUT") or recorded.get("DATA.FOLDS")):
        return None
    current = config_values(config)
    if any(is_set(config, name) and current[name] != recorded[name] for name in HOLDOUT_KEYS):
        return None
    # A new data path has reset the keys that described the old data.
    unset = [name for name in SCHEMA.having(Fact.SAFE_FOR_SAME_DATA) if name in recorded and not is_set(config, name)]
    values = {
        name: value for name, value, _ in read_opts([word for name in unset for word in (name, recorded[name])], SCHEMA)
    }
    return None if config.DATA.TABLE.VAL or new_conflicts(config, values) else with_values(config, values)


def _is_the_runs_data(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> bool:
    """It may have been moved, and images may have been added or removed."""
    try:
        with muted():
            _, train, val = open_as_given(config, classes, trains=True, earlier=found_by(run))
    except DataError:
        return is_same_path(config, run)  # Then the error is raised again, and is the one that the user needs.
    assert train is not None
    overlap = overlap_with_training(run, train)
    if not overlap.is_telling or (overlap.if_all_were < 20 and len(train) > len(run["image_checksums"])):
        return is_same_path(config, run) or run["plan"]["training images"].endswith(train.fingerprint)
    if 2 * len(overlap.shared) < overlap.if_all_were:
        return False
    if val.fingerprint == run.get("val_fingerprint") or is_same_path(config, run):
        return True
    # In a pack of the run's data, the held-out images have become a split of their own.
    held_out = overlap_with_training(run, val)
    return len(held_out.shared) < 0.95 * held_out.if_all_were or not _has_validation_split(config, classes)


def _has_validation_split(config: CfgNode, classes: Sequence[str] | None) -> bool:
    try:
        with muted():
            return "holdout" not in open_as_given(with_values(config, NO_HOLDOUT), classes, trains=True).found["val"]
    except DataError:
        return False
