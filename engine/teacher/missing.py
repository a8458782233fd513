"""`DISTILL.SAVE_MISSING`: training first saves what its store lacks."""

import torch
from yacs.config import CfgNode

from vitkiln.data.datasets.history import leave_out_trained
from vitkiln.data.logits.manifest import existing_manifest, store_folder
from vitkiln.data.logits.opening import epochs_to_store
from vitkiln.data.logits.segments import list_segments
from vitkiln.data.logits.store import LogitStore
from vitkiln.data.logits.validation import gather_validation
from vitkiln.data.logits.writer import plan_segment
from vitkiln.data.resolve import open_for_training
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import from_all_ranks
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import muted

from .saving import save_store


def lacks_views(config: CfgNode, is_pinned: bool) -> bool:
    """A run that `is_pinned` goes on with the images that it began with, so only an epoch can be missing."""
    return bool(config.DISTILL.SAVE_MISSING) and any(from_all_ranks(_lacks_views(config, is_pinned)))


def _lacks_views(config: CfgNode, is_pinned: bool) -> bool:
    if (manifest := existing_manifest(config)) is None:
        return True
    segments = list_segments(store_folder(config), manifest.first_size)
    if not set(epochs_to_store(config)) <= {segment.epoch for segment in segments}:
        return True
    with muted():  # The run opens them again.
        config, train, val, earlier = open_for_training(config)
        assert train is not None
        store = LogitStore(train, config)
        val = leave_out_trained(val, earlier.history, config, earlier)
        if not val.labelled and len(gather_validation(store.folder, val)[1]):
            return True
        return not is_pinned and bool(
            store.find_images() or any(plan_segment(store, epoch) for epoch in epochs_to_store(config, store.epochs))
        )


def save_missing(config: CfgNode, device: torch.device, dry_run: bool = False) -> None:
    if not config.DISTILL.TEACHER:
        raise RunError(
            f"DISTILL.SAVE_MISSING needs a teacher to fill {config.DISTILL.TEACHER_LOGITS_PATH}. Add --opts "
            "DISTILL.TEACHER with its checkpoint, such as the one that `probe` writes."
        )
    save_store(config, device, WeightsReader(), dry_run, waits=True)
