"""Faults that stop a run: ranks that disagree, unreadable images, and steps that are not finite."""

import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.loader import EvalLoader, TrainLoader
from vitkiln.data.splits.holdout import TRAIN
from vitkiln.data.splits.record import SplitRecord
from vitkiln.engine.device import Precision
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.distributed import from_all_ranks, gather_on_first_rank, rank, wait_for_all_ranks
from vitkiln.utils.errors import RunError, differences, escaped, indented, too_many_bad_images
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_lines
from vitkiln.utils.torch_internals import BatchNorm, copy_all

_IMAGES_SHOWN = 16


def check_same_config(config: CfgNode) -> None:
    """Refuse machines whose command lines differ.

    Even keys that do not change what is learned must agree: `PRINT_FREQ`, for one, decides when the ranks synchronise.
    """
    _check_same(
        {name: value for name, value in config_values(config).items() if not SCHEMA.has(name, Fact.PER_MACHINE)}
    )


def check_same_inputs(run: dict[str, Any], loader: TrainLoader, val_loader: EvalLoader, precision: Precision) -> None:
    """Compare what the config's paths and `AMP_DTYPE: auto` turned out to mean on each machine.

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
    for number, other in enumerate(others, 1):
        if changes := differences(first, other, "on rank 0", f"on rank {number}"):
            raise RunError(f"The machines disagree:{indented(changes.values())}")


def list_bad_images(loader: TrainLoader, path: Path) -> None:
    """Add the unreadable images to the list at `path`, and stop the run if they are more than its budget.

    Every rank calls this at the same step, so that all stop together.
    """
    errors = {error for of_rank in from_all_ranks(loader.bad_images) for error in of_rank.values()}
    if errors and rank() == 0:
        earlier = path.read_text("utf-8", "surrogateescape").splitlines() if path.exists() else []
        write_lines(path, sorted({*earlier, *map(escaped, errors)}))
    if len(errors) > loader.batches.max_bad_images:
        raise too_many_bad_images(sorted(errors), loader.batches.max_bad_images)


class _Step(NamedTuple):
    number: int
    skipped: torch.Tensor
    ids: list[torch.Tensor]  # Of this rank's batches.


class NonFiniteGuard:
    """Undoes what a skipped step did to batch norm, and stops the run after too many such steps in a row.

    Whether a step was skipped stays on the device until `review`, so that the loop need not wait for it.
    """

    def __init__(self, model: nn.Module, dataset: Images, limit: int, listing: Path) -> None:
        """`limit` skipped steps in a row stop the run, and the last one's images are written to `listing`."""
        self._dataset, self._limit, self.listing = dataset, limit, listing
        self._statistics = [
            statistic
            for layer in model.modules()
            if isinstance(layer, BatchNorm)
            for statistic in (layer.running_mean, layer.running_var)
            if statistic is not None
        ]
        self._statistics_before_step = torch.empty(0)
        self._step_ids: list[torch.Tensor] = []
        self._unreviewed: list[_Step] = []
        self.skipped_in_a_row = 0

    def note_batch(self, ids: torch.Tensor) -> None:
        """Remember a batch's images and the batch-norm statistics, before its forward pass."""
        if self._statistics and not self._step_ids:
            self._statistics_before_step = torch.cat(self._statistics)
        self._step_ids.append(ids)

    def end_step(self, number: int, skipped: torch.Tensor) -> None:
        """Restore the batch-norm statistics if the step was `skipped`, which is the same on all ranks."""
        if self._statistics:
            kept = torch.where(skipped, self._statistics_before_step, torch.cat(self._statistics))
            copy_all(self._statistics, kept.split([len(statistic) for statistic in self._statistics]))
        self._unreviewed.append(_Step(number, skipped, self._step_ids))
        self._step_ids = []

    def review(self) -> None:
        """Log the skipped steps. All ranks call this at the same step, and it waits for the device."""
        steps, self._unreviewed = self._unreviewed, []
        flags = torch.stack([step.skipped for step in steps]).tolist() if steps else []
        for step, skipped in zip(steps, flags, strict=True):
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if skipped else 0
            if skipped:
                log.warning(f"Step {step.number} was skipped: its loss or gradient is not finite.")
            if self.skipped_in_a_row >= self._limit:
                raise self._give_up(step)

    def _give_up(self, step: _Step) -> RunError:
        of_this_rank = [self._dataset.name(index) for index in torch.cat(step.ids).tolist()]
        names = list(dict.fromkeys(name for of_rank in gather_on_first_rank(of_this_rank) for name in of_rank))
        if rank() == 0:
            write_lines(self.listing, names)
        wait_for_all_ranks()
        return RunError(
            f"The loss or gradient was not finite for {self._limit} steps in a row, up to step {step.number}. None of "
            f"them changed the weights. Lower TRAIN.BASE_LR, or try --disable_amp. {self.listing} lists all of that "
            f"step's images, among them:{indented(names[:_IMAGES_SHOWN])}"
        )
