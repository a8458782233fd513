"""The report with which a run ends. It is about the best checkpoint, which `load` and `export` use too."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from yacs.config import CfgNode

from vitkiln.engine.checkpoint.files import host_copy
from vitkiln.engine.inference.evaluate import Evaluation
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.report.page import Report, sparing_the_job, write_report
from vitkiln.engine.training.loop import Validation
from vitkiln.engine.training.state import TrainState
from vitkiln.models.weights.names import BEST
from vitkiln.models.weights.read import is_by_ema, read_weights
from vitkiln.utils.distributed import from_first_rank, rank
from vitkiln.utils.log import muted
from vitkiln.utils.metrics import own_lines
from vitkiln.utils.storage.places import local_path


def report_on_run(
    config: CfgNode, state: TrainState, validation: Validation, evaluation: Evaluation | None, command: Sequence[str]
) -> None:
    """Write the run's page. `evaluation` is the best epoch's, if this job made it. Every rank must call this."""
    folder, best, by_ema = local_path(config.OUTPUT), state.best, is_by_ema(state.best.state_dict())
    is_current = (best.epoch == state.epoch or best.value is None) and not by_ema
    saved: dict[str, Any] = {}
    if rank() == 0 and not is_current:
        with sparing_the_job():
            contents = read_weights(str(folder / BEST)).contents
            saved = {"model": contents["model_ema" if by_ema else "model"], "task": contents.get("task_modules", {})}
    if evaluation is None:  # The best epoch lies before a resume, so all ranks score it again.
        saved = from_first_rank(saved)
    if not (saved or is_current) or (evaluation and rank() != 0):
        return
    with sparing_the_job(), _with_weights(state, saved):
        if evaluation is None:
            with muted():
                evaluation = validation.score(replace(state, ema=None))
        elif by_ema and evaluation.of_ema:
            evaluation = evaluation.of_ema
        if rank() == 0:
            train_set, val_set = state.loader.dataset, validation.loader.dataset
            trained = TrainedModel(config, state.model, config.MODEL.NUM_CLASSES, train_set.classes)
            predictor = Predictor(trained, validation.precision.device)
            weights = f"{'the EMA weights of ' if by_ema else ''}epoch {best.epoch}, which this same score picked"
            report = Report("Training run", command, predictor, validation.task, val_set, evaluation, lambda: train_set)
            write_report(replace(report, weights=weights, lines=own_lines(folder)), folder)


@contextmanager
def _with_weights(state: TrainState, saved: dict[str, Any]) -> Iterator[None]:
    """Give the model and the task the `saved` weights, if there are any, for this block only."""
    modules = {"model": state.model, "task": state.task_modules}
    last = {name: host_copy(modules[name].state_dict()) for name in saved}

    def load(weights: dict[str, Any]) -> None:
        for name in weights:
            modules[name].load_state_dict(weights[name])
            modules[name].train()  # Only this clears the attention biases that TinyViT caches in eval mode.
            modules[name].eval()

    try:
        load(saved)
        yield
    finally:
        load(last)
