"""Reading weights from a checkpoint, a safetensors file, an export or timm's hub."""

import errno
import hashlib
import os
import re
import zipfile
from argparse import Namespace
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from yacs.config import CfgNode

from vitkiln.config import saved_values
from vitkiln.data.migrations.files import upgrade_checkpoint
from vitkiln.data.sources.entries import canonical
from vitkiln.data.sources.labels import read_class_names
from vitkiln.models.heads import MEAN, STD, unfold_units
from vitkiln.models.huggingface import Tensors, read_pretrained
from vitkiln.models.onnx import OnnxModel
from vitkiln.models.published import describe_processor, not_timms, read_description, timm_classes, timm_pretrained_cfg
from vitkiln.models.weights.names import find_weights, is_chosen
from vitkiln.utils.errors import DataError, ModelError, RunError
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_weights

# Besides tensors and plain data, these classes may be unpickled: Swin and TinyViT store their config, and timm its
# flags. torch's restricted unpickler cannot fill a subclass of dict, so a YACS node is read as an OrderedDict.
_HARMLESS_CLASSES: list[Any] = [(OrderedDict, "yacs.config.CfgNode"), Namespace]


@dataclass(frozen=True)
class Weights:
    """The tensors of any source, with what it says about them."""

    origin: str
    tensors: Tensors
    classes: list[str] | None = None  # Of the head, if the source names them.
    contents: dict[str, Any] = field(default_factory=dict)  # All that the file, or an export's config.json, holds.
    extra_state: dict[str, Any] = field(default_factory=dict)  # What modules' `get_extra_state` added to the tensors.
    units: tuple[torch.Tensor, torch.Tensor] | None = None  # A regression model's mean and standard deviation.
    model: OnnxModel | None = None  # An ONNX file gives a whole model in place of tensors.
    is_ema: bool = False  # Whether the tensors are a checkpoint's EMA, and not its plain ones.

    @property
    def embedding_width(self) -> int:
        """If the head is no classifier but the projection to a teacher's embedding, its outputs. Otherwise 0."""
        width = self.contents.get("embedding_width")
        return width if isinstance(width, int) else 0

    def with_state(self, origin: str, state: dict[str, Any]) -> "Weights":
        """Return a copy with this state dict, split into the tensors, the units and any other state."""
        tensors = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
        extra = {name: value for name, value in state.items() if name.endswith("_extra_state") and name not in tensors}
        units = (tensors.pop(MEAN), tensors.pop(STD)) if {MEAN, STD} <= tensors.keys() else None
        return replace(self, origin=origin, tensors=tensors, extra_state=extra, units=units)

    def with_ema(self, wanted: bool) -> "Weights":
        """Choose between a vitkiln checkpoint's plain weights and their EMA."""
        if wanted == self.is_ema:
            return self
        if wanted and not self.has_ema:
            raise RunError(f"--ema: {self.origin} holds no EMA weights.")
        return replace(self.with_state(self.origin, self.contents["model_ema" if wanted else "model"]), is_ema=wanted)

    @property
    def has_ema(self) -> bool:
        return isinstance(self.contents.get("format_version"), int) and bool(self.contents.get("model_ema"))

    def as_asked_by(self, config: CfgNode) -> "Weights":
        """Choose the plain or the EMA weights by `TEST.USE_EMA`, if that is set."""
        return self.with_ema(config.TEST.USE_EMA) if config.TEST.USE_EMA or is_chosen(config, "TEST.USE_EMA") else self

    def with_class_list(self, file: str) -> "Weights":
        """Name the head's classes from `MODEL.CLASS_LIST`, unless the weights name their own."""
        # A checkpoint names its classes, and its run's config may still name the list of the pretrained weights.
        run = saved_values(self.contents.get("config")) if "plan" in self.contents else {}
        if not file or (self.classes and file == run.get("MODEL.CLASS_LIST")):
            return self
        listed = read_class_list(Path(file))
        if self.classes and list(self.classes) != listed:
            log.warning(f"{self.origin} names its own classes, so the others in MODEL.CLASS_LIST are not used.")
        return replace(self, classes=self.classes or listed)


