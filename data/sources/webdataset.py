"""Local WebDataset shards: `<key>.jpg` with `<key>.cls`, `<key>.json` or `<key>.txt`."""

import itertools
import json
import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from vitkiln.utils.errors import DataError

from ..reading_rules import ReadingRules
from .entries import (
    NO_CLASS,
    SPAN,
    SPLIT_NAMES,
    SPLIT_WORDS,
    TAG,
    TAG_SEPARATORS,
    Entry,
    NoLabels,
    Scan,
    hint_of,
    is_image,
    tag_set,
    words_of,
)
from .tables.columns import LABEL_TITLES
from .tables.formats import as_cell, parse_json
from .tables.labels import ONE_HOT, clean_label, note_odd_labels, table_class_names
from .tables.tags import named_separator, split_tags
from .tar import Member, read_members

_LONGEST_TEXT = 1 << 16
_LABELS_INSPECTED = 100
_SHARD_NAME = re.compile(r"(?P<prefix>(?:.*[-_.])?(?:shard)?)(?P<number>\d+)(?:-of-(?P<total>\d+))?", re.IGNORECASE)
_SIDECARS = ("cls", "txt", "json")


@dataclass(frozen=True)
class Shards:
    paths: list[Path]
    split: str
    captions: bool  # Whether a `.txt` is a caption. Otherwise it is the class of an image that has no other label.
    label_field: str  # In a `.json`. If empty, any of the usual names.
    class_names: Path | None
    multi_label: bool
    tag_separator: str
    rules: ReadingRules


def _key(member: Member) -> tuple[str, str]:
    key, _, suffix = "/".join(member.parts).rpartition(".")
    return key, suffix.lower()


def label_suffix(path: Path, members: int = 64) -> str | None:
    """`cls`, `txt` or `json`, if the images among the tar's first `members` have such files."""
    first = list(itertools.islice(read_members(path, Scan()), members))
    keys = {_key(member) for member in first}
    images = [_key(member)[0] for member in first if is_image(member.parts[-1])]
    if not set(map(_short_key, images)).isdisjoint(_short_key(key) for key, suffix in keys if suffix == "cls"):
        return "cls"
    return next(
        (kind for kind in ("txt", "json") if sum((key, kind) in keys for key in images) > len(images) / 2), None
    )


def are_shards(tars: list[Path], rules: ReadingRules) -> bool:
    """As opposed to a tar for each class, which may be numbered too, but not as shards are."""
    if not rules.finds_tables:
        return label_suffix(tars[0]) in ("cls", "txt")
    names = [_SHARD_NAME.fullmatch(path.stem) for path in tars]
    is_series = all(names) and len({name["prefix"] for name in names if name}) == 1
    suffix = label_suffix(tars[0], 1_000_000)
    if names[0] and is_series:
        prefix = words_of(names[0]["prefix"])
        return bool(
            suffix or re.fullmatch(r"0\d{3,}", names[0]["number"]) or prefix & {"shard", "part", "data", *SPLIT_WORDS}
        )
    return suffix in ("cls", "txt")


def list_shards(shards: Shards, scan: Scan) -> Iterator[Entry]:
    first_labels: list[str] = []
    labels = Counter[str]()
    names = table_class_names(shards.class_names, scan) if shards.class_names else {}
    for shard in shards.paths:
        with open(shard, "rb") as file:
            for image, sidecars in _samples(list(read_members(shard, scan)), scan):
                label = _label(file, image, sidecars, shards)
                labels[label] += 1
                if len(first_labels) < _LABELS_INSPECTED:
                    first_labels.append(label)
                    _refuse_captions(first_labels, shard)
                caption = None
                if shards.captions:
                    text = sidecars.get("txt")
                    caption = (text.offset, min(text.size, _LONGEST_TEXT)) if text else (0, 0)
                yield Entry(
                    label,
                    image.parts[-1],
                    str(shard),
                    SPAN,
                    *image[1:],
                    names.get(label) or hint_of(image.parts),
                    caption,
                )
    note_odd_labels(() if shards.multi_label else labels, shards.paths[0].parent, scan)
    note_missing_shards(shards.paths, shards.split, labels.total(), scan)


