"""Choosing the background, white level, crop and flips of a run, from a sample of its images."""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import config_values, layer_of, provenance_of, with_values
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.labels.base import Unlabelled
from vitkiln.data.labels.build import target_for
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
_WIDE = 1.6  # Between 3:2 and 16:9.
_SIDE = 64  # Of the thumbnails that are tested for mirrored classes.
_CHANCE = 0.005  # At most this share of the data sets without mirrored classes lose their flips.


class _Item(NamedTuple):
    """An image of the sample, not yet decoded."""

    number: int
    image: Any
    label: str  # Empty if it has none.


class Thumbnail(NamedTuple):
    pixels: Image
    aspect: float
    label: str


def configure_from_images(
    config: CfgNode,
    train: Images | None,
    val: Images,
    names: Sequence[str],
    stored: Values | None = None,
    resumed: Values | None = None,
) -> CfgNode:
    """Set those of the keys `names` that the user has left open, and give the data sets their decoding.

    The choices of the run that is `resumed` come first, then those that are `stored` with a store, then a pack's.
    Only what is left is chosen from the images.
    """
    is_imagenet = _is_imagenet(val, config.DATA.DATASET)
    recorded = _as_packed(train or val) | (stored or {})
    if is_imagenet and not recorded.get(EXIF):
        recorded[EXIF] = AUTO  # It is off for these images, but the model must turn its users' photos.
    recorded |= resumed or {}

    open_keys, ruled_out = _open_keys(config, names)
    defaults = {EXIF: True, BACKGROUND: AUTO, WHITE_LEVEL: AUTO}
    chosen = {name: value for name, value in (defaults | recorded).items() if name in open_keys}
    undecided = (open_keys & {BACKGROUND, WHITE_LEVEL, FLIP, *_WHOLE_IMAGE}) - recorded.keys() - ruled_out
    if chosen.get(FOLLOWS_ASPECT) is False:
        undecided -= _WHOLE_IMAGE.keys()
    if not (train or val).labelled:
        undecided.discard(FLIP)
    if target_for(config).needs_whole_image:
        chosen |= {name: value for name, value in _WHOLE_IMAGE.items() if name in undecided}
        undecided -= _WHOLE_IMAGE.keys()
    if undecided and not is_imagenet:
        # Reading a training stream may use up its items, so validation stands in for it.
        images = val if train is None or isinstance(train, StreamImages) else train
        chosen |= _inspect(images, undecided, Decoding.from_config(with_values(config, chosen)))

    given = {name: config.DATA[name.removeprefix("DATA.")] for name in DECODING_KEYS if name not in open_keys}
    config = with_values(config, chosen)
    decoding = Decoding.from_config(config)
    if is_imagenet and config.DATA.APPLY_EXIF == AUTO:
        decoding = replace(decoding, exif=False)
    for dataset in (val,) if train is None else (train, val):
        dataset.decoding = decoding
        _warn_if_shrunk_otherwise(dataset, given)
    return config


def _open_keys(config: CfgNode, names: Sequence[str]) -> tuple[set[str], set[str]]:
    """Return those of `names` that the user has left open, and the keys whose choice other settings rule out."""
    values, provenance = config_values(config), provenance_of(config)
    # What a run saved was chosen for its own images. On another data path it is no setting of the user's.
    saved = {setting.key: setting.value for setting in provenance.settings if setting.layer == Layer.SAVED}
    is_other_data = config.DATA.DATA_PATH not in ("", saved.get("DATA.DATA_PATH"))
    stale = {name for name, setting in provenance.given.items() if setting.layer == Layer.SAVED and is_other_data}

    def is_users(name: str) -> bool:
        return name not in stale and layer_of(config, name) in Layer.USER

    if FLIP in names and target_for(config).needs_whole_image:
        names = [*names, *REGRESSION_AUGMENTATION]
    open_keys = {name for name in names if name not in DECODING_KEYS and not is_users(name)}
    is_new_run = EVAL_CROP in names  # Trained weights need their own decoding, whatever they are run on.
    for name in set(names) & set(DECODING_KEYS):
        if values[name] == AUTO or (is_new_run and name in stale and values[name] in _CHOICES[name]):
            open_keys.add(name)

    ruled_out: set[str] = set()
    asks_for_eval_crop = config.TEST.CROP and any(map(is_users, (EVAL_CROP, "TEST.CROP_PCT", "TEST.CROP_MODE")))
    asks_for_train_crop = not config.AUG.CROP_FOLLOWS_ASPECT and any(map(is_users, (FOLLOWS_ASPECT, "AUG.RATIO")))
    if asks_for_eval_crop or asks_for_train_crop:
        ruled_out.update(_WHOLE_IMAGE)
    # A shipped recipe that sets the flips knows its data set.
    if config.AUG.NO_AUG or not config.AUG.HFLIP or layer_of(config, FLIP) == Layer.RECIPE:
        ruled_out.add(FLIP)
    return open_keys, ruled_out


