"""Ending a run on all ranks at the same step, where it can be saved: on SIGTERM or SIGUSR1, or when a bucket fails."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from vitkiln.utils.distributed import from_all_ranks, host_group, world_size
from vitkiln.utils.errors import StorageError
from vitkiln.utils.launcher import launcher_is_gone

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_ORPHANED = signal.SIGHUP  # Stands for the death of torchrun, which sends no signal. It gives the exit status.

_SECONDS_BETWEEN_EXCHANGES, _MOST_STEPS_BETWEEN = 1.0, 25

T = TypeVar("T")


class StorageFailed(StorageError):
    """Every rank raises it at the same place."""


def agree_on_failure(own: str) -> None:
    """Raise on all ranks if one has failed. Each must call this, with its error's message or an empty one."""
    has_failed = torch.tensor(int(bool(own)))
    if world_size() > 1:
        dist.all_reduce(has_failed, group=host_group())
    if has_failed.numpy():
        raise StorageFailed(next(filter(None, from_all_ranks(own))))


class Agreed(NamedTuple):
    signal: int  # The number of a stop signal that some rank has had, or 0.
    wish: bool


class Stopped(Exception):
    def __init__(self, number: int) -> None:
        super().__init__("the end of torchrun" if number == _ORPHANED else signal.Signals(number).name)
        self.exit_status = 128 + number


class StopRequests:
    """Notes the stop signals instead of dying from them, until it is closed."""

    def __init__(self) -> None:
        self._received = 0
        self._steps_since_exchange, self._steps_between_exchanges, self._last_exchange = 0, 1, time.monotonic()
        # Python lets only the main thread handle signals. A run in another thread leaves them to the program.
        signals = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        self._earlier_handlers = {number: signal.signal(number, self._receive) for number in signals}

    def _receive(self, number: int, _: Any) -> None:
        self._received = number

    def _own_request(self) -> int:
        return self._received or (_ORPHANED if launcher_is_gone() else 0)

    def poll(self, wish: bool = False) -> Agreed:
        """Return what the ranks agree on, after a step.

        All must call this. `wish` is any other decision that they must take together.

        Asking the other ranks makes all wait for the slowest, so they only do it about once a second. At each exchange
        they also agree on the number of steps until the next.
        """
        self._steps_since_exchange += 1
        if world_size() > 1 and self._steps_since_exchange < self._steps_between_exchanges:
            return Agreed(0, False)
        seconds_per_step = (time.monotonic() - self._last_exchange) / self._steps_since_exchange
        number, wishes, seconds_per_step = self._largest([self._own_request(), wish, seconds_per_step])
        self._steps_between_exchanges = min(
            int(_SECONDS_BETWEEN_EXCHANGES / max(seconds_per_step, 1e-6)), _MOST_STEPS_BETWEEN
        )
        self._steps_since_exchange, self._last_exchange = 0, time.monotonic()
        return Agreed(int(number), bool(wishes))

    def _largest(self, values: list[float]) -> list[float]:
        """Return each value's maximum over the ranks."""
        if world_size() == 1:
            return values
        exchanged = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(exchanged, dist.ReduceOp.MAX, host_group())
        return list(exchanged.tolist())

    def interruptible(self, items: Iterable[T]) -> Iterator[T]:
        """Yield the items of a loop in which the ranks do not synchronise.

        A rank that has had a request leaves it early; then all check.
        """
        failure = ""
        try:
            for item in items:
                if self._own_request():
                    break
                yield item
        except StorageError as error:
            failure = str(error)
        agree_on_failure(failure)
        if number := int(self._largest([self._own_request()])[0]):
            raise Stopped(number)

    def close(self) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)
