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
    """Add the file's name to an OSError. The one that a full disk raises on a write has none."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or str(path)
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a draft and then rename it, so that `path` is always either the old file or the whole new one."""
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
    """Delete the drafts that killed jobs left behind. Only the job that holds the folder's lock may call this."""
    for draft in folder.glob(f".*{_DRAFT}"):
        draft.unlink(missing_ok=True)


def remove_old_drafts(folder: Path) -> None:
    """Delete day-old drafts from a folder that many jobs write to, and its subfolders. No job is still writing them."""
    for draft in (*folder.glob(f".*{_DRAFT}"), *folder.glob(f"*/.*{_DRAFT}")):
        with suppress(FileNotFoundError, PermissionError):
            if time.time() - draft.stat().st_mtime > 86400:
                draft.unlink()


@contextmanager
def file_lock(path: Path, waits: bool = True) -> Iterator[bool]:
    """Lock the file `path` against other processes, and yield True. Unless it `waits`, yield False if one has it."""
    while True:
        with open(path, "ab") as file:
            is_locked = _try_lock(file)
            if is_locked and _is_at(path, file):  # Its last holder may have deleted it since it was opened.
                yield True
                return
        if not is_locked and not waits:
            yield False
            return
        time.sleep(0.05)


@contextmanager
def temporary_lock(path: Path, waits: bool = False) -> Iterator[bool]:
    """Do as `file_lock`, but on a file beside `path` that is deleted afterwards."""
    lock = path.with_name(f"{path.name}.vitkiln-lock")
    with file_lock(lock, waits) as is_held:
        try:
            yield is_held
        finally:
            if is_held:
                lock.unlink(missing_ok=True)


def _try_lock(file: BinaryIO) -> bool:
    # Not `flock`, on which filelock is built: GPFS keeps that to one machine, and forked workers would inherit it.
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


def _is_at(path: Path, file: BinaryIO) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(file.fileno()))
    except FileNotFoundError:
        return False


def folder_in_use(place: object, flags: str) -> RunError:
    """Return the error for a second job. `flags` are those with which it can write elsewhere."""
    return RunError(f"Another job is writing to {place}. Wait for it, or use another {flags}.")


def stamp_of(file: str | Path | int) -> list[int] | None:
    """Return the size and times that show whether a file or folder has changed, or None if it is missing.

    A folder's times change when an entry is added, removed or renamed. `ctime` is included because copying tools
    preserve `mtime`, and nothing can set `ctime` back.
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
    """Return the path, or else the nearest folder above it that exists."""
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    """Return the free room on the disk of `path`, which need not exist yet."""
    return shutil.disk_usage(nearest_existing(path)).free
