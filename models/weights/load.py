"""Loading weights into a model, with `MODEL.CLASS_LIST` for a head without names, and logging each tensor's fate."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import saved_values
from vitkiln.data.sources.entries import canonical
from vitkiln.data.sources.labels import read_class_names
from vitkiln.data.store.outputs import learns_classes
from vitkiln.models.classes import class_rows, imagenet_classes
from vitkiln.models.factory import is_timms
from vitkiln.models.head import head_tensors
from vitkiln.models.weights.convert import resize_to_fit, to_timm_names
from vitkiln.models.weights.read import Weights
from vitkiln.utils.errors import DataError, ModelError
from vitkiln.utils.log import log

MIN_MATCH = 0.5  # For fine-tuning, this share of the model's tensors and of its parameters must be in the file.


def with_class_list(weights: Weights, config: CfgNode) -> Weights:
    # A checkpoint names its classes, and its run's config may still name the list of the pretrained weights.
    if "plan" in weights.contents and weights.classes:
        began_with = saved_values(weights.contents.get("config")).get("MODEL.CLASS_LIST", "")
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


def has_known_order(classes: Sequence[str], config: CfgNode) -> bool:
    """Whether a head without names, and with as many outputs as there are `classes`, must have them in that order.

    Every program puts the numbers up to 9 in one order, and Swin and TinyViT sort their class folders by name.
    """
    is_numbered = list(classes) == list(map(str, range(len(classes))))
    is_from_folders = config.MODEL.TYPE in ("swin", "swinv2", "tiny_vit") and not config.MODEL.FACTORY
    return len(classes) == 1 or (sorted(classes) == list(classes) and (is_numbered or is_from_folders))


def unknown_order(origin: str, classes: Sequence[str]) -> str:
    as_text = sorted(classes)
    first = next((row for row, name in enumerate(classes) if name != as_text[row]), 0)
    ours, theirs = (", ".join(order[max(0, first - 2) : first + 3]) for order in (classes, as_text))
    other = f", where torchvision's ImageFolder would have {theirs}" if ours != theirs else ""
    return (
        f"{origin} does not name its {len(classes)} classes, so their order is unknown. The data's order has {ours}"
        f"{other}. List them in a file in the order of its head, one on each line, and set MODEL.CLASS_LIST in that "
        "model's config."
    )


def load_for_fine_tuning(
    model: nn.Module,
    weights: Weights,
    config: CfgNode,
    classes: Sequence[str] | None,
    *,
    frozen: bool = False,
    needs_head: bool = False,
) -> None:
    """Loads what fits. The head is kept, matched to `classes` by name, or started afresh.

    A `frozen` model could never learn the tensors that the file lacks, so that is refused.
    """
    weights = replace(weights, tensors=to_timm_names(weights.tensors, model))
    head = head_tensors(model, config.MODEL.NUM_CLASSES)
    _load_body(model, weights, head, may_lack=not frozen, may_leave_out=True)
    load_head(model, weights, config, classes, needs_head)
    check_finite(model, weights.origin)
    if weights.classes and classes and list(classes) != weights.classes and not is_timms(model):
        _warn_of_other_class_tensors(model, weights, config.MODEL.NUM_CLASSES)


def check_finite(model: nn.Module, origin: str) -> None:
    """Such a model would still name a class for every image. A buffer may hold infinity on purpose, as masks do."""
    broken = [name for name, parameter in model.named_parameters() if not parameter.isfinite().all()]
    broken += [name for name, buffer in model.named_buffers() if buffer.isnan().any()]
    if broken:
        raise ModelError(f"The weights in {origin} are not finite, first in {broken[0]}. Use an earlier checkpoint.")


def _warn_of_other_class_tensors(model: nn.Module, weights: Weights, num_classes: int) -> None:
    """In a user's model, the head may be a bare parameter, or there may be a second one."""
    head, state = head_tensors(model, num_classes), model.state_dict()
    others = [
        name
        for name, value in weights.tensors.items()
        if name in state and name not in head and value.shape == state[name].shape and num_classes in value.shape
    ]
    if others:
        log.warning(
            f"Only {_first_few(head)} counted as the head. If {_first_few(others)} have an entry per class too, they "
            f"are still in the class order of {weights.origin}."
        )


def load_whole(model: nn.Module, weights: Weights) -> None:
    """Every tensor of the model must be in the file, and the reverse."""
    _load_body(model, weights, head=[])


def load_as_trained(model: Any, weights: Weights, config: CfgNode) -> int:
    """For inference: everything must fit, and a timm model gets the file's head.

    Returns the number of its outputs, or 0 if the file has no head.
    """
    weights = replace(weights, tensors=to_timm_names(weights.tensors, model))
    num_classes: int = config.MODEL.NUM_CLASSES
    head = head_tensors(model, num_classes)
    is_headless = any(name not in weights.tensors for name in head)
    if not is_headless and (config.MODEL.FACTORY or not hasattr(model, "reset_classifier")):
        load_whole(model, weights)
        return num_classes
    _load_body(model, weights, head)
    if is_headless or not head:
        return 0
    check_class_count(weights, outputs := len(weights.tensors[head[0]]))
    if outputs != num_classes:
        model.reset_classifier(outputs)
    model.load_state_dict({name: weights.tensors[name] for name in head}, strict=False)
    return outputs


