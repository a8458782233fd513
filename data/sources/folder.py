"""Listing the images of folders, tars and zips: by class folder, by a file of labels beside them, or without labels."""

import io
import os
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vitkiln.data.sources.archives import (
    COMPRESSED,
    Extent,
    Member,
    compressed_tar_error,
    is_inner_tar,
    read_inner_tar,
    read_members,
)
from vitkiln.data.sources.entries import (
    ARCHIVE_SUFFIXES,
    FILE,
    NO_CLASS,
    SPAN,
    SPLIT_NAMES,
    WNID,
    Entry,
    Scan,
    hint_of,
    holds_images,
    is_image,
    no_label_error,
    path_parts,
    refuse_broken_link,
    visible,
    walk,
)
from vitkiln.data.sources.tables.formats import read_lines
from vitkiln.data.sources.tables.reader import labelled_rows
from vitkiln.data.sources.tables.table import Table
from vitkiln.utils.errors import DataError

_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"  # In ImageNet's devkit.


def list_folder(split: Path, scan: Scan) -> Iterator[Entry]:
    """List a folder in which each class is a folder, a tar or a zip."""
    scan.watch(split)
    children = visible(split)
    folders = {child.name for child in children if child.is_dir()}
    for child in children:
        path, lower = Path(child.path), child.name.lower()
        if child.name in folders:
            for name in walk(child.path, scan):
                yield Entry(child.name, name, child.path)
        elif lower.endswith(ARCHIVE_SUFFIXES):
            if path.stem in folders:
                raise DataError(f"{path} and the folder {path.stem} beside it hold the same class. Remove one.")
            for entry in _list_class(path.stem, read_members(path, scan), scan):
                if not folders.isdisjoint(entry.name.split("/")[:-1]):
                    raise DataError(f"{path} holds the class folders beside it, and would be a class. Move it away.")
                yield entry
        elif lower.endswith(COMPRESSED):
            raise compressed_tar_error(path)
        elif is_image(lower):
            raise no_label_error(child.path)
        else:
            refuse_broken_link(child)
            scan.skip(child.name, has_class=False)


def _list_class(label: str, members: Iterable[Member], scan: Scan) -> Iterator[Entry]:
    for name, extent in members:
        if is_image(name):
            yield Entry(label, name.removeprefix(f"{label}/"), *extent)
        else:
            scan.skip(f"{label}/{name}")


def list_archive(archive: Path, scan: Scan) -> Iterator[Entry]:
    """List a tar or zip of class folders, or a tar that holds a tar for each class."""
    members = list(read_members(archive, scan))
    depth = _depth_of_classes([name for name, _ in members if is_image(name)], archive)
    for name, extent in members:
        if is_image(name):
            label, *below = name.split("/")[depth:]
            if not below:
                raise no_label_error(f"{label} in {archive}")
            yield Entry(label, "/".join(below), *extent)
        elif is_inner_tar(name, extent):
            yield from _list_class(Path(name).stem, read_inner_tar(name, extent), scan)
        elif extent.kind == SPAN and name.lower().endswith(COMPRESSED):
            raise compressed_tar_error(f"{name} in {archive}")
        else:
            scan.skip(name)


def _depth_of_classes(images: list[str], archive: Path) -> int:
    """Count the folders above the classes: none, unless all images lie in one that is named for the split."""
    stem = archive.stem.lower()
    split_names = next((names for names in SPLIT_NAMES.values() if stem in names), (stem,))
    shared_folders = os.path.commonprefix(images).split("/")[:-1]  # noqa: RUF071 - the last part is dropped
    return next((depth for depth, folder in enumerate(shared_folders, 1) if folder.lower() in split_names), 0)


def list_without_labels(paths: Sequence[Path], scan: Scan) -> Iterator[Entry]:
    """List every image below `paths`, in folders, tars and zips at any depth.

    An image's name is its whole path below the folder that they share, so that names are unique and the data can move.
    """
    is_one_folder = len(paths) == 1 and paths[0].is_dir()
    home = str(paths[0]) if is_one_folder else os.path.commonpath([path.parent for path in paths])
    for path in paths:
        top = str(path.relative_to(home))
        for name in walk(str(path), scan, holds_images, "" if is_one_folder else f"{top}/") if path.is_dir() else [top]:
            if is_image(name):
                yield Entry(NO_CLASS, name, home)
            elif is_one_folder and Path(home, name).with_suffix("").is_dir():
                scan.skip(name)  # The archive has been unpacked beside itself.
            else:
                yield from _list_all_members(Path(home, name), name, scan)


