"""An uncompressed tar of class folders."""

import tarfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError
from .index import SPAN, Entry, is_hidden, is_image


def list_tar(path: Path) -> Iterator[Entry]:
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                parts = [part for part in member.name.split("/") if part not in ("", ".")]
                if member.isdir() or any(map(is_hidden, parts)) or not is_image(member.name):
                    continue
                if len(parts) > 2 and parts[0] == path.stem:
                    del parts[0]
                if len(parts) < 2 or not member.isreg():
                    raise DataError(f"{member.name} in {path} must be a plain file in a folder named for its class.")
                yield Entry(parts[0], "/".join(parts[1:]), str(path), member.size, member.offset_data, SPAN)
    except tarfile.TarError as error:
        raise DataError(f"{path} is not a whole, uncompressed tar: {error}.") from None
