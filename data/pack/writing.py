"""Writing all shards of a split in parallel."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, free_bytes
from vitkiln.utils.log import log, progress
from vitkiln.utils.messages import duration, too_many_bad_images
from vitkiln.utils.meters import TimeLeft
from vitkiln.utils.storage.places import publish

from ..loading.workers import LoaderOptions, run_in_workers
from ..sources.packed import DESCRIPTION
from .shards import ShardWriter

_ESTIMATED_FROM = 64  # Images.


def describe(writer: ShardWriter) -> dict[str, Any]:
    """The contents of the split's pack.json."""
    split = writer.split
    contents = {
        "source": split.fingerprint,
        "shards": split.parts,
        "captions": split.captions,
        "classes": split.classes,
    }
    return writer.convert.describe() | contents | split.description


def write_description(writer: ShardWriter, name: str = DESCRIPTION) -> None:
    """An unchanged file is left alone, so that the indexes which watch it stay valid."""
    path, encoded = writer.folder / name, json.dumps(describe(writer), indent=1).encode()
    writer.folder.mkdir(parents=True, exist_ok=True)
    if not path.exists() or path.read_bytes() != encoded:
        with atomic_write(path) as file:
            file.write(encoded)


def check_room(writers: Sequence[ShardWriter], advice: str) -> None:
    """Estimates the size of the shards that are not there yet, and refuses if it is not free."""
    count, needed = 0, 0.0
    for writer in writers:
        missing = sum(not writer.path(part).with_suffix(".json").exists() for part in range(writer.split.parts))
        count += missing
        needed += missing and _estimate_bytes(writer) * missing / writer.split.parts
    free = free_bytes(writers[0].folder.parent)
    if count:
        log.info(f"{count} shards left, about {needed / 1e6:,.1f} MB; {free / 1e6:,.0f} MB free")
    if needed > free:
        raise DataError(f"{writers[0].folder.parent} has too little room for about {needed / 1e6:,.0f} MB. {advice}")


def write_shards(writer: ShardWriter, options: LoaderOptions, max_bad_images: int) -> None:
    parts, left_out = range(writer.split.parts), []
    clock = TimeLeft()
    for done, result in enumerate(progress(run_in_workers(writer, parts, options), writer.folder.name), 1):
        if isinstance(result, Exception):
            raise result
        publish(writer.folder, [shard := writer.path(done - 1), shard.with_suffix(".json")])
        for message in result:
            log.warning(f"{message} It is left out.")
            left_out.append(message)
        if len(left_out) > max_bad_images:
            raise too_many_bad_images(left_out, max_bad_images)
        if clock.line_is_due():
            left = duration(clock.seconds(done, len(parts) - done))
            log.info(f"{writer.folder}: {done} of {len(parts)} shards, about {left} left")


def _estimate_bytes(writer: ShardWriter) -> float:
    """From the first images of shards all over the split, since unshuffled shards hold one class or two."""
    parts, sizes = range(0, writer.split.parts, max(1, writer.split.parts // 16)), []
    for part in parts:
        for item in itertools.islice(writer.split.items(part), max(1, _ESTIMATED_FROM // len(parts))):
            with suppress(DataError):
                sizes.append(writer.convert.stored_size(item.encoded))
    return writer.split.count * sum(sizes) / max(1, len(sizes))
