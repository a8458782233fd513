"""What a checkpoint records about its run, besides the state that training changes."""

from typing import Any

import torch

from vitkiln.config import dump_config
from vitkiln.data.datasets.checksums import identity_of_split, sample_checksums
from vitkiln.data.loading.loader import TrainLoader

from ..resolve import ResolvedRun
from ..tasks.base import Task


def describe_run(run: ResolvedRun, task: Task, loader: TrainLoader, teacher: dict[str, Any]) -> dict[str, Any]:
    """`teacher` is the teacher's identity, or empty without one."""
    return {
        "config": dump_config(run.config),
        "resolved": run.describe(),
        "classes": loader.dataset.classes,
        "plan": loader.describe_plan(),
        "teacher": teacher,
        "read_version": loader.dataset.decoding.version,
        "image_checksums": torch.tensor(sample_checksums(loader.dataset), dtype=torch.int64),
        "val_fingerprint": run.val_set.fingerprint,
        "val_identity": identity_of_split(run.val_set),
        "compares_samples": task.compares_samples,
        **({"embedding_width": run.embedding_width} if run.embedding_width else {}),
    }
