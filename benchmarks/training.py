"""Whole training against a plain timm loop with the same model, recipe, workers and precision.

    python benchmarks/training.py [FOLDER]    # class folders of JPEGs. Without it, synthetic ones of ImageNet's size.

On a GPU it trains a NaFlex ViT-S and TinyViT-5M, and adds one of our measures after the other. On a CPU, where those
leave the loader idle, it trains them on few images, and also very small models, for which data is the limit.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.optim import create_optimizer_v2
from yacs.config import CfgNode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

import logging
import math
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

from benchmarks.peers import Job, timms
from benchmarks.timing import config_for, cpu_seconds, repeat_photos, set_epoch, spread, synthetic_photos
from vitkiln.config import with_values
from vitkiln.data import build_loader
from vitkiln.engine.advice import LoopAdvice
from vitkiln.engine.device import Precision, build_precision, kernel_settings, place_model, use_channels_last
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.training.loop import Loop, LoopSettings
from vitkiln.engine.training.optimizer import build_optimizer, build_scheduler
from vitkiln.engine.training.state import Best, TrainState
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import create_by_name, create_by_type
from vitkiln.utils.machine import cores_worth_using
from vitkiln.utils.metrics import Metrics

Variants = dict[str, dict[str, Any]]  # Each adds its settings to those before it.


class Case(NamedTuple):
    config: str
    images: int
    batch: int
    seq_lens: tuple[int, ...]
    settings: dict[str, Any]
    variants: Variants


LENGTHS, TINY_VIT, NAFLEX = (128, 256, 576), "tiny_vit/5m_1k.yaml", "naflex/vit_small.yaml"
SMALL = {"MODEL.NAFLEXVIT.EMBED_DIM": 16, "MODEL.NAFLEXVIT.DEPTH": 1, "MODEL.NAFLEXVIT.NUM_HEADS": 1}
VIT_TINY = {"MODEL.TIMM.NAME": "vit_tiny_patch16_224", "MODEL.TIMM.PRETRAINED": False, "MODEL.HEAD_INIT": "random"}
PLAIN = {"DATA.RENDER": "workers", "DATA.NAFLEX.FILL": False, "COMPILE": False}
AS_SHIPPED: Variants = {"As shipped": {}}
DEVICE: Variants = {"Workers render, eager": PLAIN, "The device renders": {"DATA.RENDER": "device"}}
COMPILED: Variants = {"Compiled": {"COMPILE": True}}
DECODED: Variants = {"Decoded cache": {"DATA.DECODED_CACHE": 320}}
MASKLESS: Variants = {"No mask": {"DATA.NAFLEX.FILL": True}}
ON_GPU = {
    "NaFlex ViT-S": Case(NAFLEX, 16384, 64, LENGTHS, {}, DEVICE | MASKLESS | COMPILED | DECODED),
    "TinyViT-5M": Case(TINY_VIT, 16384, 256, (), {}, DEVICE | COMPILED | DECODED),
}
ON_CPU = {
    "NaFlex ViT-S at 128": Case(NAFLEX, 24, 8, (128,), {}, AS_SHIPPED),
    "TinyViT-5M": Case(TINY_VIT, 16, 8, (), {}, AS_SHIPPED),
    "Fine-tuning ViT-Tiny": Case("finetune.yaml", 32, 16, (), VIT_TINY, AS_SHIPPED),
    "One-block ViT": Case(NAFLEX, 1024, 32, (), SMALL, AS_SHIPPED | DECODED),
    "One-block NaFlex ViT": Case(NAFLEX, 1024, 16, LENGTHS, SMALL, AS_SHIPPED),
}


def our_epochs(config: CfgNode, precision: Precision, job: Job) -> Callable[[int], int]:
    loader: Any = build_loader(config)[2]
    model, task = place_model(config, precision, None), Classification()
    state = TrainState(model, None, build_optimizer(config, model), precision.scaler(), loader, Best(*task.best_metric))
    scheduler = build_scheduler(config, state.optimizer, loader.sampler.epoch_length)
    advice = LoopAdvice(task, has_random_head=True)
    loop = Loop(LoopSettings.from_config(config), state, task, scheduler, precision, advice)

    def run(epoch: int) -> int:
        state.start_epoch(2 * epoch)  # Never the next epoch, which the workers have read ahead between turns.
        with kernel_settings(config), Metrics(job.root.parent) as metrics:
            loop.train_epoch(metrics, lambda _: None)
        return int(loader.state_dict()["position"])

    return run


def timm_epochs(config: CfgNode, precision: Precision, job: Job) -> Callable[[int], int]:
    spec = replace(ModelSpec.from_config(config), num_outputs=job.classes)
    model = create_by_name(spec, job.classes, False) if spec.type == "timm" else create_by_type(spec)
    use_channels_last(model.to(precision.device))
    decay = config.TRAIN.LAYER_LR_DECAY if config.TRAIN.LAYER_LR_DECAY < 1 else None
    loader, optimizer = timms(job), create_optimizer_v2(model, "adamw", 1e-6, 0.05, layer_decay=decay)
    scaler, criterion = precision.scaler(), torch.nn.CrossEntropyLoss()

    def run(epoch: int) -> int:
        set_epoch(loader, epoch)
        images = 0
        for samples, targets in loader:
            with precision.autocast():
                loss = criterion(model(samples), targets)
            optimizer.zero_grad()
            torch.autograd.backward(scaler.scale(loss))
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5.0)
            scaler.step(optimizer)
            scaler.update()
            images += len(targets)
        return images

    padded = with_values(config, {"DATA.NAFLEX.FILL": False})
    return kernel_settings(padded)(run)  # timm's train.py makes the same choices.


_trainer: dict[str, Any] = {}


def _start(make: Callable[..., Any], job: Job, config_file: str, settings: dict[str, Any]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    config = config_for(job, config_file, settings)
    _trainer.update(device=job.device, run=make(config, build_precision(config, torch.device(job.device)), job))


def _epoch(epoch: int) -> tuple[float, float]:
    """Return the images a second, and the cores that the workers kept busy."""
    start, of_workers = time.perf_counter(), cpu_seconds(workers_only=True)
    images = _trainer["run"](epoch)
    torch.get_device_module(_trainer["device"]).synchronize()
    seconds = time.perf_counter() - start
    return images / seconds, (cpu_seconds(workers_only=True) - of_workers) / seconds


def _profile() -> str:
    """Return the CPU time an image of the largest operators, and of the kernel, which mostly handles page faults."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        before, images = os.times().system, _trainer["run"](99)
        times = {"(of all that, the kernel)": 1e6 * (os.times().system - before)}
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)
    times = {event.key: event.self_cpu_time_total for event in events[:12]} | times
    return ", ".join(f"{name} {microseconds / images / 1000:.1f}" for name, microseconds in times.items())


