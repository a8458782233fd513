"""How keys depend on each other: defaults that follow other keys, and values that contradict them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .keys import KEYS


def derive(values: dict[str, Any], origins: dict[str, str]) -> None:
    """Fills in the keys whose default depends on others."""
    kind = values["MODEL.TYPE"]
    timm_name = re.sub(r"[^\w.-]+", "_", values["MODEL.TIMM.NAME"]) if kind == "timm" else ""
    values["MODEL.NAME"] = values["MODEL.NAME"] or timm_name or kind
    values["OUTPUT"] = str(Path(values["OUTPUT"], values["MODEL.NAME"], values["TAG"]))
    values["LOCAL_RANK"] = int(os.environ.get("LOCAL_RANK", values["LOCAL_RANK"]))
    if values["TRAIN.LR_SCHEDULER.WARMUP_PREFIX"] is None:
        values["TRAIN.LR_SCHEDULER.WARMUP_PREFIX"] = kind.startswith("swin")
    swin = "swin" in (timm_name or kind)
    values["MODEL.CLASS_ORDER_22K"] = values["MODEL.CLASS_ORDER_22K"] or (
        "imagenet-21k-goog" if swin else "imagenet-22k"
    )
    values["TRAIN.ACCUMULATION_STEPS"] = max(1, values["TRAIN.ACCUMULATION_STEPS"])
    values["DISTILL.ENABLED"] |= bool(values["DISTILL.TEACHER"] or values["DISTILL.TEACHER_LOGITS_PATH"])
    if values["TEXT.ENABLED"]:
        values |= {key: 0.0 for key in ("AUG.MIXUP", "AUG.CUTMIX") if key not in origins}
    if values["DATA.ASPECT_BUCKETS"] and "AUG.CROP_FOLLOWS_ASPECT" not in origins:
        values["AUG.CROP_FOLLOWS_ASPECT"] = True
    for twins in ((f"MODEL.{kind.upper()}.IN_CHANS", "DATA.IN_CHANS"), ("TEXT.MODEL", "TEXT.TOKENIZER")):
        for follower, leader in (twins, twins[::-1]):
            if follower in values and follower not in origins and leader in origins:
                values[follower] = values[leader]


def conflicts(values: dict[str, Any]) -> Iterator[tuple[list[str], str]]:
    """Keys that are fine alone and wrong together, with the reason."""
    kind, naflex = values["MODEL.TYPE"], values["DATA.NAFLEX.ENABLED"]
    patch, choices, weights = (f"DATA.NAFLEX.PATCH_SIZE{suffix}" for suffix in ("", "_CHOICES", "_PROBS"))
    if kind == "timm" and not values["MODEL.TIMM.NAME"]:
        yield ["MODEL.TYPE"], "set MODEL.TIMM.NAME to the model's name in timm"
    if kind != "timm" and values["MODEL.TIMM.PRETRAINED"]:
        yield ["MODEL.TIMM.PRETRAINED", "MODEL.TYPE"], "that key is for MODEL.TYPE timm; pass --pretrained a name"
    if naflex and kind not in ("naflexvit", "timm"):
        yield ["DATA.NAFLEX.ENABLED", "MODEL.TYPE"], "this model takes no patches; use naflexvit, or turn NaFlex off"
    if naflex and not values["DATA.NAFLEX.TRAIN_SEQ_LENS"]:
        yield ["DATA.NAFLEX.TRAIN_SEQ_LENS"], "give at least one length"
    if values[weights] and (len(values[weights]) != len(values[choices]) or not sum(values[weights])):
        yield [weights, choices], "give one weight for each patch size, not all zero"
    if values["AUG.REUNIT"] == "patch" and not naflex:
        yield ["AUG.REUNIT", "DATA.NAFLEX.ENABLED"], "only NaFlex batches have patches to erase"
    if values["AUG.REUNIT"] == "patch" and values["DISTILL.ENABLED"]:
        yield ["AUG.REUNIT", "DISTILL.ENABLED"], "a teacher cannot see the student's patches erased; use region"
    if kind == "naflexvit":
        own_patch, width, heads = (f"MODEL.NAFLEXVIT.{name}" for name in ("PATCH_SIZE", "EMBED_DIM", "NUM_HEADS"))
        if naflex and values[patch] != values[own_patch]:
            yield [patch, own_patch], "loader and model must have the same patch size"
        if not naflex and values["DATA.IMG_SIZE"] % values[own_patch]:
            yield ["DATA.IMG_SIZE", own_patch], "the image must be a whole number of patches"
        if values[width] % values[heads]:
            yield [width, heads], "the width must be a multiple of the heads"
    if kind == "timm" and naflex:
        named = re.search(r"_patch(\d+)", values["MODEL.TIMM.NAME"])
        size = values["MODEL.TIMM.ARGS"].get("patch_size", named and int(named[1]))
        if isinstance(size, int) and size != values[patch]:
            yield [patch, "MODEL.TIMM.NAME"], f"loader and model must have the same patch size; the model's is {size}"
    if kind == "tiny_vit":
        stages = [f"MODEL.TINY_VIT.{name}" for name in ("EMBED_DIMS", "DEPTHS", "NUM_HEADS", "WINDOW_SIZES")]
        widths, _, head_counts, _ = lists = [values[key] for key in stages]
        if len(set(map(len, lists))) > 1 or not widths:
            yield stages, "give one value for each stage in all four"
        if any(width % heads for width, heads in zip(widths[1:], head_counts[1:], strict=True)):
            yield stages[::2], "each width must be a multiple of its heads"
    if kind.startswith("swin"):
        group = f"MODEL.{kind.upper()}"
        for key in (f"{group}.{name}" for name in ("QK_SCALE", "APE", "PATCH_NORM")):
            if key in values and values[key] != KEYS[key].default:
                yield [key], f"timm's model, on which vitkiln builds, can only do {KEYS[key].default}"
        depths, head_counts = values[f"{group}.DEPTHS"], values[f"{group}.NUM_HEADS"]
        if not 0 < len(depths) == len(head_counts) <= len(values.get(f"{group}.PRETRAINED_WINDOW_SIZES", depths)):
            yield [f"{group}.DEPTHS", f"{group}.NUM_HEADS"], "give one value for each stage in every list"
        if any((values[f"{group}.EMBED_DIM"] << stage) % heads for stage, heads in enumerate(head_counts)):
            yield [f"{group}.EMBED_DIM", f"{group}.NUM_HEADS"], "each stage's width must be a multiple of its heads"
    channels = f"MODEL.{kind.upper()}.IN_CHANS"
    if values.get(channels, values["DATA.IN_CHANS"]) != values["DATA.IN_CHANS"]:
        yield [channels, "DATA.IN_CHANS"], "loader and model must have the same channels"
    if values["DATA.ASPECT_BUCKETS"] and (naflex or kind not in ("timm", "tiny_vit")):
        yield ["DATA.ASPECT_BUCKETS", "MODEL.TYPE", "DATA.NAFLEX.ENABLED"], "rectangles are for convolutional models"
    for key in ("AUG.MIXUP", "AUG.CUTMIX", "AUG.CUTMIX_MINMAX", "DISTILL.ENABLED"):
        if values["TEXT.ENABLED"] and values[key]:
            yield ["TEXT.ENABLED", key], "image-text training has no class targets to mix or distil"
    if values["TEXT.ENABLED"] and values["TRAIN.LAYER_LR_DECAY"] < 1:
        yield ["TEXT.ENABLED", "TRAIN.LAYER_LR_DECAY"], "two towers have no one order of layers; see TEXT.LR_SCALE"
    if values["DATA.VAL_PATH"] and values["DATA.VAL_HOLDOUT"]:
        yield ["DATA.VAL_PATH", "DATA.VAL_HOLDOUT"], "validation can come from only one of them"
    if values["DATA.ZIP_MODE"] and values["DATA.LAYOUT"] not in ("auto", "zip"):
        yield ["DATA.ZIP_MODE", "DATA.LAYOUT"], "they ask for different layouts"
    if values["TRAIN.START_EPOCH"] >= values["TRAIN.EPOCHS"]:
        yield ["TRAIN.START_EPOCH", "TRAIN.EPOCHS"], "no epoch is left to run"
