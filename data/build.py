"""`build_loader`: reads the config and puts the pipeline together."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, set_value
from vitkiln.data.augment.recipe import SMALL_IMAGE, Recipe, build_recipe
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.inspection import DECODING_KEYS, WHITE_LEVEL
from vitkiln.data.loading.builder import BatchBuilder, EvalRenderer, TrainRenderer, WholeStream
from vitkiln.data.loading.loader import SEGMENTS, EvalLoader, Loader, TrainLoader, describe_images
from vitkiln.data.loading.parts import BatchPart, Prompts, RequiredLabels, StoredLogits, TeacherInput, TextPart
from vitkiln.data.loading.prefetch import default_device
from vitkiln.data.loading.workers import LoaderOptions, start_method_for
from vitkiln.data.migrations.splits import split_of_state
from vitkiln.data.pack.cache import CachedImages, with_decoded_cache
from vitkiln.data.render.canvas import NAMED_STATISTICS, InputFormat, Normalisation
from vitkiln.data.render.frames import EvalCrop
from vitkiln.data.resolve import SETTLED_BY_DATA, follow_store, open_as_given
from vitkiln.data.sampling.buckets import BucketEvalSampler, Buckets, BucketStepSampler, bucket_shapes
from vitkiln.data.sampling.plan import EpochOrder, ShapeSchedule, StepKind, naflex_step_kinds
from vitkiln.data.sampling.samplers import EvalSampler, StepSampler, SweepSampler
from vitkiln.data.shapes import Patches, Shape, Square
from vitkiln.data.splits.separation import NOTHING_EARLIER, Earlier, leave_out_trained
from vitkiln.data.store.outputs import taught_outputs
from vitkiln.data.store.store import LogitStore, check_epochs, open_store, reusable_epochs
from vitkiln.utils.config.rules import REGRESSION_AUGMENTATION
from vitkiln.utils.distributed import rank_and_world
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import muted
from vitkiln.utils.machine import usable_cores
from vitkiln.utils.storage.places import begin_session


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes a model's input in evaluation. Training shares its `input_format`."""

    input_format: InputFormat
    crop: EvalCrop
    size: int  # The side of a square input.
    shape: Shape  # That square, or NaFlex's patches.
    aspect_buckets: tuple[float, ...]  # If there are any, their rectangles take the square's place.

    @classmethod
    def from_config(cls, config: CfgNode) -> "Preprocessing":
        data, test = config.DATA, config.TEST
        mean, std = NAMED_STATISTICS[data.MEAN_AND_STD_TYPE]
        normalisation = Normalisation.for_channels(data.MEAN or mean, data.STD or std, data.IN_CHANS)
        size = test.IMG_SIZE or data.IMG_SIZE
        shape = Patches(data.NAFLEX.EVAL_SEQ_LEN, data.NAFLEX.PATCH_SIZE) if data.NAFLEX.ENABLED else Square(size)
        if not test.CROP or (size <= SMALL_IMAGE and not (test.CROP_PCT or test.CROP_MODE)):
            crop = EvalCrop(1.0, "squash", test.CROP_BORDER or 0)
        else:
            pct, mode = test.CROP_PCT or EvalCrop.pct, test.CROP_MODE or EvalCrop.mode
            crop = EvalCrop(pct, mode, test.CROP_BORDER or 0, rounds_down=config.MODEL.TYPE == "transformers")
        return cls(InputFormat(normalisation, data.INTERPOLATION), crop, size, shape, tuple(data.ASPECT_BUCKETS))

    @property
    def shapes(self) -> Sequence[Shape]:
        """Every shape that a batch may have."""
        return bucket_shapes(self.aspect_buckets, self.size) or [self.shape]

    def as_teacher_input(self, field: str = "teacher_samples") -> TeacherInput:
        """Return the batch part that renders each view once more, for this model, into `field`."""
        return TeacherInput(self.shape, self.input_format, field)


