"""A run's folder: one job at a time writes to it. A file that a user keeps there is set aside, and never replaced."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from .distributed import from_first_rank, rank
from .errors import RunError
from .files import atomic_write, remove_drafts, sha256_of, try_lock
from .log import log

_WRITTEN = ".written.json"  # The hash of each file as we last wrote it.


@contextmanager
def lock_folder(folder: Path, flags: str = "--tag or --output") -> Iterator[None]:
    """Rank 0 holds the lock, which ends with its process at the latest. The error suggests `flags` to use elsewhere."""
    with ExitStack() as stack:
        ours = False
        if rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            if ours := try_lock(stack.enter_context(open(folder / ".lock", "wb"))):
                remove_drafts(folder)
        if not from_first_rank(ours):
            raise RunError(f"Another job is writing to {folder}. Wait for it, or use another {flags}.")
        yield


@contextmanager
def write_run_file(path: Path, looks_ours: Callable[[bytes], bool] | None = None) -> Iterator[BinaryIO]:
    """`looks_ours` recognises what an earlier release wrote, which kept no hashes."""
    try:
        written = dict(json.loads(path.with_name(_WRITTEN).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        written = {}
    with atomic_write(path) as file:
        yield file
        file.flush()
        ours = (written.get(path.name), digest := sha256_of(Path(file.name)))
        is_foreign = path.exists() and sha256_of(path) not in ours
        if is_foreign and not (path.name not in written and looks_ours and looks_ours(path.read_bytes())):
            keep_aside(path)
    with atomic_write(path.with_name(_WRITTEN)) as file:
        file.write(json.dumps(written | {path.name: digest}).encode())


def keep_aside(path: Path) -> None:
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = path.rename(next(name for name in names if not name.exists()))
    log.warning(f"{path} was not written by vitkiln, or has been edited. It is kept as {kept.name}.")
