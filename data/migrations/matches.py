"""Earlier releases kept a whole array in a store for each state of its data, where today's keep only the changes."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vitkiln.utils.arrays import read_array


def whole_match(folder: Path, fingerprint: str = "*") -> NDArray[np.int32] | None:
    """Return each stored image's index in the data with that fingerprint, or else in the data that was saved last."""
    paths = sorted(folder.glob(f"data_{fingerprint}.match"), key=lambda path: path.stat().st_mtime_ns)
    return read_array(paths[-1], "<i4") if paths else None
