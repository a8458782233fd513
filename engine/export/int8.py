"""`export --int8`: quantises an ONNX file, and keeps the result only if it scores as the float file does."""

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
import torch
from numpy.typing import NDArray

from vitkiln.config import with_values
from vitkiln.data.build import build_eval_loader
from vitkiln.data.datasets.images import Images, Selection
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.models.example import example_samples
from vitkiln.models.onnx import named_inputs
from vitkiln.models.outputs import EMBEDDING, LOGITS
from vitkiln.models.weights.read import read_weights
from vitkiln.utils.errors import DataError, ModelError, RunError
from vitkiln.utils.log import log, muted
from vitkiln.utils.tables import to_columns
from vitkiln.utils.torch_internals import cpu_has_vnni

from ..inference import TrainedModel
from ..predictor import Predictor
from ..scored_data import open_for_calibration
from ..tasks.base import PERCENTAGES

Feeds = Callable[[], Iterator[dict[str, NDArray[Any]]]]  # Each call gives the calibration images' batches anew.
Quantiser = Callable[[Path, Path, Feeds], None]  # From the first file to the second.

_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")
MOST_POINTS_LOST = 1.0
# A model that never names a rare class can have the same top-1. The mean over classes shows that, but is noisier.
_BY_CLASS, MOST_POINTS_LOST_BY_CLASS = ("balanced_acc", "f1_macro"), 3.0
CALIBRATION_IMAGES, _CALIBRATION_BATCH = 256, 8
_POINTS_PER_UNIT = {"r2": 100, "acc1": 1} | dict.fromkeys(PERCENTAGES, 1)
_FEW_IMAGES, _COMPARED_IMAGES = 100, 2000


def quantisers_for(path: Path) -> dict[str, Quantiser]:
    """Scales found at run time suit a transformer. For convolutions, onnxruntime then runs slower than in float."""
    operators = [node.op_type for node in _load(path).graph.node]
    dynamic = (
        {"weights, and activations at run time": _dynamic}
        if operators.count("MatMul") > operators.count("Conv")
        else {}
    )
    return {"weights and activations": _static, **dynamic, "weights alone": _weights_alone}


def _static(source: Path, target: Path, feeds: Feeds) -> None:
    from onnxruntime import quantization

    batches = feeds()
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    with _quiet():
        quantization.quantize_static(
            source,
            target,
            reader,
            per_channel=True,
            reduce_range=not cpu_has_vnni(),  # Such a CPU's sums of 8-bit products saturate, so weights get 7 bits.
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=_head_and_after(source),
        )


def _dynamic(source: Path, target: Path, feeds: Feeds) -> None:
    from onnxruntime import quantization

    model = _load(source)
    del model.graph.value_info[:]  # The quantiser transposes the weights of a Gemm, and then trips over these shapes.
    with _quiet():
        quantization.quantize_dynamic(model, target, ["MatMul"], per_channel=True)


def _weights_alone(source: Path, target: Path, feeds: Feeds) -> None:
    """The file is as small, but computes in float. onnxruntime's own quantiser offers this only for MatMul."""
    import onnx

    model = _load(source)
    graph, weights = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    for node in [node for node in graph.node if node.op_type in _WITH_WEIGHTS]:
        tensor = weights.pop(node.input[1], None)
        if tensor is None or tensor.data_type != onnx.TensorProto.FLOAT or not _is_large(tensor.dims):
            continue
        name, values = tensor.name, onnx.numpy_helper.to_array(tensor)
        is_by_row = node.op_type == "Conv" or any(each.name == "transB" and each.i for each in node.attribute)
        inputs = tuple(range(1, values.ndim) if is_by_row else range(values.ndim - 1))
        scale = np.maximum(np.abs(values).max(inputs, keepdims=True) / 127, 1e-30).astype(np.float32)
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.round(values / scale).astype(np.int8), f"{name}_int8"))
        graph.initializer.append(onnx.numpy_helper.from_array(scale, f"{name}_scale"))
        # A runtime folds these two when it loads the file, which it would not do with DequantizeLinear.
        graph.node.insert(0, onnx.helper.make_node("Mul", [f"{name}_float", f"{name}_scale"], [name]))
        graph.node.insert(
            0, onnx.helper.make_node("Cast", [f"{name}_int8"], [f"{name}_float"], to=onnx.TensorProto.FLOAT)
        )
    onnx.save(model, target, format="protobuf")


def _is_large(shape: Any) -> bool:
    """Small tensors save little, and those of first and depthwise convolutions are the ones that rounding hurts."""
    return len(shape) > 1 and int(np.prod(shape)) >= 4096 and shape[1] > 3


def _head_and_after(path: Path) -> list[str]:
    """They stay in float, or the outputs would have 256 values, within the range that calibration saw."""
    nodes = list(_load(path).graph.node)
    last = max((place for place, node in enumerate(nodes) if node.op_type in _WITH_WEIGHTS), default=len(nodes))
    return [node.name for node in nodes[last:]]


