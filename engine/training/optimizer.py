"""The optimiser and the learning-rate schedule, both timm's."""

import inspect
import math
import re
import statistics
from collections import defaultdict
from typing import Any

import torch
from timm import scheduler
from timm.models import SwinTransformer, SwinTransformerV2, TinyVit
from timm.optim import (
    Muon,
    create_optimizer_v2,
    get_optimizer_class,
    param_groups_layer_decay,
    param_groups_weight_decay,
)
from timm.scheduler.scheduler import Scheduler
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import SCHEMA
from vitkiln.data.build import global_batch
from vitkiln.models.batch_norm import has_batch_norm
from vitkiln.models.heads import head_layers
from vitkiln.models.timm_models import exempt_from_decay
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

REFERENCE_BATCH = 512  # The config's learning rates are for this global batch.
SQRT_BATCH = 32  # Here both kinds of scaling agree, so that choosing `sqrt` keeps a rate that was tuned on one GPU.
_USUAL_WEIGHT, _MOST_FACTOR = 0.02, 5

Groups = list[dict[str, Any]]


def build_optimizer(
    config: CfgNode,
    model: nn.Module,
    task_modules: nn.Module | None = None,
    saved_groups: list[list[str]] | None = None,
) -> torch.optim.Optimizer:
    """Return the optimiser. `saved_groups` has the names in each parameter group of a resumed run, if it names any."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RunError("The model has no parameters to train.")
    train, keys, num_outputs = config.TRAIN, config.TRAIN.OPTIMIZER, config.MODEL.NUM_CLASSES
    lr = _scaled(train.BASE_LR, global_batch(config), train.LR_SCALING)

    groups = _parameter_groups(model, train.WEIGHT_DECAY, train.LAYER_LR_DECAY)
    if train.HEAD_LR_SCALE != 1:
        groups = _with_head_scaled(groups, model, num_outputs, train.HEAD_LR_SCALE)
    if task_modules is not None:
        groups += [group for group in _parameter_groups(task_modules, train.WEIGHT_DECAY, 1) if group["params"]]
    trained = {name: value for name, value in named_parameters(model, task_modules).items() if value.requires_grad}
    if saved_groups and {name for names in saved_groups for name in names} == trained.keys():
        # The saved state knows parameters only by their places. It also brings each group's settings.
        groups = [{"params": [trained[name] for name in names]} for names in saved_groups]
    elif train.LR_FOLLOWS_WEIGHTS and saved_groups is None and (factor := _factor_for_weights(model)) > 1:
        groups = [group | {"lr_scale": factor * group.get("lr_scale", 1)} for group in groups]

    try:
        arguments = _optimizer_arguments(keys.NAME, keys.BETAS, next(model.parameters()).device)
        optimizer = create_optimizer_v2(groups, keys.NAME, lr=lr, eps=keys.EPS, momentum=keys.MOMENTUM, **arguments)
    except (ImportError, ValueError) as error:
        raise RunError(f"TRAIN.OPTIMIZER.NAME: cannot build {keys.NAME}: {error}") from None

    if "fused" in optimizer.defaults:
        optimizer.register_load_state_dict_pre_hook(_keep_own_kernel)
    if isinstance(optimizer, Muon):
        # Say it in each parameter's state and not in new groups, so that a resumed run keeps what it began with.
        for parameter in _input_and_output_weights(model, num_outputs):
            optimizer.state[parameter]["use_muon"] = False
    return optimizer


class LearningRates:
    """Reads the rates that the optimiser really uses. The head's counts apart, if `TRAIN.HEAD_LR_SCALE` sets it so."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, scaled_head_width: int) -> None:
        head = _head_parameters(model, scaled_head_width) if scaled_head_width else set()
        self._optimizer = optimizer
        self._is_head = [not head.isdisjoint(group["params"]) for group in optimizer.param_groups]

    def now(self) -> dict[str, float]:
        """Return `lr`, the highest rate of any other layer, and `head_lr` if the head has its own."""
        return self._highest([group["lr"] for group in self._optimizer.param_groups])

    def describe_peak(self) -> str:
        peak = self._highest([group["initial_lr"] * group.get("lr_scale", 1) for group in self._optimizer.param_groups])
        of_head = f", and {peak['head_lr']:.3g} for the head" if "head_lr" in peak else ""
        return f"peak learning rate {peak['lr']:.3g}{of_head}"

    def _highest(self, rates: list[float]) -> dict[str, float]:
        body, head = (
            [rate for rate, is_head in zip(rates, self._is_head, strict=True) if is_head == side]
            for side in (False, True)
        )
        return {"lr": max(body), "head_lr": max(head)} if body and head else {"lr": max(rates)}


