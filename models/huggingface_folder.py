"""A transformers model as a folder that transformers loads, and such a folder's tensors for the run's own model."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .head import head_tensors
from .huggingface import PIL_FILTERS, HuggingFaceModel, as_backbone, import_transformers

Tensors = dict[str, torch.Tensor]


def as_classifier(model: HuggingFaceModel, size: int) -> HuggingFaceModel:
    """transformers' own classifier, from a backbone with our linear head. The caller must check that they agree."""
    if model.is_classifier or not model.num_classes:
        return model
    described = copy.deepcopy(model.network.config)
    described.num_labels = model.num_classes
    network = import_transformers().AutoModelForImageClassification.from_config(described)
    network.base_model.load_state_dict(model.network.state_dict(), strict=False)
    classifier, head = HuggingFaceModel(network, True, size), model.state_dict()
    for name in head_tensors(classifier, model.num_classes):
        # DINOv2's classifier also takes the mean of the patches, after the class token. That gets no weight.
        target, source = classifier.state_dict()[name].zero_(), head[f"head.{name.rpartition('.')[2]}"]
        target[..., : source.shape[-1]] = source
    return classifier.eval()


def for_backbone(tensors: Tensors, model: HuggingFaceModel) -> Tensors:
    """Undoes `as_classifier`, if `model` is a backbone and the tensors are a classifier's."""
    prefix = f"network.{model.network.base_model_prefix}."
    head = [name for name in tensors if name.startswith("network.classifier.")]
    if model.is_classifier or not head:
        return tensors
    body = {name.replace(prefix, "network.", 1): value for name, value in tensors.items() if name not in head}
    ours = {f"head.{name.rpartition('.')[2]}": tensors[name] for name in head}
    if tensors[head[0]].ndim == 2 and ours["head.weight"][:, model.width :].any():
        return tensors
    return body | ours | {"head.weight": ours["head.weight"][:, : model.width]}


def write_folder(
    model: HuggingFaceModel, folder: Path, classes: list[str] | None, problem: str, entry: dict[str, Any]
) -> Callable[[Any], torch.Tensor]:
    """`entry` is ours, with the `preprocessing` in timm's terms. Returns the model as transformers loads it again."""
    transformers, network = import_transformers(), model.network
    if model.num_classes:
        names = classes or [f"LABEL_{label}" for label in range(model.num_classes)]
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: label for label, name in enumerate(names)}
        network.config.problem_type = problem if model.num_classes > 1 or problem == "regression" else None
    network.config.vitkiln, network.config.label_names = entry, classes
    network.save_pretrained(folder)
    transformers.BitImageProcessor(**_processor_arguments(entry["preprocessing"])).save_pretrained(folder)
    return read_folder(folder).eval()


def _processor_arguments(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """BiT's processor has every option that a resize and a centre crop need."""
    size = preprocessing["input_size"][-1]
    resized = math.floor(size / preprocessing["crop_pct"])
    return {
        "size": {"height": resized, "width": resized}
        if preprocessing["crop_mode"] == "squash"
        else {"shortest_edge": resized},
        "crop_size": {"height": size, "width": size},
        "resample": next(number for number, name in PIL_FILTERS.items() if name == preprocessing["interpolation"]),
        "image_mean": (list(preprocessing["mean"]) * 3)[:3],
        "image_std": (list(preprocessing["std"]) * 3)[:3],
    }


def read_folder(folder: Path) -> HuggingFaceModel:
    """Only transformers knows how the names in its files become those of its modules."""
    transformers = import_transformers()
    described = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    is_classifier = any("ForImageClassification" in kind for kind in described.architectures or ())
    auto = transformers.AutoModelForImageClassification if is_classifier else transformers.AutoModel
    network = auto.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
    size = described.vitkiln["preprocessing"]["input_size"][-1]
    return HuggingFaceModel(network if is_classifier else as_backbone(network), is_classifier, size)
