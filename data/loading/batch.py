"""What a loader yields."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.base import partners
from vitkiln.data.sampling.plan import Step
from vitkiln.data.store.patches import FeatureMap
from vitkiln.data.store.records import TopK, spread

_SENT_AT_TIMES = ("weights", "mix_weights", "bad_images")
_MADE_ON_DEVICE = ("targets", "num_classes", "label_smoothing", "extras", "labelled", "has_label")
RESERVED_FIELDS = _SENT_AT_TIMES + _MADE_ON_DEVICE  # A batch part may not use these names.

Samples = torch.Tensor | dict[str, torch.Tensor]  # `[B, C, H, W]`, or NaFlex's dict.
Fields = dict[str, Any]  # A batch as a worker sends it, by the names of `Batch`'s attributes.


class DistinctTexts(NamedTuple):
    """A batch's different texts, cut to the longest of them, so that a text tower runs only once on each."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    rows: torch.Tensor  # For each sample, the row of its text.
    groups: torch.Tensor  # For each sample, a number that it shares with those of its class or, without one, caption.


@dataclass
class Batch:
    """Unpacks as `samples, targets`. All tensors are on the device."""

    samples: Samples
    targets: torch.Tensor  # With mixing on, `[B, classes]` probabilities with label smoothing. Otherwise the labels.
    labels: torch.Tensor  # Each image's own class, before mixing. For multi-label data, `[B, classes]` booleans.
    ids: torch.Tensor  # Indices into the data set. For a stream they mean nothing.
    positions: torch.Tensor  # In the epoch. With a store that has grown, the bits from 32 up number the segment.
    step: Step  # The optimiser step that this batch is a part of, over all ranks.
    ends_step: bool  # False while more batches of this step follow, to accumulate gradients.
    weights: torch.Tensor | None = None  # Only if a sample must not count, as an unreadable one: 0 for it, else 1.
    teacher_logits: torch.Tensor | None = None  # `[B, classes]`. From a store, they are log-probabilities.
    teacher_top: TopK[torch.Tensor] | None = None  # The stored top classes from which `teacher_logits` are made.
    teacher_samples: Samples | None = None  # For an online teacher: the same views, at its size and normalisation.
    image_checks: torch.Tensor | None = None  # While saving logits: a checksum of each image.
    input_ids_text: torch.Tensor | None = None  # With `TEXT.ENABLED`: `[B, TEXT.MAX_LENGTH]`.
    attention_mask_text: torch.Tensor | None = None
    texts: DistinctTexts | None = None
    mix_weights: torch.Tensor | None = None  # With mixing on: the share of sample `i` that is not from image `i ^ 1`.
    num_classes: int | None = None  # Of the data set.
    label_smoothing: float = 0.0  # What the loss must still apply. It is 0 for mixed targets, which come smoothed.
    extras: dict[str, Any] = field(default_factory=dict)  # The fields of your own batch parts.
    teacher_embeddings: torch.Tensor | None = None  # `[B, D]`, under `DISTILL.TARGET: embedding`.
    labelled: bool = True  # If not, every label is -1 and every target is ignored.
    # With `DATA.UNLABELLED_PATH`: false for an image from there, and for any mixed with one. Their targets are ignored.
    has_label: torch.Tensor | None = None
    teacher_patches: FeatureMap | None = None  # A sample of each view's tokens from a store, and all of them online.
    teacher_mean_patch: torch.Tensor | None = None  # `[B, D]`, for validation images without labels.

    @property
    def input_images(self) -> Samples:
        return self.samples

    def __iter__(self) -> Iterator[Any]:
        return iter((self.samples, self.targets))


def to_batch(fields: Fields, dataset: Images, smoothing: float) -> Batch:
    """Return the `Batch`, with the `[B, classes]` tensors that are cheaper to make on the device than to send."""
    num_classes = len(dataset.classes)
    attributes = {attribute.name for attribute in dataclasses.fields(Batch)}
    batch = Batch(
        **{name: value for name, value in fields.items() if name in attributes},
        extras={name: value for name, value in fields.items() if name not in attributes},
        targets=fields["labels"],
        num_classes=num_classes,
        labelled=dataset.labelled,
    )
    batch.targets, batch.label_smoothing = dataset.target.targets(
        batch.labels, batch.mix_weights, num_classes, smoothing
    )
    if dataset.added_unlabelled:
        batch.has_label = own = batch.ids < len(dataset) - dataset.added_unlabelled
        if batch.mix_weights is not None:
            batch.has_label = own & (partners(own) | (batch.mix_weights == 1))
        batch.targets = dataset.target.blanked(batch.targets, batch.has_label)
    if batch.weights is not None:
        batch.targets = dataset.target.blanked(batch.targets, batch.weights)
    if batch.teacher_top is not None:
        batch.teacher_logits = spread(batch.teacher_top, num_classes)
    return batch
