"""`make gpu` must end in time, and leave its report whatever happens."""

import ast
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks import gpu_report, training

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


@pytest.mark.parametrize("is_imagenet", [False, True])
def test_the_speed_part_runs_with_and_without_photos(monkeypatch, capsys, request, is_imagenet):
    photos = [str(request.getfixturevalue("photos"))] if is_imagenet else []
    variants = {"All": training.DEVICE["The device renders"] | training.DECODED["Decoded cache"]}
    case = training.Case(training.NAFLEX, 16, 4, (16,), training.SMALL, variants)
    monkeypatch.setattr(training, "ON_CPU", {"Small": case})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["training.py", *photos, "--rounds", "1", "--workers", "1"])
    monkeypatch.setenv("VITKILN_CACHE", "")  # The benchmark sets its own, and this puts the tests' back afterwards.
    training.main()
    *_, row, _, _, conclusion = capsys.readouterr().out.splitlines()
    assert row.startswith("| Small | All | ") and float(row.split("|")[-2]) > 0
    assert re.fullmatch(r"Small: \d+ images a second, with [12] cores", conclusion)


def test_a_benchmark_finds_the_checkout_before_it_imports_from_it():
    for script in Path(training.__file__).parent.glob("*.py"):
        head, has_path, _ = script.read_text().partition("\nsys.path")
        if has_path:
            imports = [
                ast.unparse(node) for node in ast.parse(head).body if isinstance(node, ast.Import | ast.ImportFrom)
            ]
            assert not [line for line in imports if line.split()[1].startswith((".", "vitkiln", "benchmarks"))], script
