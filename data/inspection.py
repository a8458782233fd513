"""Sets the keys that depend on what a data set's images look like, from a keyed sample of them."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, layer_of, provenance_of, with_values
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.class_names import all_in_imagenet
from vitkiln.data.shapes import Box, Image, Region
from vitkiln.data.sources.copies import is_pixels
from vitkiln.data.sources.decode import (
    Decoding,
    as_rgba,
    has_alpha,
    needs_white_level,
    open_with_pillow,
    read_header,
    read_samples,
    unzipped,
)
from vitkiln.data.sources.jpeg import JPEG_START
from vitkiln.data.sources.levels import BACKGROUNDS, bits_used, choose_background, contrasts, is_transparent
from vitkiln.utils.config.rules import REGRESSION_AUGMENTATION
from vitkiln.utils.config.schema import Layer, Values
from vitkiln.utils.config.validators import AUTO
from vitkiln.utils.distributed import from_first_rank
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

EXIF, BACKGROUND, WHITE_LEVEL = DECODING_KEYS = ("DATA.APPLY_EXIF", "DATA.BACKGROUND", "DATA.WHITE_LEVEL")
FLIP, FOLLOWS_ASPECT, EVAL_CROP = "AUG.HFLIP", "AUG.CROP_FOLLOWS_ASPECT", "TEST.CROP"
CHOSEN_KEYS = (*DECODING_KEYS, FLIP, FOLLOWS_ASPECT, EVAL_CROP)
_WHOLE_IMAGE = {FOLLOWS_ASPECT: True, EVAL_CROP: False}
_CHOICES: dict[str, list[Any]] = {  # Any other value is the user's own.
    EXIF: [True, False],
    BACKGROUND: [*map(list, BACKGROUNDS), None],
    WHITE_LEVEL: [*(2**bits - 1 for bits in range(8, 17)), None],
}
_IMAGENET_FILE = re.compile(r"(^|/)(n\d{8}|ILSVRC2012_)[^/]*$")

SAMPLE = 256
_RARE = 0.1  # Up to this share of the sample, transparent or deep images do not decide for the whole set.
_FEWEST, _MOST_BYTES = 32, 64 << 20  # A sample of large files ends early.
WIDE = 1.6  # Between 3:2 and 16:9.
_SIDE = 64  # Of the thumbnails that are tested for mirrored classes.
_CHANCE = 0.005  # At most this share of the data sets without mirrored classes lose their flips.


def configure_from_images(
    config: CfgNode,
    train: Images | None,
    val: Images,
    names: Sequence[str],
    stored: Values | None = None,
    resumed: Values | None = None,
) -> CfgNode:
    """Sets those of the keys `names` that the user has not, and gives the data sets their decoding.

    It keeps to the choices of the run that is `resumed`, and then to those that are `stored` with a store or pack.
    """
    is_imagenets = is_imagenet(val, config.DATA.DATASET)
    recorded = _as_packed(train or val) | (stored or {})
    if is_imagenets and not recorded.get(EXIF):
        recorded[EXIF] = AUTO  # It is off for these images, but the model must turn its users' photos.
    recorded |= resumed or {}
    unset = _unset_keys(config, names)
    chosen = {name: recorded[name] for name in unset if name in recorded}
    undecided = {name for name in unset if name not in chosen}
    chosen |= {name: True if name == EXIF else AUTO for name in DECODING_KEYS if name in undecided}
    if _asks_for_a_crop(config) or chosen.get(FOLLOWS_ASPECT) is False:
        undecided -= {FOLLOWS_ASPECT, EVAL_CROP}
    if config.AUG.NO_AUG or not (config.AUG.HFLIP and (train or val).labelled) or _recipe_sets_flips(config):
        undecided.discard(FLIP)
    if config.DATA.REGRESSION:
        chosen |= {name: value for name, value in _WHOLE_IMAGE.items() if name in undecided}
        undecided -= _WHOLE_IMAGE.keys()
    undecided = set() if is_imagenets else undecided & {BACKGROUND, WHITE_LEVEL, FLIP, *_WHOLE_IMAGE}

    images = _inspected(train, val) if undecided else val
    if undecided & {BACKGROUND, WHITE_LEVEL}:
        chosen |= _same_on_all_ranks(choose_decoding(images, undecided), images)
    decoding = Decoding.from_config(config := with_values(config, chosen))
    if is_imagenets and config.DATA.APPLY_EXIF == AUTO:
        decoding = replace(decoding, exif=False)
    _decode_with(decoding, train, val, images)
    return with_values(config, _same_on_all_ranks(_choose_framing(images, undecided), images))


def _unset_keys(config: CfgNode, names: Sequence[str]) -> list[str]:
    """Those of `names` that are left to us. On other data, so are the ones that a saved run's images chose."""
    current, is_new_run = SCHEMA.flatten(config), EVAL_CROP in names
    names = [*names, *REGRESSION_AUGMENTATION] if config.DATA.REGRESSION and FLIP in names else names

    def is_unset(name: str) -> bool:
        if name not in DECODING_KEYS:
            return not _is_users(config, name)
        may_be_chosen = current[name] in _CHOICES[name] and is_new_run
        return bool(current[name] == AUTO or (may_be_chosen and _is_for_other_data(config, name)))

    return list(filter(is_unset, names))


