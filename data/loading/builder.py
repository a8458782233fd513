"""The workers' job: turning a `BatchRequest` into one batch of uint8 pixels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from vitkiln.utils.errors import DataError, StorageError, VitkilnError
from vitkiln.utils.shared_buffers import pool_of
from vitkiln.utils.user_code import user_code

from ..datasets.images import Images, Sample
from ..render.canvas import Canvas, InputFormat
from ..sampling.samplers import BatchRequest
from ..shapes import Shape
from ..targets.base import Label
from .batch import RESERVED_FIELDS, Fields
from .parts import BatchPart, StoredLogits
from .renderers import EvalRenderer, TrainRenderer


@dataclass
class BatchBuilder(Dataset[Fields | VitkilnError]):
    """A torch data set whose index is a `BatchRequest`, and whose item is the fields of a whole batch."""

    dataset: Images
    input_format: InputFormat
    renderer: TrainRenderer | EvalRenderer
    parts: Sequence[BatchPart] = ()
    max_bad_images: int = 0

    def __getitem__(self, request: BatchRequest) -> Fields | VitkilnError:
        if not len(request.ids):
            return {}
        shapes = None if self._needs_whole_images else [shape for shape, _ in self._renderings(request).values()]
        try:
            with self.dataset.fetching(request.ids.tolist()):
                return self.build(request, self.renderer.load(self.dataset, request, shapes))
        except StorageError as error:
            return error

    @property
    def _needs_whole_images(self) -> bool:
        return not self.renderer.decodes_regions or any(part.needs_whole_image for part in self.parts)

    def _renderings(self, request: BatchRequest) -> dict[str, tuple[Shape, InputFormat]]:
        renderings = {"samples": (request.step.shape, self.input_format)}
        for part in self.parts:
            renderings |= part.renderings()
        return renderings

    def build(self, request: BatchRequest, samples: Iterator[Sample]) -> Fields | VitkilnError:
        """A `DataError` is returned and not raised, because torch would bury its message in the worker's traceback."""
        try:
            return self._build(request, samples)
        except DataError as error:
            return error

    def _build(self, request: BatchRequest, samples: Iterator[Sample]) -> Fields:
        labels: list[Label] = []
        errors: list[str | None] = []
        kept: list[list[Any]] = [[] for _ in self.parts]

        def noted_samples() -> Iterator[Sample]:
            """Hands them on one at a time, so that a batch of large photos is never in memory all at once."""
            for index, sample in zip(request.ids.tolist(), samples, strict=True):
                if sample.error and not self.max_bad_images:
                    raise DataError(f"{sample.error} {self.renderer.bad_image_hint}")
                labels.append(sample.label)
                errors.append(sample.error)
                for part, values in zip(self.parts, kept, strict=True):
                    with user_code(f"the batch part {type(part).__name__}, at item {index}"):
                        values.append(part.keep(sample))
                yield sample

        allocate = pool_of(os.getpid()).take
        canvases = {
            name: Canvas(len(request.ids), *rendering, allocate)
            for name, rendering in self._renderings(request).items()
        }
        fields = self.renderer.render(request, noted_samples(), list(canvases.values()), self._needs_whole_images)
        fields |= {name: canvas.finish() for name, canvas in canvases.items()}
        fields["labels"] = self.dataset.target.collate(labels, len(self.dataset.classes))
        fields |= {"ids": request.ids, "positions": request.positions}
        fields |= {"step": request.step, "ends_step": request.ends_step}
        if any(errors):
            fields["bad_images"] = {
                index: error for index, error in zip(request.ids.tolist(), errors, strict=True) if error
            }
        if any(errors) or request.is_filler:
            fields["weights"] = np.array([not (error or request.is_filler) for error in errors], np.float32)
            is_taught = any(isinstance(part, StoredLogits) for part in self.parts)
            if is_taught and "mix_weights" in fields:
                # An unreadable image's partner is shown unmixed, but its stored outputs may be those of the mix.
                fields["weights"] = fields["weights"].reshape(-1, 2).min(1).repeat(2)

        for part, values in zip(self.parts, kept, strict=True):
            with user_code(f"the batch part {type(part).__name__}"):
                added = part.fields(request, values)
            if not isinstance(added, dict):
                raise DataError(f"{type(part).__name__}.fields must return a dict, not {type(added).__name__}.")
            if taken := added.keys() & {*fields, *RESERVED_FIELDS}:
                raise DataError(
                    f"{type(part).__name__} adds the field {taken.pop()}, which batches already have. Rename it."
                )
            fields |= added
        return fields
