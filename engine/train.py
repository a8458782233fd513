"""The `train` command: set-up, epochs, evaluation and checkpoints."""

from contextlib import closing
from pathlib import Path

import torch
from timm.utils import ModelEmaV3
from torch import nn
from yacs.config import CfgNode

from data import Batch, Loader, build_loader
from data.build import global_batch
from data.files import atomic_write
from data.logits.batches import StoreBatches
from data.preview import draw_sheet
from engine import checkpoints
from engine.bad_images import list_bad_images
from engine.batch_norm import synchronise
from engine.contrastive import contrastive, set_classes
from engine.evaluate import evaluate
from engine.loop import Loop, LoopSettings
from engine.optimizer import build_optimizer, build_scheduler
from engine.precision import Precision, build_precision, use_channels_last
from engine.resume import find_checkpoint, resume
from engine.state import Progress, TrainState
from engine.tasks import Classification, Distillation, Task
from engine.teacher import load_teacher, teacher_config
from models import build_model
from models.classes import check_coverage
from utils.distributed import check_same_on_all_ranks, from_first_rank, rank, world_size
from utils.errors import RunError
from utils.log import log
from utils.metrics import Metrics


def place_model(config: CfgNode, precision: Precision, classes: list[str] | None, resuming: bool = False) -> nn.Module:
    if resuming:  # The pretrained weights are of no more use, and may be gone.
        config = config.clone()
        config.MODEL["PRETRAINED"], config.MODEL.TIMM["PRETRAINED"] = "", False
    elif config.TRAIN.EVAL_BN_WHEN_TRAINING and not (config.MODEL.PRETRAINED or config.MODEL.TIMM.PRETRAINED):
        log.warning("TRAIN.EVAL_BN_WHEN_TRAINING freezes batch norm at its initial values. Is --pretrained missing?")
    torch.manual_seed(config.SEED)
    model = build_model(config, classes).to(precision.device)
    use_channels_last(model)
    if config.TRAIN.SYNC_BN:
        model = synchronise(model, precision.device)
    size = sum(parameter.numel() for parameter in model.parameters())
    where = f"{world_size()} x {precision.device.type}, {str(precision.dtype).removeprefix('torch.')}"
    log.info(f"Model: {config.MODEL.NAME}, {size:,} parameters, on {where}")
    return model


def save_config(config: CfgNode) -> None:
    if rank() == 0:
        with atomic_write(Path(config.OUTPUT) / "config.yaml") as file:
            file.write(config.dump().encode())


