"""One class for each image: a softmax, and timm's single-label losses. `Task` has its metrics and its report."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from timm.loss import AsymmetricLossSingleLabel, BinaryCrossEntropy
from timm.loss.class_weights import compute_class_weights
from torch import nn

from vitkiln.data import Batch
from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.base import partners
from vitkiln.data.labels.class_names import readable
from vitkiln.data.labels.one_class import OneClass
from vitkiln.engine.tasks.base import EvalResults, Sums, logits_of, top_k_hits, weighted_sum
from vitkiln.engine.tasks.confidence import Goal, best_temperature, best_threshold, calibration_error, percent
from vitkiln.engine.tasks.supervised import (
    LabelCheck,
    Loss,
    LossOptions,
    Prediction,
    SupervisedTask,
    Table,
    TeacherTask,
    teacher_logits,
)
from vitkiln.utils.errors import RunError


class Classification(SupervisedTask):
    """Learns one class for each image. `loss` is cross-entropy, unless `TRAIN.LOSS` chooses another."""

    gives_probabilities = True
    problem_type = "single_label_classification"

    def setup(self, train_set: Images | None, val_set: Images, device: torch.device) -> None:
        if train_set and len(train_set.classes) == 1 and train_set.target == OneClass():
            raise RunError(f"{train_set.classes[0]} is the only class. Put each image in a folder named for its class.")
        if not train_set and len(val_set.classes) == 1 and val_set.target == OneClass():
            raise RunError(
                "A model with one logit is scored as a tag: list the images in a table, and set DATA.MULTI_LABEL."
            )

    def loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        if self.criterion:
            return self.criterion(logits, batch)
        return F.cross_entropy(logits, batch.targets, reduction="sum", label_smoothing=batch.label_smoothing)

    def build_criterion(self, options: LossOptions, train_set: Images, device: torch.device) -> Loss | None:
        if options.is_default:
            return None
        weights = options.weights_for(train_set, weights_from_counts, device)
        options.check_bce_threshold(least_target=options.smoothing / len(train_set.classes))
        if options.name == "bce":
            bce = BinaryCrossEntropy(options.smoothing, options.bce_threshold, reduction="none")
            return partial(_weighted_bce, bce, weights)
        criterion: Callable[..., torch.Tensor]
        if options.name in ("focal", "asymmetric"):
            gamma_negative = options.gammas[1] if options.name == "asymmetric" else 0
            criterion = AsymmetricLossSingleLabel(options.gammas[0], gamma_negative, options.smoothing, "none")
        else:
            criterion = partial(F.cross_entropy, reduction="none", label_smoothing=options.smoothing)
        return partial(_weighted_loss, criterion, weights)

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        # A binary model may have a single logit, whose softmax would always be 1.
        return outputs.sigmoid() if outputs.shape[1] == 1 else outputs.softmax(1)

    def onnx_activation(self, num_outputs: int) -> str:
        return "Sigmoid" if num_outputs == 1 else "Softmax"

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        """Return the logarithm of the weighted mean of the probabilities."""
        if len(outputs) == 1:
            return outputs[0]
        weighted = [logits.log_softmax(1) + math.log(share) for logits, share in zip(outputs, shares, strict=True)]
        return torch.stack(weighted).logsumexp(0)

    def predictions(self, values: torch.Tensor, classes: list[str], top_k: int | None) -> list[Prediction]:
        top = values.topk(min(top_k or 5, len(classes)))
        predictions, least = [], self._least_probabilities(len(classes))
        for probabilities, labels in zip(top.values.tolist(), top.indices.tolist(), strict=True):
            ranked = [
                {"class": classes[label], "name": readable(classes[label]), "probability": round(probability, 6)}
                for probability, label in zip(probabilities, labels, strict=True)
                if probability >= least[label]
            ]
            predictions.append({"top": ranked})
        return predictions

    def _least_probabilities(self, count: int) -> list[float]:
        """Return the probability from which `predict` lists each class."""
        return [0.0] * count

    def prediction_table(self, predictions: list[Prediction], classes: list[str]) -> Table:
        rows = []
        for prediction in predictions:
            ranked = [[prediction["file"], place, *entry.values()] for place, entry in enumerate(prediction["top"], 1)]
            rows += ranked or [[prediction["file"], "", "", "", ""]]  # An image without any label still gets a line.
        return ["file", "rank", "class", "name", "probability"], rows

    def check_labels(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module
    ) -> list[LabelCheck]:
        """Score a label above a half if another class is more probable, and 1 if that class is certain."""
        own = values.gather(1, labels[:, None])[:, 0]
        rival = values.scatter(1, labels[:, None], 0).amax(1)
        rows = zip(labels.tolist(), values.argmax(1).tolist(), ((1 + rival - own) / 2).tolist(), strict=True)
        return [LabelCheck(classes[label], classes[best], score) for label, best, score in rows]

    def fit_temperature(self, outputs: torch.Tensor, labels: torch.Tensor) -> float:
        # The smoothing allows for one more mistake. Without any, the loss would fall until all is certain.
        smoothing = 1 / (len(labels) + 2)
        return best_temperature(lambda by: F.cross_entropy(outputs / by, labels, label_smoothing=smoothing))

    def fit_limits(self, values: torch.Tensor, labels: torch.Tensor, goal: Goal) -> torch.Tensor:
        """Return the least probability of an accepted answer."""
        least = best_threshold(values.amax(1), values.argmax(1) == labels, goal.precision) if goal.precision else 0
        return torch.tensor([least], dtype=torch.float64)

    def is_sure(self, values: torch.Tensor) -> torch.Tensor:
        assert self.limits is not None
        return values.amax(1) >= self.limits.to(values)[..., 0]

    def calibration_figures(
        self, before: torch.Tensor, values: torch.Tensor, labels: torch.Tensor, accepted: torch.Tensor
    ) -> dict[str, float]:
        is_right = values.argmax(1) == labels
        return {
            "calibration error before": calibration_error(before.amax(1), is_right),
            "calibration error": calibration_error(values.amax(1), is_right),
            "top-1 of all images": percent(is_right),
            "precision": percent(is_right[accepted]),
        }

    def describe_limits(self, classes: list[str]) -> str:
        return f"An answer needs a probability of {float(self.limits):.3g}" if self.limits else ""

    def uncertainty(self, values: torch.Tensor) -> torch.Tensor:
        if values.shape[1] == 1:
            return -(values[:, 0] - 0.5).abs()
        return values.topk(2).values.diff()[:, 0]  # Minus the lead of the top class.


class Distillation(TeacherTask, Classification):
    """Learns the teacher's probabilities by KL divergence. `agreement` is how often both name the same class."""

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        logits, teacher = logits_of(model, batch), teacher_logits(batch)
        loss = self.blended_loss(logits, batch)
        if not batch.labelled or batch.has_label is not None:
            return {"loss": loss, "agreement": top_k_hits(logits, teacher.argmax(1))}
        # A mixed view counts as the class that has the larger share of it.
        labels = batch.targets.argmax(1) if batch.targets.ndim == 2 else batch.targets
        return {"loss": loss, "acc1": top_k_hits(logits, labels), "teacher_acc1": top_k_hits(teacher, labels)}

    def teacher_loss(self, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
        student = (logits / self.temperature).log_softmax(1)
        teacher = (teacher_logits(batch) / self.temperature).log_softmax(1)
        divergences = F.kl_div(student, teacher, reduction="none", log_target=True).sum(1)
        # Multiplying by the squared temperature keeps the size of the gradient independent of the temperature.
        return weighted_sum(divergences * self.temperature**2, batch)

    def compare_with_teacher(self, logits: torch.Tensor, batch: Batch) -> EvalResults:
        return {"agreement": top_k_hits(logits, teacher_logits(batch).argmax(1))}


def weights_from_counts(counts: torch.Tensor, images: int, power: float) -> torch.Tensor:
    """Return each class's weight, which falls with its count to that `power`."""
    weights = compute_class_weights(counts, images, "inv_freq", power)[1]
    return weights * (images / (weights * counts).sum())  # The mean over samples is 1, so the rate still fits.


def _weighted_loss(
    criterion: Callable[..., torch.Tensor], weights: torch.Tensor | None, logits: torch.Tensor, batch: Batch
) -> torch.Tensor:
    def losses_for(labels: torch.Tensor) -> torch.Tensor:
        losses = criterion(logits, labels)
        return losses if weights is None else losses * weights[labels]

    return weighted_sum(_mix_over_labels(losses_for, batch), batch)


def _weighted_bce(bce: nn.Module, weights: torch.Tensor | None, logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    losses = bce(logits, batch.labels.clamp(min=0) if batch.mix_weights is None else batch.targets).mean(1)
    if weights is not None:
        losses = losses * _mix_over_labels(lambda labels: weights[labels], batch)
    return weighted_sum(losses, batch)


def _mix_over_labels(value_of: Callable[[torch.Tensor], torch.Tensor], batch: Batch) -> torch.Tensor:
    """Return each sample's value for its label or, if it is mixed, for its two labels by their shares."""
    labels = batch.labels.clamp(min=0)  # An image without a label has no weight, but the losses need a class for it.
    if batch.mix_weights is None:
        return value_of(labels)
    return value_of(partners(labels)).lerp(value_of(labels), batch.mix_weights)
