"""Writing files safely: whole or not at all, and by one job at a time."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from vitkiln.utils.errors import RunError

_DRAFT = ".vitkiln-draft"


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds the file's name to an OSError. The one that a full disk raises on a write has none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    with naming(path), open(path, "ab") as file:
        yield file


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Writes a draft and then renames it, so that `path` is always either the old file or the whole new one."""
    draft = path.with_name(f".{path.name}{_DRAFT}")
    try:
        with naming(path), open(draft, "w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Deletes the drafts that killed jobs left behind. Only the job that holds the folder's lock may call this."""
    for draft in folder.glob(f".*{_DRAFT}"):
        draft.unlink(missing_ok=True)


def remove_old_drafts(folder: Path) -> None:
    """For a folder that many jobs write to, and its subfolders. No job is still writing a draft from yesterday."""
    for draft in (*folder.glob(f".*{_DRAFT}"), *folder.glob(f"*/.*{_DRAFT}")):
        with suppress(FileNotFoundError, PermissionError):
            if time.time() - draft.stat().st_mtime > 86400:
                draft.unlink()


def try_lock(file: BinaryIO) -> bool:
    """Returns whether this process got the lock.

    It uses `lockf`, because forked workers would inherit a `flock` and keep it after their job is killed.
    """
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError as error:
        raise RunError(
            f"The file system of {file.name} has no working locks ({error.strerror}), which keep two jobs from writing "
            "the same files. Mount it with locks (Lustre: -o flock; NFS: without nolock), or use another folder."
        ) from None
    return True


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Waits until no other process holds the lock, and then holds it."""
    with open(path, "ab") as file:
        while not try_lock(file):
            time.sleep(0.05)
        yield


@contextmanager
def temporary_lock(path: Path, waits: bool = False) -> Iterator[bool]:
    """Yields whether this process holds the lock for `path`. The lock's own file is deleted afterwards."""
    lock = path.with_name(f"{path.name}.vitkiln-lock")
    while True:
        with open(lock, "ab") as file:
            is_locked = try_lock(file)
            if is_locked and _is_at(lock, file):  # Its last holder may have deleted it since it was opened.
                try:
                    yield True
                finally:
                    lock.unlink(missing_ok=True)
                return
        if not is_locked and not waits:
            yield False
            return
        time.sleep(0.05)


def _is_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def stamp_of(file: str | Path | int) -> list[int] | None:
    """What shows that a file or folder has changed. A folder's times change when an entry is added, removed or renamed.

    `ctime` is included because copying tools preserve `mtime`, and nothing can set `ctime` back.
    """
    try:
        status = os.stat(file)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    """On the disk of `path`, which need not exist yet."""
    return shutil.disk_usage(nearest_existing(path)).free
