"""Upgrading a logit store that has no list of its images."""

import numpy as np

from vitkiln.data.store.segments import segment_path
from vitkiln.data.store.store import LogitStore, can_be_listed
from vitkiln.data.store.stored_images import list_path, read_ids
from vitkiln.utils.arrays import write_array
from vitkiln.utils.errors import DataError
from vitkiln.utils.files import file_lock
from vitkiln.utils.log import log
from vitkiln.utils.storage.client import PART_BYTES
from vitkiln.utils.storage.places import storage_of


def list_images(store: LogitStore) -> None:
    """Write the list of images that a store lacks, so that it can grow. Its other files stay as they are."""
    if store.lists_images or not can_be_listed(dataset := store.dataset, store.recipe):
        return
    store.use_match(None)
    images, order = read_ids(dataset), store.order()
    for epoch in store.epochs[: 4 * order.repeats - 3]:  # With repeats, an epoch shows only some of the images.
        ids = order.views(epoch).ids
        path, record = str(segment_path(store.folder, epoch, 0)), store.formats[store.manifest.outputs[0]].dtype
        chunks = np.array_split(np.arange(len(ids)), 1 + len(ids) * record.itemsize // PART_BYTES)
        checks = np.concatenate(
            [storage_of(path).read_rows(path, record, rows)["image_check"].copy() for rows in chunks]
        )
        changed = ids[checks != images["checksum"][ids] & 0xFFFF]
        if len(changed):
            raise DataError(
                f"{store.folder} has no list of its images, and cannot be given one: {dataset.name(changed[0])} is "
                "not the image that the teacher saw. Restore it, or save another store."
            )
    with file_lock(store.folder / ".lock"):
        write_array(list_path(store.folder, 0), images)
    store.lists_images = True
    log.info(f"Listed the images of {store.folder}, so that it can grow with the data")