def build_loader(
    config: CfgNode,
    dataset_train: Any = None,
    dataset_val: Any = None,
    *,
    classes: Sequence[str] | None = None,
    teacher: CfgNode | None = None,
    state: dict[str, Any] | None = None,
) -> tuple[Images | None, Images, TrainLoader | None, EvalLoader, None]:
    """Returns `dataset_train, dataset_val, loader_train, loader_val, mixup_fn`, and sets `MODEL.NUM_CLASSES`.

    `mixup_fn` is always None, because the loader mixes. Under `EVAL_MODE` or `THROUGHPUT_MODE`, the training set and
    its loader are None too.

    Data sets of your own, map-style or streams, take the place of the data path. `classes` fixes the class list.
    With a logit store, training batches have `teacher_logits`. Otherwise, given a `teacher`'s config, they have
    `teacher_samples`.

    `state` is a training loader's `state_dict()` to resume from. A logit store is then read as it was at that time.
    """
    begin_session(config.DATA.REMOTE_CACHE_GB)
    trains = not (config.EVAL_MODE or config.THROUGHPUT_MODE)
    followed, stored_classes = follow_store(config)

    def build(earlier: Earlier, state: dict[str, Any] | None) -> tuple[Any, Images, Any, EvalLoader]:
        own_sets, fixed = (dataset_train, dataset_val), stored_classes or classes
        opened = open_as_given(followed, fixed, *own_sets, trains=trains, earlier=earlier)
        inspected = opened.inspected()
        if not trains and inspected.config.DATA.WHITE_LEVEL != followed.DATA.WHITE_LEVEL:
            with suppress(DataError), muted():  # Validation alone may use fewer bits than training did.
                whole = open_as_given(followed, fixed, *own_sets, trains=True).inspected(DECODING_KEYS)
                inspected = opened.inspected(recorded={WHITE_LEVEL: whole.config.DATA.WHITE_LEVEL})
        resolved, train, val, earlier = inspected
        val, settled = leave_out_trained(val, earlier.history, config, earlier), SCHEMA.flatten(resolved)
        for name in (*SETTLED_BY_DATA, *REGRESSION_AUGMENTATION):
            set_value(config, name, settled[name])
        if train is None:
            return None, val, None, build_eval_loader(config, val)
        store = open_store(train, config, state.get(SEGMENTS, []) if state else None)
        train = store.dataset if store else train
        return train, val, build_train_loader(config, train, teacher, store=store), build_eval_loader(config, val)

    def take_split_of(state: dict[str, Any]) -> None:
        """The caller already holds the data sets and loaders, so they change in place."""
        earlier = split_of_state(state, followed, dataset_train is not None or bool(config.DATA.FACTORY))
        if earlier and describe_images((rebuilt := build(earlier, state))[0]) == state["plan"]["training images"]:
            for old, new in zip(built, rebuilt, strict=True):
                vars(old).update(vars(new))

    train, val, loader, val_loader = built = build(NOTHING_EARLIER, state)
    if train:
        loader.on_other_images = take_split_of
        loader.load_state_dict(state or {})
        keep_copies(loader, val_loader)
    return train, val, loader, val_loader, None


def keep_copies(loader: TrainLoader, val_loader: EvalLoader) -> None:
    """Starts to copy what they read from a bucket to this machine. A store comes first, since it is the smallest."""
    if loader.store:
        loader.store.keep_copies()
    for dataset in (val_loader.dataset, loader.dataset):
        if isinstance(dataset, ImageDataset) and not isinstance(dataset, CachedImages):
            dataset.source.keep_copies()


