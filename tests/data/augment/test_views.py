"""The distribution of our draws against timm's, by two-sample tests at fixed seeds."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import Mixup, RandomResizedCropAndInterpolation, auto_augment
from timm.data.random_erasing import RandomErasing
from torchvision.transforms import ColorJitter

from helpers.configs import tiny_config
from vitkiln.data.augment.views import Recipe, draw_view

COUNT = 2000


@pytest.fixture(autouse=True)
def seeded_references():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def views(settings, aspect=1.0, count=COUNT):
    recipe = Recipe.from_config(tiny_config("unused", {"DATA.IMG_SIZE": 224}, settings))
    return [draw_view(recipe, 0, position, aspect, position) for position in range(count)]


def assert_same_distribution(ours, theirs):
    assert stats.ks_2samp(ours, theirs).pvalue > 1e-3


def test_known_view():
    """Stored teacher outputs depend on these. A change needs a new DRAWS_VERSION, and the old one kept."""
    view = views({"AUG.REPROB": 1, "AUG.AUTO_AUGMENT": "rand-m9-p1-mstd0.5-inc1"}, 1.5, 1)[0]
    numbers = [*view.crop, view.hflip, *(op.value for op in view.ops), view.mix.weight, *view.erase.boxes[0]]
    assert [op.name for op in view.ops] == ["shear_y", "brightness"]
    known = [0.21137, 0.03117, 0.49569, 0.90072, 1.0, -0.24294, 1.76768, 0.39913, 0.2625, 0.4581, 0.51817, 0.29448]
    assert numbers == pytest.approx(known, abs=1e-5)


@pytest.mark.parametrize(
    ("width", "scale", "ratio"),
    [(5000, (0.08, 1), (3 / 4, 4 / 3)), (9000, (0.3, 0.9), (0.5, 2)), (90000, (0.08, 1), (1, 1))],
)
def test_crops(width, scale, ratio):
    frame = Image.new("1", (width, 3750))
    theirs = np.array([RandomResizedCropAndInterpolation.get_params(frame, scale, ratio) for _ in range(COUNT)])
    ours = np.array([view.crop for view in views({"AUG.SCALE": scale, "AUG.RATIO": ratio}, width / 3750)])
    ours = (ours[:, [1, 0, 3, 2]] * [3750, width, 3750, width]).round()
    for column in range(4):
        assert_same_distribution(ours[:, column], theirs[:, column])


def test_crops_can_follow_the_aspect():
    crops = [view.crop for view in views({"AUG.CROP_FOLLOWS_ASPECT": True}, aspect=8, count=300)]
    assert all(6 <= 8 * crop.width / crop.height <= 32 / 3 for crop in crops)
    assert max(crop.width * crop.height for crop in crops) > 0.9


def test_probabilities():
    drawn = views({"AUG.HFLIP": 0.3, "AUG.VFLIP": 0.1, "AUG.GRAYSCALE_PROB": 0.2, "AUG.GAUSSIAN_BLUR_PROB": 0.4,
                   "AUG.COLOR_JITTER_PROB": 0.6, "AUG.AUTO_AUGMENT": "none", "AUG.MIXUP_PROB": 0.7},
                  count=3000)  # fmt: skip
    events = [
        [view.hflip, view.vflip, ("color", 0) in view.ops, "blur" in dict(view.ops), "contrast" in dict(view.ops),
         bool(view.mix), bool(view.erase)]
        for view in drawn
    ]  # fmt: skip
    assert np.mean(events, axis=0) == pytest.approx([0.3, 0.1, 0.2, 0.4, 0.6, 0.7, 0.25], abs=0.03)
    assert np.abs(np.corrcoef(np.transpose(events)) - np.eye(7)).max() < 0.07


def test_colour_jitter():
    drawn = views({"AUG.AUTO_AUGMENT": "none"})
    theirs = [ColorJitter.get_params((0.6, 1.4), None, None, None)[1] for _ in range(COUNT)]
    for name in ("brightness", "contrast", "color"):
        assert_same_distribution([dict(view.ops)[name] for view in drawn], theirs)
    assert len({tuple(dict(view.ops)) for view in drawn}) == 6


@pytest.mark.parametrize(
    "text", ["rand-m9-mstd0.5-inc1", "rand-m7-n3-p0.8-mstd101", "rand-m12-mmax15-mstd2-tweights", "v0", "original"]
)
def test_policies(text):
    build = auto_augment.rand_augment_transform if text.startswith("rand") else auto_augment.auto_augment_transform
    policy, theirs = build(text), []
    for op in policy.ops if text.startswith("rand") else [op for group in policy.policy for op in group]:
        name = op.aug_fn.__name__.replace("auto_", "auto").removesuffix("_rel")
        op.aug_fn = lambda image, value=0.0, name=name, **_: theirs.append((name, value))
    for _ in range(COUNT):
        policy(None)
    ours = [op for view in views({"AUG.AUTO_AUGMENT": text}) for op in view.ops]
    counts = [Counter(name for name, _ in side) for side in (ours, theirs)]
    assert counts[0].keys() == counts[1].keys()
    assert len(ours) == pytest.approx(len(theirs), rel=0.05)
    assert stats.chi2_contingency([[side[name] for name in counts[0]] for side in counts]).pvalue > 1e-3
    for name in counts[0]:
        assert_same_distribution(
            *([round(value, 6) for each, value in side if each == name] for side in (ours, theirs))
        )


@pytest.mark.parametrize(
    ("mixup", "cutmix", "minmax"), [(0.8, 1.0, None), (0.2, 0, None), (0, 0.5, None), (0, 0, (0.2, 0.8))]
)
def test_mix_weights(mixup, cutmix, minmax):
    mixer, frames = Mixup(mixup, cutmix, minmax), torch.zeros(2, 0, 200, 200)
    theirs = [mixer._mix_batch(frames) for _ in range(COUNT)]
    drawn = views({"AUG.MIXUP": mixup, "AUG.CUTMIX": cutmix, "AUG.CUTMIX_MINMAX": minmax})
    assert_same_distribution(np.round([view.mix.weight for view in drawn], 2), np.round(theirs, 2))


@pytest.mark.parametrize("count", [1, 3])
def test_erased_area(count):
    eraser = RandomErasing(1.0, max_count=count, device="cpu")
    theirs = [1 - eraser(torch.ones(1, 128, 128)).mean().item() for _ in range(600)]
    ours = []
    for view in views({"AUG.REPROB": 1, "AUG.RECOUNT": count}, count=600):
        mask = np.zeros((128, 128), bool)
        for box in view.erase.boxes:
            mask[box.pixels(128, 128)] = True
        ours.append(mask.mean())
    assert_same_distribution(ours, theirs)


def test_small_images_are_shifted_by_up_to_four_pixels():
    drawn = views({"DATA.IMG_SIZE": 32})
    assert {view.crop for view in drawn} == {(0, 0, 1, 1)}
    assert {view.shift for view in drawn} == {(x / 32, y / 32) for x in range(-4, 5) for y in range(-4, 5)}


def test_one_setting_leaves_the_other_draws_alone():
    changed = views({"AUG.AUTO_AUGMENT": "none"}, count=50)
    assert [replace(view, ops=()) for view in changed] == [replace(view, ops=()) for view in views({}, count=50)]
