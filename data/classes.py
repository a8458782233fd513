"""The class list of a data set."""

from collections.abc import Sequence
from functools import cache


@cache
def imagenet_wnids(subset: str = "imagenet-1k") -> tuple[str, ...]:
    from timm.data import ImageNetInfo  # Here, so that spawned workers need not import timm.

    return tuple(ImageNetInfo(subset).label_names())


def class_list(found: Sequence[str], dataset: str) -> list[str]:
    """ImageNet-1k's standard list if `dataset` is imagenet and all that was found is on it; else what was found."""
    if dataset == "imagenet" and set(found) <= set(imagenet_wnids()):
        return list(imagenet_wnids())
    return list(found)
