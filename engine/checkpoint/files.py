"""Checkpoint files: their names, writing them from a thread, finding the newest usable one, and pruning."""

import concurrent.futures
import copy
import io
import itertools
import json
import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import dump_config
from vitkiln.models.weights.names import list_checkpoints
from vitkiln.models.weights.read import Weights, WeightsReader, checksums_hold
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import ModelError, RunError, format_too_new
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_run_file
from vitkiln.utils.storage.places import local_weights, move, put, put_folder, remove

FORMAT_VERSION = 2
_KEPT_STEP_CHECKPOINTS = 2
_NEEDED_TO_RESUME = {
    **dict.fromkeys(("model", "optimizer", "scaler", "plan"), dict),
    **dict.fromkeys(("epoch", "position", "step"), int),
    **{"epoch_done": bool, "config": str, "classes": list},
}
_unfinished: set[Future[None]] = set()
# A loader worker that was forked during a write would inherit the file with its buffer, and could flush that again.
os.register_at_fork(before=lambda: concurrent.futures.wait(_unfinished.copy()))


def checkpoint_name(epoch: int, step: int | None = None) -> str:
    """Return the name for the end of `epoch`, or for a step inside it."""
    return f"ckpt_epoch_{epoch}.pth" if step is None else f"ckpt_step_{step}_epoch_{epoch}.pth"


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    """Save `contents` with the format's version, whole or not at all."""
    try:
        with atomic_write(path) as file:
            torch.save({"format_version": FORMAT_VERSION, **contents}, file)
    except (RuntimeError, OSError) as error:
        # torch hides a full disk behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise RunError(f"Cannot write {path}: {cause.strerror}. The checkpoints before it are whole.") from None


def check_saveable(model: nn.Module) -> None:
    """Refuse a model whose state holds objects. Checkpoints are read without unpickling those."""
    file = io.BytesIO()
    torch.save({name: value for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)}, file)
    file.seek(0)
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
        raise RunError(
            f"The model's extra state needs {unsafe[0]}, so its checkpoints could not be read back. "
            "Let get_extra_state return only tensors, Python numbers, text, lists and dicts."
        )


def save_config(config: CfgNode, folder: Path, resolved: dict[str, Any]) -> None:
    """Write a run's `config.yaml` and `resolved.json`."""
    if rank() == 0:
        with write_run_file(folder / "config.yaml") as file:
            file.write(dump_config(config).encode())
        with write_run_file(folder / "resolved.json") as file:
            file.write(json.dumps({"format_version": 1, **resolved}, indent=1).encode())


def is_ours(weights: Weights) -> bool:
    """Return whether the weights come from a vitkiln checkpoint."""
    version = weights.contents.get("format_version")
    if not isinstance(version, int):  # Other programs have one too, such as "1.0".
        return False
    if version > FORMAT_VERSION:
        raise format_too_new(weights.origin, version, FORMAT_VERSION)
    return bool(version)


def is_probe(weights: Weights) -> bool:
    """Return whether `probe` wrote the weights."""
    return is_ours(weights) and "probe" in weights.contents


def check_resumable(weights: Weights) -> None:
    """Refuse a checkpoint that has been stripped down for sharing. It can be evaluated, but not resumed."""
    missing = [name for name, kind in _NEEDED_TO_RESUME.items() if not isinstance(weights.contents.get(name), kind)]
    if missing:
        raise RunError(
            f"{weights.origin} cannot be resumed: it has no {', '.join(missing)}. "
            "To start a new run from its weights, pass it as --pretrained."
        )


def read_if_usable(path: Path, reader: WeightsReader) -> Weights | None:
    """Return the checkpoint, or None if it is damaged."""
    try:  # Checksums alone cannot tell, because they do not cover the zip's own directory.
        weights = reader.read(path)
    except ModelError as error:
        log.warning(str(error))
        return None
    return weights if is_ours(weights) or checksums_hold(path) else None  # Reading has already checked ours.


