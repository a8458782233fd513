"""What every export says of its classes and preprocessing."""

from collections.abc import Callable
from typing import Any

import torch

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.build import Preprocessing
from vitkiln.data.inspection import DECODING_KEYS
from vitkiln.data.loading.batch import Samples
from vitkiln.data.resolve import read_previous_run
from vitkiln.data.shapes import Patches, frame_size
from vitkiln.engine.checkpoint.preprocessing import EXPORTED_KEYS
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.predictor import Predictor

FORMAT_VERSION = 2

Reloaded = Callable[[Samples], torch.Tensor]  # Runs what has been written.


def in_timms_terms(preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the evaluation transform as timm's `pretrained_cfg`. That allows for only one aspect bucket."""
    normalisation, crop, shapes = preprocessing.input_format.normalisation, preprocessing.crop, preprocessing.shapes
    has_buckets = bool(preprocessing.aspect_buckets)
    size = frame_size(shapes[len(shapes) // 2], 1) if has_buckets else (preprocessing.size,) * 2
    return {
        "input_size": (len(normalisation.mean), *size),
        "interpolation": preprocessing.input_format.interpolation.replace("random", "bilinear"),
        "mean": normalisation.mean,
        "std": normalisation.std,
        "crop_pct": min(crop.pct, 1) if has_buckets else crop.pct,
        "crop_mode": "squash" if has_buckets else crop.mode,
    }


def list_buckets(preprocessing: Preprocessing) -> str:
    return ", ".join("{}x{}".format(*frame_size(shape, 1)) for shape in preprocessing.shapes) + " (height x width)"


def vitkiln_section(trained: TrainedModel) -> dict[str, Any]:
    """Return the export's entry `vitkiln`, with what timm's terms cannot say."""
    values, preprocessing = config_values(trained.config), trained.spec.preprocessing
    section: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for name, key in EXPORTED_KEYS.items():
        if key in DECODING_KEYS or values[key] != SCHEMA.keys[key].default:
            section[name] = values[key]
    if isinstance(shape := preprocessing.shape, Patches):
        section["naflex"] = {"seq_len": shape.seq_len, "patch_size": shape.patch_size}
    if preprocessing.aspect_buckets:
        section["bucket_size"] = preprocessing.size
        section["bucket_shapes"] = [frame_size(shape, 1) for shape in preprocessing.shapes]
    if preprocessing.crop.rounds_down:
        section["crop_rounds_down"] = True
    if trained.calibration:  # Its temperature is in the head.
        limits: Any = Predictor(trained, torch.device("cpu")).task.limits
        section["calibration"] = {"limits": limits.tolist()}
    previous = read_previous_run(trained.run, trained.config)
    if previous.legacy_rules:
        section["reading"] = previous.legacy_rules
    return section | {"splits": [record.sketch().describe() for record in previous.history]}
