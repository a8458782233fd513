"""Which images `--eval` scores: none that the model was trained on, and otherwise all that the split has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_set, saved_values, with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.resolve import OpenedData, open_data, read_previous_run
from vitkiln.data.sources.entries import NoLabels
from vitkiln.data.sources.identity import differ
from vitkiln.data.sources.labels import SPELLING
from vitkiln.data.sources.source import Source
from vitkiln.data.splits.holdout import HOLDOUT_KEYS, VAL
from vitkiln.data.splits.opening import Purpose, open_data_path
from vitkiln.data.splits.record import SplitRecord, recorded_rows
from vitkiln.data.splits.separation import comparable_with
from vitkiln.data.splits.spec import DataSpec, PreviousRun, SchemaBySplit
from vitkiln.utils.config.schema import Fact, Values
from vitkiln.utils.errors import ConfigError, DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import UNFOLLOWED

_NO_HOLDOUT = {"DATA.VAL_HOLDOUT": 0.0, "DATA.FOLDS": 0, "DATA.FOLD": 0}
_VALIDATION_KEYS = (*_NO_HOLDOUT, "DATA.HOLDOUT_SEED", "DATA.VAL_PATH", "DATA.TABLE.VAL")
_LABEL_KEYS = [f"DATA.TABLE.{name}" for name in ("LABEL_COLUMN", "UNCERTAIN", "MIN_SCORE", "SCORE_COLUMN")]


def open_for_scoring(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any], split: str) -> OpenedData:
    """Open a split without the images that were trained on. `run` is what the weights record of their run."""
    config, previous = _choose_settings(config, classes, run)
    opened = open_data(config, classes, trains=False, previous=previous, split=split)
    if split == "train":
        return opened
    scored = opened.without_trained(split=split)
    is_test = split == "test" and previous.history
    if is_test and isinstance(scored, ImageDataset) and (count := _count_validated(previous.history[0], scored.source)):
        log.warning(
            f"The run validated on {count} of these test images, which so helped to choose its best checkpoint."
        )
    return opened._replace(val=scored)


def open_for_calibration(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> tuple[Images, Images]:
    """Return the training images, and the images that `--eval` scores."""
    scored = open_for_scoring(with_values(config, {"DATA.UNLABELLED_PATH": ""}), classes, run, "val")
    # With few labels, most of what the model was trained on is in the other path.
    extra = config.DATA.UNLABELLED_PATH
    extra = extra if not extra.startswith(UNFOLLOWED) and local_path(extra).exists() else ""
    config = with_values(scored.config, {"DATA.UNLABELLED_PATH": extra, "DATA.ALLOW_OVERLAP": True})
    with muted():
        train = open_data(config, classes, trains=True, previous=scored.previous).train
    assert train is not None
    return train, scored.val


def _choose_settings(
    config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]
) -> tuple[CfgNode, PreviousRun]:
    """Return how to open the data. The run's own is read and split as it was, wherever it now lies."""
    previous = read_previous_run(run, config)
    if not (record := previous.split):
        return config, previous
    saved, current = saved_values(run.get("config")), config_values(config)
    run_keys = dict(zip(HOLDOUT_KEYS, astuple(record.holdout), strict=True)) if record.holdout else {}
    run_keys |= {name: saved[name] for name in SCHEMA.having(Fact.SAFE_FOR_SAME_DATA) if name in saved}
    run_keys.pop("DATA.ALLOW_OVERLAP", None)

    # 1. The user asks for other validation images than the run's.
    then = SCHEMA.defaults() | saved | run_keys
    if any(is_set(config, name) and current[name] != then[name] for name in _VALIDATION_KEYS):
        return config, replace(previous, split=None)

    # 2. There is only one way to open the data. A new data path has reset the keys that described the old data, and an
    #    export's config never had them.
    lost = {name: value for name, value in run_keys.items() if value != current[name] and not is_set(config, name)}
    is_in_place = is_runs_path(config.DATA.DATA_PATH, run)
    if config.DATA.FACTORY or (is_in_place and not (record.holdout or lost or previous.legacy_rules)):
        return config, previous

    # 3. It is the run's own data.
    lost = SCHEMA.checked(lost, "the checkpoint")
    own = config
    with suppress(ConfigError):  # The user's keys may rule out the run's.
        own = with_values(config, lost)
    other = with_values(config, _NO_HOLDOUT)
    fresh = PreviousRun(
        previous.schemas if is_in_place else _without_spelling(previous.schemas), None, previous.history
    )
    other_spec = DataSpec.from_config(other, fresh, classes)
    if (val := _try_opening(DataSpec.from_config(own, previous, classes))) and _count_validated(record, val):
        asks_for_holdout = config.DATA.VAL_HOLDOUT or config.DATA.FOLDS
        if asks_for_holdout or not (record.holdout and _has_validation_beside(val, other_spec)):
            return own, previous

    # 4. It is other data. Without a validation split, the run's holdout takes all the images that the run did not have.
    if record.holdout and _lacks_validation(other_spec):
        fresh = replace(fresh, split=record)
    return _with_label_keys(other, lost, classes, fresh), fresh


