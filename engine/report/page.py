"""Writing `report.html`: one file that needs no server. The templates beside this module escape all text."""

import base64
import io
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
from numpy.typing import NDArray

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.splits.opening import SPLIT_TITLES
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.report.gallery import Gallery, Pictures
from vitkiln.engine.report.scores import Scores, measure
from vitkiln.engine.report.summary import Summary, changes_from_recipe, how_made, write_summary
from vitkiln.engine.report.views import view_of
from vitkiln.engine.tasks.base import Task, is_percentage, metric_figure, metric_title
from vitkiln.engine.tasks.reports import new_figure
from vitkiln.utils.errors import duration
from vitkiln.utils.log import log, muted
from vitkiln.utils.run_files import write_run_file

PAGE = "report.html"
COLOURS = ("#3b6fd4", "#e0793a", "#2f9e77", "#c2478f", "#8a63d2", "#b59a1f", "#2fa3bd", "#d1493f", "#6f7f95", "#7aa83a")
_GREY, _MOST_POINTS, _MOST_FIGURES = "#8a93a3", 500, 6
SPARED = Exception  # The failures of a page that only warn. Tests empty it, so that a broken page fails them.

Lines = list[dict[str, Any]]  # Of a metrics.jsonl.


@dataclass(frozen=True)
class Report:
    """What a page is about."""

    kind: str  # Such as "Training run".
    command: Sequence[str]
    predictor: Predictor  # With the weights that were scored.
    task: Task
    dataset: Images
    result: Evaluation
    open_training: Callable[[], Images | None]  # Only called if the scored images' features are cached.
    split: str = "val"
    weights: str = ""  # Which of a run's weights these are.
    lines: Sequence[dict[str, Any]] = ()  # The run's own.
    seconds: float | None = None
    earlier: Summary | None = None  # Of the job that made the model, if this one only scores it again.
    review: Callable[[Pictures], dict[str, Any]] | None = None


class Plot(NamedTuple):
    title: str
    url: str
    legend: Sequence[tuple[str, str]] = ()  # Names and colours. No user's text goes into the picture itself.


@contextmanager
def sparing_the_job() -> Iterator[None]:
    """Turn any failure in the block into a warning. The job's own result is complete by then."""
    try:
        yield
    except SPARED as error:
        log.warning(f"Could not write {PAGE}, which changes nothing else: {type(error).__name__}: {error}")


def write_report(report: Report, folder: Path, with_summary: bool = True) -> None:
    """Write the page and, for `compare`, its summary. Only the first rank may call this."""
    with sparing_the_job():
        summary = _summarise(report)
        if with_summary:
            write_summary(summary, folder)
        with muted():
            page = _render_report(report, summary)
        with write_run_file(folder / PAGE) as file:
            file.write(page)


def _summarise(report: Report) -> Summary:
    predictor, dataset, config = report.predictor, report.dataset, report.predictor.config
    scores, parameters = measure(report.task, report.result, dataset), list(predictor.model.parameters())
    source = (
        config.DATA.FACTORY
        or config.DATA.DATA_PATH
        or ("Synthetic" if isinstance(dataset, ImageDataset) else "Your own")
    )
    held_out = f", {dataset.source.holdout}" if isinstance(dataset, ImageDataset) and dataset.source.holdout else ""
    scored = f"{scores.line['samples']:,.0f} {SPLIT_TITLES[report.split]} images{held_out}"
    made = how_made(
        report.command, predictor.precision.device, f"{source}: {dataset.target.describe(dataset.classes)}, {scored}"
    )
    if report.earlier:
        return replace(report.earlier, scores=scores, made=report.earlier.made | {"Scored again by": made["Command"]})
    size = sum(each.nbytes for each in parameters) or os.path.getsize(predictor.trained.origin)
    seconds = report.seconds or sum(line.get("elapsed_s") or 0 for line in report.lines) or None
    return Summary(scores, sum(map(torch.numel, parameters)), size / 1e6, seconds, made, *changes_from_recipe(config))


