"""Does our augmentation train as well as timm's? A small model from scratch, through both trainers.

python benchmarks/quality.py FLOWERS    # a folder with train/ and val/, of class folders
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.fine_tuning import top1
from benchmarks.runs import difference
from benchmarks.timm_trainer import RECIPES
from benchmarks.trainers import Result, with_timm, with_vitkiln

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
    parser.add_argument("--output", type=Path, default=Path("output/quality"))
    args = parser.parse_args()

    def run(is_ours: bool, seed: int) -> Result:
        if is_ours:
            return with_vitkiln(args.flowers, MODEL, "timm/resnet18.yaml", seed, False, args.output, SETTINGS)
        return with_timm(args.flowers, MODEL, "scratch", seed, False, args.output)

    with ThreadPoolExecutor(2) as pool:
        runs = [[pool.submit(run, is_ours, seed) for seed in range(args.seeds)] for is_ours in (False, True)]
    theirs, ours = ([each.result() for each in side] for side in runs)
    print("| Trainer | Top-1 | CPU s |\n|---|---|---|")
    for name, side in (("vitkiln", ours), ("timm", theirs)):
        print(f"| {name} | {top1(side)} | {statistics.mean(each.cpu_seconds for each in side):.0f} |")
    scores = [[each.top1 for each in side] for side in (ours, theirs)]
    print(f"\nThe difference, with Welch's 95% interval: {difference(*scores)}")


if __name__ == "__main__":
    main()
