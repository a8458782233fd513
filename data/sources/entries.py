"""What a layout produces: an entry for each image, and the rules for names and folders that all layouts share."""

import logging
import os
import re
import shlex
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.log import log

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".ppm", ".pgm", ".gif",
                  ".avif")  # fmt: skip
_UNREADABLE_IMAGE_SUFFIXES = (".heic", ".heif", ".hif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf",
                              ".exr", ".tga", ".psd", ".svg", ".dcm", ".pbm", ".pnm")  # fmt: skip
ARCHIVE_SUFFIXES = (".tar", ".zip")
SPLIT_NAMES = {"train": ("train", "training"), "val": ("val", "validation", "valid"), "test": ("test", "testing")}
SPLIT_WORDS = {name for names in SPLIT_NAMES.values() for name in names}
IMAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages"}  # In the names of folders that are no class.
WNID = re.compile(r"n\d{8}")

NO_CLASS = "(no class)"  # Of an image that has only a caption, or is read without its label.
UNSURE = "\x1e"  # Before the name of a tag that counts neither as present nor as absent.
PARTIAL = "partial"  # The name of a doubt about a split that lacks images. `DATA.ALLOW` adds the split's name.
PARQUET_ADVICE = "Parquet files are not read in place. Convert them once: vitkiln pack --data-path FOLDER --to PACKED"

# How an image lies in its container. A MAPPED one is a span that is memory-mapped instead of read.
FILE, SPAN, ZIP_STORED, ZIP_DEFLATED, MAPPED = range(5)

# What a layout says of an image: its class's name, its tags in sorted order, or its numbers.
Listed = str | tuple[str, ...] | list[float]
# What had to be worked out to read a split, such as its table and columns. A run keeps this, to read it the same way.
DetectedSchema = dict[str, Any]


class NoLabels(DataError):
    """The images may be fine, but they have no labels or no validation split. Distillation can do without both."""


class NoValidationSplit(NoLabels):
    pass


class NoTestSplit(DataError):
    pass


class WrongLevel(DataError):
    """The folders that would be the classes are splits."""


def no_label_error(image: str) -> NoLabels:
    return NoLabels(
        f"{image} has no label. Put each image in a folder named for its class, name a table of paths and labels in "
        "DATA.TABLE.TRAIN or DATA.TABLE.VAL, or put ImageNet's devkit or LOC_val_solution.csv beside the split."
    )


class Doubt(NamedTuple):
    """A sign that data is not read as its owner means it. It stops a new run."""

    name: str  # For `DATA.ALLOW`. Empty if the message offers a key that settles the matter.
    message: str


class Entry(NamedTuple):
    """One image. A FILE is `name` in the folder `container`. Other kinds are `size` bytes of the file `container`."""

    label: Listed
    name: str
    container: str
    kind: int = FILE
    offset: int = 0
    size: int = 0
    # Set only if the label comes from a file, where a class may be a bare number: the name that the path suggests.
    hint: str | None = None
    caption: tuple[int, int] | None = None  # Its offset and size in the container.
    split_group: int = 0  # The `group_key` of its patient or the like, if the layout has one.


@dataclass
class Scan:
    """What a layout notes while it lists a split, besides the entries. It is cached with the index."""

    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    skipped: dict[str, int] = field(default_factory=dict)  # The number of files, by their extension.
    unreadable: list[str] = field(default_factory=list)  # The skipped images, until `open_source` has checked them.
    notes: list[tuple[int, str]] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    schema: DetectedSchema = field(default_factory=dict)

    def note(self, message: str, level: int = logging.WARNING) -> None:
        """Log a message each time that the index is opened."""
        self.notes.append((level, message))

    def doubt(self, name: str, message: str) -> None:
        self.doubts.append(Doubt(name, message))

    def watch(self, path: str | Path) -> None:
        """Rebuild the index whenever this folder or file has changed. Call it before reading that."""
        self.stamps[str(path)] = stamp_of(path)

    def skip(self, path: str, has_class: bool = True) -> None:
        """Count a file that is passed over because it is no image that we can read."""
        suffix = os.path.splitext(path)[1].lower()[:16] or "without extension"
        self.skipped[suffix] = self.skipped.get(suffix, 0) + 1
        if has_class and is_unreadable_image(path):
            self.unreadable.append(path)


