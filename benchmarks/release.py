"""The loader of another checkout, in a process of its own, which takes a turn whenever it is asked to."""

import contextlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


def releases(checkout: Path, job: Any, settings: dict[str, Any]) -> Callable[[int], float]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "VITKILN_CACHE": f"{os.environ['VITKILN_CACHE']}-release"}
    process = subprocess.Popen(
        [sys.executable, __file__], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    def ask(request: Any) -> Any:
        assert process.stdin is not None and process.stdout is not None
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    assert Path(ask((job, settings))).is_relative_to(checkout), f"{checkout} is no checkout of vitkiln"
    return ask


def _serve() -> None:
    import torch

    import vitkiln  # The checkout's. The benchmark's own code then comes from here.

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from benchmarks.timing import ours, rate_of_epoch

    torch.set_num_threads(1)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    loader, answer = ours(*pickle.load(sys.stdin.buffer)), vitkiln.__file__
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            answer = rate_of_epoch(loader, pickle.load(sys.stdin.buffer))  # type: ignore[assignment]


if __name__ == "__main__":
    _serve()
