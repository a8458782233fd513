"""Requests to one prefix of a bucket, or one folder on a web server: sent through obstore, retried and explained."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from vitkiln.utils.errors import AccessRefused, DataError, StorageError, VitkilnError
from vitkiln.utils.log import log
from vitkiln.utils.storage.urls import scrubbed

T = TypeVar("T")

SECONDS_OF_SILENCE, SECONDS_OF_RETRYING, SECONDS_A_PART = 30.0, 120.0, 120.0
SMALL_BYTES, PART_BYTES = 1 << 20, 8 << 20
_AT_ONCE, _PARTS_AT_ONCE = 128, 4  # An upload's parts share the line, which must then carry 2.3 Mbit/s.
_TRANSIENT = re.compile(r"HTTP error|status code: (408|429|50[^1]|5[1-9]\d)|InternalError|SlowDown|RequestTimeout<")
_METADATA_SERVICE = re.compile("/latest/api/token|/computeMetadata/|/metadata/identity/")

# What a conditional put compares: `e_tag` on S3 and Azure, and `version`, the object's generation, on Google's service.
Version = dict[str, str]


class ObjectInfo(NamedTuple):
    key: str
    size: int
    etag: str


class Span(NamedTuple):
    """A range of an object's bytes."""

    info: ObjectInfo
    offset: int
    size: int

    @classmethod
    def whole(cls, info: ObjectInfo) -> "Span":
        return cls(info, 0, info.size)


class Conflict(Exception):
    """The condition of a put did not hold."""


class RequestFailed(Exception):
    """A failed request of another library, in obstore's words, so that one rule says what is retried."""

    def __init__(self, status: int | None, error: Exception) -> None:
        super().__init__(f"status code: {status}: {error}" if status else f"HTTP error: {error}")


class _RangeIgnored(Exception):
    """The server answered a request for a range with the whole object."""


def _version_in(reply: dict[str, Any]) -> Version:
    return {name: reply[name] for name in ("e_tag", "version") if reply[name]}


def import_obstore() -> Any:
    try:
        import obstore
    except ImportError:
        raise DataError("A URL needs an extra. In vitkiln's folder, run: pip install '.[remote]'") from None
    return obstore


@cache
def _event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Return this process's loop. It has a thread of its own, since a notebook's main thread already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _map_concurrently(call: Callable[[Any], Awaitable[T]], items: Sequence[Any], limit: int = _AT_ONCE) -> list[T]:
    """Return `call(item)` for each item, with up to `limit` calls under way. After an error, no further one starts."""
    results: list[Any] = [None] * len(items)
    waiting, errors = iter(enumerate(items)), []

    async def work() -> None:
        for number, item in waiting:
            try:
                results[number] = await call(item)
            except Exception as error:
                errors.append(error)
            if errors:  # Requests that are under way still end, so that none outlives the process.
                return

    async def run() -> None:
        await asyncio.gather(*(work() for _ in items[:limit]))

    if items:
        asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid())).result()
    if errors:
        raise errors[0]
    return results


