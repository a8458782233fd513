"""Works out the split of a run, a store or a loader state that recorded none, by the rules of its release.

Those rules had a version. Version 1 held out by position and skipped AVIF files; 2 and 3 held out by name.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_from_settings, config_values, saved_values, with_values
from vitkiln.data.migrations.readings import LATEST, READINGS
from vitkiln.data.sources.entries import FILE, NO_CLASS, canonical
from vitkiln.data.sources.identity import MOST_READ, NO_MATCH, is_among, match_images, with_ids
from vitkiln.data.sources.index import IDENTITY, Index
from vitkiln.data.sources.source import Source
from vitkiln.data.sources.tables.groups import NO_GROUP
from vitkiln.data.splits.factory import open_data_path
from vitkiln.data.splits.grouping import has_groups
from vitkiln.data.splits.holdout import NO_HOLDOUT, TRAIN, VAL, Holdout, group_draw, holds_out
from vitkiln.data.splits.opening import for_debugging
from vitkiln.data.splits.record import SplitRecord, as_rows
from vitkiln.data.splits.separation import MOST_RECORDED, Earlier, allows_overlap, selections
from vitkiln.utils.config.schema import Fact, Layer
from vitkiln.utils.errors import DataError, VitkilnError
from vitkiln.utils.log import log, muted
from vitkiln.utils.random import KeyedRng

_READINGS_OF_VERSION = {1: [*READINGS], 2: [LATEST, "labels of version 2"]}
_OTHER_DATA_KEYS = ("DATA.HOLDOUT_SEED", "DATA.MULTI_LABEL", "DATA.REGRESSION", "DATA.FNAME_FORMAT", "TEXT.ENABLED")


class _Split:
    """The data as one version would read and split it today."""

    def __init__(self, reading: str, wholes: list[Source], holdout: Holdout | None, version: int, config: CfgNode):
        """`wholes` are the training split and, if there is no `holdout`, the validation split."""
        self.reading, self.wholes, self.holdout, self._version, self._config = reading, wholes, holdout, version, config
        self.train, self.val = self._divide(wholes)

    def _divide(self, wholes: list[Source]) -> tuple[Source, Source]:
        holdout, by_group = self.holdout, has_groups(self._config)
        train, val = (_without_avif(whole) if self._version == 1 else whole for whole in (wholes[0], wholes[-1]))
        if holdout:
            pool, by_position = train, self._version == 1 and not (holdout.folds or by_group)

            def divide() -> NDArray[np.uint8]:
                is_held = _by_position(pool.index, holdout) if by_position else _by_name(pool, holdout, by_group)
                return np.where(is_held, VAL, TRAIN)

            train, val = map(selections(pool, f"version {self._version} {holdout!r}", divide), (TRAIN, VAL))
            val.holdout = holdout
        return (for_debugging(train), for_debugging(val)) if self._config.DATA.DEBUG else (train, val)

    def record(self) -> SplitRecord:
        """Only now are the images read for their ids."""
        size = sum(map(len, self.wholes))
        if size > MOST_READ and not self.holdout and allows_overlap(self._config, self.val):
            return SplitRecord.of(self.train, self.val)
        reads = size <= (MOST_RECORDED if self.holdout else MOST_READ) and not self.train.makes_requests
        with muted():
            return SplitRecord.of(*self._divide([with_ids(whole, reads) for whole in self.wholes]))

    def as_earlier(self) -> Earlier:
        return Earlier(split=self.record(), reading=self.reading, adjust=READINGS.get(self.reading))

    def fits(self, classes: Sequence[str]) -> bool:
        return bool(self.train.index.numbers) or self.train.index.present_labels() <= {*classes, NO_CLASS}


def with_recorded_split(contents: dict[str, Any], config: CfgNode) -> dict[str, Any]:
    """For a checkpoint's or an export's contents. The data is sought at the config's path, and at the run's own."""
    if isinstance(entry := contents.get("vitkiln"), dict) and "splits" not in entry and holds_out(config):
        # An export records nothing of its data. With the same classes and a holdout, this may well be that data.
        splits = _candidates(config, {}, [entry.get("read_version", 1)])
        found = next((each for each in splits if each.fits(contents.get("classes") or ())), None)
        return contents | ({"splits": [found.record().describe()], "reading": found.reading} if found else {})
    if contents.get("format_version") != 1 or "splits" in contents or "training images" not in contents.get("plan", {}):
        return contents
    stored, version = saved_values(contents.get("config")), contents.get("read_version", 1)
    if "DATA.DATA_PATH" not in stored:
        return contents
    own = _data_config(stored, stored["DATA.DATA_PATH"], config)
    if stored["DATA.FACTORY"]:
        return contents | {"splits": [_of_own_data(own, version).describe()], "reading": LATEST}

    count = int(contents["plan"]["training images"].split()[0])
    sample = np.zeros(len(contents.get("image_checksums", ())), IDENTITY)
    sample["checksum"] = np.asarray(contents.get("image_checksums", ()))
    here = _data_config(stored, config.DATA.DATA_PATH, config)
    is_same_path = Path(own.DATA.DATA_PATH).resolve() == Path(here.DATA.DATA_PATH).resolve()
    found = _find_run(contents, here, version, sample, is_same_path)
    if not (found or is_same_path) and count <= MOST_READ and Path(own.DATA.DATA_PATH).exists():
        found = _find_run(contents, own, version, sample, False)
    if not found:
        if version == 1 and holds_out(own) and not (config.DATA.ALLOW_OVERLAP or config.DATA.VAL_PATH):
            _check_is_other_data(here, contents, count, is_own=is_same_path or config.TRAIN.ALLOW_CHANGES)
        holdout = Holdout.of(own) if holds_out(own) else None
        record = SplitRecord(as_rows(sample, TRAIN), holdout=holdout, is_complete=len(sample) == count)
        return contents | {"splits": [record.describe()], "reading": LATEST}

    records = _with_checksums(found, sample, count)
    return contents | {"splits": [record.describe() for record in records], "reading": found.reading}


def _with_checksums(split: _Split, sample: Any, count: int) -> list[SplitRecord]:
    """Corrects the split by the checksums that the run took of some, or of all, of its `count` training images."""
    record = split.record()
    rows, match = record.rows, match_images(sample, record.rows)
    if len(sample) == count and (match != NO_MATCH).all():
        is_new = rows["side"] == TRAIN
        rows["is_forced"][match] ^= rows["side"][match] == VAL
        rows["side"][match], is_new[match] = TRAIN, False
        return [replace(record, rows=rows[~is_new])]
    is_missed = ~is_among(sample, record.on(TRAIN))
    if len(split.train) == count and record.is_complete and not (split.train.packed or {}).get("short_side"):
        sampled = KeyedRng("checksums").permutation(count)[: len(sample)]
        changed = is_missed & (rows["checksum"][sampled] != 0)  # The resume check must see these as they were.
        rows["id"][sampled[changed]], rows["checksum"][sampled[changed]] = 0, sample["checksum"][changed]
    return [record, SplitRecord(as_rows(sample[is_missed], TRAIN))] if is_missed.any() else [record]


def _check_is_other_data(config: CfgNode, checkpoint: dict[str, Any], count: int, is_own: bool) -> None:
    """Refuses data with the run's classes and about as many images, which may be the run's own after a change."""
    for split in _candidates(config, {}, [1]):
        if is_own or (split.fits(checkpoint.get("classes", ())) and 0.8 < len(split.train) / count < 1.25):
            raise DataError(
                f"This run held out its images by their position, and {config.DATA.DATA_PATH} is not its data as it "
                "was. So it is not known which images it was trained on. Restore the data or, if these are other "
                "images, add --opts DATA.ALLOW_OVERLAP true"
            )
    log.warning("This run has no record of its images, and its data is gone. Make sure that these are other images.")


def _find_run(checkpoint: dict[str, Any], config: CfgNode, version: int, sample: Any, is_own: bool) -> _Split | None:
    """By a fingerprint or, if the data has changed and was held out by name, by its path or its checksums."""
    found, fitting = checkpoint.get("resolved", {}).get("data", {}), []
    for split in _candidates(config, found, [version]):
        if checkpoint["plan"]["training images"].endswith(split.train.fingerprint):
            return split
        fitting += [split] * split.fits(checkpoint.get("classes", ()))
    if not fitting or (version == 1 and fitting[-1].holdout):
        return None
    split = fitting[-1]
    if is_own or (split.holdout and split.val.fingerprint == checkpoint.get("val_fingerprint")):
        return split
    if len(sample) and split.holdout and len(split.train) <= MOST_RECORDED:
        return split if is_among(sample, with_ids(split.wholes[0], reads=True).identities).mean() > 0.5 else None
    return None


def split_of_store(manifest: Any, config: CfgNode, has_own_data: bool) -> Earlier | None:
    """A new student splits the data as the store's release would, so that the store has its training images."""
    if manifest.format_version > 4:
        return None
    version = manifest.probes.get("read_version", 1)
    if has_own_data:
        return Earlier(split=_of_own_data(config, version), reading=LATEST, adjust=READINGS[LATEST])
    splits = list(_candidates(config, {}, [version]))
    splits.sort(key=lambda split: split.train.fingerprint != manifest.fingerprint)  # A store may have grown since.
    return splits[0].as_earlier() if splits else None


