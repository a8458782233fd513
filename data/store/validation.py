"""The teacher's outputs for validation images that have no labels. The student is scored against them.

A file has the records of a whole validation set, or of the images that a later set added.
"""

import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.migrations.files import upgraded_list
from vitkiln.data.sources.identity import NO_MATCH, match_images, with_ids
from vitkiln.data.sources.index import IDENTITY
from vitkiln.data.store.manifest import Manifest, read_manifest
from vitkiln.data.store.records import RecordFormat, Records, check_records, record_checks
from vitkiln.data.store.stored_images import read_ids
from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, file_lock

VALIDATION_EPOCH = -1  # In the records' checksums.


@dataclass(frozen=True)
class ValidationOutputs:
    """A record for each image, in the data set's order. It is read like a `StoreReader`."""

    dataset: Images
    format: RecordFormat
    records: Records
    origin: Path

    def read(
        self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64], checks: Sequence[int | None]
    ) -> dict[str, Any]:
        records = self.records[ids]
        check_records(records, self.origin, VALIDATION_EPOCH, ids, checks, self.dataset, ids)
        return {self.format.field: self.format.decode(records)}


def validation_identity(dataset: Images) -> str:
    """What a teacher's score belongs to: the images' names, labels and ids."""
    if not isinstance(dataset, ImageDataset):
        return dataset.identity
    return f"{dataset.identity}, ids {zlib.crc32(with_ids(dataset.source, reads=False).identities['id'].tobytes()):08x}"


def validation_path(folder: Path, dataset: Images) -> Path:
    return folder / f"validation_{dataset.fingerprint}.logits"


def read_validation(folder: Path, dataset: Images, output: str, holdout: float = 0) -> ValidationOutputs:
    by_output, missing = gather_validation(folder, dataset)
    if len(missing):
        raise DataError(
            f"{folder} has no outputs for {len(missing)} of these validation images. Run save-logits with this "
            f"config{f', and DATA.VAL_HOLDOUT {holdout:g}' if holdout else ''}."
        )
    format = read_manifest(folder).pooled_format(output)
    return ValidationOutputs(dataset, format, sealed(by_output[output]), validation_path(folder, dataset))


def _read(path: Path, manifest: Manifest, output: str, count: int) -> Records:
    own, record = path.with_suffix(f".{manifest.suffix(output)}"), manifest.pooled_format(output).dtype
    if not own.exists() or own.stat().st_size != count * record.itemsize:
        raise DataError(f"{own} is cut short. Delete {path.name} and run save-logits again.")
    return np.fromfile(own, record)


def gather_validation(folder: Path, dataset: Images) -> tuple[dict[str, Records], NDArray[np.int64]]:
    """The records that the store has of these images, from any earlier validation set, and the images that it lacks."""
    manifest, own = read_manifest(folder), validation_path(folder, dataset)
    records = {output: np.zeros(len(dataset), manifest.pooled_format(output).dtype) for output in manifest.outputs}
    is_missing = np.ones(len(dataset), bool)

    def take(path: Path, count: int, ids: NDArray[Any], checksums: NDArray[Any] | None) -> None:
        """`ids` has the data set's index for each record of that file."""
        saved = {output: _read(path, manifest, output, count) for output in records}
        is_good = ids != NO_MATCH
        for each in saved.values():
            is_good &= record_checks(each, VALIDATION_EPOCH, np.arange(count)) == each["check"]
            is_good &= checksums is None or each["image_check"] == checksums[ids] & 0xFFFF
        for output, each in saved.items():
            records[output][ids[is_good]] = each[is_good]
        is_missing[ids[is_good]] = False

    lists = {}
    for path in sorted(folder.glob("validation_*.logits")):
        with suppress(FileNotFoundError, DataError):
            lists[path] = read_array(upgraded_list(path.with_suffix(".ids")), IDENTITY)
    contents = None
    if type(dataset) is ImageDataset:
        contents = read_ids(dataset)
        if given := dataset.source.parent:  # Some of its images may have been left out of validation.
            lists.setdefault(folder / f"validation_{given.fingerprint}.logits", given.identities)
    if own.exists():
        take(own, len(dataset), np.arange(len(dataset)), None if contents is None else contents["checksum"])
    for path, listed in lists.items():
        if contents is not None and is_missing.any() and path.exists() and len(listed):
            missing = np.flatnonzero(is_missing)  # Among copies, another file may have served the first.
            ids = np.append(missing, NO_MATCH)[match_images(listed, contents[missing])]
            take(path, len(listed), ids, contents["checksum"])
    return records, np.flatnonzero(is_missing)


def sealed(records: Records) -> Records:
    """With the checksums for their places in this validation set."""
    records["check"] = record_checks(records, VALIDATION_EPOCH, np.arange(len(records)))
    return records


def write_validation(folder: Path, dataset: Images, records: dict[str, Records], new: NDArray[np.int64]) -> None:
    """Of the data set's `records`, the store lacks those of the images `new`."""
    manifest, path = read_manifest(folder), validation_path(folder, dataset)
    with file_lock(folder / ".lock"):
        if type(dataset) is ImageDataset:
            images = read_ids(dataset)
            if path.exists() and not upgraded_list(path.with_suffix(".ids")).exists():
                write_array(path.with_suffix(".ids"), images)
            if path.exists() or len(new) < len(dataset):
                images, records = images[new], {output: each[new] for output, each in records.items()}
                path = path.with_stem(f"validation_added_{hashlib.sha256(images.tobytes()).hexdigest()[:16]}")
            if len(new):
                write_array(path.with_suffix(".ids"), images)
        for output in reversed(manifest.outputs) if len(new) else ():  # The first one's file shows that all are there.
            with atomic_write(path.with_suffix(f".{manifest.suffix(output)}")) as file:
                file.write(sealed(records[output]).tobytes())
