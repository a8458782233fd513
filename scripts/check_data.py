"""`check-data`: decodes every image, and reports on the classes, the sizes and the files that need a look."""

import hashlib
import json
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from vitkiln.data import ImageDataset
from vitkiln.data.build import build_loader_options
from vitkiln.data.inspection import DECODING_KEYS, configure_from_images
from vitkiln.data.loading.workers import LoaderOptions, run_in_workers
from vitkiln.data.sources.decode import unzipped
from vitkiln.data.sources.entries import NoLabels
from vitkiln.data.sources.jpeg import JPEG_START, jpeg_complaint
from vitkiln.data.splits.opening import Purpose, open_data_path, open_test_split
from vitkiln.data.splits.spec import DataSpec
from vitkiln.scripts.job import Job
from vitkiln.utils.distributed import gather_on_first_rank, rank, wait_for_slow_start, world_size
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log, progress
from vitkiln.utils.run_files import write_run_file
from vitkiln.utils.storage.places import local_path

IMAGES_PER_CHUNK = 64
CLASSES_SHOWN = 50
FILES_SHOWN = 50  # For each kind of warning. The JSON report has them all.
PERCENTILES = (0, 5, 50, 95, 100)
BLANK_RANGE = 16  # An image is nearly blank if no channel spans more levels.

_PROBLEMS = ("bad", "damaged", "blank")
_IMAGE = np.dtype([("index", "i8"), ("height", "i4"), ("width", "i4"), ("hash", "S16")])


class _Findings(NamedTuple):
    images: NDArray[Any]  # An `_IMAGE` for each one that decodes.
    messages: dict[str, list[str]]  # Under each of `_PROBLEMS`.


class _ChunkChecker(Dataset[_Findings]):
    """A job for the workers: indexing it with an image's index checks the chunk of images that starts there."""

    def __init__(self, dataset: ImageDataset) -> None:
        self.dataset = dataset

    def __getitem__(self, first: int) -> _Findings:
        images = []
        messages: dict[str, list[str]] = {problem: [] for problem in _PROBLEMS}
        chunk = range(len(self.dataset))[first : first + IMAGES_PER_CHUNK]
        for index in self.dataset.fetched(chunk, 64):
            sample, name = self.dataset.sample(index), self.dataset.name(index)
            if sample.error:
                messages["bad"].append(sample.error)
                continue
            encoded = unzipped(bytes(sample.raw))
            images.append((index, *sample.image.shape[:2], hashlib.blake2b(encoded, digest_size=16).digest()))
            if encoded.startswith(JPEG_START) and (complaint := jpeg_complaint(encoded)):
                messages["damaged"].append(f"{name} decodes, but may be damaged. The decoder says: {complaint}")
            if all(np.ptp(channel) <= BLANK_RANGE for channel in cv2.split(sample.image)):
                levels = f"levels {sample.image.min()} to {sample.image.max()}"
                messages["blank"].append(f"{name} is blank or nearly so ({levels}).")
        return _Findings(np.array(images, _IMAGE), messages)


def run(job: Job) -> None:
    spec = replace(DataSpec.from_config(job.config, job.previous_run()), reindex=rank() == 0)
    try:
        train, val = open_data_path(spec, Purpose.INSPECT)
    except NoLabels as error:
        raise NoLabels(f"{error}\n  To check images that have no labels, add --opts DATA.UNLABELLED true") from None
    config = configure_from_images(job.config, train, val, DECODING_KEYS)
    splits = {"train": train, "val": val, "test": open_test_split(DataSpec.from_config(config), train, val)}
    datasets = {split: dataset for split, dataset in splits.items() if dataset}
    options = build_loader_options(job.config)
    findings = {split: _decode_all(split, dataset, options) for split, dataset in datasets.items()}
    if rank() != 0:
        return
    report: dict[str, Any] = {split: _report(split, datasets[split], findings[split]) for split in datasets}
    report["identical"] = identical = _identical_files(datasets, findings)
    _warn([f"Identical files in different splits or classes: {' and '.join(names[:5])}" for names in identical])

    path = local_path(job.config.OUTPUT) / "check_data.json"
    with write_run_file(path) as file:
        file.write(json.dumps(report, indent=1).encode())
    log.info(f"The whole report is in {path}")
    bad, damaged, blank = (sum(len(report[split][kind]) for split in datasets) for kind in _PROBLEMS)
    if bad:
        raise RunError(f"Bad files: {bad}. Replace or remove those that are listed above.")
    if damaged or blank or identical:
        log.warning(
            f"Training can read every image, but {damaged} may be damaged, {blank} are blank or nearly so, and "
            f"{len(identical)} have a copy in another split or class."
        )
    else:
        log.info("Every image decodes.")


