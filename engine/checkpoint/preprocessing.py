"""Preprocessing follows the weights: keys that the user has not set take the values that the weights were made with."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, is_open, is_set, provenance_of, saved_values, with_settings
from vitkiln.data import Normalisation
from vitkiln.data.build import Preprocessing
from vitkiln.data.inspection import BACKGROUND, DECODING_KEYS, WHITE_LEVEL
from vitkiln.data.labels.build import TARGET_KEYS
from vitkiln.data.render.canvas import NAMED_STATISTICS
from vitkiln.engine.checkpoint.files import is_ours
from vitkiln.models.published import describe_published
from vitkiln.models.spec import ModelSpec
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.config.schema import Layer, Values
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.errors import ModelError, differences
from vitkiln.utils.log import log

# What weights say about their input, by the names of our keys. `DATA.MEAN` and `DATA.STD` are always lists.
Recorded = dict[str, Any]
# Two entries that are no keys. Other programs' weights may not say what they predict.
_PREDICTS_NUMBERS, _UNREPEATABLE = "predicts numbers", "why its preprocessing cannot be repeated"
_STATISTICS = ("DATA.MEAN", "DATA.STD")
# The entries of timm's `pretrained_cfg` that hold the value of a key.
_TIMM_KEYS = {
    "mean": "DATA.MEAN",
    "std": "DATA.STD",
    "interpolation": "DATA.INTERPOLATION",
    "crop_pct": "TEST.CROP_PCT",
    "crop_mode": "TEST.CROP_MODE",
    "crop_border_pixels": "TEST.CROP_BORDER",
    "resize_filter": "DATA.INTERPOLATION",  # In an export that offers timm no transform.
    "unrepeatable": _UNREPEATABLE,
}
# Those of an export's `vitkiln` section.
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


def recorded_by(weights: Weights) -> Recorded:
    """Return what our checkpoints, our exports and the libraries' weights record. Other files record nothing."""
    contents = weights.contents
    is_checkpoint = isinstance(contents.get("config"), str) and (is_ours(weights) or "plan" in contents)
    sections = {name: contents[name] for name in ("pretrained_cfg", "vitkiln") if isinstance(contents.get(name), dict)}
    if is_checkpoint:
        values = with_statistics(saved_values(contents["config"]))
    else:
        values = _from_timms_terms(sections.get("pretrained_cfg", {}) | sections.get("vitkiln", {}))
    if weights.units:
        values["DATA.REGRESSION"] = True
    if is_checkpoint or "vitkiln" in sections:
        values[_PREDICTS_NUMBERS] = bool(values.get("DATA.REGRESSION"))
    recorded = {name: value for name, value in values.items() if value is not None or name in DECODING_KEYS}
    return recorded | SCHEMA.checked({name: recorded[name] for name in _STATISTICS if name in recorded}, weights.origin)


def with_statistics(values: Values) -> Values:
    """Return a saved config's values with the `DATA.MEAN` and `DATA.STD` that were in effect."""
    if named := NAMED_STATISTICS.get(str(values.get("DATA.MEAN_AND_STD_TYPE"))):
        return values | {"DATA.MEAN": values["DATA.MEAN"] or [*named[0]], "DATA.STD": values["DATA.STD"] or [*named[1]]}
    return values


def _from_timms_terms(described: dict[str, Any]) -> Recorded:
    """Translate a `pretrained_cfg`, which may also have the entries of an export's `vitkiln` section."""
    recorded = {name: described[entry] for entry, name in _TIMM_KEYS.items() if described.get(entry)}
    recorded |= {name: described[entry] for entry, name in EXPORTED_KEYS.items() if entry in described}
    if "apply_exif" in described:  # One of our exports. Those of format 1 leave out a None.
        recorded = {BACKGROUND: None, WHITE_LEVEL: None} | recorded
    if "bucket_size" in described:
        recorded["DATA.IMG_SIZE"] = described["bucket_size"]
    elif isinstance(size := described.get("input_size"), list | tuple) and len(size) == 3:
        recorded["DATA.IMG_SIZE"] = size[2]
        if size[1] != size[2]:
            recorded[_UNREPEATABLE] = f"it takes {size[1]}x{size[2]} pixels, and vitkiln would feed it squares"
    return recorded


def recorded_for(spec: ModelSpec, weights: Weights | None) -> Recorded:
    """Return what the weights record. Without them, or if they record nothing, take that of the published model."""
    recorded = recorded_by(weights) if weights else {}
    if "DATA.MEAN" in recorded or not spec.is_published:
        return recorded
    return _from_timms_terms(describe_published(spec)) | recorded


def recorded_by_teacher(identity: dict[str, Any]) -> Recorded:
    """Return the input in a store's or checkpoint's `Teacher.identity`, so that the same teacher is made again."""
    recorded: Recorded = {_UNREPEATABLE: ""} if identity else {}  # A run or store that has begun goes on.
    if named := NAMED_STATISTICS.get(identity.get("normalisation", "")):
        recorded |= {"DATA.MEAN": named[0], "DATA.STD": named[1]}
    if described := re.fullmatch(r"(?:Square\(size=(\d+)\)|.*), \d channels, (\w+)", identity.get("input", "")):
        recorded["DATA.INTERPOLATION"] = described[2]
        if described[1]:
            recorded["DATA.IMG_SIZE"] = int(described[1])
    return recorded


