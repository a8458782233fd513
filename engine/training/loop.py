"""The training loop, for any task. `Loop` takes an epoch's steps. `Epochs` saves, evaluates and stops between them."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from timm.scheduler.scheduler import Scheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.loading.loader import EvalLoader, TrainLoader
from vitkiln.data.loading.preview import draw_sheet
from vitkiln.data.store.outputs import PATCHES, DistillTargets
from vitkiln.engine.advice import LoopAdvice
from vitkiln.engine.checkpoint.files import CheckpointWriter, checkpoint_name
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import Evaluation, describe_batch, evaluate
from vitkiln.engine.tasks.base import Sums, Task, metric_figure, metric_title
from vitkiln.engine.tasks.build import checked_train_sums
from vitkiln.engine.teacher.feed import TeacherFeed
from vitkiln.engine.training.faults import NonFiniteGuard, list_bad_images
from vitkiln.engine.training.freezing import Freezer, Freezing
from vitkiln.engine.training.optimizer import LearningRates
from vitkiln.engine.training.parallel import parallelize
from vitkiln.engine.training.state import TrainState
from vitkiln.models.batch_norm import freeze_batch_norm
from vitkiln.models.compiling import CompiledBlocks, compiles
from vitkiln.models.weights.names import BEST
from vitkiln.utils.distributed import from_all_ranks, rank, sum_over_ranks, wait_for_all_ranks, world_size
from vitkiln.utils.errors import RunError, StorageError, duration
from vitkiln.utils.log import DETAIL, TerminalTable, log, progress
from vitkiln.utils.meters import RunningSums, Stopwatch, TimeLeft
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.stopping import Stopped, StopRequests, StorageFailed, agree_on_failure
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.torch_internals import keep_freed_memory, step_unless
from vitkiln.utils.user_code import user_code


@dataclass(frozen=True)
class LoopSettings:
    folder: Path
    seed: int
    epochs: int
    clip_grad: float | None
    freezes_batch_norm: bool
    compile: bool | str
    finds_unused_parameters: bool
    max_skipped_steps: int
    print_steps: int
    evaluate_epochs: int
    save_epochs: int
    save_steps: int  # 0 for never, as in the next two.
    save_minutes: float
    patience: int
    freezing: Freezing
    scaled_head_width: int  # 0 unless the head has a learning rate of its own.

    @classmethod
    def from_config(cls, config: CfgNode) -> Self:
        train, finds_unused = config.TRAIN, config.TRAIN.FIND_UNUSED_PARAMETERS
        if finds_unused is None:
            taught = DistillTargets.from_config(config)
            has_idle_head = taught.outputs[0] == PATCHES and not taught.learns_classes
            finds_unused = has_idle_head or bool(config.MODEL.FACTORY or train.TASK or config.MODEL.TRANSFORMERS.NAME)
        return cls(
            folder=local_path(config.OUTPUT),
            seed=config.SEED,
            epochs=train.EPOCHS,
            clip_grad=train.CLIP_GRAD,
            freezes_batch_norm=train.EVAL_BN_WHEN_TRAINING,
            compile=config.COMPILE,
            finds_unused_parameters=finds_unused,
            max_skipped_steps=train.MAX_SKIPPED_STEPS,
            print_steps=config.PRINT_FREQ,
            evaluate_epochs=config.TEST.FREQ,
            save_epochs=config.SAVE_FREQ,
            save_steps=train.SAVE_STEPS,
            save_minutes=train.SAVE_MINUTES,
            patience=train.PATIENCE,
            freezing=Freezing(
                train.FREEZE,
                train.FREEZE_EPOCHS,
                adapts_batch_norm=train.ADAPT_BN and 0 < train.FREEZE_EPOCHS < train.EPOCHS,
                num_outputs=config.MODEL.NUM_CLASSES,
                zeroes_new_head=config.MODEL.HEAD_INIT != "random",
            ),
            scaled_head_width=config.MODEL.NUM_CLASSES if train.HEAD_LR_SCALE != 1 else 0,
        )

    def evaluates(self, epoch: int) -> bool:
        return epoch + 1 >= self.epochs or (epoch + 1) % self.evaluate_epochs == 0


class TaskForward(nn.Module):
    """The task's `train_step` as a module: it takes a batch through the model, and gives the loss and other sums.

    DDP wraps this and not the model. It therefore sees one forward pass per batch, however the task uses the model.
    """

    def __init__(
        self, model: nn.Module, task: Task, device: torch.device, task_modules: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.task_modules = task_modules
        self.model, self.name, self._device = model, f"{type(task).__name__}.train_step", device
        self._train_step = partial(task.train_step, model)

    def forward(self, batch: Batch) -> Sums:
        return checked_train_sums(self._train_step(batch), self.name, self._device)


class Loop:
    """Takes the optimiser steps of an epoch."""

    def __init__(
        self,
        settings: LoopSettings,
        state: TrainState,
        task: Task,
        scheduler: Scheduler,
        precision: Precision,
        advice: LoopAdvice,
        teacher: TeacherFeed | None = None,
    ) -> None:
        self.settings = settings
        self.state, self.scheduler, self.precision, self.teacher = state, scheduler, precision, teacher
        self._advice, self._freezer = advice, Freezer(settings.freezing, state.model)
        if precision.device.type == "cpu":
            keep_freed_memory(2**31 - 1)  # Each step needs the same activations again.
        is_compiled = compiles(settings.compile, state.model, precision.device)
        self._compiled = CompiledBlocks(state.model).installed if is_compiled else nullcontext
        self._freezer.set_epoch(state.epoch)
        self._bare_forward = TaskForward(state.model, task, precision.device, state.task_modules)
        self._forward = parallelize(self._bare_forward, precision.device, settings.finds_unused_parameters)
        listing = settings.folder / "non_finite_images.txt"
        self.guard = NonFiniteGuard(self._bare_forward, state.loader.dataset, settings.max_skipped_steps, listing)
        self.rates = LearningRates(state.optimizer, state.model, settings.scaled_head_width)
        self.epoch_losses: list[tuple[int, float]] = []  # The samples and the mean loss of each line of this epoch.
        self._clock: TimeLeft | None = None
        self._clock_started_at = 0.0  # In epochs.
        self._reads_remotely = any(from_all_ranks(state.loader.makes_requests))

    def train_epoch(self, metrics: Metrics, after_step: Callable[[Batch], None]) -> None:
        """Run what is left of the loader's epoch. Nothing but a log line waits for the device."""
        with self._compiled():
            self._take_steps(metrics, after_step)

    def _take_steps(self, metrics: Metrics, after_step: Callable[[Batch], None]) -> None:
        state, loader, sampler = self.state, self.state.loader, self.state.loader.sampler
        if self._freezer.set_epoch(state.epoch):
            del self._forward  # DDP only exchanges the gradients of the parameters that learned when it was made.
            gc.collect()
            self._forward = parallelize(
                self._bare_forward, self.precision.device, self.settings.finds_unused_parameters
            )
        self._forward.train()
        self._freezer.keep_statistics()
        if self.settings.freezes_batch_norm:
            freeze_batch_norm(state.model)
        running, stopwatch = RunningSums(loader.device), Stopwatch(lambda: loader.seconds_waited)
        step_losses: list[torch.Tensor] = []

        batches = whole_steps(loader) if self._reads_remotely else loader
        self.epoch_losses, bar = [], progress(batches, f"epoch {state.epoch}/{self.settings.epochs}", len(loader))
        for batch in bar:
            if not step_losses:  # The first batch of a step.
                self._seed_step()
                self.scheduler.step_update(state.epoch * sampler.epoch_length + batch.step.start)
            self.guard.note_batch(batch.ids)
            sums = self._forward_and_backward(batch)
            if not (state.step or step_losses):
                self._advice.note_first_loss(sums["loss"].detach(), batch)
            step_losses.append(sums["loss"].detach())

            # A batch with a non-finite loss is left out of the logged means, and so is an unreadable image.
            finite = step_losses[-1].isfinite()
            samples = len(batch.ids) if batch.weights is None else batch.weights.sum()
            running.add(samples * finite, {name: value.detach().where(finite, 0) for name, value in sums.items()})
            if not batch.ends_step:
                continue

            state.step += 1
            share_done = (batch.step.start + batch.step.size) / sampler.epoch_length
            state.epoch_done = batch.step == sampler.steps[-1]
            self.guard.end_step(state.step, self._update_weights(step_losses))
            step_losses = []
            if state.step % self.settings.print_steps == 0 or state.epoch_done:
                self.guard.review()
                bar.set_postfix_str(self._report(running, stopwatch, metrics, share_done), refresh=False)
            if self._clock is None:  # The first step waits for the workers to start, and says nothing of the others.
                self._clock, self._clock_started_at = TimeLeft(), state.epoch + share_done
            after_step(batch)

    def _seed_step(self) -> None:
        """Make dropout depend only on the step and the rank, so that a resumed run repeats it."""
        seed = KeyedRng("model", self.settings.seed, self.state.step, rank()).below(1 << 62)
        torch.default_generator.manual_seed(seed)
        if self.precision.device.type != "cpu":
            torch.get_device_module(self.precision.device).manual_seed(seed)

    def _forward_and_backward(self, batch: Batch) -> Sums:
        if self.teacher:
            self.teacher.add_outputs(batch)
        accumulating = isinstance(self._forward, DistributedDataParallel) and not batch.ends_step
        where = f"step {self.state.step + 1}, in {self._bare_forward.name}"
        with (
            self._forward.no_sync() if accumulating else nullcontext(),  # type: ignore[operator]
            user_code(partial(describe_batch, where, batch, self.state.loader.dataset)),
        ):
            with self.precision.autocast():
                sums: Sums = self._forward(batch)
            # DDP averages gradients over ranks. This factor turns that into the mean over the step's samples.
            factor = world_size() / batch.step.size
            # An infinite loss can have a finite gradient. Make it NaN, so that every rank skips the step.
            factor_or_nan = torch.where(sums["loss"].isfinite(), factor, torch.nan)
            torch.autograd.backward(self.state.scaler.scale(sums["loss"] * factor_or_nan))
        return sums

    def _update_weights(self, step_losses: list[torch.Tensor]) -> torch.Tensor:
        """Take the optimiser step, unless the gradient is not finite. Return whether the step counts as a fault.

        After DDP's averaging all ranks have the same gradient, so they decide alike.
        """
        state, optimizer, scaler = self.state, self.state.optimizer, self.state.scaler
        scaler.unscale_(optimizer)
        parameters = state.parameters()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if self.settings.clip_grad:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.clip_grad, norm)
        fault: torch.Tensor = ~norm.isfinite()
        if scaler.is_enabled():
            # The scaler finds its scale by letting gradients overflow. That is only a fault once the scale is below 1.
            fault &= scaler.scale(torch.ones_like(norm)) < 1
            fault |= ~sum_over_ranks(torch.stack(step_losses).sum()).isfinite()
            scaler.step(optimizer)
            scaler.update()
        else:
            step_unless(optimizer, fault)  # This is `optimizer.step()`, without a wait for the device.
        optimizer.zero_grad()
        if state.ema:
            state.ema.update(state.model, state.step)
        return fault

    def _report(self, running: RunningSums, stopwatch: Stopwatch, metrics: Metrics, share_done: float) -> str:
        """Log the steps since the last call, and return a shorter text for the progress bar."""
        state = self.state
        samples, means = running.take_means()
        seconds, wait = stopwatch.lap()
        rates, pace = self.rates.now(), {"images_per_s": samples / seconds, "data_wait": wait, "elapsed_s": seconds}
        metrics.write("train", state.epoch, state.step, means | rates | pace)
        self.epoch_losses += [(samples, means["loss"])] if samples else []
        shown = "  ".join(f"{name} {value:.4g}" for name, value in means.items())
        speed = f"{samples / seconds:.0f} images/s  data wait {wait:.0%}"
        if self.precision.device.type == "cuda":
            speed += f"  peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
        epochs, done = self.settings.epochs, state.epoch + share_done
        if self._clock and done > self._clock_started_at:
            speed += f"  {duration(self._clock.seconds(done - self._clock_started_at, max(0, epochs - done)))} left"
        place = f"epoch {state.epoch}/{epochs} {share_done:4.0%}  step {state.step}"
        log.info(f"{place}  {shown}  lr {rates['lr']:.3g}  {speed}", extra=DETAIL)
        self._advice.review(wait)
        return f"loss {means['loss']:.4g}  {speed}"


