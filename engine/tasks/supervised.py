"""What the engine needs of a kind of label: a `SupervisedTask`, and a `TeacherTask` that distils the same outputs.

Each kind has a file with a subclass of each, and a row in `build.py`. Other code asks those, and not the kind.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.sampling.plan import POWERS
from vitkiln.data.store.outputs import LOGITS, OUTPUTS
from vitkiln.engine.tasks.base import EvalResults, Sums, Task, logits_of
from vitkiln.engine.tasks.confidence import Goal
from vitkiln.models.weights.read import Weights
from vitkiln.utils.config.validators import as_list
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

Loss = Callable[[torch.Tensor, Batch], torch.Tensor]  # From a model's outputs to a sum over the batch's samples.
Prediction = dict[str, Any]  # One image's, as `predict` writes it in JSON.
Table = tuple[list[str], list[list[Any]]]  # A header and rows.


class LabelCheck(NamedTuple):
    """What `audit` makes of one image's label."""

    label: str
    suggested: str
    score: float  # The higher, the more likely the label is wrong. Above 0.5 it counts as doubtful.


@dataclass(frozen=True)
class LossOptions:
    """`TRAIN.LOSS` and the keys that tune it."""

    name: str
    class_weights: Any  # None, `balanced` or `sqrt`, a weight for each class, or pairs of a name and a weight.
    smoothing: float
    bce_threshold: float | None
    gammas: list[float]  # The focusing exponents for positive and for negative labels.
    clip: float | None

    @classmethod
    def from_config(cls, config: CfgNode) -> "LossOptions":
        train, is_focal = config.TRAIN, config.TRAIN.LOSS == "focal"
        return cls(
            name=train.LOSS,
            class_weights=train.CLASS_WEIGHTS,
            smoothing=config.MODEL.LABEL_SMOOTHING,
            bce_threshold=train.BCE_TARGET_THRESHOLD,
            gammas=[train.FOCAL_GAMMA] * 2 if is_focal else train.ASYMMETRIC_GAMMAS,
            clip=None if is_focal else train.ASYMMETRIC_CLIP,
        )

    @property
    def is_default(self) -> bool:
        return self.name == "auto" and not self.class_weights

    def check_bce_threshold(self, least_target: float) -> None:
        if self.bce_threshold is not None and self.bce_threshold < least_target:
            raise RunError(
                "MODEL.LABEL_SMOOTHING lifts every target above TRAIN.BCE_TARGET_THRESHOLD, which makes them all 1. "
                "Set the smoothing to 0."
            )

    def weights_for(
        self, train_set: Images, from_counts: Callable[[torch.Tensor, int, float], torch.Tensor], device: torch.device
    ) -> torch.Tensor | None:
        """Return each class's weight. `from_counts` takes the classes' counts, the number of images and an exponent."""
        given, classes = self.class_weights, train_set.classes
        if not given:
            return None
        if isinstance(given, str):
            labelled = len(train_set) - train_set.added_unlabelled
            weights = from_counts(torch.from_numpy(train_set.class_counts()), labelled, POWERS[given])
        elif isinstance(given[0], list):
            by_name = dict(given)
            if unknown := by_name.keys() - set(classes):
                raise RunError(f"TRAIN.CLASS_WEIGHTS: the data has no class {min(unknown)}.")
            weights = torch.tensor([by_name.get(name, 1.0) for name in classes])
        elif len(given) != len(classes):
            raise RunError(f"TRAIN.CLASS_WEIGHTS has {len(given)} weights, and the data {len(classes)} classes.")
        else:
            weights = torch.tensor(given)
            pairs = ", ".join(f"{name} {weight:g}" for name, weight in zip(classes[:20], given, strict=False))
            log.warning(
                f"TRAIN.CLASS_WEIGHTS follows the class list: {pairs}. To be sure, give it as {{name: weight}}."
            )
        if not weights.any() or not weights.isfinite().all():
            raise RunError("TRAIN.CLASS_WEIGHTS must be ordinary numbers, and not all 0.")
        least, most = (f"{weights[label]:.3g} ({classes[label]})" for label in (weights.argmin(), weights.argmax()))
        log.info(f"Class weights run from {least} to {most}")
        return weights.to(device)


