"""Files that users read and edit. One job at a time writes them, and only our own unedited ones are replaced.

A hidden record beside them has their hashes. A run cannot stop halfway to ask, so it sets any other file aside. The
commands that write one result refuse instead, before they start.
"""

import itertools
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vitkiln.utils.distributed import on_first_rank
from vitkiln.utils.errors import RunError, escaped
from vitkiln.utils.files import atomic_write, file_lock, folder_in_use, naming, remove_drafts, sha256_of, temporary_lock
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import move, remove

_RECORD, _WORK = ".written.json", ".vitkiln-work"
_MAKER = "/maker"  # A record's other keys are the names of files.


class Maker(NamedTuple):
    """The job that a result comes from."""

    digest: str  # Of its command, model and data path.
    inputs: Sequence[str] = ()  # The files and folders on its command line.

    def repeats(self, earlier: "Maker") -> bool:
        """Return whether it is the same job, even if photos have come and gone under a shell's `*.jpg`."""
        dropped = set(earlier.inputs) - set(self.inputs)
        has_same_inputs = not dropped or (dropped != set(earlier.inputs) and not any(map(os.path.exists, dropped)))
        return self.digest == earlier.digest and has_same_inputs


class _Record:
    """The hashes of what we wrote in a run's folder or, with its `name`, of one result in a folder."""

    def __init__(self, folder: Path, name: str = "") -> None:
        self.path = folder / (f".{name}{_RECORD}" if name else _RECORD)
        try:
            self.entries: dict[str, Any] = dict(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self.entries = {}

    def maker(self) -> Maker:
        return Maker(*self.entries.get(_MAKER, [""]))

    def is_unedited(self, path: Path) -> bool:
        return path.name in self.entries and path.is_file() and sha256_of(path) in str(self.entries[path.name])

    def add(self, path: Path, draft: Path) -> None:
        """Note the hashes of both, so that a kill between saving the record and renaming the draft does no harm."""
        versions = [path, draft] if self.is_unedited(path) else [draft]
        self.entries[path.name] = " ".join(map(sha256_of, versions))

    def save(self) -> None:
        with atomic_write(self.path) as file:
            file.write(json.dumps(self.entries).encode())


def lock_folder(folder: Path, flags: str = "--tag or --output") -> AbstractContextManager[None]:
    """Keep other jobs out of the folder, and delete the drafts of killed ones. Every rank must enter the result.

    Rank 0 holds the lock, which ends with its process at the latest. The error suggests `flags` to use elsewhere.
    """
    return on_first_rank(_locked(folder, flags))


@contextmanager
def _locked(folder: Path, flags: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with file_lock(folder / ".lock", waits=False) as is_held:
        if not is_held:
            raise folder_in_use(folder, flags)
        for each in (folder, *folder.glob("eval_*")):
            remove_drafts(each)
        _remove_abandoned_work(folder)
        yield


@contextmanager
def write_run_file(path: Path) -> Iterator[BinaryIO]:
    """Write a file in a run's folder. One of that name is set aside, unless it is ours and unedited."""
    # `check-data` and `preview` write here without the folder's lock, so that they work beside a run.
    with temporary_lock(path.with_name(_RECORD), waits=True), atomic_write(path) as file:
        yield file
        file.flush()
        record, draft = _Record(path.parent), Path(file.name)
        if path.exists() and not record.is_unedited(path) and sha256_of(path) != sha256_of(draft):
            keep_aside(path)
        record.add(path, draft)
        record.save()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write a list in a run's folder. A file's name stays on its line, and keeps any bytes that are not UTF-8."""
    with write_run_file(path) as file:
        file.writelines(f"{escaped(line)}\n".encode(errors="surrogateescape") for line in lines)


def keep_aside(path: Path) -> None:
    """Give a file that is not ours the first free name `NAME.kept-<n>`, with a warning."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not name.exists())
    move(path, kept)
    log.warning(f"{path} was not written by vitkiln, or has been edited. It is kept as {kept.name}.")


def discard_run_files(paths: Iterable[Path]) -> None:
    """Delete those that are ours and unedited."""
    for path in paths:
        if _Record(path.parent).is_unedited(path):
            remove(path)


def discard_run_folder(folder: Path) -> None:
    """Delete our files in the folder, and the folder itself unless a user keeps something in it."""
    discard_run_files(list(folder.iterdir()))
    if list(folder.iterdir()) == [folder / _RECORD]:
        remove(folder / _RECORD)
        folder.rmdir()


@contextmanager
def write_result(
    folder: Path, names: Sequence[str], maker: Maker, overwrite: bool, flags: str = "--to"
) -> Iterator[Path]:
    """Yield a folder for drafts, in which rank 0 writes some of `names`. At the end they replace all of `names`.

    Every rank must enter this, before the work. Without `overwrite`, it refuses to replace anything but the same job's
    unedited result. The error suggests `flags` to use elsewhere.
    """
    work = folder / f".{names[0]}{_WORK}"

    @contextmanager
    def replacing() -> Iterator[None]:
        _check_replaceable(folder, names, maker, overwrite, flags)
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_work(folder)
        with temporary_lock(work) as is_held:
            if not is_held:
                raise folder_in_use(folder / names[0], flags)
            try:
                work.mkdir(exist_ok=True)
                yield
                _check_replaceable(folder, names, maker, overwrite, flags)
                _move_in(work, names, maker)
            finally:
                shutil.rmtree(work, ignore_errors=True)

    with on_first_rank(replacing()), naming(folder / names[0]):
        yield work


def _check_replaceable(folder: Path, names: Sequence[str], maker: Maker, overwrite: bool, flags: str) -> None:
    record = _Record(folder, names[0])
    for path in (folder / name for name in names):
        if path.is_dir():
            raise RunError(f"{flags}: {path} is a folder. Name a file.")
        if overwrite or not path.exists() or not path.stat().st_size:  # `mktemp` makes an empty file.
            continue
        if path.name not in record.entries:
            cause = "is not an earlier output of this command"
        elif not record.is_unedited(path):
            cause = "has been changed since vitkiln wrote it"
        elif not maker.repeats(record.maker()):
            cause = "comes from another command, another model or other data"
        else:
            continue
        raise RunError(f"{path} exists, and {cause}. Use another {flags}, or pass --overwrite.")


def _remove_abandoned_work(folder: Path) -> None:
    """Delete the drafts of killed jobs, whose locks have ended with them. Those of another user may have to stay."""
    for work in folder.glob(f".*{_WORK}"):
        with suppress(PermissionError), temporary_lock(work) as is_held:
            if is_held:
                shutil.rmtree(work, ignore_errors=True)


def _move_in(work: Path, names: Sequence[str], maker: Maker) -> None:
    folder, record = work.parent, _Record(work.parent, names[0])
    written = [name for name in names if (work / name).exists()]
    if not maker.repeats(record.maker()):
        record.entries.clear()
    for name in written:
        with open(work / name, "rb") as file:
            os.fsync(file.fileno())
        record.add(folder / name, work / name)
    record.entries[_MAKER] = maker
    record.save()
    for name in names:
        if name in written:
            (work / name).replace(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
