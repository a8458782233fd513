"""What a checkpoint records about its run, besides the state that training changes."""

from typing import Any

import torch

from vitkiln.config import dump_config
from vitkiln.data.datasets.checksums import identity_of_split, sample_checksums
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.loader import TrainLoader, describe_images

from ..resolve import ResolvedRun
from ..tasks.base import Task


def describe_run(run: ResolvedRun, task: Task, loader: TrainLoader, teacher: dict[str, Any]) -> dict[str, Any]:
    """`teacher` is the teacher's identity, or empty without one."""
    return _describe_model_and_data(run) | {
        "plan": loader.describe_plan(),
        "teacher": teacher,
        "image_checksums": _checksums(loader.dataset),
        "compares_samples": task.compares_samples,
    }


def describe_probe(run: ResolvedRun, penalty: float, images: int) -> dict[str, Any]:
    assert run.train_set is not None
    return _describe_model_and_data(run) | {
        "plan": {"training images": describe_images(run.train_set)},
        "image_checksums": _checksums(run.train_set),
        "probe": {"penalty": penalty, "images": images},
    }


def _checksums(dataset: Images) -> torch.Tensor:
    return torch.tensor(sample_checksums(dataset), dtype=torch.int64)


def _describe_model_and_data(run: ResolvedRun) -> dict[str, Any]:
    assert run.train_set is not None
    return {
        "config": dump_config(run.config),
        "resolved": run.describe(),
        "classes": run.classes,
        "read_version": run.train_set.decoding.version,
        "val_fingerprint": run.val_set.fingerprint,
        "val_identity": identity_of_split(run.val_set),
        **({"embedding_width": run.embedding_width} if run.embedding_width else {}),
    }
