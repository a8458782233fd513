"""Opening a logit store: checking its settings, and finding the data's images and the run's epochs in it."""

from collections.abc import Collection, Iterable
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.data.augment.recipe import Framing, Recipe, build_recipe
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sampling.plan import EpochOrder, padded_length
from vitkiln.data.sources.identity import NO_MATCH
from vitkiln.data.sources.reading import is_images_fault
from vitkiln.data.store.manifest import (
    IMAGE_COUNT,
    describe_content,
    other_targets,
    read_manifest,
    store_differences,
    store_folder,
)
from vitkiln.data.store.outputs import LOGITS, taught_outputs
from vitkiln.data.store.probes import find_drift, take_probes
from vitkiln.data.store.reader import StoreReader
from vitkiln.data.store.records import image_check
from vitkiln.data.store.segments import (
    TAKE_IN,
    TOP_UP,
    LiveOrder,
    Pin,
    Segment,
    images_shown,
    list_segments,
    pinned_segments,
    segment_path,
)
from vitkiln.data.store.stored_images import Match, StoredImages, list_path
from vitkiln.utils.errors import DataError, class_difference, differences, indented
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import storage_of

IMAGES_CHECKED_AT_START = 2048  # Of a store that lists no images.
MOST_EPOCHS = 100_000
MOST_UNSEEN = 0.05  # With repeats, any number of stored epochs leaves a few images out by chance.


def can_be_listed(dataset: Images, recipe: Recipe) -> TypeGuard[ImageDataset]:
    """A user's own data set has no files to tell its images by. Balanced sampling plans each epoch from the labels."""
    return type(dataset) is ImageDataset and recipe.sampling == "uniform"


