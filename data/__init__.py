"""The data pipeline. The names below are its public interface."""

from .build import build_loader
from .dataset import ImageDataset
from .errors import DataError
from .loader import Batch, Loader
from .logits.dataset import DistillDataset
from .pixels import Normalisation, Pixels
from .prefetch import Prefetcher
from .sampler import DistributedSampler

__all__ = [
    "Batch",
    "DataError",
    "DistillDataset",
    "DistributedSampler",
    "ImageDataset",
    "Loader",
    "Normalisation",
    "Pixels",
    "Prefetcher",
    "build_loader",
]
