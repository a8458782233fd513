"""The CPU time in which `finetune_fast.yaml` reaches the accuracy that timm's fine-tuning has after 4 epochs.

    python benchmarks/fine_tuning_time.py FLOWERS

The ratio of a model is that of its shortest run whose mean over the seeds is at least timm's.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.fine_tuning import MODELS, SIZE, top1, uses_bfloat16
from benchmarks.trainers import Result, with_timm, with_vitkiln

VIT, RESNET, MOBILENET = MODELS
# These were chosen with the seeds 10 and 11.
RUNS: dict[str, list[dict[str, Any]]] = {
    VIT: [{"TRAIN.EPOCHS": epochs, "TRAIN.FREEZE": []} for epochs in (2, 3)],
    RESNET: [{"TRAIN.EPOCHS": 2}],
    MOBILENET: [{"TRAIN.EPOCHS": 1}],
}


def means(results: list[Result]) -> Result:
    return Result(*map(statistics.mean, zip(*results, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("--bfloat16", action="store_true", help="on both sides, but not for MobileNet, which it slows")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/fine_tuning_time"))
    args = parser.parse_args()

    def turn(name: str, seed: int) -> list[Result]:
        """timm's run and then ours, so that a busy spell of the machine hits both."""
        common = seed, uses_bfloat16(name, args.bfloat16), args.output
        return [with_timm(args.flowers, name, "finetune", *common)] + [
            with_vitkiln(args.flowers, name, "finetune_fast.yaml", *common, {"DATA.IMG_SIZE": SIZE} | settings)
            for settings in RUNS[name]
        ]

    with ThreadPoolExecutor(2) as pool:
        turns = {name: [pool.submit(turn, name, seed) for seed in range(args.seeds)] for name in RUNS}
    print("| Model | Run | Top-1 | CPU s | Over timm's, mean and each seed |\n|---|---|---|---|---|")
    reached: dict[str, float] = {}
    for name, seeds in turns.items():
        theirs, *our_runs = map(list, zip(*(each.result() for each in seeds), strict=True))
        print(f"| {name} | timm | {top1(theirs)} | {means(theirs).cpu_seconds:.0f} | |")
        for settings, ours in zip(RUNS[name], our_runs, strict=True):
            ratio = means(ours).cpu_seconds / means(theirs).cpu_seconds
            each = ", ".join(f"{a.cpu_seconds / b.cpu_seconds:.2f}" for a, b in zip(ours, theirs, strict=True))
            print(f"| | {settings} | {top1(ours)} | {means(ours).cpu_seconds:.0f} | {ratio:.2f} ({each}) |")
            if means(ours).top1 >= means(theirs).top1:
                reached.setdefault(name, ratio)
    if missed := RUNS.keys() - reached.keys():
        print(f"\ntimm's accuracy was not reached for {', '.join(missed)}.")
    else:
        print(f"\nGeometric mean: {statistics.geometric_mean(reached.values()):.2f}")


if __name__ == "__main__":
    main()
