"""One writer at a time under a prefix. A bucket has no locks, so the writer keeps renewing a small object."""

import threading
import time
import uuid
from contextlib import suppress

from ..errors import RunError, StorageError
from ..log import log
from .client import Client, Conflict, Span
from .mirror import LEASE

SECONDS_BETWEEN_RENEWALS, SECONDS_UNTIL_STALE = 4.0, 15.0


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
