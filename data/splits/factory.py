"""Opens the training and validation sets from wherever they come: the caller, `DATA.FACTORY` or the data path."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data.datasets.custom import CustomImages, declared_classes, unpack_item
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages, StreamSettings
from vitkiln.data.datasets.wrappers import MappedDataset, is_stream
from vitkiln.data.labels.base import Target
from vitkiln.data.labels.build import target_for
from vitkiln.data.labels.no_labels import Unlabelled
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.entries import NoLabels, NoTestSplit, WrongLevel
from vitkiln.data.splits.finding import advise_tables
from vitkiln.data.splits.holdout import Items, hold_out_items
from vitkiln.data.splits.opening import build_finder, open_datasets
from vitkiln.data.splits.separation import NOTHING_EARLIER, Earlier
from vitkiln.data.splits.unlabelled import open_unlabelled
from vitkiln.utils.errors import DataError, indented
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function, user_code


def open_data(
    config: CfgNode,
    classes: Sequence[str] | None = None,
    train: Any = None,
    val: Any = None,
    *,
    trains: bool,
    earlier: Earlier = NOTHING_EARLIER,
    split: str = "val",
) -> tuple[Images | None, Images]:
    """The data sets given, else those that `DATA.FACTORY` returns, else those at the data path.

    Unless the caller `trains`, there is no training set. `classes` fixes the class list. Where the data could
    be read in several ways, it is read as an `earlier` run did.
    """
    if train is None and val is None:
        if not config.DATA.FACTORY:
            return open_data_path(config, classes, trains=trains, earlier=earlier, split=split)
        if split != "val":
            raise DataError(f"--split {split} needs a data path: DATA.FACTORY gives only a set to validate on.")
        train, val = _call_factory(config)
    if (holdout := earlier.holdout(config)) and train is not None and not isinstance(train, Images):
        if is_stream(train):
            raise DataError(
                "DATA.VAL_HOLDOUT and DATA.FOLDS need a map-style data set. Give a stream its own validation set."
            )
        # A substitute for a rejected training item could be a held-out one.
        train, val = hold_out_items(_without_substitutes(train), holdout)
    if train is None and trains:
        raise DataError("There is a validation set but none for training. Give one, or set EVAL_MODE.")
    if val is None and not config.DATA.DATA_PATH:
        raise DataError("There is a training set but none for validation. Give one, or set DATA.VAL_HOLDOUT.")

    with user_code("the data set, while opening it"):
        reader: Any = build_finder(config, earlier).target
        target = val_target = replace(target_for(config), meaning=reader.meaning)
        if config.DATA.UNLABELLED:
            # A validation set keeps its labels only if it is not held out, and has labels in named classes.
            target, names = Unlabelled(), declared_classes(val)
            is_labelled = names and not isinstance(val, Items) and _first_label(val, config) is not None
            val_target, classes = val_target if is_labelled else target, classes or names or []
            if is_labelled and names != list(classes):
                raise DataError("With DATA.UNLABELLED, the validation set's `classes` must be the teacher's.")
        else:
            classes = _choose_classes(classes, train, val, config)
        train_set = _wrap(train, classes, config, target, trains=True) if trains else None
        if val is not None:
            return train_set, _wrap(val, classes, config, val_target, trains=False)
    return train_set, open_datasets(config, classes, trains=False, earlier=earlier)[1]


def open_data_path(
    config: CfgNode,
    classes: Sequence[str] | None = None,
    *,
    trains: bool | None,
    reindex: bool = False,
    earlier: Earlier = NOTHING_EARLIER,
    split: str = "val",
) -> tuple[ImageDataset | None, ImageDataset]:
    opener = open_unlabelled if config.DATA.UNLABELLED else open_datasets
    try:
        return opener(config, classes, trains=trains, reindex=reindex, earlier=earlier, split=split)
    except (NoLabels, NoTestSplit, WrongLevel) as error:
        advice = advise_tables(config, build_finder(config, earlier), split if trains is False else "train")
        new = [line for line in advice if line.removeprefix("Not used: ") not in str(error)]
        raise type(error)(f"{error}{indented(new)}") from None


def open_test_split(config: CfgNode, train: ImageDataset | None, val: ImageDataset) -> ImageDataset | None:
    """For commands that take the whole data set. None if it has no usable test split of its own."""
    try:
        test = open_data_path(
            with_values(config, {"DATA.ALLOW_OVERLAP": True}), (train or val).classes, trains=False, split="test"
        )[1]
    except NoTestSplit:
        return None
    except DataError as error:
        log.warning(f"The test split is left out. {error}")
        return None
    return None if (val.source.origin, val.fingerprint) == (test.source.origin, test.fingerprint) else test


def _call_factory(config: CfgNode) -> tuple[Any, Any]:
    factory = load_function("DATA.FACTORY", config.DATA.FACTORY, DataError)
    with user_code(f"DATA.FACTORY {config.DATA.FACTORY}"):
        datasets = factory(config)
    if not isinstance(datasets, tuple) or len(datasets) != 2:
        raise DataError(f"DATA.FACTORY: {config.DATA.FACTORY} must return (train, val).")
    return datasets


def _choose_classes(given: Sequence[str] | None, train: Any, val: Any, config: CfgNode) -> Sequence[str]:
    """The list that the caller or the data sets give, which must agree. Without any, the target names them."""
    lists = [list(classes) for classes in (declared_classes(train), declared_classes(val), given) if classes]
    for other in lists[1:]:
        if other != lists[0]:
            raise DataError(f"Two class lists differ, so labels would not match: {lists[0][:5]} and {other[:5]}.")
    first_label = partial(_first_label, val if train is None else train, config)
    return lists[0] if lists else target_for(config).unnamed_classes(first_label, config.MODEL.NUM_CLASSES)


def _first_label(dataset: Any, config: CfgNode) -> Any:
    items = _wrap_stream(dataset, [], config, Unlabelled(), False).one_pass() if is_stream(dataset) else iter(dataset)
    return next((unpack_item(item, "first item", may_be_bare=bool(config.DATA.UNLABELLED))[1] for item in items), None)


def _wrap(dataset: Any, classes: Sequence[str], config: CfgNode, target: Target, trains: bool) -> Images:
    if isinstance(dataset, Images):
        return dataset
    if is_stream(dataset):
        return _wrap_stream(dataset, classes, config, target, trains)
    if not len(dataset):
        raise DataError(f"The {'training' if trains else 'validation'} set is empty.")
    items = dataset if trains else _without_substitutes(dataset)
    return CustomImages(items, classes, Decoding.from_config(config), target)


def _wrap_stream(stream: Any, classes: Sequence[str], config: CfgNode, target: Target, trains: bool) -> StreamImages:
    data = config.DATA
    if trains and config.DISTILL.TEACHER_LOGITS_PATH:
        raise DataError(
            "Stored logits need the same image at each position on every run, which a stream does not promise. "
            "Use a map-style data set, or an online teacher."
        )
    if data.ASPECT_BUCKETS:
        raise DataError("DATA.ASPECT_BUCKETS needs all aspects in advance, which a stream cannot give. Use NaFlex.")
    if trains and not data.STREAM.SAMPLES:
        raise DataError("A stream has no length: set DATA.STREAM.SAMPLES to the number of samples in an epoch.")
    samples, buffer = (data.STREAM.SAMPLES, data.STREAM.SHUFFLE_BUFFER) if trains else (0, 0)
    settings = StreamSettings(samples, buffer, data.STREAM.SHARDS_ITSELF, data.NUM_WORKERS, data.SEED)
    return StreamImages(stream, classes, Decoding.from_config(config), target, settings)


def _without_substitutes(dataset: Any) -> Any:
    """Evaluation must never swap in another image. This turns that off in each `map_dataset`, however deeply wrapped.

    The caller's objects are copied, not changed: the same ones may also serve training.
    """
    inner = getattr(dataset, "dataset", None)
    strict_inner = None if inner is None else _without_substitutes(inner)
    if strict_inner is inner and not isinstance(dataset, MappedDataset):
        return dataset
    dataset = copy.copy(dataset)
    dataset.dataset = strict_inner
    if isinstance(dataset, MappedDataset):
        dataset.retries = 0
    return dataset
