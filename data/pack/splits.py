"""What can be packed: a split in parts, each of which becomes a shard."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from vitkiln.utils.errors import DataError
from vitkiln.utils.random import Draws

from ..datasets.images import ImageDataset
from ..sources.identity import with_ids
from ..sources.packed import FOUND
from ..sources.reading import is_images_fault


class Item(NamedTuple):
    label: int  # Its place in the split's `classes`.
    name: str
    where: str  # For messages.
    encoded: bytes
    caption: str | None = None
    error: str | None = None  # Why the bytes could not be read.
    sidecars: tuple[tuple[str, str], ...] = ()  # The suffix and text of each file that holds its label in a tar.
    values: tuple[float, ...] = ()  # Its row of the index's numbers.
    split_group: int = 0
    original: tuple[int, int] | None = None  # Its id and checksum, if it comes from a pack that has them.


class Packable(Protocol):
    classes: list[str]
    fingerprint: str
    count: int
    parts: int
    captions: bool
    description: dict[str, Any]  # Further entries of pack.json.

    def items(self, part: int) -> Iterator[Item]: ...

    def stamp(self, part: int) -> int:
        """Changes whenever the part's items may have. It is much cheaper to get than they are."""


class PackableSplit:
    """A split on disk."""

    def __init__(self, dataset: ImageDataset, images_per_part: int, shuffle: bool) -> None:
        self._dataset, self._per_part = dataset, images_per_part
        self._order = Draws("pack").permutation(len(dataset)) if shuffle else np.arange(len(dataset))
        self.fingerprint, self.count = dataset.fingerprint, len(dataset)
        self.classes, self._rows, self.description = dataset.target.packed(
            dataset.classes, dataset.group_labels, dataset.source.index
        )
        found = dataset.source.found
        self.description |= {key: found[name] for key, name in FOUND.items() if name in found}
        self._packed_ids: Any = with_ids(dataset.source, reads=False).identities if dataset.source.packed else ()
        self.parts, self.captions = math.ceil(self.count / images_per_part), bool(len(dataset.source.index.captions))

    def _described(self, part: int) -> Iterator[tuple[int, Item]]:
        dataset, ids = self._dataset, self._order[part * self._per_part :][: self._per_part]
        index = dataset.source.index
        for image in ids.tolist():
            item = Item(self._rows[index.group_rows[image]], index.name(image), dataset.name(image), b"")
            if len(index.split_groups) and "group_column" in self.description:
                item = item._replace(split_group=int(index.split_groups[image]))
            label = dataset.label(image)  # In the data set's classes, whose order this split's table need not have.
            sidecars = tuple(dataset.target.sidecars(label, dataset.classes).items())
            yield (
                image,
                item._replace(sidecars=sidecars, values=tuple(label.tolist() if index.flat_values.size else ())),
            )

    def items(self, part: int) -> Iterator[Item]:
        described, ids = dict(self._described(part)), self._packed_ids
        for index in self._dataset.fetched(list(described), 64):
            item = described[index]
            try:
                item = (
                    item._replace(original=ids[["id", "checksum"]][index].item())
                    if len(ids) and ids["id"][index]
                    else item
                )
                yield item._replace(encoded=self._dataset.raw(index), caption=self._dataset.source.caption(index))
            except DataError as error:
                if not is_images_fault(error):
                    raise
                yield item._replace(error=str(error))

    def stamp(self, part: int) -> int:
        return zlib.crc32(
            ascii([(item, self._dataset.source.stamp(index)) for index, item in self._described(part)]).encode()
        )
