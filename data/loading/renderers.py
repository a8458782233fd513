"""How a batch's images are read and rendered: augmented for training, or cropped for evaluation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import ClassVar

import numpy as np

from ..augment.recipe import Recipe
from ..augment.views import draw_crop, draw_uncropped_views
from ..datasets.images import Images, Sample
from ..render.canvas import Canvas
from ..render.evaluation import EvalCrop, eval_region, paint_for_evaluation
from ..render.frames import cut
from ..render.paint import Crop, paint
from ..sampling.samplers import BatchRequest
from ..shapes import Box, Patches, Region, Shape, frame_size
from .batch import Fields

# A mixed pair shares a NaFlex grid. With the usual range of crop aspects, that stretches a side by up to this much.
_PAIR_STRETCH = 1.16


@dataclass(frozen=True)
class TrainRenderer:
    recipe: Recipe
    bad_image_hint: ClassVar[str] = "Replace it, or set DATA.MAX_BAD_IMAGES to train without it."

    @property
    def decodes_regions(self) -> bool:
        """With repeats, one decode of the whole image serves several crops."""
        return self.recipe.repeats == 1

    def load(self, dataset: Images, request: BatchRequest, shapes: Sequence[Shape] | None) -> Iterator[Sample]:
        """Each sample's image is its crop, fine enough for all of `shapes`. Without `shapes` it is the whole image."""
        ids = request.ids.tolist()
        if shapes is None:
            # The views of an image are neighbours, with at most its partner's in between, so two cached images suffice.
            return map(lru_cache(2)(dataset.sample) if self.recipe.repeats > 1 else dataset.sample, ids)

        def wanted(position: int, aspect: float) -> Region:
            box = draw_crop(self.recipe, request.epoch, position, aspect)
            height, width = map(
                max, zip(*(frame_size(shape, aspect * box.width / box.height) for shape in shapes), strict=True)
            )
            stretch = 1.0
            if self.recipe.mixing and any(isinstance(shape, Patches) for shape in shapes):
                stretch = math.inf if self.recipe.follow_aspect else _PAIR_STRETCH
            return Region(box, stretch * height, stretch * width)

        return map(dataset.sample, ids, (partial(wanted, position) for position in request.positions.tolist()))

    def render(
        self, request: BatchRequest, samples: Iterator[Sample], canvases: Sequence[Canvas], whole: bool
    ) -> Fields:
        """Draws each view once, and paints it on every canvas. `whole` says that the images are not yet cropped."""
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
                crops.append(Crop(cut(sample.image, view.crop) if whole else sample.image, sample.aspect, view))
            mix_weights += paint(canvases[0], slot, crops, self.recipe)
            for canvas in canvases[1:]:
                paint(canvas, slot, crops, self.recipe)
        return {"mix_weights": np.array(mix_weights, np.float32)} if self.recipe.mixing else {}


@dataclass(frozen=True)
class EvalRenderer:
    crops: Sequence[EvalCrop]  # One for each rendering of the batch. The last also serves any further ones.
    bad_image_hint: ClassVar[str] = "Replace or remove it: evaluation skips no image."
    decodes_regions: ClassVar[bool] = True

    def load(self, dataset: Images, request: BatchRequest, shapes: Sequence[Shape] | None) -> Iterator[Sample]:
        """Each sample's image is whole, and fine enough for all of `shapes`. Without `shapes` it has its full size."""

        def wanted(aspect: float) -> Region:
            regions = [eval_region(shape, self._crop(number), aspect) for number, shape in enumerate(shapes or ())]
            return Region(Box(), max(region.height for region in regions), max(region.width for region in regions))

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
