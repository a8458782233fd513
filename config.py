"""Every config key with its default, and the loading and checking of config files.

Values are read as text and converted by their key's own type, not by YAML's guess: that is why `1e-3` is a number
and `TAG: 007` keeps its zeros.
"""

import ast
import difflib
import logging
import math
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yacs.config import CfgNode

SHIPPED = Path(__file__).resolve().parent / "configs"
MAX_FILE_BYTES = 1 << 20
MAX_NESTING = 16
MAX_VALUES = 100_000
MAX_FILES = 64

log = logging.getLogger("vitkiln")


class ConfigError(ValueError):
    """A mistake in a config file or on the command line."""


# Types of keys. Each takes text, or a list of texts, and raises ValueError with what it expected.

Kind = Callable[[Any], Any]


def _is_none(raw: Any) -> bool:
    return isinstance(raw, str) and raw.strip().lower() in ("", "none", "null", "~")


def _text(raw: Any) -> str:
    if not isinstance(raw, str):
        raise ValueError("one piece of text")
    return raw


def _path(raw: Any) -> str:
    return "" if _is_none(raw) else str(Path(_text(raw)).expanduser())


def _pattern(raw: Any) -> str:
    if "{}" not in _text(raw):
        raise ValueError("text with {} in it, such as '{}.jpeg'")
    return str(raw)


def _templates(raw: Any) -> list[str]:
    if isinstance(raw, str):
        raw = _parse_yaml(raw, "--opts") if raw.startswith("[") else [raw]
    if not raw or not isinstance(raw, list) or not all(isinstance(each, str) and "<>" in each for each in raw):
        raise ValueError("one or more texts that each hold <>")
    return raw


def _switch(raw: Any) -> bool:
    word = str(raw).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def _number(low: float = 0, high: float = math.inf, *, above: bool = False, below: bool = False) -> Kind:
    expected = f"a number {'above' if above else 'of at least'} {low:g}"
    if high < math.inf:
        expected += f" and {'below' if below else 'at most'} {high:g}"

    def parse(raw: Any) -> float:
        try:
            value = float(raw)
        except (TypeError, ValueError):
            raise ValueError(expected) from None
        if not (math.isfinite(value) and low <= value <= high) or (above and value == low) or (below and value == high):
            raise ValueError(expected)
        return value

    return parse


def _whole(low: int = 1, high: int = 10**9) -> Kind:
    def parse(raw: Any) -> int:
        try:
            value = _number(low, high)(raw)
        except ValueError:
            value = math.nan
        if not value.is_integer():
            raise ValueError(f"a whole number from {low} to {high}")
        return int(value)

    return parse


def _choice(*choices: Any) -> Kind:
    def parse(raw: Any) -> Any:
        for choice in choices:
            if str(raw).strip().lower() == str(choice):
                return choice
        raise ValueError("one of " + ", ".join(map(str, choices)))

    return parse


def _optional(kind: Kind) -> Kind:
    return lambda raw: None if _is_none(raw) else kind(raw)


def _several(kind: Kind, count: int | None = None) -> Kind:
    def parse(raw: Any) -> list[Any]:
        if isinstance(raw, str):
            raw = [] if _is_none(raw) else re.findall(r"[^\s,;()\[\]]+", raw)
        if not isinstance(raw, list) or count not in (None, len(raw)):
            raise ValueError(f"a list of {count} values" if count else "a list")
        try:
            return [kind(item) for item in raw]
        except ValueError as expected:
            raise ValueError(f"a list in which each value is {expected}") from None

    return parse


def _interval(kind: Kind) -> Kind:
    def parse(raw: Any) -> list[Any]:
        low, high = _several(kind, 2)(raw)
        if low > high:
            raise ValueError("[low, high], the smaller first")
        return [low, high]

    return parse


def _policy(raw: Any) -> str:
    policy = "none" if _is_none(raw) else _text(raw).strip().lower()
    option = r"m\d+|n\d\d?|p(0(\.\d+)?|1(\.0+)?)|mstd\d+(\.\d+)?|mmax\d+|inc[01]|t(weights|3aw?)"
    if not re.fullmatch(rf"none|rand(-({option}))*|(v0r?|originalr?|3a)(-mstd\d+(\.\d+)?)?", policy):
        raise ValueError("none, v0, original or a RandAugment string such as rand-m9-mstd0.5-inc1")
    return policy


def _optimizer(raw: Any) -> str:
    from timm.optim import list_optimizers

    raw = {"fused_adam": "adamw", "fused_lamb": "lamb"}.get(str(raw).lower(), raw)  # Swin's names for apex's.
    # Second-order methods need a second backward pass, which the loop does not make.
    return str(_choice(*(name for name in list_optimizers() if name != "adahessian"))(raw))


def _literal(raw: Any) -> Any:
    """An argument for someone else's function, whose type only its spelling can tell."""
    if isinstance(raw, dict):
        return {name: _literal(item) for name, item in raw.items()}
    if isinstance(raw, list):
        return [_literal(item) for item in raw]
    words = {"true": True, "false": False, "none": None, "null": None, "~": None}
    if raw.lower() in words:
        return words[raw.lower()]
    try:
        value = ast.literal_eval(raw)
    except (ValueError, SyntaxError):
        return raw
    return list(value) if isinstance(value, tuple | list) else value if isinstance(value, int | float | str) else raw