class SupervisedTask(Task, ABC):
    """Learns one kind of label, and says what the outputs of a model of that kind mean.

    Besides the abstract methods, a kind usually has its own `eval_step`, with `metric_names`, `best_metric` and
    `lower_is_better` to match, and its own `activate`, with `onnx_activation` to match. The head has an output for
    each name in the data set's `classes`, so the kind's `Target` sets its width. A kind with a loss of its own
    overrides both `loss` and `build_criterion`, or class weights would bring its parent's loss back.

    A run may train with another task, such as a user's. So the methods from `build_criterion` on are called on
    `build_supervised_task(config)`, which has seen no data and no model.
    """

    criterion: Loss | None = None  # A run sets it to the result of `build_criterion`.
    gives_probabilities = False  # Whether `activate` returns them, so that the outputs can be ranked.
    threshold: float | None = None  # The probability from which an output is on, if each is decided by itself.
    # What `fit_limits` gave for a calibrated model. `calibration_figures` gets a row of them for each image.
    limits: torch.Tensor | None = None
    onnx_output = "logits"  # The name of an ONNX file's output.
    problem_type = "regression"  # In the config of an exported transformers model: its outputs get no activation.

    def __init__(self, config: CfgNode | None = None) -> None:
        """Read the keys that the kind needs, if any."""

    @property
    def uses_label_loss(self) -> bool:
        """Whether `TRAIN.LOSS` has any effect."""
        return True

    @property
    def has_one_class(self) -> bool:
        """Whether the outputs compete for one answer."""
        return self.gives_probabilities and self.threshold is None

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        return {"loss": self.loss(logits_of(model, batch), batch)}

    @abstractmethod
    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the config's loss against `batch.targets`, summed over the samples."""

    def guessing_loss(self, batch: Batch) -> torch.Tensor | None:
        return self.loss(torch.zeros(len(batch.ids), batch.num_classes or 0, device=batch.ids.device), batch)

    def build_criterion(self, options: LossOptions, train_set: Images, device: torch.device) -> Loss | None:
        """Return a loss that depends on the training set, as class weights do, for `loss` to apply."""
        return None

    def init_head(
        self, model: nn.Module, classes: list[str], labels: Callable[[], NDArray[Any]], pretrained: Weights | None
    ) -> None:
        """Adjust the head before training. A checkpoint that is resumed replaces the result.

        `labels` returns those of many images, as a batch has them, or else the teacher's outputs.
        """

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        """Turn a model's outputs into what users want, such as probabilities."""
        return outputs

    def onnx_activation(self, num_outputs: int) -> str | None:
        """Return the ONNX operator that does what `activate` does, if that is anything."""
        return None

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        """Combine the outputs of an ensemble's members."""
        return torch.as_tensor(sum(share * values for values, share in zip(outputs, shares, strict=True)))

    @abstractmethod
    def predictions(self, values: torch.Tensor, classes: list[str], top_k: int | None) -> list[Prediction]:
        """Return what `predict` says of each image, from a batch of activated outputs."""

    @abstractmethod
    def prediction_table(self, predictions: list[Prediction], classes: list[str]) -> Table:
        """Lay the predictions out as a table. Each now also has its `file`."""

    @abstractmethod
    def check_labels(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module
    ) -> list[LabelCheck]:
        """Compare labels with the activated outputs of a `model` that was not trained on them, for `audit`."""

    def fit_temperature(self, outputs: torch.Tensor, labels: torch.Tensor) -> float:
        """Return the number by which `calibrate` divides the outputs."""
        return 1.0

    def fit_limits(self, values: torch.Tensor, labels: torch.Tensor, goal: Goal) -> torch.Tensor:
        """Return the kind's thresholds or intervals, from calibrated and activated outputs."""
        raise RunError(f"{type(self).__name__} cannot be calibrated.")

    def is_sure(self, values: torch.Tensor) -> torch.Tensor:
        """Return whether the `limits` let each image be accepted. An ONNX file traces this."""
        return torch.ones_like(values[:, 0], dtype=torch.bool)

    def calibration_figures(
        self, before: torch.Tensor, values: torch.Tensor, labels: torch.Tensor, accepted: torch.Tensor
    ) -> dict[str, float]:
        """Return percentages that judge calibrated `values`, and those from `before`."""
        return {}

    def describe_limits(self, classes: list[str]) -> str:
        return ""

    def uncertainty(self, values: torch.Tensor) -> torch.Tensor | None:
        """Return how close each image is to another answer, if the outputs tell."""
        return None

    def knn_score(self, labels: torch.Tensor, neighbours: torch.Tensor, weights: torch.Tensor) -> float:
        """Return the percentage of images whose label wins the weighted vote of their `neighbours`."""
        # Sorted by label, a label's votes lie side by side. A column for each label would grow with the images.
        voted, order = labels[neighbours].sort(1)
        votes = torch.zeros_like(weights).scatter_add_(1, torch.searchsorted(voted, voted), weights.gather(1, order))
        winners = voted.gather(1, votes.argmax(1, keepdim=True))[:, 0]
        return 100 * (winners == labels).double().mean().item()


