"""Folders of images: of classes, each a folder, a tar or a zip, and ImageNet's flat validation sets."""

import io
import re
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from vitkiln.data.sources.entries import (
    FILE,
    SPAN,
    WNID,
    Entry,
    Scan,
    is_image,
    refuse_broken_link,
    unlabelled,
    visible,
    walk,
)
from vitkiln.data.sources.tables.formats import read_lines
from vitkiln.data.sources.tar import COMPRESSED, compressed_tar, list_class_tar, read_members
from vitkiln.data.sources.zip import list_class_zip
from vitkiln.utils.errors import DataError

DEVKIT, SOLUTION = "ILSVRC2012_devkit_t12", "LOC_val_solution.csv"
_TRUTH, _META = "data/ILSVRC2012_validation_ground_truth.txt", "data/meta.mat"


def list_folder(split: Path, scan: Scan) -> Iterator[Entry]:
    scan.watch(split)
    children = visible(split)
    unpacked = {child.name for child in children if child.is_dir()}
    for child in children:
        path, lower = Path(child.path), child.name.lower()
        if child.name in unpacked:
            for name in walk(child.path, scan):
                yield Entry(child.name, name, child.path)
        elif lower.endswith((".tar", ".zip")):
            if path.stem in unpacked:
                raise DataError(f"{path} and the folder {path.stem} beside it hold the same class. Remove one.")
            for entry in (list_class_tar if lower.endswith(".tar") else list_class_zip)(path, scan):
                if not unpacked.isdisjoint(entry.name.split("/")[:-1]):
                    raise DataError(
                        f"{path} holds the class folders beside it, and would be a class too. Move it away."
                    )
                yield entry
        elif lower.endswith(COMPRESSED):
            raise compressed_tar(path)
        elif is_image(lower):
            raise unlabelled(child.path)
        else:
            refuse_broken_link(child)
            scan.skip(child.name, has_class=False)


def list_folders(parts: Sequence[Path], scan: Scan) -> Iterator[Entry]:
    """Several folders of classes as one split."""
    for part in parts:
        yield from list_folder(part, scan)


def list_flat(images: Path, labels: Path, scan: Scan) -> Iterator[Entry]:
    """`images` is a folder or a tar."""
    wnid_of = _read_solution(labels, scan) if labels.suffix.lower() == ".csv" else _read_devkit(labels, scan)
    if images.is_dir():
        found = ((name, FILE, 0, 0) for name in walk(str(images), scan))
    else:
        found = ((member.parts[-1], SPAN, member.offset, member.size) for member in read_members(images, scan))
    for name, kind, offset, size in found:
        if not is_image(name):
            scan.skip(name)
            continue
        # Match by name and not by order, or one missing image would shift every label after it.
        if (wnid := wnid_of.get(Path(name).stem.lower())) is None:
            raise DataError(f"{name} in {images} has no label in {labels}. Restore its original name, or remove it.")
        yield Entry(wnid, name, str(images), kind, offset, size)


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
