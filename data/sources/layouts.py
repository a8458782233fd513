"""Recognising which layout a split has."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from vitkiln.data.sources.archives import COMPRESSED, compressed_tar_error, is_inner_tar, read_members
from vitkiln.data.sources.entries import (
    IMAGE_WORDS,
    PARQUET_ADVICE,
    SPLIT_NAMES,
    DetectedSchema,
    Entry,
    Listing,
    NoLabels,
    Scan,
    as_opts,
    is_image,
    no_label_error,
    visible,
)
from vitkiln.data.sources.folder import list_archive, list_folder, list_imagenet_val, list_mapped_zip, list_named_zips
from vitkiln.data.sources.labels import SPELLING, LabelReader
from vitkiln.data.sources.packed import BEGUN, DESCRIPTION, list_packed, read_description
from vitkiln.data.sources.split_names import KAGGLE_FOLDER, holds_classes, named_for, numbered_shards, split_parts
from vitkiln.data.sources.tables.reader import columns_of, only_one_with_labels, table_listing
from vitkiln.data.sources.tables.table import (
    TABLE_SUFFIXES,
    Table,
    download_table,
    other_tables,
    table_at,
    tables_beside_images,
    tables_for,
    with_keys,
)
from vitkiln.data.sources.webdataset import ALL_MEMBERS, Shards, are_shards, label_suffix, list_shards
from vitkiln.utils.errors import DataError, indented

_DEVKIT = "ILSVRC2012_devkit_t12"
_IMAGENET_VAL_LABELS = {"LOC_val_solution.csv": "kaggle", f"{_DEVKIT}.tar.gz": "ilsvrc", _DEVKIT: "ilsvrc"}


@dataclass(frozen=True)
class Finder:
    """Finds a split and recognises its layout. `layout` decides if several fit."""

    target: LabelReader
    layout: str = "auto"
    name_format: str = "{}.jpeg"
    captions: bool = False
    table_keys: Mapping[str, Any] = field(default_factory=dict)  # Those under `DATA.TABLE`.
    saved_schema: Mapping[str, DetectedSchema] = field(default_factory=dict)  # How a previous run read each split.
    checks_tables: bool = True
    joins_lines: bool = True  # As in `Table`.

    @property
    def _seeks_tables(self) -> bool:
        return self.layout in ("auto", "list")

    def following(self, train: DetectedSchema) -> "Finder":
        """Return a finder that takes the other splits' labels to be spelt as training's, where they leave that open."""
        spelling = {name: train[name] for name in SPELLING if name in train}
        others = {split: self.saved_schema.get(split, {}) | spelling for split in ("val", "test")}
        return replace(self, saved_schema={**self.saved_schema, **others})

    def known_table(self, path: Path, split: str) -> Table | None:
        """Return the table that the keys name for the split, or that of a known download."""
        root = path if path.is_dir() else path.parent
        if name := self.table_keys.get(split.upper()):
            file = root / name if (root / name).exists() else Path(name).absolute()
            if not file.is_file():
                raise DataError(f"DATA.TABLE.{split.upper()}: there is no {root / name}.")
            return table_at(file, split, root)
        return download_table(path, split) if self._seeks_tables else None

    def find_split(self, root: Path, split: str) -> Listing | None:
        """Return the split under `root`, or None if nothing there is named so."""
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
        """Return the only table with labels, unless it lies beside several folders, which may be the classes."""
        if not self._seeks_tables or sum(child.is_dir() for child in visible(root)) > 1:
            return None
        table = only_one_with_labels(list(filter(_may_have_labels, map(self._ready_to_read, other_tables(root)))))
        return table_listing(table) if table else None

    def fault_of(self, table: Table) -> str:
        """Return why a table cannot give labels, or nothing if it can."""
        return _fault_of(self._ready_to_read(table))

    def as_split(self, path: Path, split: str) -> Listing:
        """Return `path` itself as a split."""
        return self._choose([path], split, [])

    def listing_of(self, table: Table) -> Listing:
        return table_listing(self._ready_to_read(table))

    def _ready_to_read(self, table: Table) -> Table:
        saved = self.saved_schema.get(table.split, {})
        table = replace(with_keys(table, self.table_keys), target=self.target, saved_schema=saved)
        if self.layout == "list":  # The user has chosen the table over the folders.
            table = replace(table, labels_a_folder=False)
        return replace(table, is_checked=self.checks_tables, joins_lines=self.joins_lines)

    def other_rows(self, train: Table, split: str = "val") -> Listing | None:
        """Return the split's rows of the training table, if it has a column for the split."""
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
        """Return the one way to read the split, among the `candidates` and those that `paths` allow."""
        refusals: list[DataError] = []
        for path in paths:
            try:
                candidates += self._readings(path, split)
            except DataError as refusal:
                # Raised only if nothing else fits: this may be the compressed download beside its unpacked contents.
                refusals.append(refusal)
        if not candidates:
            raise refusals[0]
        saved = self.saved_schema.get(split, {})
        preferences: list[Callable[[Listing], bool]] = [
            lambda listing: listing.layout == self.layout,
            lambda listing: listing.layout == saved.get("layout"),
            lambda listing: listing.origin.name == saved.get("table"),
            lambda listing: not listing.table or _may_have_labels(listing.table),  # Places365's lists have none.
        ]
        for is_preferred in preferences:
            if len(candidates) > 1:
                candidates = list(filter(is_preferred, candidates)) or candidates
        if len(candidates) > 1:
            raise _ambiguity_error(candidates, split)
        return candidates[0]

    def _readings(self, path: Path, split: str) -> list[Listing]:
        """Return each way in which `path` can be read as a split."""
        lower = path.name.lower()
        if path.is_dir():
            return [self._folder_reading(path, split)]
        if lower.endswith(".tar"):
            return self._tar_readings(path, split)
        if lower.endswith(".zip"):
            return [self._zip_reading(path)]
        if lower.endswith(TABLE_SUFFIXES):
            return [self.listing_of((self._seeks_tables and download_table(path, split)) or table_at(path, split))]
        if lower.endswith(COMPRESSED):
            raise compressed_tar_error(path)
        if lower.endswith(".parquet"):
            raise DataError(f"{path}: {PARQUET_ADVICE}")
        raise DataError(f"{path} is not a folder, a tar, a zip or a list. Pass --data-path one of those.")

    def _folder_reading(self, path: Path, split: str) -> Listing:
        if (path / DESCRIPTION).exists():
            return Listing("packed", path, partial(list_packed, path), packed=read_description(path))
        if (path / BEGUN).exists():
            raise DataError(f"{path} is only partly packed. Run the same pack command again.")
        if names := _child(path, "in22k_image_names.txt"):
            return Listing("zip", path, partial(list_named_zips, names, self.name_format), self.name_format)
        children = visible(path)
        tars = [Path(child.path) for child in children if child.name.lower().endswith(".tar")]
        if tars and self.layout != "folder" and are_shards(tars):
            return self._shards(path, tars, split)
        if self._seeks_tables and (table := self._with_labels(tables_beside_images(path, children, split))):
            return self.listing_of(table)
        folders = [Path(child.path) for child in children if child.is_dir()]
        if not folders and (image := next((child.path for child in children if is_image(child.name)), None)):
            if listing := _imagenet_val_listing(path, split):
                return listing
            raise no_label_error(image)
        if len(folders) == 1 and not tars and _only_wraps_images(folders[0]):
            raise no_label_error(f"An image in {folders[0]}")
        return Listing("kaggle" if path.parent.match(KAGGLE_FOLDER) else "folder", path, partial(list_folder, path))

    def _tar_readings(self, path: Path, split: str) -> list[Listing]:
        shard, suffix = self._shards(path, [path], split, is_series=False), label_suffix(path)
        if suffix == "cls":
            return [shard]
        if not (image := _image_without_class(path, split)):
            layout = "ilsvrc" if path.name.lower().startswith("ilsvrc2012_img") else "tar"
            by_folders = Listing(layout, path, partial(list_archive, path))
            return [shard, by_folders] if suffix == "txt" else [by_folders]  # The .txt files may be labels or notes.
        if suffix != "txt" and (listing := _imagenet_val_listing(path, split)):
            return [listing]
        if suffix or label_suffix(path, ALL_MEMBERS):  # The labels may come after all images.
            return [shard]
        raise no_label_error(f"{image} in {path}")

    def _zip_reading(self, path: Path) -> Listing:
        if not (labels := _child(path.parent, f"{path.stem}_map.txt")):
            return Listing("zip", path, partial(list_archive, path))
        table = Table(labels, "val", labels.parent, is_checked=self.checks_tables, target=self.target.for_class_maps)
        return Listing("zip", path, partial(list_mapped_zip, path, table), repr(table))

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
            {name: value for name, value in self.saved_schema.get(split, {}).items() if name in SPELLING},
            is_series,
        )
        return Listing(
            "webdataset", origin, partial(list_shards, shards), repr(shards), saved_schema=shards.saved_schema
        )


