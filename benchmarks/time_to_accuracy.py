"""Time to an accuracy on Fashion-MNIST at 49 tokens: AdamW at its best rate, then each way to save time.

    python benchmarks/time_to_accuracy.py FOLDER    # as scripts/fashion_mnist.py writes it

The time is that of the training steps, loading included, on one core. Start-up and validation are left out.
"""

import statistics
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import Run, execute_all, fashion_arguments, mean_and_each, seeded

IMAGES_AN_EPOCH = 60_000 // 128 * 128
MODEL = {
    "MODEL.NAFLEXVIT.PATCH_SIZE": 4,
    "MODEL.NAFLEXVIT.DEPTH": 2,
    "MODEL.NAFLEXVIT.NUM_HEADS": 2,
    "MODEL.NAFLEXVIT.MLP_RATIO": 2,
    "MODEL.NAFLEXVIT.POS_GRID": [7, 7],
    "DATA.NAFLEX.PATCH_SIZE": 4,
    "DATA.NAFLEX.TRAIN_SEQ_LENS": [49],
    "DATA.NAFLEX.EVAL_SEQ_LEN": 49,
    "PRINT_FREQ": 10**6,  # One line an epoch, whose rate then covers all of it.
}
ADAMW_RATES = (2.5e-3, 5e-3, 1e-2, 2e-2)
BASELINE = {"TRAIN.EPOCHS": 3, "TRAIN.WARMUP_EPOCHS": 0.3}
SHORT = {"TRAIN.EPOCHS": 1, "TRAIN.WARMUP_EPOCHS": 0.1}
MUON = {"TRAIN.OPTIMIZER.NAME": "muon", "TRAIN.BASE_LR": 4e-2}
TOKEN_DROP = {"DATA.NAFLEX.TOKEN_DROP": 0.3}
SIZE_SCHEDULE = {"TRAIN.SIZE_SCHEDULE": [0.58, 0.72, 1]}
VARIANTS: dict[str, dict[str, Any]] = {
    "AdamW, 3 epochs": BASELINE,
    "AdamW, 1 epoch": SHORT,
    "The same, 30% of tokens dropped": SHORT | TOKEN_DROP,
    "The same, at 16, 25, then 49 tokens": SHORT | SIZE_SCHEDULE,
    "Muon, 1 epoch": SHORT | MUON,
    "Muon, 1 epoch, at 16, 25, then 49 tokens": SHORT | MUON | SIZE_SCHEDULE,
}


def accuracy(run: Run) -> float:
    return float(run.lines("val")[-1]["acc1"])


def seconds(run: Run) -> float:
    return float(sum(IMAGES_AN_EPOCH / line["images_per_s"] for line in run.lines("train")))


def main() -> None:
    args = fashion_arguments(__doc__, "time_to_accuracy")

    def run_of(settings: dict[str, Any], rate: float, seed: int) -> Run:
        return Run(
            "fashion_mnist.yaml", args.data, args.output, MODEL | {"TRAIN.BASE_LR": rate} | settings | seeded(seed)
        )

    tuning = {rate: run_of(BASELINE, rate, 0) for rate in ADAMW_RATES}
    execute_all(tuning.values())
    best_rate = max(tuning, key=lambda rate: accuracy(tuning[rate]))
    print("AdamW by BASE_LR:", ", ".join(f"{rate:g}: {accuracy(run):.1f}" for rate, run in tuning.items()), "\n")

    runs = {
        name: [run_of(settings, best_rate, seed) for seed in range(args.seeds)] for name, settings in VARIANTS.items()
    }
    execute_all(run for of_variant in runs.values() for run in of_variant)
    times = {name: statistics.median(map(seconds, of_variant)) for name, of_variant in runs.items()}
    print("| Training | Top-1, mean and each seed | Seconds | Share of the first row's |\n|---|---|---|---|")
    for name, of_variant in runs.items():
        share = times[name] / next(iter(times.values()))
        print(f"| {name} | {mean_and_each(list(map(accuracy, of_variant)))} | {times[name]:.0f} | {share:.0%} |")


if __name__ == "__main__":
    main()
