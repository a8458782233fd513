"""Which images `--eval` scores: none that the model was trained on, and otherwise all that the split has."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_set, new_conflicts, saved_values, with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.resolve import OpenedData, earlier_run, open_as_given
from vitkiln.data.sources.entries import NoLabels
from vitkiln.data.sources.identity import differ
from vitkiln.data.sources.labels import SPELLING
from vitkiln.data.splits.holdout import HOLDOUT_KEYS, NO_HOLDOUT, VAL, holds_out
from vitkiln.data.splits.opening import SPLIT_TITLES
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import Earlier, comparable_with, leave_out_trained
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import UNFOLLOWED

_MEANING_KEYS = [f"DATA.TABLE.{name}" for name in ("LABEL_COLUMN", "UNCERTAIN", "MIN_SCORE", "SCORE_COLUMN")]


def is_same_path(config: CfgNode, checkpoint: dict[str, Any]) -> bool:
    recorded = saved_values(checkpoint.get("config")).get("DATA.DATA_PATH", "")
    return Path(recorded).resolve() == Path(config.DATA.DATA_PATH).resolve()


def open_for_scoring(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any], split: str) -> OpenedData:
    """`run` is what the weights record of their run."""
    config, earlier = _choose_reading(config, classes, run, split)
    opened = open_as_given(config, classes, trains=False, earlier=earlier, split=split)
    if split == "train":
        return opened
    scored = leave_out_trained(opened.val, earlier.history, config, earlier, SPLIT_TITLES[split])
    if split == "test" and earlier.history and (count := _count_validated(earlier.history[0], scored)):
        log.warning(
            f"The run validated on {count} of these test images, which so helped to choose its best checkpoint."
        )
    return opened._replace(val=scored)


def open_for_calibration(config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any]) -> tuple[Images, Images]:
    """The images that `--eval` scores, after the training images that go with them."""
    scored = open_for_scoring(with_values(config, {"DATA.UNLABELLED_PATH": ""}), classes, run, "val")
    # With few labels, most of what the model was trained on is in the other path.
    other = config.DATA.UNLABELLED_PATH
    other = other if not other.startswith(UNFOLLOWED) and local_path(other).exists() else ""
    with muted():
        config, earlier = _choose_reading(config, classes, run, "val")
        config = with_values(config, {"DATA.UNLABELLED_PATH": other, "DATA.ALLOW_OVERLAP": True})
        train = open_as_given(config, classes, trains=True, earlier=earlier).train
    assert train is not None
    return train, scored.val


def _choose_reading(
    config: CfgNode, classes: Sequence[str] | None, run: dict[str, Any], split: str
) -> tuple[CfgNode, Earlier]:
    """The run's own data is read and split as it was, wherever it now lies. Other data is read afresh."""
    earlier = earlier_run(run, config)
    if not (record := earlier.split):
        return config, earlier
    stored = saved_values(run.get("config"))
    own = {name: stored[name] for name in SCHEMA.having(Fact.SAFE_FOR_SAME_DATA) if name in stored}
    own = dict(zip(HOLDOUT_KEYS, astuple(record.holdout), strict=True)) | own if record.holdout else own
    current = config_values(config)
    asked = [name for name in (*HOLDOUT_KEYS[:4], "DATA.VAL_PATH", "DATA.TABLE.VAL") if is_set(config, name)]
    if any(current[name] != own.get(name, stored.get(name, SCHEMA.keys[name].default)) for name in asked):
        return config, replace(earlier, split=None)
    if config.DATA.FACTORY:
        return config, earlier

    # A new data path has reset the keys that described the old data, and an export's config never had them.
    lost = {name: value for name, value in own.items() if not is_set(config, name) and value != current[name]}
    lost.pop("DATA.ALLOW_OVERLAP", None)
    values = SCHEMA.checked(lost, "the checkpoint")
    restored = config if new_conflicts(current, current | values) else with_values(config, values)
    if not (record.holdout or lost or earlier.reading) and is_same_path(config, run):
        return config, earlier
    habits = {} if is_same_path(config, run) else SPELLING
    found = {name: {key: each[key] for key in each if key not in habits} for name, each in earlier.found.items()}
    afresh, as_given = Earlier(found, history=earlier.history), with_values(config, NO_HOLDOUT)
    if not (given := _try_opening(as_given, classes, afresh)) and earlier.adjust and is_same_path(config, run):
        given = _try_opening(as_given, classes, afresh := replace(earlier, split=None))
    if given and given.source.holdout and record.holdout:  # Unlabelled data has one by default, which is not for this.
        given = None

    if (own_val := _try_opening(restored, classes, earlier)) and _count_validated(record, own_val):
        has_other_val = record.holdout and given and given.source.origin != own_val.source.origin
        if holds_out(config) or not has_other_val:
            return restored, earlier
    # Without a validation split, the record's holdout takes all the images that its run did not have.
    if record.holdout and not given and _lacks_validation(as_given, classes, afresh):
        afresh = replace(afresh, split=record)
    meanings = {name: values[name] for name in _MEANING_KEYS if name in values}
    return _with_meanings(as_given, meanings, classes, afresh), afresh


def _with_meanings(config: CfgNode, meanings: dict[str, Any], classes: Sequence[str] | None, how: Earlier) -> CfgNode:
    """Another table's labels mean what the run's did, though their column may have another title."""
    current = config_values(config)
    for keys in (meanings, {name: value for name, value in meanings.items() if name != "DATA.TABLE.LABEL_COLUMN"}):
        if (
            keys
            and not new_conflicts(current, current | keys)
            and _try_opening(with_values(config, keys), classes, how)
        ):
            log.info(f"Reading the labels as the run did, with {', '.join(f'{name} {keys[name]}' for name in keys)}")
            return with_values(config, keys)
    return config


def _lacks_validation(config: CfgNode, classes: Sequence[str] | None, earlier: Earlier) -> bool:
    """A validation split that is there, but is refused, must not be passed over."""
    try:
        with muted():
            scored = open_as_given(config, classes, trains=False, earlier=earlier).val
    except DataError as error:
        return isinstance(error, NoLabels)
    return isinstance(scored, ImageDataset) and bool(scored.source.holdout)


def _try_opening(config: CfgNode, classes: Sequence[str] | None, earlier: Earlier) -> ImageDataset | None:
    with suppress(DataError), muted():
        scored = open_as_given(config, classes, trains=False, earlier=earlier).val
        return scored if isinstance(scored, ImageDataset) else None
    return None


def _count_validated(record: SplitRecord, scored: Images) -> int:
    """How many of the images the record's run validated on."""
    if not isinstance(scored, ImageDataset):
        return 0
    return int((record.find(comparable_with([record], scored.source), (VAL,))[0] == VAL).sum())


def _recorded(checkpoint: dict[str, Any], side: int) -> Any:
    return (SplitRecord.read(checkpoint["splits"][0]) if checkpoint.get("splits") else SplitRecord()).on(side)


def validated_on(checkpoint: dict[str, Any], val_set: Images) -> bool:
    """Whether the checkpoint's scores are of these images and labels. Without a record, they may well be."""
    if checkpoint.get("val_fingerprint", val_set.fingerprint) != val_set.fingerprint:
        return False
    if not isinstance(val_set, ImageDataset):
        return "val_identity" not in checkpoint or bool(checkpoint["val_identity"] == val_set.identity)
    recorded, images = _recorded(checkpoint, VAL), val_set.source.identities
    return len(recorded) != len(images) or not differ(recorded, images).any()
