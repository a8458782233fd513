"""What an objective is: all that the engine must know of one kind of label."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.base import Target
from vitkiln.data.labels.class_names import readable
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.losses import Loss
from vitkiln.models.weights.read import Weights

Prediction = dict[str, Any]  # One image's, as `predict` writes it in JSON.
RANKED_COLUMNS = ["file", "rank", "class", "name", "probability"]


class Start(NamedTuple):
    """What a training run begins with."""

    # Of many images, as a batch has them. Without labels, the teacher's outputs.
    some_labels: Callable[[], NDArray[Any]]
    pretrained: Weights | None
    classes: list[str]


class Verdict(NamedTuple):
    """On one image's label."""

    label: str
    suggested: str
    score: float  # The higher, the more likely the label is wrong.


class Objective(ABC):
    target: ClassVar[Target]
    task_class: ClassVar[type[Task]]  # A user's task should subclass it.
    output_name: ClassVar[str] = "logits"  # In an ONNX file.
    problem_type: ClassVar[str]  # In a transformers config.

    @abstractmethod
    def task(self, config: CfgNode) -> Task:
        """Learns from the labels, and scores any model or teacher against them."""

    @abstractmethod
    def distillation(self, config: CfgNode) -> Task:
        """Learns from a teacher's outputs."""

    @abstractmethod
    def loss(self, config: CfgNode, train_set: Images, device: torch.device) -> Loss | None:
        """`TRAIN.LOSS` with `TRAIN.CLASS_WEIGHTS`. None leaves the task its own."""

    def prepare(self, task: Task, model: nn.Module, config: CfgNode, start: Start | None = None) -> None:  # noqa: B027
        """Called once the task and the model exist. `start` is given for training, before any checkpoint is loaded."""

    def score_by_neighbours(self, labels: torch.Tensor, nearest: torch.Tensor, weights: torch.Tensor) -> float:
        """`knn`, in percent, from the indices and weights of each image's neighbours. A set of tags votes as one."""
        if labels.ndim == 2:
            labels = labels.nan_to_num().unique(dim=0, return_inverse=True)[1]
        # Sorted by label, a label's votes lie side by side. A column for each label would grow with the images.
        theirs, order = labels[nearest].sort(1)
        places = torch.searchsorted(theirs, theirs)
        votes = torch.zeros_like(weights).scatter_add_(1, places, weights.gather(1, order))
        return 100 * (theirs.gather(1, votes.argmax(1, keepdim=True))[:, 0] == labels).double().mean().item()

    def strata(self, labels: torch.Tensor) -> torch.Tensor:
        """A number for each image. Cross-validation spreads the images of one number evenly over its folds."""
        return torch.zeros(len(labels), dtype=torch.int64)

    @abstractmethod
    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        """What users want of a model's outputs, such as probabilities."""

    def onnx_activation(self, num_outputs: int) -> str | None:
        """The operator that does what `activate` does, if that is anything."""
        return None

    @abstractmethod
    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        """An ensemble's outputs, from those of its members."""

    @abstractmethod
    def predictions(
        self, values: torch.Tensor, classes: list[str], config: CfgNode, top_k: int | None
    ) -> list[Prediction]:
        """From a batch of activated outputs."""

    @abstractmethod
    def judge(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module, config: CfgNode
    ) -> list[Verdict]:
        """For `audit`, from the activated outputs of a `model` that has not seen these images."""

    def table(self, predictions: list[Prediction], classes: list[str]) -> tuple[list[str], list[list[Any]]]:
        """`predict`'s titles and rows. Each prediction now also has its `file`."""
        rows = []
        for prediction in predictions:
            ranked = [[prediction["file"], place, *entry.values()] for place, entry in enumerate(prediction["top"], 1)]
            rows += ranked or [[prediction["file"], "", "", "", ""]]  # An image without any label still gets a line.
        return RANKED_COLUMNS, rows


def ranked(probabilities: torch.Tensor, classes: list[str], count: int, least: float = 0) -> list[Prediction]:
    top = probabilities.topk(min(count, len(classes)))
    return [
        {
            "top": [
                {"class": classes[label], "name": readable(classes[label]), "probability": round(probability, 6)}
                for probability, label in zip(*of_image, strict=True)
                if probability >= least
            ]
        }
        for of_image in zip(top.values.tolist(), top.indices.tolist(), strict=True)
    ]
