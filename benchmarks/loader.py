"""Images for each CPU second of vitkiln's loader and its peers, in turns, as a table and a chart.

    python benchmarks/loader.py FOLDER    # class folders of JPEGs, or a folder that holds them as train/ or val/

All use the default recipe (random resized crop, flip, RandAugment, Mixup and CutMix, erasing), the same files and the
same workers, up to a normalised float32 batch on the CPU. DALI and FFCV take part if they are installed.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

import os

import numpy as np
import PIL.Image

import vitkiln.main
from benchmarks.peers import Dali, Job, decoding_alone, ffcvs, swins, timms
from benchmarks.timing import compare, ours, rate_of_epoch, ratio_with_error, repeat_photos, spread
from vitkiln.data.sources.jpeg import ORIENTATION

WORKS = ["224 pixels", "NaFlex at 128, 256 and 576", "12-megapixel JPEGs", "Crop and flip only", "Evaluation"]
FIXED, NAFLEX, LARGE, CROP_AND_FLIP, EVALUATION = WORKS
Rates = dict[str, list[float]]


def dali(job: Job) -> dict[str, Any]:
    return {"DALI": Dali(job)} if find_spec("nvidia") and find_spec("nvidia.dali") else {}


def large_photos(job: Job, with_exif: bool) -> Job:
    """Eight of the photos, enlarged to 12 megapixels with a sensor's grain. EXIF data turns them, as a phone's does."""
    folder = job.root.with_name(f"large {with_exif}")
    (folder / "photos/photo").mkdir(parents=True)
    exif = PIL.Image.Exif()
    exif[ORIENTATION] = 6
    for number, path in enumerate(sorted(job.root.glob("train/*/*"))[::97][:8]):
        pixels = np.array(PIL.Image.open(path).convert("RGB").resize((4000, 3000)), np.int16)
        pixels += np.random.default_rng(number).integers(-7, 8, (3000, 4000, 1), np.int16)
        photo = PIL.Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        photo.save(folder / f"photos/photo/{number}.jpg", quality=92, exif=exif if with_exif else b"")
    return replace(job, root=repeat_photos(folder / "photos", folder / "data", 512), batch=4)


def contenders(work: str, job: Job) -> dict[str, Any]:
    """timm, the yardstick, always reads the original JPEGs."""
    if work == LARGE:
        plain, turned = large_photos(job, with_exif=False), large_photos(job, with_exif=True)
        upright = {"DATA.APPLY_EXIF": True}
        return {"vitkiln": ours(plain, upright), "vitkiln, with EXIF": ours(turned, upright), "timm": timms(plain)}

    seq_lens = (128, 256, 576) if work == NAFLEX else ()
    job = replace(job, trains=work != EVALUATION, seq_lens=seq_lens, only_crops_and_flips=work == CROP_AND_FLIP)
    padded = {"DATA.NAFLEX.FILL": False}  # As timm's batches are.
    loaders = {"vitkiln": ours(job, padded)}
    if job.trains:
        loaders["vitkiln, decoded"] = decoded = ours(job, padded | {"DATA.DECODED_CACHE": 320})
    if work == FIXED:
        shrunk = job.root.with_name("shrunk")
        packing = ["pack", "--cfg", "vit_naflex.yaml", "--data-path", str(job.root), "--to", str(shrunk)]
        vitkiln.main.main([*packing, "--short-side", "320"])
        loaders["vitkiln, shrunk JPEGs"] = ours(replace(job, root=shrunk))
        loaders["vitkiln, 3 repeats"] = ours(job, {"AUG.REPEATS": 3})
    loaders["timm"] = timms(job)
    if work == FIXED:
        loaders |= {"Swin": partial(swins, job), **dali(job), "Decoding alone": decoding_alone(job)}
    if work == CROP_AND_FLIP and find_spec("ffcv"):
        loaders["FFCV, decoded"] = ffcvs(job, decoded.dataset, job.root.with_name("pixels.beton"))
    return loaders


def draw_chart(results: dict[str, Rates], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {work: results[work] for work in results if work != LARGE}  # Its bars would be too short to see.
    figure = Figure((7, 1 + 0.35 * sum(map(len, shown.values()))), layout="constrained")
    panels = figure.subplots(
        len(shown), sharex=True, squeeze=False, height_ratios=[len(rates) for rates in shown.values()]
    )
    for (axes,), (work, rates) in zip(panels, shown.items(), strict=True):
        medians = [statistics.median(turns) for turns in rates.values()]
        ranges = [
            [abs(end(turns) - median) for turns, median in zip(rates.values(), medians, strict=True)]
            for end in (min, max)
        ]
        axes.barh(
            list(rates), medians, xerr=ranges, color=["#c2502e" if "vitkiln" in name else "#9aa5b1" for name in rates]
        )
        axes.set_title(work, loc="left", fontsize=10)
        axes.invert_yaxis()
    axes.set_xlabel("Images a CPU second, through normalisation (median and range)")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=6144)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--works", nargs="+", default=WORKS, choices=WORKS)
    parser.add_argument("--chart", type=Path, default=Path("output/loader.png"))
    args = parser.parse_args()
    torch.set_num_threads(1)  # As under torchrun with several ranks.

    print("| Work | Loader | Images a CPU second | Ratio to timm |\n|---|---|---|---|")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["VITKILN_CACHE"] = str(Path(scratch, "cache"))
        job = Job(repeat_photos(args.photos, Path(scratch, "original"), args.images), args.batch_size, args.workers)
        for work in args.works:
            with contextlib.redirect_stdout(sys.stderr):
                runs: dict[str, Any] = {
                    name: partial(rate_of_epoch, loader) for name, loader in contenders(work, job).items()
                }
                results[work] = rates = compare(runs, args.rounds)
            for name, turns in rates.items():
                print(f"| {work} | {name} | {spread(turns)} | {ratio_with_error(turns, rates['timm'])} |", flush=True)
            if ffcv := rates.get("FFCV, decoded"):
                print(f"| {work} | vitkiln over FFCV | | {ratio_with_error(rates['vitkiln, decoded'], ffcv)} |")
    if not find_spec("matplotlib"):
        print("For a chart, pip install matplotlib", file=sys.stderr)
        return
    args.chart.parent.mkdir(parents=True, exist_ok=True)
    draw_chart(results, args.chart)


if __name__ == "__main__":
    main()
