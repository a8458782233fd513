"""Do our NaFlex batches train as well as timm's? One small ViT and one loop, with each loader and the full recipe.

python benchmarks/naflex_quality.py FLOWERS    # a folder with train/ and val/, of class folders
"""

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from timm.utils import random_seed

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.peers import Job, timms
from benchmarks.runs import difference, mean_and_each
from benchmarks.timing import config_for, set_epoch
from vitkiln.data import build_loader
from vitkiln.models import build_model

LOADERS: dict[str, dict[str, Any]] = {
    "timm": {},
    "Padded": {"DATA.NAFLEX.FILL": False},
    "`FILL`": {"DATA.NAFLEX.FILL": True},
    "`FILL`, rendered on the device": {"DATA.NAFLEX.FILL": True, "DATA.RENDER": "device"},
}
EPOCHS, RATE, PATCH, LENGTHS = 16, 2e-3, 12, (23, 32, 46)  # No length has a square grid, so padding is common.
SIZES = {"PATCH_SIZE": PATCH, "EMBED_DIM": 64, "DEPTH": 3, "NUM_HEADS": 2, "LAYER_SCALE": "none", "POS_GRID": [6, 6]}
SETTINGS = {f"MODEL.NAFLEXVIT.{name}": size for name, size in SIZES.items()} | {"MODEL.DROP_PATH_RATE": 0}
SETTINGS |= {"DATA.DATASET": "folder", "DATA.NAFLEX.PATCH_SIZE": PATCH, "DATA.NAFLEX.EVAL_SEQ_LEN": LENGTHS[-1]}
SETTINGS |= {"TEST.CROP": False, "DATA.ALLOW_OVERLAP": True}  # As timm does.


def top1(flowers: Path, name: str, seed: int) -> float:
    torch.set_num_threads(1)
    job = Job(flowers, batch=24, workers=0, seq_lens=LENGTHS, patch=PATCH, classes=0, seed=seed)
    config = config_for(job, settings=SETTINGS | LOADERS[name] | {"DATA.SEED": seed})
    images, val_images, ours, val_loader, _ = build_loader(config)
    random_seed(seed)
    model, loader = build_model(config), timms(job) if name == "timm" else ours
    optimizer, seen = create_optimizer_v2(model, "adamw", RATE, 0.05), 0
    assert images is not None and loader is not None
    for epoch in range(EPOCHS):
        set_epoch(loader, epoch)
        for samples, targets in loader:
            done = (seen := seen + len(targets)) / (EPOCHS * len(images))
            for group in optimizer.param_groups:
                group["lr"] = RATE * min(1, 10 * done) * (1 + math.cos(math.pi * min(done, 1))) / 2
            optimizer.zero_grad()
            torch.autograd.backward(F.cross_entropy(model(samples), targets))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
            optimizer.step()
    with torch.no_grad():
        hits = sum(int((model.eval()(samples).argmax(1) == labels).sum()) for samples, labels in val_loader)
    return 100 * hits / len(val_images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    print("| Loader | Top-1, mean and each seed | Difference from timm's |\n|---|---|---|")
    with ProcessPoolExecutor(args.jobs) as pool:
        runs = {name: pool.map(partial(top1, args.flowers, name), range(args.seeds)) for name in LOADERS}
        scores = {}
        for name, results in runs.items():
            scores[name] = own = list(results)
            print(f"| {name} | {mean_and_each(own)} | {difference(own, scores['timm'])} |", flush=True)


if __name__ == "__main__":
    main()
