"""Every config key with its default, and `merge`, which decides each key's value.

A key is declared as `key(name, default, validator, facts, help=...)`. The facts say what a checkpoint, a resumed run,
another machine and a teacher may do with it: see `Fact` in utils/config/schema.py. The rules between keys are in
utils/config/rules.py.
"""

import functools
import logging
import operator
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yacs.config import CfgNode

from vitkiln.utils.config.files import find_config_file, read_config_files, read_flags, read_opts
from vitkiln.utils.config.rules import conflicts, fill_dependent_defaults
from vitkiln.utils.config.schema import Fact, Layer, Schema, Setting, Values, nest
from vitkiln.utils.config.validators import (
    AUTO,
    MODEL_BY_NAME,
    augment_policy,
    auto_or,
    below_one,
    boolean,
    choice,
    class_weights,
    code_reference,
    colour,
    configs,
    focusing_exponent,
    integer,
    interval,
    list_of,
    loss_name,
    mapping,
    name_pattern,
    name_patterns,
    number,
    one_or_more,
    optimizer_name,
    optional,
    path,
    paths,
    per_channel,
    positive,
    probability,
    prompt_templates,
    regular_expression,
    seed,
    text,
)
from vitkiln.utils.errors import ConfigError
from vitkiln.utils.machine import workers_per_rank

__all__ = ["ConfigError", "get_config", "load_config"]

log = logging.getLogger("vitkiln")


SCHEMA = Schema()
key = SCHEMA.add
SAFE, SAFE_FOR_SAME_DATA = Fact.SAFE, Fact.SAFE_FOR_SAME_DATA
MAY_CHANGE, NEVER_CHANGES = Fact.MAY_CHANGE, Fact.NEVER_CHANGES
PER_MACHINE, TEACHER_INHERITS, SCORED = Fact.PER_MACHINE, Fact.TEACHER_INHERITS, Fact.SCORED

# fmt: off
# ----------------------------------------------------------------------------------------------------------------------
# The run
# ----------------------------------------------------------------------------------------------------------------------
key("DEMO", "", path,
    help="A config file, relative to this one, that is merged on top when no data path is given.")
key("OUTPUT", "output", path, MAY_CHANGE | PER_MACHINE, flag="output",
    help="A run writes to `<OUTPUT>/<MODEL.NAME>/<TAG>/`. As in Swin, a loaded config holds that whole path.")
key("TAG", "default", text, MAY_CHANGE, flag="tag",
    help="Names the run's folder, to tell runs of one model apart.")
key("SEED", 0, seed, SAFE, help="Seeds the model: initial weights, dropout and drop path.")
key("AMP_ENABLE", True, boolean, SAFE | MAY_CHANGE, flag="disable_amp", help="Mixed precision.")
key("AMP_DTYPE", "auto", choice("auto", "bfloat16", "float16"), SAFE | MAY_CHANGE,
    help="`auto`: bfloat16 if the GPU has it, else float16 with a loss scaler. On a CPU float32, or bfloat16 for "
         "the training steps where that is faster.")
key("COMPILE", False, auto_or(boolean), SAFE | MAY_CHANGE,
    help="Compile the model's blocks with `torch.compile`. `auto` does so for timm's models on CUDA.")
key("ONLY_CPU", False, boolean, SAFE | MAY_CHANGE | TEACHER_INHERITS, flag="only_cpu",
    help="Stay on the CPU even if there is an accelerator.")
key("SAVE_FREQ", 1, integer(), SAFE | MAY_CHANGE, help="Epochs between checkpoints. The last epoch is always saved.")
key("PRINT_FREQ", 10, integer(), SAFE | MAY_CHANGE, help="Steps between log lines.")
key("EVAL_MODE", False, boolean, flag="eval", help="Only evaluate.")
key("THROUGHPUT_MODE", False, boolean, flag="throughput", help="Only measure the model's inference speed.")
key("LOCAL_RANK", 0, integer(0), SAFE | MAY_CHANGE | PER_MACHINE, flag="local_rank",
    help="This process's rank on its machine, from torchrun's environment or `--local_rank`.")
key("DIST_TIMEOUT_MINUTES", 30.0, number(0, 10**5, above=True), SAFE | MAY_CHANGE,
    help="How long a rank waits for the others before the job fails. Waiting for another machine's index is exempt.")
key("USE_WANDB", False, boolean, MAY_CHANGE, flag="use_wandb", help="Also log to Weights & Biases.")
key("CUSTOM", {}, mapping, SAFE | SCORED,
    help="Settings for your own factories and task, which read them as `config.CUSTOM.name`. "
         "vitkiln only records them.")

# ----------------------------------------------------------------------------------------------------------------------
# Data
# ----------------------------------------------------------------------------------------------------------------------
key("DATA.DATA_PATH", "", path, SAFE | MAY_CHANGE | PER_MACHINE | TEACHER_INHERITS | SCORED, flag="data_path",
    help="The data set's folder.")
key("DATA.DATASET", "imagenet", choice("imagenet", "imagenet22k", "folder", "synthetic"),
    SAFE_FOR_SAME_DATA | MAY_CHANGE | SCORED,
    help="How the class list is chosen. `imagenet`: the standard indices if all classes are ImageNet-1k wnids. "
         "`imagenet22k`: also validate on ImageNet-1k. `folder`: always the classes found. `synthetic`: use the "
         "demo's generated set.")
key("DATA.LAYOUT", "auto", choice("auto", "folder", "tar", "zip", "ilsvrc", "kaggle", "webdataset", "list", "packed"),
    SAFE_FOR_SAME_DATA | MAY_CHANGE | PER_MACHINE | SCORED,
    help="Which layout to read if several fit.")
key("DATA.ZIP_MODE", False, boolean, SAFE_FOR_SAME_DATA | MAY_CHANGE | PER_MACHINE | SCORED, flag="zip",
    help="The same as `LAYOUT: zip`.")
key("DATA.FNAME_FORMAT", "{}.jpeg", name_pattern, SAFE | MAY_CHANGE,
    help="In TinyViT's 22k layout, the file name inside a zip. `{}` stands for the name in the list.")
key("DATA.VAL_PATH", "", path, SAFE_FOR_SAME_DATA | MAY_CHANGE | PER_MACHINE | SCORED,
    help="Take the validation split from this path, which is another data set or the split itself.")
key("DATA.VAL_HOLDOUT", 0.0, below_one, SAFE_FOR_SAME_DATA | SCORED,
    help="Validate on about this share of the training images, and do not train on them.")
key("DATA.HOLDOUT_SEED", 0, seed, SAFE | SCORED,
    help="Seeds the choice of held-out images, which therefore stays the same when `DATA.SEED` changes.")
key("DATA.FOLDS", 0, integer(0, 1000), SAFE_FOR_SAME_DATA | SCORED,
    help="Cross-validation: divide the training images into this many folds, and validate on one; 0 for none.")
key("DATA.FOLD", 0, integer(0, 999), SAFE_FOR_SAME_DATA | SCORED,
    help="The fold to validate on, counted from 0.")
key("DATA.ALLOW_OVERLAP", None, optional(boolean), SAFE_FOR_SAME_DATA | MAY_CHANGE | SCORED,
    help="Train on and score the splits as they are given, with their copies and with what was trained on before. "
         "None: only on ImageNet itself. False also reads every image of a large data set to find its copies.")
key("DATA.GROUP_PATTERN", "", regular_expression, SAFE_FOR_SAME_DATA | MAY_CHANGE | SCORED,
    help="Sought in each image's path below the data path. Images for which its first group is the same stay on one "
         "side of a holdout or fold.")
