"""Opening a logit store: checking its settings, and finding the data's images and the run's epochs in it."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.augment.views import Framing, Recipe
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.sampling.plan import EpochOrder, padded_length
from vitkiln.data.sources.identity import NO_MATCH
from vitkiln.data.sources.reading import is_images_fault
from vitkiln.data.store.manifest import COMPONENTS, IMAGE_COUNT, TOKENS, TOPK, read_manifest, store_differences
from vitkiln.data.store.outputs import LOGITS, PATCHES, DistillTargets
from vitkiln.data.store.probes import find_drift, sample_rendering
from vitkiln.data.store.records import StoreReader, image_check
from vitkiln.data.store.segments import (
    RESUME_ADVICE,
    Pin,
    Segment,
    SegmentOrder,
    last_image,
    list_segments,
    segments_to_resume,
)
from vitkiln.data.store.stored_images import Match, StoredImages
from vitkiln.utils.config.schema import Values
from vitkiln.utils.errors import DataError, class_difference, differences, indented
from vitkiln.utils.log import log
from vitkiln.utils.random import DRAWS_VERSION
from vitkiln.utils.storage.places import local_path, storage_of

IMAGES_CHECKED_AT_START = 2048  # Of a store that lists no images.
MOST_EPOCHS = 100_000
MOST_UNSEEN = 0.05  # With repeats, any number of stored epochs leaves a few images out by chance.
_SAVE_ADVICE = "Run save-logits with this config, or set DISTILL.SAVE_MISSING: the teacher then runs only on those."


@dataclass(frozen=True)
class StoreSettings:
    """What a config asks of its store."""

    location: str  # A path or a URL.
    targets: DistillTargets
    recipe: Recipe
    view_keys: Values  # Every key that may decide a view.
    run_epochs: range
    stored_epochs: int  # How many of the run's first epochs are saved; 0 for all.
    reuses_epochs: bool
    topk: int
    patch_tokens: int
    patch_components: int

    @classmethod
    def from_config(cls, config: CfgNode) -> "StoreSettings":
        distill, values = config.DISTILL, config_values(config)
        return cls(
            location=distill.TEACHER_LOGITS_PATH,
            targets=DistillTargets.from_config(config),
            recipe=Recipe.from_config(config),
            view_keys={name: values[name] for name, key in SCHEMA.keys.items() if key.view},
            run_epochs=range(config.TRAIN.START_EPOCH, config.TRAIN.EPOCHS),
            stored_epochs=distill.STORED_EPOCHS,
            reuses_epochs=distill.REUSE_EPOCHS,
            topk=distill.LOGITS_TOPK,
            patch_tokens=distill.PATCH_TOKENS,
            patch_components=distill.PATCH_COMPONENTS,
        )

    @property
    def folder(self) -> Path:
        return local_path(self.location)

    def describe_views(self, recipe: Recipe, dataset: Images) -> Values:
        """Return the settings that decide what each position of an epoch shows. Those of idle stages are left out."""
        is_on = recipe.stages()
        values = {name: value for name, value in self.view_keys.items() if is_on[SCHEMA.keys[name].view]}
        # For these two, what is in effect may differ from the config.
        values["DATA.APPLY_EXIF"] = dataset.decoding.exif
        if recipe.mixing:
            values["AUG.MIXUP_MODE"] = recipe.mixing.mode
        # Through JSON, to compare equal to stored ones.
        return {"version of the draws": DRAWS_VERSION, **json.loads(json.dumps(values))}

    def record_sizes(self, widths: dict[str, int], token_count: int) -> Values:
        """Return the keys that decide the size of a record, capped at what a teacher of these sizes has."""
        sizes = {}
        if LOGITS in self.targets.stored_as:
            sizes[TOPK] = min(self.topk, widths[LOGITS])
        if PATCHES in self.targets.outputs:
            sizes[TOKENS] = min(self.patch_tokens, token_count)
            sizes[COMPONENTS] = min(self.patch_components, widths[PATCHES])
        return sizes

    def epochs_to_save(self, stored: Collection[int] = ()) -> list[int]:
        """Return the epochs that must be complete: those asked for, and any `stored` ones that the run would show."""
        asked = self.run_epochs[: self.stored_epochs or None]
        if len(asked) > MOST_EPOCHS:
            raise DataError(
                f"A store takes at most {MOST_EPOCHS:,} epochs, not {len(asked):,}. Set DISTILL.STORED_EPOCHS."
            )
        epochs = {*asked, *(epoch for epoch in stored if epoch in self.run_epochs)}
        replays = len(epochs) < len(self.run_epochs)
        return sorted(epochs.union(stored) if replays else epochs)


def can_be_listed(dataset: Images, recipe: Recipe) -> TypeGuard[ImageDataset]:
    """Return whether a store can follow changes to this data, by a list of its images.

    A user's own data set has no files to tell its images by, and balanced sampling plans each epoch from the labels.
    """
    return type(dataset) is ImageDataset and recipe.sampling == "uniform"


class LogitStore:
    """A store that was saved with the views that `settings` ask for. Call `find_images` or `use_match` next."""

    def __init__(self, dataset: Images, settings: StoreSettings, resumed: Pin | None = None) -> None:
        """Given the segments of a `resumed` run, it passes over those that were added since."""
        self.dataset, self.settings, self.resumed = dataset, settings, resumed
        self.folder = settings.folder.absolute()
        self.manifest = read_manifest(self.folder)
        self.recipe = replace(settings.recipe, framing=Framing(**self.manifest.framing))
        self.lists_images = can_be_listed(dataset, self.recipe) and self.manifest.lists_images
        self.match: Match | None = None  # None if the store lists no images, and so has exactly the data set's.
        self.checksums: NDArray[np.uint32] | None = None  # Of the data set's files, when saving began.
        self.segments = list_segments(self.folder, self.manifest.first_size)
        if not self.lists_images:
            self.segments = [segment for segment in self.segments if not segment.number]
        elif resumed is not None:
            new_epochs = () if settings.reuses_epochs else settings.run_epochs
            self.segments = segments_to_resume(self.segments, resumed, new_epochs, self.folder)
        self._check_settings()
        self.formats = {output: self.manifest.view_format(output) for output in self.manifest.outputs}
        self._check_file_sizes()
        if self.recipe.crop != settings.recipe.crop:
            crop, size = self.recipe.crop, self.recipe.framing.reference_size
            log.info(f"Cropping as the store does ({crop}, saved at IMG_SIZE {size}), not by this config.")

    @property
    def epochs(self) -> list[int]:
        return sorted({segment.epoch for segment in self.segments})

    @property
    def reusable_epochs(self) -> list[int]:
        return self.epochs if self.settings.reuses_epochs else []

    @property
    def has_first_images(self) -> bool:
        """Whether the data holds exactly the images that the store began with, under any names."""
        size = self.manifest.first_size
        return self.match is None or (len(self.dataset) == size and bool((self.match[:size] != NO_MATCH).all()))

    def stored_images(self) -> StoredImages:
        return StoredImages(self.folder, self.manifest.fingerprint)

    def length_of(self, segment: Segment) -> int:
        """Return the segment's number of records."""
        return padded_length(segment.size, self.recipe.mixing is not None)

    def order(self) -> EpochOrder:
        """Return which stored view each slot of an epoch shows."""
        plain = self.recipe.epoch_order(self.dataset)
        if self.match is None:
            return plain
        is_as_begun = self.has_first_images and not any(segment.number for segment in self.segments)
        if is_as_begun and (np.diff(self.match[: plain.count]) > 0).all():
            return plain
        return SegmentOrder(plain, self.folder, self.segments, self.match)

    def reader(self, outputs: list[str]) -> StoreReader:
        formats = {self.manifest.suffix(output): self.formats[output] for output in outputs}
        return StoreReader(self.folder, self.dataset, self.segments, formats, storage_of(self.folder))

    def find_images(self) -> int:
        """Narrow `dataset` to the images that the store has, and return how many it lacks."""
        whole = self.dataset
        if not (self.lists_images and isinstance(whole, ImageDataset)):
            self.use_match(None)
            return 0
        match = self.stored_images().match(whole, last_image(self.segments, self.folder) + 1)
        is_stored = np.zeros(len(whole), bool)
        is_stored[match[match != NO_MATCH]] = True
        if is_stored.any() and not is_stored.all():
            # Photos that were only added then leave a run's images, their indices and its class weights as they were.
            self.dataset = whole.with_source(whole.source.keeping(is_stored))
            new_index = np.append(np.cumsum(is_stored, dtype=np.int32) - 1, np.int32(NO_MATCH))
            match = new_index[match]
        self.use_match(match)
        return len(whole) - int(is_stored.sum())

    def use_match(self, match: Match | None) -> None:
        """Take `match` as the stored images' indices in `dataset`, and check that they are rendered as they were."""
        self.match = match
        if match is None:
            self._check_same_data()
        fresh = sample_rendering(self.dataset, self.recipe, self.manifest.first_size, match)
        if drift := find_drift(self.manifest.probes, fresh):
            raise DataError(
                f"Images are rendered differently here than when {self.folder} was saved: {drift}. "
                "Use the versions of vitkiln, timm, torch and OpenCV that saved it, or save the logits again."
            )

    def require_images(self) -> None:
        """Find the stored images in the data, and stop if any are missing.

        Only a resumed run may go on without some.
        """
        count = len(self.dataset)
        missing = self.find_images()
        if missing == count or (missing and self.resumed is None):
            raise DataError(f"{self.folder} lacks {missing} of the {count} training images. {_SAVE_ADVICE}")
        if missing:
            log.warning(
                f"This run began without {missing} of the {count} training images, and goes on so. {RESUME_ADVICE}"
            )

    def require_complete(self, epochs: Iterable[int]) -> None:
        """Stop if one of these epochs would leave an image out."""
        if isinstance(order := self.order(), SegmentOrder):
            for epoch in epochs:
                if missing := order.count_missing(epoch):
                    raise DataError(f"{order.describe_missing(epoch, missing)} {_SAVE_ADVICE}")

    def _check_settings(self) -> None:
        stored, dataset, targets = self.manifest, self.dataset, self.settings.targets
        self._refuse(stored.missing_targets(targets))
        if not self.lists_images:
            key = "DATA.UNLABELLED"
            self._refuse(store_differences({key: stored.unlabelled}, {key: not dataset.labelled}))
        views = self.settings.describe_views(self.recipe, dataset)
        self._refuse(store_differences(stored.content, views | {IMAGE_COUNT: stored.first_size}))
        packed = dataset.source.packed if isinstance(dataset, ImageDataset) else None
        if packed and packed["short_side"]:  # Its copies were decoded by `pack`, with the settings of that command.
            changes = differences(dataset.decoding.describe(), packed, "in the store", "in the packed data")
            self._refuse(changes.values())
        if LOGITS in targets.outputs and stored.classes != dataset.classes:
            difference = class_difference(stored.classes, dataset.classes, "in the store")
            advice = "Restore them, or save new logits in another folder."
            if stored.further_outputs:
                advice += f" Its {' and '.join(stored.further_outputs)} can still be used."
            raise DataError(f"{self.folder} was saved for other classes: {difference}. {advice}")

    def _check_file_sizes(self) -> None:
        for segment in self.segments:
            for output in self.settings.targets.outputs:
                path = segment.path(self.folder, self.manifest.suffix(output))
                size = path.stat().st_size if path.exists() else 0
                if size != (whole := self.length_of(segment) * self.formats[output].dtype.itemsize):
                    marker = "it" if path.suffix == ".logits" else path.with_suffix(".logits").name
                    raise DataError(f"{path} has {size} bytes, not {whole}. Delete {marker} and save it again.")

    def _check_same_data(self) -> None:
        """Refuse other data than a store without a list was saved from.

        This reads all of a small data set. In a large one, the other images are checked when they are used.
        """
        then = {IMAGE_COUNT: self.manifest.first_size, "data fingerprint": self.manifest.fingerprint}
        now = {IMAGE_COUNT: len(self.dataset), "data fingerprint": self.dataset.fingerprint}
        changes = store_differences(then, now)
        if self.epochs and len(self.dataset) == self.manifest.first_size:
            ids = self.order().views(self.epochs[0]).ids[:IMAGES_CHECKED_AT_START]
            checks = list(map(self._image_check, self.dataset.fetched(ids.tolist())))
            try:
                self.reader(self.manifest.outputs[:1]).read(self.epochs[0], np.arange(len(ids)), ids, checks)
            except DataError as error:
                if not is_images_fault(error):
                    raise
                changes.append(str(error))
        advice = (
            "It has no list of its images. Restore the data and run save-logits once, after which the store can grow"
        )
        if self.recipe.sampling != "uniform":
            advice = f"Under DATA.SAMPLING {self.recipe.sampling}, a store cannot follow changed data. Restore the data"
        elif not can_be_listed(self.dataset, self.recipe):
            advice = "A store cannot follow changes to your own data set. Restore it"
        self._refuse(changes, advice)

    def _image_check(self, index: int) -> int | None:
        try:
            return image_check(self.dataset.raw(index))
        except DataError as error:
            if not is_images_fault(error):
                raise
            return None  # Training reports it, or tolerates it under DATA.MAX_BAD_IMAGES.

    def _refuse(self, changes: Collection[str], advice: str = "Restore these") -> None:
        if changes:
            raise DataError(
                f"{self.folder} was saved for other views:{indented(changes)}\n{advice}, or save another store."
            )


