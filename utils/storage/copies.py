"""This machine's copies of remote objects, which `DATA.REMOTE_CACHE_GB` bounds. Nothing but speed depends on them.

Under a full shuffle no shard is hotter than another, so a set that is in use loses none of its copies. Sets that no
job is using are dropped whole.
"""

import atexit
import fcntl
import itertools
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import VitkilnError, disk_size
from ..files import free_bytes
from ..log import log
from .client import PART_BYTES, Client, Object, Span
from .files import copy_name

_SMALL_AT_ONCE = 64
_SPARE_BYTES = 1 << 30  # Whatever the limit is, checkpoints need some of the disk too.


@contextmanager
def exclusively(path: Path, waits: bool = True) -> Iterator[None]:
    """Unlike `file_lock`, it also keeps out this process's other threads."""
    with open(path, "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX if waits else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _bytes_used(home: Path) -> int:
    with suppress(OSError, ValueError):
        return int((home / "bytes").read_text())
    return 0


class Copies:
    """Those of one set, whose folder in the cache is `home`. Until it is closed, no job drops them."""

    def __init__(self, home: Path, gigabytes: float | None) -> None:
        self._home, self.folder, self.gigabytes = home, home / "copies", gigabytes
        home.mkdir(parents=True, exist_ok=True)
        self._in_use = open(home / "in use", "wb")  # noqa: SIM115 - Its time is that of the last use.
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
            missing = (each for each in objects if not (self.folder / copy_name(each)).exists())
            for is_small, run in itertools.groupby(missing, lambda each: each.size <= PART_BYTES // 8):
                while chunk := list(dict.fromkeys(itertools.islice(run, _SMALL_AT_ONCE if is_small else 1))):
                    if self._stop.is_set() or not self._copy(client, chunk, is_small):
                        return True
            return True
        return False

    def _copy(self, client: Client, chunk: list[Object], are_small: bool) -> bool:
        """Returns whether there was room for all."""
        fitting = self._reserve(chunk)
        contents = (
            ([data] for data in client.read(list(map(Span.whole, fitting))))
            if are_small
            else map(client.parts_of, fitting)
        )
        for object, parts in zip(fitting, contents, strict=True):
            with open(draft := self._home / "draft", "wb") as file:
                file.writelines(itertools.takewhile(lambda _: not self._stop.is_set(), parts))
                if not are_small:
                    file.flush()
                    os.fsync(file.fileno())
            if draft.stat().st_size == object.size:
                draft.rename(self.folder / copy_name(object))
        if len(fitting) < len(chunk):
            log.info(f"The cache is full at {disk_size(self.limit())}, so the rest of {client.url} is read by request")
        return len(fitting) == len(chunk)

    def _recount(self) -> None:
        """A job may have been killed after it reserved room."""
        (self._home / "draft").unlink(missing_ok=True)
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
        """Drops the copies of objects that have changed or are gone, and any that a power cut has left short."""
        sizes = {copy_name(each): each.size for each in objects}
        with os.scandir(self.folder) as entries:
            for entry in entries:
                if sizes.get(entry.name) != entry.stat().st_size:
                    os.unlink(entry.path)

    def wait(self) -> None:
        while self._threads:
            self._threads.pop().join()

    def close(self) -> None:
        self._stop.set()
        self.wait()
        self._in_use.close()
        atexit.unregister(self.close)
