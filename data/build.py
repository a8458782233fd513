"""`build_loader`: reads the config and puts the pipeline together."""

import logging
import os
from collections.abc import Sequence

import torch
from yacs.config import CfgNode

from .collate import EvalBatches, Look, TrainBatches
from .dataset import ImageDataset
from .errors import DataError
from .loader import Loader, Transport
from .pixels import Normalisation
from .plan import Option, Patches, Shape, Square, naflex_options
from .prefetch import default_device
from .recipe import SMALL_IMAGE, build_recipe
from .sampler import EvalSampler, StepSampler, rank_and_world
from .splits import open_datasets

log = logging.getLogger("vitkiln")


def build_loader(
    config: CfgNode, *, classes: Sequence[str] | None = None
) -> tuple[ImageDataset | None, ImageDataset, Loader | None, Loader, None]:
    """Returns `dataset_train, dataset_val, loader_train, loader_val, mixup_fn`, and sets `MODEL.NUM_CLASSES`.

    The loader mixes, so `mixup_fn` is None. Under `EVAL_MODE` or `THROUGHPUT_MODE` so are the two training values.
    `classes` fixes the class list, for a model that already has one.
    """
    train, val = open_datasets(config, classes)
    config.MODEL["NUM_CLASSES"] = len(val.classes)
    counts = f"{len(train)} training and " if train else ""
    log.info("Data: %s%d validation images, %d classes", counts, len(val), len(val.classes))
    return train, val, build_train_loader(config, train) if train else None, build_eval_loader(config, val), None


def build_train_loader(config: CfgNode, dataset: ImageDataset) -> Loader:
    recipe = build_recipe(config)
    pair = recipe.mixing is not None
    options = step_options(config, global_batch(config), pair)
    if pair and (global_batch(config) % 2 or config.DATA.BATCH_SIZE < 2):
        raise DataError(f"DATA.BATCH_SIZE is {config.DATA.BATCH_SIZE}, but Mixup and CutMix need pairs: make it even.")
    sampler = StepSampler(len(dataset), options, recipe.seed, pair=pair, accumulation=config.TRAIN.ACCUMULATION_STEPS)
    batches = TrainBatches(dataset, build_look(config), recipe)
    return Loader(batches, sampler, build_transport(config), config.MODEL.LABEL_SMOOTHING)


def build_eval_loader(config: CfgNode, dataset: ImageDataset) -> Loader:
    batches = EvalBatches(dataset, build_look(config), crop=config.TEST.CROP and config.DATA.IMG_SIZE > SMALL_IMAGE)
    sampler = EvalSampler(len(dataset), eval_shape(config), config.DATA.BATCH_SIZE)
    return Loader(batches, sampler, build_transport(config))


def global_batch(config: CfgNode) -> int:
    """Images in one optimiser step; for NaFlex, at the longest length."""
    return int(config.DATA.BATCH_SIZE * config.TRAIN.ACCUMULATION_STEPS * rank_and_world()[1])


def step_options(config: CfgNode, batch: int, pair: bool) -> tuple[Option, ...]:
    naflex = config.DATA.NAFLEX
    if not naflex.ENABLED:
        return (Option(Square(config.DATA.IMG_SIZE), batch),)
    sizes = naflex.PATCH_SIZE_CHOICES or [naflex.PATCH_SIZE]
    weights = dict.fromkeys(sizes, 0.0)
    for size, weight in zip(sizes, naflex.PATCH_SIZE_PROBS or [1.0] * len(sizes), strict=True):
        weights[size] += weight
    return naflex_options(batch, naflex.TRAIN_SEQ_LENS, weights, flat=not naflex.PATCH_SIZE_CHOICES, pair=pair)


def eval_shape(config: CfgNode) -> Shape:
    naflex = config.DATA.NAFLEX
    return Patches(naflex.EVAL_SEQ_LEN, naflex.PATCH_SIZE) if naflex.ENABLED else Square(config.DATA.IMG_SIZE)


def build_look(config: CfgNode) -> Look:
    return Look(Normalisation.named(config.DATA.MEAN_AND_STD_TYPE, config.DATA.IN_CHANS), config.DATA.INTERPOLATION)


def build_transport(config: CfgNode) -> Transport:
    data = config.DATA
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Transport(
        device=torch.device("cpu") if config.ONLY_CPU else default_device(),
        dtype=getattr(torch, data.IMG_DTYPE),
        workers=min(data.NUM_WORKERS, cores),
        start_method=None if data.START_METHOD == "default" else data.START_METHOD,
        pin_memory=data.PIN_MEMORY,
    )
