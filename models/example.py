"""STAND-INS"""

from typing import Any

from vitkiln.data.loading.batch import Samples
from vitkiln.models.spec import ModelSpec


def example_samples(config: Any, count: int) -> Samples:
    return ModelSpec.from_config(config).example(count)
