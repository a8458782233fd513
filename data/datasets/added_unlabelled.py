"""`DATA.UNLABELLED_PATH`: further training images, which only a teacher labels."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.places import local_path

from ..sources.entries import SPLIT_NAMES, NoTestSplit, words_of
from ..sources.layouts import Finder
from ..sources.source import Source, open_source
from ..sources.tables.groups import NO_GROUP
from ..sources.unlabelled import unlabelled_listing
from ..targets.no_labels import Unlabelled
from .contents import content_keys, contents_of
from .factory import open_data_path
from .finding import data_root
from .grouping import has_groups, with_groups
from .images import ImageDataset
from .splits import labelled


def add_unlabelled(train: ImageDataset, val: ImageDataset, config: CfgNode) -> ImageDataset:
    """The path may well hold the labelled images too. Those and their copies are left out, by their bytes."""
    path, scored = config.DATA.UNLABELLED_PATH, [val, *_test_images(config, train)]
    if not local_path(path).exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {path}.")
    everything = _images_under(local_path(path), train)
    found, keys = everything.source, content_keys(contents_of(everything))
    known = np.concatenate([content_keys(contents_of(split)) for split in (train, *scored)])
    is_new = ~np.isin(keys, known[known != 0])  # Unreadable images are no copies of each other.
    is_new &= ~_is_in_scored_group(found, scored, config)
    new = found.select(f"without {hashlib.sha256(is_new.tobytes()).hexdigest()}", lambda _: is_new)
    if not len(new):
        raise DataError(f"DATA.UNLABELLED_PATH: all {len(found)} images in {path} are among the labelled ones.")
    log.info(
        f"Adding {len(new)} unlabelled images from {found.origin}. {len(found) - len(new)} others there are training, "
        f"validation or test images, or copies of them{', or share their groups' * bool(config.DATA.GROUP_PATTERN)}."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(
        train.source.with_unlabelled(new), train.classes, labels, decoding=train.decoding, target=train.target
    )
    joined.added_unlabelled = len(new)
    return joined


def _test_images(config: CfgNode, train: ImageDataset) -> list[ImageDataset]:
    """Even those of a test split that cannot be scored, for it has no labels or other classes."""
    try:
        with muted():
            return [open_data_path(config, train.classes, trains=False, split="test")[1]]
    except NoTestSplit:
        return []
    except DataError as error:
        root = data_root(config)
        folders = [path for path in root.glob("*") if path.is_dir() and words_of(path.name) & {*SPLIT_NAMES["test"]}]
        if not folders:
            log.warning(f"The test split cannot be read, so its images may be among the unlabelled ones. {error}")
        return [_images_under(folder, train) for folder in folders]


def _images_under(path: Path, like: ImageDataset) -> ImageDataset:
    source = open_source(unlabelled_listing([path.absolute()], Finder(Unlabelled())))
    return labelled(source, [], Unlabelled(), like.decoding)


def _is_in_scored_group(found: Source, scored: Sequence[ImageDataset], config: CfgNode) -> NDArray[np.bool_]:
    if config.DATA.GROUP_PATTERN:
        groups = with_groups(
            found, config, local_path(config.DATA.UNLABELLED_PATH).absolute(), required=False
        ).index.split_groups
        return np.asarray(
            np.isin(groups, np.concatenate([split.source.index.split_groups for split in scored]))
            & (groups != NO_GROUP)
        )
    if has_groups(config):
        log.warning(
            "The unlabelled images have no group column. Make sure that none is of a validation or test group, or "
            "give the groups by DATA.GROUP_PATTERN."
        )
    return np.zeros(len(found), bool)
