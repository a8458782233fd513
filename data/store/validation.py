"""The teacher's outputs for validation images that have no labels. The student is scored against them.

A file has the records of a whole validation set, or of the images that a later set added.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.migrations.files import upgraded_list
from vitkiln.data.sources.identity import NO_MATCH, Identities, match_images
from vitkiln.data.sources.index import IDENTITY
from vitkiln.data.store.manifest import Manifest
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
    path: Path  # For messages.

    def read(
        self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64], checks: Sequence[int | None]
    ) -> dict[str, Any]:
        records = self.records[ids]
        check_records(records, self.path, VALIDATION_EPOCH, ids, checks, self.dataset, ids)
        return {self.format.field: self.format.decode(records)}


class StoredValidation:
    """The `records` that a store has of a validation set, from any earlier one, and the images that are `missing`."""

    def __init__(self, manifest: Manifest, dataset: Images) -> None:
        self._manifest, self._dataset = manifest, dataset
        self._path = manifest.folder / f"validation_{dataset.fingerprint}.logits"
        self._images = read_ids(dataset) if type(dataset) is ImageDataset else None
        self.formats = {output: manifest.pooled_format(output) for output in manifest.outputs}
        self.records = {output: np.zeros(len(dataset), format.dtype) for output, format in self.formats.items()}
        self.missing = np.arange(len(dataset))
        if self._path.exists():
            self._take(self._path, np.arange(len(dataset)))
        if self._images is not None:
            for path, listed in self._listed_files().items():
                if len(self.missing) and path.exists() and len(listed):
                    # Among copies, another file may have served the first, so match only what is missing.
                    found = match_images(listed, self._images[self.missing])
                    self._take(path, np.append(self.missing, NO_MATCH)[found])

    def _listed_files(self) -> dict[Path, Identities]:
        """Return the images of each file whose images are known."""
        folder, lists = self._manifest.folder, {}
        for path in sorted(folder.glob("validation_*.logits")):
            with suppress(FileNotFoundError, DataError):
                lists[path] = read_array(upgraded_list(path.with_suffix(".ids")), IDENTITY)
        if whole := cast(ImageDataset, self._dataset).source.parent:  # Before images were left out of validation.
            lists.setdefault(folder / f"validation_{whole.fingerprint}.logits", whole.identities)
        return lists

    def _take(self, path: Path, ids: NDArray[Any]) -> None:
        """Take the good records of a file. `ids` has the data set's index for each of them."""
        saved, is_good = {}, ids != NO_MATCH
        for output, format in self.formats.items():
            file = path.with_suffix(f".{self._manifest.suffix(output)}")
            if not file.exists() or file.stat().st_size != len(ids) * format.dtype.itemsize:
                raise DataError(f"{file} is cut short. Delete {path.name} and run save-logits again.")
            saved[output] = records = np.fromfile(file, format.dtype)
            is_good &= record_checks(records, VALIDATION_EPOCH, np.arange(len(ids))) == records["check"]
            if self._images is not None:
                is_good &= records["image_check"] == self._images["checksum"][ids] & 0xFFFF
        for output, records in saved.items():
            self.records[output][ids[is_good]] = records[is_good]
        self.missing = np.setdiff1d(self.missing, ids[is_good])

    def reader(self, output: str) -> ValidationOutputs:
        return ValidationOutputs(self._dataset, self.formats[output], _renumbered(self.records[output]), self._path)

    def add(self, new: dict[str, Records]) -> None:
        """Save the records of the `missing` images, given in that order."""
        path, images = self._path, self._images
        with file_lock(self._manifest.folder / ".lock"):
            if images is not None and path.exists() and not upgraded_list(path.with_suffix(".ids")).exists():
                write_array(path.with_suffix(".ids"), images)  # So that later sets can use its records.
            if not len(self.missing):
                return
            if images is None:  # Without a list, a file must hold the whole set.
                for output, records in self.records.items():
                    records[self.missing] = new[output]
                new = self.records
            else:
                images = images[self.missing]
                if path.exists() or len(images) < len(self._dataset):
                    path = path.with_stem(f"validation_added_{hashlib.sha256(images.tobytes()).hexdigest()[:16]}")
                write_array(path.with_suffix(".ids"), images)
            for output in reversed(self.formats):  # The first one's file shows that all are there.
                with atomic_write(path.with_suffix(f".{self._manifest.suffix(output)}")) as file:
                    file.write(_renumbered(new[output]).tobytes())


def _renumbered(records: Records) -> Records:
    """Give the records the checksums for their new places."""
    records["check"] = record_checks(records, VALIDATION_EPOCH, np.arange(len(records)))
    return records