class Client:
    """Lists, reads and writes the objects under `url`. It can be pickled, but does not survive a fork."""

    compares_etags = True
    limits_requests = False  # Whether it allows too few requests to serve each image by its own.

    def __init__(self, url: str) -> None:
        self.url, self._ignores_ranges = url, False
        self._stores: dict[bool, Any] = {}
        self._next_warning = 0.0
        # A fork server's workers have the environment of its start, which a program may have changed since.
        self._environment = {name: value for name, value in os.environ.items() if re.match("AWS_|AZURE_|GOOGLE_", name)}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    def _store(self, for_large_puts: bool = False) -> Any:
        """Return obstore's store. Large puts have their own, since obstore's `read_timeout` covers a whole upload."""
        if (store := self._stores.get(for_large_puts)) is None:
            os.environ.update(self._environment)
            wait = timedelta(seconds=SECONDS_A_PART if for_large_puts else SECONDS_OF_SILENCE)
            # Plain HTTP is only used where the user's URL or endpoint says so.
            options = {"read_timeout": wait, "timeout": timedelta(days=1), "allow_http": True}
            # These retries take under a second, and save a listing or an upload from starting again.
            retry = {"max_retries": 2, "retry_timeout": wait}
            store = self._stores[for_large_puts] = self._connect(client_options=options, retry_config=retry)
        return store

    def _connect(self, **settings: Any) -> Any:
        literal = quote(self.url, ":/")  # A key may hold # or %, which mean something else in a URL.
        return import_obstore().store.from_url(literal, **settings)

    def _retrying(self, action: str, key: str, call: Callable[[], T]) -> T:
        failures: list[float] = []
        while True:
            try:
                return call()
            except Exception as error:
                time.sleep(self._pause_after(error, action, key, failures))

    async def _retrying_async(self, action: str, key: str, call: Callable[[], Awaitable[T]]) -> T:
        failures: list[float] = []
        while True:
            try:
                return await call()
            except Exception as error:
                await asyncio.sleep(self._pause_after(error, action, key, failures))

    def _pause_after(self, error: Exception, action: str, key: str, failures: list[float]) -> float:
        """Return the seconds until the next attempt, or raise. `failures` collects the times of a request's failures.

        obstore's own retries would not do: they skip conditional puts and some broken connections, and are silent.
        """
        request_errors = import_obstore().exceptions.BaseError | RequestFailed | FileNotFoundError | ValueError
        if isinstance(error, VitkilnError) or not isinstance(error, request_errors):
            raise error
        failures.append(now := time.monotonic())
        waited, patience = now - failures[0], self._seconds_to_retry(str(error), action)
        if waited >= patience:
            raise self._explain(error, action, key, waited) from None
        if waited > 2 and now > self._next_warning:
            self._next_warning = now + 60
            log.warning(f"Cannot {action} {self.url}. Trying for up to {patience:g} s. {scrubbed(str(error))}")
        return min(0.1 * 2.0 ** min(len(failures), 10), 4)

    def _seconds_to_retry(self, failure: str, action: str) -> float:
        lacks_credentials = action == "list" and _METADATA_SERVICE.search(failure)  # A job's first request lists.
        return SECONDS_OF_RETRYING if _TRANSIENT.search(failure) and not lacks_credentials else 0

    def _explain(self, error: Exception, action: str, key: str, waited: float) -> StorageError:
        errors, text, where = import_obstore().exceptions, str(error), f"{self.url}/{key}".rstrip("/")
        if _METADATA_SERVICE.search(text):
            return StorageError(f"There are no credentials for {self.url}, in the environment or as a machine's role.")
        if re.search("NoSuchBucket|ContainerNotFound", text) or (action == "list" and "404 Not Found" in text):
            return StorageError(f"There is no bucket {self.url.split('/')[2]}. Check its name and the endpoint.")
        is_refused = isinstance(error, errors.PermissionDeniedError | errors.UnauthenticatedError)
        if is_refused or re.search("403 Forbidden|401 Unauthorized|ExpiredToken", text):
            return AccessRefused(
                f"The credentials were refused, or may not {action} {where}. Check them, and whether they have "
                f"expired. {scrubbed(text)}"
            )
        if action == "read" and isinstance(error, errors.PreconditionError | FileNotFoundError):
            return self._changed_error(key)
        return StorageError(f"Cannot {action} {where}{', even after retrying' if waited else ''}: {scrubbed(text)}")

    def _changed_error(self, key: str) -> StorageError:
        return StorageError(f"{self.url}/{key} has changed or is gone since this run listed it. Start the run again.")

    def listing(self) -> list[ObjectInfo]:
        """Return every object under the URL, with keys relative to it."""
        return self._retrying("list", "", self._list)

    def _list(self) -> list[ObjectInfo]:
        pages = self._store().list(chunk_size=1000)
        return [ObjectInfo(each["path"], each["size"], each["e_tag"] or "") for page in pages for each in page]

    def look_up(self, keys: Sequence[str]) -> list[ObjectInfo | None]:
        """Return each key's object, or None if there is none."""

        async def head(key: str) -> ObjectInfo | None:
            with suppress(FileNotFoundError):
                found = await self._store().head_async(key)
                return ObjectInfo(key, found["size"], found["e_tag"] or f"W/{found['last_modified']} {found['size']}")
            return None

        return _map_concurrently(lambda key: self._retrying_async("read", key, lambda: head(key)), keys)

    def read_newest(self, key: str) -> tuple[bytes, Version]:
        """Return a small object's present contents and version. Both are empty if there is none."""

        def get() -> tuple[bytes, Version]:
            with suppress(FileNotFoundError):
                reply = self._store().get(key)
                version = _version_in(reply.meta)
                return bytes(reply.bytes()), version
            return b"", {}

        return self._retrying("read", key, get)

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """Request the spans concurrently. Each comes from the very version of its object that was listed."""
        if not self._ignores_ranges:
            with suppress(_RangeIgnored):
                return _map_concurrently(self._read_span, spans)
            self._ignores_ranges = True
        found: dict[Span, bytes] = {}

        async def cut_from_whole(info: ObjectInfo) -> None:
            whole = await self._read_span(Span.whole(info))
            found.update({span: whole[span.offset : span.offset + span.size] for span in spans if span.info == info})

        _map_concurrently(cut_from_whole, list({span.info for span in spans}), limit=4)
        return [found[span] for span in spans]

    async def _read_span(self, span: Span) -> bytes:
        return await self._retrying_async("read", span.info.key, lambda: self._get(span)) if span.size else b""

    async def _get(self, span: Span) -> bytes:
        (key, size, etag), options = span.info, dict[str, Any]()
        is_strong = self.compares_etags and etag and not etag.startswith("W/")
        if is_strong:
            options["if_match"] = etag
        if span.size < size:
            options["range"] = (span.offset, span.offset + span.size)
        try:
            reply = await self._store().get_async(key, options=options)
        except Exception as error:
            if re.search("non-partial|Range request not supported", str(error)):
                raise _RangeIgnored from None
            raise
        described = reply.meta
        # Not every server honours If-Match.
        if described["size"] != size or (is_strong and (described["e_tag"] or etag).strip('"') != etag.strip('"')):
            raise self._changed_error(key)
        data = bytes(await reply.bytes_async())
        if len(data) != span.size:
            raise StorageError(f"{self.url}/{key} gave {len(data)} bytes where {span.size} were asked for.")
        return data

    def read_parts(self, info: ObjectInfo) -> Iterator[bytes]:
        """Yield an object's bytes in order, without holding all of them."""
        spans = [Span(info, at, min(PART_BYTES, info.size - at)) for at in range(0, info.size, PART_BYTES)]
        while spans:
            count = len(spans) if self._ignores_ranges else 8
            yield from self.read(spans[:count])
            spans = spans[count:]

    def put(self, key: str, path: Path, before_attempt: Callable[[], None]) -> ObjectInfo:
        """Upload a file. The object appears whole or not at all."""

        def send() -> ObjectInfo:
            before_attempt()
            size = path.stat().st_size
            store = self._store(for_large_puts=size > SMALL_BYTES)
            reply = store.put(key, path, chunk_size=PART_BYTES, max_concurrency=_PARTS_AT_ONCE)
            return ObjectInfo(key, size, reply["e_tag"] or "")

        return self._retrying("write", key, send)

    def put_if_unchanged(self, key: str, contents: bytes, version: Version) -> Version:
        """Write an object, or raise `Conflict` unless it has that version. An empty version means no object."""
        errors = import_obstore().exceptions

        def send() -> Version:
            try:
                return _version_in(self._store().put(key, contents, mode=version or "create"))
            except (errors.AlreadyExistsError, errors.PreconditionError):
                raise Conflict from None

        return self._retrying("write", key, send)

    def delete(self, key: str, before_attempt: Callable[[], None]) -> None:
        """Delete an object, if it is there."""

        def send() -> None:
            before_attempt()
            with suppress(FileNotFoundError):
                self._store().delete(key)

        self._retrying("delete", key, send)
