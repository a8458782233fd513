"""Reading images, ranges and records, from a disk or a bucket. `places.storage_of(path)` gives a path's `Storage`."""

import bisect
import errno
import hashlib
import io
import mmap
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, sha256_of, stamp_of
from vitkiln.utils.storage.client import Client, ObjectInfo, Span
from vitkiln.utils.storage.copies import Copies, is_intact

# A file, and the offset and size of a part of it. A size of None stands for the whole file.
Part = tuple[str, int, int | None]

_BLOCK_BYTES, _BLOCKS_AHEAD, _BLOCKS_KEPT = 1 << 20, 32, 256
_MERGED_GAP = 4096


class ArchiveChanged(DataError):
    """The index no longer describes the archive, so no image of it can be trusted. No budget for bad images applies."""


@contextmanager
def open_archive(path: str, stamp: list[int] | None) -> Iterator[int]:
    """Yield a file descriptor, unless the archive has changed: the index's offsets would then give other images."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if stamp_of(descriptor) != stamp:
            raise ArchiveChanged(f"{path} has changed since this run indexed it. Start the run again.")
        yield descriptor
    finally:
        os.close(descriptor)


def _read_span(descriptor: int, offset: int, size: int, mapped: bool) -> bytes | memoryview:
    if not mapped:
        return os.pread(descriptor, size, offset)
    # The map lasts as long as its view. Lasting maps of whole shards would cost each worker page tables for all data.
    skipped = offset % mmap.ALLOCATIONGRANULARITY
    return memoryview(mmap.mmap(descriptor, skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped))[skipped:]


def merged_runs(rows: NDArray[np.int64], row_bytes: int) -> list[NDArray[np.int64]]:
    """Sort the rows into runs of near neighbours, each of which one request serves."""
    rows = np.unique(rows)
    return np.split(rows, np.flatnonzero((np.diff(rows) - 1) * row_bytes > _MERGED_GAP) + 1)


class Storage:
    """A local disk. It keeps no file open, so any process may read."""

    makes_requests = False

    def read(self, path: str) -> bytes:
        with open(path, "rb", 0) as file:
            return file.readall()

    def read_span(self, path: str, offset: int, size: int, stamp: Any, mapped: bool = False) -> bytes | memoryview:
        """Return a range of an archive. `stamp` is the one that it had when it was indexed."""
        with open_archive(path, stamp) as descriptor:
            return _read_span(descriptor, offset, size, mapped)

    def read_rows(self, path: str, dtype: np.dtype[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
        """Return these records of a file that holds nothing else."""
        # Map the file again for each read. A lasting map would keep every page read so far in memory.
        return np.array(np.memmap(path, dtype, "r")[rows])

    def open(self, path: str | Path) -> BinaryIO:
        """Open an archive, to go through it once."""
        return open(path, "rb")

    def forget_blocks(self) -> None:
        """Free what `open` has kept in memory."""

    def require_local(self, path: Path) -> None:
        """Refuse the file unless it is on a disk."""

    def stamp(self, path: str, as_indexed: Any = None) -> Any:
        """Return a value that changes whenever the file does. On a disk, `as_indexed` saves looking."""
        return as_indexed or stamp_of(path)

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def name(self, path: str) -> str:
        """Return the path or URL by which the user knows the file."""
        return path

    def keep_copies(self, paths: Iterable[str]) -> None:
        """Start to copy these files to this machine, if they are remote."""

    @contextmanager
    def fetching(self, parts: Iterable[Part]) -> Iterator[None]:
        """Announce what will be read inside this block, so that a bucket is asked for all of it at once."""
        yield


LOCAL = Storage()


class ObjectTable:
    """The size and ETag of every object under a prefix, in a file that all processes map.

    The file is named for its contents. So a job keeps the versions that it began with, whatever is listed later.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._rows = path, np.asarray(np.load(path, mmap_mode="r"))

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectTable, (self.path,)

    @classmethod
    def write(cls, folder: Path, objects: Sequence[ObjectInfo]) -> "ObjectTable":
        width = max((len(info.etag) for info in objects), default=0) + 1
        dtype = [("hash", "<u8"), ("size", "<u8"), ("etag", f"S{width}")]
        contents = io.BytesIO()
        np.save(contents, np.array(sorted((cls._hash(key), size, etag) for key, size, etag in objects), dtype))
        path = folder / f"{hashlib.sha256(contents.getbuffer()).hexdigest()[:24]}.table"
        if not cls.is_intact(path):
            with atomic_write(path) as file:
                file.write(contents.getbuffer())
        return cls(path)

    @staticmethod
    def is_intact(path: Path) -> bool:
        return path.is_file() and sha256_of(path)[:24] == path.stem

    @staticmethod
    def _hash(key: str) -> int:
        return int.from_bytes(hashlib.blake2b(os.fsencode(key), digest_size=8).digest(), "little")

    def find(self, key: str) -> ObjectInfo | None:
        hashes, wanted = self._rows["hash"], np.uint64(self._hash(key))
        row = bisect.bisect_left(hashes, wanted)  # `searchsorted` would copy the column first.
        if row == len(hashes) or hashes[row] != wanted:
            return None
        _, size, etag = self._rows[row].item()
        return ObjectInfo(key, size, etag.decode())


