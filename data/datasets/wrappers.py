"""Building blocks for data sets of one's own. They work with any `DataLoader`."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng


class Portable:
    """Wraps a function so that it can be pickled for spawned workers, even if it is a lambda or a closure."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (cloudpickle.dumps(self.function),)


def is_stream(dataset: Any) -> bool:
    """Return whether the data set can only be read from its start."""
    return isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")


def map_dataset(dataset: Any, function: Callable[[Any], Any], retries: int = 10) -> "MappedDataset | MappedStream":
    """Apply `function` to each item. Where it returns None, a stream skips the item and a map-style set substitutes."""
    return MappedStream(dataset, function) if is_stream(dataset) else MappedDataset(dataset, function, retries)


class MappedDataset(Dataset[Any]):
    """A mapped data set. A rejected item's substitutes depend on its index alone, not on what was read before."""

    def __init__(self, dataset: Any, function: Callable[[Any], Any], retries: int) -> None:
        self.dataset, self.function, self.retries = dataset, Portable(function), retries

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        tried = index = range(len(self))[index]
        rng = KeyedRng("substitute", index)
        for _ in range(self.retries + 1):
            if (item := self.function(self.dataset[tried])) is not None:
                return item
            tried = (index + 1 + rng.below(len(self) - 1)) % len(self)
        others = f", and so were {self.retries} substitutes" if self.retries else ", and no substitute is allowed here"
        raise DataError(f"Item {index} was rejected by the mapping function{others}. Filter the data set first.")


class MappedStream(IterableDataset[Any]):
    def __init__(self, dataset: Any, function: Callable[[Any], Any]) -> None:
        """`dataset` is an iterable, or a function that returns one."""
        self.dataset = dataset if isinstance(dataset, Iterable) else Portable(dataset)
        self.function = Portable(function)

    def __iter__(self) -> Iterator[Any]:
        return self.apply(self.dataset if isinstance(self.dataset, Iterable) else self.dataset())

    def apply(self, items: Iterable[Any]) -> Iterator[Any]:
        # Not `map`: it would take a StopIteration from the function for the end of the stream.
        return (mapped for item in items if (mapped := self.function(item)) is not None)


class SharedList(Sequence[Any]):
    """Python records, serialised in shared memory.

    Reading a plain list writes to each record's reference count, so every forked worker ends up with a copy.
    """

    def __init__(self, records: Iterable[Any]) -> None:
        packed, ends = bytearray(), [0]
        for record in records:
            packed += pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
            ends.append(len(packed))
        self._bytes = torch.from_numpy(np.frombuffer(packed, np.uint8)).share_memory_()
        self._ends = torch.tensor(ends).share_memory_()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(len(self))[index], range):
            return [self[number] for number in chosen]
        start, end = self._ends.numpy()[chosen : chosen + 2]
        return pickle.loads(self._bytes.numpy()[start:end].data)


class SampledIterable(IterableDataset[Any]):
    """A map-style set as an iterable, in a sampler's order. It splits over workers; the sampler splits over ranks."""

    shards_itself = True

    def __init__(self, dataset: Any, sampler: Iterable[int]) -> None:
        self.dataset, self.sampler = dataset, sampler
        self._epoch = torch.tensor(-1).share_memory_()  # Shared, so that persistent workers see `set_epoch`.
        self._passes = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Any]:
        if self._epoch >= 0 and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(int(self._epoch))
        self._passes += 1
        if (worker := get_worker_info()) is None:
            return (self.dataset[index] for index in self.sampler)
        # torch's random samplers draw their order from the global generator, which differs between workers. Seed it
        # alike in all of them until the sampler has drawn, which it does when its first index is asked for.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(worker.seed - worker.id + self._passes)
            order = iter(self.sampler)
            first = list(itertools.islice(order, 1))
        indices = itertools.islice(itertools.chain(first, order), worker.id, None, worker.num_workers)
        return (self.dataset[index] for index in indices)
