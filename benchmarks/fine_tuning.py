"""`finetune.yaml` beside timm's fine-tuning, on flowers and on tiles of street photos.

    python benchmarks/fine_tuning.py FLOWERS --camvid CAMVID

timm's `train.py` is not part of its package. `with_timm` makes the calls that the script makes for:

    --pretrained --img-size 112 -b 32 --opt adamw --lr 1e-3 --weight-decay 0.01 --layer-decay 0.85 --epochs 4
    --warmup-epochs 1 --sched-on-updates --scale 0.35 1 --color-jitter 0.2
"""

import argparse
import json
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from timm.data import create_dataset, create_loader, resolve_data_config
from timm.loss import LabelSmoothingCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import random_seed

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import Run, mean_and_each, seeded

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


def with_timm(data: Path, name: str, seed: int, bfloat16: bool, output: Path) -> float:
    result = output / f"timm-{data.name}-{name}-{seed}-{bfloat16}.json"
    if result.exists():
        return float(json.loads(result.read_text()))
    torch.set_num_threads(1)
    random_seed(seed)
    size = {"img_size": SIZE} if name.startswith("vit") else {}
    classes = len(list((data / "train").iterdir()))
    model: Any = timm.create_model(name, pretrained=True, num_classes=classes, **size)  # type: ignore[arg-type]
    model.to(memory_format=torch.channels_last)
    described = resolve_data_config({"img_size": SIZE}, model=model)
    common = {key: described[key] for key in ("input_size", "mean", "std")}
    common |= {"batch_size": 32, "num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    sets = [create_dataset("", str(data), split=split, is_training=split == "train") for split in ("train", "val")]
    train = create_loader(
        sets[0], is_training=True, scale=(0.35, 1), color_jitter=0.2, interpolation="random", **common
    )
    val = create_loader(sets[1], interpolation=described["interpolation"], crop_pct=described["crop_pct"], **common)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.01, layer_decay=0.85)
    schedule: Any = create_scheduler_v2(
        optimizer, num_epochs=EPOCHS, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=len(train)
    )[0]
    criterion, autocast = LabelSmoothingCrossEntropy(0.1), torch.autocast("cpu", enabled=bfloat16)
    for update, (images, labels) in enumerate((batch for _ in range(EPOCHS) for batch in train), 1):
        with autocast:
            loss = criterion(model(images.contiguous(memory_format=torch.channels_last)), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step_update(update)
    with torch.no_grad(), autocast:
        hits = sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in val)
    result.write_text(json.dumps(accuracy := 100 * hits / len(sets[1])))
    return accuracy


def with_vitkiln(data: Path, name: str, seed: int, bfloat16: bool, output: Path) -> float:
    settings = {"MODEL.TIMM.NAME": name, "DATA.IMG_SIZE": SIZE, "TRAIN.EPOCHS": EPOCHS, "TEST.FREQ": EPOCHS}
    settings |= {"SAVE_FREQ": EPOCHS, "AMP_DTYPE": "bfloat16" if bfloat16 else "auto"}
    (run := Run("finetune.yaml", data, output, settings | seeded(seed))).execute()
    return float(run.lines("val")[-1]["acc1"])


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
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        runs = {
            (data, name): [
                [
                    pool.submit(side, data, name, seed, args.bfloat16 and "mobile" not in name, args.output)
                    for side in (with_vitkiln, with_timm)
                ]
                for seed in range(args.seeds)
            ]
            for data in sets
            for name in MODELS
        }
    print("| Data | Model | vitkiln | timm | Difference |\n|---|---|---|---|---|")
    for (data, name), pairs in runs.items():
        ours, theirs = ([pair[side].result() for pair in pairs] for side in (0, 1))
        gap = statistics.mean(ours) - statistics.mean(theirs)
        print(f"| {data.name} | {name} | {mean_and_each(ours)} | {mean_and_each(theirs)} | {gap:+.1f} |")


if __name__ == "__main__":
    main()
