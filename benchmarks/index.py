"""Start-up time and memory with a generated index of ImageNet-22k's size, and of a tenth of it. Linux only.

The entries are synthetic: spans in one tar for each of 21,841 classes. The tars are links to one small image, so
that batches can really be loaded.
"""

import argparse
import importlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.sources.entries import SPAN, Entry, Listing, Scan
from vitkiln.data.sources.source import open_source


def generate(root: Path, count: int) -> float:
    """Writes the data set and its cached index. Returns the seconds that indexing took, without any scanning."""
    image, wnids = cv2.imencode(".jpg", np.zeros((8, 8, 3), np.uint8))[1].tobytes(), imagenet_wnids("imagenet-22k")
    (root / "val" / wnids[0]).mkdir(parents=True)
    (root / "val" / wnids[0] / "0.jpg").write_bytes(image)
    (root / "train").mkdir()
    for wnid in wnids:
        os.link(root / "val" / wnids[0] / "0.jpg", root / "train" / f"{wnid}.span")

    def entries(scan: Scan) -> Iterator[Entry]:
        for row, wnid in enumerate(wnids):
            scan.watch(container := str(root / "train" / f"{wnid}.span"))
            for number in range(row, count, len(wnids)):
                yield Entry(wnid, f"{wnid}_{10000 + number // len(wnids)}.JPEG", container, SPAN, 0, len(image))

    start = time.perf_counter()
    open_source(Listing("folder", root / "train", entries))
    return time.perf_counter() - start


def private_megabytes(pid: int) -> float:
    """Memory that no file backs, with pages that forked processes share divided among them."""
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss_Anon")) / 1000


def loader_of(root: Path, method: str) -> Any:
    opts = {"DATA.DATA_PATH": root, "DATA.DATASET": "imagenet22k", "DATA.IMG_SIZE": 8, "AUG.NO_AUG": True}
    opts |= {"DATA.NUM_WORKERS": 2, "DATA.START_METHOD": method, "ONLY_CPU": True}
    return build_loader(load_config("timm/resnet18.yaml", [word for pair in opts.items() for word in pair]))[2]


def memory_while_loading(root: Path, method: str, batches: int) -> str:
    """Early and late in a run of batches, which fall all over the index."""
    stream, readings = iter(loader_of(root, method)), []
    for count in (batches // 10, batches - batches // 10):
        for _ in itertools.islice(stream, count):
            pass
        workers = max(private_megabytes(child.pid or 0) for child in active_children())
        readings.append(f"{private_megabytes(os.getpid()):.0f} and {workers:.0f}")
    return ", then ".join(readings)


def timings(root: Path) -> dict[str, str]:
    importlib.import_module("timm")  # Seconds that any run spends, whatever its data.
    start = time.perf_counter()
    loader = loader_of(root, "fork")
    warm, plans = time.perf_counter() - start, []
    for epoch in range(5):
        start = time.perf_counter()
        loader.sampler.set_epoch(epoch)
        next(iter(loader.sampler))
        plans.append(time.perf_counter() - start)
    cached = sum(path.stat().st_size for path in Path(os.environ["VITKILN_CACHE"]).iterdir())
    return {
        "Warm start (`build_loader`), s": f"{warm:.2f}",
        "An epoch's plan, median of 5, s": f"{statistics.median(plans):.2f}",
        "Index, bytes an image": f"{cached / len(loader.dataset):.1f}",
    }


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that no measurement sees the heap that another left."""
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *args).result()


def measure(root: Path, count: int, batches: int) -> dict[str, str]:
    row = {"Sorting and writing the index, s": f"{in_fresh_process(generate, root, count):.1f}"}
    row |= in_fresh_process(timings, root)
    for method in ("fork", "spawn"):
        row[f"Private MB, rank and worker, {method}"] = in_fresh_process(memory_while_loading, root, method, batches)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=14_200_000)
    parser.add_argument("--batches", type=int, default=1000, help="batches of 128 over which memory is watched")
    args = parser.parse_args()
    columns = {}
    for count in (args.images // 10, args.images):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["VITKILN_CACHE"] = f"{scratch}/cache"
            columns[f"{count:,} images"] = measure(Path(scratch, "data"), count, args.batches)
    print(f"| | {' | '.join(columns)} |\n|---|---|---|")
    for name in next(iter(columns.values())):
        print(f"| {name} | {' | '.join(column[name] for column in columns.values())} |")


if __name__ == "__main__":
    main()
