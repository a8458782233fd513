"""The folder `remote` in the cache: downloading into it, and the copies that `DATA.REMOTE_CACHE_GB` bounds.

Each URL has a folder there, its home. Nothing but speed depends on the copies. Under a full shuffle no shard is needed
more than another, so a data set that is in use loses none of its copies. Sets that no job is using are dropped whole.
"""

import atexit
import fcntl
import hashlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vitkiln.utils.cache import cache_folder
from vitkiln.utils.errors import StorageError, VitkilnError, disk_size
from vitkiln.utils.files import free_bytes
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import PART_BYTES, SMALL_BYTES, Client, ObjectInfo, Span

_SMALL_AT_ONCE = 128
_SPARE_BYTES = 1 << 30  # Whatever the limit is, checkpoints need some of the disk too.


def remote_folder() -> Path:
    return cache_folder() / "remote"


@contextmanager
def exclusively(path: Path, waits: bool = True) -> Iterator[None]:
    """Hold a lock that, unlike `file_lock`, also keeps out other threads. A refusal is a `BlockingIOError`."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def download(
    client: Client,
    objects: Iterable[ObjectInfo],
    path_of: Callable[[ObjectInfo], str | Path],
    draft: Path,
    goes_on: Callable[[], bool] = lambda: True,
) -> None:
    """Write each object to its path, by way of `draft`. A large one is given up once `goes_on` returns false."""
    for batch in _batches(objects):
        if len(batch) == 1:
            parts = itertools.takewhile(lambda _: goes_on(), client.read_parts(batch[0]))
            _save(parts, batch[0], path_of(batch[0]), draft)
        else:
            for info, contents in zip(batch, client.read(list(map(Span.whole, batch))), strict=True):
                _save([contents], info, path_of(info), draft)


def _batches(objects: Iterable[ObjectInfo]) -> Iterator[list[ObjectInfo]]:
    """Yield what is requested together: one large object, or many small ones."""
    for is_small, run in itertools.groupby(objects, lambda info: info.size <= SMALL_BYTES):
        while batch := list(dict.fromkeys(itertools.islice(run, _SMALL_AT_ONCE if is_small else 1))):
            yield batch


def _save(parts: Iterable[bytes], info: ObjectInfo, path: str | Path, draft: Path) -> None:
    """Write `path` if the parts make the whole object. Its time is a whole second, which any later write changes."""
    try:
        with open(draft, "wb") as file:
            file.writelines(parts)
            if info.size > SMALL_BYTES:
                file.flush()
                os.fsync(file.fileno())
        if draft.stat().st_size == info.size:
            os.utime(draft, (int(time.time()),) * 2)
            draft.rename(path)
    except OSError as error:
        raise StorageError(
            f"Cannot keep {info.key} in the cache {draft.parent.parent}: {error.strerror}. Make room, or point "
            "VITKILN_CACHE elsewhere."
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def is_intact(path: str | Path, info: ObjectInfo) -> bool:
    """Return whether the file is there, and as `download` left it."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return False
    return status.st_size == info.size and status.st_mtime_ns % 10**9 == 0


def room_for_copies(remote: Path, gigabytes: float | None) -> float:
    """Return the bytes that all copies may take. By default, that is half of what would be free without any."""
    room = sum(map(_bytes_used, remote.iterdir())) + free_bytes(remote)
    return room / 2 if gigabytes is None else max(0, min(gigabytes * 1e9, room - _SPARE_BYTES))


def _bytes_used(home: Path) -> int:
    with suppress(OSError, ValueError):
        return int((home / "bytes").read_text())
    return 0


def _set_bytes_used(home: Path, count: int) -> None:
    """Record the size of a home's copies. The caller must hold the lock `room`."""
    (home / "bytes").write_text(str(count))


def _idle_homes(remote: Path) -> Iterator[Path]:
    """Yield the homes that no job is using, the least recently used first. The caller must hold the lock `room`."""
    for marker in sorted(remote.glob("*/in use"), key=os.path.getmtime):
        with suppress(OSError), exclusively(marker, waits=False):
            yield marker.parent


def _remove_leftovers(remote: Path) -> None:
    """Delete the drafts of killed jobs, and the archives that `pack` has downloaded."""
    for home in _idle_homes(remote):
        # Only a folder that is written to has drafts among its files. Another may have millions of files.
        among_files = home.glob("files/**/*.vitkiln-draft") if home.name.endswith("-writing") else []
        with suppress(OSError):
            for draft in [*home.glob("*draft"), *among_files]:
                draft.unlink()
            if "-packing-" in home.name:
                shutil.rmtree(home)


