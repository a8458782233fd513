"""An export as an ONNX file, with or without the preprocessing in its graph."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_input_format, eval_shapes, eval_size
from vitkiln.data.logits.probes import probe_chart
from vitkiln.data.render.canvas import Canvas
from vitkiln.data.render.frames import paint_for_evaluation, resize
from vitkiln.data.shapes import Square
from vitkiln.models.example import example_samples
from vitkiln.models.naflex import make_positions_traceable
from vitkiln.models.onnx import INNER_OUTPUT, OnnxModel, named_inputs, start_session
from vitkiln.models.units import described_scale
from vitkiln.utils.errors import RunError

from ..inference import TrainedModel
from ..objectives.build import objective_for
from .description import Reloaded, describe_preprocessing, our_entry

_MODES = {"bicubic": "cubic", "bilinear": "linear", "random": "linear"}
_CHECKED_SIZES = ((301, 402), (333, 250), (37, 61))
_MOST_LEVELS = 1.0  # By which the graph's pixels may differ from the loader's, on average.


def is_our_onnx(path: Path) -> bool:
    """`path` may also be the file of weights beside a large model."""
    import onnx

    try:
        model = onnx.load(str(path).removesuffix(".data"), format="protobuf", load_external_data=False)
    except Exception:  # protobuf has its own error for a file that is no model.
        return False
    return any(entry.key == "vitkiln" for entry in model.metadata_props)


class _TensorInputs(nn.Module):
    """ONNX inputs are plain tensors, where a NaFlex model takes a dict."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(inputs[0] if len(inputs) == 1 else dict(zip(self.names, inputs, strict=True)))


