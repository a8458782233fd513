"""Working out the split of a run, a store or a loader state that recorded none, by the rules of its release.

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

from vitkiln.config import SCHEMA, config_from_settings, config_values, saved_values
from vitkiln.data.migrations.readings import LABEL_RULES, LATEST
from vitkiln.data.sources.entries import FILE, NO_CLASS, canonical
from vitkiln.data.sources.identity import MOST_READ, NO_MATCH, Identities, is_among, match_images, with_ids
from vitkiln.data.sources.index import IDENTITY, Index
from vitkiln.data.sources.labels import NO_GROUP
from vitkiln.data.sources.source import Source
from vitkiln.data.splits.holdout import TRAIN, VAL, Holdout, Sides, group_draw
from vitkiln.data.splits.opening import Purpose, for_debugging, open_data_path
from vitkiln.data.splits.record import MOST_RECORDED, SplitRecord, as_rows
from vitkiln.data.splits.separation import allows_overlap, cached_sides
from vitkiln.data.splits.spec import NEW_RUN, DataSpec, PreviousRun, SchemaBySplit
from vitkiln.utils.config.schema import Fact, Layer
from vitkiln.utils.errors import DataError, VitkilnError
from vitkiln.utils.log import log, muted
from vitkiln.utils.random import KeyedRng

_RULES_OF_VERSION = {1: [*LABEL_RULES], 2: [LATEST, "labels of version 2"]}
_OTHER_DATA_KEYS = ("DATA.HOLDOUT_SEED", "DATA.MULTI_LABEL", "DATA.REGRESSION", "DATA.FNAME_FORMAT", "TEXT.ENABLED")


def legacy_run(rules: str, split: SplitRecord | None) -> PreviousRun:
    """Return a run with this split, which reads its labels by the named rules. Today's have no name."""
    return PreviousRun(split=split, legacy_rules=rules, apply_legacy_rules=LABEL_RULES.get(rules))


class _Candidate:
    """The data as one version would read and split it today."""

    def __init__(self, spec: DataSpec, rules: str, version: int, sources: list[Source], holdout: Holdout | None):
        """`sources` are the training split and, if there is no `holdout`, the validation split."""
        self.spec, self.rules, self.version, self.sources, self.holdout = spec, rules, version, sources, holdout
        self.train, self.val = self._divide(sources)

    def _divide(self, sources: list[Source]) -> tuple[Source, Source]:
        if self.version == 1:
            sources = list(map(_without_avif, sources))
        train, val = sources[0], sources[-1]
        if holdout := self.holdout:
            pool, by_group = train, self.spec.grouping.is_named
            by_position = self.version == 1 and not (holdout.folds or by_group)

            def divide() -> Sides:
                is_held = _by_position(pool.index, holdout) if by_position else _by_name(pool, holdout, by_group)
                return np.where(is_held, VAL, TRAIN)

            select = cached_sides(pool, f"version {self.version} {holdout!r}", divide)
            train, val = select(TRAIN), select(VAL)
            val.holdout = holdout
        return (for_debugging(train), for_debugging(val)) if self.spec.debug else (train, val)

    def record(self) -> SplitRecord:
        """Record the split. Only now are the images read for their ids."""
        size = sum(map(len, self.sources))
        if size > MOST_READ and not self.holdout and allows_overlap(self.val, self.spec):
            return SplitRecord.of(self.train, self.val)
        reads = size <= (MOST_RECORDED if self.holdout else MOST_READ) and not self.train.makes_requests
        with muted():
            return SplitRecord.of(*self._divide([with_ids(source, reads) for source in self.sources]))

    def fits(self, classes: Sequence[str]) -> bool:
        return bool(self.train.index.numbers) or self.train.index.present_labels() <= {*classes, NO_CLASS}


def _candidates(spec: DataSpec, versions: list[int], schemas: SchemaBySplit | None = None) -> Iterator[_Candidate]:
    """Yield each way in which the `versions` could have read the data. The latest comes first."""
    spec = replace(spec, previous=NEW_RUN, classes=None)
    column = spec.grouping.column if spec.grouping.is_named else "none"  # No version used groups unasked.
    undivided = replace(
        spec,
        holdout_keys=replace(spec.holdout_keys, share=0.0, folds=0, fold=0, group_column=column),
        table_keys={**spec.table_keys, "GROUP_COLUMN": column},
        allow_overlap=True,
        debug=False,
    )

    def open_split(name: str, rules: str, record: SplitRecord | None) -> Source:
        previous = replace(legacy_run(rules, record), schemas=schemas or {})
        return open_data_path(replace(undivided, previous=previous), Purpose.SCORE, name)[1].source

    for version in versions:
        for rules in _RULES_OF_VERSION.get(version, [LATEST]):
            candidate = None
            with suppress(VitkilnError, ValueError), muted():
                sources, holdout = [open_split("train", rules, SplitRecord())], spec.holdout
                if not holdout:
                    val = open_split("val", rules, None)
                    holdout = val.holdout  # Unlabelled data has one by default.
                    sources += [] if holdout else [val]
                candidate = _Candidate(spec, rules, 3 if spec.unlabelled else version, sources, holdout)
            if candidate and len(candidate.train) and len(candidate.val):
                yield candidate


