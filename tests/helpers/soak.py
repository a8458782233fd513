"""Kills a two-rank distillation run at seeded random moments, and compares its weights with an undisturbed run's.

PYTHONPATH=tests python -m helpers.soak [KILLS]
"""

import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from helpers.configs import NAFLEX
from helpers.images import write_folders
from helpers.processes import descendants, launch, started, wait_until
from helpers.runs import checkpoint, metrics, run_args
from vitkiln.main import main


def last_step(output):
    try:
        return metrics(output, "train")[-1]["step"]
    except (ValueError, IndexError):  # No file yet, or half a line.
        return 0


def soak(folder, kills, seed=0):
    data, epochs, rng = write_folders(folder / "data", train=17), 2 * kills + 4, random.Random(seed)
    main(run_args(data, folder / "teacher", {"TRAIN.EPOCHS": 1}))
    store = {
        "DISTILL.TEACHER": next(folder.glob("teacher/*/*/config.yaml")),
        "DISTILL.TEACHER_LOGITS_PATH": folder / "logits",
    }
    main(["save-logits", *run_args(data, folder / "saving", store, {"TRAIN.EPOCHS": 3})])
    settings = {"TRAIN.EPOCHS": epochs, "DISTILL.REUSE_EPOCHS": True, "TRAIN.SAVE_STEPS": 2, "TRAIN.EMA_DECAY": 0.9}
    settings |= {"DATA.BATCH_SIZE": 2, "DATA.NUM_WORKERS": 1, "MODEL.DROP_RATE": 0.1}
    whole, killed = (run_args(data, folder / name, store, NAFLEX, settings) for name in ("whole", "killed"))

    launch(*whole, ranks=2)
    target = 0
    for kill in range(kills):
        target = max(target, last_step(folder / "killed")) + rng.randint(1, 8)
        with started(*killed, ranks=2) as process:
            wait_until(lambda target=target: last_step(folder / "killed") >= target, process)
            time.sleep(rng.uniform(0, 0.05))  # Steps, checkpoints and evaluations all take about this long.
            for pid in [process.pid, *descendants(process.pid)]:
                os.kill(pid, signal.SIGKILL)
        assert not list(folder.glob(f"killed/*/*/ckpt_epoch_{epochs - 1}.pth")), "the run ended before its kills"
        print(f"kill {kill + 1} at step {last_step(folder / 'killed')}", flush=True)
    launch(*killed, ranks=2)

    ends = [checkpoint(folder / name, f"ckpt_epoch_{epochs - 1}.pth") for name in ("whole", "killed")]
    torch.testing.assert_close(*([end["model"], end["model_ema"]] for end in ends), rtol=0, atol=0)
    for split in ("train", "val"):
        first, second = (
            [(line["step"], line["loss"]) for line in metrics(folder / name, split)] for name in ("whole", "killed")
        )
        assert first == second
    print(f"After {kills} kills, the weights and the loss curves are identical.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 20)
