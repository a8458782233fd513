"""Fitting a `Calibration`: the gate to the training images, and the temperature and thresholds to validation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vitkiln.config import with_values
from vitkiln.data.datasets.images import Images
from vitkiln.engine.device import build_precision
from vitkiln.engine.inference.calibration import Calibration, Gate
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.inference.scored_data import open_for_calibration
from vitkiln.engine.probe.features import Backbone, Features
from vitkiln.engine.probe.fitting import assign_folds, ids_to_fit
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.confidence import NEVER, Goal, percent, upper_bound
from vitkiln.engine.tasks.supervised import SupervisedTask
from vitkiln.models.heads import copy_of_head
from vitkiln.utils.errors import DataError, RunError
from vitkiln.utils.log import log

_MOST_TRAINING_IMAGES, _FEWEST_VALIDATION_IMAGES, _FEWEST_OTHERS = 20_000, 25, 10
_AXES = 64  # More told no more images apart, and all of them would double the size of a small model.
_DISTANCE_SHARE = 0.75  # Its weight beside the direction of the other images, once both are standardised.
_COPY = 0.9999  # The least cosine between the features of two copies.


class _Images(NamedTuple):
    features: torch.Tensor
    outputs: torch.Tensor
    labels: torch.Tensor
    folds: torch.Tensor

    def select(self, rows: torch.Tensor) -> "_Images":
        return _Images(*(column[rows] for column in self))


@torch.no_grad()
def calibrate(trained: TrainedModel, device: torch.device, others: Images | None, goal: Goal) -> Calibration:
    """Return the calibration that all images give, with the figures of five that each leave a fifth of them out."""
    config = with_values(trained.config, {"MODEL.NUM_CLASSES": trained.num_outputs})
    task, head = build_supervised_task(config), copy_of_head(trained.model, trained.num_outputs).cpu()
    train_set, val_set = open_for_calibration(config, trained.fixed_classes, trained.run)
    if not val_set.labelled or val_set.classes != trained.output_names:
        raise DataError("calibrate needs validation images with labels in the model's classes. Set DATA.VAL_PATH.")
    backbone = Backbone(trained.model, config, build_precision(config, device))

    def read(features: Features) -> _Images:
        folds = assign_folds(features._replace(labels=torch.zeros(len(features.ids), dtype=torch.int64)), 0, ())
        return _Images(features.values, head(features.values), features.labels, torch.from_numpy(folds))

    val = read(backbone.features(val_set, "validation"))
    _check_enough(val, goal)
    ids = ids_to_fit(train_set, _MOST_TRAINING_IMAGES)
    train = backbone.features(train_set, "training", ids, config.DATA.MAX_BAD_IMAGES).values
    if not len(train := train[~_are_copies(train, val.features)]):
        raise DataError("Every training image has the features of a validation image, so there is nothing to fit.")
    other = val.select(val.folds < -1)
    if others:
        other = read(backbone.features(others, "other"))
        other = _without_known(other, torch.cat([train, val.features]))
    plain = _gate_for(
        train, head(train).argmax(1) if task.has_one_class else torch.zeros(len(train), dtype=torch.int64)
    )

    def fit(val: _Images, other: _Images) -> Calibration:
        gate = _with_others(plain, train, other.features, val.features) if len(other.features) else plain
        gate = replace(gate, threshold=torch.tensor(upper_bound(gate.scores(val.features), goal.keep)))
        temperature = task.fit_temperature(val.outputs, val.labels)
        passed = val.select(gate.accepts(val.features))
        limits = task.fit_limits(task.activate(passed.outputs / temperature), passed.labels, goal)
        return Calibration(temperature, limits.tolist(), gate)

    whole = fit(val, other)
    if min(whole.limits) == NEVER and task.gives_probabilities:
        raise RunError(f"No threshold reaches a precision of {goal.precision:g} on validation. Lower --precision.")
    by_fold = {
        fold: fit(val.select(val.folds != fold), other.select(other.folds != fold))
        for fold in torch.cat([val.folds, other.folds]).unique().tolist()
    }
    values, accepted = _judge(val, by_fold, task)
    figures = task.calibration_figures(task.activate(val.outputs), values, val.labels, accepted)
    figures["coverage"] = percent(accepted)
    if others:
        figures["others declined"] = percent(~_judge(other, by_fold, task)[1])
    return replace(whole, figures=figures)


def _check_enough(val: _Images, goal: Goal) -> None:
    """Refuse so few images that, without one fold, they could not tell where the share `goal.keep` ends."""
    count, needed = len(val.folds), goal.keep / (1 - goal.keep)
    if (val.folds < 0).any():
        raise DataError("The validation images are all of one group, so no figure could come from another.")
    if count < _FEWEST_VALIDATION_IMAGES or count - val.folds.bincount().max() < needed - 1e-9:
        raise DataError(
            f"{count} validation images are too few to calibrate with --keep {goal.keep:g}. That takes about "
            f"{max(_FEWEST_VALIDATION_IMAGES, round(1.25 * needed) + 1)}, in groups of similar size. Give more in "
            "DATA.VAL_PATH."
        )


def _are_copies(features: torch.Tensor, of: torch.Tensor) -> torch.Tensor:
    centre = of.mean(0)
    known = F.normalize(of - centre).T
    return torch.cat([(F.normalize(part - centre) @ known).amax(1) > _COPY for part in features.split(1024)])


def _without_known(other: _Images, known: torch.Tensor) -> _Images:
    if (is_known := _are_copies(other.features, known)).any():
        log.warning(f"--others: leaving out {int(is_known.sum())} copies of training or validation images.")
    other = other.select(~is_known)
    if len(other.folds) < _FEWEST_OTHERS or len(other.folds.unique()) < 3:
        raise DataError(f"--others needs {_FEWEST_OTHERS} different photos that are not in the data, and better 100.")
    return other


def _judge(images: _Images, by_fold: dict[int, Calibration], task: SupervisedTask) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each image's values and whether it is accepted, by the calibration without its fold.

    The task is left with each image's limits.
    """
    own = [by_fold[fold] for fold in images.folds.tolist()]
    values = task.activate(images.outputs / torch.tensor([[each.temperature] for each in own]))
    task.limits = torch.from_numpy(np.array([each.limits for each in own]))
    accepted = task.is_sure(values)
    for fold, calibration in by_fold.items():
        assert calibration.gate
        accepted[images.folds == fold] &= calibration.gate.accepts(images.features[images.folds == fold])
    return values, accepted


