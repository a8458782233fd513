"""The shapes of images and batches, and the geometry of NaFlex grids. An aspect is always width over height."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Image = NDArray[Any]  # `[H, W, C]` uint8, unless a function says otherwise.

# The colour of areas that a rotation or shift uncovers. It is ImageNet's mean under every normalisation, because a
# teacher and its student must see the same pixels.
FILL = (124, 116, 104)


@dataclass(frozen=True)
class Square:
    """The shape of a fixed-size batch."""

    size: int


@dataclass(frozen=True)
class Rectangle:
    """The shape of an aspect bucket's batch."""

    height: int
    width: int


@dataclass(frozen=True)
class Patches:
    """The shape of a NaFlex batch. `flat` patches are `[B, N, P*P*C]`, others `[B, N, P, P, C]`."""

    seq_len: int
    patch_size: int
    flat: bool = True
    # With token dropping or `FILL`, each image gets at least this many patches, and then only so many are kept.
    kept: int | None = field(default=None, repr=False)


# Logit stores and checkpoints record a teacher's shape by its repr, so these names and fields must not change.
Shape = Square | Rectangle | Patches


class Box(NamedTuple):
    """A rectangle in fractions of a frame."""

    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0

    def pixels(self, height: int, width: int, least: int = 0) -> tuple[slice, slice]:
        """Return its rows and columns in a frame of this size, at least `least` of each."""

        def span(start: float, extent: float, size: int) -> slice:
            first = min(round(start * size), size - least)
            return slice(first, min(size, max(first + least, round((start + extent) * size))))

        return span(self.top, self.height, height), span(self.left, self.width, width)


class Region(NamedTuple):
    """The part of an image that will be used, and the size in pixels that this part will be resized to."""

    box: Box
    height: float
    width: float
    takes_planes: bool = False  # Whether decoded pixels may come as `Planes`, for the device to convert.


# Gives the region that is wanted of an image with this aspect. A decoder then need not decode the rest, nor any more
# finely.
Wanted = Callable[[float], Region]


def patch_grid(aspect: float, seq_len: int, at_least: int = 0) -> tuple[int, int]:
    """Return the rows and columns closest to `aspect`, among the grids that fill `seq_len` as far as they can."""

    def nearest_sides(ideal: float) -> set[int]:
        return {min(max(side, 1), seq_len) for side in (math.floor(ideal), math.ceil(ideal))}

    grids = [(rows, seq_len // rows) for rows in nearest_sides(math.sqrt(seq_len / aspect))]
    grids += [(seq_len // columns, columns) for columns in nearest_sides(math.sqrt(seq_len * aspect))]
    # With token dropping, a grid needs `at_least` patches. It may then exceed `seq_len`, since not all are sent.
    grids = [(rows, max(columns, math.ceil(at_least / rows))) for rows, columns in grids]
    return min(sorted(grids), key=lambda grid: abs(math.log(grid[1] / grid[0] / aspect)))


def frame_size(shape: Shape, aspect: float) -> tuple[int, int]:
    """Return the height and width at which a crop of this aspect is rendered. Only NaFlex depends on the aspect."""
    if isinstance(shape, Square):
        return shape.size, shape.size
    if isinstance(shape, Rectangle):
        return shape.height, shape.width
    rows, columns = patch_grid(aspect, shape.seq_len, shape.kept or 0)
    return rows * shape.patch_size, columns * shape.patch_size


def write_patches(frame: Image, out: Image) -> None:
    """Copy `[H, W, C]` into `[N, P, P, C]` row by row, and zero the padding after the last patch."""
    size = out.shape[1]
    rows, columns = frame.shape[0] // size, frame.shape[1] // size
    out[: rows * columns].reshape(rows, columns, size, -1)[:] = frame.reshape(rows, size, columns, -1).swapaxes(1, 2)
    out[rows * columns :] = 0


def patch_positions(grids: NDArray[np.int64], seq_len: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return `patch_coord` and `patch_valid` for `[B, 2]` grids. Coordinates are `[B, N, 2]`, and zero on padding."""
    index = np.arange(seq_len)
    valid = index < grids.prod(axis=1, keepdims=True)
    return np.stack(np.divmod(index * valid, grids[:, 1:]), axis=-1), valid
