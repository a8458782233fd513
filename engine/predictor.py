"""`load` and its `Predictor`: a trained model with its preprocessing. `predict`, `embed` and `--eval` use it too."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_from_file, layer_of, with_data_path, with_values
from vitkiln.data.build import Preprocessing, build_eval_loader
from vitkiln.data.datasets.custom import GivenImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.inspection import settle_decoding
from vitkiln.data.labels.class_names import class_named
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.loading.prefetch import default_device
from vitkiln.data.shapes import Patches, Square, patch_grid
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.splits.opening import SPLIT_TITLES
from vitkiln.data.store.outputs import EMBEDDING, LOGITS, PATCHES
from vitkiln.engine.advice import log_scored_classes, warn_of_lost_edges
from vitkiln.engine.checkpoint.files import load_exactly
from vitkiln.engine.checkpoint.stored_config import config_from_weights
from vitkiln.engine.device import build_precision
from vitkiln.engine.inference.evaluate import Evaluation, checked_finite, evaluate, run_batches
from vitkiln.engine.inference.heat_maps import BATCH_SIZE, Explained, HeatMap, heat_maps
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.engine.inference.scored_data import validated_on
from vitkiln.engine.resolve import ResolvedRun, resolve_for_evaluation
from vitkiln.engine.tasks.base import Sums, Task, accuracy_interval, has_predictions
from vitkiln.engine.tasks.build import batch_parts_of, build_knn_task, build_supervised_task, build_task, modules_of
from vitkiln.engine.tasks.multi_label import MultiLabel
from vitkiln.engine.teacher.feed import validation_parts
from vitkiln.models.classes import check_coverage
from vitkiln.models.heads import noting_head_inputs
from vitkiln.models.onnx import ACCEPTED, OnnxModel
from vitkiln.models.outputs import Outputs, outputs_of, resampled
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.files import read_flags
from vitkiln.utils.config.schema import Layer
from vitkiln.utils.distributed import wait_for_slow_start
from vitkiln.utils.errors import DataError, ModelError, code_not_given, unreadable_images
from vitkiln.utils.log import library_logging, log
from vitkiln.utils.storage.places import begin_session
from vitkiln.utils.storage.urls import without_secrets

_FEATURES = "the input of the head"


class Scored(NamedTuple):
    run: ResolvedRun
    task: Task
    result: Evaluation


class Predictor:
    """A trained model with its preprocessing. Get one from `vitkiln.engine.load`.

    `images` is one image or a sequence of them. Each is a path, a PIL image, a uint8 RGB `[H, W, C]` array or a uint8
    `[C, H, W]` tensor. A folder stands for the images below it, in the order that `names` gives.
    """

    def __init__(self, trained: TrainedModel, device: torch.device) -> None:
        self.trained, self.config = trained, trained.config
        self.task, self.precision = build_supervised_task(self.config), build_precision(self.config, device)
        if trained.calibration:
            self.task.limits = torch.tensor(trained.calibration.limits, dtype=torch.float64)
            # A threshold that is given for this job wins over the calibrated ones.
            if self.task.threshold is not None and layer_of(self.config, "TEST.THRESHOLD") in Layer.OPTS | Layer.FLAG:
                self.task.limits.fill_(self.task.threshold)

    @property
    def model(self) -> nn.Module:
        return self.trained.model

    @property
    def classes(self) -> list[str]:
        """What each column of `predict` stands for. Empty if the model has only features."""
        return list(self.trained.output_names) if self.trained.classifies else []

    @property
    def can_decline(self) -> bool:
        """Whether the model is calibrated, and not an exported folder, so that `accepts` works."""
        return self.trained.calibration is not None and (
            bool(self.trained.calibration.gate) or (isinstance(self.model, OnnxModel) and self.model.declines)
        )

    @property
    def thresholds(self) -> NDArray[np.float64] | None:
        """For tags: the probability from which each is predicted."""
        return (
            self.task.thresholds.expand(len(self.classes)).numpy().copy() if isinstance(self.task, MultiLabel) else None
        )

    @property
    def half_widths(self) -> NDArray[np.float64] | None:
        """For a calibrated model of numbers: how far each column's interval reaches to either side."""
        return None if self.task.gives_probabilities or self.task.limits is None else self.task.limits.numpy().copy()

    def names(self, images: Any) -> list[str]:
        """Return the file that each row of `predict` and `embed` stands for."""
        given = GivenImages(images, Decoding.from_config(self.config))
        return list(map(given.name, range(len(given))))

    def predict(self, images: Any) -> NDArray[np.float32]:
        """Return a row for each image: the probability of each class or, for regression, the values."""
        self.trained.require_classifier()
        return self._rows(images, LOGITS)

    def accepts(self, images: Any) -> NDArray[np.bool_]:
        """Return for each image whether the model is sure enough to answer. The run must have been calibrated."""
        if not self.can_decline:
            raise ModelError(f"{self.trained.origin} cannot decline. Run calibrate, and use that run or its ONNX file.")
        return self._rows(images, LOGITS, ACCEPTED).astype(bool)

    def embed(self, images: Any) -> NDArray[np.float32]:
        """Return a row for each image: its pooled features, which are the input of the model's head."""
        return self._rows(images, EMBEDDING)

    def explain(self, images: Any, classes: Any = None) -> list[NDArray[np.float32]]:
        """Return for each image a map of its height and width, from 0 to 1, of what raises one of the outputs.

        `classes` is a name or an index, or one for each image. By default it is the top class, or the first number.
        """
        given = self.given(images)
        with torch.inference_mode(False):
            maps = dict(self.heat_maps(given, classes))
        if errors := {index: str(given.sample(index).error) for index in range(len(given)) if index not in maps}:
            raise unreadable_images(errors, len(given))
        return [maps[index].on_photo(given.sample(index).size) for index in range(len(given))]

    def heat_maps(self, images: Images, classes: Any = None) -> Iterator[tuple[int, HeatMap]]:
        """Yield the index and the map of each readable image. `classes` is as in `explain`."""
        self.trained.require_classifier()
        if isinstance(self.model, OnnxModel):
            raise ModelError(f"{self.trained.origin} gives no gradients. Explain the run that it was made from.")
        wanted = [classes] * len(images) if np.ndim(classes) == 0 else list(classes)
        if len(wanted) != len(images):
            raise DataError(f"There are {len(wanted)} classes to explain for {len(images)} images.")
        config = with_values(
            self.config, {"DATA.NUM_WORKERS": 0, "DATA.BATCH_SIZE": min(BATCH_SIZE, self.config.DATA.BATCH_SIZE)}
        )
        loader = build_eval_loader(config, images, alone=True, max_bad_images=len(images))
        temperature = self.trained.calibration.temperature if self.trained.calibration else 1
        explained = Explained(self.task, self.trained.num_outputs, self.trained.spec.preprocessing.crop, temperature)
        return heat_maps(self.model, loader, list(map(self._output_for, wanted)), explained)

    def _output_for(self, wanted: Any) -> int | None:
        try:
            if isinstance(wanted, str):
                return class_named(wanted, self.classes)
            return None if wanted is None else range(self.trained.num_outputs)[wanted]
        except ValueError as problem:
            raise DataError(f"{problem}.") from None
        except (IndexError, TypeError):
            raise DataError(f"{wanted!r} is no index of the model's {self.trained.num_outputs} outputs.") from None

    def evaluate(self, data_path: str | Path | None = None, split: str = "val") -> dict[str, float]:
        """Return the `val` line of `--eval`, by default on the run's own data. Under torchrun, every rank calls it."""
        config = self.config if data_path is None else with_data_path(self.config, str(data_path))
        with library_logging():
            return self.score(config, split).result.metrics

    def given(self, images: Any) -> GivenImages:
        given = GivenImages(images, Decoding.from_config(self.config))
        settle_decoding(given)
        if not len(given):
            raise DataError("There are no images in that sequence.")
        return given

    def loader(self, images: Any, alone: bool = False) -> EvalLoader:
        """Return a loader that skips unreadable images, and lists them. If `alone`, this rank gets all images."""
        config, given = self.config, self.given(images)
        if len(given) <= config.DATA.BATCH_SIZE:  # A worker would take longer to start than to do its one batch.
            config = with_values(config, {"DATA.NUM_WORKERS": 0})
        return build_eval_loader(config, given, alone=alone, max_bad_images=len(given))

    def outputs(self, loader: EvalLoader, names: list[str]) -> Iterator[tuple[list[int], dict[str, torch.Tensor]]]:
        """Yield the indices of each batch's readable images, and the model's named outputs for them on the CPU.

        Logits come calibrated and activated, and patches as `[images, rows, columns, width]`. `ACCEPTED` needs the
        logits too, and comes as 0 or 1.
        """
        if EMBEDDING in names and self.trained.num_outputs and isinstance(self.model, OnnxModel):
            raise ModelError(f"{self.trained.origin} gives only its head's outputs. Embed with its checkpoint.")
        grid = self._patch_grid() if PATCHES in names else (0, 0)
        width, calibration = self.trained.num_outputs, self.trained.calibration

        def step(batch: Batch) -> Outputs:
            if ACCEPTED in names and isinstance(self.model, OnnxModel):
                return dict(zip((LOGITS, ACCEPTED), self.model.all_outputs(batch.samples), strict=True))
            with noting_head_inputs(self.model, width) if ACCEPTED in names else nullcontext() as features:
                outputs = outputs_of(self.model, batch.samples, names, width)
            return outputs | ({_FEATURES: features()} if features else {})

        for batch, outputs in run_batches(loader, step, self.precision, "predict" if LOGITS in names else "embed"):
            if PATCHES in names:
                is_on_grid, features = isinstance(batch.step.shape, Square), outputs[PATCHES]
                outputs[PATCHES] = (features.tokens if is_on_grid else resampled(features, *grid)).unflatten(1, grid)
            checked_finite(outputs, batch, loader.dataset)
            if LOGITS in names:
                outputs[LOGITS] = self.task.activate(outputs[LOGITS] / (calibration.temperature if calibration else 1))
            if calibration and calibration.gate and _FEATURES in outputs:
                is_known = calibration.gate.accepts(outputs.pop(_FEATURES).cpu())
                outputs[ACCEPTED] = (is_known & self.task.is_sure(outputs[LOGITS]).cpu()).to(batch.ids.device)
            readable = slice(None) if batch.weights is None else batch.weights > 0
            yield batch.ids[readable].tolist(), {name: rows[readable].float().cpu() for name, rows in outputs.items()}

    @torch.no_grad()
    def _patch_grid(self) -> tuple[int, int]:
        """Return the grid of a square image. With NaFlex or aspect buckets, each image's own is resampled to it."""
        if isinstance(shape := Preprocessing.from_config(self.config).shape, Patches):
            return patch_grid(1, math.isqrt(shape.seq_len) ** 2)
        samples = self.trained.spec.example(1, device=self.precision.device)
        places = outputs_of(self.model, samples, [PATCHES], self.trained.num_outputs)[PATCHES].places[0]
        return len(places[:, 0].unique()), len(places[:, 1].unique())

    def _rows(self, images: Any, *names: str) -> NDArray[np.float32]:
        """Return the last of these outputs, in the order of the images."""
        loader = self.loader(images, alone=True)
        ids, batches = zip(*self.outputs(loader, list(names)), strict=True)
        if loader.bad_images:
            raise unreadable_images(loader.bad_images, len(loader.dataset))
        return torch.cat([outputs[names[-1]] for outputs in batches]).numpy()[np.concatenate(ids).argsort()]

    def score(self, config: CfgNode, split: str = "val") -> Scored:
        """Evaluate on a split of `config`, which may differ from the predictor's own in its data."""
        if split not in SPLIT_TITLES:
            raise DataError(f"The split is {split}, but must be one of {', '.join(SPLIT_TITLES)}.")
        trained = self.trained
        try:
            run = resolve_for_evaluation(config, self.precision.device, WeightsReader(), trained, split)
            return self._score(run, split)
        finally:
            if trained.classes:  # An image-text model has taken on the data's classes.
                trained.classes_for(trained.classes)

    def _score(self, run: ResolvedRun, split: str) -> Scored:
        config, val_set, trained, device = run.config, run.val_set, self.trained, self.precision.device
        check_coverage(run.classes, val_set.present_classes())
        log_scored_classes(val_set, config.TEST.PRESENT_CLASSES_ONLY)
        warn_of_lost_edges(Preprocessing.from_config(config), val_set)
        if trained.classifies or not val_set.present_classes():
            task = build_task(config, None, val_set, device)
        else:
            log.warning(
                f"{trained.origin} has no classifier head, so its features are scored by their nearest neighbours."
            )
            task = build_knn_task(config, trained.num_outputs)
        task.attach_to(self.model, training=False)
        if modules := modules_of(task, self.model, device):
            load_exactly(modules, trained.run.get("task_modules", {}), trained.origin)
        parts = [*batch_parts_of(task, val_set, training=False), *validation_parts(config, run.teacher, val_set)]
        loader = build_eval_loader(config, val_set, parts)
        wait_for_slow_start()
        result = evaluate(
            task, self.model, run.classes, loader, self.precision, ema=trained.ema, task_modules=modules, name=split
        )
        if "acc1" in result.metrics and has_predictions(result.totals):
            interval = _log_top1_interval(result.totals, val_set)
            # On the run's own validation set, the line stays the one that training wrote.
            if split != "val" or not validated_on(trained.run, val_set):
                result.metrics["acc1_low"], result.metrics["acc1_high"] = interval
        return Scored(run, task, result)


