"""From a config to the training and validation data sets."""

import logging
from collections.abc import Sequence
from pathlib import Path

from yacs.config import CfgNode

from .classes import class_list
from .dataset import ImageDataset
from .errors import DataError
from .sources import open_split
from .synthetic import synthetic_folder

log = logging.getLogger("vitkiln")


def data_root(config: CfgNode) -> Path:
    if config.DATA.DATA_PATH:
        root = Path(config.DATA.DATA_PATH).absolute()
        if not root.is_dir():
            raise DataError(f"{root} is not a folder. Pass --data-path the folder that holds train and val.")
        return root
    if config.DATA.DATASET != "synthetic":
        raise DataError("No data: pass --data-path the folder that holds train and val.")
    log.warning("*** THE DATA IS SYNTHETIC: this run shows that things work, and its accuracy means nothing. ***")
    return synthetic_folder()


def open_datasets(
    config: CfgNode, classes: Sequence[str] | None = None, *, trains: bool
) -> tuple[ImageDataset | None, ImageDataset]:
    """Both splits under one class list. A run that does not train gets no training set, and needs none."""
    root = data_root(config)
    train = open_split(root, "train") if trains or classes is None else None
    val = open_split(root, "val")
    if val is None or (train is None and trains):
        split = "val" if val is None else "train"
        raise DataError(f"{root} has neither {split}/ nor {split}.tar. Pass --data-path the folder that holds them.")
    if classes is None:
        classes = class_list((train or val).classes, config.DATA.DATASET)
    counts = f"{len(train)} training and " if train and trains else ""
    log.info("Data: %s%d validation images, %d classes", counts, len(val), len(classes))
    return ImageDataset(train, classes) if train and trains else None, ImageDataset(val, classes)
