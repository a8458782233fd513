"""From a path or a URL in a config to a local path, and the few operations that differ between the two."""

import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, ModelError, RunError, StorageError, VitkilnError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import import_obstore
from vitkiln.utils.storage.copies import Copies, exclusively, save
from vitkiln.utils.storage.files import LOCAL, Storage
from vitkiln.utils.storage.mirror import Mirror, home_of
from vitkiln.utils.storage.uploads import Lease, WritableMirror
from vitkiln.utils.storage.urls import UNFOLLOWED, is_bucket, is_url, secrets_of, without_secrets
from vitkiln.utils.storage.web import client_for

_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".tar", ".zip", ".parquet")
_WEIGHTS_IN_A_FOLDER = (["ckpt_best.pth"], ["model.safetensors", "config.json", "preprocessor_config.json"])


@dataclass
class _Session:
    """A prefix is listed once in a session, so that all of a job's start-up sees the same objects."""

    gigabytes: float | None = None
    with_archives: bool = False
    began: float = field(default_factory=time.time)
    listed: dict[str, Mirror] = field(default_factory=dict)
    weights: dict[str, Path] = field(default_factory=dict)


_session = _Session()
_mirrors: dict[Path, Mirror] = {}  # They outlive a session, as a loader may.
_writers: dict[str, WritableMirror] = {}


def begin_session(gigabytes: float | None) -> None:
    """`gigabytes` is `DATA.REMOTE_CACHE_GB`."""
    global _session
    _session = _Session(gigabytes)


@contextmanager
def session(gigabytes: float | None, with_archives: bool = False) -> Iterator[None]:
    """For a whole command. `with_archives`, zips and parquet files are downloaded, and deleted again at its end."""
    global _session
    _session, earlier = _Session(gigabytes, with_archives, weights=_session.weights), set(_mirrors)
    try:
        with _urls_in_errors():
            yield
    finally:
        for home in _mirrors.keys() - earlier:
            _mirrors.pop(home).copies.close()
            if with_archives:
                shutil.rmtree(home, ignore_errors=True)
        _session = _Session()


def is_remote() -> bool:
    """Whether this job has a client, which would not survive a fork."""
    return bool(_session.listed or _session.weights or _writers)


def _followed(location: str | Path) -> str:
    if (url := without_secrets(str(location))).startswith(UNFOLLOWED):
        raise DataError(
            f"The checkpoint names {url.removeprefix(UNFOLLOWED)}. A checkpoint may be someone else's file, so its "
            "URLs are never opened. If that one is yours, give it yourself, with --cfg, --data-path or --opts."
        )
    import_obstore()
    return url


def local_path(location: str | Path) -> Path:
    """A path stays as it is. For a URL it is its mirror, which does not exist if the prefix holds nothing."""
    if not is_url(location):
        return Path(location)
    if writer := _writers.get(url := _followed(location)):
        return writer.root
    if url.lower().endswith(_FILE_SUFFIXES):  # A table's images lie beside it.
        folder, _, name = url.rpartition("/")
        return local_path(folder) / name
    if url not in _session.listed:
        home = home_of(url, f"-packing-{os.getpid()}" if _session.with_archives else "")
        mirror = _mirrors.get(home) or Mirror(client_for(url), home, _session.gigabytes, _session.with_archives)
        if home in _mirrors:
            mirror.client, mirror.copies.gigabytes = client_for(url), _session.gigabytes
        _mirrors[home] = mirror
        try:
            mirror.sync(_session.began)
        except StorageError as error:
            raise DataError(str(error)) from None
        _session.listed[url] = mirror
    return _session.listed[url].root


def list_again(location: str) -> None:
    """After another rank or machine has written there."""
    if is_url(location) and (mirror := _session.listed.get(without_secrets(location))):
        mirror.sync()


def local_weights(source: str | Path) -> str:
    """A URL is downloaded, and so is a checkpoint in a mirror. A path or a model's name stays as it is."""
    if not is_url(source):
        if mirror := _mirror_of(source):
            mirror.make_real(Path(source))
        return str(source)
    url = _followed(source)
    for prefix, writer in _writers.items():  # A run must recognise its own checkpoint, to spare it and go on from it.
        if url.startswith(f"{prefix}/") and (own := writer.root / url[len(prefix) + 1 :]).is_file():
            writer.make_real(own)
            return str(own)
    if url not in _session.weights:
        _session.weights[url] = _download_weights(url)
    return str(_session.weights[url])


