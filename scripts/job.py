"""What every command's `run` function is given."""

from argparse import Namespace
from dataclasses import dataclass

import torch
from yacs.config import CfgNode

from vitkiln.data.datasets.separation import NOTHING_EARLIER, Earlier
from vitkiln.engine.resolve import continuing
from vitkiln.models.weights.read import WeightsReader


@dataclass(frozen=True)
class Job:
    config: CfgNode
    device: torch.device
    args: Namespace  # For the flags that are no config keys, such as `--to`.
    reader: WeightsReader  # Already holds the checkpoint, if the config came from it.

    def earlier(self) -> Earlier:
        """For commands that need no weights, but must split the data as the run of `--resume` did."""
        resumes = self.config.MODEL.RESUME and not self.args.cfg
        return (
            continuing(self.reader.read(self.config.MODEL.RESUME).contents, self.config) if resumes else NOTHING_EARLIER
        )
