"""An epoch of a store is a list of segments. Each has its own images, pairs and records, and never changes.

Segment 0 shows all images that the store began with. Each later one shows those that the earlier ones lacked, for the
data as it was then.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.arrays import array_length, read_array
from vitkiln.utils.errors import DataError

POSITION_BITS = 32  # A position has its segment's number above these bits, so each segment has draws of its own.
MEMBER = np.dtype("<u4")


class Segment(NamedTuple):
    epoch: int
    number: int
    size: int  # Its images.

    def members(self, folder: Path, checked: bool = True) -> NDArray[np.uint32]:
        """Their numbers in the store, in rising order."""
        if not self.number:
            return np.arange(self.size, dtype=MEMBER)
        return read_array(segment_path(folder, self.epoch, self.number, "members"), MEMBER, checked)


# What a checkpoint records of the segments that its run reads. One from before stores could grow has an empty list.
Pin = Sequence[Sequence[int]]


def segment_path(folder: Path, epoch: int, number: int, suffix: str = "logits") -> Path:
    """The file that ends in .logits gets its name last, and so shows that the segment is complete."""
    return folder / f"epoch_{epoch}{f'.{number}' if number else ''}.{suffix}"


def list_segments(folder: Path, first_size: int, epoch: int | None = None) -> list[Segment]:
    """The complete ones, in order. `first_size` is the number of images that the store began with."""
    segments = []
    for path in folder.glob(f"epoch_{'*' if epoch is None else f'{epoch}.*'}logits"):
        if name := re.fullmatch(r"epoch_(\d+)(?:\.([1-9]\d*))?\.logits", path.name):
            if name[2] and not path.with_suffix(".members").exists():
                raise DataError(f"{path.with_suffix('.members')} is missing. Restore it, or delete {path.name} too.")
            size = array_length(path.with_suffix(".members"), MEMBER) if name[2] else first_size
            segments.append(Segment(int(name[1]), int(name[2] or 0), size))
    return sorted(segments)


def pinned_segments(present: list[Segment], pin: Pin, takes_new_epochs: bool, folder: Path) -> list[Segment]:
    """An epoch may be gone as a whole, since a run does not need those that it has finished."""
    pinned = [Segment(*row) for row in pin] or [segment for segment in present if not segment.number]
    epochs, pinned_epochs = ({segment.epoch for segment in side} for side in (present, pinned))
    pinned = [segment for segment in pinned if segment.epoch in epochs]
    for segment in sorted(set(pinned) - set(present)):
        raise DataError(
            f"This run began with a segment of {segment.size} images in {segment_path(folder, *segment[:2])}, which "
            "the store no longer has. Restore it, or pass --allow-changes to go on with the store as it is."
        )
    return sorted(pinned + [each for each in present if each.epoch not in pinned_epochs and takes_new_epochs])


def images_shown(segments: Sequence[Segment], folder: Path) -> int:
    """The store's images from this number on are in none of these segments."""
    lasts = (int(each.members(folder, checked=False)[-1]) if each.number else each.size - 1 for each in segments)
    return max(lasts, default=-1) + 1
