"""Giving the checkpoints, manifests and lists of earlier formats the entries that today's have."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

from vitkiln.config import saved_values
from vitkiln.data.sources.index import IDENTITY
from vitkiln.utils.arrays import read_array, write_array
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.config.schema import Values, nest
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import stamp_of
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import is_url

_LISTED = np.dtype([("stamp", "<u8"), ("name", "<u4"), ("checksum", "<u4"), ("sides", "<u4")])


def upgrade_config(saved: str) -> str:
    """Fill in the keys that the YAML of a saved config lacks. Text that is no config stays as it is."""
    if not (values := saved_values(saved)):
        return saved
    values = _unsaved_keys() | values
    if values["DATA.UNLABELLED"] and values.get("DISTILL.TEACHER_LOGITS_PATH"):
        values["DISTILL.HARD_LABEL_WEIGHT"] = 0.0  # It was ignored then, and is refused now.
    if values.get("DISTILL.TEACHER_LOGITS_PATH") and values.get("AUG.MIXUP_MODE") == "batch":
        values["AUG.MIXUP_MODE"] = "pair"  # The run mixed so, though its config did not show it.
    return yaml.safe_dump(nest(values))


@cache
def _unsaved_keys() -> Values:
    return dict(yaml.safe_load(Path(__file__).with_name("unsaved_keys.yaml").read_bytes()))


def upgrade_checkpoint(contents: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return the contents with today's entries. The split needs the data, so `with_recorded_split` adds it later."""
    if contents.get("format_version") != 1:
        return contents
    best = contents.get("best") or {"metric": "acc1", "mode": "max", "value": contents.get("best_acc1")}
    contents = contents | {"best": {"line": _logged_line(path.parent, contents.get("step"))} | best}
    if isinstance(contents.get("config"), str):
        contents["config"] = upgrade_config(contents["config"])
        values = saved_values(contents["config"])
        if not values.get("MODEL.RESUME"):  # A resume without a config file forgot the starting weights.
            library = "transformers" if values.get("MODEL.TYPE") == "transformers" else "timm"
            keys = f"MODEL.{library.upper()}"
            is_published = values.get(f"{keys}.PRETRAINED") and not values.get("MODEL.FACTORY")
            published = f"{library}:{values.get(f'{keys}.NAME')}" if is_published else ""
            contents["starting_weights"] = {"name": values.get("MODEL.PRETRAINED") or published, "hash": ""}
    return contents


def earlier_teachers(identity: dict[str, Any], resume: str, output: str, start: str) -> list[str]:
    """Return the weights that a teacher's name may have meant, if its recorded identity has no `layers`.

    A run's folder then meant the plain weights of its best checkpoint. A config meant its `resume`, else the newest
    checkpoint in its `output`, else its `start`.
    """
    if not identity or "layers" in identity:
        return []
    if resume:
        is_folder = Path(resume).is_dir() or (is_url(resume) and not resume.endswith(".pth"))
        return [f"{resume}/ckpt_best.pth" if is_folder else resume]
    checkpoints = list(map(str, local_path(output).glob("ckpt_*epoch_*.pth")))
    checkpoints.sort(key=lambda name: list(map(int, re.findall(r"epoch_(\d+)", name))), reverse=True)
    return [*checkpoints, start] if start else checkpoints


def _logged_line(folder: Path, step: int | None) -> dict[str, float]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        for line in map(json.loads, (folder / "metrics.jsonl").read_bytes().splitlines()):
            if (line["split"], line["step"]) == ("val", step) and "scored" not in line:
                return {name: value for name, value in line.items() if name not in ("split", "epoch", "step")}
    return {}


def group_parameters_as_before(checkpoint: dict[str, Any], model: Any) -> None:
    """Group a transformers model's parameters as they were, if the checkpoint does not name its optimiser's."""

    def depths(module: Any, coarse: bool = False) -> Any:
        blocks, depth_of = set[str](), {}
        for name, _ in module.named_parameters():
            blocks.update(re.findall(r"^.*?\.(?:layers?|blocks?)\.\d+", name))
            depth_of[name] = len(blocks) + name.startswith(tuple(module.classifier_names))
        return depth_of.__getitem__

    for module in model.modules() if "parameter_names" not in checkpoint else ():
        if type(module).__name__ == "HuggingFaceModel":
            module.no_weight_decay_keywords = {"position_embedding", "_token"}.copy
            module.group_matcher = partial(depths, module)


def upgrade_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Bring the contents of a store's manifest.json up to date, in place, and return them."""
    if fields["format_version"] < 5:
        fields["content"] = {"DATA.SAMPLING": "uniform"} | fields["content"]
        if accuracy := fields.get("teacher_accuracy"):
            # The identity of a split was its size alone, or ended in a checksum of a sample.
            accuracy["of"] = re.sub(
                r"^(\d+ [0-9a-f]{16}) \w+$", r"\1", accuracy.get("of", f"{accuracy.get('samples')} ")
            )
        if fields["probes"].get("read_version", 1) == 1:  # It decoded some kinds of file otherwise.
            pixels = fields["probes"]["pixels"].items()
            fields["probes"]["pixels"] = {name: text for name, text in pixels if not name.startswith("decoding")}
    return fields


def upgraded_list(path: Path) -> Path:
    """Return where to read a store's list of images. One with checksums and no ids is converted in the cache."""
    if path.exists() or not (old := path.with_suffix(".list")).exists():
        return path
    path = cache_folder() / f"list-1-{hashlib.sha256(ascii((old, stamp_of(old))).encode()).hexdigest()[:24]}"
    with writing_to_cache(path):
        try:
            read_array(path, IDENTITY)
        except (FileNotFoundError, DataError):
            rows = np.zeros(len(listed := read_array(old, _LISTED)), IDENTITY)
            rows["checksum"] = listed["checksum"]
            write_array(path, rows)
    return path


def whole_match(folder: Path, fingerprint: str = "*") -> NDArray[np.int32] | None:
    """Return each stored image's index in the data with that fingerprint, or else in the data that was saved last.

    Earlier releases kept such a whole array for each state of the data, where today's stores keep only the changes.
    """
    paths = sorted(folder.glob(f"data_{fingerprint}.match"), key=lambda path: path.stat().st_mtime_ns)
    return read_array(paths[-1], "<i4") if paths else None
