"""`DATA.RENDER`: whether the workers or the device render batches, and the comparison on which `auto` decides."""

from functools import cache

import numpy as np
import torch

from vitkiln.data.augment.policy import Op
from vitkiln.data.augment.views import Mix, View
from vitkiln.data.render.canvas import Canvas, InputFormat, Normalisation
from vitkiln.data.render.crops import CropBuffer, DeviceCanvas
from vitkiln.data.render.device import render
from vitkiln.data.render.frames import PILLOW_FILTERS, training_frame
from vitkiln.data.shapes import Box, Image, Patches, Region, frame_size
from vitkiln.data.sources.copies import Original, pixels_copy, read_pixels
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.torch_internals import shared_bytes

MOST_LEVELS = 1.0  # By which any of the compared views may differ, on average.
# One operation for each function that the device has.
_OPS = {"autocontrast": 0, "equalize": 0, "contrast": 1.6, "brightness": 0.7, "color": 1.8, "sharpness": 1.9}
_OPS |= {"blur": 0.03, "rotate": 20, "shear_x": 0.2, "translate_y": 0.3}


def renders_on_device(asked: str, device: torch.device, interpolations: tuple[str, ...]) -> bool:
    if asked == "device" and (reason := _lacking_filter(interpolations)):
        raise DataError(f"DATA.RENDER is device, but {reason}. Set it to auto.")
    return _auto(device, interpolations) if asked == "auto" and device.type != "cpu" else asked == "device"


@cache
def _auto(device: torch.device, interpolations: tuple[str, ...]) -> bool:
    """Decide, and say so once."""
    if reason := why_not_on(device, interpolations):
        log.warning(f"The workers render the batches, because {reason}.")
    else:
        log.info(f"Batches are rendered on {device}, whose test views equal the workers'.")
    return not reason


def _lacking_filter(interpolations: tuple[str, ...]) -> str:
    return next((f"only workers can resize with {name}" for name in interpolations if name in PILLOW_FILTERS), "")


def why_not_on(device: torch.device, interpolations: tuple[str, ...]) -> str:
    """Return what keeps the device from rendering, or nothing."""
    if reason := _lacking_filter(interpolations):
        return reason
    try:
        gap = largest_difference(device)
    except (RuntimeError, TypeError) as error:  # It lacks an operation or a type.
        return f"{device} cannot render a test view ({str(error).strip().splitlines()[0]})"
    return "" if gap <= MOST_LEVELS else f"a test view from {device} differs from theirs by {gap:.1f} levels"


def largest_difference(device: torch.device) -> float:
    """Render some views both ways, and return the mean difference in levels of the one that differs the most."""
    shape, input_format, chart = Patches(30, 8, kept=28), InputFormat(Normalisation.named()), probe_chart()
    planes, _ = read_pixels(pixels_copy(chart, Original(1, 1, 0)), lambda _: Region(Box(), 1, 1, takes_planes=True))
    views = [View(Box(0.1, 0.2, 0.8, 0.7), hflip=True, ops=(Op(*op),)) for op in _OPS.items()]
    views += [View(Box(), (0.1, -0.1), mix=Mix(0.3)), View(Box(), vflip=True, mix=Mix(0.8, Box(0.2, 0.3, 0.5, 0.4)))]
    buffer = CropBuffer(len(views), [shape], False, shared_bytes)
    canvases = Canvas(len(views), shape, input_format), DeviceCanvas(len(views), shape, input_format, buffer)
    for slot in range(0, len(views), 2):
        size = frame_size(shape, 0.7 + slot / 10)
        pair = zip((chart, planes), views[slot : slot + 2], ("bilinear", "bicubic"), strict=True)
        frames = [training_frame(image, view.crop, view, *size, name) for image, view, name in pair]
        for canvas in canvases:
            canvas.draw(slot, frames)
    rendered = render(buffer.finish({"": canvases[1].finish()}), lambda array: torch.as_tensor(array).to(device))
    gaps = rendered[""].values.cpu().float() - canvases[0].finish().values
    return float(gaps.abs().flatten(1).mean(1).max())


def probe_chart() -> Image:
    """Return a smooth test image with a wide histogram, on which no operation magnifies a small difference much."""
    y, x = np.mgrid[:72, :96]
    waves = [np.sin(x / 7 + y / 19), np.sin(y / 6 - x / 23), np.sin(x / 11) * np.cos(y / 5)]
    return np.asarray(np.stack(waves, axis=2) * 100 + 125.5, np.uint8)
