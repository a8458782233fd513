"""The augmentation settings in effect. timm parses a policy such as RandAugment's, and our keyed draws apply it."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.sampling.plan import EpochOrder, expected_showings
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng

SMALL_IMAGE = 32  # Up to this `IMG_SIZE`, as in Swin, images are shifted a little and never cropped at random.


class Op(NamedTuple):
    """An operation of render/ops.py, with its value."""

    name: str
    value: float = 0.0


class Candidate(NamedTuple):
    """An operation under timm's name, before its magnitude is drawn."""

    name: str
    probability: float
    magnitude: float


@dataclass(frozen=True)
class Policy:
    """Each sample draws `layers` of the `groups`. In RandAugment a group is one operation; in AutoAugment, two."""

    groups: tuple[tuple[Candidate, ...], ...]
    layers: int
    weights: tuple[float, ...] | None
    magnitude_std: float
    magnitude_max: float


def parse_policy(text: str) -> Policy | None:
    if text == "none":
        return None
    from timm.data import auto_augment  # Imported late, so that spawned workers need not load timm.

    if text.startswith("rand"):
        parsed = auto_augment.rand_augment_transform(text)
        groups, layers = [[op] for op in parsed.ops], parsed.num_layers
        weights = None if parsed.choice_weights is None else tuple(map(float, parsed.choice_weights))
        if weights and layers > len(weights):
            raise DataError(f"AUG.AUTO_AUGMENT: {text} draws {layers} different operations out of {len(weights)}")
    else:
        groups, layers, weights = auto_augment.auto_augment_transform(text).policy, 1, None
    candidates = tuple(tuple(Candidate(op.name, op.prob, op.magnitude) for op in group) for group in groups)
    return Policy(candidates, layers, weights, groups[0][0].magnitude_std, groups[0][0].magnitude_max or 10)


def draw_ops(policy: Policy, draws: KeyedRng) -> list[Op]:
    ops = []
    weights = list(policy.weights or ())
    for _ in range(policy.layers):
        group = draws.weighted(weights) if weights else draws.below(len(policy.groups))
        if weights:
            weights[group] = 0  # As in timm, a weighted choice is without replacement.
        for name, probability, magnitude in policy.groups[group]:
            if draws.chance(probability):
                std = policy.magnitude_std
                drawn = draws.uniform(0, magnitude) if math.isinf(std) else draws.normal(magnitude, std)
                ops.append(op_at_level(name, min(max(drawn, 0), policy.magnitude_max) / 10, draws))
    return ops


def op_at_level(name: str, level: float, draws: KeyedRng) -> Op:
    """Our equivalent of timm's operation `name` at `level`, which is timm's magnitude divided by 10."""
    signed = level if draws.chance(0.5) else -level
    match name:
        case "AutoContrast" | "Equalize" | "Invert":
            return Op(name.lower())
        case "Rotate":
            return Op("rotate", 30 * signed)
        case "ShearX" | "ShearY":
            return Op(f"shear_{name[-1].lower()}", 0.3 * signed)
        case "TranslateXRel" | "TranslateYRel":
            return Op(f"translate_{name[-4].lower()}", 0.45 * signed)
        case "Posterize":
            return Op("posterize", int(4 * level))
        case "PosterizeIncreasing":
            return Op("posterize", 4 - int(4 * level))
        case "PosterizeOriginal":
            return Op("posterize", 4 + int(4 * level))
        case "Solarize":
            return Op("solarize", min(256, int(256 * level)))
        case "SolarizeIncreasing":
            return Op("solarize", 256 - min(256, int(256 * level)))
        case "SolarizeAdd":
            return Op("solarize_add", min(128, int(110 * level)))
        case "Color" | "Contrast" | "Brightness" | "Sharpness":
            return Op(name.lower(), 0.1 + 1.8 * level)
        case "ColorIncreasing" | "ContrastIncreasing" | "BrightnessIncreasing" | "SharpnessIncreasing":
            return Op(name.removesuffix("Increasing").lower(), max(0.1, 1 + 0.9 * signed))
        case "Desaturate":
            return Op("color", 0.5 - 0.5 * min(level, 1))
        case "GaussianBlur":
            return Op("blur", 0.1 + 1.9 * min(level, 1))
        case "GaussianBlurRand":
            return Op("blur", draws.uniform(0.1, max(0.1, 2 * min(level, 1))))
    raise DataError(f"AUG.AUTO_AUGMENT: this timm version's policy has an operation unknown to vitkiln: {name}")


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


