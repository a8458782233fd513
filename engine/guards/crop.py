"""A central crop that misses most of each image. The model then never sees the rest."""

import statistics

from yacs.config import CfgNode

from vitkiln.data.build import build_eval_crop
from vitkiln.data.datasets.images import Images
from vitkiln.data.datasets.streams import StreamImages
from vitkiln.utils.distributed import rank
from vitkiln.utils.log import log

_IMAGES = 31
_LEAST_SHARE = 0.4  # The usual crop keeps 57% of a 4:3 photo, and 43% at 16:9.


def warn_of_lost_edges(config: CfgNode, val_set: Images) -> None:
    if isinstance(val_set, StreamImages) or rank() != 0:
        return
    crop, stretch = build_eval_crop(config), 1.0
    if crop.mode == "center" and not (config.DATA.NAFLEX.ENABLED or config.DATA.ASPECT_BUCKETS):
        stretch = statistics.median(
            max(aspect, 1 / aspect) for aspect in map(val_set.aspect, val_set.some_ids(_IMAGES))
        )
    if (share := min(crop.pct, 1) ** 2 / stretch) < _LEAST_SHARE:
        cause = f", whose aspect is {stretch:.1f} to 1" if stretch > 1 else ""
        log.warning(
            f"The evaluation crop keeps only {share:.0%} of the typical image{cause}. "
            "To use all of it, add --opts TEST.CROP false AUG.CROP_FOLLOWS_ASPECT true"
        )