def open_store(dataset: Images, config: CfgNode, resumed: Pin | None = None) -> LogitStore | None:
    """Open the config's store for training, if it has one. The store's `dataset` has the images to train on."""
    if not config.DISTILL.TEACHER_LOGITS_PATH:
        return None
    store = LogitStore(dataset, StoreSettings.from_config(config), resumed)
    run_epochs, stored = store.settings.run_epochs, set(store.epochs)
    played = {epoch for epoch in stored if epoch in run_epochs}
    missing = len(run_epochs) - len(played)
    if missing and not store.reusable_epochs:
        first = next(epoch for epoch in run_epochs if epoch not in stored)
        raise DataError(
            f"{store.folder} has {len(stored)} complete epochs and lacks {missing} that this run needs, the "
            f"first being epoch {first}. Save them, or set DISTILL.REUSE_EPOCHS to replay the stored ones."
        )
    store.require_images()
    if resumed is None or len(resumed):  # A run goes on with the epochs that it began with, whatever they lack.
        begun = {epoch for epoch, *_ in resumed or ()}
        store.require_complete(sorted((stored if missing else played) - begun))
    if missing:
        log.info(f"Reusing the store's {len(stored)} epochs, in a fresh order, for the {missing} it lacks")
        _check_unseen_images(store)
    return store


def _check_unseen_images(store: LogitStore) -> None:
    """Report the images that replayed epochs never show. With repeats or balancing, an epoch shows only some."""
    recipe = store.recipe
    if recipe.repeats == 1 and recipe.sampling == "uniform":
        return
    order, is_unseen = store.order(), np.ones(len(store.dataset), bool)
    for epoch in store.epochs:
        is_unseen[order.views(epoch).ids] = False
    message = (
        f"{is_unseen.mean():.0%} of the training images ({is_unseen.sum()}) are never shown: with AUG.REPEATS "
        f"{recipe.repeats} and DATA.SAMPLING {recipe.sampling}, the {len(store.epochs)} stored epochs "
        "do not hold them. Raise DISTILL.STORED_EPOCHS, and save more."
    )
    # Balancing is meant to leave out much of a large class.
    if is_unseen.mean() > MOST_UNSEEN and recipe.sampling == "uniform" and store.resumed is None:
        raise DataError(message)
    if is_unseen.any():
        log.warning(message)
