"""Checkpoint files: their names, atomic writing, the newest usable one, and pruning."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

import torch
from yacs.config import CfgNode

from data.errors import too_new
from data.files import atomic_write
from models import ModelError
from models.weights import Weights, is_whole, read_weights
from utils.distributed import rank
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
        if not isinstance(cause := error if isinstance(error, OSError) else error.__context__, OSError):
            raise
        raise RunError(f"Cannot write {path}: {cause.strerror}. The checkpoints before it are whole.") from None


def save_config(config: CfgNode) -> None:
    if rank() == 0:
        with atomic_write(Path(config.OUTPUT) / "config.yaml") as file:
            file.write(config.dump().encode())


def is_usable(path: Path) -> bool:
    """Checksums do not cover the zip's own directory, so it is also loaded."""
    try:
        return is_whole(path) and bool(read_weights(str(path)).tensors)
    except ModelError:
        return False


def newest_usable(folder: Path) -> Path | None:
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        if is_usable(path):
            return path
        log.warning("%s is damaged. Falling back to the checkpoint before it.", path)
    if paths:
        raise RunError(f"Every checkpoint in {folder} is damaged. Move them away to start afresh.")
    return None


def is_ours(weights: Weights) -> bool:
    if (version := weights.checkpoint.get("format_version", 0)) > FORMAT_VERSION:
        raise too_new(weights.origin, version, FORMAT_VERSION)
    return bool(version)


def stored_config(source: str) -> str:
    if not (path := Path(source).expanduser()).exists():
        raise RunError(f"{source} is not a file.")
    if not is_ours(weights := read_weights(str(path))):
        raise RunError(f"{source} is not a vitkiln checkpoint: pass --cfg too.")
    return str(weights.checkpoint["config"])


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
        foreign = start not in paths or not is_usable(best)
        stale += [best] if foreign or (stale and read_weights(str(best)).checkpoint["step"] > step) else []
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
    best = folder / BEST
    return float(read_weights(str(best)).checkpoint["best_acc1"]) if best.exists() else -1.0