def _arguments(raw: Any) -> dict[str, Any]:
    if isinstance(raw, str):
        raw = {} if _is_none(raw) else _parse_yaml(raw, "--opts")
    if not isinstance(raw, dict):
        raise ValueError("a mapping such as {depth: 6}")
    return dict(_literal(raw))


class Key(NamedTuple):
    default: Any
    kind: Kind
    meaning: str


_share = _number(0, 1)
_rate = _number(0, 1, below=True)
_positive = _number(0, above=True)
_seed = _whole(0, 2**53)

# fmt: off
KEYS: dict[str, Key] = {
    "DEMO": Key("", _path, "An overlay, relative to this file, that is merged when no data path is given."),
    "OUTPUT": Key("output", _path, "A run writes to `<OUTPUT>/<MODEL.NAME>/<TAG>/`. As in Swin, a loaded config holds that whole path."),
    "TAG": Key("default", _text, "Tells runs of one model apart."),
    "SEED": Key(0, _seed, "Seeds the model: initial weights, dropout and drop path."),
    "AMP_ENABLE": Key(True, _switch, "Mixed precision."),
    "AMP_DTYPE": Key("auto", _choice("auto", "bfloat16", "float16"), "`auto`: bfloat16 if the GPU has it, else float16 with a loss scaler; float32 on CPU."),
    "COMPILE": Key(False, _switch, "Train through `torch.compile`."),
    "ONLY_CPU": Key(False, _switch, "Stay on the CPU even if there is an accelerator."),
    "SAVE_FREQ": Key(1, _whole(), "Epochs between checkpoints. The last epoch is always saved."),
    "PRINT_FREQ": Key(10, _whole(), "Steps between log lines."),
    "EVAL_MODE": Key(False, _switch, "Only evaluate."),
    "THROUGHPUT_MODE": Key(False, _switch, "Only measure the model's inference speed."),
    "LOCAL_RANK": Key(0, _whole(0), "This process's rank on its machine, from torchrun's environment or `--local_rank`."),
    "USE_WANDB": Key(False, _switch, "Also log to Weights & Biases."),
    "AMP_OPT_LEVEL": Key("", _text, "Does nothing: see `AMP_ENABLE`."),
    "FUSED_WINDOW_PROCESS": Key(False, _switch, "Does nothing: timm chooses the kernels."),
    "FUSED_LAYERNORM": Key(False, _switch, "Does nothing: timm chooses the kernels."),

    "DATA.DATA_PATH": Key("", _path, "The data set's folder."),
    "DATA.DATASET": Key("imagenet", _choice("imagenet", "imagenet22k", "folder", "synthetic"), "`imagenet`: standard indices if all classes are ImageNet-1k wnids. `imagenet22k`: validate on ImageNet-1k. `folder`: always the classes found. `synthetic`: the demo's set."),
    "DATA.LAYOUT": Key("auto", _choice("auto", "folder", "tar", "zip", "ilsvrc", "kaggle", "webdataset", "list", "packed"), "Settles which layout to read where several fit."),
    "DATA.ZIP_MODE": Key(False, _switch, "The same as `LAYOUT: zip`."),
    "DATA.CACHE_MODE": Key("part", _choice("no", "full", "part"), "Does nothing: the operating system caches what is read."),
    "DATA.FNAME_FORMAT": Key("{}.jpeg", _pattern, "In TinyViT's 22k layout, a member's name, with `{}` for the listed one."),
    "DATA.VAL_PATH": Key("", _path, "Take the validation split from here: a data set, or the split itself."),
    "DATA.VAL_HOLDOUT": Key(0.0, _rate, "Validate on this share of each training class, and do not train on it."),
    "DATA.HOLDOUT_SEED": Key(0, _seed, "Seeds that choice, so that it stays the same when `DATA.SEED` changes."),
    "DATA.DEBUG": Key(False, _switch, "Use at most 2,048 images of each split."),
    "DATA.APPLY_EXIF": Key(True, _switch, "Turn photos upright by their EXIF orientation. Published ImageNet figures do not."),
    "DATA.MAX_BAD_IMAGES": Key(0, _whole(0), "Unreadable training images that are listed and given no weight, before the run stops."),
    "DATA.BATCH_SIZE": Key(128, _whole(1, 10**6), "Images a process in one forward pass; for NaFlex, at the longest length."),
    "DATA.SEED": Key(0, _seed, "Seeds the order of images and their augmentation."),
    "DATA.IMG_SIZE": Key(224, _whole(1, 8192), "Side of a fixed-size input. At 32 or less, training pads by 4 and crops, and evaluation does not crop."),
    "DATA.IN_CHANS": Key(3, _choice(1, 3), "3 for colour, 1 for grey."),
    "DATA.IMG_DTYPE": Key("float32", _choice("float32", "bfloat16", "float16"), "Type of the normalised batch."),
    "DATA.INTERPOLATION": Key("bicubic", _choice("bicubic", "bilinear", "lanczos", "hamming", "random"), "Resize filter. `random` draws bilinear or bicubic, and evaluates with bilinear."),
    "DATA.MEAN_AND_STD_TYPE": Key("default", _choice("default", "inception", "clip"), "Normalisation; `default` is ImageNet's."),
    "DATA.NUM_WORKERS": Key(8, _whole(0, 1024), "Loader processes a rank, at most one a core. 0 loads in the main process."),
    "DATA.START_METHOD": Key("default", _choice("default", "fork", "spawn", "forkserver"), "How loader processes start."),
    "DATA.PIN_MEMORY": Key(True, _switch, "Page-lock batches for an asynchronous copy to the accelerator."),
    "DATA.ASPECT_BUCKETS": Key([], _several(_number(0.01, 100)), "Widths over heights. If given, each batch is a rectangle of one of them, for convolutional models."),
    "DATA.FACTORY": Key("", _text, "`module:function` that takes the config and returns your own `(train, val)`, in place of a path."),
    "DATA.STREAM.SAMPLES": Key(0, _whole(0, 10**8), "Samples of a stream that make an epoch, over all ranks."),
    "DATA.STREAM.SHUFFLE_BUFFER": Key(1000, _whole(0, 10**8), "Items that each reader of a stream holds to shuffle."),
    "DATA.STREAM.SHARDS_ITSELF": Key(None, _optional(_switch), "Whether an iterable splits itself by rank and worker. Required if several processes read it."),
    "DATA.NAFLEX.ENABLED": Key(False, _switch, "Batches of patches that keep each image's aspect."),
    "DATA.NAFLEX.TRAIN_SEQ_LENS": Key([128, 256, 576, 784, 1024], _several(_whole(1, 65536)), "Each step draws one of these lengths."),
    "DATA.NAFLEX.EVAL_SEQ_LEN": Key(576, _whole(1, 65536), "Length in evaluation."),
    "DATA.NAFLEX.PATCH_SIZE": Key(16, _whole(1, 256), "Patch side in pixels. Must equal the model's."),
    "DATA.NAFLEX.PATCH_SIZE_CHOICES": Key([], _several(_whole(1, 256)), "If given, each training step draws its patch size from these."),
    "DATA.NAFLEX.PATCH_SIZE_PROBS": Key([], _several(_number()), "Weights of those choices; equal if empty."),

    "AUG.NO_AUG": Key(False, _switch, "Turns off all of `AUG`: train on the centre square, or for NaFlex the whole image."),
    "AUG.SCALE": Key([0.08, 1.0], _interval(_number(0, 1, above=True)), "Range of the crop's share of the image's area."),
    "AUG.RATIO": Key([3 / 4, 4 / 3], _interval(_positive), "Range of the crop's width over height."),
    "AUG.CROP_FOLLOWS_ASPECT": Key(False, _switch, "`RATIO` multiplies the image's own aspect: for documents and panoramas."),
    "AUG.REPEATS": Key(1, _whole(1, 64), "Views of each image from one decode. An epoch keeps its length, and so shows fewer images."),
    "AUG.HFLIP": Key(0.5, _share, "Probability of a horizontal flip."),
    "AUG.VFLIP": Key(0.0, _share, "Probability of a vertical flip."),
    "AUG.AUTO_AUGMENT": Key("rand-m9-mstd0.5-inc1", _policy, "timm's RandAugment string, an AutoAugment policy (`v0`, `original`, `3a`) or `none`."),
    "AUG.COLOR_JITTER": Key(0.4, _number(), "Jitter of brightness, contrast and saturation. As in timm, skipped under `AUTO_AUGMENT` other than `3a`."),
    "AUG.COLOR_JITTER_PROB": Key(1.0, _share, "Probability of that jitter."),
    "AUG.GRAYSCALE_PROB": Key(0.0, _share, "Probability of turning an image grey."),
    "AUG.GAUSSIAN_BLUR_PROB": Key(0.0, _share, "Probability of a blur of 0.1 to 2 pixels at `IMG_SIZE`."),
    "AUG.REPROB": Key(0.25, _share, "Probability of random erasing."),
    "AUG.REMODE": Key("pixel", _choice("pixel", "const", "rand"), "Erase with noise, the mean colour or one random colour."),
    "AUG.RECOUNT": Key(1, _whole(1, 100), "Most boxes erased in an image."),
    "AUG.REUNIT": Key("region", _choice("region", "patch"), "Erase boxes, or single NaFlex patches."),
    "AUG.MIXUP": Key(0.8, _number(), "Mixup's alpha; 0 turns it off."),
    "AUG.CUTMIX": Key(1.0, _number(), "CutMix's alpha; 0 turns it off."),
    "AUG.CUTMIX_MINMAX": Key(None, _optional(_interval(_share)), "Range of the CutMix box's sides, in place of alpha. Turns CutMix on."),
    "AUG.MIXUP_PROB": Key(1.0, _share, "Probability of mixing."),
    "AUG.MIXUP_SWITCH_PROB": Key(0.5, _share, "Probability of CutMix when both are on."),
    "AUG.MIXUP_MODE": Key("batch", _choice("batch", "pair", "pair2", "elem"), "One draw a step, a pair or an image. `pair2` equals `pair`."),

    "MODEL.TYPE": Key("tiny_vit", _choice("naflexvit", "tiny_vit", "swin", "swinv2", "clip_vit_large14_224", "timm"), "Which builder makes the model."),
    "MODEL.NAME": Key("", _text, "Names the output folder; the model's type or timm name if empty."),
    "MODEL.PRETRAINED": Key("", _path, "Weights to start from: a checkpoint, a safetensors file, an exported folder or a timm name."),
    "MODEL.RESUME": Key("", _path, "A checkpoint to go on from, or any such weights to evaluate."),
    "MODEL.CLASS_ORDER_22K": Key(None, _optional(_choice("imagenet-22k", "imagenet-21k-goog")), "Order of a 21,841-wide head that names no classes. None: the second for Swin models, else the first."),
    "MODEL.NUM_CLASSES": Key(1000, _whole(), "Width of the head. `build_loader` sets it to the data's."),
    "MODEL.DROP_RATE": Key(0.0, _rate, "Dropout, as timm's model applies it."),
    "MODEL.DROP_PATH_RATE": Key(0.1, _rate, "Stochastic depth."),
    "MODEL.LABEL_SMOOTHING": Key(0.1, _rate, "Label smoothing."),
    "MODEL.NAFLEXVIT.PATCH_SIZE": Key(16, _whole(1, 256), "Patch side in pixels."),
    "MODEL.NAFLEXVIT.EMBED_DIM": Key(384, _whole(), "Width."),
    "MODEL.NAFLEXVIT.DEPTH": Key(12, _whole(1, 1000), "Blocks."),
    "MODEL.NAFLEXVIT.NUM_HEADS": Key(6, _whole(), "Attention heads."),
    "MODEL.NAFLEXVIT.MLP_RATIO": Key(4.0, _positive, "Hidden width of the MLP over the width."),
    "MODEL.NAFLEXVIT.LAYER_SCALE": Key(None, _optional(_positive), "Initial layer scale, or none."),
    "MODEL.NAFLEXVIT.REG_TOKENS": Key(0, _whole(0, 1000), "Register tokens."),
    "MODEL.NAFLEXVIT.GLOBAL_POOL": Key("avg", _choice("avg", "map", "token"), "Average, attention pooling or a class token."),
    "MODEL.NAFLEXVIT.POS_GRID": Key([16, 16], _several(_whole(1, 1024), 2), "Size of the learned position table, which is resampled to each grid."),
    "MODEL.TINY_VIT.IN_CHANS": Key(3, _choice(1, 3), "Another name for `DATA.IN_CHANS`."),
    "MODEL.TINY_VIT.EMBED_DIMS": Key([96, 192, 384, 576], _several(_whole()), "Width of each stage."),
    "MODEL.TINY_VIT.DEPTHS": Key([2, 2, 6, 2], _several(_whole(1, 1000)), "Blocks in each stage."),
    "MODEL.TINY_VIT.NUM_HEADS": Key([3, 6, 12, 18], _several(_whole()), "Heads in each stage; the first stage is convolutional and has none."),
    "MODEL.TINY_VIT.WINDOW_SIZES": Key([7, 7, 14, 7], _several(_whole(1, 128)), "Attention window of each stage."),
    "MODEL.TINY_VIT.MLP_RATIO": Key(4.0, _positive, "Hidden width of the MLP over the width."),
    "MODEL.TINY_VIT.MBCONV_EXPAND_RATIO": Key(4.0, _positive, "Expansion in the first stage."),
    "MODEL.TINY_VIT.LOCAL_CONV_SIZE": Key(3, _whole(1, 31), "Kernel of the convolution in each block."),
    "MODEL.SWIN.PATCH_SIZE": Key(4, _whole(1, 256), "Patch side in pixels."),
    "MODEL.SWIN.IN_CHANS": Key(3, _choice(1, 3), "Another name for `DATA.IN_CHANS`."),
    "MODEL.SWIN.EMBED_DIM": Key(96, _whole(), "Width of the first stage; each further one doubles it."),
    "MODEL.SWIN.DEPTHS": Key([2, 2, 6, 2], _several(_whole(1, 1000)), "Blocks in each stage."),
    "MODEL.SWIN.NUM_HEADS": Key([3, 6, 12, 24], _several(_whole()), "Heads in each stage."),
    "MODEL.SWIN.WINDOW_SIZE": Key(7, _whole(1, 128), "Attention window."),
    "MODEL.SWIN.MLP_RATIO": Key(4.0, _positive, "Hidden width of the MLP over the width."),
    "MODEL.SWIN.QKV_BIAS": Key(True, _switch, "Biases for queries, keys and values."),
    "MODEL.SWIN.APE": Key(False, _switch, "Only false: timm's model has no absolute positions."),
    "MODEL.SWIN.PATCH_NORM": Key(True, _switch, "Only true: timm's model always normalises its patches."),
    "MODEL.SWIN.QK_SCALE": Key(None, _optional(_positive), "Only none: timm's model scales by the head's width."),
    "MODEL.SWINV2.PATCH_SIZE": Key(4, _whole(1, 256), "Patch side in pixels."),
    "MODEL.SWINV2.IN_CHANS": Key(3, _choice(1, 3), "Another name for `DATA.IN_CHANS`."),
    "MODEL.SWINV2.EMBED_DIM": Key(96, _whole(), "Width of the first stage; each further one doubles it."),
    "MODEL.SWINV2.DEPTHS": Key([2, 2, 6, 2], _several(_whole(1, 1000)), "Blocks in each stage."),
    "MODEL.SWINV2.NUM_HEADS": Key([3, 6, 12, 24], _several(_whole()), "Heads in each stage."),
    "MODEL.SWINV2.WINDOW_SIZE": Key(7, _whole(1, 128), "Attention window."),
    "MODEL.SWINV2.MLP_RATIO": Key(4.0, _positive, "Hidden width of the MLP over the width."),
    "MODEL.SWINV2.QKV_BIAS": Key(True, _switch, "Biases for queries, keys and values."),
    "MODEL.SWINV2.APE": Key(False, _switch, "Only false: timm's model has no absolute positions."),
    "MODEL.SWINV2.PATCH_NORM": Key(True, _switch, "Only true: timm's model always normalises its patches."),
    "MODEL.SWINV2.PRETRAINED_WINDOW_SIZES": Key([0, 0, 0, 0], _several(_whole(0, 128)), "Each stage's window in pre-training, or 0."),
    "MODEL.TIMM.NAME": Key("", _text, "Any name that `timm.create_model` takes."),
    "MODEL.TIMM.PRETRAINED": Key(False, _switch, "Load that model's pretrained weights."),
    "MODEL.TIMM.ARGS": Key({}, _arguments, "Further arguments for `timm.create_model`, under any `MODEL.TYPE`."),

    "TRAIN.START_EPOCH": Key(0, _whole(0), "First epoch of a run that does not resume."),
    "TRAIN.EPOCHS": Key(300, _whole(), "The run ends before this epoch."),
    "TRAIN.WARMUP_EPOCHS": Key(20.0, _number(), "Epochs of linear warm-up; may be a fraction."),
    "TRAIN.BASE_LR": Key(5e-4, _number(), "Peak rate at a global batch of 512. All three rates scale with the global batch."),
    "TRAIN.WARMUP_LR": Key(5e-7, _number(), "Rate at the start of the warm-up."),
    "TRAIN.MIN_LR": Key(5e-6, _number(), "Rate at the end of a cosine or linear schedule."),
    "TRAIN.WEIGHT_DECAY": Key(0.05, _number(), "Not applied to biases, 1-D parameters and what the model exempts."),
    "TRAIN.CLIP_GRAD": Key(5.0, _optional(_number()), "Largest gradient norm; 0 or none turns clipping off."),
    "TRAIN.ACCUMULATION_STEPS": Key(1, _whole(0, 10**4), "Forward passes a step; 0 means 1."),
    "TRAIN.USE_CHECKPOINT": Key(False, _switch, "Recompute activations to save memory."),
    "TRAIN.LAYER_LR_DECAY": Key(1.0, _number(0, 1, above=True), "Each block's rate over the next one's. Swin's name for it, `TRAIN.LAYER_DECAY`, works too."),
    "TRAIN.EVAL_BN_WHEN_TRAINING": Key(False, _switch, "Freeze the statistics of batch norm."),
    "TRAIN.SYNC_BN": Key(False, _switch, "Batch norm over all ranks."),
    "TRAIN.EMA_DECAY": Key(0.0, _rate, "Decay of a moving average of the weights; 0 keeps none."),
    "TRAIN.AUTO_RESUME": Key(True, _switch, "Go on from the newest checkpoint in the output folder."),
    "TRAIN.ALLOW_CHANGES": Key(False, _switch, "Resume even if this config changes the run."),
    "TRAIN.MAX_SKIPPED_STEPS": Key(10, _whole(), "Steps in a row with a non-finite loss, each of which is skipped, that stop the run."),
    "TRAIN.SAVE_STEPS": Key(0, _whole(0), "Also checkpoint every so many steps; 0 never."),
    "TRAIN.KEEP_CHECKPOINTS": Key(3, _whole(0), "Epoch checkpoints kept, besides the best; 0 keeps all."),
    "TRAIN.LR_SCHEDULER.NAME": Key("cosine", _choice("cosine", "linear", "step", "multistep"), "The schedule after the warm-up."),
    "TRAIN.LR_SCHEDULER.DECAY_EPOCHS": Key(30.0, _positive, "`step`: epochs between decays."),
    "TRAIN.LR_SCHEDULER.DECAY_RATE": Key(0.1, _share, "`step`: factor of each decay."),
    "TRAIN.LR_SCHEDULER.MULTISTEPS": Key([], _several(_number()), "`multistep`: epochs of the decays."),
    "TRAIN.LR_SCHEDULER.GAMMA": Key(0.1, _share, "`multistep`: factor of each decay."),
    "TRAIN.LR_SCHEDULER.WARMUP_PREFIX": Key(None, _optional(_switch), "`cosine`: start the curve after the warm-up, not at step 0. None: true for `swin` and `swinv2`."),
    "TRAIN.OPTIMIZER.NAME": Key("adamw", _optimizer, "Any first-order optimiser of timm. `sgd` is Nesterov."),
    "TRAIN.OPTIMIZER.EPS": Key(1e-8, _positive, "Epsilon, where the optimiser has one."),
    "TRAIN.OPTIMIZER.BETAS": Key([0.9, 0.999], _several(_rate), "Betas, where the optimiser has them."),
    "TRAIN.OPTIMIZER.MOMENTUM": Key(0.9, _rate, "Momentum, where the optimiser has it."),

    "DISTILL.ENABLED": Key(False, _switch, "Follows from the next two keys: either turns distillation on."),
    "DISTILL.TEACHER": Key("", _path, "The teacher's config, relative to this file: its model, weights, input size and normalisation."),
    "DISTILL.TEACHER_LOGITS_PATH": Key("", _path, "The logit store's folder. Without it the teacher runs online."),
    "DISTILL.TEACHER_WEIGHTS": Key("", _path, "A checkpoint, in place of the weights that the teacher's config gives."),
    "DISTILL.SAVE_TEACHER_LOGITS": Key(False, _switch, "Turns `train` into `save-logits`."),
    "DISTILL.SKIP_EVAL": Key(False, _switch, "Do not first measure the teacher's validation accuracy."),
    "DISTILL.LOGITS_TOPK": Key(100, _whole(), "Classes saved for each view. A student uses the store's number."),
    "DISTILL.TEMPERATURE": Key(1.0, _positive, "Softens both distributions."),
    "DISTILL.HARD_LABEL_WEIGHT": Key(0.0, _share, "The labels' share of the loss."),
    "DISTILL.REUSE_EPOCHS": Key(False, _switch, "For an epoch that the store lacks, replay a stored one in a fresh order."),
    "DISTILL.CHECK_SAMPLES": Key(0, _whole(0), "Views an epoch that `check-logits` runs again; 0 for all."),
    "DISTILL.CHECK_TOLERANCE": Key(0.01, _positive, "The largest mean KL that `check-logits` accepts; 25 times as much for one view."),

    "TEXT.ENABLED": Key(False, _switch, "Train the model as an image tower against a text tower."),
    "TEXT.TOKENIZER": Key("openai/clip-vit-base-patch16", _path, "A hub id or a folder. Follows `TEXT.MODEL` unless it is set."),
    "TEXT.MODEL": Key("openai/clip-vit-base-patch16", _path, "The text tower: a hub id or a folder. Follows `TEXT.TOKENIZER` unless it is set."),
    "TEXT.TEMPLATES": Key(["this is a photo of <>."], _templates, "`<>` stands for the class's name. Training draws one; evaluation averages all."),
    "TEXT.MAX_LENGTH": Key(77, _whole(2, 8192), "Tokens that each text is padded or cut to."),
    "TEXT.EMBED_DIM": Key(512, _whole(), "Width of the shared embedding."),
    "TEXT.FROZEN": Key(False, _switch, "Train only the projection, not the text tower."),
    "TEXT.LR_SCALE": Key(0.1, _positive, "The text tower's rate over the rest's."),

    "TEST.CROP": Key(True, _switch, "Evaluate on the central 87.5%. If false, on the whole image, squashed for a fixed-size model."),
    "TEST.USE_EMA": Key(False, _switch, "Evaluate, predict, export or teach with the checkpoint's EMA weights."),
    "TEST.SEQUENTIAL": Key(False, _switch, "Does nothing: evaluation counts each image once on any number of ranks."),
    "TEST.SHUFFLE": Key(False, _switch, "Does nothing: order has no effect on evaluation."),
}
# fmt: on