def load_head(
    model: nn.Module, weights: Weights, config: CfgNode, classes: Sequence[str] | None, is_needed: bool = False
) -> None:
    """A head whose order is unknown is learned again, unless it `is_needed` to go on with a run."""
    num_classes, order = config.MODEL.NUM_CLASSES, config.MODEL.CLASS_ORDER_22K
    head, state, tensors = head_tensors(model, num_classes), model.state_dict(), weights.tensors
    if not head:
        log.info("No layer of this model looks like a head: tensors were loaded wherever their shapes fit")
        return
    if weights.embedding_width or any(
        name not in tensors or tensors[name].shape[1:] != state[name].shape[1:] for name in head
    ):
        log.info("%s has no head that fits: the head starts afresh", weights.origin)
        start_new_head(model, config, classes)
        return
    outputs = len(tensors[head[0]])
    check_class_count(weights, outputs)
    known = weights.classes or imagenet_classes(outputs, order)
    if known and classes and not set(known).isdisjoint(classes):
        rows = torch.tensor(class_rows(known, classes))
        for name in head:
            picked = tensors[name].float()[rows]
            # A class that the head lacks starts from the mean of the others, as in TinyViT.
            picked[rows < 0] = picked[rows >= 0].mean(0)
            state[name].copy_(picked)
        assumed = f" (taken to be {order}'s)" if outputs == 21841 and not weights.classes else ""
        log.info(
            f"Head: {(rows >= 0).sum()} of the data's {len(rows)} classes found by name among its {outputs}{assumed}"
        )
    elif outputs == num_classes and classes and not known and not has_known_order(classes, config):
        if is_needed:
            raise ModelError(unknown_order(weights.origin, classes))
        log.warning(f"The head starts afresh. To keep it: {unknown_order(weights.origin, classes)}")
        start_new_head(model, config, classes)
    elif outputs == num_classes and not (known and classes):
        model.load_state_dict({name: tensors[name] for name in head}, strict=False)
        log.info("Head: kept, since it has the data's %d classes", outputs)
    else:
        log.info("Head: its %d classes are not the data's %d, so it starts afresh", outputs, num_classes)
        start_new_head(model, config, classes)


def start_new_head(model: nn.Module, config: CfgNode, classes: Sequence[str] | None) -> None:
    """A head that is to be fitted becomes zeros too, which tells the trainer that it is new."""
    is_projection = (classes is not None and not classes) or not learns_classes(config)
    if config.MODEL.HEAD_INIT != "random" and not is_projection:
        state = model.state_dict()
        for name in head_tensors(model, config.MODEL.NUM_CLASSES):
            state[name].zero_()


def _load_body(
    model: nn.Module, weights: Weights, head: Collection[str], may_lack: bool = False, may_leave_out: bool = False
) -> None:
    """Loads everything but the `head`. Position tables and the first convolution may be resized to fit."""
    tensors, state = weights.tensors, model.state_dict()
    body = {name: value for name, value in state.items() if name not in head and isinstance(value, torch.Tensor)}
    as_they_are, resized = {}, {}
    for name in (name for name in body if name in tensors):
        if tensors[name].shape == body[name].shape:
            as_they_are[name] = tensors[name]
        elif (value := resize_to_fit(name, tensors[name], body[name], model)) is not None:
            resized[name] = value
    loaded = as_they_are | resized
    needed = [name for name in body if not name.endswith("num_batches_tracked")]
    missing = [name for name in needed if name not in loaded]
    unused = [name for name in tensors if name not in loaded and name not in head]

    missing_size, size = (sum(body[name].numel() for name in names) for names in (missing, needed))
    too_little = len(missing) > (1 - MIN_MATCH) * len(needed) or missing_size > (1 - MIN_MATCH) * size
    if too_little or (missing and not may_lack) or (unused and not may_leave_out):
        raise ModelError(
            f"{weights.origin} holds another model: {len(needed) - len(missing)} of this one's {len(needed)} tensors "
            f"match. Not found or of another shape: {_first_few(missing)}. "
            f"Only in the file: {_first_few([name for name in unused if name not in state])}. "
            "Check MODEL.TYPE and its sizes, or MODEL.FACTORY and MODEL.NUM_CLASSES."
        )
    extra_state = {name: value for name, value in weights.extra_state.items() if name in state}
    model.load_state_dict(loaded | extra_state, strict=False)

    log.info("Loaded %d of %d tensors from %s", len(loaded), len(body), weights.origin)
    if resized:
        changes = [f"{name} {list(tensors[name].shape)} -> {list(body[name].shape)}" for name in resized]
        log.info("Resized %s", _first_few(changes))
    if missing:
        log.warning("Left at their initial values: %s", _first_few(missing))
    if unused:
        log.warning("Left out of the file's tensors: %s", _first_few(unused))


def _first_few(names: list[str]) -> str:
    return (", ".join(names[:4]) or "none") + (f" and {len(names) - 4} more" if len(names) > 4 else "")
