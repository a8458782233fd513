"""`report.json`: a model's scores and size, and how it was made."""

import json
import math
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from yacs.config import CfgNode

from vitkiln.config import config_values, dump_config, merge, provenance_of, saved_values
from vitkiln.engine.checkpoint.stored_config import describe_origins
from vitkiln.engine.device import hardware_of
from vitkiln.engine.report.scores import Scores
from vitkiln.utils.config.files import SHIPPED
from vitkiln.utils.config.schema import Layer, Values
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import format_too_new
from vitkiln.utils.run_files import write_run_file
from vitkiln.utils.version import __version__

FORMAT_VERSION = 1
SUMMARY = "report.json"
# These say where and how a job ran, and nothing about its result.
_INCIDENTAL = ("OUTPUT", "TAG", "MODEL.NAME", "MODEL.RESUME", "LOCAL_RANK", "EVAL_MODE", "DEMO", "DATA.NUM_WORKERS",
               "TRAIN.ALLOW_CHANGES")  # fmt: skip


@dataclass(frozen=True)
class Summary:
    scores: Scores
    parameters: int  # 0 for an ONNX file.
    megabytes: float
    seconds: float | None  # Of training or of the probe, if that is known.
    made: dict[str, str]  # The command, versions and so on, by their titles.
    recipe: str
    changed_keys: list[list[str]]  # Each with its value and the recipe's.


def write_summary(summary: Summary, folder: Path) -> None:
    finite = json.loads(json.dumps(asdict(summary)), parse_constant=lambda _: None)  # Strict JSON has no NaN.
    with write_run_file(folder / SUMMARY) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **finite}).encode())


def read_summary(folder: Path) -> Summary | None:
    """Return the folder's summary, or None if it has none that we wrote."""
    try:
        fields = json.loads((folder / SUMMARY).read_bytes())
        if (found := fields.pop("format_version")) <= FORMAT_VERSION:
            line = {name: math.nan if value is None else value for name, value in fields["scores"]["line"].items()}
            return Summary(**fields | {"scores": Scores(**fields["scores"] | {"line": line})})
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    raise format_too_new(folder / SUMMARY, found, FORMAT_VERSION)


def settings_in(values: Values) -> dict[str, str]:
    """Return the keys that may bear on a result, with their values as they are shown."""
    return {name: _without_credentials(str(value)) for name, value in values.items() if name not in _INCIDENTAL}


def changes_from_recipe(config: CfgNode) -> tuple[str, list[list[str]]]:
    """Return the name of the shipped recipe, if there is one, and the keys that differ from it or from the defaults."""
    provenance = provenance_of(config)
    recipe = merge(provenance.file, [each for each in provenance.settings if each.layer == Layer.RECIPE], {})
    usual, used = settings_in(config_values(recipe)), settings_in(saved_values(dump_config(config)))
    changed = [[name, value, usual[name]] for name, value in used.items() if usual.get(name, value) != value]
    return describe_origins(config)["recipe"], changed


def how_made(command: Sequence[str], device: torch.device, data: str) -> dict[str, str]:
    """Describe this job. Without a `command`, a program has called it, whose arguments are none of our business."""
    libraries = [f"{name} {version(name)}" for name in ("torch", "timm")]
    commits = {"vitkiln": _commit_of(SHIPPED.parent) if (SHIPPED.parent / ".git").exists() else ""}
    commits["working folder"] = own if (own := _commit_of(Path())) != commits["vitkiln"] else ""
    return {
        "Command": shlex.join(map(_without_credentials, command)) or f"From Python, in {os.path.basename(sys.argv[0])}",
        "Finished": time.strftime("%Y-%m-%d %H:%M %Z"),
        "Data": data,
        "Hardware": f"{world_size()} x {hardware_of(device)}",
        "Versions": ", ".join([f"vitkiln {__version__}", *libraries, f"Python {platform.python_version()}"]),
        "Commit": ", ".join(f"{commit} ({name})" for name, commit in commits.items() if commit)
        or "Not in a git checkout",
    }


def _commit_of(folder: Path) -> str:
    if not shutil.which("git"):
        return ""
    done = subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=folder, capture_output=True, text=True, timeout=10
    )
    return "" if done.returncode else done.stdout.strip()


def _without_credentials(text: str) -> str:
    return re.sub(r"""(?i)(https?:/+)(?:[^/\s]*@)?([^?#\s]*)[^\s'"]*""", r"\1\2", text)