key("DATA.UNLABELLED", None, optional(boolean),
    SAFE_FOR_SAME_DATA | MAY_CHANGE | SCORED,
    help="Train on every image under the data path, whatever its folder is called. None: when distilling without "
         "hard labels, if the data has no labels or no validation split.")
key("DATA.UNLABELLED_PATH", "", path, SAFE_FOR_SAME_DATA | MAY_CHANGE | PER_MACHINE,
    help="A folder or archive of further training images, which only the teacher labels. Copies of the labelled "
         "images, those of validation too, are left out.")
key("DATA.CORRECTIONS", "", path, SAFE_FOR_SAME_DATA | SCORED,
    help="A CSV of `name` and `label`, whose labels win over the data's. An empty label leaves the image out.")
key("DATA.MULTI_LABEL", False, boolean, SAFE | SCORED,
    help="An image has any number of labels, or none. `MODEL.LABEL_SMOOTHING` is then 0 unless you set it.")
key("DATA.REGRESSION", None, optional(boolean), SAFE | SCORED,
    help="The labels are numbers to predict. Only the augmentation that you set is then used. False also accepts "
         "classes that look like measurements.")
key("DATA.SAMPLING", "uniform", choice("uniform", "balanced", "sqrt"), SAFE, view="always",
    help="Each image once an epoch (`uniform`), each class equally often (`balanced`), or by the root of its size.")
key("DATA.DEBUG", False, boolean, SAFE_FOR_SAME_DATA | SCORED, help="Use at most 2,048 images of each split.")
key("DATA.APPLY_EXIF", "auto", auto_or(boolean), SAFE | SCORED, view="always",
    help="Turn photos upright by their EXIF orientation. `auto`: all but those of ImageNet itself, as in its published "
         "figures.")
key("DATA.BACKGROUND", "auto", auto_or(optional(colour)), SAFE | SCORED, view="always",
    help="The colour behind transparent pixels, such as `white`. `auto`: one on which the images show. None drops the "
         "alpha channel.")
key("DATA.WHITE_LEVEL", "auto", auto_or(optional(positive)), SAFE | SCORED, view="always",
    help="The value that means white in images of more than 8 bits, such as 4095 for 12-bit data. `auto`: by the bits "
         "that the images use. None: 65535, a PGM file's own maximum, or 1 for floats.")
key("DATA.MAX_BAD_IMAGES", 0, integer(0), SAFE | MAY_CHANGE | TEACHER_INHERITS,
    help="How many unreadable training images to tolerate. They are listed and get no weight; one more stops the "
         "run.")
key("DATA.BATCH_SIZE", 128, integer(1, 10**6), SAFE | MAY_CHANGE | TEACHER_INHERITS, flag="batch_size",
    help="Images per process in one forward pass; for NaFlex, at the longest sequence length.")
key("DATA.SEED", 0, seed, SAFE, view="always", help="Seeds the order of images and their augmentation.")
key("DATA.IMG_SIZE", 224, integer(1, 8192), SAFE | SCORED,
    help="Side of a fixed-size input. At 32 or less, training pads by 4 and crops, and evaluation does not crop.")
key("DATA.IN_CHANS", 3, choice(1, 3), SAFE, help="3 for colour, 1 for grey.")
key("DATA.IMG_DTYPE", "float32", choice("float32", "bfloat16", "float16"), SAFE | MAY_CHANGE | TEACHER_INHERITS,
    help="Type of the normalised batch.")
key("DATA.INTERPOLATION", "bicubic", choice("bicubic", "bilinear", "lanczos", "hamming", "random"), SAFE | SCORED,
    help="Resize filter. `random` draws bilinear or bicubic, and evaluates with bilinear.")
key("DATA.MEAN_AND_STD_TYPE", "default", choice("default", "inception", "clip"), SAFE | SCORED,
    help="Normalisation; `default` is ImageNet's. Unless you set it, it follows the weights.")
key("DATA.MEAN", None, optional(per_channel(number(0, 1))), SAFE | SCORED,
    help="The mean of each channel, on a scale of 0 to 1. None: that of `MEAN_AND_STD_TYPE`.")
key("DATA.STD", None, optional(per_channel(number(0, 1, above=True))), SAFE | SCORED,
    help="The standard deviation of each channel, on a scale of 0 to 1. None: that of `MEAN_AND_STD_TYPE`.")
key("DATA.NUM_WORKERS", 8, auto_or(integer(0, 1024)), SAFE | MAY_CHANGE | PER_MACHINE | TEACHER_INHERITS,
    help="Loader processes per rank, capped at the number of cores. `auto` shares the cores among a machine's ranks. "
         "0 loads in the main process.")
key("DATA.REMOTE_CACHE_GB", None, optional(number()), MAY_CHANGE | PER_MACHINE,
    help="The most disk that this machine's copies of remote data and stores may take; 0 for none. By default, half "
         "of what would be free without them. It does not bound the shards of `hf://`.")
key("DATA.DECODED_CACHE", 0, integer(0, 8192), SAFE,
    help="Decode the training images once, at this short side, into the cache. 320 suits 224 pixels; 0 turns it off.")
key("DATA.RENDER", "auto", choice("auto", "workers", "device"), SAFE | MAY_CHANGE | PER_MACHINE | TEACHER_INHERITS,
    help="Who resizes and augments the images. `auto` takes the device on an accelerator, if it passes a comparison.")
key("DATA.START_METHOD", "default", choice("default", "fork", "spawn", "forkserver"),
    SAFE | MAY_CHANGE | PER_MACHINE | TEACHER_INHERITS,
    help="How loader processes start.")
key("DATA.PIN_MEMORY", True, boolean, SAFE | MAY_CHANGE | PER_MACHINE | TEACHER_INHERITS,
    help="Page-lock batches for an asynchronous copy to the accelerator.")
key("DATA.ASPECT_BUCKETS", [], list_of(number(0.01, 100)), SAFE | SCORED,
    help="Aspect ratios (width over height). If given, each batch is a rectangle with one of them. For convolutional "
         "models.")
key("DATA.FACTORY", "", code_reference, MAY_CHANGE | TEACHER_INHERITS | SCORED,
    help="`module:function` that takes the config and returns your own `(train, val)`, in place of a path.")

TABLE_KEY = SAFE_FOR_SAME_DATA | MAY_CHANGE | SCORED
key("DATA.TRAIN_FOLDERS", [], paths, TABLE_KEY,
    help="Folders of classes, relative to the data path, that together are the training split.")
key("DATA.COMPACT_LABELS", False, boolean, TABLE_KEY,
    help="Give the head only the class numbers that occur, and not all from 0 to the largest.")
key("DATA.ALLOW", [], list_of(choice("similar_labels", "odd_labels", "tag_lists", "numbered_classes", "unknown_splits",
                                     "partial_train", "partial_val", "partial_test")), TABLE_KEY,
    help="Names of checks on the data that are only to warn, and not to stop the run. Each error gives its name.")
key("DATA.TABLE.TRAIN", "", path, TABLE_KEY, help="The training split's label table, relative to the data path.")
key("DATA.TABLE.VAL", "", path, TABLE_KEY, help="The validation split's. Empty: found, or taken by `SPLIT_COLUMN`.")
key("DATA.TABLE.TEST", "", path, TABLE_KEY, help="The test split's, for `--eval --split test` and `pack`.")
key("DATA.TABLE.IMAGES", [], paths, TABLE_KEY,
    help="The folder that the table's paths start from, relative to the data path, or several.")
