"""An exported ONNX file as a module, so that it predicts and is scored like any other model."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitkiln.utils.errors import ModelError

ONNX_EXTRA = "ONNX needs an extra. In vitkiln's folder, run: pip install '.[onnx]'"


class OnnxModel(nn.Module):
    """It runs on the CPU, in the file's own precision."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            import onnxruntime
        except ImportError:
            raise ModelError(ONNX_EXTRA) from None
        try:
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime has a class of its own for each cause.
            raise ModelError(f"Cannot read {path}: {error}") from None

    def metadata(self) -> dict[str, Any]:
        """What `export` recorded. Empty for another program's file."""
        entries = self.session.get_modelmeta().custom_metadata_map
        return {name: json.loads(text) for name, text in entries.items()} if "vitkiln" in entries else {}

    def forward(self, samples: Any) -> torch.Tensor:
        inputs = named_inputs(samples)
        feed = {name: (value.float() if value.is_floating_point() else value) for name, value in inputs.items()}
        outputs = self.session.run(None, {name: value.cpu().numpy() for name, value in feed.items()})
        return torch.from_numpy(outputs[0]).to(next(iter(inputs.values())).device)


def named_inputs(samples: Any) -> dict[str, torch.Tensor]:
    return samples if isinstance(samples, dict) else {"images": samples}
