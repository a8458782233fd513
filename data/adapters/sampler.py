"""The order of `build_loader`, as indices for a user's own `DataLoader`."""

from collections.abc import Iterator, Sized

import numpy as np
from torch.utils.data import Sampler

from vitkiln.data.sampling.plan import epoch_content, padded_length
from vitkiln.utils.distributed import rank_and_world
from vitkiln.utils.errors import DataError


class DistributedSampler(Sampler[int]):
    """Indices for any `DataLoader`, in the order that `build_loader` uses for the same seed.

    With `pair`, each two neighbours are a pair that is the same on any number of ranks. When the images (or pairs)
    do not divide among the ranks, `drop_last` drops the remainder; else `padding` repeats the first ones; with
    neither, each is seen exactly once and the first ranks get one more.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        padding: bool = True,
        pair: bool = False,
    ) -> None:
        process_rank, world = rank_and_world()
        self.num_replicas = world if num_replicas is None else num_replicas
        self.rank = process_rank if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise DataError(f"rank {self.rank} is not among {self.num_replicas} replicas")
        self.shuffle, self.seed, self.pair, self.epoch = shuffle, seed, pair, 0
        self._count = len(dataset)
        self._unit = 2 if pair else 1
        self._units = padded_length(self._count, pair) // self._unit
        if drop_last:
            self._units -= self._units % self.num_replicas
        elif padding:
            self._units += -self._units % self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(range(self.rank, self._units, self.num_replicas)) * self._unit

    def __iter__(self) -> Iterator[int]:
        content = epoch_content(self._count, self.seed, self.epoch, shuffle=self.shuffle, pair=self.pair)
        units = np.resize(content, (self._units, self._unit))
        return map(int, units[self.rank :: self.num_replicas].ravel())
