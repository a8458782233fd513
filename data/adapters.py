"""Pieces of the pipeline for a user's own `DataLoader`: our order, stored teacher outputs, and collate functions."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, Sampler, default_collate
from yacs.config import CfgNode

from vitkiln.data.build import Preprocessing
from vitkiln.data.datasets.custom import as_pixels
from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.base import UNLABELLED
from vitkiln.data.loading.batch import to_batch
from vitkiln.data.loading.builder import BatchBuilder, TrainRenderer
from vitkiln.data.loading.parts import Prompts, StoredLogits
from vitkiln.data.loading.prefetch import Prefetcher
from vitkiln.data.render.canvas import empty_uint8
from vitkiln.data.sampling.plan import Step, epoch_content, padded_length, replayed_epoch
from vitkiln.data.sampling.samplers import BatchRequest
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.data.store.store import open_store
from vitkiln.utils.distributed import rank_and_world
from vitkiln.utils.errors import DataError
from vitkiln.utils.random import KeyedRng
from vitkiln.utils.torch_internals import tree_map


class DistributedSampler(Sampler[int]):
    """Indices for any `DataLoader`, in the order that `build_loader` uses for the same seed.

    With `pair`, each two neighbours are a pair that is the same on any number of ranks. When the images (or pairs)
    do not divide among the ranks, `drop_last` drops the remainder; else `padding` repeats the first ones; with
    neither, each is seen exactly once and the first ranks get one more.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        padding: bool = True,
        pair: bool = False,
    ) -> None:
        process_rank, world = rank_and_world()
        self.num_replicas = world if num_replicas is None else num_replicas
        self.rank = process_rank if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise DataError(f"rank {self.rank} is not among {self.num_replicas} replicas")
        self.shuffle, self.seed, self.pair, self.epoch = shuffle, seed, pair, 0
        self._count = len(dataset)
        self._unit = 2 if pair else 1
        self._units = padded_length(self._count, pair) // self._unit
        if drop_last:
            self._units -= self._units % self.num_replicas
        elif padding:
            self._units += -self._units % self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(range(self.rank, self._units, self.num_replicas)) * self._unit

    def __iter__(self) -> Iterator[int]:
        content = epoch_content(self._count, self.seed, self.epoch, shuffle=self.shuffle, pair=self.pair)
        units = np.resize(content, (self._units, self._unit))
        return map(int, units[self.rank :: self.num_replicas].ravel())


class DistillDataset(Dataset[tuple[Any, torch.Tensor, Any]]):
    """Item `i` is the epoch's view at position `i`: the normalised sample, its target and the teacher's output.

    A sample is `[C, H, W]`, or NaFlex's dict at the evaluation length. Shuffle as you like: a mixed view is complete
    in itself. `build_loader` gives the same views faster, because it renders each pair once.

    With several outputs in `DISTILL.TARGET`, the third is a dict of them. Patches are a dict of `tokens` and `places`.
    """

    def __init__(self, dataset: Images, config: CfgNode) -> None:
        if (store := open_store(dataset, config)) is None:
            raise DataError("DistillDataset needs a store in DISTILL.TEACHER_LOGITS_PATH.")
        self.store, self._order, self._outputs = store, store.order(), store.settings.targets.outputs
        preprocessing, self._stored = Preprocessing.from_config(config), StoredLogits(store.reader(self._outputs))
        renderer = TrainRenderer(store.recipe)
        self._builder = BatchBuilder(store.dataset, preprocessing.input_format, renderer, [self._stored])
        self._shape, self._smoothing = preprocessing.shape, config.MODEL.LABEL_SMOOTHING
        # These lie in shared memory, so that persistent workers see `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._positions_and_ids = torch.zeros(2, len(self), dtype=torch.int64).share_memory_()
        self.set_epoch(config.TRAIN.START_EPOCH)

    def set_epoch(self, epoch: int) -> None:
        epoch = replayed_epoch(epoch, self.store.reusable_epochs)
        self._epoch.fill_(epoch)
        self._positions_and_ids.numpy()[:] = self._order.views(epoch).at(np.arange(len(self)))

    def __len__(self) -> int:
        return self._order.length

    def __getitem__(self, index: int) -> tuple[Any, torch.Tensor, Any]:
        # A mixed view needs its partner, so build a batch of the whole pair and return one slot of it.
        unit, index = 1 + self._order.pair, range(len(self))[index]
        slot = index % unit
        positions, ids = self._positions_and_ids.numpy()[:, index - slot + np.arange(unit)]
        request = BatchRequest(int(self._epoch), Step(index - slot, unit, self._shape), positions, ids)
        (fields,) = Prefetcher([self._builder[request]], "cpu")
        self._stored.decode_on_device(fields)
        batch = to_batch(fields, self.store.dataset, self._smoothing)
        patches = batch.teacher_patches
        taught = {
            LOGITS: batch.teacher_logits,
            EMBEDDING: batch.teacher_embeddings,
            PATCHES: patches and {"tokens": patches.tokens, "places": patches.places},
        }
        wanted = {name: taught[name] for name in self._outputs} if len(self._outputs) > 1 else taught[self._outputs[0]]
        item: tuple[Any, torch.Tensor, Any] = (batch.samples, batch.targets, wanted)
        return tuple(tree_map(lambda values: values[slot], item))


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
                if field in self.images:
                    batch[field] = _stack_images(values)
                else:
                    batch[field] = _stack_labels(values) if field in self.labels else values
            except DataError as error:
                raise DataError(f"Field {field!r}: {error}") from None
        return batch if keyed else tuple(batch.values())


def _stack_images(images: Sequence[Any]) -> torch.Tensor:
    """Return uint8 `[B, C, H, W]`, or `[B, N, C, H, W]` for lists of N. Arrays and PIL images give channels-last."""
    if isinstance(images[0], list | tuple):
        if len(set(map(len, images))) > 1:
            raise DataError("the samples hold different numbers of images")
        flat = _stack_images([image for of_sample in images for image in of_sample])
        return flat.view(len(images), -1, *flat.shape[1:])
    arrays = [as_pixels(image) for image in images]
    if len(shapes := {array.shape for array in arrays}) > 1:
        raise DataError(f"the images differ in height, width or channels: {sorted(shapes)[:3]}")
    height, width, channels = arrays[0].shape
    if isinstance(images[0], torch.Tensor):
        batch = empty_uint8(len(arrays), channels, height, width)
    else:
        batch = empty_uint8(len(arrays), height, width, channels).permute(0, 3, 1, 2)
    for slot, array in zip(batch.numpy().transpose(0, 2, 3, 1), arrays, strict=True):
        np.copyto(slot, array)
    return batch


def _stack_labels(labels: list[Any]) -> Any:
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
        draws = [KeyedRng("template", int(torch.randint(1 << 62, ())))] * len(samples)
        ids, mask = torch.from_numpy(self.prompts.for_samples(labels, captions, draws))
        images = _stack_images([sample[0] for sample in samples])
        return {
            "input_images": images,
            "input_ids_text": ids,
            "attention_mask_text": mask,
            "labels": torch.tensor(labels),
        }