def _without_spelling(schemas: SchemaBySplit) -> SchemaBySplit:
    """Forget how the run's labels were written, such as their decimal mark. Another table may do that otherwise."""
    return {split: {key: schema[key] for key in schema if key not in SPELLING} for split, schema in schemas.items()}


def _with_label_keys(
    config: CfgNode, run_keys: Values, classes: Sequence[str] | None, previous: PreviousRun
) -> CfgNode:
    """Give another table's labels the meaning of the run's, where that fits. Their column may have another title."""
    for names in (_LABEL_KEYS, _LABEL_KEYS[1:]):
        keys = {name: run_keys[name] for name in names if name in run_keys}
        with suppress(ConfigError):
            if keys and _try_opening(DataSpec.from_config(changed := with_values(config, keys), previous, classes)):
                log.info(
                    f"Reading the labels as the run did, with {', '.join(f'{name} {keys[name]}' for name in keys)}"
                )
                return changed
    return config


def _try_opening(spec: DataSpec) -> Source | None:
    with suppress(DataError), muted():
        return open_data_path(spec, Purpose.SCORE)[1].source
    return None


def _has_validation_beside(held_out: Source, spec: DataSpec) -> bool:
    """Return whether the data has a validation split of its own, apart from the split that is `held_out` from."""
    given = _try_opening(spec)
    return given is not None and not given.holdout and given.origin != held_out.origin


def _lacks_validation(spec: DataSpec) -> bool:
    """Return whether the data has no validation split. One that is there, but is refused, must not be passed over."""
    try:
        with muted():
            return bool(open_data_path(spec, Purpose.SCORE)[1].source.holdout)  # Unlabelled data has one by default.
    except DataError as error:
        return isinstance(error, NoLabels)


def _count_validated(record: SplitRecord, scored: Source) -> int:
    """Return how many of the images the record's run validated on."""
    sides, _ = record.find(comparable_with([record], scored), (VAL,))
    return int((sides == VAL).sum())


def is_runs_path(data_path: str, checkpoint: dict[str, Any]) -> bool:
    """Return whether the checkpoint's run had this data path."""
    recorded = saved_values(checkpoint.get("config")).get("DATA.DATA_PATH", "")
    return Path(recorded).resolve() == Path(data_path).resolve()


def validated_on(checkpoint: dict[str, Any], val_set: Images) -> bool:
    """Return whether the checkpoint's scores are of these images and labels. Without a record, they may well be."""
    if checkpoint.get("val_fingerprint", val_set.fingerprint) != val_set.fingerprint:
        return False
    if not isinstance(val_set, ImageDataset):
        return "val_identity" not in checkpoint or bool(checkpoint["val_identity"] == val_set.identity)
    recorded, images = recorded_rows(checkpoint, VAL), val_set.source.identities
    return len(recorded) != len(images) or not differ(recorded, images).any()