def whole_steps(loader: TrainLoader) -> Iterator[Batch]:
    """Yield the loader's batches. None of a step's is given until every rank has all of its own."""
    batches, sampler = iter(loader), loader.sampler
    for step in list(sampler.steps):
        taken: list[Batch] = []
        failure = ""
        try:
            while not (taken and taken[-1].ends_step):
                taken.append(next(batches))
        except StorageError as error:
            failure = str(error)
        try:
            agree_on_failure(failure)
        except StorageFailed:
            sampler.set_epoch(sampler.epoch, step.start)  # This rank's loader may have counted the step as given.
            raise
        yield from taken
    yield from batches  # It has none, but must reach its end to keep what it has read ahead.


class Validation(NamedTuple):
    task: Task
    loader: EvalLoader
    precision: Precision

    def score(self, state: TrainState, **options: Any) -> Evaluation:
        """Evaluate the model and its EMA. The `options` are those of `evaluate`."""
        options |= {"ema": state.ema.module if state.ema else None, "task_modules": state.task_modules}
        classes = state.loader.dataset.classes
        return evaluate(self.task, state.model, classes, self.loader, self.precision, **options)


@dataclass
class Epochs:
    """Runs the loop epoch after epoch, and saves, evaluates and stops between its steps."""

    loop: Loop
    validation: Validation
    metrics: Metrics
    stop: StopRequests
    writer: CheckpointWriter
    run_description: dict[str, Any]  # Goes into every checkpoint.
    best_evaluation: Evaluation | None = None  # That of the best epoch, if this job has come by it.

    def run(self) -> dict[str, float]:
        """Train to the end, and return the last `val` line."""
        state, settings = self.loop.state, self.loop.settings
        self._saved_step, self._saved_time, table = state.step, time.monotonic(), TerminalTable()
        try:
            while True:
                began = time.monotonic()
                if not state.epoch_done and state.epoch < settings.epochs:
                    self.loop.train_epoch(self.metrics, self._after_step)
                # The epoch's checkpoint is already saved, so a failure in evaluation loses no training.
                result = self._evaluate() if settings.evaluates(state.epoch) else {}
                table.add(self._row(result, time.monotonic() - began))
                if result and (state.epoch + 1 >= settings.epochs or self._stops_early()):
                    return result
                state.start_epoch(state.epoch + 1)
        except StorageFailed as failure:
            self._save_before_stopping()
            wait_for_all_ranks()
            raise StorageError(
                f"{failure}\n  The run is saved after step {state.step}. Run the same command to resume."
            ) from None
        except Stopped as stopped:
            self._save_before_stopping()
            log.warning(f"Stopped by {stopped} after step {state.step}. Run the same command to resume.")
            wait_for_all_ranks()  # torchrun ends all ranks as soon as one exits, and rank 0 may still be saving.
            raise SystemExit(stopped.exit_status) from None

    def _row(self, result: dict[str, float], seconds: float) -> dict[str, str]:
        """Return the epoch's row for a terminal. `result` is its `val` line, if it has one."""
        state, losses, best = self.loop.state, self.loop.epoch_losses, self.loop.state.best
        cells = {"epoch": f"{state.epoch}/{self.loop.settings.epochs}"}
        cells["loss"] = (
            f"{np.average([loss for _, loss in losses], weights=[n for n, _ in losses]):.4g}" if losses else ""
        )
        cells |= {name: f"{rate:.3g}" for name, rate in self.loop.rates.now().items()}
        for name in ("loss", best.metric, *([f"ema_{best.metric}"] if state.ema else [])):
            cells[f"val {metric_title(name)}"] = metric_figure(name, result[name]) if name in result else ""
        return cells | {"time": duration(seconds), "": "best" if result and best.line is result else ""}

    def _save_before_stopping(self) -> None:
        state = self.loop.state
        if self._saved_step != state.step:
            self._save(checkpoint_name(state.epoch, state.step))
        self.writer.wait()

    def _stops_early(self) -> bool:
        state, settings = self.loop.state, self.loop.settings
        counted_from = max(state.best.epoch, settings.freezing.epochs - 1)  # Frozen epochs do not count.
        if not settings.patience or state.epoch - counted_from < settings.patience:
            return False
        log.info(f"Stopping early: {state.best.metric} has not improved since epoch {state.best.epoch}")
        # With this epoch saved, running the same command again stops here too, without more training.
        self._save(checkpoint_name(state.epoch))
        return True

    def _after_step(self, batch: Batch) -> None:
        state, settings = self.loop.state, self.loop.settings
        if state.step == 1 and rank() == 0:
            self.metrics.write_image("train/first_batch", state.step, draw_sheet([batch], state.loader))
        if state.loader.batches.max_bad_images and (state.step % settings.print_steps == 0 or state.epoch_done):
            list_bad_images(state.loader, settings.folder / "bad_images.txt")

        self.writer.raise_if_failed()
        is_due = bool(settings.save_minutes) and time.monotonic() - self._saved_time > 60 * settings.save_minutes
        agreed = self.stop.poll(wish=is_due)

        epochs_done = state.epoch + 1
        if state.epoch_done and (epochs_done % settings.save_epochs == 0 or epochs_done == settings.epochs):
            self._save(checkpoint_name(state.epoch))
        elif agreed.wish or (settings.save_steps and state.step % settings.save_steps == 0):
            self.loop.guard.review()
            # Do not save while steps are non-finite: pruning could delete the last good checkpoint.
            if not self.loop.guard.skipped_in_a_row:
                self._save(checkpoint_name(state.epoch, state.step))
        if agreed.signal:
            raise Stopped(agreed.signal)

    def _evaluate(self) -> dict[str, float]:
        state, teacher = self.loop.state, self.loop.teacher
        evaluation = self.validation.score(state, stop=self.stop, log_extra=DETAIL)
        result = evaluation.metrics
        if teacher:
            teacher.add_accuracy(result)
        self.metrics.write("val", state.epoch, state.step, result)
        if state.best.update(result, state.epoch):
            self._save(BEST)
        if state.best.epoch == state.epoch or state.best.value is None:
            self.best_evaluation = evaluation
        return result

    def _save(self, name: str) -> None:
        state = self.loop.state
        if not torch.stack([parameter.isfinite().all() for parameter in state.parameters()]).all():
            raise RunError(f"The weights are not finite at step {state.step}. Lower TRAIN.BASE_LR.")
        if rank() == 0:
            self.writer.save(name, state.state_dict() | self.run_description)
        if name != BEST:
            self._saved_step, self._saved_time = state.step, time.monotonic()
