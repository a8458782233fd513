"""One job at a time in an output folder."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from utils.distributed import from_first_rank, rank
from utils.errors import RunError


@contextmanager
def own_folder(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however it ends. Unlike flock, forked workers do not inherit it."""
    with ExitStack() as stack:
        taken = False
        if rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(folder / ".lock", "wb"))
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except (BlockingIOError, PermissionError):
                taken = True
        if from_first_rank(taken):
            raise RunError(f"Another job is writing to {folder}. Wait for it, or use another --tag or --output.")
        yield
