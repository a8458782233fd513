"""What the speed benchmarks share: a data set of repeated photos, our loader, and taking turns."""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import psutil
import torch
from yacs.config import CfgNode

from benchmarks.peers import Job
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.data.build import build_eval_loader
from vitkiln.data.sources.entries import Scan
from vitkiln.data.sources.folder import list_folder


def repeat_photos(photos: Path, target: Path, count: int) -> Path:
    """Links `count` images into `target/train`, going round the photos as often as it takes."""
    split = next((photos / name for name in ("train", "val") if (photos / name).is_dir()), photos)
    entries = itertools.cycle(list_folder(split.resolve(), Scan()))
    for number, entry in zip(range(count), entries, strict=False):
        link = target / "train" / str(entry.label) / f"{number}{Path(entry.name).suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(entry.container, entry.name))
    # Validation is one image that is not among them. Evaluation is timed on the training images, by `ours`.
    validation = target / "val" / link.parent.name / "blank.png"
    validation.parent.mkdir(parents=True)
    PIL.Image.new("RGB", (8, 8)).save(validation)
    return target


def synthetic_photos(target: Path, count: int = 64) -> Path:
    """Blobs with grain, as JPEGs of 500 by 375 pixels and about 110 KB, which is ImageNet's average."""
    generator = np.random.default_rng(0)
    for number in range(count):
        blobs = PIL.Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize((500, 375))
        pixels = (np.array(blobs) + generator.integers(-16, 17, (375, 500, 1))).clip(0, 255).astype(np.uint8)
        (target / str(number % 8)).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(pixels).save(target / str(number % 8) / f"{number}.jpg", quality=95)
    return target


def config_for(job: Job, name: str = "vit_naflex.yaml", settings: dict[str, Any] | None = None) -> CfgNode:
    opts = {"DATA.DATA_PATH": job.root, "DATA.BATCH_SIZE": job.batch, "DATA.NUM_WORKERS": job.workers}
    opts |= {"ONLY_CPU": job.device == "cpu", "DATA.NAFLEX.ENABLED": bool(job.seq_lens), **(settings or {})}
    opts |= {"DATA.NAFLEX.TRAIN_SEQ_LENS": job.seq_lens} if job.seq_lens else {}
    if job.only_crops_and_flips:
        opts |= {"AUG.AUTO_AUGMENT": "none", "AUG.COLOR_JITTER": 0, "AUG.MIXUP": 0, "AUG.CUTMIX": 0, "AUG.REPROB": 0}
    return load_config(name, [word for pair in opts.items() for word in pair])


def ours(job: Job, settings: dict[str, Any] | None = None) -> Any:
    """Its `.loader` gives the uint8 batches."""
    config = config_for(job, settings=settings)
    images, _, loader, _, _ = build_loader(config)
    assert images is not None
    return loader if job.trains else build_eval_loader(config, images)


def set_epoch(loader: Any, epoch: int) -> None:
    for part in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def rate_of_epoch(loader: Any, epoch: int, seconds: float = 2.0, workers_only: bool = False) -> float:
    """Images for each CPU second of all processes: from an epoch's second batch on, for `seconds` or to its end.

    `loader` may also be a function that makes one. Epoch 0 only warms up, so it is cut short.
    """
    set_epoch(loader, 2 * epoch)  # Never the next epoch: what was read ahead of it between turns would count as free.
    batches = iter(loader() if callable(loader) else loader)
    next(batches), next(batches)
    images, start, used = 0, time.perf_counter(), cpu_seconds(workers_only)
    for count, batch in enumerate(batches, 1):
        images += len(batch["ids"] if isinstance(batch, dict) else tuple(batch)[1])
        # Two workers deliver their batches together, so stop after an even number.
        if count % 2 == 0 and (not epoch or time.perf_counter() - start > seconds):
            break
    rate = images / (cpu_seconds(workers_only) - used)
    del batches
    torch.set_num_threads(1)  # FFCV raises it for the whole process, and the next loader would pay for that.
    _wait_until_idle()
    return rate


def cpu_seconds(workers_only: bool = False) -> float:
    """Of this process and its descendants, including those that have ended. Or only of its running descendants."""
    family = [psutil.Process()] * (not workers_only) + psutil.Process().children(recursive=True)
    return float(sum(sum(process.cpu_times()[:4]) for process in family if process.is_running()))


def _wait_until_idle() -> None:
    """What a loader is fetching ahead must not slow the next one down."""
    before = -1.0
    while (now := cpu_seconds()) - before > 0.025:
        before = now
        time.sleep(0.1)


def compare(contenders: dict[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Takes turns, so that a busy spell of the machine hits all alike. The first round only warms up."""
    turns = [{name: run(epoch) for name, run in contenders.items()} for epoch in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in contenders}


def ratio_with_error(rates: list[float], others: list[float]) -> str:
    """The mean of each round's ratio, and its standard error."""
    ratios = [own / other for own, other in zip(rates, others, strict=True)]
    return f"{statistics.mean(ratios):.2f} ± {statistics.stdev(ratios) / len(ratios) ** 0.5:.2f}"


def spread(rates: list[float]) -> str:
    digits = 0 if min(rates) >= 100 else 1
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(statistics.median(rates), min(rates), max(rates), d=digits)
