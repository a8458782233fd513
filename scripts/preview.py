"""`preview`: a PNG sheet of real training batches."""

import itertools

from vitkiln.config import with_values
from vitkiln.data.build import build_train_loader
from vitkiln.data.loading.preview import draw_sheet
from vitkiln.data.resolve import open_for_training
from vitkiln.data.store.store import open_store
from vitkiln.engine.tasks.reports import write_picture
from vitkiln.scripts.job import Job
from vitkiln.utils.distributed import rank
from vitkiln.utils.errors import RunError
from vitkiln.utils.log import log
from vitkiln.utils.metrics import EventFile
from vitkiln.utils.storage.places import local_path

BATCHES = 4


def run(job: Job) -> None:
    # A few batches are not worth decoding every image.
    config = with_values(job.config, {"DATA.DECODED_CACHE": 0})
    config, dataset, *_ = open_for_training(config, previous=job.previous_run())
    assert dataset is not None
    store = open_store(dataset, config)
    loader = build_train_loader(config, store.dataset if store else dataset, store=store)
    loader.sampler.set_epoch(job.config.TRAIN.START_EPOCH)
    batches = list(itertools.islice(loader, BATCHES))
    if not batches:
        raise RunError(f"The {len(dataset)} training images do not fill one batch. Lower --batch-size.")
    if rank() == 0:
        path = local_path(job.config.OUTPUT) / "preview.png"
        write_picture(path, draw_sheet(batches, loader))
        EventFile(path.parent).add_image("train/first_batch", 0, draw_sheet(batches[:1], loader))
        log.info(f"Wrote {path}")
