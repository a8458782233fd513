"""NaFlex geometry: the grid for an aspect, and a frame cut into patches."""

import math

import numpy as np

from .ops import Image
from .plan import Rectangle, Shape, Square


def patch_grid(aspect: float, seq_len: int) -> tuple[int, int]:
    """Rows and columns: of the grids that fill `seq_len` as far as they can, the one closest to `aspect`."""

    def around(ideal: float) -> set[int]:
        return {min(max(side, 1), seq_len) for side in (math.floor(ideal), math.ceil(ideal))}

    grids = [(rows, seq_len // rows) for rows in around(math.sqrt(seq_len / aspect))]
    grids += [(seq_len // columns, columns) for columns in around(math.sqrt(seq_len * aspect))]
    return min(sorted(grids), key=lambda grid: abs(math.log(grid[1] / grid[0] / aspect)))


def frame_size(shape: Shape, aspect: float) -> tuple[int, int]:
    """Height and width in pixels at which content of this aspect is rendered."""
    if isinstance(shape, Square):
        return shape.size, shape.size
    if isinstance(shape, Rectangle):
        return shape.height, shape.width
    rows, columns = patch_grid(aspect, shape.seq_len)
    return rows * shape.patch_size, columns * shape.patch_size


def write_patches(frame: Image, out: Image) -> None:
    """Copies `[H, W, C]` into `[N, P, P, C]` row by row, and zeroes the padding."""
    size = out.shape[1]
    rows, columns = frame.shape[0] // size, frame.shape[1] // size
    out[: rows * columns].reshape(rows, columns, size, -1)[:] = frame.reshape(rows, size, columns, -1).swapaxes(1, 2)
    out[rows * columns :] = 0


def patch_positions(grids: Image, seq_len: int) -> tuple[Image, Image]:
    """For `[B, 2]` grids: `patch_coord` `[B, N, 2]` as (row, column), zero on padding, and `patch_valid`."""
    index = np.arange(seq_len)
    valid = index < grids.prod(axis=1, keepdims=True)
    return np.stack(np.divmod(index * valid, grids[:, 1:]), axis=-1), valid
