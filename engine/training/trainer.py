"""Putting a training run together: data, task, teacher, model, optimiser and the checkpoint to resume from."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from timm.utils import ModelEmaV3
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import config_values, load_config, saved_values, with_assignments, with_values
from vitkiln.data.build import (
    build_eval_loader,
    build_loader_options,
    build_shape_schedule,
    build_train_loader,
    eval_shape,
    eval_size,
    global_batch,
    keep_copies,
)
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.loader import EvalLoader, Loader, TrainLoader, bytes_in_flight, check_shared_memory
from vitkiln.data.migrations.files import group_parameters_as_before
from vitkiln.data.shapes import Shape, Square, frame_size
from vitkiln.engine.checkpoint.files import CheckpointWriter, check_saveable, is_ours, save_config
from vitkiln.engine.checkpoint.preprocessing import recorded_by, use_pretrained_preprocessing
from vitkiln.engine.checkpoint.stored_config import restore_config
from vitkiln.engine.device import (
    STEPS_IN_BFLOAT16,
    Precision,
    build_precision,
    kernel_settings,
    place_model,
    steps_in_bfloat16,
)
from vitkiln.engine.inference.evaluate import scored_classes
from vitkiln.engine.inference.input_checks import check_whole_patches, warn_of_lost_edges
from vitkiln.engine.objectives.base import Start
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.probe.probing import fit_head_if_asked
from vitkiln.engine.reports.files import list_held_out
from vitkiln.engine.resolve import ResolvedRun, continuing, describe_run, pin_of, resolve
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import batch_parts_of, build_task, modules_of
from vitkiln.engine.tasks.features import with_features
from vitkiln.engine.teacher.feed import check_has_teacher, open_teacher_feed, some_labels, validation_parts
from vitkiln.engine.teacher.members import teacher_configs
from vitkiln.engine.training.epochs import Epochs
from vitkiln.engine.training.faults import check_same_config, check_same_inputs
from vitkiln.engine.training.loop import Loop
from vitkiln.engine.training.optimizer import build_optimizer, build_scheduler
from vitkiln.engine.training.resume import describe_start, find_checkpoint, resume, take_over_folder
from vitkiln.engine.training.save_logits import lacks_views, save_missing
from vitkiln.engine.training.state import Best, TrainState
from vitkiln.models.batch_norm import synchronise_batch_norm
from vitkiln.models.classes import check_coverage
from vitkiln.models.timm_models import as_timm_if_wrapped
from vitkiln.models.weights.names import WEIGHTS_SUFFIXES, holds_run, is_config_file, weights_of
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import process_group, wait_for_slow_start, world_size
from vitkiln.utils.errors import ConfigError, RunError, VitkilnError
from vitkiln.utils.launcher import note_launcher
from vitkiln.utils.log import library_logging, log, log_to_file, muted
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.run_files import lock_folder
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
    """Does what the command `train` does, resuming included. Under torchrun, call it on every rank.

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
    """Everything is checked and loaded, and nothing is written yet."""

    task: Task
    loop: Loop
    val_loader: EvalLoader
    description: dict[str, Any]
    start: Path | None
    shared_memory: int  # Bytes, for all ranks of this machine.


def run_training(config: CfgNode, device: torch.device, reader: WeightsReader) -> TrainResult:
    folder = local_path(config.OUTPUT)
    with lock_folder(folder), prepared_run(config, device, reader) as run:
        task, loop, val_loader, description, start, _ = run
        config, state = loop.config, loop.state
        take_over_folder(folder, start, state, val_loader.dataset, reader)
        reader.clear()
        keep_copies(state.loader, val_loader)

        save_config(config, folder, description["resolved"])
        list_held_out(val_loader.dataset, folder)
        spare = local_weights(config.MODEL.RESUME) if config.MODEL.RESUME.endswith(WEIGHTS_SUFFIXES) else ""
        with (
            Metrics(folder, state.step, state.epoch_done, config if config.USE_WANDB else None) as metrics,
            closing(StopRequests()) as stop,
            CheckpointWriter(folder, config.TRAIN.KEEP_CHECKPOINTS, spare) as writer,
            state.loader.outliving_signals(),
            val_loader.outliving_signals(),
        ):
            last_result = Epochs(config, task, loop, val_loader, metrics, stop, writer, description).run()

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
    start = find_checkpoint(config, reader)
    _check_spares_its_sources(config, start, reader)
    begun_from = describe_start(config, start, reader)
    save_missing_logits(config, start, device, reader)
    resolved = resolve(config, device, reader, start=start)
    with kernel_settings(resolved.config):
        run = _prepare(resolved, start, device, reader)
        run.description["starting_weights"] = begun_from
        yield run


