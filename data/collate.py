"""The workers' job: turn a `Work` into one uint8 batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from torch.utils.data import Dataset

from .dataset import ImageDataset
from .erasing import erased_pixels
from .errors import DataError
from .ops import FILL, Image
from .patches import frame_size
from .pixels import Canvas, Normalisation
from .plan import Shape, Square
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

    def __init__(self, dataset: ImageDataset, look: Look, bad_budget: int = 0) -> None:
        self.dataset, self.look, self.bad_budget = dataset, look, bad_budget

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
    """With an online `teacher`, each view is decoded once and rendered a second time in its shape and look."""

    def __init__(
        self,
        dataset: ImageDataset,
        look: Look,
        recipe: Recipe,
        bad_budget: int = 0,
        teacher: tuple[Shape, Look] | None = None,
    ) -> None:
        super().__init__(dataset, look, bad_budget)
        self.recipe, self.teacher = recipe, teacher

    def render(self, work: Work) -> dict[str, Any]:
        return self.render_encoded(work, [self.dataset.read_or_empty(index) for index in work.ids])

    def render_encoded(self, work: Work, encoded: Sequence[bytes]) -> dict[str, Any]:
        count, unit = len(work.ids), 2 if self.recipe.mixing else 1
        outputs = {"samples": (work.step.shape, self.look)} | (
            {"teacher_samples": self.teacher} if self.teacher else {}
        )
        canvases = {name: Canvas(count, shape, look.normalisation) for name, (shape, look) in outputs.items()}
        weights: dict[str, list[float]] = {name: [] for name in outputs}
        bad: dict[int, str] = {}
        for first in range(0, count, unit):
            slots = range(first, first + unit)
            images = [self._image(int(work.ids[slot]), encoded[slot], bad) for slot in slots]
            views = [
                draw_view(self.recipe, work.epoch, int(work.positions[slot]), _aspect(image), work.step.start)
                for slot, image in zip(slots, images, strict=True)
            ]
            if bad and any(work.ids[slot] in bad for slot in slots):
                views = [replace(view, mix=None) for view in views]
            for name, (_, look) in outputs.items():
                weights[name] += paint(canvases[name], first, images, views, look.interpolation, self.recipe)
        fields: dict[str, Any] = {name: canvas.finish() for name, canvas in canvases.items()}
        if self.recipe.mixing:
            fields["mix_weights"] = np.array(weights["samples"], np.float32)
        if bad:
            fields |= {"bad_images": bad, "weights": np.isin(work.ids, list(bad), invert=True).astype(np.float32)}
        return fields

    def _image(self, index: int, encoded: bytes, bad: dict[int, str]) -> Image:
        """Under a budget, a blank keeps an unreadable image's place, so that all ranks keep the same steps."""
        try:
            return self.dataset.image(index, encoded)
        except DataError as error:
            if not self.bad_budget:
                raise DataError(f"{error} Replace it, or set DATA.MAX_BAD_IMAGES to train without it.") from None
            bad[index] = str(error)
            return np.full((8, 8, 3), FILL, np.uint8)


def _aspect(image: Image) -> float:
    return float(image.shape[1] / image.shape[0])


def paint(
    canvas: Canvas, slot: int, images: Sequence[Image], views: Sequence[View], interpolation: str, recipe: Recipe
) -> list[float]:
    """Renders one image or a pair from `slot` on. Returns the share of each frame that is its own image."""
    aspects = [_aspect(image) * view.crop.width / view.crop.height for image, view in zip(images, views, strict=True)]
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
            try:
                image = self.dataset.image(index)
            except DataError as error:
                raise DataError(f"{error} Replace or remove it: evaluation skips no image.") from None
            if self.crop and isinstance(shape, Square):
                canvas.put(slot, render_centre(image, shape.size, interpolation))
            else:
                size = frame_size(shape, _aspect(image))
                kept = cut(image, Box(margin, margin, EVAL_CROP, EVAL_CROP)) if self.crop else image
                canvas.put(slot, resize(kept, *size, interpolation))
        return {"samples": canvas.finish()}
