"""Uncompressed tars: of class folders, of one class, or of one tar for each class."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vitkiln.data.sources.entries import SPAN, Entry, Scan, class_and_name, is_image, path_parts, split_folder_depth
from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.places import storage_of

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class Member(NamedTuple):
    parts: list[str]
    offset: int
    size: int


def compressed_tar(path: str | Path) -> DataError:
    return DataError(
        f"{path} is compressed, so it cannot be read in place. Decompress it to a plain .tar, or unpack it."
    )


def open_tar(path: Path) -> BinaryIO:
    return storage_of(path).open(path)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def members(file: BinaryIO, label: str, start: int = 0, size: int | None = None) -> Iterator[Member]:
    """The visible files of the tar at `start`. tarfile alone would end quietly at a cut or damaged header."""
    end = file.seek(0, os.SEEK_END) if size is None else start + size
    if read_at(file, start, 8).startswith(_COMPRESSED_STARTS):
        raise compressed_tar(label)
    broken = DataError(f"{label} is cut short or damaged. Copy or download it again.")
    places: dict[str, tuple[int, int]] = {}
    file.seek(start)
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            while (member := archive.next()) is not None:
                # tarfile would keep every member in memory, and there may be millions.
                archive.members.clear()  # type: ignore[attr-defined]
                if member.offset_data + member.size > end:
                    raise broken
                if member.isdir() or not (parts := path_parts(member.name)):
                    continue
                if member.isreg() and not member.issparse():
                    places[member.name] = (member.offset_data, member.size)
                elif member.islnk() and member.linkname in places:  # A hard link shares an earlier member's bytes.
                    places[member.name] = places[member.linkname]
                else:
                    raise DataError(f"{member.name} in {label} is not a plain file. Pack it with tar --dereference.")
                yield Member(parts, *places[member.name])
            # A complete tar ends in a block of zeros.
            last_block = read_at(file, archive.offset, tarfile.BLOCKSIZE)
            if archive.offset >= end or last_block != bytes(tarfile.BLOCKSIZE):
                raise broken
    except tarfile.TarError:
        raise broken from None


def read_members(path: Path, scan: Scan) -> Iterator[Member]:
    scan.watch(path)
    with open_tar(path) as file:
        yield from members(file, str(path))


def list_tar(path: Path, scan: Scan) -> Iterator[Entry]:
    found = list(read_members(path, scan))
    depth = split_folder_depth([member.parts for member in found if is_image(member.parts[-1])], path)
    for parts, offset, size in found:
        if is_image(parts[-1]):
            yield Entry(*class_and_name(parts[depth:], path), str(path), SPAN, offset, size)
        elif parts[-1].lower().endswith(".tar"):
            with open_tar(path) as file:
                yield from _one_class(parts[-1][:-4], path, members(file, f"{parts[-1]} in {path}", offset, size), scan)
        elif parts[-1].lower().endswith(COMPRESSED):
            raise compressed_tar(f"{parts[-1]} in {path}")
        else:
            scan.skip("/".join(parts))


def list_class_tar(path: Path, scan: Scan) -> Iterator[Entry]:
    return _one_class(path.stem, path, read_members(path, scan), scan)


def _one_class(class_name: str, container: Path, found: Iterator[Member], scan: Scan) -> Iterator[Entry]:
    for parts, offset, size in found:
        if is_image(parts[-1]):
            yield Entry(class_name, "/".join(parts).removeprefix(f"{class_name}/"), str(container), SPAN, offset, size)
        else:
            scan.skip("/".join([class_name, *parts]))
