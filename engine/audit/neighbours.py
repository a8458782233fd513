"""Each image's nearest neighbours by the cosine of their features."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

_SIMILARITIES_AT_ONCE = 1 << 26  # 256 MB on the device.


def nearest_pairs(
    features: torch.Tensor, sides: NDArray[np.int64], count: int, least: float, device: torch.device
) -> NDArray[np.int64]:
    """Each row with its `count` nearest on each side, such as a split, if their cosine is at least `least`.

    Copies within one split therefore cannot crowd out a copy in another. A pair is listed once, lower row first.
    """
    # Without centring, all features after a ReLU point much the same way.
    features = features.to(device)
    features, pairs = F.normalize(features - features.mean(0)), [np.empty((0, 2), np.int64)]
    for side in np.unique(sides):
        columns = torch.from_numpy(np.flatnonzero(sides == side)).to(device)
        others = features[columns].T
        for rows in torch.arange(len(features), device=device).split(max(1, _SIMILARITIES_AT_ONCE // len(columns))):
            cosines, nearest = (features[rows] @ others).topk(min(count + 1, len(columns)))
            found = torch.stack([rows[:, None].expand_as(nearest), columns[nearest]], -1)[cosines >= least]
            pairs.append(found[found[:, 0] != found[:, 1]].sort(1).values.cpu().numpy())
    return np.unique(np.concatenate(pairs), axis=0)
