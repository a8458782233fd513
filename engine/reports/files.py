"""Writing the tables and pictures about the validation split, such as a confusion matrix and a sheet of mistakes."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from PIL import Image, ImageDraw, ImageFont

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.class_names import readable
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log
from vitkiln.utils.run_files import discard_run_files, write_lines, write_run_file
from vitkiln.utils.tables import csv_lines

MATRIX_CLASSES, MISTAKES = 40, 48
_CELL, _MARGIN, _TILE, _COLUMNS = 30, 190, 180, 8
Outcomes = Counter[tuple[int, int]]  # How many images had each pair of label and prediction.


def draw_confusion_matrix(outcomes: Outcomes, classes: list[str]) -> Image.Image:
    """With many classes it shows those of the most confused pairs, and one more column for all others."""
    occurring = {label for pair in outcomes for label in pair}
    pairs = sorted(outcomes, key=lambda pair: (pair[0] == pair[1], -outcomes[pair], pair))
    shown = list(dict.fromkeys(label for pair in pairs for label in pair))[:MATRIX_CLASSES]
    title = "Rows are true classes, and columns predictions."
    if is_whole := len(shown) == len(occurring):
        shown.sort()
    else:
        title += f" These are the {len(shown)} most confused of {len(occurring)} classes."

    place = {label: number for number, label in enumerate(shown)}
    counts = np.zeros((len(shown), len(shown) + (not is_whole)), int)
    for (label, prediction), count in outcomes.items():
        if label in place:
            counts[place[label], place.get(prediction, -1)] += count
    names = [readable(classes[label]) for label in shown]
    if not is_whole:
        names.append("(any other)")

    font, small = ImageFont.load_default(12), ImageFont.load_default(10)
    size = (max(520, _MARGIN + _CELL * len(names) + 10), _MARGIN + _CELL * len(shown) + 40)
    picture, column_names = Image.new("RGB", size, "white"), Image.new("RGB", (_MARGIN, _CELL * len(names)), "white")
    pen = ImageDraw.Draw(picture)
    for number, name in enumerate(names):
        ImageDraw.Draw(column_names).text((4, _CELL * (number + 0.5)), printable(name), "black", font, "lm")
    picture.paste(column_names.rotate(90, expand=True), (_MARGIN, 0))
    for row, of_class in enumerate(counts):
        top = _MARGIN + _CELL * row
        pen.text((_MARGIN - 4, top + _CELL / 2), printable(names[row]), "black", font, "rm")
        for column, count in enumerate(of_class.tolist()):
            left, share = _MARGIN + _CELL * column, count / max(1, of_class.sum())
            pale = round(255 - 215 * math.sqrt(share))  # The root keeps rare mistakes visible.
            colour = (pale, pale, 255) if row == column else (255, pale, pale)
            pen.rectangle((left, top, left + _CELL, top + _CELL), colour, "gainsboro")
            if count:
                pen.text(
                    (left + _CELL / 2, top + _CELL / 2), str(count), "white" if pale < 110 else "black", small, "mm"
                )
    pen.text((10, size[1] - 26), title, "black", font)
    return picture


def draw_mistakes(mistakes: Sequence[tuple[int, str]], dataset: Images) -> Image.Image:
    return draw_contact_sheet([(dataset, *mistake) for mistake in mistakes], "No mistakes")


def draw_contact_sheet(tiles: Sequence[tuple[Images, int, str]], if_empty: str) -> Image.Image:
    """Each is an image's data set and index, with two lines about it. The end of its file name comes below them."""
    height = _TILE + 66
    sheet = Image.new("RGB", (_COLUMNS * (_TILE + 6) + 6, max(1, math.ceil(len(tiles) / _COLUMNS)) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    if not tiles:
        pen.text((6, 6), if_empty, "black", font)
    for number, (dataset, index, caption) in enumerate(tiles):
        left, top = 6 + number % _COLUMNS * (_TILE + 6), 4 + number // _COLUMNS * height
        image = Image.fromarray(dataset.sample(index).image)
        tile = image.resize([max(1, round(side * _TILE / max(image.size))) for side in image.size])
        sheet.paste(tile, (left, top + _TILE - tile.height))
        name = "/".join(dataset.name(index).split(" in /")[0].split("/")[-2:])[-56:]
        lines = [*caption.split("\n"), name[:28], name[28:]]
        pen.text((left, top + _TILE + 2), "\n".join(map(printable, lines)), "black", font, spacing=2)
    return sheet


def printable(text: str) -> str:
    """Pillow's own font has only ASCII. A long name loses its middle, since names often differ only at one end."""
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    text = letters.encode("ascii", "backslashreplace").decode().replace("\n", " ")
    return text if len(text) <= 29 else f"{text[:11]}..{text[-16:]}"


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
        write_lines(folder / "held_out.txt", map(val_set.name, range(len(val_set))))
    elif rank() == 0:
        discard_run_files([folder / "held_out.txt"])