def with_recorded_split(contents: dict[str, Any], config: CfgNode) -> dict[str, Any]:
    """Return the contents of a checkpoint or an export, with the record of its split if it lacks that."""
    export = contents.get("vitkiln")
    if isinstance(export, dict) and "splits" not in export and (spec := DataSpec.from_config(config)).holdout:
        # An export records nothing of its data. With the same classes and a holdout, this may well be that data.
        candidates = _candidates(spec, [export.get("read_version", 1)])
        candidate = next((each for each in candidates if each.fits(contents.get("classes") or ())), None)
        return _with_records(contents, [candidate.record()], candidate.rules) if candidate else contents
    is_run = contents.get("format_version") == 1 and "training images" in contents.get("plan", {})
    if not is_run or "splits" in contents or "DATA.DATA_PATH" not in (saved := saved_values(contents.get("config"))):
        return contents

    # Only the keys for reading data are taken. A checkpoint never chooses a URL to follow.
    current = config_values(config)
    names = {"DATA.DATA_PATH", *SCHEMA.having(Fact.SAFE_FOR_SAME_DATA), *_OTHER_DATA_KEYS} - {"DATA.UNLABELLED_PATH"}
    values = {name: current[name] if "://" in str(saved[name]) else saved[name] for name in saved if name in names}
    if values.get("DATA.VAL_PATH") and config.DATA.VAL_PATH:
        values["DATA.VAL_PATH"] = config.DATA.VAL_PATH
    settings = SCHEMA.parse_values(values, "the checkpoint", Layer.FILE)
    own = DataSpec.from_config(config_from_settings("the checkpoint", settings, check_model=False))
    version = contents.get("read_version", 1)
    if saved["DATA.FACTORY"]:
        return _with_records(contents, [_record_of_user_data(own, version)], LATEST)

    # The run's data is sought at the config's path, and then at its own.
    here = replace(own, path=config.DATA.DATA_PATH)
    is_in_place = Path(own.path).resolve() == Path(here.path).resolve()
    count, sample = int(contents["plan"]["training images"].split()[0]), _checksum_sample(contents)
    candidate = _find_run(contents, here, is_in_place)
    if not (candidate or is_in_place) and count <= MOST_READ and Path(own.path).exists():
        candidate = _find_run(contents, own, False)
    if candidate:
        return _with_records(contents, _corrected_by_checksums(candidate, sample, count), candidate.rules)
    if version == 1 and own.holdout and not (config.DATA.ALLOW_OVERLAP or config.DATA.VAL_PATH):
        _check_is_other_data(here, contents, count, is_own=is_in_place or config.TRAIN.ALLOW_CHANGES)
    record = SplitRecord(as_rows(sample, TRAIN), holdout=own.holdout, is_complete=len(sample) == count)
    return _with_records(contents, [record], LATEST)


def _with_records(contents: dict[str, Any], records: list[SplitRecord], rules: str) -> dict[str, Any]:
    return contents | {"splits": [record.describe() for record in records], "reading": rules}


def _checksum_sample(checkpoint: dict[str, Any]) -> Identities:
    """Return the checksums that the run took of some, or of all, of its training images."""
    sample = np.zeros(len(checkpoint.get("image_checksums", ())), IDENTITY)
    sample["checksum"] = np.asarray(checkpoint.get("image_checksums", ()))
    return sample


def _find_run(checkpoint: dict[str, Any], spec: DataSpec, is_own: bool) -> _Candidate | None:
    """Find the run by its fingerprint or, if the data has changed and was held out by name, by path or checksums."""
    version, fitting = checkpoint.get("read_version", 1), None
    for candidate in _candidates(spec, [version], checkpoint.get("resolved", {}).get("data")):
        if checkpoint["plan"]["training images"].endswith(candidate.train.fingerprint):
            return candidate
        if candidate.fits(checkpoint.get("classes", ())):
            fitting = candidate
    if not fitting or (version == 1 and fitting.holdout):
        return None
    if is_own or (fitting.holdout and fitting.val.fingerprint == checkpoint.get("val_fingerprint")):
        return fitting
    if len(sample := _checksum_sample(checkpoint)) and fitting.holdout and len(fitting.train) <= MOST_RECORDED:
        return fitting if is_among(sample, with_ids(fitting.sources[0], reads=True).identities).mean() > 0.5 else None
    return None


