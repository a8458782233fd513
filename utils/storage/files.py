"""Reading the bulk of a data set or a store. `places.storage_of(path)` gives the object for a path."""

import errno
import io
import mmap
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.storage.client import Client, Object, Span
from vitkiln.utils.storage.copies import copy_name, is_intact, require_copy
from vitkiln.utils.storage.table import ObjectTable

# A file, and the offset and size of a part of it. A size of None stands for the whole file.
Part = tuple[str, int, int | None]

_BLOCK_BYTES, _BLOCKS_KEPT = 1 << 20, 256
_MERGED_GAP = 4096


class ArchiveChanged(DataError):
    """The index no longer describes the archive, so no image of it can be trusted. No budget for bad images applies."""


@contextmanager
def open_archive(path: str, stamp: list[int] | None) -> Iterator[int]:
    """Gives a file descriptor. In another archive, the index's offsets would give other images under the old labels."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if stamp_of(descriptor) != stamp:
            raise ArchiveChanged(f"{path} has changed since this run indexed it. Start the run again.")
        yield descriptor
    finally:
        os.close(descriptor)


def _read_span(descriptor: int, offset: int, size: int, mapped: bool) -> bytes | memoryview:
    """A map lasts as long as its view. Lasting maps of whole shards would cost each worker page tables for all data."""
    if not mapped:
        return os.pread(descriptor, size, offset)
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    return memoryview(mmap.mmap(descriptor, skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped))[skipped:]


class Storage:
    """A local disk. It keeps no file open, so any process may read."""

    makes_requests = False

    def read(self, path: str) -> bytes:
        with open(path, "rb", 0) as file:
            return file.readall()

    def read_span(self, path: str, offset: int, size: int, stamp: Any, mapped: bool = False) -> bytes | memoryview:
        """`stamp` is the one that the file had when it was indexed."""
        with open_archive(path, stamp) as descriptor:
            return _read_span(descriptor, offset, size, mapped)

    def read_rows(self, path: str, dtype: np.dtype[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
        # Map the file again for each read. A lasting map would keep every page read so far in memory.
        return np.array(np.memmap(path, dtype, "r")[rows])

    def open(self, path: str | Path) -> BinaryIO:
        """For going through an archive once."""
        return open(path, "rb")

    def forget_blocks(self) -> None:
        """Frees what `open` has kept in memory."""

    def require_local(self, path: Path) -> None:
        """For a kind of file that can only be read from a disk."""

    def stamp(self, path: str, as_indexed: Any = None) -> Any:
        """Changes whenever the file does."""
        return as_indexed or stamp_of(path)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def name(self, path: str) -> str:
        """As the user knows it."""
        return path

    @contextmanager
    def fetching(self, parts: Iterable[Part]) -> Iterator[None]:
        """Says what is about to be read inside this block. A bucket is then asked for all of it at once."""
        yield


LOCAL = Storage()


def merged_runs(rows: NDArray[np.int64], row_bytes: int) -> list[NDArray[np.int64]]:
    """A batch's records are mostly neighbours, which one request serves."""
    rows = np.unique(rows)
    return np.split(rows, np.flatnonzero((np.diff(rows) - 1) * row_bytes > _MERGED_GAP) + 1)


