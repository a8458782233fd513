"""A bucket that fails ends the run on all ranks between two steps, where it can be saved and resumed exactly."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import TrainLoader
from vitkiln.utils.distributed import from_all_ranks, host_group, world_size
from vitkiln.utils.errors import StorageError


class StorageFailed(StorageError):
    """Every rank raises it at the same place."""


def agree_on_failure(own: str) -> None:
    """Every rank must call this, with its error's message or an empty one."""
    has_failed = torch.tensor(int(bool(own)))
    if world_size() > 1:
        dist.all_reduce(has_failed, group=host_group())
    if has_failed.numpy():
        raise StorageFailed(next(filter(None, from_all_ranks(own))))


def whole_steps(loader: TrainLoader) -> Iterator[Batch]:
    """The loader's batches. None of a step's is given until every rank has all of its own."""
    batches, sampler = iter(loader), loader.sampler
    for step in list(sampler.steps):
        taken: list[Batch] = []
        failure = ""
        try:
            while not (taken and taken[-1].ends_step):
                taken.append(next(batches))
        except StorageError as error:
            failure = str(error)
        try:
            agree_on_failure(failure)
        except StorageFailed:
            sampler.set_epoch(sampler.epoch, step.start)  # This rank's loader may have counted the step as given.
            raise
        yield from taken
    yield from batches  # It has none, but must reach its end to keep what it has read ahead.
