"""`audit`: lists the labels that are probably wrong and the images that are near-duplicates. It changes no data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from vitkiln.config import with_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.splits.factory import open_test_split
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.splits.separation import comparable_with
from vitkiln.engine.audit.findings import JudgedImage, Twins, find_twins, judge_labels, ranked_twins
from vitkiln.engine.audit.report import DOUBTFUL, FILES, write_labels, write_summary, write_twins
from vitkiln.engine.checkpoint.files import is_ours, is_probe
from vitkiln.engine.probe.features import Features
from vitkiln.engine.probe.fitting import Fitter, ids_to_fit
from vitkiln.engine.probe.probing import Probing
from vitkiln.engine.resolve import resolve_for_probing
from vitkiln.models.linear_head import copy_of_head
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
    config, datasets = probing.config, _datasets(probing, folder)
    head, new_head = probing.loaded_head, copy_of_head(probing.model, config.MODEL.NUM_CLASSES)
    weights = probing.pretrained
    has_own_head = bool(weights and weights.classes == probing.train_set.classes)
    is_fine_tuned = weights and has_own_head and is_ours(weights) and not is_probe(weights)
    with write_result(folder, FILES, maker_from_backbone("audit", probing), job.args.overwrite) as drafts:
        splits = {
            name: probing.backbone.features(dataset, name, None, config.DATA.MAX_BAD_IMAGES)
            for name, dataset in datasets.items()
        }
        twins: list[Twins] = []
        head = head if has_own_head else new_head
        summary: dict[str, Any] = {"images": {name: len(features.ids) for name, features in splits.items()}}
        if rank() == 0:
            train, alike = splits["train"], find_twins(splits, job.device)
            in_training = [(train.ids[a], train.ids[b]) for a, b, _ in alike if max(a, b) < len(train.ids)]
            fitter = Fitter(train.select(np.isin(train.ids, ids_to_fit(train.dataset))), new_head, config, in_training)
            suspects = judge_labels(splits, fitter, fit := fitter.fit(), config)
            head, twins = head if has_own_head else fit.head, ranked_twins(alike, suspects)
            judged = _not_learned(suspects, datasets, resolved.history) if is_fine_tuned else suspects
            summary["unjudged_labels"] = len(suspects) - len(judged)
            write_labels(judged, drafts)
            write_twins(twins, drafts)
            summary |= _count(sum(suspect.verdict.score > DOUBTFUL for suspect in judged), twins)
        wait_for_slow_start()
        summary["scored"] = weights.origin if weights and has_own_head else "a linear probe"
        log.info(f"Scores of {summary['scored']}:")
        for name in [name for name in splits if name != "train"]:
            summary |= _scores(probing, head, name, splits[name], twins)
        if rank() == 0:
            write_summary(summary, drafts)
    log.info(f"Wrote labels.csv, duplicates.csv, their pictures and summary.json in {folder}")


def _datasets(probing: Probing, folder: Path) -> dict[str, Images]:
    train, val = probing.train_set, probing.val_set
    if isinstance(train, StreamImages) or isinstance(val, StreamImages):
        raise RunError("audit needs map-style data sets, and not streams.")
    if val.classes != train.classes:
        raise RunError("audit needs validation in training's classes. Hold some images out with DATA.VAL_HOLDOUT.")
    datasets = {"train": train, "val": val}
    if isinstance(train, ImageDataset) and isinstance(val, ImageDataset):
        if test := open_test_split(probing.config, train, val):
            datasets["test"] = test
        origins = [each.source.origin for each in datasets.values() if isinstance(each, ImageDataset)]
        if inside := [origin for origin in origins if folder.resolve().is_relative_to(origin.resolve())]:
            raise RunError(f"--to: {folder} is inside {inside[0]}, where its pictures would count as data.")
    if (count := sum(map(len, datasets.values()))) > MAX_IMAGES:
        raise RunError(f"audit takes at most {MAX_IMAGES:,} images, and this data has {count:,}. Audit a part of it.")
    return datasets


def _not_learned(
    suspects: list[JudgedImage], datasets: dict[str, Images], history: Sequence[SplitRecord]
) -> list[JudgedImage]:
    """A backbone would vouch for the wrong labels that it was trained on, so those images are not judged."""
    is_trained = {name: np.full(len(dataset), name == "train") for name, dataset in datasets.items()}
    for name, dataset in datasets.items():
        if isinstance(dataset, ImageDataset) and history and all(record.is_complete for record in history):
            source = comparable_with(history, dataset.source)
            is_trained[name] = np.any([record.find(source)[1] for record in history], axis=0)
    judged = [suspect for suspect in suspects if not is_trained[suspect.item.split][suspect.item.index]]
    if count := len(suspects) - len(judged):
        log.warning(
            f"labels.csv leaves out the {count} images that this model was trained on, since it may have learned their "
            "wrong labels. To check those, use a pretrained backbone, such as --cfg transformers:facebook/dinov2-small"
        )
    return judged


def _count(doubtful: int, twins: list[Twins]) -> dict[str, int]:
    across_splits, across_labels = sum(each.spans_splits for each in twins), sum(each.spans_labels for each in twins)
    log.info(f"Doubtful labels, with a score above {DOUBTFUL}: {doubtful}")
    log.info(f"Pairs of near-duplicates: {len(twins)}; {across_splits} across splits, {across_labels} across labels")
    return {
        "doubtful_labels": doubtful,
        "duplicate_pairs": len(twins),
        "across_splits": across_splits,
        "across_labels": across_labels,
    }


def _scores(probing: Probing, head: nn.Module, split: str, features: Features, twins: list[Twins]) -> dict[str, Any]:
    """With all of the split's images, and without those that have a twin in training."""
    pairs = [(each.first.item, each.second.item) for each in twins]
    leaked = [ours.index for ours, theirs in pairs if (ours.split, theirs.split) == (split, "train")]
    clean = features.select(~np.isin(features.ids, leaked))
    scores = {split: probing.score(head, features, split).metrics}
    total, kept = from_first_rank((len(features.ids), len(clean.ids)))
    name = f"{split} without the {total - kept} that have a twin in training"
    if not kept:
        log.warning(f"Every {split} image has a twin in training.")
    return scores | {f"{split}_without_twins": probing.score(head, clean, name).metrics if kept else None}
