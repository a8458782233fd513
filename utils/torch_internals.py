"""Every use of a private torch API or of ctypes, so that a new torch release has one file to break.

tests/utils/test_torch_internals.py checks what each of these relies on.
"""

import ctypes
import platform
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils import _pytree
from torch.utils.data import DataLoader

BatchNorm = _BatchNorm  # The base class of all batch-norm layers, timm's included.
tree_map, tree_leaves = _pytree.tree_map, _pytree.tree_leaves

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def shared_bytes(count: int) -> torch.Tensor:
    """Return an uninitialised uint8 tensor in shared memory, without the copy that `share_memory_()` makes."""
    storage = torch.UntypedStorage._new_shared(count)
    if sys.platform == "linux":
        # Map all pages in one call, instead of taking a page fault for each. Old kernels refuse, which is harmless.
        _LIBC.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), _MADV_POPULATE_WRITE)
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def keep_freed_memory(most: int = 32 << 20) -> bool:
    """Make malloc keep up to `most` freed bytes, in blocks of up to 32 MB, and return whether it agreed.

    By default glibc returns each decoded image's or activation's memory to the kernel, and faults it in again.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    return bool(_LIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20) and _LIBC.mallopt(_M_TRIM_THRESHOLD, most))


def kill_workers(loader: DataLoader[Any]) -> None:
    """End the persistent workers, even one that ignores SIGTERM or is stuck. The next pass starts new ones."""
    running: Any = loader._iterator
    if running is not None:
        running._shutdown_workers()
        for worker in running._workers:
            worker.kill()
    loader._iterator = None


def was_receiving_a_tensor(error: BaseException) -> bool:
    """Return whether the error came while torch fetched a tensor's shared memory from the process that made it."""
    return any(frame.f_code.co_name == "rebuild_storage_fd" for frame, _ in traceback.walk_tb(error.__traceback__))


def copy_all(targets: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy many tensors, in one kernel launch."""
    torch._foreach_copy_(targets, list(sources))


def prepare_to_compile() -> None:
    """Allow a graph for each kind of block at each batch shape, and compile its backward pass at once.

    Past its limit, torch falls back to eager mode. And a failure in the midst of a backward pass could not be caught.
    """
    import torch._functorch.config as autograd_config

    dynamo_config = torch._dynamo.config
    dynamo_config.recompile_limit = max(dynamo_config.recompile_limit, dynamo_config.accumulated_recompile_limit)
    autograd_config.force_non_lazy_backward_lowering = True


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def compile_error() -> type[Exception]:
    """Return the class of all that `torch.compile` raises when it cannot compile."""
    return torch._dynamo.exc.TorchDynamoException


def step_unless(optimizer: torch.optim.Optimizer, skip: torch.Tensor) -> None:
    """Take an optimiser step unless `skip` is true.

    A fused optimiser reads the flag on the device, as it does for `GradScaler`. For any other, the host must wait.
    """
    if all(group.get("fused") for group in optimizer.param_groups):
        optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
        optimizer.step()
    elif not skip:
        optimizer.step()


def cpu_has_bfloat16() -> bool:
    """Return whether it has that in hardware. Other CPUs emulate it, more slowly than they compute in float32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
