"""`--throughput`: the model's inference speed on one real batch."""

import time

import torch
from torch import nn

from data import Loader
from engine.precision import Precision
from utils.log import log

WARMUP_SECONDS, MEASURE_SECONDS = 1.0, 3.0


@torch.no_grad()
def report_throughput(model: nn.Module, loader: Loader, precision: Precision) -> None:
    batch = next(iter(loader), None)
    if batch is None:
        return
    model.eval()
    for seconds in (WARMUP_SECONDS, MEASURE_SECONDS):
        passes, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            with precision.autocast():
                model(batch.samples)
            passes += 1
        torch.get_device_module(loader.device).synchronize()
        rate = passes * len(batch.ids) / (time.perf_counter() - start)
    log.info(f"throughput {rate:.1f} images/s a process, at batch size {len(batch.ids)}")
