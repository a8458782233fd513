"""`compare`: a table of runs, which says which of their differences are more than noise."""

import math
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vitkiln.config import SCHEMA, saved_values
from vitkiln.data.migrations.files import upgrade_config
from vitkiln.engine.report.page import Lines, curve, interval_text, plot_curves, render
from vitkiln.engine.report.scores import chance_of_gap
from vitkiln.engine.report.summary import Summary, read_summary, settings_in
from vitkiln.engine.tasks.base import is_percentage, metric_figure, metric_title
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import open_output
from vitkiln.utils.distributed import world_size
from vitkiln.utils.errors import RunError, duration
from vitkiln.utils.log import log
from vitkiln.utils.metrics import own_lines
from vitkiln.utils.run_files import Maker
from vitkiln.utils.tables import to_columns

_LEVEL = 0.05


class _Run(NamedTuple):
    name: str
    summary: Summary
    settings: dict[str, str]
    lines: Lines

    def score(self, metric: str) -> float:
        return self.summary.scores.line[metric]


def run(job: Job) -> None:
    args = job.args
    if not args.paths or (args.to and args.to.suffix.lower() != ".html") or world_size() > 1:
        raise RunError("Usage, in one process: compare RUN... [--to FILE.html]")
    runs = _read_runs(args.paths)
    header, rows, notes = _table(runs)
    if args.to:
        maker = Maker("compare", [os.path.abspath(path) for path in args.paths])
        with open_output(args.to, maker, args.overwrite) as file:
            panels = {"Training loss": ("train", "loss"), "Validation loss": ("val", "loss")}
            panels |= {
                f"Validation {metric_title(each.summary.scores.metric)}": ("val", each.summary.scores.metric)
                for each in runs
            }
            plots = plot_curves(
                {title: {each.name: curve(each.lines, *series) for each in runs} for title, series in panels.items()}
            )
            file.write(
                render(
                    "compare.html",
                    title=f"{len(runs)} runs compared",
                    header=header,
                    rows=rows,
                    notes=notes,
                    curves=plots,
                )
            )
        log.info(f"Wrote {args.to}")
    print(to_columns(header, rows) + "".join(f"{note}\n" for note in notes), end="")


def _read_runs(paths: list[str]) -> list[_Run]:
    folders = list(dict.fromkeys(Path(path).expanduser().resolve() for path in paths))
    top, runs = os.path.commonpath([folder.parent for folder in folders]), []
    for folder in folders:
        if not (folder / "config.yaml").is_file():
            raise RunError(f"{folder} is not the folder of a run, which has a config.yaml.")
        if summary := read_summary(folder):
            values = SCHEMA.defaults() | saved_values(upgrade_config((folder / "config.yaml").read_text("utf-8")))
            runs.append(_Run(os.path.relpath(folder, top), summary, settings_in(values), own_lines(folder)))
        else:
            log.warning(
                "Leaving out a run that is unfinished, or from an earlier release. To score it: "
                f"--eval --resume {shlex.quote(str(folder))}"
            )
    if not runs:
        raise RunError("None of these runs has been scored.")
    return runs


def _table(runs: list[_Run]) -> tuple[list[str], list[list[str]], list[str]]:
    """Return the header, the rows and the notes. Runs are only ranked among those on the same images."""
    sets: dict[str, list[_Run]] = defaultdict(list)
    for each in runs:
        sets[each.summary.scores.images or each.name].append(each)
    keys = [key for key in SCHEMA.keys if len({each.settings.get(key) for each in runs}) > 1]
    rows = []
    for number, members in enumerate(sets.values(), 1):
        for each, metric, verdict in _ranked(members):
            summary, images = each.summary, f"{each.summary.scores.line['samples']:.0f}"
            rows.append([
                each.name,
                f"{metric_title(metric)} {metric_figure(metric, each.score(metric))}",
                interval_text(summary.scores, metric),
                verdict,
                f"{images} (set {number})" if len(sets) > 1 else images,
                duration(summary.seconds) if summary.seconds else "",
                f"{summary.megabytes:.1f}",
                *(each.settings[key] or "''" for key in keys),
            ])  # fmt: skip
    notes = ["Noise is that of choosing the validation images. Another seed of the same run adds its own."]
    if len(sets) > 1:
        notes.append("The validation images or their labels differ, so only the scores of one set can be compared.")
    return ["run", "score", "95% interval", "against the best", "images", "time", "MB", *keys], rows, notes


def _ranked(runs: list[_Run]) -> Iterator[tuple[_Run, str, str]]:
    """Yield each run with its metric and its verdict, the best first. That metric is the first run's, if it has it."""
    leader = runs[0].summary.scores
    metric, sign = leader.metric, 1 if leader.lower_is_better else -1
    alike = [each for each in runs if math.isfinite(each.summary.scores.line.get(metric, math.nan))]
    alike.sort(key=lambda each: sign * each.score(metric))
    for each in alike:
        gap = each.score(metric) - alike[0].score(metric)
        chance = chance_of_gap(each.summary.scores, alike[0].summary.scores, metric)
        # Among many equal runs, the best leads the worst by chance. So the level is shared among all pairs.
        verdict = (
            "cannot tell"
            if chance is None
            else "more than noise"
            if chance * math.comb(len(alike), 2) < _LEVEL
            else "within noise"
        )
        shown = f"{gap:+.2f}" if is_percentage(metric) else f"{gap:+.4f}"
        yield each, metric, f"{shown}, {verdict}" if each is not alike[0] else "best" if len(alike) > 1 else ""
    for each in runs:
        if not any(each is other for other in alike):
            yield each, each.summary.scores.metric, f"has no {metric_title(metric)}"
