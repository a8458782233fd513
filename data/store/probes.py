"""Noticing that a new version of vitkiln or of a library would render other views than the teacher saw.

A store keeps small samples of our draws, decoding and rendering in its manifest. Each job takes them again.
"""

import base64
from contextlib import suppress
from typing import Any

import numpy as np

from vitkiln.data.augment.views import Recipe, View, draw_view
from vitkiln.data.datasets.images import Images
from vitkiln.data.render.canvas import Canvas, InputFormat, Normalisation
from vitkiln.data.render.choice import probe_chart
from vitkiln.data.render.frames import cut, resize
from vitkiln.data.render.ops import apply_op
from vitkiln.data.render.paint import Crop, paint
from vitkiln.data.sampling.plan import epoch_content
from vitkiln.data.shapes import Image, Square
from vitkiln.data.sources.copies import original_of
from vitkiln.data.store.stored_images import Match
from vitkiln.utils.errors import DataError

_DECODING = "decoding and resizing image"
SIDE = 48
VIEWS = 256
# Nine tenths of a sample's values must be within this many levels of the stored ones. A whole view is allowed more,
# because its operations can magnify the one-level differences between library versions.
STAGE_TOLERANCE, VIEW_TOLERANCE = 2, 10


def sample_rendering(dataset: Images, recipe: Recipe, first_size: int, match: Match | None) -> dict[str, Any]:
    """Return the samples for a store that began with `first_size` images. `match` finds those in `dataset`."""
    views = [draw_view(recipe, 0, position, 4 / 3) for position in range(VIEWS)]
    order = epoch_content(first_size, recipe.seed, 0)[:8].tolist()
    frames = _decoded_frames(dataset, order, match) | _augmented_frames(views, recipe)
    return {
        "order": order,
        "draws": np.mean([_as_numbers(view) for view in views], axis=0).tolist(),
        "pixels": {name: base64.b64encode(frame[2::6, 2::6].tobytes()).decode() for name, frame in frames.items()},
    }


def _decoded_frames(dataset: Images, numbers: list[int], match: Match | None) -> dict[str, Image]:
    frames = {}
    number_of = {number if match is None else int(match[number]): number for number in numbers}
    for index in dataset.fetched([index for index in number_of if index >= 0]):
        with suppress(DataError):
            sample = dataset.sample(index)
            # Training decides what to do about a bad image. A smaller copy is meant to differ a little.
            if not sample.error and not (memoryview(sample.raw).ndim == 1 and original_of(sample.raw)):
                frames[f"{_DECODING} {number_of[index]}"] = resize(sample.image, SIDE, SIDE, "bicubic")
    return frames


def _augmented_frames(views: list[View], recipe: Recipe) -> dict[str, Image]:
    """Return the test chart under the first draw of each operation, and in the first 16 views."""
    chart, frames = probe_chart(), {}
    for op in (op for view in views for op in view.ops):
        if (name := f"the operation {op.name}") not in frames:
            frames[name] = apply_op(chart[:SIDE, :SIDE].copy(), *op)
    canvas = Canvas(16, Square(SIDE), InputFormat(Normalisation.named()))
    for slot in range(0, 16, 2):
        pair = zip((chart, chart[::-1].copy()), views[slot : slot + 2], strict=True)
        paint(canvas, slot, [Crop(cut(image, view.crop), 4 / 3, view) for image, view in pair], recipe)
    return frames | {f"view {slot}": frame for slot, frame in enumerate(canvas.finish().values.numpy())}


def find_drift(stored: dict[str, Any], fresh: dict[str, Any]) -> str | None:
    """Return what differs beyond rounding between two results of `sample_rendering`, if anything."""
    same_draws = stored["order"] == fresh["order"] and np.allclose(stored["draws"], fresh["draws"], 0, 1e-7)
    on_one_side = stored["pixels"].keys() ^ fresh["pixels"].keys()
    if not same_draws or not all(name.startswith(_DECODING) for name in on_one_side):
        return "the random draws differ"
    for name in (name for name in stored["pixels"] if name not in on_one_side):
        was, now = (np.frombuffer(base64.b64decode(side["pixels"][name]), np.uint8) for side in (stored, fresh))
        gap = np.quantile(np.abs(was.astype(int) - now), 0.9)
        if gap > (VIEW_TOLERANCE if name.startswith("view") else STAGE_TOLERANCE):
            return f"{name} differs by {gap:.0f} levels"
    return None


def _as_numbers(view: View) -> list[float]:
    ops = [len(view.ops), sum(op.value for op in view.ops)]
    mix = [view.mix.weight, sum(view.mix.box or ())] if view.mix else [0, 0]
    erased = sum(map(sum, view.erase.boxes)) if view.erase else 0
    return [*view.crop, *view.shift, view.hflip, view.vflip, *ops, *mix, erased]
