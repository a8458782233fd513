"""Preprocessing follows the weights: keys that the user has not set take the values that the weights were made with."""

import re
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_set, set_value
from vitkiln.data import Normalisation
from vitkiln.data.build import build_input_format
from vitkiln.data.reading_rules import UNRECORDED_VERSION
from vitkiln.data.render.canvas import NAMED_STATISTICS
from vitkiln.models.huggingface import describe_processor
from vitkiln.models.timm_by_name import describe_pretrained
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.config.flags import read_opts
from vitkiln.utils.log import log
from vitkiln.utils.messages import differences

from .checkpoint.files import is_ours

# What weights say about their input, by the names of our keys. `DATA.MEAN` and `DATA.STD` are always lists.
Recorded = dict[str, Any]
_DECODING_KEYS = ("DATA.APPLY_EXIF", "DATA.BACKGROUND", "DATA.WHITE_LEVEL")


def recorded_by(weights: Weights) -> Recorded:
    """From our checkpoints, our exports and timm's weights. Other files record nothing."""
    contents = weights.contents
    stored_config = contents.get("config")
    if isinstance(stored_config, str) and (is_ours(weights) or "plan" in contents):
        values = config_values(stored_config) | {"DATA.READ_VERSION": contents.get("read_version", UNRECORDED_VERSION)}
        if named := NAMED_STATISTICS.get(str(values.get("DATA.MEAN_AND_STD_TYPE"))):
            values |= {"DATA.MEAN": values["DATA.MEAN"] or named[0], "DATA.STD": values["DATA.STD"] or named[1]}
    else:
        described, ours = (contents.get(name) for name in ("pretrained_cfg", "vitkiln"))
        values = recorded_by_timm(described) if isinstance(described, dict) else {}
        if isinstance(ours, dict):
            ours = {"read_version": UNRECORDED_VERSION} | ours
            values |= {name: ours[entry] for entry, name in EXPORTED_KEYS.items() if entry in ours}
    recorded = {name: value for name, value in values.items() if value is not None}
    for name in recorded.keys() & {"DATA.MEAN", "DATA.STD"}:
        (setting,) = read_opts([name, recorded[name]], SCHEMA, weights.origin)
        recorded[name] = setting.value
    return recorded


def recorded_by_timm(pretrained_cfg: dict[str, Any]) -> Recorded:
    entries = {"mean": "DATA.MEAN", "std": "DATA.STD", "interpolation": "DATA.INTERPOLATION"}
    entries |= {"crop_pct": "TEST.CROP_PCT", "crop_mode": "TEST.CROP_MODE", "crop_border_pixels": "TEST.CROP_BORDER"}
    entries["multi_label"] = "DATA.MULTI_LABEL"
    recorded = {name: pretrained_cfg[entry] for entry, name in entries.items() if pretrained_cfg.get(entry)}
    if isinstance(size := pretrained_cfg.get("input_size"), list | tuple) and len(size) == 3:
        recorded["DATA.IMG_SIZE"] = size[2]
        if size[1] != size[2]:
            log.warning(f"These weights are for {size[1]}x{size[2]} pixels, but vitkiln feeds them squares.")
    return recorded


def published_name(config: CfgNode) -> str:
    """The name in timm or transformers of the pretrained weights that the config asks for, or nothing."""
    keys = config.MODEL.TRANSFORMERS if config.MODEL.TYPE == "transformers" else config.MODEL.TIMM
    return str(keys.NAME) if keys.PRETRAINED and not config.MODEL.FACTORY else ""


def recorded_by_publisher(config: CfgNode) -> Recorded:
    describe = describe_processor if config.MODEL.TYPE == "transformers" else describe_pretrained
    return recorded_by_timm(describe(published_name(config)))


def recorded_by_teacher(identity: dict[str, Any]) -> Recorded:
    """From the `Teacher.identity` in a logit store or a checkpoint, so that the same teacher is made again."""
    recorded: Recorded = {}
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
    "read_version": "DATA.READ_VERSION",
    "multi_label": "DATA.MULTI_LABEL",
    "threshold": "TEST.THRESHOLD",
    "apply_exif": "DATA.APPLY_EXIF",
    "crop_border": "TEST.CROP_BORDER",
    "background": "DATA.BACKGROUND",
    "white_level": "DATA.WHITE_LEVEL",
}


