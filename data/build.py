"""`build_loader`: reads the config and puts the pipeline together."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import config_values, set_value
from vitkiln.data.augment.views import SMALL_IMAGE, Recipe
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.inspection import DECODING_KEYS, WHITE_LEVEL
from vitkiln.data.loading.builder import BatchBuilder, EvalRenderer, TrainRenderer, WholeStream
from vitkiln.data.loading.loader import SEGMENTS, EvalLoader, Loader, TrainLoader, describe_images
from vitkiln.data.loading.parts import BatchPart, Prompts, RequiredLabels, StoredLogits, TeacherInput, TextPart
from vitkiln.data.loading.prefetch import default_device
from vitkiln.data.loading.workers import LoaderOptions, start_method_for
from vitkiln.data.migrations.splits import split_of_loader_state
from vitkiln.data.pack.cache import CachedImages, with_decoded_cache
from vitkiln.data.render.canvas import NAMED_STATISTICS, InputFormat, Normalisation
from vitkiln.data.render.frames import EvalCrop
from vitkiln.data.resolve import SETTLED_BY_DATA, follow_store, open_data
from vitkiln.data.sampling.buckets import BucketEvalSampler, Buckets, BucketStepSampler, bucket_shapes
from vitkiln.data.sampling.plan import EpochOrder, ShapeSchedule, StepKind, naflex_step_kinds
from vitkiln.data.sampling.samplers import EvalSampler, StepSampler, SweepSampler
from vitkiln.data.shapes import Patches, Shape, Square
from vitkiln.data.splits.spec import NEW_RUN, DataSpec, PreviousRun
from vitkiln.data.store.store import LogitStore, open_store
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
    """Return `dataset_train, dataset_val, loader_train, loader_val, mixup_fn`, and set `MODEL.NUM_CLASSES`.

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

    def build(previous: PreviousRun, state: dict[str, Any] | None) -> tuple[Any, Images, Any, EvalLoader]:
        own_sets, fixed = (dataset_train, dataset_val), stored_classes or classes
        opened = open_data(followed, fixed, *own_sets, trains=trains, previous=previous)
        inspected = opened.inspected()
        if not trains and inspected.config.DATA.WHITE_LEVEL != followed.DATA.WHITE_LEVEL:
            with suppress(DataError), muted():  # Validation alone may use fewer bits than training did.
                whole = open_data(followed, fixed, *own_sets, trains=True).inspected(DECODING_KEYS)
                inspected = opened.inspected(recorded={WHITE_LEVEL: whole.config.DATA.WHITE_LEVEL})
        train, val, settled = inspected.train, inspected.without_trained(), config_values(inspected.config)
        for name in (*SETTLED_BY_DATA, *REGRESSION_AUGMENTATION):
            set_value(config, name, settled[name])
        if train is None:
            return None, val, None, build_eval_loader(config, val)
        store = open_store(train, config, state.get(SEGMENTS, []) if state else None)
        train = store.dataset if store else train
        return train, val, build_train_loader(config, train, teacher, store=store), build_eval_loader(config, val)

    def take_split_of(loader: TrainLoader, state: dict[str, Any]) -> None:
        """Switch to the split that a state was saved with. The caller holds the loaders, so they change in place."""
        has_own_data = dataset_train is not None or bool(config.DATA.FACTORY)
        previous = split_of_loader_state(state, DataSpec.from_config(followed), has_own_data)
        if previous and describe_images((rebuilt := build(previous, state))[0]) == state["plan"]["training images"]:
            for old, new in zip((train, val, loader, val_loader), rebuilt, strict=True):
                vars(old).update(vars(new))

    train, val, loader, val_loader = build(NEW_RUN, state)
    if train:
        loader.on_other_images = take_split_of
        loader.load_state_dict(state or {})
        keep_copies(loader, val_loader)
    return train, val, loader, val_loader, None


def keep_copies(loader: TrainLoader, val_loader: EvalLoader) -> None:
    """Start to copy what they read from a bucket to this machine. A store comes first, since it is the smallest."""
    if loader.store:
        loader.store.storage.keep_copies(loader.store.paths())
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
    """Return the loader of augmented batches. With a `store`, `dataset` must be the store's."""
    parts, options = list(extra_parts), build_loader_options(config)
    if store:
        recipe, order, reusable = store.recipe, store.order(), store.reusable_epochs
        parts.append(StoredLogits(store.reader(store.settings.targets.outputs)))
    else:
        recipe = Recipe.from_config(config)
        order, reusable = recipe.epoch_order(dataset), []
        if teacher:
            parts.append(Preprocessing.from_config(teacher).as_teacher_input())
    if config.TEXT.ENABLED:
        parts.append(TextPart(build_prompts(config, dataset.classes), recipe.seed, few_shapes=config.COMPILE is True))
    elif not dataset.added_unlabelled:
        parts.append(RequiredLabels(dataset))
    sampler = _build_step_sampler(config, dataset, order, reusable)
    if config.DATA.DECODED_CACHE:
        dataset = with_decoded_cache(dataset, config, options)
    input_format = Preprocessing.from_config(config).input_format
    builder = BatchBuilder(dataset, input_format, TrainRenderer(recipe), parts, config.DATA.MAX_BAD_IMAGES)
    return TrainLoader(builder, sampler, options, config.MODEL.LABEL_SMOOTHING)


