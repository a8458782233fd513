"""A store's record of how it was made, and the comparison of two such records."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.errors import DataError
from vitkiln.utils.messages import format_too_new
from vitkiln.utils.random import DRAWS_VERSION

from ..augment.recipe import Recipe
from ..datasets.images import Images
from ..targets.build import target_for
from .records import FloatFormat, RecordFormat, record_format

# Version 2 added the fields below, and 3 records of floats. A store is written in the lowest that can hold it.
FORMAT_VERSION = 3
_NEW_IN_VERSION_2 = {"target": "logits", "width": 0, "unlabelled": False}
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    teacher: dict[str, Any]
    topk: int
    content: dict[str, Any]  # From `describe_content`: what a student must share with the store.
    fingerprint: str
    framing: dict[str, Any]  # A `Framing`, which a student takes from the store instead of its own config.
    classes: list[str]
    probes: dict[str, Any]
    teacher_accuracy: dict[str, Any] = field(default_factory=dict)  # A `val` line. Its `of` says of which images.
    format_version: int = FORMAT_VERSION
    target: str = "logits"
    width: int = 0  # Of an embedding.
    unlabelled: bool = False

    @property
    def record_format(self) -> RecordFormat:
        return record_format(self.target, self.topk, self.width or len(self.classes))

    def to_json(self) -> bytes:
        fields = asdict(self) | {"format_version": 3 if isinstance(self.record_format, FloatFormat) else 2}
        if all(fields[name] == default for name, default in _NEW_IN_VERSION_2.items()):
            fields = {name: fields[name] for name in fields if name not in _NEW_IN_VERSION_2} | {"format_version": 1}
        return json.dumps(fields, indent=1).encode()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        refuse_tinyvit(folder)
        raise DataError(f"DISTILL.TEACHER_LOGITS_PATH: {folder} holds no logit store. Run save-logits first.")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return Manifest(**fields)
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or save the logits again.") from None
    raise format_too_new(path, version, FORMAT_VERSION)


def refuse_tinyvit(folder: Path) -> None:
    if any(folder.glob("logits_top*_epoch*")) or any(folder.glob("**/rank*-keys.txt")):
        raise DataError(
            f"{folder} is a logit store from TinyViT. It holds seeds for TinyViT's own augmentation code and no record "
            "of its settings, so its views cannot be replayed here. Run save-logits into another folder."
        )


def describe_content(config: CfgNode, recipe: Recipe, dataset: Images) -> dict[str, Any]:
    """Everything that decides what each position of an epoch shows.

    The keys of a stage that is switched off are left out, so a student may differ in them.
    """
    stage_is_on = {
        "always": True,
        "augmentation": not config.AUG.NO_AUG,
        "random crop": recipe.crop == "random",
        "jitter": recipe.jitter > 0,
        "mixing": recipe.mixing is not None,
        "repeats": recipe.repeats > 1,
        "erasing": recipe.erasing is not None,
    }
    values = config_values(config)
    content = {"version of the draws": DRAWS_VERSION, "training images": len(dataset)}
    for name, key in SCHEMA.keys.items():
        is_unset = SCHEMA.has(name, Fact.SAVED_IF_SET) and values[name] == key.default  # Older stores lack it too.
        if key.view and stage_is_on[key.view] and not is_unset:
            content[name] = values[name]
    # For these two, what is in effect may differ from the config.
    in_effect: dict[str, Any] = {"DATA.APPLY_EXIF": dataset.exif}
    if recipe.mixing:
        in_effect["AUG.MIXUP_MODE"] = recipe.mixing.mode
    return dict(json.loads(json.dumps(content | in_effect)))  # Through JSON, to compare equal to a stored one.


def store_differences(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    """A line for each setting that differs. One that a side lacks belongs to a stage that is off there."""

    def comparable(value: Any) -> Any:
        return sorted(value.split("-")) if isinstance(value, str) else value  # A policy's options have no order.

    return [
        f"{name}: {stored.get(name, 'off')} in the store, {wanted.get(name, 'off')} in this run"
        for name in stored | wanted
        if comparable(stored.get(name)) != comparable(wanted.get(name))
    ]


def existing_manifest(config: CfgNode) -> Manifest | None:
    folder = Path(config.DISTILL.TEACHER_LOGITS_PATH)
    return read_manifest(folder) if config.DISTILL.TEACHER_LOGITS_PATH and (folder / MANIFEST).is_file() else None


def target_of(config: CfgNode) -> str:
    """What a store for this config holds."""
    return "embedding" if config.DISTILL.TARGET == "embedding" else target_for(config).stored_as