def read_class_list(path: Path) -> list[str]:
    try:
        names = read_class_names(path, "MODEL.CLASS_LIST", complete=True).values()
    except DataError as error:
        raise ModelError(str(error)) from None
    # ImageNet's own list describes each wnid after it.
    return [wnid[0] if (wnid := re.match(r"n\d{8}\b", name)) else canonical(name) for name in names]


def hash_of(state: dict[str, Any]) -> str:
    """Return 16 hex digits that identify a state dict's tensors."""
    digest = hashlib.sha256()
    for tensor in state.values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def is_by_ema(checkpoint: dict[str, Any]) -> bool:
    """Return whether the EMA weights set the best score, and the plain ones did not."""
    best = checkpoint.get("best", {})
    line = best.get("line", {})
    return bool(line and line.get(best["metric"]) != best["value"])


class WeightsReader:
    """Reads each source once, however many steps of a job's start-up look at it."""

    def __init__(self) -> None:
        self._read: dict[str, Weights] = {}

    def read(self, name: str | Path) -> Weights:
        """Return the weights that the name means. Those of a run are its EMA if that set the best score."""
        source, run = find_weights(name)
        if (key := os.path.realpath(source)) not in self._read:
            self._read[key] = read_weights(source)
        weights = self._read[key]
        return weights.with_ema(bool(run) and weights.has_ema and is_by_ema(weights.contents))

    def clear(self) -> None:
        """Free the memory, once the model has its weights."""
        self._read.clear()


def read_weights(source: str) -> Weights:
    """Read a file, a folder or a name in timm or transformers."""
    path = Path(source := local_weights(source))
    if path.is_file() and path.suffix.lower() == ".onnx":
        return _read_onnx(path)
    if path.is_file() and path.suffix.lower() != ".safetensors":
        return _find_state_dict(upgrade_checkpoint(_read_pickle(path), path), source)
    if path.is_file() and path.name != "model.safetensors":
        return _read_safetensors(path, {})
    if path.exists():
        return _read_folder(path if path.is_dir() else path.parent)
    library, _, name = source.partition(":")
    if library == "transformers":
        return _read_transformers(name)
    source = name if library == "timm" else source
    if not source.startswith(("hf-hub:", "hf_hub:", "local-dir:")) and not timm.is_model(source):
        raise ModelError(f"{source} is neither a file nor a model that timm knows.")
    try:
        model: Any = timm.create_model(source, pretrained=True)
    except KeyError:
        raise not_timms(source) from None
    except (RuntimeError, OSError, ValueError) as error:
        raise ModelError(f"Cannot fetch {source}: {error}") from None
    return Weights(
        source, model.state_dict(), timm_classes(model.pretrained_cfg), {"pretrained_cfg": model.pretrained_cfg}
    )


def _read_folder(folder: Path) -> Weights:
    """Read one of our exports, or a folder of timm's or transformers'."""
    described, file = read_description(folder), folder / "model.safetensors"
    if not described and (folder / "config.json").exists():
        raise ModelError(f"Cannot read {folder / 'config.json'}.")
    if "vitkiln" in described:
        return _read_safetensors(file, described)
    if "architecture" in described and not file.exists():  # timm knows the other names of its files.
        return read_weights(f"local-dir:{folder}")
    if "architecture" in described:
        found = timm_pretrained_cfg(described)
        return _read_safetensors(file, {"pretrained_cfg": found, "label_names": timm_classes(found)})
    if "architectures" in described and "auto_map" not in described:
        return _read_transformers(str(folder))
    return _read_safetensors(file, described)


def _read_transformers(name: str) -> Weights:
    described = read_description(name)
    if Path(name).exists() and described.keys() & {"architecture", "vitkiln"}:
        return _read_folder(Path(name))
    if "architecture" in described and described.get("model_type") != "timm_wrapper":
        return read_weights(f"hf-hub:{name}")
    if "architecture" in described:
        try:
            return _read_folder(Path(hf_hub_download(name, "model.safetensors")).parent)
        except OSError as error:
            raise ModelError(f"Cannot fetch {name}: {error}") from None
    tensors, classes = read_pretrained(name)
    return Weights(name, tensors, classes, {"pretrained_cfg": describe_processor(name, required=False)})


