"""RandAugment and AutoAugment. timm parses a policy, and our keyed draws apply it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng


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
    """Return the policy that a value of `AUG.AUTO_AUGMENT` names."""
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


def draw_policy_ops(policy: Policy, draws: KeyedRng) -> list[Op]:
    """Draw one sample's operations, with timm's distribution."""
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
    """Return our equivalent of timm's operation `name` at `level`, which is timm's magnitude divided by 10."""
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
