"""What `probe` and `audit` share: a config's backbone with a head for its data, and scoring a head on features."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import with_values
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.models.classes import check_coverage
from vitkiln.models.linear_head import copy_of_head
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.log import log, muted

from ..evaluate import Evaluation, evaluate, scored_classes
from ..guards.crop import warn_of_lost_edges
from ..objectives.base import Start
from ..objectives.build import objective_for
from ..parallelize import place_model
from ..precision import Precision, build_precision
from ..preprocessing import published_name
from ..resolve import ResolvedRun
from ..tasks.base import Task
from ..tasks.build import build_task
from .features import Backbone, Features
from .solver import batches_of


@dataclass
class _FeatureLoader:
    """As much of a loader as evaluation uses."""

    features: Features
    device: torch.device

    def __post_init__(self) -> None:
        self.dataset = self.features.dataset

    def __iter__(self) -> Iterator[Batch]:
        return batches_of(self.features, self.device)


class Probing:
    def __init__(self, run: ResolvedRun, device: torch.device, reader: WeightsReader) -> None:
        """`run` is from `resolve_for_probing`."""
        assert run.train_set is not None
        self.config: CfgNode = run.config
        config, self.train_set, self.val_set, self._device = run.config, run.train_set, run.val_set, device
        check_coverage(run.classes, self.val_set.present_classes())
        warn_of_lost_edges(config, self.val_set)
        self.pretrained = reader.read(config.MODEL.PRETRAINED) if config.MODEL.PRETRAINED else None
        if not (self.pretrained or config.MODEL.FACTORY or published_name(config)):
            log.warning("The backbone has random weights, so its features say little. Is --pretrained missing?")
        self.task: Task = build_task(config, self.train_set, self.val_set, device)
        precision = build_precision(config, device)
        self.model = place_model(config, precision, run.classes, reader=reader)
        objective, plain = objective_for(config), with_values(config, {"AUG.NO_AUG": True})
        start = Start(self.train_set.some_labels, self.pretrained, run.classes)
        objective.prepare(self.task, self.model, plain, start)
        self.loaded_head = copy_of_head(self.model, config.MODEL.NUM_CLASSES)
        if self.pretrained and self.pretrained.units:  # A head that is fitted afresh takes its units from this data.
            with muted():
                objective.prepare(self.task, self.model, plain, start._replace(pretrained=None))
        self.backbone = Backbone(self.model, config, precision)

    def score(self, head: nn.Module, features: Features, name: str = "val") -> Evaluation:
        """Every rank must call this."""
        loader, among = _FeatureLoader(features, self._device), scored_classes(self.config, features.dataset)
        classes = self.train_set.classes
        return evaluate(
            self.task, head, classes, cast(EvalLoader, loader), Precision(self._device), among=among, name=name
        )
