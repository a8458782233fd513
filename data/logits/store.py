"""Reading a logit store, after checking that it was made for this data and these settings."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.messages import class_difference, differences, indented

from ..augment.recipe import Framing, build_recipe
from ..datasets.images import ImageDataset, Images
from ..sources.reading import is_images_fault
from .manifest import describe_content, read_manifest, store_differences, target_of
from .probes import find_drift, take_probes
from .records import Records, check_records, image_check

IMAGES_CHECKED_AT_START = 2048


def epoch_path(folder: Path, epoch: int) -> Path:
    return folder / f"epoch_{epoch}.logits"


class LogitStore:
    """The store at `DISTILL.TEACHER_LOGITS_PATH`. Opening it fails unless it holds this config's views of `dataset`."""

    def __init__(self, dataset: Images, config: CfgNode) -> None:
        self.folder, self.dataset = Path(config.DISTILL.TEACHER_LOGITS_PATH).absolute(), dataset
        self.manifest = read_manifest(self.folder)
        self.recipe = build_recipe(config, Framing(**self.manifest.framing))
        self.format = self.manifest.record_format
        self.record = self.format.dtype
        self.order = self.recipe.epoch_order(dataset)
        self.epoch_length = self.order.length
        names = (re.fullmatch(r"epoch_(\d+)\.logits", path.name) for path in self.folder.iterdir())
        self.epochs = sorted(int(name[1]) for name in names if name)
        self._check(config)
        if self.recipe.mixing and config.AUG.MIXUP_MODE == "batch":
            log.info(
                "AUG.MIXUP_MODE: mixing per pair, not per batch, so that the views do not depend on the batch size"
            )
        if self.recipe.crop != build_recipe(config).crop:
            size = self.recipe.reference_size
            log.info(
                "Cropping as the store does (%s, saved at IMG_SIZE %d), not by this config.", self.recipe.crop, size
            )

    def path(self, epoch: int) -> Path:
        return epoch_path(self.folder, epoch)

    def read(
        self, epoch: int, positions: NDArray[np.int64], ids: NDArray[np.int64], checks: Sequence[int | None]
    ) -> Any:
        """The teacher's outputs, after `check_records`."""
        if epoch not in self.epochs:
            raise DataError(f"{self.folder} has no complete epoch {epoch}. Save it, or set DISTILL.REUSE_EPOCHS.")
        # Map the file again for each read. A lasting map would keep every page read so far in this process's memory.
        records: Records = np.array(np.memmap(self.path(epoch), self.record, "r")[positions])
        check_records(records, self.path(epoch), epoch, positions, checks, lambda slot: self.dataset.name(ids[slot]))
        return self.format.decode(records)

    def _check(self, config: CfgNode) -> None:
        stored, dataset = self.manifest, self.dataset
        self._refuse(store_differences({"DISTILL.TARGET": stored.target}, {"DISTILL.TARGET": target_of(config)}))
        self._refuse(
            store_differences({"DATA.UNLABELLED": stored.unlabelled}, {"DATA.UNLABELLED": not dataset.labelled})
        )
        self._refuse(store_differences(stored.content, describe_content(config, self.recipe, dataset)))
        packed = dataset.source.packed if isinstance(dataset, ImageDataset) else None
        if packed and packed["short_side"]:  # Its copies were decoded by `pack`, with the settings of that command.
            self._refuse(
                list(differences(dataset.decoding.describe(), packed, "in the store", "in the packed data").values())
            )
        if stored.target != "embedding" and stored.classes != dataset.classes:
            self._refuse([f"classes: {class_difference(stored.classes, dataset.classes, 'in the store')}"])
        for epoch in self.epochs:
            if (size := self.path(epoch).stat().st_size) != (whole := self.epoch_length * self.record.itemsize):
                raise DataError(f"{self.path(epoch)} has {size} bytes, not {whole}. Delete it and save it again.")

        changes = store_differences({"data fingerprint": stored.fingerprint}, {"data fingerprint": dataset.fingerprint})
        try:
            self._check_first_images()
        except DataError as error:
            if not is_images_fault(error):
                raise
            changes.append(str(error))
        self._refuse(changes)
        if drift := find_drift(stored.probes, take_probes(dataset, self.recipe)):
            raise DataError(
                f"Images are rendered differently here than when {self.folder} was saved: {drift}. "
                "Use the versions of vitkiln, timm, torch and OpenCV that saved it, or save the logits again."
            )

    def _check_first_images(self) -> None:
        """This covers all of a small data set. In a large one, the other images are checked when they are used."""
        for epoch in self.epochs[:1]:
            ids = self.order.ids(epoch)[:IMAGES_CHECKED_AT_START]
            self.read(epoch, np.arange(len(ids)), ids, list(map(self._image_check, ids.tolist())))

    def _image_check(self, index: int) -> int | None:
        try:
            return image_check(self.dataset.raw(index))
        except DataError as error:
            if not is_images_fault(error):
                raise
            return None  # Training reports it, or tolerates it under DATA.MAX_BAD_IMAGES.

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise DataError(
                f"{self.folder} was saved for other views:{indented(changes)}\nRestore these, or save another store."
            )
