"""`make gpu` must end in time, and leave its report whatever happens."""

import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks import gpu_report

HANGS = """
import subprocess, sys, time
print(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def test_a_part_that_hangs_is_stopped_with_its_children_and_keeps_its_output():
    printed, status = gpu_report.run_until(time.monotonic() + 3, "-c", HANGS)
    assert status is None
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int(printed))
        psutil.wait_procs([child], timeout=2)
        assert child.status() == psutil.STATUS_ZOMBIE  # In a container, nothing may collect an orphan.


@pytest.mark.parametrize(
    ("statuses", "fails", "headings"),
    [
        (None, True, []),
        ((0, None), False, ["Tests: passed", "Speed: stopped at the time limit"]),
        ((None, 0), True, ["Tests: stopped at the time limit", "Speed: passed"]),
        ((0, 1), True, ["Tests: passed", "Speed: failed with status 1"]),
    ],
)
def test_the_report_says_how_each_part_ended(tmp_path, monkeypatch, statuses, fails, headings):
    results = (("Some output", status) for status in statuses or ())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["gpu_report.py"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(statuses))
    monkeypatch.setattr(gpu_report, "run_until", lambda *_: next(results))
    with pytest.raises(SystemExit) as ended:
        gpu_report.main()
    lines = (tmp_path / "output/gpu_report.txt").read_text().splitlines()
    assert [line[2:] for line in lines if line.startswith("# ")] == ["The machine", *headings]
    assert (bool(ended.value.code), lines.count("Some output")) == (fails, len(headings))
