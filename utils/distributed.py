"""The process group. Every helper also works without one.

Each attempt of a job gets its own namespace in torchrun's key-value store, since torchrun keeps the store over a
restart, with the dead ranks' addresses in it. Its restart count cannot serve as the namespace: a machine that restarts
because another one failed does not count that, so the machines disagree.
"""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from vitkiln.utils.errors import RunError, VitkilnError

T = TypeVar("T")

DEVICE_FILES = Path("/dev")
_START_TIMEOUT = timedelta(hours=24)  # A rank that dies is noticed at once, by its closed connections.
_gloo_groups: dict[str, Any] = {}
_is_alone = ContextVar("is_alone", default=False)


def fresh_store(store: dist.Store, rank: int, world: int) -> dist.Store:
    """Return the store under a random namespace, which rank 0 picks and the others ask for.

    Each asks under a random name of its own, so it cannot read an answer that an earlier attempt left in the store.
    """
    attempt = name = uuid.uuid4().hex
    if rank:
        store.set(f"vitkiln/asks/{rank}", name)
        attempt = store.get(f"vitkiln/answer/{name}").decode()
        store.add(f"{attempt}/joined", 1)
        store.wait([f"{attempt}/ready"])
    else:
        asks = [f"vitkiln/asks/{other}" for other in range(1, world)]
        deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
        while store.add(f"{attempt}/joined", 0) < len(asks):
            if time.monotonic() > deadline:
                raise RunError(f"Not all {world} ranks have started. See the other machines' output.")
            if store.check(asks):
                for asker in store.multi_get(asks):
                    store.set(f"vitkiln/answer/{asker.decode()}", attempt)
            time.sleep(0.05)
        _forget_nccl_timeout(store)  # Only now is it certain that no rank of the earlier attempt is left to set it.
        store.set(f"{attempt}/ready", "")
    return dist.PrefixStore(attempt, store)


def _forget_nccl_timeout(store: dist.Store) -> None:
    """Delete the key that NCCL sets outside every prefix after a timeout. It would abort any later attempt."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.delete_key("exception_dump")


def rank() -> int:
    """Return this process's rank. Before the group is joined it is torchrun's `RANK`, so that only one process logs."""
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone.get() else 1


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only rank, for work that rank 0 does through code that would otherwise wait for the others."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


@contextmanager
def process_group(only_cpu: bool, timeout_minutes: float = 30) -> Iterator[torch.device]:
    """Join torchrun's group, if there is one, and yield this process's device."""
    device, timeout = _choose_device(only_cpu), timedelta(minutes=timeout_minutes)
    joins = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized()
    if joins:
        store, process_rank, world = next(dist.rendezvous("env://"))
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=fresh_store(store, process_rank, world),
            rank=process_rank,
            world_size=world,
            timeout=timeout,  # NCCL's own default is only ten minutes.
            device_id=None if device.type == "cpu" else device,
        )
    if world_size() > 1:
        _gloo_groups["host"] = dist.new_group(backend="gloo", timeout=timeout)
        _gloo_groups["start"] = dist.new_group(backend="gloo", timeout=max(timeout, _START_TIMEOUT))
    yield device
    # The rest is skipped after an error, on purpose: the other ranks may be inside a collective, and it would hang.
    wait_for_all_ranks()
    _gloo_groups.clear()
    if joins:
        dist.destroy_process_group()


def _choose_device(only_cpu: bool) -> torch.device:
    accelerator = None if only_cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        hidden_on_purpose = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if not (only_cpu or hidden_on_purpose) and any(DEVICE_FILES.glob("nvidia[0-9]*")):
            version = torch.version.cuda
            cause = f"its driver may be too old for CUDA {version}" if version else "this torch has no CUDA"
            raise RunError(
                f"This machine has NVIDIA GPUs, but torch cannot use them: {cause}. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES, or pass --only-cpu to run on the CPU."
            )
        return torch.device("cpu")
    device = torch.device(accelerator.type, int(os.environ.get("LOCAL_RANK", 0)))
    if device.index >= (count := torch.accelerator.device_count()):
        raise RunError(f"More processes than this machine's {count} accelerators: lower --nproc_per_node.")
    torch.accelerator.set_device_index(device.index)
    return device


def host_group() -> Any:
    """Return a gloo group for Python objects and barriers. Waiting on it neither occupies a GPU nor waits for one."""
    return _gloo_groups.get("host")


def wait_for_slow_start() -> None:
    """Wait for all ranks, after work that may take one machine hours longer than another, such as indexing."""
    if world_size() > 1:
        dist.barrier(_gloo_groups.get("start"))


def sum_over_ranks(values: torch.Tensor) -> torch.Tensor:
    """Add up the ranks' tensors in place, and return the result."""
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def from_first_rank(value: T) -> T:
    """Return rank 0's value on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, group=host_group())
    return box[0]


@contextmanager
def on_first_rank(context: AbstractContextManager[object]) -> Iterator[None]:
    """Enter `context` on rank 0 only, while the others wait. If that raises a `VitkilnError`, every rank raises it."""
    with ExitStack() as stack:
        refusal = None
        try:
            if rank() == 0:
                stack.enter_context(context)
        except VitkilnError as error:
            refusal = error
        wait_for_slow_start()
        if refusal := from_first_rank(refusal):
            raise refusal
        yield


def from_all_ranks(value: T) -> list[T]:
    """Return each rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value, host_group())
    return values


def wait_for_all_ranks() -> None:
    if world_size() > 1:
        dist.barrier(host_group())


def share_buffers(model: nn.Module) -> None:
    """Give all ranks the first one's batch-norm statistics, which are the ones that a checkpoint holds."""
    if world_size() > 1:
        for buffer in model.buffers():
            shared = buffer.contiguous()
            dist.broadcast(shared, 0)
            buffer.copy_(shared)


def mean_in_rank_order(_: object, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average the gradients in a fixed order. It is a DDP hook, for bit-exact resuming on a CPU.

    DDP regroups its buckets after the first step, and a ring all-reduce adds in an order that depends on the
    grouping. From three ranks on, a resumed run's first step would round differently.
    """
    gradients = bucket.buffer()
    gathered = [torch.empty_like(gradients) for _ in range(world_size())]

    def mean(done: torch.futures.Future[object]) -> torch.Tensor:
        done.wait()
        return gradients.copy_(sum(gathered[1:], gathered[0]) / len(gathered))

    gathering: torch.futures.Future[object] = dist.all_gather(gathered, gradients, async_op=True).get_future()
    return gathering.then(mean)


def gather_on_first_rank(value: T) -> list[T]:
    """Return each rank's value, in rank order, on rank 0. The other ranks get only placeholders."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.gather_object(value, values if rank() == 0 else None, group=host_group())
    return values


def rank_and_world() -> tuple[int, int]:
    """Return what data is split by. Without a process group it is (0, 1), whatever the environment says."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
