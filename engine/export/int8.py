"""`export --int8`: quantises an ONNX file, and keeps the result only if it agrees with the float file."""

import itertools
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnxruntime import quantization

from vitkiln.config import with_values
from vitkiln.data.build import build_eval_loader
from vitkiln.data.datasets.images import Images, Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.data.store.outputs import EMBEDDING, LOGITS
from vitkiln.engine.export.onnx import load_small
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.inference.scored_data import open_for_calibration
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.tasks.confidence import percent
from vitkiln.models.onnx import ACCEPTED, OnnxModel, as_feed
from vitkiln.utils.errors import DataError, ModelError, RunError, indented
from vitkiln.utils.log import log
from vitkiln.utils.tables import to_columns

Feeds = Callable[[], Iterator[dict[str, NDArray[Any]]]]  # Each call gives the calibration images' batches anew.
Quantiser = Callable[[Path, Path, Feeds], None]  # From the first file to the second.

_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")
LEAST_AGREEMENT = 99.0
# A file that never names a rare class agrees on nearly all images. The mean over classes shows that, but is noisier.
_BY_CLASS, LEAST_AGREEMENT_BY_CLASS = "by class", 97.0
CALIBRATION_IMAGES, _CALIBRATION_BATCH = 256, 8
FEWEST_IMAGES, _COMPARED_IMAGES = 100, 2000


def quantisers_for(path: Path) -> dict[str, Quantiser]:
    """Return the kinds of INT8 to try on a file, fastest first."""
    operators = [node.op_type for node in _model_and_gate(load_small(path, "--int8").graph)[0]]
    quantisers = {"weights and activations": _static}
    if operators.count("MatMul") > operators.count("Conv"):
        # Scales found at run time suit a transformer. For convolutions, onnxruntime then runs slower than in float.
        quantisers["weights, and activations at run time"] = _dynamic
    return quantisers | {"weights alone": _weights_alone}


def _model_and_gate(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], list[onnx.NodeProto]]:
    """Return the nodes that the first output needs, in order, and the others. Those decide `accepted`, in float."""
    needed, nodes, others = {graph.output[0].name}, [], []
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            others.append(node)
        else:
            nodes.append(node)
            needed.update(node.input)
    return nodes[::-1], others


def _static(source: Path, target: Path, feeds: Feeds) -> None:
    # The head and what follows it stay in float, or the outputs would have 256 values in the range of the calibration.
    nodes, of_gate = _model_and_gate(load_small(source, "--int8").graph)
    head = max((place for place, node in enumerate(nodes) if node.op_type in _WITH_WEIGHTS), default=len(nodes))
    batches = feeds()
    quantization.quantize_static(
        source,
        target,
        SimpleNamespace(get_next=lambda: next(batches, None)),
        per_channel=True,
        reduce_range=True,  # Weights get 7 bits. On a CPU without VNNI, sums of 8-bit products saturate.
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=[node.name for node in nodes[head:] + of_gate],
    )


def _dynamic(source: Path, target: Path, feeds: Feeds) -> None:
    model = load_small(source, "--int8")
    del model.graph.value_info[:]  # The quantiser transposes the weights of a Gemm, and then trips over these shapes.
    kept = [node.name for node in _model_and_gate(model.graph)[1]]
    quantization.quantize_dynamic(model, target, ["MatMul"], per_channel=True, reduce_range=True, nodes_to_exclude=kept)


