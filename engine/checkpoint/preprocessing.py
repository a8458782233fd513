"""Preprocessing follows the weights: keys that the user has not set take the values that the weights were made with."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_open, is_set, provenance_of, saved_values, with_settings
from vitkiln.data import Normalisation
from vitkiln.data.build import build_input_format
from vitkiln.data.inspection import BACKGROUND, DECODING_KEYS, WHITE_LEVEL
from vitkiln.data.labels.build import TARGET_KEYS
from vitkiln.data.render.canvas import NAMED_STATISTICS
from vitkiln.engine.checkpoint.files import is_ours
from vitkiln.models.huggingface import describe_processor
from vitkiln.models.timm_models import describe_pretrained
from vitkiln.models.weights.names import published_name
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import ModelError, differences
from vitkiln.utils.log import log

# What weights say about their input, by the names of our keys. `DATA.MEAN` and `DATA.STD` are always lists.
Recorded = dict[str, Any]
_PREDICTS_NUMBERS, _UNREPEATABLE = "predicts numbers", "why its preprocessing cannot be repeated"


def recorded_by(weights: Weights) -> Recorded:
    """From our checkpoints, our exports and timm's weights. Other files record nothing."""
    contents = weights.contents
    stored_config = contents.get("config")
    if isinstance(stored_config, str) and (is_ours(weights) or "plan" in contents):
        values, is_recorded = saved_values(stored_config), True
        if named := NAMED_STATISTICS.get(str(values.get("DATA.MEAN_AND_STD_TYPE"))):
            values |= {"DATA.MEAN": values["DATA.MEAN"] or named[0], "DATA.STD": values["DATA.STD"] or named[1]}
    else:
        described, ours = (contents.get(name) for name in ("pretrained_cfg", "vitkiln"))
        ours, is_recorded = ours if isinstance(ours, dict) else {}, isinstance(ours, dict)
        values = recorded_by_timm((described if isinstance(described, dict) else {}) | ours)
    if weights.units:
        values["DATA.REGRESSION"] = True
    if is_recorded:  # Other programs do not say what their models predict.
        values[_PREDICTS_NUMBERS] = bool(values.get("DATA.REGRESSION"))
    recorded = {name: value for name, value in values.items() if value is not None or name in DECODING_KEYS}
    statistics: Recorded = {name: recorded[name] for name in ("DATA.MEAN", "DATA.STD") if name in recorded}
    return recorded | SCHEMA.checked(statistics, weights.origin)


def recorded_by_timm(pretrained_cfg: dict[str, Any]) -> Recorded:
    """It may also have the entries of an export's `vitkiln` section."""
    entries = {"mean": "DATA.MEAN", "std": "DATA.STD", "interpolation": "DATA.INTERPOLATION"}
    entries |= {"crop_pct": "TEST.CROP_PCT", "crop_mode": "TEST.CROP_MODE", "crop_border_pixels": "TEST.CROP_BORDER"}
    entries |= {"resize_filter": "DATA.INTERPOLATION"}  # In an export that offers timm no transform.
    recorded = {name: pretrained_cfg[entry] for entry, name in entries.items() if pretrained_cfg.get(entry)}
    recorded |= {name: pretrained_cfg[entry] for entry, name in EXPORTED_KEYS.items() if entry in pretrained_cfg}
    if "apply_exif" in pretrained_cfg:  # One of our exports. Those of format 1 leave out a None.
        recorded = {BACKGROUND: None, WHITE_LEVEL: None} | recorded
    if "bucket_size" in pretrained_cfg:
        recorded["DATA.IMG_SIZE"] = pretrained_cfg["bucket_size"]
    elif isinstance(size := pretrained_cfg.get("input_size"), list | tuple) and len(size) == 3:
        recorded["DATA.IMG_SIZE"] = size[2]
        if size[1] != size[2]:
            recorded[_UNREPEATABLE] = f"it takes {size[1]}x{size[2]} pixels, and vitkiln would feed it squares"
    if cause := pretrained_cfg.get("unrepeatable"):
        recorded[_UNREPEATABLE] = cause
    return recorded


