"""What happens around the loop, epoch after epoch: checkpoints, evaluation and stopping on request."""

import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vitkiln.data import Batch
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.loading.preview import draw_sheet
from vitkiln.engine.checkpoint.files import CheckpointWriter, checkpoint_name
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import evaluate
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.training.faults import list_bad_images
from vitkiln.engine.training.loop import Loop
from vitkiln.engine.training.state import TrainState
from vitkiln.models.weights.names import BEST
from vitkiln.utils.distributed import rank, wait_for_all_ranks
from vitkiln.utils.errors import RunError, StorageError
from vitkiln.utils.log import log
from vitkiln.utils.metrics import Metrics
from vitkiln.utils.stopping import Stopped, StopRequests, StorageFailed


class Validation(NamedTuple):
    task: Task
    loader: EvalLoader
    precision: Precision

    def score(self, state: TrainState, **options: Any) -> dict[str, float]:
        """Return the `val` line of the model and its EMA. The `options` are those of `evaluate`."""
        options |= {"ema": state.ema.module if state.ema else None, "task_modules": state.task_modules}
        classes = state.loader.dataset.classes
        return evaluate(self.task, state.model, classes, self.loader, self.precision, **options).metrics


@dataclass
class Epochs:
    """Runs the loop epoch after epoch, and saves, evaluates and stops between its steps."""

    loop: Loop
    validation: Validation
    metrics: Metrics
    stop: StopRequests
    writer: CheckpointWriter
    run_description: dict[str, Any]  # Goes into every checkpoint.

    def run(self) -> dict[str, float]:
        """Train to the end, and return the last `val` line."""
        state, settings = self.loop.state, self.loop.settings
        self._saved_step, self._saved_time = state.step, time.monotonic()
        try:
            while True:
                if not state.epoch_done and state.epoch < settings.epochs:
                    self.loop.train_epoch(self.metrics, self._after_step)
                is_last = state.epoch + 1 >= settings.epochs
                if settings.evaluates(state.epoch):
                    # The epoch's checkpoint is already saved, so a failure in evaluation loses no training.
                    result = self._evaluate()
                    if is_last or self._stops_early():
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

    def _save_before_stopping(self) -> None:
        state = self.loop.state
        if self._saved_step != state.step:
            self._save(checkpoint_name(state.epoch, state.step))
        self.writer.wait()

    def _stops_early(self) -> bool:
        state, settings = self.loop.state, self.loop.settings
        if not settings.patience or state.epoch - max(state.best.epoch, settings.frozen_epochs - 1) < settings.patience:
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
        result = self.validation.score(state, stop=self.stop)
        if teacher:
            teacher.add_accuracy(result)
        self.metrics.write("val", state.epoch, state.step, result)
        if state.best.update(result, state.epoch):
            self._save(BEST)
        return result

    def _save(self, name: str) -> None:
        state = self.loop.state
        if not torch.stack([parameter.isfinite().all() for parameter in state.parameters()]).all():
            raise RunError(f"The weights are not finite at step {state.step}. Lower TRAIN.BASE_LR.")
        if rank() == 0:
            self.writer.save(name, state.state_dict() | self.run_description)
        if name != BEST:
            self._saved_step, self._saved_time = state.step, time.monotonic()
