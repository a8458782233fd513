"""`load` and its `Predictor`: a trained model with its preprocessing. `predict`, `embed` and `--eval` use it too."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import with_data_path, with_values
from vitkiln.data.build import build_eval_loader, eval_shape
from vitkiln.data.datasets.custom import GivenImages
from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.inspection import settle_decoding
from vitkiln.data.loading.batch import Batch
from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.loading.prefetch import default_device
from vitkiln.data.shapes import Patches, Square, patch_grid
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.splits.opening import SPLIT_TITLES
from vitkiln.engine.checkpoint.files import load_exactly
from vitkiln.engine.checkpoint.stored_config import config_of_weights
from vitkiln.engine.device import build_precision
from vitkiln.engine.inference.evaluate import Evaluation, checked_finite, evaluate, run_over, scored_classes
from vitkiln.engine.inference.input_checks import warn_of_lost_edges
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.engine.inference.scored_data import validated_on
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.resolve import ResolvedRun, resolve
from vitkiln.engine.tasks.base import Task
from vitkiln.engine.tasks.build import batch_parts_of, build_task, modules_of
from vitkiln.engine.tasks.features import NearestNeighbours
from vitkiln.engine.tasks.scores import accuracy_interval, has_predictions
from vitkiln.engine.teacher.feed import validation_parts
from vitkiln.models.classes import check_coverage
from vitkiln.models.example import example_samples
from vitkiln.models.onnx import OnnxModel
from vitkiln.models.outputs import EMBEDDING, LOGITS, PATCHES, Outputs, outputs_of, resampled
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.distributed import wait_for_slow_start
from vitkiln.utils.errors import DataError, ModelError, code_not_given, unreadable_images
from vitkiln.utils.log import library_logging, log
from vitkiln.utils.storage.places import begin_session
from vitkiln.utils.storage.urls import without_secrets
from vitkiln.utils.torch_internals import tree_map


class Scored(NamedTuple):
    run: ResolvedRun
    task: Task
    result: Evaluation


class Predictor:
    """Get one from `vitkiln.engine.load`.

    `images` is one image or a sequence of them. Each is a path, a PIL image, a uint8 RGB `[H, W, C]` array or a uint8
    `[C, H, W]` tensor. A folder stands for the images below it, in the order that `names` gives.
    """

    def __init__(self, trained: TrainedModel, device: torch.device) -> None:
        self.trained, self.config = trained, trained.config
        self.objective, self._precision = objective_for(self.config), build_precision(self.config, device)

    @property
    def model(self) -> nn.Module:
        return self.trained.model

    @property
    def classes(self) -> list[str]:
        """What each column of `predict` stands for. Empty if the model has only features."""
        return list(self.trained.output_names) if self.trained.classifies else []

    def names(self, images: Any) -> list[str]:
        """What each row of `predict` and `embed` stands for."""
        given = GivenImages(images, Decoding.from_config(self.config))
        return list(map(given.name, range(len(given))))

    def predict(self, images: Any) -> NDArray[np.float32]:
        """A row for each image: the probability of each class or, for regression, the values."""
        self.trained.require_classifier()
        return self._rows(images, LOGITS)

    def embed(self, images: Any) -> NDArray[np.float32]:
        """A row for each image: its pooled features, which are the input of the model's head."""
        return self._rows(images, EMBEDDING)

    def evaluate(self, data_path: str | Path | None = None, split: str = "val") -> dict[str, float]:
        """The `val` line that `--eval` gives, by default on the run's own data. Under torchrun, every rank calls it."""
        config = self.config if data_path is None else with_data_path(self.config, str(data_path))
        with library_logging():
            return self.score(config, split).result.metrics

    def open(self, images: Any) -> GivenImages:
        given = GivenImages(images, Decoding.from_config(self.config))
        settle_decoding(given)
        return given

    def loader(self, images: Any, alone: bool = False) -> EvalLoader:
        """It goes past unreadable images, and lists them in its `bad_images`. If `alone`, this rank gets all images."""
        config, given = self.config, self.open(images)
        if not len(given):
            raise DataError("There are no images in that sequence.")
        if len(given) <= config.DATA.BATCH_SIZE:  # A worker would take longer to start than to do its one batch.
            config = with_values(config, {"DATA.NUM_WORKERS": 0})
        return build_eval_loader(config, given, alone=alone, max_bad_images=len(given))

    def run(self, loader: EvalLoader, output: str) -> Iterator[tuple[list[int], torch.Tensor]]:
        """The indices and rows of each batch's readable images, on the CPU. Logits come activated."""
        for ids, outputs in self.run_for(loader, [output]):
            yield ids, outputs[output]

    def run_for(self, loader: EvalLoader, names: list[str]) -> Iterator[tuple[list[int], dict[str, torch.Tensor]]]:
        """Several outputs from one pass. Patches come as `[images, rows, columns, width]`."""
        if EMBEDDING in names and self.trained.num_outputs and isinstance(self.model, OnnxModel):
            raise ModelError(f"{self.trained.origin} gives only its head's outputs. Embed with its checkpoint.")
        grid = self._patch_grid() if PATCHES in names else (0, 0)

        def step(batch: Batch) -> Outputs:
            return outputs_of(self.model, batch.samples, names, self.trained.num_outputs)

        for batch, outputs in run_over(loader, step, self._precision, "predict" if LOGITS in names else "embed"):
            if PATCHES in names:
                is_own_grid = isinstance(batch.step.shape, Square)
                features = outputs[PATCHES]
                outputs[PATCHES] = (features.tokens if is_own_grid else resampled(features, *grid)).unflatten(1, grid)
            checked_finite(outputs, batch, loader.dataset)
            if LOGITS in names:
                outputs[LOGITS] = self.objective.activate(outputs[LOGITS])
            readable = slice(None) if batch.weights is None else batch.weights > 0
            yield batch.ids[readable].tolist(), {name: rows[readable].float().cpu() for name, rows in outputs.items()}

    @torch.no_grad()
    def _patch_grid(self) -> tuple[int, int]:
        """That of a square image. With NaFlex or aspect buckets, each image's own map is resampled to it."""
        if isinstance(shape := eval_shape(self.config), Patches):
            return patch_grid(1, math.isqrt(shape.seq_len) ** 2)
        samples = tree_map(lambda values: values.to(self._precision.device), example_samples(self.config, 1))
        places = outputs_of(self.model, samples, [PATCHES], self.trained.num_outputs)[PATCHES].places[0]
        return len(places[:, 0].unique()), len(places[:, 1].unique())

    def _rows(self, images: Any, output: str) -> NDArray[np.float32]:
        loader = self.loader(images, alone=True)
        ids, rows = zip(*self.run(loader, output), strict=True)
        if loader.bad_images:
            raise unreadable_images(loader.bad_images, len(loader.dataset))
        return torch.cat(rows).numpy()[np.concatenate(ids).argsort()]

    def score(self, config: CfgNode, split: str = "val") -> Scored:
        """On a split of `config`, which may differ from the predictor's own in its data."""
        if split not in SPLIT_TITLES:
            raise DataError(f"The split is {split}, but must be one of {', '.join(SPLIT_TITLES)}.")
        trained, device = self.trained, self._precision.device
        try:
            run = resolve(config, device, WeightsReader(), trained=trained, split=split)
            config, val_set = run.config, run.val_set
            check_coverage(run.classes, val_set.present_classes())
            _suggest_present_classes(config, val_set)
            warn_of_lost_edges(config, val_set)
            task = self._task(run)
            self.objective.prepare(task, self.model, config)
            if modules := modules_of(task, self.model, device):
                load_exactly(modules, trained.run.get("task_modules", {}), trained.origin)
            parts = [*batch_parts_of(task, val_set, training=False), *validation_parts(config, run.teacher, val_set)]
            loader, among = build_eval_loader(config, val_set, parts), scored_classes(config, val_set)
            wait_for_slow_start()
            result = evaluate(
                task,
                self.model,
                run.classes,
                loader,
                self._precision,
                ema=trained.ema,
                task_modules=modules,
                among=among,
                name=split,
            )
            _add_interval(result, val_set, in_line=split != "val" or not validated_on(trained.run, val_set))
            return Scored(run, task, result)
        finally:
            if trained.classes:  # An image-text model has taken on the data's classes.
                trained.classes_for(trained.classes)

    def _task(self, run: ResolvedRun) -> Task:
        trained = self.trained
        if trained.classifies or not run.val_set.present_classes():
            return build_task(run.config, None, run.val_set, self._precision.device)
        log.warning(f"{trained.origin} has no classifier head, so its features are scored by their nearest neighbours.")
        return NearestNeighbours(run.config, trained.num_outputs)


