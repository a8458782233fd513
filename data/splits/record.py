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

from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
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
from vitkiln.data.splits.holdout import NEW, TRAIN, UNUSED, VAL, Holdout, ItemSubset, Sides
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng

MOST_RECORDED = 2_000_000  # Up to this many training images are recorded one by one, and read for a holdout.
_SAMPLED_IMAGES = 20_000  # Of a larger split.
_SKETCH_ROWS, _MOST_FORCED = {TRAIN: 256, VAL: 32}, 1024  # What an export keeps of each side.
_HASHES_A_SIDE = 16

# `is_forced` marks an image that lies on another side than its draw says.
ROW = np.dtype([*IDENTITY.descr, ("side", "u1"), ("is_forced", "?")])
# A perceptual hash survives resizing: a bit for each of 8 x 8 cells, set if it is bright, and the mean colour.
_HASH = np.dtype([("name", "<u8"), ("side", "u1"), ("bits", "u1", 8), ("colour", "u1", 3)])


@dataclass(frozen=True, eq=False)
class SplitRecord:
    """The images that a run trained on, validated on and left out."""

    rows: NDArray[Any] = field(default_factory=lambda: np.empty(0, ROW))
    hashes: NDArray[Any] = field(default_factory=lambda: np.empty(0, _HASH))  # Of a few images of each side.
    holdout: Holdout | None = None  # None if the splits were given.
    is_complete: bool = True  # Otherwise the rows are a sample.

    @classmethod
    def of(cls, train: Source, val: Source) -> "SplitRecord":
        """Record two splits. One without ids is too large for a whole record, so only a sample of it is taken."""
        rows, hashes = [], []
        for side, split in ((TRAIN, train), (VAL, val)):
            source = split if len(split.identities) else _sample(split)
            rows.append(as_rows(source.identities, side))
            if val.holdout:
                rows[-1]["is_forced"] = val.holdout.by_draw(source) != (side == VAL)
            hashes.append(_perceptual_hashes(source, _images_to_hash(source), side))
        is_complete = len(train.identities) > 0 and len(val.identities) > 0
        if is_complete:
            rows.append(as_rows(_unused_images(train, val), UNUSED))
        return cls(np.concatenate(rows), np.concatenate(hashes), val.holdout, is_complete)

    @classmethod
    def read(cls, described: Any) -> "SplitRecord":
        """Undo `describe`."""
        try:
            rows, hashes = base64.b64decode(described["rows"]), base64.b64decode(described["looks"])
            holdout = Holdout(**described["holdout"]) if described["holdout"] else None
            return cls(np.frombuffer(rows, ROW), np.frombuffer(hashes, _HASH), holdout, described["complete"])
        except (KeyError, TypeError, ValueError):
            raise DataError("The record of the images that these weights were trained on is damaged.") from None

    def describe(self) -> dict[str, Any]:
        """Return the record as checkpoints, exports and stores hold it."""
        return {
            "rows": base64.b64encode(self.rows.tobytes()).decode(),
            "looks": base64.b64encode(self.hashes.tobytes()).decode(),
            "holdout": self.holdout and asdict(self.holdout),
            "complete": self.is_complete,
        }

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.rows.tobytes() + ascii((self.holdout, self.is_complete)).encode()).hexdigest()

    @property
    def needs_checksums(self) -> bool:
        """Whether some images are known only by their checksums, which no bucket lists."""
        return bool(((self.rows["id"] == 0) & (self.rows["checksum"] != 0)).any())

    def on(self, *sides: int) -> NDArray[Any]:
        """Return the rows of these sides, in that order."""
        return np.concatenate([self.rows[self.rows["side"] == side] for side in sides])

    def sketch(self) -> "SplitRecord":
        """Return a small sample, for an export. It has the forced rows too, so that the holdout can be drawn again."""
        parts = []
        for side, count in _SKETCH_ROWS.items():
            rows = self.on(side)
            rows = rows[np.lexsort((rows["name"], rows["id"]))]
            parts += [rows[rows["is_forced"]][:_MOST_FORCED], rows[~rows["is_forced"]][:count]]
        sketch = replace(self, rows=np.concatenate(parts))
        return replace(sketch, is_complete=self.is_complete and len(sketch.on(TRAIN)) == len(self.on(TRAIN)))

    def pinned(self) -> "SplitRecord":
        """Return the part whose images take their sides from the record. Of a sample, the others are drawn again."""
        if self.is_complete:
            return self
        has_all_forced = all(self.on(side)["is_forced"].sum() < _MOST_FORCED for side in (TRAIN, VAL))
        return replace(self, rows=self.rows[self.rows["is_forced"] & has_all_forced])

    def find(self, source: Source, among: Sequence[int] = (TRAIN, VAL, UNUSED)) -> tuple[Sides, NDArray[np.bool_]]:
        """Return each image's recorded side, or `NEW`, and whether it or a copy of it was trained on.

        An image and its copies take the recorded sides in the order of `among`.
        """
        images, rows = source.identities, self.on(*among)
        matches = match_images(images, rows)
        sides, is_trained = _sides_of(matches, rows), is_among(images, self.on(TRAIN))
        unknown = np.flatnonzero(~is_among(images, self.rows))
        if len(unknown) and len(self.hashes):
            unmatched, with_size = self._rows_to_seek_by_name(source, np.delete(rows, matches[matches != NO_MATCH]))
            sides[unknown], is_trained[unknown] = _find_by_name(images[unknown], unmatched, with_size)
        return sides, is_trained

    def _rows_to_seek_by_name(self, source: Source, rows: NDArray[Any]) -> tuple[NDArray[Any], bool]:
        """Return the rows whose names count, and whether their sizes must match too.

        Names such as 0001.jpg are in many data sets, so they count only if their images still look as they did. Where
        no image can be compared, a name counts only for a file that was not read, and only with its size.
        """
        agrees = {side: _hashes_agree(self.hashes[self.hashes["side"] == side], source) for side in (TRAIN, VAL)}
        agrees[UNUSED] = agrees[TRAIN] or agrees[VAL]
        sides = [side for side in agrees if agrees[side]] + [side for side in agrees if agrees[side] is None]
        rows = np.concatenate([rows[:0], *(rows[rows["side"] == side] for side in sides)])
        if agrees[TRAIN] or agrees[VAL]:
            return rows, False
        were_compared = is_known(rows) & is_known(source.identities).any()
        return rows[(rows["size"] > 0) & ~were_compared], True


