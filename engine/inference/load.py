"""A trained model with its own head and classes, for `--eval`, `predict`, `export` and teachers."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import config_values, origin_of, with_values
from vitkiln.data.build import eval_size
from vitkiln.engine.checkpoint.files import is_ours
from vitkiln.engine.checkpoint.preprocessing import (
    Recorded,
    published_run,
    recorded_by_publisher,
    recorded_for,
    use_recorded_preprocessing,
)
from vitkiln.engine.inference.input_checks import check_whole_patches
from vitkiln.models.build import build_untrained
from vitkiln.models.classes import OpenVocabularyModel, imagenet_classes
from vitkiln.models.example import example_samples
from vitkiln.models.head import drop_head
from vitkiln.models.huggingface import create_huggingface
from vitkiln.models.outputs import EMBEDDING, outputs_of
from vitkiln.models.timm_models import as_timm_if_wrapped, create_by_name
from vitkiln.models.units import drop_units, use_units
from vitkiln.models.weights.load import (
    check_class_count,
    check_finite,
    has_known_order,
    load_as_trained,
    named_or_listed,
    unknown_order,
    with_class_list,
)
from vitkiln.models.weights.names import holds_run, is_published, published_name, weights_of
from vitkiln.models.weights.read import Weights, WeightsReader, timm_classes
from vitkiln.utils.errors import ModelError, RunError, code_not_given, differences, indented
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import tree_map


@dataclass
class TrainedModel:
    config: CfgNode  # With the preprocessing that its weights record.
    model: nn.Module
    num_outputs: int
    classes: list[str] | None  # None if the weights do not name them and they are not ImageNet's.
    ema: nn.Module | None = None
    origin: str = ""  # The file or name that the weights came from.
    run: dict[str, Any] = field(default_factory=dict)  # What our checkpoint or export says of its run.
    has_taught: bool = False  # Whether it is the teacher of a run or store that has begun, and must stay as it is.
    layers: str = ""  # Of a teacher: its outputs for a fixed input, which tell it from one with other layers.

    @property
    def classifies(self) -> bool:
        """False for a backbone, and for a student whose head projects to its teacher's embedding."""
        return bool(self.num_outputs) and "embedding_width" not in self.run

    def drop_head(self) -> None:
        """From now on the model gives pooled features."""
        if self.num_outputs:
            drop_units(self.model)
            if self.config.MODEL.FACTORY:
                self.model = _checked_without_head(self.model, self.num_outputs, self.config)
            else:
                self.model = drop_head(self.model, self.num_outputs)
        self.num_outputs, self.classes, self.ema = 0, None, None

    def require_classifier(self, advice: str = "Fine-tune it first, or use embed.") -> None:
        if not self.classifies:
            raise ModelError(f"{self.origin} has no classifier head. {advice}")

    @property
    def fixed_classes(self) -> list[str] | None:
        """The classes that data must be labelled in. None if the model takes on those of the data."""
        return None if isinstance(self.model, OpenVocabularyModel) else self.classes

    @property
    def output_names(self) -> list[str]:
        return self.classes or [str(number) for number in range(self.num_outputs)]

    def classes_for(self, data_classes: list[str]) -> list[str]:
        """Its own classes or, for an open-vocabulary model or a head without names, the data's."""
        if isinstance(self.model, OpenVocabularyModel):
            for network in (self.model, self.ema):
                if isinstance(network, OpenVocabularyModel):
                    network.set_classes(data_classes)
            return data_classes
        if self.classes:
            return self.classes
        if self.num_outputs != len(data_classes):
            raise RunError(f"The weights have {self.num_outputs} unnamed classes, and the data {len(data_classes)}.")
        if not (self.has_taught or has_known_order(data_classes, self.config)):
            raise ModelError(unknown_order(self.origin, data_classes))
        return data_classes


