"""Whole commands of vitkiln's trainer and of timm's, each on one thread, with their accuracy and CPU time."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]


class Result(NamedTuple):
    top1: float
    cpu_seconds: float  # From the interpreter's start to its end, with an empty cache.


def measure(
    command: list[Any], output: Path, score: Callable[[Path, str], Any], python: Path | str = sys.executable
) -> tuple[Any, float]:
    """Return the score of what a command wrote and printed, and its CPU seconds.

    A finished command is not run again, so an interrupted benchmark goes on where it was.
    """
    words = list(map(str, [python, *command]))
    saved = output.resolve() / f"{hashlib.sha256(repr(words[2:]).encode()).hexdigest()[:12]}.json"
    if saved.exists():
        print(f"Taking an earlier result from {saved}. After a change to the code, delete it.", file=sys.stderr)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            environment = os.environ | {"OMP_NUM_THREADS": "1", "VITKILN_CACHE": f"{scratch}/cache"}
            with subprocess.Popen(words, cwd=scratch, env=environment, stdout=subprocess.PIPE, text=True) as process:
                assert process.stdout is not None
                printed = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise RuntimeError(f"{' '.join(words)} failed:\n{printed}")
            output.mkdir(parents=True, exist_ok=True)
            saved.write_text(json.dumps([score(Path(scratch), printed), usage.ru_utime + usage.ru_stime]))
    return tuple(json.loads(saved.read_text()))


def with_timm(data: Path, model: str, recipe: str, seed: int, bfloat16: bool, output: Path) -> Result:
    command = [ROOT / "benchmarks/timm_trainer.py", data.resolve(), model, recipe, seed, *["--bfloat16"] * bfloat16]
    return Result(*measure(command, output, lambda _, printed: float(printed.split()[-1])))


def with_vitkiln(
    data: Path, model: str, recipe: str, seed: int, bfloat16: bool, output: Path, settings: dict[str, Any]
) -> Result:
    """As timm's side, it validates only after the last epoch."""

    def top1(folder: Path, _: str) -> float:
        lines = map(json.loads, next(folder.glob("output/*/*/metrics.jsonl")).read_text().splitlines())
        return float([line for line in lines if line["split"] == "val"][-1]["acc1"])

    keys = {"MODEL.TIMM.NAME": model, "SEED": seed, "DATA.SEED": seed, "DATA.NUM_WORKERS": 0, "ONLY_CPU": True}
    keys |= {"TEST.FREQ": 1000, "SAVE_FREQ": 1000} | ({"AMP_DTYPE": "bfloat16"} if bfloat16 else {"AMP_ENABLE": False})
    opts = [word for pair in (keys | settings).items() for word in pair]
    command = [ROOT / "main.py", "--cfg", recipe, "--data-path", data.resolve(), "--opts", *opts]
    return Result(*measure(command, output, top1))
