"""This goes once its callers import from `engine/tasks/`."""

from typing import Any, NamedTuple


class Start(NamedTuple):
    some_labels: Any
    pretrained: Any
    classes: list[str]
