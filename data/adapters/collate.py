"""Collate functions for a user's own `DataLoader`: several images a sample, and image-text pairs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from vitkiln.data.loading.parts import Prompts
from vitkiln.data.loading.stacking import stack_images
from vitkiln.data.targets.base import UNLABELLED
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import Draws


class MultiImageCollate:
    """A `collate_fn` for dicts or tuples. Fields are named by key or position; those not named become lists."""

    def __init__(self, images: Sequence[Hashable], labels: Sequence[Hashable] = ()) -> None:
        self.images, self.labels = list(images), list(labels)

    def __call__(self, samples: Sequence[Any]) -> dict[Any, Any] | tuple[Any, ...]:
        keyed = isinstance(samples[0], Mapping)
        fields = list(samples[0]) if keyed else list(range(len(samples[0])))
        if missing := [field for field in self.images + self.labels if field not in fields]:
            raise DataError(f"The samples have the fields {fields}, and no {missing[0]!r}.")
        batch: dict[Any, Any] = {}
        for field in fields:
            values = [sample[field] for sample in samples]
            try:
                batch[field] = (
                    stack_images(values) if field in self.images else _stack(values) if field in self.labels else values
                )
            except DataError as error:
                raise DataError(f"Field {field!r}: {error}") from None
        return batch if keyed else tuple(batch.values())


def _stack(labels: list[Any]) -> Any:
    # default_collate would turn a batch of lists into a list of batches.
    return torch.tensor(labels) if isinstance(labels[0], list | tuple) else default_collate(labels)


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
