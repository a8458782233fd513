"""The config that weights describe, for `load`, `--resume` without `--cfg`, and a teacher given by its weights."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
from yacs.config import CfgNode

from vitkiln.config import get_config, with_values
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.validators import MODEL_BY_NAME
from vitkiln.utils.errors import ModelError
from vitkiln.utils.storage.places import local_weights

from .checkpoint.files import BEST, read_stored_config
from .checkpoint.stored_config import config_from_checkpoint

WEIGHTS_SUFFIXES = (".pth", ".pt", ".ckpt", ".onnx", ".safetensors")


def config_of_weights(args: Namespace, reader: WeightsReader) -> tuple[CfgNode, dict[str, str]]:
    """For `args.resume` without a config file. The second result is as in `config_from_checkpoint`."""
    source, path = args.resume, Path(local_weights(args.resume)).expanduser()
    if (path / BEST).is_file():
        path /= BEST
    elif path.name == "model.safetensors":
        path = path.parent

    def config_with(cfg: str, resume: str, opts: Sequence[Any] = ()) -> CfgNode:
        given = {"cfg": cfg, "resume": resume, "opts": [*opts, *(args.opts or ())]}
        return with_values(get_config(Namespace(**vars(args) | given)), {"TRAIN.AUTO_RESUME": False})

    if not path.exists():
        if path.is_absolute() or path.suffix in WEIGHTS_SUFFIXES or (path.parent.name and path.parent.is_dir()):
            raise ModelError(f"There is no {source}.")
        if not MODEL_BY_NAME.fullmatch(source) and not timm.is_model(source):
            raise ModelError(
                f"{source} is neither a file nor a model that timm knows. For a Hugging Face model, write "
                f"transformers:{source}"
            )
        return config_with(source if MODEL_BY_NAME.fullmatch(source) else f"timm:{source}", ""), {}
    if path.suffix.lower() == ".onnx":
        described = reader.read(path).contents
        library = "transformers" if described["vitkiln"].get("crop_rounds_down") else "timm"  # Whose crop it has.
        return config_with(f"{library}:onnx", str(path), _input_of_export(described)), {}
    if path.is_file():
        stored = read_stored_config(str(path), reader)
        return config_from_checkpoint(stored, Namespace(**vars(args) | {"resume": str(path)}))

    described = _read_description(path)
    if "architecture" in described:
        return config_with(f"timm:local-dir:{path}", str(path), _input_of_export(described)), {}
    if described.get("model_type", "vitkiln") != "vitkiln":
        if ours := described.get("vitkiln"):
            return config_with(
                f"transformers:{path}", str(path), _input_of_export({"pretrained_cfg": ours["preprocessing"]})
            ), {}
        return config_with(f"transformers:{path}", ""), {}
    raise ModelError(f"{path} does not say how to build its model. Give the config of its run too, as --cfg or `cfg`.")


def _read_description(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        raise ModelError(f"{folder} has neither {BEST} nor a readable config.json.") from None


def _input_of_export(described: dict[str, Any]) -> list[Any]:
    """The keys that decide the kind of input. The rest of the preprocessing follows the weights, as always."""
    opts = ["DATA.IN_CHANS", described.get("pretrained_cfg", {}).get("input_size", [3])[0]]
    if naflex := described.get("vitkiln", {}).get("naflex"):
        opts += ["DATA.NAFLEX.ENABLED", True, "DATA.NAFLEX.EVAL_SEQ_LEN", naflex["seq_len"]]
        opts += ["DATA.NAFLEX.PATCH_SIZE", naflex["patch_size"]]
    return opts