def _check_spares_its_sources(config: CfgNode, start: Path | None, reader: WeightsReader) -> None:
    """A run replaces, prunes and moves the checkpoints in its folder, so it must not learn from one of them."""
    if not holds_run(folder := local_path(config.OUTPUT)):
        return
    # What a resumed run began with may be gone by now, and is not looked for.
    stored = saved_values(reader.read(start).contents.get("config")) if start else {}
    new = {key for key, value in config_values(config).items() if value and value != stored.get(key)}
    sources = {}
    with suppress(VitkilnError):  # If they are needed, loading them will tell.
        if "MODEL.PRETRAINED" in new:
            name = config.MODEL.PRETRAINED
            sources[weights_of(load_config(name)) if is_config_file(name) else name] = "--pretrained"
        if new & {"DISTILL.TEACHER", "DISTILL.TEACHER_WEIGHTS"}:
            for teacher in teacher_configs(config):
                sources[weights_of(teacher)] = "The teacher"
    own = {folder.resolve(), Path(config.OUTPUT).resolve()}  # A bucket has two names.
    for name, role in sources.items():
        path = Path(name).resolve()
        if path in own or (path.parent in own and path.match("ckpt_*.pth")):
            raise RunError(
                f"{role} is {name}, in this run's own folder, where training would replace it. "
                "Give this run another --tag."
            )


def save_missing_logits(
    config: CfgNode, start: Path | None, device: torch.device, reader: WeightsReader, dry_run: bool = False
) -> bool:
    """Under `DISTILL.SAVE_MISSING`. Returns whether there was anything to save."""
    if not config.DISTILL.SAVE_MISSING:
        return False
    resumed = reader.read(start).contents if start and is_ours(reader.read(start)) else {}
    if resumed:
        with muted():  # `resolve` says the same.
            config = use_pretrained_preprocessing(restore_config(config, resumed, str(start)), start, reader)
    if is_lacking := lacks_views(config, pin_of(resumed, config) is not None, continuing(resumed, config)):
        save_missing(config, device, dry_run, start if resumed else None)
    return is_lacking


def _prepare(resolved: ResolvedRun, start: Path | None, device: torch.device, reader: WeightsReader) -> Run:
    config, train_set, val_set, online = resolved.config, resolved.train_set, resolved.val_set, resolved.teacher
    assert train_set is not None
    precision = build_precision(config, device)
    check_has_teacher(config, train_set)
    task = build_task(config, train_set, val_set, device)
    parts = [*batch_parts_of(task, train_set, training=True), *(online.other_inputs if online else ())]
    loader = build_train_loader(config, train_set, online.config if online else None, parts, resolved.store)
    wait_for_slow_start()
    _check_data(config, task, loader, val_set)

    teacher = open_teacher_feed(config, online, val_set)
    val_parts = [*batch_parts_of(task, val_set, training=False), *validation_parts(config, online, val_set)]
    val_loader = build_eval_loader(_with_fewer_workers(config), val_set, val_parts)
    shared_memory = _check_shared_memory(config, loader, val_loader)
    description = describe_run(resolved, task, loader, teacher.identity if teacher else {})
    check_same_inputs(description, loader, val_loader, precision)

    training_task = with_features(task, config, resolved.teacher_widths)
    state = _build_state(
        config,
        task,
        training_task,
        loader,
        precision,
        reader,
        start,
        partial(some_labels, train_set, val_set, val_parts),
    )
    scheduler = build_scheduler(config, state.optimizer, loader.sampler.epoch_length)
    resume(config, start, state, description, reader)
    resumed = reader.read(start).contents if start else {}
    in_bfloat16 = steps_in_bfloat16(config, precision, state.model, resumed)
    if in_bfloat16 or resumed.get(STEPS_IN_BFLOAT16):
        description[STEPS_IN_BFLOAT16] = True
    return Run(
        task,
        Loop(config, state, training_task, scheduler, precision, teacher, in_bfloat16),
        val_loader,
        description,
        start,
        shared_memory,
    )


