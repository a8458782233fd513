"""Listings of images without their labels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from vitkiln.data.sources.archives import COMPRESSED, compressed_tar_error
from vitkiln.data.sources.entries import FILE, NO_CLASS, Entry, Listing, Scan
from vitkiln.data.sources.folder import list_without_labels
from vitkiln.data.sources.index import stored_name
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.packed import DESCRIPTION
from vitkiln.data.sources.tables.reader import table_listing
from vitkiln.data.sources.tables.table import TEXT_SUFFIXES


def unlabelled_listing(paths: Sequence[Path], finder: Finder) -> Listing:
    """Return a listing of every image below `paths`, whatever their layout. The finder's target reads no labels."""
    first = paths[0]
    if (first / DESCRIPTION).exists() or first.name.lower().endswith(TEXT_SUFFIXES):
        return without_classes(finder.as_split(first, "train"), finder)  # Only its own reader knows its images.
    if first.name.lower().endswith(COMPRESSED):
        raise compressed_tar_error(first)
    return Listing("unlabelled", Path(os.path.commonpath(paths)), partial(list_without_labels, paths), str(paths))


def without_classes(listing: Listing, finder: Finder) -> Listing:
    """Return a listing of the same images without their labels. The finder's target reads none."""

    def entries(scan: Scan) -> Iterator[Entry]:
        for entry in listing.entries(scan):
            # In an archive, a name is only unique within its class.
            group = entry.hint if isinstance(entry.label, list) else stored_name(entry.label)
            name = entry.name if entry.kind == FILE or group == NO_CLASS else f"{group}/{entry.name}"
            yield entry._replace(label=NO_CLASS, name=name, hint=None)

    if listing.table:
        return table_listing(replace(listing.table, target=finder.target))
    return replace(listing, entries=entries, detail=f"{listing.detail} unlabelled")
