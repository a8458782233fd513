"""An audit's files: a table and contact sheets for each kind of finding, and a summary."""

import json
import math
from pathlib import Path
from typing import Any

from vitkiln.data.labels.class_names import readable
from vitkiln.engine.audit.findings import JudgedImage, Twins
from vitkiln.engine.tasks.reports import draw_contact_sheet, write_csv, write_picture
from vitkiln.utils.run_files import write_run_file

FILES = ("labels.csv", "labels.png", "duplicates.csv", "duplicates.png", "summary.json")
DOUBTFUL = 0.5


def write_labels(suspects: list[JudgedImage], folder: Path) -> None:
    ranked = sorted(suspects, key=lambda suspect: -suspect.verdict.score)
    rows = ([item.name, label, suggested, round(score, 4)] for item, (label, suggested, score) in ranked)
    write_csv(folder / "labels.csv", ["name", "label", "suggested", "score"], rows)
    tiles = [
        (item.dataset, item.index, f"label: {readable(label)}\nsuggested: {readable(suggested)}")
        for item, (label, suggested, score) in ranked[:96]
        if score > DOUBTFUL
    ]
    write_picture(folder / "labels.png", draw_contact_sheet(tiles, "No doubtful labels"))


def write_twins(found: list[Twins], folder: Path) -> None:
    rows = ([first.item.name, second.item.name, round(similarity, 4)] for first, second, similarity in found)
    write_csv(folder / "duplicates.csv", ["name", "other", "similarity"], rows)
    tiles = [
        (item.dataset, item.index, f"{item.split}: {readable(verdict.label)}\npair {number}: {twins.similarity:.2f}")
        for number, twins in enumerate(found[:48], 1)
        for item, verdict in (twins.first, twins.second)
    ]
    write_picture(folder / "duplicates.png", draw_contact_sheet(tiles, "No near-duplicates"))


def write_summary(summary: dict[str, Any], folder: Path) -> None:
    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: finite(each) for name, each in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with write_run_file(folder / "summary.json") as file:
        file.write(json.dumps({"format_version": 1, **finite(summary)}, indent=1).encode())