def split_of_state(state: dict[str, Any], config: CfgNode, has_own_data: bool) -> Earlier | None:
    """For a loader's state that does not fit today's split."""
    if has_own_data:
        return Earlier(split=_of_own_data(config, 2), reading=LATEST, adjust=READINGS[LATEST])
    images, splits = state["plan"]["training images"], _candidates(config, {}, [2, 1])
    return next((split.as_earlier() for split in splits if images.endswith(split.train.fingerprint)), None)


def _of_own_data(config: CfgNode, version: int) -> SplitRecord:
    """Version 1 held nothing out of a user's data set, and no version used its groups unasked."""
    holdout = Holdout.of(config) if has_groups(config) else replace(Holdout.of(config), group_column="none")
    return SplitRecord(holdout=holdout if holds_out(config) and version > 1 else None)


def _data_config(stored: dict[str, Any], path: str, given: CfgNode) -> CfgNode:
    """The stored keys for reading the data at `path`. A checkpoint never chooses a URL to follow."""
    current = config_values(given)
    names = [name for name in (*SCHEMA.having(Fact.SAFE_FOR_SAME_DATA), *_OTHER_DATA_KEYS) if name in stored]
    values = {name: stored[name] for name in names if name != "DATA.UNLABELLED_PATH"} | {"DATA.DATA_PATH": path}
    values |= {name: current[name] for name, value in values.items() if "://" in str(value) and value != current[name]}
    if values.get("DATA.VAL_PATH") and current["DATA.VAL_PATH"]:
        values["DATA.VAL_PATH"] = current["DATA.VAL_PATH"]
    settings = SCHEMA.parse_values(values, "the checkpoint", Layer.FILE)
    return config_from_settings("the checkpoint", settings, check_model=False)


