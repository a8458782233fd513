"""A config's backbone with a head for its data: for `probe` and `audit`, and for a run under `MODEL.HEAD_INIT`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.loading.batch import Batch
from vitkiln.engine.checkpoint.preprocessing import recorded_by
from vitkiln.engine.device import Precision, build_precision, place_model
from vitkiln.engine.inference.evaluate import Evaluation, evaluate
from vitkiln.engine.inference.input_checks import check_whole_patches, warn_of_lost_edges
from vitkiln.engine.inference.load import check_same_layers
from vitkiln.engine.probe.features import Backbone, Features
from vitkiln.engine.probe.fitting import Fitter, batches_of, ids_to_fit
from vitkiln.engine.resolve import ResolvedRun
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import build_supervised_task, build_task
from vitkiln.models.batch_norm import has_batch_norm
from vitkiln.models.classes import check_coverage
from vitkiln.models.example import example_samples
from vitkiln.models.head import head_tensors
from vitkiln.models.linear_head import copy_of_head, head_inputs, write_head
from vitkiln.models.timm_models import check_fills_the_model
from vitkiln.models.weights.load import load_for_fine_tuning, with_class_list
from vitkiln.models.weights.names import published_name
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import ModelError, RunError
from vitkiln.utils.log import log, muted
from vitkiln.utils.torch_internals import tree_map

MAX_IMAGES = 10_000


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
    def __init__(self, run: ResolvedRun, device: torch.device) -> None:
        """`run` is from `resolve_for_probing`."""
        assert run.train_set is not None
        self.config: CfgNode = run.config
        config, self.train_set, self.val_set, self._device = run.config, run.train_set, run.val_set, device
        check_coverage(run.classes, self.val_set.present_classes())
        warn_of_lost_edges(config, self.val_set)
        self.pretrained = run.backbone
        if not (self.pretrained or config.MODEL.FACTORY or published_name(config)):
            log.warning("The backbone has random weights, so its features say little. Is --pretrained missing?")
        self.task: Task = build_task(config, self.train_set, self.val_set, device)
        precision = build_precision(config, device)
        recorded = recorded_by(self.pretrained) if self.pretrained else {}
        self.model = place_model(config, precision, run.classes, untrained=bool(self.pretrained))
        if self.pretrained:
            load_for_fine_tuning(self.model, with_class_list(self.pretrained, config), config, run.classes, frozen=True)
            check_same_layers(config, recorded, self.pretrained.origin)
        elif config.MODEL.TYPE == "timm" and published_name(config):
            check_fills_the_model(config, published_name(config))
        check_whole_patches(self.model, config, [recorded], device)
        supervised = build_supervised_task(config)
        supervised.init_head(self.model, run.classes, self.train_set.some_labels, self.pretrained)
        self.loaded_head = copy_of_head(self.model, config.MODEL.NUM_CLASSES)
        if self.pretrained and self.pretrained.units:  # A head that is fitted afresh takes its units from this data.
            with muted():
                supervised.init_head(self.model, run.classes, self.train_set.some_labels, None)
        self.task.attach_to(self.model, training=False)
        self.backbone = Backbone(self.model, config, precision)

    def score(self, head: nn.Module, features: Features, name: str = "val") -> Evaluation:
        """Every rank must call this."""
        loader = _FeatureLoader(features, self._device)
        classes = self.train_set.classes
        return evaluate(self.task, head, classes, loader, Precision(self._device), name=name)


def fit_head_if_asked(model: nn.Module, config: CfgNode, train_set: Images, precision: Precision) -> None:
    """For a run's first start. A new head is all zeros."""
    names = head_tensors(model, config.MODEL.NUM_CLASSES)
    if (
        not names
        or config.MODEL.HEAD_INIT in ("random", "zeros")
        or any(model.state_dict()[name].any() for name in names)
    ):
        return
    if config.MODEL.HEAD_INIT == "auto":
        # Training changes the statistics of batch norm, and with them the features that the head was fitted to.
        has_features = (config.MODEL.PRETRAINED or published_name(config)) and not has_batch_norm(model)
        if not (has_features and _suits_a_fitted_head(model, config, train_set, precision)):
            return
    elif not train_set.labelled:
        raise RunError("MODEL.HEAD_INIT probe needs labels. Set it to zeros.")
    ids = ids_to_fit(train_set, MAX_IMAGES)
    features = Backbone(model, config, precision).features(train_set, "training", ids, config.DATA.MAX_BAD_IMAGES)
    head = copy_of_head(model, config.MODEL.NUM_CLASSES)
    fitted = Fitter(features, head, config).fit().head.cpu().state_dict() if rank() == 0 else {}
    wait_for_slow_start()
    head.load_state_dict(from_first_rank(fitted))
    write_head(model, head)


@torch.no_grad()
def _suits_a_fitted_head(model: nn.Module, config: CfgNode, train_set: Images, precision: Precision) -> bool:
    """Whether a head can be fitted, and to the loss that the run goes on with."""
    if config.TRAIN.TASK or config.DISTILL.ENABLED or not isinstance(train_set, ImageDataset):
        return False
    samples = tree_map(lambda values: values.to(precision.device), example_samples(config, 2))
    model.eval()
    try:
        head_inputs(model, samples, config.MODEL.NUM_CLASSES)
    except ModelError:
        return False
    finally:
        model.train()
    return True