def published_run(config: CfgNode) -> dict[str, Any]:
    """If the name of the pretrained weights is the folder of one of our exports, what that records of its run."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        described = json.loads(Path(published_name(config).removeprefix("local-dir:"), "config.json").read_bytes())
        return (
            {"vitkiln": described["vitkiln"], "classes": described.get("label_names")} if published_name(config) else {}
        )
    return {}


def recorded_by_publisher(config: CfgNode) -> Recorded:
    describe = describe_processor if config.MODEL.TYPE == "transformers" else describe_pretrained
    return recorded_by_timm(describe(published_name(config)))


def recorded_for(config: CfgNode, weights: Weights | None) -> Recorded:
    """What the weights record. A file that records nothing has the preprocessing of the config's published model."""
    recorded = recorded_by(weights) if weights else {}
    if "DATA.MEAN" in recorded or not published_name(config):
        return recorded
    return recorded_by_publisher(config) | recorded


def recorded_by_teacher(identity: dict[str, Any]) -> Recorded:
    """From the `Teacher.identity` in a logit store or a checkpoint, so that the same teacher is made again."""
    recorded: Recorded = {_UNREPEATABLE: ""} if identity else {}  # A run or store that has begun goes on.
    if named := NAMED_STATISTICS.get(identity.get("normalisation", "")):
        recorded |= {"DATA.MEAN": named[0], "DATA.STD": named[1]}
    if described := re.fullmatch(r"(?:Square\(size=(\d+)\)|.*), \d channels, (\w+)", identity.get("input", "")):
        recorded["DATA.INTERPOLATION"] = described[2]
        if described[1]:
            recorded["DATA.IMG_SIZE"] = int(described[1])
    return recorded


# The entries of an export's `vitkiln` section that hold the value of a key.
EXPORTED_KEYS = {
    "factory": "MODEL.FACTORY",
    **{key.removeprefix("DATA.").lower(): key for key in TARGET_KEYS},
    "aspect_buckets": "DATA.ASPECT_BUCKETS",
    "threshold": "TEST.THRESHOLD",
    "apply_exif": "DATA.APPLY_EXIF",
    "crop_border": "TEST.CROP_BORDER",
    "background": "DATA.BACKGROUND",
    "white_level": "DATA.WHITE_LEVEL",
}


def use_pretrained_preprocessing(config: CfgNode, start: Path | None, reader: WeightsReader) -> CfgNode:
    """Only the normalisation follows: the size and the crop are the new run's to choose.

    A resumed run follows its checkpoint and not its pretrained weights, so it keeps the values that it began with.
    """
    source = start or config.MODEL.PRETRAINED
    recorded = recorded_for(config, reader.read(source) if source else None)
    return _merge_recorded(config, recorded, [], str(source or published_name(config)))


def use_backbone_preprocessing(config: CfgNode, reader: WeightsReader) -> CfgNode:
    """A frozen backbone does best at its own size and crop. Its labels, split and decoding are the data's."""
    recorded = recorded_for(config, reader.read(config.MODEL.PRETRAINED) if config.MODEL.PRETRAINED else None)
    source = config.MODEL.PRETRAINED or published_name(config)
    _check_repeatable(recorded, source)
    return _merge_recorded(config, recorded, _input_keys(config, recorded), source)


def _check_repeatable(recorded: Recorded, origin: str) -> None:
    if cause := recorded.get(_UNREPEATABLE):
        raise ModelError(
            f"vitkiln cannot repeat the preprocessing of {origin}: {cause}. Its outputs would be wrong. "
            "Fine-tune it first, so that it adapts."
        )


def _input_keys(config: CfgNode, recorded: Recorded) -> list[str]:
    """Those that follow the weights of a model that is not trained any further."""
    names = ["DATA.INTERPOLATION", "TEST.CROP_BORDER"]
    if config.MODEL.TYPE == "timm" and not config.DATA.NAFLEX.ENABLED:
        names.append("DATA.ASPECT_BUCKETS")
    if not (is_set(config, "TEST.CROP_PCT") or is_set(config, "TEST.CROP_MODE")):
        names.append("TEST.CROP")
    if config.TEST.CROP:
        names += ["TEST.CROP_PCT", "TEST.CROP_MODE"]
    if not config.DATA.NAFLEX.ENABLED and "img_size" not in config.MODEL.TIMM.ARGS:
        names.append("DATA.IMG_SIZE")
        if not is_set(config, "DATA.IMG_SIZE") or recorded.get("DATA.IMG_SIZE") == config.DATA.IMG_SIZE:
            names.append("TEST.IMG_SIZE")
    return names


