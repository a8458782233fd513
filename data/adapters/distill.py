"""A data set paired with its stored teacher outputs, for any `DataLoader`."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from yacs.config import CfgNode

from vitkiln.data.build import build_input_format, eval_shape
from vitkiln.data.datasets.images import Images
from vitkiln.data.loading.batch import to_batch
from vitkiln.data.loading.builder import BatchBuilder, TrainRenderer
from vitkiln.data.loading.parts import StoredLogits
from vitkiln.data.loading.prefetch import Prefetcher
from vitkiln.data.logits.outputs import EMBEDDING, LOGITS, PATCHES, taught_outputs
from vitkiln.data.logits.store import check_epochs, open_store, reusable_epochs
from vitkiln.data.sampling.plan import Step, replayed_epoch
from vitkiln.data.sampling.samplers import BatchRequest
from vitkiln.utils.errors import DataError
from vitkiln.utils.torch_internals import tree_map


class DistillDataset(Dataset[tuple[Any, torch.Tensor, Any]]):
    """Item `i` is the epoch's view at position `i`: the normalised sample, its target and the teacher's output.

    A sample is `[C, H, W]`, or NaFlex's dict at the evaluation length. Shuffle as you like: a mixed view is complete
    in itself. `build_loader` gives the same views faster, because it renders each pair once.

    With several outputs in `DISTILL.TARGET`, the third is a dict of them. Patches are a dict of `tokens` and `places`.
    """

    def __init__(self, dataset: Images, config: CfgNode) -> None:
        if (store := open_store(dataset, config)) is None:
            raise DataError("DistillDataset needs a store in DISTILL.TEACHER_LOGITS_PATH.")
        self._order, self._outputs = store.order(), taught_outputs(config)
        check_epochs(store, self._order, config)
        self.store, self._stored = store, StoredLogits(store.reader(self._outputs))
        renderer = TrainRenderer(store.recipe)
        self._builder = BatchBuilder(store.dataset, build_input_format(config), renderer, [self._stored])
        self._shape, self._smoothing = eval_shape(config), config.MODEL.LABEL_SMOOTHING
        self._reusable = reusable_epochs(store, config)
        # These lie in shared memory, so that persistent workers see `set_epoch`.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self._positions_and_ids = torch.zeros(2, len(self), dtype=torch.int64).share_memory_()
        self.set_epoch(config.TRAIN.START_EPOCH)

    def set_epoch(self, epoch: int) -> None:
        epoch = replayed_epoch(epoch, self._reusable)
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
