"""Images without labels: they need a teacher, and its outputs take the place of the labels in validation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.parts import BatchPart, StoredLogits
from vitkiln.data.logits.manifest import store_folder
from vitkiln.data.logits.outputs import taught_outputs
from vitkiln.data.logits.store import LogitStore
from vitkiln.data.logits.validation import ValidationOutputs, gather_validation, read_validation, write_validation
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import RunError

from .model import Teacher


def check_has_teacher(config: CfgNode, train_set: Images) -> None:
    if (train_set.added_unlabelled or not train_set.labelled) and not (config.DISTILL.ENABLED or config.TRAIN.TASK):
        key = "DATA.UNLABELLED_PATH" if train_set.labelled else "DATA.UNLABELLED"
        raise RunError(f"{key} leaves nothing to learn without a teacher. Set DISTILL.TEACHER.")


def validation_parts(config: CfgNode, online: Teacher | None, val_set: Images) -> list[BatchPart]:
    """An online teacher computes its outputs once."""
    if val_set.labelled:
        return []
    output = taught_outputs(config)[0]
    if online:
        format = online.pooled_format(output)
        records = online.validation_records(val_set, np.arange(len(val_set)), {output: format})[output]
        return [StoredLogits(ValidationOutputs(val_set, format, records, Path()))]
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        raise RunError("Validation has no labels, so it needs DISTILL.TEACHER or DISTILL.TEACHER_LOGITS_PATH.")
    # A resumed run keeps its holdout, where save-logits would choose one for today's number of images.
    return [StoredLogits(read_validation(store_folder(config), val_set, output, config.DATA.VAL_HOLDOUT))]


def store_validation_outputs(teacher: Teacher, store: LogitStore, val_set: Images) -> None:
    """The teacher runs only on the images that no earlier validation set had."""
    if val_set.labelled:
        return
    records, missing = gather_validation(store.folder, val_set) if rank() == 0 else ({}, np.arange(0))
    wait_for_slow_start()
    if len(missing := from_first_rank(missing)):
        formats = {output: store.manifest.pooled_format(output) for output in store.manifest.outputs}
        fresh = teacher.validation_records(val_set, missing, formats)
        for output in records:
            records[output][missing] = fresh[output]
    if rank() == 0:
        write_validation(store.folder, val_set, records)


def some_labels(train_set: Images, val_set: Images, val_parts: Sequence[BatchPart]) -> NDArray[Any]:
    """Those of training if it has any, else those of validation, else the teacher's outputs for validation."""
    for dataset in (train_set, val_set):
        if dataset.labelled:
            return dataset.some_labels()
    stores = (part.store for part in val_parts if isinstance(part, StoredLogits))
    return next(
        np.asarray(store.format.decode(store.records)) for store in stores if isinstance(store, ValidationOutputs)
    )
