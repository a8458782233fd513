"""A split's index: flat arrays that say where each image's bytes lie, with a column of labels beside them."""

import hashlib
import os
import struct
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.sources.entries import NO_CLASS, UNSURE, WNID, Entry, canonical, is_number, name_bytes

RECORD = np.dtype([("container", "<u4"), ("kind", "u1"), ("offset", "<u8"), ("size", "<u4")])
CAPTION = np.dtype([("offset", "<u8"), ("size", "<u4")])
# What an image is known by. `id` is a hash of its bytes and `checksum` their CRC-32; either is 0 if it is not known.
# The high half of `name` is a hash of its file's stem, and the low half one of its path, without the extension.
IDENTITY = np.dtype([("id", "<u8"), ("checksum", "<u4"), ("size", "<u4"), ("name", "<u8")])
STEM = np.uint64(2**64 - 2**32)
_pack_caption = struct.Struct("<QI").pack
_pack_record = struct.Struct("<IBQI").pack


# Images are sorted by their group: a class's name, or a set of tags. Those that have numbers are grouped by their
# folder, so that correcting a number moves no image.
Group = str | tuple[str, ...]


def stored_name(group: Group) -> str:
    """Released data is ordered, fingerprinted and packed by this text, in which U+001F comes before each tag."""
    return group if isinstance(group, str) else "\x1f" + "\x1f".join(group)


def from_stored_name(name: str) -> Group:
    return tuple(name[1:].split("\x1f") if name[1:] else ()) if name.startswith("\x1f") else name


