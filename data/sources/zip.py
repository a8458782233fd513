"""Zips: of class folders, with Swin's map files, or one for each class as in TinyViT's ImageNet-22k."""

import os
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from vitkiln.data.sources.decode import inflate
from vitkiln.data.sources.entries import (
    ZIP_DEFLATED,
    ZIP_STORED,
    Entry,
    Scan,
    class_and_name,
    hint_of,
    is_image,
    path_parts,
    split_folder_depth,
)
from vitkiln.data.sources.tables.formats import read_lines
from vitkiln.data.sources.tables.reader import labelled_rows
from vitkiln.data.sources.tables.table import Table
from vitkiln.utils.errors import DataError
from vitkiln.utils.storage.places import storage_of

NAMES_FILE = "in22k_image_names.txt"

_KINDS = {zipfile.ZIP_STORED: ZIP_STORED, zipfile.ZIP_DEFLATED: ZIP_DEFLATED}
_LOCAL_HEADER = struct.Struct("<4s22x2H")
_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


def directory(path: Path, scan: Scan) -> dict[str, tuple[int, int, int]]:
    """Each visible member's kind, offset and size. The index keeps these, so loading an image never parses the zip."""
    storage_of(path).require_local(path)
    scan.watch(path)
    try:
        with zipfile.ZipFile(path) as archive:
            infos = archive.infolist()
    except zipfile.BadZipFile:
        raise DataError(f"{path} is cut short or damaged. Copy or download it again.") from None
    found = {}
    for info in infos:
        # Unflagged names are meant to be CP437, but Linux and macOS write the file system's bytes.
        name = info.filename if info.flag_bits & _UTF8_NAME else os.fsdecode(info.orig_filename.encode("cp437"))
        if info.is_dir() or not (parts := path_parts(name)):
            continue
        if info.compress_type not in _KINDS or info.flag_bits & _ENCRYPTED:
            raise DataError(f"{name} in {path} is encrypted or unusually compressed. Pack it again with zip -0.")
        found["/".join(parts)] = (_KINDS[info.compress_type], info.header_offset, info.compress_size)
    return found


def read_member(descriptor: int, kind: int, offset: int, size: int) -> bytes:
    header = os.pread(descriptor, _LOCAL_HEADER.size, offset).ljust(_LOCAL_HEADER.size)
    magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    if magic != b"PK\x03\x04":
        raise DataError("the zip is damaged there")
    data = os.pread(descriptor, size, offset + _LOCAL_HEADER.size + name_length + extra_length)
    return inflate(data, -zlib.MAX_WBITS) if kind == ZIP_DEFLATED else data


def list_zip(path: Path, scan: Scan) -> Iterator[Entry]:
    images = [(member.split("/"), place) for member, place in _images_in(path, scan)]
    depth = split_folder_depth([parts for parts, _ in images], path)
    for parts, place in images:
        yield Entry(*class_and_name(parts[depth:], path), str(path), *place)


def list_class_zip(path: Path, scan: Scan) -> Iterator[Entry]:
    for member, place in _images_in(path, scan):
        yield Entry(path.stem, member.removeprefix(f"{path.stem}/"), str(path), *place)


def _images_in(path: Path, scan: Scan) -> Iterator[tuple[str, tuple[int, int, int]]]:
    for member, place in directory(path, scan).items():
        if is_image(member):
            yield member, place
        else:
            scan.skip(member)


def list_mapped_zip(path: Path, labels: Table, scan: Scan) -> Iterator[Entry]:
    places = directory(path, scan)
    for line, member, label in labelled_rows(labels, scan, is_image):
        if not (parts := path_parts(member)):
            continue
        if (place := places.get("/".join(parts))) is None:
            raise DataError(f"{labels.file}, line {line}: {path} has no member {member}. Correct or remove the line.")
        yield Entry(label, parts[-1], str(path), *place, hint_of(parts))


def list_named_zips(names_file: Path, name_format: str, scan: Scan) -> Iterator[Entry]:
    stems: dict[str, bytearray] = defaultdict(bytearray)  # As bytes, since there are 14 million names.
    for line in read_lines(names_file, scan):
        if stem := line.strip():
            stems[stem.partition("_")[0]] += os.fsencode(stem) + b"\n"
    for wnid, packed in stems.items():
        path = names_file.with_name(f"{wnid}.zip")
        places = directory(path, scan)
        spelling = {member.lower(): member for member in places}
        for stem in os.fsdecode(bytes(packed)).splitlines():
            wanted = name_format.replace("{}", stem)
            if (member := spelling.get(wanted.lower())) is None:
                raise DataError(
                    f"{path} has no member {wanted}, which {names_file.name} lists. Its members look like "
                    f"{next(iter(places), 'nothing')}; DATA.FNAME_FORMAT is {name_format}."
                )
            yield Entry(wnid, member.removeprefix(f"{wnid}/"), str(path), *places[member])
