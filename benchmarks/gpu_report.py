"""`make gpu`: the GPU tests, then training speed against timm, in one file for a bug report. It downloads nothing.

python benchmarks/gpu_report.py [PHOTOS]    # class folders of JPEGs. Without it, synthetic ones.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
REPORT = Path("output/gpu_report.txt")
SECONDS_OF_TESTS, SECONDS_IN_ALL = 300, 1200


def run_until(deadline: float, *command: str) -> tuple[str, int | None]:
    """Runs Python, and returns what it printed and its exit status.

    At the deadline it is stopped, with all that it has started, and the status is None.
    """
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        process = subprocess.Popen(
            [sys.executable, *command],
            cwd=ROOT,
            env=environment,
            stdout=printed,
            stderr=printed,
            start_new_session=True,
        )
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        printed.seek(0)
        return printed.read(), status


def describe_machine() -> str:
    cards = [torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())]
    lines = [f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores"]
    lines += [f"GPUs: {', '.join(cards) or 'none'}; CUDA {torch.version.cuda}"]
    return "\n".join(lines + [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "timm", "numpy")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?")
    photos, began = parser.parse_args().photos, time.monotonic()
    REPORT.parent.mkdir(exist_ok=True)
    REPORT.write_text(f"# The machine\n\n{describe_machine()}\n")
    if not torch.cuda.is_available():
        sys.exit(f"torch finds no GPU. {REPORT} describes this machine.")
    tests = ["-m", "pytest", "-m", "gpu", "-v", "-n", str(min(4, os.cpu_count() or 1)), "--tb=short"]
    speed = ["benchmarks/training.py", "--rounds", "1", *([str(photos.resolve())] if photos else [])]
    statuses = []
    for title, seconds, command in (("Tests", SECONDS_OF_TESTS, tests), ("Speed", SECONDS_IN_ALL, speed)):
        printed, status = run_until(began + seconds, *command)
        ending = {0: "passed", None: "stopped at the time limit"}.get(status, f"failed with status {status}")
        with REPORT.open("a") as report:
            report.write(f"\n# {title}: {ending}\n\n{printed}\n")
        print(f"{title}: {ending}", flush=True)
        statuses.append(status)
    print(f"The report is {REPORT}. It ends with:", *printed.splitlines()[-3:], sep="\n")
    # The speeds that were measured in time are still of use, but a test that has not run proves nothing.
    sys.exit(statuses[0] != 0 or bool(statuses[1]))


if __name__ == "__main__":
    main()
