"""One prefix of a bucket, or one folder on a web server, through obstore. obstore signs and retries the requests."""

import asyncio
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from ..errors import DataError, StorageError
from .urls import Secrets, scrubbed

T = TypeVar("T")

RETRIES, SECONDS_A_REQUEST, SECONDS_OF_RETRYING = 8, 30, 120
PART_BYTES = 8 << 20
_AT_ONCE = 128


class Object(NamedTuple):
    key: str
    size: int
    etag: str


class Span(NamedTuple):
    object: Object
    offset: int
    size: int

    @classmethod
    def whole(cls, object: Object) -> "Span":
        return cls(object, 0, object.size)


class Conflict(Exception):
    """The condition of a put did not hold."""


def import_obstore() -> Any:
    try:
        import obstore
    except ImportError:
        raise DataError("A URL needs an extra. In vitkiln's folder, run: pip install '.[remote]'") from None
    return obstore


@cache
def _event_loop(_: int) -> asyncio.AbstractEventLoop:
    """One for each process, in a thread of its own, since a notebook's main thread already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def all_at_once(call: Callable[[Any], Awaitable[T]], items: Sequence[Any], most: int = _AT_ONCE) -> list[T]:
    async def run() -> list[Any]:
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

        await asyncio.gather(*(work() for _ in items[:most]))
        if errors:
            raise errors[0]
        return results

    return asyncio.run_coroutine_threadsafe(run(), _event_loop(os.getpid())).result() if items else []


class Client:
    """It can be pickled, and connects when it is first used. It does not survive a fork."""

    compares_etags = True

    def __init__(self, url: str, secrets: Secrets) -> None:
        self.url, self._secrets, self._ignores_ranges = url, secrets, False
        # A fork server's workers have the environment of its start, which a program may have changed since.
        self._environment = {name: value for name, value in os.environ.items() if re.match("AWS_|AZURE_|GOOGLE_", name)}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_store"}

    @cached_property
    def _store(self) -> Any:
        obstore = import_obstore()
        os.environ.update(self._environment)
        backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=8), "base": 2}
        retry = {"max_retries": RETRIES, "retry_timeout": timedelta(seconds=SECONDS_OF_RETRYING), "backoff": backoff}
        # Plain HTTP is only used where the user's URL or endpoint says so.
        options = {"timeout": timedelta(seconds=SECONDS_A_REQUEST), "allow_http": True}
        return self._connect(obstore, options, retry)

    def _connect(self, obstore: Any, options: dict[str, Any], retry: dict[str, Any]) -> Any:
        profile = _aws_profile() if self.url.startswith("s3:") else {}
        literal = quote(self.url, ":/")  # A key may hold # or %, which mean something else in a URL.
        return obstore.store.from_url(literal, client_options=options, retry_config=retry, **profile)

    @contextmanager
    def _explaining(self, action: str, key: str = "") -> Iterator[None]:
        errors, where = import_obstore().exceptions, f"{self.url}/{key}".rstrip("/")
        try:
            yield
        except (errors.BaseError, FileNotFoundError, ValueError) as error:
            if isinstance(error, DataError):
                raise
            text = str(error)
            is_refused = isinstance(error, errors.PermissionDeniedError | errors.UnauthenticatedError)
            if re.search("NoSuchBucket|ContainerNotFound", text) or (action == "list" and "404 Not Found" in text):
                raise StorageError(
                    f"There is no bucket {self.url.split('/')[2]}. Check its name and the endpoint."
                ) from None
            if is_refused or re.search("403 Forbidden|401 Unauthorized", text):
                raise StorageError(
                    f"The credentials were refused, or may not {action} {where}. Check them, and whether they have "
                    "expired."
                ) from None
            if action == "read" and isinstance(error, errors.PreconditionError | FileNotFoundError):
                raise self._changed(key) from None
            raise StorageError(f"Cannot {action} {where}, even after retrying: {scrubbed(text)}") from None

    def _changed(self, key: str) -> StorageError:
        return StorageError(f"{self.url}/{key} has changed or is gone since this run listed it. Start the run again.")

    def listing(self) -> list[Object]:
        with self._explaining("list"):
            pages = self._store.list(chunk_size=1000)
            return [Object(each["path"], each["size"], each["e_tag"] or "") for page in pages for each in page]

    def look_up(self, keys: Sequence[str]) -> list[Object | None]:
        async def head(key: str) -> Object | None:
            with self._explaining("read", key), suppress(FileNotFoundError):
                found = await self._store.head_async(key)
                return Object(key, found["size"], found["e_tag"] or f"W/{found['last_modified']} {found['size']}")
            return None

        return all_at_once(head, keys)

    def read(self, spans: Sequence[Span]) -> list[bytes]:
        """All at once. Each comes from the very version of its object that was listed."""
        if not self._ignores_ranges:
            with suppress(_RangeIgnored):
                return all_at_once(self._read_span, spans)
            self._ignores_ranges = True
        objects = list(dict.fromkeys(span.object for span in spans))

        async def cut(object: Object) -> dict[Span, bytes]:
            whole = await self._read_span(Span.whole(object))
            return {span: whole[span.offset : span.offset + span.size] for span in spans if span.object == object}

        found = {span: data for of_object in all_at_once(cut, objects, 4) for span, data in of_object.items()}
        return [found[span] for span in spans]

    async def _read_span(self, span: Span) -> bytes:
        (key, size, etag), options = span.object, dict[str, Any]()
        if not span.size:
            return b""
        is_strong = self.compares_etags and etag and not etag.startswith("W/")
        if is_strong:
            options["if_match"] = etag
        if span.size < size:
            options["range"] = (span.offset, span.offset + span.size)
        with self._explaining("read", key):
            try:
                reply = await self._store.get_async(key, options=options)
            except Exception as error:
                if re.search("non-partial|Range request not supported", str(error)):
                    raise _RangeIgnored from None
                raise
            described = reply.meta
            # Not every server honours If-Match.
            if described["size"] != size or (is_strong and (described["e_tag"] or etag).strip('"') != etag.strip('"')):
                raise self._changed(key)
            data = bytes(await reply.bytes_async())
        if len(data) != span.size:
            raise StorageError(f"{self.url}/{key} gave {len(data)} bytes where {span.size} were asked for.")
        return data

    def parts_of(self, object: Object) -> Iterable[bytes]:
        """A large object in order, without holding all of it. No request then takes long enough to time out."""
        spans = [Span(object, at, min(PART_BYTES, object.size - at)) for at in range(0, object.size, PART_BYTES)]
        while spans:
            count = len(spans) if self._ignores_ranges else 8
            yield from self.read(spans[:count])
            spans = spans[count:]

    def put(self, key: str, contents: bytes | Path, if_etag: str | None = None) -> str:
        """The object appears whole or not at all. Returns its ETag. An empty `if_etag` requires that there is none."""
        errors = import_obstore().exceptions
        mode = "overwrite" if if_etag is None else {"e_tag": if_etag} if if_etag else "create"
        with self._explaining("write", key):
            try:
                return str(self._store.put(key, contents, mode=mode, chunk_size=PART_BYTES)["e_tag"])
            except (errors.AlreadyExistsError, errors.PreconditionError):
                raise Conflict from None

    def delete(self, key: str) -> None:
        with self._explaining("delete", key), suppress(FileNotFoundError):
            self._store.delete(key)


class _RangeIgnored(Exception):
    pass


def _aws_profile() -> dict[str, Any]:
    """obstore reads the environment and a cloud machine's own role. For the files in ~/.aws it needs boto3."""
    has_files = any(Path(os.path.expanduser(f"~/.aws/{name}")).exists() for name in ("credentials", "config"))
    has_files |= "AWS_SHARED_CREDENTIALS_FILE" in os.environ
    if "AWS_ACCESS_KEY_ID" in os.environ or "AWS_SKIP_SIGNATURE" in os.environ or not has_files:
        return {}
    import boto3
    from obstore.auth.boto3 import Boto3CredentialProvider

    return {"credential_provider": Boto3CredentialProvider(boto3.Session())}