key("DATA.TABLE.PATH_COLUMN", "", text, TABLE_KEY, help="The images' column: its title, or its number from 1.")
key("DATA.TABLE.LABEL_COLUMN", "", text, TABLE_KEY,
    help="The labels' column, or their field in a shard's `.json`. `folder`: each image's folder. Several titles with "
         "commas between them: one-hot columns, or the numbers to predict.")
key("DATA.TABLE.SPLIT_COLUMN", "", text, TABLE_KEY,
    help="The column that gives each row's split, `folder` for the folders in its path, or `none`.")
key("DATA.TABLE.TRAIN_VALUES", ["train", "training"], list_of(text), TABLE_KEY, help="Its values that mean training.")
key("DATA.TABLE.VAL_VALUES", ["val", "validation", "valid"], list_of(text), TABLE_KEY,
    help="Its values that mean validation.")
key("DATA.TABLE.TEST_VALUES", ["test", "testing"], list_of(text), TABLE_KEY, help="Its values that mean test.")
key("DATA.TABLE.GROUP_COLUMN", "", text, TABLE_KEY,
    help="A column, such as a patient's id, whose images stay on one side of a holdout or fold. Empty: one that "
         "plainly holds groups. `none`: the images are independent.")
key("DATA.TABLE.TAG_SEPARATOR", "", text, TABLE_KEY,
    help="What separates several labels in one cell: a character, `space` or `none`. Empty: found from the labels.")
key("DATA.TABLE.UNCERTAIN", None, optional(choice("negative", "positive", "ignore")), TABLE_KEY,
    help="What `n/a` among flags means, or -1 beside 0 or blanks, as in CheXpert. `ignore` leaves it out of the loss "
         "and scores, and leaves out images with tied votes.")
key("DATA.TABLE.MIN_SCORE", None, optional(positive), TABLE_KEY,
    help="The least count of votes, probability or confidence at which an image has a label.")
key("DATA.TABLE.SCORE_COLUMN", "", text, TABLE_KEY,
    help="The column that says whether a row's label is present, or `none`. Empty: one titled `confidence` or "
         "`present`.")
key("DATA.TABLE.JOIN", "", path, TABLE_KEY,
    help="A second table, whose other columns are added to the rows that have the same first cell.")
key("DATA.TABLE.CLASS_NAMES", "", path, TABLE_KEY,
    help="A file that names numbered classes: a name on each line, with its number or else counted from 0.")

key("DATA.STREAM.SAMPLES", 0, integer(0, 10**8), SAFE,
    help="How many samples of a stream make an epoch, counted over all ranks.")
key("DATA.STREAM.SHUFFLE_BUFFER", 1000, integer(0, 10**8), SAFE,
    help="Items that each reader of a stream holds to shuffle.")
key("DATA.STREAM.SHARDS_ITSELF", None, optional(boolean), SAFE,
    help="Whether an iterable splits itself by rank and worker. Required if several processes read it.")

key("DATA.NAFLEX.ENABLED", False, boolean, SAFE | SCORED, help="Batches of patches that keep each image's aspect.")
key("DATA.NAFLEX.TRAIN_SEQ_LENS", [128, 256, 576, 784, 1024], list_of(integer(1, 65536)), SAFE,
    help="Each training step draws one of these sequence lengths.")
key("DATA.NAFLEX.EVAL_SEQ_LEN", 576, integer(1, 65536), SAFE | MAY_CHANGE | SCORED,
    help="Sequence length in evaluation.")
key("DATA.NAFLEX.FILL", False, boolean, SAFE,
    help="Training images cover the whole sequence and lose the few patches over, so that attention needs no mask.")
key("DATA.NAFLEX.TOKEN_DROP", 0.0, below_one, SAFE,
    help="The share of each training image's sequence length to drop at random, as in NaViT.")
key("DATA.NAFLEX.PATCH_SIZE", 16, integer(1, 256), SAFE, help="Patch side in pixels. Must equal the model's.")
key("DATA.NAFLEX.PATCH_SIZE_CHOICES", [], list_of(integer(1, 256)), SAFE,
    help="If given, each training step draws its patch size from these.")
key("DATA.NAFLEX.PATCH_SIZE_PROBS", [], list_of(number()), SAFE,
    help="The weight of each of `PATCH_SIZE_CHOICES`; equal if empty.")

# ----------------------------------------------------------------------------------------------------------------------
# Augmentation
# ----------------------------------------------------------------------------------------------------------------------
key("AUG.NO_AUG", False, boolean, SAFE, view="always",
    help="Turns off all of `AUG`: train on the centre square or, with NaFlex or `CROP_FOLLOWS_ASPECT`, on the whole "
         "image.")
key("AUG.SCALE", [0.08, 1.0], interval(number(0, 1, above=True)), SAFE, view="random crop",
    help="Range of the crop's share of the image's area.")
key("AUG.RATIO", [3 / 4, 4 / 3], interval(positive), SAFE, view="random crop",
    help="Range of the crop's width over height.")
key("AUG.CROP_FOLLOWS_ASPECT", False, boolean, SAFE, view="random crop",
    help="Make `RATIO` relative to the image's own aspect ratio. Unless you set a crop, true for wide or tall images.")
key("AUG.REPEATS", 1, integer(1, 64), SAFE, view="repeats",
    help="Augmented views drawn from one decode of an image. An epoch keeps its length, so it shows fewer images.")
key("AUG.HFLIP", 0.5, probability, SAFE, view="augmentation",
    help="Probability of a horizontal flip. Unless you set it, 0 for regression and for mirrored classes.")
key("AUG.VFLIP", 0.0, probability, SAFE, view="augmentation", help="Probability of a vertical flip.")
key("AUG.AUTO_AUGMENT", "rand-m9-mstd0.5-inc1", augment_policy, SAFE, view="augmentation",
    help="timm's RandAugment string, an AutoAugment policy (`v0`, `original`, `3a`) or `none`.")
key("AUG.COLOR_JITTER", 0.4, number(), SAFE, view="jitter",
    help="Jitter of brightness, contrast and saturation. As in timm, skipped under `AUTO_AUGMENT` other than `3a`.")
key("AUG.COLOR_JITTER_PROB", 1.0, probability, SAFE, view="jitter", help="Probability of colour jitter.")
key("AUG.GRAYSCALE_PROB", 0.0, probability, SAFE, view="augmentation", help="Probability of turning an image grey.")
key("AUG.GAUSSIAN_BLUR_PROB", 0.0, probability, SAFE, view="augmentation",
    help="Probability of a blur of 0.1 to 2 pixels at `IMG_SIZE`.")
key("AUG.REPROB", 0.25, probability, SAFE, view="augmentation", help="Probability of random erasing.")
key("AUG.REMODE", "pixel", choice("pixel", "const", "rand"), SAFE, view="erasing",
    help="Erase with noise, the mean colour or one random colour.")
key("AUG.RECOUNT", 1, integer(1, 100), SAFE, view="erasing", help="The largest number of boxes erased in an image.")
key("AUG.REUNIT", "region", choice("region", "patch"), SAFE, help="Erase boxes, or single NaFlex patches.")
key("AUG.MIXUP", 0.8, number(), SAFE, view="mixing", help="Mixup's alpha; 0 turns it off.")
key("AUG.CUTMIX", 1.0, number(), SAFE, view="mixing", help="CutMix's alpha; 0 turns it off.")
key("AUG.CUTMIX_MINMAX", None, optional(interval(probability)), SAFE, view="mixing",
    help="Range of the CutMix box's sides, in place of alpha. Turns CutMix on.")