def _weights_alone(source: Path, target: Path, feeds: Feeds) -> None:
    """Write a file that is as small, but computes in float. onnxruntime's quantiser offers this only for MatMul."""
    model = load_small(source, "--int8")
    graph, weights = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in _model_and_gate(graph)[0] if node.op_type in _WITH_WEIGHTS]:
        tensor = weights.pop(node.input[1], None)
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT:
            continue
        # Small tensors save little, and those of first and depthwise convolutions are the ones that rounding hurts.
        if len(tensor.dims) < 2 or np.prod(tensor.dims) < 4096 or tensor.dims[1] <= 3:
            continue
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor)
        is_by_row = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
        inputs = tuple(range(1, values.ndim) if is_by_row else range(values.ndim - 1))
        scale = np.maximum(np.abs(values).max(inputs, keepdims=True) / 127, 1e-30).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.round(values / scale).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(onnx.numpy_helper.from_array(scale, f"{name}_scale"))
        # A runtime folds these two when it loads the file, which it would not do with DequantizeLinear.
        graph.node.insert(0, onnx.helper.make_node("Mul", [f"{name}_float", f"{name}_scale"], [name]))
        cast = onnx.helper.make_node("Cast", [f"{name}_int8"], [f"{name}_float"], to=onnx.TensorProto.FLOAT)
        graph.node.insert(0, cast)
    onnx.save(model, target, format="protobuf")


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the quantiser's advice, which is not for our users, and keep it from adding a handler to the root logger."""
    root = logging.getLogger()
    level, handler = root.level, logging.NullHandler()
    root.addHandler(handler)
    root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root.setLevel(level)
        root.removeHandler(handler)


def agreement(exact: torch.Tensor, other: torch.Tensor, threshold: torch.Tensor | float | None) -> dict[str, float]:
    """Return how far two files' probabilities give the same answers, in percent: overall, and as a mean over classes.

    It is the F1 score of `other` against `exact`, in which a changed answer counts by how clear the exact one was. So a
    near tie costs little, and the clearest tenth of the answers cost in full. Tags have a `threshold`.
    """
    if threshold is None:
        theirs, ours = (torch.zeros_like(exact).scatter(1, each.argmax(1, True), 1).bool() for each in (exact, other))
        margins = (exact - exact.topk(2).values.mean(1, True)).abs()
    else:
        theirs, ours, margins = exact >= threshold, other >= threshold, (exact - threshold).abs()
    clear = (margins[theirs] if theirs.any() else margins).quantile(0.9).clamp(min=1e-12)
    costs, answers = ((margins / clear).clamp(max=1) * (theirs != ours)).sum(0), theirs.sum(0) + ours.sum(0)
    by_class = (costs / answers.clamp(min=1)).sum() / answers.count_nonzero().clamp(min=1)
    return {
        "agreement": 100 * float(1 - costs.sum() / answers.sum().clamp(min=1)),
        _BY_CLASS: 100 * float(1 - by_class),
    }


def explained_variance(exact: torch.Tensor, other: torch.Tensor, by_column: bool) -> dict[str, float]:
    """Return 100 x R². Columns that have their own units are judged by the worst of them."""
    errors, spread = (other - exact).square().sum(0), (exact - exact.mean(0)).square().sum(0)
    if not by_column:
        errors, spread = errors.sum(), spread.sum()
    return {"R²": 100 * float(1 - (errors / spread.clamp(min=1e-20)).max())}