def checksums_hold(file: Path | BinaryIO) -> bool:
    """Check the checksums of a checkpoint's zip file. torch writes them, but does not check them when it loads."""
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception as error:
        if not _is_damage(error):
            raise
        return False


def _is_damage(error: Exception) -> bool:
    """Return whether the file is at fault, not the disk or memory. Damage can make a reader raise nearly anything."""
    if isinstance(error, OSError):
        return error.errno in (None, errno.EINVAL)  # EINVAL comes from a seek to a damaged offset.
    return not isinstance(error, MemoryError) and "can't allocate memory" not in str(error)


def _read_pickle(path: Path) -> dict[str, Any]:
    """Unpickle only tensors and plain data."""
    with open(path, "rb") as file:
        try:
            with torch.serialization.safe_globals(_HARMLESS_CLASSES):
                contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            if not _is_damage(error):
                raise
            if unsafe := re.search(r"GLOBAL (\S+)", str(error)):
                advice = "Save its tensors alone, and pass those."
                raise ModelError(f"{path} would run {unsafe[1]} when loaded. {advice}") from None
            raise ModelError(f"{path} is damaged, or is not a checkpoint.") from None
        if not isinstance(contents, dict):
            raise ModelError(f"{path} is not a checkpoint.")
        # Only our own are checked, because other programs may save without checksums.
        if isinstance(contents.get("format_version"), int) and not checksums_hold(file):
            raise ModelError(f"{path} is damaged: its checksums fail. Restore it, or use an earlier checkpoint.")
    return contents


def _read_safetensors(path: Path, described: dict[str, Any]) -> Weights:
    ours = described.get("vitkiln") or {}
    try:
        if "preprocessing" in ours:
            # It is in transformers' format, and only that library knows how the file's names become its modules'.
            tensors, _ = read_pretrained(str(path.parent))
            described["pretrained_cfg"] = ours["preprocessing"]
        else:
            tensors = load_file(path)
        if "units" in ours:
            tensors = unfold_units(tensors, ours["units"])
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise ModelError(f"Cannot read {path}: {error}") from None
    return _find_state_dict({**described, "model": tensors, "classes": described.get("label_names")}, str(path))


def _read_onnx(path: Path) -> Weights:
    model = OnnxModel(path)
    if not (described := model.metadata()):
        raise ModelError(f"{path} was not exported by vitkiln, so its preprocessing and classes are unknown.")
    if "output_std" in described["vitkiln"]:
        model.register_buffer(STD, torch.tensor(described["vitkiln"]["output_std"]))
    ours = {name: value for name, value in described["vitkiln"].items() if name != "factory"}  # It needs no code.
    contents = {"pretrained_cfg": described["preprocessing"], "vitkiln": ours, "classes": described["label_names"]}
    return Weights(str(path), {}, described["label_names"] or None, contents, model=model)


def _find_state_dict(contents: dict[str, Any], origin: str) -> Weights:
    """Take the state dict from a file's contents. It may be all of them, or lie under one of the usual names."""
    state = next((contents[name] for name in ("model", "state_dict") if isinstance(contents.get(name), dict)), contents)
    if not any(isinstance(value, torch.Tensor) for value in state.values()):  # Under other names, they become prefixes.
        inner = {outer: value for outer, value in state.items() if isinstance(value, dict)}
        state = {f"{outer}.{name}": value for outer, part in inner.items() for name, value in part.items()}
    if not isinstance(contents.get("format_version"), int) and "vitkiln" not in contents:
        # Other programs save models inside DDP or torch.compile. In our files, `module.` is part of the real name.
        state = {re.sub(r"^(module\.|_orig_mod\.)+", "", str(name)): value for name, value in state.items()}
    classes = contents.get("classes")  # Other programs may keep anything under that name.
    names = list(map(str, classes)) if isinstance(classes, list | tuple) else None
    if "embedding_width" in contents:  # The classes are then only those of its data.
        names = None
    return Weights(origin, {}, names, contents).with_state(origin, state)
