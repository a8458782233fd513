"""What this machine offers a process."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CGROUPS, OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def usable_cores() -> int:
    """Return the number of cores on which this process may run."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_worth_using() -> int:
    """Return `usable_cores`, or fewer if a container is allowed the time of only a few."""
    return min([usable_cores(), *_quotas()])


def _quotas() -> Iterator[int]:
    """Yield the CPU quotas, in cores, of this process's control group and of those above it."""
    own = Path()
    with suppress(OSError, IndexError):
        own = Path(re.findall(r"^(?:0:|\d+:[^:]*\bcpu\b[^:]*):/(.*)$", OWN_CGROUP.read_text(), re.MULTILINE)[0])
    for folder in (own, *own.parents):
        version_1 = [CGROUPS / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in ([CGROUPS / folder / "cpu.max"], version_1):
            with suppress(OSError, ValueError):  # "max" means no limit, and so does -1.
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    yield math.ceil(quota / period)


def ranks_on_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def workers_per_rank() -> int:
    """Return an even share of the cores. From four cores per rank on, one of them is left to the rank itself."""
    share = cores_worth_using() // ranks_on_machine()
    return min(max(1, share - 1 if share >= 4 else share), 32)  # More would mostly fill shared memory.
