"""The config of a command, of `load` or of a teacher: that of a file, or else the one that the weights describe."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from yacs.config import CfgNode

from vitkiln.config import get_config, with_values
from vitkiln.engine.checkpoint.files import newest_usable, read_stored_config
from vitkiln.engine.checkpoint.stored_config import config_from_checkpoint
from vitkiln.models.weights.names import (
    BEST,
    WEIGHTS_SUFFIXES,
    find_weights,
    is_config_file,
    run_folder,
    starting_weights,
)
from vitkiln.models.weights.read import WeightsReader, read_description, timm_pretrained_cfg
from vitkiln.utils.config.validators import MODEL_BY_NAME
from vitkiln.utils.errors import ModelError
from vitkiln.utils.storage.urls import is_url


def config_of_weights(args: Namespace, reader: WeightsReader) -> tuple[CfgNode, dict[str, str]]:
    """From `args.cfg` if there is one, else from `args.resume`. The second result is as in `config_from_checkpoint`."""
    name, trains = args.resume, getattr(args, "command", "") == "train"

    def config_with(cfg: str, resume: str = name, opts: Sequence[Any] = ()) -> CfgNode:
        return get_config(Namespace(**vars(args) | {"cfg": cfg, "resume": resume, "opts": [*opts, *(args.opts or ())]}))

    def published(cfg: str) -> CfgNode:
        """A model's name means its published weights, even if a run lies in its output folder."""
        config = config_with(cfg, "")
        return with_values(config, {"MODEL.RESUME": starting_weights(config)})

    def in_its_folder(config: CfgNode) -> CfgNode:
        """A run's saved config continues the run beside it, even if that has been moved or copied."""
        is_moved = (
            trains and not is_url(config.OUTPUT) and run_folder(config).resolve() != Path(config.OUTPUT).resolve()
        )
        return with_values(config, {"OUTPUT": str(run_folder(config))}) if is_moved else config

    if args.cfg or not name:
        return in_its_folder(config_with(args.cfg)), {}
    if is_config_file(name):
        return in_its_folder(config_with(name, name if trains else "")), {}
    source, run = find_weights(name, resuming=trains)
    path = (newest_usable(run, reader) if run and trains else None) or Path(source)
    if path.name == "model.safetensors":
        path = path.parent
    if trains or (path.is_file() and path.suffix.lower() != ".onnx"):
        folder = (name if run else name.rpartition("/")[0]) if is_url(name) else path.parent
        return config_from_checkpoint(read_stored_config(str(path), reader), args, folder)

    if not path.exists():
        if path.is_absolute() or path.suffix in WEIGHTS_SUFFIXES or (path.parent.name and path.parent.is_dir()):
            raise ModelError(f"There is no {name}.")
        if not MODEL_BY_NAME.fullmatch(name) and not timm.is_model(name):
            raise ModelError(
                f"{name} is neither a file nor a model that timm knows. For a Hugging Face model, write "
                f"transformers:{name}"
            )
        return published(name if MODEL_BY_NAME.fullmatch(name) else f"timm:{name}"), {}
    if path.suffix.lower() == ".onnx":
        described = reader.read(path).contents
        library = "transformers" if described["vitkiln"].get("crop_rounds_down") else "timm"  # Whose crop it has.
        return config_with(f"{library}:onnx", str(path), _input_of_export(described)), {}

    if not (described := read_description(path)):
        raise ModelError(f"{path} has neither {BEST} nor a readable config.json.")
    if "architecture" in described and described.get("model_type") != "timm_wrapper":
        return config_with(f"timm:local-dir:{path}", str(path), _input_of_export(described)), {}
    if described.get("model_type", "vitkiln") != "vitkiln":
        if ours := described.get("vitkiln"):
            return config_with(
                f"transformers:{path}", str(path), _input_of_export({"pretrained_cfg": ours["preprocessing"]})
            ), {}
        return published(f"transformers:{path}"), {}
    raise ModelError(f"{path} does not say how to build its model. Give the config of its run too, as --cfg or `cfg`.")


def _input_of_export(described: dict[str, Any]) -> list[Any]:
    """The keys that decide the kind of input. The rest of the preprocessing follows the weights, as always."""
    opts = ["DATA.IN_CHANS", timm_pretrained_cfg(described).get("input_size", [3])[0]]
    if naflex := described.get("vitkiln", {}).get("naflex"):
        opts += ["DATA.NAFLEX.ENABLED", True, "DATA.NAFLEX.EVAL_SEQ_LEN", naflex["seq_len"]]
        opts += ["DATA.NAFLEX.PATCH_SIZE", naflex["patch_size"]]
    return opts