def _log_top1_interval(totals: Sums, val_set: Images) -> tuple[float, float]:
    groups = val_set.source.index.split_groups if isinstance(val_set, ImageDataset) else np.empty(0, np.int64)
    hits = (totals["predictions"] == totals["labels"]).numpy()
    low, high = accuracy_interval(hits, groups[totals["ids"].numpy()] if len(groups) else None)
    log.info(f"95% interval of top-1: {low:.2f}% to {high:.2f}%{', allowing for groups' if len(groups) else ''}")
    return low, high


def load(
    weights: str | Path, opts: Sequence[Any] | Mapping[str, Any] | None = None, *, cfg: str | Path | None = None
) -> Predictor:
    """Load `weights`: a run's folder or config, a checkpoint, an export, a timm name or `transformers:NAME`.

    `opts` (KEY, VALUE, KEY, VALUE, ...) win over what the weights record. Weights that do not describe their model,
    such as a bare state dict, need its `cfg` file. A run stands for the weights that set its best score.
    """
    given = [word for pair in opts.items() for word in pair] if isinstance(opts, Mapping) else opts or ()
    begin_session(None)
    name = without_secrets(str(weights))
    # Spawned workers would import the caller's script again.
    overrides = read_flags(Namespace(resume=name, opts=["DATA.START_METHOD", "default", *given]), SCHEMA)
    with library_logging():
        reader = WeightsReader()
        if cfg:
            config = config_from_file(cfg, overrides)
        else:
            config, withheld = config_from_weights(name, overrides, reader)
            if task := withheld.get("TRAIN.TASK"):
                log.warning(f"`evaluate` will give the usual metrics. {code_not_given(name, {'TRAIN.TASK': task})}")
        device = torch.device("cpu") if config.ONLY_CPU else default_device()
        return Predictor(load_trained(config, device, reader, also_ema=True, calibrated=True), device)