def _is_for_other_data(config: CfgNode, name: str) -> bool:
    """Whether the value is from the config that a run saved, and the user has since named another data path."""
    provenance = provenance_of(config)
    if name not in provenance.given or provenance.given[name].layer != Layer.SAVED:
        return False
    saved = {setting.key: setting.value for setting in provenance.settings if setting.layer == Layer.SAVED}
    return bool(config.DATA.DATA_PATH) and saved.get("DATA.DATA_PATH") != config.DATA.DATA_PATH


def _is_users(config: CfgNode, name: str) -> bool:
    return layer_of(config, name) in Layer.USER and not _is_for_other_data(config, name)


def _recipe_sets_flips(config: CfgNode) -> bool:
    """Whether a shipped recipe sets `AUG.HFLIP`. It then knows its data set, and no test is needed."""
    return layer_of(config, FLIP) == Layer.RECIPE


class _StartOfStream(CustomImages):
    """The first items of a stream, which may differ between ranks."""


def _inspected(train: Images | None, val: Images) -> Images:
    """Reading a training stream may use up its items, so validation stands in for it."""
    images = val if train is None or isinstance(train, StreamImages) else train
    if not isinstance(images, StreamImages):
        return images
    first = list(itertools.islice(images.one_pass(), SAMPLE))
    return _StartOfStream(first, images.classes, images.decoding, images.target)


def _same_on_all_ranks(chosen: Values, images: Images) -> Values:
    return from_first_rank(chosen) if isinstance(images, _StartOfStream) else chosen


