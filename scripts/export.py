"""`export`: a folder with safetensors weights, or an ONNX file. Each is loaded again and compared before it is kept."""

import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import save_file
from timm.models import save_for_hf
from torch import nn
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, with_values
from vitkiln.data.build import build_eval_crop, build_input_format, eval_size
from vitkiln.data.loading.batch import Samples
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.targets.class_names import readable
from vitkiln.engine.inference import TrainedModel, from_weights, load_trained
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.preprocessing import EXPORTED_KEYS
from vitkiln.models.classes import as_logits
from vitkiln.models.example import example_samples
from vitkiln.models.onnx import ONNX_EXTRA, OnnxModel, named_inputs
from vitkiln.models.units import described_scale, with_units_in_head
from vitkiln.models.weights.read import read_weights
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.user_code import user_code

from .job import Job
from .outputs import check_replaceable

FORMAT_VERSION = 1
_TOLERANCE = 1e-3  # Of the difference between exported and original logits, relative to the largest logit plus one.

Reloaded = Callable[[Samples], torch.Tensor]  # Runs what has been written.


@torch.no_grad()
def run(job: Job) -> None:
    config, to = job.config, job.args.to
    names_onnx_file = to is not None and to.suffix.lower() == ".onnx"
    format = job.args.format or ("onnx" if names_onnx_file else "safetensors")
    if to is None or format not in ("onnx", "safetensors"):
        raise RunError("Usage: export --resume CHECKPOINT --to FOLDER_OR_FILE.onnx [--format safetensors|onnx]")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise RunError(ONNX_EXTRA)
    folder, onnx_name = (to.parent, to.name) if names_onnx_file else (to, "model.onnx")
    if folder.exists() and not folder.is_dir():
        raise RunError(f"--to: {folder} is a file. Name a folder, or a file that ends in .onnx.")
    for name in (onnx_name, f"{onnx_name}.data") if format == "onnx" else ("config.json", "model.safetensors"):
        check_replaceable(folder / name, _is_our_onnx if format == "onnx" else _is_in_our_folder, job.args.overwrite)
    trained = load_trained(config, torch.device("cpu"), job.reader)
    config = trained.config
    if isinstance(trained.model, OnnxModel):
        raise RunError(f"{trained.origin} is an ONNX file. Export from the checkpoint that it was made from.")
    if rank() != 0:
        return
    if not trained.classifies:
        trained.drop_head()

    # The check uses another batch size than the ONNX trace, which shows that the size was not baked in.
    samples = example_samples(config, 3)
    with user_code("the model, on an example batch"):
        expected = as_logits(trained.model(samples), trained.num_outputs or None)

    def gap_of(reloaded: Reloaded) -> float:
        return float((reloaded(samples) - expected).abs().max() / (1 + expected.abs().max()))

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".export") as draft_name:
        draft = Path(draft_name)
        if format == "onnx":
            gap = gap_of(_write_onnx(trained, config, draft / onnx_name))
        else:
            trained.model, trained.notes = with_units_in_head(trained.model, samples)
            gap = _write_safetensors(trained, config, draft, gap_of)
        if not gap <= _TOLERANCE:  # Written so that NaN fails too.
            raise RunError(
                f"The exported model's logits differ by {gap:.2%} from the original's. Nothing was written. An "
                "export holds only tensors: does the model draw random numbers, or depend on other state?"
            )
        for path in sorted(draft.iterdir()):
            log.info(f"Wrote {path.replace(folder / path.name)}")


