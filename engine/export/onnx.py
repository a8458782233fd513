"""An export as an ONNX file, with or without the evaluation transform in its graph."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from vitkiln.data.build import Preprocessing
from vitkiln.data.render.canvas import Canvas
from vitkiln.data.render.choice import probe_chart
from vitkiln.data.render.filters import resize_weights
from vitkiln.data.render.frames import resize
from vitkiln.data.render.ops import LUMA
from vitkiln.data.render.paint import paint_for_evaluation
from vitkiln.data.shapes import Image, Patches
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.sources.levels import on_background, to_eight_bits
from vitkiln.engine.export.description import Reloaded, in_timms_terms, vitkiln_section
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.models.heads import noting_head_inputs, units_of
from vitkiln.models.naflex import MatrixPositions
from vitkiln.models.onnx import ACCEPTED, INNER_OUTPUT, OnnxModel, named_inputs, start_session
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

_OPSET = 20
_IR_VERSION = 9  # The lowest for that opset. torch writes 10, which older runtimes refuse.
_CHECKED_SIZES = ((301, 402), (333, 250), (37, 61))
_MOST_LEVELS = 1.0  # By which the graph's pixels may differ from the loader's, on average.


def write_onnx(trained: TrainedModel, path: Path) -> Reloaded:
    """Write the model, for any batch size, with its classes and preprocessing as metadata. This changes the model."""
    spec, shapes = trained.spec, trained.spec.preprocessing.shapes
    module: Any
    for module in trained.model.modules():
        if hasattr(module, "pos_embed_use_grid_sample") and not isinstance(module, MatrixPositions):
            module.pos_embed_use_grid_sample = True  # timm's other way fixes the batch size and the grids.
        if hasattr(module, "attention_bias_cache"):  # TinyViT caches these in eval mode. The trace must not keep them.
            module.train()
            module.eval()
    inputs = named_inputs(spec.example(2, shapes[0]))
    free_sides: dict[int, Any] = dict.fromkeys((2, 3) if len(shapes) > 1 else (), torch.export.Dim.DYNAMIC)
    free = {0: torch.export.Dim("batch")} | free_sides
    exported = _Exported(trained, list(inputs))
    program = _trace(exported, inputs, exported.output_names, (tuple(free for _ in inputs),))

    ours = vitkiln_section(trained)
    if units := units_of(trained.model):  # The outputs are in the user's units, but the loss is measured in these.
        ours["output_std"] = units[1].tolist()
    metadata = {
        "label_names": trained.output_names,
        "preprocessing": in_timms_terms(spec.preprocessing),
        "vitkiln": ours,
    }
    program.model.metadata_props.update({name: json.dumps(value) for name, value in metadata.items()})
    program.save(path)
    reloaded = OnnxModel(path)
    if isinstance(reloaded.session.get_inputs()[0].shape[0], int):
        raise RunError(
            "torch fixed the batch size while tracing this model. In its forward pass, write x.shape[0] or "
            "x.flatten(1) in place of len(x). Nothing was written."
        )
    return reloaded


def _trace(module: nn.Module, inputs: dict[str, torch.Tensor], outputs: list[str], dynamic_shapes: Any) -> Any:
    try:
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"torch cannot export this model to ONNX: {str(error.__cause__ or error)[:300]}") from None
    program.model.ir_version = _IR_VERSION
    # torch notes at each node the stack trace that made it, with this machine's paths.
    for graph in (program.model.graph, *program.model.functions.values()):
        graph.metadata_props.clear()
        for node in graph.all_nodes():
            node.metadata_props.clear()
            node.doc_string = None
    return program


def load_small(path: Path, flag: str) -> onnx.ModelProto:
    """Load a file for `flag` to rewrite. One with its weights in a second file is refused."""
    if path.with_name(f"{path.name}.data").exists():
        raise RunError(f"{flag} is for models whose ONNX file is under 2 GB.")
    return onnx.load(path, format="protobuf")


class _Exported(nn.Module):
    """The model with plain tensors as its inputs, where NaFlex takes a dict, and with `accepted` if it has a gate."""

    def __init__(self, trained: TrainedModel, names: list[str]) -> None:
        super().__init__()
        self.model, self._names, self._width = trained.model, names, trained.num_outputs
        predictor = Predictor(trained, torch.device("cpu"))
        self._task, self._gate = predictor.task, trained.calibration and trained.calibration.gate
        self.output_names = [self._task.onnx_output if trained.classifies else "embeddings"]
        self.output_names += [ACCEPTED] if self._gate else []

    def forward(self, *inputs: torch.Tensor) -> Any:
        samples = inputs[0] if len(inputs) == 1 else dict(zip(self._names, inputs, strict=True))
        if not self._gate:
            return self.model(samples)
        with noting_head_inputs(self.model, self._width) as features:
            outputs = self.model(samples)
        return outputs, self._gate.accepts(features()) & self._task.is_sure(self._task.activate(outputs))


class EvalTransform(nn.Module):
    """Decoding's levels, `paint_for_evaluation` and the normalisation, for one `[height, width, channels]` image.

    It resizes by matrix products, because OpenVINO ignores the antialiasing of `Resize`, and TensorRT refuses it.
    """

    def __init__(self, preprocessing: Preprocessing, decoding: Decoding) -> None:
        """Refuse a transform that a graph cannot hold."""
        super().__init__()
        self.preprocessing = preprocessing
        # Where the run has left these to each image, the graph takes plain RGB.
        self.background = None if isinstance(decoding.background, str) else decoding.background
        self.white_level = white = None if isinstance(decoding.white_level, str) else decoding.white_level
        if preprocessing.aspect_buckets or isinstance(preprocessing.shape, Patches):
            kind = "aspect buckets" if preprocessing.aspect_buckets else "NaFlex"
            raise RunError(
                f"--with-preprocessing is for models of one input size, and this one uses {kind}, where the size "
                "follows each image. Export without the flag, and run the file with vitkiln.engine.load."
            )
        if preprocessing.input_format.interpolation not in ("bicubic", "bilinear", "random"):
            raise RunError(
                f"--with-preprocessing cannot resize with {preprocessing.input_format.interpolation}. Add --opts "
                "DATA.INTERPOLATION bicubic, and check the score with --eval."
            )
        if white and (self.background or white % 1 or not 255 <= white <= 65535):
            raise RunError(
                f"--with-preprocessing applies a white level only to opaque images of 16 bits, and this model has "
                f"DATA.WHITE_LEVEL {white:g} and DATA.BACKGROUND {decoding.background}. To scale the images to 8 bits "
                "in your own program, add --opts DATA.WHITE_LEVEL none"
            )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        normalisation, crop = self.preprocessing.input_format.normalisation, self.preprocessing.crop
        mean, std = 255 * _by_channel(normalisation.mean), 255 * _by_channel(normalisation.std)
        pixels = image.float().permute(2, 0, 1)[None]
        if self.white_level:
            pixels = _to_levels(pixels * (255 / self.white_level))
        elif self.background:
            background = _by_channel(self.background)
            pixels = _to_levels((pixels[:, :3] - background) * (pixels[:, 3:] / 255) + background)

        # Sizes are tensors, so that the graph computes them for each image. The border never takes all of it.
        whole = torch.tensor(image.shape[:2])
        trim = torch.minimum((whole.min() - 1) // 2, torch.tensor(crop.border))
        sides = whole - 2 * trim
        resized = self._resized_sides(sides)
        rows, row_is_inside = self._axis(torch.arange(image.shape[0]) - trim, sides[0], resized[0])
        columns, column_is_inside = self._axis(torch.arange(image.shape[1]) - trim, sides[1], resized[1])

        # As in Pillow, resize the width and then the height, and keep whole levels after each.
        frame = _to_levels(rows @ _to_levels(pixels @ columns.T))
        padding = mean.round() if crop.mode == "border" else torch.zeros(())
        frame = torch.where(row_is_inside & column_is_inside.T, frame, padding)
        if len(normalisation.mean) == 1:
            frame = (frame * _by_channel(LUMA)).sum(1, keepdim=True).round()
        return (frame - mean) / std

    def _resized_sides(self, sides: torch.Tensor) -> torch.Tensor:
        crop = self.preprocessing.crop
        scaled = math.floor(self.preprocessing.size / crop.pct)
        if crop.mode == "squash":
            return torch.tensor([scaled, scaled])
        if crop.mode == "center":
            return sides * scaled // sides.min()
        return ((sides * scaled).float() / sides.max().float()).round().clamp(min=1).long()

    def _axis(self, sources: torch.Tensor, old: torch.Tensor, new: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the matrix that resizes and crops one axis, and which of its rows lie inside the image."""
        size, crop = self.preprocessing.size, self.preprocessing.crop
        # For a side that is too short, the crop starts before the first pixel.
        margin = (new - size).float() / 2
        start = torch.where(margin < 0, margin.ceil(), margin.floor() if crop.rounds_down else margin.round()).long()
        wanted = torch.arange(size)[:, None] + start
        targets = torch.minimum(torch.maximum(wanted, torch.tensor(0)), new - 1)
        interpolation = self.preprocessing.input_format.interpolation
        return resize_weights(sources, old, targets, new, interpolation), targets == wanted

    def example(self, height: int, width: int) -> tuple[Any, Image]:
        """Return an input for the graph, and the pixels that decoding makes of it."""
        chart = resize(probe_chart(), height, width, "bicubic")
        if self.white_level:
            deep = (chart * (self.white_level / 255)).astype(np.uint16)
            return deep, to_eight_bits(deep, self.white_level)
        if self.background:
            transparent = np.dstack([chart, chart[::-1, :, 0]])
            return transparent, on_background(transparent, self.background)
        return chart, chart

    def to_onnx(self) -> onnx.ModelProto:
        image = torch.from_numpy(self.example(*_CHECKED_SIZES[0])[0])
        model: onnx.ModelProto = _trace(self, {"image": image}, ["images"], ({0: "height", 1: "width"},)).model_proto
        return model