def build_train_loader(
    config: CfgNode,
    dataset: Images,
    teacher: CfgNode | None = None,
    extra_parts: Sequence[BatchPart] = (),
    store: LogitStore | None = None,
) -> TrainLoader:
    """With a `store`, `dataset` is the store's."""
    recipe, parts, reusable = build_recipe(config), list(extra_parts), []
    order = store.order() if store else recipe.epoch_order(dataset)
    if store:
        recipe, reusable = store.recipe, reusable_epochs(store, config)
        parts.append(StoredLogits(store.reader(taught_outputs(config))))
        check_epochs(store, order, config)
    elif teacher:
        parts.append(teacher_input(teacher))
    if config.TEXT.ENABLED:
        parts.append(TextPart(build_prompts(config, dataset.classes), recipe.seed, few_shapes=config.COMPILE))
    elif not dataset.added_unlabelled:
        parts.append(RequiredLabels(dataset))
    builder = BatchBuilder(
        dataset, build_input_format(config), TrainRenderer(recipe), parts, config.DATA.MAX_BAD_IMAGES
    )
    sampler = _build_step_sampler(config, dataset, order, reusable)
    if config.TRAIN.SIZE_SCHEDULE or config.DATA.NAFLEX.TOKEN_DROP:
        sampler.reshape_with(build_shape_schedule(config))
    if config.DATA.DECODED_CACHE:
        builder.dataset = with_decoded_cache(dataset, config, build_loader_options(config))
    loader = TrainLoader(builder, sampler, build_loader_options(config), config.MODEL.LABEL_SMOOTHING)
    loader.segments = store.segments if store and store.lists_images else ()
    return loader


def build_eval_loader(
    config: CfgNode,
    dataset: Images,
    parts: Sequence[BatchPart] = (),
    other_crops: Sequence[EvalCrop] = (),
    alone: bool = False,
    max_bad_images: int = 0,
) -> EvalLoader:
    """`other_crops` are for the renderings that `parts` add. If `alone`, this rank gets every image."""
    parts = list(parts) if dataset.added_unlabelled else [*parts, RequiredLabels(dataset)]
    renderer = EvalRenderer([build_eval_crop(config), *other_crops])
    builder = BatchBuilder(dataset, build_input_format(config), renderer, parts, max_bad_images)
    sampler: EvalSampler | WholeStream
    if isinstance(dataset, StreamImages):
        sampler = WholeStream(builder, dataset, eval_shape(config), config.DATA.BATCH_SIZE)
    elif config.DATA.ASPECT_BUCKETS:
        sampler = BucketEvalSampler(
            Buckets(dataset, config.DATA.ASPECT_BUCKETS, eval_size(config)), config.DATA.BATCH_SIZE, alone
        )
    else:
        sampler = EvalSampler(len(dataset), eval_shape(config), config.DATA.BATCH_SIZE, alone)
    return Loader(builder, sampler, build_loader_options(config))


def build_sweep_loader(
    dataset: Images, recipe: Recipe, teacher: CfgNode, parts: Sequence[BatchPart]
) -> Loader[SweepSampler]:
    """For saving and checking logits: a store's views, at the teacher's size and normalisation."""
    renderer = TrainRenderer(recipe)
    builder = BatchBuilder(dataset, build_input_format(teacher), renderer, parts, teacher.DATA.MAX_BAD_IMAGES)
    sampler = SweepSampler(recipe.mixing is not None, eval_shape(teacher), teacher.DATA.BATCH_SIZE)
    return Loader(builder, sampler, build_loader_options(teacher))


def _build_step_sampler(config: CfgNode, dataset: Images, order: EpochOrder, reusable: list[int]) -> StepSampler:
    if order.pair and (global_batch(config) % 2 or config.DATA.BATCH_SIZE < 2):
        raise DataError(f"DATA.BATCH_SIZE is {config.DATA.BATCH_SIZE}, but Mixup and CutMix need pairs: make it even.")
    kinds, accumulation = _build_step_kinds(config, order.pair), config.TRAIN.ACCUMULATION_STEPS
    if config.DATA.ASPECT_BUCKETS:
        buckets = Buckets(dataset, config.DATA.ASPECT_BUCKETS, config.DATA.IMG_SIZE)
        return BucketStepSampler(buckets, order, kinds, accumulation, reusable)
    return StepSampler(order, kinds, accumulation, reusable)


