"""From a user's own data sets, given by the caller or by `DATA.FACTORY`, to the training and validation sets."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from yacs.config import CfgNode

from vitkiln.data.datasets.custom import CustomImages, declared_classes, unpack_item
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages, StreamSettings
from vitkiln.data.datasets.wrappers import MappedDataset, is_stream
from vitkiln.data.labels.base import Target, Unlabelled
from vitkiln.data.splits.holdout import ItemSubset, hold_out_items
from vitkiln.data.splits.opening import Purpose, open_data_path
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError
from vitkiln.utils.user_code import load_function, user_code


def call_factory(config: CfgNode) -> tuple[Any, Any]:
    """Return the training and the validation set of `DATA.FACTORY`. Either may be None."""
    factory = load_function("DATA.FACTORY", config.DATA.FACTORY, DataError)
    with user_code(f"DATA.FACTORY {config.DATA.FACTORY}"):
        datasets = factory(config)
    if not isinstance(datasets, tuple) or len(datasets) != 2:
        raise DataError(f"DATA.FACTORY: {config.DATA.FACTORY} must return (train, val).")
    return datasets


def open_user_data(config: CfgNode, spec: DataSpec, train: Any, val: Any, trains: bool) -> tuple[Images | None, Images]:
    """Wrap the user's data sets as `Images`. Without `val`, validation is held out, or is that of the data path."""
    data, trains_on_stream = config.DATA, trains and train is not None and is_stream(train)
    if spec.holdout and train is not None and not isinstance(train, Images):
        if is_stream(train):
            raise DataError(
                "DATA.VAL_HOLDOUT and DATA.FOLDS need a map-style data set. Give a stream its own validation set."
            )
        # A substitute for a rejected training item could be a held-out one.
        train, val = hold_out_items(_without_substitutes(train), spec.holdout)
    if train is None and trains:
        raise DataError("There is a validation set but none for training. Give one, or set EVAL_MODE.")
    if val is None and not spec.path:
        raise DataError("There is a training set but none for validation. Give one, or set DATA.VAL_HOLDOUT.")
    if trains_on_stream and config.DISTILL.TEACHER_LOGITS_PATH:
        raise DataError(
            "Stored logits need the same image at each position on every run, which a stream does not promise. "
            "Use a map-style data set, or an online teacher."
        )
    if data.ASPECT_BUCKETS and (trains_on_stream or (val is not None and is_stream(val))):
        raise DataError("DATA.ASPECT_BUCKETS needs all aspects in advance, which a stream cannot give. Use NaFlex.")
    if trains_on_stream and not data.STREAM.SAMPLES:
        raise DataError("A stream has no length: set DATA.STREAM.SAMPLES to the number of samples in an epoch.")

    one_pass = StreamSettings(0, 0, data.STREAM.SHARDS_ITSELF, data.NUM_WORKERS, data.SEED)
    endless = replace(one_pass, samples=data.STREAM.SAMPLES, shuffle_buffer=data.STREAM.SHUFFLE_BUFFER)
    origin = f"{data.FACTORY} {data.DATA_PATH} {sorted(config.CUSTOM.items())}"

    def wrap(dataset: Any, target: Target, is_training: bool) -> Images:
        if isinstance(dataset, Images):
            return dataset
        if is_stream(dataset):
            return StreamImages(dataset, classes, spec.decoding, target, endless if is_training else one_pass)
        if not len(dataset):
            raise DataError(f"The {'training' if is_training else 'validation'} set is empty.")
        items = dataset if is_training else _without_substitutes(dataset)
        return CustomImages(items, classes, spec.decoding, target, origin)

    reader: Any = spec.finder.target  # A run of an earlier release may take flags to mean something else.
    train_target = val_target = replace(spec.target, meaning=reader.meaning)
    with user_code("the data set, while opening it"):
        if spec.unlabelled:
            train_target, classes = Unlabelled(), list(spec.classes or declared_classes(val) or ())
            val_target = val_target if _keeps_labels(val, classes, spec, one_pass) else Unlabelled()
        else:
            classes = _agreed_classes([declared_classes(train), declared_classes(val), spec.classes])
            first_label = partial(_first_label, val if train is None else train, spec, one_pass)
            classes = classes or spec.target.unnamed_classes(first_label, config.MODEL.NUM_CLASSES)
        train_set = wrap(train, train_target, is_training=True) if trains else None
        if val is not None:
            return train_set, wrap(val, val_target, is_training=False)
    return train_set, open_data_path(replace(spec, classes=classes, unlabelled=False), Purpose.SCORE)[1]


def _agreed_classes(class_lists: list[Sequence[str] | None]) -> list[str]:
    """Return the class list, if any is given. All that are given must be the same."""
    given = [list(classes) for classes in class_lists if classes]
    for other in given[1:]:
        if other != given[0]:
            raise DataError(f"Two class lists differ, so labels would not match: {given[0][:5]} and {other[:5]}.")
    return given[0] if given else []


def _keeps_labels(val: Any, classes: list[str], spec: DataSpec, settings: StreamSettings) -> bool:
    """Return whether validation beside unlabelled training has labels: it must name its classes, and be no holdout."""
    names = declared_classes(val)
    if not names or isinstance(val, ItemSubset) or _first_label(val, spec, settings) is None:
        return False
    if names != classes:
        raise DataError("With DATA.UNLABELLED, the validation set's `classes` must be the teacher's.")
    return True


def _first_label(dataset: Any, spec: DataSpec, settings: StreamSettings) -> Any:
    items = (
        StreamImages(dataset, [], spec.decoding, Unlabelled(), settings).one_pass() if is_stream(dataset) else dataset
    )
    for item in items:
        return unpack_item(item, "first item", may_be_bare=spec.unlabelled)[1]
    return None


def _without_substitutes(dataset: Any) -> Any:
    """Turn off the substitutes of each `map_dataset`, however deeply wrapped: evaluation must never swap an image.

    The caller's objects are copied, not changed, because the same ones may also serve training.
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
