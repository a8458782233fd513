"""Files that users read and edit. One job at a time writes them, and only our own unedited ones are replaced.

A hidden record beside them has their hashes. A run cannot stop halfway to ask, so it sets any other file aside. The
commands that write one result refuse instead, before they start.
"""

import itertools
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from vitkiln.utils.distributed import from_first_rank, rank
from vitkiln.utils.errors import RunError, escaped
from vitkiln.utils.files import atomic_write, naming, remove_drafts, sha256_of, temporary_lock, try_lock
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import remove

_RECORD, _WORK = ".written.json", ".vitkiln-work"
_MAKER = "/maker"  # A record's other keys are the names of files.


class _Record:
    """Of a run's folder or, with its `name`, of one result in a folder."""

    def __init__(self, folder: Path, name: str = "") -> None:
        self.path = folder / (f".{name}{_RECORD}" if name else _RECORD)
        try:
            self.entries: dict[str, Any] = dict(json.loads(self.path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            self.entries = {}

    def is_unedited(self, path: Path) -> bool:
        return path.name in self.entries and path.is_file() and sha256_of(path) in str(self.entries[path.name])

    def add(self, path: Path, draft: Path) -> None:
        """Save the record before the draft is renamed. It has both hashes, so a kill between the two does no harm."""
        versions = [path, draft] if self.is_unedited(path) else [draft]
        self.entries[path.name] = " ".join(map(sha256_of, versions))

    def save(self) -> None:
        with atomic_write(self.path) as file:
            file.write(json.dumps(self.entries).encode())


@contextmanager
def lock_folder(folder: Path, flags: str = "--tag or --output") -> Iterator[None]:
    """Rank 0 holds the lock, which ends with its process at the latest. The error suggests `flags` to use elsewhere."""
    with ExitStack() as stack:
        ours = False
        if rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            if ours := try_lock(stack.enter_context(open(folder / ".lock", "wb"))):
                for each in (folder, *folder.glob("eval_*")):
                    remove_drafts(each)
                _remove_abandoned_work(folder)
        if not from_first_rank(ours):
            raise RunError(f"Another job is writing to {folder}. Wait for it, or use another {flags}.")
        yield


@contextmanager
def write_run_file(path: Path, looks_ours: Callable[[bytes], bool] | None = None) -> Iterator[BinaryIO]:
    """`looks_ours` recognises what an earlier release wrote, which kept no hashes."""
    # `check-data` and `preview` write here without the folder's lock, so that they work beside a run.
    with temporary_lock(path.with_name(_RECORD), waits=True), atomic_write(path) as file:
        yield file
        file.flush()
        record, draft = _Record(path.parent), Path(file.name)
        is_foreign = path.exists() and not record.is_unedited(path) and sha256_of(path) != sha256_of(draft)
        if is_foreign and not (path.name not in record.entries and looks_ours and looks_ours(path.read_bytes())):
            keep_aside(path)
        record.add(path, draft)
        record.save()


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """A list in a run's folder. A file's name stays on its line, and keeps any bytes that are not UTF-8."""
    with write_run_file(path) as file:
        file.writelines(f"{escaped(line)}\n".encode(errors="surrogateescape") for line in lines)


def keep_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning(f"{path} was not written by vitkiln, or has been edited. It is kept as {kept.name}.")


def discard_run_files(paths: Collection[Path]) -> None:
    """Deletes those that are ours and unedited."""
    for path in paths:
        if _Record(path.parent).is_unedited(path):
            remove(path)


def discard_run_folder(folder: Path) -> None:
    """The folder itself stays if a user keeps something in it."""
    discard_run_files(list(folder.iterdir()))
    if list(folder.iterdir()) == [folder / _RECORD]:
        remove(folder / _RECORD)
        folder.rmdir()


class Maker(NamedTuple):
    """The job that a result comes from."""

    digest: str  # Of its command, model and data path.
    inputs: Sequence[str] = ()  # The files and folders on its command line.

    def repeats(self, earlier: "Maker") -> bool:
        """A shell's `*.jpg` gives other inputs once photos have been added or deleted. That is still the same job."""
        dropped = set(earlier.inputs) - set(self.inputs)
        has_same_inputs = not dropped or (dropped != set(earlier.inputs) and not any(map(os.path.exists, dropped)))
        return self.digest == earlier.digest and has_same_inputs


@contextmanager
def write_result(
    folder: Path, names: Sequence[str], maker: Maker, overwrite: bool, flags: str = "--to"
) -> Iterator[Path]:
    """Yields a folder for drafts, in which rank 0 writes some of `names`. At the end they replace all of `names`.

    Every rank must enter this, before the work. Without `overwrite`, it refuses to replace anything but the same job's
    unedited result. The error suggests `flags` to use elsewhere.
    """
    work, refusal = folder / f".{names[0]}{_WORK}", ""
    with ExitStack() as stack:
        if rank() == 0:
            try:
                _check_replaceable(folder, names, maker, overwrite, flags)
                stack.enter_context(_working_in(work, f"{folder / names[0]}. Wait for it, or use another {flags}"))
            except RunError as error:
                refusal = str(error)
        if refusal := from_first_rank(refusal):
            raise RunError(refusal)
        with naming(folder / names[0]):
            yield work
        if rank() == 0:
            _check_replaceable(folder, names, maker, overwrite, flags)
            _move_in(work, names, maker)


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
        elif not maker.repeats(Maker(*record.entries.get(_MAKER, [""]))):
            cause = "comes from another command, another model or other data"
        else:
            continue
        raise RunError(f"{path} exists, and {cause}. Use another {flags}, or pass --overwrite.")


@contextmanager
def _working_in(work: Path, if_taken: str) -> Iterator[None]:
    work.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_work(work.parent)
    with temporary_lock(work) as is_held:
        if not is_held:
            raise RunError(f"Another job is writing to {if_taken}.")
        try:
            work.mkdir(exist_ok=True)
            yield
        finally:
            shutil.rmtree(work, ignore_errors=True)


def _remove_abandoned_work(folder: Path) -> None:
    """The drafts of killed jobs, whose locks have ended with them. Those of another user may have to stay."""
    for work in folder.glob(f".*{_WORK}"):
        with suppress(PermissionError), temporary_lock(work) as is_held:
            if is_held:
                shutil.rmtree(work, ignore_errors=True)


def _move_in(work: Path, names: Sequence[str], maker: Maker) -> None:
    folder, record = work.parent, _Record(work.parent, names[0])
    written = [name for name in names if (work / name).exists()]
    if not maker.repeats(Maker(*record.entries.get(_MAKER, [""]))):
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