def _render_report(report: Report, summary: Summary) -> bytes:
    scores, config, pictures = summary.scores, report.predictor.config, Pictures()
    review = report.review(pictures) if report.review else None
    view = view_of(report.task, report.result.totals, report.dataset)
    gallery = Gallery(report.predictor, report.dataset, report.open_training, pictures)
    groups = [
        {"title": group.title, "size": group.size, "cards": cards}
        for group, cards in (zip(view.groups, gallery.cards_of(view.groups), strict=True) if view else ())
    ]
    hidden = ("samples", scores.metric, *(() if report.task.top5_is_telling else ("acc5",)))
    shown = [scores.metric, *(name for name in scores.line if name not in hidden)][:_MOST_FIGURES]
    return render(
        "report.html",
        title=config.MODEL.NAME if config.TAG == "default" else f"{config.MODEL.NAME} / {config.TAG}",
        report=report,
        summary=summary,
        split=SPLIT_TITLES[report.split],
        figures=[
            (metric_title(name), metric_figure(name, scores.line[name]), interval_text(scores, name)) for name in shown
        ],
        time=summary.seconds and duration(summary.seconds),
        curves=_curves_of_run(list(report.lines), scores.metric),
        view=view,
        scatters=[_scatter(*each) for each in view.scatters] if view else [],
        notes=list(gallery.notes.values()),
        review=review,
        data={"pictures": pictures.urls, "groups": groups, "review": review},
    )


def render(template: str, **values: Any) -> bytes:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(values).encode(errors="backslashreplace")


def interval_text(scores: Scores, metric: str) -> str:
    digits = 1 if is_percentage(metric) else 4
    return " to ".join(f"{end:.{digits}f}" for end in scores.intervals.get(metric, ()))


def _curves_of_run(lines: Lines, metric: str) -> list[Plot]:
    panels = {
        "Loss": {"training": ("train", "loss"), "validation": ("val", "loss")},
        f"Validation {metric_title(metric)}": {"model": ("val", metric), "its EMA": ("val", f"ema_{metric}")},
        "Learning rate": {"model": ("train", "lr"), "its head": ("train", "head_lr")},
    }
    return plot_curves(
        {title: {name: curve(lines, *series) for name, series in panel.items()} for title, panel in panels.items()}
    )


def curve(lines: Lines, split: str, name: str) -> NDArray[np.float64]:
    """Return a value against the epochs done, as `[points, 2]`. Many points are averaged, and a probe has none."""
    ends = {
        line["step"]: line["epoch"] + 1 for line in {line["epoch"]: line for line in lines if line["step"]}.values()
    }
    by_step = {
        line["step"]: line[name] for line in reversed(lines) if line["split"] == split and line.get(name) is not None
    }
    if not ends or not by_step:
        return np.empty((0, 2))
    steps, values = np.array(sorted(by_step.items()), float).T
    epochs = np.interp(steps, [0, *sorted(ends)], [min(ends.values()) - 1, *(ends[step] for step in sorted(ends))])
    return np.array(
        [part.mean(0) for part in np.array_split(np.stack([epochs, values], 1), min(len(steps), _MOST_POINTS))]
    )


def plot_curves(panels: dict[str, dict[str, NDArray[np.float64]]]) -> list[Plot]:
    """Return a plot for each panel that has any points. A curve's place among them all decides its colour."""
    plots = []
    for title, curves in panels.items():
        legend = [(name, colour) for name, colour in zip(curves, itertools.cycle(COLOURS)) if len(curves[name])]
        lines = [(curves[name], ".-" if len(curves[name]) < 25 else "-", colour) for name, colour in legend]
        if lines:
            plots.append(Plot(title, _draw(lines, "epochs"), legend if len(legend) > 1 else ()))
    return plots


def _scatter(column: str, points: NDArray[Any]) -> Plot:
    diagonal = np.array([[np.nanmin(points)] * 2, [np.nanmax(points)] * 2])
    some = points[:: math.ceil(len(points) / _MOST_POINTS)]
    return Plot(column, _draw([(some, ".", f"{COLOURS[0]}88"), (diagonal, "-", COLOURS[1])], "true", "predicted"))


def _draw(lines: list[tuple[NDArray[Any], str, str]], across: str, up: str = "") -> str:
    """Plot points, each lot in its style and colour, to suit a light and a dark page. Return the picture's URL."""
    colours = dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color", "grid.color"), _GREY)
    spines = {f"axes.spines.{side}": False for side in ("top", "right")}
    with new_figure(4.2, 2.7, colours | spines | {"font.size": 9, "axes.grid": True, "grid.alpha": 0.2}) as figure:
        axes = figure.add_subplot(xlabel=across, ylabel=up)
        for points, style, colour in lines:
            axes.plot(*points.T, style, color=colour)
        figure.savefig(file := io.BytesIO(), format="svg", transparent=True, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"