def _head_parameters(model: nn.Module, num_outputs: int) -> set[nn.Parameter]:
    layers = map(model.get_submodule, head_layers(model, num_outputs))
    return {parameter for layer in layers for parameter in layer.parameters()}


def _keep_own_kernel(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Keep `fused` when a state is loaded: it depends on the device, and a run may resume on another."""
    kernel = {name: optimizer.defaults[name] for name in ("fused", "foreach") if name in optimizer.defaults}
    return saved | {"param_groups": [group | kernel for group in saved["param_groups"]]}


def _scaled(rate: float, batch: int, scaling: str) -> float:
    return rate * (math.sqrt(SQRT_BATCH * batch) if scaling == "sqrt" else batch) / REFERENCE_BATCH


def _factor_for_weights(model: nn.Module) -> float:
    """Return the factor on the learning rate for `TRAIN.LR_FOLLOWS_WEIGHTS`.

    Batch norm undoes a convolution's scale, so only a step's size beside the weights counts. Recipes for pre-training
    leave weights of very different sizes: a root mean square of 0.25 in `resnet18.a1_in1k`, and 0.035 in
    `mobilenetv3_small_100.lamb_in1k`.
    """
    weights = [layer.weight.detach() for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    if not (weights and has_batch_norm(model)):
        return 1
    typical = statistics.median(float(weight.float().square().mean().sqrt()) for weight in weights)
    return round(min(max(typical / _USUAL_WEIGHT, 1), _MOST_FACTOR), 1)


def named_parameters(model: nn.Module, task_modules: nn.Module | None) -> dict[str, nn.Parameter]:
    of_task = () if task_modules is None else task_modules.named_parameters("(task)")
    return dict([*model.named_parameters(), *of_task])


def _input_and_output_weights(model: nn.Module, num_classes: int) -> list[torch.Tensor]:
    """Return the weights that should get Muon's AdamW fallback. timm would only look at a parameter's shape."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    heads: list[Any] = list(map(model.get_submodule, head_layers(model, num_classes)))
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    weights = [layer.weight for layer in (*layers[:1], *heads, *tables) if hasattr(layer, "weight")]
    weights += [value for name, value in model.named_parameters() if re.search("bias_table|attention_biases", name)]
    return [weight for weight in weights if isinstance(weight, nn.Parameter) and weight.requires_grad]


def _optimizer_arguments(name: str, betas: list[float], device: torch.device) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    # Some optimisers take three betas. They keep their own, unless the config sets BETAS.
    parameters = inspect.signature(get_optimizer_class(name, bind_defaults=False)).parameters
    default_betas = parameters["betas"].default if "betas" in parameters else None
    if not isinstance(default_betas, tuple) or len(default_betas) == len(betas):
        arguments["betas"] = tuple(betas)
    elif betas != SCHEMA.keys["TRAIN.OPTIMIZER.BETAS"].default:
        raise RunError(f"TRAIN.OPTIMIZER.BETAS is {betas}, but {name} takes {len(default_betas)} values.")
    # A fused optimiser is faster, and can skip a non-finite step without the host waiting for the device. SGD is not
    # fused, because its kernel leaves the momentum uninitialised if the very first step is skipped.
    if name in ("adam", "adamw") and device.type in ("cpu", "cuda"):
        arguments["fused"] = True
    return arguments


def _parameter_groups(model: Any, weight_decay: float, layer_decay: float) -> Groups:
    """Group by weight decay and layer. Checkpoints without `parameter_names` rely on these groups, in this order."""
    exempt = exempt_from_decay(model)
    groups = list(param_groups_weight_decay(model, weight_decay, no_weight_decay_list=exempt))
    if layer_decay == 1:
        return _split_by_lr_scale(groups, model.lr_scale_groups()) if hasattr(model, "lr_scale_groups") else groups
    if isinstance(model, TinyVit | SwinTransformer | SwinTransformerV2):
        layers = _layers_from_head(model)
        return _split_by_lr_scale(groups, [(layer, layer_decay**depth) for depth, layer in enumerate(layers)])
    if not hasattr(model, "group_matcher") and not getattr(model, "pretrained_cfg", {}).get("classifier"):
        raise RunError(
            f"TRAIN.LAYER_LR_DECAY needs the order of the layers. Give {type(model).__name__} a method group_matcher, "
            "as timm's models have, or set the key to 1."
        )
    return list(param_groups_layer_decay(model, weight_decay, no_weight_decay_list=exempt, layer_decay=layer_decay))


def _with_head_scaled(groups: Groups, model: nn.Module, num_outputs: int, scale: float) -> Groups:
    if not (head := _head_parameters(model, num_outputs)):
        log.warning(f"TRAIN.HEAD_LR_SCALE does nothing: no layer of {type(model).__name__} looks like a head.")
    scales = [(set(model.parameters()) - head, 1.0), (head, scale)]
    return [
        part | {"lr_scale": part["lr_scale"] * group.get("lr_scale", 1)}
        for group in groups
        for part in _split_by_lr_scale([group], scales)
    ]


def _split_by_lr_scale(groups: Groups, scales: list[tuple[set[nn.Parameter], float]]) -> Groups:
    return [
        {**group, "params": parameters, "lr_scale": scale}
        for group in groups
        for members, scale in scales
        if (parameters := [parameter for parameter in group["params"] if parameter in members])
    ]


def _layers_from_head(model: nn.Module) -> list[set[nn.Parameter]]:
    """Return the parameters of each layer, starting at the head, as Swin's and TinyViT's own code counts layers.

    Unlike in timm, downsampling belongs to the block before it. Swin's stem and head are layers of their own.
    TinyViT's belong to its first and last block.
    """
    blocks_so_far: set[str] = set()
    layers: dict[int, set[nn.Parameter]] = defaultdict(set)
    for name, parameter in model.named_parameters():
        blocks_so_far.update(re.findall(r"^\w+\.\d+\.blocks\.\d+", name))
        number = len(blocks_so_far)
        if isinstance(model, TinyVit):
            number = max(number, 1)
        elif name.startswith(("norm.", "head.")):
            number += 1
        layers[number].add(parameter)
    return [layers[number] for number in range(max(layers), -1, -1)]


def build_scheduler(config: CfgNode, optimizer: torch.optim.Optimizer, epoch_length: int) -> Scheduler:
    """Return the schedule. NaFlex steps vary in size, so its clock is samples: `epoch * epoch_length + position`."""
    train, keys = config.TRAIN, config.TRAIN.LR_SCHEDULER
    lr_scale = _scaled(1, global_batch(config), train.LR_SCALING)
    total, warmup = train.EPOCHS * epoch_length, round(train.WARMUP_EPOCHS * epoch_length)
    starts_after_warmup = keys.NAME == "linear" or (keys.NAME == "cosine" and keys.WARMUP_PREFIX)
    common = {
        "warmup_t": warmup,
        "warmup_lr_init": train.WARMUP_LR * lr_scale,
        "warmup_prefix": starts_after_warmup,
        "t_in_epochs": False,
    }
    if keys.NAME == "step":
        return scheduler.StepLRScheduler(optimizer, keys.DECAY_EPOCHS * epoch_length, keys.DECAY_RATE, **common)
    if keys.NAME == "multistep":
        # timm decays one tick before each milestone, so add one.
        milestones = [round(epoch * epoch_length) + 1 for epoch in sorted(keys.MULTISTEPS)]
        return scheduler.MultiStepLRScheduler(optimizer, milestones, keys.GAMMA, **common)
    length = max(2, total - warmup if starts_after_warmup else total)
    if keys.NAME == "linear":
        return scheduler.PolyLRScheduler(optimizer, length, power=1.0, lr_min=train.MIN_LR * lr_scale, **common)
    return scheduler.CosineLRScheduler(optimizer, length, lr_min=train.MIN_LR * lr_scale, **common)