def record_split(train: Images, val: Images) -> SplitRecord:
    """Return the record of a run on these data sets. Nothing can be recorded of a stream."""
    if isinstance(train, ImageDataset) and isinstance(val, ImageDataset):
        return SplitRecord.of(train.source, val.source)
    if not isinstance(train, CustomImages) or isinstance(train, StreamImages):
        return SplitRecord()
    holdout = train.dataset.holdout if isinstance(train.dataset, ItemSubset) else None
    return SplitRecord(as_rows(item_ids(train)[:MOST_RECORDED], TRAIN), holdout=holdout)


def recorded_rows(checkpoint: dict[str, Any], side: int) -> NDArray[Any]:
    """Return one side of the record of a checkpoint's own run. It is empty if the checkpoint has no record."""
    return (SplitRecord.read(checkpoint["splits"][0]) if checkpoint.get("splits") else SplitRecord()).on(side)


def item_ids(images: CustomImages) -> Identities:
    """Return ids for a user's items. They have no files, so they are known by their origin and their index."""
    indices = images.dataset.indices if isinstance(images.dataset, ItemSubset) else np.arange(len(images))
    rows = np.zeros(len(indices), IDENTITY)
    rows["id"] = KeyedRng(f"items {images.origin}").words(int(indices[-1]) + 1)[indices]
    return rows


def as_rows(identities: Identities, side: int) -> NDArray[Any]:
    rows = np.zeros(len(identities), ROW)
    rows[list(IDENTITY.names or ())] = identities
    rows["side"] = side
    return rows


