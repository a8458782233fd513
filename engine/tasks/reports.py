"""The tables and pictures that reports share, and the default report, which is on one predicted class an image."""

import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.class_names import readable
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log
from vitkiln.utils.run_files import discard_run_files, write_lines, write_run_file
from vitkiln.utils.tables import csv_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_MISTAKES, _MOST_PAIRS, _MOST_CLASSES_IN_MATRIX = 48, 100, 40
_TILE, _TILES_IN_A_ROW = 180, 8
Outcomes = Counter[tuple[int, int]]  # How many images had each pair of label and prediction.


def write_csv(path: Path, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
    with write_run_file(path) as file:
        file.writelines(line.encode(errors="backslashreplace") for line in csv_lines(header, rows))


def write_picture(path: Path, picture: Image.Image) -> None:
    with write_run_file(path) as file:
        picture.save(file, "PNG", compress_level=1)  # Higher levels take far longer, and hardly shrink photos.


@contextmanager
def new_figure(width: float, height: float, settings: Mapping[str, Any] | None = None) -> Iterator["Figure"]:
    """Yield a matplotlib figure of that many inches. Draw and save it inside the block."""
    from matplotlib import figure, style  # Here, because it takes half a second.

    # A user's matplotlibrc might send text through LaTeX, and a name between dollar signs is no formula.
    with style.context(["default", {"text.parse_math": False, "font.size": 8, **(settings or {})}]):
        yield figure.Figure((width, height), layout="constrained")


@contextmanager
def plotting(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a `new_figure`, and then write it as a PNG file without empty margins."""
    with new_figure(width, height) as figure:
        yield figure
        with write_run_file(path) as file:
            figure.savefig(file, format="png", bbox_inches="tight", pad_inches=0.05)


def printable(text: str) -> str:
    """Return `text` in ASCII, which every font has. A long name loses its middle, since names differ at their ends."""
    letters = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    text = letters.encode("ascii", "backslashreplace").decode().replace("\n", " ")
    return text if len(text) <= 29 else f"{text[:11]}..{text[-16:]}"


def draw_contact_sheet(tiles: Sequence[tuple[Images, int, str]], if_empty: str) -> Image.Image:
    """Draw images, each given as its data set, its index and a caption of two lines, above the end of its name."""
    width, height = _TILE + 6, _TILE + 66
    rows = max(1, math.ceil(len(tiles) / _TILES_IN_A_ROW))
    sheet = Image.new("RGB", (_TILES_IN_A_ROW * width + 6, rows * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    if not tiles:
        pen.text((6, 6), if_empty, "black", font)
    for number, (dataset, index, caption) in enumerate(tiles):
        row, column = divmod(number, _TILES_IN_A_ROW)
        left, bottom = 6 + column * width, 4 + row * height + _TILE
        image = Image.fromarray(dataset.sample(index).image)
        tile = image.resize([max(1, round(side * _TILE / max(image.size))) for side in image.size])
        sheet.paste(tile, (left, bottom - tile.height))
        path = dataset.name(index).split(" in /")[0]  # Without the archive that holds it.
        name = "/".join(path.split("/")[-2:])[-56:]
        lines = [*caption.split("\n"), name[:28], name[28:]]
        pen.text((left, bottom + 2), "\n".join(map(printable, lines)), "black", font, spacing=2)
    return sheet


def write_mistakes(
    ids: torch.Tensor, errors: torch.Tensor, caption: Callable[[int], str], dataset: Images, folder: Path
) -> None:
    """Write mistakes.png, with the images whose `errors` are largest and above 0. `caption` takes a row of those."""
    if isinstance(dataset, StreamImages):  # Its images cannot be fetched again.
        return
    worst = errors.argsort(descending=True, stable=True)[:_MOST_MISTAKES].tolist()
    tiles = [(dataset, int(ids[row]), caption(row)) for row in worst if errors[row]]
    write_picture(folder / "mistakes.png", draw_contact_sheet(tiles, "No mistakes"))


def log_absent_classes(counts: Sequence[float], classes: list[str]) -> None:
    """Name the classes that have no images."""
    if absent := [readable(name) for name, count in zip(classes, counts, strict=True) if not count]:
        log.info(f"{len(absent)} classes have no validation images, and so no score, such as {', '.join(absent[:5])}")


def list_held_out(val_set: Images, folder: Path) -> None:
    """Write held_out.txt if validation is a holdout, and otherwise remove an earlier one."""
    if rank() != 0:
        return
    if isinstance(val_set, ImageDataset) and val_set.source.holdout:
        write_lines(folder / "held_out.txt", map(val_set.name, range(len(val_set))))
    else:
        discard_run_files([folder / "held_out.txt"])


def write_class_report(totals: Mapping[str, torch.Tensor], dataset: Images, folder: Path) -> None:
    """Write each image's prediction, the worst mistakes, each class's accuracy, and what is confused with what."""
    ids, labels, predictions, classes = totals["ids"], totals["labels"], totals["predictions"], dataset.classes
    confidences = totals.get("confidences", torch.full(ids.shape, math.nan))
    pairs = list(zip(labels.tolist(), predictions.tolist(), strict=True))
    rows = (
        [dataset.name(index), classes[label], classes[prediction], round(confidence, 6), int(label == prediction)]
        for index, (label, prediction), confidence in zip(ids.tolist(), pairs, confidences.tolist(), strict=True)
    )
    write_csv(folder / "predictions.csv", ["file", "class", "predicted", "probability", "correct"], rows)

    def caption(row: int) -> str:
        label, prediction = pairs[row]
        return f"is {readable(classes[label])}\n{confidences[row]:.0%} {readable(classes[prediction])}"

    write_mistakes(ids, confidences.nan_to_num(1) * (labels != predictions), caption, dataset, folder)

    outcomes, counts = Counter(pairs), labels.bincount(minlength=len(classes)).tolist()
    by_class = []
    for label, (name, count) in enumerate(zip(classes, counts, strict=True)):
        correct = outcomes[label, label]
        by_class.append([name, readable(name), count, correct, round(100 * correct / count, 2) if count else ""])
    write_csv(folder / "accuracy_by_class.csv", ["class", "name", "images", "correct", "acc1"], by_class)
    log_absent_classes(counts, classes)

    _write_confusions(outcomes, classes, folder)
    log.info(f"Wrote predictions.csv, accuracy_by_class.csv, confused_pairs.csv and pictures in {folder}")
    _warn_if_at_chance(outcomes, counts)


def _mistakes_first(outcomes: Outcomes) -> list[tuple[int, int]]:
    return sorted(outcomes, key=lambda pair: (pair[0] == pair[1], -outcomes[pair], pair))


def most_confused_first(outcomes: Outcomes) -> list[int]:
    """Return the classes that any image has or is taken for."""
    return list(dict.fromkeys(label for pair in _mistakes_first(outcomes) for label in pair))


def _write_confusions(outcomes: Outcomes, classes: list[str], folder: Path) -> None:
    """Write the most frequent mistakes as a table, and their classes as a matrix."""
    rows = []
    for label, prediction in _mistakes_first(outcomes)[:_MOST_PAIRS]:
        if label != prediction:
            true, predicted = classes[label], classes[prediction]
            rows.append([true, predicted, readable(true), readable(predicted), outcomes[label, prediction]])
    write_csv(folder / "confused_pairs.csv", ["class", "predicted", "class_name", "predicted_name", "images"], rows)
    if rows:
        log.info("Most confused: " + ", ".join(f"{name} as {other} ({count})" for *_, name, other, count in rows[:3]))
    _plot_confusion_matrix(outcomes, most_confused_first(outcomes), classes, folder / "confusion_matrix.png")


def _plot_confusion_matrix(outcomes: Outcomes, labels: list[int], classes: list[str], path: Path) -> None:
    """Plot the matrix of `labels` or, if they are too many, of the first ones, with a column for all others."""
    is_cut = len(labels) > _MOST_CLASSES_IN_MATRIX
    shown = labels[:_MOST_CLASSES_IN_MATRIX] if is_cut else sorted(labels)
    rows = [printable(readable(classes[label])) for label in shown]
    columns = [*rows, "(any other)"] if is_cut else rows
    place = {label: number for number, label in enumerate(shown)}
    counts = np.zeros((len(rows), len(columns)), int)
    for (label, prediction), count in outcomes.items():
        if label in place:
            counts[place[label], place.get(prediction, -1)] += count

    shades = np.sqrt(counts / counts.sum(1, keepdims=True).clip(min=1))  # The root keeps rare mistakes visible.
    side = 3 + 0.3 * len(columns)
    with plotting(path, side, side) as figure:
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        axes.set_title(f"The {len(shown)} most confused of {len(labels)} classes" if is_cut else "")
        # Correct predictions are blue, and mistakes red.
        axes.imshow(np.where(np.eye(*counts.shape), shades, -shades), "RdBu", vmin=-1.2, vmax=1.2)
        axes.set_xticks(range(len(columns)), columns, rotation=90)
        axes.set_yticks(range(len(rows)), rows)
        for row, column in np.argwhere(counts):
            colour = "white" if shades[row, column] > 0.7 else "black"
            axes.text(column, row, str(counts[row, column]), color=colour, ha="center", va="center", in_layout=False)


def _warn_if_at_chance(outcomes: Outcomes, counts: list[int]) -> None:
    """Compare top-1 with what the same predictions would score if shuffled, which catches always naming one class."""
    total = sum(counts)
    if_shuffled = sum(count * counts[prediction] for (_, prediction), count in outcomes.items()) / total**2
    chance = max(1 / len(counts), if_shuffled)
    correct = sum(count for (label, prediction), count in outcomes.items() if label == prediction)
    deviation = math.sqrt(total * chance * (1 - chance))
    if correct < total and correct <= total * chance + 2 * deviation:
        log.warning(
            f"Top-1 is at chance ({chance:.2%}) within the noise of {total} images. "
            "Check the weights, the labels and DATA.MEAN_AND_STD_TYPE."
        )
