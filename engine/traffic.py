"""For `--dry-run`: the requests and bytes that an epoch takes from a bucket, since users pay for them."""

import itertools

import numpy as np

from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.loading.loader import EvalLoader, TrainLoader
from vitkiln.data.pack.cache import CachedImages
from vitkiln.utils.distributed import world_size
from vitkiln.utils.log import log
from vitkiln.utils.messages import disk_size
from vitkiln.utils.storage.files import merged_runs
from vitkiln.utils.storage.places import cache_limit

_SAMPLED_IMAGES, _SAMPLED_BATCHES = 20_000, 20


def log_traffic(loader: TrainLoader, val_loader: EvalLoader) -> None:
    of_images = _of_images(loader.dataset) + _of_images(val_loader.dataset)
    (requests, size), held = of_images + _of_store(loader), of_images[1]
    if not requests:
        return
    if loader.store and loader.store.storage.makes_requests:
        held += sum(loader.store.storage.size(path) for path in loader.store.paths())
    share = min(1, cache_limit() / held)
    later = f"{share:.0%} of the data, which each machine downloads once. An epoch then takes "
    later += "no request" if share == 1 else f"about {(1 - share) * requests:,.0f} requests"
    log.info(
        f"Without local copies, an epoch with its validation takes about {requests:,.0f} requests and "
        f"{disk_size(size)}. The cache has room for {later}."
    )


def _of_images(dataset: object) -> np.ndarray:
    if not isinstance(dataset, ImageDataset) or isinstance(dataset, CachedImages):
        return np.zeros(2)
    ids = dataset.some_ids(_SAMPLED_IMAGES)
    parts = dataset.source.remote_parts(ids)
    sizes = [storage.size(path) if size is None else size for storage, (path, _, size) in parts]
    return np.asarray(np.array([len(sizes), sum(sizes)]) * len(dataset) / len(ids))


def _of_store(loader: TrainLoader) -> np.ndarray:
    if not (loader.store and loader.store.storage.makes_requests):
        return np.zeros(2)
    loader.sampler.set_epoch(loader.sampler.epoch, 0)
    requests = list(itertools.islice(loader.sampler, _SAMPLED_BATCHES))
    sizes = [
        (run[-1] - run[0] + 1) * format.dtype.itemsize
        for request in requests
        for format in loader.store.formats.values()
        for run in merged_runs(request.positions, format.dtype.itemsize)
    ]
    return np.asarray(np.array([len(sizes), sum(sizes)]) * len(loader) * world_size() / len(requests))
