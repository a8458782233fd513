"""`export`: a folder with safetensors weights, or an ONNX file. Each is loaded again and compared before it is kept."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.export.description import Reloaded, list_buckets
from vitkiln.engine.export.folder import FILES, TOLERANCE, write_folder
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.models.classes import as_logits
from vitkiln.models.onnx import ONNX_EXTRA, OnnxModel
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import maker_from_model
from vitkiln.utils.distributed import rank, world_size
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.run_files import write_result
from vitkiln.utils.user_code import user_code


@torch.no_grad()
def run(job: Job) -> None:
    to = job.args.to
    names_onnx_file = to is not None and to.suffix.lower() == ".onnx"
    needs_onnx = job.args.int8 or job.args.with_preprocessing
    format = job.args.format or ("onnx" if names_onnx_file or needs_onnx else "safetensors")
    if to is None or format not in ("onnx", "safetensors"):
        raise RunError("Usage: export --resume CHECKPOINT --to FOLDER_OR_FILE.onnx [--format safetensors|onnx]")
    if needs_onnx and format != "onnx":
        raise RunError("--int8 and --with-preprocessing are for ONNX. Leave out --format, or give --format onnx")
    if job.args.int8 and world_size() > 1:
        raise RunError("Run export --int8 in one process, without torchrun.")
    if format == "onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise RunError(ONNX_EXTRA)
    folder, onnx_name = (to.parent, to.name) if names_onnx_file else (to, "model.onnx")
    if folder.exists() and not folder.is_dir():
        raise RunError(f"--to: {folder} is a file. Name a folder, or a file that ends in .onnx.")
    trained = load_trained(job.config, torch.device("cpu"), job.reader, calibrated=True)
    if isinstance(trained.model, OnnxModel):
        raise RunError(f"{trained.origin} is an ONNX file. Export from the checkpoint that it was made from.")
    if not trained.classifies:
        trained.drop_head()
    trained.fold_temperature()
    if format != "onnx" and trained.calibration and trained.calibration.gate:
        log.warning("A folder gets the calibrated outputs, but cannot decline an image. An ONNX file can.")
    names = (onnx_name, f"{onnx_name}.data") if format == "onnx" else FILES
    with write_result(folder, names, maker_from_model(job.args, trained), job.args.overwrite) as drafts:
        if rank() == 0 and format == "onnx":
            _write_onnx(trained, drafts / onnx_name, job.args.int8, job.args.with_preprocessing)
        elif rank() == 0:
            _check_gap(write_folder(trained, drafts, _comparison_with(trained)))
    for path in (folder / name for name in names):
        if path.exists():
            log.info(f"Wrote {path}")


def _write_onnx(trained: TrainedModel, path: Path, quantises: bool, with_preprocessing: bool) -> None:
    from vitkiln.engine.export.int8 import Int8Export  # These two need the extra.
    from vitkiln.engine.export.onnx import EvalTransform, add_preprocessing, write_onnx

    # Both may refuse, which they should do before the slow trace.
    preprocessing = trained.spec.preprocessing
    transform = EvalTransform(preprocessing, Decoding.from_config(trained.config)) if with_preprocessing else None
    int8 = Int8Export(trained) if quantises else None
    if len(preprocessing.shapes) > 1:
        log.info(f"Resize each image to the nearest of {list_buckets(preprocessing)}, as vitkiln.engine.load does.")
    gap_of = _comparison_with(trained)
    _check_gap(gap_of(write_onnx(trained, path)))
    if int8:
        int8.quantise(path)
    if transform:
        add_preprocessing(path, transform, trained)


def _comparison_with(trained: TrainedModel) -> Callable[[Reloaded], float]:
    """Return a function that gives the relative gap between an export's outputs and those that the model has now."""
    # The batch size is not that of the ONNX trace, which shows that the size was not baked in.
    examples = [trained.spec.example(3, shape) for shape in trained.spec.preprocessing.shapes]
    with user_code("the model, on an example batch"):
        expected = torch.cat([as_logits(trained.model(samples), trained.num_outputs or None) for samples in examples])

    def gap_of(reloaded: Reloaded) -> float:
        outputs = torch.cat([reloaded(samples) for samples in examples])
        return float((outputs - expected).abs().max() / (1 + expected.abs().max()))

    return gap_of


def _check_gap(gap: float) -> None:
    if not gap <= TOLERANCE:  # Written so that NaN fails too.
        raise RunError(
            f"The exported model's logits differ by {gap:.2%} from the original's. Nothing was written. An "
            "export holds only tensors: does the model draw random numbers, or depend on other state?"
        )