def use_recorded_preprocessing(config: CfgNode, recorded: Recorded, origin: str) -> CfgNode:
    _check_repeatable(recorded, origin)
    names = [*_input_keys(config, recorded), *DECODING_KEYS, "TEST.THRESHOLD", *TARGET_KEYS]
    config = _merge_recorded(config, recorded, names, origin)
    is_known = _PREDICTS_NUMBERS in recorded or "DATA.REGRESSION" in recorded
    if is_known and bool(recorded.get("DATA.REGRESSION")) != bool(config.DATA.REGRESSION):
        kind = "numbers" if recorded.get("DATA.REGRESSION") else "classes"
        raise ModelError(f"{origin} predicts {kind}, but DATA.REGRESSION is {config.DATA.REGRESSION}. Leave it out.")
    _warn_of_other_input(config, recorded, origin)
    warn_of_other_decoding(config, recorded, origin)
    return config


def warn_of_other_decoding(config: CfgNode, recorded: Recorded, subject: str) -> None:
    """If a model was made with a setting for decoding that `config` does not have."""
    current = config_values(config)
    for name in (BACKGROUND, WHITE_LEVEL):
        if recorded.get(name) not in (None, AUTO) and current[name] not in (AUTO, recorded[name]):
            log.warning(f"{subject} was made for {name} {recorded[name]}, and this config has {current[name]}.")


def _merge_recorded(config: CfgNode, recorded: Recorded, names: list[str], origin: str) -> CfgNode:
    """Take the normalisation and those of the keys that are still open, and log what this changes."""
    given = provenance_of(config).given
    if not is_set(config, "DATA.MEAN_AND_STD_TYPE") and {"DATA.MEAN", "DATA.STD"} <= recorded.keys():
        names = ["DATA.MEAN", "DATA.STD", *names]
    taken, details = {name: recorded[name] for name in names if name in recorded and is_open(given.get(name))}, {}
    if {"DATA.MEAN", "DATA.STD"} <= taken.keys():
        normalisation = Normalisation.for_channels(taken["DATA.MEAN"], taken["DATA.STD"], config.DATA.IN_CHANS)
        # Use the name where there is one, so that setting DATA.MEAN_AND_STD_TYPE on the saved config still works.
        if normalisation.name:
            taken = {"DATA.MEAN_AND_STD_TYPE": normalisation.name} | taken | {"DATA.MEAN": None, "DATA.STD": None}
            details["DATA.MEAN_AND_STD_TYPE"] = f" ({normalisation})"
    merged = with_settings(config, SCHEMA.parse_values(taken, origin, Layer.WEIGHTS))
    before, after = config_values(config), config_values(merged)
    if changes := [f"{name} {after[name]}{details.get(name, '')}" for name in taken if after[name] != before[name]]:
        log.info(f"Preprocessing taken from {origin}: {', '.join(changes)}")
    return merged


def _warn_of_other_input(config: CfgNode, recorded: Recorded, origin: str) -> None:
    """A key that the user has set wins over the weights, because the difference may be intended."""
    current = {
        "DATA.NAFLEX.ENABLED": config.DATA.NAFLEX.ENABLED,
        "normalisation": str(build_input_format(config).normalisation),
    }
    if not config.DATA.NAFLEX.ENABLED:
        current["DATA.IMG_SIZE"] = config.DATA.IMG_SIZE
    if {"DATA.MEAN", "DATA.STD"} <= recorded.keys():
        normalisation = Normalisation.for_channels(recorded["DATA.MEAN"], recorded["DATA.STD"], config.DATA.IN_CHANS)
        recorded = recorded | {"normalisation": str(normalisation)}
    for line in differences(recorded, current, "in the weights").values():
        log.warning("%s was made for other input. %s", origin, line)