@dataclass(frozen=True)
class Index:
    groups: list[Group]
    numbers: list[int] | None  # Each class's number, if the layout labels by number.
    containers: list[str]  # The folders and archives that hold the images.
    group_rows: NDArray[np.int32]  # Each image's index in `groups`.
    records: NDArray[Any]  # Each image's RECORD.
    name_ends: NDArray[np.int64]  # Where each image's name ends in `names`.
    names: NDArray[np.uint8]  # The bytes of all names, one after the other.
    captions: NDArray[Any]  # Empty unless the layout lists captions.
    flat_values: NDArray[np.float32]  # Each image's numbers, one image after the other. Empty for other labels.
    split_groups: NDArray[np.int64]  # Each image's `Entry.split_group`. Empty if none has one.
    identities: NDArray[Any] = field(default_factory=lambda: np.empty(0, IDENTITY))  # Empty until `with_ids`.

    @cached_property
    def classes(self) -> list[str]:
        """Empty if the labels are no classes."""
        return [] if self.flat_values.size else [group for group in self.groups if isinstance(group, str)]

    @property
    def values(self) -> NDArray[np.float32]:
        return self.flat_values.reshape(len(self.records), self.flat_values.size // max(1, len(self.records)))

    def folder_in_archive(self, index: int) -> str:
        """The image's class or folder, if its group is one."""
        group = self.groups[self.group_rows[index]]
        return group if isinstance(group, str) else ""

    def present_labels(self) -> set[str]:
        """The classes or tags that have images."""
        groups = [] if self.flat_values.size else [self.groups[row] for row in np.unique(self.group_rows)]
        return {
            name for group in groups for name in ([group] if isinstance(group, str) else group) if name[:1] != UNSURE
        }

    def name(self, index: int) -> str:
        start = self.name_ends[index - 1] if index else 0
        return os.fsdecode(self.names[start : self.name_ends[index]].tobytes())

    def fingerprint(self) -> str:
        """A hash of every image's label and name. It stays the same when the data is moved or repacked."""
        digest = hashlib.sha256(name_bytes("\0".join(map(stored_name, self.groups))))
        for column in (self.group_rows, self.name_ends, self.names, self.flat_values):
            digest.update(column.data)
        return digest.hexdigest()[:16]

    def with_unlabelled(self, other: "Index") -> "Index":
        """The `other` images follow these, as one last group."""
        records, count = other.records.copy(), len(other.records)
        records["container"] += len(self.containers)
        return Index(
            groups=[*self.groups, NO_CLASS],
            numbers=None,
            containers=self.containers + other.containers,
            group_rows=np.append(self.group_rows, np.full(count, len(self.groups), np.int32)),
            records=np.append(self.records, records),
            name_ends=np.append(self.name_ends, other.name_ends + len(self.names)),
            names=np.append(self.names, other.names),
            captions=self.captions[:0],
            flat_values=np.append(self.flat_values, np.full(count * self.values.shape[1], np.nan, np.float32)),
            split_groups=np.pad(self.split_groups, (0, count if len(self.split_groups) else 0)),
            identities=np.append(self.identities, other.identities),
        )

    def select(self, keep: NDArray[np.bool_]) -> "Index":
        """An index of the images marked in `keep`. It keeps all groups, even those left empty."""
        lengths = np.diff(self.name_ends, prepend=0)
        names, ends = self.names[np.repeat(keep, lengths)], np.cumsum(lengths[keep])
        return replace(
            self,
            captions=self.captions[keep] if len(self.captions) else self.captions,
            identities=self.identities[keep] if len(self.identities) else self.identities,
            split_groups=self.split_groups[keep] if len(self.split_groups) else self.split_groups,
            group_rows=self.group_rows[keep],
            flat_values=self.values[keep].ravel(),
            records=self.records[keep],
            name_ends=ends,
            names=names,
        )


@dataclass
class _GroupEntries:
    """One group's entries, packed as they come, because millions of Python tuples would take gigabytes."""

    names: bytearray = field(default_factory=bytearray)  # Each ends in a zero byte.
    records: bytearray = field(default_factory=bytearray)
    captions: bytearray = field(default_factory=bytearray)
    values: "array[float]" = field(default_factory=lambda: array("f"))
    split_groups: "array[int]" = field(default_factory=lambda: array("q"))  # Up to the last image that has one.
    hints: set[str | None] = field(default_factory=set)  # At most two: it only matters whether they all agree.


def build_index(entries: Iterable[Entry]) -> Index:
    """Sorted by group and then name, so that the order depends on neither the layout nor the file system."""
    by_label, containers = _group_entries(entries)
    # Labels are numbers only if a label file gave them. A folder that is called 7 is just a name.
    numbered = all(is_number(label) and None not in group.hints for label, group in by_label.items())
    label_of = _name_numbered_classes(by_label) if numbered else {label: label for label in by_label}
    sorted_names = sorted(label_of, key=int) if all(map(is_number, label_of)) else sorted(label_of)

    names, records, captions, values, name_lengths = bytearray(), bytearray(), bytearray(), bytearray(), []
    has_split_groups, split_groups = any(group.split_groups for group in by_label.values()), bytearray()
    for name in sorted_names:
        group = by_label.pop(label_of[name])
        unsorted, places = bytes(group.names).split(b"\0")[:-1], np.frombuffer(group.records, RECORD)
        order = list(range(len(unsorted)))
        if group.values:  # Equal names would otherwise keep the table's order, which may be that of its numbers.
            order.sort(key=[containers[row] for row in places["container"].tolist()].__getitem__)
        order.sort(key=unsorted.__getitem__)
        names += b"".join([unsorted[number] for number in order])
        records += places[order].tobytes()
        captions += np.frombuffer(group.captions, CAPTION)[order if group.captions else []].tobytes()
        values += np.asarray(group.values, np.float32).reshape(len(order), -1)[order].tobytes()
        if has_split_groups:
            split_groups += np.pad(group.split_groups, (0, len(order) - len(group.split_groups)))[order].tobytes()
        name_lengths.append(np.fromiter(map(len, unsorted), np.int32)[order])
    return Index(
        groups=list(map(from_stored_name, sorted_names)),
        numbers=[int(label_of[name]) for name in sorted_names] if numbered else None,
        containers=containers,
        group_rows=np.repeat(np.arange(len(sorted_names), dtype=np.int32), list(map(len, name_lengths))),
        records=np.frombuffer(records, RECORD),
        name_ends=np.cumsum(np.concatenate(name_lengths or [np.empty(0, np.int32)]), dtype=np.int64),
        names=np.frombuffer(names, np.uint8),
        captions=np.frombuffer(captions, CAPTION),
        flat_values=np.frombuffer(values, np.float32),
        split_groups=np.frombuffer(split_groups, np.int64),
    )


def _group_entries(entries: Iterable[Entry]) -> tuple[dict[str, _GroupEntries], list[str]]:
    """By each group's `stored_name`."""
    containers: dict[str, int] = {}
    by_spelling: dict[tuple[Group, bool], _GroupEntries] = {}
    by_label: dict[str, _GroupEntries] = defaultdict(_GroupEntries)
    for label, name, container, kind, offset, size, hint, caption, split_group in entries:
        values = None
        if isinstance(label, list):
            values, label, hint = label, hint or "", None
        if (group := by_spelling.get((label, hint is None))) is None:
            text = stored_name(label)
            # In a label file, 007 is 7.
            spelling = str(int(text)) if hint is not None and is_number(text) else canonical(text)
            group = by_spelling[label, hint is None] = by_label[spelling]
        group.names += name_bytes(name) + b"\0"
        group.records += _pack_record(containers.setdefault(container, len(containers)), kind, offset, size)
        if caption is not None:
            group.captions += _pack_caption(*caption)
        if split_group:
            without = len(group.records) // RECORD.itemsize - len(group.split_groups) - 1
            group.split_groups.extend([0] * without + [split_group])
        if values:
            group.values.extend(values)
        if len(group.hints) < 2:
            group.hints.add(hint)
    return by_label, list(containers)


def _name_numbered_classes(by_label: dict[str, _GroupEntries]) -> dict[str, str]:
    """Maps each class's name to its number.

    The paths give the names if each number has one folder or wnid to itself.
    """
    hints = {label: canonical(str(min(group.hints, key=str))) for label, group in by_label.items()}
    one_to_one = all(len(group.hints) == 1 for group in by_label.values()) and len(set(hints.values())) == len(hints)
    # With a single class, its folder may be any folder, such as `images`. Only a wnid is then sure to be a name.
    are_names = all(
        hint and not is_number(hint) and (len(hints) > 1 or WNID.fullmatch(hint)) for hint in hints.values()
    )
    return {hints[label] if one_to_one and are_names else label: label for label in by_label}