class RemoteStorage(Storage):
    """The objects that have placeholders under `root`. It prefers a finished copy in `copies` to a request."""

    makes_requests = True

    def __init__(self, client: Client, table: ObjectTable, root: Path, copies: Path) -> None:
        self.client, self.table, self._root, self._copies = client, table, f"{root}/", f"{copies}/"
        self._fetched: dict[Span, bytes] = {}
        self._blocks: OrderedDict[Span, bytes] = OrderedDict()
        self._archives: dict[str, tuple[Object, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fetched": {}, "_blocks": OrderedDict()}

    def locate(self, path: str | Path) -> tuple[Object, str]:
        """The object, and where its copy would be."""
        if known := self._archives.get(path := str(path)):
            return known
        if (object := self.table.find(os.path.normpath(path).removeprefix(self._root))) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.name(path))
        found = object, self._copies + copy_name(object)
        if path.endswith((".tar", ".pixels")):  # There are few of those, and each is asked for again and again.
            self._archives[path] = found
        return found

    def _has_copy(self, object: Object, copy: str, for_a_part: bool = True) -> bool:
        """If a server limits requests, a shard or a store's file is copied whole before any part of it is read."""
        if is_intact(copy, object):
            return True
        if must_copy := for_a_part and self.client.limits_requests:
            require_copy(self.client, object, Path(copy))
        return must_copy

    def _request(self, span: Span) -> bytes:
        fetched = self._fetched.get(span)
        return self.client.read([span])[0] if fetched is None else fetched

    def read(self, path: str) -> bytes:
        object, copy = self.locate(path)
        with suppress(FileNotFoundError):  # Another job may drop a copy at any time.
            if self._has_copy(object, copy, for_a_part=False):
                return super().read(copy)
        return self._request(Span.whole(object))

    def read_span(self, path: str, offset: int, size: int, stamp: Any, mapped: bool = False) -> bytes | memoryview:
        object, copy = self.locate(path)
        if self._has_copy(object, copy):
            with suppress(FileNotFoundError), open(copy, "rb", 0) as file:
                return _read_span(file.fileno(), offset, size, mapped)
        return self._request(Span(object, offset, size))

    def read_rows(self, path: str, dtype: np.dtype[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
        object, copy = self.locate(path)
        with suppress(FileNotFoundError):
            if self._has_copy(object, copy):
                return super().read_rows(copy, dtype, rows)
        size, runs = dtype.itemsize, merged_runs(rows, dtype.itemsize)
        replies = self.client.read([Span(object, int(run[0]) * size, int(run[-1] - run[0] + 1) * size) for run in runs])
        found = [np.frombuffer(reply, dtype)[run - run[0]] for reply, run in zip(replies, runs, strict=True)]
        return np.concatenate(found)[np.searchsorted(np.concatenate(runs), rows)]

    def open(self, path: str | Path) -> BinaryIO:
        object, copy = self.locate(path)
        with suppress(FileNotFoundError):
            if self._has_copy(object, copy):
                return super().open(copy)
        return io.BufferedReader(_RemoteFile(self, object))

    def block(self, object: Object, number: int) -> bytes:
        """It reads ahead, further as it gets on. The last blocks are kept, since a tar's labels are read second."""

        def span(of: int) -> Span:
            return Span(object, of * _BLOCK_BYTES, max(0, min(_BLOCK_BYTES, object.size - of * _BLOCK_BYTES)))

        if span(number) not in self._blocks:
            ahead = min(32, number + 1) if span(number - 1) in self._blocks else 1
            spans = list(map(span, range(number, number + ahead)))
            self._blocks.update(zip(spans, self.client.read(spans), strict=True))
        found = self._blocks[span(number)]
        while len(self._blocks) > _BLOCKS_KEPT:
            self._blocks.popitem(last=False)
        return found

    def forget_blocks(self) -> None:
        self._blocks.clear()

    def require_local(self, path: Path) -> None:
        raise DataError(
            f"{self.name(str(path))} is not read in place from a URL. Convert it once: vitkiln pack --data-path "
            f"{self.client.url} --to PACKED"
        )

    def stamp(self, path: str, as_indexed: Any = None) -> Any:
        with suppress(FileNotFoundError):
            return self.locate(path)[0][1:]
        return None

    def size(self, path: str) -> int:
        return int((self.stamp(path) or [0])[0])

    def name(self, path: str) -> str:
        return f"{self.client.url}/{path.removeprefix(self._root)}" if path.startswith(self._root) else self.client.url

    @contextmanager
    def fetching(self, parts: Iterable[Part]) -> Iterator[None]:
        wanted: dict[Span, None] = {}
        for path, offset, size in parts:
            with suppress(FileNotFoundError):  # Reading it reports that.
                object, copy = self.locate(path)
                if not self._has_copy(object, copy, for_a_part=size is not None):
                    wanted[Span(object, offset, object.size if size is None else size)] = None
        self._fetched.update(zip(wanted, self.client.read(list(wanted)), strict=True))
        try:
            yield
        finally:
            for span in wanted:
                self._fetched.pop(span, None)


class _RemoteFile(io.RawIOBase):
    def __init__(self, storage: RemoteStorage, object: Object) -> None:
        self._storage, self._object, self._position = storage, object, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._object.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        number, within = divmod(self._position, _BLOCK_BYTES)
        data = self._storage.block(self._object, number)[within : within + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
