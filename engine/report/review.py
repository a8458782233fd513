"""The part of `audit`'s page on which labels are corrected. review.js turns the choices into `DATA.CORRECTIONS`."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any

from vitkiln.data.datasets.images import ImageDataset, Images
from vitkiln.data.labels.class_names import readable
from vitkiln.data.splits.corrections import Corrections, short_name
from vitkiln.data.splits.spec import DataSpec
from vitkiln.engine.audit.findings import CheckedImage, Duplicate
from vitkiln.engine.report.gallery import MOST_BYTES, SECONDS_FOR_PHOTOS, Pictures

_MOST_LABELS, _MOST_PAIRS = 1500, 300
_SHARE_FOR_LABELS, _SHARE_WITH_PAIRS = 0.65, 0.85  # Of the page's room for pictures.


def review_of(
    doubtful: list[CheckedImage], pairs: list[Duplicate], train: Images, spec: DataSpec, pictures: Pictures
) -> dict[str, Any]:
    """Return what review.js needs. The images and the pairs come in the order in which they matter."""
    can_correct = isinstance(train, ImageDataset)

    def item(image: CheckedImage) -> dict[str, Any]:
        dataset, empty = image.dataset, "[]" if train.target.lists_labels else ""
        return {
            "name": short_name(dataset.source, image.id, spec.root)
            if isinstance(dataset, ImageDataset)
            else f"{image.split} {image.name}",
            "split": image.split,
            "label": image.label or empty,
            "suggested": image.suggested or empty,
            "score": round(image.score, 2),
            "photo": pictures.of(dataset, image.id),
        }

    def while_there_is_room(things: list[Any], share: float) -> Iterator[Any]:
        end = time.monotonic() + SECONDS_FOR_PHOTOS
        return itertools.takewhile(lambda _: pictures.bytes < share * MOST_BYTES and time.monotonic() < end, things)

    labels = list(map(item, while_there_is_room(doubtful[:_MOST_LABELS], _SHARE_FOR_LABELS)))
    twins = [
        {"images": [item(pair.other), item(pair.image)], "similarity": round(pair.similarity, 2)}
        for pair in while_there_is_room(pairs[:_MOST_PAIRS], _SHARE_WITH_PAIRS)
    ]
    # The saved file takes the place of the one that this audit was given, so it needs those rows too.
    earlier = (
        Corrections(spec, [train.source]).by_short_name()
        if isinstance(train, ImageDataset) and spec.corrections
        else {}
    )
    facts = (os.path.abspath(spec.path), train.fingerprint, earlier)
    return {
        "key": f"vitkiln corrections {hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]}",
        "canSave": can_correct,
        "kind": train.target.name,
        "classes": [[name, readable(name)] for name in train.classes],
        "labels": labels,
        "pairs": twins,
        "doubtful": len(doubtful),
        "duplicates": len(pairs),
        "earlier": list(earlier.items()),
    }
