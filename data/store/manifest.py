"""A store's record of how it was made, and the comparison of two such records."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.augment.recipe import Recipe
from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.build import target_for
from vitkiln.data.migrations.files import upgrade_manifest
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES, taught_outputs
from vitkiln.data.store.patches import PatchFormat, read_projection
from vitkiln.data.store.records import RecordFormat, record_format
from vitkiln.utils.errors import DataError, format_too_new
from vitkiln.utils.random import DRAWS_VERSION
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import UNFOLLOWED

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
TEACHER_SPLITS = "teacher_splits.json"
IMAGE_COUNT = "training images"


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
    target: str = "logits"  # The first output. Logits have the `stored_as` of their kind of label.
    width: int = 0  # Of an embedding.
    unlabelled: bool = False
    further_outputs: list[str] = field(default_factory=list)
    patches: dict[str, Any] = field(default_factory=dict)  # `tokens`, `components`, `width` and the projection's hash.

    @property
    def outputs(self) -> list[str]:
        return [self.target if self.target in (EMBEDDING, PATCHES) else LOGITS, *self.further_outputs]

    @property
    def widths(self) -> dict[str, int]:
        widths = {LOGITS: len(self.classes), EMBEDDING: self.width, PATCHES: self.patches.get("width", 0)}
        return {output: widths[output] for output in self.outputs}

    @property
    def first_size(self) -> int:
        """The number of images that the store began with."""
        return int(self.content[IMAGE_COUNT])

    def suffix(self, output: str) -> str:
        return "logits" if output == self.outputs[0] else output

    def pooled_format(self, output: str) -> RecordFormat:
        """That of validation images, whose patches are kept as their mean."""
        return record_format(self.target if output == LOGITS else output, self.topk, self.widths[output])

    def view_format(self, output: str, folder: Path) -> RecordFormat | PatchFormat:
        if output == PATCHES:
            return PatchFormat(self.patches["tokens"], read_projection(folder, self.patches["projection"]))
        return self.pooled_format(output)

    def serves(self, config: CfgNode) -> bool:
        return set(targets_of(config)) <= {self.target, *self.further_outputs}


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        refuse_tinyvit(folder)
        raise DataError(f"DISTILL.TEACHER_LOGITS_PATH: {folder} holds no logit store. Run save-logits first.")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return Manifest(**upgrade_manifest(fields))
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or save the logits again.") from None
    raise format_too_new(path, version, FORMAT_VERSION)


def teacher_history(folder: Path) -> list[SplitRecord]:
    """What the store's teacher was trained on, as far as that is recorded."""
    try:
        return list(map(SplitRecord.read, json.loads((folder / TEACHER_SPLITS).read_bytes())))
    except FileNotFoundError:
        return []
    except ValueError:
        raise DataError(f"{folder / TEACHER_SPLITS} is damaged. Restore it, or save the logits again.") from None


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
    content = {"version of the draws": DRAWS_VERSION, IMAGE_COUNT: len(dataset)}
    for name, key in SCHEMA.keys.items():
        if key.view and stage_is_on[key.view]:
            content[name] = values[name]
    # For these two, what is in effect may differ from the config.
    in_effect: dict[str, Any] = {"DATA.APPLY_EXIF": dataset.decoding.exif}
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


def store_folder(config: CfgNode) -> Path:
    return local_path(config.DISTILL.TEACHER_LOGITS_PATH)


def existing_manifest(config: CfgNode) -> Manifest | None:
    """Evaluating a checkpoint needs no store, so one at a URL that only the checkpoint names counts as none."""
    if not config.DISTILL.TEACHER_LOGITS_PATH or config.DISTILL.TEACHER_LOGITS_PATH.startswith(UNFOLLOWED):
        return None
    return read_manifest(folder) if ((folder := store_folder(config)) / MANIFEST).is_file() else None


def targets_of(config: CfgNode) -> list[str]:
    """What a store for this config holds, in the manifest's words."""
    return [target_for(config).stored_as if output == LOGITS else output for output in taught_outputs(config)]


def other_targets(stored: Manifest, config: CfgNode) -> str:
    held, wanted = (", ".join(side) for side in ([stored.target, *stored.further_outputs], targets_of(config)))
    return f"DISTILL.TARGET: {held} in the store, {wanted} in this run"
