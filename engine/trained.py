"""A trained model with its own head and classes: what `--eval` scores, a teacher is and `predict` runs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from yacs.config import CfgNode

from engine.checkpoints import is_ours
from engine.contrastive import set_classes
from engine.resume import find_checkpoint
from models.build import build_model, create
from models.by_name import build_by_name
from models.classes import imagenet_classes
from models.load import load_as_trained, load_towers
from models.weights import Weights, is_pickle, load_pickle, read_weights, weights_in
from utils.errors import RunError
from utils.log import log


@dataclass
class Trained:
    model: Any
    classes: list[str] | None  # None if the weights do not name them and are not ImageNet's.
    ema: nn.Module | None = None
    epoch: int = 0
    step: int = 0
    prompted: CfgNode | None = None  # The config of an image-text model, which can classify into any classes.

    def classes_for(self, data_classes: list[str]) -> list[str]:
        """Its own or, for an image-text model or a head without names, the data's."""
        if self.prompted:
            for each in (self.model, self.ema):
                set_classes(each, self.prompted, data_classes)
            return data_classes
        if self.classes:
            return self.classes
        if self.model.num_classes != len(data_classes):
            raise RunError(
                f"The weights have {self.model.num_classes} unnamed classes, and the data {len(data_classes)}."
            )
        log.warning("The weights do not name their classes: taking them to be the data's, in its order.")
        return data_classes


def load_trained(config: CfgNode, device: torch.device, role: str = "The model") -> Trained:
    """From `--resume`, else the run's newest checkpoint, else `--pretrained`, else timm's pretrained weights."""
    source, order = (
        str(find_checkpoint(config, training=False) or config.MODEL.PRETRAINED),
        config.MODEL.CLASS_ORDER_22K,
    )
    if source:
        passed_over = config.MODEL.PRETRAINED not in ("", source)
        log.info(f"{role}: {source}" + (f", and not MODEL.PRETRAINED {config.MODEL.PRETRAINED}" if passed_over else ""))
        trained = _from_source(config, source, order)
    elif config.MODEL.TIMM.PRETRAINED and not config.TEXT.ENABLED:
        log.info(f"{role}: timm's pretrained {config.MODEL.TIMM.NAME}")
        model = build_by_name(config, None, pretrained=True)
        trained = Trained(model, model.pretrained_cfg.get("label_names") or imagenet_classes(model.num_classes, order))
    else:
        raise RunError(
            f"{role} has no weights: {config.OUTPUT} holds no checkpoint. Train it first, or give it MODEL.RESUME "
            "(--resume), MODEL.PRETRAINED or, for a teacher, DISTILL.TEACHER_WEIGHTS."
        )
    if config.TEST.USE_EMA:
        if not trained.ema:
            raise RunError(f"--ema: {source or config.MODEL.TIMM.NAME} holds no EMA weights.")
        trained = replace(trained, model=trained.ema, ema=None)
    for each in filter(None, (trained.model, trained.ema)):
        each.to(device).eval()
    return trained


def _from_source(config: CfgNode, source: str, order: str) -> Trained:
    contents = load_pickle(Path(source)) if is_pickle(source) else {}
    weights = weights_in(contents, source) if contents else read_weights(source)
    config = config.clone()
    config.MODEL["PRETRAINED"], config.MODEL.TIMM["PRETRAINED"] = "", False
    config.MODEL["NUM_CLASSES"] = len(weights.classes or range(config.MODEL.NUM_CLASSES))

    def load(weights: Weights) -> Trained:
        if config.TEXT.ENABLED:
            load_towers(model := build_model(config), weights)
            return Trained(model, weights.classes, prompted=config)
        return Trained(model := create(config), load_as_trained(model, weights, order))

    trained = load(weights)
    if is_ours(contents, source):
        trained.epoch, trained.step = contents["epoch"], contents["step"]
        if "model_ema" in contents:
            trained.ema = load(replace(weights, origin="its EMA", tensors=contents["model_ema"])).model
    return trained
