"""The workers' job: reading and rendering the images of a `BatchRequest` into one batch of uint8 pixels."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from vitkiln.data.augment.views import Recipe, draw_crop, draw_uncropped_views
from vitkiln.data.datasets.images import ImageDataset, Images, Sample
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.base import Label
from vitkiln.data.loading.batch import RESERVED_FIELDS, Fields
from vitkiln.data.loading.parts import BatchPart, StoredLogits
from vitkiln.data.render.canvas import Canvas, InputFormat
from vitkiln.data.render.crops import CropBuffer, DeviceCanvas
from vitkiln.data.render.frames import EvalCrop, cut, eval_region
from vitkiln.data.render.paint import Crop, paint, paint_for_evaluation
from vitkiln.data.sampling.plan import Step
from vitkiln.data.sampling.samplers import BatchRequest
from vitkiln.data.shapes import Box, Patches, Region, Shape, frame_size
from vitkiln.utils.errors import DataError, StorageError, VitkilnError
from vitkiln.utils.shared_buffers import pool_of
from vitkiln.utils.user_code import user_code

# A mixed pair shares a NaFlex grid. With the usual range of crop aspects, that stretches a side by up to this much.
_PAIR_STRETCH = 1.16


def _whole_planes(_: float) -> Region:
    return Region(Box(), math.inf, math.inf, takes_planes=True)


@dataclass(frozen=True)
class TrainRenderer:
    recipe: Recipe
    bad_image_hint: ClassVar[str] = "Replace it, or set DATA.MAX_BAD_IMAGES to train without it."

    @property
    def shares_images(self) -> bool:
        """With repeats, one decode of the whole image serves several crops."""
        return self.recipe.repeats > 1

    def load(
        self, dataset: Images, request: BatchRequest, shapes: Sequence[Shape] | None, takes_planes: bool = False
    ) -> Iterator[Sample]:
        """Decode each sample's crop, finely enough for all of `shapes`. Without `shapes`, decode the whole image."""
        ids = request.ids.tolist()
        if shapes is None:
            whole = partial(dataset.sample, needed=_whole_planes) if takes_planes else dataset.sample
            # The views of an image are neighbours, with at most its partner's in between, so two cached images suffice.
            return map(lru_cache(2)(whole) if self.shares_images else whole, ids)
        stretch = 1.0
        if self.recipe.mixing and any(isinstance(shape, Patches) for shape in shapes):
            stretch = math.inf if self.recipe.follow_aspect else _PAIR_STRETCH

        @cache  # The decoded cache asks once to read, and once to cut.
        def wanted(position: int, aspect: float) -> Region:
            box = draw_crop(self.recipe, request.epoch, position, aspect)
            heights, widths = zip(
                *[frame_size(shape, aspect * box.width / box.height) for shape in shapes], strict=True
            )
            return Region(box, stretch * max(heights), stretch * max(widths), takes_planes)

        return map(dataset.sample, ids, (partial(wanted, position) for position in request.positions.tolist()))

    def render(
        self, request: BatchRequest, samples: Iterator[Sample], canvases: Sequence[Canvas], whole: bool
    ) -> Fields:
        """Draw each view once, and paint it on every canvas. `whole` says that the images are not yet cropped."""
        group_size = 2 if self.recipe.mixing else 1
        mix_weights: list[float] = []
        views = draw_uncropped_views(self.recipe, request.epoch, request.positions.tolist(), request.step.start)
        # If the decoder has already cut the crop, its box is only needed to choose a NaFlex grid.
        needs_crops = whole or any(isinstance(canvas.shape, Patches) for canvas in canvases)
        for slot in range(0, len(request.ids), group_size):
            group, crops = [next(samples) for _ in range(group_size)], []
            for view, sample in zip(views[slot : slot + group_size], group, strict=True):
                if needs_crops:
                    view = replace(view, crop=draw_crop(self.recipe, *view.place[1:], sample.aspect))
                if group[0].error or group[-1].error:  # Never mix the blank of an unreadable image into its partner.
                    view = replace(view, mix=None)
                if self.shares_images:
                    crops.append(Crop(sample.image, sample.aspect, view, view.crop))
                else:
                    crops.append(Crop(cut(sample.image, view.crop) if whole else sample.image, sample.aspect, view))
            mix_weights += paint(canvases[0], slot, crops, self.recipe)
            for canvas in canvases[1:]:
                paint(canvas, slot, crops, self.recipe)
        return {"mix_weights": np.array(mix_weights, np.float32)} if self.recipe.mixing else {}


@dataclass(frozen=True)
class EvalRenderer:
    crops: Sequence[EvalCrop]  # One for each rendering of the batch. The last also serves any further ones.
    bad_image_hint: ClassVar[str] = "Replace or remove it: evaluation skips no image."
    shares_images: ClassVar[bool] = False

    def load(
        self, dataset: Images, request: BatchRequest, shapes: Sequence[Shape] | None, takes_planes: bool = False
    ) -> Iterator[Sample]:
        """Decode each whole image, finely enough for all of `shapes`. Without `shapes`, decode it at its full size."""

        def wanted(aspect: float) -> Region:
            regions = [eval_region(shape, self._crop(number), aspect) for number, shape in enumerate(shapes or ())]
            height, width = max(region.height for region in regions), max(region.width for region in regions)
            return Region(Box(), height, width, takes_planes)

        return (dataset.sample(index, wanted if shapes else None) for index in request.ids.tolist())

    def render(
        self, request: BatchRequest, samples: Iterator[Sample], canvases: Sequence[Canvas], whole: bool
    ) -> Fields:
        for slot, sample in enumerate(samples):
            for number, canvas in enumerate(canvases):
                paint_for_evaluation(canvas, slot, sample.image, sample.size, self._crop(number))
        return {}

    def _crop(self, rendering: int) -> EvalCrop:
        return self.crops[min(rendering, len(self.crops) - 1)]


