"""The weights of resampling, as torch operations that run on any device and can be traced."""

import torch

PILLOW_CUBIC, TORCH_CUBIC = -0.5, -0.75  # The constant in Keys' cubic. torch takes Pillow's when it antialiases.


def filter_weights(distances: torch.Tensor, interpolation: str, a: float = PILLOW_CUBIC) -> torch.Tensor:
    """Return the weight of a source at each distance, which is from 0 to 2."""
    if interpolation != "bicubic":
        return (1 - distances).relu()
    x = distances
    return (x - 1) * torch.where(x < 1, ((a + 2) * x - 1) * x - 1, a * (x - 2).square())


def resize_weights(
    sources: torch.Tensor, old: torch.Tensor | int, targets: torch.Tensor, new: torch.Tensor, interpolation: str
) -> torch.Tensor:
    """Return what each target takes from each source, along the last axis, in an antialiased resize as Pillow's.

    They are places along a side of `old` pixels that becomes one of `new`. Sources outside it get no weight.
    """
    # The distances between centres are found in integers, so that a runtime may compute the rest in 16 bits.
    unit = 2 * new.clamp(min=old)
    distances = ((2 * sources + 1) * new - (2 * targets + 1) * old).abs()
    weights = filter_weights(torch.minimum(distances, 2 * unit).float() / unit.float(), interpolation)
    weights = weights * ((sources >= 0) & (sources < old)).float()
    return weights / weights.sum(-1, keepdim=True)
