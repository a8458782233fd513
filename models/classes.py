"""The classes that a model knows, and its outputs in the order of another class list."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from torch import nn

from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

# The logit of a class that the model does not know. It has no mass at any usual temperature, and unlike -inf it does
# not turn 0 * log 0 into NaN.
ABSENT = -1e4
MIN_COVERAGE = 0.9  # A model must know this share of the data's classes for its head to be used.


class OpenVocabularyModel(nn.Module):
    """A model without a fixed head, which can classify into any classes once it is told their names."""

    def set_classes(self, classes: Sequence[str]) -> None:
        raise NotImplementedError


def as_logits(output: Any, num_classes: int | None) -> torch.Tensor:
    """Return a model's output in float32, after checking that it has one column per class."""
    if isinstance(output, torch.Tensor) and output.ndim == 2 and num_classes in (None, output.shape[1]):
        return output.float()
    got = (
        f"a tensor of shape {list(output.shape)}" if isinstance(output, torch.Tensor) else f"a {type(output).__name__}"
    )
    raise ModelError(
        f"The model must return logits of shape [batch, {num_classes}], but returned {got}. "
        "A MODEL.FACTORY finds the number of classes in config.MODEL.NUM_CLASSES."
    )


def class_rows(known: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Return each wanted class's index among the known ones, or -1."""
    row_of = {name: row for row, name in enumerate(known)}
    return [row_of.get(name, -1) for name in wanted]


def imagenet_classes(count: int, order_22k: str) -> list[str] | None:
    """Return the wnids of the ImageNet release with this many classes, if there is one.

    For 21,841 there are two orders, and `order_22k` chooses. Swin's is the first 21,841 of Google's 21,843.
    """
    subset = order_22k if count == 21841 else infer_imagenet_subset({"num_classes": count})
    return list(ImageNetInfo(subset).label_names()[:count]) if subset else None


def check_coverage(known: Sequence[str], needed: Sequence[str], advice: str = "", may_lack_some: bool = True) -> None:
    """Refuse a model that lacks many of the `needed` classes, and warn if it lacks a few."""
    if missing := sorted(set(needed) - set(known)):
        message = f"The model's {len(known)} classes lack {len(missing)} of the data's: {', '.join(missing[:5])}."
        if not may_lack_some or len(set(needed) & set(known)) < MIN_COVERAGE * len(needed):
            raise ModelError(f"{message} Name the classes as the model does, or fine-tune it first. {advice}".strip())
        log.warning("%s It never predicts them.", message)


class SelectClasses(nn.Module):
    """Wraps a model of the `known` classes so that it answers in the `wanted` ones, matched by name or wnid."""

    rows: torch.Tensor

    def __init__(
        self, model: nn.Module, known: Sequence[str], wanted: Sequence[str], among: Collection[str] | None = None
    ) -> None:
        """If `among` is given, the model is treated as not knowing any other class."""
        super().__init__()
        self.model, self.num_known = model, len(known)
        allowed = set(wanted if among is None else among)
        rows = [row if name in allowed else -1 for name, row in zip(wanted, class_rows(known, wanted), strict=True)]
        device = next((parameter.device for parameter in model.parameters()), None)
        self.register_buffer("rows", torch.tensor(rows, device=device), persistent=False)

    def forward(self, samples: Any) -> torch.Tensor:
        logits = as_logits(self.model(samples), self.num_known)
        rows = self.rows.to(logits.device)  # An ONNX model has no parameters that would tell its device.
        return logits[:, rows].masked_fill(rows < 0, ABSENT)


def in_classes(
    model: nn.Module, known: Sequence[str], wanted: Sequence[str], among: Collection[str] | None = None
) -> nn.Module:
    """Return the model, in `SelectClasses` unless that would change nothing."""
    return model if among is None and list(known) == list(wanted) else SelectClasses(model, known, wanted, among)
