"""`export`: a folder with safetensors weights, or an ONNX file. Each is loaded again and compared before it is kept."""

from importlib.util import find_spec
from pathlib import Path

import torch

from vitkiln.data.build import eval_shapes
from vitkiln.data.shapes import frame_size
from vitkiln.engine.export.description import Reloaded
from vitkiln.engine.export.folder import FILES, TOLERANCE, write_folder
from vitkiln.engine.export.int8 import Int8Export
from vitkiln.engine.export.onnx import add_preprocessing, check_can_preprocess, write_onnx
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.models.classes import as_logits
from vitkiln.models.example import example_samples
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
    trained = load_trained(job.config, torch.device("cpu"), job.reader)
    if isinstance(trained.model, OnnxModel):
        raise RunError(f"{trained.origin} is an ONNX file. Export from the checkpoint that it was made from.")
    names = (onnx_name, f"{onnx_name}.data") if format == "onnx" else FILES
    with write_result(folder, names, maker_from_model(job.args, trained), job.args.overwrite) as drafts:
        if rank() == 0:
            _write(
                trained, drafts / onnx_name if format == "onnx" else drafts, job.args.int8, job.args.with_preprocessing
            )
    for path in (folder / name for name in names):
        if path.exists():
            log.info(f"Wrote {path}")


def _write(trained: TrainedModel, draft: Path, quantises: bool, with_preprocessing: bool) -> None:
    """`draft` is an empty folder, or the name of an ONNX file."""
    config = trained.config
    if not trained.classifies:
        trained.drop_head()
    if with_preprocessing:
        check_can_preprocess(config)
    int8 = Int8Export(trained) if quantises else None

    # The check uses another batch size than the ONNX trace, which shows that the size was not baked in.
    examples = [example_samples(config, 3, shape) for shape in eval_shapes(config)]
    with user_code("the model, on an example batch"):
        expected = torch.cat([as_logits(trained.model(samples), trained.num_outputs or None) for samples in examples])
    if len(examples) > 1 and not draft.is_dir():  # A folder's writer says what suits its library.
        shapes = ", ".join("{}x{}".format(*frame_size(shape, 1)) for shape in eval_shapes(config))
        log.info(f"Resize each image to the nearest of {shapes} (height x width), as vitkiln.engine.load does.")

    def gap_of(reloaded: Reloaded) -> float:
        return float((torch.cat(list(map(reloaded, examples))) - expected).abs().max() / (1 + expected.abs().max()))

    gap = write_folder(trained, draft, examples[0], gap_of) if draft.is_dir() else gap_of(write_onnx(trained, draft))
    if not gap <= TOLERANCE:  # Written so that NaN fails too.
        raise RunError(
            f"The exported model's logits differ by {gap:.2%} from the original's. Nothing was written. An "
            "export holds only tensors: does the model draw random numbers, or depend on other state?"
        )
    if int8:
        int8.quantise(draft)
    if with_preprocessing:
        add_preprocessing(draft, trained)
