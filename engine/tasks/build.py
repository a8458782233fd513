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
from vitkiln.data.labels.base import Target
from vitkiln.data.labels.build import target_for
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.tags import Tags
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, DistillTargets
from vitkiln.engine.tasks.base import PerImage, Sums, Task
from vitkiln.engine.tasks.classification import Classification, Distillation
from vitkiln.engine.tasks.features import EmbeddingDistillation, Knn, NearestNeighbours, PatchDistillation, WithFeatures
from vitkiln.engine.tasks.image_text import ImageText
from vitkiln.engine.tasks.multi_label import MultiLabel, MultiLabelDistillation
from vitkiln.engine.tasks.regression import Regression, RegressionDistillation
from vitkiln.engine.tasks.supervised import LossOptions, SupervisedTask, TeacherTask, teacher_weights
from vitkiln.models.spec import ModelSpec
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function, user_code

# For each kind of label: the task that learns from the labels, and the one that learns from a teacher.
TASKS: dict[type[Target], tuple[type[SupervisedTask], type[TeacherTask]]] = {
    OneClass: (Classification, Distillation),
    Tags: (MultiLabel, MultiLabelDistillation),
    Numbers: (Regression, RegressionDistillation),
}
# These names are taken in a line of metrics.jsonl.
_RESERVED_NAMES = {"split", "epoch", "step", "samples", "lr", "images_per_s", "data_wait", "ids", "labels", "scored"}


def build_supervised_task(config: CfgNode) -> SupervisedTask:
    """Return the plain task for the config's kind of label, whichever task the run trains with."""
    task = TASKS[type(target_for(config))][0](config)
    task.present_classes_only = config.TEST.PRESENT_CLASSES_ONLY
    return task


def build_knn_task(config: CfgNode, num_outputs: int = 0) -> NearestNeighbours:
    """Return a task that only scores a model's features."""
    task = NearestNeighbours(num_outputs)
    task.knn = Knn(config.TEST.KNN_BANK, config.TEST.KNN_NEIGHBOURS, build_supervised_task(config).knn_score)
    return task


def build_task(config: CfgNode, train_set: Images | None, val_set: Images, device: torch.device) -> Task:
    """Return the run's task, set up for its data. `train_set` is None when only evaluating."""
    torch.manual_seed(config.SEED)  # In case the task draws something when it is made.
    supervised, taught = build_supervised_task(config), DistillTargets.from_config(config)
    task: Task
    if config.TRAIN.TASK:
        task = _build_users_task(config, type(supervised), taught)
    elif config.TEXT.ENABLED:
        task = ImageText()
    elif config.DISTILL.ENABLED and LOGITS in taught.outputs:
        task = TASKS[type(taught.label_kind)][1](config)
    elif config.DISTILL.ENABLED and not taught.learns_classes:
        task = EmbeddingDistillation(config) if EMBEDDING in taught.outputs else PatchDistillation(config)
    else:
        task = supervised

    # These are assigned, because a user's subclass need not call its parent's `__init__` or `setup`.
    task.present_classes_only = config.TEST.PRESENT_CLASSES_ONLY
    if isinstance(task, NearestNeighbours):
        task.knn = build_knn_task(config).knn
    with user_code(f"{type(task).__name__}.setup"):
        task.setup(train_set, val_set, device)
    task.scored_classes(val_set)  # It may refuse, and should do so before the first epoch.
    best = task.best_metric
    if not isinstance(best, tuple | list) or len(best) != 2 or best[1] not in ("max", "min"):
        raise RunError(
            f'{type(task).__name__}.best_metric is {best!r}, but must be like ("acc1", "max") or ("loss", "min").'
        )
    if train_set:
        options = LossOptions.from_config(config)
        if isinstance(task, SupervisedTask) and (config.TRAIN.TASK or task.uses_label_loss):
            task.criterion = supervised.build_criterion(options, train_set, device) or task.criterion
        elif not options.is_default:
            log.warning(f"TRAIN.LOSS and TRAIN.CLASS_WEIGHTS do nothing here: {type(task).__name__} has its own loss.")
        if metric := config.TEST.BEST_METRIC.strip():
            _set_best_metric(task, metric, is_users=bool(config.TRAIN.TASK))
    return task


def build_training_task(config: CfgNode, task: Task, teacher_widths: Mapping[str, int]) -> Task:
    """Return `task`, with a loss added for each of the teacher's features that it does not learn itself."""
    taught, label_share = DistillTargets.from_config(config), config.DISTILL.HARD_LABEL_WEIGHT
    features = [name for name in taught.outputs if name != LOGITS]
    if not taught.learns_classes:
        features = features[1:]  # The task itself learns the first.
    if not features:
        return task
    return WithFeatures(
        task,
        widths={name: teacher_widths[name] for name in features},
        weights=teacher_weights(config),
        label_share=label_share,
        scales_labels=taught.uses_labels and LOGITS not in taught.outputs,
        num_outputs=config.MODEL.NUM_CLASSES,
        example=ModelSpec.from_config(config).example(2),
    )


