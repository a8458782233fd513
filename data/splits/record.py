"""A run's record of its split, and finding the recorded images again in data that has moved, grown or been resized."""

import base64
import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.decode import Decoding, decode_region
from vitkiln.data.sources.identity import (
    NO_MATCH,
    Identities,
    for_each_image,
    is_among,
    is_known,
    match_images,
    pair_up,
    with_ids,
)
from vitkiln.data.sources.index import IDENTITY, STEM
from vitkiln.data.sources.source import Source
from vitkiln.data.splits.holdout import NEW, TRAIN, UNUSED, VAL, Holdout
from vitkiln.utils.errors import DataError

Sides = NDArray[np.uint8]
# `is_forced` marks an image that lies on another side than its draw says.
ROW = np.dtype([*IDENTITY.descr, ("side", "u1"), ("is_forced", "?")])
# The look of an image survives resizing: a bit for each of 8 x 8 cells, set if it is bright, and the mean colour.
_LOOK = np.dtype([("name", "<u8"), ("side", "u1"), ("bits", "u1", 8), ("colour", "u1", 3)])
_LOOKS_A_SIDE, _SAMPLED_IMAGES = 16, 20_000
_SKETCH, _MOST_FORCED = {TRAIN: 256, VAL: 32}, 1024  # The rows of each side that an export keeps.