_GROUPS = {name.rsplit(".", cut)[0] for name in KEYS for cut in range(1, name.count(".") + 1)}

_ALIASES = {"TRAIN.LAYER_DECAY": "TRAIN.LAYER_LR_DECAY"}
# Keys and model types that only a kind of model has which vitkiln cannot train.
_UNSUPPORTED = {
    "Swin-MoE": ("MODEL.SWIN_MOE", "TRAIN.MOE", "swin_moe"),
    "Swin-MLP": ("MODEL.SWIN_MLP", "swin_mlp"),
    "SimMIM": ("MODEL.SIMMIM", "DATA.MASK_PATCH_SIZE", "DATA.MASK_RATIO"),
}
# A checkpoint's config says where its own data lay. That must not carry over to another data path.
_DATA_PLACE = ("DATA.VAL_PATH", "DATA.VAL_HOLDOUT", "DATA.LAYOUT", "DATA.ZIP_MODE", "DATA.DEBUG", "DATA.DATASET")

# Attributes of parsed flags: those that give a key its value, and those that, if set, give it a fixed one.
_VALUE_FLAGS = {
    "batch_size": "DATA.BATCH_SIZE",
    "data_path": "DATA.DATA_PATH",
    "resume": "MODEL.RESUME",
    "accumulation_steps": "TRAIN.ACCUMULATION_STEPS",
    "output": "OUTPUT",
    "tag": "TAG",
    "optim": "TRAIN.OPTIMIZER.NAME",
    "pretrained": "MODEL.PRETRAINED",
    "samples": "DISTILL.CHECK_SAMPLES",
    "local_rank": "LOCAL_RANK",
    "cache_mode": "DATA.CACHE_MODE",
    "amp_opt_level": "AMP_OPT_LEVEL",
}
_SWITCH_FLAGS = {
    "use_checkpoint": ("TRAIN.USE_CHECKPOINT", True),
    "disable_amp": ("AMP_ENABLE", False),
    "eval": ("EVAL_MODE", True),
    "throughput": ("THROUGHPUT_MODE", True),
    "only_cpu": ("ONLY_CPU", True),
    "zip": ("DATA.ZIP_MODE", True),
    "allow_changes": ("TRAIN.ALLOW_CHANGES", True),
    "ema": ("TEST.USE_EMA", True),
    "use_sync_bn": ("TRAIN.SYNC_BN", True),
    "use_wandb": ("USE_WANDB", True),
    "fused_window_process": ("FUSED_WINDOW_PROCESS", True),
    "fused_layernorm": ("FUSED_LAYERNORM", True),
    "skip_eval": ("DISTILL.SKIP_EVAL", True),
}


