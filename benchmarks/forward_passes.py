"""`save-logits`, `embed` and `probe`, beside the bare model's forward passes over as many images.

    python benchmarks/forward_passes.py FLOWERS    # a folder with train/ and val/, of class folders

A command runs on one thread, loading included. The bare model runs at the same time on the same core, so that a busy
spell of the machine slows both alike. Start-up is taken out as the cost of the same command on a few images.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import subset
from vitkiln.engine import load
from vitkiln.main import main as run_command

BATCH, FEW, MANY = 32, 19, 83  # The last two are images of each class.


def run(name: str, model: str, size: int, data: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(sys.stderr):
        os.environ["VITKILN_CACHE"] = f"{scratch}/cache"
        teacher = Path(scratch, "teacher.yaml")
        teacher.write_text(
            f"BASE: timm/resnet18.yaml\nMODEL: {{TIMM: {{NAME: {model}}}}}\n"
            f"DATA: {{DATASET: folder, IMG_SIZE: {size}, BATCH_SIZE: {BATCH}, NUM_WORKERS: 0}}"
        )
        flags = ["--cfg", str(teacher), "--output", scratch]
        if name == "embed":
            flags += [str(data / "train"), "--to", f"{scratch}/features.npz"]
        else:
            flags += ["--data-path", str(data)]
        if name == "save-logits":
            flags += ["--skip-eval", "--opts", "DISTILL.TEACHER", str(teacher), "DISTILL.TARGET", "embedding"]
            flags += ["DISTILL.TEACHER_LOGITS_PATH", f"{scratch}/store", "TRAIN.EPOCHS", "1"]
        run_command([name, *flags])


def cost_in_bare_images(work: Callable[[], None], model: torch.nn.Module, size: int) -> float:
    """How many images the bare model gets through in the CPU time that `work` takes."""
    batch, is_done = torch.randn(BATCH, 3, size, size).contiguous(memory_format=torch.channels_last), Event()

    @torch.no_grad()
    def run_bare() -> tuple[int, float]:
        images = 0
        while not is_done.is_set():
            images += len(model(batch))
        return images, time.thread_time()

    began = time.process_time()
    with ThreadPoolExecutor(1) as pool:
        bare = pool.submit(run_bare)
        try:
            work()
        finally:
            is_done.set()
    images, seconds = bare.result()
    return (time.process_time() - began - seconds) * images / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--turns", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    classes = len(list((args.flowers / "train").iterdir()))
    model = load(f"timm:{args.model}").model.to(memory_format=torch.channels_last)
    ratios: dict[str, list[float]] = {"save-logits": [], "embed": [], "probe": []}
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (subset(args.flowers, Path(scratch, str(count)), [count] * classes, 2) for count in (FEW, MANY))
        for name, turns in ratios.items():
            runs = [partial(run, name, args.model, args.size, data) for data in (many, few)]
            runs[1]()  # Imports happen only once.
            for _ in range(args.turns):
                more, less = (cost_in_bare_images(each, model, args.size) for each in runs)
                turns.append(classes * (MANY - FEW) / (more - less))
    print("| Command | Share of the bare model's speed |\n|---|---|")
    for name, turns in ratios.items():
        print(f"| `{name}` | {statistics.median(turns):.2f} ({min(turns):.2f} to {max(turns):.2f}) |")


if __name__ == "__main__":
    main()
