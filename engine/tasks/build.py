"""Choosing the task that a config asks for, and checking what a user's task returns."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data import BatchPart
from vitkiln.data.datasets.images import Images
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, learns_classes, taught_outputs
from vitkiln.engine.objectives.base import Objective
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.tasks.base import PerImage, Sums, Task
from vitkiln.engine.tasks.classification import Classification, Distillation
from vitkiln.engine.tasks.features import EmbeddingDistillation, PatchDistillation
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function, user_code

# These names are taken in a line of metrics.jsonl.
_RESERVED_NAMES = {"split", "epoch", "step", "samples", "lr", "images_per_s", "data_wait", "ids", "labels", "scored"}


def build_task(config: CfgNode, train_set: Images | None, val_set: Images, device: torch.device) -> Task:
    torch.manual_seed(config.SEED)  # In case the task draws something when it is made.
    objective = objective_for(config)
    task: Task
    if config.TRAIN.TASK:
        task = _create_users_task(config, objective)
    elif config.TEXT.ENABLED:
        task = ImageText()
    elif config.DISTILL.ENABLED and LOGITS in taught_outputs(config):
        task = objective.distillation(config)
    elif config.DISTILL.ENABLED and not learns_classes(config):
        task = EmbeddingDistillation(config) if EMBEDDING in taught_outputs(config) else PatchDistillation(config)
    else:
        task = objective.task(config)
    with user_code(f"{type(task).__name__}.setup"):
        task.setup(train_set, val_set, device)
    if train_set:
        _set_loss(task, objective, config, train_set, device)
        _set_best_metric(task, config)
    _check_task(task)
    return task


def _set_loss(task: Task, objective: Objective, config: CfgNode, train_set: Images, device: torch.device) -> None:
    is_chosen = config.TRAIN.LOSS != "auto" or config.TRAIN.CLASS_WEIGHTS
    uses_labels = not config.DISTILL.ENABLED or config.DISTILL.HARD_LABEL_WEIGHT or config.TRAIN.TASK
    if isinstance(task, Classification) and (uses_labels or not task.distils_with_own_loss):
        task.criterion = objective.loss(config, train_set, device) or task.criterion
    elif is_chosen:
        log.warning(f"TRAIN.LOSS and TRAIN.CLASS_WEIGHTS do nothing here: {type(task).__name__} has its own loss.")


def _set_best_metric(task: Task, config: CfgNode) -> None:
    """A misspelt name should not wait for the first evaluation. Only that tells what a user's task measures."""
    if not (name := config.TEST.BEST_METRIC.strip()):
        return
    if not config.TRAIN.TASK:
        name = next((known for known in task.metric_names if known.lower() == name.lower()), name)
    if not config.TRAIN.TASK and name not in task.metric_names:
        raise RunError(f"TEST.BEST_METRIC is {name}, but this run measures {', '.join(task.metric_names)}.")
    if name != task.best_metric[0]:
        task.best_metric = (name, "min" if task.is_error(name) else "max")


def batch_parts_of(task: Task, dataset: Images, training: bool) -> Sequence[BatchPart]:
    with user_code(f"{type(task).__name__}.batch_parts"):
        parts = list(task.batch_parts(dataset, training))
    if not all(isinstance(part, BatchPart) for part in parts):
        raise RunError(
            f"{type(task).__name__}.batch_parts must return instances of vitkiln.data.BatchPart, not {parts}."
        )
    return parts


def _create_users_task(config: CfgNode, objective: Objective) -> Task:
    reference = config.TRAIN.TASK
    factory = load_function("TRAIN.TASK", reference, RunError)
    with user_code(f"TRAIN.TASK {reference}"):
        task = factory() if isinstance(factory, type) and not _takes_an_argument(factory) else factory(config)
    if not isinstance(task, Task):
        raise RunError(f"TRAIN.TASK: {reference} must return a vitkiln.engine.Task, not {type(task).__name__}.")
    distillation = type(objective.distillation(config))
    has_teachers_term = LOGITS in taught_outputs(config) or not learns_classes(config)
    if config.DISTILL.ENABLED and has_teachers_term and not isinstance(task, distillation | EmbeddingDistillation):
        log.warning(f"{reference} replaces the distillation loss. It only distils if it reads batch.teacher_logits.")
    if objective.task_class is not Classification and type(task).eval_step in (Task.eval_step, Distillation.eval_step):
        parent = objective.task_class.__name__
        raise RunError(f"{reference} evaluates one label an image. Subclass vitkiln.engine.{parent} instead.")
    if config.TEXT.ENABLED and not isinstance(task, ImageText):
        log.warning(f"{reference} replaces the image-text loss. The text tower only learns if it passes batch.texts.")
    return task


