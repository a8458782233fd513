"""Some of a data set's images, as a data set."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..shapes import Wanted
from .images import Images, Sample


class Selection(Images):
    """Its item `i` is item `ids[i]` of the whole. The `ids` are in ascending order."""

    def __init__(self, whole: Images, ids: NDArray[np.int64]) -> None:
        self.whole, self.ids = whole, ids
        self.classes, self.decoding, self.target = whole.classes, whole.decoding, whole.target
        self.added_unlabelled = int((ids >= len(whole) - whole.added_unlabelled).sum())

    def __len__(self) -> int:
        return len(self.ids)

    def sample(self, index: int, needed: Wanted | None = None) -> Sample:
        return self.whole.sample(int(self.ids[index]), needed)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.ids[index]))

    def aspect(self, index: int) -> float:
        return self.whole.aspect(int(self.ids[index]))

    def fetching(self, ids: Sequence[int]) -> AbstractContextManager[None]:
        return self.whole.fetching(self.ids[list(ids)].tolist())

    def raw(self, index: int) -> Any:
        return self.whole.raw(int(self.ids[index]))
