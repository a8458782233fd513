"""The one rule for which weights a name means. Every command, `load`, `build_model` and teachers follow it."""

import math
import re
from pathlib import Path
from typing import NamedTuple

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, layer_of, load_config, origin_of, provenance_of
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
    """A caller that is `resuming` takes the newest usable checkpoint in the result's `run`."""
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
    """The name of the trained weights that a config means."""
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
    """For `probe` and `audit`, which start where training would. It is empty if there are no weights to read."""
    if config.MODEL.RESUME and is_chosen(config, "MODEL.RESUME"):
        return "" if is_published(config.MODEL.RESUME, config) else str(config.MODEL.RESUME)
    if config.MODEL.PRETRAINED and is_chosen(config, "MODEL.PRETRAINED"):
        return str(config.MODEL.PRETRAINED)
    folder = _saved_in(config) or (None if starting_weights(config) else local_path(config.OUTPUT))
    return str(folder) if folder and list_checkpoints(folder) else str(config.MODEL.RESUME or config.MODEL.PRETRAINED)


def starting_weights(config: CfgNode) -> str:
    return str(config.MODEL.PRETRAINED) or _published(config)


def published_name(config: CfgNode) -> str:
    """The name in timm or transformers of the pretrained weights that the config asks for, or nothing."""
    keys = config.MODEL.TRANSFORMERS if config.MODEL.TYPE == "transformers" else config.MODEL.TIMM
    return str(keys.NAME) if keys.PRETRAINED and not config.MODEL.FACTORY else ""


def is_published(name: str, config: CfgNode) -> bool:
    """Whether the name is that of the config's own model in its library, which then builds and loads it."""
    return name == _published(config)


def _published(config: CfgNode) -> str:
    library = "transformers" if config.MODEL.TYPE == "transformers" else "timm"
    return f"{library}:{name}" if (name := published_name(config)) else ""


def run_folder(config: CfgNode) -> Path:
    """The config that a run saved belongs to the folder that it lies in, unless another one is asked for."""
    origins = {origin_of(config, name) for name in ("OUTPUT", "MODEL.NAME", "TAG")}
    return (_saved_in(config) if len(origins) == 1 else None) or local_path(config.OUTPUT)


def _saved_in(config: CfgNode) -> Path | None:
    file = Path(provenance_of(config).file)
    return file.parent if file.name == "config.yaml" and holds_run(file.parent) else None


def is_for_training(config: CfgNode) -> bool:
    """Whether it says how to train. The config that `--eval` saves has every key, but does not."""
    from_files = [each for each in provenance_of(config).settings if each.layer not in Layer.OPTS | Layer.FLAG]
    if any(setting.key == "EVAL_MODE" and setting.value for setting in from_files):
        return False
    names = [name for name in SCHEMA.keys if name.startswith(("TRAIN.", "AUG.")) and name not in _ALSO_FOR_SCORING]
    return any(origin_of(config, name) for name in names)


def is_chosen(config: CfgNode, name: str) -> bool:
    """Whether someone has set the key. A saved config has every key, and so chooses none."""
    return layer_of(config, name) not in Layer.DEFAULT | Layer.SAVED


def is_config_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() in (".yaml", ".yml") and not is_url(name)


def holds_run(folder: Path) -> bool:
    return (folder / BEST).is_file() or bool(list_checkpoints(folder))


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. They are sorted by their names, because file times do not survive a copy."""
    places = {
        path: (int(match["epoch"]), float(match["step"] or math.inf))
        for path in folder.glob("ckpt_*.pth")
        if (match := _CHECKPOINT.fullmatch(path.name))
    }
    return sorted(places, key=places.__getitem__)
