"""A store's records: how a teacher's output for one view is encoded, and how workers read and check it."""

import math
import struct
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.sources.copies import original_of
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.data.store.segments import POSITION_BITS, Segment, segment_path
from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.files import Storage

MAX_SPAN = 64.0  # In nats. A class further below the top one than this has no mass, even at a high temperature.

Records = NDArray[Any]
ArrayT = TypeVar("ArrayT", NDArray[Any], torch.Tensor)


def record_type(*fields: tuple[Any, ...]) -> np.dtype[Any]:
    """Return the type of a record with these fields. It ends in a checksum of its image, and one of itself."""
    return np.dtype([*fields, ("image_check", "<u2"), ("check", "<u2")])


def image_check(encoded: Any) -> int:
    """Return the checksum that a record keeps of its image's file. One of `pack`'s copies counts as its original."""
    original = original_of(encoded) if memoryview(encoded).ndim == 1 else None
    return (original.checksum if original else zlib.crc32(encoded)) & 0xFFFF


def record_checks(records: Records, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each record's checksum. It covers the epoch and position, so a record that lands elsewhere fails it."""
    rows = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-2]
    places = (zlib.crc32(struct.pack("<2q", epoch, position)) for position in positions.tolist())
    return np.array([zlib.crc32(row.data, place) & 0xFFFF for row, place in zip(rows, places, strict=True)], np.int64)


