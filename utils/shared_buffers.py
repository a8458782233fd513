"""Shared memory that a loader worker lends to the main process, and fills again once that has let go of it.

New shared memory must be cleared and mapped by the kernel, which takes a tenth as long as rendering into it.
"""

import math
import os
import weakref
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from vitkiln.utils.torch_internals import shared_bytes

_REMEMBERED = 8  # More than a worker has in flight. A buffer that the caller keeps for longer is simply forgotten.
_FREE, _IN_USE = 0, 1  # The last byte of a buffer.


class BufferPool:
    def __init__(self) -> None:
        self._buffers: deque[torch.Tensor] = deque(maxlen=_REMEMBERED)

    def take(self, count: int) -> torch.Tensor:
        """Return `count` uninitialised bytes. They come back to the pool only if they are sent through `lend`."""
        for place, buffer in enumerate(self._buffers):
            if count < len(buffer) <= 2 * count + 1 and buffer[-1] == _FREE:
                del self._buffers[place]
                break
        else:
            buffer = shared_bytes(count + 1)
        buffer[-1] = _IN_USE
        self._buffers.append(buffer)
        return buffer[:count]

    def lend(self, tensor: torch.Tensor) -> Any:
        """Return what to send to the other process, where it arrives as the tensor."""
        for buffer in self._buffers:
            if buffer.data_ptr() == tensor.data_ptr():
                return _Loan(buffer, tensor.shape)
        return tensor


@dataclass(frozen=True)
class _Loan:
    buffer: torch.Tensor
    shape: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _borrow, (self.buffer, self.shape)


def _borrow(buffer: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    # The tensor's storage holds this array, so the array lives until the last view of the tensor is gone.
    array = buffer[: math.prod(shape)].view(shape).numpy()
    weakref.finalize(array, _give_back, buffer, os.getpid())
    return torch.from_numpy(array)


def _give_back(buffer: torch.Tensor, borrower: int) -> None:
    if os.getpid() == borrower:  # A forked child has a copy of the array, but no say over the buffer.
        buffer.numpy()[-1] = _FREE


@cache
def pool_of(pid: int) -> BufferPool:
    """Return this process's pool. A forked worker must not fill its parent's buffers."""
    return BufferPool()
