"""A trained model with its own head and classes, for `--eval`, `predict`, `export` and teachers."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import config_values, origin_of, with_values
from vitkiln.data.store.outputs import EMBEDDING
from vitkiln.engine.checkpoint.files import is_ours
from vitkiln.engine.checkpoint.preprocessing import Recorded, recorded_for, use_recorded_preprocessing
from vitkiln.engine.inference.calibration import Calibration, read_calibration
from vitkiln.engine.inference.input_size import check_whole_patches
from vitkiln.models.build import create_model
from vitkiln.models.classes import OpenVocabularyModel
from vitkiln.models.heads import drop_head, drop_units, head_tensors, use_units
from vitkiln.models.huggingface import create_huggingface
from vitkiln.models.outputs import outputs_of
from vitkiln.models.published import published_run, timm_classes
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import create_by_name
from vitkiln.models.weights.load import classes_of_head, load_as_trained, unknown_order
from vitkiln.models.weights.names import as_timm_if_wrapped, holds_run, weights_of
from vitkiln.models.weights.read import Weights, WeightsReader
from vitkiln.utils.errors import ModelError, RunError, code_not_given, differences, indented
from vitkiln.utils.log import log


@dataclass
class TrainedModel:
    """A model in eval mode, with all that its weights say about it."""

    config: CfgNode  # With the preprocessing that its weights record.
    model: nn.Module
    num_outputs: int
    classes: list[str] | None  # None if the weights do not name them and they are not ImageNet's.
    ema: nn.Module | None = None
    origin: str = ""  # The file or name that the weights came from.
    run: dict[str, Any] = field(default_factory=dict)  # What our checkpoint or export says of its run.
    has_taught: bool = False  # Whether it is the teacher of a run or store that has begun, and must stay as it is.
    calibration: Calibration | None = None  # Only if `load_trained` was asked for it.
    layers: str = ""  # Of a teacher: its outputs for a fixed input, which tell it from one with other layers.

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec.from_config(self.config)

    @property
    def classifies(self) -> bool:
        """False for a backbone, and for a student whose head projects to its teacher's embedding."""
        return bool(self.num_outputs) and "embedding_width" not in self.run

    @property
    def fixed_classes(self) -> list[str] | None:
        """The classes that data must be labelled in. None if the model takes on those of the data."""
        return None if isinstance(self.model, OpenVocabularyModel) else self.classes

    @property
    def output_names(self) -> list[str]:
        return self.classes or [str(number) for number in range(self.num_outputs)]

    def require_classifier(self, advice: str = "Fine-tune it first, or use embed.") -> None:
        if not self.classifies:
            raise ModelError(f"{self.origin} has no classifier head. {advice}")

    def fold_temperature(self) -> None:
        """Divide the head by the calibration's temperature, for programs that know nothing of it."""
        if self.calibration:
            for name in head_tensors(self.model, self.num_outputs):
                self.model.state_dict()[name].div_(self.calibration.temperature)
            self.calibration = replace(self.calibration, temperature=1.0)

    def drop_head(self) -> None:
        """Make the model give pooled features from now on."""
        if self.num_outputs:
            drop_units(self.model)
            if self.spec.type == "factory":
                self.model = _drop_users_head(self.model, self.num_outputs, self.spec)
            else:
                self.model = drop_head(self.model, self.num_outputs)
        self.num_outputs, self.classes, self.ema = 0, None, None

    def classes_for(self, data_classes: list[str]) -> list[str]:
        """Return its own classes. An open-vocabulary model, or a head without names, takes on the data's."""
        if isinstance(self.model, OpenVocabularyModel):
            for network in (self.model, self.ema):
                if isinstance(network, OpenVocabularyModel):
                    network.set_classes(data_classes)
            return data_classes
        if self.classes:
            return self.classes
        if self.num_outputs != len(data_classes):
            raise RunError(f"The weights have {self.num_outputs} unnamed classes, and the data {len(data_classes)}.")
        if not self.has_taught and (problem := unknown_order(self.origin, data_classes, self.spec)):
            raise ModelError(problem)
        return data_classes


@torch.no_grad()
def _drop_users_head(model: nn.Module, num_outputs: int, spec: ModelSpec) -> nn.Module:
    """Remove the head, and check that the features remain. A user's model may have a second head, or go on after it."""
    samples = spec.example(2, device=next(model.parameters()).device)
    features = outputs_of(model, samples, [EMBEDDING], num_outputs)[EMBEDDING]
    model = drop_head(model, num_outputs)
    without = outputs_of(model, samples, [EMBEDDING], 0)[EMBEDDING]
    if without.shape != features.shape or not torch.allclose(without, features, rtol=1e-3, atol=1e-4):
        raise ModelError(
            f"Without its head, {type(model).__name__} does not return the head's input. Give it a method "
            "reset_classifier(0), as timm's models have, after which it does."
        )
    return model