def is_imagenet(val: Images, dataset: str) -> bool:
    """Whether the images are ImageNet's own: all of its classes, or some of them under its file names."""
    if dataset == "imagenet22k" or not isinstance(val, ImageDataset):
        return dataset == "imagenet22k"
    classes = val.source.classes
    if len(classes) == 1000:
        return all_in_imagenet(classes) or len(val) == 50_000  # Shards number their classes.
    names = (val.source.index.name(index) for index in {0, len(val) // 2, len(val) - 1})
    return all(_IMAGENET_FILE.search(name) for name in names) and all_in_imagenet(classes)


def _as_packed(images: Images) -> Values:
    """The small files of a shrunk pack must be decoded as its large ones were."""
    packed = images.source.packed if isinstance(images, ImageDataset) else None
    return packed_decoding(packed) if packed and packed["short_side"] else {}


def check_pack_decoding(scored: Images) -> None:
    """A model must not be scored on pixels that were made with another background or white level than its own."""
    packed, wanted = _as_packed(scored), packed_decoding(scored.decoding.describe())
    for name in (BACKGROUND, WHITE_LEVEL):
        if packed.get(name) not in (None, AUTO, wanted[name]) and wanted[name] != AUTO:
            raise DataError(
                f"This data was shrunk with {name} {packed[name]}, and the model needs {wanted[name]}. Score the "
                "originals, or pack them again with the model's value."
            )


def packed_decoding(description: dict[str, Any]) -> Values:
    """From the contents of a pack.json."""
    return {name: description.get(name.removeprefix("DATA.").lower()) for name in DECODING_KEYS}


def _decode_with(decoding: Decoding, *datasets: Any) -> None:
    for dataset in datasets:
        while dataset is not None:
            dataset.decoding, dataset = decoding, getattr(dataset, "whole", None)


def _sample(images: Images) -> Iterator[int]:
    ids = KeyedRng("inspection").permutation(len(images))[:SAMPLE].tolist()
    return images.fetched(ids, _FEWEST)


def choose_decoding(images: Images, unset: Collection[str]) -> Values:
    """A key is left out unless many of the images need it. The few others then choose for themselves."""
    transparent, depths, size, count = [], [], 0, 0
    for count, index in enumerate(_sample(images), 1):
        with suppress(DataError, OSError):  # Training reports an unreadable image.
            rgba, values = _alpha_and_depth(image := images.undecoded(index))
            transparent += [contrasts(rgba)] if rgba is not None and is_transparent(rgba) else []
            if values is not None and values.dtype.kind != "f":
                depths.append(bits_used(values) if values.min() >= 0 else 0)
            size += len(image) if isinstance(image, bytes) else 0
        if count >= _FEWEST and size > _MOST_BYTES:
            break
    chosen: Values = {}
    if len(transparent) > _RARE * count and BACKGROUND in unset:
        colour = choose_background(transparent)
        chosen[BACKGROUND] = colour and list(colour)
        log.info(f"The transparent images show best with DATA.BACKGROUND {chosen[BACKGROUND]}.")
    # A white level would clip negative samples. Without one, decoding refuses them.
    if len(depths) > _RARE * count and all(depths) and WHITE_LEVEL in unset:
        chosen[WHITE_LEVEL] = 2.0 ** max(depths) - 1
        log.info(f"The images use {max(depths)} bits, so white is {chosen[WHITE_LEVEL]:g}.")
    return chosen


def settle_decoding(images: Images) -> None:
    """For images to predict on. What the weights have left `auto` is chosen once for all of them."""
    fields = {BACKGROUND: "background", WHITE_LEVEL: "white_level"}
    unset = [name for name, field in fields.items() if getattr(images.decoding, field) == AUTO]
    chosen = choose_decoding(images, unset) if unset and len(images) > 1 else {}
    changes: Values = {fields[name]: tuple(each) if isinstance(each, list) else each for name, each in chosen.items()}
    images.decoding = replace(images.decoding, **changes)


def _alpha_and_depth(image: Any) -> tuple[Image | None, NDArray[Any] | None]:
    """Its RGBA pixels if it has an alpha channel, and its samples if they need a white level."""
    if isinstance(image, PIL.Image.Image):
        rgba = as_rgba(image) if image.has_transparency_data else None
        return rgba, np.array(image) if image.mode.startswith("I") else None
    if not isinstance(image, bytes) or image.startswith(JPEG_START) or is_pixels(image):
        return None, None
    header = read_header(image := unzipped(image))
    rgba = as_rgba(open_with_pillow(image)) if has_alpha(image, header) else None
    return rgba, read_samples(image, header) if needs_white_level(image, header) else None


class Thumbnail(NamedTuple):
    pixels: Image
    aspect: float
    label: str


def _choose_framing(images: Images, unset: set[str]) -> Values:
    thumbnails = list(_thumbnails_of(images)) if unset & {FLIP, FOLLOWS_ASPECT, EVAL_CROP} else []
    chosen: Values = {}
    stretch = np.median([max(each.aspect, 1 / each.aspect) for each in thumbnails] or [1])
    if stretch > WIDE and unset & {FOLLOWS_ASPECT, EVAL_CROP}:
        log.info(f"The typical image's sides are {stretch:.1f} to 1, so training and scoring use all of it.")
        chosen |= _WHOLE_IMAGE
    if FLIP in unset and (_has_left_and_right(images.classes) or mirror_confuses(thumbnails)):
        log.info("A mirror may change the class of these images, so they are not flipped.")
        chosen[FLIP] = 0.0
    return {name: value for name, value in chosen.items() if name in unset}


def _thumbnails_of(images: Images) -> Iterator[Thumbnail]:
    size = 0
    for count, index in enumerate(_sample(images), 1):
        sample = images.sample(index, lambda _: Region(Box(), _SIDE, _SIDE))
        if not sample.error:
            thumbnail = cv2.resize(sample.image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
            is_labelled = index < len(images) - images.added_unlabelled
            yield Thumbnail(thumbnail, sample.aspect, str(sample.label) if is_labelled else "")
        size += memoryview(sample.raw).nbytes
        if count >= _FEWEST and size > _MOST_BYTES:
            break


def _asks_for_a_crop(config: CfgNode) -> bool:
    asks = {
        EVAL_CROP: config.TEST.CROP,
        "TEST.CROP_PCT": config.TEST.CROP,
        "TEST.CROP_MODE": config.TEST.CROP,
        FOLLOWS_ASPECT: not config.AUG.CROP_FOLLOWS_ASPECT,
        "AUG.RATIO": not config.AUG.CROP_FOLLOWS_ASPECT,
    }
    return any(crops and _is_users(config, name) for name, crops in asks.items())


def _has_left_and_right(classes: Sequence[str]) -> bool:
    """Whether two classes differ only in left and right. A sample of many classes may hold too few of their images."""
    names = {name.lower() for name in classes}
    return any(name.replace("left", "right") in names for name in names if "left" in name)


def mirror_confuses(thumbnails: Sequence[Thumbnail]) -> bool:
    """Whether an image's nearest neighbour has its label less often after a flip, by McNemar's exact test."""
    thumbnails = [each for each in thumbnails if each.label]
    if len(thumbnails) < 2:
        return False
    labels = np.array([each.label for each in thumbnails])
    plain = np.stack([_describe(each.pixels) for each in thumbnails])
    flipped = np.stack([_describe(cv2.flip(each.pixels, 1)) for each in thumbnails])

    def hits(queries: NDArray[Any]) -> Any:
        distances = np.square(plain).sum(1) - 2 * queries @ plain.T
        np.fill_diagonal(distances, np.inf)
        return labels[distances.argmin(1)] == labels

    before, after = hits(plain), hits(flipped)
    lost, changed = int((before & ~after).sum()), int((before != after).sum())
    return bool(sum(math.comb(changed, count) for count in range(lost, changed + 1)) / 2**changed < _CHANCE)


def _describe(thumbnail: Image) -> NDArray[np.float64]:
    """Which way its edges face in each quarter, and a coarse map of its colours."""
    down, across = np.gradient(thumbnail.mean(2))
    angles = np.arange(8) * np.pi / 4
    facing = np.maximum(across[..., None] * np.cos(angles) + down[..., None] * np.sin(angles), 0)
    edges = np.square(facing).reshape(2, _SIDE // 2, 2, _SIDE // 2, 8).mean((1, 3)).ravel() ** 0.5
    colours = cv2.resize(thumbnail, (4, 4), interpolation=cv2.INTER_AREA).ravel() / 255
    return np.concatenate([edges / (np.linalg.norm(edges) + 1e-6), colours / 4])
