"""Recognising which layout a split has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vitkiln.data.sources.entries import (
    IMAGE_WORDS,
    PARQUET_ADVICE,
    SPLIT_NAMES,
    DetectedSchema,
    Listing,
    NoLabels,
    Scan,
    as_opts,
    is_image,
    unlabelled,
    visible,
)
from vitkiln.data.sources.folder import DEVKIT, SOLUTION, list_flat, list_folder, list_folders
from vitkiln.data.sources.labels import SPELLING, LabelReader
from vitkiln.data.sources.packed import BEGUN, DESCRIPTION, list_packed, read_description
from vitkiln.data.sources.split_names import KAGGLE_FOLDER, holds_classes, named_for, numbered_shards, split_parts
from vitkiln.data.sources.tables.finding import (
    only_one_with_labels,
    other_tables,
    table_at,
    tables_beside_images,
    tables_for,
)
from vitkiln.data.sources.tables.reader import columns_of, table_listing
from vitkiln.data.sources.tables.table import TABLE_SUFFIXES, Table, download_table, with_keys
from vitkiln.data.sources.tar import COMPRESSED, compressed_tar, list_tar, read_members
from vitkiln.data.sources.webdataset import Shards, are_shards, label_suffix, list_shards
from vitkiln.data.sources.zip import NAMES_FILE, list_mapped_zip, list_named_zips, list_zip
from vitkiln.utils.errors import DataError, indented


@dataclass(frozen=True)
class Finder:
    """Finds a split and recognises its layout. `layout` decides if several fit."""

    target: LabelReader
    layout: str = "auto"
    name_format: str = "{}.jpeg"
    captions: bool = False
    table_keys: Mapping[str, Any] = field(default_factory=dict)  # Those under `DATA.TABLE`.
    earlier: Mapping[str, DetectedSchema] = field(default_factory=dict)  # How an earlier run read each split.
    checks_tables: bool = True
    joins_lines: bool = True  # As in `Table`.

    @property
    def _seeks_tables(self) -> bool:
        return self.layout in ("auto", "list")

    def following(self, train: DetectedSchema) -> "Finder":
        """A finder that takes the other splits' labels to be spelt as training's, where they leave that open."""
        spelling = {name: train[name] for name in SPELLING if name in train}
        others = {split: self.earlier.get(split, {}) | spelling for split in ("val", "test")}
        return replace(self, earlier={**self.earlier, **others})

    def known_table(self, path: Path, split: str) -> Table | None:
        """The table that the keys name for the split, or that of a known download."""
        root = path if path.is_dir() else path.parent
        if name := self.table_keys.get(split.upper()):
            file = root / name if (root / name).exists() else Path(name).absolute()
            if not file.is_file():
                raise DataError(f"DATA.TABLE.{split.upper()}: there is no {root / name}.")
            return table_at(file, split, root)
        return download_table(path, split) if self._seeks_tables else None

    def find_split(self, root: Path, split: str) -> Listing | None:
        """The split under `root`, or None if nothing there is named so."""
        if holds_classes(root):
            return None
        if self._seeks_tables and (table := self._metadata_of_all_splits(root)):
            return self.listing_of(table) if split == "train" else self.other_rows(table, split)
        paths, shards = named_for(root, split), numbered_shards(root, split)
        candidates = [self._shards(shards[0], shards, split)] if shards else []
        try:
            if paths or shards:
                return self._choose(paths, split, candidates)
        except NoLabels:
            if table := self._sought_table(root, split):
                return self.listing_of(table)
            shared = self._sought_table(root, "train") if split != "train" else None
            if shared and (rows := self.other_rows(shared, split)):
                return rows
            raise
        if table := self._sought_table(root, split):
            return self.listing_of(table)
        parts = split_parts(root, split)
        return folders_listing(parts) if parts else None

    def table_with_its_own_name(self, root: Path) -> Listing | None:
        """Beside several folders it is not taken, because those may be the classes."""
        if not self._seeks_tables or sum(child.is_dir() for child in visible(root)) > 1:
            return None
        table = only_one_with_labels(list(filter(_may_have_labels, map(self._ready_to_read, other_tables(root)))))
        return table_listing(table) if table else None

    def fault_of(self, table: Table) -> str:
        """Why it cannot give labels. Empty if it can."""
        return _fault_of(self._ready_to_read(table))

    def as_split(self, path: Path, split: str) -> Listing:
        """`path` itself as a split."""
        return self._choose([path], split, [])

    def listing_of(self, table: Table) -> Listing:
        return table_listing(self._ready_to_read(table))

    def _ready_to_read(self, table: Table) -> Table:
        earlier = self.earlier.get(table.split, {})
        table = replace(with_keys(table, self.table_keys), target=self.target, earlier=earlier)
        if self.layout == "list":  # The user has chosen the table over the folders.
            table = replace(table, labels_a_folder=False)
        return replace(table, is_checked=self.checks_tables, joins_lines=self.joins_lines)

    def other_rows(self, train: Table, split: str = "val") -> Listing | None:
        """The split's rows of the training table, if it has a column for the split."""
        train = self._ready_to_read(train)
        columns = columns_of(train)
        if columns is None or columns.split is None:
            return None
        return self.listing_of(replace(train, split=split, split_values=SPLIT_NAMES[split]))

    def _sought_table(self, root: Path, split: str) -> Table | None:
        return self._with_labels(tables_for(root, split)) if self._seeks_tables else None

    def _with_labels(self, tables: list[Table]) -> Table | None:
        return only_one_with_labels(list(map(self._ready_to_read, tables)))

    def _metadata_of_all_splits(self, root: Path) -> Table | None:
        files = [root / f"metadata{suffix}" for suffix in (".csv", ".jsonl")]
        tables = [table_at(file, "train", root) for file in files if file.is_file()]
        homes = [path for path in named_for(root, "train") or [root] if path.is_dir()] if tables else []
        has_classes = any(sum(child.is_dir() for child in visible(home)) > 1 for home in homes)
        return self._with_labels(
            [replace(table, labels_a_folder=True, overrides_folders=has_classes) for table in tables]
        )

    def _choose(self, paths: list[Path], split: str, candidates: list[Listing]) -> Listing:
        refusals: list[DataError] = []
        for path in paths:
            try:
                candidates += self._readings(path, split)
            except DataError as refusal:
                # Raised only if nothing else fits: this may be the compressed download beside its unpacked contents.
                refusals.append(refusal)
        if not candidates:
            raise refusals[0]
        chosen = [listing for listing in candidates if listing.layout == self.layout] or candidates
        earlier = self.earlier.get(split, {})
        chosen = [listing for listing in chosen if listing.layout == earlier.get("layout")] or chosen
        chosen = [listing for listing in chosen if listing.origin.name == earlier.get("table")] or chosen
        if len(chosen) > 1:  # Places365 has lists without labels beside its class folders.
            chosen = [listing for listing in chosen if not listing.table or _may_have_labels(listing.table)] or chosen
        if len(chosen) > 1:
            shown = " and ".join(f"{listing.origin} ({listing.layout})" for listing in chosen)
            layouts = dict.fromkeys(listing.layout for listing in chosen)
            readings = [as_opts("DATA.LAYOUT", layout) for layout in layouts]
            if list(layouts) == ["list"]:
                readings = [as_opts(f"DATA.TABLE.{split.upper()}", listing.origin) for listing in chosen]
            advice = f"Choose one:{indented(readings)}" if len(readings) > 1 else "Move one away."
            raise DataError(f"The {split} split could be {shown}. {advice}")
        return chosen[0]

    def _readings(self, path: Path, split: str) -> Iterator[Listing]:
        """Each way in which `path` can be read as a split."""
        lower = path.name.lower()
        if path.is_dir():
            yield from self._folder_readings(path, split)
        elif lower.endswith(COMPRESSED):
            raise compressed_tar(path)
        elif lower.endswith(".tar"):
            yield from self._tar_readings(path, split)
        elif lower.endswith(".zip"):
            if labels := _child(path.parent, f"{path.stem}_map.txt"):
                table = Table(
                    labels, "val", labels.parent, is_checked=self.checks_tables, target=self.target.for_class_maps
                )
                yield Listing("zip", path, partial(list_mapped_zip, path, table), repr(table))
            else:
                yield Listing("zip", path, partial(list_zip, path))
        elif lower.endswith(TABLE_SUFFIXES):
            yield self.listing_of((self._seeks_tables and download_table(path, split)) or table_at(path, split))
        elif lower.endswith(".parquet"):
            raise DataError(f"{path}: {PARQUET_ADVICE}")
        else:
            raise DataError(f"{path} is not a folder, a tar, a zip or a list. Pass --data-path one of those.")

    def _tar_readings(self, path: Path, split: str) -> Iterator[Listing]:
        suffix = label_suffix(path)
        if suffix in ("cls", "txt"):
            yield self._shards(path, [path], split, is_series=False)
        if suffix == "cls":
            return
        # With .txt files it may also be class folders, whose images have notes beside them.
        members = (member.parts for member in read_members(path, Scan()) if _holds_images(member.parts[-1]))

        def has_no_class_folder(parts: list[str]) -> bool:
            return is_image(parts[-1]) and all(_names_split(folder, split) for folder in parts[:-1])

        # `train/1.jpg` may be in a class called train. It has no class only if that is true of all other members too.
        first = next(members, None)
        if not (first and has_no_class_folder(first) and (len(first) == 1 or all(map(has_no_class_folder, members)))):
            official = path.name.lower().startswith("ilsvrc2012_img")
            yield Listing("ilsvrc" if official else "tar", path, partial(list_tar, path))
        elif suffix != "txt":
            try:
                yield from _flat_readings(path, split, f"{first[-1]} in {path}")
            except NoLabels:
                if not label_suffix(path, 1_000_000):  # The labels may come after all images.
                    raise
                yield self._shards(path, [path], split, is_series=False)

    def _folder_readings(self, path: Path, split: str) -> Iterator[Listing]:
        children = visible(path)
        tars = [Path(child.path) for child in children if child.name.lower().endswith(".tar")]
        folders = [child.name.lower() for child in children if child.is_dir()]
        loose = next((child.path for child in children if is_image(child.name) and not child.is_dir()), None)
        if (path / DESCRIPTION).exists():
            yield Listing("packed", path, partial(list_packed, path), packed=read_description(path))
        elif (path / BEGUN).exists():
            raise DataError(f"{path} is only partly packed. Run the same pack command again.")
        elif names := _child(path, NAMES_FILE):
            yield Listing("zip", path, partial(list_named_zips, names, self.name_format), self.name_format)
        elif tars and self.layout != "folder" and are_shards(tars):
            yield self._shards(path, tars, split)
        elif self._seeks_tables and (table := self._with_labels(tables_beside_images(path, children, split))):
            yield self.listing_of(table)
        elif loose and not folders:
            yield from _flat_readings(path, split, loose)
        elif len(folders) == 1 and not tars and _only_wraps_images(path, folders[0]):
            raise unlabelled(f"An image in {path}/{folders[0]}")
        else:
            kaggle = path.parent.match(KAGGLE_FOLDER)
            yield Listing("kaggle" if kaggle else "folder", path, partial(list_folder, path))

    def _shards(self, origin: Path, paths: list[Path], split: str, is_series: bool = True) -> Listing:
        captions = self.captions and split == "train"
        names = self.table_keys.get("CLASS_NAMES")
        shards = Shards(
            paths,
            split,
            captions,
            self.table_keys.get("LABEL_COLUMN", ""),
            origin.parent / names if names else None,
            self.target,
            self.table_keys.get("TAG_SEPARATOR", ""),
            self.table_keys.get("GROUP_COLUMN", ""),
            {name: value for name, value in self.earlier.get(split, {}).items() if name in SPELLING},
            is_series,
        )
        return Listing("webdataset", origin, partial(list_shards, shards), repr(shards), earlier=shards.earlier)


