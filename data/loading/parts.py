"""Batch parts: what a batch holds besides images and labels, such as a teacher's outputs or text."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.datasets.images import Images, Sample
from vitkiln.data.labels.base import UNLABELLED
from vitkiln.data.labels.class_names import readable
from vitkiln.data.loading.batch import DistinctTexts, Fields
from vitkiln.data.render.canvas import InputFormat
from vitkiln.data.sampling.samplers import BatchRequest
from vitkiln.data.shapes import Shape
from vitkiln.data.store.records import StoreReader, image_check
from vitkiln.data.store.validation import ValidationOutputs
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng


class BatchPart:
    """Adds fields to each batch. It runs in the loader's workers, so it must be picklable and keep no state.

    Arrays and tensors among its fields move to the device. A field that `Batch` has no attribute for is found in
    `batch.extras`.
    """

    # If `keep` does not look at `sample.image`, set this to False. Only the crop is then decoded, which is faster.
    needs_whole_image = True

    def keep(self, sample: Sample) -> Any:
        """Return what `fields` needs of one sample. This is called while the sample's image is still in memory."""
        return None

    def fields(self, request: BatchRequest, kept: Sequence[Any]) -> Fields:
        """Return the new fields. `kept` has the result of `keep` for each of the images `request.ids`."""
        return {}

    def renderings(self) -> dict[str, tuple[Shape, InputFormat]]:
        """Name the fields that get the same views from the same decode, at another shape or in another format."""
        return {}

    def decode_on_device(self, fields: Fields) -> None:
        """Change the batch's fields once they are on the device, for what is cheaper to make there than to send."""


@dataclass(frozen=True)
class RequiredLabels(BatchPart):
    """Adds nothing, but refuses an image that has only a caption. Its label, -1, would index the last class."""

    needs_whole_image = False
    dataset: Images

    def keep(self, sample: Sample) -> bool:
        return self.dataset.target.lacks_label(sample.label)

    def fields(self, request: BatchRequest, kept: Sequence[bool]) -> Fields:
        if any(kept):
            raise DataError(
                f"{self.dataset.name(request.ids[kept.index(True)])} has a caption but no class. To train on "
                "captions, set TEXT.ENABLED. Validation always needs classes."
            )
        return {}


@dataclass(frozen=True)
class TeacherInput(BatchPart):
    """For an online teacher: each view at the teacher's own size and normalisation."""

    needs_whole_image = False
    shape: Shape
    input_format: InputFormat
    field: str = "teacher_samples"

    def renderings(self) -> dict[str, tuple[Shape, InputFormat]]:
        return {self.field: (self.shape, self.input_format)}


class ImageChecks(BatchPart):
    """For saving logits: a checksum of each image, which the store keeps beside the teacher's output."""

    needs_whole_image = False

    def keep(self, sample: Sample) -> int:
        return image_check(sample.raw)

    def fields(self, request: BatchRequest, kept: Sequence[int]) -> Fields:
        return {"image_checks": np.array(kept)}


@dataclass(frozen=True)
class StoredLogits(BatchPart):
    """The teacher's stored output for each view. The store first checks that it was made from these very images."""

    needs_whole_image = False
    store: StoreReader | ValidationOutputs

    def keep(self, sample: Sample) -> int | None:
        return None if sample.error else image_check(sample.raw)

    def fields(self, request: BatchRequest, kept: Sequence[int | None]) -> Fields:
        return self.store.read(request.epoch, request.positions, request.ids, kept)

    def decode_on_device(self, fields: Fields) -> None:
        if isinstance(self.store, StoreReader):
            for format in self.store.formats.values():
                fields[format.field] = format.expand(fields[format.field])


class Prompts:
    """Every class in every template, tokenised once. `<>` in a template stands for the class's name."""

    def __init__(
        self,
        classes: Sequence[str],
        tokenizer: str = "openai/clip-vit-base-patch16",
        templates: Sequence[str] = ("this is a photo of <>.",),
        length: int = 77,
    ) -> None:
        if not templates or isinstance(templates, str) or any("<>" not in template for template in templates):
            raise DataError(f"Give a list of templates that each hold <>, not {templates!r}.")
        self.tokenizer, self.length = _load_tokenizer(tokenizer), length
        texts = [template.replace("<>", readable(name)) for name in classes for template in templates]
        # Indexed by: 0 for the ids or 1 for the mask, then class, template and token.
        self.table = self.tokenise(texts).reshape(2, len(classes), len(templates), length)

    def tokenise(self, texts: list[str]) -> NDArray[np.int32]:
        tokens = self.tokenizer(
            texts, padding="max_length", truncation=True, max_length=self.length, return_tensors="np"
        )
        # SigLIP's tokeniser gives no mask, because its tower was trained to attend to the padding too.
        mask = tokens.get("attention_mask", np.ones_like(tokens["input_ids"]))
        return np.stack([tokens["input_ids"], mask]).astype(np.int32)

    def for_samples(self, labels: Sequence[int], captions: Sequence[str | None], draws: Sequence[KeyedRng]) -> Any:
        """Return ids and masks, `[2, B, length]`: the caption where there is one, else a drawn template."""
        tokens = self.table[:, labels, [draw.below(self.table.shape[2]) for draw in draws]]
        if captioned := [slot for slot, caption in enumerate(captions) if caption]:
            tokens[:, captioned] = self.tokenise([str(captions[slot]) for slot in captioned])
        return tokens.astype(np.int64)


def _load_tokenizer(name: str) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads do not survive the fork of a worker.
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise DataError("Image-text batches need an extra. In vitkiln's folder, run: pip install '.[text]'") from None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="right", trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise DataError(f"TEXT.TOKENIZER: cannot load {name} as a hub id or a folder: {error}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


@dataclass(frozen=True)
class TextPart(BatchPart):
    """The tokens of each image's caption or, without one, of a prompt drawn for its class."""

    needs_whole_image = False
    prompts: Prompts
    seed: int
    few_shapes: bool = False  # Rounds the number and length of the distinct texts up to powers of two, for compiling.

    def keep(self, sample: Sample) -> tuple[int, str | None]:
        return sample.label, sample.caption

    def fields(self, request: BatchRequest, kept: Sequence[tuple[int, str | None]]) -> Fields:
        labels, captions = [label for label, _ in kept], [caption for _, caption in kept]
        draws = [KeyedRng("template", self.seed, request.epoch, position) for position in request.positions.tolist()]
        ids, mask = self.prompts.for_samples(labels, captions, draws)
        _, first_uses, rows = np.unique(ids, return_index=True, return_inverse=True, axis=0)
        longest = int(mask.sum(1).max())
        if self.few_shapes:
            # No sample uses the extra rows.
            first_uses = np.resize(first_uses, 1 << (len(first_uses) - 1).bit_length())
            longest = max(16, 1 << (longest - 1).bit_length())
        # A caption's group is a negative hash of its tokens. It has 23 bits, because the ranks exchange it as float32.
        groups = [
            label if label != UNLABELLED else -1 - (zlib.crc32(tokens.tobytes()) >> 9)
            for label, tokens in zip(labels, ids, strict=True)
        ]
        # These are arrays until the prefetcher turns them into tensors.
        arrays: list[Any] = [ids[first_uses, :longest], mask[first_uses, :longest], rows.ravel(), np.array(groups)]
        return {"input_ids_text": ids, "attention_mask_text": mask, "texts": DistinctTexts(*arrays)}
