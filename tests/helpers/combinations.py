"""Random combinations of features. In each, a resume, the saved config, --eval, predict and the export must agree.

PYTHONPATH=tests python -m helpers.combinations FIRST_SEED COUNT    # about three seconds each
"""

import contextlib
import csv
import io
import random
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.configs import NAFLEX, RESNET, TINY, words
from helpers.images import picture
from helpers.runs import assert_same, metrics
from vitkiln.engine import load
from vitkiln.main import main

NAMES = ["ant", "bee", "cat"]
KINDS = {"classes": {}, "tags": {"DATA.MULTI_LABEL": True}, "numbers": {"DATA.REGRESSION": True}}
MODELS = [
    {},
    NAFLEX,
    NAFLEX | {"DATA.NAFLEX.TOKEN_DROP": 0.25},
    NAFLEX | {"DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 8], "DATA.NAFLEX.FILL": True},
    RESNET,
    RESNET | {"DATA.ASPECT_BUCKETS": [0.7, 1.4]},
    RESNET | {"TEST.IMG_SIZE": 56, "DATA.IN_CHANS": 1},
]
VALIDATION = [{}, {"DATA.VAL_HOLDOUT": 0.3}, {"DATA.FOLDS": 3, "DATA.FOLD": 1, "DATA.TABLE.GROUP_COLUMN": "patient"}]
OPTIONS = [
    {"TRAIN.EMA_DECAY": 0.9},
    {"TRAIN.ACCUMULATION_STEPS": 2, "DATA.BATCH_SIZE": 4},
    {"DATA.DECODED_CACHE": 48},
    {"DATA.RENDER": "device"},
    {"TRAIN.FREEZE": "backbone", "TRAIN.FREEZE_EPOCHS": 1},
    {"TRAIN.SIZE_SCHEDULE": [0.7, 1]},
    {"TRAIN.LAYER_LR_DECAY": 0.8, "TRAIN.LR_SCALING": "sqrt"},
    {"AUG.REPEATS": 2},
    {"AUG.MIXUP": 0, "AUG.CUTMIX": 0},
    {"TEST.CROP_MODE": "squash", "DATA.MEAN_AND_STD_TYPE": "clip"},
    {"TRAIN.OPTIMIZER.NAME": "muon"},
    {"MODEL.HEAD_INIT": "probe", "TRAIN.HEAD_LR_SCALE": 3},
    {"TRAIN.FREEZE": "first_half"},
]
TARGETS = ["logits", ["logits", "patches"], ["patches", "embedding", "logits"], "embedding", "patches"]
OPTIONS_OF_KIND = {
    "classes": [{"DATA.SAMPLING": "balanced"}, {"TRAIN.CLASS_WEIGHTS": "sqrt", "TRAIN.LOSS": "focal"}],
    "tags": [{"DATA.TABLE.UNCERTAIN": "ignore"}, {"TRAIN.LOSS": "asymmetric"}],
    "numbers": [{"AUG.MIXUP": 0.5}, {"TRAIN.LOSS": "huber"}],
}


def write_data(root, kind, has_unsure):
    (root / "images").mkdir(parents=True)
    rows = [["file", "split", "patient", *(["label"] if kind == "classes" else NAMES)]]
    for n in range(44):
        Image.fromarray(picture(n)).save(root / f"images/{n}.jpg")
        labels = {
            "classes": [NAMES[n % 3]],
            "tags": [-1 if has_unsure and n % 7 == bit else n >> bit & 1 for bit in range(3)],
            "numbers": [2000 + n, "" if n % 5 == 0 else n % 7 / 8, -n % 4],
        }
        rows.append([f"{n}.jpg", "val" if n >= 36 else "train", n // 2, *labels[kind]])
    with open(root / "labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return root


def add_images(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        Image.fromarray(picture(seed)).save(folder / f"{seed}.jpg")
    return folder


def command(output, keys, *flags):
    main([*map(str, flags), "--cfg", TINY, "--output", str(output), "--opts", *words(keys)])


def check(seed, folder):
    draw = random.Random(seed)
    kind = draw.choice(list(KINDS))
    options = [option for option in OPTIONS + OPTIONS_OF_KIND[kind] if draw.random() < 0.3]
    keys = {name: value for part in (draw.choice(MODELS), *options) for name, value in part.items()}
    data = KINDS[kind] | {"DATA.DATA_PATH": write_data(folder / "data", kind, "DATA.TABLE.UNCERTAIN" in keys)}
    data |= {name: keys.pop(name) for name in ["DATA.TABLE.UNCERTAIN"] if name in keys}
    data |= {"DATA.TABLE.LABEL_COLUMN": "label" if kind == "classes" else ",".join(NAMES)}
    if flags := draw.choice([None, None, ["--short-side", 64], ["--decoded"]]):
        command(folder, data, "pack", "--to", folder / "pack", *flags)
        data["DATA.DATA_PATH"] = folder / "pack"
    data |= (validation := draw.choice(VALIDATION))
    keys |= data | {"MODEL.NAME": "run", "TRAIN.KEEP_CHECKPOINTS": 0}

    if teaching := draw.choice([None, None, "online", "stored"]):
        command(folder, data | {"MODEL.NAME": "teacher", "TRAIN.EPOCHS": 1}, draw.choice(["train", "probe"]))
        keys["DISTILL.TEACHER"] = folder / "teacher/default/ckpt_best.pth"
        keys["DISTILL.TARGET"] = target = draw.choice(TARGETS)
        keys["DISTILL.HARD_LABEL_WEIGHT"] = draw.choice([0, 0.5]) if "logits" in target else 0.5
    can_grow = teaching and "DATA.SAMPLING" not in keys
    # A holdout goes by patient. The added images name none, so they are refused unless the user vouches for them.
    vouched = {"DATA.ALLOW_OVERLAP": True} if validation else {}
    if can_grow and draw.random() < 0.4:
        keys |= vouched | {"DATA.UNLABELLED_PATH": add_images(folder / "more", range(100, 107))}
    print(f"Seed {seed}: {keys}")
    if teaching == "stored":
        keys |= {"DISTILL.TEACHER_LOGITS_PATH": folder / "store", "DISTILL.STORED_EPOCHS": draw.choice([1, 2])}
        if "AUG.REPEATS" in keys:  # One such epoch holds too few of the images to be replayed.
            keys["DISTILL.STORED_EPOCHS"] = 0
        if can_grow:  # The store begins with other images.
            old = vouched | {"DATA.UNLABELLED_PATH": add_images(folder / "old", range(104, 111))}
            command(folder, keys | old, "save-logits")
        command(folder, keys, "save-logits")
        command(folder, keys, "check-logits")
    command(folder / "whole", keys)
    run, line = folder / "whole/run/default", metrics(folder / "whole", "val")[-1]
    last = run / "ckpt_epoch_1.pth"

    # The saved config alone repeats the run, and a checkpoint alone finishes it.
    main(["--cfg", str(run / "config.yaml"), "--output", str(folder / "again")])
    shutil.copy(run / "ckpt_epoch_0.pth", folder)
    workers = ["--opts", "DATA.NUM_WORKERS", str(draw.choice([0, 1]))]
    main(["--resume", str(folder / "ckpt_epoch_0.pth"), "--output", str(folder / "resumed"), *workers])
    for other in ("again", "resumed"):
        assert_same(torch.load(folder / other / "run/default" / last.name)["model"], torch.load(last)["model"])

    main(["--eval", "--resume", str(last)])
    evaluated = metrics(folder / "whole", "val")[-1]
    assert evaluated == pytest.approx({name: line[name] for name in line if "teacher" not in name}, abs=1e-4)

    files = sorted(folder.glob("data/images/*"))
    predicted = load(last).predict(files)
    for row in () if flags else csv.DictReader((run / "predictions.csv").read_text().splitlines()):
        values = predicted[files.index(Path(row["file"]))]
        titles = {"classes": ["probability"], "tags": map("p({})".format, NAMES)}.get(
            kind, map("predicted {}".format, NAMES)
        )
        expected = [values.max()] if kind == "classes" else values
        assert [float(row[title]) for title in titles] == pytest.approx(expected, abs=1e-3)
    export = folder / ("model.onnx" if draw.random() < 0.1 else "export")
    main(["export", "--resume", str(last), "--to", str(export)])
    np.testing.assert_allclose(load(export).predict(files), predicted, atol=1e-3)


if __name__ == "__main__":
    torch.set_num_threads(1)
    first, count, failed = int(sys.argv[1]), int(sys.argv[2]), []
    for seed in range(first, first + count):
        said = io.StringIO()
        with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
            patch.setenv("VITKILN_CACHE", f"{scratch}/cache")
            try:
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    check(seed, Path(scratch))
            except (Exception, SystemExit):
                failed.append(seed)
                print(
                    *(text for text in said.getvalue().splitlines() if text.startswith("Seed")),
                    traceback.format_exc(-2),
                )
    print(f"{len(failed)} of {count} failed: {failed}")
    sys.exit(bool(failed))
