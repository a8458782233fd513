"""The kinds of label, and the one that a config asks for."""

from dataclasses import replace

from yacs.config import CfgNode

from vitkiln.data.labels.base import Target
from vitkiln.data.labels.flags import FlagMeaning
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.tags import Tags
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import DataError

_CHOSEN_BY_KEY = (Tags(), Numbers())
TARGET_KEYS = [f"DATA.{target.key}" for target in _CHOSEN_BY_KEY]


def target_for(config: CfgNode) -> Target:
    """The kind of label that the model predicts, whether or not the training images have labels."""
    target = next((target for target in _CHOSEN_BY_KEY if config.DATA[target.key]), OneClass())
    return replace(target, meaning=FlagMeaning(config.DATA.TABLE.UNCERTAIN, config.DATA.TABLE.MIN_SCORE))


def check_packed_kind(source: Source, target: Target) -> None:
    for other in _CHOSEN_BY_KEY:
        if source.packed and other.pack_entry in source.packed and other != target:
            raise DataError(f"{source.origin} was packed with {other.name} as its labels. Set DATA.{other.key}.")