key("AUG.MIXUP_PROB", 1.0, probability, SAFE, view="mixing", help="Probability of mixing.")
key("AUG.MIXUP_SWITCH_PROB", 0.5, probability, SAFE, view="mixing", help="Probability of CutMix when both are on.")
key("AUG.MIXUP_MODE", "batch", choice("batch", "pair", "pair2", "elem"), SAFE, view="mixing",
    help="Draw the mixing once per step (`batch`), per pair or per image (`elem`). `pair2` equals `pair`. With a "
         "logit store, `batch` becomes `pair`.")

# ----------------------------------------------------------------------------------------------------------------------
# Model
# ----------------------------------------------------------------------------------------------------------------------
key("MODEL.TYPE", "tiny_vit",
    choice("naflexvit", "tiny_vit", "swin", "swinv2", "clip_vit_large14_224", "timm", "transformers"), SAFE,
    help="Which kind of model to build, unless `MODEL.FACTORY` is set.")
key("MODEL.FACTORY", "", code_reference,
    help="`module:function` that takes the config and returns your own `nn.Module`, which maps samples to logits.")
key("MODEL.NAME", "", text, MAY_CHANGE,
    help="Names the output folder. If empty, it is the factory's name, the library's or the model's type.")
key("MODEL.PRETRAINED", "", path, MAY_CHANGE | PER_MACHINE, flag="pretrained",
    help="Weights to start from: a run's folder, a checkpoint, a safetensors file, an export or a model's name.")
key("MODEL.RESUME", "", path, MAY_CHANGE | PER_MACHINE, flag="resume",
    help="A run's folder or a checkpoint to resume from or, for evaluation, any weights that `MODEL.PRETRAINED` takes.")
key("MODEL.CLASS_LIST", "", path, MAY_CHANGE | PER_MACHINE,
    help="A file with the classes of weights that name none, in the order of their head: one per line, or JSON.")
key("MODEL.CLASS_ORDER_22K", None, optional(choice("imagenet-22k", "imagenet-21k-goog")), SAFE,
    help="The class order of a head with 21,841 outputs whose file names no classes. None: `imagenet-21k-goog` for "
         "Swin models, else `imagenet-22k`.")
key("MODEL.NUM_CLASSES", 1000, integer(), SAFE,
    help="Outputs of the head. `build_loader` sets it to the number of classes in the data.")
key("MODEL.HEAD_INIT", "random", choice("random", "zeros", "probe", "auto"), SAFE,
    help="How a head starts that knows none of the data's classes: as its library makes it, from zeros, or fitted as "
         "by `probe`. `auto`: zeros for a model with batch norm, else fitted where that is possible.")
key("MODEL.DROP_RATE", 0.0, below_one, SAFE,
    help="Dropout, as timm's model applies it. A `MODEL.FACTORY` must apply it itself.")
key("MODEL.DROP_PATH_RATE", 0.1, below_one, SAFE, help="Stochastic depth. A `MODEL.FACTORY` must apply it itself.")
key("MODEL.DROP_PATH_UNIFORM", False, boolean, SAFE,
    help="Give every block of a ViT that rate, as DeiT III does. Otherwise it rises from 0 to the last block's.")
key("MODEL.LABEL_SMOOTHING", 0.1, below_one, SAFE, help="Label smoothing.")

key("MODEL.NAFLEXVIT.PATCH_SIZE", 16, integer(1, 256), SAFE, help="Patch side in pixels.")
key("MODEL.NAFLEXVIT.EMBED_DIM", 384, integer(), SAFE, help="Embedding width.")
key("MODEL.NAFLEXVIT.DEPTH", 12, integer(1, 1000), SAFE, help="Number of transformer blocks.")
key("MODEL.NAFLEXVIT.NUM_HEADS", 6, integer(), SAFE, help="Attention heads.")
key("MODEL.NAFLEXVIT.MLP_RATIO", 4.0, positive, SAFE,
    help="The MLP's hidden width, as a multiple of the embedding width.")
key("MODEL.NAFLEXVIT.LAYER_SCALE", None, optional(positive), SAFE, help="Initial layer scale, or none.")
key("MODEL.NAFLEXVIT.REG_TOKENS", 0, integer(0, 1000), SAFE, help="Register tokens.")
key("MODEL.NAFLEXVIT.GLOBAL_POOL", "avg", choice("avg", "map", "token"), SAFE,
    help="Average, attention pooling or a class token.")
key("MODEL.NAFLEXVIT.POS_GRID", [16, 16], list_of(integer(1, 1024), 2), SAFE,
    help="Size of the learned position table, which is resampled to each grid.")

key("MODEL.TINY_VIT.IN_CHANS", 3, choice(1, 3), SAFE, help="Another name for `DATA.IN_CHANS`.")
key("MODEL.TINY_VIT.EMBED_DIMS", [96, 192, 384, 576], list_of(integer()), SAFE, help="Width of each stage.")
key("MODEL.TINY_VIT.DEPTHS", [2, 2, 6, 2], list_of(integer(1, 1000)), SAFE, help="Blocks in each stage.")
key("MODEL.TINY_VIT.NUM_HEADS", [3, 6, 12, 18], list_of(integer()), SAFE,
    help="Heads in each stage; the first stage is convolutional and has none.")
key("MODEL.TINY_VIT.WINDOW_SIZES", [7, 7, 14, 7], list_of(integer(1, 128)), SAFE,
    help="Attention window of each stage.")
key("MODEL.TINY_VIT.MLP_RATIO", 4.0, positive, SAFE,
    help="The MLP's hidden width, as a multiple of the embedding width.")
key("MODEL.TINY_VIT.MBCONV_EXPAND_RATIO", 4.0, positive, SAFE, help="Expansion in the first stage.")
key("MODEL.TINY_VIT.LOCAL_CONV_SIZE", 3, integer(1, 31), SAFE, help="Kernel of the convolution in each block.")

for group in ("MODEL.SWIN", "MODEL.SWINV2"):
    key(f"{group}.PATCH_SIZE", 4, integer(1, 256), SAFE, help="Patch side in pixels.")
    key(f"{group}.IN_CHANS", 3, choice(1, 3), SAFE, help="Another name for `DATA.IN_CHANS`.")
    key(f"{group}.EMBED_DIM", 96, integer(), SAFE, help="Width of the first stage; each further one doubles it.")
    key(f"{group}.DEPTHS", [2, 2, 6, 2], list_of(integer(1, 1000)), SAFE, help="Blocks in each stage.")
    key(f"{group}.NUM_HEADS", [3, 6, 12, 24], list_of(integer()), SAFE, help="Heads in each stage.")
    key(f"{group}.WINDOW_SIZE", 7, integer(1, 128), SAFE, help="Attention window.")
    key(f"{group}.MLP_RATIO", 4.0, positive, SAFE, help="The MLP's hidden width, as a multiple of the embedding width.")
    key(f"{group}.QKV_BIAS", True, boolean, SAFE, help="Biases for queries, keys and values.")
    key(f"{group}.APE", False, boolean, SAFE, help="Only false: timm's model has no absolute positions.")
    key(f"{group}.PATCH_NORM", True, boolean, SAFE, help="Only true: timm's model always normalises its patches.")
key("MODEL.SWIN.QK_SCALE", None, optional(positive), SAFE, help="Only none: timm's model scales by the head's width.")
key("MODEL.SWINV2.PRETRAINED_WINDOW_SIZES", [0, 0, 0, 0], list_of(integer(0, 128)), SAFE,
    help="Each stage's window size in pre-training, or 0.")

key("MODEL.TIMM.NAME", "", text, SAFE, help="Any name that `timm.create_model` takes.")
key("MODEL.TIMM.PRETRAINED", False, boolean, MAY_CHANGE,
    help="Load timm's pretrained weights for `MODEL.TIMM.NAME`.")