class RemoteStorage(Storage):
    """The objects that have placeholders under `root`. It prefers a finished copy to a request."""

    makes_requests = True

    def __init__(self, client: Client, table: ObjectTable, root: Path, copies: Copies) -> None:
        self.client, self.table, self._root, self._copies = client, table, f"{root}/", copies
        self._fetched: dict[Span, bytes] = {}
        self._blocks: OrderedDict[Span, bytes] = OrderedDict()
        self._remembered: dict[str, tuple[ObjectInfo, str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fetched": {}, "_blocks": OrderedDict()}

    def remember(self, path: str | Path, info: ObjectInfo) -> None:
        """Take this object for the path from now on, without a look at the table."""
        self._remembered[str(path)] = info, self._copies.path_of(info)

    def _locate(self, path: str) -> tuple[ObjectInfo, str]:
        """Return the path's object, and where its copy would be."""
        if known := self._remembered.get(path):
            return known
        if (info := self.table.find(os.path.normpath(path).removeprefix(self._root))) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.name(path))
        if path.endswith((".tar", ".pixels")):  # There are few of those, and each is asked for again and again.
            self.remember(path, info)
        return info, self._copies.path_of(info)

    def _has_copy(self, info: ObjectInfo, copy: str, reads_a_part: bool = True) -> bool:
        """Return whether the copy can be read. If the server limits requests, reading a part makes the copy first."""
        if is_intact(copy, info):
            return True
        if must_copy := reads_a_part and self.client.limits_requests:
            self._copies.require(info)
        return must_copy

    def _request(self, span: Span) -> bytes:
        fetched = self._fetched.get(span)
        return self.client.read([span])[0] if fetched is None else fetched

    def read(self, path: str) -> bytes:
        info, copy = self._locate(path)
        if self._has_copy(info, copy, reads_a_part=False):
            with suppress(FileNotFoundError):  # Another job may drop a copy at any time.
                return super().read(copy)
        return self._request(Span.whole(info))

    def read_span(self, path: str, offset: int, size: int, stamp: Any, mapped: bool = False) -> bytes | memoryview:
        info, copy = self._locate(path)
        if self._has_copy(info, copy):
            with suppress(FileNotFoundError), open(copy, "rb", 0) as file:
                return _read_span(file.fileno(), offset, size, mapped)
        return self._request(Span(info, offset, size))

    def read_rows(self, path: str, dtype: np.dtype[Any], rows: NDArray[np.int64]) -> NDArray[Any]:
        info, copy = self._locate(path)
        if self._has_copy(info, copy):
            with suppress(FileNotFoundError):
                return super().read_rows(copy, dtype, rows)
        size, runs = dtype.itemsize, merged_runs(rows, dtype.itemsize)
        replies = self.client.read([Span(info, int(run[0]) * size, int(run[-1] - run[0] + 1) * size) for run in runs])
        found = [np.frombuffer(reply, dtype)[run - run[0]] for reply, run in zip(replies, runs, strict=True)]
        return np.concatenate(found)[np.searchsorted(np.concatenate(runs), rows)]

    def open(self, path: str | Path) -> BinaryIO:
        info, copy = self._locate(str(path))
        if self._has_copy(info, copy):
            with suppress(FileNotFoundError):
                return super().open(copy)
        return io.BufferedReader(_RemoteFile(self.client, info, self._blocks))

    def forget_blocks(self) -> None:
        self._blocks.clear()

    def require_local(self, path: Path) -> None:
        raise DataError(
            f"{self.name(str(path))} is not read in place from a URL. Convert it once: vitkiln pack --data-path "
            f"{self.client.url} --to PACKED"
        )

    def stamp(self, path: str, as_indexed: Any = None) -> Any:
        with suppress(FileNotFoundError):
            info, _ = self._locate(path)
            return info.size, info.etag
        return None

    def size(self, path: str) -> int:
        return int(stamp[0]) if (stamp := self.stamp(path)) else 0

    def name(self, path: str) -> str:
        return f"{self.client.url}/{path.removeprefix(self._root)}" if path.startswith(self._root) else self.client.url

    def keep_copies(self, paths: Iterable[str]) -> None:
        def objects() -> Iterator[ObjectInfo]:
            for path in paths:
                with suppress(FileNotFoundError):
                    yield self._locate(path)[0]

        self._copies.fill(objects())

    @contextmanager
    def fetching(self, parts: Iterable[Part]) -> Iterator[None]:
        wanted: dict[Span, None] = {}
        for path, offset, size in parts:
            with suppress(FileNotFoundError):  # Reading it reports that.
                info, copy = self._locate(path)
                if not self._has_copy(info, copy, reads_a_part=size is not None):
                    wanted[Span(info, offset, info.size if size is None else size)] = None
        self._fetched.update(zip(wanted, self.client.read(list(wanted)), strict=True))
        try:
            yield
        finally:
            for span in wanted:
                self._fetched.pop(span, None)


class _RemoteFile(io.RawIOBase):
    """An object as a file. The last blocks stay in `blocks`, since a tar's labels are read in a second pass."""

    def __init__(self, client: Client, info: ObjectInfo, blocks: OrderedDict[Span, bytes]) -> None:
        self._client, self._info, self._blocks, self._position = client, info, blocks, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._info.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        number, within = divmod(self._position, _BLOCK_BYTES)
        if self._block(number) not in self._blocks:
            # While the reading goes straight on, read further and further ahead.
            count = min(_BLOCKS_AHEAD, number + 1) if self._block(number - 1) in self._blocks else 1
            spans = list(map(self._block, range(number, number + count)))
            self._blocks.update(zip(spans, self._client.read(spans), strict=True))
        data = self._blocks[self._block(number)][within : within + len(buffer)]
        while len(self._blocks) > _BLOCKS_KEPT:
            self._blocks.popitem(last=False)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _block(self, number: int) -> Span:
        offset = number * _BLOCK_BYTES
        return Span(self._info, offset, max(0, min(_BLOCK_BYTES, self._info.size - offset)))
