"""WebDataset shards: `<key>.jpg` with `<key>.cls`, `<key>.json` or `<key>.txt`."""

import itertools
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from vitkiln.data.sources.archives import Extent, Member, read_at, read_members
from vitkiln.data.sources.entries import (
    NO_CLASS,
    PARTIAL,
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
from vitkiln.data.sources.labels import (
    MAY_BE_GROUPS,
    NO_GROUP,
    LabelFile,
    LabelReader,
    Written,
    group_key,
    table_class_names,
)
from vitkiln.data.sources.tables.columns import LABEL_TITLES, group_columns
from vitkiln.data.sources.tables.formats import as_cell, parse_json
from vitkiln.utils.storage.places import storage_of

ALL_MEMBERS = 1_000_000  # No shard has more.
_LONGEST_TEXT, _LONGEST_JSON = 1 << 16, 1 << 24
_LABELS_INSPECTED = 100
_SHARD_NAME = re.compile(r"(?P<prefix>(?:.*?[-_.])??(?:shard)?)(?P<number>\d+)(?:-of-(?P<total>\d+))?", re.IGNORECASE)
_SIDECARS = ("cls", "txt", "json")

Sidecars = dict[str, Extent]  # An image's other files, by their suffix.


@dataclass(frozen=True)
class Shards:
    """A split's shards, and how to read their labels."""

    paths: list[Path]
    split: str
    captions: bool  # Whether a `.txt` is a caption. Otherwise it is the class of an image that has no other label.
    label_field: str  # In a `.json`. If empty, any of the usual names.
    class_names: Path | None
    target: LabelReader
    tag_separator: str
    group_field: str = ""
    saved_schema: DetectedSchema = field(default_factory=dict, repr=False)
    is_series: bool = True  # False for a single shard that was asked for by its name.


def _key_and_suffix(name: str) -> tuple[str, str]:
    key, _, suffix = name.rpartition(".")
    return key, suffix.lower()


def _short_key(name: str) -> str:
    """Cut a name at its first dot, as WebDataset does to pair `0.input.jpg` with `0.output.cls`."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def label_suffix(tar: Path, members: int = 64) -> str | None:
    """Return `cls`, `txt` or `json`, if the images among the tar's first `members` have such files."""
    names = [name for name, _ in itertools.islice(read_members(tar, Scan()), members)]
    files = set(map(_key_and_suffix, names))
    images = [_key_and_suffix(name)[0] for name in names if is_image(name)]
    if {_short_key(key) for key, suffix in files if suffix == "cls"} & set(map(_short_key, images)):
        return "cls"
    for suffix in ("txt", "json"):
        if sum((key, suffix) in files for key in images) > len(images) / 2:
            return suffix
    return None


def _numbered_names(tars: Sequence[Path]) -> list[re.Match[str]]:
    """Return the parts of each tar's name, if all are one prefix and a number."""
    names = [name for tar in tars if (name := _SHARD_NAME.fullmatch(tar.stem))]
    return names if len(names) == len(tars) and len({name["prefix"] for name in names}) == 1 else []


def are_shards(tars: list[Path]) -> bool:
    """Return whether the tars are shards. A tar for each class may be numbered too, but not as shards are."""
    if not (names := _numbered_names(tars)):
        return label_suffix(tars[0], ALL_MEMBERS) in ("cls", "txt")
    is_padded = re.fullmatch(r"0\d{3,}", names[0]["number"])
    has_usual_prefix = words_of(names[0]["prefix"]) & {"shard", "part", "data", *SPLIT_WORDS}
    return bool(is_padded or has_usual_prefix or label_suffix(tars[0], ALL_MEMBERS))


def list_shards(shards: Shards, scan: Scan) -> Iterator[Entry]:
    names = table_class_names(shards.class_names, scan) if shards.class_names else None
    file = LabelFile(shards.paths[0].parent, scan, [], shards.tag_separator, names, shards.saved_schema, is_shards=True)
    first_labels, count = set(), 0
    for count, (_, entry, label) in enumerate(shards.target.read(_written_labels(shards, file), file), 1):
        if count <= _LABELS_INSPECTED:
            first_labels.add("".join(map(str, label)))
            # Labels that are nearly all different, and sentences of four words or more, are captions.
            if sum(text.count(" ") > 2 for text in first_labels) > 0.9 * _LABELS_INSPECTED:
                raise NoLabels(
                    f"The .txt files in {entry.container} are captions. Set TEXT.ENABLED, or add .cls files."
                )
        name = names.get(label) if names and isinstance(label, str) else None
        yield entry._replace(label=label, hint=name or entry.hint)
    if shards.is_series:
        _doubt_missing_shards(shards.paths, shards.split, count, scan)


def _written_labels(shards: Shards, labels: LabelFile) -> Iterator[tuple[str, Entry, Written]]:
    """Yield each image's place for messages, its entry, and its label as the shard has it."""
    group_field = shards.group_field
    for shard in shards.paths:
        with storage_of(shard).open(shard) as file:
            for name, extent, sidecars in _samples(list(read_members(shard, labels.scan)), labels.scan):
                where, record = f"{name} in {shard}", {}
                has_groups = group_field.lower() != "none"
                if "json" in sidecars and (has_groups or shards.label_field or "cls" not in sidecars):
                    parsed = parse_json(_read_text(file, sidecars["json"], _LONGEST_JSON), f"The .json of {where}")
                    record = parsed if isinstance(parsed, dict) else {}
                written = _written_label(file, sidecars, record, shards, labels)
                if written is None or (written == "" and not shards.target.allows_blanks):
                    raise NoLabels(
                        f"{where} has no label: write its class into {_key_and_suffix(name)[0]}.cls, or name the field "
                        "of its .json in DATA.TABLE.LABEL_COLUMN. If each tar is one class, set DATA.LAYOUT to folder."
                    )
                caption = None
                if shards.captions:
                    text = sidecars.get("txt")
                    caption = (text.offset, min(text.size, _LONGEST_TEXT)) if text else (0, 0)
                group_field = group_field or _likeliest_group_field(record, labels)
                group = _group_of(record, group_field, labels.scan) if group_field.lower() != "none" else NO_GROUP
                parts = name.split("/")
                yield where, Entry(NO_CLASS, parts[-1], *extent, hint_of(parts), caption, group), written


def _samples(members: list[Member], scan: Scan) -> Iterator[tuple[str, Extent, Sidecars]]:
    """Yield each image with its sidecars. If a key comes more than once, its files are paired in order."""
    files: dict[tuple[str, str], deque[Extent]] = defaultdict(deque)
    for name, extent in members:
        files[_key_and_suffix(name)].append(extent)
    image_keys = {key for key, suffix in files if is_image(f".{suffix}")}
    labelled = {_short_key(key) for key, suffix in files if suffix in _SIDECARS}
    # Names may have dots, so only the sidecars that no image's whole key claims go by their short keys.
    unclaimed: dict[str, Sidecars] = defaultdict(dict)
    for (key, suffix), extents in files.items():
        if suffix in _SIDECARS and key not in image_keys:
            unclaimed[_short_key(key)][suffix] = extents[0]
    for name, extent in members:
        key, suffix = _key_and_suffix(name)
        if not is_image(name):
            if suffix not in _SIDECARS:
                scan.skip(_short_key(os.path.basename(name)) + os.path.splitext(name)[1].lower())
        elif sidecars := {kind: files[key, kind].popleft() for kind in _SIDECARS if files.get((key, kind))}:
            yield name, extent, sidecars
        elif (short := _short_key(key)) != key and short in labelled and short in image_keys:
            scan.skip(name)  # A second image of a sample, such as its mask.
        else:
            yield name, extent, unclaimed.pop(short, {})


def _written_label(
    file: BinaryIO, sidecars: Sidecars, record: dict[str, Any], shards: Shards, labels: LabelFile
) -> Written | None:
    """Return the first of: the field that the user named, the `.cls`, a field with a usual name, and the `.txt`."""
    if shards.label_field and "json" in sidecars:
        return _fields(record, shards.label_field, labels)
    if "cls" in sidecars:
        return _read_text(file, sidecars["cls"])
    written = _fields(record, "", labels)
    if written is None and "txt" in sidecars:
        return NO_CLASS if shards.captions else _read_text(file, sidecars["txt"])
    return written


def _fields(record: dict[str, Any], wanted: str, labels: LabelFile) -> Written | None:
    """Return the `wanted` field, or several with commas between their names, which are then like a table's columns."""
    fields = {name.lower(): value for name, value in record.items()}
    if not wanted:
        titles = [name for name in LABEL_TITLES if name in fields][:1]
    else:
        titles = [wanted] if wanted.lower() in fields else [title.strip() for title in wanted.split(",")]
    if not any(title.lower() in fields for title in titles):
        return None
    labels.titles = titles
    cells = [as_cell(fields.get(title.lower())) for title in titles]
    return cells[0] if len(cells) == 1 else tuple(map(str, cells))


def _likeliest_group_field(record: dict[str, Any], labels: LabelFile) -> str:
    names = [name for name in record if name.lower() not in map(str.lower, labels.titles)]
    if fields := [names[column] for column in group_columns(names, range(len(names)))]:
        labels.scan.schema[MAY_BE_GROUPS] = fields
    return fields[0] if fields else "none"


def _group_of(record: dict[str, Any], field: str, scan: Scan) -> int:
    for name, value in record.items():
        if name.lower() == field.lower():
            scan.schema["group column"] = name
            return group_key(str(as_cell(value)))
    return NO_GROUP


def _read_text(shard: BinaryIO, extent: Extent, limit: int = _LONGEST_TEXT) -> str:
    return read_at(shard, extent.offset, min(extent.size, limit)).decode("utf-8-sig", "replace").strip()


def _doubt_missing_shards(paths: Sequence[Path], split: str, images: int, scan: Scan) -> None:
    """Look for gaps in the shards' numbers, and at the `_info.json` of timm's and Hugging Face's sets."""
    if names := _numbered_names(paths):
        numbers = [int(name["number"]) for name in names]
        # Shards that are not named for their split may go on counting where another split's end.
        first = 0 if min(numbers) > 1 and words_of(names[0]["prefix"]) & SPLIT_WORDS else min(numbers)
        expected = int(names[0]["total"] or 0) or max(numbers) + 1 - first
        if expected > len(numbers):
            fact = f"{paths[0].parent} has {len(numbers)} {split} shards, but their numbers say {expected}"
            scan.doubt(PARTIAL, f"{fact}. Restore the others.")
    for info in (folder / "_info.json" for folder in paths[0].parents[:2]):
        scan.watch(info)
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, StopIteration):
            splits = json.loads(info.read_bytes())["splits"]
            declared = next(splits[name] for name in SPLIT_NAMES[split] if name in splits)["num_samples"]
            if declared > images:
                fact = f"The {split} shards hold {images} images, but {info} says {declared}"
                scan.doubt(PARTIAL, f"{fact}. Restore the others.")
