"""`metrics.jsonl`, TensorBoard and Weights & Biases, written by the first rank."""

import importlib
import json
import math
import os
import re
import time
import uuid
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary
from yacs.config import CfgNode

from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.files import atomic_write, naming
from vitkiln.utils.run_files import keep_aside
from vitkiln.utils.storage.places import remove

_LINE_START = b'{"split": "'


class EventFile:
    """TensorBoard events, written at once. `SummaryWriter` has a thread, which prints a traceback on a full disk."""

    def __init__(self, folder: Path, forget_from: int | None = None) -> None:
        """Begin a new file. TensorBoard will drop what earlier files hold from the step `forget_from` on."""
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        if forget_from is not None:
            self._write(step=forget_from, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, values: dict[str, float]) -> None:
        """Write them as one event, because each event opens the file, which is slow on a shared file system."""
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        self._write(step=step, summary=Summary(value=scalars))

    def add_image(self, name: str, step: int, image: Image) -> None:
        self._write(step=step, summary=summary.image(name, np.array(image), dataformats="HWC"))

    def _write(self, **fields: Any) -> None:
        with naming(self._path), open(self._path, "ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


class Metrics:
    """Sends each line to `metrics.jsonl`, TensorBoard and, given the run's config as `wandb`, to W&B.

    Without a `resume_step` nothing is being trained: lines are only added, and TensorBoard's curves are left alone.
    """

    def __init__(
        self, folder: Path, resume_step: int | None = None, redo_val: bool = False, wandb: CfgNode | None = None
    ) -> None:
        self._path = folder / "metrics.jsonl"
        self._board: EventFile | None = None
        self._wandb: Any = None
        if rank() != 0:
            return
        if wandb:
            name, settings = f"{wandb.MODEL.NAME}/{wandb.TAG}", yaml.safe_load(wandb.dump())
            self._wandb = _start_wandb(folder, name, settings, fresh=resume_step == 0)
        if self._path.exists() and not _is_ours(self._path):
            keep_aside(self._path)
        if resume_step is not None:
            self._rewind(resume_step, redo_val)

    def _rewind(self, step: int, redo_val: bool) -> None:
        """Drop the lines that a resumed run writes again: those after `step` and, with `redo_val`, its `val` line."""
        kept: dict[Hashable, dict[str, Any]] = {}
        if self._path.exists():
            for number, line in enumerate(_whole_lines(self._path)):
                is_redone = redo_val and line["split"] == "val" and line["step"] == step
                if "scored" in line:  # An evaluation on other data or settings, which training will not repeat.
                    kept[number] = line
                elif line["step"] <= step and not is_redone:
                    # Keep a step's first line. A second one for the same step comes from `--eval`.
                    kept.setdefault((line["split"], line["step"]), line)
            with atomic_write(self._path) as file:
                file.writelines(map(_encoded, kept.values()))
        # TensorBoard forgets `step` as a whole, so write the lines that were kept of it again.
        self._board = EventFile(self._path.parent, forget_from=step)
        for line in kept.values():
            if line["step"] == step and "scored" not in line:
                self._to_board(line)

    def write(
        self, split: str, epoch: int, step: int, values: dict[str, float], scored: dict[str, Any] | None = None
    ) -> None:
        """Add a line. `scored` describes an evaluation that is not the run's own, and so stays out of its curves."""
        if rank() != 0:
            return
        line: dict[str, Any] = {"split": split, "epoch": epoch, "step": step}
        line |= {name: value if math.isfinite(value) else None for name, value in values.items()}
        with naming(self._path), open(self._path, "ab") as file:
            file.write(_encoded(line | {"scored": scored} if scored else line))
        if self._wandb:
            named = {f"{scored['report'] if scored else split}/{name}": value for name, value in values.items()}
            self._wandb.log({"step": step, "epoch": epoch, **named})
        self._to_board(line)

    def _to_board(self, line: dict[str, Any]) -> None:
        if self._board:
            values = {
                f"{line['split']}/{name}": math.nan if value is None else value
                for name, value in line.items()
                if name not in ("split", "epoch", "step")
            }
            self._board.add_scalars(line["step"], values)

    def write_image(self, name: str, step: int, image: Image) -> None:
        if self._board:
            self._board.add_image(name, step, image)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=0 if error_type is None else 1)


def _encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"


def _is_ours(path: Path) -> bool:
    """Return whether vitkiln wrote this `metrics.jsonl`. It keeps growing, so its lines tell, and not a hash."""
    with open(path, "rb") as file:
        start = file.read(len(_LINE_START)).rstrip(b"\0")  # The first line may have been cut short.
    return _LINE_START.startswith(start) and all({"epoch", "step"} <= set(line) for line in _whole_lines(path))


def _whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the undamaged lines. A kill or a full disk can cut one short, and a power cut can leave zeros."""
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            yield json.loads(line)


def _start_wandb(folder: Path, name: str, settings: dict[str, Any], fresh: bool) -> Any:
    """Start a W&B run, or go on with the folder's. Project, entity and mode come from W&B's own variables."""
    try:
        wandb = importlib.import_module("wandb")
    except ImportError:
        raise RunError("--use-wandb needs an extra. In vitkiln's folder, run: pip install '.[wandb]'") from None
    marker = folder / "wandb_id.txt"
    if fresh or not marker.exists():
        marker.write_text(uuid.uuid4().hex)
    project, run_id = os.environ.get("WANDB_PROJECT", "vitkiln"), marker.read_text()
    try:
        run = wandb.init(project=project, name=name, dir=folder, id=run_id, resume="allow", config=settings)
    except wandb.errors.Error as error:
        raise RunError(f"--use-wandb: {error}") from None
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back after a resume.
    return run


def discard_metrics(folder: Path) -> None:
    """Delete the metrics and events that vitkiln wrote in the folder."""
    for path in folder.glob("events.out.tfevents.*"):
        if re.fullmatch(r"events\.out\.tfevents\.\d+\.\d+", path.name):  # Other programs add the machine's name.
            remove(path)
    if (path := folder / "metrics.jsonl").exists() and _is_ours(path):
        remove(path)


def own_lines(folder: Path) -> list[dict[str, Any]]:
    """Return the lines of a run's folder, without those of evaluations on other data or settings."""
    path = folder / "metrics.jsonl"
    return [line for line in (_whole_lines(path) if path.exists() and _is_ours(path) else ()) if "scored" not in line]
