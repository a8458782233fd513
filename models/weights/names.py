"""The one rule for which weights a name means. Every command, `load`, `build_model` and teachers follow it."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, layer_of, load_config, origin_of, provenance_of, with_values
from vitkiln.models.published import read_description, timm_pretrained_cfg
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.errors import RunError
from vitkiln.utils.storage.places import local_path, local_weights
from vitkiln.utils.storage.urls import is_url

BEST = "ckpt_best.pth"
WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".onnx", ".safetensors")
_CHECKPOINT = re.compile(r"ckpt_(?:step_(?P<step>\d+)_)?epoch_(?P<epoch>\d+)\.pth")
_ALSO_FOR_SCORING = ("TRAIN.AUTO_RESUME", "TRAIN.TASK", "TRAIN.LOSS")


class WeightsLocation(NamedTuple):
    source: str  # A local file, an exported folder, or a name in timm or transformers.
    run: Path | None = None  # If the name was that of a run, its folder. `source` is then its best checkpoint.


def find_weights(name: str | Path, resuming: bool = False) -> WeightsLocation:
    """Return where the named weights are. A caller that is `resuming` takes the newest checkpoint in their `run`."""
    if is_config_file(name):
        name = weights_of(load_config(name))
    is_listed = resuming and is_url(name) and Path(name).suffix.lower() not in WEIGHTS_SUFFIXES
    path = local_path(name) if is_listed else Path(local_weights(name)).expanduser()
    if (path / BEST).is_file():
        return WeightsLocation(str(path / BEST), path)
    if checkpoints := list_checkpoints(path):  # No evaluation has given a score yet.
        return WeightsLocation(str(checkpoints[-1]), path)
    if path.name == BEST != Path(name).name:  # Of a run at a URL, only this file is downloaded.
        return WeightsLocation(str(path), path.parent)
    return WeightsLocation(local_weights(name) if is_listed else str(path))


def weights_of(config: CfgNode, role: str = "The config") -> str:
    """Return the name of the trained weights that a config means."""
    if config.MODEL.RESUME and is_chosen(config, "MODEL.RESUME"):
        return str(config.MODEL.RESUME)
    if holds_run(folder := run_folder(config)):
        return str(folder)
    if config.MODEL.RESUME:
        return str(config.MODEL.RESUME)
    start = "" if config.TEXT.ENABLED else starting_weights(config)
    if start and not is_for_training(config):
        return start
    advice = f" To use its starting weights, name {start} there." if start else ""
    raise RunError(
        f"{role} has no weights: {config.OUTPUT} holds no checkpoint. Train it first, give its run's "
        "--output and --tag, or name the weights in --resume (MODEL.RESUME) or, for a teacher, "
        f"DISTILL.TEACHER_WEIGHTS.{advice}"
    )


def backbone_of(config: CfgNode) -> str:
    """Return the weights for `probe` and `audit`, which start where training would, or nothing if none are read."""
    if config.MODEL.RESUME and is_chosen(config, "MODEL.RESUME"):
        is_published = ModelSpec.from_config(config).published_weights == config.MODEL.RESUME
        return "" if is_published else str(config.MODEL.RESUME)
    if config.MODEL.PRETRAINED and is_chosen(config, "MODEL.PRETRAINED"):
        return str(config.MODEL.PRETRAINED)
    folder = _run_beside(provenance_of(config).file) or (
        None if starting_weights(config) else local_path(config.OUTPUT)
    )
    return str(folder) if folder and list_checkpoints(folder) else str(config.MODEL.RESUME or config.MODEL.PRETRAINED)


def starting_weights(config: CfgNode) -> str:
    """Return the name of the weights that training starts from, or nothing for random ones."""
    return ModelSpec.from_config(config).starting_weights


def as_timm_if_wrapped(config: CfgNode) -> CfgNode:
    """Return the config for timm, if it names a timm model that transformers would wrap. The weights stay the same."""
    if config.MODEL.TYPE != "transformers" or config.MODEL.FACTORY or config.MODEL.RESUME.lower().endswith(".onnx"):
        return config
    if "architecture" not in (described := read_description(config.MODEL.TRANSFORMERS.NAME)):
        return config
    arguments = described.get("model_args") or {}
    ours_to_set = ("num_classes", "in_chans", "img_size")
    values = {
        "MODEL.TYPE": "timm",
        "MODEL.TIMM.NAME": described["architecture"],
        "MODEL.TIMM.PRETRAINED": False,
        "MODEL.TIMM.ARGS": {name: value for name, value in arguments.items() if name not in ours_to_set},
        "MODEL.PRETRAINED": starting_weights(config),
        "MODEL.TRANSFORMERS.NAME": "",
        "DATA.IN_CHANS": timm_pretrained_cfg(described).get("input_size", [3])[0],
    }
    return with_values(config, values)


def run_folder(config: CfgNode) -> Path:
    """Return the run's folder. For a config that a run saved, that is where it lies, unless another is named."""
    origins = {origin_of(config, name) for name in ("OUTPUT", "MODEL.NAME", "TAG")}
    beside = _run_beside(provenance_of(config).file) if len(origins) == 1 else None
    return beside or local_path(config.OUTPUT)


def _run_beside(config_file: str) -> Path | None:
    file = Path(config_file)
    return file.parent if file.name == "config.yaml" and holds_run(file.parent) else None


def is_for_training(config: CfgNode) -> bool:
    """Return whether it says how to train. The config that `--eval` saves has every key, but does not."""
    from_files = [each for each in provenance_of(config).settings if each.layer not in Layer.OPTS | Layer.FLAG]
    if any(setting.key == "EVAL_MODE" and setting.value for setting in from_files):
        return False
    names = [name for name in SCHEMA.keys if name.startswith(("TRAIN.", "AUG.")) and name not in _ALSO_FOR_SCORING]
    return any(origin_of(config, name) for name in names)


def is_chosen(config: CfgNode, name: str) -> bool:
    """Return whether someone has set the key. A saved config has every key, and so chooses none."""
    return layer_of(config, name) not in Layer.DEFAULT | Layer.SAVED


def is_config_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() in (".yaml", ".yml") and not is_url(name)


def holds_run(folder: Path) -> bool:
    return (folder / BEST).is_file() or bool(list_checkpoints(folder))


def list_checkpoints(folder: Path) -> list[Path]:
    """Return a run's checkpoints, oldest first. They are sorted by name, because file times do not survive a copy."""
    places = {
        path: (int(match["epoch"]), float(match["step"] or math.inf))
        for path in folder.glob("ckpt_*.pth")
        if (match := _CHECKPOINT.fullmatch(path.name))
    }
    return sorted(places, key=places.__getitem__)
