"""Local WebDataset shards: `<key>.jpg` with `<key>.cls` or `<key>.txt`."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..errors import DataError
from .entries import SPAN, Entry, Watch, hint_of, is_image
from .tar import Member, read_members

_LONGEST_LABEL = 1024
_CAPTIONS_TO_TELL = 100


def _key(member: Member) -> tuple[str, str]:
    key, _, suffix = "/".join(member.parts).rpartition(".")
    return key, suffix.lower()


def is_shard(path: Path) -> bool:
    """Whether an image among its first members has a label file, and not just notes beside a class folder's image."""
    first = list(itertools.islice(read_members(path, lambda _: None), 64))
    keys = {_key(member) for member in first}
    images = [_key(member)[0] for member in first if is_image(member.parts[-1])]
    return any((key, "cls") in keys for key in images) or sum((key, "txt") in keys for key in images) > len(images) / 2


def list_shards(shards: Sequence[Path], watch: Watch) -> Iterator[Entry]:
    texts: list[str] = []
    for shard in shards:
        found = list(read_members(shard, watch))
        by_key = {_key(member): member for member in found}
        with open(shard, "rb") as file:
            for image in (member for member in found if is_image(member.parts[-1])):
                key = _key(image)[0]
                if (label := by_key.get((key, "cls")) or by_key.get((key, "txt"))) is None:
                    raise DataError(f"{'/'.join(image.parts)} in {shard} has no label: add {key}.cls.")
                text = (
                    os.pread(file.fileno(), min(label.size, _LONGEST_LABEL), label.offset)
                    .decode("utf-8-sig", "replace")
                    .strip()
                )
                if not text:
                    raise DataError(f"{'/'.join(label.parts)} in {shard} is empty. Write the image's class into it.")
                if len(texts) < _CAPTIONS_TO_TELL:
                    texts.append(text)
                    if sum(each.count(" ") > 2 for each in set(texts)) > 0.9 * _CAPTIONS_TO_TELL:
                        raise DataError(
                            f"The .txt files in {shard} are captions, not classes. Add a .cls for each image."
                        )
                yield Entry(text, image.parts[-1], str(shard), SPAN, image.offset, image.size, hint_of(image.parts))
