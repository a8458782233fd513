"""Images a second through normalisation, as a ratio to timm's loaders in the same run.

    python benchmarks/loader.py FOLDER    # class folders of JPEGs, or a folder that holds them as train/ or val/

Both sides use the default recipe (random resized crop, flip, RandAugment, Mixup and CutMix, erasing), the same
files and the same workers, and deliver float32 batches with soft targets on the CPU.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timm.data import FastCollateMixup, NaFlexMixup, create_dataset, create_loader, create_naflex_loader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from config import load_config
from data import build_loader
from data.sources.folder import list_folder

SEQ_LENS = (128, 256, 576)
RECIPE: dict[str, Any] = {
    "is_training": True,
    "auto_augment": "rand-m9-mstd0.5-inc1",
    "interpolation": "bicubic",
    "re_prob": 0.25,
    "re_mode": "pixel",
    "device": torch.device("cpu"),
    "pin_memory": False,
}


def repeat_photos(photos: Path, target: Path, count: int) -> None:
    """Links `count` images into `target/train`, going round the photos as often as it takes."""
    split = next((photos / name for name in ("train", "val") if (photos / name).is_dir()), photos)
    entries = itertools.cycle(list_folder(split.resolve(), lambda _: None))
    for number, entry in zip(range(count), entries, strict=False):
        link = target / "train" / entry.class_name / f"{number}{Path(entry.name).suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(entry.container, entry.name))
    (target / "val").symlink_to(target / "train")


def ours(root: Path, naflex: bool, batch: int, workers: int) -> Any:
    opts = {"DATA.DATA_PATH": root, "DATA.BATCH_SIZE": batch, "DATA.NUM_WORKERS": workers, "ONLY_CPU": True}
    opts |= {"DATA.NAFLEX.ENABLED": naflex, "DATA.NAFLEX.TRAIN_SEQ_LENS": SEQ_LENS}
    return build_loader(load_config("vit_naflex.yaml", [word for pair in opts.items() for word in pair]))[2]


def timms(root: Path, naflex: bool, batch: int, workers: int) -> Any:
    dataset = create_dataset("", str(root), split="train", is_training=True)
    classes = max(1000, len(os.listdir(root / "train")))
    mixing: dict[str, Any] = {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "num_classes": classes}
    common = {"batch_size": batch, "num_workers": workers, **RECIPE}
    if naflex:
        return create_naflex_loader(dataset, 16, train_seq_lens=SEQ_LENS, mixup_fn=NaFlexMixup(**mixing), **common)
    return create_loader(dataset, (3, 224, 224), collate_fn=FastCollateMixup(**mixing), **common)


def rate_of_epoch(loader: Any, epoch: int) -> float:
    for part in (loader.sampler, loader.dataset):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)
    start = time.perf_counter()
    images = sum(len(targets) for _, targets in loader)
    return images / (time.perf_counter() - start)


def compare(contenders: dict[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    """Takes turns, so that a busy spell of the machine hits all alike. The first round only warms up."""
    turns = [{name: run(epoch) for name, run in contenders.items()} for epoch in range(rounds + 1)]
    return {name: [turn[name] for turn in turns[1:]] for name in contenders}


def spread(rates: list[float]) -> str:
    return f"{statistics.median(rates):.0f} ({min(rates):.0f} to {max(rates):.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=3072)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # As under torchrun with several ranks.

    print("| Work | vitkiln, images/s | timm, images/s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        repeat_photos(args.photos, Path(scratch), args.images)
        for work, naflex in (("224 pixels", False), ("NaFlex at 128, 256 and 576", True)):
            loaders = {
                make.__name__: make(Path(scratch), naflex, args.batch_size, args.workers) for make in (ours, timms)
            }
            rates = compare({name: partial(rate_of_epoch, loader) for name, loader in loaders.items()}, args.rounds)
            ratio = statistics.median(rates["ours"]) / statistics.median(rates["timms"])
            print(f"| {work} | {spread(rates['ours'])} | {spread(rates['timms'])} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
