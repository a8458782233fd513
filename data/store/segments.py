"""An epoch of a store is a list of segments, and its order is that of their live units.

Each segment has its own images, pairs and records, and never changes. Segment 0 shows all images that the store began
with. Each later one shows those that the earlier ones lacked, for the data as it was then.

A unit is one view or, with mixing, a pair of them. It is live if all of its images are in this run's data, and none is
in a live unit of an earlier segment. So a later segment never changes what the earlier ones give.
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
MEMBER = np.dtype("<u4")
TOP_UP = "Run save-logits with this config, or set DISTILL.SAVE_MISSING: the teacher then runs only on those."
TAKE_IN = "To train on them too, run save-logits with this config, and then pass --allow-changes."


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


def pinned_segments(present: list[Segment], pin: Pin, new_epochs: Container[int], folder: Path) -> list[Segment]:
    """Those of the pin, and those of any `new_epochs` that it lacks.

    An epoch may be gone as a whole, since a run does not need those that it has finished.
    """
    pinned = [Segment(*row) for row in pin] or [segment for segment in present if not segment.number]
    epochs, pinned_epochs = ({segment.epoch for segment in side} for side in (present, pinned))
    pinned = [segment for segment in pinned if segment.epoch in epochs]
    for segment in sorted(set(pinned) - set(present)):
        raise DataError(
            f"This run began with a segment of {segment.size} images in {segment_path(folder, *segment[:2])}, which "
            "the store no longer has. Restore it, or pass --allow-changes to go on with the store as it is."
        )
    return sorted(pinned + [each for each in present if each.epoch not in pinned_epochs and each.epoch in new_epochs])


def images_shown(segments: Sequence[Segment], folder: Path) -> int:
    """The store's images from this number on are in none of these segments."""
    lasts = (int(each.members(folder, checked=False)[-1]) if each.number else each.size - 1 for each in segments)
    return max(lasts, default=-1) + 1


class _Units(NamedTuple):
    """Of one segment."""

    number: int
    ids: NDArray[np.int32]  # `[units, 1 or 2]`, as the segment would show them without repeats.
    is_live: NDArray[np.bool_]


class LiveOrder(EpochOrder):
    def __init__(self, plain: EpochOrder, folder: Path, segments: Sequence[Segment], match: Match) -> None:
        """`plain` is the order that this run's data would have without a store."""
        super().__init__(plain.count, plain.seed, plain.pair, plain.repeats)
        self._folder, self._segments, self._match = folder, segments, match
        self._last: dict[int, EpochViews] = {}
        self._most_reported = 0

    def views(self, epoch: int) -> EpochViews:
        if not any(segment.epoch == epoch for segment in self._segments):
            return super().views(epoch)  # Workers read ahead, past the run's last epoch.
        if epoch not in self._last:
            self._last = {}
            self._last[epoch] = self._arrange(epoch)
        return self._last[epoch]

    def unpaired(self, epoch: int) -> NDArray[np.int64]:
        """The images for the epoch's next segment. It needs none if it shows every image."""
        segments, is_shown = self._live_units(epoch)
        ids = np.flatnonzero(~is_shown)
        return ids[:0] if self._pad(segments, is_shown) and len(ids) == 1 else ids

    def lacking(self, epoch: int) -> int:
        """The number of images that the epoch does not show."""
        segments, is_shown = self._live_units(epoch)
        self._pad(segments, is_shown)
        return self.count - int(is_shown.sum())

    def describe_lack(self, epoch: int, lacking: int) -> str:
        cause = "their mixing partners are gone, or saving was stopped" if self.pair else "saving was stopped"
        return f"Epoch {epoch} of {self._folder} lacks {lacking} of the {self.count} training images: {cause}."

    def _live_units(self, epoch: int) -> tuple[list[_Units], NDArray[np.bool_]]:
        """Also returns which images they show."""
        is_taken = np.zeros(self.count + 1, bool)
        is_taken[-1] = True  # An image that is not live has the index -1.
        segments = []
        for segment in (each for each in self._segments if each.epoch == epoch):
            members = self._match[segment.members(self._folder)] if segment.number else self._match
            ids = members[epoch_content(segment.size, self.seed, epoch, pair=self.pair)].reshape(-1, 1 + self.pair)
            is_live = ~(is_taken[ids[:, 0]] | is_taken[ids[:, -1]])
            if ids.size > segment.size:  # Its last pair repeats an image. Leave that to `_pad`.
                is_live[-1] = False
            is_taken[ids[is_live]] = True
            segments.append(_Units(segment.number, ids, is_live))
        return segments, is_taken[:-1]

    def _pad(self, segments: list[_Units], is_shown: NDArray[np.bool_]) -> bool:
        """An odd number of images needs one pair that repeats an image. Makes the first that fits live."""
        for segment in segments if self.pair and self.count % 2 else ():
            odd, partner = segment.ids[-1]
            if min(odd, partner) >= 0 and partner == segment.ids[0, 0] and not is_shown[odd]:
                segment.is_live[-1] = is_shown[odd] = True
                return True
        return False

    def _arrange(self, epoch: int) -> EpochViews:
        segments, is_shown = self._live_units(epoch)
        self._pad(segments, is_shown)
        unit, starts, ids = 1 + self.pair, [], []
        for segment in segments:
            stored = np.flatnonzero(np.repeat(segment.is_live, self.repeats)[: len(segment.ids)])
            starts.append((segment.number << POSITION_BITS) + unit * stored)
            ids.append(segment.ids[stored // self.repeats if self.repeats > 1 else stored])
        all_starts, all_ids = np.concatenate(starts), np.concatenate(ids)
        is_one_whole_segment = all_ids.size == self.length == segments[0].ids.size == ids[0].size
        del segments, starts, ids
        self._report(epoch, self.count - int(is_shown.sum()) if len(all_ids) else self.count)
        if is_one_whole_segment:
            return EpochViews(all_ids.ravel(), all_starts, unit)
        # With too few units, some come twice. An epoch's length must not change, since the schedule depends on it.
        order = np.resize(self._shuffled(all_starts, epoch), self.length // unit)
        return EpochViews(all_ids[order].ravel(), all_starts[order], unit)

    def _shuffled(self, starts: NDArray[np.int64], epoch: int) -> NDArray[np.int64]:
        """The repeats of an image stay neighbours."""
        draws = KeyedRng("segments", self.seed, epoch)
        if self.repeats == 1:
            return draws.permutation(len(starts))
        within = starts % (1 << POSITION_BITS)
        groups, group_of = np.unique(starts - within % (self.repeats * (1 + self.pair)), return_inverse=True)
        return np.argsort(draws.permutation(len(groups))[group_of], kind="stable")

    def _report(self, epoch: int, lacking: int) -> None:
        """Only a resumed run gets here with an epoch that lacks images."""
        if 2 * lacking > self.count:
            raise DataError(f"{self.describe_lack(epoch, lacking)} {TAKE_IN}")
        if lacking > 2 * self._most_reported:  # Most epochs lack about as many, and need no line each.
            self._most_reported = lacking
            log.warning(f"{self.describe_lack(epoch, lacking)} Others are shown twice in their place. {TAKE_IN}")
