"""The files in uncompressed tars and in zips. The index keeps where each lies, so loading one parses no archive."""

import os
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from vitkiln.data.sources.decode import inflate
from vitkiln.data.sources.entries import SPAN, ZIP_DEFLATED, ZIP_STORED, Scan, path_parts
from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.places import storage_of

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")

_COMPRESSED_STARTS = (b"\x1f\x8b", b"BZh91AY", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_ZIP_KINDS = {zipfile.ZIP_STORED: ZIP_STORED, zipfile.ZIP_DEFLATED: ZIP_DEFLATED}
_ZIP_HEADER = struct.Struct("<4s22x2H")  # Before each member: a signature, and the lengths of two fields that follow.
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


class Extent(NamedTuple):
    """Where a file's bytes lie. An `Entry` has the same fields."""

    container: str
    kind: int
    offset: int = 0
    size: int = 0


Member = tuple[str, Extent]  # With its path in the archive.


def read_members(archive: Path, scan: Scan) -> Iterator[Member]:
    """Yield the files of a tar or a zip, except the hidden ones."""
    scan.watch(archive)
    if archive.suffix.lower() == ".zip":
        return iter(_zip_members(archive).items())
    return _tar_members(str(archive), str(archive))


def is_inner_tar(name: str, extent: Extent) -> bool:
    """Return whether a member is a tar inside a tar, as each class is in ImageNet's download."""
    return extent.kind == SPAN and name.lower().endswith(".tar")


def read_inner_tar(name: str, extent: Extent) -> Iterator[Member]:
    return _tar_members(extent.container, f"{name} in {extent.container}", extent.offset, extent.size)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)


def compressed_tar_error(path: str | Path) -> DataError:
    return DataError(
        f"{path} is compressed, so it cannot be read in place. Decompress it to a plain .tar, or unpack it."
    )


def _damaged(path: str | Path) -> DataError:
    return DataError(f"{path} is cut short or damaged. Copy or download it again.")


def _tar_members(path: str, shown: str, start: int = 0, size: int | None = None) -> Iterator[Member]:
    """Yield the files of the tar that lies at `start`. tarfile alone would end quietly at a cut or damaged header."""
    extents: dict[str, Extent] = {}
    with storage_of(path).open(path) as file:
        end = file.seek(0, os.SEEK_END) if size is None else start + size
        if read_at(file, start, 8).startswith(_COMPRESSED_STARTS):
            raise compressed_tar_error(shown)
        file.seek(start)
        try:
            archive = tarfile.TarFile(fileobj=file)
            while (member := archive.next()) is not None:
                # tarfile would keep every member in memory, and there may be millions.
                archive.members.clear()  # type: ignore[attr-defined]
                if member.offset_data + member.size > end:
                    raise _damaged(shown)
                if member.isdir() or not (parts := path_parts(member.name)):
                    continue
                if member.isreg() and not member.issparse():
                    extents[member.name] = Extent(path, SPAN, member.offset_data, member.size)
                elif member.islnk() and member.linkname in extents:  # A hard link shares an earlier member's bytes.
                    extents[member.name] = extents[member.linkname]
                else:
                    raise DataError(f"{member.name} in {shown} is not a plain file. Pack it with tar --dereference.")
                yield "/".join(parts), extents[member.name]
        except tarfile.TarError:
            raise _damaged(shown) from None
        # A complete tar ends in a block of zeros.
        if archive.offset >= end or read_at(file, archive.offset, tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise _damaged(shown)


def _zip_members(path: Path) -> dict[str, Extent]:
    storage_of(path).require_local(path)
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
    except zipfile.BadZipFile:
        raise _damaged(path) from None
    container, members = str(path), {}
    for info in infos:
        # Unflagged names are meant to be CP437, but Linux and macOS write the file system's bytes.
        name = info.filename
        if not (name.isascii() or info.flag_bits & _UTF8_NAME):
            name = os.fsdecode(info.orig_filename.encode("cp437"))
        if info.is_dir() or not (parts := path_parts(name)):
            continue
        if info.compress_type not in _ZIP_KINDS or info.flag_bits & _ENCRYPTED:
            raise DataError(f"{name} in {path} is encrypted or unusually compressed. Pack it again with zip -0.")
        members["/".join(parts)] = Extent(
            container, _ZIP_KINDS[info.compress_type], info.header_offset, info.compress_size
        )
    return members


def read_from_zip(descriptor: int, kind: int, offset: int, size: int) -> bytes:
    """Return the bytes of the member whose header lies at `offset`."""
    header = os.pread(descriptor, _ZIP_HEADER.size, offset).ljust(_ZIP_HEADER.size)
    signature, name_length, extra_length = _ZIP_HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise DataError("the zip is damaged there")
    data = os.pread(descriptor, size, offset + _ZIP_HEADER.size + name_length + extra_length)
    return inflate(data, -zlib.MAX_WBITS) if kind == ZIP_DEFLATED else data
