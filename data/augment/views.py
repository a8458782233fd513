"""The augmentation settings, and the views that are drawn from them.

A view is every random choice for one sample: its crop, flips, operations, mixing and erasing. Lengths are fractions of
the frame, so one view can be rendered at any size and still show the same content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.augment.policy import Op, Policy, draw_policy_ops, parse_policy
from vitkiln.data.datasets.images import Images
from vitkiln.data.sampling.plan import EpochOrder, expected_counts
from vitkiln.data.shapes import Box
from vitkiln.utils.random import KeyedRng

SMALL_IMAGE = 32  # Up to this `IMG_SIZE`, as in Swin, images are shifted a little and never cropped at random.
PADDING = 4
ERASE_AREA = (0.02, 1 / 3)
ERASE_RATIO = (0.3, 1 / 0.3)
_ATTEMPTS = 10


@dataclass(frozen=True)
class Mixing:
    mixup: float
    cutmix: float
    cutmix_minmax: tuple[float, float] | None
    probability: float
    switch_probability: float
    mode: str


@dataclass(frozen=True)
class Erasing:
    probability: float
    mode: str
    max_count: int
    by_patch: bool


class Framing(NamedTuple):
    """What the model's input decides: the rule for small images, the blur, and the crop under `AUG.NO_AUG`.

    A logit store records it, so that a student with another input still sees the views that the teacher saw.
    """

    reference_size: int  # Padding and blur are given in pixels at this size, and scale with the frame.
    keeps_aspect: bool


@dataclass(frozen=True)
class Recipe:
    """The augmentation settings in effect. Together with the data, they decide every view."""

    seed: int
    sampling: str
    framing: Framing
    augments: bool = False  # The defaults from here on are those of `AUG.NO_AUG`.
    repeats: int = 1
    scale: tuple[float, float] = (1.0, 1.0)
    ratio: tuple[float, float] = (1.0, 1.0)
    follow_aspect: bool = False
    hflip: float = 0.0
    vflip: float = 0.0
    policy: Policy | None = None
    jitter: float = 0.0
    jitter_probability: float = 0.0
    grayscale_probability: float = 0.0
    blur_probability: float = 0.0
    mixing: Mixing | None = None
    erasing: Erasing | None = None

    @classmethod
    def from_config(cls, config: CfgNode) -> "Recipe":
        aug, data = config.AUG, config.DATA
        framing = Framing(data.IMG_SIZE, bool(data.NAFLEX.ENABLED or data.ASPECT_BUCKETS or aug.CROP_FOLLOWS_ASPECT))
        if aug.NO_AUG:
            return cls(data.SEED, data.SAMPLING, framing)
        policy = parse_policy(aug.AUTO_AUGMENT)
        # As in timm, a policy replaces colour jitter, except for DeiT III's `3a`.
        jitters = policy is None or "3a" in aug.AUTO_AUGMENT
        # With a store, the merge has turned `batch` into `pair`, unless a program assigned the store's path afterwards.
        per_pair = aug.MIXUP_MODE == "pair2" or (aug.MIXUP_MODE == "batch" and config.DISTILL.TEACHER_LOGITS_PATH)
        mixing = Mixing(
            mixup=aug.MIXUP,
            cutmix=1.0 if aug.CUTMIX_MINMAX else aug.CUTMIX,
            cutmix_minmax=tuple(aug.CUTMIX_MINMAX) if aug.CUTMIX_MINMAX else None,
            probability=aug.MIXUP_PROB,
            switch_probability=aug.MIXUP_SWITCH_PROB,
            mode="pair" if per_pair else aug.MIXUP_MODE,
        )
        return cls(
            seed=data.SEED,
            sampling=data.SAMPLING,
            framing=framing,
            augments=True,
            repeats=aug.REPEATS,
            scale=tuple(aug.SCALE),
            ratio=tuple(aug.RATIO),
            follow_aspect=aug.CROP_FOLLOWS_ASPECT,
            hflip=aug.HFLIP,
            vflip=aug.VFLIP,
            policy=policy,
            jitter=aug.COLOR_JITTER if jitters else 0.0,
            jitter_probability=aug.COLOR_JITTER_PROB,
            grayscale_probability=aug.GRAYSCALE_PROB,
            blur_probability=aug.GAUSSIAN_BLUR_PROB,
            mixing=mixing if mixing.probability > 0 and (mixing.mixup > 0 or mixing.cutmix > 0) else None,
            erasing=Erasing(aug.REPROB, aug.REMODE, aug.RECOUNT, aug.REUNIT == "patch") if aug.REPROB > 0 else None,
        )

    @cached_property
    def crop(self) -> Literal["centre", "whole", "shift", "random"]:
        """How an image is cropped. `shift` pads and crops, as for CIFAR."""
        if self.augments:
            return "shift" if self.framing.reference_size <= SMALL_IMAGE else "random"
        return "whole" if self.framing.keeps_aspect else "centre"

    def stages(self) -> dict[str, bool]:
        """Return whether each stage is on. A key names its stage in config.py, as its `view`.

        A logit store records and compares only the keys of stages that are on. So give a new augmentation a stage of
        its own, and the stores that were saved without it stay valid.
        """
        return {
            "always": True,
            "augmentation": self.augments,
            "random crop": self.crop == "random",
            "jitter": self.jitter > 0,
            "mixing": self.mixing is not None,
            "repeats": self.repeats > 1,
            "erasing": self.erasing is not None,
        }

    def epoch_order(self, dataset: Images) -> EpochOrder:
        counts = expected_counts(dataset, self.sampling)
        return EpochOrder(len(dataset), self.seed, self.mixing is not None, self.repeats, counts)


class Mix(NamedTuple):
    """CutMix pastes `box` from the partner. Without a box it is Mixup, in which this image has `weight`."""

    weight: float
    box: Box | None = None


class Erase(NamedTuple):
    """Boxes to erase, or a share of single patches. `key` selects the noise and the patches."""

    key: int
    boxes: tuple[Box, ...] = ()
    patch_share: float = 0.0


@dataclass(frozen=True)
class View:
    crop: Box
    shift: tuple[float, float] = (0.0, 0.0)
    hflip: bool = False
    vflip: bool = False
    ops: tuple[Op, ...] = ()
    mix: Mix | None = None
    erase: Erase | None = None
    prefers_bilinear: bool = False  # Only read under `INTERPOLATION: random`.
    place: tuple[int, int, int] = (0, 0, 0)  # The seed, epoch and position, for draws that need the frame's size.


def draw_view(recipe: Recipe, epoch: int, position: int, aspect: float, step_start: int = 0) -> View:
    """Draw the view at a position, of an image whose width over height is `aspect`.

    `step_start` is the first position of its step. Only `MIXUP_MODE: batch`, which draws once per step, uses it.
    """
    (view,) = draw_uncropped_views(recipe, epoch, [position], step_start)
    return replace(view, crop=draw_crop(recipe, epoch, position, aspect))


def draw_uncropped_views(recipe: Recipe, epoch: int, positions: Sequence[int], step_start: int) -> list[View]:
    """Draw everything but the crops, which depend on the images.

    A batch's draws are faster in one go than between pixel operations, which push this code out of the CPU's caches.
    """
    mixes: list[Mix | None] = [None] * len(positions)
    if mixing := recipe.mixing:
        # Samples with the same key get the same draw.
        keys = [{"batch": step_start, "pair": position // 2, "elem": position}[mixing.mode] for position in positions]
        of_key = {key: _draw_mix(mixing, KeyedRng("mix", recipe.seed, epoch, key)) for key in set(keys)}
        mixes = [of_key[key] for key in keys]
    return [_draw_view(recipe, (recipe.seed, epoch, at), mix) for at, mix in zip(positions, mixes, strict=True)]


def _draw_view(recipe: Recipe, place: tuple[int, int, int], mix: Mix | None) -> View:
    frame = KeyedRng("frame", *place)
    hflip, vflip, bilinear = frame.chance(recipe.hflip), frame.chance(recipe.vflip), frame.chance(0.5)
    shift = (0.0, 0.0)
    if recipe.crop == "shift":
        across, down = ((frame.below(2 * PADDING + 1) - PADDING) / recipe.framing.reference_size for _ in range(2))
        shift = (across, down)
    return View(Box(), shift, hflip, vflip, _draw_ops(recipe, place), mix, _draw_erase(recipe, place), bilinear, place)


def draw_crop(recipe: Recipe, epoch: int, position: int, aspect: float) -> Box:
    """Draw only the crop of that view, which is all that a decoder needs to know."""
    return _draw_crop(recipe, aspect, KeyedRng("crop", recipe.seed, epoch, position))


def draw_kept_tokens(seed: int, epoch: int, position: int, count: int, kept: int) -> NDArray[np.int64]:
    """Draw which of an image's `count` patches are kept. The last always is, because timm infers the grid from it.

    A patch stays at its own index if it can, and later ones fill the gaps. A model that ignores the coordinates, as
    timm's does by default, then misplaces only those.
    """
    if count == kept:
        return np.arange(kept)
    chosen = np.append(KeyedRng("tokens", seed, epoch, position).permutation(count - 1)[: kept - 1], count - 1)
    patches, is_gap = np.arange(kept), np.ones(kept, bool)
    is_gap[chosen[chosen < kept]] = False
    patches[is_gap] = np.sort(chosen[chosen >= kept])
    return patches


def _draw_crop(recipe: Recipe, aspect: float, draws: KeyedRng) -> Box:
    if recipe.crop in ("whole", "shift"):
        return Box()
    target = 1.0
    if recipe.crop == "random":
        if recipe.follow_aspect:
            aspect = 1.0
        for _ in range(_ATTEMPTS):
            if box := _place(draws.uniform(*recipe.scale), draws.log_uniform(*recipe.ratio) / aspect, draws):
                return box
        # No crop fitted. As in torchvision, take the largest central one whose aspect is within the range.
        target = min(max(aspect, recipe.ratio[0]), recipe.ratio[1])
    width, height = min(1.0, target / aspect), min(1.0, aspect / target)
    return Box((1 - width) / 2, (1 - height) / 2, width, height)


def _place(area: float, ratio: float, draws: KeyedRng) -> Box | None:
    """Put a box of this area and width over height at a random place in the unit square, if it fits."""
    width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
    if width > 1 or height > 1:
        return None
    return Box(draws.uniform(0, 1 - width), draws.uniform(0, 1 - height), width, height)


def _draw_ops(recipe: Recipe, place: tuple[int, ...]) -> tuple[Op, ...]:
    """Draw the pixel operations. Each kind has its own stream of numbers, so that it changes no other draw."""
    ops = draw_policy_ops(recipe.policy, KeyedRng("policy", *place)) if recipe.policy else []
    if recipe.jitter and (draws := KeyedRng("jitter", *place)).chance(recipe.jitter_probability):
        names = ["brightness", "contrast", "color"]
        while names:
            name = names.pop(draws.below(len(names)))
            ops.append(Op(name, draws.uniform(max(0, 1 - recipe.jitter), 1 + recipe.jitter)))
    if recipe.grayscale_probability and KeyedRng("grayscale", *place).chance(recipe.grayscale_probability):
        ops.append(Op("color", 0.0))
    if recipe.blur_probability and (draws := KeyedRng("blur", *place)).chance(recipe.blur_probability):
        ops.append(Op("blur", draws.uniform(0.1, 2.0)))
    # A blur is drawn in pixels, and kept as a fraction of the frame.
    return tuple(Op("blur", op.value / recipe.framing.reference_size) if op.name == "blur" else op for op in ops)


def _draw_mix(mixing: Mixing, draws: KeyedRng) -> Mix | None:
    if not draws.chance(mixing.probability):
        return None
    switch = draws.chance(mixing.switch_probability)
    if not mixing.cutmix or (mixing.mixup and not switch):
        return Mix(draws.beta(mixing.mixup))
    if mixing.cutmix_minmax:
        width, height = draws.uniform(*mixing.cutmix_minmax), draws.uniform(*mixing.cutmix_minmax)
        box = Box(draws.uniform(0, 1 - width), draws.uniform(0, 1 - height), width, height)
    else:
        reach, x, y = math.sqrt(1 - draws.beta(mixing.cutmix)) / 2, draws.uniform(), draws.uniform()
        left, top = max(0.0, x - reach), max(0.0, y - reach)
        box = Box(left, top, min(1.0, x + reach) - left, min(1.0, y + reach) - top)
    return Mix(1 - box.width * box.height, box)


def _draw_erase(recipe: Recipe, place: tuple[int, ...]) -> Erase | None:
    erasing = recipe.erasing
    if not erasing or not (draws := KeyedRng("erase", *place)).chance(erasing.probability):
        return None
    key, count = draws.below(1 << 62), 1 + draws.below(erasing.max_count)
    if erasing.by_patch:
        return Erase(key, patch_share=min(1.0, count * draws.uniform(*ERASE_AREA)))
    boxes = []
    for _ in range(count):
        for _ in range(_ATTEMPTS):
            if box := _place(draws.uniform(*ERASE_AREA) / count, draws.log_uniform(*ERASE_RATIO), draws):
                boxes.append(box)
                break
    return Erase(key, tuple(boxes))
