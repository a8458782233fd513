"""The data pipeline. The names below are its public interface."""

from .batch import Batch
from .buckets import group_by_aspect
from .build import build_loader
from .dataset import ImageDataset
from .errors import DataError
from .loader import Loader
from .logits.dataset import DistillDataset
from .multi_image import MultiImageCollate
from .pixels import Normalisation, Pixels
from .prefetch import Prefetcher
from .sampler import DistributedSampler
from .streams import Shard
from .text import PromptCollate, Prompts
from .wrappers import SampledIterable, SharedList, map_dataset

__all__ = [
    "Batch",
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
