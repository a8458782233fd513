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
from vitkiln.data.store.manifest import read_manifest
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES, DistillTargets
from vitkiln.data.store.store import LogitStore
from vitkiln.data.store.validation import StoredValidation, ValidationOutputs
from vitkiln.engine.teacher.model import Teacher
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path

_FIELDS = {LOGITS: "teacher_logits", EMBEDDING: "teacher_embeddings", PATCHES: "teacher_patches"}
_SCORES = {"acc1": "top-1 {:.2f}%", "knn": "k-NN {:.2f}%", "map": "mAP {:.2f}%", "r2": "r2 {:.4f}"}


@dataclass(frozen=True)
class TeacherFeed:
    """What a training run needs of its teacher."""

    identity: dict[str, Any]  # Checkpoints record it.
    accuracy: dict[str, float]  # Its `val` line.
    online: Teacher | None = None

    def add_outputs(self, batch: Batch) -> None:
        """Put an online teacher's outputs into the batch. A store's have already come with it."""
        if self.online:
            for output, values in self.online(batch.teacher_samples, batch).items():
                setattr(batch, _FIELDS[output], values)

    def add_accuracy(self, val_line: dict[str, float]) -> None:
        """Add the teacher's scores to the student's `val` line, and log the two side by side."""
        for name in _SCORES.keys() & self.accuracy.keys():
            val_line[f"teacher_{name}"] = self.accuracy[name]
            if name in val_line:
                label, figure = _SCORES[name].split()
                of_student, of_teacher = figure.format(val_line[name]), figure.format(self.accuracy[name])
                log.info(f"{label} of the student {of_student}, of the teacher {of_teacher}")


def runs_online(config: CfgNode) -> bool:
    """Return whether the teacher runs beside its student. A store takes its place."""
    return bool(config.DISTILL.TEACHER) and not config.DISTILL.TEACHER_LOGITS_PATH


def build_teacher_feed(online: Teacher | None, store: LogitStore | None, val_set: Images) -> TeacherFeed:
    """Return the feed of a run that distils. An online teacher is scored on `val_set` first."""
    if online:
        return TeacherFeed(online.identity() | {"top classes": "all"}, online.accuracy(val_set), online)
    if store is None:
        raise RunError("DISTILL.ENABLED needs a store in DISTILL.TEACHER_LOGITS_PATH, or a teacher in DISTILL.TEACHER.")
    stored, outputs = store.manifest, store.settings.targets.outputs
    logits = f"top {stored.topk}" if stored.topk else stored.target
    held = ", ".join(logits if output == LOGITS else output for output in outputs)
    log.info(f"Distilling from the stored {held} of {stored.teacher['name']}")
    accuracy = stored.accuracy_on(val_set)
    if stored.teacher_accuracy and not accuracy:
        log.info("The store's teacher was scored on other validation images. save-logits scores it on these.")
    identity = stored.teacher | {"top classes": stored.topk}
    if PATCHES in outputs:
        identity |= {"patch tokens": stored.patches["tokens"], "patch projection": stored.patches["projection"]}
    return TeacherFeed(identity, accuracy)


def require_labels(train_set: Images) -> None:
    """Refuse training images without labels, for a run that has no teacher and no task of the user's."""
    if train_set.added_unlabelled or not train_set.labelled:
        key = "DATA.UNLABELLED_PATH" if train_set.labelled else "DATA.UNLABELLED"
        raise RunError(f"{key} leaves nothing to learn without a teacher. Set DISTILL.TEACHER.")


def validation_parts(config: CfgNode, online: Teacher | None, val_set: Images) -> list[BatchPart]:
    """Return the part that adds the teacher's outputs to validation batches, if they have no labels."""
    if val_set.labelled:
        return []
    output = DistillTargets.from_config(config).outputs[0]
    if online:  # It runs only once on these images.
        format = online.pooled_format(output)
        records = online.validation_records(val_set, np.arange(len(val_set)), {output: format})[output]
        return [StoredLogits(ValidationOutputs(val_set, format, records, Path()))]
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        raise RunError("Validation has no labels, so it needs DISTILL.TEACHER or DISTILL.TEACHER_LOGITS_PATH.")
    manifest = read_manifest(local_path(config.DISTILL.TEACHER_LOGITS_PATH))
    stored = StoredValidation(manifest, val_set)
    if len(stored.missing):
        # A resumed run keeps its holdout, where save-logits would choose one for today's number of images.
        holdout = f", and DATA.VAL_HOLDOUT {config.DATA.VAL_HOLDOUT:g}" if config.DATA.VAL_HOLDOUT else ""
        raise DataError(
            f"{manifest.folder} has no outputs for {len(stored.missing)} of these validation images. Run save-logits "
            f"with this config{holdout}."
        )
    return [StoredLogits(stored.reader(output))]


def some_labels(train_set: Images, val_set: Images, val_parts: Sequence[BatchPart]) -> NDArray[Any]:
    """Return a sample of the training labels, else of the validation labels, else the teacher's values for those."""
    for dataset in (train_set, val_set):
        if dataset.labelled:
            return dataset.some_labels()
    outputs = next(part.store for part in val_parts if isinstance(part, StoredLogits))
    assert isinstance(outputs, ValidationOutputs)
    return np.asarray(outputs.format.decode(outputs.records))
