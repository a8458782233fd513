"""`MODEL.CLASS_LIST`: the classes of a head whose weights do not name them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from yacs.config import CfgNode

from vitkiln.config import config_values
from vitkiln.data.sources.class_names import read_class_names
from vitkiln.data.sources.entries import canonical
from vitkiln.utils.errors import DataError, ModelError
from vitkiln.utils.log import log

from .read import Weights


def with_class_list(weights: Weights, config: CfgNode) -> Weights:
    # A checkpoint names its classes, and its run's config may still name the list of the pretrained weights.
    if "plan" in weights.contents and weights.classes:
        began_with = config_values(str(weights.contents.get("config"))).get("MODEL.CLASS_LIST", "")
        if began_with == config.MODEL.CLASS_LIST:
            return weights
    return replace(weights, classes=named_or_listed(weights.classes, weights.origin, config))


def named_or_listed(named: list[str] | None, origin: str, config: CfgNode) -> list[str] | None:
    """The classes that the weights name, else those in `MODEL.CLASS_LIST`."""
    if not config.MODEL.CLASS_LIST:
        return named
    listed = read_class_list(Path(config.MODEL.CLASS_LIST))
    if named and list(named) != listed:
        log.warning(f"{origin} names its own classes, so the others in MODEL.CLASS_LIST are not used.")
    return named or listed


def read_class_list(path: Path) -> list[str]:
    try:
        names = read_class_names(path, "MODEL.CLASS_LIST", complete=True).values()
    except DataError as error:
        raise ModelError(str(error)) from None
    # ImageNet's own list describes each wnid after it.
    return [wnid[0] if (wnid := re.match(r"n\d{8}\b", name)) else canonical(name) for name in names]


def check_class_count(weights: Weights, outputs: int) -> None:
    if weights.classes and len(weights.classes) != outputs:
        raise ModelError(
            f"The head in {weights.origin} has {outputs} outputs, but its class list has {len(weights.classes)}."
        )


def warn_of_unnamed_classes(classes: Sequence[str]) -> None:
    """For a head that is assumed to have the data's classes in the data's order."""
    message = "The weights do not name their classes: taking them to be the data's, in its order."
    as_text = sorted(classes)
    if as_text != list(classes):
        first = next(row for row, name in enumerate(classes) if name != as_text[row])
        ours, theirs = (", ".join(order[max(0, first - 2) : first + 3]) for order in (classes, as_text))
        message += f" That order has {ours}, where torchvision's ImageFolder would have {theirs}."
    log.warning(
        f"{message} If the head has another order, list its classes in a file, and set MODEL.CLASS_LIST "
        "in that model's config."
    )
