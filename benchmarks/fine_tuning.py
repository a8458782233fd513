"""`finetune.yaml` beside timm's fine-tuning, on flowers and on tiles of street photos.

    python benchmarks/fine_tuning.py FLOWERS --camvid CAMVID

`timm_trainer.py` has timm's settings.
"""

import argparse
import random
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import mean_and_each
from benchmarks.trainers import Result, with_timm, with_vitkiln

MODELS = ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "resnet18.a1_in1k", "mobilenetv3_small_100.lamb_in1k")
SIZE, EPOCHS = 112, 4
CAMVID_CLASSES = {1: "building", 3: "road", 4: "pavement", 5: "tree", 6: "sign", 7: "fence", 8: "car", 9: "pedestrian"}
TILE, TILES_A_CLASS = 96, 50


def write_tiles(camvid: Path, target: Path) -> Path:
    """Each tile's class is that of most pixels in its centre. The splits are different streets."""
    generator = random.Random(0)
    for split in () if target.exists() else ("train", "val"):
        files, counts = sorted((camvid / "images" / split).iterdir()), dict.fromkeys(CAMVID_CLASSES, 0)
        while min(counts.values()) < TILES_A_CLASS:
            file = generator.choice(files)
            mask = np.array(Image.open(next((camvid / "masks" / split).glob(f"{file.stem}.*"))))
            for label in [label for label, count in counts.items() if count < TILES_A_CLASS]:
                for y, x in generator.choices(places, k=5) if (places := np.argwhere(mask == label).tolist()) else ():
                    box = (x - TILE // 2, y - TILE // 2, x + TILE // 2, y + TILE // 2)
                    is_inside = min(box) >= 0 and box[2] <= mask.shape[1] and box[3] <= mask.shape[0]
                    if is_inside and (mask[y - 12 : y + 12, x - 12 : x + 12] == label).mean() > 0.5:
                        (folder := target / split / CAMVID_CLASSES[label]).mkdir(parents=True, exist_ok=True)
                        Image.open(file).crop(box).save(folder / f"{counts[label]}.png")
                        counts[label] += 1
                        break
    return target


def top1(results: list[Result]) -> str:
    return mean_and_each([result.top1 for result in results])


def uses_bfloat16(model: str, is_asked: bool) -> bool:
    return is_asked and "mobile" not in model  # It slows depthwise convolutions.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flowers", type=Path)
    parser.add_argument("--camvid", type=Path, help="a folder with images/<split>/ and masks/<split>/")
    parser.add_argument("--bfloat16", action="store_true", help="on both sides, but not for MobileNet, which it slows")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/fine_tuning"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    sets = [args.flowers, *([write_tiles(args.camvid, args.output / "streets")] if args.camvid else [])]
    settings = {"DATA.IMG_SIZE": SIZE, "TRAIN.EPOCHS": EPOCHS}

    def both(data: Path, name: str, seed: int) -> tuple[Result, Result]:
        common = seed, uses_bfloat16(name, args.bfloat16), args.output
        return with_vitkiln(data, name, "finetune.yaml", *common, settings), with_timm(data, name, "finetune", *common)

    with ThreadPoolExecutor(2) as pool:
        cases = [(data, name) for data in sets for name in MODELS]
        runs = {case: [pool.submit(both, *case, seed) for seed in range(args.seeds)] for case in cases}
    print("| Data | Model | vitkiln | timm | Difference |\n|---|---|---|---|---|")
    for (data, name), pairs in runs.items():
        ours, theirs = ([pair.result()[side] for pair in pairs] for side in (0, 1))
        gap = statistics.mean(own.top1 - other.top1 for own, other in zip(ours, theirs, strict=True))
        print(f"| {data.name} | {name} | {top1(ours)} | {top1(theirs)} | {gap:+.1f} |")


if __name__ == "__main__":
    main()
