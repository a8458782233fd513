"""Image-text batches for a user's own `DataLoader`."""

from collections.abc import Sequence
from typing import Any

import torch

from vitkiln.utils.random import Draws

from ..loading.stacking import stack_images
from ..loading.text import Prompts
from ..targets.base import UNLABELLED


class PromptCollate:
    """A `collate_fn` for `(image, label)` or `(image, label, caption)`, with images of one size."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts

    def __call__(self, samples: Sequence[Sequence[Any]]) -> dict[str, torch.Tensor]:
        labels = [UNLABELLED if sample[1] is None else int(sample[1]) for sample in samples]
        captions = [sample[2] if len(sample) > 2 else None for sample in samples]
        # A user's DataLoader gives no position to key the draw by, so draw from the generator that it has seeded.
        draws = [Draws("template", int(torch.randint(1 << 62, ())))] * len(samples)
        ids, mask = torch.from_numpy(self.prompts.for_samples(labels, captions, draws))
        images = stack_images([sample[0] for sample in samples])
        return {
            "input_images": images,
            "input_ids_text": ids,
            "attention_mask_text": mask,
            "labels": torch.tensor(labels),
        }
