"""A logit store that has grown: what a top-up costs and teaches, and how it starts at ImageNet-22k's size.

python benchmarks/growing_store.py top-up FLOWERS    # a folder with train/ and val/, of class folders
python benchmarks/growing_store.py scale             # a synthetic index and store; Linux only
"""

import argparse
import importlib
import os
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.index import generate, in_fresh_process, private_megabytes
from benchmarks.runs import Run, execute_all, mean_and_each, seeded
from benchmarks.small_model import BACKBONE, MOBILE, linked, with_wrong_labels
from vitkiln.config import load_config
from vitkiln.data import ImageDataset, build_loader
from vitkiln.data.resolve import open_data
from vitkiln.data.sources.identity import NO_MATCH, with_ids
from vitkiln.data.sources.index import IDENTITY
from vitkiln.data.store.manifest import IMAGE_COUNT, MANIFEST
from vitkiln.data.store.probes import sample_rendering
from vitkiln.data.store.segments import segment_path
from vitkiln.data.store.store import LogitStore, StoreSettings
from vitkiln.data.store.stored_images import StoredImages, list_path
from vitkiln.data.store.writer import new_manifest, plan_segment
from vitkiln.utils.arrays import write_array

RELABELLED, DELETED, SEGMENTS = 15, 5, 10


def top_up(photos: Path, output: Path, seeds: range, precision: str) -> None:
    labels = {file: file.parent.name for file in sorted(photos.glob("train/*/*"))}
    probe = Run(BACKBONE, photos, output, {"DATA.IMG_SIZE": 112, "AMP_DTYPE": precision}, "probe")
    execute_all([probe])
    stages: list[list[Run]] = [[], [], [], [], []]
    for seed in seeds:
        generator = random.Random(seed)
        files = generator.sample(list(labels), len(labels))
        before = {file: labels[file] for file in files[: round(len(files) / 1.1)]}
        corrected = dict(list(before.items())[-RELABELLED:])
        first = linked(output / f"before{seed}", photos, before | with_wrong_labels(corrected, RELABELLED, generator))
        later = linked(output / f"after{seed}", photos, {file: labels[file] for file in files[DELETED:]})
        settings = MOBILE | seeded(seed) | {"AUG.MIXUP": 0.2, "DISTILL.STORED_EPOCHS": 1, "DISTILL.SKIP_EVAL": True}
        settings |= {"DISTILL.TEACHER": str(probe.folder / "ckpt_best.pth"), "DISTILL.SAVE_MISSING": False}
        grown, fresh = (
            Run("distill/small_model.yaml", later, output, settings | {"DISTILL.TEACHER_LOGITS_PATH": output / name})
            for name in (f"grown{seed}", f"fresh{seed}")
        )

        def saving(run: Run, command: str = "save-logits", **more: Any) -> Run:
            return replace(run, command=command, settings=run.settings | {"AMP_DTYPE": precision}, **more)

        stages[0].append(saving(grown, data=first))
        stages[1].append(saving(fresh))
        stages[2].append(saving(grown))
        stages[3].append(saving(grown, "check-logits", flags=("--samples", "256")))
        stages[4] += [grown, fresh]
    for stage in (stages[0] + stages[1], stages[2], stages[3] + stages[4]):
        execute_all(stage)

    def views(run: Run) -> int:
        return int(re.findall(r"saved (\d+) views", "".join(log.read_text() for log in run.folder.glob("log*")))[0])

    counts = (f"{views(again)} of {views(first)}" for first, again in zip(stages[0], stages[2], strict=True))
    print(f"The top-ups ran the teacher on {', '.join(counts)} views, and check-logits passed.")
    for name, runs in (("grown", stages[4][::2]), ("fresh", stages[4][1::2])):
        print(f"Top-1 from the {name} store: {mean_and_each([run.lines('val')[-1]['acc1'] for run in runs])}")


def config_of(root: Path, with_store: bool) -> Any:
    opts = {"DATA.DATA_PATH": root, "DATA.DATASET": "imagenet22k", "DATA.IMG_SIZE": 64, "TRAIN.EPOCHS": 5}
    opts |= {"ONLY_CPU": True, "DISTILL.TEACHER_LOGITS_PATH": root / "store" if with_store else "none"}
    return load_config("timm/resnet18.yaml", [word for pair in opts.items() for word in pair])


