"""A store's record of how it was made."""

import json
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.migrations.files import upgrade_manifest
from vitkiln.data.sources.identity import with_ids
from vitkiln.data.splits.record import SplitRecord
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES, DistillTargets
from vitkiln.data.store.patches import PatchFormat, patch_record_type, read_projection
from vitkiln.data.store.records import RecordFormat, record_format
from vitkiln.data.store.stored_images import list_path
from vitkiln.utils.config.schema import Values
from vitkiln.utils.errors import DataError, format_too_new
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.storage.urls import UNFOLLOWED

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
TEACHER_SPLITS = "teacher_splits.json"
IMAGE_COUNT = "training images"
TOPK, TOKENS, COMPONENTS = "DISTILL.LOGITS_TOPK", "DISTILL.PATCH_TOKENS", "DISTILL.PATCH_COMPONENTS"


@dataclass(frozen=True)
class Manifest:
    """A store's folder, and the entries of its manifest.json."""

    folder: Path
    teacher: dict[str, Any]
    topk: int
    content: dict[str, Any]  # The settings that decide the views, which a student must share, and `IMAGE_COUNT`.
    fingerprint: str
    framing: dict[str, Any]  # A `Framing`, which a student takes from the store instead of its own config.
    classes: list[str]
    probes: dict[str, Any]  # From `sample_rendering`.
    teacher_accuracy: dict[str, Any] = field(default_factory=dict)  # A `val` line. Its `of` says of which images.
    format_version: int = FORMAT_VERSION
    target: str = LOGITS  # The first output. Logits have the `stored_as` of their kind of label.
    width: int = 0  # Of an embedding.
    unlabelled: bool = False
    further_outputs: list[str] = field(default_factory=list)
    patches: dict[str, Any] = field(default_factory=dict)  # `tokens`, `components`, `width` and the projection's hash.

    def to_json(self) -> bytes:
        return json.dumps({name: value for name, value in vars(self).items() if name != "folder"}, indent=1).encode()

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

    @property
    def lists_images(self) -> bool:
        return list_path(self.folder, 0).exists()

    @property
    def record_sizes(self) -> Values:
        """The keys that decided the size of its records, with the values that were in effect."""
        sizes = {TOPK: self.topk} if self.target == LOGITS else {}
        if self.patches:
            sizes |= {TOKENS: self.patches["tokens"], COMPONENTS: self.patches["components"]}
        return sizes

    @property
    def bytes_per_view(self) -> int:
        types = [self.pooled_format(output).dtype for output in self.outputs if output != PATCHES]
        if self.patches:
            types.append(patch_record_type(self.patches["tokens"], self.patches["components"]))
        return sum(each.itemsize for each in types)

    def suffix(self, output: str) -> str:
        """Return how the names of that output's files end."""
        return "logits" if output == self.outputs[0] else output

    def pooled_format(self, output: str) -> RecordFormat:
        """Return the format for validation images, whose patches are kept as their mean."""
        return record_format(self.target if output == LOGITS else output, self.topk, self.widths[output])

    def view_format(self, output: str) -> RecordFormat:
        """Return the format for training views."""
        if output == PATCHES:
            return PatchFormat(self.patches["tokens"], read_projection(self.folder, self.patches["projection"]))
        return self.pooled_format(output)

    def missing_targets(self, targets: DistillTargets) -> list[str]:
        """Return a line that says so if the store lacks one of these outputs, and otherwise no line."""
        held = [self.target, *self.further_outputs]
        if set(targets.stored_as) <= set(held):
            return []
        return [f"DISTILL.TARGET: {', '.join(held)} in the store, {', '.join(targets.stored_as)} in this run"]

    def accuracy_on(self, val_set: Images) -> dict[str, Any]:
        """Return the teacher's `val` line if it was scored on these images, and otherwise an empty one."""
        accuracy = self.teacher_accuracy
        return accuracy if accuracy and validation_identity(val_set).startswith(accuracy["of"]) else {}

    def teacher_history(self) -> list[SplitRecord]:
        """Return what the teacher was trained on, as far as that is recorded."""
        path = self.folder / TEACHER_SPLITS
        try:
            return list(map(SplitRecord.read, json.loads(path.read_bytes())))
        except FileNotFoundError:
            return []
        except ValueError:
            raise DataError(f"{path} is damaged. Restore it, or save the logits again.") from None


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        refuse_tinyvit(folder)
        raise DataError(f"DISTILL.TEACHER_LOGITS_PATH: {folder} holds no logit store. Run save-logits first.")
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields["format_version"]) <= FORMAT_VERSION:
            return Manifest(folder, **upgrade_manifest(fields))
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"{path} is damaged ({error}). Restore it, or save the logits again.") from None
    raise format_too_new(path, version, FORMAT_VERSION)


def find_manifest(location: str) -> Manifest | None:
    """Return the manifest of the store at a path or URL, if there is one.

    Evaluating a checkpoint needs no store, so one at a URL that only the checkpoint names counts as none.
    """
    if not location or location.startswith(UNFOLLOWED):
        return None
    folder = local_path(location)
    return read_manifest(folder) if (folder / MANIFEST).is_file() else None


def refuse_tinyvit(folder: Path) -> None:
    if any(folder.glob("logits_top*_epoch*")) or any(folder.glob("**/rank*-keys.txt")):
        raise DataError(
            f"{folder} is a logit store from TinyViT. It holds seeds for TinyViT's own augmentation code and no record "
            "of its settings, so its views cannot be replayed here. Run save-logits into another folder."
        )


def validation_identity(dataset: Images) -> str:
    """Return what a teacher's score belongs to: the images' names, labels and ids."""
    if not isinstance(dataset, ImageDataset):
        return dataset.identity
    return f"{dataset.identity}, ids {zlib.crc32(with_ids(dataset.source, reads=False).identities['id'].tobytes()):08x}"


def store_differences(stored: Values, wanted: Values) -> list[str]:
    """Return a line for each setting that differs. One that a side lacks belongs to a stage that is off there."""

    def comparable(value: Any) -> Any:
        return sorted(value.split("-")) if isinstance(value, str) else value  # A policy's options have no order.

    return [
        f"{name}: {stored.get(name, 'off')} in the store, {wanted.get(name, 'off')} in this run"
        for name in stored | wanted
        if comparable(stored.get(name)) != comparable(wanted.get(name))
    ]
