"""The training loop: one epoch of optimiser steps, for any task."""

import gc
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import torch
from timm.scheduler.scheduler import Scheduler
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from yacs.config import CfgNode

from vitkiln.data import Batch
from vitkiln.data.loading.loader import TrainLoader
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import describe_batch
from vitkiln.engine.tasks.base import Sums, Task
from vitkiln.engine.teacher.feed import TeacherFeed
from vitkiln.engine.training.faults import FirstLoss, NonFiniteGuard
from vitkiln.engine.training.freezing import Freezer
from vitkiln.engine.training.parallel import TrainStep, parallelize
from vitkiln.engine.training.state import TrainState
from vitkiln.models.batch_norm import freeze_batch_norm
from vitkiln.models.naflex import prewarm_patch_sizes
from vitkiln.utils.distributed import from_all_ranks, rank, sum_over_ranks, world_size
from vitkiln.utils.errors import StorageError, duration
from vitkiln.utils.log import log, progress
from vitkiln.utils.meters import RunningSums, Stopwatch, TimeLeft
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.stopping import StorageFailed, agree_on_failure
from vitkiln.utils.storage.places import local_path
from vitkiln.utils.torch_internals import allow_recompiles, step_unless
from vitkiln.utils.user_code import user_code

# Advice is given once, after this many log lines in a row have spent more than this share of their time waiting.
STARVED_LINES, STARVED_WAIT = 3, 0.3