class _Setting(NamedTuple):
    key: str
    value: Any
    origin: str


def load_config(path: str | Path, opts: Sequence[Any] | None = None) -> CfgNode:
    """The frozen config of a file, with `opts` (KEY, VALUE, KEY, VALUE, ...) on top."""
    file = _find(path)
    return _resolve(str(file), _read_file(file, (), []), _read_opts(opts or []))


def get_config(args: Namespace) -> CfgNode:
    """The frozen config of parsed flags. Flags win over `--opts`, which win over the file."""
    file = _find(args.cfg) if args.cfg else None
    return _resolve(str(file or "--opts"), _read_file(file, (), []) if file else [], _read_flags(args))


def get_stored_config(text: str, args: Namespace) -> CfgNode:
    """The same, with the config that the checkpoint `args.resume` holds in place of a file."""
    overrides = _read_flags(args)
    moved = any(setting.key == "DATA.DATA_PATH" for setting in overrides)
    stored = [
        setting for name, raw in _parse_yaml(text, args.resume).items() for setting in _convert(name, raw, args.resume)
    ]
    stored = [setting for setting in _unjoin_output(stored) if not (moved and setting.key in _DATA_PLACE)]
    # A file from someone else must not choose code to run, and leave to change a run is given anew each time.
    stored = [setting for setting in stored if setting.key not in ("DATA.FACTORY", "TRAIN.ALLOW_CHANGES")]
    return _resolve(args.resume, stored, overrides)


