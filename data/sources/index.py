"""A split's index: flat arrays that say where each image's bytes lie."""

import os
import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".gif")

# How an image lies in its container.
FILE, SPAN = range(2)

RECORD = np.dtype([("container", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("kind", "u1")])
_PACK_RECORD = struct.Struct("<IQIB").pack


class Entry(NamedTuple):
    """One image, as a layout lists it. A FILE is `name` in the folder `container`; a SPAN is bytes of that file."""

    class_name: str
    name: str
    container: str
    size: int
    offset: int = 0
    kind: int = FILE


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


@dataclass(frozen=True)
class Index:
    classes: list[str]
    containers: list[str]
    class_numbers: NDArray[np.int32]
    records: NDArray[Any]
    name_ends: NDArray[np.int64]
    names: NDArray[np.uint8]

    def name(self, index: int) -> str:
        start = self.name_ends[index - 1] if index else 0
        return os.fsdecode(self.names[start : self.name_ends[index]].tobytes())


def build_index(entries: Iterable[Entry]) -> Index:
    """Sorted by class and name, so that the order does not depend on the layout or the file system."""
    containers: dict[str, int] = {}
    # Packed as they come: millions of Python tuples would take gigabytes.
    found: dict[str, tuple[bytearray, bytearray]] = defaultdict(lambda: (bytearray(), bytearray()))
    for class_name, name, container, size, offset, kind in entries:
        names, records = found[class_name]
        names += os.fsencode(name) + b"\0"
        records += _PACK_RECORD(containers.setdefault(container, len(containers)), offset, size, kind)

    classes = sorted(found)
    all_names, all_records, counts = bytearray(), bytearray(), []
    lengths = [np.empty(0, np.int32)]
    for class_name in classes:
        names, records = found.pop(class_name)
        listed = bytes(names).split(b"\0")[:-1]
        order = sorted(range(len(listed)), key=listed.__getitem__)
        all_names += b"".join([listed[number] for number in order])
        all_records += np.frombuffer(records, RECORD)[order].tobytes()
        lengths.append(np.fromiter(map(len, listed), np.int32)[order])
        counts.append(len(listed))
    return Index(
        classes,
        list(containers),
        np.repeat(np.arange(len(classes), dtype=np.int32), counts),
        np.frombuffer(all_records, RECORD),
        np.cumsum(np.concatenate(lengths), dtype=np.int64),
        np.frombuffer(all_names, np.uint8),
    )
