"""The teacher as one model: a single member or an ensemble, which answers in the data's classes or with features."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import Preprocessing, build_eval_loader
from vitkiln.data.datasets.images import Images, Selection
from vitkiln.data.loading.batch import Batch, Samples
from vitkiln.data.loading.loader import EvalLoader, Loader
from vitkiln.data.loading.parts import BatchPart, ImageChecks
from vitkiln.data.store.outputs import LOGITS, PATCHES, DistillTargets
from vitkiln.data.store.patches import mean_patch
from vitkiln.data.store.records import RecordFormat, Records, record_format
from vitkiln.data.store.validation import VALIDATION_EPOCH
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import checked_finite, evaluate, run_batches
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import build_knn_task, build_supervised_task
from vitkiln.engine.tasks.features import width_of
from vitkiln.engine.teacher.members import JOINER, identity_of
from vitkiln.models.classes import as_logits, check_coverage, in_classes
from vitkiln.models.compiling import CompiledBlocks, compiles
from vitkiln.models.outputs import Outputs, recording
from vitkiln.utils.distributed import from_all_ranks
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import user_code


class _Ensemble(nn.Module):
    """Takes a list with each member's input. Without `average`, the one member gives features."""

    def __init__(self, models: list[nn.Module], average: Callable[[list[torch.Tensor]], torch.Tensor] | None) -> None:
        super().__init__()
        self.models, self._average = nn.ModuleList(models), average

    def forward(self, inputs: list[Samples]) -> Any:
        outputs = [model(samples) for model, samples in zip(self.models, inputs, strict=True)]
        return self._average([as_logits(output, None) for output in outputs]) if self._average else outputs[0]


