"""Ways to turn a float ONNX file into INT8, from the fastest to run to the safest."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.torch_internals import cpu_has_vnni

Feeds = Callable[[], Iterator[dict[str, NDArray[Any]]]]  # Each call gives the calibration images' batches anew.
Quantiser = Callable[[Path, Path, Feeds], None]  # From the first file to the second.

_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul")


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