def _candidates(config: CfgNode, found: dict[str, Any], versions: list[int]) -> Iterator[_Split]:
    """Each way in which the `versions` could have read the data. The latest comes first."""
    as_given = with_values(config, NO_HOLDOUT | {"DATA.DEBUG": False, "DATA.ALLOW_OVERLAP": True})
    if not has_groups(config):
        as_given = with_values(as_given, {"DATA.TABLE.GROUP_COLUMN": "none"})

    def open_split(earlier: Earlier, name: str) -> Source:
        return open_data_path(as_given, trains=False, earlier=earlier, split=name)[1].source

    for version in versions:
        for reading in _READINGS_OF_VERSION.get(version, [LATEST]):
            earlier, split = Earlier(found, SplitRecord(), reading=reading, adjust=READINGS[reading]), None
            with suppress(VitkilnError, ValueError), muted():
                wholes, holdout = [open_split(earlier, "train")], Holdout.of(config) if holds_out(config) else None
                if not holdout:
                    val = open_split(replace(earlier, split=None), "val")
                    wholes, holdout = wholes if val.holdout else [*wholes, val], val.holdout  # Unlabelled data has one.
                split = _Split(reading, wholes, holdout, 3 if config.DATA.UNLABELLED else version, config)
            if split and len(split.train) and len(split.val):
                yield split


def _without_avif(source: Source) -> Source:
    if not re.search(rb"(?i)\.avif", source.index.names.data):
        return source
    names = map(source.index.name, range(len(source)))
    return source.keeping(np.array([not name.lower().endswith(".avif") for name in names]))


def _by_position(index: Index, holdout: Holdout) -> NDArray[np.bool_]:
    counts = np.bincount(index.group_rows)
    ends, mask = np.cumsum(counts), np.zeros(len(index.group_rows), bool)
    quotas = np.minimum(np.diff(np.round(ends * holdout.share), prepend=0).astype(int), counts - 1)
    for row, (count, end, quota) in enumerate(zip(counts.tolist(), ends, quotas, strict=True)):
        mask[end - count + KeyedRng("holdout", holdout.seed, row).permutation(count)[:quota]] = True
    return mask


def _by_name(source: Source, holdout: Holdout, by_group: bool) -> NDArray[np.bool_]:
    """Each image draws from its group, or else from its name and that of its folder."""
    index, draws, homes = source.index, np.zeros(len(source)), (source.origin.parent, source.origin)
    folders = ["" if Path(path) in homes else os.path.basename(path) for path in index.containers]
    for number, (container, kind, _, _) in enumerate(map(np.void.item, index.records)):
        if by_group and len(index.split_groups) and index.split_groups[number] != NO_GROUP:
            draws[number] = group_draw(int(index.split_groups[number]), holdout.seed)
            continue
        folder = folders[container] if kind == FILE else "" if index.numbers else index.folder_in_archive(number)
        path = canonical(f"{folder}/{index.name(number)}").encode("utf-8", "surrogateescape")
        draws[number] = KeyedRng(f"holdout {path.hex()}", holdout.seed).uniform()
    return holdout.takes(draws)
