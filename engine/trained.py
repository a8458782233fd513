"""A trained model with its own head and classes: what `--eval` scores and a teacher is."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from yacs.config import CfgNode

from config import output_folder
from engine.checkpoints import read_checkpoint
from engine.state import load_weights
from models import build_model
from models.by_name import build_pretrained
from utils.errors import RunError
from utils.log import log


@dataclass
class Trained:
    model: nn.Module
    classes: list[str]
    ema: nn.Module | None = None
    epoch: int = 0
    step: int = 0


def load_trained(config: CfgNode, path: Path | None, device: torch.device, role: str) -> Trained:
    """From the checkpoint at `path`, or else from timm's pretrained weights."""
    if path is None:
        if not (config.MODEL.TYPE == "timm" and config.MODEL.TIMM.PRETRAINED):
            raise RunError(
                f"{role} has no weights: {output_folder(config)} holds no checkpoint. "
                "Train it first, or give it MODEL.RESUME (--resume) or MODEL.TIMM.PRETRAINED."
            )
        log.info(f"{role}: timm's pretrained {config.MODEL.TIMM.NAME}")
        model, classes = build_pretrained(config)
        return Trained(model.to(device).eval(), classes)

    checkpoint = read_checkpoint(path)
    log.info(f"{role}: {path}, from epoch {checkpoint['epoch']}")
    config = config.clone()
    config.MODEL["NUM_CLASSES"], config.MODEL.TIMM["PRETRAINED"] = len(checkpoint["classes"]), False
    model, ema = build_model(config).to(device).eval(), None
    load_weights(model, checkpoint["model"], path)
    if "model_ema" in checkpoint:
        load_weights(ema := copy.deepcopy(model), checkpoint["model_ema"], path)
    return Trained(model, checkpoint["classes"], ema, checkpoint["epoch"], checkpoint["step"])
