"""The time from the command to a run's first step, on an empty cache and a warm one, beside another checkout's.

    python benchmarks/start.py CHECKOUT    # It needs SeaweedFS's `weed`.

The images are synthetic: small JPEGs, padded with holes to the sizes of photos. Twenty of the validation images are in
the training split too, under other names.
"""

import argparse
import importlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # So that it also runs as a plain script.

from benchmarks.remote import serve_proxy  # noqa: E402

CLASSES, COPIES = 100, 20


def generate(root: Path, count: int, median_size: int) -> Path:
    """A twentieth of the images is for validation."""
    generator = np.random.default_rng(0)
    pictures = [cv2.imencode(".jpg", generator.integers(0, 256, (8, 8, 3), np.uint8))[1].tobytes() for _ in range(1000)]
    sizes = (median_size * generator.lognormal(0, 0.5, count)).astype(int).clip(2000).tolist()
    for number in range(count):
        folder = root / ("train" if number >= count // 20 else "val") / f"class{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        like = number - count + COPIES if number >= count - COPIES else number
        with open(folder / f"photo{number}.jpg", "wb") as file:
            file.write(pictures[like % 1000] + like.to_bytes(4))
            file.truncate(sizes[like])
    return root


def start(checkout: Path, data: str, cache: Path) -> tuple[float, int]:
    """The seconds until the first step's log line, and the copies that the run left out."""
    with tempfile.TemporaryDirectory() as output:
        command = [
            sys.executable,
            "main.py",
            "--cfg",
            "tests/tiny.yaml",
            "--data-path",
            data,
            "--output",
            output,
        ]
        command += ["--opts", "DATA.REMOTE_CACHE_GB", "0"]
        environment, began, said = os.environ | {"VITKILN_CACHE": str(cache)}, time.perf_counter(), ""
        with subprocess.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                said += line
                if " step 1 " in line:
                    process.kill()
                    return time.perf_counter() - began, int((re.findall(r"Leaving out (\d+)", said) or [0])[0])
    raise RuntimeError(said)


def compare(name: str, data: str, checkouts: list[Path], turns: int) -> None:
    times: dict[tuple[Path, str], list[float]] = {}
    for _ in range(turns):
        for checkout in checkouts[::-1]:
            with tempfile.TemporaryDirectory() as cache:
                for kind in ("first", "warm"):
                    seconds, copies = start(checkout, data, Path(cache))
                    times.setdefault((checkout, kind), []).append(seconds)
    pairs = [[statistics.median(times[checkout, kind]) for checkout in checkouts] for kind in ("first", "warm")]
    cells = [f"{own:.1f} and {other:.1f} s: {own / other:.2f}" for own, other in pairs]
    print(f"| {name} | {' | '.join(cells)} | {copies} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--images", type=int, nargs="*", default=[250_000, 1_300_000])
    parser.add_argument("--in-bucket", type=int, default=5000, help="images; 0 for no bucket")
    parser.add_argument("--turns", type=int, default=3)
    args, bucket = parser.parse_args(), importlib.import_module("helpers.bucket")
    checkouts = [ROOT, args.checkout.resolve()]
    print(f"| Data | First start, here and there | Warm start | Copies found, of {COPIES} |\n|---|---|---|---|")
    for count in args.images:
        with tempfile.TemporaryDirectory() as name:
            compare(f"{count:,} files on a disk", str(generate(Path(name), count, 100_000)), checkouts, args.turns)
    if args.in_bucket:
        with tempfile.TemporaryDirectory() as name, bucket.seaweed(Path(tempfile.mkdtemp(dir=name))) as port:
            context = get_context("spawn")
            context.Process(target=serve_proxy, args=(port, ports := context.Queue()), daemon=True).start()
            os.environ.update(bucket.environment_for(ports.get()))
            files = generate(Path(name, "data"), args.in_bucket, 20_000)
            url = bucket.upload(bucket.independent_client(port), files, "data")
            compare(f"{args.in_bucket:,} files in a bucket", url, checkouts, args.turns)


if __name__ == "__main__":
    main()