def newest_usable(folder: Path, reader: WeightsReader) -> Path | None:
    """Return the folder's newest undamaged checkpoint, or None if it has no checkpoint at all."""
    paths = list_checkpoints(folder)
    for path in reversed(paths):
        if read_if_usable(path, reader):
            return path
        log.warning("%s is damaged. Falling back to the checkpoint before it.", path)
    if paths:
        raise RunError(f"Every checkpoint in {folder} is damaged. Move them away to start afresh.")
    return None


def read_stored_config(source: str, reader: WeightsReader) -> str:
    """Return the YAML of the config in a checkpoint, for `--resume` without `--cfg`."""
    path = Path(local_weights(source)).expanduser()
    if not path.exists():
        raise RunError(f"{source} is not a file. If it is a name in timm, pass --cfg too.")
    weights = reader.read(path)
    if not is_ours(weights):
        raise RunError(f"{source} is not a vitkiln checkpoint: pass --cfg too.")
    if not isinstance(config := weights.contents.get("config"), str):
        raise RunError(f"{source} holds no config: pass --cfg too.")
    return config


def prune(folder: Path, keep: int, spare: str) -> None:
    """Delete all but the last `keep` epochs (all stay if it is 0) and the last step checkpoints after them.

    `spare` also stays. It is the file given as `--resume`, so that the same command can be run again.
    """
    paths = list_checkpoints(folder)
    epochs = [path for path in paths if "_step_" not in path.name]
    later_steps = paths[paths.index(epochs[-1]) + 1 :] if epochs else paths
    for path in set(paths) - set(epochs[-keep:]) - set(later_steps[-_KEPT_STEP_CHECKPOINTS:]):
        if path.resolve() != Path(spare).resolve():
            remove(path)


def set_aside(folder: Path, stale: list[Path], copies: list[Path]) -> None:
    """Move an earlier run's checkpoints to a new folder `previous_<n>`, with copies of its metrics and config."""
    aside = next(path for number in itertools.count(1) if not (path := folder / f"previous_{number}").exists())
    aside.mkdir()
    for path in stale:
        move(path, aside / path.name)
    for path in (*copies, folder / "metrics.jsonl", folder / "config.yaml"):
        if path.exists():
            put(shutil.copyfile(path, aside / path.name))
    log.warning("Moved an earlier run's checkpoints to %s", aside)


class CheckpointWriter:
    """Writes from a thread, one at a time, so that training only waits for the copy to host memory.

    Leaving the `with` block, in whatever way, waits for the last write.
    """

    def __init__(self, folder: Path, keep: int, spare: str) -> None:
        self._folder, self._keep, self._spare = folder, keep, spare
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, name: str, contents: dict[str, Any]) -> None:
        """Start to write a copy of `contents`, once the write before it has ended."""
        self.wait()
        self._pending = self._thread.submit(self._write, name, host_copy(contents))
        _unfinished.add(self._pending)
        self._pending.add_done_callback(_unfinished.discard)

    def _write(self, name: str, contents: dict[str, Any]) -> None:
        write_checkpoint(self._folder / name, contents)
        put_folder(self._folder, last=name)  # Before pruning, so that a bucket always has a checkpoint.
        prune(self._folder, self._keep, self._spare)

    def raise_if_failed(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the last write, and raise its error if it had one."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.wait()


def host_copy(value: Any) -> Any:
    """Return a copy that the next steps cannot change. It is on the CPU, so `torch.load` also works without a GPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)  # Keeps the `_metadata` of a state dict, by which modules tell old formats apart.
        copied.update({name: host_copy(item) for name, item in value.items()})
        return copied
    return type(value)(map(host_copy, value)) if type(value) in (list, tuple) else value


def load_exactly(model: nn.Module, saved: dict[str, Any], path: Path | str) -> None:
    """Load a state dict. If it does not fit, name the first tensor that differs."""

    def shape_in(state: dict[str, Any], name: str) -> object:
        return list(getattr(state[name], "shape", ())) if name in state else "missing"

    current = model.state_dict()
    for name in sorted(current.keys() | saved.keys()):
        if shape_in(saved, name) != shape_in(current, name):
            raise RunError(
                f"{path} holds another model: {name} is {shape_in(saved, name)} in the checkpoint and "
                f"{shape_in(current, name)} in this model. Use that run's config.yaml, or another --tag for a new run."
            )
    model.load_state_dict(saved)
