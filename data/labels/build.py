"""The kinds of label, and the one that a config asks for."""

from yacs.config import CfgNode

from vitkiln.data.labels.base import Target
from vitkiln.data.labels.numbers import Numbers
from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.labels.tags import Tags
from vitkiln.data.sources.source import Source
from vitkiln.utils.errors import ConfigError, DataError

KINDS: list[type[Target]] = [Tags, Numbers]  # Each is chosen by its `key`. Without one, the kind is `OneClass`.
TARGET_KEYS = [f"DATA.{kind.key}" for kind in KINDS]


def target_for(config: CfgNode) -> Target:
    """Return the kind of label that the model predicts, whether or not the training images have labels."""
    chosen = [kind for kind in KINDS if config.DATA[kind.key]] or [OneClass]
    if len(chosen) > 1:
        raise ConfigError(f"DATA.{chosen[0].key} and DATA.{chosen[1].key} ask for different labels. Set only one.")
    return chosen[0].from_config(config)


def check_packed_kind(source: Source, target: Target) -> None:
    """Refuse a pack that holds another kind of label."""
    for kind in KINDS:
        if source.packed and kind.pack_entry in source.packed and kind.pack_entry != target.pack_entry:
            raise DataError(f"{source.origin} was packed with {kind.name} as its labels. Set DATA.{kind.key}.")
