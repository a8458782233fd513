"""`MODEL.HEAD_INIT`: a training run starts from a head that is fitted to its backbone's features."""

import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.models.example import example_samples
from vitkiln.models.head import head_tensors
from vitkiln.models.linear_head import copy_of_head, head_inputs, write_head
from vitkiln.utils.distributed import from_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import ModelError, RunError
from vitkiln.utils.torch_internals import tree_map

from ..batch_norm import has_batch_norm
from ..precision import Precision
from ..preprocessing import published_name
from .features import Backbone
from .fitting import Fitter, ids_to_fit

MAX_IMAGES = 10_000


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
