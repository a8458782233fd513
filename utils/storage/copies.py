"""This machine's copies of remote objects, which `DATA.REMOTE_CACHE_GB` bounds. Nothing but speed depends on them.

Under a full shuffle no shard is hotter than another, so a set that is in use loses none of its copies. Sets that no
job is using are dropped whole.
"""

import atexit
import fcntl
import hashlib
import itertools
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vitkiln.utils.errors import StorageError, VitkilnError, disk_size
from vitkiln.utils.files import free_bytes
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import PART_BYTES, SMALL_BYTES, Client, Object, Span

_SMALL_AT_ONCE = 64
_SPARE_BYTES = 1 << 30  # Whatever the limit is, checkpoints need some of the disk too.


@contextmanager
def exclusively(path: Path, waits: bool = True) -> Iterator[None]:
    """Unlike `file_lock`, it also keeps out this process's other threads."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def copy_name(object: Object) -> str:
    return hashlib.blake2b(ascii(tuple(object)).encode(), digest_size=12).hexdigest()


def save(parts: Iterable[bytes], object: Object, path: Path, draft: Path) -> None:
    """`path` appears only if the parts make the whole object. Its time is a whole second, which any write changes."""
    try:
        with open(draft, "wb") as file:
            file.writelines(parts)
            if object.size > SMALL_BYTES:
                file.flush()
                os.fsync(file.fileno())
        if draft.stat().st_size == object.size:
            os.utime(draft, (int(time.time()),) * 2)
            draft.rename(path)
    except OSError as error:
        raise StorageError(
            f"Cannot keep {object.key} in the cache {draft.parent.parent}: {error.strerror}. Make room, or point "
            "VITKILN_CACHE elsewhere."
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def is_intact(path: str | Path, object: Object) -> bool:
    """Whether the file is there, and as `save` left it."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return False
    return status.st_size == object.size and status.st_mtime_ns % 10**9 == 0


def require_copy(client: Client, object: Object, copy: Path) -> None:
    """Makes it now, even beyond the limit. Other processes that need it wait."""
    home = copy.parent.parent
    with exclusively(home / "downloading"):
        if is_intact(copy, object):
            return
        if object.size > free_bytes(home) - _SPARE_BYTES:
            raise StorageError(
                f"{client.url} allows too few requests to be read in place, and the disk of {home.parent} has no room "
                f"for {object.key}. Make room, or point VITKILN_CACHE elsewhere."
            )
        if object.size > PART_BYTES:
            log.info(f"Downloading {client.url}/{object.key} ({disk_size(object.size)})")
        save(client.parts_of(object), object, copy, home / "download.draft")
        with exclusively(home.parent / "room"):
            (home / "bytes").write_text(str(_bytes_used(home) + object.size))


def _remove_leftovers(homes: Path) -> None:
    """Of killed jobs: their drafts, and the archives that `pack` had downloaded."""
    for home in (path.parent for path in homes.glob("*/in use")):
        with suppress(OSError), exclusively(home / "in use", waits=False):
            # Only a folder that is written to has drafts among its files. Another may have millions of files.
            among_files = home.glob("files/**/*.vitkiln-draft") if home.name.endswith("-writing") else []
            for draft in [*home.glob("*draft"), *among_files]:
                draft.unlink()
            if "-packing-" in home.name:
                shutil.rmtree(home)


def _bytes_used(home: Path) -> int:
    with suppress(OSError, ValueError):
        return int((home / "bytes").read_text())
    return 0


