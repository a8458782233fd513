"""Opening a config's data, and setting `MODEL.NUM_CLASSES` and the other keys that depend on the data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.inspection import BACKGROUND, CHOSEN_KEYS, FOLLOWS_ASPECT, WHITE_LEVEL, configure_from_images
from vitkiln.data.migrations.splits import legacy_run, split_of_store, with_recorded_split
from vitkiln.data.sources.entries import NoLabels, is_number
from vitkiln.data.splits.opening import SPLIT_TITLES, Purpose, add_unlabelled, open_data_path
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import drop_trained_images
from vitkiln.data.splits.spec import NEW_RUN, DataSpec, PreviousRun, SchemaBySplit
from vitkiln.data.splits.user_data import call_factory, open_user_data
from vitkiln.data.store.manifest import find_manifest
from vitkiln.data.store.outputs import DistillTargets
from vitkiln.utils.config.schema import Values
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

# `build_loader` writes these back into its caller's config.
SETTLED_BY_DATA = ("MODEL.NUM_CLASSES", "DATA.UNLABELLED", "DATA.VAL_HOLDOUT", *CHOSEN_KEYS)


class OpenedData(NamedTuple):
    config: CfgNode  # With the keys that the data has set.
    train: Images | None
    val: Images  # It may still hold images that were trained on: see `without_trained`.
    previous: PreviousRun  # With what a logit store adds.

    @property
    def schemas(self) -> SchemaBySplit:
        """What had to be detected to read each split."""
        splits = {"train": self.train, "val": self.val}
        return {name: split.source.schema for name, split in splits.items() if isinstance(split, ImageDataset)}

    def inspected(self, names: Sequence[str] = CHOSEN_KEYS, recorded: Values | None = None) -> "OpenedData":
        """Set the keys that depend on what the images look like. What a run has `recorded` wins over its store."""
        stored: Values = {}
        if self.train and (manifest := find_manifest(self.config.DISTILL.TEACHER_LOGITS_PATH)):
            # A store leaves out the keys that its release lacked, and those of a stage that is off.
            stored = {BACKGROUND: None, WHITE_LEVEL: None} | manifest.content
            if not manifest.framing["keeps_aspect"]:
                stored.setdefault(FOLLOWS_ASPECT, False)
        return self._replace(config=configure_from_images(self.config, self.train, self.val, names, stored, recorded))

    def without_trained(self, history: Sequence[SplitRecord] | None = None, split: str = "val") -> Images:
        """Return the images of `val` that no run in `history` was trained on. By default that is the previous run's."""
        history = self.previous.history if history is None else history
        spec = DataSpec.from_config(self.config, self.previous)
        return drop_trained_images(self.val, history, spec, SPLIT_TITLES[split])


def read_previous_run(contents: dict[str, Any], config: CfgNode) -> PreviousRun:
    """Return what the contents of a checkpoint or an export record of their data. Other weights record nothing."""
    contents = with_recorded_split(contents, config)
    if isinstance(contents.get("vitkiln"), dict):  # An export.
        contents = contents["vitkiln"] | contents
    elif not isinstance(contents.get("format_version"), int):
        return NEW_RUN
    history = list(map(SplitRecord.read, contents.get("splits", ())))
    previous = legacy_run(contents.get("reading", ""), history[0] if history else None)
    return replace(previous, schemas=dict(contents.get("resolved", {}).get("data", {})), history=history)


