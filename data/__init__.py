"""The data pipeline. The names below are its public interface."""

from vitkiln.data.adapters import DistillDataset, DistributedSampler, MultiImageCollate, PromptCollate
from vitkiln.data.build import build_loader
from vitkiln.data.datasets.images import ImageDataset
from vitkiln.data.datasets.streams import Shard
from vitkiln.data.datasets.wrappers import SampledIterable, SharedList, map_dataset
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import Loader
from vitkiln.data.loading.parts import BatchPart, Prompts
from vitkiln.data.loading.prefetch import Prefetcher
from vitkiln.data.render.canvas import Normalisation, Pixels
from vitkiln.data.sampling.buckets import group_by_aspect
from vitkiln.utils.errors import DataError

__all__ = [
    "Batch",
    "BatchPart",
    "DataError",
    "DistillDataset",
    "DistributedSampler",
    "ImageDataset",
    "Loader",
    "MultiImageCollate",
    "Normalisation",
    "Pixels",
    "Prefetcher",
    "PromptCollate",
    "Prompts",
    "SampledIterable",
    "Shard",
    "SharedList",
    "build_loader",
    "group_by_aspect",
    "map_dataset",
]
