"""A run's teacher, stored or online. The task finds its outputs in the batch, where they may stand in for labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.parts import BatchPart, StoredLogits
from vitkiln.data.store.manifest import read_manifest, store_folder
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES, taught_outputs
from vitkiln.data.store.store import LogitStore
from vitkiln.data.store.validation import (
    ValidationOutputs,
    gather_validation,
    read_validation,
    validation_identity,
    write_validation,
)
from vitkiln.engine.teacher.model import Teacher
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

_FIELDS = {LOGITS: "teacher_logits", EMBEDDING: "teacher_embeddings", PATCHES: "teacher_patches"}
_SCORES = {"acc1": "top-1 {:.2f}%", "knn": "k-NN {:.2f}%", "map": "mAP {:.2f}%", "r2": "r2 {:.4f}"}


@dataclass(frozen=True)
class TeacherFeed:
    identity: dict[str, Any]
    accuracy: dict[str, float]
    online: Teacher | None = None

    @property
    def models_online(self) -> int:
        return 1 + len(self.online.other_inputs) if self.online else 0

    def add_outputs(self, batch: Batch) -> None:
        """A store's have already come with the batch."""
        if self.online:
            for output, values in self.online(batch.teacher_samples, batch).items():
                setattr(batch, _FIELDS[output], values)

    def add_accuracy(self, val_line: dict[str, float]) -> None:
        for name in _SCORES.keys() & self.accuracy.keys():
            val_line[f"teacher_{name}"] = self.accuracy[name]
            if name in val_line:
                label, figure = _SCORES[name].split()
                of_student, of_teacher = figure.format(val_line[name]), figure.format(self.accuracy[name])
                log.info(f"{label} of the student {of_student}, of the teacher {of_teacher}")


def runs_online(config: CfgNode) -> bool:
    """A store takes the teacher's place."""
    return bool(config.DISTILL.TEACHER) and not config.DISTILL.TEACHER_LOGITS_PATH


def open_teacher_feed(config: CfgNode, online: Teacher | None, val_set: Images) -> TeacherFeed | None:
    if not config.DISTILL.ENABLED:
        return None
    if online:
        identity = online.identity() | {"top classes": "all"}
        return TeacherFeed(identity, online.accuracy(val_set), online)
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        raise RunError("DISTILL.ENABLED needs a store in DISTILL.TEACHER_LOGITS_PATH, or a teacher in DISTILL.TEACHER.")
    stored = read_manifest(store_folder(config))
    logits, outputs = f"top {stored.topk}" if stored.topk else stored.target, taught_outputs(config)
    held = ", ".join(logits if output == LOGITS else output for output in outputs)
    log.info(f"Distilling from the stored {held} of {stored.teacher['name']}")
    accuracy = stored.teacher_accuracy
    if accuracy and not is_accuracy_on(accuracy, val_set):
        log.info("The store's teacher was scored on other validation images. save-logits scores it on these.")
        accuracy = {}
    patches = {f"patch {name}": stored.patches[name] for name in ("tokens", "projection") if PATCHES in outputs}
    return TeacherFeed(stored.teacher | {"top classes": stored.topk} | patches, accuracy)


def is_accuracy_on(accuracy: dict[str, Any], val_set: Images) -> bool:
    return validation_identity(val_set).startswith(accuracy["of"])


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
        write_validation(store.folder, val_set, records, missing)


def some_labels(train_set: Images, val_set: Images, val_parts: Sequence[BatchPart]) -> NDArray[Any]:
    """Those of training if it has any, else those of validation, else the teacher's outputs for validation."""
    for dataset in (train_set, val_set):
        if dataset.labelled:
            return dataset.some_labels()
    stores = (part.store for part in val_parts if isinstance(part, StoredLogits))
    return next(
        np.asarray(store.format.decode(store.records)) for store in stores if isinstance(store, ValidationOutputs)
    )
