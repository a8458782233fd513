"""`embed`: a model's pooled features for image files, and perhaps its feature maps, as an .npz file."""

import itertools
import os
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from vitkiln.data.loading.loader import EvalLoader
from vitkiln.data.store.outputs import EMBEDDING, PATCHES
from vitkiln.engine.inference.load import load_trained
from vitkiln.engine.predictor import Predictor
from vitkiln.scripts.job import Job
from vitkiln.scripts.outputs import fail_if_unreadable, maker_from_model, open_output
from vitkiln.utils.distributed import from_all_ranks, gather_on_first_rank, rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log

_VERSION = b"vitkiln embeddings 1"  # The zip's comment.
_ARRAYS = {EMBEDDING: "embeddings", "name": "names", PATCHES: "patches"}


def run(job: Job) -> None:
    args = job.args
    if not args.paths or not args.to:
        raise RunError("Usage: embed --resume CHECKPOINT FILE_OR_FOLDER... --to FILE.npz")
    predictor = Predictor(load_trained(job.config, job.device, job.reader), job.device)
    job.check_flags_suit(predictor.trained)
    outputs = [EMBEDDING, PATCHES] if args.patches else [EMBEDDING]
    with open_output(args.to, maker_from_model(args, predictor.trained), args.overwrite) as file:
        loader = predictor.loader(args.paths)
        # The rows come out of order and may not fit in memory, so they are collected in a file. It is not written
        # through a memory map, because a full disk would then kill the process.
        with tempfile.TemporaryFile(dir=os.path.dirname(file.name) if os.path.isfile(file.name) else None) as scratch:
            for batch in _batches(predictor, loader, outputs):
                scratch.write(batch.tobytes())
            fail_if_unreadable(loader, tolerated=len(loader.dataset) - 1)  # No result at all must not replace one.
            if rank() == 0:
                rows = np.memmap(scratch, batch.dtype, "r")
                _write_arrays(file, rows, [*outputs, "name"])
    if rank() == 0:
        shown = " and their feature maps of {} x {} x {}".format(*rows.dtype[PATCHES].shape) if args.patches else ""
        log.info(f"Wrote {len(rows)} embeddings of {rows.dtype[EMBEDDING].shape[0]} values{shown} to {args.to}")
    fail_if_unreadable(loader)


def _batches(predictor: Predictor, loader: EvalLoader, outputs: list[str]) -> Iterator[NDArray[Any]]:
    """Yield the batches of all ranks on the first, with a record for each image."""
    images = loader.dataset
    longest_name = max(len(images.name(index)) for index in range(len(images)))
    own = predictor.outputs(loader, outputs)
    # Every rank takes part in every gathering, even after its own last batch.
    for batch_or_none, _ in itertools.zip_longest(own, range(max(from_all_ranks(len(loader))))):
        gathered = gather_on_first_rank(batch_or_none)
        for ids, values in filter(None, gathered if rank() == 0 else ()):
            fields = [(output, "<f4", values[output].shape[1:]) for output in outputs]
            batch = np.zeros(len(ids), [("id", "<i8"), ("name", f"<U{longest_name}"), *fields])
            batch["id"], batch["name"] = ids, list(map(images.name, ids))
            for output in outputs:
                batch[output] = values[output].numpy()
            yield batch


def _write_arrays(file: BinaryIO, rows: NDArray[Any], fields: list[str]) -> None:
    """Write the arrays as `np.savez` does, but a row at a time, in the order of the images."""
    order = rows["id"].argsort().tolist()
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = _VERSION
        for field in fields:
            column = np.asarray(rows[field])
            with archive.open(f"{_ARRAYS[field]}.npy", "w", force_zip64=True) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": column.shape}
                np.lib.format.write_array_header_1_0(member, header)
                for row in order:
                    member.write(column[row : row + 1].tobytes())
