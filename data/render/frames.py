"""Rendering one frame: an image cropped, resized and augmented as its view says."""

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F

from ..augment.views import Mix, View
from ..shapes import Box, Image
from .ops import apply_op, translate


def resize(image: Image, height: int, width: int, interpolation: str) -> Image:
    """An antialiased resize. torch's uint8 kernel is the fastest that antialiases, which `cv2.resize` does not."""
    if image.shape[:2] == (height, width):
        return image
    if interpolation in ("lanczos", "hamming"):
        return np.array(PIL.Image.fromarray(image).resize((width, height), PIL.Image.Resampling[interpolation.upper()]))
    channels_last = torch.from_numpy(image)[None].permute(0, 3, 1, 2)
    resized = F.interpolate(channels_last, (height, width), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).contiguous().numpy()


def cut(image: Image, box: Box) -> Image:
    return image[box.pixels(image.shape[0], image.shape[1], least=1)]


def render_view(crop: Image, view: View, height: int, width: int, interpolation: str) -> Image:
    """The frame for the pixels of a view's `crop`, before mixing and erasing."""
    if interpolation == "random":
        interpolation = "bilinear" if view.prefers_bilinear else "bicubic"
    frame = resize(crop, height, width, interpolation)
    if any(view.shift):
        frame = translate(frame, *view.shift, fill=(0, 0, 0))
    if view.hflip or view.vflip:
        frame = cv2.flip(frame, -1 if view.hflip and view.vflip else int(view.hflip))
    for name, value in view.ops:
        frame = apply_op(frame, name, value, cubic=interpolation != "bilinear")
    return frame


def mix_frames(frame: Image, partner: Image, mix: Mix, out: Image | None = None) -> tuple[Image, float]:
    """The mixed frame, and the share of it that comes from `frame`. For CutMix, that is counted in whole pixels."""
    if mix.box is None:
        return cv2.addWeighted(frame, mix.weight, partner, 1 - mix.weight, 0, out), mix.weight
    region = mix.box.pixels(frame.shape[0], frame.shape[1])
    mixed = np.empty_like(frame, order="C") if out is None else out
    mixed[:] = frame
    mixed[region] = partner[region]
    return mixed, 1 - partner[region].size / frame.size
