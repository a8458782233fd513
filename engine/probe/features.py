"""What a model's head sees of each image. Only images that the feature cache lacks are run.

A folder of the cache belongs to a backbone with its preprocessing, and a row to an image's id.
"""

import hashlib
import inspect
import io
import itertools
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import Preprocessing, build_eval_loader
from vitkiln.data.datasets.images import ImageDataset, Images, Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.identity import Identities, content_keys, with_ids
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import checked_finite, run_batches
from vitkiln.models.heads import MEAN, STD, head_inputs, head_layers
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.distributed import from_first_rank, gather_on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, ModelError, too_many_bad_images
from vitkiln.utils.files import atomic_write, remove_drafts
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function

FORMAT_VERSION = 2  # It is part of the folder's name, so that another version starts a new one.
_IGNORED_SETTINGS = ("training", "num_classes", "num_labels", "grad_checkpointing", "gradient_checkpointing")
_RUN_BETWEEN_SAVES = 20_000  # A job that is killed loses the features of at most this many images.


class FeatureCache:
    """Files are only ever added, so any number of jobs may share it."""

    def __init__(self, backbone: str, decoding: Decoding) -> None:
        """`backbone` is a hash of all that decides a decoded image's features."""
        name = hashlib.sha256(ascii((backbone, decoding)).encode()).hexdigest()[:24]
        self.folder = cache_folder() / f"features-{name}"

    def read(self, keys: set[int]) -> dict[int, NDArray[np.float32]]:
        """Return the features of those `keys` that the cache has. A damaged file is deleted."""
        found: dict[int, NDArray[np.float32]] = {}
        for path in sorted(self.folder.glob("*.npz")):
            try:
                with zipfile.ZipFile(path) as archive:
                    stored = _read_checked(archive, "keys").tolist()
                    if rows := [row for row, key in enumerate(stored) if key in keys]:
                        features = _read_checked(archive, "features")[rows]
                        found.update(zip((stored[row] for row in rows), features, strict=True))
            except (MemoryError, PermissionError):
                raise
            except Exception:  # Damaged bytes can make zipfile raise nearly anything.
                log.warning(f"{path} is damaged, so its images are run again.")
                path.unlink(missing_ok=True)
        return found

    def add(self, keys: NDArray[np.uint64], features: NDArray[np.float32]) -> None:
        with writing_to_cache(self.folder):
            self.folder.mkdir(exist_ok=True)
            remove_drafts(self.folder)
            with atomic_write(Path(self.folder, f"{uuid.uuid4().hex}.npz")) as file:
                np.savez(file, keys=keys, features=features)


def _read_checked(archive: zipfile.ZipFile, name: str) -> Any:
    """Read a whole member, since zipfile checks it only at its end, which `np.load` may never reach."""
    return np.load(io.BytesIO(archive.read(f"{name}.npy")))


class Features(NamedTuple):
    """The features of some of a data set's images. Only the first rank has any rows. Unreadable images have none."""

    dataset: Images
    ids: NDArray[np.int64]
    values: torch.Tensor
    labels: torch.Tensor  # As a batch has them.

    def select(self, rows: NDArray[Any] | slice) -> "Features":
        return Features(self.dataset, self.ids[rows], self.values[rows], self.labels[rows])

    def in_chunks(self, size: int = 8192) -> Iterator["Features"]:
        """Yield the rows in parts, which keep the logits small when there are many classes."""
        return (self.select(slice(first, first + size)) for first in range(0, len(self.ids), size))