def _may_have_labels(table: Table) -> bool:
    return not _fault_of(table)


def _fault_of(table: Table) -> str:
    try:
        return "" if columns_of(table) else f"{table.file} has no rows."
    except DataError as error:
        needs_a_key = "--opts" in str(error) and not isinstance(error, NoLabels)
        return "" if needs_a_key else str(error)


def folders_listing(parts: list[Path]) -> Listing:
    return Listing("folder", parts[0], partial(list_folders, parts), str(parts))


def _only_wraps_images(folder: Path, child: str) -> bool:
    """As Kaggle's `train/images/` and `train/train/` do. That is no class."""
    inner = _child(folder, child)
    is_wrapper = child in IMAGE_WORDS or child == folder.name.lower()
    return is_wrapper and inner is not None and any(is_image(entry.name) for entry in visible(inner))


def _child(folder: Path, name: str) -> Path | None:
    return next((Path(child.path) for child in visible(folder) if child.name.lower() == name.lower()), None)


def _holds_images(name: str) -> bool:
    return is_image(name) or name.lower().endswith(".tar")


def _names_split(folder: str, split: str) -> bool:
    return folder.lower().removeprefix("ilsvrc2012_img_") in SPLIT_NAMES[split]


def _flat_readings(images: Path, split: str, example: str) -> Iterator[Listing]:
    """Images without class folders can only be ImageNet's validation set, with its label file nearby."""
    folders = [images.parent]
    if images.parent.match(KAGGLE_FOLDER):
        folders.append(images.parents[3])
    for name, layout in ((SOLUTION, "kaggle"), (f"{DEVKIT}.tar.gz", "ilsvrc"), (DEVKIT, "ilsvrc")):
        for folder in folders:
            if split == "val" and (labels := _child(folder, name)):
                yield Listing(layout, images, partial(list_flat, images, labels), str(labels))
                return
    raise unlabelled(example)