def output_root(config: CfgNode) -> str:
    """`OUTPUT` as it was given, without the model's name and the tag."""
    return _root_of(config.OUTPUT, config.MODEL.NAME, config.TAG)


def _root_of(output: str, name: str, tag: str) -> str:
    parts, run = Path(output).parts, Path(name, tag).parts
    return str(Path(*parts[: -len(run)])) if run and parts[-len(run) :] == run else output


def _unjoin_output(settings: list[_Setting]) -> list[_Setting]:
    """A resolved config's `OUTPUT` already ends in its name and tag, which must not be added twice."""
    given = {setting.key: setting.value for setting in settings}
    name, tag = given.get("MODEL.NAME", ""), given.get("TAG", "")
    return [
        each._replace(value=_root_of(each.value, name, tag)) if each.key == "OUTPUT" and name else each
        for each in settings
    ]


def _read_flags(args: Namespace) -> list[_Setting]:
    settings = _read_opts(getattr(args, "opts", None) or [])
    flags = [(flag, key, getattr(args, flag, None)) for flag, key in _VALUE_FLAGS.items()]
    flags += [(flag, key, value) for flag, (key, value) in _SWITCH_FLAGS.items() if getattr(args, flag, False)]
    for flag, key, value in flags:
        if value not in (None, ""):
            settings += _convert(key, str(value), "--" + flag.replace("_", "-"))
    return settings


