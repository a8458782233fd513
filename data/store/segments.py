"""An epoch of a store is a list of segments, from which a run takes the views that fit its data.

Each segment has its own images, pairs and records, and never changes. Segment 0 shows all images that the store began
with. Each later one shows those that the earlier ones lacked, for the data as it was then.

A unit is one view or, with mixing, a pair of them. A run uses it if all of its images are in the run's data, and none
is in a unit that the run uses of an earlier segment. So a later segment never changes what the earlier ones give.
"""

import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.sampling.plan import EpochOrder, EpochViews, epoch_content
from vitkiln.data.store.stored_images import Match
from vitkiln.utils.arrays import array_length, read_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

POSITION_BITS = 32  # A position has its segment's number above these bits, so each segment has draws of its own.
IMAGE_NUMBER = np.dtype("<u4")
RESUME_ADVICE = "To train on them too, run save-logits with this config, and then pass --allow-changes."

# The segments that a run reads, as its checkpoints record them. An empty list means segment 0 of each epoch.
Pin = Sequence[Sequence[int]]


class Segment(NamedTuple):
    epoch: int
    number: int
    size: int  # Its number of images.

    def path(self, folder: Path, suffix: str = "logits") -> Path:
        return segment_path(folder, self.epoch, self.number, suffix)

    def images(self, folder: Path, checked: bool = True) -> NDArray[np.uint32]:
        """Return the store's numbers of its images, in rising order."""
        if not self.number:
            return np.arange(self.size, dtype=IMAGE_NUMBER)
        return read_array(self.path(folder, "members"), IMAGE_NUMBER, checked)


def segment_path(folder: Path, epoch: int, number: int, suffix: str = "logits") -> Path:
    """Return one of a segment's files. The .logits file gets its name last, and so shows that all are complete."""
    stem = f"epoch_{epoch}.{number}" if number else f"epoch_{epoch}"
    return folder / f"{stem}.{suffix}"


def list_segments(folder: Path, first_size: int, epoch: int | None = None) -> list[Segment]:
    """Return the complete segments in order. `first_size` is the number of images that the store began with."""
    segments = []
    for path in folder.glob("epoch_*logits" if epoch is None else f"epoch_{epoch}.*logits"):
        if name := re.fullmatch(r"epoch_(\d+)(?:\.([1-9]\d*))?\.logits", path.name):
            number, images = int(name[2] or 0), path.with_suffix(".members")
            if number and not images.exists():
                raise DataError(f"{images} is missing. Restore it, or delete {path.name} too.")
            segments.append(Segment(int(name[1]), number, array_length(images, IMAGE_NUMBER) if number else first_size))
    return sorted(segments)


def segments_to_resume(
    present: list[Segment], recorded: Pin, new_epochs: Container[int], folder: Path
) -> list[Segment]:
    """Return the segments that a run has `recorded`, and those of any `new_epochs` of which it has recorded none.

    An epoch may be gone as a whole, since a run does not need those that it has finished.
    """
    begun = [Segment(*row) for row in recorded] or [segment for segment in present if not segment.number]
    present_epochs = {segment.epoch for segment in present}
    begun = [segment for segment in begun if segment.epoch in present_epochs]
    if lost := sorted(set(begun) - set(present)):
        raise DataError(
            f"This run began with a segment of {lost[0].size} images in {lost[0].path(folder)}, which the store no "
            "longer has. Restore it, or pass --allow-changes to go on with the store as it is."
        )
    begun_epochs = {segment.epoch for segment in begun}
    return sorted(begun + [each for each in present if each.epoch not in begun_epochs and each.epoch in new_epochs])


def last_image(segments: Sequence[Segment], folder: Path) -> int:
    """Return the store's number of the last image that any of these segments shows, or -1."""
    lasts = (int(each.images(folder, checked=False)[-1]) if each.number else each.size - 1 for each in segments)
    return max(lasts, default=-1)


class _Units(NamedTuple):
    """The units of one segment."""

    number: int
    ids: NDArray[np.int32]  # `[units, 1 or 2]`, as the segment would show them without repeats.
    is_used: NDArray[np.bool_]


