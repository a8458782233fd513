"""Putting a training run together: data, task, teacher, model, optimiser and the checkpoint to resume from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.utils import ModelEmaV3
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import with_assignments, with_values
from vitkiln.data.build import (
    Preprocessing,
    build_eval_loader,
    build_loader_options,
    build_shape_schedule,
    build_train_loader,
    global_batch,
    keep_copies,
)
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.loader import EvalLoader, TrainLoader, bytes_in_flight, check_shared_memory
from vitkiln.data.migrations.files import group_parameters_as_before
from vitkiln.data.shapes import Shape, Square, frame_size
from vitkiln.engine.advice import LoopAdvice, warn_of_lost_edges, warn_of_settings
from vitkiln.engine.checkpoint.files import CheckpointWriter, check_saveable, save_config
from vitkiln.engine.checkpoint.preprocessing import recorded_by
from vitkiln.engine.device import (
    STEPS_IN_BFLOAT16,
    Precision,
    build_precision,
    kernel_settings,
    place_model,
    steps_in_bfloat16,
)
from vitkiln.engine.inference.calibration import let_calibration_lapse
from vitkiln.engine.inference.input_size import check_whole_patches
from vitkiln.engine.probe.probing import fit_head_if_asked
from vitkiln.engine.report.page import PAGE
from vitkiln.engine.report.summary import SUMMARY
from vitkiln.engine.resolve import describe_run, read_resumed, resolve_for_training
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import (
    batch_parts_of,
    build_supervised_task,
    build_task,
    build_training_task,
    modules_of,
)
from vitkiln.engine.tasks.reports import list_held_out
from vitkiln.engine.teacher.feed import build_teacher_feed, require_labels, some_labels, validation_parts
from vitkiln.engine.training.faults import check_same_config, check_same_inputs
from vitkiln.engine.training.last_report import report_on_run
from vitkiln.engine.training.loop import Epochs, Loop, LoopSettings, Validation
from vitkiln.engine.training.optimizer import build_optimizer, build_scheduler
from vitkiln.engine.training.resume import (
    check_spares_its_sources,
    describe_start,
    find_checkpoint,
    resume,
    take_over_folder,
)
from vitkiln.engine.training.save_logits import save_missing_logits
from vitkiln.engine.training.state import Best, TrainState
from vitkiln.models.batch_norm import synchronise_batch_norm
from vitkiln.models.classes import check_coverage
from vitkiln.models.weights.names import WEIGHTS_SUFFIXES, as_timm_if_wrapped
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import process_group, rank, wait_for_slow_start, world_size
from vitkiln.utils.errors import ConfigError, RunError
from vitkiln.utils.launcher import note_launcher
from vitkiln.utils.log import library_logging, log, log_to_file
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.run_files import discard_run_files, lock_folder
from vitkiln.utils.stopping import StopRequests
from vitkiln.utils.storage.places import local_path, local_weights, session, writing
from vitkiln.utils.user_code import user_code


@dataclass(frozen=True)
class TrainResult:
    """`model` and `metrics` are from the last epoch. `load(result.folder)` gives the model of the best one."""

    model: nn.Module  # On its device and in eval mode.
    classes: list[str]
    metrics: dict[str, float]  # The `val` line of `model`.
    best: float | None  # The best value of the task's `best_metric`, which is that of `ckpt_best.pth`.
    folder: Path
    epoch: int = 0  # The last one, counted from 0.
    best_epoch: int | None = None  # None if no evaluation gave a number.
    best_metrics: dict[str, float] = field(default_factory=dict)  # The `val` line of `best_epoch`.

    def __repr__(self) -> str:
        return (
            f"TrainResult(model and metrics of the last epoch, {self.epoch}: {self.metrics}; "
            f"best_metrics of best_epoch {self.best_epoch}: {self.best_metrics}; folder {self.folder})"
        )


def train(config: CfgNode) -> TrainResult:
    """Do what the command `train` does, resuming included. Under torchrun, call it on every rank.

    Bad input raises a `VitkilnError`. An exception in your own code keeps its type, with a note that says where it was.
    """
    config = as_timm_if_wrapped(with_assignments(config))
    if config.EVAL_MODE or config.THROUGHPUT_MODE or config.DISTILL.SAVE_TEACHER_LOGITS:
        raise ConfigError("train() only trains: turn off EVAL_MODE, THROUGHPUT_MODE and DISTILL.SAVE_TEACHER_LOGITS.")
    note_launcher()
    with (
        library_logging(),
        process_group(config.ONLY_CPU, config.DIST_TIMEOUT_MINUTES) as device,
        session(config.DATA.REMOTE_CACHE_GB),
        writing(config.OUTPUT, "TAG or OUTPUT"),
    ):
        log_to_file(local_path(config.OUTPUT))
        check_same_config(config)
        return run_training(config, device, WeightsReader())


class Run(NamedTuple):
    """A run in which everything is checked and loaded, and nothing is written yet."""

    config: CfgNode  # As it was resolved.
    loop: Loop
    validation: Validation
    description: dict[str, Any]  # It goes into every checkpoint.
    start: Path | None  # The checkpoint that the run resumes from.
    shared_memory: int  # Bytes, for all ranks of this machine.


def run_training(
    config: CfgNode, device: torch.device, reader: WeightsReader, command: Sequence[str] = ()
) -> TrainResult:
    """Prepare the run, take over its folder, train to the last epoch, and report. `command` is for the report."""
    folder = local_path(config.OUTPUT)
    with lock_folder(folder), prepared_run(config, device, reader) as run:
        config, state, val_loader = run.config, run.loop.state, run.validation.loader
        take_over_folder(folder, run.start, state, val_loader.dataset, reader)
        if rank() == 0 and state.epoch + state.epoch_done < config.TRAIN.EPOCHS:
            let_calibration_lapse(folder)
            discard_run_files([folder / PAGE, folder / SUMMARY])
        reader.clear()
        keep_copies(state.loader, val_loader)
        save_config(config, folder, run.description["resolved"])
        list_held_out(val_loader.dataset, folder)

        spare = local_weights(config.MODEL.RESUME) if config.MODEL.RESUME.endswith(WEIGHTS_SUFFIXES) else ""
        with (
            Metrics(folder, state.step, state.epoch_done, config if config.USE_WANDB else None) as metrics,
            closing(StopRequests()) as stop,
            CheckpointWriter(folder, config.TRAIN.KEEP_CHECKPOINTS, spare) as writer,
            state.loader.outliving_signals(),
            val_loader.outliving_signals(),
        ):
            epochs = Epochs(run.loop, run.validation, metrics, stop, writer, run.description)
            last_result = epochs.run()
        report_on_run(config, state, run.validation, epochs.best_evaluation, command)

    if (folder / PAGE).exists():
        log.info(f"To see the curves and the mistakes, open {folder / PAGE}")
    synthetic = config.DATA.DATASET == "synthetic" and not (config.DATA.DATA_PATH or config.DATA.FACTORY)
    best, classes = state.best, state.loader.dataset.classes
    log.info(
        f"Done. Last epoch: {best.shown(last_result[best.metric])}{' on synthetic data' if synthetic else ''}. "
        f"Best epoch ({best.epoch}), picked by this same score: {best}. The run's files are in {folder}"
    )
    best_epoch = None if best.value is None else best.epoch
    return TrainResult(state.model, classes, last_result, best.value, folder, state.epoch, best_epoch, best.line)


@contextmanager
def prepared_run(config: CfgNode, device: torch.device, reader: WeightsReader) -> Iterator[Run]:
    """Put a run together, up to its first step."""
    # 1. The checkpoint to resume from, if there is one.
    start = find_checkpoint(config, reader)
    check_spares_its_sources(config, start, reader)
    starting_weights = describe_start(config, start, reader)

    # 2. The data and the teacher, and the keys that they and the weights decide.
    save_missing_logits(config, start, device, reader)
    resolved = resolve_for_training(config, device, reader, start)
    config, train_set, val_set, online = resolved.config, resolved.train_set, resolved.val_set, resolved.teacher
    assert train_set is not None
    if not (config.DISTILL.ENABLED or config.TRAIN.TASK):
        require_labels(train_set)

    with kernel_settings(config):
        # 3. The task, and loaders whose batches have what it needs.
        precision = build_precision(config, device)
        task = build_task(config, train_set, val_set, device)
        parts = [*batch_parts_of(task, train_set, training=True), *(online.other_inputs if online else ())]
        loader = build_train_loader(config, train_set, online.config if online else None, parts, resolved.store)
        wait_for_slow_start()
        _check_batches(loader, task, config.DATA.BATCH_SIZE, global_batch(config))
        preprocessing = Preprocessing.from_config(config)
        warn_of_lost_edges(preprocessing, val_set)
        check_coverage(loader.dataset.classes, val_set.present_classes())

        teacher = build_teacher_feed(online, resolved.store, val_set) if config.DISTILL.ENABLED else None
        val_parts = [*batch_parts_of(task, val_set, training=False), *validation_parts(config, online, val_set)]
        workers = build_loader_options(config).workers
        # Validation's workers idle for most of the run, and hold on to their shared memory.
        fewer_workers = with_values(config, {"DATA.NUM_WORKERS": max(min(workers, 4), workers // 3)})
        val_loader = build_eval_loader(fewer_workers, val_set, val_parts)
        shared_memory = _check_shared_memory(
            loader, val_loader, preprocessing.shape, config.DATA.BATCH_SIZE, config.DATA.RENDER
        )
        description = describe_run(resolved, task, loader, teacher.identity if teacher else {})
        description["starting_weights"] = starting_weights
        check_same_inputs(description, loader, val_loader, precision)

        # 4. The model and its optimiser, new or as the checkpoint left them.
        # `task` scores the model. To train, it may get further losses on the teacher's features.
        training_task = build_training_task(config, task, resolved.teacher_widths)
        labels = partial(some_labels, train_set, val_set, val_parts)
        model = _build_model(config, task, loader.dataset, labels, precision, reader, start)
        best = Best(*task.best_metric)
        state = _build_state(config, model, training_task, best, loader, precision, read_resumed(start, reader))
        scheduler = build_scheduler(config, state.optimizer, loader.sampler.epoch_length)
        if start:
            resume(config, start, state, description, reader)
        warn_of_settings(config, resumes=bool(start))

        # 5. The loop. On some CPUs its steps are faster in bfloat16, while scores and teachers stay in float32.
        resumed = reader.read(start).contents if start else {}
        in_bfloat16 = steps_in_bfloat16(config, precision, model, resumed)
        if in_bfloat16 or resumed.get(STEPS_IN_BFLOAT16):
            description[STEPS_IN_BFLOAT16] = True
        step_precision = Precision(device, torch.bfloat16) if in_bfloat16 else precision
        advice = LoopAdvice(
            None if config.TRAIN.TASK or config.DISTILL.ENABLED else task,
            has_random_head=config.MODEL.HEAD_INIT == "random" or bool(config.MODEL.FACTORY),
        )
        loop = Loop(LoopSettings.from_config(config), state, training_task, scheduler, step_precision, advice, teacher)
        log.info(f"Optimiser: {config.TRAIN.OPTIMIZER.NAME}, {loop.rates.describe_peak()}")
        del resumed  # It would hold the whole checkpoint in memory until the run ends.
        yield Run(config, loop, Validation(task, val_loader, precision), description, start, shared_memory)


def _check_batches(loader: TrainLoader, task: Task, batch_size: int, global_batch: int) -> None:
    if task.compares_samples and batch_size * world_size() == 1:
        raise RunError(
            "This loss compares the images of one forward pass, so it is 0 for a single one. Raise --batch-size."
        )
    if not len(loader):
        raise RunError(
            f"The {len(loader.dataset)} training images do not fill one global batch of {global_batch}. "
            "Lower --batch-size."
        )


def _check_shared_memory(loader: TrainLoader, val_loader: EvalLoader, val_shape: Shape, batch: int, render: str) -> int:
    shape = min(loader.sampler.kinds, key=lambda kind: kind.size).shape  # That step has the images of `BATCH_SIZE`.

    def check() -> int:
        return check_shared_memory(
            [bytes_in_flight(loader, batch, shape), bytes_in_flight(val_loader, batch, val_shape)]
        )

    if render == "auto" and loader.batches.on_device:
        try:
            return check()
        except RunError as error:
            log.warning(f"The workers render the batches after all, because crops take more room. {error}")
            loader.batches.on_device = val_loader.batches.on_device = False
    return check()


def _build_model(
    config: CfgNode,
    task: Task,
    train_set: Images,
    labels: Callable[[], Any],
    precision: Precision,
    reader: WeightsReader,
    start: Path | None,
) -> nn.Module:
    """Return the model on its device. Unless the run resumes, it has its pretrained weights and its first head."""
    head_classes = train_set.classes if task.outputs_are_classes else []
    model = place_model(config, precision, head_classes, untrained=start is not None, reader=reader)
    pretrained = reader.read(config.MODEL.PRETRAINED) if config.MODEL.PRETRAINED and not start else None
    weights = reader.read(start) if start else pretrained
    check_whole_patches(model, config, [recorded_by(weights)] if weights else [], precision.device, trains=not start)
    if not config.DATA.NAFLEX.ENABLED:
        schedule, full = build_shape_schedule(config), Square(config.DATA.IMG_SIZE)
        sizes = {frame_size(schedule.scaled(full, scale), 1)[0]: "TRAIN.SIZE_SCHEDULE" for scale in schedule.scales}
        sizes[Preprocessing.from_config(config).size] = "TEST.IMG_SIZE"
        _check_other_sizes(model, full.size, sizes, config.DATA.IN_CHANS, precision.device)
    if head_classes:
        build_supervised_task(config).init_head(model, head_classes, labels, pretrained)
    task.attach_to(model, training=True)
    if head_classes and not start:
        fit_head_if_asked(model, config, train_set, precision)
    return model


@torch.no_grad()
def _check_other_sizes(
    model: nn.Module, built_for: int, keys_by_size: dict[int, str], channels: int, device: torch.device
) -> None:
    """Fail now and not hours into the run, if the model takes only the size that it was built for."""
    for size, key in keys_by_size.items():
        if size == built_for:
            continue
        model.eval()
        try:
            model(torch.zeros(2, channels, size, size, device=device))
        except (AssertionError, RuntimeError) as error:
            raise RunError(
                f"This model is built for {built_for} pixels, and cannot take the {size} of {key} ({error}). "
                "Only --eval can build it anew for another size."
            ) from None
        model.train()


def _build_state(
    config: CfgNode,
    model: nn.Module,
    task: Task,
    best: Best,
    loader: TrainLoader,
    precision: Precision,
    resumed: dict[str, Any],
) -> TrainState:
    """Return the state before a run's first step. Of the `resumed` checkpoint it takes only the parameter groups."""
    task_modules = modules_of(task, model, precision.device)
    if config.TRAIN.SYNC_BN:
        synchronise_batch_norm(task_modules, precision.device)
    check_saveable(nn.ModuleList([model, task_modules]))
    ema = _build_ema(model, config.TRAIN.EMA_DECAY) if config.TRAIN.EMA_DECAY else None
    if resumed:
        group_parameters_as_before(resumed, model)
    optimizer = build_optimizer(config, model, task_modules, resumed.get("parameter_names", []) if resumed else None)
    state = TrainState(model, ema, optimizer, precision.scaler(), loader, best, task_modules=task_modules)
    state.start_epoch(config.TRAIN.START_EPOCH)
    return state


def _build_ema(model: nn.Module, decay: float) -> ModelEmaV3:
    if others := [name for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]:
        raise RunError(
            f"TRAIN.EMA_DECAY can only average tensors, and {others[0]} is none. Keep that state in a buffer."
        )
    with user_code("the model, while copying it for TRAIN.EMA_DECAY"):
        return ModelEmaV3(model, decay, use_warmup=True)