def trainer(*arguments: Any) -> ProcessPoolExecutor:
    """Each has a process of its own, since ours changes that process's allocator."""
    return ProcessPoolExecutor(1, get_context("spawn"), _start, arguments)


def compare_variants(name: str, case: Case, job: Job, rounds: int, profiles: bool) -> str:
    """Print a row for each variant, and return what the last one comes to."""
    settings = dict(case.settings)
    with trainer(timm_epochs, job, case.config, case.settings) as theirs:
        for variant, changes in case.variants.items():
            settings |= changes
            with trainer(our_epochs, job, case.config, settings) as ours:
                turns = [[side.submit(_epoch, turn).result() for side in (ours, theirs)] for turn in range(1 + rounds)]
                rates, cores = np.array(turns[1:]).T  # The first turn only warms up.
                cells = " | ".join(f"{spread(list(rates[side]))} | {cores[side].mean():.1f}" for side in (0, 1))
                print(f"| {name} | {variant} | {cells} | {np.median(rates[0] / rates[1]):.2f} |", flush=True)
                for side in (ours, theirs) * profiles:
                    print(f"\n{side.submit(_profile).result()}\n")
    return f"{name}: {np.median(rates[0]):.0f} images a second, with {1 + math.ceil(cores[0].mean())} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=min(16, cores_worth_using()))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", help="Only these rows.")
    parser.add_argument("--profile", action="store_true", help="Also print the milliseconds of an image, by operator.")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"On {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}, with {args.workers} workers\n")
    print("| Model | Settings | Images/s | Workers' cores | timm's images/s | Its cores | Ratio |\n" + "|---" * 7 + "|")
    conclusions = []
    for name, case in (ON_GPU if device == "cuda" else ON_CPU).items():
        if args.models and name not in args.models:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["VITKILN_CACHE"] = str(Path(scratch, "cache"))
            photos = args.photos or synthetic_photos(Path(scratch, "photos"))
            job = Job(repeat_photos(photos, Path(scratch, "data"), case.images), case.batch, args.workers)
            job = replace(job, seq_lens=case.seq_lens, device=device, only_crops_and_flips="finetune" in case.config)
            conclusions.append(compare_variants(name, case, job, args.rounds, args.profile))
    print("\nWith each model's last settings, and counting the main process's core:", *conclusions, sep="\n")


if __name__ == "__main__":
    main()
