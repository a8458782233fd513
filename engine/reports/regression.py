"""Scores and reports of a regression model, all in the user's units."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from vitkiln.data.datasets.images import Images
from vitkiln.engine.reports.files import MISTAKES, printable, write_csv, write_mistakes, write_picture
from vitkiln.utils.log import log

FIGURES = ("mae", "rmse", "r2")
PLOTTED_COLUMNS, _PLOTS_IN_A_ROW, _PLOTTED_IMAGES = 12, 3, 20_000
_SIDE, _MARGIN = 340, 70


def scores_by_column(values: torch.Tensor, labels: torch.Tensor) -> list[dict[str, float]]:
    """As scikit-learn's, over the cells that are not blank. A constant column has no variance to explain, and no R²."""
    scores = []
    for predicted, true in zip(values.double().T, labels.double().T, strict=True):
        errors, true = (predicted - true)[~true.isnan()], true[~true.isnan()]
        squared = errors.square().mean().item()
        figures = {"mae": errors.abs().mean().item(), "rmse": math.sqrt(squared)} if len(true) else {}
        if len(true) and true.min() < true.max():
            figures["r2"] = 1 - squared / true.var(correction=0).item()
        scores.append(figures)
    return scores


def mean_scores(scores: list[dict[str, float]]) -> dict[str, float]:
    columns = {name: [of_column[name] for of_column in scores if name in of_column] for name in FIGURES}
    return {name: sum(values) / len(values) if values else math.nan for name, values in columns.items()}


def write_regression_report(totals: Mapping[str, torch.Tensor], dataset: Images, folder: Path) -> None:
    ids, values, labels, titles = totals["ids"].tolist(), totals["values"], totals["labels"], dataset.classes
    side_by_side = torch.stack([labels, values], 2).flatten(1).numpy()
    rows = [
        [dataset.name(index), *("" if np.isnan(cell) else cell for cell in cells)]
        for index, cells in zip(ids, side_by_side, strict=True)
    ]
    header = ["file", *(name for title in titles for name in (title, f"predicted {title}"))]
    write_csv(folder / "predictions.csv", header, rows)

    scores, counts = scores_by_column(values, labels), (~labels.isnan()).sum(0).tolist()
    by_column = [
        [title, count, *(float(f"{figures[name]:.6g}") if name in figures else "" for name in FIGURES)]
        for title, count, figures in zip(titles, counts, scores, strict=True)
    ]
    write_csv(folder / "errors_by_column.csv", ["column", "images", *FIGURES], by_column)

    plots = [
        _plot(labels[:, column].numpy(), values[:, column].numpy(), titles[column], scores[column])
        for column in np.flatnonzero(counts)[:PLOTTED_COLUMNS]
    ]
    write_picture(folder / "predicted_vs_true.png", _sheet(plots))

    # Columns differ in their units, so an error is measured against its column's typical one.
    typical = torch.tensor([figures.get("rmse") or 1.0 for figures in scores])
    worst, mistakes = ((values - labels).abs() / typical).nan_to_num().max(1), []
    for row in worst.values.argsort(descending=True, stable=True)[: min(MISTAKES, int(worst.values.count_nonzero()))]:
        column = int(worst.indices[row])
        mistakes.append(
            (ids[row], f"{titles[column]} is {labels[row, column]:.4g}\npredicted {values[row, column]:.4g}")
        )
    write_mistakes(mistakes, dataset, folder)
    log.info(f"Wrote predictions.csv, errors_by_column.csv, predicted_vs_true.png and mistakes.png in {folder}")


def _plot(
    true: NDArray[np.float32], predicted: NDArray[np.float32], title: str, figures: dict[str, float]
) -> Image.Image:
    """Both axes have the same range, so that perfect predictions lie on the diagonal."""
    points = np.stack([true, predicted], 1).astype(float)
    points = points[np.isfinite(points).all(1)]
    low, high = (points.min(), points.max()) if len(points) else (0, 1)
    padding = 0.04 * ((high - low) or abs(high)) or 1
    low, high = low - padding, high + padding
    picture = Image.new("RGB", (_SIDE + _MARGIN + 20, _SIDE + _MARGIN + 20), "white")
    pen, font = ImageDraw.Draw(picture, "RGBA"), ImageFont.load_default(12)
    left, top, right, bottom = _MARGIN, 44, _MARGIN + _SIDE, 44 + _SIDE

    def offset(value: float) -> float:
        return (value - low) / (high - low) * _SIDE

    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= 6)
    for tick in step * np.arange(math.ceil(low / step), high / step):
        x, y = left + offset(tick), bottom - offset(tick)
        pen.line((x, top, x, bottom), "gainsboro")
        pen.line((left, y, right, y), "gainsboro")
        pen.text((x, bottom + 4), f"{tick:.6g}", "black", font, "ma")
        pen.text((left - 4, y), f"{tick:.6g}", "black", font, "rm")
    pen.rectangle((left, top, right, bottom), outline="black")
    pen.line((left, bottom, right, top), "firebrick")
    for across, up in points[:: max(1, len(points) // _PLOTTED_IMAGES)].tolist():
        pen.circle((left + offset(across), bottom - offset(up)), 2, (30, 70, 200, 110))
    shown = "  ".join(f"{name} {value:.3g}" for name, value in figures.items())
    pen.text((left, 6), f"{printable(title)}:  {shown}", "black", font)
    pen.text((4, top - 18), "predicted", "black", font)
    pen.text((left + _SIDE / 2, bottom + 22), "true", "black", font, "ma")
    return picture


def _sheet(plots: list[Image.Image]) -> Image.Image:
    width, height = plots[0].size if plots else (1, 1)
    columns = min(len(plots), _PLOTS_IN_A_ROW) or 1
    sheet = Image.new("RGB", (columns * width, max(1, math.ceil(len(plots) / columns)) * height), "white")
    for number, plot in enumerate(plots):
        sheet.paste(plot, (number % columns * width, number // columns * height))
    return sheet
