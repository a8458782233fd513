"""`embed`: a model's pooled features for image files, and perhaps its feature maps, as an .npz file."""

import itertools
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from vitkiln.data.build import build_eval_loader
from vitkiln.engine.inference import load_trained
from vitkiln.engine.predictor import Predictor
from vitkiln.models.outputs import EMBEDDING, PATCHES
from vitkiln.utils.distributed import from_all_ranks, gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

from .job import Job
from .outputs import check_replaceable, open_output

_MARK = b"vitkiln embeddings 1"  # The zip's comment, with the format's version.


def run(job: Job) -> None:
    args = job.args
    if not args.paths or not args.to:
        raise RunError("Usage: embed --resume CHECKPOINT FILE_OR_FOLDER... --to FILE.npz")
    check_replaceable(args.to, _is_embeddings, args.overwrite)
    predictor = Predictor(load_trained(job.config, job.device, job.reader), job.device)
    images = predictor.open(args.paths)
    loader = build_eval_loader(predictor.config, images)
    # Every rank takes part in every gathering, even after its own last batch.
    outputs = [EMBEDDING, PATCHES] if args.patches else [EMBEDDING]
    steps = itertools.zip_longest(predictor.run_for(loader, outputs), range(max(from_all_ranks(len(loader)))))
    batches = (batch for own, _ in steps for batch in gather_on_first_rank(own) if batch and rank() == 0)
    if (first := next(batches, None)) is None:
        return

    args.to.parent.mkdir(parents=True, exist_ok=True)
    # The rows come out of order and may not fit in memory. So they are collected in a file, which NumPy then streams.
    with tempfile.TemporaryFile(dir=args.to.parent) as scratch, open_output(args.to) as file:
        fields = [(output, "<f4", values.shape[1:]) for output, values in first[1].items()]
        row = np.dtype([*fields, ("name", f"<U{max(map(len, images.dataset))}")])
        rows = np.memmap(scratch, row, "w+", shape=len(images))
        for ids, of_batch in itertools.chain([first], batches):
            rows["name"][ids] = list(map(images.name, ids))
            for output, values in of_batch.items():
                rows[output][ids] = values.numpy()
        maps: dict[str, Any] = {"patches": rows[PATCHES]} if args.patches else {}
        np.savez(file, embeddings=rows[EMBEDDING], names=rows["name"], **maps)
        if file.readable():
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = _MARK
    shown = " and their feature maps of {} x {} x {}".format(*row[PATCHES].shape) if args.patches else ""
    log.info(f"Wrote {len(images)} embeddings of {row[EMBEDDING].shape[0]} values{shown} to {args.to}")


def _is_embeddings(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.comment == _MARK
    except zipfile.BadZipFile:
        return False