def _resolve(file: str, settings: list[_Setting], overrides: list[_Setting]) -> CfgNode:
    given = {setting.key: setting.value for setting in settings + overrides}
    if given.get("DEMO") and not (given.get("DATA.DATA_PATH") or given.get("DATA.FACTORY")):
        log.warning("No data path was given: merging the DEMO overlay %s. Pass --data-path to train.", given["DEMO"])
        settings += _read_file(Path(given["DEMO"]), (), [])
    values = {name: key.default for name, key in KEYS.items()}
    origins: dict[str, str] = {}
    for key, value, origin in settings + overrides:
        values[key] = {**values[key], **value} if isinstance(value, dict) else value
        origins[key] = origin
        if KEYS[key].meaning.startswith("Does nothing") and (value != KEYS[key].default or origin.startswith("--")):
            log.warning("%s: %s is accepted, and does nothing here.", origin, key)
    values["DEMO"] = ""  # Spent: the resolved config must load as itself.
    _derive(values, origins)
    for keys, problem in _conflicts(values):
        shown = " and ".join(f"{key} = {values[key]} ({origins.get(key, 'the default')})" for key in keys)
        raise ConfigError(f"{file}: {shown}: {problem}")

    tree: dict[str, Any] = {}
    for key, value in values.items():
        *groups, leaf = key.split(".")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
        node[leaf] = value
    config = CfgNode(tree)
    config.freeze()
    return config


