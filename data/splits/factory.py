"""Old names, until their callers have moved."""

from dataclasses import replace
from typing import Any

from vitkiln.data.splits import opening
from vitkiln.data.splits.spec import NEW_RUN, DataSpec


def open_data_path(config: Any, trains: Any, reindex: bool = False, earlier: Any = NEW_RUN, split: str = "val") -> Any:
    purpose = {True: opening.TRAIN, False: opening.SCORE, None: opening.INSPECT}[trains]
    return opening.open_data_path(replace(DataSpec.from_config(config, earlier), reindex=reindex), purpose, split)


open_data = open_data_path


def open_test_split(config: Any, train: Any, val: Any) -> Any:
    return opening.open_test_split(DataSpec.from_config(config), train, val)
