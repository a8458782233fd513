"""An export as an ONNX file."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitkiln.data.build import eval_shapes
from vitkiln.models.exact_positions import make_positions_traceable
from vitkiln.models.example import example_samples
from vitkiln.models.onnx import OnnxModel, named_inputs
from vitkiln.models.units import described_scale
from vitkiln.utils.errors import RunError

from ..inference import TrainedModel
from ..objectives.build import objective_for
from .description import Reloaded, describe_preprocessing, our_entry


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