def _by_channel(values: Sequence[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def _to_levels(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.round().clamp(0, 255)


def add_preprocessing(path: Path, transform: EvalTransform, trained: TrainedModel) -> None:
    """Put `transform` before the file's model and the activation after it, and check both against vitkiln's own."""
    model = load_small(path, "--with-preprocessing")
    # Both graphs have torch's names. Older runtimes even refuse two nodes of one name.
    before = onnx.compose.add_prefix(transform.to_onnx(), "preprocessing_", rename_inputs=False, rename_outputs=False)
    graph, inner = model.graph, model.graph.output[0].name
    graph.value_info.append(graph.input.pop())  # `OnnxModel` needs the types of the two ends at which it cuts.
    graph.input.extend(before.graph.input)
    graph.initializer.extend(before.graph.initializer)
    for node in reversed(before.graph.node):
        graph.node.insert(0, node)
    task = build_supervised_task(trained.config)
    if trained.classifies and (activation := task.onnx_activation(trained.num_outputs)):
        graph.node.append(onnx.helper.make_node(activation, [inner], ["probabilities"]))
        graph.value_info.append(graph.output[0])
        graph.output[0].name = "probabilities"
    for output in graph.output:
        output.type.tensor_type.shape.dim[0].dim_value = 1
    model.metadata_props.add(key=INNER_OUTPUT, value=json.dumps(inner))
    onnx.save(model, path, format="protobuf")

    first_part, second_part, whole = start_session(before.SerializeToString()), OnnxModel(path), start_session(path)
    for size in _CHECKED_SIZES:
        given, decoded = transform.example(*size)
        (samples,) = first_part.run(None, {"image": given})
        outputs = second_part(torch.from_numpy(samples))
        expected = task.activate(outputs) if trained.classifies else outputs
        is_same = np.allclose(whole.run(None, {"image": given})[0], expected, rtol=1e-2, atol=1e-2)
        if not (is_same and _levels_from_loader(samples, decoded, transform.preprocessing) <= _MOST_LEVELS):
            raise RunError("This version of onnxruntime preprocesses otherwise than vitkiln. Nothing was written.")
    if transform.white_level:
        level = transform.white_level
        log.warning(f"This file takes uint16 RGB samples, and not uint8. It applies DATA.WHITE_LEVEL {level:g}.")
    elif transform.background:
        colour = list(transform.background)
        log.warning(f"This file takes RGBA pixels, and not RGB. It applies DATA.BACKGROUND {colour}.")


def _levels_from_loader(samples: Any, image: Image, preprocessing: Preprocessing) -> float:
    """Return the mean difference, in levels of 255, between the graph's `samples` and what the loader renders."""
    canvas = Canvas(1, preprocessing.shape, preprocessing.input_format)
    paint_for_evaluation(canvas, 0, image, (image.shape[0], image.shape[1]), preprocessing.crop)
    normalisation = preprocessing.input_format.normalisation
    levels = 255 * (samples.transpose(0, 2, 3, 1) * normalisation.std + normalisation.mean)
    return float(np.abs(levels - canvas.finish().values.numpy()).mean())