def _derive(values: dict[str, Any], origins: dict[str, str]) -> None:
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


def _conflicts(values: dict[str, Any]) -> Iterator[tuple[list[str], str]]:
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


def _find(name: str | Path) -> Path:
    path = Path(name).expanduser()
    for candidate in (path, SHIPPED / path, SHIPPED.parent / path):
        if candidate.is_file():
            return candidate
    shipped = ", ".join(
        sorted(str(file.relative_to(SHIPPED)) for file in SHIPPED.rglob("*.yaml") if file.parent.name != "base")
    )
    raise ConfigError(f"{path}: no such config file. Shipped configs: {shipped}")


def _read_file(path: Path, children: tuple[Path, ...], opened: list[Path]) -> list[_Setting]:
    """The settings of a file's parents, then its own."""
    if path.resolve() in [child.resolve() for child in children]:
        raise ConfigError(f"{children[-1]}: BASE forms a cycle: {' -> '.join(map(str, (*children, path)))}")
    opened.append(path)
    if len(opened) > MAX_FILES:
        raise ConfigError(f"{opened[0]}: BASE draws in more than {MAX_FILES} files")
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path}: a config file may hold at most {MAX_FILE_BYTES} bytes")
        tree = _parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        where = f"{children[-1]}: BASE: " if children else ""
        raise ConfigError(f"{where}cannot read {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise ConfigError(f"{path}: expected lines of `KEY: value`")

    inherited: list[_Setting] = []
    own: dict[str, _Setting] = {}
    for name, raw in tree.items():
        if name.upper() == "BASE":
            for parent in raw if isinstance(raw, list) else [raw]:
                if not isinstance(parent, str):
                    raise ConfigError(f"{path}: BASE must be a file name or a list of file names")
                if not _is_none(parent):
                    inherited += _read_file(_beside(path, parent), (*children, path), opened)
            continue
        for key, value, origin in _convert(name, raw, str(path)):
            if key in own and not (isinstance(value, dict) and not value.keys() & own[key].value.keys()):
                raise ConfigError(f"{path}: duplicate key {key}")
            if key in own:
                value = own[key].value | value
            if key in ("DEMO", "DISTILL.TEACHER") and value:
                value = str(_beside(path, value).resolve())
            own[key] = _Setting(key, value, origin)
    return inherited + _unjoin_output(list(own.values()))


def _beside(file: Path, name: str) -> Path:
    """A file that a config names: relative to that config, or else a shipped one."""
    path = file.parent / Path(name).expanduser()
    return SHIPPED / name if not path.exists() and (SHIPPED / name).is_file() else path


def _parse_yaml(source: str | bytes, origin: str) -> Any:
    """YAML as dicts, lists and untouched text. Unlike PyYAML's loaders, this refuses a repeated key."""
    budget = iter(range(MAX_VALUES))  # Aliases can make a short file expand without bound.

    def build(node: yaml.Node, trail: tuple[str, ...]) -> Any:
        if len(trail) > MAX_NESTING or next(budget, None) is None:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return node.value
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*trail, "[]")) for item in node.value]
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            name = str(key.value)
            if name in mapping:
                raise ConfigError(f"{origin}, line {key.start_mark.line + 1}: duplicate key {'.'.join((*trail, name))}")
            mapping[name] = build(value, (*trail, name))
        return mapping

    try:
        root = yaml.compose(source, yaml.SafeLoader)
        return root and build(root, ())
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin}: not valid YAML: {error}") from None
    except RecursionError:
        raise ConfigError(f"{origin}: more than {MAX_NESTING} levels of nesting or {MAX_VALUES} values") from None