class Loop:
    def __init__(
        self,
        config: CfgNode,
        state: TrainState,
        task: Task,
        scheduler: Scheduler,
        precision: Precision,
        teacher: TeacherFeed | None = None,
        in_bfloat16: bool = False,
    ) -> None:
        """`in_bfloat16` overrides `precision` for the steps alone."""
        self.config, self.state, self.scheduler = config, state, scheduler
        self.precision, self.teacher = precision, teacher
        self._step_precision = Precision(precision.device, torch.bfloat16) if in_bfloat16 else precision
        self._first_loss = FirstLoss(config, task, state.model)
        if config.COMPILE:
            # Models of one class share torch's limit. A teacher also sees validation's batches, and one example.
            shapes, teachers = state.loader.sampler.count_batch_shapes(), teacher.models_online if teacher else 0
            allow_recompiles(shapes + teachers * (shapes + 3))
            prewarm_patch_sizes(state.model, config.DATA.NAFLEX.PATCH_SIZE_CHOICES)
        self._freezer = Freezer(config, state.model)
        self._freezer.set_epoch(state.epoch)
        self._bare_step = TrainStep(state.model, task, precision.device, config.COMPILE, state.task_modules)
        self._step = parallelize(self._bare_step, config, precision.device)
        self._clock: TimeLeft | None = None
        self._clock_started_at = 0.0  # In epochs.
        listing = local_path(config.OUTPUT) / "non_finite_images.txt"
        self.guard = NonFiniteGuard(self._bare_step, state.loader.dataset, config.TRAIN.MAX_SKIPPED_STEPS, listing)
        self._starved_lines = 0
        self._reads_remotely = any(from_all_ranks(state.loader.makes_requests))

    def train_epoch(self, metrics: Metrics, after_step: Callable[[Batch], None]) -> None:
        """Runs what is left of the loader's epoch. Nothing but a log line waits for the device."""
        state, loader, sampler = self.state, self.state.loader, self.state.loader.sampler
        if self._freezer.set_epoch(state.epoch):
            del self._step  # DDP only exchanges the gradients of the parameters that learned when it was made.
            gc.collect()
            self._step = parallelize(self._bare_step, self.config, self.precision.device)
        self._step.train()
        self._freezer.keep_statistics()
        if self.config.TRAIN.EVAL_BN_WHEN_TRAINING:
            freeze_batch_norm(state.model)
        running, stopwatch = RunningSums(loader.device), Stopwatch(lambda: loader.seconds_waited)
        step_losses: list[torch.Tensor] = []

        batches = whole_steps(loader) if self._reads_remotely else loader
        for batch in progress(batches, f"epoch {state.epoch}", len(loader)):
            if not step_losses:  # The first batch of a step.
                self._seed_step()
                self.scheduler.step_update(state.epoch * sampler.epoch_length + batch.step.start)
            self.guard.note_batch(batch.ids)
            sums = self._forward_and_backward(batch)
            if not (state.step or step_losses):
                self._first_loss.note(sums["loss"].detach(), batch)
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
            if state.step % self.config.PRINT_FREQ == 0 or state.epoch_done:
                self.guard.review()
                self._report(running, stopwatch, metrics, share_done)
            if self._clock is None:  # The first step waits for the workers to start, and says nothing of the others.
                self._clock, self._clock_started_at = TimeLeft(), state.epoch + share_done
            after_step(batch)

    def _seed_step(self) -> None:
        """Makes dropout depend only on the step and the rank, so that a resumed run repeats it."""
        seed = KeyedRng("model", self.config.SEED, self.state.step, rank()).below(1 << 62)
        torch.default_generator.manual_seed(seed)
        if self.precision.device.type != "cpu":
            torch.get_device_module(self.precision.device).manual_seed(seed)

    def _forward_and_backward(self, batch: Batch) -> Sums:
        if self.teacher:
            self.teacher.add_outputs(batch)
        accumulating = isinstance(self._step, DistributedDataParallel) and not batch.ends_step
        where = f"step {self.state.step + 1}, in {self._bare_step.name}"
        with (
            self._step.no_sync() if accumulating else nullcontext(),  # type: ignore[operator]
            user_code(partial(describe_batch, where, batch, self.state.loader.dataset)),
        ):
            with self._step_precision.autocast():
                sums: Sums = self._step(batch)
            # DDP averages gradients over ranks. This factor turns that into the mean over the step's samples.
            factor = world_size() / batch.step.size
            # An infinite loss can have a finite gradient. Make it NaN, so that every rank skips the step.
            factor_or_nan = torch.where(sums["loss"].isfinite(), factor, torch.nan)
            torch.autograd.backward(self.state.scaler.scale(sums["loss"] * factor_or_nan))
        return sums

    def _update_weights(self, step_losses: list[torch.Tensor]) -> torch.Tensor:
        """Takes the optimiser step, unless the gradient is not finite. Returns whether the step counts as a fault.

        After DDP's averaging all ranks have the same gradient, so they decide alike.
        """
        state, optimizer, scaler = self.state, self.state.optimizer, self.state.scaler
        scaler.unscale_(optimizer)
        parameters = state.parameters()
        norm = nn.utils.get_total_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if self.config.TRAIN.CLIP_GRAD:
            nn.utils.clip_grads_with_norm_(parameters, self.config.TRAIN.CLIP_GRAD, norm)
        fault: torch.Tensor = ~norm.isfinite()
        if scaler.is_enabled():
            # The scaler finds its scale by letting gradients overflow. That is only a fault once the scale is below 1.
            fault &= scaler.scale(torch.ones_like(norm)) < 1
            fault |= ~sum_over_ranks(torch.stack(step_losses).sum()).isfinite()
            scaler.step(optimizer)
            scaler.update()
        else:
            step_unless(optimizer, fault)
        optimizer.zero_grad()
        if state.ema:
            state.ema.update(state.model, state.step)
        return fault

    def _report(self, running: RunningSums, stopwatch: Stopwatch, metrics: Metrics, share_done: float) -> None:
        state = self.state
        self._first_loss.review()
        samples, means = running.take_means()
        seconds, wait = stopwatch.lap()
        lr = max(group["lr"] for group in state.optimizer.param_groups)
        metrics.write(
            "train", state.epoch, state.step, {**means, "lr": lr, "images_per_s": samples / seconds, "data_wait": wait}
        )
        shown = "  ".join(f"{name} {value:.4g}" for name, value in means.items())
        speed = f"{samples / seconds:.0f} images/s  data wait {wait:.0%}"
        if self.precision.device.type == "cuda":
            speed += f"  peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
        epochs, done = self.config.TRAIN.EPOCHS, state.epoch + share_done
        if self._clock and done > self._clock_started_at:
            speed += f"  {duration(self._clock.seconds(done - self._clock_started_at, max(0, epochs - done)))} left"
        log.info(f"epoch {state.epoch}/{epochs} {share_done:4.0%}  step {state.step}  {shown}  lr {lr:.3g}  {speed}")
        self._advise_if_starved(wait)

    def _advise_if_starved(self, wait: float) -> None:
        """A single slow line means nothing: the first of each epoch waits for the workers to fill up."""
        if self._starved_lines == STARVED_LINES:
            return
        self._starved_lines = self._starved_lines + 1 if wait > STARVED_WAIT else 0
        if self._starved_lines == STARVED_LINES:
            log.warning(
                f"The model waits for data {wait:.0%} of the time. Raise DATA.NUM_WORKERS, or set it to auto, if cores "
                "are idle. If they are not, set DATA.DECODED_CACHE to 320, which decodes each image only once."
            )


def whole_steps(loader: TrainLoader) -> Iterator[Batch]:
    """The loader's batches. None of a step's is given until every rank has all of its own."""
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