key("MODEL.TIMM.ARGS", {}, mapping, SAFE | SCORED,
    help="Further arguments for `timm.create_model`, under any `MODEL.TYPE` but `transformers`.")

key("MODEL.TRANSFORMERS.NAME", "", path, SAFE,
    help="A Hugging Face image classifier or backbone: a hub id or a folder. Its own code is never run.")
key("MODEL.TRANSFORMERS.PRETRAINED", True, boolean, MAY_CHANGE,
    help="Load that model's weights. If false, only its architecture and preprocessing are taken.")

# ----------------------------------------------------------------------------------------------------------------------
# Training
# ----------------------------------------------------------------------------------------------------------------------
key("TRAIN.TASK", "", code_reference, SCORED,
    help="`module:function` that takes the config and returns your own `Task`: a loss and its metrics.")
key("TRAIN.LOSS", "auto", loss_name, SAFE,
    help="`cross_entropy`, `bce`, `focal` or `asymmetric`; for regression `mse`, `l1` or `huber`. `auto` is the first "
         "of each or, for multi-label data, `bce`.")
key("TRAIN.CLASS_WEIGHTS", None, optional(class_weights), SAFE,
    help="`balanced` or `sqrt` from the counts; a list in the classes' order; or `{name: weight}`, where the rest get "
         "1. For multi-label data they weigh the positive labels.")
key("TRAIN.BCE_TARGET_THRESHOLD", None, optional(below_one), SAFE,
    help="`bce`: a mixed target above this becomes 1, and any other 0.")
key("TRAIN.FOCAL_GAMMA", 2.0, focusing_exponent, SAFE, help="`focal`: the exponent.")
key("TRAIN.ASYMMETRIC_GAMMAS", [1.0, 4.0], list_of(focusing_exponent, 2), SAFE,
    help="`asymmetric`: the exponents for positive and for negative labels.")
key("TRAIN.ASYMMETRIC_CLIP", 0.05, below_one, SAFE,
    help="`asymmetric`, on multi-label data: a negative label with less than this probability costs nothing.")
key("TRAIN.FREEZE", [], name_patterns, SAFE,
    help="What not to train: `backbone` for all but the head, `first_half` for the first half of the layers, or names "
         "of modules and parameters, which may have `*`.")
key("TRAIN.FREEZE_EPOCHS", 0, integer(0), SAFE,
    help="Freeze only for this many first epochs; 0 for the whole run.")
key("TRAIN.PATIENCE", 0, integer(0), SAFE | MAY_CHANGE,
    help="Stop after this many epochs without a better score, counted after TRAIN.FREEZE_EPOCHS; 0 for never.")
key("TRAIN.START_EPOCH", 0, integer(0), SAFE | MAY_CHANGE, help="First epoch of a run that does not resume.")
key("TRAIN.EPOCHS", 300, integer(), SAFE,
    help="Number of epochs. They count from 0, so the run ends before the epoch of this number.")
key("TRAIN.WARMUP_EPOCHS", 20.0, number(), SAFE, help="Epochs of linear warm-up; may be a fraction.")
key("TRAIN.SIZE_SCHEDULE", [], list_of(number(0.05, 1)), SAFE,
    help="Factors on the input's side, each for an equal share of the run, such as `[0.5, 0.75, 1]`. NaFlex lengths "
         "scale by their squares.")
key("TRAIN.BASE_LR", 5e-4, number(), SAFE,
    help="Peak learning rate at a global batch of 512. This, `WARMUP_LR` and `MIN_LR` scale with the global batch.")
key("TRAIN.LR_SCALING", "linear", choice("linear", "sqrt"), SAFE,
    help="How the rates follow the global batch. `sqrt`, which suits Adam, gives the same rates as `linear` at a "
         "global batch of 32, and twice those at 128.")
key("TRAIN.LR_FOLLOWS_WEIGHTS", False, boolean, SAFE | NEVER_CHANGES,
    help="Multiply the rates by up to 5 for a model with batch norm whose convolutions have large weights. Adam's "
         "steps would otherwise hardly turn them.")
key("TRAIN.HEAD_LR_SCALE", 1.0, positive, SAFE | NEVER_CHANGES,
    help="Multiplies the learning rate of the model's head, which has furthest to go when it is new.")
key("TRAIN.WARMUP_LR", 5e-7, number(), SAFE, help="Learning rate at the start of the warm-up.")
key("TRAIN.MIN_LR", 5e-6, number(), SAFE, help="Learning rate at the end of a cosine or linear schedule.")
key("TRAIN.WEIGHT_DECAY", 0.05, number(), SAFE | NEVER_CHANGES,
    help="Weight decay. Biases, 1-D parameters and those that the model exempts get none.")
key("TRAIN.CLIP_GRAD", 5.0, optional(number()), SAFE, help="Largest gradient norm; 0 or none turns clipping off.")
key("TRAIN.ACCUMULATION_STEPS", 1, integer(0, 10**4), SAFE | MAY_CHANGE, flag="accumulation_steps",
    help="Forward passes per optimiser step; 0 means 1.")
key("TRAIN.USE_CHECKPOINT", False, boolean, SAFE | MAY_CHANGE, flag="use_checkpoint",
    help="Recompute activations to save memory.")
key("TRAIN.LAYER_LR_DECAY", 1.0, number(0, 1, above=True), SAFE | NEVER_CHANGES,
    help="Each block's learning rate is this times the next block's. Swin's name for it, `TRAIN.LAYER_DECAY`, works "
         "too.")
key("TRAIN.EVAL_BN_WHEN_TRAINING", False, boolean, SAFE, help="Freeze the statistics of batch norm.")
key("TRAIN.ADAPT_BN", False, boolean, SAFE,
    help="In frozen layers that will thaw, let batch norm's statistics follow your images from the start. Otherwise "
         "thawing changes the features that the head has learned on.")
key("TRAIN.SYNC_BN", False, boolean, SAFE, flag="use_sync_bn", help="Compute batch-norm statistics over all ranks.")
key("TRAIN.FIND_UNUSED_PARAMETERS", None, optional(boolean), SAFE | MAY_CHANGE,
    help="Let DDP cope with parameters that get no gradient, at some cost in speed. None: only with `MODEL.FACTORY`, "
         "`TRAIN.TASK` or a transformers model.")
key("TRAIN.EMA_DECAY", 0.0, below_one, SAFE, help="Decay of a moving average of the weights; 0 keeps none.")
key("TRAIN.AUTO_RESUME", True, boolean, SAFE | MAY_CHANGE,
    help="Resume from the newest checkpoint in the output folder.")
key("TRAIN.ALLOW_CHANGES", False, boolean, MAY_CHANGE, flag="allow_changes",
    help="Resume even if this config differs from the checkpoint's in what is learned. Never saved with the config.")
key("TRAIN.MAX_SKIPPED_STEPS", 10, integer(), SAFE | MAY_CHANGE,
    help="A step with a non-finite loss is skipped. This many in a row stop the run.")
key("TRAIN.SAVE_STEPS", 0, integer(0), SAFE | MAY_CHANGE,
    help="Also save a checkpoint every this many steps; 0 for never.")
key("TRAIN.SAVE_MINUTES", 0.0, number(), SAFE | MAY_CHANGE,
    help="Also save a checkpoint when the last is this many minutes old; 0 for never.")
key("TRAIN.KEEP_CHECKPOINTS", 3, integer(0), SAFE | MAY_CHANGE,
    help="Epoch checkpoints kept, besides the best; 0 keeps all.")

key("TRAIN.LR_SCHEDULER.NAME", "cosine", choice("cosine", "linear", "step", "multistep"), SAFE,
    help="The schedule after the warm-up.")