def follow_for_training(config: CfgNode, start: Path | None, reader: WeightsReader) -> None:
    """Only the normalisation follows: the size and the crop are the new run's to choose.

    A resumed run follows its checkpoint and not its pretrained weights, so it keeps the values that it began with.
    """
    if source := start or config.MODEL.PRETRAINED:
        recorded = recorded_by(reader.read(source))
    elif source := published_name(config):
        recorded = recorded_by_publisher(config)
    else:
        return
    if start:
        _take(config, recorded, ["DATA.READ_VERSION"], str(source))
    else:
        warn_of_other_decoding(config, recorded, str(source))
    _log_taken(_follow_normalisation(config, recorded, str(source)), str(source))


def follow_for_inference(config: CfgNode, recorded: Recorded, origin: str) -> None:
    """Changes `config` in place."""
    _take(config, recorded, ["DATA.READ_VERSION"], origin)
    taken = _follow_normalisation(config, recorded, origin)
    names = ["DATA.INTERPOLATION", *_DECODING_KEYS, "TEST.CROP_BORDER", "DATA.MULTI_LABEL", "TEST.THRESHOLD"]
    if not (is_set(config, "TEST.CROP_PCT") or is_set(config, "TEST.CROP_MODE")):
        names.append("TEST.CROP")
    if config.TEST.CROP:
        names += ["TEST.CROP_PCT", "TEST.CROP_MODE"]
    if not config.DATA.NAFLEX.ENABLED and "img_size" not in config.MODEL.TIMM.ARGS:
        names.append("DATA.IMG_SIZE")
        if not is_set(config, "DATA.IMG_SIZE") or recorded.get("DATA.IMG_SIZE") == config.DATA.IMG_SIZE:
            names.append("TEST.IMG_SIZE")
    _log_taken(taken + _take(config, recorded, names, origin), origin)
    _warn_of_other_input(config, recorded, origin)
    warn_of_other_decoding(config, recorded, origin)


def warn_of_other_decoding(config: CfgNode, recorded: Recorded, subject: str) -> None:
    """If a model was made with a setting for decoding that `config` does not have."""
    current = config_values(config)
    for name in _DECODING_KEYS:
        if name in recorded and recorded[name] not in (SCHEMA.keys[name].default, current[name]):
            log.warning(f"{subject} was made for {name} {recorded[name]}, and this config has {current[name]}.")


def _take(config: CfgNode, recorded: Recorded, names: list[str], origin: str) -> list[str]:
    """Sets those of the keys that are unset, and describes the ones that this changes."""
    taken, current = [], config_values(config)
    for name in names:
        if name in recorded and not is_set(config, name):
            (setting,) = read_opts([name, recorded[name]], SCHEMA, origin)
            if setting.value != current[name]:
                set_value(config, name, setting.value)
                taken.append(f"{name} {setting.value}")
    return taken


def _follow_normalisation(config: CfgNode, recorded: Recorded, origin: str) -> list[str]:
    if is_set(config, "DATA.MEAN_AND_STD_TYPE") or not {"DATA.MEAN", "DATA.STD"} <= recorded.keys():
        return []
    neither_is_set = not (config.DATA.MEAN or config.DATA.STD)
    taken = _take(config, recorded, ["DATA.MEAN", "DATA.STD"], origin)
    if neither_is_set and (name := build_input_format(config).normalisation.name):
        # Use the name where there is one, so that setting DATA.MEAN_AND_STD_TYPE on the saved config still works.
        config.DATA.update(MEAN=None, STD=None, MEAN_AND_STD_TYPE=name)
        return (
            [] if name == "default" else [f"DATA.MEAN_AND_STD_TYPE {name} ({build_input_format(config).normalisation})"]
        )
    return taken


def _log_taken(taken: list[str], origin: str) -> None:
    if taken:
        log.info(f"Preprocessing taken from {origin}: {', '.join(taken)}")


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