def write_onnx(trained: TrainedModel, path: Path) -> Reloaded:
    config, shapes = trained.config, eval_shapes(trained.config)
    inputs = named_inputs(example_samples(config, 2, shapes[0]))
    if config.DATA.NAFLEX.ENABLED:
        make_positions_traceable(trained.model)
    for module in trained.model.modules():
        if hasattr(module, "attention_bias_cache"):  # TinyViT caches these in eval mode. The trace must not keep them.
            module.train()
            module.eval()
    free_sides: dict[int, Any] = dict.fromkeys((2, 3) if len(shapes) > 1 else (), torch.export.Dim.DYNAMIC)
    dimensions = {0: torch.export.Dim("batch")} | free_sides
    try:
        program: Any = torch.onnx.export(
            _TensorInputs(trained.model, list(inputs)).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[objective_for(config).output_name if trained.classifies else "embeddings"],
            dynamic_shapes=(tuple(dimensions for _ in inputs),),
            opset_version=20,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"torch cannot export this model to ONNX: {str(error.__cause__ or error)[:300]}") from None
    metadata = {
        "label_names": trained.output_names,
        "preprocessing": describe_preprocessing(config),
        "vitkiln": our_entry(trained) | described_scale(trained.model),
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    _forget_sources(program.model)
    program.save(path)
    reloaded = OnnxModel(path)
    if isinstance(reloaded.session.get_inputs()[0].shape[0], int):
        raise RunError(
            "torch fixed the batch size while tracing this model. In its forward pass, write x.shape[0] or "
            "x.flatten(1) in place of len(x). Nothing was written."
        )
    return reloaded


def _forget_sources(model: Any) -> None:
    """torch notes at each node the stack trace that made it, with this machine's paths."""
    for graph in (model.graph, *model.functions.values()):
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()
            node.doc_string = None


def check_can_preprocess(config: CfgNode) -> None:
    if config.DATA.NAFLEX.ENABLED or config.DATA.ASPECT_BUCKETS:
        kind = "NaFlex" if config.DATA.NAFLEX.ENABLED else "aspect buckets"
        raise RunError(
            f"--with-preprocessing is for models of one input size, and this one uses {kind}, where the size follows "
            "each image. Export without the flag, and run the file with vitkiln.engine.load."
        )
    if config.DATA.INTERPOLATION not in _MODES:
        raise RunError(
            f"--with-preprocessing: ONNX cannot resize with {config.DATA.INTERPOLATION}. Add --opts DATA.INTERPOLATION "
            "bicubic, and check the score with --eval."
        )


def add_preprocessing(path: Path, trained: TrainedModel) -> None:
    """Rewrites the file, and checks it against the loader's own transform."""
    import onnx

    if path.with_name(f"{path.name}.data").exists():
        raise RunError("--with-preprocessing is for models whose ONNX file is under 2 GB.")
    model, config = onnx.load(path, format="protobuf"), trained.config
    graph, inner = model.graph, model.graph.output[0].name
    header = f'<ir_version: {model.ir_version}, opset_import: ["" : 20]>'
    before = onnx.parser.parse_model(header + _graph_text(config))
    nodes = [*before.graph.node, *graph.node]
    activation = objective_for(config).onnx_activation(trained.num_outputs) if trained.classifies else None
    if activation:
        nodes.append(onnx.helper.make_node(activation, [inner], ["probabilities"]))
        graph.value_info.append(graph.output[0])
        graph.output[0].name = "probabilities"
    graph.value_info.append(graph.input[0])
    graph.output[0].type.tensor_type.shape.dim[0].dim_value = 1
    for field, values in ((graph.node, nodes), (graph.input, before.graph.input)):
        copies = [type(value).FromString(value.SerializeToString()) for value in values]
        del field[:]
        field.extend(copies)
    model.metadata_props.add(key=INNER_OUTPUT, value=json.dumps(inner))
    onnx.save(model, path, format="protobuf")
    _check(path, start_session(before.SerializeToString()), trained)


def _graph_text(config: CfgNode) -> str:
    """`paint_for_evaluation` and the prefetcher's normalisation, in ONNX's text form. Sizes are [height, width]."""
    crop, size, normalisation = build_eval_crop(config), eval_size(config), build_input_format(config).normalisation
    scaled, mean, std = (
        math.floor(size / crop.pct),
        255 * np.array(normalisation.mean),
        255 * np.array(normalisation.std),
    )
    fill = np.resize(mean.round(), 3) if crop.mode == "border" else np.zeros(3)
    resized_size = {
        "squash": "_exact = Expand(_scaled, _two)",
        "center": "_side = ReduceMin(_sides) _up = Mul(_sides, _scaled) _real = Div(_up, _side) _exact = Floor(_real)",
        "border": "_side = ReduceMax(_sides) _by = Div(_side, _scaled) _real = Div(_sides, _by) _exact = Round(_real)",
    }[crop.mode]
    to_grey = "_weighted = Mul(_frame, _luma) _sum = ReduceSum(_weighted, _one) _levels = Round(_sum)"

    def constant(name: str, kind: str, values: Any, shape: str = "") -> str:
        listed = ", ".join(map(str, np.ravel(values).tolist()))
        return f"{name} = Constant <value = {kind}[{shape or np.size(values)}] {{{listed}}}> ()"

    constants = [
        *(constant(name, "int64", value) for name, value in (("_zero", 0), ("_one", 1), ("_two", 2), ("_size", size))),
        constant("_border", "int64", crop.border),
        constant("_first_axes", "int64", [0, 1]),
        constant("_last_axes", "int64", [2, 3]),
        constant("_scaled", "double", float(scaled)),
        constant("_half", "double", 0.5),
        constant("_black", "float", 0.0),
        constant("_white", "float", 255.0),
        constant("_fill", "float", fill, "1, 3, 1, 1"),
        constant("_luma", "float", [0.299, 0.587, 0.114], "1, 3, 1, 1") if config.DATA.IN_CHANS == 1 else "",
        *(constant(name, "float", value, f"1, {len(value)}, 1, 1") for name, value in (("_mean", mean), ("_std", std))),
    ]
    return f"""
    preprocessing (uint8[height, width, 3] image) => (float[1, {len(mean)}, {size}, {size}] images) {{
        {" ".join(constants)}
        # Trim the border, but never all of the image.
        _whole = Shape <end = 2> (image)
        _short = ReduceMin(_whole) _spare = Sub(_short, _one) _most = Div(_spare, _two) _trim = Min(_border, _most)
        _starts = Expand(_trim, _two) _ends = Sub(_whole, _trim)
        _trimmed = Slice(image, _starts, _ends, _first_axes)

        _kept = Sub(_ends, _starts) _sides = Cast <to = 11> (_kept)
        {resized_size}
        _rounded = Cast <to = 7> (_exact) _new = Max(_rounded, _one)
        _planes = Transpose <perm = [2, 0, 1]> (_trimmed) _batch = Unsqueeze(_planes, _zero)
        _floats = Cast <to = 1> (_batch) _leading = Shape <end = 2> (_floats)
        _shape = Concat <axis = 0> (_leading, _new)
        _resized = Resize <mode = "{_MODES[config.DATA.INTERPOLATION]}", antialias = 1, cubic_coeff_a = -0.5,
                           exclude_outside = 1> (_floats, , , _shape)
        _whole_levels = Round(_resized) _above = Max(_whole_levels, _black) _pixels = Min(_above, _white)

        # Pad a side that is too short. Pad takes one value for all channels, so the fill is taken off and added again.
        _padded_size = Max(_new, _size) _missing = Sub(_padded_size, _new)
        _before = Div(_missing, _two) _after = Sub(_missing, _before)
        # They are given for all four axes, because onnxruntime mishandles Pad's `axes` in front of INT8 convolutions.
        _pads = Concat <axis = 0> (_zero, _zero, _before, _zero, _zero, _after)
        _shifted = Sub(_pixels, _fill) _grown = Pad(_shifted, _pads) _padded = Add(_grown, _fill)

        _margin = Sub(_padded_size, _size) _real_margin = Cast <to = 11> (_margin) _centre = Mul(_real_margin, _half)
        _corner = {"Floor" if crop.rounds_down else "Round"}(_centre)
        _top_left = Cast <to = 7> (_corner) _bottom_right = Add(_top_left, _size)
        _frame = Slice(_padded, _top_left, _bottom_right, _last_axes)

        {to_grey if config.DATA.IN_CHANS == 1 else "_levels = Identity(_frame)"}
        _centred = Sub(_levels, _mean) images = Div(_centred, _std)
    }}"""


def _check(path: Path, preprocessing: Any, trained: TrainedModel) -> None:
    config, whole, inner = trained.config, start_session(path), OnnxModel(path)
    input_format = build_input_format(config)
    mean, std = (255 * np.array(values) for values in (input_format.normalisation.mean, input_format.normalisation.std))
    for size in _CHECKED_SIZES:
        chart, canvas = resize(probe_chart(), *size, "bicubic"), Canvas(1, Square(eval_size(config)), input_format)
        paint_for_evaluation(canvas, 0, chart, size, build_eval_crop(config))
        (samples,) = preprocessing.run(None, {"image": chart})
        gap = np.abs(samples.transpose(0, 2, 3, 1) * std + mean - canvas.finish().values.numpy()).mean()
        outputs = inner(torch.from_numpy(samples))
        expected = objective_for(config).activate(outputs) if trained.classifies else outputs
        if not (gap <= _MOST_LEVELS and np.allclose(whole.run(None, {"image": chart})[0], expected, 1e-2, 1e-2)):
            raise RunError("This version of onnxruntime preprocesses otherwise than vitkiln. Nothing was written.")
