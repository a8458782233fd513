"""A view is every random choice for one sample: its crop, flips, operations, mixing and erasing.

Lengths are fractions of the frame, so one view can be rendered at any size and still show the same content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.augment.recipe import Mixing, Op, Recipe, draw_ops
from vitkiln.data.shapes import Box
from vitkiln.utils.random import KeyedRng

PADDING = 4
ERASE_AREA = (0.02, 1 / 3)
ERASE_RATIO = (0.3, 1 / 0.3)
_ATTEMPTS = 10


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
    """The view at a position, of an image whose width over height is `aspect`.

    `step_start` is the first position of its step. Only `MIXUP_MODE: batch`, which draws once per step, uses it.
    """
    (view,) = draw_uncropped_views(recipe, epoch, [position], step_start)
    return replace(view, crop=draw_crop(recipe, epoch, position, aspect))


def draw_uncropped_views(recipe: Recipe, epoch: int, positions: Sequence[int], step_start: int) -> list[View]:
    """Everything but the crops, which depend on the images.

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
        across, down = ((frame.below(2 * PADDING + 1) - PADDING) / recipe.reference_size for _ in range(2))
        shift = (across, down)
    return View(Box(), shift, hflip, vflip, _draw_ops(recipe, place), mix, _draw_erase(recipe, place), bilinear, place)


def draw_crop(recipe: Recipe, epoch: int, position: int, aspect: float) -> Box:
    """The crop of that view alone, which is all that a decoder needs to know."""
    return _draw_crop(recipe, aspect, KeyedRng("crop", recipe.seed, epoch, position))


def draw_kept_tokens(seed: int, epoch: int, position: int, count: int, kept: int) -> NDArray[np.int64]:
    """Which of an image's `count` patches survive token dropping, in rising order.

    The last one always does, because timm infers an image's grid from the largest coordinates that it sees.
    """
    others = KeyedRng("tokens", seed, epoch, position).permutation(count - 1)[: kept - 1]
    return np.append(np.sort(others), count - 1)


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
    """A box of this area and width over height at a random place in the unit square, if it fits."""
    width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
    if width > 1 or height > 1:
        return None
    return Box(draws.uniform(0, 1 - width), draws.uniform(0, 1 - height), width, height)


def _draw_ops(recipe: Recipe, place: tuple[int, ...]) -> tuple[Op, ...]:
    ops = draw_ops(recipe.policy, KeyedRng("policy", *place)) if recipe.policy else []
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
    return tuple(Op("blur", op.value / recipe.reference_size) if op.name == "blur" else op for op in ops)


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