@dataclass(frozen=True, eq=False)
class SplitRecord:
    rows: NDArray[Any] = field(default_factory=lambda: np.empty(0, ROW))
    looks: NDArray[Any] = field(default_factory=lambda: np.empty(0, _LOOK))  # Of a few images of each side.
    holdout: Holdout | None = None  # None if the splits were given.
    is_complete: bool = True  # Otherwise the rows are a sample.

    @classmethod
    def of(cls, train: Source, val: Source) -> "SplitRecord":
        """A source without ids is too large for a whole record, and only a sample of it is recorded."""
        is_complete, rows, looks = all(len(source.identities) for source in (train, val)), [], []
        for side, whole in ((TRAIN, train), (VAL, val)):
            source = whole if len(whole.identities) else _sample(whole)
            rows.append(as_rows(source.identities, side))
            rows[-1]["is_forced"] = val.holdout.by_draw(source) != (side == VAL) if val.holdout else False
            looks.append(_looks(source, _images_to_record_looks_of(source), side))
        rows += [as_rows(_unused(train, val), UNUSED)] if is_complete else []
        return cls(np.concatenate(rows), np.concatenate(looks), val.holdout, is_complete)

    def on(self, *sides: int) -> NDArray[Any]:
        return np.concatenate([self.rows[self.rows["side"] == side] for side in sides])

    def sketch(self) -> "SplitRecord":
        """A small sample, for an export. It has the images that lie against their draw, to redraw the holdout."""
        rows = []
        for side, count in _SKETCH.items():
            own = self.on(side)
            own = own[np.lexsort((own["name"], own["id"]))]
            rows += [own[own["is_forced"]][:_MOST_FORCED], own[~own["is_forced"]][:count]]
        is_complete = self.is_complete and len(self.on(TRAIN)) == len(rows[0]) + len(rows[1])
        return replace(self, rows=np.concatenate(rows), is_complete=is_complete)

    def pinned(self) -> "SplitRecord":
        """The images whose sides are taken from the record. With only a sample, the others must be drawn again."""
        has_all_forced = all(self.on(side)["is_forced"].sum() < _MOST_FORCED for side in _SKETCH)
        return self if self.is_complete else replace(self, rows=self.rows[self.rows["is_forced"] & has_all_forced])

    def describe(self) -> dict[str, Any]:
        """As checkpoints, exports and stores hold it."""
        arrays = {name: base64.b64encode(getattr(self, name).tobytes()).decode() for name in ("rows", "looks")}
        return arrays | {"holdout": self.holdout and asdict(self.holdout), "complete": self.is_complete}

    @classmethod
    def read(cls, described: Any) -> "SplitRecord":
        try:
            rows, looks = (base64.b64decode(described[name]) for name in ("rows", "looks"))
            holdout = Holdout(**described["holdout"]) if described["holdout"] else None
            return cls(np.frombuffer(rows, ROW), np.frombuffer(looks, _LOOK), holdout, described["complete"])
        except (KeyError, TypeError, ValueError):
            raise DataError("The record of the images that these weights were trained on is damaged.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + ascii((self.holdout, self.is_complete)).encode()).hexdigest()

    @property
    def needs_checksums(self) -> bool:
        """Whether some images are known only by their checksums, which no bucket lists."""
        return bool(((self.rows["id"] == 0) & (self.rows["checksum"] != 0)).any())

    def find(self, source: Source, among: Sequence[int] = (TRAIN, VAL, UNUSED)) -> tuple[Sides, NDArray[np.bool_]]:
        """Returns each image's recorded side, or `NEW`, and whether it or a copy of it was trained on.

        An image and its copies take the recorded sides in the order of `among`.
        """
        images, rows = source.identities, self.on(*among)
        match = match_images(images, rows)
        sides, is_trained = np.append(rows["side"], np.uint8(NEW))[match], is_among(images, self.on(TRAIN))
        unknown = np.flatnonzero(~is_among(images, self.rows))
        if len(unknown) and len(self.looks):
            gone = self._rows_to_seek_by_name(source, np.delete(rows, match[match != NO_MATCH]))
            sides[unknown], is_trained[unknown] = _find_by_name(images[unknown], *gone)
        return sides, is_trained

    def _rows_to_seek_by_name(self, source: Source, rows: NDArray[Any]) -> tuple[NDArray[Any], bool]:
        """Names such as 0001.jpg are in many data sets, so they count only if their images still look as they did.

        Where no look can be compared, a name counts only for a file that was not read, and the size must match too.
        Returns the rows whose names count, and whether their sizes must match.
        """
        agrees = {side: _looks_agree(self.looks[self.looks["side"] == side], source) for side in (TRAIN, VAL)}
        agrees[UNUSED] = agrees[TRAIN] or agrees[VAL]
        sides = [side for verdict in (True, None) for side in agrees if agrees[side] is verdict]
        rows = np.concatenate([rows[:0], *(rows[rows["side"] == side] for side in sides)])
        if agrees[UNUSED]:
            return rows, False
        return rows[(rows["size"] > 0) & ~(is_known(rows) & is_known(source.identities).any())], True


def _find_by_name(images: Identities, rows: NDArray[Any], with_size: bool) -> tuple[Sides, NDArray[np.bool_]]:
    """By the path or, for an image that has moved, by the file's name alone."""
    paths = [each["name"] + each["size"] * with_size for each in (images, rows)]
    stems = [(each["name"] & STEM) + each["size"] * with_size for each in (images, rows)]
    match = pair_up(*paths)
    sides = np.append(rows["side"], np.uint8(NEW))[match]
    may_be_trained = (match == NO_MATCH) & np.isin(stems[0], stems[1][rows["side"] == TRAIN])
    return np.where(may_be_trained, np.uint8(TRAIN), sides), may_be_trained | (sides == TRAIN)


def as_rows(identities: Identities, side: int) -> NDArray[Any]:
    rows = np.zeros(len(identities), ROW)
    rows[list(IDENTITY.names or ())], rows["side"] = identities, side
    return rows


def _unused(train: Source, val: Source) -> Identities:
    """The images that the data has, and that the run neither trains on nor scores."""
    wholes = {source.whole.cache_key: source.whole.identities for source in (train, val)}
    present, used = np.concatenate(list(wholes.values())), np.concatenate([train.identities, val.identities])
    if len(present) == len(used):
        return present[:0]
    return np.asarray(present[pair_up(present["name"] + present["size"], used["name"] + used["size"]) == NO_MATCH])


def _sample(source: Source) -> Source:
    step = len(source) // _SAMPLED_IMAGES + 1
    return with_ids(source.select(f"every {step}", lambda _: np.arange(len(source)) % step == 0), reads=False)


def _images_to_record_looks_of(source: Source) -> NDArray[np.int64]:
    """Evenly spaced images, and the first of their classes: names such as 0001.jpg are the likeliest to recur."""
    spread, classes = np.linspace(0, len(source) - 1, _LOOKS_A_SIDE).astype(np.int64), source.index.group_rows
    return np.union1d(spread, np.searchsorted(classes, classes[spread[::2]]))


def _looks(source: Source, images: NDArray[np.int64], side: int) -> NDArray[Any]:
    def look(image: int) -> tuple[Any, ...]:
        pixels = decode_region(source.read(image), Decoding(), lambda _: Region(Box(), 64, 64))[0]
        cells = cv2.resize(pixels.astype(np.float32), (8, 8), interpolation=cv2.INTER_AREA)
        grey = cells @ np.array([0.299, 0.587, 0.114])
        return (
            source.identities["name"][image],
            side,
            np.packbits(grey > grey.mean() + 0.01),
            cells.mean((0, 1)).round(),
        )

    with warnings.catch_warnings():  # Decoding changes the filters, and threads would not restore them in order.
        return np.array([each for each in for_each_image(source, images, look, None) if each], _LOOK)


def _looks_agree(recorded: NDArray[Any], source: Source) -> bool | None:
    """Whether the images with the recorded names look like the recorded ones. None if the source has none of them."""
    names = source.identities["name"]
    images = pair_up(recorded["name"], names)
    images = np.where(images != NO_MATCH, images, pair_up(recorded["name"] & STEM, names & STEM))
    looks = _looks(source, np.unique(images[images != NO_MATCH]), NEW)
    if not len(looks):
        return None
    distances = np.unpackbits(looks["bits"][:, None] ^ recorded["bits"], axis=2).sum(2, dtype=int)
    distances += np.abs(looks["colour"][:, None].astype(int) - recorded["colour"]).sum(2) // 4
    is_namesake = (looks["name"][:, None] & STEM) == (recorded["name"] & STEM)
    # An unrelated image is nearest to its namesake only by chance.
    is_nearest = np.where(is_namesake, distances, 1000).min(1) <= np.minimum(distances.min(1), 24)
    return bool(is_nearest.mean() > 1 / 3)
