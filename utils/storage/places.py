"""From a path or a URL in a config to a local path, and the few operations that differ between the two.

A URL's local path is a mirror in the cache. Callers hand such paths around like any other, so this module keeps the
list of the process's mirrors, by which it finds a path's URL again.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vitkiln.utils.distributed import on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, RunError, StorageError, VitkilnError
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import import_obstore
from vitkiln.utils.storage.copies import remote_folder, room_for_copies
from vitkiln.utils.storage.files import LOCAL, Storage
from vitkiln.utils.storage.mirror import Mirror, PackingMirror, WeightsMirror, home_of
from vitkiln.utils.storage.services import client_for
from vitkiln.utils.storage.uploads import WorkingFolder
from vitkiln.utils.storage.urls import UNFOLLOWED, is_bucket, is_url, without_secrets

_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".tar", ".zip", ".parquet")


@dataclass
class _Session:
    """A URL is listed once in a session, so that all of a job's start-up sees the same objects."""

    cache_gigabytes: float | None = None
    with_archives: bool = False
    working: dict[str, WorkingFolder] = field(default_factory=dict)
    prefixes: dict[str, Mirror] = field(default_factory=dict)
    weights: dict[str, WeightsMirror] = field(default_factory=dict)
    began: float = field(default_factory=time.time)

    def mirrors(self) -> list[Mirror]:
        return [*self.working.values(), *self.prefixes.values(), *self.weights.values()]


_session = _Session()


def begin_session(cache_gigabytes: float | None, with_archives: bool = False) -> None:
    """Have each URL listed anew when it is next asked for. Loaders of earlier sessions go on as they were.

    `cache_gigabytes` is `DATA.REMOTE_CACHE_GB`. `with_archives`, zips and parquet files are downloaded.
    """
    global _session
    _session = _Session(cache_gigabytes, with_archives, _session.working)


@contextmanager
def session(cache_gigabytes: float | None, with_archives: bool = False) -> Iterator[None]:
    """Begin a session for a whole command. At its end, stop the background copying and delete the archives."""
    begin_session(cache_gigabytes, with_archives)
    begun = _session
    try:
        with _urls_in_errors():
            yield
    finally:
        for mirror in (*begun.prefixes.values(), *begun.weights.values()):
            mirror.copies.close()
        begin_session(None)


def is_remote() -> bool:
    """Return whether this job has a client, which would not survive a fork."""
    return bool(_session.mirrors())


def _url_to_open(location: str | Path) -> str:
    if (url := without_secrets(str(location))).startswith(UNFOLLOWED):
        raise DataError(
            f"The checkpoint names {url.removeprefix(UNFOLLOWED)}. A checkpoint may be someone else's file, so its "
            "URLs are never opened. If that one is yours, give it yourself, with --cfg, --data-path or --opts."
        )
    import_obstore()
    return url


def local_path(location: str | Path) -> Path:
    """Return a path as it is, and for a URL its mirror. That does not exist if the prefix holds nothing."""
    if not is_url(location):
        return Path(location)
    url = _url_to_open(location)
    if url in _session.working:
        return _session.working[url].root
    if url.lower().endswith(_FILE_SUFFIXES):  # A table's images lie beside it.
        folder, _, name = url.rpartition("/")
        return local_path(folder) / name
    if url not in _session.prefixes:
        if _session.with_archives:
            mirror: Mirror = PackingMirror(url)
        else:
            mirror = Mirror(client_for(url), home_of(url), _session.cache_gigabytes)
        try:
            mirror.sync(unless_since=_session.began)  # Ranks start together. One listing serves all of a machine.
        except StorageError as error:
            raise DataError(str(error)) from None
        _session.prefixes[url] = mirror
    return _session.prefixes[url].root


def list_again(location: str) -> None:
    """Bring a URL's mirror up to date, after another rank or machine has written there."""
    if mirror := _session.prefixes.get(without_secrets(str(location))):
        mirror.sync(unless_since=time.time())


