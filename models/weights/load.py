"""Loading weights into a model: its body, its head by the names of the classes, and a log of each tensor's fate."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from vitkiln.models.classes import class_rows, imagenet_classes
from vitkiln.models.heads import head_tensors
from vitkiln.models.published import timm_classes
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import is_timms
from vitkiln.models.weights.convert import convert_names, resize_to_fit
from vitkiln.models.weights.read import Weights, read_weights
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import log

MIN_MATCH = 0.5  # For fine-tuning, this share of the model's tensors and of its parameters must be in the file.


def load_pretrained(
    model: nn.Module,
    weights: Weights,
    spec: ModelSpec,
    classes: Sequence[str] | None,
    *,
    frozen: bool = False,
    needs_head: bool = False,
) -> None:
    """Load what fits, to train on. The head is kept, matched to `classes` by name, or started afresh.

    A `frozen` model could never learn the tensors that the file lacks, so that is refused.
    """
    weights = replace(weights.with_class_list(spec.class_list), tensors=convert_names(weights.tensors, model))
    head = head_tensors(model, spec.num_outputs)
    _load_body(model, weights, head, may_lack=not frozen, may_leave_out=True)
    load_head(model, weights, spec, classes, needs_head)
    _check_finite(model, weights.origin)
    if not weights.classes or not classes or list(classes) == weights.classes or is_timms(model):
        return
    # In a user's model, the head may be a bare parameter, or there may be a second one.
    shapes = {name: getattr(value, "shape", None) for name, value in model.state_dict().items() if name not in head}
    loaded = [name for name, value in weights.tensors.items() if value.shape == shapes.get(name)]
    if others := [name for name in loaded if spec.num_outputs in weights.tensors[name].shape]:
        log.warning(
            f"Only {_first_few(head)} counted as the head. If {_first_few(others)} have an entry per class too, they "
            f"are still in the class order of {weights.origin}."
        )


def load_whole(model: nn.Module, weights: Weights) -> None:
    """Load every tensor of the model. The file must have those, and no others."""
    _load_body(model, weights, head=[])


def load_as_trained(model: Any, weights: Weights, spec: ModelSpec) -> int:
    """Load the whole model for inference, with the file's head. Return its number of outputs, or 0 without a head."""
    weights = replace(weights, tensors=convert_names(weights.tensors, model))
    head, outputs = head_tensors(model, spec.num_outputs), spec.num_outputs
    is_headless = any(name not in weights.tensors for name in head)
    if not is_headless and (spec.type == "factory" or not hasattr(model, "reset_classifier")):
        load_whole(model, weights)
    else:
        _load_body(model, weights, head)
        outputs = 0 if is_headless or not head else len(weights.tensors[head[0]])
        if outputs not in (0, spec.num_outputs):
            model.reset_classifier(outputs)
        if outputs:
            model.load_state_dict({name: weights.tensors[name] for name in head}, strict=False)
    _check_finite(model, weights.origin)
    return outputs


def _check_finite(model: nn.Module, origin: str) -> None:
    """Refuse a model with a NaN, which would still name a class for every image. A mask may hold infinity."""
    broken = [name for name, parameter in model.named_parameters() if not parameter.isfinite().all()]
    broken += [name for name, buffer in model.named_buffers() if buffer.isnan().any()]
    if broken:
        raise ModelError(f"The weights in {origin} are not finite, first in {broken[0]}. Use an earlier checkpoint.")


def classes_of_head(weights: Weights, outputs: int, spec: ModelSpec) -> list[str] | None:
    """Return the classes that the weights name, else those of the ImageNet release that has as many as the head."""
    if weights.classes and len(weights.classes) != outputs:
        raise ModelError(
            f"The head in {weights.origin} has {outputs} outputs, but its class list has {len(weights.classes)}."
        )
    return weights.classes or imagenet_classes(outputs, spec.class_order_22k)


