"""`throughput`, or `--throughput`: the model's inference speed on one real batch."""

import time

import torch

from vitkiln.config import with_values
from vitkiln.data import build_loader
from vitkiln.data.build import Preprocessing
from vitkiln.engine.device import build_precision, place_model
from vitkiln.models.compiling import CompiledBlocks, compiles
from vitkiln.scripts.job import Job
from vitkiln.utils.log import log
from vitkiln.utils.user_code import user_code

WARMUP_SECONDS, MEASURE_SECONDS = 1.0, 3.0


@torch.no_grad()
def run(job: Job) -> None:
    config = with_values(job.config, {"DATA.IMG_SIZE": Preprocessing.from_config(job.config).size})
    precision = build_precision(config, job.device)
    loader = build_loader(config)[3]
    model = place_model(config, precision, loader.dataset.classes, untrained=True)
    model.eval()
    if compiles(config.COMPILE, model, job.device):
        CompiledBlocks(model).install()
    batch = next(iter(loader), None)
    if batch is None:  # With very few images, a rank may get none.
        return
    for seconds in (WARMUP_SECONDS, MEASURE_SECONDS):
        passes, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            with user_code("the model"), precision.autocast():
                model(batch.samples)
            passes += 1
        torch.get_device_module(job.device).synchronize()
        rate = passes * len(batch.ids) / (time.perf_counter() - start)
    log.info(f"throughput {rate:.1f} images/s per process, at batch size {len(batch.ids)}")