class Copies:
    """This machine's copies of one URL's objects. Until it is closed, no job drops anything in its `home`."""

    def __init__(self, client: Client, home: Path, gigabytes: float | None) -> None:
        self._client, self._home, self._folder, self._gigabytes = client, home, home / "copies", gigabytes
        self._stop, self._threads = threading.Event(), list[threading.Thread]()
        home.parent.mkdir(exist_ok=True)
        with exclusively(home.parent / "room"):
            _remove_leftovers(home.parent)
            self._folder.mkdir(parents=True, exist_ok=True)
            # Its time is that of the last use. NFS gives a shared lock only on a file that is open for reading.
            self._in_use = open(home / "in use", "w+b")  # noqa: SIM115
            fcntl.flock(self._in_use, fcntl.LOCK_SH)

    def __getstate__(self) -> dict[str, Any]:
        """Leave the lock and the background copying with this process."""
        return {"_client": self._client, "_home": self._home, "_folder": self._folder, "_gigabytes": 0}

    def path_of(self, info: ObjectInfo) -> str:
        """Return where the copy of this version of the object would be."""
        return f"{self._folder}/{hashlib.blake2b(ascii(tuple(info)).encode(), digest_size=12).hexdigest()}"

    def require(self, info: ObjectInfo) -> None:
        """Copy the object now, even beyond the limit. Other processes that need it wait."""
        with exclusively(self._home / "downloading"):
            if is_intact(self.path_of(info), info):
                return
            if info.size > free_bytes(self._home) - _SPARE_BYTES:
                raise StorageError(
                    f"{self._client.url} allows too few requests to be read in place, and the disk of "
                    f"{self._home.parent} has no room for {info.key}. Make room, or point VITKILN_CACHE elsewhere."
                )
            if info.size > PART_BYTES:
                log.info(f"Downloading {self._client.url}/{info.key} ({disk_size(info.size)})")
            download(self._client, [info], self.path_of, self._home / "download.draft")
            with exclusively(self._home.parent / "room"):
                _set_bytes_used(self._home, _bytes_used(self._home) + info.size)

    def fill(self, objects: Iterable[ObjectInfo]) -> None:
        """Start to copy the objects in the background, as far as there is room."""
        if self._gigabytes != 0:
            atexit.register(self.close)
            self._threads.append(threading.Thread(target=self._fill_in_turn, args=(objects,), daemon=True))
            self._threads[-1].start()

    def _fill_in_turn(self, objects: Iterable[ObjectInfo]) -> None:
        """Wait until no other thread of this machine is filling this home, and then fill it."""
        try:
            while not self._stop.is_set():
                with suppress(BlockingIOError), exclusively(self._home / "filling", waits=False):
                    return self._fill(objects)
                self._stop.wait(0.2)
        except (VitkilnError, OSError) as error:
            log.warning(f"No more of {self._client.url} is copied to this machine. {error}")

    def _fill(self, objects: Iterable[ObjectInfo]) -> None:
        remote, draft = self._home.parent, self._home / "download.draft"
        with exclusively(remote / "room"):  # Count again: a job may have been killed after it reserved room.
            _set_bytes_used(self._home, sum(map(os.path.getsize, self._folder.iterdir())))
        for batch in _batches(self._missing(objects)):
            if self._stop.is_set():
                return
            fitting = self._reserve(batch)
            with exclusively(self._home / "downloading"):
                download(self._client, self._missing(fitting), self.path_of, draft, lambda: not self._stop.is_set())
            if len(fitting) < len(batch):
                limit = disk_size(room_for_copies(remote, self._gigabytes))
                log.info(f"The cache is full at {limit}, so the rest of {self._client.url} is read by request")
                return

    def _missing(self, objects: Iterable[ObjectInfo]) -> Iterator[ObjectInfo]:
        return (info for info in objects if not is_intact(self.path_of(info), info))

    def _reserve(self, objects: list[ObjectInfo]) -> list[ObjectInfo]:
        """Take room for the objects, from idle homes if need be. Return the first ones, as many as fit."""
        remote = self._home.parent
        with exclusively(remote / "room"):
            limit = room_for_copies(remote, self._gigabytes)
            room, wanted = limit - sum(map(_bytes_used, remote.iterdir())), sum(info.size for info in objects)
            for home in _idle_homes(remote):
                if room < wanted and objects[0].size <= limit:
                    room += _bytes_used(home)
                    shutil.rmtree(home / "copies", ignore_errors=True)
                    _set_bytes_used(home, 0)
            totals = [total for total in itertools.accumulate(info.size for info in objects) if total <= room]
            _set_bytes_used(self._home, _bytes_used(self._home) + max(totals, default=0))
            return objects[: len(totals)]

    def keep_only(self, objects: Iterable[ObjectInfo]) -> None:
        """Drop the copies of all other objects and versions, and any that are damaged."""
        wanted = {self.path_of(info): info for info in objects}
        for path in map(str, self._folder.iterdir()):
            if not (path in wanted and is_intact(path, wanted[path])):
                os.unlink(path)

    def wait(self, seconds: float | None = None) -> None:
        """Wait for the background copying to end."""
        while self._threads:
            self._threads.pop().join(seconds)

    def close(self) -> None:
        """Stop copying, and let other jobs drop the copies."""
        self._stop.set()
        self.wait(10)  # During an outage, a request goes on for minutes.
        self._in_use.close()
        atexit.unregister(self.close)
        with suppress(OSError), exclusively(self._home.parent / "room"):
            _remove_leftovers(self._home.parent)