class Int8Export:
    """The images on which a model's ONNX file is quantised and checked."""

    def __init__(self, trained: TrainedModel) -> None:
        """Open the data, so that its absence is noticed before anything is exported."""
        config = with_values(trained.config, {"DATA.BATCH_SIZE": min(trained.config.DATA.BATCH_SIZE, 32)})
        if not (config.DATA.DATA_PATH or config.DATA.FACTORY or config.DATA.DATASET == "synthetic"):
            raise DataError("--int8 calibrates on training images and checks on validation. Add --data-path DATA")
        self._trained = replace(trained, config=config, ema=None)
        self._task = Predictor(trained, torch.device("cpu")).task
        classes = trained.fixed_classes if trained.classifies else None
        self._train_set, self._val_set = open_for_calibration(config, classes, trained.run)

    def quantise(self, path: Path) -> None:
        """Replace the float file at `path` with the first kind of INT8 that agrees with it, or raise."""
        quantisers, exact, candidate = quantisers_for(path), self.outputs(path), path.with_name("int8-candidate.onnx")
        count = len(exact[0])
        if count < FEWEST_IMAGES:
            raise RunError(
                f"--int8 needs {FEWEST_IMAGES} validation images to compare the files on, and there are {count}. "
                "They need no labels: add --opts DATA.VAL_PATH OTHER_PHOTOS DATA.UNLABELLED true"
            )
        scores = self.compare(exact, exact)
        least = dict.fromkeys(scores, LEAST_AGREEMENT) | {_BY_CLASS: LEAST_AGREEMENT_BY_CLASS}
        header, rows, chosen = ["file", *scores, "MB", "ms an image"], [self._row("float", path, scores)], None
        for name, quantiser in quantisers.items():
            log.info(f"Trying INT8 {name}")
            try:
                with _quiet():
                    quantiser(path, candidate, self.feeds)
                scores = self.compare(exact, self.outputs(candidate))
            except (ModelError, ValueError, RuntimeError, AssertionError, KeyError) as error:
                log.info(f"That fails for this model: {str(error)[:200]}")
                continue
            rows.append(self._row(f"INT8 {name}", candidate, scores))
            if all(score >= least[title] for title, score in scores.items()):  # Written so that NaN fails too.
                chosen = name
                break
        log.info(f"On {count} validation images, against float:{indented(to_columns(header, rows).splitlines())}")
        if chosen is None:
            raise RunError(
                f"No kind of INT8 agrees with float to {LEAST_AGREEMENT:g}% on this model"
                f"{f', also in {ACCEPTED}' if ACCEPTED in least else ''}, and to "
                f"{LEAST_AGREEMENT_BY_CLASS:g}% in the mean over its classes, so nothing was written. "
                "Export it without --int8, or train a model that quantises well, such as a ResNet."
            )
        log.info(f"Keeping INT8 {chosen}")
        candidate.replace(path)

    def feeds(self) -> Iterator[dict[str, NDArray[Any]]]:
        """Yield the batches of training images to calibrate on."""
        config = with_values(self._trained.config, {"DATA.BATCH_SIZE": _CALIBRATION_BATCH})
        loader = build_eval_loader(config, _some_of(self._train_set, CALIBRATION_IMAGES), alone=True)
        most = CALIBRATION_IMAGES // _CALIBRATION_BATCH + len(config.DATA.ASPECT_BUCKETS)  # A stream may have no end.
        return (as_feed(batch.samples) for batch in itertools.islice(loader, most))

    def outputs(self, path: Path) -> list[torch.Tensor]:
        """Return the file's probabilities, values or embeddings for validation images, and then any `accepted`."""
        model = OnnxModel(path)
        predictor = Predictor(replace(self._trained, model=model), torch.device("cpu"))
        loader = build_eval_loader(predictor.config, _some_of(self._val_set, _COMPARED_IMAGES), alone=True)
        names = [LOGITS if self._trained.classifies else EMBEDDING, *([ACCEPTED] if model.declines else [])]
        batches = [outputs for _, outputs in predictor.outputs(loader, names)]
        return [torch.cat([outputs[name] for outputs in batches]) for name in names]

    def compare(self, exact: list[torch.Tensor], other: list[torch.Tensor]) -> dict[str, float]:
        """Return the scores of one file's `outputs` against those of the float file."""
        declines = {ACCEPTED: percent(exact[1] == other[1])} if len(exact) > 1 else {}
        if not (self._trained.classifies and self._task.gives_probabilities):
            return explained_variance(exact[0], other[0], by_column=self._trained.classifies) | declines
        threshold = self._trained.config.TEST.THRESHOLD if exact[0].shape[1] == 1 else None
        return agreement(exact[0], other[0], getattr(self._task, "thresholds", threshold)) | declines

    def _row(self, name: str, path: Path, scores: dict[str, float]) -> list[str]:
        """Return a file's line of the table: its scores, its size and its time for one image."""
        model, samples = OnnxModel(path), self._trained.spec.example(1)
        seconds: list[float] = []
        while len(seconds) < 5 or (sum(seconds) < 0.3 and len(seconds) < 100):
            began = time.perf_counter()
            model(samples)
            seconds.append(time.perf_counter() - began)
        figures = [*scores.values(), path.stat().st_size / 1e6, 1e3 * statistics.median(seconds)]
        return [name, *(f"{figure:.2f}" for figure in figures)]


def _some_of(images: Images, count: int) -> Images:
    return images if isinstance(images, StreamImages) else Selection(images, np.array(images.some_ids(count)))
