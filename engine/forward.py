"""The one loop that runs a model over images without training it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch

from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import Loader
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import progress
from vitkiln.utils.torch_internals import tree_leaves
from vitkiln.utils.user_code import user_code

from .precision import Precision

T = TypeVar("T")

_IMAGES_NAMED = 4


def run_over(
    loader: Loader[Any], step: Callable[[Batch], T], precision: Precision, label: str, where: str = ""
) -> Iterator[tuple[Batch, T]]:
    """Each batch with the result of `step`, which runs under autocast and without gradients.

    `label` names the progress bar. An exception gets a note with the batch's images, and `where` or else the label.
    """
    for batch in progress(loader, label):
        noting_errors = user_code(partial(describe_batch, where or label, batch, loader.dataset))
        with noting_errors, torch.no_grad(), precision.autocast():
            result = step(batch)
        yield batch, result


def describe_batch(where: str, batch: Batch, dataset: Images) -> str:
    """Completes "... was raised in". It reads the batch's ids back from the device, so call it only after an error."""
    ids = batch.ids.tolist()
    more = f" and {len(ids) - _IMAGES_NAMED} more" if len(ids) > _IMAGES_NAMED else ""
    return f"{where} or the model, on the batch of {', '.join(map(dataset.name, ids[:_IMAGES_NAMED]))}{more}"


def checked_finite(outputs: T, batch: Batch, images: Images, whose: str = "model") -> T:
    """For a tensor, or any nest of them. This waits for the device, so the training loop does not use it."""
    for values in tree_leaves(outputs):
        if isinstance(values, torch.Tensor) and not values.isfinite().all():
            name = images.name(int(batch.ids[~values.isfinite().flatten(1).all(1)][0]))
            raise RunError(f"The {whose}'s outputs are not finite for {name}. Check its weights, or try --disable_amp.")
    return outputs