def load_trained(
    config: CfgNode,
    device: torch.device,
    reader: WeightsReader,
    role: str = "The model",
    also_ema: bool = False,
    overriding: Recorded | None = None,
    calibrated: bool = False,
) -> TrainedModel:
    """Load the weights that the config means.

    In the result's config, unset keys for preprocessing have what the weights record. `overriding` is what a run or
    store recorded of this model as its teacher, and wins over that.
    """
    config, overriding = as_timm_if_wrapped(config), overriding or {}
    spec, source = ModelSpec.from_config(config), weights_of(config, role)
    if source == spec.published_weights:
        log.info(f"{role}: {spec.type}'s pretrained {spec.name}")
        if config.TEST.USE_EMA:
            raise RunError(f"--ema: {spec.name} holds no EMA weights.")
        recorded = recorded_for(spec, None)
        config = use_recorded_preprocessing(with_values(config, {"MODEL.RESUME": ""}), recorded | overriding, spec.name)
        loaded = _load_published(ModelSpec.from_config(config).for_inference())
        trained = TrainedModel(config, *loaded, origin=spec.name, run=published_run(spec))
    else:
        weights = reader.read(source).as_asked_by(config)
        log.info(f"{role}: {weights.origin}{' (its EMA weights)' if weights.is_ema else ''}")
        began_from = weights.contents.get("starting_weights", {}).get("name")
        is_other = not config.MODEL.RESUME and spec.weights not in (source, began_from)
        if is_other and origin_of(config, "MODEL.PRETRAINED") == "--pretrained":
            raise RunError(
                f"This config's run, {source}, did not begin from --pretrained {spec.weights}. "
                "Name the one that you want in --resume."
            )
        recorded = recorded_for(spec, weights)
        if recorded.get("MODEL.FACTORY") and spec.type != "factory":
            raise code_not_given(source, {"MODEL.FACTORY": recorded["MODEL.FACTORY"]})
        config = use_recorded_preprocessing(config, recorded | overriding, weights.origin)
        used = {"MODEL.RESUME": weights.origin} if config.MODEL.RESUME and holds_run(Path(source)) else {}
        config = with_values(config, used | {"TEST.USE_EMA": weights.is_ema})

        spec, weights = ModelSpec.from_config(config), weights.with_class_list(spec.class_list)
        loaded = load_weights(spec, weights, config.SEED)
        trained = TrainedModel(config, *loaded, origin=weights.origin, run=_run_of(weights))
        if also_ema and weights.has_ema and not weights.is_ema:
            trained.ema = load_weights(spec, weights.with_ema(True), config.SEED).model
            trained.ema.to(device).eval()
        if calibrated:
            trained.calibration = read_calibration(weights, trained.model, spec.preprocessing)
        if not overriding:
            check_same_layers(config, recorded, weights.origin)
    reader.clear()
    trained.model.to(device).eval()
    trained.has_taught = bool(overriding)
    check_whole_patches(trained.model, config, [recorded, overriding], device)
    return trained


class Loaded(NamedTuple):
    model: nn.Module
    num_outputs: int
    classes: list[str] | None


def load_weights(spec: ModelSpec, weights: Weights, seed: int) -> Loaded:
    """Build the model with a head as wide as that of the weights, and load them."""
    if weights.model is not None:
        return Loaded(weights.model, len(weights.classes or ()), weights.classes)
    width = weights.embedding_width or len(weights.classes or ()) or spec.num_outputs
    spec = replace(spec.for_inference().without_weights(), num_outputs=width)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # As in training, for random buffers that are not saved.
        model = create_model(spec, weights.classes)
    if not (outputs := load_as_trained(model, weights, spec)):
        return Loaded(drop_head(model, width), 0, None)
    if weights.units:
        use_units(model, *weights.units)
    return Loaded(model, outputs, classes_of_head(weights, outputs, spec))


def _load_published(spec: ModelSpec) -> Loaded:
    model: Any
    if spec.type == "transformers":
        model = create_huggingface(spec, pretrained=True)
        classes = model.label_names
    else:
        model = create_by_name(spec, num_classes=None, pretrained=True)
        classes = timm_classes(model.pretrained_cfg)
    named = Weights(spec.name, {}, classes).with_class_list(spec.class_list)
    return Loaded(model, model.num_classes, classes_of_head(named, model.num_classes, spec))


def _run_of(weights: Weights) -> dict[str, Any]:
    """Return what one of our exports or checkpoints says of its run, without the weights themselves."""
    if "vitkiln" in weights.contents:
        return {"vitkiln": weights.contents["vitkiln"], "classes": weights.classes}
    checkpoint = weights.contents if is_ours(weights) else {}
    return {name: value for name, value in checkpoint.items() if name not in ("model", "model_ema", "optimizer")}


def check_same_layers(config: CfgNode, recorded: Recorded, origin: str) -> None:
    """Refuse another activation or number of heads than the weights had. No tensor's shape would show that."""
    current = config_values(config)
    names = ["MODEL.TIMM.ARGS", *(f"MODEL.{config.MODEL.TYPE.upper()}.{leaf}" for leaf in ("NUM_HEADS", "GLOBAL_POOL"))]
    unasked = {name: current[name] for name in names if name in current and origin_of(config, name) != "--opts"}
    changes = differences(recorded, unasked, "in the weights")
    if changes and recorded.get("MODEL.TYPE") == config.MODEL.TYPE:
        raise ModelError(
            f"{origin} was trained with other layers:{indented(changes.values())}\n"
            "Restore these or, if you mean to change them, set them with --opts."
        )
    if config.MODEL.FACTORY and recorded.get("MODEL.FACTORY"):  # Only its code knows whether these matter.
        own = {name: current[name] for name in ("MODEL.FACTORY", "CUSTOM")}
        for line in differences(recorded, own, "in the weights").values():
            log.warning(f"{origin} may be of another model. {line}")
