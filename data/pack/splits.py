"""What can be packed: a split on disk or in Hugging Face's parquet files, in parts that each become a shard."""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.labels.class_names import from_label_texts
from vitkiln.data.sources.entries import SPLIT_NAMES, is_hidden
from vitkiln.data.sources.identity import with_ids
from vitkiln.data.sources.packed import SCHEMA_ENTRIES
from vitkiln.data.sources.reading import is_images_fault
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.random import KeyedRng


class Item(NamedTuple):
    """One image, with all that a pack keeps of it."""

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
        """Return a value that changes whenever the part's items may have, and is much cheaper to get than they are."""


class PackableSplit:
    """A split on disk."""

    def __init__(self, dataset: ImageDataset, images_per_part: int, shuffle: bool) -> None:
        self._dataset, self._per_part = dataset, images_per_part
        self._order = KeyedRng("pack").permutation(len(dataset)) if shuffle else np.arange(len(dataset))
        self.fingerprint, self.count = dataset.fingerprint, len(dataset)
        self.classes, self._rows, self.description = dataset.target.packed(
            dataset.classes, dataset.group_labels, dataset.source.index
        )
        schema = dataset.source.schema
        self.description |= {key: schema[name] for key, name in SCHEMA_ENTRIES.items() if name in schema}
        self._packed_ids: Any = with_ids(dataset.source, reads=False).identities if dataset.source.packed else ()
        self.parts, self.captions = math.ceil(self.count / images_per_part), bool(len(dataset.source.index.captions))

    def _without_bytes(self, part: int) -> dict[int, Item]:
        """Return the part's items, by their images' indices, as far as the index knows them."""
        dataset, index, items = self._dataset, self._dataset.source.index, {}
        has_groups = len(index.split_groups) and "group_column" in self.description
        for image in self._order[part * self._per_part :][: self._per_part].tolist():
            label = dataset.label(image)  # In the data set's classes, whose order this split's table need not have.
            items[image] = Item(
                label=self._rows[index.group_rows[image]],
                name=index.name(image),
                where=dataset.name(image),
                encoded=b"",
                sidecars=tuple(dataset.target.sidecars(label, dataset.classes).items()),
                values=tuple(label.tolist() if index.flat_values.size else ()),
                split_group=int(index.split_groups[image]) if has_groups else 0,
            )
        return items

    def items(self, part: int) -> Iterator[Item]:
        dataset, items, ids = self._dataset, self._without_bytes(part), self._packed_ids
        for image in dataset.fetched(list(items), 64):
            item = items[image]
            if len(ids) and ids["id"][image]:
                item = item._replace(original=ids[["id", "checksum"]][image].item())
            try:
                yield item._replace(encoded=dataset.raw(image), caption=dataset.source.caption(image))
            except DataError as error:
                if not is_images_fault(error):
                    raise
                yield item._replace(error=str(error))

    def stamp(self, part: int) -> int:
        stamps = [(item, self._dataset.source.stamp(image)) for image, item in self._without_bytes(part).items()]
        return zlib.crc32(ascii(stamps).encode())


def find_parquet(root: Path) -> dict[str, list[Path]]:
    """Return each split's files, in `root` or up to two folders below."""
    found = [path for depth in range(3) for path in sorted(root.glob("*/" * depth + "*.parquet"))]
    found = [path for path in found if not any(map(is_hidden, path.relative_to(root).parts))]

    def named(*names: str) -> list[Path]:
        return [path for path in found if set(names) & set(re.split(r"[\W_]", str(path.relative_to(root)).lower()))]

    train, val = named(*SPLIT_NAMES["train"]), named(*SPLIT_NAMES["val"])
    splits = {"train": train, "val": val, "test": [path for path in named("test") if path not in (*train, *val)]}
    if found and not (train and (val or splits["test"])):
        raise DataError(f"{root} has parquet files, but not both train-*.parquet and validation-*.parquet (or test-*).")
    if found and len({path.parent for path in splits["train"]}) > 1:
        raise DataError(f"{root} has training parquet files in several folders. Pass --data-path one of them.")
    return {name: paths for name, paths in splits.items() if paths}


def _open(path: Path) -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise DataError("Parquet files need an extra. In vitkiln's folder, run: pip install '.[parquet]'") from None
    try:
        return pyarrow.parquet.ParquetFile(path)
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is damaged or cut short: {error}") from None


class ParquetSplit:
    """A split in Hugging Face's parquet files. Each file becomes a shard."""

    captions = False

    def __init__(self, files: list[Path]) -> None:
        self._files, self.parts = files, len(files)
        self.description: dict[str, Any] = {}
        self.count = sum(_open(path).metadata.num_rows for path in files)
        names_and_sizes = [(path.name, path.stat().st_size) for path in files]
        self.fingerprint = hashlib.sha256(str(names_and_sizes).encode()).hexdigest()[:16]

        metadata = json.loads((_open(files[0]).schema_arrow.metadata or {}).get(b"huggingface", b"{}"))
        features = metadata.get("info", {}).get("features", {})
        types = {name: feature.get("_type") for name, feature in features.items() if isinstance(feature, dict)}
        images = [name for name in types if types[name] == "Image"]
        labels = [name for name in types if types[name] == "ClassLabel"]
        labels = [name for name in labels if name in ("label", "fine_label")] or labels
        if len(images) != 1 or len(labels) != 1:
            raise DataError(f"{files[0]} must have one Image and one ClassLabel feature; it has {types or 'none'}.")
        self._columns, self.classes = [images[0], labels[0]], from_label_texts(features[labels[0]]["names"])

    def has_labels(self) -> bool:
        """Return whether every row has a label. Test splits are often published with -1 in their place."""
        columns = (_open(path).read(columns=self._columns[1:]).column(0).to_pylist() for path in self._files)
        return all(label is not None and label >= 0 for column in columns for label in column)

    def stamp(self, part: int) -> int:
        return zlib.crc32(str(stamp_of(self._files[part])).encode())

    def items(self, part: int) -> Iterator[Item]:
        path = self._files[part]
        rows = (row for batch in _open(path).iter_batches(64, columns=self._columns) for row in batch.to_pylist())
        for number, row in enumerate(rows):
            image, label = (row[column] for column in self._columns)
            if label is None or not 0 <= label < len(self.classes):
                raise DataError(f"{path}, row {number}, has no label ({label}). Only labelled splits can be packed.")
            image = image or {}
            name, where = image.get("path") or f"{path.stem}-{number}", f"{path}, row {number}"
            yield Item(label, name, where, image.get("bytes") or b"", sidecars=(("cls", str(label)),))
