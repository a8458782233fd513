"""`--eval` and `--throughput`: runs that need no training split."""

import copy
from contextlib import closing

import torch
from yacs.config import CfgNode

from config import output_folder
from data import build_loader
from engine.checkpoints import read_checkpoint
from engine.evaluate import evaluate
from engine.precision import build_precision
from engine.resume import find_checkpoint
from engine.state import load_weights
from engine.throughput import report_throughput
from engine.train import place_model, save_config
from utils.errors import RunError
from utils.log import log
from utils.metrics import Metrics


def run_evaluation(config: CfgNode, device: torch.device) -> None:
    folder, precision = output_folder(config), build_precision(config, device)
    path = find_checkpoint(config)
    if not path and not (config.MODEL.TYPE == "timm" and config.MODEL.TIMM.PRETRAINED):
        raise RunError(f"--eval has no weights: {folder} holds no checkpoint. Pass --resume, or MODEL.TIMM.PRETRAINED.")
    checkpoint = read_checkpoint(path) if path else {}
    loader = build_loader(config, classes=checkpoint.get("classes"))[3]
    model, ema = place_model(config, precision), None
    if path:
        log.info(f"Evaluating {path}")
        load_weights(model, checkpoint["model"], path)
        if "model_ema" in checkpoint:
            load_weights(ema := copy.deepcopy(model), checkpoint["model_ema"], path)
    elif (trained := getattr(model, "pretrained_cfg", {})["num_classes"]) != config.MODEL.NUM_CLASSES:
        raise RunError(
            f"{config.MODEL.TIMM.NAME} knows {trained} classes and the data has {config.MODEL.NUM_CLASSES}, so its "
            "head would be random. Name the folders by ImageNet's wnids, or fine-tune first."
        )
    if not (folder / "config.yaml").exists():  # A training run's own record stays.
        save_config(config)
    result = evaluate(model, loader, precision, ema)
    with closing(Metrics(folder)) as metrics:
        metrics.write("val", checkpoint.get("epoch", 0), checkpoint.get("step", 0), result)


def run_throughput(config: CfgNode, device: torch.device) -> None:
    precision, loader = build_precision(config, device), build_loader(config)[3]
    model = place_model(config, precision)
    if config.COMPILE:
        model.compile()
    report_throughput(model, loader, precision)
