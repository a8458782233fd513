"""A mirror that a job writes into as if it were a local folder, and whose changes then go up.

One writer at a time holds a prefix. A bucket has no locks, so the writer keeps renewing a small object.
"""

import json
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from vitkiln.utils.errors import RunError, StorageError, VitkilnError
from vitkiln.utils.files import atomic_write, stamp_of
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import Client, Conflict, Object, Version
from vitkiln.utils.storage.mirror import LEASE, Mirror, home_of
from vitkiln.utils.storage.table import ObjectTable

SECONDS_BETWEEN_RENEWALS, SECONDS_UNTIL_STALE = 4.0, 15.0
_STAYS_HERE = re.compile(r"(\.partial|\.vitkiln-draft|\.vitkiln-lock|(^|/)\.lock)$|\.vitkiln-work/")
_RUNS_REPORTS = re.compile(r"\.png$|tfevents")
_LEAVES_THE_DISK = re.compile(r"\.(tar|pixels)$|(^|/)epoch_[\d.]+\.(logits|embedding|patches)$")
# A reader takes each of these as a sign that those before it are there.
_LAST = (r"\d{6}\.json$", r"\.logits$", r"\.pth$", r"(manifest|pack)\.json$")


def _is_bulk(key: str) -> bool:
    return bool(_LEAVES_THE_DISK.search(key)) or key.endswith(".pth")


def _stamp(path: Path) -> list[int] | None:
    """The size, two times and the inode."""
    stamp = stamp_of(path)
    return stamp and [*stamp, path.stat().st_ino]


class Lease:
    """Every put is conditional on the last one. So a job that was only paused finds that it has been replaced."""

    def __init__(self, client: Client, advice: str) -> None:
        self._client, self._owner = client, uuid.uuid4().hex
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._version: Version = {}
        self._renewed = 0.0  # By the wall clock, which also runs while the machine is suspended.
        if not self._renew():
            log.info(f"Waiting {SECONDS_UNTIL_STALE:g} s, to see whether the last job in {client.url} is still alive")
            if not (self._is_abandoned() and self._renew()):
                raise RunError(f"Another job is writing to {client.url}. Wait for it, or use another {advice}.")
        self._thread = threading.Thread(target=self._keep_alive, daemon=True)
        self._thread.start()

    def _is_abandoned(self) -> bool:
        """It counts its looks and not the time, since during an outage nobody can renew a lease."""
        pause, first = SECONDS_BETWEEN_RENEWALS / 4, self._client.read_newest(LEASE)[1]
        self._version = first
        for _ in range(math.ceil(SECONDS_UNTIL_STALE / pause)):
            if not self._version or self._version != first:
                break
            time.sleep(pause)
            self._version = self._client.read_newest(LEASE)[1]
        return self._version in (first, {})  # Its job may have just finished.

    def _renew(self, unless_within: float = 0) -> bool:
        """Returns whether the lease is this job's."""
        with self._lock:
            if 0 <= (began := time.time()) - self._renewed < unless_within:
                return True
            with suppress(Conflict):
                self._version = self._client.replace(LEASE, f"{self._owner} {began}".encode(), self._version)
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
        """Call this before each change under the prefix.

        Nobody takes over a lease that was just renewed, and some services allow only one write a second to a key.
        """
        if not self._renew(unless_within=SECONDS_UNTIL_STALE / 2):
            raise RunError(f"Another job has taken over {self._client.url}, so this one writes no more to it.")

    def release(self, is_reachable: bool = True) -> None:
        self._stop.set()
        if is_reachable:
            self._thread.join()
            with suppress(StorageError, RunError):
                self._client.delete(LEASE, self.confirm)


