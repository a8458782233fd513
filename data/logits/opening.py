"""A logit store as a training run needs it: with that run's images, and an epoch for each of its epochs."""

from collections import Counter
from collections.abc import Collection

import numpy as np
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..datasets.images import Images
from ..sampling.plan import EpochOrder
from .segments import Pin
from .store import LogitStore


def open_store(dataset: Images, config: CfgNode, resumed: Pin | None = None) -> LogitStore | None:
    """The config's store, if it has one. Its `dataset` has the images to train on."""
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        return None
    store = LogitStore(dataset, config, resumed)
    missing = _missing_epochs(store, config)
    if missing and not reusable_epochs(store, config):
        raise DataError(
            f"{store.folder} has {len(store.epochs)} complete epochs and lacks {len(missing)} that this run needs, the "
            f"first being epoch {missing[0]}. Save them, or set DISTILL.REUSE_EPOCHS to replay the stored ones."
        )
    store.report_lacking(store.find_images(), is_resuming=resumed is not None)
    return store


def epochs_to_store(config: CfgNode, stored: Collection[int] = ()) -> list[int]:
    """A run also plays any further epochs that are already `stored`, so new images must reach those too."""
    played = range(config.TRAIN.START_EPOCH, config.TRAIN.EPOCHS)
    return [epoch for epoch in played if epoch in played[: config.DISTILL.STORED_EPOCHS or None] or epoch in stored]


def reusable_epochs(store: LogitStore, config: CfgNode) -> list[int]:
    return store.epochs if config.DISTILL.REUSE_EPOCHS else []


def _missing_epochs(store: LogitStore, config: CfgNode) -> list[int]:
    return sorted(set(range(config.TRAIN.START_EPOCH, config.TRAIN.EPOCHS)) - set(store.epochs))


def check_epochs(store: LogitStore, order: EpochOrder, config: CfgNode) -> None:
    """An epoch says what it lacks when it is planned. One that was never topped up should do so now, not in days."""
    missing, sizes = _missing_epochs(store, config), Counter[int]()
    for segment in store.segments:
        if missing or config.TRAIN.START_EPOCH <= segment.epoch < config.TRAIN.EPOCHS:
            sizes[segment.epoch] += segment.size
    if sizes and sizes[smallest := min(sizes, key=sizes.__getitem__)] < order.count:
        order.views(smallest)
    if missing:
        log.info(f"Reusing the store's {len(store.epochs)} epochs, in a fresh order, for the {len(missing)} it lacks")
        _warn_of_unseen_images(store, order)


def _warn_of_unseen_images(store: LogitStore, order: EpochOrder) -> None:
    """With repeats or balancing an epoch shows only some of the images, and replaying it never shows the others."""
    if order.repeats == 1 and order.showings is None:
        return
    seen = np.zeros(order.count, bool)
    for epoch in store.epochs:
        seen[order.views(epoch).ids] = True
    if not seen.all():
        log.warning(
            f"{1 - seen.mean():.0%} of the training images ({(~seen).sum()}) are never shown: with AUG.REPEATS "
            f"{order.repeats} and DATA.SAMPLING {store.recipe.sampling}, the {len(store.epochs)} stored epochs "
            "do not hold them. Save more epochs."
        )
