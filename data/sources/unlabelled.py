"""Every image below some paths, in folders, tars and zips at any depth, without a class."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vitkiln.data.sources.entries import FILE, NO_CLASS, SPAN, Entry, Listing, Scan, is_image, walk
from vitkiln.data.sources.index import stored_name
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.packed import DESCRIPTION
from vitkiln.data.sources.tables.reader import table_listing
from vitkiln.data.sources.tables.table import TEXT_SUFFIXES
from vitkiln.data.sources.tar import COMPRESSED, compressed_tar, members, open_tar, read_members
from vitkiln.data.sources.zip import directory

_ARCHIVES = (".tar", ".zip")


def unlabelled_listing(paths: Sequence[Path], finder: Finder) -> Listing:
    first = paths[0]
    if (first / DESCRIPTION).exists() or first.name.lower().endswith(TEXT_SUFFIXES):
        return without_classes(finder.as_split(first, "train"), finder)  # Only its own reader knows its images.
    if first.name.lower().endswith(COMPRESSED):
        raise compressed_tar(first)
    origin = Path(os.path.commonpath(paths))
    return Listing("unlabelled", origin, partial(_list_all, paths), str(paths))


def holds_images(name: str) -> bool:
    return is_image(name) or name.lower().endswith(_ARCHIVES)


def without_classes(listing: Listing, finder: Finder) -> Listing:
    """The finder's target reads no labels."""
    if listing.table:
        return table_listing(replace(listing.table, target=finder.target))
    return replace(listing, entries=partial(_without_classes, listing), detail=f"{listing.detail} unlabelled")


def _without_classes(listing: Listing, scan: Scan) -> Iterator[Entry]:
    for entry in listing.entries(scan):
        # In an archive, a name is only unique within its class.
        group = entry.hint if isinstance(entry.label, list) else stored_name(entry.label)
        name = entry.name if entry.kind == FILE or group == NO_CLASS else f"{group}/{entry.name}"
        yield entry._replace(label=NO_CLASS, name=name, hint=None)


def _list_all(paths: Sequence[Path], scan: Scan) -> Iterator[Entry]:
    """An image's name is its whole path below the origin, so that names are unique and the data can move."""
    if len(paths) == 1 and paths[0].is_dir():
        home, names = str(paths[0]), walk(str(paths[0]), scan, holds_images)
    else:
        home = os.path.commonpath([path.parent for path in paths])
        tops = {path: str(path.relative_to(home)) for path in paths}
        names = (
            name
            for path, top in tops.items()
            for name in (walk(str(path), scan, holds_images, f"{top}/") if path.is_dir() else [top])
        )
    for name in names:
        if is_image(name):
            yield Entry(NO_CLASS, name, home)
        elif len(paths) > 1 or not Path(home, name).with_suffix("").is_dir() or not paths[0].is_dir():
            yield from _in_archive(Path(home, name), name, scan)
        else:
            scan.skip(name)  # It has been unpacked beside itself.


def _in_archive(path: Path, prefix: str, scan: Scan) -> Iterator[Entry]:
    read = directory if path.suffix.lower() == ".zip" else _tar_members
    for member, place in read(path, scan).items():
        if is_image(member):
            yield Entry(NO_CLASS, f"{prefix}/{member}", str(path), *place)
        else:
            scan.skip(member)


def _tar_members(path: Path, scan: Scan) -> dict[str, tuple[int, int, int]]:
    """Those of the tars inside it too, as in ImageNet's download."""
    found = {}
    with open_tar(path) as file:
        for parts, offset, size in read_members(path, scan):
            name = "/".join(parts)
            if name.lower().endswith(".tar"):
                for inner in members(file, f"{name} in {path}", offset, size):
                    found["/".join([name, *inner.parts])] = (SPAN, inner.offset, inner.size)
            else:
                found[name] = (SPAN, offset, size)
    return found
