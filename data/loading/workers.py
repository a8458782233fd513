"""Worker processes: how they start, and a `DataLoader` that does nothing but run jobs in them."""

import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from vitkiln.data.render.canvas import Pixels
from vitkiln.data.render.device import Crops
from vitkiln.utils.shared_buffers import pool_of
from vitkiln.utils.storage.places import is_remote
from vitkiln.utils.torch_internals import keep_freed_memory


@dataclass(frozen=True)
class LoaderOptions:
    """How batches get from the workers to the device. Beyond rounding, none of this changes what a batch shows."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    workers: int = 0
    start_method: str | None = None
    pin_memory: bool = True
    render: str = "workers"


def start_method_for(asked: str) -> str | None:
    """Return how workers start. A bucket's client does not survive a fork, so its workers come from a fork server."""
    if not is_remote() or asked == "spawn":
        return None if asked == "default" else asked
    # Start the server now, so that it imports torch, once for all workers, while the run is still starting up.
    multiprocessing.set_forkserver_preload(["torch", "cv2", "obstore", "vitkiln.data"])
    multiprocessing.forkserver.ensure_running()
    return "forkserver"


def run_in_workers(
    jobs: Dataset[Any], indices: Iterable[Any] | None, options: LoaderOptions, **loader_arguments: Any
) -> DataLoader[Any]:
    """Yield `jobs[i]` for each of `indices`, in order, computed in parallel. Without indices, `jobs` is a stream."""
    return DataLoader(
        jobs,
        batch_size=None,
        sampler=indices,
        collate_fn=_ready_to_send,
        num_workers=options.workers,
        worker_init_fn=start_worker,
        multiprocessing_context=options.start_method if options.workers else None,
        **loader_arguments,
    )


def start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # The workers already fill the cores.
    keep_freed_memory()
    sys.excepthook = _report_unless_hung_up
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _report_unless_hung_up(kind: type[BaseException], *details: Any) -> None:
    """Print an exception, unless Ctrl-C has only stopped the main process while it fetched a batch's memory."""
    if not issubclass(kind, ConnectionError | EOFError):
        sys.__excepthook__(kind, *details)


def start_worker_ignoring_signals(worker_id: int) -> None:
    start_worker(worker_id)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _exit_with_parent() -> None:
    """End this worker when its rank dies.

    torch's own check does not run while a batch is stuck in the pipe. The orphan would keep the rank's sockets open,
    and the other ranks would wait for it.
    """
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _ready_to_send(result: Any) -> Any:
    """Lend the pixels' buffers. The default `collate_fn` would give each NumPy array a shared-memory segment."""
    if not isinstance(result, dict):
        return result
    lend = pool_of(os.getpid()).lend
    return {
        name: value._replace(values=lend(value.values)) if isinstance(value, Pixels | Crops) else value
        for name, value in result.items()
    }
