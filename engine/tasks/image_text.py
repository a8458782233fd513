"""Contrastive image-text training. It is evaluated as a classifier, by each image's nearest class prompt."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce

from vitkiln.data import Batch
from vitkiln.engine.tasks.base import Sums, Task
from vitkiln.utils.distributed import rank, world_size


class ImageText(Task):
    """Trains an image tower and a text tower against each other. Samples of one class or caption are positives."""

    compares_samples = True

    def train_step(self, model: nn.Module, batch: Batch) -> Sums:
        """Return CLIP's loss of this rank's images and texts against those of all ranks."""
        assert batch.texts is not None
        images, distinct_texts, scale = model(batch.samples, batch.texts.input_ids, batch.texts.attention_mask)
        texts, groups = distinct_texts[batch.texts.rows], batch.texts.groups.float()[:, None]
        weights = torch.ones_like(groups) if batch.weights is None else batch.weights[:, None]
        with torch.autocast(images.device.type, enabled=False):
            # One exchange carries all four. Padding and unreadable images have weight 0, and are masked out.
            gathered = _gather(torch.cat([images, texts, groups, weights], dim=1), batch.step.size)
            all_images, all_texts, all_groups, all_weights = gathered.split([images.shape[1], texts.shape[1], 1, 1], 1)
            positives = (groups == all_groups.T) * all_weights.detach().T * weights
            targets = positives / positives.sum(1, keepdim=True).clamp(min=1)
            image_to_text = (scale * images @ all_texts.T).masked_fill(all_weights.T == 0, -1e4)
            text_to_image = (scale * texts @ all_images.T).masked_fill(all_weights.T == 0, -1e4)
            loss = F.cross_entropy(torch.cat([image_to_text, text_to_image]), targets.repeat(2, 1), reduction="sum") / 2
        nearest_is_positive = positives.gather(1, image_to_text.argmax(1, keepdim=True))
        return {"loss": loss, "acc1": 100 * nearest_is_positive.sum(), "temperature": weights.sum() / scale}


def _gather(rows: torch.Tensor, step_size: int) -> torch.Tensor:
    """Return the rows of all ranks, with gradients. Ranks may differ by a row, so each is padded with zeros."""
    if world_size() == 1:
        return rows
    per_rank = math.ceil(step_size / world_size())
    before = rank() * per_rank
    # Each rank fills its own slice of a zero tensor, so that the sum is the concatenation.
    gathered: torch.Tensor = all_reduce(F.pad(rows, (0, 0, before, world_size() * per_rank - before - len(rows))))
    return gathered
