"""Opening a config's data, and the keys that only the data and its logit store can settle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.inspection import BACKGROUND, CHOSEN_KEYS, FOLLOWS_ASPECT, WHITE_LEVEL, configure_from_images
from vitkiln.data.migrations.readings import READINGS
from vitkiln.data.migrations.splits import split_of_store, with_recorded_split
from vitkiln.data.sources.entries import NoLabels, is_number
from vitkiln.data.splits.factory import open_data
from vitkiln.data.splits.holdout import holds_out
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import NOTHING_EARLIER, Earlier, SchemaBySplit
from vitkiln.data.splits.unlabelled import add_unlabelled
from vitkiln.data.store.manifest import Manifest, existing_manifest, store_folder, teacher_history
from vitkiln.data.store.outputs import projection_width
from vitkiln.data.store.stored_images import list_path
from vitkiln.utils.config.schema import Values
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

# `build_loader` writes these back into its caller's config.
SETTLED_BY_DATA = ("MODEL.NUM_CLASSES", "DATA.UNLABELLED", "DATA.VAL_HOLDOUT", *CHOSEN_KEYS)


class OpenedData(NamedTuple):
    config: CfgNode  # With the keys in `SETTLED_BY_DATA`.
    train: Images | None
    val: Images
    earlier: Earlier  # With what a logit store adds. `val` may still hold images of its history.

    @property
    def found(self) -> SchemaBySplit:
        splits = {"train": self.train, "val": self.val}
        return {name: split.source.found for name, split in splits.items() if isinstance(split, ImageDataset)}

    def inspected(self, names: Sequence[str] = CHOSEN_KEYS, recorded: Values | None = None) -> "OpenedData":
        """With the keys that depend on what the images look like. What a run has `recorded` wins over its store."""
        stored = _choices_of(existing_manifest(self.config)) if self.train else {}
        return self._replace(config=configure_from_images(self.config, self.train, self.val, names, stored, recorded))


def _choices_of(store: Manifest | None) -> Values:
    if store is None:
        return {}
    # A store leaves out the keys that its release lacked, and those of a stage that is off.
    unlisted = {BACKGROUND: None, WHITE_LEVEL: None} | (
        {} if store.framing["keeps_aspect"] else {FOLLOWS_ASPECT: False}
    )
    return unlisted | store.content


def earlier_run(contents: dict[str, Any], config: CfgNode) -> Earlier:
    """What the contents of a checkpoint or an export record of their data. Other weights record nothing."""
    contents = with_recorded_split(contents, config)
    entry = contents.get("vitkiln")
    is_ours = isinstance(entry, dict) or isinstance(contents.get("format_version"), int)
    records = {**(entry if isinstance(entry, dict) else {}), **contents} if is_ours else {}
    history, reading = list(map(SplitRecord.read, records.get("splits", ()))), records.get("reading", "")
    found = dict(records.get("resolved", {}).get("data", {}))
    return Earlier(found, history[0] if history else None, history, reading=reading, adjust=READINGS.get(reading))


def open_as_given(
    config: CfgNode,
    classes: Sequence[str] | None = None,
    train: Any = None,
    val: Any = None,
    *,
    trains: bool,
    earlier: Earlier = NOTHING_EARLIER,
    split: str = "val",
) -> OpenedData:
    """`open_data`, with the keys that follow from its result."""
    if (stored := existing_manifest(config)) and trains:
        has_own_data = bool(config.DATA.FACTORY) or train is not None
        kept = earlier if earlier.split else split_of_store(stored, config, has_own_data) or earlier
        history = [*earlier.history, *teacher_history(store_folder(config))]
        if kept is not earlier and kept.split:  # A store's own split may have copies on both sides.
            history.append(kept.split)
        earlier = replace(kept, found=earlier.found, history=history)
    train_set, val_set = open_data(config, classes, train, val, trains=trains, earlier=earlier, split=split)
    if config.DATA.UNLABELLED_PATH and train_set:
        if not (isinstance(train_set, ImageDataset) and isinstance(val_set, ImageDataset)):
            raise DataError("DATA.UNLABELLED_PATH can only be added to a data path, and not to your own data set.")
        train_set = add_unlabelled(train_set, val_set, config, earlier)
    opened = OpenedData(config, train_set, val_set, earlier)
    projected = projection_width(config, stored.widths) if stored else 0
    outputs = projected or len((train_set or val_set).classes if trains else classes or val_set.classes)
    holdout = opened.found.get("val", {}).get("holdout", config.DATA.VAL_HOLDOUT)
    settled = {"MODEL.NUM_CLASSES": outputs or config.MODEL.NUM_CLASSES, "DATA.VAL_HOLDOUT": holdout}
    return opened._replace(config=with_values(config, settled))


def open_for_training(
    config: CfgNode,
    teacher_classes: Sequence[str] | None = None,
    earlier: Earlier = NOTHING_EARLIER,
    recorded: Values | None = None,
) -> OpenedData:
    """If the loss uses no labels and the data has none, it is read as unlabelled, in the `teacher_classes`.

    `recorded` is as in `OpenedData.inspected`.
    """
    config, stored_classes = follow_store(config)
    teacher_classes = stored_classes or teacher_classes
    if config.DATA.UNLABELLED is None and _needs_no_labels(config):
        try:
            return _open_if_labelled(config, teacher_classes, earlier).inspected(recorded=recorded)
        except NoLabels as cause:
            log.warning(f"Distilling without labels, as if DATA.UNLABELLED were set. To train with them: {cause}")
            config = with_values(config, {"DATA.UNLABELLED": True})
    classes = teacher_classes if config.DATA.UNLABELLED else None
    return open_as_given(config, classes, trains=True, earlier=earlier).inspected(recorded=recorded)


def follow_store(config: CfgNode) -> tuple[CfgNode, list[str] | None]:
    """Unless the config says otherwise, the data is read as it was for its logit store.

    For unlabelled images, the second result is the store's classes.
    """
    if (manifest := existing_manifest(config)) is None:
        return config, None
    # A store that lists its images serves them with labels too, for a loss that needs those.
    takes_labels = config.DISTILL.HARD_LABEL_WEIGHT and list_path(store_folder(config), 0).exists()
    unlabelled = (
        ((manifest.unlabelled and not takes_labels) or None)
        if config.DATA.UNLABELLED is None
        else config.DATA.UNLABELLED
    )
    config = with_values(config, {"DATA.UNLABELLED": unlabelled})
    return config, manifest.classes if unlabelled else None


def _needs_no_labels(config: CfgNode) -> bool:
    uses_labels = config.DISTILL.HARD_LABEL_WEIGHT or config.TRAIN.TASK or config.DATA.UNLABELLED_PATH
    return config.DISTILL.ENABLED and not (uses_labels or config.DATA.FACTORY or existing_manifest(config))


def _open_if_labelled(config: CfgNode, teacher_classes: Sequence[str] | None, earlier: Earlier) -> OpenedData:
    """Any folder with subfolders reads as classes. Without a validation split that has them too, they may be none."""
    opened = open_as_given(config, trains=True, earlier=earlier)
    assert opened.train is not None
    classes, names_its_classes = opened.train.classes, teacher_classes and not all(map(is_number, teacher_classes))
    are_unknown = names_its_classes and set(classes).isdisjoint(teacher_classes or ())
    if holds_out(config) and opened.train.target.may_lack_classes and (len(classes) == 1 or are_unknown):
        raise NoLabels(f"name the folders for the teacher's classes, and not {', '.join(classes[:3])}.")
    return opened