class TeacherTask(SupervisedTask):
    """Learns from `batch.teacher_logits` and, by `DISTILL.HARD_LABEL_WEIGHT`, from the labels.

    Name it before the kind's own task among a class's parents.
    """

    def __init__(self, config: CfgNode) -> None:
        super().__init__(config)
        self.temperature: float = config.DISTILL.TEMPERATURE
        self.hard_label_weight: float = config.DISTILL.HARD_LABEL_WEIGHT
        self.teacher_weight = teacher_weights(config)[LOGITS]

    @property
    def uses_label_loss(self) -> bool:
        return bool(self.hard_label_weight)

    @abstractmethod
    def teacher_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the loss against the teacher's outputs, summed over the samples with `weighted_sum`."""

    @abstractmethod
    def compare_with_teacher(self, logits: torch.Tensor, batch: Batch) -> EvalResults:
        """Return the results from which `metrics` gets `agreement`, for validation images without labels."""

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        super().setup(train_set, val_set, device)
        if not val_set.labelled:
            self.score_by_agreement()

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        return {"loss": self.blended_loss(logits_of(model, batch), batch)}

    def eval_step(self, model: nn.Module, batch: Batch) -> EvalResults:
        if batch.labelled:
            return super().eval_step(model, batch)
        logits = logits_of(model, batch)
        return {"loss": self.teacher_loss(logits, batch), **self.compare_with_teacher(logits, batch)}

    def guessing_loss(self, batch: Batch) -> None:
        """Return nothing, since the loss depends on the teacher."""

    def blended_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Give the labels their share of a sample's weight, and the teacher the rest: all of it, without a label."""
        share, weight = self.hard_label_weight, self.teacher_weight
        if not (share and batch.labelled):
            return weight * self.teacher_loss(logits, batch)
        if batch.has_label is None:
            return weight * (1 - share) * self.teacher_loss(logits, batch) + share * self.loss(logits, batch)
        weights = 1 if batch.weights is None else batch.weights
        for_teacher = replace(batch, weights=weights * (1 - share * batch.has_label))
        for_labels = replace(batch, weights=weights * batch.has_label.float())
        return weight * self.teacher_loss(logits, for_teacher) + share * self.loss(logits, for_labels)


def teacher_logits(batch: Batch) -> torch.Tensor:
    """Return the batch's `teacher_logits`, or refuse a run that has none."""
    if batch.teacher_logits is None:
        raise RunError("Distillation needs a store in DISTILL.TEACHER_LOGITS_PATH, or a teacher in DISTILL.TEACHER.")
    return batch.teacher_logits


def teacher_weights(config: CfgNode) -> dict[str, float]:
    """Return the weight of the loss on each of a teacher's outputs."""
    given = zip(as_list(config.DISTILL.TARGET), map(float, config.DISTILL.LOSS_WEIGHTS), strict=False)
    return dict.fromkeys(OUTPUTS, 1.0) | dict(given)
