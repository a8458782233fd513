"""What a model's head sees of each image of a data set. Only images that the cache lacks are run."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_loader
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.datasets.selection import Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.sources.identity import Identities, content_keys, with_ids
from vitkiln.models.linear_head import head_inputs
from vitkiln.utils.distributed import from_first_rank, gather_on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError
from vitkiln.utils.log import log
from vitkiln.utils.messages import too_many_bad_images

from ..forward import checked_finite, run_over
from ..precision import Precision
from .cache import FeatureCache

_RUN_BETWEEN_SAVES = 20_000  # A job that is killed loses the features of at most this many images.


class Features(NamedTuple):
    """Only the first rank has any rows. Unreadable images have none."""

    dataset: Images
    ids: NDArray[np.int64]
    values: torch.Tensor
    labels: torch.Tensor  # As a batch has them.

    def select(self, rows: NDArray[Any]) -> "Features":
        return Features(self.dataset, self.ids[rows], self.values[rows], self.labels[rows])


class _Rows(NamedTuple):
    ids: NDArray[np.int64]
    values: NDArray[np.float32]
    labels: NDArray[Any]
    checks: NDArray[np.int64]  # The low bits of each decoded file's checksum.


class Backbone:
    """Every rank must make the same calls."""

    def __init__(self, model: nn.Module, config: CfgNode, precision: Precision) -> None:
        self._model, self._config, self._precision = model, config, precision
        self._cache = FeatureCache(model, config, precision.dtype)

    def features(
        self, dataset: Images, title: str, ids: NDArray[np.int64] | None = None, max_bad_images: int = 0
    ) -> Features:
        """Of the images `ids`, in ascending order, or of all."""
        if isinstance(dataset, StreamImages):
            raise DataError("Fitting a head to features needs a map-style data set, and not a stream.")
        ids = np.arange(len(dataset)) if ids is None else ids
        # A user's items may be random, so they are never cached.
        images, values = self._cached(dataset, ids) if rank() == 0 and isinstance(dataset, ImageDataset) else (ids, {})
        wait_for_slow_start()
        missing = from_first_rank(ids[~np.isin(ids, list(values))])
        log.info(f"Features of {len(ids)} {title} images: {len(values)} are in the cache, {len(missing)} to run")
        labels: dict[int, NDArray[Any]] = {}
        for rows in self._run(dataset, missing, title, max_bad_images):
            values.update(zip(rows.ids.tolist(), rows.values, strict=True))
            if isinstance(dataset, ImageDataset):
                own: Identities = images[np.searchsorted(ids, rows.ids)]
                is_same = own["checksum"] & 0xFFFF == rows.checks  # A file may have changed since it was looked up.
                self._cache.add(content_keys(own[is_same]), rows.values[is_same])
            else:
                labels.update(zip(rows.ids.tolist(), rows.labels, strict=True))
        ids = np.array(sorted(values), np.int64)
        if not len(ids):
            return Features(dataset, ids, torch.empty(0, 0), torch.empty(0))
        stacked = np.stack([values[index] for index in ids.tolist()])
        known = dataset.labels_of(ids) if isinstance(dataset, ImageDataset) else np.stack([labels[i] for i in ids])
        return Features(dataset, ids, torch.from_numpy(stacked), torch.from_numpy(known))

    def _cached(self, dataset: ImageDataset, ids: NDArray[np.int64]) -> tuple[Identities, dict[int, Any]]:
        """Returns the identities of the images `ids`, and the features of those that are in the cache."""
        images = with_ids(dataset.source.keeping(np.isin(np.arange(len(dataset)), ids)), True, renews=True).identities
        found = self._cache.read(set(keys := content_keys(images).tolist()))
        return images, {index: found[key] for index, key in zip(ids.tolist(), keys, strict=True) if key in found}

    def _run(self, dataset: Images, ids: NDArray[np.int64], title: str, max_bad_images: int) -> Iterator[_Rows]:
        """The ranks share the work, and the first gets the results."""
        config, model, errors = self._config, self._model, []

        def step(batch: Batch) -> torch.Tensor:
            return head_inputs(model, batch.samples, config.MODEL.NUM_CLASSES)

        was_training = model.training
        model.eval()
        for first in range(0, len(ids), _RUN_BETWEEN_SAVES):
            part, batches = Selection(dataset, ids[first : first + _RUN_BETWEEN_SAVES]), []
            loader = build_eval_loader(config, part, [ImageChecks()], max_bad_images=max_bad_images)
            for batch, values in run_over(loader, step, self._precision, title):
                assert batch.image_checks is not None
                readable = slice(None) if batch.weights is None else batch.weights > 0
                columns = (batch.ids, checked_finite(values, batch, part), batch.labels, batch.image_checks)
                batches.append([column[readable].cpu().numpy() for column in columns])
            by_rank, errors_by_rank = gather_on_first_rank(batches), gather_on_first_rank(loader.bad_images)
            if rank() == 0:
                errors += [error for of_rank in errors_by_rank for error in of_rank.values()]
                if len(errors) > max_bad_images:
                    raise too_many_bad_images(errors, max_bad_images)
                rows = _Rows(*map(np.concatenate, zip(*itertools.chain.from_iterable(by_rank), strict=True)))
                yield rows._replace(ids=part.ids[rows.ids])
        model.train(was_training)
