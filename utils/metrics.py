"""`metrics.jsonl` and TensorBoard, written by the first rank."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch.utils.tensorboard import SummaryWriter

from data.files import atomic_write
from utils.distributed import rank


class Metrics:
    def __init__(self, folder: Path, resume_step: int | None = None, redo_val: bool = False) -> None:
        """Forgets the lines after `resume_step`, and with `redo_val` that step's evaluation: they come again."""
        self._path = folder / "metrics.jsonl"
        self._board: Any = None
        if rank() != 0:
            return
        if resume_step is not None and self._path.exists():
            # The last piece is empty, or a line that a kill cut short.
            lines = [(text, json.loads(text)) for text in self._path.read_bytes().split(b"\n")[:-1]]
            with atomic_write(self._path) as file:
                for text, line in lines:
                    if line["step"] + (redo_val and line["split"] == "val") <= resume_step:
                        file.write(text + b"\n")
        self._board = SummaryWriter(str(folder), purge_step=None if resume_step is None else resume_step + 1)

    def write(self, split: str, epoch: int, step: int, values: dict[str, float]) -> None:
        if self._board is None:
            return
        valid = {name: value if math.isfinite(value) else None for name, value in values.items()}
        with open(self._path, "a", encoding="utf-8") as file:
            file.write(json.dumps({"split": split, "epoch": epoch, "step": step, **valid}) + "\n")
        for name, value in values.items():
            self._board.add_scalar(f"{split}/{name}", value, step)

    def write_image(self, name: str, step: int, image: Image) -> None:
        if self._board is not None:
            self._board.add_image(name, np.array(image), step, dataformats="HWC")

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
