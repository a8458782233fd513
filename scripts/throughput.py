"""`throughput`, or `--throughput`: how fast and how large models are. It needs no data, and no published weights."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, is_set, with_values
from vitkiln.data.shapes import Patches
from vitkiln.engine.checkpoint.preprocessing import use_backbone_preprocessing
from vitkiln.engine.checkpoint.stored_config import config_from_weights
from vitkiln.engine.device import Precision, build_precision, hardware_of, use_channels_last
from vitkiln.engine.inference.load import load_trained
from vitkiln.models.build import create_model
from vitkiln.models.compiling import CompiledBlocks, compiles
from vitkiln.models.onnx import OnnxModel, named_inputs
from vitkiln.models.spec import ModelSpec
from vitkiln.models.weights.names import as_timm_if_wrapped
from vitkiln.scripts.job import Job
from vitkiln.utils.config.files import read_flags
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import ModelError, RunError, code_not_given
from vitkiln.utils.log import log, muted
from vitkiln.utils.tables import to_columns
from vitkiln.utils.user_code import user_code

WARMUP_SECONDS, MEASURE_SECONDS = 0.5, 1.5


class _Subject(NamedTuple):
    model: Callable[[Any], Any]
    example: Callable[[int], Any]  # Returns a batch of that size.
    input: str
    parameters: str
    bytes: int
    precision: Precision


@torch.no_grad()
def run(job: Job) -> None:
    if not (job.args.paths or job.args.cfg or job.args.resume or job.config.MODEL.TRANSFORMERS.NAME):
        raise RunError("Usage: throughput MODEL..., each a name in timm, transformers:NAME, a run or an ONNX file")
    size, rows, overrides = job.config.DATA.BATCH_SIZE, [], read_flags(job.args, SCHEMA)
    if job.args.paths and not is_set(job.config, "DATA.BATCH_SIZE"):
        size = 32
    own = [job.args.resume or job.config.MODEL.NAME] if job.args.cfg or job.args.resume or not job.args.paths else []
    for place, name in enumerate([*own, *job.args.paths]):
        if name.lower().endswith(".onnx"):
            subject = _from_onnx(Path(name).expanduser(), job)
        elif place < len(own):
            subject = _from_config(job.config, job)
        else:
            config, withheld = config_from_weights(name, overrides, job.reader)
            if factory := withheld.get("MODEL.FACTORY"):
                raise code_not_given(name, {"MODEL.FACTORY": factory})
            subject = _from_config(config, job)
        times = [_milliseconds_an_image(subject, count) for count in dict.fromkeys((1, size))]
        rows.append(
            [
                name,
                subject.input,
                subject.parameters,
                f"{subject.bytes / 1e6:.1f}",
                f"{times[0]:.2f}",
                f"{times[-1]:.2f}",
                f"{1000 / times[-1]:.1f}",
            ]
        )
    if rank() == 0:
        log.info(f"On {hardware_of(job.device)}, without decoding or preprocessing:")
        header = ["model", "input", "parameters", "MB", "ms alone", f"ms an image in {size}", "images/s"]
        print(to_columns(header, rows), end="")


def _from_config(config: CfgNode, job: Job) -> _Subject:
    config = as_timm_if_wrapped(config)
    precision, source = build_precision(config, job.device), config.MODEL.RESUME
    with muted():
        if source and source != ModelSpec.from_config(config).published_weights:
            trained = load_trained(config, job.device, job.reader)
            model, spec = trained.model, trained.spec
        else:  # Random weights take as long as trained ones.
            config = use_backbone_preprocessing(with_values(config, {"MODEL.PRETRAINED": ""}), job.reader)
            spec = ModelSpec.from_config(config).for_inference().without_weights()
            model = create_model(spec, list(map(str, range(spec.num_outputs)))).to(job.device).eval()
    use_channels_last(model)
    if compiles(config.COMPILE, model, job.device):
        CompiledBlocks(model).install()

    def example(count: int) -> Any:  # As the loader lays it out.
        samples = spec.example(count, spec.preprocessing.shapes[len(spec.preprocessing.shapes) // 2], job.device)
        return samples if isinstance(samples, dict) else samples.contiguous(memory_format=torch.channels_last)

    shape, parameters = spec.preprocessing.shape, list(model.parameters())
    shown = f"{shape.seq_len} patches" if isinstance(shape, Patches) else f"{spec.preprocessing.size} pixels"
    count = f"{sum(map(torch.numel, parameters)):,}"
    return _Subject(model, example, shown, count, sum(each.nbytes for each in parameters), precision)


def _from_onnx(path: Path, job: Job) -> _Subject:
    """Take any program's file. It runs in onnxruntime, on the CPU."""
    model, cpu = OnnxModel(path), Precision(torch.device("cpu"))
    size = sum(file.stat().st_size for file in (path, path.with_name(f"{path.name}.data")) if file.exists())
    if model.metadata():
        ours = _from_config(config_from_weights(str(path), [], job.reader)[0], replace(job, device=cpu.device))
        return ours._replace(parameters="", bytes=size)
    inputs = model.session.get_inputs()
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].type != "tensor(float)":
        raise ModelError(f"{path} does not take one batch of float32 images, so vitkiln cannot make up its input.")
    batch, *sides = inputs[0].shape
    sides = [
        side if isinstance(side, int) else usual
        for side, usual in zip(sides, (3, *[job.config.DATA.IMG_SIZE] * 2), strict=True)
    ]

    def example(count: int) -> dict[str, torch.Tensor]:
        return {inputs[0].name: torch.randn(batch if isinstance(batch, int) else count, *sides)}

    return _Subject(model, example, " x ".join(map(str, sides)), "", size, cpu)


def _milliseconds_an_image(subject: _Subject, count: int) -> float:
    samples = subject.example(count)
    for seconds in (WARMUP_SECONDS, MEASURE_SECONDS):
        passes, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            with user_code("the model"), subject.precision.autocast():
                subject.model(samples)
            torch.get_device_module(subject.precision.device).synchronize()
            passes += 1
        elapsed = time.perf_counter() - start
    return 1000 * elapsed / passes / len(next(iter(named_inputs(samples).values())))
