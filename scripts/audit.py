"""`audit`: lists the labels that are probably wrong and the images that are near-duplicates. It changes no data."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from vitkiln.config import with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.splits.opening import open_test_split
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import comparable_with
from vitkiln.data.splits.spec import DataSpec
from vitkiln.engine.audit.duplicates import find_duplicates
from vitkiln.engine.audit.findings import (
    FILES,
    CheckedImage,
    Duplicate,
    check_labels,
    doubtful_first,
    harmful_first,
    write_duplicates,
    write_labels,
    write_summary,
)
from vitkiln.engine.checkpoint.files import is_ours, is_probe
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.probe.features import Features
from vitkiln.engine.probe.fitting import ids_to_fit
from vitkiln.engine.probe.probing import Probing
from vitkiln.engine.report.page import PAGE, Report, write_report
from vitkiln.engine.report.review import review_of
from vitkiln.engine.resolve import resolve_for_probing
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import maker_from_backbone
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_result

MAX_IMAGES = 500_000  # Every image's features are in memory, and are compared with every other's.


def run(job: Job) -> None:
    if (folder := job.args.to) is None or (folder.exists() and not folder.is_dir()):
        raise RunError("Usage: audit --cfg BACKBONE --data-path DATA --to FOLDER")
    data_path = job.config.DATA.DATA_PATH
    if data_path and folder.resolve() == Path(data_path).resolve() and not job.args.overwrite:
        raise RunError(
            f"--to: {folder} is the data's own folder, where labels.csv would be taken for the data's labels. Use "
            "another --to, or pass --overwrite."
        )
    as_given = with_values(job.config, {"DATA.ALLOW_OVERLAP": True})  # The copies are among what it looks for.
    resolved = resolve_for_probing(as_given, job.reader)
    probing = Probing(resolved, job.device)
    datasets, weights = _datasets(probing, folder), probing.pretrained
    own_head = weights if weights and weights.classes == probing.train_set.classes else None
    with write_result(folder, FILES, maker_from_backbone("audit", probing), job.args.overwrite) as drafts:
        splits = {
            name: probing.backbone.features(dataset, name, None, probing.config.DATA.MAX_BAD_IMAGES)
            for name, dataset in datasets.items()
        }
        summary: dict[str, Any] = {"images": {name: len(features.ids) for name, features in splits.items()}}
        head = probing.loaded_head
        duplicates: list[Duplicate] = []
        if rank() == 0:
            fitted_head, images, duplicates = _search(probing, splits, job.device)
            head = head if own_head else fitted_head
            is_fine_tuned = own_head and is_ours(own_head) and not is_probe(own_head)
            judged = _not_trained_on(images, datasets, resolved.history) if is_fine_tuned else images
            summary["unjudged_labels"] = len(images) - len(judged)
            summary |= write_labels(judged, drafts) | write_duplicates(duplicates, drafts)
        wait_for_slow_start()

        summary["scored"] = own_head.origin if own_head else "a linear probe"
        log.info(f"Scores of {summary['scored']}:")
        results = {}
        for name in [name for name in splits if name != "train"]:
            results[name], without_twins = _score(probing, head, name, splits[name], duplicates)
            summary |= {name: results[name].metrics, f"{name}_without_twins": without_twins}
        if rank() == 0:
            write_summary(summary, drafts)
            spec, train = DataSpec.from_config(probing.config), probing.train_set
            review = partial(review_of, doubtful_first(judged), harmful_first(duplicates), train, spec)
            about = (job.args.words, probing.predictor_with(head), probing.task, probing.val_set, results["val"])
            report = Report("Audit", *about, lambda: train, weights=summary["scored"], review=review)
            write_report(report, drafts, with_summary=False)
    log.info(f"Wrote labels.csv, duplicates.csv, their pictures and summary.json in {folder}")
    if (folder / PAGE).exists():
        log.info(f"To correct the labels, open {folder / PAGE}")


def _datasets(probing: Probing, folder: Path) -> dict[str, Images]:
    """Return the splits by name, training first, or refuse data that cannot be audited into `folder`."""
    train, val = probing.train_set, probing.val_set
    if isinstance(train, StreamImages) or isinstance(val, StreamImages):
        raise RunError("audit needs map-style data sets, and not streams.")
    if val.classes != train.classes:
        raise RunError("audit needs validation in training's classes. Hold some images out with DATA.VAL_HOLDOUT.")
    datasets = {"train": train, "val": val}
    if isinstance(train, ImageDataset) and isinstance(val, ImageDataset):
        if test := open_test_split(DataSpec.from_config(probing.config), train, val):
            datasets["test"] = test
        origins = [each.source.origin for each in datasets.values() if isinstance(each, ImageDataset)]
        if inside := [origin for origin in origins if folder.resolve().is_relative_to(origin.resolve())]:
            raise RunError(f"--to: {folder} is inside {inside[0]}, where its pictures would count as data.")
    if (count := sum(map(len, datasets.values()))) > MAX_IMAGES:
        raise RunError(f"audit takes at most {MAX_IMAGES:,} images, and this data has {count:,}. Audit a part of it.")
    return datasets


def _search(
    probing: Probing, splits: dict[str, Features], device: torch.device
) -> tuple[nn.Linear, list[CheckedImage], list[Duplicate]]:
    """Find the near-duplicates, fit a head with those in one fold, and check every label."""
    train, pairs = splits["train"], find_duplicates(list(splits.values()), device)
    in_training = [(train.ids[earlier], train.ids[later]) for earlier, later in pairs if later < len(train.ids)]
    fit = probing.fit(train.select(np.isin(train.ids, ids_to_fit(train.dataset))), in_training)
    images = check_labels(splits, fit, probing.task)
    duplicates = [Duplicate(images[later], images[earlier], pairs[earlier, later]) for earlier, later in pairs]
    return fit.head, images, duplicates


def _not_trained_on(
    images: list[CheckedImage], datasets: dict[str, Images], history: Sequence[SplitRecord]
) -> list[CheckedImage]:
    """Leave out the images that the backbone was trained on, since it would vouch for their wrong labels."""
    is_trained = {name: np.full(len(dataset), name == "train") for name, dataset in datasets.items()}
    for name, dataset in datasets.items():
        if isinstance(dataset, ImageDataset) and history and all(record.is_complete for record in history):
            source = comparable_with(history, dataset.source)
            is_trained[name] = np.any([record.find(source)[1] for record in history], axis=0)
    kept = [image for image in images if not is_trained[image.split][image.id]]
    if count := len(images) - len(kept):
        log.warning(
            f"labels.csv leaves out the {count} images that this model was trained on, since it may have learned their "
            "wrong labels. To check those, use a pretrained backbone, such as --cfg transformers:facebook/dinov2-small"
        )
    return kept


def _score(
    probing: Probing, head: nn.Module, split: str, features: Features, duplicates: list[Duplicate]
) -> tuple[Evaluation, dict[str, float] | None]:
    """Score a split with all of its images, and without those that have a near-duplicate in training."""
    leaked = [image.id for image, other, _ in duplicates if image.split == split and other.split == "train"]
    clean = features.select(~np.isin(features.ids, leaked))
    with_all, without = probing.score(head, features, split), None
    total, kept = from_first_rank((len(features.ids), len(clean.ids)))
    if kept:
        without = probing.score(head, clean, f"{split} without the {total - kept} that have a twin in training").metrics
    else:
        log.warning(f"Every {split} image has a twin in training.")
    return with_all, without