@dataclass(frozen=True)
class Recipe:
    """Together with the data, this decides every view. The defaults augment nothing."""

    seed: int = 0
    reference_size: int = 224  # Padding and blur are given in pixels at this size, and scale with the frame.
    crop: Literal["centre", "whole", "shift", "random"] = "centre"  # `shift` pads and crops, as for CIFAR.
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
    repeats: int = 1
    sampling: str = "uniform"

    def epoch_order(self, dataset: Images) -> EpochOrder:
        showings = expected_showings(dataset, self.sampling)
        return EpochOrder(len(dataset), self.seed, self.mixing is not None, self.repeats, showings)


@dataclass(frozen=True)
class Framing:
    """Three settings depend on the model's input: the small-image rule, the blur, and the crop under `NO_AUG`.

    A logit store records these, so that a student with another input still sees the views that the teacher saw.
    """

    reference_size: int
    keeps_aspect: bool


def config_framing(config: CfgNode) -> Framing:
    keeps_aspect = config.DATA.NAFLEX.ENABLED or config.DATA.ASPECT_BUCKETS or config.AUG.CROP_FOLLOWS_ASPECT
    return Framing(config.DATA.IMG_SIZE, bool(keeps_aspect))


def build_recipe(config: CfgNode, framing: Framing | None = None) -> Recipe:
    framing = framing or config_framing(config)
    aug, seed, size = config.AUG, config.DATA.SEED, framing.reference_size
    if aug.NO_AUG:
        return Recipe(seed, size, crop="whole" if framing.keeps_aspect else "centre", sampling=config.DATA.SAMPLING)
    policy = parse_policy(aug.AUTO_AUGMENT)
    # As in timm, a policy replaces colour jitter, except for DeiT III's `3a`.
    jitters = aug.COLOR_JITTER > 0 and (policy is None or "3a" in aug.AUTO_AUGMENT)
    # One draw per step would make the views depend on the batch size. With a logit store, draw per pair instead.
    per_pair = aug.MIXUP_MODE == "pair2" or (aug.MIXUP_MODE == "batch" and config.DISTILL.TEACHER_LOGITS_PATH)
    mixing = Mixing(
        mixup=aug.MIXUP,
        cutmix=1.0 if aug.CUTMIX_MINMAX else aug.CUTMIX,
        cutmix_minmax=tuple(aug.CUTMIX_MINMAX) if aug.CUTMIX_MINMAX else None,
        probability=aug.MIXUP_PROB,
        switch_probability=aug.MIXUP_SWITCH_PROB,
        mode="pair" if per_pair else aug.MIXUP_MODE,
    )
    return Recipe(
        seed=seed,
        repeats=aug.REPEATS,
        sampling=config.DATA.SAMPLING,
        reference_size=size,
        crop="shift" if size <= SMALL_IMAGE else "random",
        scale=tuple(aug.SCALE),
        ratio=tuple(aug.RATIO),
        follow_aspect=aug.CROP_FOLLOWS_ASPECT,
        hflip=aug.HFLIP,
        vflip=aug.VFLIP,
        policy=policy,
        jitter=aug.COLOR_JITTER if jitters else 0.0,
        jitter_probability=aug.COLOR_JITTER_PROB if jitters else 0.0,
        grayscale_probability=aug.GRAYSCALE_PROB,
        blur_probability=aug.GAUSSIAN_BLUR_PROB,
        mixing=mixing if mixing.probability > 0 and (mixing.mixup > 0 or mixing.cutmix > 0) else None,
        erasing=Erasing(aug.REPROB, aug.REMODE, aug.RECOUNT, aug.REUNIT == "patch") if aug.REPROB > 0 else None,
    )
