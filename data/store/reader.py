"""Reading a store's records, in the loader's workers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.store.patches import PatchFormat
from vitkiln.data.store.records import RecordFormat, check_records
from vitkiln.data.store.segments import POSITION_BITS, Segment, segment_path
from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.files import Storage
from vitkiln.utils.storage.places import keep_copies


@dataclass(frozen=True)
class StoreReader:
    folder: Path
    dataset: Images
    segments: list[Segment]
    formats: dict[str, RecordFormat | PatchFormat]  # Of the outputs to read, by the suffix of their files.
    storage: Storage

    @cached_property
    def epochs(self) -> list[int]:
        return sorted({segment.epoch for segment in self.segments})

    def paths(self) -> list[str]:
        return [str(segment_path(self.folder, *each[:2], suffix)) for each in self.segments for suffix in self.formats]

    def keep_copies(self) -> None:
        keep_copies(self.storage, self.paths())

    def read(
        self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64], checks: Sequence[int | None]
    ) -> dict[str, Any]:
        """The batch's fields with the teacher's outputs, after `check_records`."""
        if epoch not in self.epochs:
            raise DataError(f"{self.folder} has no complete epoch {epoch}. Save it, or set DISTILL.REUSE_EPOCHS.")
        numbers, rows = np.divmod(positions, 1 << POSITION_BITS)
        fields = {}
        for suffix, format in self.formats.items():
            records = np.empty(len(positions), format.dtype)
            for number in np.unique(numbers).tolist():
                path, slots = segment_path(self.folder, epoch, number, suffix), np.flatnonzero(numbers == number)
                records[slots] = self.storage.read_rows(str(path), format.dtype, rows[slots])
                own_checks = [checks[slot] for slot in slots.tolist()]
                check_records(records[slots], path, epoch, positions[slots], own_checks, self.dataset, ids[slots])
            fields[format.field] = format.decode(records)
        return fields
