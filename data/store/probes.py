"""Probes: small samples of our draws, decoding and rendering, which a store keeps in its manifest.

Taking them again shows whether a new version of vitkiln or of a library would render other views than the teacher saw.
"""

import base64
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.augment.recipe import Op, Recipe
from vitkiln.data.augment.views import View, draw_view
from vitkiln.data.datasets.images import Images
from vitkiln.data.render.canvas import Canvas, InputFormat, Normalisation
from vitkiln.data.render.frames import cut, resize
from vitkiln.data.render.ops import apply_op
from vitkiln.data.render.paint import Crop, paint
from vitkiln.data.sampling.plan import epoch_content
from vitkiln.data.shapes import Image, Square
from vitkiln.data.sources.copies import original_of
from vitkiln.utils.errors import DataError

_DECODING = "decoding and resizing image"
SIDE = 48
VIEWS = 256
# Nine tenths of a probe's values must be within this many levels of the stored ones. A whole view is allowed more,
# because its operations can magnify the one-level differences between library versions.
STAGE_TOLERANCE, VIEW_TOLERANCE = 2, 10


def take_probes(dataset: Images, recipe: Recipe, first_size: int, match: NDArray[np.int32] | None) -> dict[str, Any]:
    """`first_size` images began the store. `match` has their indices in `dataset`, if those are others."""
    views = [draw_view(recipe, 0, position, 4 / 3) for position in range(VIEWS)]
    order = epoch_content(first_size, recipe.seed, 0)[:8]
    chart = probe_chart()
    frames = {}
    numbers = {number if match is None else int(match[number]): number for number in order.tolist()}
    for index in dataset.fetched([index for index in numbers if index >= 0]):
        with suppress(DataError):
            sample = dataset.sample(index)
            # Training decides what to do about a bad image. A smaller copy is meant to differ a little.
            if not sample.error and not (memoryview(sample.raw).ndim == 1 and original_of(sample.raw)):
                frames[f"{_DECODING} {numbers[index]}"] = resize(sample.image, SIDE, SIDE, "bicubic")
    first_of_each_op: dict[str, Op] = {}
    for view in views:
        for op in view.ops:
            first_of_each_op.setdefault(op.name, op)
    for op in first_of_each_op.values():
        frames[f"the operation {op.name}"] = apply_op(chart[:SIDE, :SIDE].copy(), *op)
    canvas = Canvas(16, Square(SIDE), InputFormat(Normalisation.named()))
    for slot in range(0, 16, 2):
        pair = zip((chart, chart[::-1].copy()), views[slot : slot + 2], strict=True)
        paint(canvas, slot, [Crop(cut(image, view.crop), 4 / 3, view) for image, view in pair], recipe)
    frames |= {f"view {slot}": frame for slot, frame in enumerate(canvas.finish().values.numpy())}
    return {
        "order": order.tolist(),
        "draws": np.mean([_numbers(view) for view in views], axis=0).tolist(),
        "pixels": {name: base64.b64encode(frame[2::6, 2::6].tobytes()).decode() for name, frame in frames.items()},
    }


def find_drift(stored: dict[str, Any], fresh: dict[str, Any]) -> str | None:
    """What differs beyond rounding, if anything."""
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


def probe_chart() -> Image:
    """A test image. It is smooth and has a wide histogram, so that no operation magnifies a small difference much."""
    y, x = np.mgrid[:72, :96]
    waves = [np.sin(x / 7 + y / 19), np.sin(y / 6 - x / 23), np.sin(x / 11) * np.cos(y / 5)]
    return np.asarray(np.stack(waves, axis=2) * 100 + 125.5, np.uint8)


def _numbers(view: View) -> list[float]:
    mix = [view.mix.weight, sum(view.mix.box or ())] if view.mix else [0, 0]
    erased = sum(map(sum, view.erase.boxes)) if view.erase else 0
    return [
        *view.crop,
        *view.shift,
        view.hflip,
        view.vflip,
        len(view.ops),
        sum(op.value for op in view.ops),
        *mix,
        erased,
    ]
