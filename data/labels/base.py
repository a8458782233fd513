"""`Target`: what the data pipeline needs to know about one kind of label, from a table's cell to a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from yacs.config import CfgNode

from vitkiln.data.labels.class_names import class_named
from vitkiln.data.labels.parser import FlagMeaning
from vitkiln.data.sources.entries import NO_CLASS, Doubt, Listed
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import ImageT, LabelFile, LabelRows, RawRows
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import Column, find_class_columns
from vitkiln.data.sources.tables.table import Table
from vitkiln.utils.errors import DataError

UNLABELLED = -1  # The label of an image that has none, or only a caption.
IGNORED = -100  # Its target: the default `ignore_index` of torch's losses.
Label = Any  # One sample's: a class's index, a tuple of such indices, or an array of numbers.


class PackedLabels(NamedTuple):
    """A split's labels as `pack` writes them."""

    classes: list[str]  # For pack.json.
    rows: Sequence[int]  # For each group of the index, its place in `classes`.
    description: dict[str, Any]  # Further entries of pack.json.


@dataclass(frozen=True)
class Target(ABC):
    """One kind of label. `classes` always means the names of the model's outputs: classes, tags or numeric columns.

    A label passes through the six abstract methods in their order. The other methods have defaults that suit one
    class for each image. To add a kind:

    1. In a new file of this folder, subclass the nearest of `OneClass`, `Tags` and `Numbers`. Set `name` and `key`,
       and override what differs.
    2. Add the class to `KINDS` in build.py, and its key to config.py.
    3. Give it its tasks: see `SupervisedTask` in engine/tasks/supervised.py.

    `find_classes` and `unnamed_classes` are only asked if no checkpoint, teacher or data set brings a class list. So
    a kind to which the order of its classes matters, as it does to grades, must also check that in its task's `setup`.

    A kind reads its settings in `from_config`, and raises a `ConfigError` there for any that do not suit it. Their
    fields have `compare=False`, because two targets of one kind must be equal. `targets` decides whether it smooths.
    """

    name: ClassVar[str]  # In messages and in resolved.json.
    key: ClassVar[str] = ""  # The key under `DATA` that chooses this kind, if it is true or not empty.
    # How a store keeps a teacher's outputs: "logits" for the top K, "values" as floats, and any other name as int8.
    stored_as: ClassVar[str] = "logits"
    pack_entry: ClassVar[str] = ""  # The entry of pack.json that has the classes, and marks a pack of this kind.
    has_labels: ClassVar[bool] = True
    has_classes: ClassVar[bool] = True
    may_lack_classes: ClassVar[bool] = True  # Whether a model that lacks a few of the classes can still be used.
    allows_blanks: ClassVar[bool] = False  # Whether a label's cell may be empty.
    lists_labels: ClassVar[bool] = False  # Whether an image may have several classes.
    needs_whole_image: ClassVar[bool] = False  # Whether a crop or a flip may change the label.

    meaning: FlagMeaning = field(default=FlagMeaning(), compare=False)

    @classmethod
    def from_config(cls, config: CfgNode) -> Self:
        return cls(FlagMeaning(config.DATA.TABLE.UNCERTAIN, config.DATA.TABLE.MIN_SCORE))

    @abstractmethod
    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, Listed]:
        """Parse the labels of a whole table or series of shards. The index groups its images by the results."""

    @abstractmethod
    def find_classes(self, source: Source, dataset: str) -> list[str]:
        """Return the class list of a split. `dataset` is a value of `DATA.DATASET`."""

    @abstractmethod
    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> Sequence[Label]:
        """Match a split to a class list, and return what `label_at` needs: by default, each group's label."""

    @abstractmethod
    def from_item(self, label: Any, label_of: Mapping[str, int]) -> Label:
        """Parse a label of a user's data set, in place of the three steps above.

        Its ValueError completes the sentence "The item has the label X, ...".
        """

    @abstractmethod
    def targets(self, labels: Tensor, mix: Tensor | None, num_classes: int, smoothing: float) -> tuple[Tensor, float]:
        """Return the targets for a batch's labels, and the label smoothing that is left for the loss to apply.

        Under Mixup or CutMix, `mix` has the share of each sample's own image.
        """

    @abstractmethod
    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        """Return up to two lines about one sample of a `Batch`, for the preview."""

    # Reading labels

    @property
    def for_class_maps(self) -> "Target":
        """The target that reads the map files beside Swin's zips."""
        return self

    def find_columns(self, table: Table, columns: list[Column]) -> list[Column]:
        """Return the label columns among a table's unused ones, if no key names them."""
        return find_class_columns(table, columns)

    def unnamed_classes(self, first_label: Callable[[], Any], count: int) -> list[str]:
        """Return the class list of a user's data set that has none. `count` is `MODEL.NUM_CLASSES`."""
        return [str(number) for number in range(count)]

    def check_labels(self, source: Source) -> Iterable[Doubt]:
        """Yield any signs that a split's labels are mistyped, or of another kind."""
        return ()

    def doubts_in(self, classes: Sequence[str], source: Source, train: Source | None) -> Iterable[Doubt]:
        """Yield any signs that `labels_in` would match a split to the wrong classes."""
        return ()

    def validation_classes(self, classes: list[str], val: Source, dataset: str) -> list[str]:
        """Return the class list for a validation split that may belong to another data set."""
        return classes

    def from_text(self, text: str, classes: Sequence[str]) -> Label:
        """Parse a label as `audit` writes it, for `DATA.CORRECTIONS`. Raise a ValueError that says what is wrong."""
        return class_named(text, classes)

    # The labels of a split. `labels` is the result of `labels_in`.

    def describe(self, classes: Sequence[str]) -> str:
        return f"{len(classes)} classes"

    def label_at(self, labels: Sequence[Label], index: Index, image: int) -> Label:
        return labels[index.group_rows[image]]

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        """Return `labels` for an index to which `Index.with_unlabelled` has added its group."""
        return [*labels, UNLABELLED]

    def classes_in(self, label: Label) -> tuple[int, ...]:
        """Return the classes that an image with this label counts for."""
        raise DataError(f"DATA.SAMPLING and TRAIN.CLASS_WEIGHTS need classes, but the labels are {self.name}.")

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        """Return the number of images in each class."""
        return count_classes(list(map(self.classes_in, labels)), index.group_rows, num_classes)

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        return PackedLabels(classes, labels, {})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        """Return the files that hold a label in a WebDataset shard, by their suffixes."""
        return {}

    # Batches

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        return np.array(labels, np.int64)

    def lacks_label(self, label: Label) -> bool:
        """Return whether a sample cannot be trained on or scored."""
        return False

    def blanked(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Change the targets of samples with a weight of 0, so that a plain loss ignores them too."""
        return targets * weights[:, None] if targets.ndim == 2 else targets.masked_fill(weights == 0, IGNORED)


class Unlabelled(Target):
    """The target of images without labels. Only a teacher's outputs can be learned, and the classes are its."""

    name = "missing"
    has_labels = has_classes = False

    def read(self, rows: RawRows[ImageT], file: LabelFile) -> LabelRows[ImageT, str]:
        return ((place, image, NO_CLASS) for place, image, _ in rows)

    def find_classes(self, source: Source, dataset: str) -> list[str]:
        return []

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        return [UNLABELLED]

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> int:
        return UNLABELLED

    def targets(self, labels: Tensor, mix: Tensor | None, num_classes: int, smoothing: float) -> tuple[Tensor, float]:
        return torch.full_like(labels, IGNORED), 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        return "(no label)"

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        return np.zeros(num_classes, np.int64)


def count_classes(sets: Sequence[tuple[int, ...]], of_image: NDArray[Any], num_classes: int) -> NDArray[np.int64]:
    """Return the number of images in each class. `of_image` has each image's index in `sets`."""
    counts = np.zeros(num_classes, np.int64)
    for labels, count in zip(sets, np.bincount(of_image, minlength=len(sets)).tolist(), strict=True):
        for label in labels:
            counts[label] += count
    return counts


def partners(values: Tensor) -> Tensor:
    """Return the row that each sample of a batch is mixed with. Neighbours form pairs."""
    return values.reshape(-1, 2, *values.shape[1:]).flip(1).flatten(0, 1)


def mix_rows(values: Tensor, mix: Tensor) -> Tensor:
    """Blend each row with its partner's. An entry becomes NaN if it is NaN in either of two images that are mixed."""
    shares = mix[:, None]
    return torch.where(shares == 1, values, partners(values).lerp(values, shares))


def as_python(label: Any) -> Any:
    """Convert an array or a tensor to lists and numbers. Anything else stays as it is."""
    return label.tolist() if isinstance(label, np.ndarray | Tensor) else label
