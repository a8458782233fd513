"""Does our augmentation train as well as timm's? A small model from scratch, by both of our renderers and by timm.

python benchmarks/quality.py FLOWERS    # a folder with train/ and val/, of class folders
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from functools import partial

from benchmarks.runs import difference, mean_and_each
from benchmarks.timm_trainer import RECIPES
from benchmarks.trainers import with_timm, with_vitkiln

MODEL, THEIRS = "test_resnet", RECIPES["scratch"]
# The default augmentation, with timm's optimiser and schedule. Our rates are for a batch of 512, and this one has 32.
SETTINGS = {
    "MODEL.TIMM.PRETRAINED": False,
    "DATA.DATASET": "folder",
    "DATA.IMG_SIZE": THEIRS["size"],
    "DATA.BATCH_SIZE": 32,
    "DATA.MEAN_AND_STD_TYPE": "inception",
    "TEST.CROP_PCT": 0.95,
    "TRAIN.EPOCHS": THEIRS["schedule"]["num_epochs"],
    "TRAIN.WARMUP_EPOCHS": THEIRS["schedule"]["warmup_epochs"],
    "TRAIN.BASE_LR": 16 * THEIRS["optimizer"]["lr"],
    "TRAIN.WARMUP_LR": 16e-5,
    "TRAIN.MIN_LR": 0,
    "TRAIN.LR_SCHEDULER.WARMUP_PREFIX": False,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("output/quality"))
    args = parser.parse_args()

    def run(name: str, seed: int) -> float:
        if name == "timm":
            return with_timm(args.flowers, MODEL, "scratch", seed, False, args.output).top1
        settings = SETTINGS | {"DATA.RENDER": name}
        return with_vitkiln(args.flowers, MODEL, "timm/resnet18.yaml", seed, False, args.output, settings).top1

    print("| Trainer | Top-1, mean and each seed | Difference from the workers' |\n|---|---|---|")
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {name: pool.map(partial(run, name), range(args.seeds)) for name in ("workers", "device", "timm")}
        scores = {}
        for name, results in runs.items():
            scores[name] = own = list(results)
            print(f"| {name} | {mean_and_each(own)} | {difference(own, scores['workers'])} |", flush=True)


if __name__ == "__main__":
    main()