def _load(path: Path) -> Any:
    import onnx

    return onnx.load(path, format="protobuf")


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser gives advice that is not for our users, on the root logger, to which it also adds a handler."""
    root = logging.getLogger()
    level, handler = root.level, logging.NullHandler()
    root.addHandler(handler)
    root.setLevel(logging.ERROR)
    try:
        yield
    finally:
        root.setLevel(level)
        root.removeHandler(handler)


class Int8Export:
    def __init__(self, trained: TrainedModel) -> None:
        """Opens the data, so that its absence is noticed before anything is exported."""
        config = with_values(trained.config, {"DATA.BATCH_SIZE": min(trained.config.DATA.BATCH_SIZE, 32)})
        if not (config.DATA.DATA_PATH or config.DATA.FACTORY or config.DATA.DATASET == "synthetic"):
            raise DataError("--int8 calibrates on training images and checks on validation. Add --data-path DATA")
        self._trained = replace(trained, config=config, ema=None)
        classes = trained.fixed_classes if trained.classifies else None
        self._train_set, self._val_set = open_for_calibration(config, classes, trained.run)
        if not isinstance(self._val_set, StreamImages) and len(self._val_set) < _FEW_IMAGES:
            log.warning(f"With {len(self._val_set)} validation images, a loss of one point cannot be measured.")
        self._float_outputs: torch.Tensor | None = None
        self._allowed: dict[str, float] = {}

    def quantise(self, path: Path) -> None:
        """Replaces the float file at `path`, or raises."""
        if path.with_name(f"{path.name}.data").exists():
            raise RunError("--int8 is for models whose ONNX file is under 2 GB.")
        reference, candidate = self._score(path), path.with_name("int8-candidate.onnx")
        rows, chosen = [["float", *self._describe(path, reference)]], None
        for name, quantiser in quantisers_for(path).items():
            log.info(f"Trying INT8 {name}")
            try:
                quantiser(path, candidate, self._feeds)
                scores = self._score(candidate)
            except (ModelError, ValueError, RuntimeError, AssertionError, KeyError) as error:
                log.info(f"That fails for this model: {str(error)[:200]}")
                continue
            rows.append([f"INT8 {name}", *self._describe(candidate, scores)])
            # Written so that NaN fails too.
            if all(
                scores[metric] >= score - self._allowed.get(metric, MOST_POINTS_LOST)
                for metric, score in reference.items()
            ):
                chosen = name
                break
        log.info(f"On validation:\n{to_columns(['file', *reference, 'MB', 'ms an image'], rows)}")
        if chosen is None:
            raise RunError(
                f"Every kind of INT8 loses more than {MOST_POINTS_LOST:g} point on this model, or "
                f"{MOST_POINTS_LOST_BY_CLASS:g} in the mean over its classes, so nothing was written. "
                "Export it without --int8, or train a model that quantises well, such as a ResNet."
            )
        log.info(f"Keeping INT8 {chosen}")
        candidate.replace(path)

    def _feeds(self) -> Iterator[dict[str, NDArray[Any]]]:
        images, config = self._train_set, with_values(self._trained.config, {"DATA.BATCH_SIZE": _CALIBRATION_BATCH})
        loader = build_eval_loader(config, _some_of(images, CALIBRATION_IMAGES), alone=True)
        for batch in itertools.islice(
            loader, CALIBRATION_IMAGES // _CALIBRATION_BATCH + len(config.DATA.ASPECT_BUCKETS)
        ):
            inputs = named_inputs(batch.samples).items()
            yield {
                name: np.ascontiguousarray(each.float() if each.is_floating_point() else each) for name, each in inputs
            }

    def _predictor(self, path: Path) -> Predictor:
        model = read_weights(str(path)).model
        assert model is not None
        return Predictor(replace(self._trained, model=model), torch.device("cpu"))

    def _score(self, path: Path) -> dict[str, float]:
        """In points: the task's own figure, the one that chose the best checkpoint, and a mean over the classes."""
        predictor = self._predictor(path)
        has_labels = self._trained.classifies and self._val_set.labelled
        return (self._against_labels(predictor) if has_labels else {}) or {
            "R² against float": self._agreement(predictor)
        }

    def _against_labels(self, predictor: Predictor) -> dict[str, float]:
        config = with_values(predictor.config, {"TRAIN.TASK": ""})
        with muted():
            scored = predictor.score(config)
        figures = scored.result.metrics
        chosen = [name for name in (scored.task.best_metric[0], config.TEST.BEST_METRIC) if name in _POINTS_PER_UNIT]
        by_class = next((name for name in _BY_CLASS if name in figures), "")
        self._allowed = {by_class: MOST_POINTS_LOST_BY_CLASS} | dict.fromkeys(chosen, MOST_POINTS_LOST)
        names = [*chosen, by_class]
        return {name: figures[name] * _POINTS_PER_UNIT[name] for name in names if name in figures}

    def _agreement(self, predictor: Predictor) -> float:
        """Without labels or a head, the outputs are compared with those of the first file, which is the float one."""
        loader = build_eval_loader(predictor.config, _some_of(self._val_set, _COMPARED_IMAGES), alone=True)
        outputs = torch.cat(
            [rows for _, rows in predictor.run(loader, LOGITS if self._trained.classifies else EMBEDDING)]
        )
        exact = self._float_outputs = outputs if self._float_outputs is None else self._float_outputs
        spread = (exact - exact.mean(0)).square().sum().clamp(min=1e-20)
        return float(100 * (1 - (outputs - exact).square().sum() / spread))

    def _describe(self, path: Path, scores: dict[str, float]) -> list[str]:
        model, samples = self._predictor(path).model, example_samples(self._trained.config, 1)
        seconds: list[float] = []
        while len(seconds) < 5 or (sum(seconds) < 0.3 and len(seconds) < 100):
            began = time.perf_counter()
            model(samples)
            seconds.append(time.perf_counter() - began)
        return [
            f"{value:.2f}" for value in (*scores.values(), path.stat().st_size / 1e6, 1e3 * statistics.median(seconds))
        ]


def _some_of(images: Images, count: int) -> Images:
    return images if isinstance(images, StreamImages) else Selection(images, np.array(images.some_ids(count)))
