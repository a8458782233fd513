"""Turning an exception into the message that the command line ends with."""

import errno
import os
import re

import torch
import torch.distributed as dist
from torch.distributed import DistError

from vitkiln.utils.errors import indented
from vitkiln.utils.torch_internals import was_receiving_a_tensor
from vitkiln.utils.user_code import user_code_report

# Libraries and loader workers report these under types of their own, so only the text tells.
_NO_MEMORY = re.compile(r"MemoryError|[Cc]an(no|')t allocate memory|Insufficient memory|bad_alloc")
_NO_ROOM = re.compile("|".join(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))))


def describe_failure(error: Exception) -> str | None:
    """Return the message for an error, or None for what looks like our own bug, which should end in a traceback."""
    if _NO_MEMORY.search(f"{type(error).__name__} {error}") and not isinstance(error, torch.OutOfMemoryError):
        return "Memory has run out. Lower --batch-size or DATA.NUM_WORKERS, or shrink any very large images."
    if report := user_code_report(error):
        # A user's model is also where memory runs out, and where the death of a worker or of a rank is noticed.
        text = str(error)
        is_torchs = (
            isinstance(error, torch.OutOfMemoryError) or text.startswith("DataLoader worker") or "/gloo/" in text
        )
        return (explain(error) if is_torchs or isinstance(error, DistError) else None) or _in_lines(report)
    if isinstance(error, RuntimeError | OSError | EOFError) and (cause := explain(error)):
        return cause
    if isinstance(error, OSError) or _NO_ROOM.search(str(error)):
        return str(error)
    # torch.save hides a full disk behind an error of its own.
    return str(error.__context__) if _NO_ROOM.search(str(error.__context__)) else None


def _in_lines(text: str) -> str:
    """Indent all lines but the first, since only indented lines stay lines in the log."""
    first, *others = text.strip().split("\n")
    return first + indented(others)


def explain(error: Exception) -> str | None:
    """Return the likely cause of a failure of the machine, which torch reports in its own terms."""
    text = str(error).strip().partition("\n")[0]
    # A finished batch's memory is fetched from its worker, which may have died since it built the batch.
    lost_in_transit = isinstance(error, ConnectionError | EOFError | FileNotFoundError) and was_receiving_a_tensor(
        error
    )
    if lost_in_transit or text.startswith(("DataLoader worker", "Pin memory thread exited")):
        cause = "too little shared memory (/dev/shm)" if "Bus error" in text else "running out of memory"
        return f"A loader process died, most often from {cause}. Lower DATA.NUM_WORKERS or --batch-size. {text}"
    if isinstance(error, RuntimeError) and "NCCL" in text:
        # The first line only names NCCL's source file. The cause, such as a GPU used twice, comes last.
        return f"NCCL failed; set NCCL_DEBUG=WARN for more. {_in_lines(str(error))}"
    if isinstance(error, RuntimeError) and re.search("closed by peer|reset by peer|Broken pipe", text):
        return f"Another rank has died; its own message tells why. {text}"
    if "Timed out waiting" in text:
        return f"Another rank did not answer within DIST_TIMEOUT_MINUTES. Check its output, and the network. {text}"
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return f"The ranks cannot reach each other. Check the other machines' output, and the network. {text}"
    if isinstance(error, DistError):
        return f"Communication between the ranks failed. {_in_lines(str(error))}"
    if isinstance(error, torch.OutOfMemoryError):
        return f"Lower --batch-size and raise --accumulation-steps, or pass --use-checkpoint. {text}"
    return None