def generate_store(root: Path) -> None:
    """Each top-up added 1% of the images, and found 0.1% gone. The records are holes in sparse files."""
    config, folder, generator = config_of(root, True), root / "store", np.random.default_rng(0)
    dataset = open_data(config, trains=True).train
    assert isinstance(dataset, ImageDataset)
    count, step = len(dataset), len(dataset) // 100
    match = generator.permutation(np.append(np.arange(count), np.full(step, NO_MATCH))).astype(np.int32)
    contents = np.zeros(len(match), IDENTITY)
    contents["checksum"] = np.arange(len(match))
    contents["name"] = np.append(with_ids(dataset.source, reads=False).identities["name"], np.uint64(0))[match]
    ends = len(match) - step * np.arange(SEGMENTS)[::-1]
    folder.mkdir()
    for number, rows in enumerate(np.split(contents, ends[:-1])):
        write_array(list_path(folder, number), rows)
    StoredImages(folder, "").save_match(dataset, match)
    settings = replace(StoreSettings.from_config(config), topk=10)
    manifest = replace(
        new_manifest(settings, dataset, {"name": "none"}, {"logits": len(dataset.classes)}, 0),
        content=settings.describe_views(settings.recipe, dataset) | {IMAGE_COUNT: int(ends[0])},
        fingerprint="",
        probes=sample_rendering(dataset, settings.recipe, int(ends[0]), match),
    )
    (folder / MANIFEST).write_bytes(manifest.to_json())

    store, gone = LogitStore(dataset, settings), np.flatnonzero(match == NO_MATCH)
    for number, end in enumerate(ends):
        is_present = (np.arange(len(match)) < end) & (match != NO_MATCH)
        is_present[gone[gone < end][number * len(gone) // (SEGMENTS - 1) :]] = True
        store.match = np.where(is_present, np.cumsum(is_present) - 1, NO_MATCH).astype(np.int32)
        store.dataset = range(int(is_present.sum()))  # type: ignore[assignment]  # A plan needs only its length.
        for epoch in range(config.TRAIN.EPOCHS):
            planned = plan_segment(store, epoch)
            assert planned is not None
            if number:
                write_array(segment_path(folder, epoch, number, "members"), planned.images)
            with open(segment_path(folder, epoch, number), "wb") as file:
                file.truncate(store.length_of(planned.segment) * store.formats["logits"].dtype.itemsize)


def start_up(root: Path, with_store: bool) -> dict[str, str]:
    importlib.import_module("timm")  # Seconds that any run spends, whatever its data.
    began = time.perf_counter()
    loader = build_loader(config_of(root, with_store))[2]
    assert loader is not None
    started, plans = time.perf_counter() - began, []
    for epoch in range(5):
        began = time.perf_counter()
        loader.sampler.set_epoch(epoch)
        next(requests := iter(loader.sampler))
        plans.append(time.perf_counter() - began)
        private = private_megabytes(os.getpid())
        del requests
    return {
        "Warm start (`build_loader`), s": f"{started:.1f}",
        "An epoch's plan, median of 5, s": f"{statistics.median(plans):.1f}",
        "Private MB of a rank, during an epoch": f"{private:.0f}",
        "Peak MB, with mapped files": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000:.0f}",
    }


def scale(images: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VITKILN_CACHE"], root = f"{scratch}/cache", Path(scratch, "data")
        in_fresh_process(generate, root, images)
        in_fresh_process(generate_store, root)
        without, grown = (in_fresh_process(start_up, root, with_store) for with_store in (False, True))
        print(f"| | No store | {SEGMENTS} segments |\n|---|---|---|")
        print("\n".join(f"| {name} | {without[name]} | {grown[name]} |" for name in grown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["top-up", "scale"])
    parser.add_argument("photos", type=Path, nargs="?")
    parser.add_argument("--bfloat16", action="store_true", help="for the teacher, on a CPU that has it")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--images", type=int, default=14_200_000)
    parser.add_argument("--output", type=Path, default=Path("output/growing_store"))
    args = parser.parse_args()
    if args.part == "scale":
        scale(args.images)
    else:
        args.output.mkdir(parents=True, exist_ok=True)
        top_up(args.photos.resolve(), args.output.resolve(), range(args.seeds), "bfloat16" if args.bfloat16 else "auto")


if __name__ == "__main__":
    main()