def build_eval_loader(
    config: CfgNode,
    dataset: Images,
    parts: Sequence[BatchPart] = (),
    other_crops: Sequence[EvalCrop] = (),
    alone: bool = False,
    max_bad_images: int = 0,
) -> EvalLoader:
    """Return a loader that gives each image once over all ranks or, if `alone`, on this rank.

    `other_crops` are for the renderings that `parts` add.
    """
    preprocessing, batch_size = Preprocessing.from_config(config), config.DATA.BATCH_SIZE
    parts = list(parts) if dataset.added_unlabelled else [*parts, RequiredLabels(dataset)]
    renderer = EvalRenderer([preprocessing.crop, *other_crops])
    builder = BatchBuilder(dataset, preprocessing.input_format, renderer, parts, max_bad_images)
    sampler: EvalSampler | WholeStream
    if isinstance(dataset, StreamImages):
        sampler = WholeStream(builder, dataset, preprocessing.shape, batch_size)
    elif preprocessing.aspect_buckets:
        buckets = Buckets(dataset, preprocessing.aspect_buckets, preprocessing.size)
        sampler = BucketEvalSampler(buckets, batch_size, alone)
    else:
        sampler = EvalSampler(len(dataset), preprocessing.shape, batch_size, alone)
    return Loader(builder, sampler, build_loader_options(config))


def build_sweep_loader(
    dataset: Images, recipe: Recipe, teacher: CfgNode, parts: Sequence[BatchPart]
) -> Loader[SweepSampler]:
    """Return the loader for saving and checking logits: a store's views, at the teacher's size and normalisation."""
    preprocessing, data = Preprocessing.from_config(teacher), teacher.DATA
    builder = BatchBuilder(dataset, preprocessing.input_format, TrainRenderer(recipe), parts, data.MAX_BAD_IMAGES)
    sampler = SweepSampler(recipe.mixing is not None, preprocessing.shape, data.BATCH_SIZE)
    return Loader(builder, sampler, build_loader_options(teacher))


def _build_step_sampler(config: CfgNode, dataset: Images, order: EpochOrder, reusable: list[int]) -> StepSampler:
    data, naflex, batch = config.DATA, config.DATA.NAFLEX, global_batch(config)
    if order.pair and (batch % 2 or data.BATCH_SIZE < 2):
        raise DataError(f"DATA.BATCH_SIZE is {data.BATCH_SIZE}, but Mixup and CutMix need pairs: make it even.")
    kinds = [StepKind(Square(data.IMG_SIZE), batch)]
    if naflex.ENABLED:
        sizes = naflex.PATCH_SIZE_CHOICES or [naflex.PATCH_SIZE]
        weights = dict.fromkeys(sizes, 0.0)  # A size may be listed twice.
        for size, weight in zip(sizes, naflex.PATCH_SIZE_PROBS or [1.0] * len(sizes), strict=True):
            weights[size] += weight
        flat = not naflex.PATCH_SIZE_CHOICES
        kinds = naflex_step_kinds(batch, naflex.TRAIN_SEQ_LENS, weights, flat=flat, pair=order.pair)
    plan = (order, kinds, build_shape_schedule(config), config.TRAIN.ACCUMULATION_STEPS, reusable)
    if data.ASPECT_BUCKETS:
        return BucketStepSampler(Buckets(dataset, data.ASPECT_BUCKETS, data.IMG_SIZE), *plan)
    return StepSampler(*plan)


def build_shape_schedule(config: CfgNode) -> ShapeSchedule:
    """Return how the input grows during the run, in steps that the model can take."""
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
    return ShapeSchedule(scales, config.TRAIN.EPOCHS, multiple, config.DATA.NAFLEX.TOKEN_DROP, config.DATA.NAFLEX.FILL)


def build_prompts(config: CfgNode, classes: Sequence[str]) -> Prompts:
    return Prompts(classes, config.TEXT.TOKENIZER, config.TEXT.TEMPLATES, config.TEXT.MAX_LENGTH)


def global_batch(config: CfgNode) -> int:
    """Return the images in one optimiser step, over all ranks; for NaFlex, at the longest sequence length."""
    return int(config.DATA.BATCH_SIZE * config.TRAIN.ACCUMULATION_STEPS * rank_and_world()[1])


def build_loader_options(config: CfgNode) -> LoaderOptions:
    data = config.DATA
    return LoaderOptions(
        device=torch.device("cpu") if config.ONLY_CPU else default_device(),
        dtype=getattr(torch, data.IMG_DTYPE),
        workers=min(data.NUM_WORKERS, usable_cores()),
        start_method=start_method_for(data.START_METHOD) if data.NUM_WORKERS else None,
        pin_memory=data.PIN_MEMORY,
        render=data.RENDER,
    )
