"""Local WebDataset shards: `<key>.jpg` with `<key>.cls`, `<key>.json` or `<key>.txt`."""

import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from vitkiln.data.sources.entries import (
    NO_CLASS,
    PARTIAL,
    SPAN,
    SPLIT_NAMES,
    SPLIT_WORDS,
    DetectedSchema,
    Entry,
    NoLabels,
    Scan,
    hint_of,
    is_image,
    words_of,
)
from vitkiln.data.sources.labels import LabelFile, LabelReader, Written, table_class_names
from vitkiln.data.sources.tables.columns import LABEL_TITLES
from vitkiln.data.sources.tables.formats import as_cell, parse_json
from vitkiln.data.sources.tables.groups import MAY_BE_GROUPS, NO_GROUP, group_columns, group_key
from vitkiln.data.sources.tar import Member, open_tar, read_at, read_members

_LONGEST_TEXT = 1 << 16
_LABELS_INSPECTED = 100
_SHARD_NAME = re.compile(r"(?P<prefix>(?:.*?[-_.])??(?:shard)?)(?P<number>\d+)(?:-of-(?P<total>\d+))?", re.IGNORECASE)
_SIDECARS = ("cls", "txt", "json")


@dataclass(frozen=True)
class Shards:
    paths: list[Path]
    split: str
    captions: bool  # Whether a `.txt` is a caption. Otherwise it is the class of an image that has no other label.
    label_field: str  # In a `.json`. If empty, any of the usual names.
    class_names: Path | None
    target: LabelReader
    tag_separator: str
    group_field: str = ""
    earlier: DetectedSchema = field(default_factory=dict, repr=False)
    is_series: bool = True  # False for a single shard that was asked for by its name.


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


def are_shards(tars: list[Path]) -> bool:
    """As opposed to a tar for each class, which may be numbered too, but not as shards are."""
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
    names = table_class_names(shards.class_names, scan) if shards.class_names else None
    file = LabelFile(shards.paths[0].parent, scan, [], shards.tag_separator, names, shards.earlier, is_shards=True)
    first_labels, count = [], 0
    for count, (_, entry, label) in enumerate(shards.target.read(_written_labels(shards, file), file), 1):
        if count <= _LABELS_INSPECTED:
            first_labels.append("".join(map(str, label)))
            _refuse_captions(first_labels, entry.container)
        name = names.get(label) if names and isinstance(label, str) else None
        yield entry._replace(label=label, hint=name or entry.hint)
    if shards.is_series:
        _doubt_missing_shards(shards.paths, shards.split, count, scan)


def _written_labels(shards: Shards, labels: LabelFile) -> Iterator[tuple[str, Entry, Written]]:
    group_field = shards.group_field
    for shard in shards.paths:
        with open_tar(shard) as file:
            for image, sidecars in _samples(list(read_members(shard, labels.scan)), labels.scan):
                where, caption = f"{'/'.join(image.parts)} in {shard}", None
                written = _written_label(file, where, sidecars, shards, labels)
                if written is None or (written == "" and not shards.target.allows_blanks):
                    raise NoLabels(
                        f"{where} has no label: write its class into {_key(image)[0]}.cls, or name the field of its "
                        ".json in DATA.TABLE.LABEL_COLUMN. If each tar is one class, set DATA.LAYOUT to folder."
                    )
                if shards.captions:
                    text = sidecars.get("txt")
                    caption = (text.offset, min(text.size, _LONGEST_TEXT)) if text else (0, 0)
                entry = Entry(NO_CLASS, image.parts[-1], str(shard), SPAN, *image[1:], hint_of(image.parts), caption)
                group_field = group_field or _likeliest_group_field(_json_of(file, where, sidecars), labels)
                if group_field.lower() != "none":
                    group = _group_of(_json_of(file, where, sidecars), group_field, labels.scan)
                    entry = entry._replace(split_group=group)
                yield where, entry, written