def _label(file: BinaryIO, image: Member, sidecars: dict[str, Member], shards: Shards) -> str:
    where, label = f"{'/'.join(image.parts)} in {file.name}", None
    if "cls" in sidecars and not (shards.label_field and "json" in sidecars):
        label = _read_text(file, sidecars["cls"])
    elif "json" in sidecars and shards.rules.cleans_labels:
        label = _field(parse_json(_read_text(file, sidecars["json"], 1 << 24), f"The .json of {where}"), shards, where)
    if label is None and "txt" in sidecars:
        label = NO_CLASS if shards.captions else _read_text(file, sidecars["txt"])
    if shards.multi_label and label is not None:
        if label.startswith(TAG):
            return label
        separators = named_separator(shards.tag_separator) if shards.tag_separator else TAG_SEPARATORS
        return tag_set(filter(None, split_tags(label, separators)))
    if not label:
        raise NoLabels(
            f"{where} has no label: write its class into {_key(image)[0]}.cls, or name the field of its .json in "
            "DATA.TABLE.LABEL_COLUMN. If each tar is one class, set DATA.LAYOUT to folder."
        )
    try:
        return clean_label(label) if shards.rules.cleans_labels else label
    except ValueError as problem:
        raise DataError(f"{where}: {problem}.") from None


def _field(record: Any, shards: Shards, where: str) -> str | None:
    fields = {name.lower(): value for name, value in record.items()} if isinstance(record, dict) else {}
    name = next(
        (name for name in ([shards.label_field.lower()] if shards.label_field else LABEL_TITLES) if name in fields),
        None,
    )
    if name is None:
        return "" if shards.label_field and not shards.multi_label else None
    if shards.multi_label and isinstance(fields[name], list):
        tags = as_cell(fields[name])
        if len(set(tags)) < len(tags) and ONE_HOT.keys() >= set(tags):  # A 0 or 1 for each class.
            tags = [str(place) for place, flag in enumerate(tags) if ONE_HOT[flag]]
        return tag_set(tags)
    if isinstance(fields[name], list | dict):
        raise DataError(f"{where}: its {name} is {fields[name]!s:.80}, and not one label. See DATA.MULTI_LABEL.")
    return str(as_cell(fields[name]))


def note_missing_shards(paths: Sequence[Path], split: str, images: int, scan: Scan) -> None:
    """By the gaps in their numbers, and by the `_info.json` of timm's and Hugging Face's sets."""
    names = [name for path in paths if (name := _SHARD_NAME.fullmatch(path.stem))]
    if len(names) == len(paths) and len({name["prefix"] for name in names}) == 1:
        numbers = [int(name["number"]) for name in names]
        expected = int(names[0]["total"] or 0) or max(numbers) + (min(numbers) != 1)
        if expected > len(numbers):
            scan.note(f"{paths[0].parent} has {len(numbers)} {split} shards, but their numbers say {expected}.")
    for info in (folder / "_info.json" for folder in paths[0].parents[:2]):
        scan.watch(info)
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration):
            splits = json.loads(info.read_bytes())["splits"]
            declared = next(splits[name] for name in SPLIT_NAMES[split] if name in splits)["num_samples"]
            if declared != images:
                scan.note(f"The {split} shards hold {images} images, but {info} says {declared}.")


def _samples(members: list[Member], scan: Scan) -> Iterator[tuple[Member, dict[str, Member]]]:
    """Each image with its other files by suffix. If a key comes more than once, its files are paired in order."""
    by_key: dict[tuple[str, str], deque[Member]] = defaultdict(deque)
    for member in members:
        by_key[_key(member)].append(member)
    labelled = {_short_key(key) for key, suffix in by_key if suffix in _SIDECARS}
    plain_images = {key for key, suffix in by_key if is_image(f".{suffix}")}
    # WebDataset ends a key at its first dot, as in 0.input.jpg with 0.output.cls. But names may have dots too.
    by_short_key: dict[str, dict[str, Member]] = defaultdict(dict)
    for (key, suffix), (first, *_) in by_key.items():
        if suffix in _SIDECARS and key not in plain_images:
            by_short_key[_short_key(key)][suffix] = first
    for member in members:
        key, suffix = _key(member)
        if not is_image(member.parts[-1]):
            if suffix not in _SIDECARS:
                scan.skip(member.parts[-1])
        elif sidecars := {kind: by_key[key, kind].popleft() for kind in _SIDECARS if by_key.get((key, kind))}:
            yield member, sidecars
        elif key != _short_key(key) and _short_key(key) in labelled and _short_key(key) in plain_images:
            scan.skip(member.parts[-1])  # A second image of a sample, such as its mask.
        else:
            yield member, by_short_key.pop(_short_key(key), {})


def _short_key(key: str) -> str:
    folder, slash, name = key.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _read_text(shard: BinaryIO, member: Member, limit: int = _LONGEST_TEXT) -> str:
    return os.pread(shard.fileno(), min(member.size, limit), member.offset).decode("utf-8-sig", "replace").strip()


def _refuse_captions(labels: list[str], shard: Path) -> None:
    """Labels that are nearly all different, and sentences of four words or more, are captions."""
    if sum(label.count(" ") > 2 for label in set(labels)) > 0.9 * _LABELS_INSPECTED:
        raise NoLabels(f"The .txt files in {shard} are captions. Set TEXT.ENABLED, or add .cls files.")
