"""A mirror that a job writes into as if it were a local folder, and whose changes then go up.

One writer at a time holds a prefix. A bucket has no locks, so the writer keeps renewing a small object.
"""

import json
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import RunError, StorageError, VitkilnError
from ..files import atomic_write, stamp_of
from ..log import log
from .client import Client, Conflict, Object, Span
from .mirror import LEASE, Mirror, home_of
from .table import ObjectTable

SECONDS_BETWEEN_RENEWALS, SECONDS_UNTIL_STALE = 4.0, 15.0
_STAYS_HERE = re.compile(r"(\.partial|\.vitkiln-draft|(^|/)\.lock)$")
_RUNS_REPORTS = re.compile(r"\.png$|tfevents")
_LEAVES_THE_DISK = re.compile(r"\.(tar|pixels)$|(^|/)epoch_[\d.]+\.(logits|embedding|patches)$")
# A reader takes each of these as a sign that those before it are there.
_LAST = (r"\d{6}\.json$", r"\.logits$", r"\.pth$", r"(manifest|pack)\.json$")


class Lease:
    """Every put is conditional on the last one. So a job that was only paused finds that it has been replaced."""

    def __init__(self, client: Client, advice: str) -> None:
        self._client, self._owner, self._lock, self._stop = (
            client,
            uuid.uuid4().hex,
            threading.Lock(),
            threading.Event(),
        )
        self._etag = ""
        if not self._put():
            log.info(f"Waiting {SECONDS_UNTIL_STALE:g} s, to see whether the last job in {client.url} is still alive")
            self._etag, deadline = self._their_etag(), time.monotonic() + SECONDS_UNTIL_STALE
            while time.monotonic() < deadline and self._etag and self._their_etag() == self._etag:
                time.sleep(SECONDS_BETWEEN_RENEWALS / 4)
            self._etag = self._etag if self._their_etag() else ""  # It may have just finished.
            if not self._put():
                raise RunError(f"Another job is writing to {client.url}. Wait for it, or use another {advice}.")
        self._thread = threading.Thread(target=self._keep_alive, daemon=True)
        self._thread.start()

    def _their_etag(self) -> str:
        (found,) = self._client.look_up([LEASE])
        return found.etag if found else ""

    def _put(self) -> bool:
        with self._lock:
            with suppress(Conflict):
                self._etag = self._client.put(LEASE, f"{self._owner} {time.time_ns()}".encode(), self._etag)
                return True
            # A put whose reply was lost has been sent again, and has then met itself.
            (found,) = self._client.look_up([LEASE])
            with suppress(StorageError):
                if found and self._client.read([Span.whole(found)])[0].startswith(self._owner.encode()):
                    self._etag = found.etag
                    return True
            return False

    def _keep_alive(self) -> None:
        while not self._stop.wait(SECONDS_BETWEEN_RENEWALS):
            with suppress(StorageError):  # The next upload reports it, if it lasts.
                if not self._put():
                    return

    def confirm(self) -> None:
        """Call this before each change under the prefix."""
        if not self._put():
            raise RunError(f"Another job has taken over {self._client.url}, so this one writes no more to it.")

    def release(self, is_reachable: bool = True) -> None:
        self._stop.set()
        self._thread.join(None if is_reachable else 0)
        with suppress(StorageError):
            if is_reachable and self._put():
                self._client.delete(LEASE)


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

    def _add_missing(self, objects: Sequence[Object]) -> list[Object]:
        added = super()._add_missing(objects)
        self._published = self._saved_stamps() | {each.key: stamp_of(self.root / each.key) for each in added}
        self._save_stamps()
        return added

    def sync(self, asked: float | None = None) -> None:
        super().sync(asked)
        self.root.mkdir(exist_ok=True)
        self._published = self._saved_stamps()

    def _saved_stamps(self) -> dict[str, list[int] | None]:
        with suppress(FileNotFoundError):
            return dict(json.loads((self.home / "published.json").read_bytes()))
        return {}

    def _save_stamps(self) -> None:
        with atomic_write(self.home / "published.json") as file:
            file.write(json.dumps(self._published).encode())

    def make_real(self, path: Path) -> None:
        was_placeholder = path.is_file() and not path.stat().st_size
        super().make_real(path)
        if was_placeholder and (key := self.key_of(path)) in self._published:
            self._published[key] = stamp_of(path)

    def publish(self, only: Collection[Path] | None = None) -> None:
        """Uploads what has changed. Rank 0 does it, since only it has the lease."""
        with self._lock:
            paths = self.root.rglob("*") if only is None else only
            keys = [key for path in paths if path.is_file() and not _STAYS_HERE.search(key := self.key_of(path) or "")]
            changed = [key for key in keys if stamp_of(self.root / key) != self._published.get(key)]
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
        is_bulk = bool(_LEAVES_THE_DISK.search(key)) or key.endswith(".pth")
        stamp = stamp_of(path)
        contents = path if is_bulk else path.read_bytes()  # A log may grow meanwhile.
        size = len(contents) if isinstance(contents, bytes) else path.stat().st_size
        self.lease.confirm()
        self._objects[key] = Object(key, size, self.client.put(key, contents))
        self.is_reachable = True
        if _LEAVES_THE_DISK.search(key):
            self.put_placeholder(self._objects[key])
            stamp = stamp_of(path)
        self._published[key] = stamp
        self._note_state()

    def remove(self, path: Path) -> None:
        with self._lock:
            if self.lease and (key := self.key_of(path)) in self._objects:
                self.lease.confirm()
                self.client.delete(key)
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