def _list_all_members(archive: Path, prefix: str, scan: Scan) -> Iterator[Entry]:
    members: dict[str, Extent] = {}
    for name, extent in read_members(archive, scan):
        if is_inner_tar(name, extent):
            members |= {f"{name}/{inner}": place for inner, place in read_inner_tar(name, extent)}
        else:
            members[name] = extent
    for name, extent in members.items():
        if is_image(name):
            yield Entry(NO_CLASS, f"{prefix}/{name}", *extent)
        else:
            scan.skip(name)


def list_mapped_zip(archive: Path, labels: Table, scan: Scan) -> Iterator[Entry]:
    """List the members that one of Swin's map files names."""
    members = dict(read_members(archive, scan))
    for line, name, label in labelled_rows(labels, scan, is_image):
        if not (parts := path_parts(name)):
            continue
        if (extent := members.get("/".join(parts))) is None:
            raise DataError(f"{labels.file}, line {line}: {archive} has no member {name}. Correct or remove the line.")
        yield Entry(label, parts[-1], *extent, hint_of(parts))


def list_named_zips(names_file: Path, name_format: str, scan: Scan) -> Iterator[Entry]:
    """List TinyViT's ImageNet-22k, which is a zip for each class and a file with the images' names."""
    stems: dict[str, bytearray] = defaultdict(bytearray)  # As bytes, since there are 14 million names.
    for line in read_lines(names_file, scan):
        if stem := line.strip():
            stems[stem.partition("_")[0]] += os.fsencode(stem) + b"\n"
    for wnid, packed in stems.items():
        archive = names_file.with_name(f"{wnid}.zip")
        members = dict(read_members(archive, scan))
        spelling = {name.lower(): name for name in members}
        for stem in os.fsdecode(bytes(packed)).splitlines():
            wanted = name_format.replace("{}", stem)
            if (name := spelling.get(wanted.lower())) is None:
                raise DataError(
                    f"{archive} has no member {wanted}, which {names_file.name} lists. Its members look like "
                    f"{next(iter(members), 'nothing')}; DATA.FNAME_FORMAT is {name_format}."
                )
            yield Entry(wnid, name.removeprefix(f"{wnid}/"), *members[name])


def list_imagenet_val(images: Path, labels: Path, scan: Scan) -> Iterator[Entry]:
    """List a flat folder or tar of ImageNet's validation images. `labels` is Kaggle's solution or the devkit."""
    wnid_of = _read_solution(labels, scan) if labels.suffix.lower() == ".csv" else _read_devkit(labels, scan)
    if images.is_dir():
        files = ((name, Extent(str(images), FILE)) for name in walk(str(images), scan))
    else:
        files = ((os.path.basename(name), extent) for name, extent in read_members(images, scan))
    for name, extent in files:
        if not is_image(name):
            scan.skip(name)
        # Match by name and not by order, or one missing image would shift every label after it.
        elif wnid := wnid_of.get(Path(name).stem.lower()):
            yield Entry(wnid, name, *extent)
        else:
            raise DataError(f"{name} in {images} has no label in {labels}. Restore its original name, or remove it.")


def _read_solution(path: Path, scan: Scan) -> dict[str, str]:
    rows = (re.findall(r'[^\s,;"]+', line) for line in read_lines(path, scan))
    return {row[0].lower(): row[1] for row in rows if len(row) > 1 and WNID.fullmatch(row[1])}


def _read_devkit(path: Path, scan: Scan) -> dict[str, str]:
    from scipy.io.matlab import MatReadError, loadmat

    try:
        meta, truth = (_devkit_file(path, name, scan) for name in (_META, _TRUTH))
        synsets = loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wnids = {int(synset[0]): str(synset[1]) for synset in synsets}
        return {f"ilsvrc2012_val_{place:08}": wnids[int(label)] for place, label in enumerate(truth.split(), 1)}
    except (tarfile.TarError, zlib.error, EOFError, MatReadError, KeyError, ValueError, StopIteration):
        raise DataError(f"{path} is damaged, or lacks {_META} or {_TRUTH}. Download it again.") from None


def _devkit_file(devkit: Path, name: str, scan: Scan) -> bytes:
    scan.watch(devkit / name if devkit.is_dir() else devkit)
    if devkit.is_dir():
        return (devkit / name).read_bytes()
    with tarfile.open(devkit) as archive:
        file = archive.extractfile(next(member for member in archive if member.name.endswith(name)))
        return file.read() if file else b""
