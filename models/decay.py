"""The parameters that a model exempts from weight decay."""

from torch import nn


def exempt_from_decay(model: nn.Module) -> set[str]:
    """Names and `*patterns*`, from both of the methods that timm's models may have."""
    words: set[str] = getattr(model, "no_weight_decay_keywords", set)()
    return {*getattr(model, "no_weight_decay", set)(), *(f"*{word}*" for word in words)}
