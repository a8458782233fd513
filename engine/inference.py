"""`--eval` and `--throughput`: runs that need no training split."""

from contextlib import closing

import torch
from yacs.config import CfgNode

from config import output_folder
from data import build_loader
from engine.evaluate import evaluate
from engine.precision import build_precision
from engine.resume import find_checkpoint
from engine.throughput import report_throughput
from engine.train import place_model, save_config
from engine.trained import load_trained
from models.classes import check_coverage
from utils.metrics import Metrics


def run_evaluation(config: CfgNode, device: torch.device) -> None:
    folder, precision = output_folder(config), build_precision(config, device)
    trained = load_trained(config, find_checkpoint(config, training=False), device, "The model")
    loader = build_loader(config, classes=trained.classes)[3]
    check_coverage(trained.classes, loader.dataset.present_classes())
    if not (folder / "config.yaml").exists():  # A training run's own record stays.
        save_config(config)
    result = evaluate(trained.model, trained.classes, loader, precision, trained.ema)
    with closing(Metrics(folder)) as metrics:
        metrics.write("val", trained.epoch, trained.step, result)


def run_throughput(config: CfgNode, device: torch.device) -> None:
    precision, loader = build_precision(config, device), build_loader(config)[3]
    model = place_model(config, precision)
    if config.COMPILE:
        model.compile()
    report_throughput(model, loader, precision)
