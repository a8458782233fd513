"""The demo's synthetic data set: JPEGs of patterned shapes, in varied sizes and aspects."""

import shutil
from pathlib import Path

import cv2
import numpy as np

from vitkiln.data.shapes import Image
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.random import KeyedRng

COLOURS = {"red": (215, 50, 45), "green": (50, 175, 70), "blue": (55, 90, 220), "yellow": (230, 205, 50)}
PATTERNS = ("plain", "striped")
IMAGES_PER_CLASS = {"train": 256, "val": 50}


def synthetic_folder() -> Path:
    """Return the set's folder. The first process that asks for it generates it."""
    root = cache_folder() / "synthetic-1"
    if root.exists():
        return root
    with writing_to_cache(root):
        if not root.exists():
            draft = root.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            _generate(draft)
            draft.rename(root)
    return root


def _generate(root: Path) -> None:
    for split, count in IMAGES_PER_CLASS.items():
        for colour, rgb in COLOURS.items():
            for pattern in PATTERNS:
                folder = root / split / f"{pattern}_{colour}"
                folder.mkdir(parents=True)
                for number in range(count):
                    picture = _picture(rgb, pattern == "striped", KeyedRng(f"{split}/{folder.name}", number))
                    cv2.imencode(".jpg", picture[..., ::-1])[1].tofile(folder / f"{number:04}.jpg")


def _picture(rgb: tuple[int, int, int], striped: bool, rng: KeyedRng) -> Image:
    side, stretch = rng.uniform(80, 128), rng.log_uniform(0.4, 2.5) ** 0.5
    height, width = round(side / stretch), round(side * stretch)
    y, x = np.mgrid[:height, :width]
    grey = rng.uniform(70, 150) + rng.uniform(-30, 30) * x / width + rng.uniform(-30, 30) * y / height
    picture = np.repeat(grey[..., None], 3, axis=2)
    across = np.abs(x / width - rng.uniform(0.4, 0.6)) / rng.uniform(0.3, 0.45)
    down = np.abs(y / height - rng.uniform(0.4, 0.6)) / rng.uniform(0.3, 0.45)
    roundness = rng.uniform(1.5, 5)
    inside = across**roundness + down**roundness < 1
    picture[inside] = [level + rng.uniform(-25, 25) for level in rgb]
    if striped:
        along = x if rng.chance(0.5) else y
        picture[inside & (along / side * rng.uniform(5, 7) % 1 < 0.5)] *= 0.15
    grain = rng.words(picture.size).reshape(picture.shape) % 17
    return np.asarray((picture + grain - 8).clip(0, 255), np.uint8)
