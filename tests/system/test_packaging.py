"""The project as it is installed, in a folder of a user's own."""

import importlib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from helpers import layouts
from helpers.configs import ROOT, TINY
from helpers.images import picture
from helpers.processes import environment
from vitkiln.main import main

PAGE = (ROOT / "docs/guides/own_model.md").read_text()


def strict_factory(config):
    map_dataset = importlib.import_module("data").map_dataset

    def load(number):
        return (picture(number), number % 2) if number else None

    return map_dataset(range(1, 9), load), map_dataset(range(4), load)


def test_a_factory_that_imports_the_bare_name_gets_the_running_classes(tmp_path):
    """With a copy of them, validation would swap in another image for the rejected one."""
    with pytest.raises(SystemExit, match="Item 0 was rejected by the mapping function, and no substitute"):
        main(["--cfg", TINY, "--output", str(tmp_path), "--opts", "DATA.FACTORY", "test_packaging:strict_factory"])


def test_the_manuals_own_project_with_the_installed_wheel(tmp_path):
    # Without --wheel, it is built from the source archive, which must therefore be complete too.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True)
    wheel, site, project = next(tmp_path.glob("*.whl")), tmp_path / "site", tmp_path / "project"
    with zipfile.ZipFile(wheel) as archive:
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"vitkiln"}
        assert "vitkiln/configs/vit_naflex.yaml" in archive.namelist()
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "-t", site, wheel], check=True)

    files = dict(re.findall(r"```\w+\n# (\S+\.\w+)\n(.*?)```", PAGE, re.S))
    assert sorted(files) == ["data/colours.py", "models/net.py", "net.yaml", "tasks.py", "utils.py"]
    layouts.write(project, files)
    path = os.pathsep.join([str(site / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
    # tests/guides runs the page's own commands. Here spawned workers must find both the wheel and the user's modules.
    done = subprocess.run(
        ["bash", "-ec", "vitkiln --help; python -m vitkiln --cfg net.yaml --only-cpu --opts TRAIN.EPOCHS 2"],
        cwd=project,
        env=environment() | {"PYTHONPATH": str(site), "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("usage: vitkiln")
    lines = [json.loads(line) for line in (project / "output/net/default/metrics.jsonl").read_text().splitlines()]
    assert (lines[0]["z"] > 0, lines[-1]["acc1"]) == (True, 100)


def test_an_editable_install_exposes_only_the_package(tmp_path):
    program = f"import hatchling.build; hatchling.build.build_editable({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        folders = wheel.read("_vitkiln.pth").decode().splitlines()
    assert [path.resolve() for folder in folders for path in Path(folder).iterdir()] == [ROOT / "vitkiln"]