class RecordFormat(ABC):
    """How one output of the teacher is stored."""

    field: str  # The field of the batch that gets the decoded records.
    dtype: np.dtype[Any]

    def encode(self, outputs: Any, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
        """Return a record for each of a batch's views."""
        records = np.zeros(len(positions), self.dtype)
        self._fill(records, outputs)
        records["image_check"] = image_checks
        records["check"] = record_checks(records, epoch, positions)
        return records

    @abstractmethod
    def _fill(self, records: Records, outputs: Any) -> None:
        """Set the fields that are this format's own."""

    @abstractmethod
    def decode(self, records: Records) -> Any:
        """Return the arrays that a worker sends."""

    def expand(self, sent: Any) -> Any:
        """Finish decoding on the device, for a format that is cheaper to send as it is."""
        return sent


class TopK(NamedTuple, Generic[ArrayT]):
    """A teacher's K most likely classes for each view. Arrays in a worker, and tensors on the device."""

    classes: ArrayT  # `[B, K]`
    log_probs: ArrayT  # `[B, K]`
    log_rest: ArrayT  # `[B]`: the log-probability of all other classes together.


def spread(top: TopK[torch.Tensor], classes: int) -> torch.Tensor:
    """Return `[B, classes]` log-probabilities, with the mass outside the top K spread evenly over the other classes."""
    log_other = top.log_rest - math.log(max(1, classes - top.classes.shape[1]))
    return log_other[:, None].repeat(1, classes).scatter_(1, top.classes.long(), top.log_probs)


class TopKFormat(RecordFormat):
    """The K most likely classes, in 3K + 8 bytes."""

    field = "teacher_top"

    def __init__(self, topk: int, classes: int) -> None:
        self._topk = topk
        index = "<u2" if classes <= 1 << 16 else "<u4"
        self.dtype = record_type(
            ("classes", index, (topk,)), ("gaps", "u1", (topk,)), ("span", "<f2"), ("log_rest", "<f2")
        )

    def _fill(self, records: Records, outputs: torch.Tensor) -> None:
        log_probs = outputs.float().log_softmax(1)
        top, classes = log_probs.topk(self._topk)
        gaps = (top[:, :1] - top).clamp(max=MAX_SPAN)
        span = gaps[:, -1:].clamp(min=1e-3).half()
        records["classes"] = classes.cpu().numpy()
        # The square root spends the 8 bits near the top class, where the mass is.
        records["gaps"] = (255 * (gaps / span).clamp(max=1).sqrt()).round().cpu().numpy()
        records["span"] = span[:, 0].cpu().numpy()
        # The rest is stored, because it cannot be derived from the rounded top K: they could sum to more than 1.
        records["log_rest"] = log_probs.scatter(1, classes, -math.inf).logsumexp(1).clamp(-1e4, -1e-7).cpu().numpy()

    def decode(self, records: Records) -> TopK[NDArray[Any]]:
        log_rest = records["log_rest"].astype(np.float32)
        scores = -records["span"].astype(np.float32)[:, None] * (records["gaps"] / np.float32(255)) ** 2
        scale = np.log(-np.expm1(log_rest) / np.exp(scores).sum(1))
        return TopK(records["classes"].astype(np.int32), scores + scale[:, None], log_rest)


class Int8Format(RecordFormat):
    """Every value in 8 bits, with a scale for each view."""

    def __init__(self, width: int, field: str) -> None:
        self.field = field
        self.dtype = record_type(("values", "i1", (width,)), ("scale", "<f4"))

    def _fill(self, records: Records, outputs: torch.Tensor) -> None:
        values = outputs.float().cpu().numpy()
        records["scale"] = np.maximum(np.abs(values).max(1), 1e-30) / 127
        records["values"] = (values / records["scale"][:, None]).round()

    def decode(self, records: Records) -> NDArray[np.float32]:
        return np.asarray(records["values"] * records["scale"][:, None], np.float32)


class FloatFormat(RecordFormat):
    """Every value as it is. A regression has few, and 8 bits would lose their later digits."""

    field = "teacher_logits"

    def __init__(self, width: int) -> None:
        self.dtype = record_type(("values", "<f4", (width,)))

    def _fill(self, records: Records, outputs: torch.Tensor) -> None:
        records["values"] = outputs.float().cpu().numpy()

    def decode(self, records: Records) -> NDArray[np.float32]:
        return np.array(records["values"])


def record_format(stored_as: str, topk: int, width: int) -> RecordFormat:
    """Return the format of an output with `width` values for each image. For patches, those are their mean."""
    if stored_as == LOGITS:
        return TopKFormat(min(topk, width), width)
    if stored_as == "values":
        return FloatFormat(width)
    fields = {EMBEDDING: "teacher_embeddings", PATCHES: "teacher_mean_patch"}
    return Int8Format(width, fields.get(stored_as, "teacher_logits"))


def check_records(
    records: Records,
    path: Path,
    epoch: int,
    positions: NDArray[np.int64],
    checks: Sequence[int | None],
    dataset: Images,
    ids: NDArray[np.int64],
) -> None:
    """Refuse a record that is damaged, or that was made from another image.

    `checks` has today's `image_check` of the images `ids`. It is None for an unreadable one, which gets no weight.
    """
    for slot in np.flatnonzero(record_checks(records, epoch, positions) != records["check"]).tolist():
        row = positions[slot] % (1 << POSITION_BITS)
        raise DataError(f"{path} is damaged at record {row}. Delete {path.stem}.logits and save it again.")
    for slot, (stored, check) in enumerate(zip(records["image_check"].tolist(), checks, strict=True)):
        if check not in (None, stored):
            raise DataError(
                f"{dataset.name(ids[slot])} is not the image that the teacher saw: its checksum is {stored} in the "
                f"store, {check} now. Restore it, or run save-logits again. If it changed while the store was being "
                f"saved, first delete {path.stem}.logits."
            )


@dataclass(frozen=True)
class StoreReader:
    """The part of a store that goes to the loader's workers."""

    folder: Path
    dataset: Images
    segments: list[Segment]
    formats: dict[str, RecordFormat]  # Of the outputs to read, by the suffix of their files.
    storage: Storage

    @cached_property
    def epochs(self) -> list[int]:
        return sorted({segment.epoch for segment in self.segments})

    def paths(self) -> list[str]:
        return [str(segment.path(self.folder, suffix)) for segment in self.segments for suffix in self.formats]

    def read(
        self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64], checks: Sequence[int | None]
    ) -> dict[str, Any]:
        """Return the batch's fields with the teacher's outputs. The arguments are as for `check_records`."""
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
