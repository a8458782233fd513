"""The workers' job: turn a `Work` into one uint8 batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from torch.utils.data import Dataset

from .dataset import ImageDataset
from .erasing import erased_pixels
from .errors import DataError
from .ops import Image
from .patches import frame_size
from .pixels import Canvas, Normalisation
from .plan import Square
from .recipe import Recipe
from .render import EVAL_CROP, cut, mix_frames, render_centre, render_view, resize
from .sampler import Work
from .views import Box, View, draw_view


@dataclass(frozen=True)
class Look:
    """How one model wants its pixels, apart from their shape."""

    normalisation: Normalisation
    interpolation: str = "bicubic"


def start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # Workers already fill the cores.


class Batches(Dataset[Any]):
    """A data set whose index is a `Work` and whose item is the fields of a batch."""

    def __init__(self, dataset: ImageDataset, look: Look) -> None:
        self.dataset, self.look = dataset, look

    def __getitem__(self, work: Work) -> dict[str, Any] | DataError:
        try:
            fields = self.render(work)
        except DataError as error:
            # Returned, because torch would wrap a raised error in the worker's traceback.
            return error
        facts = {"step": work.step, "positions": work.positions, "ends_step": work.ends_step}
        return {"ids": work.ids, "labels": self.dataset.labels_of(work.ids), **facts, **fields}

    def render(self, work: Work) -> dict[str, Any]:
        raise NotImplementedError


class TrainBatches(Batches):
    def __init__(self, dataset: ImageDataset, look: Look, recipe: Recipe) -> None:
        super().__init__(dataset, look)
        self.recipe = recipe

    def render(self, work: Work) -> dict[str, Any]:
        count, unit = len(work.ids), 2 if self.recipe.mixing else 1
        canvas = Canvas(count, work.step.shape, self.look.normalisation)
        weights: list[float] = []
        for slot in range(0, count, unit):
            images = [self.dataset.image(index) for index in work.ids[slot : slot + unit]]
            views = [
                draw_view(self.recipe, work.epoch, position, image.shape[1] / image.shape[0], work.step.start)
                for position, image in zip(work.positions[slot : slot + unit].tolist(), images, strict=True)
            ]
            weights += paint(canvas, slot, images, views, self.look.interpolation, self.recipe)
        fields: dict[str, Any] = {"samples": canvas.finish()}
        if self.recipe.mixing:
            fields["mix_weights"] = np.array(weights, np.float32)
        return fields


def paint(
    canvas: Canvas, slot: int, images: Sequence[Image], views: Sequence[View], interpolation: str, recipe: Recipe
) -> list[float]:
    """Renders one image or a pair from `slot` on. Returns the share of each frame that is its own image."""
    aspects = [
        view.crop.width * image.shape[1] / (view.crop.height * image.shape[0])
        for image, view in zip(images, views, strict=True)
    ]
    if any(view.mix for view in views):
        aspects = [math.sqrt(aspects[0] * aspects[1])] * 2
    frames = [
        render_view(image, view, *frame_size(canvas.shape, aspect), interpolation)
        for image, view, aspect in zip(images, views, aspects, strict=True)
    ]
    weights = []
    for own, view in enumerate(views):
        frame, weight = mix_frames(frames[own], frames[1 - own], view.mix) if view.mix else (frames[own], 1.0)
        canvas.put(slot + own, frame)
        if view.erase and recipe.erasing:
            height, width = frame.shape[:2]
            canvas.erase(slot + own, *erased_pixels(view.erase, recipe.erasing.mode, height, width, canvas.shape))
        weights.append(weight)
    return weights


class EvalBatches(Batches):
    def __init__(self, dataset: ImageDataset, look: Look, crop: bool) -> None:
        super().__init__(dataset, look)
        self.crop = crop

    def render(self, work: Work) -> dict[str, Any]:
        shape, interpolation = work.step.shape, self.look.interpolation.replace("random", "bilinear")
        canvas = Canvas(len(work.ids), shape, self.look.normalisation)
        margin = (1 - EVAL_CROP) / 2
        for slot, index in enumerate(work.ids):
            image = self.dataset.image(index)
            if self.crop and isinstance(shape, Square):
                canvas.put(slot, render_centre(image, shape.size, interpolation))
            else:
                size = frame_size(shape, image.shape[1] / image.shape[0])
                kept = cut(image, Box(margin, margin, EVAL_CROP, EVAL_CROP)) if self.crop else image
                canvas.put(slot, resize(kept, *size, interpolation))
        return {"samples": canvas.finish()}
