"""What every command's `run` function is given."""

from argparse import Namespace
from dataclasses import dataclass

import torch
from yacs.config import CfgNode

from vitkiln.data.splits.spec import NEW_RUN, PreviousRun
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.resolve import previous_run_for_resume
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.models.onnx import OnnxModel
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.errors import RunError


@dataclass(frozen=True)
class Job:
    config: CfgNode
    device: torch.device
    args: Namespace  # For the flags that are no config keys, such as `--to`.
    reader: WeightsReader  # Already holds the checkpoint, if the config came from it.

    def check_flags_suit(self, trained: TrainedModel) -> None:
        args, config = self.args, trained.config
        task = build_supervised_task(config)
        scores_own_task = args.command == "evaluate" and config.TRAIN.TASK  # It may read TEST.THRESHOLD.
        if args.threshold is not None and task.threshold is None and not scores_own_task:
            raise RunError(f"--threshold is for multi-label models, and {trained.origin} is not one.")
        if args.top_k is not None and not task.gives_probabilities:
            raise RunError(f"--top-k is for classes, and {trained.origin} predicts numbers.")
        if isinstance(trained.model, OnnxModel) and (args.sizes or args.patches or args.uncertain):
            flag = "--sizes" if args.sizes else "--patches" if args.patches else "--uncertain"
            raise RunError(f"{flag} is not for ONNX files. Use the checkpoint that {trained.origin} was made from.")

    def previous_run(self) -> PreviousRun:
        """Return how the run of `--resume` split its data, for commands that need no weights."""
        if not self.config.MODEL.RESUME or self.args.cfg:
            return NEW_RUN
        return previous_run_for_resume(self.reader.read(self.config.MODEL.RESUME).contents, self.config)
