"""`DATA.UNLABELLED_PATH`: further training images, which only a teacher labels."""

import numpy as np
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.storage.places import local_path

from ..sources.identity import is_among, with_ids
from ..sources.layouts import Finder
from ..sources.source import open_source
from ..sources.tables.groups import NO_GROUP
from ..sources.unlabelled import unlabelled_listing
from ..targets.no_labels import Unlabelled
from .finding import data_root, find_train, open_test_images
from .grouping import has_groups, with_groups
from .images import ImageDataset
from .separation import Earlier
from .splits import build_finder


def add_unlabelled(train: ImageDataset, val: ImageDataset, config: CfgNode, earlier: Earlier) -> ImageDataset:
    """The path may well hold the labelled images too. Those and their copies are left out, by their bytes."""
    data, finder, path = config.DATA, build_finder(config, earlier), local_path(config.DATA.UNLABELLED_PATH).absolute()
    if not path.exists():
        raise DataError(f"DATA.UNLABELLED_PATH: there is no {data.UNLABELLED_PATH}.")
    column = val.source.found.get("group column") if val.source.holdout or has_groups(config) else None
    if column and not (data.ALLOW_OVERLAP or earlier.split):
        raise DataError(
            f"The images in DATA.UNLABELLED_PATH have no {column}, so they may be of a validation or test group. Give "
            "the groups by DATA.GROUP_PATTERN or, if none of them is, add --opts DATA.ALLOW_OVERLAP true"
        )
    test = open_test_images(
        config, finder, find_train(data, data_root(config), finder, required=False), train.source.found
    )
    own, *scored = (with_ids(source, reads=True) for source in (train.source, val.source, test) if source)
    found = open_source(unlabelled_listing([path], Finder(Unlabelled())))
    found = with_ids(with_groups(found, config, path, required=False), reads=True)
    labelled = (own.whole, val.source.whole, own, *scored)
    is_new = ~is_among(found.identities, np.concatenate([source.identities for source in labelled]))
    if len(groups := found.index.split_groups):
        is_new &= ~np.isin(groups, np.concatenate([source.index.split_groups for source in scored])) | (
            groups == NO_GROUP
        )
    if not is_new.any():
        raise DataError(
            f"DATA.UNLABELLED_PATH: all {len(found)} images in {data.UNLABELLED_PATH} are among the labelled ones."
        )
    new = found.keeping(is_new)
    log.info(
        f"Adding {len(new)} unlabelled images from {found.origin}. {len(found) - len(new)} others there are training, "
        f"validation or test images, or copies of them{', or share their groups' * bool(data.GROUP_PATTERN)}."
    )
    labels = train.target.with_unlabelled(train.group_labels, len(train.classes))
    joined = ImageDataset(own.with_unlabelled(new), train.classes, labels, train.decoding, train.target)
    joined.added_unlabelled = len(new)
    return joined
