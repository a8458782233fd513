"""What a batch costs when the device renders it: the workers' CPU time, and the device's operations and bytes.

    python benchmarks/rendering.py FOLDER    # class folders of JPEGs, or a folder that holds them as train/ or val/

It needs no GPU. The workers are timed beside timm's, up to the batch that they send. The device's work is
counted, and not timed. FFCV takes part if it is installed.
"""

import argparse
import itertools
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

import contextlib
import os
import tempfile
from functools import partial
from importlib.util import find_spec

from benchmarks.peers import Job, ffcvs, timms
from benchmarks.timing import compare, ours, rate_of_epoch, ratio_with_error, repeat_photos, spread
from vitkiln.data import Prefetcher
from vitkiln.utils.torch_internals import tree_leaves

WORKERS, DEVICE, DECODED = {"DATA.RENDER": "workers"}, {"DATA.RENDER": "device"}, {"DATA.DECODED_CACHE": 320}
_GATHERS = ("index", "index_select")


class Counting(TorchDispatchMode):
    """Counts the operations that launch a kernel or a copy, and the bytes that they read and write.

    Each tensor counts once for each time that it is read or written. A gather reads as much as it writes.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations, self.bytes = Counter[str](), Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        read, written = ([each for each in tree_leaves(side) if torch.is_tensor(each)] for side in (args, result))
        if func.is_view or "empty" in name or name == "_unsafe_view" or not any(each.is_meta for each in written):
            return result
        if name in _GATHERS:
            read[0] = written[0]
        elif name == "index_copy_":
            read, written = read[1:], read[2:]
        elif name == "copy_":
            read = read[1:]
        self.operations[name] += 1
        self.bytes[name] += sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in read + written)
        return result


class _Idle(Prefetcher):
    """Takes an accelerator's way through the code, on a device whose tensors have only shapes."""

    def __init__(self, batches: list[Any]) -> None:
        super().__init__(batches, "cpu")
        self.device = torch.device("meta")


def counted(job: Job, settings: dict[str, Any]) -> list[str]:
    """Return the kilobytes sent, the operations, the megabytes moved and the difference in pixels, over 8 batches."""
    by_device, by_workers = (ours(replace(job, workers=0), settings | way) for way in (DEVICE, WORKERS))
    sent = list(itertools.islice(by_device.loader, 8))
    images, operations, moved = sum(len(batch["ids"]) for batch in sent), [], 0
    list(_Idle(sent))  # That makes the constants.
    for batch in sent:
        with Counting() as counting:
            list(_Idle([batch]))
        operations.append(counting.operations.total())
        moved += counting.bytes.total()
    levels, gaps = 255 * torch.tensor(by_device.batches.input_format.normalisation.std), []
    for first, second in zip(Prefetcher(sent, "cpu"), by_workers, strict=False):
        one, other = (
            samples["patches"].unflatten(2, (-1, 3)) if job.seq_lens else samples.permute(0, 2, 3, 1)
            for samples in (first["samples"], second.samples)
        )
        gaps += ((one - other).abs() * levels).flatten(1).mean(1).tolist()
    size = sum(len(batch["samples"].values) + len(batch["samples"].numbers) for batch in sent)
    return [
        f"{size / images / 1e3:.0f}",
        f"{statistics.mean(operations):.0f} (at most {max(operations)})",
        f"{moved / images / 1e6:.1f}",
        f"{statistics.mean(gaps):.2f} (at most {max(gaps):.2f})",
    ]


def main_milliseconds(job: Job, settings: dict[str, Any]) -> str:
    """Return the main process's CPU time to receive a batch and copy it, as pinning does, and to issue its operations.

    For the second, the CPU renders batches of frames so small that the operations compute next to nothing.
    """
    batches = iter(ours(job, settings | DEVICE).loader)
    next(batches), next(batches)
    pinned = torch.ones(1 << 28, dtype=torch.uint8)
    began = time.process_time()
    for fields in itertools.islice(batches, 16):
        pinned[: len(fields["samples"].values)] = fields["samples"].values
    receiving = (time.process_time() - began) / 16
    del batches
    tiny = settings | DEVICE | {"DATA.IMG_SIZE": 4, "DATA.NAFLEX.PATCH_SIZE": 1, "MODEL.NAFLEXVIT.PATCH_SIZE": 1}
    lengths = tuple(length // 32 for length in job.seq_lens)
    sent = list(itertools.islice(ours(replace(job, workers=0, seq_lens=lengths), tiny).loader, 4))
    list(Prefetcher(sent, "cpu"))
    began = time.process_time()
    list(Prefetcher(sent * 10, "cpu"))
    return f"{1000 * receiving:.1f} + {1000 * (time.process_time() - began) / 40:.1f}"


def workers_rows(work: str, job: Job, rounds: int) -> list[str]:
    decoded = ours(job, DEVICE | DECODED)
    loaders = {
        "timm": timms(job).loader,
        "`workers`": ours(job, WORKERS).loader,
        "`device`": ours(job, DEVICE).loader,
        "`device`, decoded at 320": decoded.loader,
    }
    runs: dict[str, Any] = {name: partial(rate_of_epoch, each, workers_only=True) for name, each in loaders.items()}
    if find_spec("ffcv") and not job.seq_lens:  # Its workers are threads.
        ffcv = ffcvs(job, decoded.dataset, job.root.with_name("pixels.beton"), normalises=False)
        runs["FFCV's crop and flip, decoded at 320"] = partial(rate_of_epoch, ffcv)
    rates = compare(runs, rounds)
    cells = {name: f"{spread(own)} | {ratio_with_error(own, rates['timm'])}" for name, own in rates.items()}
    return [f"| {work} | {name} | {cell} |" for name, cell in cells.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--parts", nargs="+", default=["workers", "device"], choices=["workers", "device"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        os.environ["VITKILN_CACHE"] = str(Path(scratch, "cache"))
        root, rows = repeat_photos(args.photos, Path(scratch, "photos"), 12_288), []
        squares, naflex = Job(root, 128, 1), Job(root, 64, 1, seq_lens=(128, 256, 576))
        if "workers" in args.parts:
            rows += ["| Work | Loader | Images a CPU second | Ratio to timm |\n|---|---|---|---|"]
            for work, job in (("224 pixels", squares), ("NaFlex", naflex)):
                rows += workers_rows(work, job, args.rounds)
        if "device" in args.parts:
            rows += ["\n| Work | KB sent | Operations | MB moved | Levels | Main process, ms |\n" + "|---" * 6 + "|"]
            works = {"224 pixels": (squares, {}), "Decoded": (squares, DECODED), "NaFlex": (naflex, {})}
            for work, (job, settings) in works.items():
                rows += [f"| {work} | {' | '.join(counted(job, settings))} | {main_milliseconds(job, settings)} |"]
    print(*rows, sep="\n")


if __name__ == "__main__":
    main()