def _with_fewer_workers(config: CfgNode) -> CfgNode:
    """Validation's workers idle for most of the run, and hold on to their shared memory."""
    workers = build_loader_options(config).workers
    return with_values(config, {"DATA.NUM_WORKERS": max(min(workers, 4), workers // 3)})


def _check_shared_memory(config: CfgNode, loader: TrainLoader, val_loader: EvalLoader) -> int:
    smallest_step = min(loader.sampler.kinds, key=lambda kind: kind.size)  # It has the images of `BATCH_SIZE`.
    shapes: list[tuple[Loader[Any], Shape]] = [(loader, smallest_step.shape), (val_loader, eval_shape(config))]
    return check_shared_memory([bytes_in_flight(each, config.DATA.BATCH_SIZE, shape) for each, shape in shapes])


def _check_data(config: CfgNode, task: Task, loader: TrainLoader, val_set: Images) -> None:
    scored_classes(config, val_set)  # It may refuse, and should do so before the first epoch.
    if task.compares_samples and config.DATA.BATCH_SIZE * world_size() == 1:
        raise RunError(
            "This loss compares the images of one forward pass, so it is 0 for a single one. Raise --batch-size."
        )
    if not len(loader):
        raise RunError(
            f"The {len(loader.dataset)} training images do not fill one global batch of {global_batch(config)}. "
            "Lower --batch-size."
        )
    warn_of_lost_edges(config, val_set)
    check_coverage(loader.dataset.classes, val_set.present_classes())


def _build_state(
    config: CfgNode,
    task: Task,
    training_task: Task,
    loader: TrainLoader,
    precision: Precision,
    reader: WeightsReader,
    start: Path | None,
    labels: Callable[[], Any],
) -> TrainState:
    """The state before the run's first step."""
    head_classes = loader.dataset.classes if task.outputs_are_classes else []
    model = place_model(config, precision, head_classes, untrained=start is not None, reader=reader)
    pretrained = reader.read(config.MODEL.PRETRAINED) if config.MODEL.PRETRAINED and not start else None
    weights = reader.read(start) if start else pretrained
    check_whole_patches(model, config, [recorded_by(weights)] if weights else [], precision.device, trains=not start)
    if not config.DATA.NAFLEX.ENABLED:
        _check_other_sizes(config, model, precision.device)
    objective_for(config).prepare(task, model, config, Start(labels, pretrained, head_classes))
    if head_classes and not start:
        fit_head_if_asked(model, config, loader.dataset, precision)
    task_modules = modules_of(training_task, model, precision.device)
    if config.TRAIN.SYNC_BN:
        synchronise_batch_norm(task_modules, precision.device)
    check_saveable(nn.ModuleList([model, task_modules]))
    ema = _build_ema(model, config.TRAIN.EMA_DECAY) if config.TRAIN.EMA_DECAY else None
    begun_with = None
    if start and is_ours(resumed := reader.read(start)):
        group_parameters_as_before(resumed.contents, model)
        begun_with = resumed.contents.get("parameter_names", [])
    optimizer = build_optimizer(config, model, task_modules, begun_with)
    state = TrainState(
        model, ema, optimizer, precision.scaler(), loader, Best(*task.best_metric), task_modules=task_modules
    )
    state.start_epoch(config.TRAIN.START_EPOCH)
    return state


def _build_ema(model: nn.Module, decay: float) -> ModelEmaV3:
    if others := [name for name, value in model.state_dict().items() if not isinstance(value, torch.Tensor)]:
        raise RunError(
            f"TRAIN.EMA_DECAY can only average tensors, and {others[0]} is none. Keep that state in a buffer."
        )
    with user_code("the model, while copying it for TRAIN.EMA_DECAY"):
        return ModelEmaV3(model, decay, use_warmup=True)


@torch.no_grad()
def _check_other_sizes(config: CfgNode, model: nn.Module, device: torch.device) -> None:
    """Fails now and not hours into the run, if the model takes only the size that it was built for."""
    schedule, full = build_shape_schedule(config), Square(config.DATA.IMG_SIZE)
    sizes = {frame_size(schedule.scaled(full, scale), 1)[0]: "TRAIN.SIZE_SCHEDULE" for scale in schedule.scales}
    for size, key in (sizes | {eval_size(config): "TEST.IMG_SIZE"}).items():
        if size == full.size:
            continue
        model.eval()
        try:
            model(torch.zeros(2, config.DATA.IN_CHANS, size, size, device=device))
        except (AssertionError, RuntimeError) as error:
            raise RunError(
                f"This model is built for {full.size} pixels, and cannot take the {size} of {key} ({error}). "
                "Only --eval can build it anew for another size."
            ) from None
        model.train()
