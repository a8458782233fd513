"""Synthetic images and folders of them, and reading pixels back."""

import functools
import io
import math

import numpy as np
import torch
from PIL import Image

from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.decode import Decoding, decode_region


def picture(seed, height=None, width=None):
    """Smooth colour blobs with a little grain."""
    rng = np.random.default_rng(seed)
    height, width = height or int(rng.integers(48, 120)), width or int(rng.integers(48, 120))
    blobs = Image.fromarray(rng.integers(20, 236, (5, 5, 3), dtype=np.uint8)).resize((width, height), Image.BICUBIC)
    return (np.array(blobs) + rng.integers(-4, 5, (height, width, 3))).clip(0, 255).astype(np.uint8)


def saved(image, format, **options):
    """The bytes of a PIL image's file."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@functools.cache
def _encoded_picture(seed, suffix):
    return saved(Image.fromarray(picture(list(seed))), Image.registered_extensions()[suffix.lower()], quality=90)


def write_folders(root, train=4, val=2, classes=("ant", "bee", "cat"), suffix=".jpg"):
    for part, (split, counts) in enumerate((("train", train), ("val", val))):
        for label, name in enumerate(classes):
            for number in range(counts if isinstance(counts, int) else counts[label]):
                (root / split / name).mkdir(parents=True, exist_ok=True)
                path = root / split / name / f"{name}_{part}{number:02}{suffix}"
                path.write_bytes(_encoded_picture((part, label, number), suffix))
    return root


def write_broken_folders(root):
    """24 training images, of which numbers 1 and 21 cannot be read."""
    write_folders(root, train=8)
    (root / "train/ant/ant_001.jpg").write_bytes(b"not an image")
    (root / "train/cat/cat_005.jpg").write_bytes(saved(Image.fromarray(picture(0, 64, 80)), "JPEG")[:900])
    return root


def unpatch(samples, index, size):
    """One NaFlex sample as `[H, W, C]`, put together from its coordinates."""
    valid = samples["patch_valid"][index]
    coords, patches = samples["patch_coord"][index][valid], samples["patches"][index][valid]
    rows, columns = (coords.amax(0) + 1).tolist()
    patches = patches.reshape(len(coords), size, size, -1)
    image = torch.full((rows * size, columns * size, patches.shape[-1]), torch.nan)
    for (row, column), patch in zip(coords.tolist(), patches, strict=True):
        image[row * size : (row + 1) * size, column * size : (column + 1) * size] = patch
    return image


def decode_top(encoded, share):
    """That share of an image's rows, at full scale."""
    return decode_region(encoded, Decoding(), lambda _: Region(Box(height=share), math.inf, math.inf))[0]


def brightness_gap(image, other):
    """The mean difference in grey levels. Shards of pixels keep brightness exactly, and colour at half the size."""
    grey = [np.array(Image.fromarray(np.array(side)).convert("L"), int) for side in (image, other)]
    return np.abs(grey[0] - grey[1]).mean()
