"""Checkpoint files: their names, atomic writing, safe reading and pruning."""

import itertools
import math
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from data.files import atomic_write
from models.weights import is_pickle, load_pickle
from utils.errors import RunError
from utils.log import log

FORMAT_VERSION = 1
BEST = "ckpt_best.pth"
_KEPT_STEP_CHECKPOINTS = 2
_NAME = re.compile(r"ckpt_(?:step_(\d+)_)?epoch_(\d+)\.pth")


def checkpoint_name(epoch: int, step: int | None = None) -> str:
    """Of the end of `epoch`, or of a step inside it."""
    return f"ckpt_epoch_{epoch}.pth" if step is None else f"ckpt_step_{step}_epoch_{epoch}.pth"


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first, by their place in the run: file times do not survive a copy."""
    found = [(match, path) for path in folder.glob("ckpt_*.pth") if (match := _NAME.fullmatch(path.name))]
    return [path for _, path in sorted(found, key=lambda each: (int(each[0][2]), float(each[0][1] or math.inf)))]


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    try:
        with atomic_write(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except (RuntimeError, OSError) as error:  # torch hides a full disk behind an error of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise RunError(f"Cannot write {path}: {cause}. The checkpoints before it are whole.") from None


def is_whole(path: Path) -> bool:
    """A checkpoint is a zip, whose checksums torch writes but does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def newest_whole(folder: Path) -> Path | None:
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        if is_whole(path):
            return path
        log.warning("%s is damaged. Falling back to the checkpoint before it.", path)
    if paths:
        raise RunError(f"Every checkpoint in {folder} is damaged. Move them away to start afresh.")
    return None


def is_ours(contents: dict[str, Any], origin: str | Path) -> bool:
    if (version := contents.get("format_version", 0)) > FORMAT_VERSION:
        raise RunError(f"{origin} has format {version}; this vitkiln reads {FORMAT_VERSION}. Upgrade it.")
    return "format_version" in contents


def stored_config(source: str) -> str:
    path = Path(source).expanduser()
    contents = load_pickle(path) if is_pickle(path) else {}
    if not is_ours(contents, path):
        raise RunError(f"{source} is {'not a vitkiln checkpoint: pass --cfg too' if path.exists() else 'not a file'}.")
    return str(contents["config"])


def prune(folder: Path, keep: int) -> None:
    """Keeps the last `keep` epochs (all if 0), and the last step checkpoints after them."""
    paths = list_checkpoints(folder)
    epochs = [path for path in paths if "_step_" not in path.name]
    steps = paths[paths.index(epochs[-1]) + 1 :] if epochs else paths
    for path in set(paths) - set(epochs[-keep:]) - set(steps[-_KEPT_STEP_CHECKPOINTS:]):
        path.unlink()


def set_aside(folder: Path, resumed: Path | None, step: int) -> None:
    """Moves away what an earlier run saved beyond our start, or the next auto-resume would take it for ours."""
    paths, best = [path.resolve() for path in list_checkpoints(folder)], (folder / BEST).resolve()
    start = resumed and resumed.resolve()
    stale = paths[paths.index(start) + 1 :] if start in paths else paths
    # After a plain restart the best may lie ahead of the newest checkpoint, and is still this run's.
    if best.exists() and start != best:
        foreign = start not in paths or not is_whole(best)
        stale += [best] if foreign or (stale and load_pickle(best)["step"] > step) else []
    if not stale:
        return
    aside = next(path for number in itertools.count(1) if not (path := folder / f"previous_{number}").exists())
    aside.mkdir()
    for path in stale:
        path.rename(aside / path.name)
    for path in (folder / "metrics.jsonl", folder / "config.yaml"):
        if path.exists():
            (aside / path.name).write_bytes(path.read_bytes())
    log.warning("Moved an earlier run's checkpoints to %s", aside)


def best_accuracy(folder: Path) -> float:
    """The score to beat is that of the file that would be replaced."""
    return float(load_pickle(folder / BEST)["best_acc1"]) if (folder / BEST).exists() else -1.0