class SegmentOrder(EpochOrder):
    """The order of a run whose data has changed since its store began: a shuffle of the units that it uses."""

    def __init__(self, plain: EpochOrder, folder: Path, segments: Sequence[Segment], match: Match) -> None:
        """`plain` is the order that this run's data would have without a store."""
        super().__init__(plain.count, plain.seed, plain.pair, plain.repeats)
        self._folder, self._segments, self._match = folder, segments, match
        self._cached: dict[int, EpochViews] = {}
        self._most_reported = 0

    def views(self, epoch: int) -> EpochViews:
        if not any(segment.epoch == epoch for segment in self._segments):
            return super().views(epoch)  # Workers read ahead, past the run's last epoch.
        if epoch not in self._cached:
            self._cached = {}  # Free the last epoch's memory first.
            self._cached[epoch] = self._arrange(epoch)
        return self._cached[epoch]

    def images_to_save(self, epoch: int) -> NDArray[np.int64]:
        """Return the images for the epoch's next segment, or none if the epoch shows every image.

        They include the odd one out of an odd count, which the new segment gives a partner.
        """
        _, unshown, odd = self._used_units(epoch)
        return np.union1d(unshown, odd) if len(unshown) else unshown

    def count_missing(self, epoch: int) -> int:
        """Return the number of images that the epoch does not show."""
        return len(self._used_units(epoch)[1])

    def describe_missing(self, epoch: int, missing: int) -> str:
        cause = "their mixing partners are gone, or saving was stopped" if self.pair else "saving was stopped"
        return f"Epoch {epoch} of {self._folder} lacks {missing} of the {self.count} training images: {cause}."

    def _used_units(self, epoch: int) -> tuple[list[_Units], NDArray[np.int64], NDArray[np.int64]]:
        """Return each segment's units, the images that none of them shows, and the odd one out if one shows it."""
        is_taken = np.zeros(self.count + 1, bool)
        is_taken[-1] = True  # An image that the data lacks has the index -1.
        segments = []
        for segment in (each for each in self._segments if each.epoch == epoch):
            images = self._match[segment.images(self._folder)] if segment.number else self._match
            ids = images[epoch_content(segment.size, self.seed, epoch, pair=self.pair)].reshape(-1, 1 + self.pair)
            is_used = ~(is_taken[ids[:, 0]] | is_taken[ids[:, -1]])
            if ids.size > segment.size:  # Its last pair repeats an image.
                is_used[-1] = False
            is_taken[ids[is_used]] = True
            segments.append(_Units(segment.number, ids, is_used))

        odd_one_out = []
        if self.pair and self.count % 2:  # That needs one pair which repeats an image. Use the first that fits.
            for units in segments:
                odd, partner = units.ids[-1]
                if min(odd, partner) >= 0 and partner == units.ids[0, 0] and not is_taken[odd]:
                    units.is_used[-1] = is_taken[odd] = True
                    odd_one_out.append(odd)
                    break
        return segments, np.flatnonzero(~is_taken), np.array(odd_one_out, np.int64)

    def _arrange(self, epoch: int) -> EpochViews:
        segments, unshown, _ = self._used_units(epoch)
        unit, starts, ids = 1 + self.pair, [], []
        for segment in segments:
            stored = np.flatnonzero(np.repeat(segment.is_used, self.repeats)[: len(segment.ids)])
            starts.append((segment.number << POSITION_BITS) + unit * stored)
            ids.append(segment.ids[stored // self.repeats if self.repeats > 1 else stored])
        all_starts, all_ids = np.concatenate(starts), np.concatenate(ids)
        is_one_whole_segment = all_ids.size == self.length == segments[0].ids.size == ids[0].size
        del segments, starts, ids
        self._report(epoch, len(unshown) if len(all_ids) else self.count)
        if is_one_whole_segment:
            return EpochViews(all_ids.ravel(), all_starts, unit)
        # With too few units, some come twice. An epoch's length must not change, since the schedule depends on it.
        order = np.resize(self._shuffled(all_starts, epoch), self.length // unit)
        return EpochViews(all_ids[order].ravel(), all_starts[order], unit)

    def _shuffled(self, starts: NDArray[np.int64], epoch: int) -> NDArray[np.int64]:
        """Return a permutation of the units, in which the repeats of an image stay neighbours."""
        draws = KeyedRng("segments", self.seed, epoch)
        if self.repeats == 1:
            return draws.permutation(len(starts))
        within = starts % (1 << POSITION_BITS)
        groups, group_of = np.unique(starts - within % (self.repeats * (1 + self.pair)), return_inverse=True)
        return np.argsort(draws.permutation(len(groups))[group_of], kind="stable")

    def _report(self, epoch: int, missing: int) -> None:
        """Warn of an epoch that lacks images, or stop if it lacks most. Only a resumed run meets one."""
        if 2 * missing > self.count:
            raise DataError(f"{self.describe_missing(epoch, missing)} {RESUME_ADVICE}")
        if missing > 2 * self._most_reported:  # Most epochs lack about as many, and need no line each.
            self._most_reported = missing
            log.warning(
                f"{self.describe_missing(epoch, missing)} Others are shown twice in their place. {RESUME_ADVICE}"
            )
