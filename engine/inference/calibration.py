"""A model's calibration, and its file beside the checkpoint. engine/probe/calibrating.py fits it."""

import json
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import nn

from vitkiln.data.build import Preprocessing
from vitkiln.models.weights.read import Weights, hash_of
from vitkiln.utils.errors import ModelError, differences, format_too_new, indented
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_run_file
from vitkiln.utils.storage.places import local_weights, move, remove

FORMAT_VERSION = 1
CALIBRATION, LAPSED = "calibration.safetensors", "calibration.lapsed.safetensors"


@dataclass(frozen=True, eq=False)
class Gate:
    """Tells images of the model's classes from others, by the features that its head sees."""

    centre: torch.Tensor  # `[D]`: the mean of the training images' unit-length features.
    axes: torch.Tensor  # `[D, K]`: the directions in which they vary most within a class. All others count alike.
    gains: torch.Tensor  # `[K]`: whitening adds this much of each axis, which is below 0.
    means: torch.Tensor  # `[classes, D]`, whitened.
    weight: torch.Tensor  # Of the distance to the nearest mean, in the score.
    direction: torch.Tensor  # `[D]`: towards the examples of other images, or zeros without any.
    threshold: torch.Tensor  # The highest score that is accepted.

    def whiten(self, unit: torch.Tensor) -> torch.Tensor:
        centred = unit - self.centre
        return centred + (centred @ self.axes * self.gains) @ self.axes.T

    def distances(self, unit: torch.Tensor) -> torch.Tensor:
        """Return a multiple of the Mahalanobis distance to the nearest class."""
        white = self.whiten(unit)
        nearest = (self.means.square().sum(1) - 2 * white @ self.means.T).amin(1)
        return (white.square().sum(1) + nearest).clamp(min=0).sqrt()

    def scores(self, features: torch.Tensor) -> torch.Tensor:
        unit = F.normalize(features, dim=1)
        return self.weight * self.distances(unit) + ((unit - self.centre) * self.direction).sum(1)

    def accepts(self, features: torch.Tensor) -> torch.Tensor:
        return self.scores(features) <= self.threshold


@dataclass(frozen=True)
class Calibration:
    temperature: float  # The model's outputs are to be divided by it. An export has that in its head.
    limits: list[float]  # The task's: see `SupervisedTask.fit_limits`.
    gate: Gate | None = None  # An ONNX file has it in its graph, and an exported folder has none.
    figures: dict[str, float] = field(default_factory=dict)  # By cross-validation.


def _subject(model: nn.Module, preprocessing: Preprocessing) -> dict[str, Any]:
    """Return what a calibration holds for, as JSON gives it back."""
    normalisation = preprocessing.input_format.normalisation
    return {
        "weights": hash_of(dict(sorted(model.state_dict().items()))),
        "size": str(list(preprocessing.shapes)),
        "crop": list(astuple(preprocessing.crop)),
        "interpolation": preprocessing.input_format.interpolation,
        "normalisation": [*normalisation.mean, *normalisation.std],
    }


def write_calibration(calibration: Calibration, model: nn.Module, preprocessing: Preprocessing, folder: Path) -> None:
    tensors = {name: value.float().contiguous() for name, value in vars(calibration.gate).items()}
    described = {name: value for name, value in vars(calibration).items() if name != "gate"}
    described |= {"format_version": FORMAT_VERSION, "of": _subject(model, preprocessing)}
    with write_run_file(folder / CALIBRATION) as file:
        file.write(safetensors.torch.save(tensors, {"vitkiln": json.dumps(described)}))
    if (folder / LAPSED).exists():
        remove(folder / LAPSED)


def read_calibration(weights: Weights, model: nn.Module, preprocessing: Preprocessing) -> Calibration | None:
    """Return the calibration that an export has, or that lies beside a checkpoint and is for this model and input."""
    if "vitkiln" in weights.contents:
        exported = weights.contents["vitkiln"].get("calibration")
        return Calibration(1.0, exported["limits"]) if exported else None
    path = Path(weights.origin).with_name(CALIBRATION)
    if not path.is_file():
        if path.with_name(LAPSED).is_file():
            log.warning("This run has trained on since it was calibrated, so it is not any more. Run calibrate again.")
        return None
    try:
        with safe_open(local_weights(path), "pt") as file:
            described = json.loads(file.metadata()["vitkiln"])
            if (version := described.pop("format_version")) > FORMAT_VERSION:
                raise format_too_new(path, version, FORMAT_VERSION)
            subject = described.pop("of")
            gate = Gate(**{name: file.get_tensor(name).clone() for name in file.offset_keys()})
            calibration = Calibration(**described, gate=gate)
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError):
        raise ModelError(f"{path} is damaged. Run calibrate again, or delete it.") from None
    if changes := differences(subject, _subject(model, preprocessing), "when it was calibrated", "now"):
        log.warning(f"This model is not calibrated, since {path} is for another:{indented(changes.values())}")
        return None
    return calibration


def let_calibration_lapse(folder: Path) -> None:
    if (folder / CALIBRATION).exists():
        move(folder / CALIBRATION, folder / LAPSED)
        log.warning("The run trains on, so its calibration lapses. Run calibrate again afterwards.")