def _read_opts(opts: Sequence[Any]) -> list[_Setting]:
    def as_text(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: as_text(item) for name, item in value.items()}
        return [as_text(item) for item in value] if isinstance(value, list | tuple) else str(value)

    settings: list[_Setting] = []
    words = iter(opts)
    for word in words:
        name, equals, raw = str(word).partition("=")
        try:
            settings += _convert(name, raw if equals else as_text(next(words)), "--opts")
        except StopIteration:
            raise ConfigError(f"--opts: {name} has no value. Give KEY VALUE pairs, and quote a list") from None
    return settings


def _convert(name: str, raw: Any, origin: str) -> list[_Setting]:
    """The typed settings in one entry, which may be a whole group."""
    key = _ALIASES.get(name.strip().upper(), name.strip().upper())
    for family, signs in _UNSUPPORTED.items():
        if f"{key}.".startswith(tuple(f"{sign}." for sign in signs)) or (key == "MODEL.TYPE" and raw in signs):
            raise ConfigError(f"{origin}: {key} belongs to {family}, which vitkiln does not train")
    if key.startswith("MODEL.TIMM.ARGS."):
        key, raw = "MODEL.TIMM.ARGS", {name.strip().split(".", 3)[3]: raw}
    if key in _GROUPS:
        if not isinstance(raw, dict) and not _is_none(raw):
            raise ConfigError(f"{origin}: {key} is a group of keys, not a value")
        entries = raw.items() if isinstance(raw, dict) else ()
        return [setting for leaf, item in entries for setting in _convert(f"{key}.{leaf}", item, origin)]
    if key not in KEYS:
        known = [*KEYS, *sorted(_GROUPS)]
        misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
        nearest = difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]
        raise ConfigError(f"{origin}: unknown key {key}. Did you mean {nearest}?")
    try:
        return [_Setting(key, KEYS[key].kind(raw), origin)]
    except ValueError as expected:
        raise ConfigError(f"{origin}: {key} is {raw!r}, but must be {expected}") from None