def _decode_all(split: str, dataset: ImageDataset, options: LoaderOptions) -> _Findings:
    """Check this rank's share of the images. The first rank gets the findings of all."""
    firsts = range(rank() * IMAGES_PER_CHUNK, len(dataset), world_size() * IMAGES_PER_CHUNK)
    own_chunks = list(progress(run_in_workers(_ChunkChecker(dataset), firsts, options), split))
    wait_for_slow_start()
    chunks = [chunk for of_rank in gather_on_first_rank(own_chunks) for chunk in of_rank]
    messages = {problem: [line for chunk in chunks for line in chunk.messages[problem]] for problem in _PROBLEMS}
    return _Findings(np.concatenate([np.empty(0, _IMAGE), *(chunk.images for chunk in chunks)]), messages)


def _report(split: str, dataset: ImageDataset, findings: _Findings) -> dict[str, Any]:
    """Log a split's summary, and return its part of the JSON report."""
    counts = dict(zip(dataset.classes, dataset.class_counts().tolist(), strict=True))
    report: dict[str, Any] = {"images": len(dataset), "classes": counts, **findings.messages}
    present = [(name, count) for name, count in counts.items() if count]
    kind = dataset.target.describe(dataset.classes)
    extent = f"in {len(present)} of {kind}" if dataset.target.has_classes or not dataset.labelled else f"with {kind}"
    log.info(f"{split}: {len(dataset)} images {extent}, {len(report['bad'])} bad")
    if len(present) > CLASSES_SHOWN:
        by_size = sorted(present, key=lambda item: item[1])
        log.info(f"  smallest classes: {_with_counts(by_size[:5])}")
        log.info(f"  largest classes: {_with_counts(by_size[-5:])}")
    else:
        log.info(f"  {'classes' if dataset.target.has_classes else 'labels'}: {_with_counts(present)}")
    heights, widths = findings.images["height"], findings.images["width"]
    for name, values in (("width", widths), ("height", heights), ("aspect", widths / heights)):
        if len(values):
            report[name] = dict(zip(PERCENTILES, np.percentile(values, PERCENTILES).round(3).tolist(), strict=True))
            log.info("  {}: least {:g}, 5% {:g}, median {:g}, 95% {:g}, most {:g}".format(name, *report[name].values()))
    for message in report["bad"] + report["damaged"]:
        log.warning(message)
    _warn(report["blank"])
    return report


def _identical_files(datasets: dict[str, ImageDataset], findings: dict[str, _Findings]) -> list[list[str]]:
    """Return the names in each group of files with the same bytes, if the group spans splits or classes."""
    of_all_splits = np.concatenate([found.images["hash"] for found in findings.values()])
    hashes, counts = np.unique(of_all_splits, return_counts=True)
    groups: dict[bytes, list[tuple[str, str, int]]] = defaultdict(list)
    for split, found in findings.items():
        copies = found.images[np.isin(found.images["hash"], hashes[counts > 1])]
        for digest, index in zip(copies["hash"].tolist(), copies["index"].tolist(), strict=True):
            label = str(datasets[split].label(index))
            groups[digest].append((split, label, index))
    return [
        [datasets[split].name(index) for split, _, index in group]
        for group in groups.values()
        if len({(split, label) for split, label, _ in group}) > 1
    ]


def _warn(lines: list[str]) -> None:
    for line in lines[:FILES_SHOWN]:
        log.warning(line)
    if len(lines) > FILES_SHOWN:
        log.warning(f"The report lists {len(lines) - FILES_SHOWN} more like these.")


def _with_counts(classes: list[tuple[str, int]]) -> str:
    return ", ".join(f"{name} {count}" for name, count in classes)