def _may_have_labels(table: Table) -> bool:
    return not _fault_of(table)


def _fault_of(table: Table) -> str:
    try:
        return "" if columns_of(table) else f"{table.file} has no rows."
    except DataError as error:
        needs_a_key = "--opts" in str(error) and not isinstance(error, NoLabels)
        return "" if needs_a_key else str(error)


def _ambiguity_error(candidates: list[Listing], split: str) -> DataError:
    shown = " and ".join(f"{listing.origin} ({listing.layout})" for listing in candidates)
    layouts = list(dict.fromkeys(listing.layout for listing in candidates))
    options = [as_opts("DATA.LAYOUT", layout) for layout in layouts]
    if layouts == ["list"]:
        options = [as_opts(f"DATA.TABLE.{split.upper()}", listing.origin) for listing in candidates]
    advice = f"Choose one:{indented(options)}" if len(options) > 1 else "Move one away."
    return DataError(f"The {split} split could be {shown}. {advice}")


def folders_listing(parts: list[Path]) -> Listing:
    """Return several folders of classes as one split."""

    def entries(scan: Scan) -> Iterator[Entry]:
        for part in parts:
            yield from list_folder(part, scan)

    return Listing("folder", parts[0], entries, str(parts))


def _only_wraps_images(folder: Path) -> bool:
    """Return whether a folder is no class, but such as Kaggle's `train/images/` and `train/train/`."""
    is_wrapper = folder.name.lower() in (*IMAGE_WORDS, folder.parent.name.lower())
    return is_wrapper and any(is_image(entry.name) for entry in visible(folder))


def _child(folder: Path, name: str) -> Path | None:
    return next((Path(child.path) for child in visible(folder) if child.name.lower() == name.lower()), None)


def _image_without_class(tar: Path, split: str) -> str | None:
    """Return the first image's name, if the tar has no class folders.

    `train/1.jpg` may be in a class called train. It has no class only if that is true of all other images too.
    """
    first = None
    for name, extent in read_members(tar, Scan()):
        if is_inner_tar(name, extent):
            return None
        if is_image(name):
            *folders, file = name.split("/")
            if any(folder.lower().removeprefix("ilsvrc2012_img_") not in SPLIT_NAMES[split] for folder in folders):
                return None
            if not (first or folders):
                return file
            first = first or file
    return first


def _imagenet_val_listing(images: Path, split: str) -> Listing | None:
    """Return images without class folders as ImageNet's validation set, if its labels are nearby."""
    homes = [images.parent, images.parents[3]] if images.parent.match(KAGGLE_FOLDER) else [images.parent]
    for name, layout in _IMAGENET_VAL_LABELS.items():
        for home in homes if split == "val" else ():
            if labels := _child(home, name):
                return Listing(layout, images, partial(list_imagenet_val, images, labels), str(labels))
    return None
