"""What `pack` writes: tars or shards of pixels, each with an index. See docs/reference/file_formats.md."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vitkiln.data.sources.entries import MAPPED, NO_CLASS, SPAN, Entry, Scan
from vitkiln.data.sources.index import from_stored_name
from vitkiln.data.sources.labels import MAY_BE_GROUPS, NO_GROUP
from vitkiln.utils.errors import DataError, format_too_new

FORMAT_VERSION = 3  # Version 2 added pixels and tags, and 3 numbers. A set is written in the lowest that can hold it.
DESCRIPTION = "pack.json"
BEGUN = ".begun.json"  # The same, while the split is being written. In a bucket, pack.json comes last.
# What pack.json keeps of the original's `DetectedSchema`.
SCHEMA_ENTRIES = {"group_column": "group column", "possible_groups": MAY_BE_GROUPS}
_DESCRIPTION_TYPES: dict[str, Any] = {
    "format_version": int,
    "classes": list,
    "shards": int,
    "captions": bool,
    "short_side": int | None,
    "apply_exif": bool,
}


def shard_path(split: Path, number: int, decoded: bool) -> Path:
    return split / f"{number:06}.{'pixels' if decoded else 'tar'}"


def read_description(split: Path, name: str = DESCRIPTION) -> dict[str, Any]:
    """Read a split's pack.json, and refuse one that is damaged or too new."""
    path = split / name
    described = _read_object(path)
    version = described.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise format_too_new(path, version, FORMAT_VERSION)
    if not all(isinstance(described.get(name, ...), kind) for name, kind in _DESCRIPTION_TYPES.items()):
        raise DataError(f"{path} is damaged. Pack the data again.")
    return described


def _read_object(path: Path) -> dict[str, Any]:
    """Read a JSON object. It is empty if the file is missing or holds something else."""
    try:
        contents = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return contents if isinstance(contents, dict) else {}


def read_shard_index(shard: Path) -> dict[str, Any] | None:
    """Return the shard's index, or None if it or the shard is missing, cut short or damaged."""
    index = _read_object(shard.with_suffix(".json"))
    if not (shard.exists() and index.get("bytes") == shard.stat().st_size):
        return None
    if not isinstance(index.get("images"), list) or not isinstance(index.get("left_out"), list):
        return None
    row_types = ([int, str, int, int], [int, str, int, int, int, int])  # The second has a caption.
    is_intact = all(isinstance(row, list) and list(map(type, row)) in row_types for row in index["images"])
    return index if is_intact else None


def list_packed(split: Path, scan: Scan) -> Iterator[Entry]:
    scan.watch(split / DESCRIPTION)
    described = read_description(split)
    decoded, groups = bool(described.get("decoded")), list(map(from_stored_name, described["classes"]))
    kind = MAPPED if decoded else SPAN
    scan.schema |= {name: described[key] for key, name in SCHEMA_ENTRIES.items() if key in described}
    for number in range(described["shards"]):
        scan.watch(shard := shard_path(split, number, decoded))
        if (index := read_shard_index(shard)) is None:
            raise DataError(f"{shard} or its index is missing or damaged. Run the same pack command again.")
        for row, (label, name, offset, size, *text) in enumerate(index["images"]):
            if label >= len(groups):
                raise DataError(f"The index of {shard} has a class that {DESCRIPTION} lacks. Pack the data again.")
            group = groups[label] if label >= 0 else NO_CLASS
            caption = tuple(text) if described["captions"] else None
            split_group = index["groups"][row] if "groups" in index else NO_GROUP
            entry = Entry(group, name, str(shard), kind, offset, size, None, caption, split_group)
            if "values" in index:
                values = [math.nan if value is None else value for value in index["values"][row]]
                entry = entry._replace(label=values, hint=str(group))
            yield entry