def _gate_for(features: torch.Tensor, classes: torch.Tensor) -> Gate:
    """Return a gate that scores by distance alone, under Ledoit and Wolf's estimate of the classes' covariance."""
    unit, (_, classes, counts) = F.normalize(features), classes.unique(return_inverse=True, return_counts=True)
    means = torch.zeros(len(counts), unit.shape[1]).index_add_(0, classes, unit) / counts[:, None]
    within = (unit - means[classes]).double()
    variances, axes = torch.linalg.eigh(within.T @ within / len(within))
    noise = (within.square().sum(1).square().mean() - variances.square().sum()) / len(within)
    shrinkage = (noise / (variances - variances.mean()).square().sum()).nan_to_num(1).clamp(0, 1)
    variances = variances.lerp(variances.mean(), shrinkage).clamp(min=1e-12)
    first = max(1, len(variances) - _AXES)  # They are in rising order.
    gains = (variances[:first].mean() / variances[first:]).sqrt() - 1
    nothing = torch.zeros(unit.shape[1])
    gate = Gate(unit.mean(0), axes[:, first:].float(), gains.float(), means, torch.ones(()), nothing, torch.zeros(()))
    return replace(gate, means=gate.whiten(means))


def _with_others(gate: Gate, known: torch.Tensor, others: torch.Tensor, val: torch.Tensor) -> Gate:
    """Add Fisher's discriminant between the known images and the others, shrunk because the others are few."""
    known, others, val = map(F.normalize, (known, others, val))
    covariance = known.T.cov() + others.T.cov()
    covariance += covariance.diag().mean() * torch.eye(len(covariance))
    direction = torch.linalg.solve(covariance, others.mean(0) - known.mean(0))
    weight = _DISTANCE_SHARE / gate.distances(val).std()
    return replace(gate, weight=weight, direction=direction / (val @ direction).std())
