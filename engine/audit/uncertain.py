"""Choosing the photos that are most worth labelling: uncertain, unlike each other, and new to the run."""

import itertools
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from vitkiln.config import saved_values
from vitkiln.data.datasets.images import Images
from vitkiln.data.resolve import read_previous_run
from vitkiln.data.sources.identity import Identities, id_and_checksum
from vitkiln.data.splits.holdout import TRAIN, UNUSED, VAL
from vitkiln.data.splits.record import SplitRecord
from vitkiln.engine.audit.duplicates import LEAST_SIMILARITY, align, thumbnail
from vitkiln.engine.inference.load import TrainedModel
from vitkiln.utils.log import log
from vitkiln.utils.random import KeyedRng

_CANDIDATES_A_PICK, _MOST_CANDIDATES = 5, 50_000
_NEIGHBOURS_COMPARED = 3


def labelled_images(trained: TrainedModel) -> Identities:
    """Return what the model's run had with labels. Its record cannot tell those from any that only a teacher saw."""
    history, saved = read_previous_run(trained.run, trained.config).history, saved_values(trained.run.get("config"))
    if "config" not in trained.run or not (history and history[0].is_complete):
        log.warning(f"{trained.origin} has no whole list of its labelled images, so some of those may be listed too.")
    had_unlabelled = saved.get("DATA.UNLABELLED") or saved.get("DATA.UNLABELLED_PATH")
    return (history[0] if history else SplitRecord()).on(*((VAL,) if had_unlabelled else (TRAIN, VAL, UNUSED)))


def worth_labelling(
    images: Images, ids: list[int], doubts: torch.Tensor | None, embeddings: torch.Tensor, known: Identities, count: int
) -> list[int]:
    """Return up to `count` of the `ids`, the most uncertain first. Each has a row in `doubts` and `embeddings`.

    The most uncertain images are often of one kind. So several times as many are clustered, and each cluster gives
    its most typical one. Without `doubts`, all images are clustered.
    """
    from scipy.cluster.vq import kmeans2  # Here, so that other jobs need not load it.

    order = (
        KeyedRng("uncertain").permutation(len(ids))
        if doubts is None
        else doubts.argsort(descending=True, stable=True).numpy()
    )
    new = _new_files(images, ids, order.tolist(), known)
    candidates = list(
        itertools.islice(new, max(count, _MOST_CANDIDATES) if doubts is None else _CANDIDATES_A_PICK * count)
    )
    unit, typical = F.normalize(embeddings - embeddings.mean(0)).numpy(), []
    if len(candidates) > count:
        with warnings.catch_warnings(action="ignore"):  # Of empty clusters, which only leave room for other images.
            centres, clusters = kmeans2(unit[candidates], count, minit="points", seed=0)
        by_distance = np.linalg.norm(unit[candidates] - centres[clusters], axis=1).argsort(kind="stable")
        typical = [
            candidates[place] for place in np.sort(by_distance[np.unique(clusters[by_distance], return_index=True)[1]])
        ]

    picks: list[int] = []
    picture = cache(lambda row: thumbnail(images, ids[row]))
    for row in itertools.chain(typical, (row for row in candidates if row not in typical), new):
        nearest = [picks[place] for place in (unit[picks] @ unit[row]).argsort()[-_NEIGHBOURS_COMPARED:]]
        if all(align(picture(row), picture(other)).similarity < LEAST_SIMILARITY for other in nearest):
            picks.append(row)
        if len(picks) == count:
            break
    return [ids[row] for row in order[np.isin(order, picks)]]


def _new_files(images: Images, ids: list[int], rows: list[int], known: Identities) -> Iterator[int]:
    """Yield the rows whose bytes are neither `known` nor those of an earlier row."""
    seen, checksums = set(known["id"].tolist()), set(known["checksum"][known["id"] == 0].tolist())
    for row in rows:
        image_id, checksum = id_and_checksum(Path(images.name(ids[row])).read_bytes())
        if image_id not in seen and checksum not in checksums:
            seen.add(image_id)
            yield row