def load_head(
    model: nn.Module, weights: Weights, spec: ModelSpec, classes: Sequence[str] | None, is_needed: bool = False
) -> None:
    """Take the rows of the file's head for the data's `classes`, or else start a new head.

    A head whose order is unknown is refused if it `is_needed` to go on with a run.
    """
    head, state, tensors = head_tensors(model, spec.num_outputs), model.state_dict(), weights.tensors
    if not head:
        log.info("No layer of this model looks like a head: tensors were loaded wherever their shapes fit")
        return
    fits = all(name in tensors and tensors[name].shape[1:] == state[name].shape[1:] for name in head)
    if weights.embedding_width or not fits:
        log.info(f"{weights.origin} has no head that fits: the head starts afresh")
        start_new_head(model, spec, classes)
        return
    outputs = len(tensors[head[0]])
    known = classes_of_head(weights, outputs, spec)
    if known and classes and not set(known).isdisjoint(classes):
        rows = torch.tensor(class_rows(known, classes))
        for name in head:
            picked = tensors[name].float()[rows]
            # A class that the head lacks starts from the mean of the others, as in TinyViT.
            picked[rows < 0] = picked[rows >= 0].mean(0)
            state[name].copy_(picked)
        assumed = f" (taken to be {spec.class_order_22k}'s)" if outputs == 21841 and not weights.classes else ""
        log.info(
            f"Head: {(rows >= 0).sum()} of the data's {len(rows)} classes found by name among its {outputs}{assumed}"
        )
    elif outputs != spec.num_outputs or (known and classes):
        log.info(f"Head: its {outputs} classes are not the data's {spec.num_outputs}, so it starts afresh")
        start_new_head(model, spec, classes)
    elif classes and (problem := unknown_order(weights.origin, classes, spec)):
        if is_needed:
            raise ModelError(problem)
        log.warning(f"The head starts afresh. To keep it: {problem}")
        start_new_head(model, spec, classes)
    else:
        model.load_state_dict({name: tensors[name] for name in head}, strict=False)
        log.info(f"Head: kept, since it has the data's {outputs} classes")


def match_timms_head(model: Any, spec: ModelSpec, classes: Sequence[str] | None) -> None:
    """Apply the rule of `load_head` to a model that timm has loaded. timm keeps any head of the right width."""
    described = getattr(model, "pretrained_cfg", {})
    outputs = described.get("num_classes", 0)
    named = Weights(spec.name, {}, timm_classes(described)).with_class_list(spec.class_list if classes else "").classes
    known = named or imagenet_classes(outputs, spec.class_order_22k)
    if known and classes and not set(known).isdisjoint(classes):
        if list(known) != list(classes):
            load_head(model, replace(read_weights(spec.name), classes=named), spec, classes)
    elif outputs != spec.num_outputs:
        start_new_head(model, spec, classes)
    elif classes and (known or (problem := unknown_order(spec.name, classes, spec))):
        if not known:
            log.warning(f"The head starts afresh. To keep it: {problem}")
        model.reset_classifier(outputs)
        start_new_head(model, spec, classes)


def start_new_head(model: nn.Module, spec: ModelSpec, classes: Sequence[str] | None) -> None:
    """Zero the head if `MODEL.HEAD_INIT` asks for that. With `classes` empty it is a projection, and stays random."""
    if spec.zeroes_new_head and (classes or classes is None):
        state = model.state_dict()
        for name in head_tensors(model, spec.num_outputs):
            state[name].zero_()


def unknown_order(origin: str, classes: Sequence[str], spec: ModelSpec) -> str:
    """Return why a head without names cannot be taken to have `classes` in that order, or nothing if it can.

    Every program puts the numbers up to 9 in one order, and Swin and TinyViT sort their class folders by name.
    """
    as_text = sorted(classes)
    is_numbered = list(classes) == list(map(str, range(len(classes))))
    is_from_folders = spec.type in ("swin", "swinv2", "tiny_vit")
    if len(classes) == 1 or (as_text == list(classes) and (is_numbered or is_from_folders)):
        return ""
    first = next((row for row, name in enumerate(classes) if name != as_text[row]), 0)
    ours, theirs = (", ".join(order[max(0, first - 2) : first + 3]) for order in (classes, as_text))
    other = f", where torchvision's ImageFolder would have {theirs}" if ours != theirs else ""
    return (
        f"{origin} does not name its {len(classes)} classes, so their order is unknown. The data's order has {ours}"
        f"{other}. List them in a file in the order of its head, one on each line, and set MODEL.CLASS_LIST in that "
        "model's config."
    )


def _load_body(
    model: nn.Module, weights: Weights, head: Collection[str], may_lack: bool = False, may_leave_out: bool = False
) -> None:
    """Load everything but the `head`. Position tables and the first convolution may be resized to fit."""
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
