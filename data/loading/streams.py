"""Evaluation batches from a stream, whose length is unknown."""

import itertools
from collections.abc import Iterator

import numpy as np
from torch.utils.data import IterableDataset

from vitkiln.utils.errors import VitkilnError

from ..datasets.streams import StreamImages
from ..sampling.plan import Step
from ..sampling.samplers import BatchRequest
from ..shapes import Shape
from .batch import Fields
from .builder import BatchBuilder


class WholeStream(IterableDataset[Fields | VitkilnError]):
    """The batches of one pass. It takes the place of a sampler, since no requests can be made ahead of reading."""

    def __init__(self, builder: BatchBuilder, stream: StreamImages, shape: Shape, batch_size: int) -> None:
        self._builder, self._stream, self._shape, self._batch_size = builder, stream, shape, batch_size

    def set_epoch(self, epoch: int) -> None:
        """Evaluation is the same in every epoch, but training loops call this on both loaders."""

    def __iter__(self) -> Iterator[Fields | VitkilnError]:
        items = enumerate(self._stream.one_pass())
        while chunk := list(itertools.islice(items, self._batch_size)):
            ids = np.array([index for index, _ in chunk])
            request = BatchRequest(0, Step(chunk[0][0], len(ids), self._shape), ids, ids)
            yield self._builder.build(request, itertools.starmap(self._stream.to_sample, chunk))
