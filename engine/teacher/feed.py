"""A run's teacher, stored or online. Either way, the task finds its outputs in the batch."""

from dataclasses import dataclass
from typing import Any

from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.logits.manifest import read_manifest, store_folder
from vitkiln.data.logits.outputs import EMBEDDING, LOGITS, PATCHES, taught_outputs
from vitkiln.data.logits.validation import validation_identity
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

from .model import Teacher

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
