"""An export as a folder: timm's, transformers', or plain tensors for the code that built the model."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from timm.models import save_for_hf

from vitkiln.data.build import build_eval_crop, eval_shapes, eval_size
from vitkiln.data.labels.class_names import readable
from vitkiln.data.loading.batch import Samples
from vitkiln.data.shapes import frame_size
from vitkiln.engine.export.description import Reloaded, describe_preprocessing, our_entry
from vitkiln.engine.inference.load import TrainedModel, from_weights
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.models import huggingface
from vitkiln.models.huggingface import HuggingFaceModel, as_classifier
from vitkiln.models.units import MEAN, STD, use_units, with_units_in_head
from vitkiln.models.weights.names import published_name
from vitkiln.models.weights.read import read_weights
from vitkiln.utils.log import log

FILES = ("config.json", "model.safetensors", "preprocessor_config.json")
# What timm says of the weights that it publishes for an architecture.
_OF_PUBLISHED_WEIGHTS = ("tag", "license", "description", "origin_url", "paper_name", "paper_ids", "notes")
TOLERANCE = 1e-3  # Of the difference between exported and original logits, relative to the largest logit plus one.


def write_folder(trained: TrainedModel, folder: Path, samples: Samples, gap_of: Callable[[Reloaded], float]) -> float:
    """Returns the `gap_of` the model as its consumer loads it."""
    gap = _write_for_its_library(trained, folder, samples, gap_of)
    if gap is None:
        for path in folder.iterdir():
            path.unlink()
        gap = gap_of(_write_state_dict(trained, folder, samples))
    return gap


def _write_for_its_library(
    trained: TrainedModel, folder: Path, samples: Samples, gap_of: Callable[[Reloaded], float]
) -> float | None:
    """None if only the code that built the model can rebuild it."""
    is_timms, is_transformers = hasattr(trained.model, "pretrained_cfg"), isinstance(trained.model, HuggingFaceModel)
    if is_timms and not trained.config.MODEL.FACTORY:
        return gap_of(_write_for_timm(trained, folder, samples))
    # A factory may have changed timm's model in any way, and transformers' classifier may pool otherwise than our head.
    with suppress(Exception):
        write = _write_for_transformers if is_transformers else _write_for_timm
        if (is_timms or is_transformers) and (gap := gap_of(write(trained, folder, samples))) <= TOLERANCE:
            if is_transformers:
                _check_transformers_input(trained, folder)
            return gap
    if is_transformers:
        log.warning(
            "transformers has no classifier that equals this backbone with its head, so it cannot load this folder. "
            "Load it with vitkiln and the run's config, or export to ONNX."
        )
    return None


def _write_for_timm(trained: TrainedModel, folder: Path, samples: Samples) -> Reloaded:
    model, notes = with_units_in_head(trained.model, samples)
    described = _description(trained, notes)
    described["vitkiln"].pop("factory", None)  # timm can rebuild it without.
    preprocessing = describe_preprocessing(trained.config)
    if trained.origin != published_name(trained.config):
        described["pretrained_cfg"] = dict.fromkeys(_OF_PUBLISHED_WEIGHTS)
    if needs := _beyond_timms_transform(trained):
        # timm makes up whatever is left out. Only a filter that it lacks stops it, with an error that shows this name.
        described["vitkiln"]["resize_filter"] = preprocessing["interpolation"]
        preprocessing["interpolation"] = f"none, because timm's transform does not give what this model takes: {needs}"
        log.info(f"timm loads this model, but offers no transform for it. It takes {needs}.")
    save_for_hf(model, str(folder), described, safe_serialization=True, data_config=preprocessing)
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _beyond_timms_transform(trained: TrainedModel) -> str:
    """What the model takes, unless timm's evaluation transform gives it."""
    config, shapes = trained.config, eval_shapes(trained.config)
    if config.DATA.NAFLEX.ENABLED:
        return "NaFlex patches"
    if len(shapes) > 1:
        sizes = ", ".join("{}x{}".format(*frame_size(shape, 1)) for shape in shapes)
        return f"each image resized to the nearest of the aspect buckets {sizes} (height x width)"
    return f"images without a border of {config.TEST.CROP_BORDER} pixels" if config.TEST.CROP_BORDER else ""


def _write_for_transformers(trained: TrainedModel, folder: Path, samples: Samples) -> Reloaded:
    config = trained.config
    assert isinstance(trained.model, HuggingFaceModel)
    classifier = as_classifier(trained.model, eval_size(config))
    if classifier is not trained.model and getattr(trained.model, STD, None) is not None:
        use_units(classifier, getattr(trained.model, MEAN), getattr(trained.model, STD))
    model, notes = with_units_in_head(classifier, samples)
    assert isinstance(model, HuggingFaceModel)
    entry = our_entry(trained) | notes | {"preprocessing": describe_preprocessing(config)}
    return huggingface.write_folder(model, folder, trained.classes, build_supervised_task(config).problem_type, entry)


def _check_transformers_input(trained: TrainedModel, folder: Path) -> None:
    config, model = trained.config, trained.model
    assert isinstance(model, HuggingFaceModel)
    crop, size = build_eval_crop(config), eval_size(config)
    if crop.mode == "border" or crop.border or config.DATA.IN_CHANS == 1:
        (folder / "preprocessor_config.json").unlink()
        log.warning("The folder has no image processor, since none pads, trims a border or turns images grey.")
    try:
        model.network(pixel_values=torch.zeros(1, getattr(model.network.config, "num_channels", 3), size, size))
    except (ValueError, RuntimeError):
        log.warning(f"{size} pixels is not this model's own size. Call it with interpolate_pos_encoding=True.")


def _write_state_dict(trained: TrainedModel, folder: Path, samples: Samples) -> Reloaded:
    model, notes = with_units_in_head(trained.model, samples)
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
        "pretrained_cfg": describe_preprocessing(trained.config),
        **_description(trained, notes),
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    reloaded = from_weights(trained.config, replace(read_weights(str(folder)), origin="the export")).model
    reloaded.eval()  # A user's module may not return itself.
    return reloaded


def _description(trained: TrainedModel, notes: dict[str, Any]) -> dict[str, Any]:
    ours = {"vitkiln": our_entry(trained) | notes}
    if not (names := trained.classes):  # Made-up names would keep MODEL.CLASS_LIST from giving the real ones.
        return ours
    return {"label_names": names, "label_descriptions": {name: readable(name) for name in names}, **ours}
