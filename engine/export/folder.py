"""An export as a folder: timm's, transformers', or plain tensors for the code that built the model."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from timm.models import save_for_hf

from vitkiln.data.build import Preprocessing
from vitkiln.data.labels.class_names import readable
from vitkiln.data.shapes import Patches
from vitkiln.engine.export.description import Reloaded, in_timms_terms, list_buckets, vitkiln_section
from vitkiln.engine.inference.load import TrainedModel, load_weights
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.models.heads import fold_units, units_of, use_units
from vitkiln.models.huggingface import HuggingFaceModel, as_classifier, load_huggingface
from vitkiln.models.published import PIL_FILTERS
from vitkiln.models.spec import ModelSpec
from vitkiln.models.weights.read import read_weights
from vitkiln.utils.log import log

FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
# What timm says of the weights that it publishes for an architecture.
_OF_PUBLISHED_WEIGHTS = ("tag", "license", "description", "origin_url", "paper_name", "paper_ids", "notes")
TOLERANCE = 1e-3  # Of the difference between exported and original logits, relative to the largest logit plus one.


def write_folder(trained: TrainedModel, folder: Path, gap_of: Callable[[Reloaded], float]) -> float:
    """Write the model for its own library, if that can rebuild it. Return the `gap_of` what its consumer loads."""
    spec, model = trained.spec, trained.model
    if isinstance(model, HuggingFaceModel):
        with suppress(Exception):  # transformers may have no classifier, or one that pools otherwise than our head.
            if (gap := gap_of(_write_for_transformers(trained, model, spec, folder))) <= TOLERANCE:
                _write_processor(model.network, spec.preprocessing, folder)
                return gap
        log.warning(
            "transformers has no classifier that equals this backbone with its head, so it cannot load this folder. "
            "Load it with vitkiln and the run's config, or export to ONNX."
        )
    elif hasattr(model, "pretrained_cfg"):
        if spec.type != "factory":
            return gap_of(_write_for_timm(trained, spec, folder))
        with suppress(Exception):  # A factory may have changed timm's model in any way.
            if (gap := gap_of(_write_for_timm(trained, spec, folder))) <= TOLERANCE:
                return gap
    for path in folder.iterdir():
        path.unlink()
    return gap_of(_write_state_dict(trained, spec, folder))


def _write_for_timm(trained: TrainedModel, spec: ModelSpec, folder: Path) -> Reloaded:
    model, described = _with_description(trained, spec)
    described["vitkiln"].pop("factory", None)  # timm can rebuild it without.
    if not (spec.is_published and trained.origin == spec.name):
        described["pretrained_cfg"] = dict.fromkeys(_OF_PUBLISHED_WEIGHTS)
    transform = in_timms_terms(spec.preprocessing)
    if needs := _beyond_timms_transform(spec.preprocessing):
        # timm makes up whatever is left out. Only a filter that it lacks stops it, with an error that shows this name.
        described["vitkiln"]["resize_filter"] = transform["interpolation"]
        transform["interpolation"] = f"none, because timm's transform does not give what this model takes: {needs}"
        log.info(f"timm loads this model, but offers no transform for it. It takes {needs}.")
    save_for_hf(model, str(folder), described, safe_serialization=True, data_config=transform)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _beyond_timms_transform(preprocessing: Preprocessing) -> str:
    """Return what the model takes, or nothing if timm's evaluation transform gives it."""
    if isinstance(preprocessing.shape, Patches):
        return "NaFlex patches"
    if len(preprocessing.shapes) > 1:
        return f"each image resized to the nearest of the aspect buckets {list_buckets(preprocessing)}"
    return f"images without a border of {preprocessing.crop.border} pixels" if preprocessing.crop.border else ""


def _write_for_transformers(trained: TrainedModel, model: HuggingFaceModel, spec: ModelSpec, folder: Path) -> Reloaded:
    classifier = as_classifier(model, spec.preprocessing.size)
    if units := units_of(model):
        use_units(classifier, *units)
    folded, notes = fold_units(classifier, spec.example(3))
    network: Any = folded.network
    if outputs := model.num_classes:
        names = trained.classes or [f"LABEL_{label}" for label in range(outputs)]
        problem = build_supervised_task(trained.config).problem_type
        network.config.id2label = dict(enumerate(names))
        network.config.label2id = {name: label for label, name in enumerate(names)}
        network.config.problem_type = problem if outputs > 1 or problem == "regression" else None
    network.config.label_names = trained.classes
    network.config.vitkiln = vitkiln_section(trained) | notes | {"preprocessing": in_timms_terms(spec.preprocessing)}
    network.save_pretrained(folder)
    return load_huggingface(str(folder), spec.preprocessing.size).eval()


def _write_processor(network: Any, preprocessing: Preprocessing, folder: Path) -> None:
    """Write the transform as BiT's image processor, which has every option that a resize and a centre crop need."""
    import transformers

    described, size, crop = in_timms_terms(preprocessing), preprocessing.size, preprocessing.crop
    if crop.mode == "border" or crop.border or len(described["mean"]) == 1:
        log.warning("The folder has no image processor, since none pads, trims a border or turns images grey.")
    else:
        resized = math.floor(size / crop.pct)
        transformers.BitImageProcessor(
            size={"height": resized, "width": resized} if crop.mode == "squash" else {"shortest_edge": resized},
            crop_size={"height": size, "width": size},
            resample=next(number for number, name in PIL_FILTERS.items() if name == described["interpolation"]),
            image_mean=list(described["mean"]),
            image_std=list(described["std"]),
        ).save_pretrained(folder)
    try:
        network(pixel_values=torch.zeros(1, getattr(network.config, "num_channels", 3), size, size))
    except (ValueError, RuntimeError):
        log.warning(f"{size} pixels is not this model's own size. Call it with interpolate_pos_encoding=True.")


def _write_state_dict(trained: TrainedModel, spec: ModelSpec, folder: Path) -> Reloaded:
    model, described = _with_description(trained, spec)
    # safetensors refuses tied or strided tensors, so each gets a copy of its own.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    save_file(tensors, folder / "model.safetensors")
    described = {
        "model_type": "vitkiln",  # Without a type, transformers would take this for timm's, and build a random ResNet.
        "num_classes": trained.num_outputs,
        "pretrained_cfg": in_timms_terms(spec.preprocessing),
        **described,
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    reloaded = load_weights(spec, replace(read_weights(str(folder)), origin="the export"), trained.config.SEED).model
    reloaded.eval()  # A user's module may not return itself.
    return reloaded


def _with_description(trained: TrainedModel, spec: ModelSpec) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Return the model as it is to be saved, and the entries of config.json that name its classes and its run."""
    model, notes = fold_units(trained.model, spec.example(3, spec.preprocessing.shapes[0]))
    described: dict[str, Any] = {}
    if names := trained.classes:  # Made-up names would keep MODEL.CLASS_LIST from giving the real ones.
        described = {"label_names": names, "label_descriptions": {name: readable(name) for name in names}}
    return model, described | {"vitkiln": vitkiln_section(trained) | notes}