def _takes_an_argument(task_class: type) -> bool:
    parameters = inspect.signature(task_class).parameters.values()
    return any(parameter.kind <= parameter.VAR_POSITIONAL for parameter in parameters)


def _check_task(task: Task) -> None:
    name, best = type(task).__name__, task.best_metric
    if not isinstance(best, tuple | list) or len(best) != 2 or best[1] not in ("max", "min"):
        raise RunError(f'{name}.best_metric is {best!r}, but must be like ("acc1", "max") or ("loss", "min").')


def modules_of(task: Task, model: nn.Module, device: torch.device) -> nn.ModuleDict:
    name = type(task).__name__
    with user_code(f"{name}.own_modules"):
        own = dict(task.own_modules(model))
    wrapped = {key: nn.ParameterList([part]) if isinstance(part, nn.Parameter) else part for key, part in own.items()}
    if not all(isinstance(part, nn.Module) for part in wrapped.values()):
        raise RunError(f"{name}.own_modules must return a dict of modules or parameters.")
    modules = nn.ModuleDict(wrapped).to(device)
    of_model = set(model.parameters())
    if not of_model.isdisjoint(modules.parameters()):
        raise RunError(f"{name}.own_modules returns a part of the model, which is trained anyway. Leave it out.")
    trained = of_model | set(modules.parameters())
    for attribute, value in vars(task).items():
        parameters = value.parameters() if isinstance(value, nn.Module) else [value]
        if any(isinstance(each, nn.Parameter) and each.requires_grad and each not in trained for each in parameters):
            log.warning(
                f"{name}.{attribute} has parameters, which are neither trained nor saved. Return it from the task's "
                "own_modules, or freeze it with requires_grad_(False)."
            )
    return modules


def check_names(names: Iterable[str], where: str) -> None:
    if reserved := _RESERVED_NAMES.intersection(names):
        raise RunError(f"{where} returns {reserved.pop()!r}, a name that vitkiln uses itself. Rename it.")


def checked_results(results: Any, where: str, device: torch.device) -> dict[str, Any]:
    """A step's results with plain numbers turned into tensors, or an error that says what is wrong with them."""
    if not isinstance(results, Mapping):
        raise RunError(f'{where} must return a dict such as {{"loss": loss}}, not {type(results).__name__}.')
    check_names(results, where)
    checked = {}
    for name, value in results.items():
        if isinstance(value, int | float | np.number):
            value = torch.full((), float(value), device=device)
        content = value.values if isinstance(value, PerImage) else value
        if not isinstance(content, torch.Tensor):
            raise RunError(f"{where} returns {name!r} as {type(content).__name__}. It must be a tensor or a number.")
        checked[name] = value
    return checked


def checked_train_sums(results: Any, where: str, device: torch.device) -> Sums:
    """Also detaches everything but the loss, so that DDP does not wait for gradients from the others."""
    sums = checked_results(results, where, device)
    if "loss" not in sums:
        raise RunError(f"{where} must return a sum named 'loss'. It returns {list(sums)}.")
    for name, value in sums.items():
        if isinstance(value, PerImage) or value.numel() != 1:
            raise RunError(f"{where} returns more than one number as {name!r}. Return its sum over the batch.")
    if not sums["loss"].requires_grad:
        raise RunError(f"{where} returns a loss without a gradient. Is it detached, or is the whole model frozen?")
    return {name: (value if name == "loss" else value.detach()).reshape(()) for name, value in sums.items()}
