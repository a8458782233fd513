"""Batch parts: what a batch holds besides images and labels. The text part is in text.py."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitkiln.utils.errors import DataError

from ..datasets.images import Images, Sample
from ..logits.patches import PatchFormat
from ..logits.reader import StoreReader
from ..logits.records import image_check
from ..logits.validation import ValidationOutputs
from ..render.canvas import InputFormat
from ..sampling.samplers import BatchRequest
from ..shapes import Shape
from .batch import Fields


class BatchPart:
    """Adds fields to each batch. It runs in the loader's workers, so it must be picklable and keep no state.

    Arrays and tensors among its fields move to the device. A field that `Batch` has no attribute for is found in
    `batch.extras`.
    """

    # If `keep` does not look at `sample.image`, set this to False. Only the crop is then decoded, which is faster.
    needs_whole_image = True

    def keep(self, sample: Sample) -> Any:
        """What `fields` needs of one sample. This is called while the sample's image is still in memory."""
        return None

    def fields(self, request: BatchRequest, kept: Sequence[Any]) -> Fields:
        """`request.ids` are the images' indices in the data set, and `kept` has the result of `keep` for each."""
        return {}

    def renderings(self) -> dict[str, tuple[Shape, InputFormat]]:
        """Fields that hold the same views once more, at another shape or in another format, from the same decode."""
        return {}

    def decode_on_device(self, fields: Fields) -> None:
        """May change the batch's fields once they are on the device, for what is cheaper to make there than to send."""


@dataclass(frozen=True)
class RequiredLabels(BatchPart):
    """Adds nothing, but refuses an image that has only a caption. Its label, -1, would index the last class."""

    needs_whole_image = False
    dataset: Images

    def keep(self, sample: Sample) -> bool:
        return self.dataset.target.lacks_label(sample.label)

    def fields(self, request: BatchRequest, kept: Sequence[bool]) -> Fields:
        if any(kept):
            raise DataError(
                f"{self.dataset.name(request.ids[kept.index(True)])} has a caption but no class. To train on "
                "captions, set TEXT.ENABLED. Validation always needs classes."
            )
        return {}


@dataclass(frozen=True)
class TeacherInput(BatchPart):
    """For an online teacher: each view at the teacher's own size and normalisation."""

    needs_whole_image = False
    shape: Shape
    input_format: InputFormat
    field: str = "teacher_samples"

    def renderings(self) -> dict[str, tuple[Shape, InputFormat]]:
        return {self.field: (self.shape, self.input_format)}


class ImageChecks(BatchPart):
    """For saving logits: a checksum of each image, which the store keeps beside the teacher's output."""

    needs_whole_image = False

    def keep(self, sample: Sample) -> int:
        return image_check(sample.raw)

    def fields(self, request: BatchRequest, kept: Sequence[int]) -> Fields:
        return {"image_checks": np.array(kept)}


@dataclass(frozen=True)
class StoredLogits(BatchPart):
    """The teacher's stored output for each view. The store first checks that it was made from these very images."""

    needs_whole_image = False
    store: StoreReader | ValidationOutputs

    def keep(self, sample: Sample) -> int | None:
        return None if sample.error else image_check(sample.raw)

    def fields(self, request: BatchRequest, kept: Sequence[int | None]) -> Fields:
        return self.store.read(request.epoch, request.positions, request.ids, kept)

    def decode_on_device(self, fields: Fields) -> None:
        for format in self.store.formats.values() if isinstance(self.store, StoreReader) else ():
            if isinstance(format, PatchFormat):
                fields[format.field] = format.expand(fields[format.field])
