"""Whole training against a plain timm loop with the same model, recipe, workers and precision.

    python benchmarks/training.py [FOLDER]    # class folders of JPEGs. Without it, synthetic ones of ImageNet's size.

On a GPU it trains TinyViT-5M and a NaFlex ViT-S. On a CPU, where those leave the loader idle, it trains them on few
images, and also two very small models, for which data is the limit.
"""

import argparse
import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.loss import SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from yacs.config import CfgNode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.peers import Job, timms
from benchmarks.timing import compare, config_for, repeat_photos, set_epoch, spread, synthetic_photos
from vitkiln.data import build_loader
from vitkiln.engine.advice import LoopAdvice
from vitkiln.engine.device import Precision, build_precision, kernel_settings, place_model, use_channels_last
from vitkiln.engine.tasks.classification import Classification
from vitkiln.engine.training.loop import Loop, LoopSettings
from vitkiln.engine.training.optimizer import build_optimizer, build_scheduler
from vitkiln.engine.training.state import Best, TrainState
from vitkiln.models import build_model
from vitkiln.utils.machine import cores_worth_using
from vitkiln.utils.metrics import Metrics


class Case(NamedTuple):
    config: str
    images: int
    batch: int
    seq_lens: tuple[int, ...] = ()
    settings: dict[str, Any] | None = None


LENGTHS, TINY_VIT, NAFLEX = (128, 256, 576), "tiny_vit/5m_1k.yaml", "naflex/vit_small.yaml"
SMALL = {"MODEL.NAFLEXVIT.EMBED_DIM": 16, "MODEL.NAFLEXVIT.DEPTH": 1, "MODEL.NAFLEXVIT.NUM_HEADS": 1}
DECODED: dict[str, Any] = {"DATA.DECODED_CACHE": 320}
FAST = DECODED | {"COMPILE": True, "DATA.NAFLEX.TOKEN_DROP": 0.3}
ON_GPU = {
    "TinyViT-5M": Case(TINY_VIT, 16384, 256),
    "TinyViT-5M, decoded cache": Case(TINY_VIT, 16384, 256, (), DECODED),
    "NaFlex ViT-S": Case(NAFLEX, 16384, 64, LENGTHS),
    "NaFlex ViT-S, decoded cache, compiled, 30% of tokens dropped": Case(NAFLEX, 16384, 64, LENGTHS, FAST),
}
ON_CPU = {
    "TinyViT-5M": Case(TINY_VIT, 64, 8),
    "NaFlex ViT-S at 128": Case(NAFLEX, 48, 8, (128,)),
    "One-block ViT, 224 pixels": Case(NAFLEX, 1024, 32, (), SMALL),
    "The same, decoded cache": Case(NAFLEX, 1024, 32, (), SMALL | DECODED),
    "One-block NaFlex ViT": Case(NAFLEX, 1024, 16, LENGTHS, SMALL),
}


def our_epochs(config: CfgNode, precision: Precision, metrics: Metrics) -> Callable[[int], int]:
    loader: Any = build_loader(config)[2]
    model, task = place_model(config, precision, None), Classification()
    state = TrainState(model, None, build_optimizer(config, model), precision.scaler(), loader, Best(*task.best_metric))
    scheduler = build_scheduler(config, state.optimizer, loader.sampler.epoch_length)
    advice = LoopAdvice(task, has_random_head=True)
    loop = Loop(LoopSettings.from_config(config), state, task, scheduler, precision, advice)

    def run(epoch: int) -> int:
        state.start_epoch(2 * epoch)  # Never the next epoch, which the workers have read ahead between turns.
        with kernel_settings(config):
            loop.train_epoch(metrics, lambda _: None)
        return int(loader.state_dict()["position"])

    return run


def timm_epochs(config: CfgNode, precision: Precision, job: Job) -> Callable[[int], int]:
    job = replace(job, classes=config.MODEL.NUM_CLASSES)  # Our loader has set it: 1,000 for any part of ImageNet.
    loader, model, scaler = timms(job), build_model(config).to(precision.device), precision.scaler()
    use_channels_last(model)
    optimizer, criterion = create_optimizer_v2(model, "adamw", 1e-6, 0.05), SoftTargetCrossEntropy()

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

    return kernel_settings(config)(run)  # timm's train.py makes the same choices.


def timed(run: Callable[[int], int], device: torch.device) -> Callable[[int], float]:
    def rate(epoch: int) -> float:
        start, images = time.perf_counter(), run(epoch)
        torch.get_device_module(device).synchronize()
        return images / (time.perf_counter() - start)

    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--workers", type=int, default=min(16, cores_worth_using()))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"On {torch.cuda.get_device_name() if device.type == 'cuda' else 'the CPU'}, with {args.workers} workers\n")
    print("| Model | vitkiln, images/s | Our data wait | timm loop, images/s | Ratio |\n|---|---|---|---|---|")
    for name, case in (ON_GPU if device.type == "cuda" else ON_CPU).items():
        with tempfile.TemporaryDirectory() as scratch, Metrics(Path(scratch)) as metrics:
            os.environ["VITKILN_CACHE"] = str(Path(scratch, "cache"))
            root = repeat_photos(
                args.photos or synthetic_photos(Path(scratch, "photos")), Path(scratch, "data"), case.images
            )
            job = Job(root, case.batch, args.workers, seq_lens=case.seq_lens, device=device.type)
            config = config_for(job, case.config, case.settings)
            precision = build_precision(config, device)
            with contextlib.redirect_stdout(sys.stderr):
                runs = {"ours": our_epochs(config, precision, metrics), "timm": timm_epochs(config, precision, job)}
                our_rates, their_rates = compare(
                    {key: timed(run, device) for key, run in runs.items()}, args.rounds
                ).values()
            wait = json.loads(Path(scratch, "metrics.jsonl").read_text().splitlines()[-1])["data_wait"]
        ratio = statistics.median(our_rates) / statistics.median(their_rates)
        print(
            f"| {name} | {spread(our_rates)} | {wait:.0%} | {spread(their_rates)} | {ratio:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