def _sides_of(matches: NDArray[Any], rows: NDArray[Any]) -> Sides:
    return np.append(rows["side"], np.uint8(NEW)).take(matches)  # `NO_MATCH` is -1.


def _find_by_name(images: Identities, rows: NDArray[Any], with_size: bool) -> tuple[Sides, NDArray[np.bool_]]:
    """Do as `find`, by each image's path or, if it has moved, by its file's name alone."""

    def keys(identities: Identities, part: np.uint64) -> Any:
        return (identities["name"] & part) + identities["size"] * with_size

    whole_path = ~np.uint64(0)
    matches = pair_up(keys(images, whole_path), keys(rows, whole_path))
    sides = _sides_of(matches, rows)
    sides[(matches == NO_MATCH) & np.isin(keys(images, STEM), keys(rows[rows["side"] == TRAIN], STEM))] = TRAIN
    return sides, sides == TRAIN


def _unused_images(train: Source, val: Source) -> Identities:
    """Return the images that the data has, and that the run neither trains on nor scores."""
    wholes = {source.whole.cache_key: source.whole.identities for source in (train, val)}
    present, used = np.concatenate(list(wholes.values())), np.concatenate([train.identities, val.identities])
    if len(present) == len(used):
        return present[:0]
    return np.asarray(present[pair_up(present["name"] + present["size"], used["name"] + used["size"]) == NO_MATCH])


def _sample(source: Source) -> Source:
    step = len(source) // _SAMPLED_IMAGES + 1
    return with_ids(source.select(f"every {step}", lambda _: np.arange(len(source)) % step == 0), reads=False)


def _images_to_hash(source: Source) -> NDArray[np.int64]:
    """Return evenly spaced images, and the first of their classes: names such as 0001.jpg are likeliest to recur."""
    spread, classes = np.linspace(0, len(source) - 1, _HASHES_A_SIDE).astype(np.int64), source.index.group_rows
    return np.union1d(spread, np.array([np.argmax(classes == each) for each in classes[spread[::2]]]))


def _perceptual_hashes(source: Source, images: NDArray[np.int64], side: int) -> NDArray[Any]:
    def hash_of(image: int) -> tuple[Any, ...]:
        pixels = decode_region(source.read(image), Decoding(), lambda _: Region(Box(), 64, 64))[0]
        cells = cv2.resize(pixels.astype(np.float32), (8, 8), interpolation=cv2.INTER_AREA)
        grey = cells @ np.array([0.299, 0.587, 0.114])
        bits = np.packbits(grey > grey.mean() + 0.01)
        return source.identities["name"][image], side, bits, cells.mean((0, 1)).round()

    with warnings.catch_warnings():  # Decoding changes the filters, and threads would not restore them in order.
        return np.array([each for each in for_each_image(source, images, hash_of, None) if each], _HASH)


def _hashes_agree(recorded: NDArray[Any], source: Source) -> bool | None:
    """Return whether the images with the recorded names look like the recorded ones, or None if there are none."""
    names = source.identities["name"]
    images = pair_up(recorded["name"], names)
    images = np.where(images != NO_MATCH, images, pair_up(recorded["name"] & STEM, names & STEM))
    hashes = _perceptual_hashes(source, np.unique(images[images != NO_MATCH]), NEW)
    if not len(hashes):
        return None
    distances = np.unpackbits(hashes["bits"][:, None] ^ recorded["bits"], axis=2).sum(2, dtype=int)
    distances += np.abs(hashes["colour"][:, None].astype(int) - recorded["colour"]).sum(2) // 4
    is_namesake = (hashes["name"][:, None] & STEM) == (recorded["name"] & STEM)
    # An unrelated image is nearest to its namesake only by chance.
    is_nearest = np.where(is_namesake, distances, 1000).min(1) <= np.minimum(distances.min(1), 24)
    return bool(is_nearest.mean() > 1 / 3)
