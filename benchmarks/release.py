"""The loader of this checkout against that of another, in turns, by CPU time.

    python benchmarks/release.py PHOTOS CHECKOUT

Each has a process of its own, which takes a turn whenever it is asked to.
"""

import argparse
import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SETTINGS: dict[str, dict[str, Any]] = {"Original JPEGs": {}, "Decoded at 320": {"DATA.DECODED_CACHE": 320}}


def loader_of(checkout: Path, cache: Path, job: Any, settings: dict[str, Any]) -> Callable[[int], float]:
    environment = os.environ | {"PYTHONPATH": str(checkout), "VITKILN_CACHE": str(cache)}
    process = subprocess.Popen(
        [sys.executable, __file__, "--serve"], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )

    def ask(request: Any) -> Any:
        assert process.stdin is not None and process.stdout is not None
        pickle.dump(request, process.stdin)
        process.stdin.flush()
        return pickle.load(process.stdout)

    assert Path(ask((job, settings))).is_relative_to(checkout), f"{checkout} is no checkout of vitkiln"
    return ask


def serve() -> None:
    import torch

    import vitkiln  # The checkout's. The benchmark's own code then comes from here.

    sys.path.insert(0, str(ROOT))
    from benchmarks.timing import ours, rate_of_epoch

    torch.set_num_threads(1)
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    loader, answer = ours(*pickle.load(sys.stdin.buffer)), vitkiln.__file__
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            answer = rate_of_epoch(loader, pickle.load(sys.stdin.buffer))  # type: ignore[assignment]


def main() -> None:
    sys.path.insert(0, str(ROOT))  # So that it also runs as a plain script.
    from benchmarks.peers import Job
    from benchmarks.timing import compare, ratio_with_error, repeat_photos, spread

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    print("| Data | This checkout, images a CPU second | The other | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        job = Job(repeat_photos(args.photos, Path(scratch, "data"), 6144), batch=32, workers=2)
        checkouts = {"this": ROOT, "other": args.checkout.resolve()}
        for name, settings in SETTINGS.items():
            turns = {side: loader_of(path, Path(scratch, side), job, settings) for side, path in checkouts.items()}
            own, other = compare(turns, args.rounds).values()
            print(f"| {name} | {spread(own)} | {spread(other)} | {ratio_with_error(own, other)} |", flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
