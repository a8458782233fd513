"""The rules between the keys of config.py: defaults that follow other keys, and values that are wrong together."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from vitkiln.utils.config.schema import Layer, Schema, Setting, Values
from vitkiln.utils.config.validators import as_list, path
from vitkiln.utils.machine import workers_per_rank
from vitkiln.utils.storage.urls import is_url

Conflicts = Iterator[tuple[list[str], str]]  # Keys whose values are wrong together, and why.

# The augmentation for regression. Flips, strong crops and changes of colour can change a size, a count or an angle.
REGRESSION_AUGMENTATION: Values = {
    "AUG.SCALE": [0.9, 1.0],
    "AUG.RATIO": [0.95, 1.05],
    "AUG.AUTO_AUGMENT": "none",
    **dict.fromkeys(["AUG.HFLIP", "AUG.COLOR_JITTER", "AUG.REPROB", "AUG.MIXUP", "AUG.CUTMIX"], 0.0),
}


def _model_type(values: Values) -> str:
    return "factory" if values["MODEL.FACTORY"] else str(values["MODEL.TYPE"])


def fill_dependent_defaults(values: Values, given: Mapping[str, Setting]) -> None:
    """Set the keys whose default follows other keys. `given` has the setting of each key that is set."""
    model_type = _model_type(values)
    name_key = "MODEL.FACTORY" if model_type == "factory" else f"MODEL.{model_type.upper()}.NAME"
    model_name = values.get(name_key) or model_type
    values["DEMO"] = ""  # It has been merged, and loading the saved config must not merge it again.
    values["MODEL.NAME"] = values["MODEL.NAME"] or re.sub(r"[^\w.-]+", "_", model_name)
    values["OUTPUT"] = path(str(Path(values["OUTPUT"], values["MODEL.NAME"], values["TAG"])))
    values["LOCAL_RANK"] = int(os.environ.get("LOCAL_RANK") or values["LOCAL_RANK"])
    if values["DATA.NUM_WORKERS"] == "auto":  # Programs that read the key always find a number.
        values["DATA.NUM_WORKERS"] = workers_per_rank()
    values["TRAIN.ACCUMULATION_STEPS"] = max(1, values["TRAIN.ACCUMULATION_STEPS"])

    if values["TRAIN.LR_SCHEDULER.WARMUP_PREFIX"] is None:
        values["TRAIN.LR_SCHEDULER.WARMUP_PREFIX"] = model_type.startswith("swin")
    if values["MODEL.CLASS_ORDER_22K"] is None:
        values["MODEL.CLASS_ORDER_22K"] = "imagenet-21k-goog" if "swin" in model_name else "imagenet-22k"
    if values["DISTILL.SAVE_MISSING"] and not values["DISTILL.TEACHER_LOGITS_PATH"]:
        store = f"{values['OUTPUT']}/teacher"
        values["DISTILL.TEACHER_LOGITS_PATH"] = store if is_url(store) else os.path.abspath(store)
    if values["DISTILL.TEACHER"] or values["DISTILL.TEACHER_LOGITS_PATH"]:
        values["DISTILL.ENABLED"] = True
    if values["DISTILL.TEACHER_LOGITS_PATH"] and values["AUG.MIXUP_MODE"] == "batch":
        values["AUG.MIXUP_MODE"] = "pair"  # One draw for each step would make stored views depend on the batch size.
    if values["DISTILL.STORED_EPOCHS"] and "DISTILL.REUSE_EPOCHS" not in given:
        values["DISTILL.REUSE_EPOCHS"] = True
    values |= _defaults_for_the_labels(values, given)
    if values["DATA.ASPECT_BUCKETS"] and "AUG.CROP_FOLLOWS_ASPECT" not in given:
        values["AUG.CROP_FOLLOWS_ASPECT"] = True

    if (fill := given.get("DATA.NAFLEX.FILL")) and fill.layer == Layer.RECIPE:
        # A recipe speaks for its own model. Another, or one with other positions, may need whole grids.
        has_other_positions = any(name.startswith(("rope", "pos_embed")) for name in values["MODEL.TIMM.ARGS"])
        values["DATA.NAFLEX.FILL"] &= model_type == "naflexvit" and not has_other_positions
    # In each of these pairs, setting one key sets the other too.
    for pair in ((f"MODEL.{model_type.upper()}.IN_CHANS", "DATA.IN_CHANS"), ("TEXT.MODEL", "TEXT.TOKENIZER")):
        for follower, leader in (pair, pair[::-1]):
            if follower in values and follower not in given and leader in given:
                values[follower] = values[leader]


def _defaults_for_the_labels(values: Values, given: Mapping[str, Setting]) -> Values:
    turned_off = []
    if values["DATA.MULTI_LABEL"] or values["DATA.REGRESSION"]:
        turned_off += ["MODEL.LABEL_SMOOTHING"]
    if values["TEXT.ENABLED"]:
        turned_off += ["AUG.MIXUP", "AUG.CUTMIX"]
    defaults: Values = {name: 0.0 for name in turned_off if name not in given}
    if values["DATA.REGRESSION"]:  # These win over a shipped recipe too, since that is for classes.
        chosen = [name for name, setting in given.items() if setting.layer != Layer.RECIPE]
        defaults |= {name: value for name, value in REGRESSION_AUGMENTATION.items() if name not in chosen}
    return defaults


def _model_conflicts(schema: Schema, values: Values) -> Conflicts:
    model_type, naflex = _model_type(values), values["DATA.NAFLEX.ENABLED"]
    if model_type == "timm" and not values["MODEL.TIMM.NAME"]:
        yield ["MODEL.TYPE"], "set MODEL.TIMM.NAME to the model's name in timm"
    if model_type != "factory" and (model_type == "transformers") != bool(values["MODEL.TRANSFORMERS.NAME"]):
        yield ["MODEL.TYPE", "MODEL.TRANSFORMERS.NAME"], "MODEL.TYPE transformers and that name go together"
    if model_type not in ("timm", "factory", "transformers") and values["MODEL.TIMM.PRETRAINED"]:
        yield ["MODEL.TIMM.PRETRAINED", "MODEL.TYPE"], "that key is for MODEL.TYPE timm; pass --pretrained a name"
    if naflex and model_type not in ("naflexvit", "timm", "factory"):
        yield ["DATA.NAFLEX.ENABLED", "MODEL.TYPE"], "this model takes no patches; use naflexvit, or turn NaFlex off"
    if values["DATA.ASPECT_BUCKETS"] and (naflex or model_type not in ("timm", "tiny_vit", "factory")):
        names = ["DATA.ASPECT_BUCKETS", "MODEL.TYPE", "DATA.NAFLEX.ENABLED"]
        yield names, "rectangles are for convolutional models from timm or a factory, without NaFlex"
    channels = f"MODEL.{model_type.upper()}.IN_CHANS"
    if channels in values and values[channels] != values["DATA.IN_CHANS"]:
        yield [channels, "DATA.IN_CHANS"], "loader and model must have the same channels"

    if model_type == "timm" and naflex:
        in_name = re.search(r"_patch(\d+)", values["MODEL.TIMM.NAME"])
        size = values["MODEL.TIMM.ARGS"].get("patch_size", int(in_name[1]) if in_name else None)
        if isinstance(size, int) and size != values["DATA.NAFLEX.PATCH_SIZE"]:
            problem = f"loader and model must have the same patch size; the model's is {size}"
            yield ["DATA.NAFLEX.PATCH_SIZE", "MODEL.TIMM.NAME"], problem
    elif model_type == "naflexvit":
        yield from _naflexvit_conflicts(values)
    elif model_type == "tiny_vit":
        yield from _tiny_vit_conflicts(values)
    elif model_type.startswith("swin"):
        yield from _swin_conflicts(schema, values, f"MODEL.{model_type.upper()}")


def _naflexvit_conflicts(values: Values) -> Conflicts:
    patch_size, width, heads = (f"MODEL.NAFLEXVIT.{name}" for name in ("PATCH_SIZE", "EMBED_DIM", "NUM_HEADS"))
    if values["DATA.NAFLEX.ENABLED"] and values["DATA.NAFLEX.PATCH_SIZE"] != values[patch_size]:
        yield ["DATA.NAFLEX.PATCH_SIZE", patch_size], "loader and model must have the same patch size"
    if not values["DATA.NAFLEX.ENABLED"] and values["DATA.IMG_SIZE"] % values[patch_size]:
        yield ["DATA.IMG_SIZE", patch_size], "the image must be a whole number of patches"
    if values[width] % values[heads]:
        yield [width, heads], "the width must be a multiple of the heads"


def _tiny_vit_conflicts(values: Values) -> Conflicts:
    per_stage = [f"MODEL.TINY_VIT.{name}" for name in ("EMBED_DIMS", "DEPTHS", "NUM_HEADS", "WINDOW_SIZES")]
    widths, _, heads, _ = per_stage
    if len({len(values[name]) for name in per_stage}) > 1 or not values[widths]:
        yield per_stage, "give one value for each stage in all four"
    elif any(width % count for width, count in zip(values[widths][1:], values[heads][1:], strict=True)):
        yield [widths, heads], "each width must be a multiple of its heads"


def _swin_conflicts(schema: Schema, values: Values, group: str) -> Conflicts:
    for name in (f"{group}.QK_SCALE", f"{group}.APE", f"{group}.PATCH_NORM"):
        if name in values and values[name] != schema.keys[name].default:
            yield [name], f"timm's model, on which vitkiln builds, can only do {schema.keys[name].default}"
    depths, heads = values[f"{group}.DEPTHS"], values[f"{group}.NUM_HEADS"]
    windows: Any = values.get(f"{group}.PRETRAINED_WINDOW_SIZES", depths)
    if not 0 < len(depths) == len(heads) <= len(windows):
        yield [f"{group}.DEPTHS", f"{group}.NUM_HEADS"], "give one value for each stage in every list"
    if any(values[f"{group}.EMBED_DIM"] * 2**stage % count for stage, count in enumerate(heads)):
        yield [f"{group}.EMBED_DIM", f"{group}.NUM_HEADS"], "each stage's width must be a multiple of its heads"


def _data_conflicts(values: Values) -> Conflicts:
    naflex = values["DATA.NAFLEX.ENABLED"]
    if naflex and not values["DATA.NAFLEX.TRAIN_SEQ_LENS"]:
        yield ["DATA.NAFLEX.TRAIN_SEQ_LENS"], "give at least one length"
    sizes, weights = "DATA.NAFLEX.PATCH_SIZE_CHOICES", "DATA.NAFLEX.PATCH_SIZE_PROBS"
    if values[weights] and (len(values[weights]) != len(values[sizes]) or not sum(values[weights])):
        yield [weights, sizes], "give one weight for each patch size, not all zero"
    if values["AUG.REUNIT"] == "patch" and not naflex:
        yield ["AUG.REUNIT", "DATA.NAFLEX.ENABLED"], "only NaFlex batches have patches to erase"
    if values["DATA.NAFLEX.TOKEN_DROP"] and not naflex:
        yield ["DATA.NAFLEX.TOKEN_DROP", "DATA.NAFLEX.ENABLED"], "only NaFlex batches have tokens to drop"
    if len(sources := [name for name in ("DATA.VAL_PATH", "DATA.VAL_HOLDOUT", "DATA.FOLDS") if values[name]]) > 1:
        yield sources, "validation can come from only one of them"
    if values["DATA.FOLDS"] == 1 or values["DATA.FOLD"] >= max(1, values["DATA.FOLDS"]):
        yield ["DATA.FOLDS", "DATA.FOLD"], "give two or more folds, and a fold below their number"
    if values["DATA.GROUP_PATTERN"] and values["DATA.TABLE.GROUP_COLUMN"].lower() not in ("", "none"):
        yield ["DATA.GROUP_PATTERN", "DATA.TABLE.GROUP_COLUMN"], "the groups can come from only one of them"
    if values["DATA.ZIP_MODE"] and values["DATA.LAYOUT"] not in ("auto", "zip"):
        yield ["DATA.ZIP_MODE", "DATA.LAYOUT"], "they ask for different layouts"


def _loss_conflicts(schema: Schema, values: Values) -> Conflicts:
    multi_label, loss = values["DATA.MULTI_LABEL"], values["TRAIN.LOSS"]
    loss = "bce" if multi_label and loss == "auto" else loss
    if multi_label and loss == "cross_entropy":
        yield ["DATA.MULTI_LABEL", "TRAIN.LOSS"], "cross-entropy makes the classes compete; use bce"
    options = {"BCE_TARGET_THRESHOLD": "bce", "FOCAL_GAMMA": "focal"}
    options |= {"ASYMMETRIC_GAMMAS": "asymmetric", "ASYMMETRIC_CLIP": "asymmetric"}
    for option, owner in options.items():
        if loss != owner and values[f"TRAIN.{option}"] != schema.keys[f"TRAIN.{option}"].default:
            yield [f"TRAIN.{option}", "TRAIN.LOSS"], f"that is an option of the loss {owner}"
    if multi_label and values["TEXT.ENABLED"]:
        yield ["DATA.MULTI_LABEL", "TEXT.ENABLED"], "a prompt names one class"
    if values["TEXT.ENABLED"] and "backbone" in values["TRAIN.FREEZE"]:
        yield ["TRAIN.FREEZE", "TEXT.ENABLED"], "there are two backbones; freeze by name, or set TEXT.FROZEN"


def _regression_conflicts(schema: Schema, values: Values) -> Conflicts:
    regression, loss = values["DATA.REGRESSION"], values["TRAIN.LOSS"]
    if loss != "auto" and bool(regression) != (loss in ("mse", "l1", "huber")):
        yield ["DATA.REGRESSION", "TRAIN.LOSS"], "mse, l1 and huber are for numbers, and the other losses for classes"
    for name in (
        "DATA.MULTI_LABEL",
        "TEXT.ENABLED",
        "DATA.SAMPLING",
        "TRAIN.CLASS_WEIGHTS",
        "DISTILL.TEMPERATURE",
        "DATA.TABLE.UNCERTAIN",
        "DATA.TABLE.MIN_SCORE",
        "DATA.TABLE.SCORE_COLUMN",
    ):
        if regression and values[name] != schema.keys[name].default:
            yield ["DATA.REGRESSION", name], "that key is for classes"
    if regression and values["MODEL.LABEL_SMOOTHING"]:
        yield ["DATA.REGRESSION", "MODEL.LABEL_SMOOTHING"], "numbers are not smoothed; set it to 0"


def _distillation_conflicts(values: Values) -> Conflicts:
    teachers, targets = as_list(values["DISTILL.TEACHER"]), as_list(values["DISTILL.TARGET"])
    if values["DISTILL.ENABLED"] and values["AUG.REUNIT"] == "patch":
        yield ["AUG.REUNIT", "DISTILL.ENABLED"], "a teacher cannot see the student's patches erased; use region"
    if teachers and len(values["DISTILL.ENSEMBLE_WEIGHTS"]) not in (0, len(teachers)):
        yield ["DISTILL.ENSEMBLE_WEIGHTS", "DISTILL.TEACHER"], "give one weight for each teacher"
    if len(teachers) > 1 and values["DISTILL.TEACHER_WEIGHTS"]:
        yield ["DISTILL.TEACHER_WEIGHTS", "DISTILL.TEACHER"], "in an ensemble, each teacher's config names its weights"
    if len(teachers) > 1 and targets != ["logits"]:
        yield ["DISTILL.TARGET", "DISTILL.TEACHER"], "the embeddings of different models cannot be averaged"
    if "logits" not in targets and values["DISTILL.TEMPERATURE"] != 1:
        yield ["DISTILL.TARGET", "DISTILL.TEMPERATURE"], "a temperature is for logits"
    if len(values["DISTILL.LOSS_WEIGHTS"]) not in (0, len(targets)):
        yield ["DISTILL.LOSS_WEIGHTS", "DISTILL.TARGET"], "give one weight for each output"
    if values["DATA.UNLABELLED"] and values["DISTILL.HARD_LABEL_WEIGHT"]:
        yield ["DATA.UNLABELLED", "DISTILL.HARD_LABEL_WEIGHT"], "that part of the loss needs labels"
    if values["DATA.UNLABELLED_PATH"]:
        for name in ("DATA.UNLABELLED", "DATA.FACTORY", "TEXT.ENABLED"):
            if values[name]:
                yield ["DATA.UNLABELLED_PATH", name], "unlabelled images can only be added to a labelled data path"
        if values["DATA.SAMPLING"] != "uniform":
            yield ["DATA.UNLABELLED_PATH", "DATA.SAMPLING"], "such images have no class; use TRAIN.CLASS_WEIGHTS"


def _training_conflicts(schema: Schema, values: Values) -> Conflicts:
    if values["TRAIN.START_EPOCH"] >= values["TRAIN.EPOCHS"]:
        yield ["TRAIN.START_EPOCH", "TRAIN.EPOCHS"], "no epoch is left to run"
    yield from _distillation_conflicts(values)
    yield from _regression_conflicts(schema, values)
    yield from _loss_conflicts(schema, values)
    if values["TRAIN.FREEZE_EPOCHS"] and not values["TRAIN.FREEZE"]:
        yield ["TRAIN.FREEZE_EPOCHS", "TRAIN.FREEZE"], "say what to freeze, such as backbone"
    if values["TEXT.ENABLED"]:
        for name in ("AUG.MIXUP", "AUG.CUTMIX", "AUG.CUTMIX_MINMAX", "DISTILL.ENABLED"):
            if values[name]:
                yield ["TEXT.ENABLED", name], "image-text training has no class targets to mix or distil"
        if values["TRAIN.LAYER_LR_DECAY"] < 1:
            yield ["TEXT.ENABLED", "TRAIN.LAYER_LR_DECAY"], "layer decay cannot span two towers; see TEXT.LR_SCALE"


def _optimizer_conflicts(values: Values) -> Conflicts:
    if (name := values["TRAIN.OPTIMIZER.NAME"]) == "adamw":
        return
    from timm.optim import list_optimizers  # It imports torch, which no other mistake in a config waits for.

    # Second-order methods need a second backward pass, which the loop does not make.
    known = [str(each) for each in list_optimizers() if each != "adahessian"]
    if name not in known:
        yield ["TRAIN.OPTIMIZER.NAME"], f"it must be one of {', '.join(known)}"


def conflicts(schema: Schema, values: Values, check_model: bool = True) -> Conflicts:
    """Yield each broken rule."""
    if check_model:
        yield from _model_conflicts(schema, values)
    yield from _data_conflicts(values)
    yield from _training_conflicts(schema, values)
    yield from _optimizer_conflicts(values)
