"""`predict`: the most likely classes of image files, which are preprocessed as in evaluation."""

import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitkiln.data.build import build_eval_loader
from vitkiln.data.datasets.image_files import ImageFiles
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine.evaluate import describe_batch
from vitkiln.engine.inference import check_finite_outputs, load_trained
from vitkiln.engine.objectives.base import RANKED_COLUMNS
from vitkiln.engine.objectives.build import objective_for
from vitkiln.engine.precision import build_precision
from vitkiln.models.classes import as_logits
from vitkiln.utils.distributed import gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import progress
from vitkiln.utils.tables import to_columns, to_csv
from vitkiln.utils.user_code import user_code

from .job import Job
from .outputs import check_replaceable, open_output

FORMATS = ("table", "csv", "json")


def run(job: Job) -> None:
    args = job.args
    suffix = args.to.suffix[1:].lower() if args.to else ""
    format = args.format or (suffix if suffix in FORMATS else "table")
    if args.to:
        check_replaceable(args.to, _is_predictions, args.overwrite)
    if not args.paths or (args.top_k is not None and args.top_k < 1) or format not in FORMATS:
        raise RunError("Usage: predict --resume CHECKPOINT FILE_OR_FOLDER... [--top-k 5] [--format table|csv|json]")
    by_rank = gather_on_first_rank(_predict(job))
    if rank() != 0:
        return
    by_index = {index: result for results in by_rank for index, result in results.items()}
    encoded = _formatted([by_index[index] for index in sorted(by_index)], format, job.config).encode(
        errors="surrogateescape"
    )
    if args.to:
        with open_output(args.to) as file:
            file.write(encoded)
    else:
        sys.stdout.buffer.write(encoded)


@torch.no_grad()
def _predict(job: Job) -> dict[int, dict[str, Any]]:
    """The results of this rank's images, by their index."""
    precision = build_precision(job.config, job.device)
    trained = load_trained(job.config, job.device, job.reader)
    trained.require_classifier()
    images = ImageFiles(job.args.paths, Decoding.from_config(job.config))
    objective, classes, results = objective_for(job.config), trained.output_names, {}
    for batch in progress(build_eval_loader(job.config, images), "predict"):
        with user_code(partial(describe_batch, "predict", batch, images)), precision.autocast():
            logits = as_logits(trained.model(batch.samples), len(classes))
        check_finite_outputs(logits, batch, images)
        predictions = objective.predictions(objective.activate(logits), classes, job.config, job.args.top_k)
        for index, prediction in zip(batch.ids.tolist(), predictions, strict=True):
            results[index] = {"file": images.name(index), **prediction}
    return results


def _formatted(results: list[dict[str, Any]], format: str, config: Any) -> str:
    if format == "json":
        return json.dumps(results, indent=1) + "\n"
    return (to_csv if format == "csv" else to_columns)(*objective_for(config).table(results, []))


def _is_predictions(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(1 << 14).decode("ascii", "replace")
    is_json = re.match(r'\[\n \{\n  "file": ".*",\n  "top": \[', start)
    return bool(is_json) or re.split(r",| +", start.partition("\n")[0]) == RANKED_COLUMNS
