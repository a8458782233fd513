"""Features in the cache. A folder belongs to a backbone with its preprocessing, and a row to an image's id."""

import hashlib
import inspect
import uuid
import zipfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_input_format, eval_shapes
from vitkiln.data.sources.decode import Decoding
from vitkiln.models.head import head_layers
from vitkiln.models.units import MEAN, STD
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.errors import ModelError
from vitkiln.utils.files import atomic_write
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function

FORMAT_VERSION = 2  # It is part of the folder's name, so that another version starts a new one.
_NO_SETTINGS = ("training", "num_classes", "num_labels", "grad_checkpointing", "gradient_checkpointing")


class FeatureCache:
    """Files are only ever added, so any number of jobs may share it."""

    def __init__(self, model: nn.Module, config: CfgNode, dtype: torch.dtype) -> None:
        self.folder = cache_folder() / f"features-{_identity(model, config, dtype)}"

    def read(self, keys: set[int]) -> dict[int, NDArray[np.float32]]:
        found: dict[int, NDArray[np.float32]] = {}
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with open(path, "rb") as file, np.load(file) as saved:
                    stored = saved["keys"].tolist()
                    if rows := [row for row, key in enumerate(stored) if key in keys]:
                        found.update(zip((stored[row] for row in rows), saved["features"][rows], strict=True))
            except (zipfile.BadZipFile, ValueError, KeyError, EOFError):
                log.warning(f"{path} is damaged, so its images are run again.")
                path.unlink(missing_ok=True)
        return found

    def add(self, keys: NDArray[np.uint64], features: NDArray[np.float32]) -> None:
        with writing_to_cache(self.folder):
            self.folder.mkdir(exist_ok=True)
            with atomic_write(Path(self.folder, f"{uuid.uuid4().hex}.npz")) as file:
                np.savez(file, keys=keys, features=features)


def _identity(model: nn.Module, config: CfgNode, dtype: torch.dtype) -> str:
    """A hash of all that decides an image's features. The head is left out, since it changes with the classes."""
    head = head_layers(model, config.MODEL.NUM_CLASSES)
    preprocessing = (Decoding.from_config(config), eval_shapes(config), build_eval_crop(config))
    # Another activation, say, changes no weight. So the layers, their settings and a user's code count too.
    layers = [(name, type(layer), _settings_of(layer)) for name, layer in model.named_modules() if name not in head]
    described = [FORMAT_VERSION, preprocessing, build_input_format(config), dtype, layers, version("timm")]
    described += [config.MODEL.TIMM.ARGS, config.CUSTOM, _source_of(model, config) if config.MODEL.FACTORY else ""]
    if config.MODEL.TYPE == "transformers" and not config.MODEL.FACTORY:
        described.append(version("transformers"))
    digest = hashlib.sha256(ascii(described).encode())
    for name, value in model.state_dict().items():
        if name.rpartition(".")[0] not in head and name not in (MEAN, STD):
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data if is_tensor else ascii(value).encode())
    return digest.hexdigest()[:24]


def _settings_of(layer: nn.Module) -> list[Any]:
    """Such as its number of attention heads, which a transformers model may keep in its config."""
    own = vars(layer) | (
        vars(layer.config) if type(layer).__module__.startswith("transformers.") and hasattr(layer, "config") else {}
    )
    plain = {name: value for name, value in own.items() if isinstance(value, bool | int | float | str | tuple | None)}
    settings = [(name, value) for name, value in sorted(plain.items()) if name not in _NO_SETTINGS and name[0] != "_"]
    return [layer.extra_repr(), [setting for setting in settings if " at 0x" not in ascii(setting)]]


def _source_of(model: nn.Module, config: CfgNode) -> list[str]:
    sources = []
    factory: Any = load_function("MODEL.FACTORY", config.MODEL.FACTORY, ModelError)
    for kind in dict.fromkeys([factory, *map(type, model.modules())]):
        if not getattr(kind, "__module__", "").startswith(("torch.", "timm.")):
            with suppress(OSError, TypeError):  # A class that was typed at a prompt has no file.
                sources.append(Path(inspect.getfile(kind)).read_text("utf-8"))
    return sources