@dataclass(frozen=True)
class Listing:
    """A split whose layout has been recognised. Its images are only listed, by `entries`, if no index is cached."""

    layout: str
    origin: Path
    entries: Callable[[Scan], Iterator[Entry]]
    detail: str = ""  # Whatever else the entries depend on. It is part of the index's cache key.
    packed: dict[str, Any] | None = None  # What `pack` recorded, such as the class list.
    table: Any = None  # The `Table`, if the labels come from one.
    saved_schema: DetectedSchema | None = None  # How an earlier run read the split, if its entries follow that.


def describe_skipped(skipped: Mapping[str, int]) -> str:
    """Return the counts by extension, with advice on the files that could be converted."""
    images = list(filter(is_unreadable_image, skipped))
    shown = sorted(skipped, key=lambda suffix: (suffix not in images, -skipped[suffix]))[:10]
    text = f"Skipped {sum(skipped.values())} files: {', '.join(f'{skipped[suffix]} {suffix}' for suffix in shown)}."
    if images:
        text += (
            f" The {' and '.join(images)} files are images in a format that vitkiln cannot read. Convert them to JPEG "
            f"or PNG, for example with ImageMagick: find . -iname '*{images[0]}' -exec mogrify -format jpg {{}} +"
        )
    if ".parquet" in skipped:
        text += f" {PARQUET_ADVICE}"
    return text


def report_skipped(origin: str | Path, skipped: Mapping[str, int]) -> None:
    """Log the files that were skipped, as a warning if some are images."""
    if skipped:
        level = logging.WARNING if any(map(is_unreadable_image, skipped)) else logging.INFO
        log.log(level, f"{origin}: {describe_skipped(skipped)}")


def visible(folder: str | Path) -> list[os.DirEntry[str]]:
    """Return what is in a folder and not hidden, sorted by name."""
    with os.scandir(folder) as entries:
        return sorted((entry for entry in entries if not is_hidden(entry.name)), key=lambda entry: entry.name)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_unreadable_image(name: str) -> bool:
    return name.lower().endswith(_UNREADABLE_IMAGE_SUFFIXES)


def holds_images(name: str) -> bool:
    return is_image(name) or name.lower().endswith(ARCHIVE_SUFFIXES)


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def words_of(name: str) -> set[str]:
    """Return a name's words in lower case. `trainLabels_2018` has train and labels."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def canonical(name: str) -> str:
    """Return one spelling for a name, whatever the locale that read it. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", name.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape"))


def name_bytes(name: str) -> bytes:
    """Encode a name as the file system does or, if it has letters that the locale lacks, as UTF-8."""
    if name.isascii():  # Much faster, and this runs for every image that is indexed.
        return name.encode()
    try:
        return os.fsencode(name)
    except UnicodeEncodeError:
        return name.encode("utf-8", "surrogateescape")


def path_parts(member: str) -> list[str]:
    """Return the folders and the file name of a path in an archive or a list, or nothing if any of them is hidden."""
    parts = [part for part in member.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    return [] if any(map(is_hidden, parts)) else parts


def hint_of(parts: list[str]) -> str:
    """Return the class that a path suggests: a wnid at the start of its name, or else its folder."""
    if wnid := WNID.match(parts[-1]):
        return wnid[0]
    return parts[-2] if len(parts) > 1 else ""


def as_opts(*words: object) -> str:
    """Return an `--opts` for advice. The words may come from a user's file, so they are quoted."""
    return f"--opts {shlex.join(map(str, words))}"


def some_of(names: Sequence[str], most: int = 5) -> str:
    """Join the first names for a message, and say how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def walk(
    folder: str,
    scan: Scan,
    wanted: Callable[[str], bool] = is_image,
    prefix: str = "",
    ancestors: frozenset[str] = frozenset(),
) -> Iterator[str]:
    """Yield the path of each `wanted` file below `folder`, relative to it. Links are followed."""
    real = os.path.realpath(folder)
    if real in ancestors:
        raise DataError(f"{folder} links back to {real}, which holds it. Remove the link.")
    scan.watch(folder)
    for entry in visible(folder):
        if entry.is_dir():
            yield from walk(entry.path, scan, wanted, f"{prefix}{entry.name}/", ancestors | {real})
        elif wanted(entry.name):
            yield prefix + entry.name
        else:
            refuse_broken_link(entry)
            scan.skip(entry.path)


def refuse_broken_link(entry: os.DirEntry[str]) -> None:
    """Refuse a link to nothing. It may be a class on a disk that is not mounted, and later classes would shift."""
    if entry.is_symlink() and not os.path.exists(entry.path):
        raise DataError(f"{entry.path} links to {os.readlink(entry.path)}, which is not there. Mend or remove it.")