class Backbone:
    """A model up to its head. Every rank must make the same calls."""

    def __init__(self, model: nn.Module, config: CfgNode, precision: Precision) -> None:
        self._model, self._precision, self._num_outputs = model, precision, config.MODEL.NUM_CLASSES
        self._loader_for = partial(build_eval_loader, config)
        head = head_layers(model, self._num_outputs)  # It follows the classes, and is left out of the hash.
        # Another activation, say, changes no weight. So the layers, their settings and a user's code count too.
        layers = [(name, type(layer), _settings_of(layer)) for name, layer in model.named_modules() if name not in head]
        code = _source_files(config.MODEL.FACTORY, model) if config.MODEL.FACTORY else ""
        preprocessing = Preprocessing.from_config(config)
        settings = [FORMAT_VERSION, (preprocessing.shapes, preprocessing.crop), preprocessing.input_format]
        settings += [precision.dtype, layers, version("timm"), config.MODEL.TIMM.ARGS, config.CUSTOM, code]
        if config.MODEL.TYPE == "transformers" and not config.MODEL.FACTORY:
            settings.append(version("transformers"))
        self._hash = _hash_with_weights(settings, model, head)

    def features(
        self, dataset: Images, title: str, ids: NDArray[np.int64] | None = None, max_bad_images: int = 0
    ) -> Features:
        """Return the features of the images `ids`, which are in ascending order, or of all."""
        if isinstance(dataset, StreamImages):
            raise DataError("Fitting a head to features needs a map-style data set, and not a stream.")
        ids = np.arange(len(dataset)) if ids is None else ids
        values: dict[int, NDArray[np.float32]] = {}
        labels: dict[int, NDArray[Any]] = {}
        if rank() == 0 and isinstance(dataset, ImageDataset):  # A user's items may be random, so they are not cached.
            cache, identities = FeatureCache(self._hash, dataset.decoding), _identities(dataset, ids)
            values = _look_up(cache, ids, identities)
        wait_for_slow_start()
        missing = from_first_rank(ids[~np.isin(ids, list(values))])
        log.info(f"Features of {len(ids)} {title} images: {len(values)} are in the cache, {len(missing)} to run")

        for new_ids, new_values, new_labels, checksums in self._run(dataset, missing, title, max_bad_images):
            values.update(zip(new_ids.tolist(), new_values, strict=True))
            if isinstance(dataset, ImageDataset):
                listed = identities[np.searchsorted(ids, new_ids)]
                is_same = listed["checksum"] & 0xFFFF == checksums  # A file may have changed since it was looked up.
                cache.add(content_keys(listed[is_same]), new_values[is_same])
            else:
                labels.update(zip(new_ids.tolist(), new_labels, strict=True))
        ids = np.array(sorted(values), np.int64)
        if not len(ids):
            return Features(dataset, ids, torch.empty(0, 0), torch.empty(0))
        stacked = np.stack([values[index] for index in ids.tolist()])
        known = dataset.labels_of(ids) if isinstance(dataset, ImageDataset) else np.stack([labels[i] for i in ids])
        return Features(dataset, ids, torch.from_numpy(stacked), torch.from_numpy(known))

    def cached(self, dataset: Images, ids: NDArray[np.int64]) -> dict[int, NDArray[np.float32]]:
        """Return the features that the cache has of the images `ids`. One rank may call this alone."""
        cache = FeatureCache(self._hash, dataset.decoding)
        is_there = isinstance(dataset, ImageDataset) and cache.folder.exists()
        return _look_up(cache, ids, _identities(dataset, ids)) if is_there else {}

    def _run(
        self, dataset: Images, ids: NDArray[np.int64], title: str, max_bad_images: int
    ) -> Iterator[tuple[NDArray[Any], ...]]:
        """Run the images on all ranks. On the first, yield their ids, features, labels and checksums, in parts."""
        model, errors = self._model, []

        def step(batch: Batch) -> torch.Tensor:
            return head_inputs(model, batch.samples, self._num_outputs)

        was_training = model.training
        model.eval()
        for first in range(0, len(ids), _RUN_BETWEEN_SAVES):
            part, batches = Selection(dataset, ids[first : first + _RUN_BETWEEN_SAVES]), []
            loader = self._loader_for(part, [ImageChecks()], max_bad_images=max_bad_images)
            for batch, values in run_batches(loader, step, self._precision, title):
                assert batch.image_checks is not None
                readable = slice(None) if batch.weights is None else batch.weights > 0
                columns = (batch.ids, checked_finite(values, batch, part), batch.labels, batch.image_checks)
                batches.append([column[readable].cpu().numpy() for column in columns])
            by_rank, errors_by_rank = gather_on_first_rank(batches), gather_on_first_rank(loader.bad_images)
            if rank() == 0:
                errors += [error for of_rank in errors_by_rank for error in of_rank.values()]
                if len(errors) > max_bad_images:
                    raise too_many_bad_images(errors, max_bad_images)
                rows, *others = map(np.concatenate, zip(*itertools.chain.from_iterable(by_rank), strict=True))
                yield part.ids[rows], *others
        model.train(was_training)


def _identities(dataset: Any, ids: NDArray[np.int64]) -> Identities:
    source = dataset.source.keeping(np.isin(np.arange(len(dataset)), ids))
    return with_ids(source, reads=True, renews=True).identities


def _look_up(cache: FeatureCache, ids: NDArray[np.int64], identities: Identities) -> dict[int, NDArray[np.float32]]:
    keys = content_keys(identities).tolist()
    found = cache.read(set(keys))
    return {index: found[key] for index, key in zip(ids.tolist(), keys, strict=True) if key in found}


def _hash_with_weights(settings: list[Any], model: nn.Module, head: list[str]) -> str:
    digest = hashlib.sha256(ascii(settings).encode())
    for name, value in model.state_dict().items():
        if name.rpartition(".")[0] not in head and name not in (MEAN, STD):
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data if is_tensor else ascii(value).encode())
    return digest.hexdigest()


def _settings_of(layer: nn.Module) -> list[Any]:
    """Return a layer's plain attributes, such as its number of attention heads."""
    attributes = vars(layer)
    if type(layer).__module__.startswith("transformers.") and hasattr(layer, "config"):
        attributes = attributes | vars(layer.config)
    settings: list[Any] = [layer.extra_repr()]
    for name, value in sorted(attributes.items()):
        is_plain = isinstance(value, bool | int | float | str | tuple | None) and " at 0x" not in ascii(value)
        if is_plain and name not in _IGNORED_SETTINGS and not name.startswith("_"):
            settings.append((name, value))
    return settings


def _source_files(factory: str, model: nn.Module) -> list[str]:
    """Return the text of the files that define a user's factory and modules."""
    sources = []
    definitions: list[Any] = [load_function("MODEL.FACTORY", factory, ModelError), *map(type, model.modules())]
    for definition in dict.fromkeys(definitions):
        if not getattr(definition, "__module__", "").startswith(("torch.", "timm.")):
            with suppress(OSError, TypeError):  # A class that was typed at a prompt has no file.
                sources.append(Path(inspect.getfile(definition)).read_text("utf-8"))
    return sources
