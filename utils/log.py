"""Coloured logs and progress bars on the first rank's console, and a log file for each rank."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TextIO, TypeVar

from termcolor import colored
from tqdm import tqdm

from vitkiln.utils.errors import escaped, escaped_message

T = TypeVar("T")

log = logging.getLogger("vitkiln")
# The `extra` of a line that a terminal does not show, since a progress bar or a row of a table stands for it there.
DETAIL = {"is_detail": True}


def _escape(record: logging.LogRecord) -> bool:
    """Escape a message's control characters. The names of files and classes may hold anything."""
    record.msg, record.args = escaped_message(record.getMessage()), ()
    return True


log.addFilter(_escape)


class _Console(logging.Handler):
    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream
        self.addFilter(lambda record: record.levelno < logging.ERROR)  # `fail` prints errors, on every rank.
        self.addFilter(lambda record: not (hasattr(record, "is_detail") and stream.isatty()))

    def emit(self, record: logging.LogRecord) -> None:
        stamp = colored(logging.Formatter().formatTime(record, "%H:%M:%S"), "green")
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            message = colored(f"Warning: {message}", "yellow", attrs=["bold"])
        # Escape what the stream cannot encode: a file's name may be any bytes. tqdm writes around a progress bar.
        encoding = self.stream.encoding or "utf-8"
        tqdm.write(f"{stamp} {message}".encode(encoding, "backslashreplace").decode(encoding), self.stream)
        self.stream.flush()


def _rank() -> int:
    from vitkiln.utils.distributed import rank  # It imports torch, which a mistake in a config must not wait for.

    return rank()


def log_to_console(stream: TextIO, rank: int = 0) -> None:
    log.setLevel(logging.INFO)
    log.propagate = False
    for handler in log.handlers:
        handler.close()
    log.handlers = [_Console(stream) if rank == 0 else logging.NullHandler()]


@contextmanager
def library_logging() -> Iterator[None]:
    """Log to the console during a call from a user's program, unless that has its own logging."""
    handlers, level, propagate = list(log.handlers), log.level, log.propagate
    if not log.hasHandlers():
        log_to_console(sys.stdout, _rank())
    log.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        for handler in set(log.handlers) - set(handlers):
            handler.close()
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)


@contextmanager
def muted() -> Iterator[None]:
    """Silence the log, for a trial whose messages would be repeated, or be about a reading that is not used."""
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def log_to_file(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(folder / f"log_rank{_rank()}.txt", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    logging.raiseExceptions = False  # Otherwise a full disk would print a traceback for each line.


def fail(cause: object) -> NoReturn:
    """End the process, with the cause on stderr and in this rank's log file."""
    log.error("%s", cause)
    sys.exit(f"Error: {escaped_message(str(cause))}")


def progress(items: Iterable[T], label: str, total: int | None = None) -> "tqdm[T]":
    """Show a progress bar, on the first rank and only on a terminal."""
    return tqdm(items, label, total, leave=False, dynamic_ncols=True, disable=None if _rank() == 0 else True)


class TerminalTable:
    """Prints rows as they come, if the log goes to a terminal."""

    def __init__(self) -> None:
        self._titles: list[str] = []

    def add(self, cells: dict[str, str]) -> None:
        def line(texts: Iterable[str]) -> str:
            return "  ".join(escaped(text).rjust(max(8, len(title))) for title, text in zip(cells, texts, strict=True))

        for console in log.handlers:
            if isinstance(console, _Console) and console.stream.isatty():
                if self._titles != list(cells):
                    self._titles = list(cells)
                    tqdm.write(colored(line(cells), attrs=["bold"]), console.stream)
                tqdm.write(line(cells.values()), console.stream)