def _is_in_our_folder(path: Path) -> bool:
    try:
        return "format_version" in json.loads(path.with_name("config.json").read_bytes())["vitkiln"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _is_our_onnx(path: Path) -> bool:
    """`path` may also be the file of weights beside a large model."""
    import onnx

    try:
        model = onnx.load(str(path).removesuffix(".data"), format="protobuf", load_external_data=False)
    except Exception:  # protobuf has its own error for a file that is no model.
        return False
    return any(entry.key == "vitkiln" for entry in model.metadata_props)


def _write_safetensors(
    trained: TrainedModel, config: CfgNode, folder: Path, gap_of: Callable[[Reloaded], float]
) -> float:
    """A folder that timm loads, if timm can rebuild the model. Otherwise the same files, for the code that built it."""
    if hasattr(trained.model, "pretrained_cfg"):
        if not config.MODEL.FACTORY:
            return gap_of(_write_for_timm(trained, config, folder))
        # A factory may have changed timm's model in any way. Only trying shows whether timm can still rebuild it.
        with suppress(Exception):
            if (gap := gap_of(_write_for_timm(trained, config, folder))) <= _TOLERANCE:
                return gap
    return gap_of(_write_state_dict(trained, config, folder))


def _write_for_timm(trained: TrainedModel, config: CfgNode, folder: Path) -> Reloaded:
    described = _description(trained, config)
    described["vitkiln"].pop("factory", None)  # timm can rebuild it without.
    save_for_hf(trained.model, str(folder), described, safe_serialization=True, data_config=_preprocessing(config))
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


def _write_state_dict(trained: TrainedModel, config: CfgNode, folder: Path) -> Reloaded:
    # safetensors refuses tied or strided tensors, so each gets a copy of its own.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in trained.model.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    save_file(tensors, folder / "model.safetensors")
    described = {
        "num_classes": trained.num_outputs,
        "pretrained_cfg": _preprocessing(config),
        **_description(trained, config),
    }
    (folder / "config.json").write_text(json.dumps(described, indent=2))
    config = with_values(config, {"TEST.USE_EMA": False})  # What was written is the EMA already, if that was asked for.
    reloaded = from_weights(config, replace(read_weights(str(folder)), origin="the export")).model
    reloaded.eval()
    return reloaded


class _TensorInputs(nn.Module):
    """ONNX inputs are plain tensors, where a NaFlex model takes a dict."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(inputs[0] if len(inputs) == 1 else dict(zip(self.names, inputs, strict=True)))


def _write_onnx(trained: TrainedModel, config: CfgNode, path: Path) -> Reloaded:
    inputs = named_inputs(example_samples(config, 2))
    for module in trained.model.modules() if config.DATA.NAFLEX.ENABLED else ():
        if hasattr(module, "pos_embed_use_grid_sample"):
            # timm's other way of resampling positions loops over the batch in Python, which fixes the batch size.
            module.pos_embed_use_grid_sample = True  # type: ignore[assignment]
    for module in trained.model.modules():
        if hasattr(module, "attention_bias_cache"):  # TinyViT caches these in eval mode. The trace must not keep them.
            module.train()
            module.eval()
    batch_dimension = {0: torch.export.Dim("batch")}
    try:
        program: Any = torch.onnx.export(
            _TensorInputs(trained.model, list(inputs)).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[objective_for(config).output_name if trained.classifies else "embeddings"],
            dynamic_shapes=(tuple(batch_dimension for _ in inputs),),
            opset_version=20,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise RunError(f"torch cannot export this model to ONNX: {str(error.__cause__ or error)[:300]}") from None
    metadata = {
        "label_names": trained.output_names,
        "preprocessing": _preprocessing(config),
        "vitkiln": _our_entry(config) | described_scale(trained.model),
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


def _description(trained: TrainedModel, config: CfgNode) -> dict[str, Any]:
    if not (names := trained.classes):  # Made-up names would keep MODEL.CLASS_LIST from giving the real ones.
        return {"vitkiln": _our_entry(config) | trained.notes}
    return {
        "label_names": names,
        "label_descriptions": {name: readable(name) for name in names},
        "vitkiln": _our_entry(config) | trained.notes,
    }


def _preprocessing(config: CfgNode) -> dict[str, Any]:
    """The evaluation transform, in the terms of timm's `pretrained_cfg`."""
    input_format, crop = build_input_format(config), build_eval_crop(config)
    return {
        "input_size": (config.DATA.IN_CHANS, eval_size(config), eval_size(config)),
        "interpolation": input_format.interpolation.replace("random", "bilinear"),
        "mean": input_format.normalisation.mean,
        "std": input_format.normalisation.std,
        "crop_pct": crop.pct,
        "crop_mode": crop.mode,
    }


def _our_entry(config: CfgNode) -> dict[str, Any]:
    """What timm's terms cannot say."""
    entry = {"format_version": FORMAT_VERSION, "apply_exif": config.DATA.APPLY_EXIF}
    values = config_values(config) | {"DATA.READ_VERSION": Decoding.from_config(config).version}
    entry |= {name: values[key] for name, key in EXPORTED_KEYS.items() if values[key] != SCHEMA.keys[key].default}
    if config.DATA.NAFLEX.ENABLED:
        entry["naflex"] = {"seq_len": config.DATA.NAFLEX.EVAL_SEQ_LEN, "patch_size": config.DATA.NAFLEX.PATCH_SIZE}
    return entry