@torch.no_grad()
def _checked_without_head(model: nn.Module, num_outputs: int, config: CfgNode) -> nn.Module:
    """A user's model may have a second head, or go on after its head. It would then not give its features."""
    device = next(model.parameters()).device
    samples = tree_map(lambda values: values.to(device), example_samples(config, 2))
    features = outputs_of(model, samples, [EMBEDDING], num_outputs)[EMBEDDING]
    without = outputs_of(model := drop_head(model, num_outputs), samples, [EMBEDDING], 0)[EMBEDDING]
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
) -> TrainedModel:
    """Loads the weights that the config means.

    In the result's config, unset keys for preprocessing have what the weights record. `overriding` is what a run or
    store recorded of this model as its teacher, and wins over that.
    """
    config = as_timm_if_wrapped(config)
    if is_published(source := weights_of(config, role), config):
        config, name = with_values(config, {"MODEL.RESUME": ""}), published_name(config)
        log.info(f"{role}: {source.partition(':')[0]}'s pretrained {name}")
        recorded = recorded_by_publisher(config)
        config = use_recorded_preprocessing(config, recorded | (overriding or {}), name)
        trained = _from_publisher(config, name)
    else:
        weights = reader.read(source).as_asked_by(config)
        log.info(f"{role}: {weights.origin}{' (its EMA weights)' if weights.is_ema else ''}")
        began_from = weights.contents.get("starting_weights", {}).get("name")
        is_other = not config.MODEL.RESUME and config.MODEL.PRETRAINED not in (source, began_from)
        if is_other and origin_of(config, "MODEL.PRETRAINED") == "--pretrained":
            raise RunError(
                f"This config's run, {source}, did not begin from --pretrained {config.MODEL.PRETRAINED}. "
                "Name the one that you want in --resume."
            )
        recorded = recorded_for(config, weights)
        if recorded.get("MODEL.FACTORY") and not config.MODEL.FACTORY:
            raise code_not_given(source, {"MODEL.FACTORY": recorded["MODEL.FACTORY"]})
        config = use_recorded_preprocessing(config, recorded | (overriding or {}), weights.origin)
        used = {"MODEL.RESUME": weights.origin} if config.MODEL.RESUME and holds_run(Path(source)) else {}
        config = with_values(config, used | {"TEST.USE_EMA": weights.is_ema})
        trained = from_weights(config, with_class_list(weights, config), also_ema)
        if not overriding:
            check_same_layers(config, recorded, weights.origin)
    reader.clear()
    trained.model.to(device).eval()
    trained.has_taught = bool(overriding)
    check_whole_patches(trained.model, trained.config, [recorded, overriding or {}], device)
    if trained.ema is not None:
        trained.ema.to(device).eval()
    return trained


def from_weights(config: CfgNode, weights: Weights, also_ema: bool = False) -> TrainedModel:
    checkpoint = weights.contents if is_ours(weights) else {}
    trained = _load(config, weights)
    trained.origin = weights.origin
    trained.run = {name: value for name, value in checkpoint.items() if name not in ("model", "model_ema", "optimizer")}
    if "vitkiln" in weights.contents:
        trained.run = {"vitkiln": weights.contents["vitkiln"], "classes": weights.classes}
    if also_ema and weights.has_ema and not weights.is_ema:
        trained.ema = _load(config, weights.with_ema(True)).model
    return trained


def check_same_layers(config: CfgNode, recorded: Recorded, origin: str) -> None:
    """Another activation or number of heads changes no tensor's shape, so loading the weights would not notice it."""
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


def _for_inference(config: CfgNode) -> CfgNode:
    """A copy that builds the model for the size at which it will be run."""
    return with_values(
        config, {"TRAIN.USE_CHECKPOINT": False, "DATA.IMG_SIZE": eval_size(config), "TRAIN.SIZE_SCHEDULE": []}
    )


def _load(given: CfgNode, weights: Weights) -> TrainedModel:
    if weights.model is not None:
        return TrainedModel(given, weights.model, len(weights.classes or ()), weights.classes)
    width = weights.embedding_width or len(weights.classes or ()) or given.MODEL.NUM_CLASSES
    config = with_values(_for_inference(given), {"MODEL.NUM_CLASSES": width})
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.SEED)  # As in training, for random buffers that are not saved.
        model = build_untrained(config, weights.classes)
    outputs = load_as_trained(model, weights, config)
    check_finite(model, weights.origin)
    if not outputs:
        return TrainedModel(given, drop_head(model, width), 0, None)
    if weights.units:
        use_units(model, *weights.units)
    classes = weights.classes or imagenet_classes(outputs, config.MODEL.CLASS_ORDER_22K)
    return TrainedModel(given, model, outputs, classes)


def _from_publisher(config: CfgNode, name: str) -> TrainedModel:
    if config.TEST.USE_EMA:
        raise RunError(f"--ema: {name} holds no EMA weights.")
    model: Any
    if config.MODEL.TYPE == "transformers":
        model = create_huggingface(_for_inference(config), pretrained=True)
        named = model.label_names
    else:
        model = create_by_name(_for_inference(config), name, num_classes=None, pretrained=True)
        named = timm_classes(model.pretrained_cfg)
    named = named_or_listed(named, name, config)
    check_class_count(Weights(name, {}, named), model.num_classes)
    classes = named or imagenet_classes(model.num_classes, config.MODEL.CLASS_ORDER_22K)
    return TrainedModel(config, model, model.num_classes, classes, origin=name, run=published_run(config))
