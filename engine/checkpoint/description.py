"""What a checkpoint records about its run, besides the state that training changes."""

from typing import Any

from vitkiln.config import dump_config
from vitkiln.data.datasets.separation import record_split
from vitkiln.data.loading.loader import TrainLoader, describe_images
from vitkiln.engine.resolve import ResolvedRun
from vitkiln.engine.tasks.base import Task


def describe_run(run: ResolvedRun, task: Task, loader: TrainLoader, teacher: dict[str, Any]) -> dict[str, Any]:
    """`teacher` is the teacher's identity, or empty without one."""
    return _describe_model_and_data(run) | {
        "plan": loader.describe_plan(),
        "teacher": teacher,
        "compares_samples": task.compares_samples,
    }


def describe_probe(run: ResolvedRun, penalty: float, images: int) -> dict[str, Any]:
    assert run.train_set is not None
    return _describe_model_and_data(run) | {
        "plan": {"training images": describe_images(run.train_set)},
        "probe": {"penalty": penalty, "images": images},
    }


def _describe_model_and_data(run: ResolvedRun) -> dict[str, Any]:
    assert run.train_set is not None
    records = [record_split(run.train_set, run.val_set, run.config), *run.history]
    return {
        "config": dump_config(run.config),
        "resolved": run.describe(),
        "classes": run.classes,
        "splits": [record.describe() for record in {each.digest: each for each in records}.values()],
        **({"reading": run.reading} if run.reading else {}),
        "val_fingerprint": run.val_set.fingerprint,
        "val_identity": run.val_set.identity,
        **({"embedding_width": run.embedding_width} if run.embedding_width else {}),
    }