def open_data(
    config: CfgNode,
    classes: Sequence[str] | None = None,
    train: Any = None,
    val: Any = None,
    *,
    trains: bool,
    previous: PreviousRun = NEW_RUN,
    split: str = "val",
) -> OpenedData:
    """Open the data sets given, else those that `DATA.FACTORY` returns, else those at the data path.

    Unless the caller `trains`, there is no training set, and `split` may take the place of validation. `classes` fixes
    the class list. Where the data could be read or split in several ways, that is done as the `previous` run did.
    """
    spec, manifest = DataSpec.from_config(config, previous, classes), find_manifest(config.DISTILL.TEACHER_LOGITS_PATH)
    if manifest and trains:
        history = [*previous.history, *manifest.teacher_history()]
        has_own_data = bool(config.DATA.FACTORY) or train is not None
        if not previous.split and (of_store := split_of_store(manifest, spec, has_own_data)) and of_store.split:
            previous = replace(of_store, schemas=previous.schemas)
            history.append(of_store.split)  # A store's own split may have copies on both sides.
        spec = replace(spec, previous=replace(previous, history=history))

    if spec.corrections and (config.DATA.FACTORY or train is not None or val is not None):
        raise DataError("DATA.CORRECTIONS needs a data path. The items of your own data set have no names.")
    if train is not None or val is not None:
        train, val = open_user_data(config, spec, train, val, trains)
    elif not config.DATA.FACTORY:
        train, val = open_data_path(spec, Purpose.TRAIN if trains else Purpose.SCORE, split)
    elif split == "val":
        train, val = open_user_data(config, spec, *call_factory(config), trains)
    else:
        raise DataError(f"--split {split} needs a data path: DATA.FACTORY gives only a set to validate on.")
    if config.DATA.UNLABELLED_PATH and train:
        if not (isinstance(train, ImageDataset) and isinstance(val, ImageDataset)):
            raise DataError("DATA.UNLABELLED_PATH can only be added to a data path, and not to your own data set.")
        train = add_unlabelled(train, val, config.DATA.UNLABELLED_PATH, spec)

    width = DistillTargets.from_config(config).projection_width(manifest.widths) if manifest else 0
    head_classes = (train or val).classes if trains else classes or val.classes
    values = {"MODEL.NUM_CLASSES": width or len(head_classes) or config.MODEL.NUM_CLASSES}
    if isinstance(val, ImageDataset) and "holdout" in val.source.schema:
        values["DATA.VAL_HOLDOUT"] = val.source.schema["holdout"]
    return OpenedData(with_values(config, values), train, val, spec.previous)


def open_for_training(
    config: CfgNode,
    teacher_classes: Sequence[str] | None = None,
    previous: PreviousRun = NEW_RUN,
    recorded: Values | None = None,
) -> OpenedData:
    """Open and inspect the data. If it has no labels and the loss needs none, it is read as unlabelled.

    Unlabelled images get the `teacher_classes`. `recorded` is as in `OpenedData.inspected`.
    """
    config, stored_classes = follow_store(config)
    teacher_classes = stored_classes or teacher_classes
    is_decided = config.DATA.FACTORY or find_manifest(config.DISTILL.TEACHER_LOGITS_PATH)
    if DataSpec.from_config(config).may_lack_labels and not is_decided:
        try:
            opened = open_data(config, trains=True, previous=previous)
            if opened.train and (config.DATA.VAL_HOLDOUT or config.DATA.FOLDS):
                _check_folders_are_labels(opened.train, teacher_classes or ())
            return opened.inspected(recorded=recorded)
        except NoLabels as cause:
            log.warning(f"Distilling without labels, as if DATA.UNLABELLED were set. To train with them: {cause}")
            config = with_values(config, {"DATA.UNLABELLED": True})
    classes = teacher_classes if config.DATA.UNLABELLED else None
    return open_data(config, classes, trains=True, previous=previous).inspected(recorded=recorded)


def _check_folders_are_labels(train: Images, teacher_classes: Sequence[str]) -> None:
    """Raise `NoLabels` for folders that may be no classes. Under a holdout, no validation split confirms them."""
    are_unknown = not all(map(is_number, teacher_classes)) and set(train.classes).isdisjoint(teacher_classes)
    if train.target.may_lack_classes and (len(train.classes) == 1 or are_unknown):
        raise NoLabels(f"name the folders for the teacher's classes, and not {', '.join(train.classes[:3])}.")


def follow_store(config: CfgNode) -> tuple[CfgNode, list[str] | None]:
    """Set `DATA.UNLABELLED` as it was for the logit store, unless the config sets it.

    For unlabelled images, also return the store's classes.
    """
    if (manifest := find_manifest(config.DISTILL.TEACHER_LOGITS_PATH)) is None:
        return config, None
    # A store that lists its images serves them with labels too, for a loss that needs those.
    takes_labels = config.DISTILL.HARD_LABEL_WEIGHT and manifest.lists_images
    if config.DATA.UNLABELLED is None and manifest.unlabelled and not takes_labels:
        config = with_values(config, {"DATA.UNLABELLED": True})
    return config, manifest.classes if config.DATA.UNLABELLED else None
