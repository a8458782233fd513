"""Synthetic data on which a random backbone's probe makes some mistakes, and photos that are of none of its classes."""

import numpy as np
from PIL import Image

from helpers.runs import train
from vitkiln.main import main

CLASSES = ["blue", "green", "red"]


def tinted(seed, colour):
    rng = np.random.default_rng(seed)
    pixels = 100 + 40 * np.array(colour) + rng.normal(0, 14, 3) + rng.normal(0, 8, (48, 48, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_tinted(root, train=40, val=40, first_seed=0):
    seeds = iter(range(first_seed, first_seed + 10**6))
    for split, count in (("train", train), ("val", val)):
        for label, name in enumerate(CLASSES):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                tinted(next(seeds), np.eye(3)[2 - label]).save(root / split / name / f"{split}{name}{number}.png")
    return root


def write_strangers(folder, count=30, first_seed=0):
    """Write coarse and glaring patterns."""
    folder.mkdir(parents=True)
    for seed in range(first_seed, first_seed + count):
        cells = np.random.default_rng(seed).integers(0, 2, (6, 6, 3), np.uint8) * 255
        Image.fromarray(cells).resize((48, 48), Image.Resampling.NEAREST).save(folder / f"stranger{seed}.png")
    return folder


def probe(root, output, *settings):
    train(root, output, *settings, flags=["probe"])
    return next(output.glob("*/*/ckpt_best.pth")).parent


def calibrate(run, *flags):
    main(["calibrate", "--resume", str(run), *map(str, flags)])