key("TRAIN.LR_SCHEDULER.DECAY_EPOCHS", 30.0, positive, SAFE, help="`step`: epochs between decays.")
key("TRAIN.LR_SCHEDULER.DECAY_RATE", 0.1, probability, SAFE, help="`step`: factor of each decay.")
key("TRAIN.LR_SCHEDULER.MULTISTEPS", [], list_of(number()), SAFE, help="`multistep`: epochs of the decays.")
key("TRAIN.LR_SCHEDULER.GAMMA", 0.1, probability, SAFE, help="`multistep`: factor of each decay.")
key("TRAIN.LR_SCHEDULER.WARMUP_PREFIX", None, optional(boolean), SAFE,
    help="`cosine`: start the curve after the warm-up, not at step 0. None: true for `swin` and `swinv2`.")

key("TRAIN.OPTIMIZER.NAME", "adamw", optimizer_name, SAFE | NEVER_CHANGES, flag="optim",
    help="Any first-order optimiser of timm. `sgd` is Nesterov.")
key("TRAIN.OPTIMIZER.EPS", 1e-8, positive, SAFE | NEVER_CHANGES, help="Epsilon, where the optimiser has one.")
key("TRAIN.OPTIMIZER.BETAS", [0.9, 0.999], list_of(below_one), SAFE | NEVER_CHANGES,
    help="Betas, where the optimiser has them.")
key("TRAIN.OPTIMIZER.MOMENTUM", 0.9, below_one, SAFE | NEVER_CHANGES, help="Momentum, where the optimiser has it.")

# ----------------------------------------------------------------------------------------------------------------------
# Distillation
# ----------------------------------------------------------------------------------------------------------------------
key("DISTILL.ENABLED", False, boolean, SAFE,
    help="Distil from a teacher. Setting `DISTILL.TEACHER` or `DISTILL.TEACHER_LOGITS_PATH` turns it on.")
key("DISTILL.TEACHER", "", configs, SAFE | MAY_CHANGE | PER_MACHINE,
    help="`timm:NAME`, `transformers:NAME`, or the teacher's run, checkpoint, export or config, relative to this "
         "file. A list is an ensemble.")
key("DISTILL.ENSEMBLE_WEIGHTS", [], list_of(positive), SAFE | MAY_CHANGE,
    help="The weight of each teacher's probabilities in their average; equal if empty.")
key("DISTILL.TARGET", "logits", one_or_more("logits", "embedding", "patches"), SAFE,
    help="What the student learns: the teacher's `logits`, its pooled `embedding`, its `patches`, or a list of those.")
key("DISTILL.LOSS_WEIGHTS", [], list_of(positive), SAFE,
    help="A weight for the loss of each output in `TARGET`, in that order; 1 each if empty.")
key("DISTILL.TEACHER_LOGITS_PATH", "", path, SAFE | MAY_CHANGE | PER_MACHINE,
    help="The logit store's folder. Without it the teacher runs online.")
key("DISTILL.TEACHER_WEIGHTS", "", path, SAFE | MAY_CHANGE | PER_MACHINE,
    help="A checkpoint to use in place of the weights that the teacher's config names.")
key("DISTILL.SAVE_TEACHER_LOGITS", False, boolean, help="Turns `train` into `save-logits`.")
key("DISTILL.SAVE_MISSING", False, boolean, MAY_CHANGE,
    help="Training first saves the epochs and images that the store lacks. Without `TEACHER_LOGITS_PATH`, the store "
         "is the folder `teacher` in the run's own.")
key("DISTILL.SKIP_EVAL", False, boolean, SAFE | MAY_CHANGE, flag="skip_eval",
    help="Do not measure the teacher's validation accuracy before starting.")
key("DISTILL.LOGITS_TOPK", 100, integer(), SAFE | MAY_CHANGE,
    help="How many classes `save-logits` stores per view. Training uses the store's own number.")
key("DISTILL.PATCH_TOKENS", 8, integer(1, 4096), SAFE | MAY_CHANGE,
    help="How many of each view's tokens `save-logits` stores. A token takes 2 bytes, and half a byte a component.")
key("DISTILL.PATCH_COMPONENTS", 256, integer(1, 4096), SAFE | MAY_CHANGE,
    help="How many principal components `save-logits` stores of each token.")
key("DISTILL.TEMPERATURE", 1.0, positive, SAFE, help="Softens the teacher's and the student's distributions.")
key("DISTILL.HARD_LABEL_WEIGHT", 0.0, probability, SAFE,
    help="The weight of the labels' loss; the teacher's terms get the rest.")
key("DISTILL.REUSE_EPOCHS", False, boolean, SAFE,
    help="For an epoch that the store lacks, replay a stored one in a fresh order.")
key("DISTILL.STORED_EPOCHS", 0, integer(0), SAFE | MAY_CHANGE,
    help="`save-logits` saves only this many of the run's first epochs; 0 for all. It turns `REUSE_EPOCHS` on.")
key("DISTILL.CHECK_SAMPLES", 0, integer(0), SAFE | MAY_CHANGE, flag="samples",
    help="How many views per epoch `check-logits` runs again; 0 for all.")
key("DISTILL.CHECK_TOLERANCE", 0.01, positive, SAFE | MAY_CHANGE,
    help="The largest mean KL divergence, or relative squared error of embeddings, that `check-logits` accepts. A "
         "single view may have 25 times as much.")

# ----------------------------------------------------------------------------------------------------------------------
# Image-text training
# ----------------------------------------------------------------------------------------------------------------------
key("TEXT.ENABLED", False, boolean, SAFE, help="Train the model as an image tower against a text tower.")
key("TEXT.TOKENIZER", "openai/clip-vit-base-patch16", path, SAFE | PER_MACHINE,
    help="A hub id or a folder. Follows `TEXT.MODEL` unless it is set.")
key("TEXT.MODEL", "openai/clip-vit-base-patch16", path, SAFE | PER_MACHINE,
    help="The text tower: a hub id or a folder. Follows `TEXT.TOKENIZER` unless it is set.")
key("TEXT.TEMPLATES", ["this is a photo of <>."], prompt_templates, SAFE | SCORED,
    help="`<>` stands for the class's name. Training draws one; evaluation averages all.")
key("TEXT.MAX_LENGTH", 77, integer(2, 8192), SAFE, help="Tokens that each text is padded or cut to.")
key("TEXT.EMBED_DIM", 512, integer(), SAFE, help="Width of the shared embedding.")
key("TEXT.FROZEN", False, boolean, SAFE | NEVER_CHANGES, help="Train only the projection, not the text tower.")
key("TEXT.LR_SCALE", 0.1, positive, SAFE | NEVER_CHANGES,
    help="The text tower's learning rate, as a multiple of that of the other parameters.")

# ----------------------------------------------------------------------------------------------------------------------
# Evaluation
# ----------------------------------------------------------------------------------------------------------------------
key("TEST.CROP", True, boolean, SAFE | MAY_CHANGE | SCORED,
    help="Evaluate on a central crop. If false, on the whole image, which is squashed for a fixed-size model. "
         "Unless you set a crop, false for wide or tall images.")
key("TEST.CROP_PCT", None, optional(number(0.05, 2)), SAFE | MAY_CHANGE | SCORED,
    help="The share of the resized image's side that the crop keeps. None: as the weights say, else 0.875.")
key("TEST.CROP_MODE", None, optional(choice("center", "squash", "border")), SAFE | MAY_CHANGE | SCORED,
    help="As in timm: resize the short side (`center`), both (`squash`) or the long side and pad (`border`). None: as "
         "the weights say, else `center`.")