def _add_interval(result: Evaluation, val_set: Images, in_line: bool) -> None:
    """On the run's own validation set it is only logged, so that the line stays the one that training wrote."""
    if "acc1" not in result.metrics or not has_predictions(totals := result.totals):
        return
    groups = val_set.source.index.split_groups if isinstance(val_set, ImageDataset) else np.empty(0, np.int64)
    hits = (totals["predictions"] == totals["labels"]).numpy()
    low, high = accuracy_interval(hits, groups[totals["ids"].numpy()] if len(groups) else None)
    log.info(f"95% interval of top-1: {low:.2f}% to {high:.2f}%{', allowing for groups' if len(groups) else ''}")
    if in_line:
        result.metrics.update(acc1_low=low, acc1_high=high)


def _suggest_present_classes(config: CfgNode, val_set: Images) -> None:
    present, known = len(val_set.present_classes()), len(val_set.classes)
    if present and config.TEST.PRESENT_CLASSES_ONLY:
        log.info(f"Scoring among the {present} of {known} classes that validation has")
    elif 0 < present < known:
        log.info(
            f"Validation has {present} of the model's {known} classes, and is scored among all {known}. Figures for "
            "subsets such as ImageNet-R and -A are usually published with TEST.PRESENT_CLASSES_ONLY true."
        )


def load(
    weights: str | Path, opts: Sequence[Any] | Mapping[str, Any] | None = None, *, cfg: str | Path | None = None
) -> Predictor:
    """`weights` is a run's folder or config, a checkpoint, an export, a timm name or `transformers:NAME`.

    `opts` (KEY, VALUE, KEY, VALUE, ...) win over what the weights record. Weights that do not describe their model,
    such as a bare state dict, need its `cfg` file. A run stands for the weights that set its best score.
    """
    # Spawned workers would import the caller's script again.
    given = [word for pair in opts.items() for word in pair] if isinstance(opts, Mapping) else opts or ()
    begin_session(None)
    args = Namespace(cfg=cfg, resume=without_secrets(str(weights)), opts=["DATA.START_METHOD", "default", *given])
    with library_logging():
        reader = WeightsReader()
        config, withheld = config_of_weights(args, reader)
        if task := withheld.get("TRAIN.TASK"):
            log.warning(f"`evaluate` will give the usual metrics. {code_not_given(args.resume, {'TRAIN.TASK': task})}")
        device = torch.device("cpu") if config.ONLY_CPU else default_device()
        return Predictor(load_trained(config, device, reader, also_ema=True), device)