class LogitStore:
    """The store at `DISTILL.TEACHER_LOGITS_PATH`. Opening it fails unless it was saved with this config's views.

    Call `find_images` or `use_match` next.
    """

    def __init__(self, dataset: Images, config: CfgNode, pin: Pin | None = None) -> None:
        """With a `pin`, it passes over the segments that were added since."""
        self.folder, self.dataset = store_folder(config).absolute(), dataset
        self.manifest, self.pin = read_manifest(self.folder), pin
        self.recipe = build_recipe(config, Framing(**self.manifest.framing))
        self.lists_images = can_be_listed(dataset, self.recipe) and list_path(self.folder, 0).exists()
        self.match: Match | None = None  # None if the store lists no images, and so has exactly the data set's.
        self.checksums: NDArray[np.uint32] | None = None  # Of the data set's files, when saving began.
        self.segments = list_segments(self.folder, self.manifest.first_size)
        if not self.lists_images:
            self.segments = [segment for segment in self.segments if not segment.number]
        elif pin is not None:
            new_epochs = () if config.DISTILL.REUSE_EPOCHS else _played_epochs(config)
            self.segments = pinned_segments(self.segments, pin, new_epochs, self.folder)
        self._check_settings(config)
        self.formats = {output: self.manifest.view_format(output, self.folder) for output in self.manifest.outputs}
        self._check_sizes(taught_outputs(config))
        if self.recipe.crop != build_recipe(config).crop:
            size = self.recipe.reference_size
            log.info(
                "Cropping as the store does (%s, saved at IMG_SIZE %d), not by this config.", self.recipe.crop, size
            )

    @property
    def epochs(self) -> list[int]:
        return sorted({segment.epoch for segment in self.segments})

    def stored_images(self) -> StoredImages:
        return StoredImages(self.folder, self.manifest.fingerprint)

    def find_images(self) -> int:
        """Narrows `dataset` to the images that the store has, and returns how many it lacks."""
        match, whole = None, self.dataset
        if self.lists_images and isinstance(whole, ImageDataset):
            match = self.stored_images().match(whole, images_shown(self.segments, self.folder))
            if 0 < np.count_nonzero(match != NO_MATCH) < len(whole):
                self.dataset, match = _narrowed(whole, match)
        self.use_match(match)
        return 0 if match is None else len(whole) - int(np.count_nonzero(match != NO_MATCH))

    def use_match(self, match: Match | None) -> None:
        self.match = match
        if match is None:
            self._check_same_data()
        fresh = take_probes(self.dataset, self.recipe, self.manifest.first_size, match)
        if drift := find_drift(self.manifest.probes, fresh):
            raise DataError(
                f"Images are rendered differently here than when {self.folder} was saved: {drift}. "
                "Use the versions of vitkiln, timm, torch and OpenCV that saved it, or save the logits again."
            )

    @property
    def has_first_images(self) -> bool:
        """Whether the data holds exactly the images that the store began with, under any names."""
        size = self.manifest.first_size
        return self.match is None or (len(self.dataset) == size and bool((self.match[:size] != NO_MATCH).all()))

    def order(self, segments: list[Segment] | None = None) -> EpochOrder:
        plain, segments = self.recipe.epoch_order(self.dataset), self.segments if segments is None else segments
        if self.match is None:
            return plain
        is_as_begun = self.has_first_images and not any(segment.number for segment in segments)
        if is_as_begun and (np.diff(self.match[: plain.count]) > 0).all():
            return plain
        return LiveOrder(plain, self.folder, segments, self.match)

    def length_of(self, segment: Segment) -> int:
        return padded_length(segment.size, self.recipe.mixing is not None)

    def reader(self, outputs: list[str]) -> StoreReader:
        formats = {self.manifest.suffix(output): self.formats[output] for output in outputs}
        return StoreReader(self.folder, self.dataset, self.segments, formats, storage_of(self.folder))

    def require_images(self) -> None:
        """`find_images` for a run: only one that has begun may go on without some."""
        count = len(self.dataset)
        if not (lacking := self.find_images()):
            return
        if self.pin is None or lacking == count:
            raise DataError(f"{self.folder} lacks {lacking} of the {count} training images. {TOP_UP}")
        log.warning(f"This run began without {lacking} of the {count} training images, and goes on so. {TAKE_IN}")

    def _check_settings(self, config: CfgNode) -> None:
        stored, dataset = self.manifest, self.dataset
        self._refuse([] if stored.serves(config) else [other_targets(stored, config)])
        content = describe_content(config, self.recipe, dataset)
        if self.lists_images:
            content[IMAGE_COUNT] = stored.first_size
        else:
            self._refuse(
                store_differences({"DATA.UNLABELLED": stored.unlabelled}, {"DATA.UNLABELLED": not dataset.labelled})
            )
        self._refuse(store_differences(stored.content, content | {IMAGE_COUNT: stored.first_size}))
        self._refuse_other_data(store_differences(stored.content, content))
        packed = dataset.source.packed if isinstance(dataset, ImageDataset) else None
        if packed and packed["short_side"]:  # Its copies were decoded by `pack`, with the settings of that command.
            self._refuse(
                list(differences(dataset.decoding.describe(), packed, "in the store", "in the packed data").values())
            )
        if LOGITS in taught_outputs(config) and stored.classes != dataset.classes:
            features = f" Its {' and '.join(stored.further_outputs)} can still be used." * bool(stored.further_outputs)
            raise DataError(
                f"{self.folder} was saved for other classes: "
                f"{class_difference(stored.classes, dataset.classes, 'in the store')}. Restore them, or save new "
                f"logits in another folder.{features}"
            )

    def _check_sizes(self, outputs: list[str]) -> None:
        for segment in self.segments:
            for output in outputs:
                path = segment_path(self.folder, segment.epoch, segment.number, self.manifest.suffix(output))
                size = path.stat().st_size if path.exists() else 0
                if size != (whole := self.length_of(segment) * self.formats[output].dtype.itemsize):
                    marker = "it" if path.suffix == ".logits" else path.with_suffix(".logits").name
                    raise DataError(f"{path} has {size} bytes, not {whole}. Delete {marker} and save it again.")

    def _check_same_data(self) -> None:
        """This covers all of a small data set. In a large one, the other images are checked when they are used."""
        then, now = self.manifest.fingerprint, self.dataset.fingerprint
        changes = store_differences({"data fingerprint": then}, {"data fingerprint": now})
        try:
            for epoch in self.epochs[:1]:
                ids = self.order().views(epoch).ids[:IMAGES_CHECKED_AT_START]
                checks = list(map(self._image_check, self.dataset.fetched(ids.tolist())))
                self.reader(self.manifest.outputs[:1]).read(epoch, np.arange(len(ids)), ids, checks)
        except DataError as error:
            if not is_images_fault(error):
                raise
            changes.append(str(error))
        self._refuse_other_data(changes)

    def _image_check(self, index: int) -> int | None:
        try:
            return image_check(self.dataset.raw(index))
        except DataError as error:
            if not is_images_fault(error):
                raise
            return None  # Training reports it, or tolerates it under DATA.MAX_BAD_IMAGES.

    def _refuse_other_data(self, changes: list[str]) -> None:
        why = "It has no list of its images. Restore the data and run save-logits once, after which the store can grow"
        if self.recipe.sampling != "uniform":
            why = f"Under DATA.SAMPLING {self.recipe.sampling}, a store cannot follow changed data. Restore the data"
        elif not can_be_listed(self.dataset, self.recipe):
            why = "A store cannot follow changes to your own data set. Restore it"
        self._refuse(changes, why)

    def _refuse(self, changes: list[str], advice: str = "Restore these") -> None:
        if changes:
            raise DataError(
                f"{self.folder} was saved for other views:{indented(changes)}\n{advice}, or save another store."
            )


