"""What every export says of its classes and preprocessing."""

from collections.abc import Callable
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.build import build_eval_crop, build_input_format, eval_shapes, eval_size
from vitkiln.data.inspection import DECODING_KEYS
from vitkiln.data.loading.batch import Samples
from vitkiln.data.resolve import earlier_run
from vitkiln.data.shapes import frame_size
from vitkiln.engine.checkpoint.preprocessing import EXPORTED_KEYS
from vitkiln.engine.inference.load import TrainedModel

FORMAT_VERSION = 2

Reloaded = Callable[[Samples], torch.Tensor]  # Runs what has been written.


def describe_preprocessing(config: CfgNode) -> dict[str, Any]:
    """The evaluation transform, in the terms of timm's `pretrained_cfg`. Those allow for only one aspect bucket."""
    input_format, crop, shapes = build_input_format(config), build_eval_crop(config), eval_shapes(config)
    has_buckets = bool(config.DATA.ASPECT_BUCKETS)
    size = frame_size(shapes[len(shapes) // 2], 1) if has_buckets else (eval_size(config),) * 2
    return {
        "input_size": (config.DATA.IN_CHANS, *size),
        "interpolation": input_format.interpolation.replace("random", "bilinear"),
        "mean": input_format.normalisation.mean,
        "std": input_format.normalisation.std,
        "crop_pct": min(crop.pct, 1) if has_buckets else crop.pct,
        "crop_mode": "squash" if has_buckets else crop.mode,
    }


def our_entry(trained: TrainedModel) -> dict[str, Any]:
    """What timm's terms cannot say."""
    config = trained.config
    entry: dict[str, Any] = {"format_version": FORMAT_VERSION}
    values = config_values(config)
    for name, key in EXPORTED_KEYS.items():
        if key in DECODING_KEYS or values[key] != SCHEMA.keys[key].default:
            entry[name] = values[key]
    if config.DATA.NAFLEX.ENABLED:
        entry["naflex"] = {"seq_len": config.DATA.NAFLEX.EVAL_SEQ_LEN, "patch_size": config.DATA.NAFLEX.PATCH_SIZE}
    if config.DATA.ASPECT_BUCKETS:
        entry["bucket_size"] = eval_size(config)
        entry["bucket_shapes"] = [frame_size(shape, 1) for shape in eval_shapes(config)]
    if build_eval_crop(config).rounds_down:
        entry["crop_rounds_down"] = True
    earlier = earlier_run(trained.run, config)
    entry |= {"reading": earlier.reading} if earlier.reading else {}
    return entry | {"splits": [record.sketch().describe() for record in earlier.history]}
