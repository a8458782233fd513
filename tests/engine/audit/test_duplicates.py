"""The search for near-duplicates, with features that tell little."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

from vitkiln.data.datasets.custom import GivenImages
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.audit import duplicates
from vitkiln.engine.audit.duplicates import LEAST_SIMILARITY, align, find_duplicates, thumbnail
from vitkiln.engine.probe.features import Features


def pairs_in(*splits):
    """Return the pairs of rows that are found among lists of PIL images, whose features are their mean colours."""
    features = []
    for images in splits:
        colours = torch.tensor(np.array([np.mean(image, (0, 1)) for image in images]))
        features.append(Features(GivenImages(images, Decoding()), np.arange(len(images)), colours, None))
    return list(find_duplicates(features, torch.device("cpu")))


def texture(seed):
    levels = np.random.default_rng(seed).integers(40, 200, (20, 20), np.uint8)
    return Image.fromarray(levels).resize((128, 128)).convert("RGB")


def as_jpeg(image, folder):
    image.save(folder / "edited.jpg", quality=70)
    return Image.open(folder / "edited.jpg").copy()


def test_the_search_in_blocks_gives_what_the_whole_matrix_does(monkeypatch):
    monkeypatch.setattr(duplicates, "_SIMILARITIES_AT_ONCE", 100)
    features, sides = torch.randn(40, 5, generator=torch.Generator().manual_seed(0)), np.arange(40) // 30
    centred = features - features.mean(0)
    cosines = torch.cosine_similarity(centred[:, None], centred, dim=2).numpy()
    expected = {
        (min(row, other), max(row, other))
        for row in range(40)
        for side in (0, 1)
        for other in sorted(np.flatnonzero(sides == side), key=lambda each: -cosines[row, each])[:3]
        if other != row and cosines[row, other] >= 0.5
    }
    assert duplicates.nearest_pairs(features, features, sides, 2, 0.5) == expected


def test_copies_of_real_photos_are_twins_and_other_photos_are_not(photos, tmp_path):
    files = sorted(photos.glob("val/*/*"))[:30]
    for number, file in enumerate(files):
        image = Image.open(file).convert("RGB")
        left, top, right, bottom = np.random.default_rng(number).uniform(0, 0.08, 4) * np.tile(image.size, 2)
        cropped = image.crop((left, top, image.width - right, image.height - bottom))
        cropped = ImageOps.mirror(cropped) if number % 2 else cropped
        cropped.reduce(2).save(tmp_path / f"{number:02}.jpg", quality=50)
    originals, copies = (
        [thumbnail(given, index) for index in range(30)]
        for given in (GivenImages(each, Decoding()) for each in (files, tmp_path))
    )
    assert min(each.similarity for each in map(align, originals, copies)) >= LEAST_SIMILARITY
    assert max(each.similarity for each in map(align, originals, copies[1:])) < LEAST_SIMILARITY - 0.2


def test_a_mirrored_copy_is_found_whatever_its_features_are(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_LEAST_COSINE", 2)  # The features nominate nothing.
    images = [texture(seed) for seed in range(12)]
    assert pairs_in(images, [texture(99), as_jpeg(ImageOps.mirror(images[5]), tmp_path)]) == [(5, 13)]


def test_among_the_frames_of_a_fixed_camera_only_copies_are_duplicates(tmp_path):
    """One grey scene with sensor noise, and before it a green square that moves."""
    rng, frames = np.random.default_rng(0), []
    for number in range(25):
        frame = Image.fromarray((texture(0) + rng.normal(0, 3, (128, 128, 3))).clip(0, 255).astype(np.uint8))
        x, y = 20 + 9 * (number % 5), 20 + 9 * (number // 5)
        ImageDraw.Draw(frame).rectangle((x, y, x + 40, y + 40), (40, 220, 40))
        frames.append(frame)
    edited = {
        1: frames[1],
        7: frames[7].resize((80, 80)),
        9: frames[9].crop((7, 3, 124, 120)),
        12: ImageOps.mirror(frames[12]),
        18: ImageOps.mirror(frames[18].crop((2, 8, 120, 125))),
    }
    copies = [as_jpeg(image, tmp_path) for image in edited.values()]
    unrelated = [
        texture(seed).point(lambda level: level // 2) for seed in (1, 2, 3)
    ]  # Beside these, all frames are near.
    assert pairs_in(frames[:20], frames[20:] + copies + unrelated) == list(zip(edited, range(25, 30), strict=True))