class Copies:
    """Those of one set, whose folder in the cache is `home`. Until it is closed, no job drops them."""

    def __init__(self, home: Path, gigabytes: float | None) -> None:
        self._home, self.folder, self.gigabytes = home, home / "copies", gigabytes
        home.parent.mkdir(exist_ok=True)
        with exclusively(home.parent / "room"):
            _remove_leftovers(home.parent)
            home.mkdir(exist_ok=True)
            # Its time is that of the last use. NFS gives a shared lock only on a file that is open for reading.
            self._in_use = open(home / "in use", "w+b")  # noqa: SIM115
            fcntl.flock(self._in_use, fcntl.LOCK_SH)
        self.folder.mkdir(exist_ok=True)
        self._stop, self._threads = threading.Event(), list[threading.Thread]()
        atexit.register(self.close)

    def limit(self) -> float:
        """By default, half of what the disk would have free without any copies."""
        used = sum(map(_bytes_used, self._home.parent.iterdir()))
        room = used + free_bytes(self._home)
        return room / 2 if self.gigabytes is None else max(0, min(self.gigabytes * 1e9, room - _SPARE_BYTES))

    def fill(self, client: Client, objects: Iterable[Object]) -> None:
        """In the background, as far as there is room. On a machine, one process at a time does it."""
        if self.gigabytes != 0:
            self._threads.append(threading.Thread(target=self._fill, args=(client, objects), daemon=True))
            self._threads[-1].start()

    def _fill(self, client: Client, objects: Iterable[Object]) -> None:
        try:
            while not self._try_filling(client, objects) and not self._stop.wait(0.2):
                pass
        except (VitkilnError, OSError) as error:
            log.warning(f"No more of {client.url} is copied to this machine. {error}")

    def _try_filling(self, client: Client, objects: Iterable[Object]) -> bool:
        with suppress(BlockingIOError), exclusively(self._home / "filling", waits=False):
            self._recount()
            missing = (each for each in objects if not is_intact(self.folder / copy_name(each), each))
            for is_small, run in itertools.groupby(missing, lambda each: each.size <= SMALL_BYTES):
                while chunk := list(dict.fromkeys(itertools.islice(run, _SMALL_AT_ONCE if is_small else 1))):
                    if self._stop.is_set() or not self._copy(client, chunk, is_small):
                        return True
            return True
        return False

    def _copy(self, client: Client, chunk: list[Object], are_small: bool) -> bool:
        """Returns whether there was room for all."""
        fitting = self._reserve(chunk)
        if are_small:
            for object, contents in zip(fitting, client.read(list(map(Span.whole, fitting))), strict=True):
                save([contents], object, self.folder / copy_name(object), self._home / "filling.draft")
        elif fitting:
            (object,) = fitting
            parts = itertools.takewhile(lambda _: not self._stop.is_set(), client.parts_of(object))
            with exclusively(self._home / "downloading"):
                if not is_intact(copy := self.folder / copy_name(object), object):
                    save(parts, object, copy, self._home / "download.draft")
        if len(fitting) < len(chunk):
            log.info(f"The cache is full at {disk_size(self.limit())}, so the rest of {client.url} is read by request")
        return len(fitting) == len(chunk)

    def _recount(self) -> None:
        """A job may have been killed after it reserved room."""
        with exclusively(self._home.parent / "room"), os.scandir(self.folder) as entries:
            (self._home / "bytes").write_text(str(sum(entry.stat().st_size for entry in entries)))

    def _reserve(self, objects: list[Object]) -> list[Object]:
        """Returns the first ones, as many as fit."""
        with exclusively(self._home.parent / "room"):
            homes, limit = [path.parent for path in self._home.parent.glob("*/in use")], self.limit()
            room, wanted = limit - sum(map(_bytes_used, homes)), sum(each.size for each in objects)
            for home in sorted(filter(_bytes_used, homes), key=lambda home: (home / "in use").stat().st_mtime):
                if room < wanted and objects[0].size <= limit:
                    with suppress(BlockingIOError), exclusively(home / "in use", waits=False):
                        room += _bytes_used(home)
                        shutil.rmtree(home / "copies", ignore_errors=True)
                        (home / "bytes").write_text("0")
            totals = [total for total in itertools.accumulate(each.size for each in objects) if total <= room]
            (self._home / "bytes").write_text(str(_bytes_used(self._home) + max(totals, default=0)))
            return objects[: len(totals)]

    def keep_only(self, objects: Iterable[Object]) -> None:
        """Drops the copies of objects that have changed or are gone, and any that are damaged."""
        named = {copy_name(each): each for each in objects}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if not (entry.name in named and is_intact(entry.path, named[entry.name])):
                    os.unlink(entry.path)

    def wait(self, seconds: float | None = None) -> None:
        while self._threads:
            self._threads.pop().join(seconds)

    def close(self) -> None:
        self._stop.set()
        self.wait(10)  # During an outage, a request goes on for minutes.
        self._in_use.close()
        atexit.unregister(self.close)
