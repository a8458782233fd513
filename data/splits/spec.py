"""`DataSpec`: where a data set is, and how it is to be read and split."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.data.datasets.synthetic import synthetic_folder
from vitkiln.data.labels.base import Target
from vitkiln.data.labels.build import target_for
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.entries import DetectedSchema
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.splits.grouping import Grouping
from vitkiln.data.splits.holdout import Holdout
from vitkiln.data.splits.record import SplitRecord
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import is_url

SchemaBySplit = Mapping[str, DetectedSchema]


@dataclass(frozen=True)
class PreviousRun:
    """How a checkpoint's run, or a logit store, read and split the data. That is then done in the same way again."""

    schemas: SchemaBySplit = field(default_factory=dict)
    split: SplitRecord | None = None  # Its images keep their sides.
    history: Sequence[SplitRecord] = ()  # Its own record, and then those of its starting weights and teachers.
    keeps_validation: bool = False  # Even images that were trained on, so that a run ends as it began.
    # A run of an earlier release reads its labels by that release's rules, and checks on its data only warn.
    legacy_rules: str = ""  # Their name in data/migrations/, which checkpoints keep.
    apply_legacy_rules: Callable[[Finder], Finder] | None = None


NEW_RUN = PreviousRun()


@dataclass(frozen=True)
class DataSpec:
    """All that opening a data path depends on. To try other settings, use `dataclasses.replace`."""

    # Where the images are.
    path: str
    val_path: str
    train_folders: Sequence[str]
    dataset: str
    # How they and their labels are read.
    layout: str
    name_format: str
    table_keys: Mapping[str, Any]
    corrections: str
    captions: bool
    unlabelled: bool
    may_lack_labels: bool  # Whether a teacher alone would do, and the config leaves it to the data.
    target: Target
    decoding: Decoding
    allowed_checks: Sequence[str]  # Those that only warn.
    # How they are split.
    holdout_keys: Holdout  # As the config has them. With neither a share nor folds, they hold nothing out.
    allow_overlap: bool | None
    debug: bool
    # What the caller adds to the config.
    previous: PreviousRun = NEW_RUN
    classes: Sequence[str] | None = None  # Fixes the class list.
    reindex: bool = False

    @classmethod
    def from_config(
        cls, config: CfgNode, previous: PreviousRun = NEW_RUN, classes: Sequence[str] | None = None
    ) -> "DataSpec":
        data = config.DATA
        uses_labels = config.DISTILL.HARD_LABEL_WEIGHT or config.TRAIN.TASK or data.UNLABELLED_PATH
        return cls(
            path=data.DATA_PATH,
            val_path=data.VAL_PATH,
            train_folders=data.TRAIN_FOLDERS,
            dataset=data.DATASET,
            layout="zip" if data.ZIP_MODE else data.LAYOUT,
            name_format=data.FNAME_FORMAT,
            table_keys=dict(data.TABLE),
            corrections=data.CORRECTIONS,
            captions=config.TEXT.ENABLED,
            unlabelled=bool(data.UNLABELLED),
            may_lack_labels=config.DISTILL.ENABLED and not uses_labels and data.UNLABELLED is None,
            target=target_for(config),
            decoding=Decoding.from_config(config),
            allowed_checks=data.ALLOW,
            holdout_keys=Holdout(
                data.VAL_HOLDOUT, data.HOLDOUT_SEED, data.FOLDS, data.FOLD, data.GROUP_PATTERN, data.TABLE.GROUP_COLUMN
            ),
            allow_overlap=data.ALLOW_OVERLAP,
            debug=data.DEBUG,
            previous=previous,
            classes=classes,
        )

    @cached_property
    def root(self) -> Path:
        """The data path on this machine. Raises a `DataError` if nothing is there."""
        if not self.path:
            if self.dataset != "synthetic":
                raise DataError("No data: pass --data-path the folder that holds train and val.")
            log.warning(
                "*** THE DATA IS SYNTHETIC: this run shows that things work, and its accuracy means nothing. ***"
            )
            return synthetic_folder()
        if (root := local_path(self.path).absolute()).exists():
            return root
        if re.match(r"(pipe:|[a-z][a-z0-9]+:/)", self.path) and not is_url(self.path):
            raise DataError(
                "--data-path takes a path, or a URL with s3://, gs://, az://, http://, https:// or hf://. For anything "
                "else, stream the data from a function of your own in DATA.FACTORY."
            )
        raise DataError(f"There is no {root}. Pass --data-path the folder that holds train and val.")

    @property
    def val_root(self) -> Path | None:
        """`DATA.VAL_PATH` on this machine, if it is set."""
        return local_path(self.val_path).absolute() if self.val_path else None

    @cached_property
    def finder(self) -> Finder:
        previous = self.previous
        finder = Finder(self.target, self.layout, self.name_format, self.captions, self.table_keys, previous.schemas)
        return previous.apply_legacy_rules(finder) if previous.apply_legacy_rules else finder

    @property
    def holdout(self) -> Holdout | None:
        """The previous run's holdout if its split is kept, and else the config's."""
        if self.previous.split:
            return self.previous.split.holdout
        return self.holdout_keys if self.holdout_keys.share or self.holdout_keys.folds else None

    @property
    def grouping(self) -> Grouping:
        return Grouping(self.holdout_keys.group_pattern, self.holdout_keys.group_column)
