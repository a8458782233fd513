"""`predict`: the most likely classes of image files, which are preprocessed as in evaluation."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from vitkiln.data.build import build_eval_loader
from vitkiln.engine.inference import load_trained
from vitkiln.engine.objectives.base import RANKED_COLUMNS
from vitkiln.engine.predictor import Predictor
from vitkiln.models.outputs import LOGITS
from vitkiln.utils.distributed import gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.tables import to_columns, to_csv

from .job import Job
from .outputs import check_replaceable, is_remembered, open_output, remember

FORMATS = ("table", "csv", "json")


def run(job: Job) -> None:
    args = job.args
    suffix = args.to.suffix[1:].lower() if args.to else ""
    format = args.format or (suffix if suffix in FORMATS else "table")
    if args.to:
        check_replaceable(args.to, _is_predictions, args.overwrite)
    if not args.paths or (args.top_k is not None and args.top_k < 1) or format not in FORMATS:
        raise RunError("Usage: predict --resume CHECKPOINT FILE_OR_FOLDER... [--top-k 5] [--format table|csv|json]")
    predictor = Predictor(load_trained(job.config, job.device, job.reader), job.device)
    by_rank = gather_on_first_rank(_predict(predictor, args.paths, args.top_k))
    if rank() != 0:
        return
    by_index = {index: result for results in by_rank for index, result in results.items()}
    results = [by_index[index] for index in sorted(by_index)]
    if format == "json":
        text = json.dumps(results, indent=1) + "\n"
    else:
        text = (to_csv if format == "csv" else to_columns)(*predictor.objective.table(results, predictor.classes))
    encoded = text.encode(errors="surrogateescape")
    if args.to:
        with open_output(args.to) as file:
            file.write(encoded)
        remember(encoded)
        log.info(f"Wrote the predictions for {len(results)} images to {args.to}")
    else:
        sys.stdout.buffer.write(encoded)


def _predict(predictor: Predictor, paths: list[str], top_k: int | None) -> dict[int, dict[str, Any]]:
    """The results of this rank's images, by their index."""
    predictor.trained.require_classifier()
    images = predictor.open(paths)
    results: dict[int, dict[str, Any]] = {}
    for ids, values in predictor.run(build_eval_loader(predictor.config, images), LOGITS):
        predictions = predictor.objective.predictions(values, predictor.classes, predictor.config, top_k)
        results |= {index: {"file": images.name(index), **each} for index, each in zip(ids, predictions, strict=True)}
    return results


def _is_predictions(path: Path) -> bool:
    with open(path, "rb") as file:
        start = file.read(1 << 14).decode("ascii", "replace")
    is_json = re.match(r'\[\n \{\n  "file": ".*",\n  "top": \[', start)
    return bool(is_json) or re.split(r",| +", start.partition("\n")[0]) == RANKED_COLUMNS or is_remembered(path)
