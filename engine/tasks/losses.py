"""What the losses for classes and for tags share: `TRAIN.CLASS_WEIGHTS`, and the options of timm's losses."""

from collections.abc import Callable
from dataclasses import replace

import torch
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.sampling.plan import POWERS
from vitkiln.utils.config.validators import as_list
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

Loss = Callable[[torch.Tensor, Batch], torch.Tensor]  # From a model's outputs to a sum over the batch's samples.


def loss_weight(config: CfgNode, output: str) -> float:
    weights = dict(zip(as_list(config.DISTILL.TARGET), config.DISTILL.LOSS_WEIGHTS, strict=False))
    return float(weights.get(output, 1))


def blend(
    of_teacher: Loss, weight: float, of_labels: Loss, share: float, outputs: torch.Tensor, batch: Batch
) -> torch.Tensor:
    """The labels' loss has `share` of a sample's weight. A sample without a label gives all of it to the teacher."""
    if not share:
        return weight * of_teacher(outputs, batch)
    if batch.has_label is None:
        return weight * (1 - share) * of_teacher(outputs, batch) + share * of_labels(outputs, batch)
    weights = 1 if batch.weights is None else batch.weights
    taught = replace(batch, weights=weights * (1 - share * batch.has_label))
    labelled = replace(batch, weights=weights * batch.has_label.float())
    return weight * of_teacher(outputs, taught) + share * of_labels(outputs, labelled)


def focusing_exponents(config: CfgNode) -> list[float]:
    """For positive and for negative labels."""
    train = config.TRAIN
    return [train.FOCAL_GAMMA] * 2 if train.LOSS == "focal" else list(train.ASYMMETRIC_GAMMAS)


def check_threshold(config: CfgNode, least_target: float) -> None:
    if (threshold := config.TRAIN.BCE_TARGET_THRESHOLD) is not None and threshold < least_target:
        raise RunError(
            "MODEL.LABEL_SMOOTHING lifts every target above TRAIN.BCE_TARGET_THRESHOLD, which makes them all 1. "
            "Set the smoothing to 0."
        )


def class_weights(
    config: CfgNode,
    train_set: Images,
    from_counts: Callable[[torch.Tensor, int, float], torch.Tensor],
    device: torch.device,
) -> torch.Tensor | None:
    """`from_counts` takes each class's count, the number of images and the power to raise the weights to."""
    given, classes = config.TRAIN.CLASS_WEIGHTS, train_set.classes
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
            f"TRAIN.CLASS_WEIGHTS follows the sorted classes: {pairs}. To be sure, give it as {{name: weight}}."
        )
    if not weights.any() or not weights.isfinite().all():
        raise RunError("TRAIN.CLASS_WEIGHTS must be ordinary numbers, and not all 0.")
    lightest, heaviest = (f"{weights[label]:.3g} ({classes[label]})" for label in (weights.argmin(), weights.argmax()))
    log.info(f"Class weights run from {lightest} to {heaviest}")
    return weights.to(device)
