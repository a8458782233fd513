"""Stopping on request: SIGTERM or SIGUSR1 to any rank ends the run on all, at the same step."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from utils.distributed import world_size

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Gives a function that all ranks call at each step: the number of the signal that any has had, or 0."""
    received: list[int] = []
    # On the hosts, so that asking does not wait for a GPU.
    group: Any = dist.new_group(backend="gloo") if world_size() > 1 else None

    def requested() -> int:
        number = torch.tensor(max(received, default=0))
        if group is not None:
            dist.all_reduce(number, dist.ReduceOp.MAX, group)
        return int(number.numpy())

    earlier = {each: signal.signal(each, lambda number, _: received.append(number)) for each in STOP_SIGNALS}
    try:
        yield requested
    finally:
        for each, handler in earlier.items():
            signal.signal(each, handler)