def _json_of(file: BinaryIO, where: str, sidecars: dict[str, Member]) -> dict[str, Any]:
    record = (
        parse_json(_read_text(file, sidecars["json"], 1 << 24), f"The .json of {where}") if "json" in sidecars else {}
    )
    return record if isinstance(record, dict) else {}


def _likeliest_group_field(record: dict[str, Any], labels: LabelFile) -> str:
    names = [name for name in record if name.lower() not in map(str.lower, labels.titles)]
    if fields := [names[column] for column in group_columns(names, range(len(names)))]:
        labels.scan.found[MAY_BE_GROUPS] = fields
    return fields[0] if fields else "none"


def _group_of(record: dict[str, Any], field: str, scan: Scan) -> int:
    for name, value in record.items():
        if name.lower() == field.lower():
            scan.found["group column"] = name
            return group_key(str(as_cell(value)))
    return NO_GROUP


def _written_label(
    file: BinaryIO, where: str, sidecars: dict[str, Member], shards: Shards, labels: LabelFile
) -> Written | None:
    if "cls" in sidecars and not (shards.label_field and "json" in sidecars):
        return _read_text(file, sidecars["cls"])
    written = _fields(_json_of(file, where, sidecars), shards.label_field, labels)
    if written is not None or (shards.label_field and "json" in sidecars):
        return written
    if "txt" in sidecars:
        return NO_CLASS if shards.captions else _read_text(file, sidecars["txt"])
    return None


def _fields(record: dict[str, Any], wanted: str, labels: LabelFile) -> Written | None:
    """`wanted` names one field, or several with commas between them, which are then like a table's columns."""
    fields = {name.lower(): value for name, value in record.items()}
    usual = [name for name in LABEL_TITLES if name in fields][:1]
    titles = usual if not wanted else [wanted] if wanted.lower() in fields else list(map(str.strip, wanted.split(",")))
    if not any(title.lower() in fields for title in titles):
        return None
    labels.titles, values = titles, [fields.get(title.lower()) for title in titles]
    return as_cell(values[0]) if len(values) == 1 else tuple(str(as_cell(value)) for value in values)


def _doubt_missing_shards(paths: Sequence[Path], split: str, images: int, scan: Scan) -> None:
    """By the gaps in their numbers, and by the `_info.json` of timm's and Hugging Face's sets."""
    names = [name for path in paths if (name := _SHARD_NAME.fullmatch(path.stem))]
    if len(names) == len(paths) and len({name["prefix"] for name in names}) == 1:
        numbers = [int(name["number"]) for name in names]
        # Shards that are not named for their split may go on counting where another split's end.
        first = 0 if min(numbers) > 1 and words_of(names[0]["prefix"]) & SPLIT_WORDS else min(numbers)
        expected = int(names[0]["total"] or 0) or max(numbers) + 1 - first
        if expected > len(numbers):
            scan.doubt(
                PARTIAL,
                f"{paths[0].parent} has {len(numbers)} {split} shards, but their numbers say {expected}. Restore the "
                "others.",
            )
    for info in (folder / "_info.json" for folder in paths[0].parents[:2]):
        scan.watch(info)
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration):
            splits = json.loads(info.read_bytes())["splits"]
            declared = next(splits[name] for name in SPLIT_NAMES[split] if name in splits)["num_samples"]
            if declared > images:
                scan.doubt(
                    PARTIAL, f"The {split} shards hold {images} images, but {info} says {declared}. Restore the others."
                )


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
                scan.skip(f"{_short_key(member.parts[-1])}.{suffix}" if "." in member.parts[-1] else member.parts[-1])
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
    return read_at(shard, member.offset, min(member.size, limit)).decode("utf-8-sig", "replace").strip()


def _refuse_captions(labels: list[str], shard: str) -> None:
    """Labels that are nearly all different, and sentences of four words or more, are captions."""
    if sum(label.count(" ") > 2 for label in set(labels)) > 0.9 * _LABELS_INSPECTED:
        raise NoLabels(f"The .txt files in {shard} are captions. Set TEXT.ENABLED, or add .cls files.")
