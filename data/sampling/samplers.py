"""Samplers: each rank's part of the plan, as one request per batch."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from vitkiln.data.sampling.plan import (
    EpochOrder,
    EpochViews,
    ShapeSchedule,
    Step,
    StepKind,
    epoch_schedule,
    padded_length,
    replayed_epoch,
    reshuffled_positions,
    split_positions,
)
from vitkiln.data.shapes import Shape
from vitkiln.utils.distributed import rank_and_world


class BatchRequest(NamedTuple):
    """Everything that a worker needs to build one batch, so that workers hold no state."""

    epoch: int
    step: Step
    positions: NDArray[np.int64]  # In the epoch. They key the random draws.
    ids: NDArray[np.int64]  # The data set's index of the image at each position.
    ends_step: bool = True  # False while more batches of this step follow, to accumulate gradients.
    is_filler: bool = False  # The step has too few images for this rank. These repeat another rank's, with no weight.


class StepSampler(Sampler[BatchRequest]):
    """For training: this rank's batches, `accumulation` of them for each step of the schedule."""

    def __init__(
        self,
        order: EpochOrder,
        kinds: Sequence[StepKind],
        shape_schedule: ShapeSchedule,
        accumulation: int,
        reusable: Sequence[int],
    ) -> None:
        """`reusable` are the stored epochs to replay in place of those that a logit store lacks."""
        self.order, self.kinds, self.shape_schedule = order, kinds, shape_schedule
        self._smallest_size = min(kind.size for kind in kinds)
        self.seed, self.pair, self.epoch_length = order.seed, order.pair, order.length
        self.accumulation, self.reusable = accumulation, list(reusable)
        self.rank, self.world = rank_and_world()
        self.epoch, self.position = 0, 0
        self.started = False  # Whether iteration has begun since `set_epoch`.
        self.skipped_workers = 0  # This many empty requests come first, so that the epoch starts at a later worker.
        # Whether the next pass continues into the following epochs, for workers to read ahead.
        self.reads_ahead = False
        self.passes = 0  # How often iteration has begun.
        self.set_epoch(0)

    def set_epoch(self, epoch: int, position: int | None = None) -> None:
        """Select the epoch, and leave out its steps that start before `position`.

        Training loops call `set_epoch(epoch)` right after resuming. So without a `position`, one that was set for this
        epoch and not yet used is kept.
        """
        if position is None:
            position = self.position if epoch == self.epoch and not self.started else 0
        self.epoch, self.position, self.started = epoch, position, False
        steps, self._visiting_order = self.plan(epoch)
        self.steps = [
            Step(start, size, self.shape_schedule.at(shape, epoch + start / self.epoch_length))
            for start, size, shape in steps
            if start >= position
        ]

    def views(self, epoch: int) -> EpochViews:
        return self.order.views(replayed_epoch(epoch, self.reusable))

    def ids(self, epoch: int) -> NDArray[np.int64]:
        """Return the image at each position of the epoch."""
        return self.views(epoch).ids

    def plan(self, epoch: int) -> tuple[list[Step], NDArray[np.int64] | None]:
        """Return the epoch's steps, and the order in which they visit its slots. None stands for 0, 1, 2 and so on."""
        steps = epoch_schedule(self.epoch_length, self.kinds, self.seed, epoch)
        if replayed_epoch(epoch, self.reusable) == epoch:
            return steps, None
        return steps, reshuffled_positions(self.epoch_length, self.seed, epoch, pair=self.pair)

    def __len__(self) -> int:
        return sum(map(self._batch_count, self.steps))

    def _batch_count(self, step: Step) -> int:
        """Count each rank's batches for a step. A short step gets fewer, since batch norm needs two images."""
        if not self._is_short(step):
            return self.accumulation
        return max(1, min(self.accumulation, step.size // (2 * self.world)))

    def _is_short(self, step: Step) -> bool:
        """Return whether the step is smaller than any kind. Only aspect buckets make one, at the end of an epoch."""
        return step.size < self._smallest_size

    def __iter__(self) -> Iterator[BatchRequest]:
        self.started = True
        self.passes += 1
        # Iterate over a copy: the workers are ahead of the caller, who may already select the next epoch.
        return copy.copy(self)._requests(self.reads_ahead)

    def _requests(self, reads_ahead: bool) -> Iterator[BatchRequest]:
        yield from self._requests_of_epoch()
        while reads_ahead and self.steps:
            self.set_epoch(self.epoch + 1, 0)
            yield from self._requests_of_epoch()

    def _requests_of_epoch(self) -> Iterator[BatchRequest]:
        epoch, views = replayed_epoch(self.epoch, self.reusable), self.views(self.epoch)
        for _ in range(self.skipped_workers):
            yield BatchRequest(epoch, Step(0, 0, self.kinds[0].shape), np.arange(0), np.arange(0))
        for step in self.steps:
            batches = self._batch_count(step)
            for batch in range(batches):
                part, parts = batch * self.world + self.rank, batches * self.world
                if self._is_short(step) and step.size < 2 * self.world:
                    parts = max(1, step.size // 2)  # Too few for two on each rank, so the last ranks get none.
                is_filler = part >= parts
                slots = np.array(split_positions(step.start, step.size, part % parts, parts, pair=self.pair))
                if self._visiting_order is not None:
                    slots = self._visiting_order[slots]
                yield BatchRequest(epoch, step, *views.at(slots), batch == batches - 1, is_filler)


class EvalSampler(Sampler[BatchRequest]):
    """For evaluation: each image once over all ranks. Ranks may differ in their number of batches."""

    def __init__(self, count: int, shape: Shape, batch_size: int, alone: bool = False) -> None:
        self.rank_ids = range(count) if alone else split_positions(0, count, *rank_and_world())
        self.shape, self.batch_size = shape, batch_size

    def set_epoch(self, epoch: int) -> None:
        """Do nothing. Evaluation is the same in every epoch, but training loops call this on both loaders."""

    def __len__(self) -> int:
        return math.ceil(len(self.rank_ids) / self.batch_size)

    def __iter__(self) -> Iterator[BatchRequest]:
        for first in range(0, len(self.rank_ids), self.batch_size):
            ids = np.array(self.rank_ids[first : first + self.batch_size])
            yield BatchRequest(0, Step(self.rank_ids[first], len(ids), self.shape), ids, ids)


class SweepSampler(Sampler[BatchRequest]):
    """For saving and checking logits: the given views of an epoch, each once, in order across the ranks."""

    def __init__(self, pair: bool, shape: Shape, batch_size: int) -> None:
        self._pair, self._shape = pair, shape
        self._rank, self._world = rank_and_world()
        self._step_size = padded_length(batch_size, pair) * self._world
        self.set_views(0, np.arange(0), np.arange(0))

    def set_views(self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64]) -> None:
        self._epoch, self._positions, self._ids = epoch, positions, ids
        self.step_count = math.ceil(len(positions) / self._step_size)

    def _batches(self) -> Iterator[tuple[Step, range]]:
        """Yield each step, with this rank's indices into `_positions`. In the last step it may get none."""
        for start in range(0, len(self._positions), self._step_size):
            size = min(self._step_size, len(self._positions) - start)
            if batch := split_positions(start, size, self._rank, self._world, pair=self._pair):
                yield Step(start, size, self._shape), batch

    def __len__(self) -> int:
        return sum(1 for _ in self._batches())

    def __iter__(self) -> Iterator[BatchRequest]:
        for step, batch in self._batches():
            part = slice(batch.start, batch.stop)
            yield BatchRequest(self._epoch, step, self._positions[part], self._ids[part])
