"""An exported ONNX file as a module, so that it predicts and is scored like any other model."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitkiln.utils.errors import ModelError

ONNX_EXTRA = "ONNX needs an extra. In vitkiln's folder, run: pip install '.[onnx]'"

# In the metadata of a file with preprocessing: the name of the model's own output, before the activation.
INNER_OUTPUT = "vitkiln_inner_output"
ACCEPTED = "accepted"  # The second output of a calibrated model.


def start_session(model: Path | bytes) -> Any:
    """Return an onnxruntime session on the CPU."""
    try:
        import onnxruntime
    except ImportError:
        raise ModelError(ONNX_EXTRA) from None
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()  # It would otherwise ignore a container's share of cores.
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime has a class of its own for each cause.
        raise ModelError(f"Cannot read {model if isinstance(model, Path) else 'the ONNX model'}: {error}") from None


class OnnxModel(nn.Module):
    """It runs on the CPU, in the file's own precision. Of a file with preprocessing, it runs only the model."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.session = start_session(path)
        self._entries = self.session.get_modelmeta().custom_metadata_map
        if INNER_OUTPUT in self._entries:
            self.session = start_session(_without_preprocessing(path, json.loads(self._entries[INNER_OUTPUT])))

    def metadata(self) -> dict[str, Any]:
        """Return what `export` recorded. It is empty for another program's file."""
        names = ("label_names", "preprocessing", "vitkiln") if "vitkiln" in self._entries else ()
        return {name: json.loads(self._entries[name]) for name in names}

    @property
    def declines(self) -> bool:
        return bool(self.session.get_outputs()[-1].name == ACCEPTED)

    def all_outputs(self, samples: Any) -> list[torch.Tensor]:
        device = next(iter(named_inputs(samples).values())).device
        return [torch.from_numpy(output).to(device) for output in self.session.run(None, as_feed(samples))]

    def forward(self, samples: Any) -> torch.Tensor:
        return self.all_outputs(samples)[0]


def _without_preprocessing(path: Path, output: str) -> bytes:
    try:
        import onnx
    except ImportError:
        raise ModelError(ONNX_EXTRA) from None
    whole = onnx.load(path, format="protobuf", load_external_data=False)
    inner = onnx.utils.Extractor(whole).extract_model(
        ["images"], [output, *(each.name for each in whole.graph.output[1:])]
    )
    for each in inner.graph.output:
        each.type.tensor_type.shape.dim[0].dim_param = "batch"
    return bytes(inner.SerializeToString())


def named_inputs(samples: Any) -> dict[str, torch.Tensor]:
    return samples if isinstance(samples, dict) else {"images": samples}


def as_feed(samples: Any) -> dict[str, Any]:
    """Return a batch's samples as the arrays that an exported file takes."""
    inputs = {name: each.float() if each.is_floating_point() else each for name, each in named_inputs(samples).items()}
    return {name: each.cpu().contiguous().numpy() for name, each in inputs.items()}