key("TEST.CROP_BORDER", None, optional(integer(0, 8192)), SAFE | MAY_CHANGE | SCORED,
    help="Pixels to trim from each edge of the original image first. None: as the weights say, else 0.")
key("TEST.IMG_SIZE", None, optional(integer(1, 8192)), SAFE | MAY_CHANGE | SCORED,
    help="The input's side in evaluation. None: `DATA.IMG_SIZE` if you set that, else as the weights say.")
key("TEST.PRESENT_CLASSES_ONLY", False, boolean, SAFE | MAY_CHANGE | SCORED,
    help="Score among the classes that validation has, as is usual for ImageNet-R and -A.")
key("TEST.BEST_METRIC", "", text, SAFE | MAY_CHANGE,
    help="The figure of the `val` line that chooses `ckpt_best.pth`, such as `balanced_acc`. The highest wins, or the "
         "lowest of a loss. Empty: the task's own.")
key("TEST.FREQ", 1, integer(), SAFE | MAY_CHANGE,
    help="Epochs between evaluations. The last epoch is always evaluated.")
key("TEST.THRESHOLD", 0.5, probability, SAFE | MAY_CHANGE | SCORED, flag="threshold",
    help="Multi-label: the least probability at which a label is predicted, for F1 and `predict`.")
key("TEST.KNN_BANK", 5000, integer(2, 10**6), SAFE | MAY_CHANGE | SCORED,
    help="Features are scored by their nearest neighbours among at most this many other validation images.")
key("TEST.KNN_NEIGHBOURS", 10, integer(), SAFE | MAY_CHANGE | SCORED,
    help="How many neighbours vote.")
key("TEST.USE_EMA", False, boolean, SAFE | MAY_CHANGE | SCORED, flag="ema",
    help="Evaluate, predict, export, probe or teach with the checkpoint's EMA weights. Unless you set it, a run means "
         "its EMA if that set its best score.")

# ----------------------------------------------------------------------------------------------------------------------
# Keys that do nothing, so that configs which have them still load
# ----------------------------------------------------------------------------------------------------------------------
SCHEMA.ignore("AMP_OPT_LEVEL", "", text, flag="amp_opt_level", help="See `AMP_ENABLE`.")
SCHEMA.ignore("FUSED_WINDOW_PROCESS", False, boolean, flag="fused_window_process", help="timm chooses the kernels.")
SCHEMA.ignore("FUSED_LAYERNORM", False, boolean, flag="fused_layernorm", help="timm chooses the kernels.")
SCHEMA.ignore("DATA.CACHE_MODE", "part", choice("no", "full", "part"), flag="cache_mode",
    help="The operating system caches what is read.")
SCHEMA.ignore("DATA.READ_VERSION", None, optional(choice(1, 2, 3)), help="A run records its own split.")
SCHEMA.ignore("TEST.SEQUENTIAL", False, boolean, help="Evaluation counts each image once on any number of ranks.")
SCHEMA.ignore("TEST.SHUFFLE", False, boolean, help="Order has no effect on evaluation.")
# fmt: on

SCHEMA.aliases["TRAIN.LAYER_DECAY"] = "TRAIN.LAYER_LR_DECAY"
SCHEMA.refuse("Swin-MoE", "MODEL.SWIN_MOE", "TRAIN.MOE", "MODEL.TYPE=swin_moe")
SCHEMA.refuse("Swin-MLP", "MODEL.SWIN_MLP", "MODEL.TYPE=swin_mlp")
SCHEMA.refuse("SimMIM", "MODEL.SIMMIM", "DATA.MASK_PATCH_SIZE", "DATA.MASK_RATIO")
CODE_KEYS = [name for name, key in SCHEMA.keys.items() if key.validator is code_reference]  # None of them is SAFE.


# ----------------------------------------------------------------------------------------------------------------------
# Merging
# ----------------------------------------------------------------------------------------------------------------------
class Provenance(NamedTuple):
    """What a config was merged from. It lies beside the keys, so it is cloned with the config but never saved."""

    file: str
    settings: list[Setting]
    given: dict[str, Setting]  # The setting that won, for each key that has one.
    values: Values  # Before step 7 of `merge`, and before any assignment.

    def __deepcopy__(self, _: object) -> "Provenance":
        return self  # It never changes, so clones of a config share it.


def merge(file: str, settings: list[Setting], worked_out: Values) -> CfgNode:
    """Return the frozen config for these settings. This is the one place that decides which value a key gets."""
    given: dict[str, Setting] = {}

    def settings_from(layers: Layer) -> list[Setting]:
        return [setting for setting in settings if setting.layer in layers]

    # 1. The defaults.
    values = SCHEMA.defaults()

    # 2. Config files, each on top of its BASE files: the shipped recipe, the user's own, or one that a run saved.
    # 3. `--opts`, then flags, then what a program has assigned to the config.
    for layers in (Layer.RECIPE | Layer.FILE | Layer.SAVED, Layer.OPTS, Layer.FLAG, Layer.CODE):
        for setting in settings_from(layers):
            name, value = setting.key, setting.value
            values[name] = values[name] | value if isinstance(value, dict) else value
            given[name] = setting

    # 4. What a resumed run began with. It wins over the recipe and the defaults, which an upgrade may have changed.
    for setting in settings_from(Layer.RESUMED):
        if setting.key not in given or given[setting.key].layer == Layer.RECIPE:
            values[setting.key], given[setting.key] = setting.value, setting

    # 5. What the weights record of their input, for each key that is still open.
    for setting in settings_from(Layer.WEIGHTS):
        if is_open(given.get(setting.key)):
            values[setting.key], given[setting.key] = setting.value, setting

    # 6. Defaults that follow other keys, such as the run's folder.
    fill_dependent_defaults(values, given)

    # 7. What the run has worked out, above all from its data. `with_values` adds to this step.
    config = CfgNode(nest(values | worked_out))
    vars(config)["provenance"] = Provenance(file, settings, given, values)
    config.freeze()
    return config


def is_open(setting: Setting | None) -> bool:
    """Return whether a key with this setting is left to the weights. Its default of None or `auto` leaves it so."""
    if setting is None or setting.layer == Layer.WEIGHTS:
        return True
    return setting.value in (None, AUTO) and setting.value == SCHEMA.keys[setting.key].default


def load_config(path: str | Path, opts: Sequence[Any] | None = None) -> CfgNode:
    """Return the frozen config of a file, with `opts` (KEY, VALUE, KEY, VALUE, ...) on top."""
    return config_from_file(path, read_opts(opts or [], SCHEMA))


def get_config(args: Namespace) -> CfgNode:
    """Return the frozen config of a parsed command line. Flags win over `--opts`, which win over `args.cfg`."""
    return config_from_file(args.cfg, read_flags(args, SCHEMA))


def config_from_file(name: str | Path | None, overrides: list[Setting]) -> CfgNode:
    """Return the config of a file, of `timm:NAME` or `transformers:NAME`, or of the `overrides` alone."""
    file, settings = read_settings(name) if name else ("--opts", [])
    return config_from_settings(file, settings + overrides)


def read_settings(name: str | Path) -> tuple[str, list[Setting]]:
    """Return the origin and the settings of a config file, or of `timm:NAME` or `transformers:NAME`."""
    if named := MODEL_BY_NAME.fullmatch(str(name)):
        library, group = named[1], f"MODEL.{named[1].upper()}"
        values = {"MODEL.TYPE": library, f"{group}.NAME": named[2], f"{group}.PRETRAINED": True}
        return str(name), SCHEMA.parse_values(values | {"MODEL.DROP_PATH_RATE": 0}, str(name), Layer.FILE)
    file = find_config_file(name)
    return str(file), read_config_files(file, SCHEMA)


