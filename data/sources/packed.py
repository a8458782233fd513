"""What `pack` writes: WebDataset shards, each with an index. docs/data.md has the format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import DataError
from .entries import NO_CLASS, SPAN, Entry, Watch

FORMAT_VERSION = 1
DESCRIPTION = "pack.json"


def shard_path(split: Path, number: int) -> Path:
    return split / f"{number:06}.tar"


def read_description(split: Path) -> dict[str, Any]:
    path = split / DESCRIPTION
    try:
        described: dict[str, Any] = json.loads(path.read_bytes())
        version = described["format_version"]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is damaged. Pack the data again.") from None
    if version > FORMAT_VERSION:
        raise DataError(f"{path} has format {version}; this vitkiln reads {FORMAT_VERSION}. Upgrade it.")
    return described


def list_packed(split: Path, watch: Watch) -> Iterator[Entry]:
    watch(split / DESCRIPTION)
    described = read_description(split)
    for number in range(described["shards"]):
        shard = shard_path(split, number)
        watch(shard)
        try:
            index = json.loads(shard.with_suffix(".json").read_bytes())
            whole = shard.stat().st_size == index["bytes"]
        except (FileNotFoundError, ValueError):
            whole = False
        if not whole:
            raise DataError(f"{shard} or its index is missing or cut short. Run the same pack command again.")
        for label, name, offset, size, *caption in index["images"]:
            class_name = described["classes"][label] if label >= 0 else NO_CLASS
            yield Entry(
                class_name,
                name,
                str(shard),
                SPAN,
                offset,
                size,
                None,
                tuple(caption) if described["captions"] else None,
            )
