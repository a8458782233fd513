"""`DATA.UNLABELLED_PATH`: further training images, which only a teacher labels."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log

from ..sources.layouts import Finder
from ..sources.source import open_source
from ..sources.unlabelled import unlabelled_listing
from ..targets.no_labels import Unlabelled
from .contents import content_keys, contents_of
from .images import ImageDataset
from .splits import labelled


def add_unlabelled(train: ImageDataset, scored: Sequence[ImageDataset], path: str) -> ImageDataset:
    """The path may well hold the labelled images too. Those and their copies are left out, by their bytes."""
    if not Path(path).exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {path}.")
    found = open_source(unlabelled_listing([Path(path).absolute()], Finder(Unlabelled())))
    keys = content_keys(contents_of(labelled(found, [], Unlabelled(), train.decoding)))
    known = np.concatenate([content_keys(contents_of(split)) for split in (train, *scored)])
    is_new = ~np.isin(keys, known[known != 0])  # Unreadable images are no copies of each other.
    new = found.select(f"without {hashlib.sha256(is_new.tobytes()).hexdigest()}", lambda _: is_new)
    if not len(new):
        raise DataError(f"DATA.UNLABELLED_PATH: all {len(found)} images in {path} are among the labelled ones.")
    log.info(
        f"Adding {len(new)} unlabelled images from {found.origin}. {len(found) - len(new)} others there are training, "
        "validation or test images, or copies of them."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(
        train.source.with_unlabelled(new), train.classes, labels, decoding=train.decoding, target=train.target
    )
    joined.added_unlabelled = len(new)
    return joined
