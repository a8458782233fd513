"""The plan of an epoch, as pure functions of the seed and the epoch's number.

The order says which image each position of the epoch shows, and how often under `DATA.SAMPLING`. The schedule cuts
those positions into optimiser steps, and gives each its shape. Neither depends on the number of ranks or workers.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images
from vitkiln.data.shapes import Patches, Rectangle, Shape, Square
from vitkiln.utils.random import KeyedRng

POWERS = {"balanced": 1.0, "sqrt": 0.5}


def expected_counts(dataset: Images, sampling: str) -> NDArray[np.float64] | None:
    """Return how often an epoch shows each image on average, or None for once.

    They add up to the number of images. A multi-label image counts as its rarest class.
    """
    if sampling == "uniform":
        return None
    sets, of_image = dataset.label_sets()
    class_sizes, sizes = dataset.class_counts().tolist(), np.bincount(of_image, minlength=len(sets))
    without_labels = sum(size for labels, size in zip(sets, sizes.tolist(), strict=True) if not labels)
    rarest = np.array(
        [max(1, min((class_sizes[label] for label in labels), default=without_labels)) for labels in sets]
    )
    weights = 1 / (rarest if sampling == "balanced" else np.sqrt(rarest))
    return np.asarray(weights[of_image] * (len(of_image) / math.fsum(weights * sizes)))


class StepKind(NamedTuple):
    """A kind of step that the schedule may draw. `size` counts images over all ranks and accumulation steps."""

    shape: Shape
    size: int
    weight: float = 1.0


class Step(NamedTuple):
    """One optimiser step: the epoch's positions from `start` to `start + size`, rendered at one shape."""

    start: int
    size: int
    shape: Shape


def padded_length(count: int, pair: bool) -> int:
    """Round `count` up to whole pairs, if `pair`."""
    return count + count % 2 if pair else count


def epoch_content(count: int, seed: int, epoch: int, *, shuffle: bool = True, pair: bool = False) -> NDArray[np.int64]:
    """Return the image at each position. Positions 2k and 2k + 1 are a pair; an odd count repeats the first image."""
    order = KeyedRng("order", seed, epoch).permutation(count) if shuffle else np.arange(count)
    return np.append(order, order[0]) if padded_length(count, pair) > count else order


class EpochViews(NamedTuple):
    """What each slot of an epoch shows. A slot is its own position, unless a logit store has rearranged them."""

    ids: NDArray[Any]
    unit_starts: NDArray[np.int64] | None = None  # The first position of each pair or, without mixing, each view.
    unit: int = 1

    def at(self, slots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the positions, which key the random draws, and the images."""
        positions = slots if self.unit_starts is None else self.unit_starts[slots // self.unit] + slots % self.unit
        return positions, self.ids[slots].astype(np.int64)


@dataclass
class EpochOrder:
    """Everything that decides which image each position of an epoch shows."""

    count: int
    seed: int
    pair: bool = False
    repeats: int = 1
    counts: NDArray[np.float64] | None = field(default=None, compare=False)  # From `expected_counts`.

    @property
    def length(self) -> int:
        return padded_length(self.count, self.pair)

    def views(self, epoch: int) -> EpochViews:
        """Return what the epoch shows. As in DeiT, repeats do not lengthen it: it shows fewer images, several times."""
        ids = epoch_content(self.count, self.seed, epoch, pair=self.pair)
        if self.counts is not None:
            ids = _drawn_images(self.counts, self.seed, epoch)[ids]
        if self.repeats == 1:
            return EpochViews(ids)
        units = ids.reshape(-1, 2 if self.pair else 1)
        return EpochViews(units[np.arange(len(units)) // self.repeats].ravel())


def _drawn_images(counts: NDArray[np.float64], seed: int, epoch: int) -> NDArray[np.int64]:
    """Draw images by systematic sampling: each comes its expected number of times, rounded up or down."""
    draws = KeyedRng("balance", seed, epoch)
    order = draws.permutation(len(counts))
    ticks = np.arange(len(counts)) + draws.uniform()
    return np.take(order, np.searchsorted(np.cumsum(counts[order]), ticks), mode="clip")


def replayed_epoch(epoch: int, reusable: Sequence[int]) -> int:
    """Return the epoch whose views are shown: `epoch`, unless a logit store lacks it and has `reusable` ones."""
    return reusable[epoch % len(reusable)] if reusable and epoch not in reusable else epoch


def reshuffled_positions(length: int, seed: int, epoch: int, *, pair: bool) -> NDArray[np.int64]:
    """Return a new order in which to visit the positions of a replayed epoch. Pairs stay together."""
    unit = 2 if pair else 1
    return (unit * KeyedRng("reuse", seed, epoch).permutation(length // unit)[:, None] + np.arange(unit)).ravel()


def naflex_step_kinds(
    global_batch: int, seq_lens: Sequence[int], patch_weights: dict[int, float], *, flat: bool, pair: bool
) -> list[StepKind]:
    """Pair every length with every patch size. A step has at most the tokens of `global_batch` at the longest."""
    tokens, unit = global_batch * max(seq_lens), 2 if pair else 1
    return [
        StepKind(Patches(length, patch_size, flat), tokens // length // unit * unit, weight)
        for length in seq_lens
        for patch_size, weight in patch_weights.items()
        if weight > 0
    ]


def epoch_schedule(length: int, kinds: Sequence[StepKind], seed: int, epoch: int) -> list[Step]:
    """Cut `length` positions into whole steps.

    Near the end only the kinds that still fit are drawn. So less than the smallest step is left over, and no new
    batch shape appears.
    """
    draws = KeyedRng("schedule", seed, epoch)
    steps: list[Step] = []
    start = 0
    while fitting := [kind for kind in kinds if kind.size <= length - start]:
        kind = fitting[draws.weighted([kind.weight for kind in fitting]) if len(fitting) > 1 else 0]
        steps.append(Step(start, kind.size, kind.shape))
        start += kind.size
    return steps


def split_positions(start: int, size: int, part: int, parts: int, *, pair: bool = False) -> range:
    """Cut `size` positions into nearly equal `parts`, and return one. The first ones get what is left over."""
    unit = 2 if pair else 1
    units, extra = divmod(size // unit, parts)
    first = start + (part * units + min(part, extra)) * unit
    if part < extra:
        units += 1
    return range(first, first + units * unit)


@dataclass(frozen=True)
class ShapeSchedule:
    """`TRAIN.SIZE_SCHEDULE`, and NaFlex's `TOKEN_DROP` and `FILL`. They change no view, so stores are unaffected."""

    scales: tuple[float, ...]  # Factors on the input's side, each for an equal share of the run.
    epochs: int
    side_multiple: int
    token_drop: float
    fills: bool = False

    def at(self, shape: Shape, epochs_done: float) -> Shape:
        stage = min(int(epochs_done / self.epochs * len(self.scales)), len(self.scales) - 1)
        return self.scaled(shape, self.scales[stage])

    def scaled(self, shape: Shape, scale: float) -> Shape:
        def side(full: int) -> int:
            return full if scale == 1 else max(1, round(full * scale / self.side_multiple)) * self.side_multiple

        if isinstance(shape, Square):
            return Square(side(shape.size))
        if isinstance(shape, Rectangle):
            return Rectangle(side(shape.height), side(shape.width))
        seq_len = max(1, round(shape.seq_len * scale**2))
        kept = max(1, round(seq_len * (1 - self.token_drop))) if self.token_drop or self.fills else None
        return replace(shape, seq_len=seq_len, kept=kept)
