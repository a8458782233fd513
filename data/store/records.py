"""One view's teacher output as a record, and back: 3K + 8 bytes for the top K classes, or D + 8 for D values."""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.sources.copies import original_of
from vitkiln.data.store.segments import POSITION_BITS
from vitkiln.utils.errors import DataError

MAX_SPAN = 64.0  # In nats. A class further below the top one than this has no mass, even at a high temperature.

Records = NDArray[Any]
ArrayT = TypeVar("ArrayT", NDArray[Any], torch.Tensor)


class TopK(NamedTuple, Generic[ArrayT]):
    """A teacher's K most likely classes for each view. Arrays in a worker, and tensors on the device."""

    classes: ArrayT  # `[B, K]`
    log_probs: ArrayT  # `[B, K]`
    log_rest: ArrayT  # `[B]`: the log-probability of all other classes together.


def record_type(topk: int, classes: int) -> np.dtype[Any]:
    index = "<u2" if classes <= 1 << 16 else "<u4"
    fields = [("classes", index, (topk,)), ("gaps", "u1", (topk,)), ("span", "<f2"), ("log_rest", "<f2")]
    return np.dtype([*fields, ("image_check", "<u2"), ("check", "<u2")])


def image_check(encoded: Any) -> int:
    """One of `pack`'s copies counts as its original."""
    original = original_of(encoded) if memoryview(encoded).ndim == 1 else None
    return (original.checksum if original else zlib.crc32(encoded)) & 0xFFFF


def record_checks(records: Records, epoch: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each record's checksum. It covers the epoch and position too, so a record that lands elsewhere fails it."""
    rows = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-2]
    places = (zlib.crc32(struct.pack("<2q", epoch, position)) for position in positions.tolist())
    return np.array([zlib.crc32(row.data, place) & 0xFFFF for row, place in zip(rows, places, strict=True)], np.int64)


def encode(logits: torch.Tensor, topk: int, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
    log_probs = logits.float().log_softmax(1)
    top, classes = log_probs.topk(topk)
    gaps = (top[:, :1] - top).clamp(max=MAX_SPAN)
    span = gaps[:, -1:].clamp(min=1e-3).half()
    records = np.zeros(len(logits), record_type(topk, logits.shape[1]))
    records["classes"] = classes.cpu().numpy()
    # The square root spends the 8 bits near the top class, where the mass is.
    records["gaps"] = (255 * (gaps / span).clamp(max=1).sqrt()).round().cpu().numpy()
    records["span"] = span[:, 0].cpu().numpy()
    # The rest is stored, because it cannot be derived from the rounded top K: they could sum to more than 1.
    records["log_rest"] = log_probs.scatter(1, classes, -math.inf).logsumexp(1).clamp(-1e4, -1e-7).cpu().numpy()
    records["image_check"] = image_checks
    records["check"] = record_checks(records, epoch, positions)
    return records


def decode(records: Records) -> TopK[NDArray[Any]]:
    log_rest = records["log_rest"].astype(np.float32)
    scores = -records["span"].astype(np.float32)[:, None] * (records["gaps"] / np.float32(255)) ** 2
    scale = np.log(-np.expm1(log_rest) / np.exp(scores).sum(1))
    return TopK(records["classes"].astype(np.int32), scores + scale[:, None], log_rest)


def spread(top: TopK[torch.Tensor], classes: int) -> torch.Tensor:
    """`[B, classes]` log-probabilities, with the mass outside the top K spread evenly over the other classes."""
    log_other = top.log_rest - math.log(max(1, classes - top.classes.shape[1]))
    return log_other[:, None].repeat(1, classes).scatter_(1, top.classes.long(), top.log_probs)


@dataclass(frozen=True)
class TopKFormat:
    topk: int
    classes: int
    field = "teacher_top"  # Of the batch.

    @property
    def dtype(self) -> np.dtype[Any]:
        return record_type(self.topk, self.classes)

    def encode(self, outputs: torch.Tensor, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
        return encode(outputs, self.topk, epoch, positions, image_checks)

    def decode(self, records: Records) -> TopK[NDArray[Any]]:
        return decode(records)


@dataclass(frozen=True)
class VectorFormat:
    """Every value in 8 bits, with a scale for each view."""

    width: int
    field: str

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([("values", "i1", (self.width,)), ("scale", "<f4"), ("image_check", "<u2"), ("check", "<u2")])

    def encode(self, outputs: torch.Tensor, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
        values = outputs.float().cpu().numpy()
        records = np.zeros(len(values), self.dtype)
        records["scale"] = np.maximum(np.abs(values).max(1), 1e-30) / 127
        records["values"] = (values / records["scale"][:, None]).round()
        records["image_check"] = image_checks
        records["check"] = record_checks(records, epoch, positions)
        return records

    def decode(self, records: Records) -> NDArray[np.float32]:
        return np.asarray(records["values"] * records["scale"][:, None], np.float32)


@dataclass(frozen=True)
class FloatFormat:
    """Every value as it is. Measurements are few, and 8 bits would lose their later digits."""

    width: int
    field = "teacher_logits"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype([("values", "<f4", (self.width,)), ("image_check", "<u2"), ("check", "<u2")])

    def encode(self, outputs: torch.Tensor, epoch: int, positions: NDArray[np.int64], image_checks: Any) -> Records:
        records = np.zeros(len(outputs), self.dtype)
        records["values"], records["image_check"] = outputs.float().cpu().numpy(), image_checks
        records["check"] = record_checks(records, epoch, positions)
        return records

    def decode(self, records: Records) -> NDArray[np.float32]:
        return np.array(records["values"])


RecordFormat = TopKFormat | VectorFormat | FloatFormat


def record_format(target: str, topk: int, width: int) -> RecordFormat:
    """`width` is the number of the teacher's outputs."""
    if target == "logits":
        return TopKFormat(min(topk, width), width)
    if target == "values":
        return FloatFormat(width)
    fields = {"embedding": "teacher_embeddings", "patches": "teacher_mean_patch"}
    return VectorFormat(width, fields.get(target, "teacher_logits"))


def check_records(
    records: Records,
    origin: Path,
    epoch: int,
    positions: NDArray[np.int64],
    checks: Sequence[int | None],
    dataset: Images,
    ids: NDArray[np.int64],
) -> None:
    """`checks` are the `image_check`s of the images `ids` as they are now.

    None stands for an image that cannot be read, and which therefore gets no weight.
    """
    for slot in np.flatnonzero(record_checks(records, epoch, positions) != records["check"]).tolist():
        row = positions[slot] % (1 << POSITION_BITS)
        raise DataError(f"{origin} is damaged at record {row}. Delete {origin.stem}.logits and save it again.")
    for slot, (stored, check) in enumerate(zip(records["image_check"].tolist(), checks, strict=True)):
        if check not in (None, stored):
            raise DataError(
                f"{dataset.name(ids[slot])} is not the image that the teacher saw: its checksum is {stored} in the "
                f"store, {check} now. Restore it, or run save-logits again. If it changed while the store was being "
                f"saved, first delete {origin.stem}.logits."
            )