def _is_imagenet(val: Images, dataset: str) -> bool:
    """Return whether the images are ImageNet's own: all of its classes, or some of them under its file names."""
    if dataset == "imagenet22k" or not isinstance(val, ImageDataset):
        return dataset == "imagenet22k"
    classes = val.source.classes
    if len(classes) == 1000:
        return all_in_imagenet(classes) or len(val) == 50_000  # Shards number their classes.
    names = (val.source.index.name(index) for index in {0, len(val) // 2, len(val) - 1})
    return all(_IMAGENET_FILE.search(name) for name in names) and all_in_imagenet(classes)


def packed_decoding(description: dict[str, Any]) -> Values:
    """Return the values of `DECODING_KEYS` in the contents of a pack.json."""
    return {name: description.get(name.removeprefix("DATA.").lower()) for name in DECODING_KEYS}


def _as_packed(images: Images) -> Values:
    """Return the decoding that a shrunk pack was made with. Its small files must be decoded as its large ones were."""
    packed = images.source.packed if isinstance(images, ImageDataset) else None
    return packed_decoding(packed) if packed and packed["short_side"] else {}


def _warn_if_shrunk_otherwise(images: Images, given: Values) -> None:
    for name, value in _as_packed(images).items():
        if isinstance(images, ImageDataset) and given.get(name, AUTO) not in (AUTO, value):
            log.warning(
                f"{images.source.origin} was shrunk with {name} {value}, which cannot be undone. For {given[name]} to "
                "take effect, pack the originals again."
            )


def check_pack_decoding(scored: Images) -> None:
    """Refuse to score a model on pixels that were made with another background or white level than its own."""
    packed, wanted = _as_packed(scored), packed_decoding(scored.decoding.describe())
    for name in (BACKGROUND, WHITE_LEVEL):
        if packed.get(name) not in (None, AUTO, wanted[name]) and wanted[name] != AUTO:
            raise DataError(
                f"This data was shrunk with {name} {packed[name]}, and the model needs {wanted[name]}. Score the "
                "originals, or pack them again with the model's value."
            )


def settle_decoding(images: Images) -> None:
    """Choose what the weights have left `auto`, once for all of the images to predict on."""
    undecided = {name for name, value in packed_decoding(images.decoding.describe()).items() if value == AUTO}
    if undecided and len(images) > 1:
        images.decoding = _with_choices(images.decoding, _choose_decoding(_read_sample(images), undecided))


def _inspect(images: Images, undecided: set[str], decoding: Decoding) -> Values:
    """Return the values that a sample of the images calls for, of the keys that are `undecided`."""
    if isinstance(images, StreamImages):
        start = CustomImages(list(itertools.islice(images.one_pass(), SAMPLE)), images.classes, decoding, images.target)
        return from_first_rank(_inspect(start, undecided, decoding))  # Each rank has read other items.
    sample = _read_sample(images)
    chosen = _choose_decoding(sample, undecided) if undecided & {BACKGROUND, WHITE_LEVEL} else {}
    if undecided - {BACKGROUND, WHITE_LEVEL}:
        chosen |= _choose_framing(_thumbnails(sample, _with_choices(decoding, chosen)), images.classes, undecided)
    return chosen


def _read_sample(images: Images) -> list[_Item]:
    sample, size = [], 0
    indices = KeyedRng("inspection").permutation(len(images))[:SAMPLE].tolist()
    for index in images.fetched(indices, _FEWEST):
        with suppress(DataError, OSError):  # Training reports an unreadable image.
            image, label = images.undecoded(index)
            is_labelled = index < len(images) - images.added_unlabelled
            sample.append(_Item(index, image, str(label) if is_labelled else ""))
            size += _bytes_in(image)
        if len(sample) >= _FEWEST and size > _MOST_BYTES:
            break
    return sample


def _bytes_in(image: Any) -> int:
    if isinstance(image, PIL.Image.Image):
        return 3 * image.width * image.height
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)


def _choose_decoding(sample: list[_Item], undecided: set[str]) -> Values:
    """Return a background and a white level, each only if many images need it. A few choose for themselves."""
    transparent, depths = [], []
    for item in sample:
        with suppress(DataError, OSError):
            rgba, values = _alpha_and_depth(item.image)
            if rgba is not None and is_transparent(rgba):
                transparent.append(contrasts(rgba))
            if values is not None and values.dtype.kind != "f":
                depths.append(bits_used(values) if values.min() >= 0 else 0)
    chosen: Values = {}
    if BACKGROUND in undecided and len(transparent) > _RARE * len(sample):
        colour = choose_background(transparent)
        chosen[BACKGROUND] = colour and list(colour)
        log.info(f"The transparent images show best with DATA.BACKGROUND {chosen[BACKGROUND]}.")
    # A white level would clip negative samples. Without one, decoding refuses them.
    if WHITE_LEVEL in undecided and len(depths) > _RARE * len(sample) and all(depths):
        chosen[WHITE_LEVEL] = 2.0 ** max(depths) - 1
        log.info(f"The images use {max(depths)} bits, so white is {chosen[WHITE_LEVEL]:g}.")
    return chosen


def _with_choices(decoding: Decoding, chosen: Values) -> Decoding:
    if BACKGROUND in chosen:
        decoding = replace(decoding, background=chosen[BACKGROUND] and tuple(chosen[BACKGROUND]))
    return replace(decoding, white_level=chosen.get(WHITE_LEVEL, decoding.white_level))


def _alpha_and_depth(image: Any) -> tuple[Image | None, NDArray[Any] | None]:
    """Return its RGBA pixels if it has an alpha channel, and its samples if they need a white level."""
    if isinstance(image, PIL.Image.Image):
        rgba = as_rgba(image) if image.has_transparency_data else None
        return rgba, np.array(image) if image.mode.startswith("I") else None
    if not isinstance(image, bytes) or image.startswith(JPEG_START) or is_pixels(image):
        return None, None
    header = read_header(image := unzipped(image))
    rgba = as_rgba(open_with_pillow(image)) if has_alpha(image, header) else None
    return rgba, read_samples(image, header) if needs_white_level(image, header) else None


def _thumbnails(sample: list[_Item], decoding: Decoding) -> list[Thumbnail]:
    decoder, thumbnails = CustomImages([], [], decoding, Unlabelled()), []
    for index, image, label in sample:
        with suppress(DataError, OSError):
            decoded = decoder.to_sample(index, (image, None), lambda _: Region(Box(), _SIDE, _SIDE))
            if not decoded.error:
                pixels = cv2.resize(decoded.image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
                thumbnails.append(Thumbnail(pixels, decoded.aspect, label))
    return thumbnails


def _choose_framing(thumbnails: list[Thumbnail], classes: Sequence[str], undecided: set[str]) -> Values:
    """Return the keys that turn off the crops of wide or tall images, and the flips of mirrored classes."""
    chosen: Values = {}
    stretch = np.median([max(each.aspect, 1 / each.aspect) for each in thumbnails] or [1])
    if stretch > _WIDE and undecided & _WHOLE_IMAGE.keys():
        log.info(f"The typical image's sides are {stretch:.1f} to 1, so training and scoring use all of it.")
        chosen |= {name: value for name, value in _WHOLE_IMAGE.items() if name in undecided}
    if FLIP in undecided and (_has_left_and_right(classes) or mirror_confuses(thumbnails)):
        log.info("A mirror may change the class of these images, so they are not flipped.")
        chosen[FLIP] = 0.0
    return chosen


def _has_left_and_right(classes: Sequence[str]) -> bool:
    """Return whether two classes differ only in left and right. The sample may hold too few of their images."""
    names = {name.lower() for name in classes}
    return any(name.replace("left", "right") in names for name in names if "left" in name)


def mirror_confuses(thumbnails: Sequence[Thumbnail]) -> bool:
    """Return whether an image's nearest neighbour has its label less often after a flip, by McNemar's exact test."""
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
    p_value = sum(math.comb(changed, count) for count in range(lost, changed + 1)) / 2**changed
    return bool(p_value < _CHANCE)


def _describe(thumbnail: Image) -> NDArray[np.float64]:
    """Return features: which way its edges face in each quarter, and a coarse map of its colours."""
    down, across = np.gradient(thumbnail.mean(2))
    angles = np.arange(8) * np.pi / 4
    facing = np.maximum(across[..., None] * np.cos(angles) + down[..., None] * np.sin(angles), 0)
    edges = np.square(facing).reshape(2, _SIDE // 2, 2, _SIDE // 2, 8).mean((1, 3)).ravel() ** 0.5
    colours = cv2.resize(thumbnail, (4, 4), interpolation=cv2.INTER_AREA).ravel() / 255
    return np.concatenate([edges / (np.linalg.norm(edges) + 1e-6), colours / 4])
