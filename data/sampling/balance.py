"""`DATA.SAMPLING`: how often each image is shown in an epoch, so that rare classes come more often."""

import math

import numpy as np
from numpy.typing import NDArray

from ..datasets.images import Images

POWERS = {"balanced": 1.0, "sqrt": 0.5}


def expected_showings(dataset: Images, sampling: str) -> NDArray[np.float64] | None:
    """They add up to the number of images. A multi-label image counts as its rarest class."""
    if sampling == "uniform":
        return None
    sets, of_image = dataset.label_sets()
    counts, sizes = dataset.class_counts().tolist(), np.bincount(of_image, minlength=len(sets))
    without_labels = sum(size for labels, size in zip(sets, sizes.tolist(), strict=True) if not labels)
    rarest = np.array([max(1, min((counts[label] for label in labels), default=without_labels)) for labels in sets])
    weights = 1 / (rarest if sampling == "balanced" else np.sqrt(rarest))
    return np.asarray(weights[of_image] * (len(of_image) / math.fsum(weights * sizes)))
