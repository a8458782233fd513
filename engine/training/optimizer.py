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
from vitkiln.models.decay import exempt_from_decay
from vitkiln.models.head import head_layers
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

REFERENCE_BATCH = 512  # The config's learning rates are for this global batch.
SQRT_BATCH = 32  # Here both kinds of scaling agree, so that choosing `sqrt` keeps a rate that was tuned on one GPU.
_USUAL_WEIGHT, _MOST_FACTOR = 0.02, 5

Groups = list[dict[str, Any]]


def build_optimizer(
    config: CfgNode, model: nn.Module, task_modules: nn.Module | None = None, begun_with: list[list[str]] | None = None
) -> torch.optim.Optimizer:
    """`begun_with` has the names in each parameter group of the run that is being resumed, if it names any."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RunError("The model has no parameters to train.")
    name, lr = config.TRAIN.OPTIMIZER.NAME, _scaled(config.TRAIN.BASE_LR, config)
    factor = 1.0
    groups = _parameter_groups(model, config.TRAIN.WEIGHT_DECAY, config.TRAIN.LAYER_LR_DECAY)
    if config.TRAIN.HEAD_LR_SCALE != 1:
        groups = _with_head_scaled(groups, model, config)
    if task_modules is not None:
        groups += [group for group in _parameter_groups(task_modules, config.TRAIN.WEIGHT_DECAY, 1) if group["params"]]
    trained = {name: value for name, value in named_parameters(model, task_modules).items() if value.requires_grad}
    if begun_with and {name for names in begun_with for name in names} == trained.keys():
        # The saved state knows parameters only by their places. It also brings each group's settings.
        groups = [{"params": [trained[name] for name in names]} for names in begun_with]
    elif config.TRAIN.LR_FOLLOWS_WEIGHTS and begun_with is None and (factor := _factor_for_weights(model)) > 1:
        groups = [group | {"lr_scale": factor * group.get("lr_scale", 1)} for group in groups]
    try:
        arguments = _optimizer_arguments(config.TRAIN.OPTIMIZER, next(model.parameters()).device)
        optimizer = create_optimizer_v2(groups, name, lr=lr, **arguments)
    except (ImportError, ValueError) as error:
        raise RunError(f"TRAIN.OPTIMIZER.NAME: cannot build {name}: {error}") from None
    scaling = f"the global batch of {global_batch(config)} / {REFERENCE_BATCH}"
    if config.TRAIN.LR_SCALING == "sqrt":
        scaling = f"sqrt({SQRT_BATCH} x the global batch of {global_batch(config)}) / {REFERENCE_BATCH}"
    if factor > 1:
        scaling += f" x {factor:g} for large weights"
    elif config.TRAIN.LR_FOLLOWS_WEIGHTS and begun_with is not None:
        scaling += ", times any factor that the run began with"
    peak = f"{lr * factor:.3g} (BASE_LR {config.TRAIN.BASE_LR:g} x {scaling})"
    if config.TRAIN.HEAD_LR_SCALE != 1:
        peak += f", and {config.TRAIN.HEAD_LR_SCALE:g} times that for the head"
    log.info(f"Optimiser: {name}, with a peak learning rate of {peak}")
    if "fused" in optimizer.defaults:
        optimizer.register_load_state_dict_pre_hook(_keep_own_kernel)
    if isinstance(optimizer, Muon):
        # Say it in each parameter's state and not in new groups, so that a resumed run keeps what it began with.
        for parameter in _input_and_output_weights(model, config.MODEL.NUM_CLASSES):
            optimizer.state[parameter]["use_muon"] = False
    return optimizer


def _keep_own_kernel(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Loading restores each group's settings. But `fused` depends on the device, and a run may resume on another."""
    kernel = {name: optimizer.defaults[name] for name in ("fused", "foreach") if name in optimizer.defaults}
    return saved | {"param_groups": [group | kernel for group in saved["param_groups"]]}


def _scaled(rate: float, config: CfgNode) -> float:
    batch = global_batch(config)
    return rate * (math.sqrt(SQRT_BATCH * batch) if config.TRAIN.LR_SCALING == "sqrt" else batch) / REFERENCE_BATCH


def _factor_for_weights(model: nn.Module) -> float:
    """Batch norm undoes a convolution's scale, so only a step's size beside the weights counts.

    Recipes for pre-training leave weights of very different sizes: a root mean square of 0.25 in `resnet18.a1_in1k`,
    and 0.035 in `mobilenetv3_small_100.lamb_in1k`.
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
    """Muon is for hidden layers, and these should get its AdamW fallback. timm only looks at a parameter's shape."""
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    heads: list[Any] = list(map(model.get_submodule, head_layers(model, num_classes)))
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    weights = [layer.weight for layer in (*layers[:1], *heads, *tables) if hasattr(layer, "weight")]
    weights += [value for name, value in model.named_parameters() if re.search("bias_table|attention_biases", name)]
    return [weight for weight in weights if isinstance(weight, nn.Parameter) and weight.requires_grad]


def _optimizer_arguments(keys: CfgNode, device: torch.device) -> dict[str, Any]:
    arguments: dict[str, Any] = {"eps": keys.EPS, "momentum": keys.MOMENTUM}
    # Some optimisers take three betas. They keep their own, unless the config sets BETAS.
    parameters = inspect.signature(get_optimizer_class(keys.NAME, bind_defaults=False)).parameters
    default_betas = parameters["betas"].default if "betas" in parameters else None
    if not isinstance(default_betas, tuple) or len(default_betas) == len(keys.BETAS):
        arguments["betas"] = tuple(keys.BETAS)
    elif SCHEMA.keys["TRAIN.OPTIMIZER.BETAS"].default != keys.BETAS:
        raise RunError(f"TRAIN.OPTIMIZER.BETAS is {keys.BETAS}, but {keys.NAME} takes {len(default_betas)} values.")
    # A fused optimiser is faster, and can skip a non-finite step without the host waiting for the device. SGD is not
    # fused, because its kernel leaves the momentum uninitialised if the very first step is skipped.
    if keys.NAME in ("adam", "adamw") and device.type in ("cpu", "cuda"):
        arguments["fused"] = True
    return arguments


def _parameter_groups(model: Any, weight_decay: float, layer_decay: float) -> Groups:
    """Checkpoints without `parameter_names` rely on exactly these groups, in this order."""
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


def _with_head_scaled(groups: Groups, model: nn.Module, config: CfgNode) -> Groups:
    layers = map(model.get_submodule, head_layers(model, config.MODEL.NUM_CLASSES))
    head = {parameter for layer in layers for parameter in layer.parameters()}
    if not head:
        log.warning(f"TRAIN.HEAD_LR_SCALE does nothing: no layer of {type(model).__name__} looks like a head.")
    scales = [(set(model.parameters()) - head, 1.0), (head, config.TRAIN.HEAD_LR_SCALE)]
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
    """The parameters of each layer, starting at the head, as Swin's and TinyViT's own code counts layers.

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
    """The schedule's clock is the samples seen, `epoch * epoch_length + position`, as NaFlex steps vary in size."""
    train, keys = config.TRAIN, config.TRAIN.LR_SCHEDULER
    if train.WARMUP_EPOCHS >= train.EPOCHS:
        log.warning("TRAIN.WARMUP_EPOCHS is not below TRAIN.EPOCHS: the whole run is warm-up.")
    lr_scale = _scaled(1, config)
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