def _download_weights(url: str) -> Path:
    folder, _, name = url.rpartition("/")
    is_file = name.lower().endswith((".pth", ".pt", ".ckpt", ".bin", ".onnx", ".safetensors"))
    own_files = (
        [name, f"{name}.data"] if name.endswith(".onnx") else [name, "config.json"][: 1 + name.endswith("tensors")]
    )
    client, home = client_for(folder if is_file else url, secrets_of(url)), home_of(url, "-weights")
    for names in [own_files] if is_file else _WEIGHTS_IN_A_FOLDER:
        if (objects := client.look_up(names))[0]:
            with closing(Copies(home, 0)), exclusively(home / ".lock"):  # While it is open, the draft is left alone.
                for each in filter(None, objects):
                    path, note = home / each.key, home / f".{each.key}.etag"
                    if not note.exists() or note.read_text(errors="replace") != f"{each.etag} {stamp_of(path)}":
                        save(client.parts_of(each), each, path, home / ".draft")
                        note.write_text(f"{each.etag} {stamp_of(path)}")
            return home / names[0] if is_file or len(names) == 1 else home
    raise ModelError(f"There are no weights at {url}.")


def _mirror_of(path: str | Path) -> Mirror | None:
    mirrors = (*_writers.values(), *_session.listed.values())
    return next((mirror for mirror in mirrors if mirror.key_of(path) is not None), None)


def storage_of(path: str | Path) -> Storage:
    """For a file, or a folder of images."""
    mirror = _mirror_of(path)
    is_on_disk = mirror is None or (os.path.isfile(path) and mirror.is_real(mirror.key_of(path) or ""))
    return LOCAL if mirror is None or is_on_disk else mirror.storage


def keep_copies(storage: Storage, paths: Iterable[str]) -> None:
    """Starts to copy these files of that storage to this machine, if they are remote."""
    for mirror in _session.listed.values():
        if mirror.storage is storage:
            mirror.keep_copies(paths)


def cache_limit() -> float:
    """In bytes. 0 if this job reads nothing remote."""
    return next((mirror.copies.limit() for mirror in _session.listed.values()), 0)


def with_urls(text: str) -> str:
    """For messages. The user knows nothing of the mirrors."""
    for mirror in (*_writers.values(), *_mirrors.values()):
        text = text.replace(str(mirror.root), mirror.client.url)
    for url, path in _session.weights.items():
        text = text.replace(str(path), url)
    return text


@contextmanager
def _urls_in_errors() -> Iterator[None]:
    try:
        yield
    except VitkilnError as error:
        error.args = tuple(with_urls(part) if isinstance(part, str) else part for part in error.args)
        raise


def _urls_in_log(record: logging.LogRecord) -> bool:
    if _mirrors or _writers or _session.weights:
        record.msg, record.args = with_urls(record.getMessage()), ()
    return True


log.addFilter(_urls_in_log)


@contextmanager
def writing(location: str | Path, advice: str, on_all_ranks: bool = True) -> Iterator[None]:
    """Inside this block, a URL's `local_path` may be written to. What has changed goes up at its end.

    Every rank must enter it. Unless it is `on_all_ranks`, the others go on reading. `advice` names the flags with which
    a second job can write elsewhere.
    """
    if not is_url(location) or _followed(location) in _writers:
        yield
        return
    if not is_bucket(url := _followed(location)):
        raise RunError(f"{url} can only be read. Write to a folder, or to s3://, gs:// or az://.")
    mirror, failure, began = WritableMirror(client_for(url)), "", time.time()
    try:
        if rank() == 0:
            mirror.client.listing()  # Some servers would make a misspelt bucket at the first put.
            mirror.lease = Lease(mirror.client, advice)
            mirror.sync()
    except VitkilnError as error:
        failure = str(error)
    wait_for_slow_start()
    if failure := from_first_rank(failure):
        mirror.close()
        raise RunError(failure)
    if rank() != 0 and on_all_ranks:
        mirror.sync(began)
    if rank() == 0 or on_all_ranks:
        _writers[url] = mirror
    has_failed = True
    try:
        with _urls_in_errors():
            yield
        has_failed = False
    finally:
        _writers.pop(url, None)
        with closing(mirror):
            mirror.finish(has_failed)
    wait_for_slow_start()
    list_again(url)


def _writer_of(path: Path) -> WritableMirror | None:
    return next((mirror for mirror in _writers.values() if mirror.key_of(path) is not None), None)


def publish(folder: Path, only: Collection[Path] | None = None) -> None:
    """Returns when the folder's changes, or `only` those files, have gone up. For a local folder it does nothing."""
    if writer := _writer_of(folder):
        writer.publish(only)


def remove(path: Path) -> None:
    if writer := _writer_of(path):
        writer.remove(path)
    else:
        path.unlink()


def move(path: Path, target: Path) -> None:
    if writer := _writer_of(path):
        writer.move(path, target)
    else:
        path.rename(target)
