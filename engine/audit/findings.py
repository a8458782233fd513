"""An audit's findings, which are doubtful labels and pairs of near-duplicates, and their files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.class_names import readable
from vitkiln.engine.probe.features import Features
from vitkiln.engine.probe.fitting import Fit
from vitkiln.engine.tasks.reports import draw_contact_sheet, write_csv, write_picture
from vitkiln.engine.tasks.supervised import SupervisedTask
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_run_file

FILES = ("labels.csv", "labels.png", "duplicates.csv", "duplicates.png", "summary.json", "report.html")
_DOUBTFUL = 0.5
_IMAGES_SHOWN = 96


class CheckedImage(NamedTuple):
    """An image with its `LabelCheck`."""

    split: str
    dataset: Images
    id: int
    label: str
    suggested: str
    score: float

    @property
    def name(self) -> str:
        return self.dataset.name(self.id)


class Duplicate(NamedTuple):
    image: CheckedImage  # Of the later split, if they lie in two.
    other: CheckedImage
    similarity: float

    @property
    def spans_splits(self) -> bool:
        return self.image.split != self.other.split

    @property
    def spans_labels(self) -> bool:
        return self.image.label != self.other.label


@torch.no_grad()
def check_labels(splits: Mapping[str, Features], fit: Fit, task: SupervisedTask) -> list[CheckedImage]:
    """Check every image's label, in the order of the splits, with a head that has not been fitted to it."""
    images = []
    for split, features in splits.items():
        fold_heads = fit.fit_fold_heads() if split == "train" else []
        for part in features.in_chunks(4096):
            values = part.values.to(fit.head.weight.device)
            outputs = fit.head(values)
            for ids, head in fold_heads:
                rows = torch.from_numpy(np.isin(part.ids, ids))
                outputs[rows] = head(values[rows])
            checks = task.check_labels(
                task.activate(outputs).cpu(), part.labels, splits["train"].dataset.classes, fit.head
            )
            for index, check in zip(part.ids.tolist(), checks, strict=True):
                images.append(CheckedImage(split, features.dataset, index, *check))
    return images


def doubtful_first(images: list[CheckedImage]) -> list[CheckedImage]:
    """Return the images whose labels are doubtful, the most doubtful first."""
    return sorted((image for image in images if image.score > _DOUBTFUL), key=lambda image: -image.score)


def harmful_first(pairs: list[Duplicate]) -> list[Duplicate]:
    return sorted(pairs, key=lambda pair: (not pair.spans_splits, not pair.spans_labels, -pair.similarity))


def write_labels(images: list[CheckedImage], folder: Path) -> dict[str, int]:
    """Write labels.csv and labels.png, the most doubtful first. Return the count for the summary."""
    ranked = sorted(images, key=lambda image: -image.score)
    rows = ([image.name, image.label, image.suggested, round(image.score, 4)] for image in ranked)
    write_csv(folder / "labels.csv", ["name", "label", "suggested", "score"], rows)
    doubtful = doubtful_first(images)
    tiles = [
        (image.dataset, image.id, f"label: {readable(image.label)}\nsuggested: {readable(image.suggested)}")
        for image in doubtful[:_IMAGES_SHOWN]
    ]
    write_picture(folder / "labels.png", draw_contact_sheet(tiles, "No doubtful labels"))
    log.info(f"Doubtful labels, with a score above {_DOUBTFUL}: {len(doubtful)}")
    return {"doubtful_labels": len(doubtful)}


def write_duplicates(pairs: list[Duplicate], folder: Path) -> dict[str, int]:
    """Write duplicates.csv and duplicates.png, the most harmful first. Return the counts for the summary."""
    ranked = harmful_first(pairs)
    rows = ([image.name, other.name, round(similarity, 4)] for image, other, similarity in ranked)
    write_csv(folder / "duplicates.csv", ["name", "other", "similarity"], rows)
    tiles = [
        (image.dataset, image.id, f"{image.split}: {readable(image.label)}\npair {number}: {pair.similarity:.2f}")
        for number, pair in enumerate(ranked[: _IMAGES_SHOWN // 2], 1)
        for image in (pair.image, pair.other)
    ]
    write_picture(folder / "duplicates.png", draw_contact_sheet(tiles, "No near-duplicates"))
    across_splits, across_labels = sum(pair.spans_splits for pair in pairs), sum(pair.spans_labels for pair in pairs)
    log.info(f"Pairs of near-duplicates: {len(pairs)}; {across_splits} across splits, {across_labels} across labels")
    return {"duplicate_pairs": len(pairs), "across_splits": across_splits, "across_labels": across_labels}


def write_summary(summary: dict[str, Any], folder: Path) -> None:
    """Write summary.json. Strict JSON has no NaN or infinity, so those become null."""
    finite = json.loads(json.dumps(summary), parse_constant=lambda _: None)
    with write_run_file(folder / "summary.json") as file:
        file.write(json.dumps({"format_version": 1, **finite}, indent=1).encode())
