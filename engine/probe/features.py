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
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_eval_loader, build_input_format, eval_shapes
from vitkiln.data.datasets.images import ImageDataset, Images, Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.parts import ImageChecks
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.identity import Identities, content_keys, with_ids
from vitkiln.engine.device import Precision
from vitkiln.engine.inference.evaluate import checked_finite, run_batches
from vitkiln.models.head import head_layers
from vitkiln.models.linear_head import head_inputs
from vitkiln.models.units import MEAN, STD
from vitkiln.utils.cache import cache_folder, writing_to_cache
from vitkiln.utils.distributed import from_first_rank, gather_on_first_rank, rank, wait_for_slow_start
from vitkiln.utils.errors import DataError, ModelError, too_many_bad_images
from vitkiln.utils.files import atomic_write, remove_drafts
from vitkiln.utils.log import log
from vitkiln.utils.user_code import load_function

FORMAT_VERSION = 2  # It is part of the folder's name, so that another version starts a new one.
_NO_SETTINGS = ("training", "num_classes", "num_labels", "grad_checkpointing", "gradient_checkpointing")
_RUN_BETWEEN_SAVES = 20_000  # A job that is killed loses the features of at most this many images.


class FeatureCache:
    """Files are only ever added, so any number of jobs may share it."""

    def __init__(self, backbone: str, decoding: Decoding) -> None:
        """`backbone` is from `_identity`."""
        name = hashlib.sha256(ascii((backbone, decoding)).encode()).hexdigest()[:24]
        self.folder = cache_folder() / f"features-{name}"

    def read(self, keys: set[int]) -> dict[int, NDArray[np.float32]]:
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
    """zipfile checks a member only at its end, which `np.load` never reaches if the array's header is damaged."""
    return np.load(io.BytesIO(archive.read(f"{name}.npy")))


def _identity(model: nn.Module, config: CfgNode, dtype: torch.dtype) -> str:
    """A hash of all that decides a decoded image's features. The head, which follows the classes, is left out."""
    head = head_layers(model, config.MODEL.NUM_CLASSES)
    preprocessing = (eval_shapes(config), build_eval_crop(config))
    # Another activation, say, changes no weight. So the layers, their settings and a user's code count too.
    layers = [(name, type(layer), _settings_of(layer)) for name, layer in model.named_modules() if name not in head]
    described = [FORMAT_VERSION, preprocessing, build_input_format(config), dtype, layers, version("timm")]
    described += [config.MODEL.TIMM.ARGS, config.CUSTOM, _source_of(model, config) if config.MODEL.FACTORY else ""]
    if config.MODEL.TYPE == "transformers" and not config.MODEL.FACTORY:
        described.append(version("transformers"))
    digest = hashlib.sha256(ascii(described).encode())
    for name, value in model.state_dict().items():
        if name.rpartition(".")[0] not in head and name not in (MEAN, STD):
            is_tensor = isinstance(value, torch.Tensor)
            digest.update(value.cpu().flatten().view(torch.uint8).numpy().data if is_tensor else ascii(value).encode())
    return digest.hexdigest()


def _settings_of(layer: nn.Module) -> list[Any]:
    """Such as its number of attention heads, which a transformers model may keep in its config."""
    own = vars(layer) | (
        vars(layer.config) if type(layer).__module__.startswith("transformers.") and hasattr(layer, "config") else {}
    )
    plain = {name: value for name, value in own.items() if isinstance(value, bool | int | float | str | tuple | None)}
    settings = [(name, value) for name, value in sorted(plain.items()) if name not in _NO_SETTINGS and name[0] != "_"]
    return [layer.extra_repr(), [setting for setting in settings if " at 0x" not in ascii(setting)]]


def _source_of(model: nn.Module, config: CfgNode) -> list[str]:
    sources = []
    factory: Any = load_function("MODEL.FACTORY", config.MODEL.FACTORY, ModelError)
    for kind in dict.fromkeys([factory, *map(type, model.modules())]):
        if not getattr(kind, "__module__", "").startswith(("torch.", "timm.")):
            with suppress(OSError, TypeError):  # A class that was typed at a prompt has no file.
                sources.append(Path(inspect.getfile(kind)).read_text("utf-8"))
    return sources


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
        self._identity = _identity(model, config, precision.dtype)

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
                FeatureCache(self._identity, dataset.decoding).add(content_keys(own[is_same]), rows.values[is_same])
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
        keys = content_keys(images).tolist()
        found = FeatureCache(self._identity, dataset.decoding).read(set(keys))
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
                rows = _Rows(*map(np.concatenate, zip(*itertools.chain.from_iterable(by_rank), strict=True)))
                yield rows._replace(ids=part.ids[rows.ids])
        model.train(was_training)
