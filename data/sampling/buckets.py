"""Aspect buckets: rectangular batches of images whose aspects are alike."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sampling.plan import Step
from vitkiln.data.sampling.samplers import BatchRequest, EvalSampler, StepSampler
from vitkiln.data.shapes import Rectangle
from vitkiln.utils.cache import cached_array
from vitkiln.utils.log import progress

T = TypeVar("T")

_IMAGES_PER_CHUNK = 256


def nearest_bucket(aspects: Any, buckets: Sequence[float]) -> NDArray[np.intp]:
    """Return the index of the bucket nearest to each aspect, on a logarithmic scale. `buckets` are sorted aspects."""
    logs = np.log(buckets)
    return np.asarray(np.searchsorted((logs[1:] + logs[:-1]) / 2, np.log(aspects)))


def group_by_aspect(
    items: Iterable[T], aspect_of: Callable[[T], float], batch_size: int, buckets: Sequence[float] = (3 / 4, 1, 4 / 3)
) -> Iterator[list[T]]:
    """Yield batches whose items have the same nearest bucket (width over height). The last ones may be short."""
    waiting: dict[int, list[T]] = defaultdict(list)
    for item in items:
        bucket = int(nearest_bucket(aspect_of(item), sorted(buckets)))
        waiting[bucket].append(item)
        if len(waiting[bucket]) == batch_size:
            yield waiting.pop(bucket)
    yield from waiting.values()


class Buckets:
    """The aspect of each image, and for each bucket a rectangle of about `size` squared pixels."""

    def __init__(self, dataset: Images, aspects: Sequence[float], size: int) -> None:
        self.aspects, self.image_aspects = sorted(set(aspects)), _cached_aspects(dataset)
        self.shapes = bucket_shapes(aspects, size)


def bucket_shapes(aspects: Sequence[float], size: int) -> list[Rectangle]:
    """Return a rectangle of about `size` squared pixels for each aspect, from the tallest to the widest."""
    stride = 32 if size >= 128 else 8  # Sides are multiples of what networks downsample by.

    def side(stretch: float) -> int:
        return max(1, round(size * stretch / stride)) * stride

    return [Rectangle(side(1 / math.sqrt(aspect)), side(math.sqrt(aspect))) for aspect in sorted(set(aspects))]


def _cached_aspects(dataset: Images) -> NDArray[np.float32]:
    if not isinstance(dataset, ImageDataset):
        return _read_aspects(dataset, threads=1)  # A user's data set has no cache key, and may not be thread-safe.
    name = f"aspects-{dataset.source.cache_key}-{dataset.decoding.exif}-2"
    return np.array(cached_array(name, np.float32, lambda: _read_aspects(dataset, threads=8)))


def _read_aspects(dataset: Images, threads: int) -> NDArray[np.float32]:
    def read_chunk(first: int) -> NDArray[np.float32]:
        with dataset.fetching(chunk := range(len(dataset))[first:][:_IMAGES_PER_CHUNK]):
            return np.array(list(map(dataset.aspect, chunk)), np.float32)

    firsts = range(0, len(dataset), _IMAGES_PER_CHUNK)
    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(progress(pool.map(read_chunk, firsts), "aspects", len(firsts))))


class BucketStepSampler(StepSampler):
    """Regroups an epoch so that the images (or pairs) of each step come from one bucket. No image is dropped."""

    def __init__(self, buckets: Buckets, *args: Any) -> None:
        self.buckets = buckets
        super().__init__(*args)

    def plan(self, epoch: int) -> tuple[list[Step], NDArray[np.int64]]:
        # A unit is the position of one image or, with mixing, the two positions of a pair, which must stay together.
        unit = 2 if self.pair else 1
        visiting_order = super().plan(epoch)[1]
        units = (np.arange(self.epoch_length) if visiting_order is None else visiting_order).reshape(-1, unit)
        aspects = self.buckets.image_aspects[self.views(epoch).ids[units]].prod(1) ** (1 / unit)
        bucket_of = nearest_bucket(aspects, self.buckets.aspects)
        groups = self._group_units(bucket_of, self.kinds[0].size // unit)

        # Batch norm needs two images, so a last step of one joins the step before it. Nothing here may depend on the
        # ranks or on accumulation: a run must be able to resume on another split of the same global batch.
        if len(groups[-1]) * unit < 2:
            groups[-2:] = [np.concatenate(groups[-2:])]
        steps, start = [], 0
        for group in groups:
            median_bucket = bucket_of[group[len(group) // 2]]
            steps.append(Step(start, len(group) * unit, self.buckets.shapes[median_bucket]))
            start += len(group) * unit
        return steps, units[np.concatenate(groups)].ravel()

    def _group_units(self, bucket_of: NDArray[np.intp], size: int) -> list[NDArray[np.intp]]:
        """Return full groups from one bucket each, in the order in which they fill up, and then what is left."""
        groups, leftovers = [], []
        for bucket in range(len(self.buckets.shapes)):
            units = np.flatnonzero(bucket_of == bucket)
            in_full_groups = len(units) - len(units) % size
            groups += list(units[:in_full_groups].reshape(-1, size))
            leftovers.append(units[in_full_groups:])
        groups.sort(key=lambda group: group[-1])
        rest = np.concatenate(leftovers)  # Sorted by bucket, so each shares its step with its neighbours in aspect.
        return groups + [rest[first : first + size] for first in range(0, len(rest), size)]


class BucketEvalSampler(EvalSampler):
    """Each image once, in the shape of its own bucket."""

    def __init__(self, buckets: Buckets, batch_size: int, alone: bool = False) -> None:
        super().__init__(len(buckets.image_aspects), buckets.shapes[0], batch_size, alone)
        self._requests = []
        for ids in group_by_aspect(self.rank_ids, buckets.image_aspects.item, batch_size, buckets.aspects):
            shape = buckets.shapes[int(nearest_bucket(buckets.image_aspects.item(ids[0]), buckets.aspects))]
            self._requests.append(BatchRequest(0, Step(ids[0], len(ids), shape), np.array(ids), np.array(ids)))

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[BatchRequest]:
        return iter(self._requests)
