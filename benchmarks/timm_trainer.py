"""timm's `train.py` is not part of its package. This makes the calls that the script makes, and prints the last top-1.

For `finetune`, its flags would be:

    --pretrained --img-size 112 -b 32 --opt adamw --lr 1e-3 --weight-decay 0.01 --layer-decay 0.85 --epochs 4
    --warmup-epochs 1 --sched-on-updates --scale 0.35 1 --color-jitter 0.2

For `scratch`:

    --img-size 64 -b 32 --opt adamw --lr 2e-3 --weight-decay 0.05 --clip-grad 5 --epochs 30 --warmup-epochs 3
    --sched-on-updates --aa rand-m9-mstd0.5-inc1 --reprob 0.25 --mixup 0.8 --cutmix 1 --interpolation bicubic
    --train-interpolation bicubic
"""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import FastCollateMixup, create_dataset, create_loader, resolve_data_config
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from timm.utils import random_seed

RECIPES: dict[str, dict[str, Any]] = {
    "finetune": {
        "size": 112,
        "schedule": {"num_epochs": 4, "warmup_epochs": 1},
        "optimizer": {"lr": 1e-3, "weight_decay": 0.01, "layer_decay": 0.85},
        "loader": {"scale": (0.35, 1), "color_jitter": 0.2, "interpolation": "random"},
    },
    "scratch": {
        "size": 64,
        "schedule": {"num_epochs": 30, "warmup_epochs": 3},
        "optimizer": {"lr": 2e-3, "weight_decay": 0.05},
        "loader": {
            "auto_augment": "rand-m9-mstd0.5-inc1",
            "re_prob": 0.25,
            "re_mode": "pixel",
            "interpolation": "bicubic",
        },
    },
}


def train(data: Path, name: str, recipe_name: str, seed: int, bfloat16: bool) -> float:
    random_seed(seed)
    recipe, from_scratch = RECIPES[recipe_name], recipe_name == "scratch"
    size: Any = {"img_size": recipe["size"]} if name.startswith("vit") else {}
    classes = len(list((data / "train").iterdir()))
    model: Any = timm.create_model(name, pretrained=not from_scratch, num_classes=classes, **size)
    model.to(memory_format=torch.channels_last)
    described = resolve_data_config({"img_size": recipe["size"]}, model=model)
    common = {key: described[key] for key in ("input_size", "mean", "std")}
    common |= {"batch_size": 32, "num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    sets = [create_dataset("", str(data), split=split, is_training=split == "train") for split in ("train", "val")]
    mixing = FastCollateMixup(0.8, 1.0, num_classes=classes) if from_scratch else None
    loader = create_loader(sets[0], is_training=True, collate_fn=mixing, **recipe["loader"], **common)
    interpolation = "bicubic" if from_scratch else described["interpolation"]
    val = create_loader(sets[1], interpolation=interpolation, crop_pct=described["crop_pct"], **common)
    optimizer = create_optimizer_v2(model, "adamw", **recipe["optimizer"])
    timing = recipe["schedule"] | {"step_on_epochs": False, "updates_per_epoch": len(loader)}
    schedule: Any = create_scheduler_v2(optimizer, **timing)[0]
    criterion = SoftTargetCrossEntropy() if from_scratch else LabelSmoothingCrossEntropy(0.1)
    autocast, epochs = torch.autocast("cpu", enabled=bfloat16), timing["num_epochs"]
    for update, (images, labels) in enumerate((batch for _ in range(epochs) for batch in loader), 1):
        with autocast:
            loss = criterion(model(images.contiguous(memory_format=torch.channels_last)), labels)
        optimizer.zero_grad()
        loss.backward()
        if from_scratch:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step_update(update)
    # The script would also validate and save after every epoch. Leaving that out only favours timm's time.
    with torch.no_grad(), autocast:
        hits = sum(int((model.eval()(images).argmax(1) == labels).sum()) for images, labels in val)
    return 100 * hits / len(sets[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("seed", type=int)
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    print(train(args.data, args.model, args.recipe, args.seed, args.bfloat16))
