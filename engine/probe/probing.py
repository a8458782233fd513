"""A config's backbone with a head for its data: for `probe` and `audit`, and for a run under `MODEL.HEAD_INIT`."""

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.loading.batch import Samples
from vitkiln.engine.advice import warn_of_lost_edges
from vitkiln.engine.checkpoint.preprocessing import recorded_by
from vitkiln.engine.device import Precision, build_precision, place_model
from vitkiln.engine.inference.evaluate import Evaluation, evaluate
from vitkiln.engine.inference.input_size import check_whole_patches
from vitkiln.engine.inference.load import TrainedModel, check_same_layers
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.probe.features import Backbone, Features
from vitkiln.engine.probe.fitting import FeatureBatches, Fit, Pairs, fit_head, ids_to_fit
from vitkiln.engine.resolve import ResolvedRun
from vitkiln.engine.tasks.build import build_task
from vitkiln.engine.tasks.supervised import SupervisedTask
from vitkiln.models.batch_norm import has_batch_norm
from vitkiln.models.classes import check_coverage
from vitkiln.models.heads import copy_of_head, head_inputs, head_tensors, write_head
from vitkiln.models.spec import ModelSpec
from vitkiln.models.timm_models import check_published_weights
from vitkiln.models.weights.load import load_pretrained
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import ModelError, RunError
from vitkiln.utils.log import log, muted

_MOST_IMAGES_BEFORE_TRAINING = 10_000


class Probing:
    """A backbone with its weights, a head for the data's classes, and the task that scores such a head."""

    def __init__(self, run: ResolvedRun, device: torch.device) -> None:
        """`run` is from `resolve_for_probing`."""
        assert run.train_set is not None
        config, classes, pretrained = run.config, run.classes, run.backbone
        spec = ModelSpec.from_config(config)
        self.config, self.pretrained, self._device = config, pretrained, device
        self.train_set, self.val_set = run.train_set, run.val_set
        check_coverage(classes, self.val_set.present_classes())
        warn_of_lost_edges(spec.preprocessing, self.val_set)
        if not (pretrained or config.MODEL.FACTORY or spec.is_published):
            log.warning("The backbone has random weights, so its features say little. Is --pretrained missing?")
        task = build_task(config, self.train_set, self.val_set, device)
        assert isinstance(task, SupervisedTask)  # Probing ignores the keys that choose another.
        self.task = task

        precision = build_precision(config, device)
        recorded = recorded_by(pretrained) if pretrained else {}
        self.model = place_model(config, precision, classes, untrained=bool(pretrained))
        if pretrained:
            load_pretrained(self.model, pretrained, spec, classes, frozen=True)
            check_same_layers(config, recorded, pretrained.origin)
        elif spec.type == "timm" and spec.is_published:
            check_published_weights(spec)
        check_whole_patches(self.model, config, [recorded], device)

        task.init_head(self.model, classes, self.train_set.some_labels, pretrained)
        self.loaded_head = copy_of_head(self.model, config.MODEL.NUM_CLASSES)
        if pretrained and pretrained.units:  # A head that is fitted afresh takes its units from this data.
            with muted():
                task.init_head(self.model, classes, self.train_set.some_labels, None)
        task.attach_to(self.model, training=False)
        self.backbone = Backbone(self.model, config, precision)

    def fit(self, features: Features, duplicates: Pairs = ()) -> Fit:
        """Fit a new head, on the first rank only. The model keeps its own."""
        return fit_head(features, copy_of_head(self.model, self.loaded_head.out_features), self.config, duplicates)

    def predictor_with(self, head: nn.Linear) -> Predictor:
        """Give the model this head, for good."""
        write_head(self.model, head)
        classes = self.train_set.classes
        return Predictor(TrainedModel(self.config, self.model.eval(), len(classes), classes), self._device)

    def score(self, head: nn.Module, features: Features, name: str = "val") -> Evaluation:
        """Evaluate a head on features. Every rank must call this."""
        batches = FeatureBatches(features, self._device)
        return evaluate(self.task, head, self.train_set.classes, batches, Precision(self._device), name=name)


def fit_head_if_asked(model: nn.Module, config: CfgNode, train_set: Images, precision: Precision) -> None:
    """Fit a new head, which is all zeros, before a run's first step, if `MODEL.HEAD_INIT` says so."""
    mode, num_outputs = config.MODEL.HEAD_INIT, config.MODEL.NUM_CLASSES
    tensors = [model.state_dict()[name] for name in head_tensors(model, num_outputs)]
    if mode in ("random", "zeros") or not tensors or any(tensor.any() for tensor in tensors):
        return
    if mode == "auto":
        spec = ModelSpec.from_config(config)
        has_other_loss = config.TRAIN.TASK or config.DISTILL.ENABLED
        # Training changes the statistics of batch norm, and with them the features that the head was fitted to.
        if not spec.starting_weights or has_batch_norm(model) or has_other_loss:
            return
        example = spec.example(2, device=precision.device)
        if not isinstance(train_set, ImageDataset) or not _ends_in_its_head(model, example, num_outputs):
            return
    elif not train_set.labelled:
        raise RunError("MODEL.HEAD_INIT probe needs labels. Set it to zeros.")
    ids = ids_to_fit(train_set, _MOST_IMAGES_BEFORE_TRAINING)
    features = Backbone(model, config, precision).features(train_set, "training", ids, config.DATA.MAX_BAD_IMAGES)
    head = copy_of_head(model, num_outputs)
    fitted = fit_head(features, head, config).head.cpu().state_dict() if rank() == 0 else {}
    wait_for_slow_start()
    head.load_state_dict(from_first_rank(fitted))
    write_head(model, head)


@torch.no_grad()
def _ends_in_its_head(model: nn.Module, example: Samples, num_outputs: int) -> bool:
    model.eval()
    try:
        head_inputs(model, example, num_outputs)
    except ModelError:
        return False
    finally:
        model.train()
    return True
