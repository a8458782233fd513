"""Encoded bytes to RGB pixels."""

import cv2
import numpy as np

from .errors import DataError
from .ops import Image


def decode(encoded: bytes) -> Image:
    """`[H, W, 3]` uint8 RGB, whatever the file's own colours and depth."""
    image = cv2.imdecode(np.frombuffer(encoded, np.uint8), cv2.IMREAD_COLOR_RGB) if encoded else None
    if image is None:
        raise DataError("it is damaged, cut short or not an image")
    return image