def local_weights(source: str | Path) -> str:
    """Download the weights at a URL, or a checkpoint in a mirror, and return the path. Other names stay as they are."""
    if not is_url(source):
        if mirror := _mirror_of(source):
            mirror.fetch(Path(source))
        return str(source)
    url = _url_to_open(source)
    for prefix, folder in _session.working.items():  # A run must know its own checkpoint, to spare it and resume it.
        if url.startswith(f"{prefix}/") and (own := folder.root / url.removeprefix(f"{prefix}/")).is_file():
            return local_weights(own)
    if url not in _session.weights:
        weights = WeightsMirror(url)
        weights.sync()
        _session.weights[url] = weights
    return str(_session.weights[url].weights())


def _mirror_of(path: str | Path) -> Mirror | None:
    return next((mirror for mirror in _session.mirrors() if mirror.holds(path)), None)


def storage_of(path: str | Path) -> Storage:
    """Return what reads this file, or the images in this folder."""
    mirror = _mirror_of(path)
    if mirror is None or (Path(path).is_file() and mirror.is_downloaded(mirror.key_of(path))):
        return LOCAL
    return mirror.storage


def cache_limit() -> float:
    """Return the bytes that copies of remote objects may take on this machine."""
    return room_for_copies(remote_folder(), _session.cache_gigabytes)


def with_urls(text: str) -> str:
    """Return the text with URLs in place of the mirrors' paths, of which the user knows nothing."""
    for mirror in _session.mirrors():
        text = text.replace(str(mirror.root), mirror.client.url)
    return text


@contextmanager
def _urls_in_errors() -> Iterator[None]:
    try:
        yield
    except VitkilnError as error:
        error.args = tuple(with_urls(part) if isinstance(part, str) else part for part in error.args)
        raise


def _urls_in_log(record: logging.LogRecord) -> bool:
    record.msg, record.args = with_urls(record.getMessage()), ()
    return True


log.addFilter(_urls_in_log)


@contextmanager
def writing(location: str | Path, flags: str, on_all_ranks: bool = True) -> Iterator[None]:
    """Let this block write to a URL's `local_path`, and `put` files up. What is left goes up at the end.

    Every rank must enter it. All may write in a run's folder. Elsewhere only rank 0 may, and the others go on reading.
    `flags` are those with which a second job can write elsewhere.
    """
    if not is_url(location) or (url := _url_to_open(location)) in _session.working:
        yield
        return
    if not is_bucket(url):
        raise RunError(f"{url} can only be read. Write to a folder, or to s3://, gs:// or az://.")
    began, folder = time.time(), WorkingFolder(url)
    with closing(folder.copies), on_first_rank(folder.claimed(flags, on_all_ranks)):
        if on_all_ranks and rank() != 0:
            folder.sync(unless_since=began)
        wait_for_slow_start()  # A rank that syncs empties its machine's folder, so none may write before this.
        if on_all_ranks or rank() == 0:
            _session.working[url] = folder
        try:
            with _urls_in_errors():
                yield
        finally:
            _session.working.pop(url, None)
    wait_for_slow_start()
    list_again(url)


def _working_folder_of(path: Path) -> WorkingFolder | None:
    """Return it only on rank 0, which has the lease."""
    return mirror if isinstance(mirror := _mirror_of(path), WorkingFolder) and rank() == 0 else None


def put(*paths: Path) -> None:
    """Upload these files, in this order, if they are bound for a bucket."""
    for path in paths:
        if working := _working_folder_of(path):
            working.put(path)


def put_folder(folder: Path, last: str = "") -> None:
    """Upload the folder's new and changed files, if it is bound for a bucket.

    `last` is a pattern for the files that go last, since a reader takes them as a sign that the others are there.
    """
    if working := _working_folder_of(folder):
        working.put_folder(folder, last)


def remove(path: Path) -> None:
    """Delete a file, also from its bucket."""
    if working := _working_folder_of(path):
        working.delete(path)
    path.unlink()


def move(path: Path, target: Path) -> None:
    """Rename a file, also in its bucket. There, the new object appears before the old one goes."""
    if working := _working_folder_of(path):
        working.fetch(path)
    path.rename(target)
    if working:
        working.put(target)
        working.delete(path)