def _narrowed(dataset: ImageDataset, match: Match) -> tuple[ImageDataset, Match]:
    """Photos that were only added then leave a run's images, their indices and its class weights as they were."""
    is_stored = np.zeros(len(dataset), bool)
    is_stored[match[match != NO_MATCH]] = True
    new_index = np.append(np.cumsum(is_stored, dtype=np.int32) - 1, np.int32(NO_MATCH))
    return dataset.with_source(dataset.source.keeping(is_stored)), new_index[match]


def open_store(dataset: Images, config: CfgNode, resumed: Pin | None = None) -> LogitStore | None:
    """The config's store, if it has one. Its `dataset` has the images to train on."""
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        return None
    store = LogitStore(dataset, config, resumed)
    if (missing := _count_missing_epochs(store, config)) and not reusable_epochs(store, config):
        stored = set(store.epochs)
        first = next(epoch for epoch in _played_epochs(config) if epoch not in stored)
        raise DataError(
            f"{store.folder} has {len(stored)} complete epochs and lacks {missing} that this run needs, the "
            f"first being epoch {first}. Save them, or set DISTILL.REUSE_EPOCHS to replay the stored ones."
        )
    store.require_images()
    return store


def epochs_to_store(config: CfgNode, stored: Collection[int] = ()) -> list[int]:
    """A run also plays or replays any further epochs that are already `stored`, so new images must reach those too."""
    played = _played_epochs(config)
    if len(asked := played[: config.DISTILL.STORED_EPOCHS or None]) > MOST_EPOCHS:
        raise DataError(f"A store takes at most {MOST_EPOCHS:,} epochs, not {len(asked):,}. Set DISTILL.STORED_EPOCHS.")
    epochs = {*asked, *(epoch for epoch in stored if epoch in played)}
    replays = len(epochs) < len(played)
    return sorted(epochs.union(stored) if replays else epochs)


def reusable_epochs(store: LogitStore, config: CfgNode) -> list[int]:
    return store.epochs if config.DISTILL.REUSE_EPOCHS else []


def _played_epochs(config: CfgNode) -> range:
    return range(config.TRAIN.START_EPOCH, config.TRAIN.EPOCHS)


def _count_missing_epochs(store: LogitStore, config: CfgNode) -> int:
    played = _played_epochs(config)
    return len(played) - sum(epoch in played for epoch in store.epochs)


def check_epochs(store: LogitStore, order: EpochOrder, config: CfgNode) -> None:
    """Refuse a store whose epochs would leave images out, unless the run has begun with them."""
    missing = _count_missing_epochs(store, config)
    epochs = {epoch for epoch in store.epochs if missing or epoch in _played_epochs(config)}
    if store.pin is not None:
        epochs -= {epoch for epoch, *_ in store.pin} or epochs
    check_complete(order, sorted(epochs))
    if missing:
        log.info(f"Reusing the store's {len(store.epochs)} epochs, in a fresh order, for the {missing} it lacks")
        _check_unseen_images(store, order)


def check_complete(order: EpochOrder, epochs: Iterable[int]) -> None:
    if isinstance(order, LiveOrder):
        for epoch in epochs:
            if lacking := order.lacking(epoch):
                raise DataError(f"{order.describe_lack(epoch, lacking)} {TOP_UP}")


def _check_unseen_images(store: LogitStore, order: EpochOrder) -> None:
    """With repeats or balancing an epoch shows only some of the images, and replaying it never shows the others."""
    if order.repeats == 1 and order.showings is None:
        return
    is_unseen = np.ones(order.count, bool)
    for epoch in store.epochs:
        is_unseen[order.views(epoch).ids] = False
    message = (
        f"{is_unseen.mean():.0%} of the training images ({is_unseen.sum()}) are never shown: with AUG.REPEATS "
        f"{order.repeats} and DATA.SAMPLING {store.recipe.sampling}, the {len(store.epochs)} stored epochs "
        "do not hold them. Raise DISTILL.STORED_EPOCHS, and save more."
    )
    # Balancing is meant to leave out much of a large class.
    if is_unseen.mean() > MOST_UNSEEN and order.showings is None and store.pin is None:
        raise DataError(message)
    if is_unseen.any():
        log.warning(message)
