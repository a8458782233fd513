"""What the accuracy benchmarks share: whole runs of `main.py`, side by side, each on one core."""

import argparse
import contextlib
import hashlib
import json
import os
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from scipy.stats import ttest_ind

import vitkiln.main


@dataclass(frozen=True)
class Run:
    config: str
    data: Path
    output: Path
    settings: dict[str, Any]
    command: str = "train"
    flags: tuple[str, ...] = ()

    @property
    def tag(self) -> str:
        return hashlib.sha256(repr((self.config, self.data.name, self.settings)).encode()).hexdigest()[:12]

    @property
    def folder(self) -> Path:
        return next(self.output.glob(f"*/{self.tag}"))

    def lines(self, split: str) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["split"] == split]

    def execute(self) -> None:
        """Does nothing if an earlier call has finished this run, so an interrupted benchmark goes on where it was."""
        finished = self.output / f"{self.tag}.{self.command}.done"
        if finished.exists():
            return
        torch.set_num_threads(1)
        settings = {"DATA.NUM_WORKERS": 0, "ONLY_CPU": True} | self.settings
        flags = ["--cfg", self.config, "--data-path", str(self.data), "--output", str(self.output), "--tag", self.tag]
        with contextlib.redirect_stdout(sys.stderr):
            vitkiln.main.main(
                [
                    self.command,
                    *flags,
                    *self.flags,
                    "--opts",
                    *(str(word) for pair in settings.items() for word in pair),
                ]
            )
        finished.touch()


def execute_all(runs: Iterable[Run]) -> None:
    cores = min(2, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(cores, get_context("fork")) as pool:
        list(pool.map(Run.execute, runs))


def seeded(seed: int) -> dict[str, int]:
    return {"SEED": seed, "DATA.SEED": seed}


def mean_and_each(scores: Sequence[float]) -> str:
    return f"{statistics.mean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"


def difference(scores: Sequence[float], others: Sequence[float]) -> str:
    """Return the difference of the means, with Welch's 95% interval."""
    if scores is others:
        return ""
    low, high = ttest_ind(scores, others, equal_var=False).confidence_interval()
    return f"{(low + high) / 2:+.1f} ({low:+.1f} to {high:+.1f})"


def subset(data: Path, target: Path, train: Sequence[int], val: int) -> Path:
    """Links to the first images of each class: `train[label]` and `val` of them."""
    for split, counts in (("train", train), ("val", [val] * len(train))):
        for folder, count in zip(sorted((data / split).iterdir()), counts, strict=True):
            (target / split / folder.name).mkdir(parents=True, exist_ok=True)
            for file in sorted(folder.iterdir())[:count]:
                if not (link := target / split / folder.name / file.name).is_symlink():
                    link.symlink_to(file.resolve())
    return target


def fashion_arguments(description: str | None, name: str) -> Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output", name))
    return parser.parse_args()
