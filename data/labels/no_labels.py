"""The target of images without labels, from which only a teacher's outputs can be learned."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.labels.base import IGNORED, UNLABELLED, Label, Target
from vitkiln.data.sources.entries import NO_CLASS
from vitkiln.data.sources.index import Index
from vitkiln.data.sources.labels import ImageT, LabelFile, Place, Written
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.columns import ColumnChooser


class Unlabelled(Target):
    """The classes of such a data set are its teacher's."""

    name = "missing"
    has_labels = has_classes = False

    def choose_columns(self, chooser: ColumnChooser, others: list[int]) -> list[int]:
        return []

    def read(
        self, rows: Iterable[tuple[Place, ImageT, Written]], file: LabelFile
    ) -> Iterator[tuple[Place, ImageT, str]]:
        return ((place, image, NO_CLASS) for place, image, _ in rows)

    def from_item(self, label: Any, label_of: Mapping[str, int]) -> int:
        return UNLABELLED

    def class_list(self, source: Source, data: CfgNode, dataset: str) -> list[str]:
        return []

    def labels_in(self, classes: Sequence[str], source: Source, train: Source | None = None) -> list[int]:
        return [UNLABELLED]

    def counts(self, labels: Sequence[Label], index: Index, num_classes: int) -> NDArray[np.int64]:
        return np.zeros(num_classes, np.int64)

    def targets(
        self, labels: torch.Tensor, mix_weights: torch.Tensor | None, num_classes: int, smoothing: float
    ) -> tuple[torch.Tensor, float]:
        return torch.full_like(labels, IGNORED), 0.0

    def caption(self, batch: Any, slot: int, classes: Sequence[str]) -> str:
        return "(no label)"
