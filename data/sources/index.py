"""A split's index: flat arrays that say where each image's bytes lie."""

import hashlib
import os
import struct
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .entries import WNID, Entry, is_number

RECORD = np.dtype([("container", "<u4"), ("kind", "u1"), ("offset", "<u8"), ("size", "<u4")])
CAPTION = np.dtype([("offset", "<u8"), ("size", "<u4")])
_pack_caption = struct.Struct("<QI").pack
_pack_record = struct.Struct("<IBQI").pack


@dataclass(frozen=True)
class Index:
    classes: list[str]
    numbers: list[int] | None  # Each class's number, if the layout labels by number.
    containers: list[str]
    class_rows: NDArray[np.int32]  # Each image's place in `classes`.
    records: NDArray[Any]
    name_ends: NDArray[np.int64]
    names: NDArray[np.uint8]
    captions: NDArray[Any]  # Empty unless the layout lists captions.

    def name(self, index: int) -> str:
        start = self.name_ends[index - 1] if index else 0
        return os.fsdecode(self.names[start : self.name_ends[index]].tobytes())

    def fingerprint(self) -> str:
        """A hash of every image's class and name. It stays the same when the data is moved or repacked."""
        digest = hashlib.sha256(os.fsencode("\0".join(self.classes)))
        for array in (self.class_rows, self.name_ends, self.names):
            digest.update(array.data)
        return digest.hexdigest()[:16]

    def select(self, keep: NDArray[np.bool_]) -> "Index":
        """Some of the images, with all of the classes."""
        lengths = np.diff(self.name_ends, prepend=0)
        names, ends = self.names[np.repeat(keep, lengths)], np.cumsum(lengths[keep])
        captions = self.captions[keep] if len(self.captions) else self.captions
        return replace(
            self,
            captions=captions,
            class_rows=self.class_rows[keep],
            records=self.records[keep],
            name_ends=ends,
            names=names,
        )


@dataclass
class _Class:
    """Packed as the entries come: millions of Python tuples would take gigabytes."""

    names: bytearray = field(default_factory=bytearray)
    records: bytearray = field(default_factory=bytearray)
    captions: bytearray = field(default_factory=bytearray)
    hints: set[str | None] = field(default_factory=set)


def build_index(entries: Iterable[Entry]) -> Index:
    """Sorted by class and name, so that the order does not depend on the layout or the file system."""
    containers: dict[str, int] = {}
    found: dict[str, _Class] = defaultdict(_Class)
    for class_name, name, container, kind, offset, size, hint, caption in entries:
        if hint is not None and is_number(class_name):
            class_name = str(int(class_name))
        own = found[unicodedata.normalize("NFC", class_name)]  # macOS spells accents another way.
        own.names += os.fsencode(name) + b"\0"
        own.records += _pack_record(containers.setdefault(container, len(containers)), kind, offset, size)
        if caption is not None:
            own.captions += _pack_caption(*caption)
        if len(own.hints) < 2:
            own.hints.add(hint)

    numbered = all(is_number(label) and None not in own.hints for label, own in found.items())
    label_of = _name_numbers(found) if numbered else {label: label for label in found}
    classes = sorted(label_of, key=int) if all(map(is_number, label_of)) else sorted(label_of)
    names, records, captions, lengths = bytearray(), bytearray(), bytearray(), []
    for class_name in classes:
        own = found.pop(label_of[class_name])
        listed = bytes(own.names).split(b"\0")[:-1]
        order = sorted(range(len(listed)), key=listed.__getitem__)
        names += b"".join([listed[number] for number in order])
        records += np.frombuffer(own.records, RECORD)[order].tobytes()
        captions += np.frombuffer(own.captions, CAPTION)[order if own.captions else []].tobytes()
        lengths.append(np.fromiter(map(len, listed), np.int32)[order])
    return Index(
        classes=classes,
        numbers=[int(label_of[name]) for name in classes] if numbered else None,
        containers=list(containers),
        class_rows=np.repeat(np.arange(len(classes), dtype=np.int32), [len(each) for each in lengths]),
        records=np.frombuffer(records, RECORD),
        name_ends=np.cumsum(np.concatenate(lengths or [np.empty(0, np.int32)]), dtype=np.int64),
        names=np.frombuffer(names, np.uint8),
        captions=np.frombuffer(captions, CAPTION),
    )


def _name_numbers(found: dict[str, _Class]) -> dict[str, str]:
    """Class name to number. Paths name the classes if they and the numbers go one to one."""
    hints = {label: unicodedata.normalize("NFC", str(min(own.hints, key=str))) for label, own in found.items()}
    one_to_one = all(len(own.hints) == 1 for own in found.values()) and len(set(hints.values())) == len(found)
    telling = all(hint and not is_number(hint) and (len(found) > 1 or WNID.fullmatch(hint)) for hint in hints.values())
    return {hints[label] if one_to_one and telling else label: label for label in found}