def train(config: CfgNode, device: torch.device) -> None:
    folder, precision = Path(config.OUTPUT), build_precision(config, device)
    online = teacher_config(config) if config.DISTILL.TEACHER and not config.DISTILL.TEACHER_LOGITS_PATH else None
    _, _, loader, val_loader, _ = build_loader(config, teacher=online)
    assert loader is not None
    if not len(loader):
        raise RunError(
            f"The {len(loader.dataset)} training images do not fill one global batch of {global_batch(config)}. "
            "Lower --batch-size."
        )
    if len(loader.dataset.classes) == 1 and not config.TEXT.ENABLED:
        raise RunError(
            f"{loader.dataset.classes[0]} is the only class. Put each image in a folder named for its class."
        )
    check_coverage(loader.dataset.classes, val_loader.dataset.present_classes())
    check_same_on_all_ranks(loader.describe_plan())
    if config.TRAIN.WARMUP_EPOCHS >= config.TRAIN.EPOCHS:
        log.warning("TRAIN.WARMUP_EPOCHS is not below TRAIN.EPOCHS: the whole run is warm-up.")
    task, teacher_acc1 = _build_task(config, online, loader, val_loader, precision)
    start = find_checkpoint(config, training=True)
    model = place_model(config, precision, loader.dataset.classes, resuming=bool(start))
    ema = ModelEmaV3(model, config.TRAIN.EMA_DECAY, use_warmup=True) if config.TRAIN.EMA_DECAY else None
    for each in (model, ema and ema.module):
        set_classes(each, config, loader.dataset.classes)
    optimizer = build_optimizer(config, model)
    scheduler = build_scheduler(config, optimizer, loader.sampler.epoch_length)
    state = TrainState(model, ema, optimizer, precision.scaler(), Progress(config.TRAIN.START_EPOCH))
    if start:
        resume(config, start, state, loader)
    if rank() == 0:
        checkpoints.set_aside(folder, start, state.progress.step)
    state.progress.best_acc1 = from_first_rank(checkpoints.best_accuracy(folder) if rank() == 0 else 0.0)
    # Each kind of step may give this rank two sizes of batch.
    shapes = 2 * len(loader.sampler.options) * max(1, len(config.DATA.ASPECT_BUCKETS))
    settings = LoopSettings(
        config.SEED,
        config.TRAIN.CLIP_GRAD,
        config.PRINT_FREQ,
        shapes if config.COMPILE else 0,
        config.TRAIN.EVAL_BN_WHEN_TRAINING,
    )
    loop = Loop(state, task, scheduler, precision, settings)
    save_config(config)

    at = state.progress
    facts = {"config": config.dump(), "classes": loader.dataset.classes, "plan": loader.describe_plan()}

    def save(name: str) -> None:
        if not torch.stack([parameter.isfinite().all() for parameter in model.parameters()]).all():
            raise RunError(f"The weights are not finite at step {at.step}, and were not saved. Lower TRAIN.BASE_LR.")
        if rank() == 0:
            checkpoints.write_checkpoint(folder / name, state.state_dict() | facts)
            checkpoints.prune(folder, config.TRAIN.KEEP_CHECKPOINTS)

    def after_step(batch: Batch) -> None:
        if at.step == 1 and rank() == 0:
            metrics.write_image("train/first_batch", at.step, draw_sheet([batch], loader))
        if config.DATA.MAX_BAD_IMAGES and (at.step % config.PRINT_FREQ == 0 or at.epoch_done):
            list_bad_images(loader, folder / "bad_images.txt")
        if at.epoch_done and ((at.epoch + 1) % config.SAVE_FREQ == 0 or at.epoch + 1 == config.TRAIN.EPOCHS):
            save(checkpoints.checkpoint_name(at.epoch))
        elif config.TRAIN.SAVE_STEPS and at.step % config.TRAIN.SAVE_STEPS == 0:
            save(checkpoints.checkpoint_name(at.epoch, at.step))

    with closing(
        Metrics(folder, at.step, redo_val=at.epoch_done, wandb=config if config.USE_WANDB else None)
    ) as metrics:
        while True:
            if not at.epoch_done:
                loop.train_epoch(loader, metrics, after_step)
            # The checkpoint came first, so a failure here loses no training.
            result = evaluate(model, loader.dataset.classes, val_loader, precision, ema.module if ema else None)
            if teacher_acc1 is not None:
                log.info(f"top-1 of the student {result['acc1']:.2f}%, of the teacher {teacher_acc1:.2f}%")
                result["teacher_acc1"] = teacher_acc1
            metrics.write("val", at.epoch, at.step, result)
            if (accuracy := max(result["acc1"], result.get("ema_acc1", 0))) > at.best_acc1:
                at.best_acc1 = accuracy
                save(checkpoints.BEST)
            if at.epoch + 1 >= config.TRAIN.EPOCHS:
                break
            at.epoch, at.position, at.epoch_done = at.epoch + 1, 0, False
    data = " on synthetic data" if config.DATA.DATASET == "synthetic" and not config.DATA.DATA_PATH else ""
    log.info(f"Done. Best top-1 {at.best_acc1:.2f}%{data}. Checkpoints and metrics are in {folder}")


def _build_task(
    config: CfgNode, online: CfgNode | None, loader: Loader, val_loader: Loader, precision: Precision
) -> tuple[Task, float | None]:
    """The task, and the teacher's validation top-1 where there is one."""
    labels, own = Classification(config.MODEL.LABEL_SMOOTHING), config.DISTILL
    if config.TEXT.ENABLED:
        return contrastive, None
    if not own.ENABLED:
        return labels, None
    if online:
        teacher = load_teacher(online, loader.dataset, precision)
        accuracy = {} if own.SKIP_EVAL else teacher.accuracy(val_loader.dataset)
    elif isinstance(loader.batches, StoreBatches):
        teacher, accuracy = None, (manifest := loader.batches.store.manifest).teacher_accuracy
        log.info(f"Distilling from the stored top {manifest.topk} of {manifest.teacher['name']}")
    else:
        raise RunError("DISTILL.ENABLED needs a store in DISTILL.TEACHER_LOGITS_PATH, or a config in DISTILL.TEACHER.")
    return Distillation(labels, own.TEMPERATURE, own.HARD_LABEL_WEIGHT, teacher), accuracy.get("acc1")