def _corrected_by_checksums(candidate: _Candidate, sample: Identities, count: int) -> list[SplitRecord]:
    """Return the run's record and, if some images of its `sample` are not in that, a record of those."""
    record = candidate.record()
    rows, matches = record.rows, match_images(sample, record.rows)
    if len(sample) == count and (matches != NO_MATCH).all():  # These are exactly its `count` training images.
        is_new = rows["side"] == TRAIN
        is_new[matches] = False
        rows["is_forced"][matches] ^= rows["side"][matches] == VAL
        rows["side"][matches] = TRAIN
        return [replace(record, rows=rows[~is_new])]
    is_missed = ~is_among(sample, record.on(TRAIN))
    if len(candidate.train) == count and record.is_complete and not (candidate.train.packed or {}).get("short_side"):
        sampled = KeyedRng("checksums").permutation(count)[: len(sample)]
        changed = is_missed & (rows["checksum"][sampled] != 0)  # The resume check must see these as they were.
        rows["id"][sampled[changed]], rows["checksum"][sampled[changed]] = 0, sample["checksum"][changed]
    return [record, SplitRecord(as_rows(sample[is_missed], TRAIN))] if is_missed.any() else [record]


def _check_is_other_data(spec: DataSpec, checkpoint: dict[str, Any], count: int, is_own: bool) -> None:
    """Refuse data with the run's classes and about as many images, which may be the run's own after a change."""
    for candidate in _candidates(spec, [1]):
        if is_own or (candidate.fits(checkpoint.get("classes", ())) and 0.8 < len(candidate.train) / count < 1.25):
            raise DataError(
                f"This run held out its images by their position, and {spec.path} is not its data as it was. So it is "
                "not known which images it was trained on. Restore the data or, if these are other images, add --opts "
                "DATA.ALLOW_OVERLAP true"
            )
    log.warning("This run has no record of its images, and its data is gone. Make sure that these are other images.")


def split_of_store(manifest: Any, spec: DataSpec, has_own_data: bool) -> PreviousRun | None:
    """Return the split that the store's release would make, so that the store has a new student's training images."""
    if manifest.format_version > 4:
        return None
    version = manifest.probes.get("read_version", 1)
    if has_own_data:
        return legacy_run(LATEST, _record_of_user_data(spec, version))
    # If no fingerprint matches, the store has grown since, and the first candidate is taken.
    best = max(
        _candidates(spec, [version]), key=lambda each: each.train.fingerprint == manifest.fingerprint, default=None
    )
    return legacy_run(best.rules, best.record()) if best else None


def split_of_loader_state(state: dict[str, Any], spec: DataSpec, has_own_data: bool) -> PreviousRun | None:
    """Return the split of a loader's state that does not fit today's."""
    if has_own_data:
        return legacy_run(LATEST, _record_of_user_data(spec, 2))
    for candidate in _candidates(spec, [2, 1]):
        if state["plan"]["training images"].endswith(candidate.train.fingerprint):
            return legacy_run(candidate.rules, candidate.record())
    return None


def _record_of_user_data(spec: DataSpec, version: int) -> SplitRecord:
    """Return a record with only a holdout. Version 1 held nothing out here, and no version used groups unasked."""
    if version == 1 or not spec.holdout:
        return SplitRecord()
    return SplitRecord(holdout=spec.holdout if spec.grouping.is_named else replace(spec.holdout, group_column="none"))


def _without_avif(source: Source) -> Source:
    if not re.search(rb"(?i)\.avif", source.index.names.data):
        return source
    names = map(source.index.name, range(len(source)))
    return source.keeping(np.array([not name.lower().endswith(".avif") for name in names]))


def _by_position(index: Index, holdout: Holdout) -> NDArray[np.bool_]:
    """Hold out each class's share, by a permutation of its images' positions."""
    counts = np.bincount(index.group_rows)
    ends, mask = np.cumsum(counts), np.zeros(len(index.group_rows), bool)
    quotas = np.minimum(np.diff(np.round(ends * holdout.share), prepend=0).astype(int), counts - 1)
    for row, (count, end, quota) in enumerate(zip(counts.tolist(), ends, quotas, strict=True)):
        mask[end - count + KeyedRng("holdout", holdout.seed, row).permutation(count)[:quota]] = True
    return mask


def _by_name(source: Source, holdout: Holdout, by_group: bool) -> NDArray[np.bool_]:
    """Hold out by a draw from each image's group, or else from its name and that of its folder."""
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