def _set_best_metric(task: Task, name: str, is_users: bool) -> None:
    """Apply `TEST.BEST_METRIC`. A misspelt name is refused now, unless only an evaluation can tell the metrics."""
    if not is_users:
        name = next((known for known in task.metric_names if known.lower() == name.lower()), name)
        if name not in task.metric_names:
            raise RunError(f"TEST.BEST_METRIC is {name}, but this run measures {', '.join(task.metric_names)}.")
    if name != task.best_metric[0]:
        task.best_metric = (name, "min" if task.lower_is_better(name) else "max")


def _build_users_task(config: CfgNode, kind: type[SupervisedTask], taught: DistillTargets) -> Task:
    """Create `TRAIN.TASK`, and check that it suits the `kind` of label, the teacher and the text tower."""
    reference = config.TRAIN.TASK
    factory = load_function("TRAIN.TASK", reference, RunError)
    with user_code(f"TRAIN.TASK {reference}"):
        task = factory() if isinstance(factory, type) and not _takes_an_argument(factory) else factory(config)
    if not isinstance(task, Task):
        raise RunError(f"TRAIN.TASK: {reference} must return a vitkiln.engine.Task, not {type(task).__name__}.")
    evaluates_one_class = type(task).eval_step in (Task.eval_step, Distillation.eval_step)
    if evaluates_one_class and kind is not Classification and not isinstance(task, kind):
        raise RunError(f"{reference} evaluates one label an image. Subclass vitkiln's {kind.__name__} instead.")
    # If the teacher gives only features beside the labels, `build_training_task` adds their loss to any task.
    must_distil = config.DISTILL.ENABLED and (LOGITS in taught.outputs or not taught.learns_classes)
    if must_distil and not isinstance(task, TeacherTask | EmbeddingDistillation):
        log.warning(f"{reference} replaces the distillation loss. It only distils if it reads batch.teacher_logits.")
    if config.TEXT.ENABLED and not isinstance(task, ImageText):
        log.warning(f"{reference} replaces the image-text loss. The text tower only learns if it passes batch.texts.")
    return task


def _takes_an_argument(task_class: type) -> bool:
    parameters = inspect.signature(task_class).parameters.values()
    return any(parameter.kind <= parameter.VAR_POSITIONAL for parameter in parameters)


def batch_parts_of(task: Task, dataset: Images, training: bool) -> Sequence[BatchPart]:
    """Return the task's `batch_parts`, checked."""
    where = f"{type(task).__name__}.batch_parts"
    with user_code(where):
        parts = list(task.batch_parts(dataset, training))
    if not all(isinstance(part, BatchPart) for part in parts):
        raise RunError(f"{where} must return instances of vitkiln.data.BatchPart, not {parts}.")
    return parts


def modules_of(task: Task, model: nn.Module, device: torch.device) -> nn.ModuleDict:
    """Return the task's `own_modules`, checked and on the device. Warn of any parameters that it leaves out."""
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


def check_result_names(names: Iterable[str], where: str) -> None:
    """Refuse a name that a line of metrics.jsonl uses already. `where` is the method that returned it."""
    if reserved := _RESERVED_NAMES.intersection(names):
        raise RunError(f"{where} returns {reserved.pop()!r}, a name that vitkiln uses itself. Rename it.")


def checked_results(results: Any, where: str, device: torch.device) -> dict[str, Any]:
    """Return a step's results with plain numbers turned into tensors, or say what is wrong with them."""
    if not isinstance(results, Mapping):
        raise RunError(f'{where} must return a dict such as {{"loss": loss}}, not {type(results).__name__}.')
    check_result_names(results, where)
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
    """Return the checked results of `train_step`. All but the loss are detached, so that DDP waits for no more."""
    sums = checked_results(results, where, device)
    if "loss" not in sums:
        raise RunError(f"{where} must return a sum named 'loss'. It returns {list(sums)}.")
    for name, value in sums.items():
        if isinstance(value, PerImage) or value.numel() != 1:
            raise RunError(f"{where} returns more than one number as {name!r}. Return its sum over the batch.")
    if not sums["loss"].requires_grad:
        raise RunError(f"{where} returns a loss without a gradient. Is it detached, or is the whole model frozen?")
    return {name: (value if name == "loss" else value.detach()).reshape(()) for name, value in sums.items()}
