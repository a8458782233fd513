"""An export as an ONNX file, with or without the preprocessing in its graph."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop, build_input_format, eval_shapes, eval_size
from vitkiln.data.render.canvas import Canvas
from vitkiln.data.render.frames import paint_for_evaluation, resize
from vitkiln.data.shapes import Image, Square
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.levels import on_background, to_eight_bits
from vitkiln.data.store.probes import probe_chart
from vitkiln.engine.export.description import Reloaded, describe_preprocessing, our_entry
from vitkiln.engine.export.preprocessing_graph import FILTERS, IR_VERSION, OPSET, graph_text, settled_levels
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.models.example import example_samples
from vitkiln.models.naflex import make_positions_traceable
from vitkiln.models.onnx import INNER_OUTPUT, OnnxModel, named_inputs, start_session
from vitkiln.models.units import described_scale
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

_CHECKED_SIZES = ((301, 402), (333, 250), (37, 61))
_MOST_LEVELS = 1.0  # By which the graph's pixels may differ from the loader's, on average.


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
            output_names=[build_supervised_task(config).onnx_output if trained.classifies else "embeddings"],
            dynamic_shapes=(tuple(dimensions for _ in inputs),),
            opset_version=OPSET,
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
    program.model.ir_version = IR_VERSION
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
    if config.DATA.INTERPOLATION not in FILTERS:
        raise RunError(
            f"--with-preprocessing cannot resize with {config.DATA.INTERPOLATION}. Add --opts DATA.INTERPOLATION "
            "bicubic, and check the score with --eval."
        )
    background, white_level = settled_levels(Decoding.from_config(config))
    if white_level and (background or white_level % 1 or not 255 <= white_level <= 65535):
        raise RunError(
            f"--with-preprocessing applies a white level only to opaque images of 16 bits, and this model has "
            f"DATA.WHITE_LEVEL {white_level:g} and DATA.BACKGROUND {config.DATA.BACKGROUND}. To scale the images to 8 "
            "bits in your own program, add --opts DATA.WHITE_LEVEL none"
        )


def add_preprocessing(path: Path, trained: TrainedModel) -> None:
    """Rewrites the file, and checks it against the loader's own transform."""
    import onnx

    if path.with_name(f"{path.name}.data").exists():
        raise RunError("--with-preprocessing is for models whose ONNX file is under 2 GB.")
    model, config = onnx.load(path, format="protobuf"), trained.config
    graph, inner = model.graph, model.graph.output[0].name
    before = onnx.parser.parse_model(graph_text(config))
    for node in before.graph.node:  # Older runtimes name fused nodes after these, and refuse two of one name.
        node.name = node.output[0]
    nodes = [*before.graph.node, *graph.node]
    activation = build_supervised_task(config).onnx_activation(trained.num_outputs) if trained.classifies else None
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

    background, white_level = settled_levels(Decoding.from_config(config))
    if white_level:
        log.warning(f"This file takes uint16 RGB samples, and not uint8. It applies DATA.WHITE_LEVEL {white_level:g}.")
    elif background:
        log.warning(f"This file takes RGBA pixels, and not RGB. It applies DATA.BACKGROUND {list(background)}.")


def _check(path: Path, preprocessing: Any, trained: TrainedModel) -> None:
    config, whole, inner = trained.config, start_session(path), OnnxModel(path)
    input_format = build_input_format(config)
    mean, std = (255 * np.array(values) for values in (input_format.normalisation.mean, input_format.normalisation.std))
    for size in _CHECKED_SIZES:
        given, decoded = _example(size, Decoding.from_config(config))
        canvas = Canvas(1, Square(eval_size(config)), input_format)
        paint_for_evaluation(canvas, 0, decoded, size, build_eval_crop(config))
        (samples,) = preprocessing.run(None, {"image": given})
        gap = np.abs(samples.transpose(0, 2, 3, 1) * std + mean - canvas.finish().values.numpy()).mean()
        outputs = inner(torch.from_numpy(samples))
        expected = build_supervised_task(config).activate(outputs) if trained.classifies else outputs
        if not (gap <= _MOST_LEVELS and np.allclose(whole.run(None, {"image": given})[0], expected, 1e-2, 1e-2)):
            raise RunError("This version of onnxruntime preprocesses otherwise than vitkiln. Nothing was written.")


def _example(size: tuple[int, int], decoding: Decoding) -> tuple[Any, Image]:
    """An input for the graph, and the pixels that decoding makes of it."""
    chart, (background, white_level) = resize(probe_chart(), *size, "bicubic"), settled_levels(decoding)
    if white_level:
        return (deep := (chart * (white_level / 255)).astype(np.uint16)), to_eight_bits(deep, white_level)
    if background:
        return (rgba := np.dstack([chart, chart[::-1, :, 0]])), on_background(rgba, background)
    return chart, chart