def _build_step_kinds(config: CfgNode, pair: bool) -> tuple[StepKind, ...]:
    naflex, batch = config.DATA.NAFLEX, global_batch(config)
    if not naflex.ENABLED:
        return (StepKind(Square(config.DATA.IMG_SIZE), batch),)
    sizes = naflex.PATCH_SIZE_CHOICES or [naflex.PATCH_SIZE]
    weights = dict.fromkeys(sizes, 0.0)  # A size may be listed twice.
    for size, weight in zip(sizes, naflex.PATCH_SIZE_PROBS or [1.0] * len(sizes), strict=True):
        weights[size] += weight
    return naflex_step_kinds(batch, naflex.TRAIN_SEQ_LENS, weights, flat=not naflex.PATCH_SIZE_CHOICES, pair=pair)


def build_shape_schedule(config: CfgNode) -> ShapeSchedule:
    # A ViT needs whole patches. Convolutional networks halve the size several times.
    in_name = re.search(r"_patch(\d+)", config.MODEL.TIMM.NAME)
    multiple = 16 if config.DATA.IMG_SIZE >= 64 else 4
    if config.MODEL.TYPE == "naflexvit":
        multiple = config.MODEL.NAFLEXVIT.PATCH_SIZE
    elif config.MODEL.TYPE == "timm":
        multiple = config.MODEL.TIMM.ARGS.get("patch_size") or (int(in_name[1]) if in_name else multiple)
        multiple = math.lcm(*multiple) if isinstance(multiple, list) else multiple
    elif config.MODEL.TYPE == "clip_vit_large14_224" or re.search("(?i)dinov2|patch14", config.MODEL.TRANSFORMERS.NAME):
        multiple = 14
    scales = tuple(config.TRAIN.SIZE_SCHEDULE or [1.0])
    return ShapeSchedule(scales, config.TRAIN.EPOCHS, multiple, config.DATA.NAFLEX.TOKEN_DROP)


def build_prompts(config: CfgNode, classes: Sequence[str]) -> Prompts:
    return Prompts(classes, config.TEXT.TOKENIZER, config.TEXT.TEMPLATES, config.TEXT.MAX_LENGTH)


def global_batch(config: CfgNode) -> int:
    """Images in one optimiser step, over all ranks; for NaFlex, at the longest sequence length."""
    return int(config.DATA.BATCH_SIZE * config.TRAIN.ACCUMULATION_STEPS * rank_and_world()[1])


def build_loader_options(config: CfgNode) -> LoaderOptions:
    data = config.DATA
    return LoaderOptions(
        device=torch.device("cpu") if config.ONLY_CPU else default_device(),
        dtype=getattr(torch, data.IMG_DTYPE),
        workers=min(data.NUM_WORKERS, usable_cores()),
        start_method=start_method_for(data.START_METHOD) if data.NUM_WORKERS else None,
        pin_memory=data.PIN_MEMORY,
    )


# Stand-ins, until their callers use the above.
def teacher_input(teacher: CfgNode, field: str = "teacher_samples") -> TeacherInput:
    return Preprocessing.from_config(teacher).as_teacher_input(field)


def build_eval_crop(config: CfgNode) -> EvalCrop:
    return Preprocessing.from_config(config).crop


def eval_size(config: CfgNode) -> int:
    return Preprocessing.from_config(config).size


def eval_shape(config: CfgNode) -> Shape:
    return Preprocessing.from_config(config).shape


def eval_shapes(config: CfgNode) -> Sequence[Shape]:
    return Preprocessing.from_config(config).shapes


def build_input_format(config: CfgNode) -> InputFormat:
    return Preprocessing.from_config(config).input_format
