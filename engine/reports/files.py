"""Writing the tables and pictures about the validation split."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import PIL.Image

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.sources.entries import name_bytes
from vitkiln.data.targets.class_names import readable
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_run_file
from vitkiln.utils.tables import csv_lines

from .pictures import draw_mistakes


def write_csv(path: Path, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
    with write_run_file(path) as file:
        file.writelines(line.encode(errors="backslashreplace") for line in csv_lines(header, rows))


def write_picture(path: Path, picture: PIL.Image.Image) -> None:
    with write_run_file(path) as file:
        picture.save(file, "PNG")


def write_mistakes(mistakes: Sequence[tuple[int, str]], dataset: Images, folder: Path) -> None:
    if not isinstance(dataset, StreamImages):  # Its images cannot be fetched again.
        write_picture(folder / "mistakes.png", draw_mistakes(mistakes, dataset))


def log_absent_classes(counts: Sequence[float], classes: list[str]) -> None:
    if absent := [readable(name) for name, count in zip(classes, counts, strict=True) if not count]:
        log.info(f"{len(absent)} classes have no validation images, and so no score, such as {', '.join(absent[:5])}")


def list_held_out(val_set: Images, folder: Path) -> None:
    if isinstance(val_set, ImageDataset) and val_set.source.holdout and rank() == 0:
        with write_run_file(folder / "held_out.txt") as file:
            file.writelines(name_bytes(f"{val_set.name(index)}\n") for index in range(len(val_set)))
