"""The room that workers' batches take in /dev/shm. Without it, a worker dies with a bus error, perhaps hours in."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitkiln.utils.errors import RunError
from vitkiln.utils.machine import ranks_on_machine
from vitkiln.utils.messages import disk_size

from ..sampling.samplers import StepSampler
from ..shapes import Patches, Shape, frame_size
from .loader import Loader

SHARED_MEMORY = Path("/dev/shm")
_BATCHES_A_WORKER = 3  # Two are fetched ahead, and the caller still has one.


def bytes_in_flight(loader: Loader[Any], batch_size: int, shape: Shape) -> int:
    """For one rank, whose batches have at most as many pixels as `batch_size` images of that shape."""
    shapes = [shape, *(other for part in loader.batches.parts for other, _ in part.renderings().values())]
    sampler, workers = loader.sampler, loader.loader.num_workers
    batches = _BATCHES_A_WORKER * workers
    if hasattr(sampler, "__len__") and not isinstance(sampler, StepSampler):  # Training reads on into the next epoch.
        batches = min(batches, len(sampler))
    channels = len(loader.batches.input_format.normalisation.mean)
    return int(batches * batch_size * channels * sum(map(_pixels, shapes)))


def _pixels(shape: Shape) -> int:
    return shape.seq_len * shape.patch_size**2 if isinstance(shape, Patches) else math.prod(frame_size(shape, 1))


def check_shared_memory(of_each_loader: Sequence[int]) -> int:
    """Returns what all ranks of this machine need together."""
    needed = sum(of_each_loader) * ranks_on_machine()
    if SHARED_MEMORY.is_dir() and needed > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise RunError(
            f"The loaders of this machine need about {disk_size(needed)} of shared memory, and {SHARED_MEMORY} has "
            f"{disk_size(free)} free. Start the container with --shm-size {math.ceil(1.25 * needed / 2**30)}g, or "
            "lower DATA.NUM_WORKERS or --batch-size."
        )
    return needed
