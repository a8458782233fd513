"""Streams: data sets that can only be read from the start. Each position of the plan gets whatever item comes next."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from vitkiln.data.datasets.custom import CustomImages, unpack_item
from vitkiln.data.datasets.images import SOME_ITEMS, Sample
from vitkiln.data.datasets.wrappers import MappedStream, Portable
from vitkiln.data.labels.base import Target
from vitkiln.data.shapes import Wanted
from vitkiln.data.sources.decode import Decoding
from vitkiln.utils.distributed import rank_and_world
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.user_code import user_code


class Shard(NamedTuple):
    """What a stream function is asked for: part `number` of `parts`. `seed` is new for each pass."""

    number: int
    parts: int
    seed: int


@dataclass(frozen=True)
class StreamSettings:
    samples: int  # In an epoch, over all ranks. 0 for a validation stream, which is read once.
    shuffle_buffer: int
    shards_itself: bool | None
    workers: int
    seed: int


class StreamImages(CustomImages):
    """Each worker of each rank reads a shard of its own, and starts it again when it runs out."""

    def __init__(
        self, stream: Any, classes: Sequence[str], decoding: Decoding, target: Target, settings: StreamSettings
    ) -> None:
        """`stream` is an iterable, or a function that returns one and may take a `Shard`."""
        stream, self._maps = _unwrap_maps(stream)
        if isinstance(stream, Iterator):
            raise DataError("A generator can be read only once. Pass the function that makes it.")
        self._is_function = not isinstance(stream, Iterable)
        self._takes_shard = self._is_function and _requires_an_argument(stream)
        super().__init__(Portable(stream) if self._is_function else stream, classes, decoding, target)
        self.settings = settings
        self._rank, self._world = rank_and_world()
        self._shards_itself = self._takes_shard or getattr(stream, "shards_itself", settings.shards_itself)
        if self._shards_itself is None and self._world * max(1, settings.workers) > 1:
            raise DataError(
                "Several processes will read this stream. Set DATA.STREAM.SHARDS_ITSELF: true if it splits itself by "
                "rank and worker, false if each would get all of it. A wrong guess would repeat or lose data."
            )
        self.start = (0, 0)  # The epoch and position at which reading begins. They seed the passes.
        self._items: Iterator[Any] | None = None

    @property
    def identity(self) -> str:
        return "a stream"

    def __len__(self) -> int:
        return self.settings.samples

    def name(self, index: int) -> str:
        return f"stream item at draw {index}"

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        if self._items is None:
            self._items = self._endless_passes()
        return self.to_sample(index, next(self._items), needed)

    def to_sample(self, index: int, item: Any, needed: Wanted | None = None) -> Sample:
        with user_code(f"the data set's {self.name(index)}"):
            return super().to_sample(index, item, needed)

    def some_labels(self) -> NDArray[Any]:
        items = enumerate(itertools.islice(self.one_pass(), SOME_ITEMS))
        labels = [self._label(index, unpack_item(item, self.name(index))[1]) for index, item in items]
        return self.target.collate(labels, len(self.classes))

    def one_pass(self, number: int = 0) -> Iterator[Any]:
        """Return the items of this worker's shard, shuffled. `number` counts the passes."""
        worker = get_worker_info()
        worker_id, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        seed = KeyedRng("stream", self.settings.seed, *self.start, number).below(1 << 31)
        shard = Shard(self._rank * workers + worker_id, self._world * workers, seed)
        rng = KeyedRng("buffer", seed, shard.number)
        return _shuffled(self._read(shard, number), self.settings.shuffle_buffer, rng)

    def _read(self, shard: Shard, pass_number: int) -> Iterator[Any]:
        count = 0
        with user_code(lambda: f"the stream, at item {count} of shard {shard.number}"):
            if hasattr(self.dataset, "set_epoch") and self.settings.samples:
                self.dataset.set_epoch(self.start[0] + pass_number)
            items = self.dataset
            if self._is_function:
                items = self.dataset(shard) if self._takes_shard else self.dataset()
            if not self._shards_itself:
                items = itertools.islice(items, shard.number, None, shard.parts)
            for mapped in self._maps:
                items = mapped.apply(items)
            for item in items:
                yield item
                count += 1

    def _endless_passes(self) -> Iterator[Any]:
        for number in itertools.count():
            empty = True
            for item in self.one_pass(number):
                empty = False
                yield item
            if empty:
                raise DataError("A shard of the stream is empty. Use fewer workers, or split the stream more finely.")


def _unwrap_maps(stream: Any) -> tuple[Any, list[MappedStream]]:
    """Return the stream inside any `map_dataset` calls, and those maps, innermost first.

    The maps are applied after sharding, so that no worker spends time on another's items.
    """
    maps: list[MappedStream] = []
    while isinstance(stream, MappedStream):
        maps.insert(0, stream)
        stream = stream.dataset.function if isinstance(stream.dataset, Portable) else stream.dataset
    return stream, maps


def _requires_an_argument(function: Callable[..., Any]) -> bool:
    return any(
        parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


def _shuffled(items: Iterable[Any], buffer_size: int, rng: KeyedRng) -> Iterator[Any]:
    """Shuffle through a buffer, which is emptied at the end so that two passes never mix."""
    buffer: list[Any] = []

    def take() -> Any:
        slot = rng.below(len(buffer))
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        return buffer.pop()

    for item in items:
        buffer.append(item)
        if len(buffer) > buffer_size:
            yield take()
    while buffer:
        yield take()
