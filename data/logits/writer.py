"""Creating a logit store and appending to its epochs. Several jobs may write to one store."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from yacs.config import CfgNode

from vitkiln.utils.errors import DataError
from vitkiln.utils.files import atomic_write, file_lock, naming, try_lock

from ..augment.recipe import build_recipe, config_framing
from ..datasets.checksums import identity_of_split
from ..datasets.images import Images
from .manifest import MANIFEST, Manifest, describe_content, read_manifest, refuse_tinyvit, store_differences, target_of
from .probes import take_probes
from .records import Records, record_checks
from .store import LogitStore

_SYNC_SECONDS = 30
_RECORDS_A_READ = 1 << 16


def create_store(dataset: Images, config: CfgNode, teacher: dict[str, Any], embedding_width: int = 0) -> None:
    """Writes the manifest, or makes sure that the one there has this teacher, target and K."""
    folder, target = Path(config.DISTILL.TEACHER_LOGITS_PATH), target_of(config)
    topk = min(config.DISTILL.LOGITS_TOPK, len(dataset.classes)) if target == "logits" else 0
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / MANIFEST).exists():
        refuse_tinyvit(folder)
    with file_lock(folder / ".lock"):
        if not (folder / MANIFEST).exists():
            if any(folder.glob("epoch_*.logits*")):
                raise DataError(f"{folder} holds epochs but no {MANIFEST}. Restore it, or save into another folder.")
            recipe = build_recipe(config)
            manifest = Manifest(
                teacher=teacher,
                topk=topk,
                content=describe_content(config, recipe, dataset),
                fingerprint=dataset.fingerprint,
                framing=asdict(config_framing(config)),
                classes=[] if embedding_width else dataset.classes,
                target=target,
                width=embedding_width,
                unlabelled=not dataset.labelled,
                probes=take_probes(dataset, recipe),
            )
            with atomic_write(folder / MANIFEST) as file:
                file.write(manifest.to_json())
    stored = read_manifest(folder)
    changes = teacher_changes(stored, teacher)
    changes += store_differences(
        {"DISTILL.TARGET": stored.target, "DISTILL.LOGITS_TOPK": stored.topk},
        {"DISTILL.TARGET": target, "DISTILL.LOGITS_TOPK": topk},
    )
    if changes:
        raise DataError(f"{folder} was begun differently ({'; '.join(changes)}). Save into another folder.")


def teacher_changes(stored: Manifest, teacher: dict[str, Any]) -> list[str]:
    """How `teacher` differs from the store's. Its name alone may differ."""
    return [
        f"the teacher's {change}"
        for change in store_differences(stored.teacher, teacher | {"name": stored.teacher["name"]})
    ]


def note_accuracy(folder: Path, accuracy: dict[str, float], val_set: Images) -> None:
    scored: dict[str, Any] = {"of": identity_of_split(val_set)}
    with file_lock(folder / ".lock"), atomic_write(folder / MANIFEST) as file:
        file.write(replace(read_manifest(folder), teacher_accuracy=accuracy | scored).to_json())


class EpochWriter:
    """Appends records in order of position. To resume, it only needs to find the file's last good record."""

    def __init__(self, store: LogitStore, epoch: int, file: BinaryIO) -> None:
        self._file, self._synced = file, time.monotonic()
        self.position = 0
        size = store.record.itemsize
        # Keep the records up to the first bad one: a kill can leave half a record, and a power cut can leave zeros.
        while data := file.read(_RECORDS_A_READ * size):
            records = np.frombuffer(data, store.record, len(data) // size)
            good = record_checks(records, epoch, self.position + np.arange(len(records))) == records["check"]
            self.position += int(np.append(good, False).argmin())
            if not good.all():
                break
        self.position -= (
            self.position % 2
        )  # Resume at the start of a pair, since both of its views are rendered together.
        file.truncate(self.position * size)
        file.seek(0, os.SEEK_END)

    def append(self, records: Records) -> None:
        self._file.write(records.tobytes())
        self._file.flush()
        self.position += len(records)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o666)


@contextmanager
def write_epoch(store: LogitStore, epoch: int) -> Iterator[EpochWriter | None]:
    """None if the epoch is complete or another job has it. The file gets its final name only when it is whole."""
    final = store.path(epoch)
    partial = final.with_name(final.name + ".partial")
    if final.exists():
        yield None
        return
    with naming(partial), open(partial, "r+b", opener=_open_or_create) as file:
        if not try_lock(file):
            yield None
            return
        if final.exists():  # Another job finished it a moment ago, and opening has just made a new, empty file.
            partial.unlink(missing_ok=True)
            yield None
            return
        writer = EpochWriter(store, epoch, file)
        yield writer
        if writer.position == store.epoch_length:
            os.fsync(file.fileno())
            partial.rename(final)