class Teacher:
    """Gives the outputs that a student learns, whose widths are in `widths`.

    `config` is its first member's. `other_inputs` are the batch parts that render each view for the other members.
    """

    def __init__(
        self,
        student: CfgNode,
        members: list[TrainedModel],
        dataset: Images,
        precision: Precision,
        stored_classes: list[str] | None = None,
    ) -> None:
        """It answers in the data's classes, unless it is to go on with a store that has others."""
        self.config, self._members, self._precision = members[0].config, members, precision
        taught = DistillTargets.from_config(student)
        self._classes, self._outputs = stored_classes or dataset.classes, taught.outputs
        self._stored_as, self._topk = taught.label_kind.stored_as, student.DISTILL.LOGITS_TOPK
        self._skips_eval: bool = student.DISTILL.SKIP_EVAL
        self._shares = _shares(student.DISTILL.ENSEMBLE_WEIGHTS or [1.0] * len(members))
        others = [Preprocessing.from_config(member.config) for member in members[1:]]
        self._other_crops = [other.crop for other in others]
        self.other_inputs = [other.as_teacher_input(f"teacher_samples_{n}") for n, other in enumerate(others, 1)]
        for member in members:
            if compiles(student.COMPILE or member.config.COMPILE is True, member.model, precision.device):
                CompiledBlocks(member.model).install()

        self._task: Task
        if LOGITS in self._outputs:
            self._task = build_supervised_task(student)
            models = [_in_classes(member, self._classes, dataset) for member in members]
            self._model = _Ensemble(models, partial(self._task.average, shares=self._shares))
        else:
            self._task = build_knn_task(student)
            self._model = _Ensemble([member.model for member in members], None)

        self.widths, self.token_count = {LOGITS: len(self._classes)}, 0
        if self._outputs != [LOGITS]:
            outputs = self._run([members[0].spec.example(1, device=precision.device)])
            self.widths = {name: width_of(outputs[name]) for name in self._outputs}
            self.token_count = outputs[PATCHES].tokens.shape[1] if PATCHES in outputs else 0

    def _inputs(self, first: Samples | None, batch: Batch) -> Any:
        return [first, *(batch.extras[part.field] for part in self.other_inputs)]

    def __call__(self, samples: Samples | None, batch: Batch) -> Outputs:
        """Return its outputs. `samples` are the first member's. The others find theirs in the batch."""
        return self._run(self._inputs(samples, batch))

    @torch.no_grad()
    def _run(self, inputs: list[Samples]) -> Outputs:
        first = self._members[0]
        with user_code("the teacher"), self._precision.autocast():
            with recording(first.model, self._outputs, first.num_outputs) as recorded:
                output = self._model(inputs)
            logits = {LOGITS: as_logits(output, len(self._classes))} if LOGITS in self._outputs else {}
            return logits | recorded.features(inputs[0], output)

    def run_over(self, loader: Loader[Any], label: str) -> Iterator[tuple[Batch, Outputs]]:
        """Yield each batch with the teacher's outputs, from a loader that renders the images for the teacher."""
        return run_batches(loader, lambda batch: self(batch.samples, batch), self._precision, label, "the teacher")

    def pooled_format(self, output: str) -> RecordFormat:
        """Return how a store keeps an output that has one row for each image."""
        return record_format(self._stored_as if output == LOGITS else output, self._topk, self.widths[output])

    def identity(self) -> dict[str, Any]:
        """Return what a store or checkpoint records to recognise this teacher."""
        identity = identity_of(*self._members)
        if len(self._members) > 1:
            identity["shares"] = JOINER.join(f"{share:.6g}" for share in self._shares)
        return identity

    def accuracy(self, val_set: Images) -> dict[str, float]:
        """Return its `val` line, which is empty under `--skip-eval` or without labels."""
        if self._skips_eval or not val_set.present_classes():
            return {}

        def add_inputs(batch: Batch) -> None:
            batch.samples = self._inputs(batch.samples, batch)

        loader = self._eval_loader(val_set)
        return evaluate(
            self._task, self._model, self._classes, loader, self._precision, name="teacher", prepare=add_inputs
        ).metrics

    def validation_records(
        self, val_set: Images, ids: NDArray[np.int64], formats: dict[str, RecordFormat]
    ) -> dict[str, Records]:
        """Return its outputs for those validation images, in order, on every rank."""
        images = val_set if len(ids) == len(val_set) else Selection(val_set, ids)
        records = {output: np.zeros(len(ids), format.dtype) for output, format in formats.items()}
        of_this_rank = []
        for batch, outputs in self.run_over(self._eval_loader(images, ImageChecks()), "teacher"):
            assert batch.image_checks is not None
            rows, checks = batch.ids.cpu().numpy(), batch.image_checks.cpu().numpy()
            for output, format in formats.items():
                values = mean_patch(outputs[output]) if output == PATCHES else outputs[output]
                checked_finite(values, batch, images, "teacher")
                of_this_rank.append((output, rows, format.encode(values, VALIDATION_EPOCH, ids[rows], checks)))
        for output, rows, encoded in itertools.chain.from_iterable(from_all_ranks(of_this_rank)):
            records[output][rows] = encoded
        return records

    def _eval_loader(self, val_set: Images, *parts: BatchPart) -> EvalLoader:
        return build_eval_loader(self.config, val_set, [*self.other_inputs, *parts], self._other_crops)


def _shares(weights: list[float]) -> list[float]:
    if not sum(weights) < math.inf or not min(weights) / sum(weights):
        raise RunError("DISTILL.ENSEMBLE_WEIGHTS are too large, or too far apart. Give shares, such as [0.7, 0.3].")
    return [weight / sum(weights) for weight in weights]


def _in_classes(member: TrainedModel, classes: list[str], dataset: Images) -> nn.Module:
    """Return the member's model with its outputs in `classes`, which are the data's or else a store's."""
    if classes != dataset.classes:
        return in_classes(member.model, member.classes or classes, classes)
    # Images without labels have the classes of the teacher or, in an ensemble, of its first member.
    present = dataset.present_classes()
    known = member.classes_for(classes) if present else member.output_names
    if known != classes:
        log.info(f"Mapping the teacher's {len(known)} classes to the data's {len(classes)} by name")
    advice = "To ignore the data's labels, set DATA.UNLABELLED." if present else ""
    check_coverage(known, present or classes, advice, dataset.target.may_lack_classes)
    return in_classes(member.model, known, classes)
