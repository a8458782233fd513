"""Writing checkpoints from a thread, so that training only waits for the copy to host memory."""

import concurrent.futures
import copy
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch

from vitkiln.utils.storage.places import publish

from .files import prune, write_checkpoint

_unfinished: set[Future[None]] = set()
# A loader worker that was forked during a write would inherit the file with its buffer, and could flush that again.
os.register_at_fork(before=lambda: concurrent.futures.wait(_unfinished.copy()))


class CheckpointWriter:
    """One write at a time. Leaving the `with` block, in whatever way, waits for the last."""

    def __init__(self, folder: Path, keep: int, spare: str) -> None:
        self._folder, self._keep, self._spare = folder, keep, spare
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, name: str, contents: dict[str, Any]) -> None:
        self.wait()
        self._pending = self._thread.submit(self._write, name, host_copy(contents))
        _unfinished.add(self._pending)
        self._pending.add_done_callback(_unfinished.discard)

    def _write(self, name: str, contents: dict[str, Any]) -> None:
        write_checkpoint(self._folder / name, contents)
        publish(self._folder)  # Before pruning, so that a bucket always has a checkpoint.
        prune(self._folder, self._keep, self._spare)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Raises the error of the last write, if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()


def host_copy(value: Any) -> Any:
    """A copy that the next steps cannot change. It is on the CPU, so `torch.load` also works without a GPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)  # Keeps the `_metadata` of a state dict, by which modules tell old formats apart.
        copied.update({name: host_copy(item) for name, item in value.items()})
        return copied
    return type(value)(map(host_copy, value)) if type(value) in (list, tuple) else value
