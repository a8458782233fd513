"""`load`: a `Predictor` from weights alone. The command line finds the config of `--resume` in the same way."""

import json
from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from yacs.config import CfgNode

from vitkiln.config import config_from_checkpoint, get_config, with_values
from vitkiln.data.loading.prefetch import default_device
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.validators import MODEL_BY_NAME
from vitkiln.utils.errors import ModelError
from vitkiln.utils.log import library_logging, log
from vitkiln.utils.messages import code_not_given

from .checkpoint.files import BEST, read_stored_config
from .checkpoint.state import is_by_ema
from .inference import load_trained
from .predictor import Predictor


def load(
    weights: str | Path, opts: Sequence[Any] | Mapping[str, Any] | None = None, *, cfg: str | Path | None = None
) -> Predictor:
    """`weights` is a checkpoint, a run's folder, an export, a name in timm, `timm:NAME` or `transformers:NAME`.

    `opts` (KEY, VALUE, KEY, VALUE, ...) win over what the weights record. Weights that do not describe their model,
    such as a bare state dict, need its `cfg` file. A run's folder stands for the weights that set its best score.
    """
    # Spawned workers would import the caller's script again.
    given = [word for pair in opts.items() for word in pair] if isinstance(opts, Mapping) else opts or ()
    args = Namespace(cfg=cfg, resume=str(weights), opts=["DATA.START_METHOD", "default", *given])
    with library_logging():
        reader = WeightsReader()
        if (best := Path(weights, BEST).expanduser()).is_file():
            args.resume = str(best)
            args.opts[:0] = ["TEST.USE_EMA", True] if is_by_ema(reader.read(best).contents) else []
        config, withheld = (get_config(args), {}) if cfg else config_of_weights(args, reader)
        if task := withheld.get("TRAIN.TASK"):
            log.warning(f"`evaluate` will give the usual metrics. {code_not_given(args.resume, {'TRAIN.TASK': task})}")
        device = torch.device("cpu") if config.ONLY_CPU else default_device()
        return Predictor(load_trained(config, device, reader, also_ema=True), device)


def config_of_weights(args: Namespace, reader: WeightsReader) -> tuple[CfgNode, dict[str, str]]:
    """For `args.resume` without a config file. The second result is as in `config_from_checkpoint`."""
    source, path = args.resume, Path(args.resume).expanduser()
    if (path / BEST).is_file():
        path /= BEST
    elif path.name == "model.safetensors":
        path = path.parent

    def config_with(cfg: str, resume: str, opts: Sequence[Any] = ()) -> CfgNode:
        given = {"cfg": cfg, "resume": resume, "opts": [*opts, *(args.opts or ())]}
        return with_values(get_config(Namespace(**vars(args) | given)), {"TRAIN.AUTO_RESUME": False})

    if not path.exists():
        if path.is_absolute() or path.suffix in (".pth", ".pt", ".ckpt", ".onnx", ".safetensors"):
            raise ModelError(f"There is no {source}.")
        if not MODEL_BY_NAME.fullmatch(source) and not timm.is_model(source):
            raise ModelError(
                f"{source} is neither a file nor a model that timm knows. For a Hugging Face model, write "
                f"transformers:{source}"
            )
        return config_with(source if MODEL_BY_NAME.fullmatch(source) else f"timm:{source}", ""), {}
    if path.suffix.lower() == ".onnx":
        return config_with("timm:onnx", str(path), _input_of_export(reader.read(path).contents)), {}
    if path.is_file():
        stored = read_stored_config(str(path), reader)
        return config_from_checkpoint(stored, Namespace(**vars(args) | {"resume": str(path)}))

    described = _read_description(path)
    if "architecture" in described:
        return config_with(f"timm:local-dir:{path}", str(path), _input_of_export(described)), {}
    if "model_type" in described:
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