class WritableMirror(Mirror):
    def __init__(self, client: Client) -> None:
        super().__init__(client, home_of(client.url, "-writing"), 0)
        self.lease: Lease | None = None
        self.is_reachable, self._lock = True, threading.Lock()
        self._objects: dict[str, Object] = {}
        self._published: dict[str, list[int] | None] = {}  # Each file's stamp when it last equalled its object.

    def is_real(self, key: str) -> bool:
        """A run compares its reports with those that it wrote before."""
        return super().is_real(key) or bool(_RUNS_REPORTS.search(key))

    def _listing(self) -> list[Object]:
        # A run's own store, in its folder `teacher`, has a mirror and a lease of its own.
        self._objects = {each.key: each for each in super()._listing() if not each.key.startswith("teacher/")}
        return list(self._objects.values())

    def _drop_changed(self, table: ObjectTable, earlier: ObjectTable | None) -> None:
        """Some other machine has written since, so what this one never uploaded is not the run's past any more."""
        (self.home / "current").unlink(missing_ok=True)
        (self.home / "published.json").unlink(missing_ok=True)
        shutil.rmtree(self.root, ignore_errors=True)

    def _current_table(self) -> ObjectTable | None:
        """Without the stamps, nothing tells which files here are still to go up."""
        return None if self._saved_stamps() is None else super()._current_table()

    def _is_sound(self, object: Object) -> bool:
        """A job only replaces a file or appends to it. After any other change, it must not go up over a good object."""
        path, published = self.root / object.key, self._published.get(object.key)
        if not ((now := _stamp(path)) and published):
            return bool(now)
        is_replaced, is_appended = now[3:] != published[3:], now[0] > published[0] and not _is_bulk(object.key)
        if not (is_sound := now[:2] == published[:2] or is_replaced or is_appended):
            path.unlink()  # A checkpoint may have a second name.
        return is_sound

    def _add_missing(self, objects: Sequence[Object]) -> list[Object]:
        self._published = self._saved_stamps() or {}
        added = super()._add_missing(objects)
        self._published |= {each.key: _stamp(self.root / each.key) for each in added}
        self._save_stamps()
        return added

    def sync(self, asked: float | None = None) -> None:
        super().sync(asked)
        self.root.mkdir(exist_ok=True)
        self._published = self._saved_stamps() or {}

    def _saved_stamps(self) -> dict[str, list[int] | None] | None:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.home / "published.json").read_bytes()))
        return None

    def _save_stamps(self) -> None:
        with atomic_write(self.home / "published.json") as file:
            file.write(json.dumps(self._published).encode())

    def make_real(self, path: Path) -> None:
        was_placeholder = path.is_file() and not path.stat().st_size
        super().make_real(path)
        if was_placeholder and (key := self.key_of(path)) in self._published:
            self._published[key] = _stamp(path)
            self._save_stamps()

    def publish(self, only: Collection[Path] | None = None) -> None:
        """Uploads what has changed. Rank 0 does it, since only it has the lease."""
        with self._lock:
            paths = self.root.rglob("*") if only is None else only
            keys = [key for path in paths if path.is_file() and not _STAYS_HERE.search(key := self.key_of(path) or "")]
            changed = [key for key in keys if _stamp(self.root / key) != self._published.get(key)]
            changed = [key for key in changed if not (self._is_unfinished(key) or self.is_placeholder(key))]
            for key in sorted(changed, key=lambda key: [bool(re.search(last, key)) for last in reversed(_LAST)]):
                self._upload(key)

    def _is_unfinished(self, key: str) -> bool:
        """A segment's further outputs have their final names from the start."""
        return (
            key.endswith((".embedding", ".patches", ".members"))
            and not (self.root / key).with_suffix(".logits").exists()
        )

    def _upload(self, key: str) -> None:
        if self.lease is None:
            return
        path, self.is_reachable = self.root / key, False
        stamp = _stamp(path)
        contents = path if _is_bulk(key) else path.read_bytes()  # A log may grow meanwhile.
        size = len(contents) if isinstance(contents, bytes) else path.stat().st_size
        self._objects[key] = Object(key, size, self.client.put(key, contents, self.lease.confirm))
        self.is_reachable = True
        if _LEAVES_THE_DISK.search(key):
            self.put_placeholder(self._objects[key])
            stamp = _stamp(path)
        self._published[key] = stamp
        self._note_state()

    def remove(self, path: Path) -> None:
        with self._lock:
            if self.lease and (key := self.key_of(path)) in self._objects:
                self.client.delete(key, self.lease.confirm)
                del self._objects[key]
                self._note_state()
            path.unlink()

    def move(self, path: Path, target: Path) -> None:
        """The new object is there before the old one goes."""
        self.make_real(path)
        os.link(path, target)
        self.publish([target])
        self.remove(path)

    def _note_state(self) -> None:
        """If the prefix is still so at the next start, this machine's files that never went up are kept."""
        earlier, table = self.storage.table.path, ObjectTable.write(self.home, list(self._objects.values()))
        self._save_stamps()
        self.set_current(table)
        self.use(table)
        if earlier != table.path:
            earlier.unlink(missing_ok=True)

    def finish(self, has_failed: bool) -> None:
        """After a failure, the logs go up if they can. That failure is the one to report."""
        if self.lease and not has_failed:
            self.publish()
        elif self.lease and self.is_reachable:
            with suppress(VitkilnError, OSError):
                self.publish([path for path in self.root.iterdir() if path.name.startswith(("log_", "metrics"))])

    def close(self) -> None:
        if self.lease:
            self.lease.release(self.is_reachable)
        self.copies.close()
