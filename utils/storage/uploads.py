"""Writing to a bucket. A job works in a local folder that starts as the bucket is, and puts files up from there.

One job at a time writes to a prefix. A bucket has no locks, so that job keeps renewing a small object, the lease.
"""

import math
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from vitkiln.utils.errors import RunError, StorageError, VitkilnError
from vitkiln.utils.files import file_lock, folder_in_use, stamp_of
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import Client, Conflict, ObjectInfo, Version
from vitkiln.utils.storage.mirror import BULK, LEASE, Mirror, home_of
from vitkiln.utils.storage.services import client_for

SECONDS_BETWEEN_RENEWALS, SECONDS_UNTIL_STALE = 4.0, 15.0
_TEMPORARY = re.compile(r"(\.partial|\.vitkiln-draft|\.vitkiln-lock|(^|/)\.lock)$|\.vitkiln-work/")


class Lease:
    """The right to write under a prefix. Renewals are conditional, so a paused job finds that it has been replaced."""

    def __init__(self, client: Client, flags: str) -> None:
        self._client, self._owner = client, uuid.uuid4().hex
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._version: Version = {}
        self.is_reachable = True  # False after a failed upload. Further requests would only delay its error.
        self._renewed = 0.0  # By the wall clock, which also runs while the machine is suspended.
        if not self._renew():
            log.info(f"Waiting {SECONDS_UNTIL_STALE:g} s, to see whether the last job in {client.url} is still alive")
            if not (self._is_abandoned() and self._renew()):
                raise folder_in_use(client.url, flags)
        self._thread = threading.Thread(target=self._keep_alive, daemon=True)
        self._thread.start()

    def _is_abandoned(self) -> bool:
        """Watch for a renewal. Count the looks and not the time, since during an outage nobody can renew."""
        pause, first = SECONDS_BETWEEN_RENEWALS / 4, self._client.read_newest(LEASE)[1]
        self._version = first
        for _ in range(math.ceil(SECONDS_UNTIL_STALE / pause)):
            if not self._version or self._version != first:
                break
            time.sleep(pause)
            self._version = self._client.read_newest(LEASE)[1]
        return self._version in (first, {})  # Its job may have just finished.

    def _renew(self, unless_within: float = 0) -> bool:
        """Return whether the lease is this job's."""
        with self._lock:
            if 0 <= (began := time.time()) - self._renewed < unless_within:
                return True
            with suppress(Conflict):
                self._version = self._client.put_if_unchanged(LEASE, f"{self._owner} {began}".encode(), self._version)
                self._renewed = began
                return True
            # A put whose reply was lost has been sent again, and has then met itself.
            contents, version = self._client.read_newest(LEASE)
            if is_ours := contents.startswith(self._owner.encode()):
                self._version = version
            return is_ours

    def _keep_alive(self) -> None:
        while not self._stop.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(StorageError):  # The next upload reports it, if it lasts.
                if not self._renew():
                    return

    def confirm(self) -> None:
        """Raise unless this job still has the lease. Call it before each change under the prefix.

        Nobody takes over a lease that was just renewed, and some services allow only one write a second to a key.
        """
        if not self._renew(unless_within=SECONDS_UNTIL_STALE / 2):
            raise RunError(f"Another job has taken over {self._client.url}, so this one writes no more to it.")

    def close(self) -> None:
        self._stop.set()
        if self.is_reachable:
            self._thread.join()
            with suppress(StorageError, RunError):
                self._client.delete(LEASE, self.confirm)


class WorkingFolder(Mirror):
    """A mirror to write in. Only the process that has `claimed` it can change the bucket."""

    def __init__(self, url: str) -> None:
        super().__init__(client_for(url), home_of(url, "-writing"))
        self._stamps: dict[Path, object] = {}  # Each file's, when it last equalled its object.

    def is_downloaded(self, key: str) -> bool:
        """Also take a run's pictures, which it checks before it replaces them, and its TensorBoard events."""
        return super().is_downloaded(key) or key.endswith(".png") or "tfevents" in key

    def _listing(self) -> list[ObjectInfo]:
        # A run's own store, in its folder `teacher`, has a working folder and a lease of its own.
        return [info for info in super()._listing() if not info.key.startswith("teacher/")]

    def _trusted_table(self) -> None:
        """Trust no file of an earlier job. It may be damaged, or another machine may have gone on from the bucket's."""

    def sync(self, unless_since: float = math.inf) -> None:
        super().sync(unless_since)
        self.root.mkdir(exist_ok=True)

    @contextmanager
    def claimed(self, flags: str, is_run: bool) -> Iterator[None]:
        """Hold the lease, start from the bucket's files, and at the end put up what is left.

        After a failure, that is done only for a run's folder, whose log tells why. Another's files may be unfinished.
        """
        with file_lock(self.home / "writing", waits=False) as is_free:
            if not is_free:  # A paused job loses its lease, but would go on writing in this very folder.
                raise folder_in_use(self.client.url, flags)
            self.client.listing()  # Some servers would make a misspelt bucket at the first put.
            with closing(Lease(self.client, flags)) as self._lease:
                self.sync()
                self._stamps = {path: _stamp(path) for path in self.root.rglob("*")}
                try:
                    yield
                except BaseException:
                    if is_run and self._lease.is_reachable:
                        with suppress(VitkilnError, OSError):  # The first failure is the one to report.
                            self.put_folder(self.root)
                    raise
                self.put_folder(self.root)

    def fetch(self, path: Path) -> bool:
        if is_fetched := super().fetch(path):
            self._stamps[path] = _stamp(path)
        return is_fetched

    def put(self, path: Path) -> None:
        """Upload the file, unless the bucket has it as it is. A shard or segment then leaves the disk."""
        key, stamp = self.key_of(path), _stamp(path)
        if stamp == self._stamps.get(path) or self._is_placeholder(path):
            return
        self._lease.is_reachable = False
        info = self.client.put(key, path, self._lease.confirm)
        self._lease.is_reachable = True
        if BULK.search(key) and not self.is_downloaded(key):
            self.storage.remember(path, info)
            self._write_placeholder(info)
            stamp = _stamp(path)
        self._stamps[path] = stamp

    def _is_placeholder(self, path: Path) -> bool:
        """Tell by the contents, since a `touch` or `chmod` of the cache changes every stamp."""
        with open(path, "rb") as file:
            return not (self.is_downloaded(self.key_of(path)) or any(file.read(1 << 16)))

    def put_folder(self, folder: Path, last: str = "") -> None:
        paths = [path for path in folder.rglob("*") if path.is_file() and not _TEMPORARY.search(self.key_of(path))]
        for path in sorted(paths, key=lambda path: (fnmatch(path.name, last), path)):
            self.put(path)

    def delete(self, path: Path) -> None:
        """Delete the path's object."""
        self.client.delete(self.key_of(path), self._lease.confirm)
        self._stamps.pop(path, None)


def _stamp(path: Path) -> object:
    """Add the inode, which shows a replaced file even where times are whole seconds."""
    return stamp_of(path), path.lstat().st_ino
