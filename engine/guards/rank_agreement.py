"""Each machine has its own command line and perhaps its own copy of the data. This checks that they agree.

Even keys that do not change what is learned must agree: `PRINT_FREQ`, for one, decides when the ranks synchronise.
"""

import zlib
from typing import Any

from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.datasets.holdout import TRAIN
from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.datasets.split_record import SplitRecord
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.loader import EvalLoader, TrainLoader
from vitkiln.engine.precision import Precision
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.distributed import from_all_ranks
from vitkiln.utils.errors import RunError, differences, indented


def check_same_config(config: CfgNode) -> None:
    _check_same(
        {name: value for name, value in config_values(config).items() if not SCHEMA.has(name, Fact.PER_MACHINE)}
    )


def check_same_inputs(run: dict[str, Any], loader: TrainLoader, val_loader: EvalLoader, precision: Precision) -> None:
    """Compares what the config's paths and `AMP_DTYPE: auto` turned out to mean on each machine.

    `run` is this machine's `describe_run`.
    """
    inputs = run["plan"] | {
        "validation images": run["val_fingerprint"],
        "a checksum of training images": zlib.crc32(SplitRecord.read(run["splits"][0]).on(TRAIN)["id"].tobytes())
        if isinstance(loader.dataset, ImageDataset)
        else 0,
        "teacher": run["teacher"],
        "the store's segments": len(loader.segments),
        "precision": str(precision.dtype),
    }
    if isinstance(loader.dataset, StreamImages) or isinstance(val_loader.dataset, StreamImages):
        inputs["workers, which split the stream"] = loader.loader.num_workers
    _check_same(inputs)


def _check_same(values: dict[str, Any]) -> None:
    first, *others = from_all_ranks(values)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other, "on rank 0", f"on rank {rank}"):
            raise RunError(f"The machines disagree:{indented(changes.values())}")