def use_pretrained_preprocessing(config: CfgNode, start: Path | None, reader: WeightsReader) -> CfgNode:
    """Take the normalisation from the weights that training starts from. The size and crop are the new run's.

    A resumed run follows its checkpoint, `start`, so it keeps the values that it began with.
    """
    spec = ModelSpec.from_config(config)
    source = start or spec.weights
    recorded = recorded_for(spec, reader.read(source) if source else None)
    return _take(config, recorded, [], str(source or spec.name))


def use_backbone_preprocessing(config: CfgNode, reader: WeightsReader) -> CfgNode:
    """Take a frozen backbone's own normalisation, size and crop. Its labels, split and decoding are the data's."""
    spec = ModelSpec.from_config(config)
    recorded = recorded_for(spec, reader.read(spec.weights) if spec.weights else None)
    return _take_input(config, recorded, [], spec.weights or spec.name)


def use_recorded_preprocessing(config: CfgNode, recorded: Recorded, origin: str) -> CfgNode:
    """Take all that a trained model records of its input and outputs, and warn where the user's keys differ."""
    config = _take_input(config, recorded, [*DECODING_KEYS, "TEST.THRESHOLD", *TARGET_KEYS], origin)
    predicts_numbers = recorded.get("DATA.REGRESSION", recorded.get(_PREDICTS_NUMBERS))
    if predicts_numbers is not None and bool(predicts_numbers) != bool(config.DATA.REGRESSION):
        kind = "numbers" if predicts_numbers else "classes"
        raise ModelError(f"{origin} predicts {kind}, but DATA.REGRESSION is {config.DATA.REGRESSION}. Leave it out.")

    # A key that the user has set wins over the weights, because the difference may be intended.
    current = {"DATA.NAFLEX.ENABLED": config.DATA.NAFLEX.ENABLED}
    if not config.DATA.NAFLEX.ENABLED:
        current["DATA.IMG_SIZE"] = config.DATA.IMG_SIZE
    if normalisation := _normalisation_in(recorded, config.DATA.IN_CHANS):
        recorded = recorded | {"normalisation": str(normalisation)}
        current["normalisation"] = str(Preprocessing.from_config(config).input_format.normalisation)
    for line in differences(recorded, current, "in the weights").values():
        log.warning(f"{origin} was made for other input. {line}")
    warn_of_other_decoding(config, recorded, origin)
    return config


def warn_of_other_decoding(config: CfgNode, recorded: Recorded, subject: str) -> None:
    """Warn if a model was made with a background or white level that `config` does not have."""
    current = config_values(config)
    for name in (BACKGROUND, WHITE_LEVEL):
        if recorded.get(name) not in (None, AUTO) and current[name] not in (AUTO, recorded[name]):
            log.warning(f"{subject} was made for {name} {recorded[name]}, and this config has {current[name]}.")


def _take_input(config: CfgNode, recorded: Recorded, other_keys: Sequence[str], origin: str) -> CfgNode:
    """Take the whole evaluation transform, for a model that is not trained any further."""
    if cause := recorded.get(_UNREPEATABLE):
        raise ModelError(
            f"vitkiln cannot repeat the preprocessing of {origin}: {cause}. Its outputs would be wrong. "
            "Fine-tune it first, so that it adapts."
        )
    keys = ["DATA.INTERPOLATION", "TEST.CROP_BORDER"]
    if config.MODEL.TYPE == "timm" and not config.DATA.NAFLEX.ENABLED:
        keys.append("DATA.ASPECT_BUCKETS")
    if not (is_set(config, "TEST.CROP_PCT") or is_set(config, "TEST.CROP_MODE")):
        keys.append("TEST.CROP")
    if config.TEST.CROP:
        keys += ["TEST.CROP_PCT", "TEST.CROP_MODE"]
    if not config.DATA.NAFLEX.ENABLED and "img_size" not in config.MODEL.TIMM.ARGS:
        keys.append("DATA.IMG_SIZE")
        if not is_set(config, "DATA.IMG_SIZE") or recorded.get("DATA.IMG_SIZE") == config.DATA.IMG_SIZE:
            keys.append("TEST.IMG_SIZE")
    return _take(config, recorded, [*keys, *other_keys], origin)


def _take(config: CfgNode, recorded: Recorded, keys: list[str], origin: str) -> CfgNode:
    """Take the normalisation and the `keys`, as far as they are still open, and log what this changes."""
    if not is_set(config, "DATA.MEAN_AND_STD_TYPE") and set(_STATISTICS) <= recorded.keys():
        keys = [*_STATISTICS, *keys]
    given = provenance_of(config).given
    taken = {key: recorded[key] for key in keys if key in recorded and is_open(given.get(key))}
    details = {}
    normalisation = _normalisation_in(taken, config.DATA.IN_CHANS)
    if normalisation and normalisation.name:
        # Use the name where there is one, so that setting DATA.MEAN_AND_STD_TYPE on the saved config still works.
        taken = {"DATA.MEAN_AND_STD_TYPE": normalisation.name} | taken | dict.fromkeys(_STATISTICS)
        details["DATA.MEAN_AND_STD_TYPE"] = f" ({normalisation})"
    merged = with_settings(config, SCHEMA.parse_values(taken, origin, Layer.WEIGHTS))
    before, after = config_values(config), config_values(merged)
    if changes := [f"{key} {after[key]}{details.get(key, '')}" for key in taken if after[key] != before[key]]:
        log.info(f"Preprocessing taken from {origin}: {', '.join(changes)}")
    return merged


def _normalisation_in(recorded: Recorded, channels: int) -> Normalisation | None:
    if not set(_STATISTICS) <= recorded.keys():
        return None
    return Normalisation.for_channels(recorded["DATA.MEAN"], recorded["DATA.STD"], channels)