@dataclass
class BatchBuilder(Dataset[Fields | VitkilnError]):
    """A torch data set whose index is a `BatchRequest`, and whose item is the fields of a whole batch."""

    dataset: Images
    input_format: InputFormat
    renderer: TrainRenderer | EvalRenderer
    parts: Sequence[BatchPart] = ()
    max_bad_images: int = 0
    on_device: bool = False  # Whether the prefetcher renders, and the batch holds only its crops.

    def __getitem__(self, request: BatchRequest) -> Fields | VitkilnError:
        if not len(request.ids):
            return {}
        shapes = None if self._needs_whole_images else [shape for shape, _ in self._renderings(request).values()]
        # A user's subclass or part may look at the pixels, and then needs RGB.
        is_plain = type(self.dataset).sample is ImageDataset.sample
        takes_planes = self.on_device and is_plain and not any(part.needs_whole_image for part in self.parts)
        try:
            with self.dataset.fetching(request.ids.tolist()):
                return self.build(request, self.renderer.load(self.dataset, request, shapes, takes_planes))
        except StorageError as error:
            return error

    @property
    def _needs_whole_images(self) -> bool:
        return self.renderer.shares_images or any(part.needs_whole_image for part in self.parts)

    @property
    def interpolations(self) -> tuple[str, ...]:
        of_parts = [input_format for part in self.parts for _, input_format in part.renderings().values()]
        return tuple(sorted({input_format.interpolation for input_format in (self.input_format, *of_parts)}))

    def _renderings(self, request: BatchRequest) -> dict[str, tuple[Shape, InputFormat]]:
        renderings = {"samples": (request.step.shape, self.input_format)}
        for part in self.parts:
            renderings |= part.renderings()
        return renderings

    def build(self, request: BatchRequest, samples: Iterator[Sample]) -> Fields | VitkilnError:
        """Return the batch's fields, or a `DataError`. If it were raised, torch would bury it in a traceback."""
        try:
            return self._build(request, samples)
        except DataError as error:
            return error

    def _build(self, request: BatchRequest, samples: Iterator[Sample]) -> Fields:
        labels: list[Label] = []
        errors: list[str | None] = []
        kept: list[list[Any]] = [[] for _ in self.parts]

        def noted_samples() -> Iterator[Sample]:
            """Yield them one at a time, so that a batch of large photos is never in memory all at once."""
            for index, sample in zip(request.ids.tolist(), samples, strict=True):
                if sample.error and not self.max_bad_images:
                    raise DataError(f"{sample.error} {self.renderer.bad_image_hint}")
                labels.append(sample.label)
                errors.append(sample.error)
                for part, values in zip(self.parts, kept, strict=True):
                    with user_code(f"the batch part {type(part).__name__}, at item {index}"):
                        values.append(part.keep(sample))
                yield sample

        count, renderings, allocate = len(request.ids), self._renderings(request), pool_of(os.getpid()).take
        canvases: list[Canvas]
        if self.on_device:
            shapes = [shape for shape, _ in renderings.values()]
            buffer = CropBuffer(count, shapes, self.renderer.shares_images, allocate)
            canvases = [DeviceCanvas(count, *rendering, buffer) for rendering in renderings.values()]
        else:
            canvases = [Canvas(count, *rendering, allocate) for rendering in renderings.values()]
        fields = self.renderer.render(request, noted_samples(), canvases, self._needs_whole_images)
        pixels = {name: canvas.finish() for name, canvas in zip(renderings, canvases, strict=True)}
        # The prefetcher replaces the crops with all renderings.
        fields |= dict.fromkeys(pixels) | {"samples": buffer.finish(pixels)} if self.on_device else pixels
        fields["labels"] = self.dataset.target.collate(labels, len(self.dataset.classes))
        fields |= {"ids": request.ids, "positions": request.positions}
        fields |= {"step": request.step, "ends_step": request.ends_step}
        if any(errors):
            fields["bad_images"] = {int(request.ids[slot]): error for slot, error in enumerate(errors) if error}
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


class WholeStream(IterableDataset[Fields | VitkilnError]):
    """The batches of one pass. It takes the place of a sampler, since no requests can be made ahead of reading."""

    def __init__(self, builder: BatchBuilder, stream: StreamImages, shape: Shape, batch_size: int) -> None:
        self._builder, self._stream, self._shape, self._batch_size = builder, stream, shape, batch_size

    def set_epoch(self, epoch: int) -> None:
        """Do nothing. Evaluation is the same in every epoch, but training loops call this on both loaders."""

    def __iter__(self) -> Iterator[Fields | VitkilnError]:
        items = enumerate(self._stream.one_pass())
        while chunk := list(itertools.islice(items, self._batch_size)):
            ids = np.array([index for index, _ in chunk])
            request = BatchRequest(0, Step(chunk[0][0], len(ids), self._shape), ids, ids)
            yield self._builder.build(request, itertools.starmap(self._stream.to_sample, chunk))
