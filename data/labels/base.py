"""What a target is: all that the pipeline must know of one kind of label, from a table's cell to a batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.labels.flags import FlagMeaning
from vitkiln.data.sources.entries import Doubt, Listed
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import ColumnChooser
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
    """`classes` always means the names of the model's outputs: classes, tags or numeric columns."""

    name: ClassVar[str]
    key: ClassVar[str] = ""  # The key under `DATA` that chooses it.
    stored_as: ClassVar[str] = "logits"  # What a logit store calls a teacher's outputs.
    pack_entry: ClassVar[str] = ""  # The entry of pack.json that has the classes, and marks a set of this kind.
    has_labels: ClassVar[bool] = True
    allows_blanks: ClassVar[bool] = False  # Whether a label's cell may be empty.
    lists_labels: ClassVar[bool] = False  # Whether all that follows the path in a text file is one cell.
    has_classes: ClassVar[bool] = True
    may_lack_classes: ClassVar[bool] = True  # Whether a model that lacks a few of the classes can still be used.

    meaning: FlagMeaning = field(default=FlagMeaning(), compare=False)

    # Reading tables, shards and users' data sets

    @property
    def for_class_maps(self) -> "Target":
        """Reads the map files beside Swin's zips."""
        return self

    def choose_columns(self, chooser: ColumnChooser, others: list[int]) -> list[int]:
        """A table's label columns, among the `others` that hold neither the path nor the split."""
        return chooser.labels(others, chooser.class_columns)

    @abstractmethod
    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, Listed]]:
        """Parses the labels of a whole table or series of shards."""

    @abstractmethod
    def from_item(self, label: Any, label_of: Mapping[str, int]) -> Label:
        """Parses a label of a user's data set. Its ValueError completes "The item has the label X, ..."."""

    def unnamed_classes(self, first_label: Callable[[], Any], count: int) -> list[str]:
        """For a user's data set that has no `classes`. `count` is `MODEL.NUM_CLASSES`."""
        return [str(number) for number in range(count)]

    # The label column of a split on disk

    def doubts(self, source: Source, data: CfgNode) -> Iterable[Doubt]:
        """About the labels from which a class list is to be made: they may be mistyped, or of another kind."""
        return ()

    def doubts_in(self, classes: Sequence[str], source: Source, train: Source | None) -> Iterable[Doubt]:
        """About the result of `labels_in`."""
        return ()

    @abstractmethod
    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        """`dataset` takes the place of `DATA.DATASET`."""

    def describe(self, classes: Sequence[str]) -> str:
        return f"{len(classes)} classes"

    def validation_classes(self, classes: list[str], val: Source, dataset: str) -> list[str]:
        """For a validation split that may belong to another data set."""
        return classes

    @abstractmethod
    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> Sequence[Label]:
        """What `label_at` needs to give the source's labels in `classes`. Usually that is each group's label."""

    def with_unlabelled(self, labels: Sequence[Label], num_classes: int) -> Sequence[Label]:
        """The result of `labels_in`, once `Index.with_unlabelled` has added its group."""
        return [*labels, UNLABELLED]

    def label_at(self, labels: Sequence[Label], index: Index, image: int) -> Label:
        return labels[index.group_rows[image]]

    def classes_in(self, label: Label) -> tuple[int, ...]:
        """For counting the images of each class."""
        raise DataError(f"DATA.SAMPLING and TRAIN.CLASS_WEIGHTS need classes, but the labels are {self.name}.")

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        """How many images each class has."""
        return count_classes(list(map(self.classes_in, labels)), index.group_rows, num_classes)

    def packed(self, classes: list[str], labels: Sequence[Label], index: Index) -> PackedLabels:
        return PackedLabels(classes, labels, {})

    def sidecars(self, label: Label, classes: list[str]) -> dict[str, str]:
        """The files that hold a label in a WebDataset shard, by their suffixes."""
        return {}

    # Batches

    def collate(self, labels: Sequence[Label], num_classes: int) -> NDArray[Any]:
        return np.array(labels, np.int64)

    def lacks_label(self, label: Label) -> bool:
        """Whether a sample cannot be trained on or scored."""
        return False

    @abstractmethod
    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        """The batch's targets, and the label smoothing that is left for the loss to apply."""

    def blanked(self, targets: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The targets of samples without weight, changed so that a plain loss ignores them too."""
        return targets * weights[:, None] if targets.ndim == 2 else targets.masked_fill(weights == 0, IGNORED)

    @abstractmethod
    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        """Up to two lines about a sample of a `Batch`, for the preview."""


def count_classes(sets: Sequence[tuple[int, ...]], of_image: NDArray[Any], num_classes: int) -> NDArray[np.int64]:
    """`of_image` has each image's index in `sets`."""
    counts = np.zeros(num_classes, np.int64)
    for labels, count in zip(sets, np.bincount(of_image, minlength=len(sets)).tolist(), strict=True):
        for label in labels:
            counts[label] += count
    return counts


def partners(values: torch.Tensor) -> torch.Tensor:
    """For each sample of a mixed batch, its partner's row."""
    return values.reshape(-1, 2, *values.shape[1:]).flip(1).flatten(0, 1)


def mixed(values: torch.Tensor, mix_weights: torch.Tensor) -> torch.Tensor:
    """An entry is NaN if it is in either of two images that are mixed."""
    shares = mix_weights[:, None]
    return torch.where(shares == 1, values, partners(values).lerp(values, shares))


def as_python(label: Any) -> Any:
    return label.tolist() if isinstance(label, np.ndarray | torch.Tensor) else label