def config_from_settings(file: str, settings: list[Setting], check_model: bool = True) -> CfgNode:
    """Merge the settings, with the demo overlay if they name no data, and check the rules between keys."""
    given = {setting.key: setting.value for setting in settings}
    if given.get("DEMO") and not (given.get("DATA.DATA_PATH") or given.get("DATA.FACTORY")):
        log.warning("No data path was given: merging the DEMO overlay %s. Pass --data-path to train.", given["DEMO"])
        settings = settings + read_config_files(Path(given["DEMO"]), SCHEMA)
    for name, value, origin, layer in settings:
        if name in SCHEMA.ignored and (value != SCHEMA.keys[name].default or layer in Layer.OPTS | Layer.FLAG):
            log.warning("%s: %s is accepted, and does nothing here.", origin, name)
    config = merge(file, settings, {})
    for conflict in conflicts(SCHEMA, config_values(config), check_model):
        raise _conflict_error(config, *conflict)
    return config


def with_settings(config: CfgNode, settings: list[Setting]) -> CfgNode:
    """Merge again with further settings, such as those of a checkpoint. What has been worked out stays."""
    provenance = provenance_of(config)
    return _checked(merge(provenance.file, provenance.settings + settings, _changes(config)), config)


def with_values(config: CfgNode, values: Values) -> CfgNode:
    """Return a copy with values that the run has worked out. They win over every setting."""
    changed = config.clone()
    for name, value in values.items():
        set_value(changed, name, CfgNode(value) if isinstance(value, dict) else value)
    return _checked(changed, config)


def with_assignments(config: CfgNode) -> CfgNode:
    """Return a copy in which values assigned after `defrost()` are checked, and the keys that follow them are set."""
    provenance, changes = provenance_of(config), _changes(config)
    if not provenance.file:
        raise ConfigError(f"Expected a config from load_config or get_config, not {type(config).__name__}.")
    if not changes:
        return config.clone()
    assigned = SCHEMA.parse_values(changes, "an assignment to the config", Layer.CODE)
    merged = config_from_settings(provenance.file, provenance.settings + assigned)
    # As in Swin, a loaded config's OUTPUT is the run's whole folder.
    return with_values(merged, {"OUTPUT": str(changes["OUTPUT"])}) if "OUTPUT" in changes else merged


def with_data_path(config: CfgNode, data_path: str) -> CfgNode:
    """Return a copy for other data. As `--data-path` does for a checkpoint, it resets the keys for the old data."""
    data_path, reset = path(data_path), ["DATA.FACTORY"]
    if config.DATA.DATA_PATH and Path(config.DATA.DATA_PATH).resolve() != Path(data_path).resolve():
        reset += [name for name in SCHEMA.having(SAFE_FOR_SAME_DATA) if origin_of(config, name) != "--opts"]
    provenance = provenance_of(config)
    settings = [setting for setting in provenance.settings if setting.key not in reset]
    changes = {name: value for name, value in _changes(config).items() if name not in reset}
    return _checked(merge(provenance.file, settings, changes | {"DATA.DATA_PATH": data_path}), config)


def set_value(config: CfgNode, name: str, value: Any) -> None:
    """Write even to a frozen config. Outside this file, only `build_loader` may, as Swin's does."""
    *groups, leaf = name.split(".")
    functools.reduce(operator.getitem, groups, config)[leaf] = value


def _changes(config: CfgNode) -> Values:
    """Return the values that have been worked out or assigned since the merge."""
    merged = provenance_of(config).values
    return {name: value for name, value in config_values(config).items() if name not in merged or value != merged[name]}


def new_conflicts(before: Values, after: Values) -> list[tuple[list[str], str]]:
    """Return only the rules that a change breaks, since a user's program may have assigned anything to its config."""
    known = list(conflicts(SCHEMA, before))
    return [conflict for conflict in conflicts(SCHEMA, after) if conflict not in known]


def _checked(changed: CfgNode, before: CfgNode) -> CfgNode:
    for conflict in new_conflicts(config_values(before), config_values(changed)):
        raise _conflict_error(changed, *conflict)
    return changed


def _conflict_error(config: CfgNode, names: list[str], problem: str) -> ConfigError:
    values, shown = config_values(config), []
    for name in names:
        origin = "worked out for this run" if name in _changes(config) else origin_of(config, name) or "the default"
        shown.append(f"{name} = {values[name]} ({origin})")
    return ConfigError(f"{provenance_of(config).file or 'The config'}: {' and '.join(shown)}: {problem}")


# ----------------------------------------------------------------------------------------------------------------------
# Asking where a value came from
# ----------------------------------------------------------------------------------------------------------------------
def config_values(config: CfgNode) -> Values:
    """Return every key's value, by its full name."""
    return SCHEMA.flatten(config)


def provenance_of(config: CfgNode) -> Provenance:
    """Return what the config was merged from. In a node that a program has built itself, every change is assigned."""
    return getattr(config, "provenance", None) or Provenance("", [], {}, SCHEMA.defaults())


def layer_of(config: CfgNode, name: str) -> Layer:
    """Return where the key's value comes from."""
    if name in _changes(config):
        return Layer.CODE
    setting = provenance_of(config).given.get(name)
    return setting.layer if setting else Layer.DEFAULT


def origin_of(config: CfgNode, name: str) -> str:
    """Return the file or flag that set the key, or nothing."""
    setting = provenance_of(config).given.get(name)
    return setting.origin if setting else ""


def is_set(config: CfgNode, name: str) -> bool:
    """Return whether anything but the defaults and the weights has given the key a value other than None."""
    return config_values(config)[name] is not None and layer_of(config, name) not in Layer.DEFAULT | Layer.WEIGHTS


# ----------------------------------------------------------------------------------------------------------------------
# Saved configs
# ----------------------------------------------------------------------------------------------------------------------
def dump_config(config: CfgNode) -> str:
    """Return the YAML that a run saves in `config.yaml` and in its checkpoints. It has every key that matters."""
    values, model_type = config_values(config), config.MODEL.TYPE.upper()
    unused_blocks = {"NAFLEXVIT", "TINY_VIT", "SWIN", "SWINV2", "TRANSFORMERS"} - {model_type}
    if model_type == "TRANSFORMERS":  # Every other type is built by timm.
        unused_blocks.add("TIMM")
    if config.MODEL.FACTORY:  # It may read any block.
        unused_blocks.clear()
    left_out = (*SCHEMA.ignored, "TRAIN.ALLOW_CHANGES", *(f"MODEL.{block}." for block in unused_blocks))
    values = {name: value for name, value in values.items() if not name.startswith(left_out)}

    workers = provenance_of(config).given.get("DATA.NUM_WORKERS")
    if workers and workers.value == AUTO and values["DATA.NUM_WORKERS"] == workers_per_rank():
        values["DATA.NUM_WORKERS"] = AUTO  # Another machine must make its own choice.
    return yaml.safe_dump(nest(values))


def saved_values(saved: object) -> Values:
    """Return the values in the YAML of a saved config, unchecked. Damaged YAML, or anything but text, has none."""
    tree = _load_yaml(saved) if isinstance(saved, str) else None
    return SCHEMA.flatten(tree) if isinstance(tree, dict) else {}


@functools.lru_cache(maxsize=8)
def _load_yaml(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None


if __name__ == "config":
    # Swin's `from config import get_config` runs this file under a second name. Give it the very same functions.
    from vitkiln import config as _installed

    globals().update({name: getattr(_installed, name) for name in __all__})
