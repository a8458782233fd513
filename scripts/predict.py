"""`predict`: the most likely classes of image files, which are preprocessed as in evaluation."""

import json
import sys
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.store.outputs import EMBEDDING, LOGITS
from vitkiln.engine.audit.uncertain import labelled_images, worth_labelling
from vitkiln.engine.inference.load import load_trained
from vitkiln.engine.predictor import Predictor
from vitkiln.engine.tasks.supervised import Prediction
from vitkiln.models.onnx import ACCEPTED
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import fail_if_unreadable, maker_from_model, open_output
from vitkiln.utils.distributed import gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.tables import to_columns, to_csv

FORMATS = ("table", "csv", "json")


def run(job: Job) -> None:
    args = job.args
    suffix = args.to.suffix[1:].lower() if args.to else ""
    format = args.format or (suffix if suffix in FORMATS else "table")
    if (
        not args.paths
        or any(each is not None and each < 1 for each in (args.top_k, args.uncertain))
        or format not in FORMATS
    ):
        raise RunError("Usage: predict --resume CHECKPOINT FILE_OR_FOLDER... [--top-k 5] [--format table|csv|json]")
    predictor = Predictor(load_trained(job.config, job.device, job.reader, calibrated=True), job.device)
    predictor.trained.require_classifier()
    job.check_flags_suit(predictor.trained)
    maker = maker_from_model(args, predictor.trained)
    with open_output(args.to, maker, args.overwrite) if args.to else nullcontext(sys.stdout.buffer) as file:
        loader = predictor.loader(args.paths)
        results = _predict(predictor, loader, args.top_k, args.uncertain)
        fail_if_unreadable(loader, tolerated=len(loader.dataset) - 1)  # No result at all must not replace one.
        if rank() == 0:
            file.write(_as_text(results, format, predictor).encode(errors="surrogateescape"))
            file.flush()
    if args.to:
        log.info(f"Wrote the predictions for {len(results)} images to {args.to}")
    fail_if_unreadable(loader)


def _predict(predictor: Predictor, loader: EvalLoader, top_k: int | None, uncertain: int | None) -> list[Prediction]:
    """Return the predictions in the order of the images, or the `uncertain` ones. The first rank gets all ranks'."""
    names = [LOGITS, *([ACCEPTED] if predictor.can_decline else []), *([EMBEDDING] if uncertain else [])]
    own: dict[int, tuple[Prediction, Any, Any]] = {}
    for ids, outputs in predictor.outputs(loader, names):
        predictions = predictor.task.predictions(outputs[LOGITS], predictor.classes, top_k)
        doubts = predictor.task.uncertainty(outputs[LOGITS]) if uncertain else None
        for row, (index, prediction) in enumerate(zip(ids, predictions, strict=True)):
            accepted = {ACCEPTED: bool(outputs[ACCEPTED][row])} if ACCEPTED in outputs else {}
            own[index] = (
                {"file": loader.dataset.name(index), **prediction, **accepted},
                None if doubts is None else float(doubts[row]),
                outputs[EMBEDDING][row].numpy() if uncertain else None,
            )
    by_index = {index: result for of_rank in gather_on_first_rank(own) for index, result in of_rank.items()}
    ids = sorted(by_index)
    if uncertain and ids and rank() == 0:
        _, scores, embeddings = zip(*map(by_index.__getitem__, ids), strict=True)
        doubts, known = None if None in scores else torch.tensor(scores), labelled_images(predictor.trained)
        ids = worth_labelling(loader.dataset, ids, doubts, torch.from_numpy(np.stack(embeddings)), known, uncertain)
        log.info(f"Listing {len(ids)} of the {len(by_index)} images, without copies")
    return [by_index[index][0] for index in ids]


def _as_text(predictions: list[Prediction], format: str, predictor: Predictor) -> str:
    if format == "json":
        return json.dumps(predictions, indent=1) + "\n"
    header, rows = predictor.task.prediction_table(predictions, predictor.classes)
    if predictor.can_decline:
        accepted = {each["file"]: str(each[ACCEPTED]).lower() for each in predictions}
        header, rows = [*header, ACCEPTED], [[*row, accepted[row[0]]] for row in rows]
    return to_csv(header, rows) if format == "csv" else to_columns(header, rows)
